"""A study's probe is the library's, and its store never returns another measurement's result."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from spdlib import create_head, reference
from spdlib.grid import Grid
from spdlib.notebook.study import Study
from spdlib.store import read_predictions, read_result
from spdlib.training import train


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    choices = {"settings": {"pretrained": False}, "classes": {"demo": ["cat", "coins", "grass"]}}
    return Study(Grid("demo", folder, folder / "runs", **choices), "demo", "resnet18", 96)


def test_score_is_that_of_a_probe_run(study):
    vectors = create_head("isice", study.dim, dim=None)(study.projected)
    ours, run = study.score(normalize(vectors)), train(study.cell.config)
    assert ours["guesses"].tolist() == read_predictions(run)["top_classes"][:, 0].tolist()
    assert ours["held_out_loss"] == pytest.approx(read_result(run)["held_out_loss"], rel=1e-3)


def test_spectra_decompose_the_covariances(study):
    a, u = study.spectra
    sigma = reference.covariance(study.projected)
    assert a.shape[1] == study.projected.shape[2] - 1
    torch.testing.assert_close(u * a[:, None].float() @ u.mT, sigma / reference.trace(sigma))


def test_store_measures_once_for_each_code_and_argument(study):
    calls = []

    def measure(study, f):
        calls.append(f)
        return {"value": f(3)}

    def f(x, power=1):
        return x**power

    first = f

    def f(x, power=1):
        return -(x**power)

    wanted = [(first, 3), (partial(first, power=2), 9), (partial(first, power=3), 27), (f, -3)]
    for function, value in 2 * wanted:
        assert study.stored(measure, function) == {"value": np.array(value)}
    assert len(calls) == len(wanted)

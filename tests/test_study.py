"""A study sees what a run sees, keeps its held-out images apart, and stores each result once."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from spdlib import ProbeClassifier, create_head
from spdlib.grid import Grid
from spdlib.model import Model
from spdlib.notebook.study import Study, best_rate, by_key
from spdlib.store import read_predictions


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    choices = {"settings": {"pretrained": False}, "classes": {"demo": ["cat", "coins", "grass"]}}
    return Study(Grid("demo", folder, folder / "runs", **choices), "demo", "resnet18", 96)


def test_features_are_those_that_a_probe_run_classifies(study):
    tokens = study.features().flatten(2).mT
    probe = ProbeClassifier("isice", study.dim)
    probe.fit(tokens[study.train], study.labels[study.train], study.groups["train"])
    of_run = read_predictions(study.run.fit())["top_classes"][:, 0]
    assert probe.predict(tokens[study.test]).tolist() == of_run.tolist()


def test_each_seed_holds_out_other_whole_groups(study):
    groups, splits = study.groups["train"], [study.hold_out(seed) for seed in range(5)]
    assert torch.cat([held_out for _, held_out in splits]).sort().values.equal(study.train)
    for train, held_out in splits:
        assert len(train) + len(held_out) == len(study.train)
        assert not set(groups[train]) & set(groups[held_out])


def test_descent_learns_from_its_images_alone(study):
    train, held_out = study.hold_out(0)
    inputs = one_hot(study.labels).float()[..., None, None].expand(-1, -1, 2, 2)
    hidden = torch.full_like(inputs, torch.nan).index_copy(0, train, inputs[train])
    model = Model(torch.nn.Identity(), create_head("gap", 3), 3)
    epochs = by_key(study.descend(model, hidden, train, learning_rate=0.1, epochs=8, flip=True))
    assert epochs["epoch"].tolist() == list(range(1, 9))
    scores = study.judge(model, inputs, held_out)
    assert scores["held_out_top1"] == 100
    assert scores["guesses"].tolist() == study.labels[study.test].tolist()


@pytest.mark.parametrize("best", [1 / 27, 1, 3, 81])
def test_the_best_rate_has_a_worse_one_on_each_side(best):
    rate, tried = best_rate(lambda rate: abs(np.log(rate / best)), 1.0)
    assert rate == pytest.approx(best)
    assert min(tried) < rate < max(tried)


def test_a_loss_without_a_best_rate_is_refused():
    with pytest.raises(ValueError, match="no minimum"):
        best_rate(lambda rate: rate, 1.0)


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

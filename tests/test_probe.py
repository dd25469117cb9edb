"""The probe's solvers against scikit-learn's, and its leave-out scores against real refits."""

import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model
from support import relative_error
from torch.nn.functional import one_hot

from spdlib import ProbeClassifier
from spdlib.probe import held_out, iterative
from spdlib.probe.classifier import PENALTIES
from spdlib.probe.held_out import (
    bursts_inflate_scores,
    draw_sample,
    fit_inverse_temperature,
    join_bursts,
    shows_a_known_scene,
)
from spdlib.probe.ridge import Ridge, balancing_weights
from spdlib.probe.vectors import principal_directions

CPU = torch.device("cpu")


def refit(x, labels, weights, penalty, classes):
    ridge = linear_model.Ridge(penalty, solver="svd")
    return ridge.fit(x, one_hot(labels, classes).double(), weights)


def blobs(images, classes=5, seed=0):
    """Tokens (9, 12) around a centre for each class, and their labels."""
    centres = np.random.default_rng(9).normal(size=(classes, 1, 12))
    labels = np.arange(images) % classes
    return centres[labels] + 5 * np.random.default_rng(seed).normal(size=(images, 9, 12)), labels


@given(st.integers(0, 2**31), st.sampled_from([3, 60]), st.sampled_from(PENALTIES), st.booleans())
def test_leave_out_scores_equal_refits_with_repeats_and_a_rare_class(seed, width, penalty, grouped):
    torch.manual_seed(seed)
    x = torch.randn(24, width, dtype=torch.float64)
    x[5], x[6], x[15] = x[4], x[4], x[14]
    labels = torch.tensor([0] * 12 + [1] * 10 + [2] * 2)
    groups = torch.randint(12, (24,)) if grouped else torch.arange(24)
    weights = balancing_weights(labels)
    scores = Ridge(x, labels, 3).leave_out(penalty, groups)
    for group in groups.unique():
        out = groups == group
        expected = refit(x[~out], labels[~out], weights[~out], penalty, 3).predict(x[out])
        shares = labels[~out].bincount(weights[~out], minlength=3) / weights[~out].sum()
        expected = torch.tensor(expected) - shares + 1 / 3
        torch.testing.assert_close(scores[out], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("width", [10, 400])
@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("sizes", [[40, 40], [64, 16], [20] * 4], ids=str)
def test_leave_out_scores_are_at_chance_on_random_labels_at_every_penalty(sizes, shots, width):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    groups, weights, recalls = torch.arange(80) // shots, balancing_weights(labels), []
    for _ in range(60):
        x = (torch.randn(80, width)[groups] + 0.5 * torch.randn(80, width)) / width**0.5
        ridge = Ridge(x, labels, len(sizes))
        hits = [ridge.leave_out(p, groups).argmax(1) == labels for p in (0.001, 0.3, 10, 1e4)]
        recalls.append((torch.stack(hits) * weights).mean(1))
    assert (torch.stack(recalls).mean(0) - 1 / len(sizes)).abs().max() < 0.05


@pytest.mark.parametrize("width", [20, 400])
@pytest.mark.parametrize("penalty", [0.001, 1.0])
def test_both_solvers_are_scikit_learns_ridge(width, penalty, monkeypatch):
    monkeypatch.setattr(iterative, "BLOCK_ENTRIES", 64 * width)
    monkeypatch.setattr(iterative, "TOLERANCE", 1e-5)
    x = (torch.randn(150, width) / torch.arange(2, width + 2) ** 0.5 + 0.05).half().float()
    labels = (torch.rand(150) ** 2 * 4).long()
    weights = balancing_weights(labels)
    expected = refit(x.double(), labels, weights, penalty, 4)
    solutions = [Ridge(x, labels, 4).solve(penalty)]
    with tempfile.TemporaryFile() as file:
        stored = iterative.DiskMatrix(file, width, CPU)
        stored.append(x)
        precondition = iterative.make_preconditioner(Ridge(x[:40], labels[:40], 4), len(x), penalty)
        start = torch.zeros(width, 4)
        solutions.append(iterative.solve(stored, labels, weights, penalty, precondition, start))
    for weight, bias in solutions:
        assert relative_error(weight.T, torch.tensor(expected.coef_)) < 5e-3
        assert (bias - torch.tensor(expected.intercept_)).abs().max() < 5e-3


@pytest.mark.parametrize("validation", [0, 16, 600])
@pytest.mark.parametrize("sample_size", [600, 200], ids=["exact", "iterative"])
def test_probabilities_are_calibrated(sample_size, validation, monkeypatch):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", sample_size)
    val = blobs(validation, seed=1) if validation else None
    probe = ProbeClassifier("gap").fit(*blobs(600), validation=val)
    tokens, labels = blobs(4000, seed=2)
    assert 0.5 < (accuracy := probe.score(tokens, labels)) < 0.9
    assert abs(probe.predict_proba(tokens).max(1).mean() - accuracy) < 0.06


def test_probabilities_are_calibrated_on_many_images_in_bursts(monkeypatch):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 500)
    labels, scenes = torch.arange(3000) // 5 % 4, torch.arange(3000) // 5
    centres = 0.1 * torch.randn(4, 400)
    x = centres[labels] + torch.randn(600, 400)[scenes] + 0.3 * torch.randn(3000, 400)
    groups = join_bursts(x, labels, torch.arange(3000))
    probe = ProbeClassifier("gap").fit(x, labels, groups)
    test = centres[labels] + 1.09**0.5 * torch.randn(3000, 400)
    assert 0.4 < (accuracy := probe.score(test, labels)) < 0.9
    assert abs(probe.predict_proba(test).max(1).mean() - accuracy) < 0.05


def test_a_small_validation_set_does_not_judge_alone():
    def judges(validation):
        return ProbeClassifier("gap").fit(*blobs(300), validation=blobs(validation)).held_out_

    assert judges(16).indices.tolist() == list(range(316))
    assert judges(200).indices.tolist() == list(range(300, 500))


def test_the_iterative_fit_learns_from_the_images_outside_its_sample(monkeypatch):
    probe, train, test = ProbeClassifier("bcnn", 8), blobs(1000), blobs(2000, seed=2)
    exact = probe.fit(*train).score(*test)
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 50)
    few, ours = probe.fit_sample(*train).score(*test), probe.fit(*train).score(*test)
    assert ours > few + 0.03 and ours > exact - 0.08


def test_validation_images_are_judged_only_on_classes_in_the_sample(monkeypatch):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 50)
    probe = ProbeClassifier("gap").fit_sample(*blobs(400, 20), validation=blobs(200, 20))
    judged = probe.held_out_
    of_train, of_val = judged.labels[judged.indices < 400], judged.labels[judged.indices >= 400]
    assert len(of_val) == 50 and of_val.unique().equal(of_train.unique())


def test_a_rare_class_is_found():
    (tokens, labels), (test, truth) = blobs(2500), blobs(1000, seed=2)
    kept = (labels > 0) | (np.arange(2500) < 100)
    probe = ProbeClassifier("gap").fit(tokens[kept], labels[kept])
    assert (probe.predict(test[truth == 0]) == 0).mean() > 0.5


def test_the_temperature_is_recovered_and_stays_finite():
    scores = torch.randn(20000, 4, dtype=torch.float64)
    labels = torch.multinomial((3 * scores).softmax(1), 1)[:, 0]
    assert fit_inverse_temperature(scores, labels) == pytest.approx(3, rel=0.03)
    perfect = one_hot(torch.arange(18) % 3).double()
    sharp = fit_inverse_temperature(perfect, torch.arange(18) % 3) * perfect
    assert sharp.softmax(1).max() == pytest.approx(19 / 20, abs=1e-3)


def test_bursts_inflate_scores_a_score_but_kinds_within_a_class_do_not():
    labels, alone = torch.arange(240) // 3 % 2, torch.arange(240)
    shots = torch.randn(80, 64).repeat_interleave(3, 0) + 0.3 * torch.randn(240, 64)
    assert bursts_inflate_scores(shots, labels, alone, join_bursts(shots, labels, alone))
    assert not bursts_inflate_scores(
        shots, labels, alone // 3, join_bursts(shots, labels, alone // 3)
    )
    kinds = torch.randn(8, 64)[alone // 3 % 8] + 0.3 * torch.randn(240, 64)
    joined = join_bursts(kinds, labels, alone)
    assert len(joined.unique()) < 60 and not bursts_inflate_scores(kinds, labels, alone, joined)


def test_new_shots_of_known_scenes_are_told_from_new_scenes():
    scenes, labels = torch.randn(60, 64), torch.arange(40) % 2
    shots = scenes[20:] + 0.1 * torch.randn(40, 64)
    assert shows_a_known_scene(shots, scenes[:40], labels).tolist() == [True] * 20 + [False] * 20


def test_bursts_are_left_out_together_but_a_dense_class_is_not_one_burst():
    scenes = torch.randn(20, 64).repeat_interleave(4, 0)
    labels, alone = torch.arange(80) // 40, torch.arange(80)
    groups = join_bursts(scenes + 0.1 * torch.randn(80, 64), labels, alone)
    assert (groups.view(20, 4) == groups[::4, None]).all() and len(groups.unique()) == 20
    assert join_bursts(torch.randn(80, 64), labels, alone).equal(alone)
    kinds = torch.randn(6, 64)[torch.arange(80) // 14] + 0.01 * torch.randn(80, 64)
    assert 1 < join_bursts(kinds, labels, alone).bincount().max() <= 12


def test_a_sample_keeps_rare_classes_and_ten_images_of_each_class_that_it_takes(monkeypatch):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 105)
    skewed = torch.tensor([0] * 900 + [1] * 95 + [2] * 5)
    assert sorted(skewed[draw_sample(skewed)].bincount().tolist()) == [5, 50, 50]
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 200)
    many = torch.arange(3000) % 100
    assert many[draw_sample(many)].unique(return_counts=True)[1].tolist() == [10] * 20


def test_the_projection_keeps_the_strongest_directions_of_each_layer():
    moment = torch.diag(torch.tensor([1.0, 9, 4, 7, 2, 3]))
    assert principal_directions(moment, 2).argmax(1).tolist() == [1, 3]
    assert principal_directions(moment, 4, groups=2).argmax(1).tolist() == [1, 2, 0, 2]

"""The probe's solvers against scikit-learn's, and its leave-out scores against real refits."""

import tempfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from support import relative_error
from torch.nn.functional import one_hot

from spdlib.joined import Branch
from spdlib.probe import Probe, fit, iterative
from spdlib.probe.held_out import draw_sample, fit_sharpness, join_bursts
from spdlib.probe.pooled import principal_directions, start_branch
from spdlib.probe.ridge import KernelRidge, balancing_weights

CPU = torch.device("cpu")


def refit(x, labels, weights, penalty, classes):
    return Ridge(penalty, solver="svd").fit(x, one_hot(labels, classes).double(), weights)


class Blobs:
    """Features (channels, 3, 3) around a centre for each class."""

    def __init__(self, images, classes=5, channels=12, seed=0):
        centres = torch.randn(classes, channels, 1, 1, generator=torch.Generator().manual_seed(9))
        generator = torch.Generator().manual_seed(seed)
        self.labels = torch.arange(images) % classes
        noise = torch.randn(images, channels, 3, 3, generator=generator)
        self.x = centres[self.labels] + 5 * noise

    def batches(self, source, indices):
        return iter(self.x[indices].split(100))


@torch.no_grad()
def fitted(train, scratch, val=None, head="bcnn"):
    """A function from features to logits, and the chosen trial."""
    branch = Branch("last", 12, head, 8, {}, "pca")
    part = start_branch("last", branch, train, fit.kernel_sample(train.labels))
    probe = Probe([part, part], train, 5, torch.arange(len(train.labels)), val)
    trial = probe.best_trial()
    weight, bias = probe.classifier(trial, scratch)
    return torch.no_grad()(lambda x: branch(x).repeat(1, 2) @ weight.T + bias), trial


@given(
    st.integers(0, 2**31), st.sampled_from([3, 60]), st.sampled_from(fit.PENALTIES), st.booleans()
)
def test_leave_out_scores_equal_refits_with_repeats_and_a_rare_class(seed, width, penalty, grouped):
    torch.manual_seed(seed)
    x = torch.randn(24, width, dtype=torch.float64)
    x[5], x[6], x[15] = x[4], x[4], x[14]
    x -= x.mean(0)
    labels = torch.tensor([0] * 12 + [1] * 10 + [2] * 2)
    groups = torch.randint(12, (24,)) if grouped else torch.arange(24)
    weights = balancing_weights(labels)
    scores = KernelRidge(x @ x.T, one_hot(labels), weights).leave_out(penalty, groups)
    for group in groups.unique():
        out = groups == group
        expected = refit(x[~out], labels[~out], weights[~out], penalty, 3).predict(x[out])
        torch.testing.assert_close(scores[out], torch.tensor(expected), rtol=0, atol=1e-8)


@pytest.mark.parametrize("width", [20, 400])
@pytest.mark.parametrize("penalty", [0.001, 1.0])
def test_both_solvers_are_scikit_learns_ridge(width, penalty, monkeypatch):
    monkeypatch.setattr(iterative, "BLOCK_ENTRIES", 64 * width)
    monkeypatch.setattr(iterative, "TOLERANCE", 1e-5)
    x = (torch.randn(150, width) / torch.arange(2, width + 2) ** 0.5 + 0.05).half().float()
    labels = (torch.rand(150) ** 2 * 4).long()
    weights = balancing_weights(labels)
    expected = refit(x.double(), labels, weights, penalty, 4)
    alpha, bias = KernelRidge(x.double() @ x.double().T, one_hot(labels), weights).solve(penalty)
    solutions = [(x.double().T @ alpha, bias)]
    with tempfile.TemporaryFile() as file:
        stored = iterative.DiskMatrix(file, width, CPU)
        stored.append(x)
        precondition = iterative.make_preconditioner(x[:40] - x[:40].mean(0), len(x), penalty)
        start = torch.zeros(width, 4)
        solutions.append(iterative.solve(stored, labels, weights, penalty, precondition, start))
    for weight, bias in solutions:
        assert relative_error(weight.T, torch.tensor(expected.coef_)) < 5e-3
        assert (bias - torch.tensor(expected.intercept_)).abs().max() < 5e-3


@pytest.mark.parametrize("with_val", [False, True])
@pytest.mark.parametrize("kernel_images", [600, 200], ids=["kernel", "iterative"])
def test_probabilities_are_calibrated(kernel_images, with_val, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "KERNEL_IMAGES", kernel_images)
    val = Blobs(600, seed=1) if with_val else None
    model, _ = fitted(
        Blobs(3 * kernel_images if kernel_images < 600 else 600), tmp_path, val, "gap"
    )
    test = Blobs(4000, seed=2)
    confidence, guesses = model(test.x).softmax(1).max(1)
    accuracy = (guesses == test.labels).float().mean()
    assert 0.5 < accuracy < 0.9
    assert abs(confidence.mean() - accuracy) < 0.06


def test_the_iterative_fit_learns_from_the_images_outside_its_sample(tmp_path, monkeypatch):
    train, test = Blobs(1000), Blobs(2000, seed=2)
    models = [fitted(train, tmp_path)[0], fitted(Blobs(50), tmp_path)[0]]
    monkeypatch.setattr(fit, "KERNEL_IMAGES", 50)
    models.append(fitted(train, tmp_path)[0])
    exact, few, ours = ((m(test.x).argmax(1) == test.labels).float().mean() for m in models)
    assert ours > few + 0.03 and ours > exact - 0.08


def test_validation_images_are_judged_only_on_classes_in_the_sample(monkeypatch):
    monkeypatch.setattr(fit, "KERNEL_IMAGES", 50)
    train, val = Blobs(400, classes=20), Blobs(200, classes=20)
    judged = val.labels[fit.judged_images(train.labels, val.labels)]
    assert len(judged) == 50
    assert judged.unique().equal(train.labels[fit.kernel_sample(train.labels)].unique())


def test_a_rare_class_is_found(tmp_path):
    train, test = Blobs(2500), Blobs(1000, seed=2)
    kept = (train.labels > 0) | (torch.arange(2500) < 100)
    train.x, train.labels = train.x[kept], train.labels[kept]
    model, _ = fitted(train, tmp_path, head="gap")
    assert (model(test.x[test.labels == 0]).argmax(1) == 0).float().mean() > 0.5


def test_sharpness_is_recovered_and_stays_finite():
    scores = torch.randn(20000, 4, dtype=torch.float64)
    labels = torch.multinomial((3 * scores).softmax(1), 1)[:, 0]
    assert fit_sharpness(scores, labels) == pytest.approx(3, rel=0.03)
    perfect = one_hot(torch.arange(18) % 3).double()
    sharp = fit_sharpness(perfect, torch.arange(18) % 3) * perfect
    assert sharp.softmax(1).max() == pytest.approx(19 / 20, abs=1e-3)


def test_bursts_are_left_out_together_but_a_dense_class_is_not_one_burst():
    scenes = torch.randn(20, 64).repeat_interleave(4, 0)
    labels, alone = torch.arange(80) // 40, torch.arange(80)
    groups = join_bursts(scenes + 0.1 * torch.randn(80, 64), labels, alone)
    assert (groups.view(20, 4) == groups[::4, None]).all() and len(groups.unique()) == 20
    assert join_bursts(torch.randn(80, 64), labels, alone).equal(alone)
    kinds = torch.randn(6, 64)[torch.arange(80) // 14] + 0.01 * torch.randn(80, 64)
    assert 1 < join_bursts(kinds, labels, alone).bincount().max() <= 12


def test_a_sample_keeps_rare_classes_and_ten_images_of_each_class_that_it_takes():
    skewed = torch.tensor([0] * 900 + [1] * 95 + [2] * 5)
    assert sorted(skewed[draw_sample(skewed, 105)].bincount().tolist()) == [5, 50, 50]
    many = torch.arange(3000) % 100
    assert many[draw_sample(many, 200)].unique(return_counts=True)[1].tolist() == [10] * 20


def test_the_projection_keeps_the_strongest_directions_of_each_layer():
    moment = torch.diag(torch.tensor([1.0, 9, 4, 7, 2, 3]))
    assert principal_directions(moment, 2).argmax(1).tolist() == [1, 3]
    assert principal_directions(moment, 4, groups=2).argmax(1).tolist() == [1, 2, 0, 2]

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_agrees, correlated_features, relative_error

from spdlib import create_head, reference
from spdlib.functional import projected_steps
from spdlib.functional.isice import isice
from spdlib.functional.isice_bound import ERROR_BUDGET, plan_inverses
from spdlib.functional.newton_schulz import scalar_z

SETTINGS = [
    {},
    {"iterations": 0},
    {"iterations": 1},
    {"iterations": 2},
    {"iterations": 20},
    {"sparsity": 0.0},
    {"sparsity": 1.0, "step_size": 5.0},
    {"step_size": 20.0},
]


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_matches_the_literal_formula(options, products):
    for d, n in [(33, 9), (24, 24), (31, 49), (97, 50)]:
        fast = partial(isice, products=products, **options)
        assert_agrees(fast, partial(reference.isice, **options), correlated_features(1, d, n))


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5, "step_size": 5.0}], ids=str)
@pytest.mark.parametrize("n", [49, 300])
def test_matches_at_the_published_width(n, options):
    x = correlated_features(1, 256, n)
    assert_agrees(partial(isice, **options), partial(reference.isice, **options), x)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-6), (torch.float32, 1e-2)])
def test_the_loop_does_what_the_literal_loop_does(dtype, limit):
    """The loop moves the output by a fraction of a percent, so compare the move itself."""
    x = correlated_features(1, 256, 49)
    move = reference.isice(x) - reference.isice(x, iterations=0)
    after, before = (create_head("isice", 256, dim=None, iterations=n) for n in (5, 0))
    x = x[..., None].to(dtype)
    assert relative_error(after(x) - before(x), move) < limit


def test_long_steps_make_exact_zeros():
    x = correlated_features(1, 64, 49)
    zeros = isice(x, 0.1, 5.0) == 0
    assert zeros.float().mean() > 0.05
    assert torch.equal(zeros, reference.isice(x, 0.1, 5.0) == 0)


def test_the_published_setting_needs_no_matrix_product_in_its_loop():
    assert plan_inverses(256, 0.01, 1.0, 5, torch.float32).is_cheapest()


def test_the_truncated_inverse_is_decreasing_and_convex_as_the_bound_assumes():
    g = scalar_z(torch.linspace(0, 1, 4001, dtype=torch.float64), 7).square()
    assert (g.diff() < 0).all()
    assert (g.diff(n=2) > 0).all()


@given(
    d=st.sampled_from([64, 101, 128]),
    rank=st.integers(1, 128),
    sparsity=st.sampled_from([0, 0.01, 0.1, 1]),
    step_size=st.sampled_from([0.1, 1, 5]),
)
def test_the_bound_holds_on_flat_spectra_of_any_rank(d, rank, sparsity, step_size):
    """Flat spectra make tr S smallest, which is the bound's worst case."""
    rank = min(rank, d)
    basis, _ = torch.linalg.qr(torch.randn(1, d, rank, dtype=torch.float64))
    x = torch.cat([basis, -basis], -1)
    plan = plan_inverses(d, sparsity, step_size, 5, torch.float32)
    expected = reference.isice(x, sparsity, step_size)
    error = relative_error(isice(x, sparsity, step_size, plan=plan), expected)
    assert error < ERROR_BUDGET[torch.float32]


def test_white_features_at_the_published_width_stay_within_the_tolerance():
    x = torch.cat([torch.eye(256), -torch.eye(256)], 1)[None]
    assert relative_error(isice(x), reference.isice(x.double())) < 2e-5


@pytest.mark.parametrize("modulate", ["step_size", "sparsity", "both"])
def test_modulators(modulate):
    head = create_head("isice", 12, dim=None, modulate=modulate, beta=0.5).double()
    x = correlated_features(3, 12, 196)
    outputs = {
        name: m.perceptron(x.mean(1))[..., None] for name, m in head.pooling.modulators.items()
    }
    settings = {}
    if modulate != "sparsity":
        settings["step_size"] = 2 * torch.sigmoid(1.5 * outputs["step_size"])
    if modulate != "step_size":
        settings["sparsity"] = 0.09 * torch.sigmoid(5 * (outputs["sparsity"] - 0.005))
    penalty = -0.5 * sum(value.mean().log() for value in settings.values())
    expected = reference.isice(x, **settings)
    output = head(x.view(3, 12, 14, 14))
    assert relative_error(output, expected) < 1e-9
    assert relative_error(head.penalty, penalty) < 1e-9
    gradients = [
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(head.parameters()))])
        for loss in (output.square().sum() + head.penalty, expected.square().sum() + penalty)
    ]
    assert relative_error(*gradients) < 1e-6


def test_the_three_normalisations():
    x = correlated_features(2, 12, 30)
    head = partial(create_head, "isice", 12, dim=None)
    by_root = head().matrix(x)
    s = by_root * reference.trace(by_root)
    assert relative_error(head(normalise="trace").matrix(x), s / reference.trace(s)) < 1e-12
    variance = reference.trace(reference.covariance(x))
    assert relative_error(head(normalise="covariance").matrix(x), s / variance) < 1e-12
    no_steps = head(normalise="covariance", iterations=0)
    assert relative_error(no_steps(x), reference.precision(x)) < 1e-12


@pytest.mark.parametrize("free_to_look", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("per_image", [False, True])
def test_steps_with_one_gradient_and_their_slopes(free_to_look, per_image, monkeypatch):
    """Many of these entries cross 0, where one long step is no substitute for four."""
    monkeypatch.setattr(projected_steps, "may_branch_on", lambda x: free_to_look)
    s, g = (torch.randn(3, 200, dtype=torch.float64, requires_grad=True) for _ in range(2))
    tensors = [torch.rand(3, 1, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    sparsity, step_size = tensors if per_image else (0.3, 0.7)
    fractions, expected = [1, 0.75, 0.5, 0.25], s
    for fraction in fractions:
        step = fraction * step_size
        positive = (expected.relu() + step * (g - sparsity)).relu()
        expected = positive - ((-expected).relu() - step * (g + sparsity)).relu()
    output = projected_steps.projected_steps(s, g, sparsity, step_size, fractions)
    inputs, upstream = [s, g, *tensors * per_image], torch.randn_like(s)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(z, inputs, upstream) for z in (output, expected))
    )


@given(
    d=st.sampled_from([32, 48, 64, 96, 160]),
    n=st.sampled_from([9, 49, 196]),
    decay=st.floats(0, 2),
    sparsity=st.sampled_from([0, 0.01, 0.1]),
    step_size=st.sampled_from([0.1, 1, 5]),
)
@settings(max_examples=30)
def test_the_shortcuts_stay_within_their_budget(d, n, decay, sparsity, step_size):
    """float32's plan runs in float64, so that the shortcuts' error is all there is."""
    torch.manual_seed(d + n)
    x = (torch.randn(d, d) / torch.arange(1, d + 1) ** decay @ torch.randn(1, d, n)).double()
    plan = plan_inverses(d, sparsity, step_size, 5, torch.float32)
    output = isice(x, sparsity, step_size, plan=plan)
    assert (
        relative_error(output, reference.isice(x, sparsity, step_size))
        < ERROR_BUDGET[torch.float32]
    )

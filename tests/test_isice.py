from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_agrees, correlated_features, relative_error

from spdlib import create_head, reference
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

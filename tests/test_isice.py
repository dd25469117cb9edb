from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_agrees, correlated_features, output_and_gradient, relative_error
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from spdlib import create_head, reference
from spdlib.functional.isice import isice, projected_steps
from spdlib.functional.isice_bound import ERROR_BUDGET, plan_steps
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
    plan = plan_steps(d, sparsity, step_size, 5, torch.float32)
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


def test_steps_along_one_gradient_and_their_slopes():
    """Many of these entries cross 0."""
    s, g = (torch.randn(3, 200, dtype=torch.float64, requires_grad=True) for _ in range(2))
    steps, upstream, expected = [0.7, 0.5, 0.3, 0.1], torch.randn_like(s), s
    for step in steps:
        positive = (expected.relu() + step * (g - 0.3)).relu()
        expected = positive - ((-expected).relu() - step * (g + 0.3)).relu()
    output = projected_steps(s, g, 0.3, steps)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(z, [s, g], upstream) for z in (output, expected))
    )


@pytest.mark.parametrize("change", [{"iterations": 1}, {"sparsity": 0.5}, {"step_size": 20.0}])
def test_an_option_may_be_changed_on_a_built_head(change):
    head, x = create_head("isice", 12, dim=None), correlated_features(2, 12, 30)
    for name, value in change.items():
        setattr(head.pooling, name, value)
    assert relative_error(head(x), reference.isice(x, **change)) < 1e-9


@given(
    d=st.sampled_from([32, 48, 64, 96, 160]),
    n=st.sampled_from([9, 49, 196]),
    decay=st.floats(0, 2),
    sparsity=st.sampled_from([0, 0.01, 0.1]),
    step_size=st.sampled_from([0.1, 1, 5]),
)
@settings(max_examples=30)
def test_the_savings_stay_within_their_budget(d, n, decay, sparsity, step_size):
    """float32's plan runs in float64, so that the savings' error is all there is."""
    torch.manual_seed(d + n)
    x = (torch.randn(d, d) / torch.arange(1, d + 1) ** decay @ torch.randn(1, d, n)).double()
    plan = plan_steps(d, sparsity, step_size, 5, torch.float32)
    output = isice(x, sparsity, step_size, plan=plan)
    assert (
        relative_error(output, reference.isice(x, sparsity, step_size))
        < ERROR_BUDGET[torch.float32]
    )


@pytest.mark.parametrize(("d", "n"), [(32, 196), (48, 196), (96, 49), (256, 49)])
def test_the_float32_gradient_at_the_published_settings(d, n):
    x = correlated_features(2, d, n).float()
    output, gradient = output_and_gradient(isice, x)
    expected, expected_gradient = output_and_gradient(reference.isice, x.double())
    assert relative_error(output, expected) < 2e-5
    assert relative_error(gradient, expected_gradient) < 1e-4


def test_steps_that_are_too_long_for_one_gradient_each_get_their_own():
    x = correlated_features(2, 32, 196).float()
    assert relative_error(isice(x, 0.1, 5.0), reference.isice(x.double(), 0.1, 5.0)) < 2e-5


@pytest.mark.parametrize("n", [9, 80])
def test_a_batch_of_gradients(n):
    x = correlated_features(2, 64, n).float().requires_grad_()
    output = isice(x)
    upstream = torch.randn(3, *output.shape)
    each = [torch.autograd.grad(output, x, one, retain_graph=True)[0] for one in upstream]
    (together,) = torch.autograd.grad(output, x, upstream, is_grads_batched=True)
    assert relative_error(together, torch.stack(each)) < 1e-5


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore")
def test_a_traced_head_does_not_keep_its_first_input():
    head, (first, second) = create_head("isice", 64, dim=None), torch.randn(2, 2, 64, 5, 5)
    assert relative_error(torch.jit.trace(head, first)(second), head(second)) < 2e-5


@pytest.mark.parametrize(("d", "n"), [(32, 196), (64, 49), (64, 196), (256, 49)])
def test_checkpointing_may_keep_the_products(d, n):
    x = (correlated_features(2, d, n) * torch.randn(2, d, 1).exp()).float()
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    checkpointed = partial(checkpoint, isice, use_reentrant=False, context_fn=keep)
    torch.testing.assert_close(output_and_gradient(checkpointed, x), output_and_gradient(isice, x))

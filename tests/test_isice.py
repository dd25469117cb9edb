from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_agrees, correlated_features, output_and_gradient, relative_error
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from spdlib import create_head, laws, reference
from spdlib.functional import isice_shortcut, projected_steps
from spdlib.functional.covariance import unit_covariance, unit_features
from spdlib.functional.isice import isice
from spdlib.functional.isice_bound import ERROR_BUDGET, plan_inverses
from spdlib.functional.isice_opposed import step_opposed
from spdlib.functional.newton_schulz import scalar_z
from spdlib.laws import numerics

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
    fractions = [1, 0.75, 0.5, 0.25]
    expected = literal_steps(s, g, sparsity, [fraction * step_size for fraction in fractions])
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


def literal_steps(s, g, sparsity, steps):
    for step in steps:
        s = (s.relu() + step * (g - sparsity)).relu() - ((-s).relu() - step * (g + sparsity)).relu()
    return s


@pytest.mark.parametrize("steps", [[1.0], [1, 0.75, 0.5, 0.25], [0.1] * 9])
def test_the_closed_form_for_opposed_entries(steps):
    s = (3 * torch.randn(500, dtype=torch.float64)).requires_grad_()
    g = (-s.detach().sign() * (0.3 + torch.rand_like(s))).requires_grad_()
    end = literal_steps(s, g, 0.3, steps)
    expected = torch.stack([end.detach(), *torch.autograd.grad(end.sum(), [s, g])])
    actual = step_opposed(s.detach().numpy(), g.detach().numpy(), 0.3, np.array(steps))
    torch.testing.assert_close(torch.from_numpy(actual), expected)


@pytest.mark.parametrize(("d", "n"), [(32, 60), (40, 9), (150, 20)])
def test_the_shortcut_is_the_loop_with_one_gradient(d, n, monkeypatch):
    """Long steps make the opposed entries and the gradient through G large enough to be seen."""
    x = correlated_features(3, d, n) * torch.randn(3, d, 1).mul(0.7).exp()
    plan = plan_inverses(d, 0.005, 200.0, 5, torch.float32)
    monkeypatch.setattr(type(plan), "sharing_error", lambda *_: 0.0)
    opposed = []

    def literal(x):
        a = reference.covariance(x)
        a = a / reference.trace(a)
        s = reference.truncated_inverse(a, 7)
        g = reference.truncated_inverse(s, 7) - a
        opposed.append((g * s.sign() < -0.005).triu(1).sum())
        return reference.upper_triangle(literal_steps(s, g, 0.005, [200, 150, 100, 50]))

    def fast(x):
        y, _ = unit_covariance(x) if n > d else unit_features(x)
        return isice_shortcut.shortcut(y, 0.005, 200.0, plan)

    for actual, expected in zip(*(output_and_gradient(f, x) for f in (fast, literal)), strict=True):
        assert relative_error(actual, expected) < 1e-6
    assert opposed[0] > 0 or d > 100


@pytest.mark.parametrize(("d", "n"), [(32, 196), (48, 196), (96, 49), (256, 49)])
def test_the_published_settings_take_one_decomposition(d, n, monkeypatch):
    monkeypatch.delattr("spdlib.functional.isice._ascend")
    x = correlated_features(2, d, n).float()
    output, gradient = output_and_gradient(isice, x)
    expected, expected_gradient = output_and_gradient(reference.isice, x.double())
    assert relative_error(output, expected) < 2e-5
    assert relative_error(gradient, expected_gradient) < 1e-4


def test_steps_that_are_too_long_for_one_gradient_each_get_their_own():
    x = correlated_features(2, 32, 196).float()
    plan = plan_inverses(32, 0.1, 5.0, 5, torch.float32)
    assert isice_shortcut.shortcut(unit_covariance(x)[0], 0.1, 5.0, plan) is None
    assert relative_error(isice(x, 0.1, 5.0), reference.isice(x.double(), 0.1, 5.0)) < 2e-5


@pytest.mark.parametrize("n", [9, 80])
def test_the_shortcut_takes_a_batch_of_gradients(n):
    x = correlated_features(2, 64, n).float().requires_grad_()
    output = isice(x)
    upstream = torch.randn(3, *output.shape)
    each = [torch.autograd.grad(output, x, one, retain_graph=True)[0] for one in upstream]
    (together,) = torch.autograd.grad(output, x, upstream, is_grads_batched=True)
    assert relative_error(together, torch.stack(each)) < 1e-5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_head_does_not_keep_its_first_input():
    head, (first, second) = create_head("isice", 64, dim=None), torch.randn(2, 2, 64, 5, 5)
    assert relative_error(torch.jit.trace(head, first)(second), head(second)) < 2e-5


@pytest.mark.parametrize("law", [law for law in laws.LAWS if law is not numerics.on_a_gpu])
def test_the_laws_hold_at_a_width_that_takes_the_shortcut(law, monkeypatch):
    for module in (laws.tools, laws.inputs, laws.derivatives, numerics):
        monkeypatch.setattr(module, "WIDTH", 32)
    assert law("isice") is None


@pytest.mark.parametrize(("d", "n"), [(32, 196), (64, 49), (64, 196), (256, 49)])
def test_checkpointing_may_keep_the_products(d, n):
    x = (correlated_features(2, d, n) * torch.randn(2, d, 1).exp()).float()
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    checkpointed = partial(checkpoint, isice, use_reentrant=False, context_fn=keep)
    torch.testing.assert_close(output_and_gradient(checkpointed, x), output_and_gradient(isice, x))

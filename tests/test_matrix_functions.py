"""The spectral primitive and the functions on it, against the literal formulas."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_agrees, correlated_features, output_and_gradient, relative_error

from spdlib import create_head, reference
from spdlib.functional import roots
from spdlib.functional.covariance import covariance, gram, gram_triangle
from spdlib.functional.spectral import matrix_function
from spdlib.functional.triangle import symmetric_matrix, upper_triangle

SIZES = [(33, 9), (17, 16), (16, 16), (15, 49), (1, 5), (97, 50)]


@given(st.integers(1, 40))
def test_triangles_are_row_major_and_reversible(d):
    a = gram(torch.randn(2, 3, d, 4))
    a = a + a.mT
    assert torch.equal(upper_triangle(a), reference.upper_triangle(a))
    assert torch.equal(symmetric_matrix(upper_triangle(a)), a)


@pytest.mark.parametrize("d", [127, 128, 301])
def test_the_triangle_of_a_wide_gram_matrix(d):
    x = correlated_features(2, d, 3)
    assert_agrees(gram_triangle, lambda x: reference.upper_triangle(x @ x.mT), x)


def test_covariance():
    assert_agrees(covariance, reference.covariance, correlated_features(2, 7, 5))


@pytest.mark.parametrize("products", [False, True])
@pytest.mark.parametrize("iterations", [0, 1, 2, 5, 7, 12, 20])
@pytest.mark.parametrize("name", ["isqrt_cov", "precision"])
def test_newton_schulz_heads(name, iterations, products):
    for d, n in SIZES:
        assert_agrees(
            partial(getattr(roots, name), iterations=iterations, products=products),
            partial(getattr(reference, name), iterations=iterations),
            correlated_features(2, d, n),
        )


def test_many_iterations_reach_the_root_and_the_inverse():
    x = correlated_features(2, 9, 60)
    sigma = reference.covariance(x)
    root = symmetric_matrix(roots.isqrt_cov(x, 64))
    assert relative_error(root @ root, sigma) < 1e-10
    assert relative_error(symmetric_matrix(roots.precision(x, 64)), sigma.inverse()) < 1e-8


@pytest.mark.parametrize("name", ["isqrt_cov", "precision", "improved_bcnn"])
def test_the_most_iterations_stay_finite_on_singular_features(name):
    for x in (torch.zeros(2, 8, 2, 2), torch.randn(2, 8, 2, 2), torch.randn(2, 8, 2, 4)):
        output, gradient = output_and_gradient(create_head(name, 8, dim=None, iterations=64), x)
        assert output.isfinite().all()
        assert gradient.isfinite().all()


@pytest.mark.parametrize(("d", "n"), SIZES[:4])
@pytest.mark.parametrize("iterations", [0, 1, 5])
def test_improved_bcnn(d, n, iterations):
    head = create_head("improved_bcnn", d, dim=None, iterations=iterations)
    literal = partial(reference.improved_bcnn, iterations=iterations)
    assert_agrees(lambda x: head(x[..., None]), literal, correlated_features(2, d, n))


EIGENVALUE_HEADS = [
    ("mpn_cov", {}),
    ("mpn_cov", {"power": 0.3, "ridge": 0.1}),
    ("mpn_cov", {"power": 1.0}),
    ("deepcov", {}),
    ("deepkspd", {"theta": 0.5}),
]


@pytest.mark.parametrize(("name", "options"), EIGENVALUE_HEADS)
def test_eigenvalue_heads(name, options):
    fast, literal = (partial(getattr(module, name), **options) for module in (roots, reference))
    assert_agrees(fast, literal, correlated_features(2, 15, 49))
    # With n < d eigenvalues repeat, and the literal gradient is not finite: use differences.
    x = correlated_features(2, 33, 9)
    assert relative_error(fast(x), literal(x)) < 1e-6
    limit = max(2e-5, 3 * relative_error(literal(x.float()), literal(x)))
    assert relative_error(fast(x.float()), literal(x)) < limit
    direction, weights = torch.randn_like(x), torch.randn_like(literal(x))
    slope = ((literal(x + 1e-5 * direction) - literal(x - 1e-5 * direction)) * weights).sum() / 2e-5
    (gradient,) = torch.autograd.grad(fast(x.requires_grad_()), x, weights)
    assert relative_error((gradient * direction).sum(), slope) < 1e-6


@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_ridge_gives_the_exact_root(n, dtype):
    x = correlated_features(2, 12, n).to(dtype)
    output, gradient = output_and_gradient(partial(roots.mpn_cov, ridge=0), x)
    root = symmetric_matrix(output.double())
    assert relative_error(root @ root, reference.covariance(x.double())) < 1e-6
    assert gradient.isfinite().all()


@pytest.mark.parametrize("gap", [0, 1e-14, 1e-10, 1e-7, 1e-5, 1e-3])
def test_the_gradient_is_right_at_and_near_ties(gap):
    """exp is the one function whose matrix version torch differentiates without eigenvectors."""
    u, _ = torch.linalg.qr(torch.randn(6, 6, dtype=torch.float64))
    a = u * torch.tensor([0, 0, gap, 1, 1, 1 + gap], dtype=torch.float64) @ u.T
    _, gradient = output_and_gradient(lambda a: matrix_function(a, torch.exp), a)
    _, expected = output_and_gradient(lambda a: torch.matrix_exp((a + a.T) / 2), a)
    assert relative_error(gradient, expected) < 1e-9


@pytest.mark.parametrize("name", ["mpn_cov", "deepcov", "deepkspd"])
@pytest.mark.parametrize("copies", [1, 2], ids=["repeated", "repeated and zero"])
def test_heads_pass_gradcheck_at_repeated_eigenvalues(name, copies):
    white = torch.cat([torch.eye(4), -torch.eye(4)], 1).double()
    x = white.repeat(copies, 1)[None].requires_grad_()
    assert torch.autograd.gradcheck(getattr(roots, name), x)


def test_deepkspd_learns_theta():
    head = create_head("deepkspd", 6, dim=None).double()
    x, theta = correlated_features(2, 6, 9), head.pooling.log_theta.detach().requires_grad_()
    head(x[..., None]).square().sum().backward()
    reference.deepkspd(x, theta.exp()).square().sum().backward()
    assert relative_error(head.pooling.log_theta.grad, theta.grad) < 1e-6


@pytest.mark.parametrize("name", ["isqrt_cov", "precision"])
@given(st.sampled_from([(64, 100), (128, 49), (96, 200)]), st.floats(0, 4), st.integers(0, 99))
def test_eigh_is_within_tolerance_however_fast_the_spectrum_decays(name, size, decay, seed):
    torch.manual_seed(seed)
    d, n = size
    x = torch.randn(d, d) / torch.arange(1, d + 1) ** decay @ torch.randn(2, d, n)
    output = getattr(roots, name)(x, products=False)
    assert relative_error(output, getattr(reference, name)(x.double())) < 2e-5

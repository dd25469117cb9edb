"""Roots, powers, logarithms and inverses of second moments.

Features are (B, d, n) and results are triangles (B, T). Given k groups of channels,
(B, k, d/k, n), each function returns the triangles (B, k, ·) of the blocks, with traces and norms
taken over the whole block-diagonal matrix. `products` forces matrix products or `eigh`.
"""

import math
from functools import partial

import torch
from torch import Tensor

from spdlib.functional import newton_schulz
from spdlib.functional.covariance import gram, per_image
from spdlib.functional.derivatives import with_autograd_fallback
from spdlib.functional.dtypes import on_cpu_if_mps, promote_if_needed
from spdlib.functional.normalise import FLOOR, unit_length
from spdlib.functional.spectral import (
    by_eigenvalues,
    decompose_semidefinite,
    function_of_covariance,
    matrix_function,
    nudged_differences,
    working_size,
)
from spdlib.functional.triangle import add_to_diagonal_, upper_triangle


@with_autograd_fallback
def isqrt_cov(x: Tensor, iterations: int = 5, products: bool | None = None) -> Tensor:
    """√(tr Σ)·Y_N, with Y_N from Newton–Schulz on Σ/tr Σ."""
    root = newton_schulz.root(x, working_size(x), iterations, products)
    triangle, trace = function_of_covariance(_precise_enough(x, iterations), root)
    return (triangle * trace.sqrt()).to(x.dtype)


@with_autograd_fallback
def precision(x: Tensor, iterations: int = 7, products: bool | None = None) -> Tensor:
    """Z_N²/tr Σ, with Z_N from Newton–Schulz on Σ/tr Σ."""
    inverse = newton_schulz.inverse(x, working_size(x), iterations, products)
    triangle, trace = function_of_covariance(_precise_enough(x, iterations), inverse)
    return (triangle * trace.reciprocal()).to(x.dtype)


@with_autograd_fallback
def maxexp(
    x: Tensor, power: int = 150, products: bool | None = None, centred: bool = True
) -> Tensor:
    """I − (I − Σ/tr Σ)^power. Without `centred`, XXᵀ/n takes the place of Σ."""
    if products is None:  # Two of the power's bits cost about as much as a Newton–Schulz step.
        steps = power.bit_length() // 2 + 1
        products = newton_schulz.products_are_faster(x, working_size(x), steps)
    y = promote_if_needed(x, power > 2.25**newton_schulz.FLOAT32_STEPS)
    saturation = newton_schulz.saturation(power, products)
    return function_of_covariance(y, saturation, centred)[0].to(x.dtype)


@on_cpu_if_mps
@with_autograd_fallback
def mpn_cov(x: Tensor, power: float = 0.5, ridge: float = 1e-3, centred: bool = True) -> Tensor:
    """(Σ + εI)^power, with ε = ridge·tr(Σ)/d. Without `centred`, XXᵀ/n takes the place of Σ."""
    y, epsilon = _with_ridge(x, ridge)
    f = by_eigenvalues(lambda a: (a + epsilon) ** power, epsilon**power, epsilon)
    triangle, trace = function_of_covariance(y, f, centred)
    return (triangle * trace**power).to(x.dtype)


@on_cpu_if_mps
@with_autograd_fallback
def deepcov(x: Tensor, ridge: float = 1e-3) -> Tensor:
    """log(Σ + εI), with ε = ridge·tr(Σ)/d."""
    y, epsilon = _with_ridge(x, ridge)
    # log(1 + a/ε) is 0 at 0, so the large constant log ε joins the diagonal unrounded.
    f = by_eigenvalues(lambda a: torch.log1p(a / epsilon), 0.0, epsilon)
    triangle, trace = function_of_covariance(y, f)
    return add_to_diagonal_(triangle, (trace * epsilon).log()).to(x.dtype)


@on_cpu_if_mps
def deepkspd(x: Tensor, theta: Tensor | float = 0.1, ridge: float = 1e-3) -> Tensor:
    """log(K + ridge·I), with K_ab = exp(−θ‖r_a − r_b‖²) between the rows of X at unit length."""
    inner = gram(unit_length(promote_if_needed(x)))
    half_lengths = inner.diagonal(dim1=-2, dim2=-1)[..., None] / 2  # 1/2, or 0 for a dead channel
    kernel = torch.exp((inner - half_lengths - half_lengths.mT) * (2 * theta))
    epsilon = max(ridge, FLOOR)

    def logarithm(a: Tensor) -> Tensor:
        return torch.log(a + epsilon)

    g = partial(nudged_differences, logarithm, epsilon)
    return upper_triangle(matrix_function(kernel, logarithm, decompose_semidefinite, g)).to(x.dtype)


@with_autograd_fallback
def frobenius_root(x: Tensor, iterations: int = 5, products: bool | None = None) -> Tensor:
    """√‖B‖·Y_N, with Y_N from Newton–Schulz on B/‖B‖, for B = XXᵀ/n and the Frobenius norm."""
    # The result is linear in the scale of X, so any constant may be divided out and put back.
    # Dividing by ‖X‖ keeps ‖B‖², of degree 4 in X, within float32.
    scale = torch.linalg.vector_norm(x.detach(), dim=per_image(x), keepdim=True).clamp_min(FLOOR)
    y = _precise_enough(x, iterations) / scale
    direct = working_size(y) == y.shape[-2]
    small = gram(y if direct else y.mT)  # Both have B's norm.
    norm = torch.linalg.vector_norm(small, dim=per_image(x), keepdim=True).clamp_min(FLOOR)
    if products is None:  # At a norm of 1, `eigh` would always run in float64.
        products = newton_schulz.products_are_faster(y, working_size(y), iterations, direct)
    root = newton_schulz.root(y, working_size(y), iterations, products)
    if direct:
        triangle = upper_triangle(root.direct(small / norm))
    else:
        triangle = root.through_positions(y * norm.rsqrt())
    return (triangle * (scale * (norm / x.shape[-1]).sqrt()).squeeze(-1)).to(x.dtype)


def _precise_enough(x: Tensor, iterations: int) -> Tensor:
    return promote_if_needed(x, iterations > newton_schulz.FLOAT32_STEPS)


def _with_ridge(x: Tensor, ridge: float) -> tuple[Tensor, float]:
    """x in a precision that suits the ridge, and the ε for a matrix of trace 1."""
    epsilon = max(ridge / math.prod(x.shape[1:-1]), 1e-15)
    # Below float32's rounding of the eigenvalues, ε would no longer hide it.
    return promote_if_needed(x, epsilon < 1e-7), epsilon

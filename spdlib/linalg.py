"""Batched, differentiable functions of symmetric matrices (..., d, d), for your own matrices.

None of them adds a ridge or clamps an eigenvalue to a constant, so they are right at any scale. A
matrix outside a function's domain is an error. They compute in float32 or float64, also under
autocast, and return the dtype that they were given.
"""

import math
from functools import partial
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from spdlib.functional import covariance as moments
from spdlib.functional.derivatives import on_real_values
from spdlib.functional.dtypes import at_least_float32, no_autocast, on_cpu_if_mps, promote_if_needed
from spdlib.functional.sice import sparse_inverse
from spdlib.functional.spectral import Map, decompose, matrix_function, symmetric_part

__all__ = [
    "covariance",
    "expm",
    "graphical_lasso",
    "inv_sqrtm",
    "logm",
    "partial_correlation",
    "powm",
    "sqrtm",
]

Domain = Literal["symmetric", "invertible", "positive semidefinite", "positive definite"]
#: How far A may be from Aᵀ, relative to its largest entry, and still count as rounded.
_ASYMMETRY = 1e-3


def sqrtm(a: Tensor) -> Tensor:
    """A^½ for a positive semidefinite A."""
    return _apply("sqrtm", a, "positive semidefinite", partial(_fractional_power, 0.5))


def inv_sqrtm(a: Tensor) -> Tensor:
    """A^−½ for a positive definite A."""
    return _apply("inv_sqrtm", a, "positive definite", torch.rsqrt)


def logm(a: Tensor) -> Tensor:
    """The logarithm of a positive definite A."""
    return _apply("logm", a, "positive definite", torch.log)


def expm(a: Tensor) -> Tensor:
    """The exponential of a symmetric A."""
    # Logarithms that cancel leave nothing but their rounding, which needn't be symmetric.
    return _apply("expm", a, "symmetric", torch.exp, noise=64)


def powm(a: Tensor, power: float) -> Tensor:
    """A^power. A fractional power needs a positive semidefinite A, a negative one an inverse."""
    if not (isinstance(power, Real) and math.isfinite(power)):
        raise TypeError(f"powm's power must be a finite number, got {power!r}")
    if power != int(power):
        domain: Domain = "positive semidefinite" if power > 0 else "positive definite"
        return _apply("powm", a, domain, partial(_fractional_power, power))
    domain = "symmetric" if power >= 0 else "invertible"
    return _apply("powm", a, domain, partial(_whole_power, power))


def _fractional_power(power: float, w: Tensor) -> Tensor:
    # The slope at 0 may be infinite. Taken as 0, it drops only changes that raise the rank.
    return torch.where(w.real > 0, w**power, 0)


def _whole_power(power: float, w: Tensor) -> Tensor:
    # A complex power of a negative number would lose the step that gives its slope.
    sign = torch.where(w.real < 0, -1, 1)
    return (w * sign) ** power * sign ** int(power % 2)


def covariance(x: Tensor) -> Tensor:
    """The covariance of d variables over n samples, divided by n: (..., d, n) -> (..., d, d)."""
    _check_floating("covariance", x)
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(f"covariance needs samples (..., d, n) with n >= 1, got {tuple(x.shape)}")
    with no_autocast(x):
        return moments.covariance(promote_if_needed(at_least_float32(x))).to(x.dtype)


def partial_correlation(a: Tensor) -> Tensor:
    """−P_ij/√(P_ii·P_jj), with P = A⁻¹ for a positive definite covariance A. The diagonal is 1."""
    name = "partial_correlation"
    _check_symmetric(name, a)
    with no_autocast(a):
        # The variables' units cancel, so they are taken out before they can cost accuracy.
        correlation = _correlation(name, symmetric_part(at_least_float32(a)))
        p = _apply(name, correlation, "positive definite", torch.reciprocal)
        identity = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)
        return (-_correlation(name, p)).masked_fill(identity, 1).to(a.dtype)


@on_cpu_if_mps
def graphical_lasso(a: Tensor, alpha: float, penalise_diagonal: bool = False) -> Tensor:
    """The sparse precision matrix S that maximises log det S − tr(AS) − alpha·Σ|S_ij|.

    A is a positive semidefinite covariance. The sum runs over i ≠ j, as in scikit-learn, unless
    `penalise_diagonal` is set. The zeros of S are exact, and the gradient is that of the optimum.
    """
    name = "graphical_lasso"
    if not (isinstance(alpha, Real) and 0 <= alpha < math.inf):
        raise ValueError(f"{name}'s alpha must be a finite number >= 0, got {alpha!r}")
    _check_symmetric(name, a)
    c = symmetric_part(at_least_float32(a))
    # A variance of 0 would make S infinite, unless the diagonal is penalised.
    tested = c if penalise_diagonal and alpha else _correlation(name, c)
    domain: Domain = "positive semidefinite" if alpha else "positive definite"
    on_real_values(partial(_decompose_within, name, domain, c.dtype), tested)
    tolerance = 1e-10 if a.dtype == torch.float64 else 1e-7
    s = sparse_inverse(c.double().reshape(-1, *a.shape[-2:]), alpha, tolerance, penalise_diagonal)
    return s.view(a.shape).to(a.dtype)


@on_cpu_if_mps
def _apply(name: str, a: Tensor, domain: Domain, f: Map, noise: float = 0) -> Tensor:
    """f(A), checked. It is exactly symmetric, so that sums of such results are too."""
    _check_symmetric(name, a, noise)
    decomposition = partial(_decompose_within, name, domain, a.dtype)
    with no_autocast(a):
        result = matrix_function(promote_if_needed(at_least_float32(a)), f, decomposition)
        return symmetric_part(result).to(a.dtype)


def _check_floating(name: str, a: Tensor) -> None:
    if not (isinstance(a, Tensor) and a.is_floating_point()):
        kind = a.dtype if isinstance(a, Tensor) else type(a).__name__
        raise TypeError(f"{name} needs a real floating-point tensor, got {kind}")


def _check_symmetric(name: str, a: Tensor, noise: float = 0) -> None:
    """A must equal Aᵀ up to rounding. Differences of `noise` times the dtype's ε always pass."""
    _check_floating(name, a)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.shape[-1] == 0:
        raise ValueError(f"{name} needs square matrices (..., d, d), got shape {tuple(a.shape)}")

    def check(a: Tensor) -> tuple[()]:
        share = max(_ASYMMETRY, torch.finfo(a.dtype).eps)
        a = at_least_float32(a)
        allowed = share * a.abs().amax((-2, -1)) + noise * torch.finfo(a.dtype).eps
        _refuse(name, "symmetric", (a - a.mT).amax((-2, -1)) > allowed, "is not")
        return ()

    on_real_values(check, a)


def _correlation(name: str, a: Tensor) -> Tensor:
    """A_ij/√(A_ii·A_jj)."""

    def check(variances: Tensor) -> tuple[()]:
        _refuse(name, "positive definite", (variances <= 0).any(-1), "has a variance <= 0")
        return ()

    variances = a.diagonal(dim1=-2, dim2=-1)
    on_real_values(check, variances)
    scale = variances.rsqrt()
    return a * (scale[..., :, None] * scale[..., None, :])


def _decompose_within(
    name: str, domain: Domain, given: torch.dtype, a: Tensor
) -> tuple[Tensor, Tensor]:
    """`decompose`, for matrices of the domain alone. `given` is the dtype that rounded them."""
    eigenvalues, u = decompose(a)
    _refuse(name, "finite", ~eigenvalues.isfinite().all(-1), "holds NaN or infinity")
    if domain == "symmetric":
        return eigenvalues, u
    eps = torch.finfo(torch.float64 if given == torch.float64 else torch.float32).eps
    largest = eigenvalues.abs().amax(-1)
    least = eigenvalues.abs().amin(-1) if domain == "invertible" else eigenvalues[..., 0]
    noise = 8 * math.sqrt(a.shape[-1]) * eps * largest
    _refuse(name, domain, least < -noise, "has a negative eigenvalue")
    if domain == "positive semidefinite":
        return eigenvalues.clamp_min(0), u
    singular = "is singular to within rounding; add a multiple of the identity, or use float64"
    _refuse(name, domain, least <= 2 * eps * largest, singular)
    return eigenvalues, u


def _refuse(name: str, needed: str, failed: Tensor, fault: str) -> None:
    """Raise an error that names the first matrix for which `failed` is true."""
    if failed.any():
        which = f"the one at index {failed.nonzero()[0].tolist()}" if failed.ndim else "this one"
        raise ValueError(f"{name} needs {needed} matrices, and {which} {fault}")

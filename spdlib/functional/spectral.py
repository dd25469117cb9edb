"""The spectral primitive, f(A) = U f(Λ) Uᵀ, and f(XXᵀ) through the smaller of XXᵀ and XᵀX."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spdlib.functional.covariance import gram, unit_covariance, unit_features
from spdlib.functional.derivatives import displacement, is_transformed, on_real_values, rederived
from spdlib.functional.dtypes import no_autocast
from spdlib.functional.products import product
from spdlib.functional.triangle import add_to_diagonal_, plus_transpose, upper_triangle

Map = Callable[[Tensor], Tensor]
#: Symmetric matrices -> (their eigenvalues in float64, their eigenvectors as columns)
Decomposition = Callable[[Tensor], tuple[Tensor, Tensor]]

_COMPLEX_STEP = 1e-100
#: How far rounding may move a float64 number, relative to its size, in the few steps of an f.
_ROUNDING = 16 * torch.finfo(torch.float64).eps


def decompose(a: Tensor) -> tuple[Tensor, Tensor]:
    """The `Decomposition` of any symmetric matrix. One that isn't finite gets NaN eigenvalues."""
    try:
        # Both read a's lower triangle. On a CPU the first is about 5% faster.
        eigenvalues, u = torch.linalg.eigh(a.mT, "U") if a.is_cpu else torch.linalg.eigh(a)
        if a.is_meta or math.isfinite(u.sum()):
            return eigenvalues.double(), u
    except torch.linalg.LinAlgError:
        pass
    # In float32 eigh sometimes fails on finite matrices, such as those with many equal eigenvalues.
    # It also fails on NaN and infinity, which a loss scaler needs to reach the loss.
    eigenvalues, u = torch.linalg.eigh(a.double().nan_to_num(0.0, 0.0, 0.0))
    return eigenvalues + (0 * a).sum((-2, -1))[..., None], u.to(a.dtype)


def decompose_semidefinite(a: Tensor) -> tuple[Tensor, Tensor]:
    """The `Decomposition` of a matrix whose negative eigenvalues can only be rounding errors."""
    eigenvalues, u = decompose(a)
    return eigenvalues.clamp_min_(0), u


def _decompose_keeping_signs(a: Tensor) -> tuple[Tensor, Tensor]:
    """Only the eigenvalues that are negative by no more than rounding become 0."""
    eigenvalues, u = decompose(a)
    noise = 8 * torch.finfo(a.dtype).eps * eigenvalues[..., -1:]
    return torch.where(eigenvalues < -noise, eigenvalues, eigenvalues.clamp_min(0)), u


@rederived
def matrix_function(
    a: Tensor, f: Map, decomposition: Decomposition = _decompose_keeping_signs
) -> Tensor:
    """f(A) for symmetric matrices (..., d, d), with a gradient that is right at ties.

    The gradient is Daleckii and Krein's, U(G ∘ UᵀHU)Uᵀ, with G from `divided_differences`.
    `f` acts entrywise, has no parameters to learn, and must accept complex numbers, as arithmetic,
    sqrt and log do. Nothing is checked here: `spdlib.linalg` does that for a user's matrices.
    """
    return _matrix_function(a, f, decomposition)


def _matrix_function(a: Tensor, f: Map, decomposition: Decomposition) -> Tensor:
    """For a caller that is `rederived` itself, so that A needn't be kept."""
    if is_transformed(a):
        eigenvalues, u = on_real_values(decomposition, a)
        return u @ _in_eigenbasis(a, eigenvalues, u, f) @ u.mT
    return _MatrixFunction.apply(a, f, decomposition)


def divided_differences(eigenvalues: Tensor, f: Map) -> Tensor:
    """G_ij = (f(λᵢ) − f(λⱼ))/(λᵢ − λⱼ), or f′(λᵢ) at a tie: (..., d) -> (..., d, d), in float64.

    Near a tie the quotient cancels. The mean of the two slopes takes its place wherever the two
    agree to within the quotient's rounding error, a rule that has no scale of its own.
    """
    at = eigenvalues.double()
    # f(λ + ih) = f(λ) + ih·f′(λ) to rounding, so one call gives values and slopes.
    stepped = f(at + _COMPLEX_STEP * 1j)
    value, half_slope = stepped.real.contiguous(), stepped.imag / (2 * _COMPLEX_STEP)
    largest = at.abs().amax(-1, keepdim=True)
    noise = _ROUNDING * torch.addcmul(value.abs(), half_slope.abs(), largest)
    gap = at[..., None] - at[..., None, :]
    rise = value[..., None] - value[..., None, :]
    mean_slope = half_slope[..., None] + half_slope[..., None, :]
    distinct = torch.addcmul(rise, mean_slope, gap, value=-1).abs_() > noise[..., None]
    return torch.where(distinct, rise.div_(gap), mean_slope, out=gap)


class GramFunction(NamedTuple):
    """A function f of XXᵀ, by two routes.

    With the chord h(a) = (f(a) − f(0))/a, f(XXᵀ) = f(0)·I + X·h(XᵀX)·Xᵀ exactly. So with few
    positions the matrix to work on is n×n, whatever d is.
    """

    #: A -> f(A)
    direct: Map
    #: X -> the triangle of X·h(XᵀX)·Xᵀ
    through_positions: Map
    at_zero: float

    def triangle(self, x: Tensor) -> Tensor:
        """The triangle of f(XXᵀ), through the positions."""
        triangle = self.through_positions(x)
        if self.at_zero:
            triangle = add_to_diagonal_(triangle, x.new_full((1,), self.at_zero))
        return triangle


def by_eigenvalues(f: Map, at_zero: float, knee: float, semidefinite: bool = True) -> GramFunction:
    """The `GramFunction` of a scalar function f that bends near 0 on the scale `knee`."""

    def chord(a: Tensor) -> Tensor:
        a = a + 1e-8 * knee  # Changes h by 1e-8, and leaves float64 eight digits after cancelling.
        return (f(a) - at_zero) / a

    def through_positions(x: Tensor) -> Tensor:
        if not is_transformed(x):
            return _ThroughPositions.apply(x, chord)
        small = gram(x.mT)
        eigenvalues, u = on_real_values(decompose_semidefinite, small)
        v = x @ u
        return upper_triangle(v @ _in_eigenbasis(small, eigenvalues, u, chord) @ v.mT)

    decomposition = decompose_semidefinite if semidefinite else decompose
    direct = partial(_matrix_function, f=f, decomposition=decomposition)
    return GramFunction(direct, through_positions, at_zero)


def working_size(x: Tensor) -> int:
    """The side of the matrix that `function_of_covariance` works on: n where that pays, else d."""
    d, n = x.shape[-2:]
    # The route through the positions takes more products, and a GPU pays for each launch.
    return n if n <= (0.8 if x.is_cpu else 0.5) * d else d


def function_of_covariance(
    x: Tensor, f: GramFunction, centred: bool = True
) -> tuple[Tensor, Tensor]:
    """(The triangle of f(Σ/tr Σ), tr Σ), in the terms of `unit_covariance`."""
    if working_size(x) == x.shape[-2]:
        a, trace = unit_covariance(x, centred)
        return upper_triangle(f.direct(a)), trace
    y, trace = unit_features(x, centred)
    return f.triangle(y), trace


def _in_eigenbasis(a: Tensor, eigenvalues: Tensor, u: Tensor, f: Map) -> Tensor:
    """Uᵀf(A)U in plain operations: f(Λ), plus zeros that carry its first derivative."""
    (g,) = on_real_values(lambda at: (divided_differences(at, f),), eigenvalues)
    change = g.to(a.dtype) * (u.mT @ displacement(a) @ u)
    return torch.diag_embed(f(eigenvalues).to(a.dtype)) + change


class _MatrixFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, f: Map, decomposition: Decomposition) -> Tensor:
        eigenvalues, u = decomposition(a)
        ctx.save_for_backward(eigenvalues, u)
        ctx.f = f
        return product(u * f(eigenvalues).to(a.dtype)[..., None, :], u.mT)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None, None]:
        eigenvalues, u = ctx.saved_tensors
        g = divided_differences(eigenvalues, ctx.f).to(u.dtype)
        with no_autocast(h):
            inner = product(product(u.mT, h), u).mul_(g)
            return product(product(u, inner), u.mT), None, None


class _ThroughPositions(torch.autograd.Function):
    """X·f(XᵀX)·Xᵀ as V f(Λ) Vᵀ, with V = XU: 7 products, where `matrix_function` would take 12."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, f: Map) -> Tensor:
        eigenvalues, u = decompose_semidefinite(gram(x.mT))
        v, values = product(x, u), f(eigenvalues).to(x.dtype)[..., None, :]
        ctx.save_for_backward(eigenvalues, u, v, values)
        ctx.f = f
        return upper_triangle(product(v * values, v.mT))

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """(HV f(Λ) + V(G ∘ VᵀHV))Uᵀ, where H is the triangular gradient plus its transpose."""
        eigenvalues, u, v, values = ctx.saved_tensors
        g = divided_differences(eigenvalues, ctx.f).to(u.dtype)
        with no_autocast(grad):
            hv = product(plus_transpose(grad), v)
            inner = product(v, product(v.mT, hv).mul_(g)).addcmul_(hv, values)
            return product(inner, u.mT), None

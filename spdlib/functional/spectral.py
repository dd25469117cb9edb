"""The spectral primitive, f(A) = U f(Λ) Uᵀ, and f(XXᵀ) through the smaller of XXᵀ and XᵀX."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spdlib.functional.covariance import gram, unit_covariance, unit_features
from spdlib.functional.derivatives import (
    displacement,
    is_transformed,
    may_branch_on,
    on_real_values,
    without_second_derivative,
)
from spdlib.functional.dtypes import no_autocast, product
from spdlib.functional.triangle import (
    add_to_diagonal_,
    plus_transpose,
    triangle_of_product,
    upper_triangle,
)

Map = Callable[[Tensor], Tensor]
#: Symmetric matrices -> (their eigenvalues in rising order, their eigenvectors as columns)
Decomposition = Callable[[Tensor], tuple[Tensor, Tensor]]

#: Up to this side LAPACK uses one thread, and torch gives it one matrix after another.
_SEQUENTIAL_SIDE = 25
#: These take about 3 ms. After an operation, OpenMP's threads hold the other cores for that long.
_ENTRIES_PER_THREAD = 45_000
#: A relative change that float32 can't see, and across which a float64 quotient keeps 8 digits.
_NUDGE = 1e-8


def decompose(a: Tensor) -> tuple[Tensor, Tensor]:
    """The `Decomposition` of any symmetric matrix. One that isn't finite gets NaN eigenvalues."""
    try:
        eigenvalues, u = _eigh_on_cpu(a) if a.is_cpu else torch.linalg.eigh(a)
        if a.is_meta or math.isfinite(u.sum()):
            return eigenvalues, u
    except torch.linalg.LinAlgError:
        pass
    # In float32 eigh sometimes fails on finite matrices, such as those with many equal eigenvalues.
    # It also fails on NaN and infinity, which a loss scaler needs to reach the loss.
    eigenvalues, u = torch.linalg.eigh(a.double().nan_to_num(0.0, 0.0, 0.0))
    return eigenvalues + (0 * a).sum((-2, -1))[..., None], u.to(a.dtype)


def decompose_semidefinite(a: Tensor) -> tuple[Tensor, Tensor]:
    """The `Decomposition` of a matrix whose negative eigenvalues can only be rounding errors."""
    eigenvalues, u = decompose(a)
    return eigenvalues.clamp_min(0), u


def decompose_keeping_signs(a: Tensor) -> tuple[Tensor, Tensor]:
    """Only eigenvalues that are negative by no more than rounding become 0. Λ is in float64."""
    eigenvalues, u = decompose(a)
    noise = 8 * torch.finfo(a.dtype).eps * eigenvalues[..., -1:]
    return torch.where(eigenvalues < -noise, eigenvalues, eigenvalues.clamp_min(0)).double(), u


def _eigh_on_cpu(a: Tensor) -> tuple[Tensor, Tensor]:
    """`eigh`, with a batch of small matrices shared among torch's number of threads."""
    wanted = min(a.numel() // _ENTRIES_PER_THREAD, torch.get_num_threads())
    if wanted < 2 or a.shape[-1] > _SEQUENTIAL_SIDE or not may_branch_on(a):
        # This reads a's lower triangle, as eigh(a) does, and is about 5% faster.
        return torch.linalg.eigh(a.mT, "U")
    first, *others = a.detach().flatten(0, -3).mT.chunk(wanted)
    try:
        started = [_pool(os.getpid()).submit(torch.linalg.eigh, part, "U") for part in others]
    except RuntimeError:  # While Python exits, a pool takes no more work.
        return torch.linalg.eigh(a.mT, "U")
    parts = [torch.linalg.eigh(first, "U"), *(part.result() for part in started)]
    eigenvalues = torch.cat([values for values, _ in parts]).view(a.shape[:-1])
    return eigenvalues, torch.cat([u.mT for _, u in parts]).view(a.shape).mT


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="spdlib")


def divided_differences(f: Map, eigenvalues: Tensor) -> Tensor:
    """G_ij = (f(λᵢ) − f(λⱼ))/(λᵢ − λⱼ) in float64, or f′(λᵢ) at a tie: (..., d) -> (..., d, d).

    The quotient cancels near a tie. So the mean of the two slopes takes its place wherever they
    agree to within the quotient's rounding error. f must accept complex numbers.
    """
    at = eigenvalues.double()
    # f(λ + ih) = f(λ) + ih·f′(λ) to rounding, so one call gives values and slopes.
    stepped = f(at + 1e-100j)
    value, half_slope = stepped.real.contiguous(), stepped.imag / 2e-100
    size = value.abs() + half_slope.abs() * at.abs().amax(-1, keepdim=True)
    rounding = 16 * torch.finfo(torch.float64).eps * size[..., None]
    gap, rise = at[..., None] - at[..., None, :], value[..., None] - value[..., None, :]
    mean_slope = half_slope[..., None] + half_slope[..., None, :]
    distinct = torch.addcmul(rise, mean_slope, gap, value=-1).abs_() > rounding
    return torch.where(distinct, rise.div_(gap), mean_slope, out=gap)


def nudged_differences(f: Map, scale: float, eigenvalues: Tensor) -> Tensor:
    """`divided_differences` in fewer steps, for an f that is straight well below |λ| + `scale`.

    Two float32 numbers are equal, or at least 6·10⁻⁸ of their size apart. So moving λᵢ by 10⁻⁸ of
    its size, in float64, breaks every tie and makes no new one.
    """
    if eigenvalues.dtype != torch.float32:
        return divided_differences(f, eigenvalues)
    at = (eigenvalues + scale).sub_(scale).double()  # Near 0 they could lie closer than the nudge.
    nudged = at + _NUDGE * (at.abs() + scale)
    at_nudged, at_plain = f(torch.stack([nudged, at]))
    rise = at_nudged[..., None] - at_plain[..., None, :]
    return rise.div_(nudged[..., None] - at[..., None, :])


def matrix_function(
    a: Tensor,
    f: Map,
    decomposition: Decomposition = decompose_keeping_signs,
    differences: Map | None = None,
) -> Tensor:
    """f of the symmetric part of A (..., d, d), with a gradient that is right at ties.

    The gradient is Daleckii and Krein's, U(G ∘ UᵀHU)Uᵀ, for the H that arrives. `f` acts entrywise
    and has no parameters to learn. Unless `differences` gives G from the eigenvalues, f must accept
    complex numbers, as arithmetic, sqrt and log do. Nothing is checked here: `spdlib.linalg` does
    that for a user's matrices.
    """
    g = differences or partial(divided_differences, f)
    return _matrix_function(symmetric_part(a), f, decomposition, g, has_fallback=False)


def _matrix_function(
    a: Tensor, f: Map, decomposition: Decomposition, g: Map, has_fallback: bool
) -> Tensor:
    """f(A) for a symmetric A. A caller that `has_fallback` sees to second derivatives itself."""
    if is_transformed(a):
        eigenvalues, u = on_real_values(decomposition, a)
        return u @ _in_eigenbasis(a, eigenvalues, u, f, g) @ u.mT
    return _MatrixFunction.apply(a, f, g, decomposition, has_fallback)[0]


def symmetric_part(a: Tensor) -> Tensor:
    return (a + a.mT) / 2


class GramFunction(NamedTuple):
    """A function f of XXᵀ, by two routes.

    With h(a) = (f(a) − f(0))/a, f(XXᵀ) = f(0)·I + X·h(XᵀX)·Xᵀ exactly. So with few positions the
    matrix to work on is n×n, whatever d is.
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


def by_eigenvalues(f: Map, at_zero: float, scale: float, semidefinite: bool = True) -> GramFunction:
    """The `GramFunction` of a scalar function f that is nearly straight from 0 to `scale`."""

    def h(a: Tensor) -> Tensor:
        a = (a if a.is_complex() else a.double()) + _NUDGE * scale  # This avoids 0/0.
        return (f(a) - at_zero) / a

    of_f, of_h = (partial(nudged_differences, function, scale) for function in (f, h))

    def through_positions(x: Tensor) -> Tensor:
        if not is_transformed(x):
            return _ThroughPositions.apply(x, h, of_h)
        small = gram(x.mT)
        eigenvalues, u = on_real_values(decompose_semidefinite, small)
        v = x @ u
        return upper_triangle(v @ _in_eigenbasis(small, eigenvalues, u, h, of_h) @ v.mT)

    def direct(a: Tensor) -> Tensor:
        decomposition = decompose_semidefinite if semidefinite else decompose
        return _matrix_function(a, lambda w: f(w.double()), decomposition, of_f, has_fallback=True)

    return GramFunction(direct, through_positions, at_zero)


def working_size(x: Tensor) -> int:
    """The side of the matrix that a `GramFunction` works on: n where that pays, else d."""
    d, n = x.shape[-2:]
    # The route through the positions takes more products, and a GPU pays for each launch.
    return n if n <= (0.8 if x.is_cpu else 0.5) * d else d


def function_of_covariance(
    x: Tensor, f: GramFunction, centred: bool = True
) -> tuple[Tensor, Tensor]:
    """(The triangle of f(Σ/tr Σ), tr Σ), in the terms of `unit_features`."""
    if working_size(x) == x.shape[-2]:
        a, trace = unit_covariance(x, centred)
        return upper_triangle(f.direct(a)), trace
    y, trace = unit_features(x, centred)
    return f.triangle(y), trace


def _in_eigenbasis(a: Tensor, eigenvalues: Tensor, u: Tensor, f: Map, g: Map) -> Tensor:
    """Uᵀf(A)U in plain operations: f(Λ), plus zeros that carry its first derivative."""
    (slopes,) = on_real_values(lambda at: (g(at),), eigenvalues)
    change = slopes.to(a.dtype) * (u.mT @ displacement(a) @ u)
    return torch.diag_embed(f(eigenvalues).to(a.dtype)) + change


class _MatrixFunction(torch.autograd.Function):
    """(f(A), Λ). As an output Λ depends on A, which lets it refuse a second derivative."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, f: Map, g: Map, decomposition: Decomposition, has_fallback: bool
    ) -> tuple[Tensor, Tensor]:
        eigenvalues, u = decomposition(a)
        ctx.save_for_backward(eigenvalues, u)
        ctx.g, ctx.has_fallback = g, has_fallback
        return product(u * f(eigenvalues).to(u.dtype).unsqueeze(-2), u.mT), eigenvalues

    @staticmethod
    def backward(ctx: Any, h: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        eigenvalues, u = ctx.saved_tensors
        slopes, u_t = ctx.g(eigenvalues.detach()).to(u.dtype), u.mT
        with no_autocast(h):
            gradient = product(product(u, product(product(u_t, h), u).mul_(slopes)), u_t)
        if torch.is_grad_enabled() and not ctx.has_fallback:
            gradient = without_second_derivative(gradient, eigenvalues.to(u.dtype)[..., None])
        return gradient, None, None, None, None


class _ThroughPositions(torch.autograd.Function):
    """X·f(XᵀX)·Xᵀ as V f(Λ) Vᵀ, with V = XU: 7 products, where `matrix_function` would take 12."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, f: Map, g: Map) -> Tensor:
        eigenvalues, u = decompose_semidefinite(gram(x.mT))
        v, values = product(x, u), f(eigenvalues).to(x.dtype)
        ctx.save_for_backward(eigenvalues, u, v, values)
        ctx.g = g
        return triangle_of_product(v * values.unsqueeze(-2), v)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """(HV f(Λ) + V(G ∘ VᵀHV))Uᵀ, where H is the triangular gradient plus its transpose."""
        eigenvalues, u, v, values = ctx.saved_tensors
        g = ctx.g(eigenvalues).to(u.dtype)
        with no_autocast(grad):
            hv = product(plus_transpose(grad), v)
            inner = product(v, product(v.mT, hv).mul_(g)).addcmul_(hv, values.unsqueeze(-2))
            return product(inner, u.mT), None, None

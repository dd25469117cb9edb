"""The spectral primitive, f(A) = U f(Λ) Uᵀ, and f(XXᵀ) through the smaller of XXᵀ and XᵀX."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spdlib.functional import differences
from spdlib.functional.covariance import gram, unit_covariance, unit_features
from spdlib.functional.decomposition import (
    Decomposition,
    decompose,
    decompose_keeping_signs,
    decompose_semidefinite,
)
from spdlib.functional.derivatives import (
    displacement,
    is_transformed,
    on_real_values,
    without_second_derivative,
)
from spdlib.functional.differences import Map
from spdlib.functional.dtypes import cast, no_autocast
from spdlib.functional.products import product
from spdlib.functional.triangle import add_to_diagonal_, plus_transpose, upper_triangle

#: A chord is taken this many knees from 0. That changes it as little, and leaves float64 8 digits.
NEAR_ZERO = 1e-8


def matrix_function(
    a: Tensor,
    f: Map,
    decomposition: Decomposition = decompose_keeping_signs,
    divided_differences: Map | None = None,
    is_rederived: bool = False,
) -> Tensor:
    """f(A) for symmetric matrices (..., d, d), with a gradient that is right at ties.

    The gradient is Daleckii and Krein's, U(G ∘ UᵀHU)Uᵀ, where H is the symmetric part of the one
    that arrives. `f` acts entrywise and has no parameters to learn. Unless `divided_differences`
    gives G from the eigenvalues, f must accept complex numbers, as arithmetic, sqrt and log do.
    Nothing is checked here: `spdlib.linalg` does that for a user's matrices.

    A caller that `is_rederived` sees to H's symmetry and to second derivatives itself.
    """
    g = divided_differences or partial(differences.of_any, f)
    if is_transformed(a):
        eigenvalues, u = on_real_values(decomposition, a)
        return u @ _in_eigenbasis(torch.lerp(a, a.mT, 0.5), eigenvalues, u, f, g) @ u.mT
    if a.requires_grad:
        return _MatrixFunction.apply(a, f, g, decomposition, is_rederived)[0]
    eigenvalues, u = decomposition(a)
    return composed(u, f(eigenvalues))


def composed(v: Tensor, values: Tensor) -> Tensor:
    """V diag(values) Vᵀ."""
    return product(v * cast(values, v.dtype).unsqueeze(-2), v.mT)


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
        a = (a if a.is_complex() else a.double()) + NEAR_ZERO * knee
        return (f(a) - at_zero) / a

    of_f, of_chord = (partial(differences.of_smooth, function, knee) for function in (f, chord))

    def through_positions(x: Tensor) -> Tensor:
        if not is_transformed(x):
            return _ThroughPositions.apply(x, chord, of_chord)
        small = gram(x.mT)
        eigenvalues, u = on_real_values(decompose_semidefinite, small)
        v = x @ u
        return upper_triangle(v @ _in_eigenbasis(small, eigenvalues, u, chord, of_chord) @ v.mT)

    def direct(a: Tensor) -> Tensor:
        decomposition = decompose_semidefinite if semidefinite else decompose
        return matrix_function(a, lambda w: f(w.double()), decomposition, of_f, is_rederived=True)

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


def _in_eigenbasis(a: Tensor, eigenvalues: Tensor, u: Tensor, f: Map, g: Map) -> Tensor:
    """Uᵀf(A)U in plain operations: f(Λ), plus zeros that carry its first derivative."""
    (slopes,) = on_real_values(lambda at: (g(at),), eigenvalues)
    change = slopes.to(a.dtype) * (u.mT @ displacement(a) @ u)
    return torch.diag_embed(f(eigenvalues).to(a.dtype)) + change


class _MatrixFunction(torch.autograd.Function):
    """(f(A), Λ). As an output Λ depends on A, which lets it refuse a second derivative."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, f: Map, g: Map, decomposition: Decomposition, is_rederived: bool
    ) -> tuple[Tensor, Tensor]:
        eigenvalues, u = decomposition(a)
        ctx.save_for_backward(eigenvalues, u)
        ctx.g, ctx.is_rederived = g, is_rederived
        return composed(u, f(eigenvalues)), eigenvalues

    @staticmethod
    def backward(ctx: Any, h: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        eigenvalues, u = ctx.saved_tensors
        if not ctx.is_rederived:
            h = torch.lerp(h, h.mT, 0.5)
        slopes, u_t = cast(ctx.g(eigenvalues.detach()), u.dtype), u.mT
        with no_autocast(h):
            gradient = product(product(u, product(product(u_t, h), u).mul_(slopes)), u_t)
        if torch.is_grad_enabled() and not ctx.is_rederived:
            gradient = without_second_derivative(gradient, cast(eigenvalues, u.dtype)[..., None])
        return gradient, None, None, None, None


class _ThroughPositions(torch.autograd.Function):
    """X·f(XᵀX)·Xᵀ as V f(Λ) Vᵀ, with V = XU: 7 products, where `matrix_function` would take 12."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, f: Map, g: Map) -> Tensor:
        eigenvalues, u = decompose_semidefinite(gram(x.mT))
        v, values = product(x, u), f(eigenvalues).to(x.dtype)
        ctx.save_for_backward(eigenvalues, u, v, values)
        ctx.g = g
        return upper_triangle(composed(v, values))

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

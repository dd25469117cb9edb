"""Products of features X (..., d, n), with backward passes that use their symmetry."""

from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import by_hand
from spdlib.functional.dtypes import no_autocast, product
from spdlib.functional.normalise import FLOOR
from spdlib.functional.triangle import plus_transpose, triangle_of_product


def centre(x: Tensor) -> Tensor:
    """X̄, which is X minus its row means."""
    return x - x.mean(-1, keepdim=True)


def gram(x: Tensor) -> Tensor:
    """XXᵀ: (..., d, n) -> (..., d, d)."""
    return _Gram.apply(x, False) if by_hand(x) else product(x, x.mT)


def gram_triangle(x: Tensor) -> Tensor:
    """The upper triangle of XXᵀ: (..., d, n) -> (..., T)."""
    return _Gram.apply(x, True) if by_hand(x) else triangle_of_product(x, x)


def covariance(x: Tensor) -> Tensor:
    """Σ = X̄X̄ᵀ/n: (..., d, n) -> (..., d, d)."""
    return gram(centre(x)) / x.shape[-1]


def unit_features(x: Tensor, centred: bool = True) -> tuple[Tensor, Tensor]:
    """(Y, tr Σ) with YYᵀ = Σ/tr Σ. Without `centred`, XXᵀ/n takes the place of Σ.

    x is (B, d, n), or (B, k, d/k, n) for k groups that share one trace. The trace has one
    dimension fewer, (B, 1) or (B, 1, 1), to scale triangles.
    """
    if by_hand(x) and not torch.compiler.is_compiling():
        y, energy = _UnitFeatures.apply(x, centred)
    else:
        y, energy = _unit_features(x, centred)
    return y, energy.squeeze(-1) / x.shape[-1]


def per_image(x: Tensor) -> tuple[int, ...]:
    """Every dimension but the batch's."""
    return tuple(range(1, x.ndim))


def _unit_features(x: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
    y = centre(x) if centred else x
    energy = y.square().sum(per_image(y), keepdim=True).clamp_min(FLOOR * x.shape[-1])
    return y * energy.rsqrt(), energy


class _Gram(torch.autograd.Function):
    """The gradient (H + Hᵀ)X takes one product, where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, as_triangle: bool) -> Tensor:
        ctx.save_for_backward(x)
        ctx.row_major, ctx.as_triangle = x.stride(-1) == 1, as_triangle
        return gram_triangle(x.detach()) if as_triangle else gram(x.detach())

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        h = plus_transpose(h) if ctx.as_triangle else h + h.mT
        with no_autocast(h):  # The gradient gets X's memory layout, which keeps later sums fast.
            return product(h, x) if ctx.row_major else product(x.mT, h).mT, None


class _UnitFeatures(torch.autograd.Function):
    """This keeps Y alone, and takes half of autograd's passes over it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centred: bool) -> tuple[Tensor, Tensor]:
        y, energy = _unit_features(x, centred)
        ctx.save_for_backward(y, energy)
        ctx.centred = centred
        return y, energy

    @staticmethod
    def backward(ctx: Any, h: Tensor, grad_energy: Tensor) -> tuple[Tensor, None]:
        y, energy = ctx.saved_tensors
        along = 2 * energy * grad_energy - (h * y).sum(per_image(y), keepdim=True)
        along = along.masked_fill(energy <= FLOOR * y.shape[-1], 0)
        grad = torch.addcmul(h, y, along).mul_(energy.rsqrt())
        return grad.sub_(grad.mean(-1, keepdim=True)) if ctx.centred else grad, None

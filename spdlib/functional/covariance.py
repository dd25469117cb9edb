"""Products of features X (..., d, n), with backward passes that use their symmetry."""

from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import by_hand
from spdlib.functional.dtypes import no_autocast
from spdlib.functional.normalise import FLOOR
from spdlib.functional.products import product
from spdlib.functional.triangle import plus_transpose, upper_triangle


def centre(x: Tensor) -> Tensor:
    """X̄, which is X minus its row means."""
    return x - x.mean(-1, keepdim=True)


def gram(x: Tensor) -> Tensor:
    """XXᵀ: (..., d, n) -> (..., d, d)."""
    return _Gram.apply(x, False) if by_hand(x) else product(x, x.mT)


def gram_triangle(x: Tensor) -> Tensor:
    """The upper triangle of XXᵀ: (..., d, n) -> (..., T)."""
    return _Gram.apply(x, True) if by_hand(x) else upper_triangle(gram(x))


def covariance(x: Tensor) -> Tensor:
    """Σ = X̄X̄ᵀ/n: (..., d, n) -> (..., d, d)."""
    return gram(centre(x)) / x.shape[-1]


def unit_covariance(x: Tensor, centred: bool = True) -> tuple[Tensor, Tensor]:
    """(A, tr Σ) with A = Σ/tr Σ. Without `centred`, XXᵀ/n takes the place of Σ.

    x is (B, d, n), or (B, k, d/k, n) for k groups that share one trace. The trace has one
    dimension fewer, (B, 1) or (B, 1, 1), to scale triangles. A caller must be `rederived`.
    """
    if centred and by_hand(x) and not torch.compiler.is_compiling():
        a, energy = _UnitCovariance.apply(x)
    else:
        a, energy = _unit_gram(centre(x) if centred else x)
    return a, energy.squeeze(-1) / x.shape[-1]


def unit_features(x: Tensor, centred: bool = True) -> tuple[Tensor, Tensor]:
    """(Y, tr Σ) with YYᵀ = Σ/tr Σ, in the shapes of `unit_covariance`."""
    y, n = centre(x) if centred else x, x.shape[-1]
    energy = y.square().sum(per_image(y), keepdim=True).clamp_min(FLOOR * n)
    return y * energy.rsqrt(), energy.squeeze(-1) / n


def per_image(x: Tensor) -> tuple[int, ...]:
    """Every dimension but the batch's."""
    return tuple(range(1, x.ndim))


def _unit_gram(y: Tensor) -> tuple[Tensor, Tensor]:
    a = gram(y)
    energy = a.diagonal(0, -2, -1)[..., None].sum(per_image(a), keepdim=True)
    energy = energy.clamp_min(FLOOR * y.shape[-1])
    return a / energy, energy


def _times(h: Tensor, x: Tensor, row_major: bool) -> Tensor:
    """HX for a symmetric H, in X's memory layout, so that later sums run over matching strides."""
    with no_autocast(h):
        return product(h, x) if row_major else product(x.mT, h).mT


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
        return _times(plus_transpose(h) if ctx.as_triangle else h + h.mT, x, ctx.row_major), None


class _UnitCovariance(torch.autograd.Function):
    """This keeps no matrix but X. A gradient of the form MX̄ is centred already."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = x.mean(-1, keepdim=True)
        a, energy = _unit_gram(x - mean)
        ctx.save_for_backward(x, mean, energy)
        return a, energy

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, h: Tensor, grad_energy: Tensor) -> Tensor:
        x, mean, energy = ctx.saved_tensors
        y = x - mean
        grad = _times((h + h.mT).div_(energy), y, y.stride(-1) == 1)
        along = (grad * y).sum(-1, keepdim=True).sum(per_image(y), keepdim=True) / energy
        floored = energy <= FLOOR * y.shape[-1]
        return grad.addcmul_(y, (2 * grad_energy - along).masked_fill_(floored, 0))

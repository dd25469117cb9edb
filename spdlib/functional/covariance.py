"""Products of features X (..., d, n), with backward passes that use their symmetry."""

from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import use_custom_backward
from spdlib.functional.dtypes import no_autocast, product
from spdlib.functional.normalise import FLOOR
from spdlib.functional.triangle import plus_transpose, triangle_of_product


def centre(x: Tensor) -> Tensor:
    """X̄, which is X minus its row means."""
    return x - x.mean(-1, keepdim=True)


def gram(x: Tensor) -> Tensor:
    """XXᵀ: (..., d, n) -> (..., d, d)."""
    return _Gram.apply(x, False) if use_custom_backward(x) else product(x, x.mT)


def gram_triangle(x: Tensor) -> Tensor:
    """The upper triangle of XXᵀ: (..., d, n) -> (..., T)."""
    return _Gram.apply(x, True) if use_custom_backward(x) else triangle_of_product(x, x)


def covariance(x: Tensor) -> Tensor:
    """Σ = X̄X̄ᵀ/n: (..., d, n) -> (..., d, d)."""
    return gram(centre(x)) / x.shape[-1]


def unit_features(x: Tensor, centred: bool = True) -> tuple[Tensor, Tensor]:
    """(Y, tr Σ) with YYᵀ = Σ/tr Σ. Without `centred`, XXᵀ/n takes the place of Σ.

    x is (B, d, n), or (B, k, d/k, n) for k groups that share one trace. The trace has one
    dimension fewer, (B, 1) or (B, 1, 1), to scale triangles.

    A caller needs `with_autograd_fallback`, unless it refuses second derivatives.
    """
    return _normalised(x, centred, as_gram=False)


def unit_covariance(x: Tensor, centred: bool = True) -> tuple[Tensor, Tensor]:
    """(Σ/tr Σ, tr Σ), in the terms of `unit_features`."""
    return _normalised(x, centred, as_gram=True)


def per_image(x: Tensor) -> tuple[int, ...]:
    """Every dimension but the batch's."""
    return tuple(range(1, x.ndim))


def _normalised(x: Tensor, centred: bool, as_gram: bool) -> tuple[Tensor, Tensor]:
    if use_custom_backward(x) and not torch.compiler.is_compiling():
        return _Normalised.apply(x, centred, as_gram)
    y, n = centre(x) if centred else x, x.shape[-1]
    a = gram(y) if as_gram else None
    squares = y.square() if a is None else a.diagonal(0, -2, -1)[..., None]
    energy = squares.sum(per_image(y), keepdim=True).clamp_min(FLOOR * n)
    return y * energy.rsqrt() if a is None else a / energy, energy.squeeze(-1) / n


def _times(h: Tensor, x: Tensor, row_major: bool) -> Tensor:
    """HX for a symmetric H, in X's memory layout, so that later sums run over matching strides."""
    with no_autocast(h):
        return product(h, x) if row_major else product(x.mT, h).mT


class _Gram(torch.autograd.Function):
    """The gradient (H + Hᵀ)X takes one product, where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, as_triangle: bool) -> Tensor:
        ctx.save_for_backward(x)
        # The compiler can't read a stride in the backward pass.
        ctx.row_major, ctx.as_triangle = x.stride(-1) == 1, as_triangle
        return gram_triangle(x.detach()) if as_triangle else gram(x.detach())

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _times(plus_transpose(h) if ctx.as_triangle else h + h.mT, x, ctx.row_major), None


class _Normalised(torch.autograd.Function):
    """This keeps no matrix but X."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centred: bool, as_gram: bool) -> tuple[Tensor, Tensor]:
        result, trace = _normalised(x.detach(), centred, as_gram)
        ctx.save_for_backward(x, trace)
        ctx.centred, ctx.as_gram = centred, as_gram
        return result, trace

    @staticmethod
    def backward(ctx: Any, h: Tensor, grad_trace: Tensor) -> tuple[Tensor, None, None]:
        """The gradient has the form MX̄, so it is centred already."""
        x, trace = (tensor.detach() for tensor in ctx.saved_tensors)
        y, n = centre(x) if ctx.centred else x, x.shape[-1]
        energy = n * trace[..., None]
        if ctx.as_gram:
            grad = _times((h + h.mT).div_(energy), y, y.stride(-1) == 1)
        else:
            grad = h * energy.rsqrt()
        along = (grad * y).sum(-1, keepdim=True).sum(per_image(y), keepdim=True) / energy
        is_floored = trace[..., None] < 1.001 * FLOOR
        along = (2 / n * grad_trace[..., None] - along).masked_fill(is_floored, 0)
        return grad.addcmul_(y, along), None, None

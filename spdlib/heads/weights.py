"""Pooling in which positions count unequally: by a mask, or by weights such as an attention map.

Features are (B, d, n, 1). Weights are (B, 1, n) with a mean of 1, so that a mean of wᵢxᵢ over all n
positions is the weighted mean. A mask that keeps m positions is the weights n/m and 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from spdlib.functional.derivatives import on_real_values
from spdlib.functional.dtypes import at_least_float32


def checked_weights(mask: Tensor | None, weights: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    """A caller's mask, weights or both, checked, as weights (B, 1, n) whose largest is 1."""
    if mask is not None and getattr(mask, "dtype", None) != torch.bool:
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(
            f"mask must be a boolean tensor, true where a position counts, got {kind}; "
            "numbers go in as weights="
        )
    for name, given in {"mask": mask, "weights": weights}.items():
        if given is not None and not isinstance(given, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
        if given is not None and given.shape != shape:
            raise ValueError(
                f"{name} must have the features' shape without the channels, {shape}, "
                f"got {tuple(given.shape)}"
            )
    if weights is None:
        assert mask is not None
        weights = mask
    elif mask is not None:
        weights = torch.where(mask, weights, 0)
    weights = at_least_float32(weights).flatten(1)[:, None]
    if not (torch.compiler.is_compiling() or weights.is_meta):
        on_real_values(_refuse_bad_weights, weights)
    # A position of weight 0 is absent, whatever it holds, so that weight gets no gradient.
    return torch.where(weights > 0, weights, 0) / weights.detach().amax(2, keepdim=True)


def _refuse_bad_weights(weights: Tensor) -> tuple[Tensor]:
    least, largest = weights.aminmax(dim=-1)
    is_sound = (least >= 0) & (largest > 0) & largest.isfinite()
    if not is_sound.all():
        where = tuple((~is_sound).nonzero()[0])
        if least[where] == largest[where] == 0:
            raise ValueError(f"the mask or weights leave no position of image {where[-2]}")
        raise ValueError(
            f"weights must be finite and >= 0, but those of image {where[-2]} "
            f"run from {least[where]:g} to {largest[where]:g}"
        )
    return (is_sound,)


def root(weights: Tensor, degree: int = 2) -> Tensor:
    """w^(1/degree), with a finite gradient at 0."""
    return weights.clamp_min(1e-30) ** (1 / degree) * (weights > 0)


def as_counts(weights: Tensor) -> Tensor:
    """The weights for a sum over positions: 1 inside a mask. They add up to (Σw)²/Σw²."""
    return weights / weights.square().mean(2, keepdim=True)


def mean_and_deviations(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """x's weighted mean, and features of mean 0 whose plain covariance is x's weighted one.

    The columns √wᵢ(xᵢ − μ) have the right Gram matrix. They are orthogonal to √w, but a mean of 0
    asks that they be orthogonal to the vector of ones. The Householder reflection that swaps those
    two directions mends that, and leaves the Gram matrix as it is.
    """
    weights = weights[..., None]
    mean = (x * (weights / weights.sum(2, keepdim=True))).sum(2, keepdim=True)
    roots = root(weights)
    deviations, normal = (x - mean) * roots, roots + 1
    return mean, deviations - deviations.mean(2, keepdim=True) * (normal / normal.mean(2, True))


def normalise_within(norm: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """A batch norm of x, (B, d, n) or (B, d, n, 1), whose statistics come from the mask alone."""
    if not norm.training:
        return norm(x)
    by_position = x.transpose(1, 2)
    inside = norm(by_position[mask[:, 0]][(..., *[None] * (x.ndim - 3))])
    spread = inside.new_zeros(by_position.shape)
    return spread.index_put((mask[:, 0],), inside.view(-1, *spread.shape[2:])).transpose(1, 2)


def by_selection(pool: Callable[[Tensor], Tensor], x: Tensor, mask: Tensor) -> Tensor:
    """`pool` of each image's own positions. Images with equally many share a call."""
    counts = mask.sum((1, 2))
    order = counts.argsort(stable=True)
    lengths, sizes = (values.tolist() for values in counts.unique(return_counts=True))
    # One gather and one split keep the backward pass linear in the batch.
    positions = x[order, :, :, 0].mT[mask[order, 0]]
    groups = positions.split([length * size for length, size in zip(lengths, sizes, strict=True)])
    pooled = [
        pool(group.unflatten(0, (size, -1)).mT[..., None].contiguous())
        for group, size in zip(groups, sizes, strict=True)
    ]
    return torch.cat(pooled)[order.argsort()] if pooled else pool(x)

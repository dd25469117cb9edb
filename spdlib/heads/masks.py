"""Pooling over some of the positions, such as a padded batch's real ones or a region of interest.

Here a mask is (B, 1, n), and true at the positions that count. Features are (B, d, n, 1).
"""

from collections.abc import Callable

import torch
from torch import Tensor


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


def mean_and_deviations(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of x over the mask's m positions, and features of mean 0 with their covariance.

    The deviations from the mean are 0 outside the mask and grow √(n/m)-fold inside it, so that a
    head which divides by all n positions needs to know nothing of the mask. x must be 0 outside.
    """
    mean = x.sum(2, keepdim=True) / mask.sum(2)[..., None, None]
    return mean, (x - mean) * mask_weights(mask, x.dtype).sqrt()[..., None]


def mask_weights(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """n/m at the mask's m positions and 0 elsewhere, so that a mean over all n is theirs."""
    weights = mask.to(dtype)
    return weights / weights.mean(-1, keepdim=True)


def normalise_within(norm: torch.nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """A batch norm of x, (B, d, n) or (B, d, n, 1), whose statistics come from the mask alone."""
    if not norm.training:
        return norm(x)
    by_position = x.transpose(1, 2)
    inside = norm(by_position[mask[:, 0]][(..., *[None] * (x.ndim - 3))])
    spread = inside.new_zeros(by_position.shape)
    return spread.index_put((mask[:, 0],), inside.view(-1, *spread.shape[2:])).transpose(1, 2)

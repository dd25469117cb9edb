"""ReDro: a matrix function of random channel groups, as a batch of small problems."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import use_custom_backward
from spdlib.functional.triangle import place, scattered, triangle_size, upper_triangle


def redro(x: Tensor, pool: Callable[[Tensor], Tensor], permutation: Tensor, k: int) -> Tensor:
    """The triangle of f(Σ ∘ PᵀSP), for PX = X[permutation] and k blocks: (B, d, n) -> (B, T).

    `pool` maps groups (B, k, d/k, n) to their triangles, as the functions of `roots` do. Writing
    each block's entries to their channels' places equals un-permuting the eigenvectors, so
    neither P, S nor any d×d matrix is formed, forward or backward.
    """
    d = x.shape[1]
    # Sorted groups keep each block's upper triangle in the upper triangle of the whole.
    groups = permutation.view(k, d // k).sort().values
    order = groups.flatten()
    permuted = _Permute.apply(x, order) if use_custom_backward(x) else x.index_select(1, order)
    blocks = pool(permuted.unflatten(1, groups.shape)).flatten(1)
    places = upper_triangle(place(groups[:, :, None], groups[:, None, :], d)).flatten()
    return scattered(blocks, places, triangle_size(d))


class _Permute(torch.autograd.Function):
    """PX. Its gradient PᵀH is one more gather, where autograd would clear a tensor and add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None]:
        return h.index_select(1, ctx.saved_tensors[0].argsort()), None

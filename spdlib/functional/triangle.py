"""Symmetric matrices as their row-major upper triangles, of T = d(d+1)/2 numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import is_transformed, use_custom_backward
from spdlib.functional.dtypes import product

_Table = Callable[[int, torch.device], Tensor]


def _cached(build: _Table) -> _Table:
    """Build an index once per size and device, except while tracing, when tensors aren't real."""
    # An index first built under inference mode could not be used for training later.
    remembered = functools.lru_cache(maxsize=16)(torch.inference_mode(False)(build))

    @functools.wraps(build)
    def table(d: int, device: torch.device) -> Tensor:
        tracing = torch.compiler.is_compiling() or is_transformed()
        return build(d, device) if tracing else remembered(d, device)

    return table


def triangle_size(d: int) -> int:
    return d * (d + 1) // 2


def side(triangle: Tensor) -> int:
    """The d of a triangle (..., T)."""
    return int(math.sqrt(2 * triangle.shape[-1]))


def place(row: Tensor, column: Tensor, d: int) -> Tensor:
    """Where an entry of a d×d matrix lies in its triangle, for row ≤ column."""
    return row * (2 * d - row - 1) // 2 + column


@_cached
def _upper_index(d: int, device: torch.device) -> Tensor:
    rows, columns = torch.triu_indices(d, d, device=device)
    return rows * d + columns


@_cached
def _symmetric_index(d: int, device: torch.device) -> Tensor:
    i = torch.arange(d, device=device)
    return place(i.minimum(i[:, None]), i.maximum(i[:, None]), d).flatten()


@_cached
def _diagonal_index(d: int, device: torch.device) -> Tensor:
    """The places of the d diagonal entries in the triangle."""
    i = torch.arange(d, device=device)
    return place(i, i, d)


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def scattered(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Zeros (..., size), with values[..., i] at index[i]."""
    zeros = values.new_zeros(*values.shape[:-1], size)
    scatter = zeros.scatter if is_transformed() else zeros.scatter_
    return scatter(-1, index.expand_as(values), values)


def upper_triangle(a: Tensor) -> Tensor:
    """(..., d, d) -> (..., T)."""
    if use_custom_backward(a):
        return _UpperTriangle.apply(a)
    return _take(a.flatten(-2), _upper_index(a.shape[-1], a.device))


def triangle_of_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper triangle of ABᵀ: (..., d, n) twice -> (..., T).

    A CPU saves up to a third of the time by leaving out the lower left quarter, again and again.
    """
    d, half = a.shape[-2], a.shape[-2] // 2
    if d < 128 or not a.is_cpu or use_custom_backward(a, b):
        return upper_triangle(product(a, b.mT))
    places = _upper_index(d, a.device)[: triangle_size(d) - triangle_size(d - half)]
    top = _take(product(a[..., :half, :], b.mT).flatten(-2), places)
    return torch.cat([top, triangle_of_product(a[..., half:, :], b[..., half:, :])], -1)


class _UpperTriangle(torch.autograd.Function):
    """gather's own backward pass would keep the whole matrix, only to know its shape."""

    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Tensor:
        return upper_triangle(a.detach())

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Tensor:
        d = side(h)
        return scattered(h, _upper_index(d, h.device), d * d).view(*h.shape[:-1], d, d)


def symmetric_matrix(triangle: Tensor) -> Tensor:
    """(..., T) -> (..., d, d), the inverse of `upper_triangle`."""
    d = side(triangle)
    # Unlike `unflatten`, `view` works on the batched gradients of a vectorised Jacobian.
    return _take(triangle, _symmetric_index(d, triangle.device)).view(*triangle.shape[:-1], d, d)


def plus_transpose(triangle: Tensor) -> Tensor:
    """H + Hᵀ for the upper triangular H with these entries: (..., T) -> (..., d, d)."""
    h = symmetric_matrix(triangle)
    h.diagonal(dim1=-2, dim2=-1).mul_(2)
    return h


def add_to_diagonal_(triangle: Tensor, value: Tensor) -> Tensor:
    """The triangle of A + value·I, for `value` of shape (..., 1). It may overwrite that of A."""
    index = _diagonal_index(side(triangle), triangle.device)
    add = triangle.index_add if is_transformed() else triangle.index_add_
    return add(-1, index, value.expand(*triangle.shape[:-1], len(index)))


def triangle_trace(triangle: Tensor) -> Tensor:
    """tr A from A's triangle: (..., T) -> (..., 1)."""
    index = _diagonal_index(side(triangle), triangle.device)
    return triangle.index_select(-1, index).sum(-1, keepdim=True)

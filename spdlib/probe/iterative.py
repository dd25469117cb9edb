"""The ridge regression of `ridge`, for more images than it can solve for exactly.

The vectors stay on disk, and conjugate gradients solve the normal equations

    (X̄ᵀ·diag(w)·X̄ + λI)·W = X̄ᵀ·diag(w)·Y,

where X̄ is X less its weighted mean. Each step reads X once. Memory holds one block of X and a few
matrices of W's size, however many images there are.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import IO

import torch
from torch import Tensor

from spdlib.probe.ridge import Ridge

#: The solver stops when the residual has fallen to this share of the right-hand side.
TOLERANCE = 3e-3
MAX_STEPS = 200
#: The number of entries of X that are in memory at a time.
BLOCK_ENTRIES = 2**24


class DiskMatrix:
    """Rows of one length, kept in a file as float16. They must be centred to lose nothing by it."""

    def __init__(self, file: IO[bytes], columns: int, device: torch.device) -> None:
        self.file, self.columns, self.device = file, columns, device
        self.block_rows = max(1, BLOCK_ENTRIES // columns)
        self.rows = 0

    def append(self, rows: Tensor) -> None:
        self.file.write(rows.half().cpu().numpy().data)
        self.rows += len(rows)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each block's rows and its values in float32, which the next block overwrites."""
        self.file.seek(0)
        stored = torch.empty(min(self.block_rows, self.rows), self.columns, dtype=torch.float16)
        values = torch.empty(stored.shape, device=self.device)
        for start in range(0, self.rows, self.block_rows):
            count = min(self.block_rows, self.rows - start)
            self.file.readinto(stored[:count].numpy().data)  # type: ignore[attr-defined]
            yield slice(start, start + count), values[:count].copy_(stored[:count])


def make_preconditioner(sample: Ridge, images: int, penalty: float) -> Callable[[Tensor], Tensor]:
    """A map that flattens the top of the spectrum of XᵀX + λI, as a sample of X's rows shows it.

    A few strong directions are what would make conjugate gradients slow.
    """
    eigenvalues = sample.eigenvalues
    count = min(max(1, len(sample.x) // 4), int((eigenvalues > 1e-5 * eigenvalues[-1]).sum()))
    eigenvalues, z = eigenvalues[-count:], sample.components[:, -count:]
    directions = sample.x.float().T @ (z / eigenvalues).float()
    strengths = eigenvalues.float() * (images / len(sample.x)) + penalty
    shrink = (strengths[0] / strengths - 1)[:, None]
    return lambda r: r + directions @ (shrink * (directions.T @ r))


def solve(
    x: DiskMatrix,
    labels: Tensor,
    weights: Tensor,
    penalty: float,
    precondition: Callable[[Tensor], Tensor],
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """W, of shape (columns, classes), and b, found from the first guess `start`."""
    classes, weights = start.shape[1], weights.float()
    mean_target = labels.bincount(weights, minlength=classes) / weights.sum()
    mean, right = start.new_zeros(x.columns), torch.zeros_like(start)
    for rows, block in x.blocks():
        mean += weights[rows] @ block / weights.sum()
        right.T.index_add_(0, labels[rows], block.mul_(weights[rows, None]))
    right -= torch.outer(mean, mean_target * weights.sum())

    def left(v: Tensor) -> Tensor:
        product, shift = penalty * v, mean @ v
        for rows, block in x.blocks():
            product.addmm_(block.T, (block @ v - shift) * weights[rows, None])
        return product

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.vecdot(a, b, dim=0).clamp_min(1e-30)

    solution, goal = start.clone(), TOLERANCE**2 * dot(right, precondition(right)).sum()
    residual = right.sub_(left(solution)) if start.any() else right
    direction = precondition(residual)
    size = dot(residual, direction)
    for _ in range(MAX_STEPS):
        if size.sum() <= goal:
            break
        product = left(direction)
        step = size / dot(direction, product)
        solution.addcmul_(direction, step)
        residual.addcmul_(product, -step)
        preconditioned = precondition(residual)
        size, previous = dot(residual, preconditioned), size
        direction = preconditioned.addcmul_(direction, size / previous)
    else:
        warnings.warn(f"the probe's solver has not converged in {MAX_STEPS} steps", stacklevel=2)
    return solution, mean_target - mean @ solution

"""Eigendecompositions A = UΛUᵀ of symmetric matrices (..., d, d)."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from spdlib.functional.derivatives import may_branch_on

#: Symmetric matrices -> (their eigenvalues in rising order, their eigenvectors as columns)
Decomposition = Callable[[Tensor], tuple[Tensor, Tensor]]

#: Up to this side LAPACK uses one thread, and torch gives it one matrix after another.
_SEQUENTIAL_SIDE = 25
#: These take about 3 ms. After an operation, OpenMP's threads hold the other cores for that long.
_ENTRIES_PER_THREAD = 45_000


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

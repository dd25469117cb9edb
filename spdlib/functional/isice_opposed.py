"""The entries of S that G pushes towards 0 harder than λ does.

For these alone, iSICE's steps are no soft threshold: their positive and their negative part move
together, at a speed of 2|G|, until the first is used up. `projected_steps` walks through the same
steps in torch, for any device and for λ and η that are learned.
"""

import numpy as np
import torch
from torch import Tensor

from spdlib.functional.products import product

#: The images, rows and columns of some entries. With (i, j) they include (j, i).
Places = tuple[np.ndarray, ...]


def find_opposed(
    w: np.ndarray, length: float, v: Tensor, of_g: Tensor, g_zero: np.ndarray, sparsity: float
) -> tuple[Places, np.ndarray, np.ndarray]:
    """(The places, S there, G there), from W = S + length·G and G = V diag(of_g) Vᵀ + g_zero·I.

    G_ij² ≤ mᵢmⱼ with mᵢ = Σₖ V_ik²·|of_g|ₖ, so only the few rows with mᵢ > λ are computed. g_zero
    and S's diagonal are positive, so this holds for the diagonal too.
    """
    is_heavy = product(v.square(), of_g.abs().unsqueeze(-1)).numpy()[..., 0] > sparsity
    # Each image takes as many rows as the one that needs most, its heavy ones first.
    chosen = np.argsort(~is_heavy, kind="stable")[:, : is_heavy.sum(-1).max()]
    batch = np.arange(len(w))[:, None]
    weighted = torch.from_numpy(v.numpy()[batch, chosen]) * of_g.unsqueeze(-2)
    g = product(weighted, v.mT).numpy().copy()  # Checkpointing may keep the product itself.
    g[batch, np.arange(chosen.shape[1]), chosen] += g_zero

    strong = np.flatnonzero(np.abs(g) > sparsity)
    images, ranks, columns = np.unravel_index(strong, g.shape)
    rows, push = chosen[images, ranks], g.ravel()[strong]
    start = w[images, rows, columns] - length * push
    found = np.flatnonzero((start * push < 0) & is_heavy[images, rows])
    mirrored = found[~is_heavy[images[found], columns[found]]]
    both = np.concatenate([found, mirrored])
    i, j = np.append(rows[found], columns[mirrored]), np.append(columns[found], rows[mirrored])
    return (images[both], i, j), start[both], push[both]


def step_opposed(
    start: np.ndarray, push: np.ndarray, sparsity: float, steps: np.ndarray
) -> np.ndarray:
    """S after the steps, and its slopes by S and by G: (3, entries).

    Every step takes η(|G| − λ) from |S|. It also takes η(|G| + λ), or what is left of |S| if that
    is less, and what is left before a step is |S| − 2|G|·(the length of the earlier steps).
    """
    size, force, earlier = np.abs(start)[:, None], np.abs(push)[:, None], steps.cumsum() - steps
    left, most = size - 2 * force * earlier, steps * (force + sparsity)
    is_whole, is_last = left >= most, (left > 0) & (left < most)
    end = size[:, 0] - (steps * (force - sparsity) + np.minimum(left, most) * (left > 0)).sum(-1)
    by_g = (steps * (1 + is_whole) - 2 * earlier * is_last).sum(-1)
    return np.array([np.sign(start) * end, 1 - is_last.sum(-1), by_g], start.dtype)

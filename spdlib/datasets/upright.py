"""Find the copies that were resized, re-saved, mirrored or slightly trimmed.

Each thumbnail's fine detail is a vector of unit length. Two images are such copies if their
vectors are close and their colours agree.
"""

from functools import partial

import numpy as np

from spdlib.datasets.survey import SIDE
from spdlib.datasets.thumbnails import (
    BLUR,
    MOST_COPIES,
    RATIO,
    blocks,
    detail_of,
    grey_of,
    has_plain_background,
    random_directions,
    resampling,
)

FARTHEST = 0.45  # between the vectors of near-copies; unrelated ones are about √2 apart
BLOCK = 1024  # images that are all compared with each other


def upright_pairs(thumbnails: np.ndarray, ranks: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of such copies. `ranks` says which neighbour of each image is an ordinary one."""
    ordinary = np.full(len(thumbnails), np.sqrt(2))  # the distance of each one's neighbour of rank
    close: dict[tuple[int, int], float] = {}
    for block in blocks(len(thumbnails), BLOCK, partial(_project, thumbnails)):
        distances = _distances(thumbnails[block])
        count = min(MOST_COPIES, len(block))
        nearest = np.argpartition(distances, count - 1)[:, :count]
        found = np.take_along_axis(distances, nearest, 1)
        ranked = np.sort(found)[np.arange(len(block)), np.minimum(ranks[block], count) - 1]
        ordinary[block] = np.minimum(ordinary[block], ranked)
        for row, place in np.argwhere(found < np.minimum(FARTHEST, RATIO * ranked)[:, None]):
            close[int(block[row]), int(block[nearest[row, place]])] = found[row, place]
    return [
        (a, b)
        for (a, b), distance in close.items()
        if a < b
        and distance < RATIO * min(ordinary[a], ordinary[b])
        and _look_alike(thumbnails[a], thumbnails[b])
    ]


def _project(thumbnails: np.ndarray, count: int) -> np.ndarray:
    """The details' positions along `count` random directions that are blind to mirroring."""
    directions = random_directions(count, SIDE, SIDE)
    flat = (BLUR @ (directions + directions[..., ::-1]) @ BLUR.T).reshape(count, -1).T
    parts = np.array_split(thumbnails, len(thumbnails) // BLOCK)
    return np.concatenate([detail_of(grey_of(part)) @ flat for part in parts])


def _distances(thumbnails: np.ndarray) -> np.ndarray:
    """(images, images): the least distance when one of the two may be mirrored or trimmed."""
    grey = grey_of(thumbnails)
    plain = detail_of(grey)
    cosines = plain @ plain.T
    for view in (grey[..., ::-1], *(zoom @ grey @ zoom.T for zoom in _ZOOMS)):
        np.maximum(cosines, plain @ detail_of(view).T, out=cosines)
    cosines = np.maximum(cosines, cosines.T)
    np.fill_diagonal(cosines, -1)
    return np.sqrt(np.maximum(2 - 2 * cosines, 1e-4))


def _look_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether colour and contrast agree: a red shirt is no copy of a blue one of the same cut."""
    pair = np.stack([first, second]).astype(np.float32)
    grey = grey_of(pair)
    # Both halves are added up, and the colour is blurred, since one may be mirrored or trimmed.
    colour = np.moveaxis(pair - grey[..., None], -1, 1)
    colour = BLUR @ (colour + colour[..., ::-1]) @ BLUR.T / 2
    strength, difference = np.abs(colour).max(), np.abs(colour[0] - colour[1]).max()
    if has_plain_background(grey[0]):
        # On a plain background there is little to go by, so every pixel has to agree.
        worst = min(np.abs(grey[0] - view).max() for view in (grey[1], grey[1, :, ::-1]))
        return bool(worst < 14 and difference < 2 + strength / 12)
    low, high = sorted(grey.std(axis=(1, 2)))
    return bool(difference < 2 + strength / 3 and high < 1.4 * low)


_ZOOMS = [resampling(scale, 0.45) for scale in (0.95, 0.9)]

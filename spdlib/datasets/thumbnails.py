"""What both searches for near-copies do with thumbnails (images, SIDE, SIDE, 3)."""

from collections.abc import Callable, Iterator

import numpy as np

from spdlib.datasets.survey import SIDE

RATIO = 0.3  # of the distance between near-copies to the distance of an ordinary neighbour
MOST_COPIES = 32  # more look-alikes than this, or than half a class, are just how the class looks
DIVISIONS = 4  # times that a large set is divided into blocks


def grey_of(thumbnails: np.ndarray) -> np.ndarray:
    """The brightness of colours (..., 3)."""
    return thumbnails @ np.array([0.299, 0.587, 0.114], np.float32)


def detail_of(grey: np.ndarray) -> np.ndarray:
    """What a blur removes, as vectors of unit length. Those of blank images stay near zero."""
    detail = (grey - BLUR @ grey @ BLUR.T).reshape(len(grey), -1)
    return detail / np.maximum(np.linalg.norm(detail, axis=1, keepdims=True), SIDE / 4)


def has_plain_background(grey: np.ndarray) -> bool:
    """Whether most of the rim of one grey thumbnail has the same brightness."""
    rim = np.concatenate([grey[[0, -1]], grey[:, [0, -1]].T])
    return bool(np.mean(np.abs(rim - np.median(rim)) < 3) > 0.5)


def blocks(count: int, size: int, project: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
    """Sets of about `size` of `count` indices, such that near-copies very likely share one.

    `project(n)` gives the images' positions along n random directions, as (count, n). A set is
    halved along one after another until it is small enough, which takes time in proportion to
    N log N. Near-copies seldom fall on different sides in all of the divisions.
    """
    indices = np.arange(count)
    if count <= 2 * size:
        yield indices
        return
    depth = int(np.ceil(np.log2(count / size)))
    for division in project(DIVISIONS * depth).T.reshape(DIVISIONS, depth, -1):
        parts = [indices]
        for position in division:
            ordered = (part[np.argsort(position[part], kind="stable")] for part in parts)
            parts = [half for part in ordered for half in np.array_split(part, 2)]
        yield from parts


def random_directions(*shape: int) -> np.ndarray:
    # Unlike the newer generators, RandomState gives the same numbers in every version of NumPy.
    return np.random.RandomState(0).randn(*shape).astype(np.float32)


def resampling(scale: float, width: float) -> np.ndarray:
    """The matrix (SIDE, SIDE) that blurs a line of pixels, and keeps its middle `scale`."""
    places = np.arange(SIDE) - (SIDE - 1) / 2
    weights = np.exp(-(((scale * places[:, None] - places) / width) ** 2) / 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


BLUR = resampling(1, 2)

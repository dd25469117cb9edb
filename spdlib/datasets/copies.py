"""Find the images that are copies of one another: resized, re-saved, mirrored or trimmed.

Each thumbnail's fine detail is a vector of unit length. Two images are near-copies if their
vectors are close, their colours agree, and they are far closer to each other than to their other
neighbours. That last condition keeps apart images that all look alike, such as digits, X-rays and
products on white.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.survey import SIDE, survey

FARTHEST = 0.45  # between the vectors of near-copies; unrelated ones are about √2 apart
RATIO = 0.3  # of that distance to the distance of an ordinary neighbour
MOST_COPIES = 32  # more look-alikes than this, or than half a class, are just how the class looks
BLOCK = 1024  # images that are all compared with each other
DIVISIONS = 4  # times that a larger set is divided into blocks


def near_copy_groups(dataset: Dataset, split: Split | None = None) -> list[int]:
    """A group number for each image of `split`, by default the training images.

    Copies and near-copies share a number, and the numbers count from 0. In a huge published
    dataset, whose images aren't read beforehand, each image is a group of its own.
    """
    split = dataset.train if split is None else split
    if dataset.is_huge:
        return list(range(len(split)))
    findings = survey(dataset.root, split.paths)
    sizes = Counter(split.labels)
    # In the order of their hashes, so that the order of the files plays no part.
    distinct = sorted(
        {
            found.content: (found.thumbnail, sizes[label])
            for found, label in zip(findings, split.labels, strict=True)
            if not found.problem
        }.items()
    )
    thumbnails = np.frombuffer(b"".join(pixels for _, (pixels, _) in distinct), np.uint8)
    pairs = similar_pairs(thumbnails.reshape(-1, SIDE, SIDE, 3), [n for _, (_, n) in distinct])

    joined: dict[str, str] = {}  # leads from an image towards the first of its group

    def first(content: str) -> str:
        while content in joined:
            content = joined[content]
        return content

    for pair in pairs:
        low, high = sorted(first(distinct[index][0]) for index in pair)
        if low != high:
            joined[high] = low
    numbers: dict[str, int] = {}
    keys = (
        path if found.problem else first(found.content)
        for path, found in zip(split.paths, findings, strict=True)
    )
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def similar_pairs(thumbnails: np.ndarray, class_sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of near-copies among thumbnails (images, SIDE, SIDE, 3)."""
    if len(thumbnails) < 2:
        return []
    ranks = np.clip(np.array(class_sizes) // 2, 2, MOST_COPIES)
    ordinary = np.full(len(thumbnails), np.sqrt(2))  # the distance of each one's neighbour of rank
    close: dict[tuple[int, int], float] = {}
    for block in _blocks(thumbnails):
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


def _blocks(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of at most BLOCK indices, such that near-copies very likely share one.

    A set is halved along a random direction until it is small enough, which takes time in
    proportion to N log N. Near-copies seldom fall on different sides in all of the divisions.
    """
    indices = np.arange(len(thumbnails))
    if len(indices) <= 2 * BLOCK:
        yield indices
        return
    depth = int(np.ceil(np.log2(len(indices) / BLOCK)))
    # Unlike the newer generators, RandomState gives the same numbers in every version of NumPy.
    directions = np.random.RandomState(0).randn(DIVISIONS * depth, SIDE, SIDE).astype(np.float32)
    directions = _BLUR @ (directions + directions[..., ::-1]) @ _BLUR.T  # blind to mirroring
    parts = np.array_split(thumbnails, len(indices) // BLOCK)
    flat = directions.reshape(len(directions), -1).T
    positions = np.concatenate([_detail(_grey(part)) @ flat for part in parts])
    for division in positions.T.reshape(DIVISIONS, depth, -1):
        blocks = [indices]
        for position in division:
            ordered = (block[np.argsort(position[block], kind="stable")] for block in blocks)
            blocks = [half for block in ordered for half in np.array_split(block, 2)]
        yield from blocks


def _distances(thumbnails: np.ndarray) -> np.ndarray:
    """(images, images): the least distance when one of the two may be mirrored or trimmed."""
    grey = _grey(thumbnails)
    plain = _detail(grey)
    cosines = plain @ plain.T
    for view in (grey[..., ::-1], *(zoom @ grey @ zoom.T for zoom in _ZOOMS)):
        np.maximum(cosines, plain @ _detail(view).T, out=cosines)
    cosines = np.maximum(cosines, cosines.T)
    np.fill_diagonal(cosines, -1)
    return np.sqrt(np.maximum(2 - 2 * cosines, 1e-4))


def _grey(thumbnails: np.ndarray) -> np.ndarray:
    return thumbnails @ np.array([0.299, 0.587, 0.114], np.float32)


def _detail(grey: np.ndarray) -> np.ndarray:
    """What a blur removes, as vectors of unit length. Those of blank images stay near zero."""
    detail = (grey - _BLUR @ grey @ _BLUR.T).reshape(len(grey), -1)
    return detail / np.maximum(np.linalg.norm(detail, axis=1, keepdims=True), SIDE / 4)


def _look_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether colour and contrast agree: a red shirt is no copy of a blue one of the same cut."""
    pair = np.stack([first, second]).astype(np.float32)
    grey = _grey(pair)
    # Both halves are added up, and the colour is blurred, since one may be mirrored or trimmed.
    colour = np.moveaxis(pair - grey[..., None], -1, 1)
    colour = _BLUR @ (colour + colour[..., ::-1]) @ _BLUR.T / 2
    strength, difference = np.abs(colour).max(), np.abs(colour[0] - colour[1]).max()
    rim = np.concatenate([grey[0, [0, -1]], grey[0, :, [0, -1]]])
    if np.mean(np.abs(rim - np.median(rim)) < 3) > 0.5:
        # On a plain background there is little to go by, so every pixel has to agree.
        worst = min(np.abs(grey[0] - view).max() for view in (grey[1], grey[1, :, ::-1]))
        return bool(worst < 14 and difference < 2 + strength / 12)
    low, high = sorted(grey.std(axis=(1, 2)))
    return bool(difference < 2 + strength / 3 and high < 1.4 * low)


def _resampling(scale: float, width: float) -> np.ndarray:
    """The matrix (SIDE, SIDE) that blurs a line of pixels, and keeps its middle `scale`."""
    places = np.arange(SIDE) - (SIDE - 1) / 2
    weights = np.exp(-(((scale * places[:, None] - places) / width) ** 2) / 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


_BLUR = _resampling(1, 2)
_ZOOMS = [_resampling(scale, 0.45) for scale in (0.95, 0.9)]

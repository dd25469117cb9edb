"""Group the images that are copies of one another.

`upright` and `turned` each search the thumbnails for some kinds of copy. In both, two images count
only if they are far closer to each other than to an ordinary neighbour. That keeps apart images
that all look alike, such as digits, X-rays and products on white.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.survey import SIDE, survey
from spdlib.datasets.thumbnails import MOST_COPIES
from spdlib.datasets.turned import turned_pairs
from spdlib.datasets.upright import upright_pairs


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
    pairs = _remembered_pairs(tuple(image for _, image in distinct))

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


def image_groups(dataset: Dataset, split: Split | None = None) -> list[int]:
    """A number for each image of `split`, shared by those that belong together."""
    return near_copy_groups(dataset, split)


def similar_pairs(thumbnails: np.ndarray, class_sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of near-copies among thumbnails (images, SIDE, SIDE, 3), the lower index first."""
    if len(thumbnails) < 2:
        return []
    ranks = np.clip(np.array(class_sizes) // 2, 2, MOST_COPIES)
    return sorted({*upright_pairs(thumbnails, ranks), *turned_pairs(thumbnails, ranks)})


@lru_cache(maxsize=4)  # The split, the checks and every run ask about the same images.
def _remembered_pairs(images: tuple[tuple[bytes, int], ...]) -> list[tuple[int, int]]:
    """`similar_pairs` of images that are each given as a thumbnail and the size of its class."""
    thumbnails = np.frombuffer(b"".join(pixels for pixels, _ in images), np.uint8)
    return similar_pairs(thumbnails.reshape(-1, SIDE, SIDE, 3), [size for _, size in images])

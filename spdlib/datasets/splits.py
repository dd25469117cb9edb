"""The groups of images that belong together, seeded splits, and subsets of classes."""

import difflib
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from spdlib.datasets.copies import similar_pairs
from spdlib.datasets.index import Dataset, Split, make_split
from spdlib.datasets.survey import SIDE
from spdlib.images.files import normal


def image_groups(dataset: Dataset, split: Split | None = None) -> list[int]:
    """A number for each image of `split`, by default the training images, counting from 0.

    Images share a number if they are near-copies or in one of the dataset's `groups`.
    """
    split = dataset.train if split is None else split
    copies = near_copy_groups(dataset, split)
    named = zip(copies, map(dataset.groups.get, split.paths), strict=True)
    return _components(copies, [(number, name) for number, name in named if name])


def near_copy_groups(dataset: Dataset, split: Split | None = None) -> list[int]:
    """Like `image_groups`, for copies and near-copies alone.

    In a huge published dataset, whose images aren't read beforehand, each is a group of its own.
    """
    split = dataset.train if split is None else split
    if dataset.is_huge:
        return list(range(len(split)))
    inspections, sizes = dataset.inspect(split), Counter(split.labels)
    keys, images = [], {}
    contents = dataset.image_hashes(split)
    for path, content, label in zip(split.paths, contents, split.labels, strict=True):
        keys.append(path if inspections[path].problem else content)
        if not inspections[path].problem:
            images[content] = inspections[path].thumbnail, sizes[label]
    hashes = sorted(images)  # so that the order of the files plays no part
    pairs = _remembered_pairs(tuple(images[content] for content in hashes))
    return _components(keys, [(hashes[a], hashes[b]) for a, b in pairs])


@lru_cache(maxsize=4)  # The split, the checks and every run ask about the same images.
def _remembered_pairs(images: tuple[tuple[bytes, int], ...]) -> list[tuple[int, int]]:
    """`similar_pairs` of images that are each given as a thumbnail and the size of its class."""
    thumbnails = np.frombuffer(b"".join(pixels for pixels, _ in images), np.uint8)
    return similar_pairs(thumbnails.reshape(-1, SIDE, SIDE, 3), [size for _, size in images])


def _components(keys: Sequence[Hashable], links: Sequence[tuple[Hashable, Hashable]]) -> list[int]:
    """Number the keys so that those which the links connect share a number (union–find)."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while key in parents:
            parents[key] = key = parents.get(parents[key], parents[key])  # halves the path
        return key

    for first, second in links:
        if root(first) != root(second):
            parents[root(first)] = root(second)
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(root(key), len(numbers)) for key in keys]


def draw(keys: Sequence[str], count: int, purpose: str) -> set[str]:
    """`count` of the keys, at random but for ever the same: hashes outlive library generators."""

    def rank(key: str) -> bytes:
        return hashlib.sha256(f"{purpose} {key}".encode(errors="surrogateescape")).digest()

    return set(sorted(keys, key=rank)[:count])


def divide(
    split: Split, keys: Sequence[str], count: Callable[[int, int], int], purpose: str
) -> tuple[Split, Split]:
    """Draw `count(label, n)` of each class's n distinct keys; return the rest, then the drawn."""
    by_class: dict[int, set[str]] = defaultdict(set)
    for key, label in zip(keys, split.labels, strict=True):
        by_class[label].add(key)
    drawn: set[str] = set()
    for label, members in by_class.items():
        drawn |= draw(list(members), count(label, len(members)), purpose)
    return (
        split.take([i for i, key in enumerate(keys) if key not in drawn]),
        split.take([i for i, key in enumerate(keys) if key in drawn]),
    )


def hold_out(dataset: Dataset, fraction: float, purpose: str, protocol: str) -> Dataset:
    """Replace the test split by `fraction` of each class's training images.

    The images of a group stay on the same side, and count as one. A class gives at least one
    and keeps at least two.
    """
    is_own = dataset.name == "folder"
    keys = dataset.image_hashes(dataset.train) if is_own else dataset.train.paths
    if dataset.name != "demo":  # whose patches overlap on purpose
        groups = image_groups(dataset)
        least = dict(sorted(zip(groups, keys, strict=True), reverse=True))
        keys = [least[group] for group in groups]

    def count(label: int, size: int) -> int:
        return max(0, min(max(1, round(fraction * size)), size - 2))

    train, test = divide(dataset.train, keys, count, purpose)
    return replace(dataset, train=train, test=test, protocol=protocol, is_drawn=is_own)


def select_classes(dataset: Dataset, wanted: Sequence[str]) -> Dataset:
    """Keep the named classes, in the dataset's own order."""
    wanted = [normal(name) for name in wanted]
    for name in wanted:
        if name not in dataset.classes:
            nearest = difflib.get_close_matches(name, dataset.classes, n=10, cutoff=0)
            raise ValueError(
                f"dataset {dataset.name!r} at {dataset.root} has no class {name!r}; "
                f"the nearest of its {len(dataset.classes)} are {nearest}"
            )
    chosen = set(wanted)
    classes = [name for name in dataset.classes if name in chosen]

    def select(split: Split) -> Split:
        samples = zip(split.paths, (dataset.classes[i] for i in split.labels), strict=True)
        return make_split((sample for sample in samples if sample[1] in chosen), classes)

    val = select(dataset.val) if dataset.val else None
    train, test = select(dataset.train), select(dataset.test)
    return replace(dataset, classes=classes, train=train, val=val or None, test=test)

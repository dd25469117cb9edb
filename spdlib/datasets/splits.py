"""Seeded stratified splits and subsets of classes."""

import difflib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from spdlib.datasets.copies import near_copy_groups
from spdlib.datasets.index import Dataset, Split, make_split
from spdlib.images.files import normal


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

    Copies and near-copies stay on the same side, and count as one image. A class gives at least
    one image and keeps at least two.
    """
    keys = dataset.image_hashes(dataset.train) if dataset.name == "folder" else dataset.train.paths
    if dataset.name != "demo":  # whose patches overlap on purpose
        groups = near_copy_groups(dataset)
        least = dict(sorted(zip(groups, keys, strict=True), reverse=True))
        keys = [least[group] for group in groups]

    def count(label: int, size: int) -> int:
        return max(0, min(max(1, round(fraction * size)), size - 2))

    train, test = divide(dataset.train, keys, count, purpose)
    return replace(dataset, train=train, test=test, protocol=protocol)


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

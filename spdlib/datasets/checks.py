"""Find what would spoil a run before it starts."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations, groupby

from spdlib.datasets.copies import near_copy_groups
from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.survey import Finding, Receiver, survey
from spdlib.images.depth import (
    NEARLY_FLAT,
    TOO_FAINT,
    is_nearly_flat,
    is_too_faint,
    least_ranges,
    levels_for,
)
from spdlib.images.files import some

MOST_LISTED = 100  # problems of one kind


def check_images(dataset: Dataset, on_decoded: Receiver | None = None) -> None:
    """Raise a ValueError that names every problem, and warn of all that is doubtful or left out.

    Problems are missing, unreadable and oversized images, classes with fewer than two training
    images, and, in a user's own data, a file that is in two splits. The published splits are
    taken as they are, since some of them are known to share a few photographs.
    """
    _warn(f"not used in {dataset.root}", dataset.skipped, MOST_LISTED)
    paths = dataset.images.paths
    surveyed = [] if dataset.is_huge else survey(dataset.root, paths, on_decoded)
    findings = dict(zip(paths, surveyed, strict=False))
    lines = []
    kinds = _class_problems(dataset), _file_problems(dataset, findings), _leaks(dataset, findings)
    for problems in map(list, kinds):
        lines += problems[:MOST_LISTED]
        if len(problems) > MOST_LISTED:
            lines.append(f"and {len(problems) - MOST_LISTED:,} more of this kind")
    lines = lines or list(_faint_splits(dataset, findings))
    if lines:
        raise ValueError("\n- ".join([f"the data in {dataset.root} can't be used yet:", *lines]))
    tested = set(dataset.test.labels)
    untested = [repr(name) for label, name in enumerate(dataset.classes) if label not in tested]
    _warn("no test images, so no score, for", untested)
    if dataset.name == "folder":
        stacks = [path for path, found in findings.items() if found.is_stack]
        _warn("only the first frame, slice or page is used of", stacks)
        dim = [path for path, one in findings.items() if is_nearly_flat(one.span, dataset.decoding)]
        _warn(NEARLY_FLAT, dim)
        _warn_of_copies(dataset)


def _warn(message: str, names: list[str], most: int = 10) -> None:
    if names:
        warnings.warn(f"{message}: {some(names, most)}", stacklevel=3)


def missing_files(dataset: Dataset) -> list[str]:
    """The listed images that are absent. On a cluster's disks, listing folders is the quick way."""
    missing = []
    paths = sorted(dataset.images.paths)
    for folder, group in groupby(paths, key=lambda path: path.rpartition("/")[0]):
        present = set(next(os.walk(dataset.root / folder), ("", [], []))[2])
        missing += [path for path in group if path.rpartition("/")[2] not in present]
    # Some disks ignore letter case.
    return [path for path in missing if not (dataset.root / path).is_file()]


def _class_problems(dataset: Dataset) -> Iterator[str]:
    train, test = Counter(dataset.train.labels), Counter(dataset.test.labels)
    anywhere = set(dataset.images.labels)
    remedy = "add training images, or leave it out with `classes`"
    for label, name in enumerate(dataset.classes):
        if train[label] == 1:
            yield f"class {name!r} has only one training image; {remedy}"
        elif not train[label] and label in anywhere:
            split = "test" if test[label] else "val"
            yield f"class {name!r} is only in the {split} split; check its spelling, {remedy}"
        elif not train[label]:
            yield f"class {name!r} is empty; {remedy}"
    if len(dataset.classes) < 2:
        yield f"at least two classes are needed, found {dataset.classes}"
    if not test:
        yield "there are no test images; a class needs three different images to be split"


def _file_problems(dataset: Dataset, findings: dict[str, Finding]) -> Iterator[str]:
    if dataset.is_huge:
        yield from (f"{dataset.root / path} does not exist" for path in missing_files(dataset))
    for path, found in findings.items():
        if found.problem:
            yield found.problem
        elif found.span:
            try:
                levels_for(found.span, dataset.decoding)
            except ValueError as error:
                yield f"can't read {dataset.root / path}: {error}"


def _splits(dataset: Dataset) -> list[Split]:
    return [split for split in (dataset.train, dataset.val, dataset.test) if split]


def _leaks(dataset: Dataset, findings: dict[str, Finding]) -> Iterator[str]:
    for first, second in combinations(_splits(dataset) if dataset.name == "folder" else [], 2):
        twins = {findings[path].content: path for path in first.paths if not findings[path].problem}
        for path in second.paths:
            if twin := twins.get(findings[path].content):
                yield f"the same image is in both splits: {twin} and {path}; remove one"


def _faint_splits(dataset: Dataset, findings: dict[str, Finding]) -> Iterator[str]:
    """One faint image may be an empty field of view, but most of a split is another bit depth."""
    if dataset.name != "folder":
        return
    least = least_ranges(findings[path].span for path in dataset.train.paths)
    for split in _splits(dataset)[1:]:
        faint = [p for p in split.paths if is_too_faint(findings[p].span, dataset.decoding, least)]
        if len(faint) > len(split) / 2:
            yield f"in {some(faint)} {TOO_FAINT}"


def _warn_of_copies(dataset: Dataset) -> None:
    images = dataset.images
    sides = [side for side, split in enumerate(_splits(dataset)) for _ in split.paths]
    groups = defaultdict(list)
    for index, group in enumerate(near_copy_groups(dataset, images)):
        groups[group].append(index)
    for message, values in [
        ("near-copies cross the split, and flatter the score", sides),
        ("the same photograph has two labels", images.labels),
    ]:
        pairs = [
            f"{images.paths[first]} and {images.paths[other]}"
            for first, *others in groups.values()
            for other in others
            if values[other] != values[first]
        ]
        _warn(message, pairs, MOST_LISTED)

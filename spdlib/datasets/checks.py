"""Find what would spoil a run before it starts."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, groupby

from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.splits import near_copy_groups
from spdlib.datasets.survey import Inspection, Receiver, cache_path
from spdlib.images.depth import (
    NEARLY_FLAT,
    TOO_FAINT,
    is_nearly_flat,
    is_too_faint,
    least_ranges,
    levels_for,
)
from spdlib.images.files import some
from spdlib.store import digest, replacing

MOST_LISTED = 100  # problems of one kind


def check_images(dataset: Dataset, on_decoded: Receiver | None = None) -> None:
    """Raise a ValueError that names every problem, and warn of all that is doubtful or left out.

    Problems are missing, unreadable and oversized images, classes with fewer than two training
    images, and, in a user's own data, a file that is in two splits. The published splits are
    taken as they are, since some of them are known to share a few photographs.
    """
    _warn(dataset, f"not used in {dataset.root}", dataset.skipped)
    seen = dataset.inspect(dataset.images, on_decoded)
    lines = []
    kinds = _class_problems(dataset), _file_problems(dataset, seen), _leaks(dataset, seen)
    for problems in map(list, kinds):
        lines += problems[:MOST_LISTED]
        if len(problems) > MOST_LISTED:
            lines.append(f"and {len(problems) - MOST_LISTED:,} more of this kind")
    lines = lines or list(_faint_splits(dataset, seen))
    if lines:
        raise ValueError("\n- ".join([f"the data in {dataset.root} can't be used yet:", *lines]))
    tested = set(dataset.test.labels)
    untested = [repr(name) for label, name in enumerate(dataset.classes) if label not in tested]
    _warn(dataset, "no test images, so no score, for these classes", untested)
    if dataset.name == "folder":
        stacks = [path for path, found in seen.items() if found.is_stack]
        _warn(dataset, "only the first frame, slice or page is used of", stacks)
        dim = [path for path, one in seen.items() if is_nearly_flat(one.span, dataset.decoding)]
        _warn(dataset, NEARLY_FLAT, dim)
        images = dataset.images
        copies, groups = near_copy_groups(dataset, images), [*map(dataset.groups.get, images.paths)]
        sides = [side for side, split in enumerate(_splits(dataset)) for _ in split.paths]
        crossing = _parted(images.paths, copies, sides)
        _warn(dataset, "near-copies cross the split, and flatter the score", crossing)
        cut = _parted(images.paths, groups, sides)
        _warn(dataset, "your split cuts through groups, which flatters the score", cut)
        twice = _parted(images.paths, copies, images.labels)
        _warn(dataset, "the same photograph has two labels", twice)


def _warn(dataset: Dataset, message: str, cases: list[str]) -> None:
    """Give three of the cases, the number of the others, and a file that lists them all."""
    text = f"{message}: {some(cases, 3)}"
    if cases[3:]:
        with suppress(OSError, RuntimeError):  # There may be no home to write to.
            path = cache_path(dataset.root, f"{digest(message)}.txt")
            with replacing(path) as file:
                file.write(os.fsencode("\n".join([f"{message}:", *cases, ""])))
            text += f", all listed in {path}"
    if cases:
        warnings.warn(text, stacklevel=3)


def _parted(paths: list[str], groups: Sequence[Hashable], sides: list[int]) -> list[str]:
    """A pair of images from each group that lies on several sides."""
    examples: dict[Hashable, dict[int, str]] = defaultdict(dict)
    for path, group, side in zip(paths, groups, sides, strict=True):
        examples[group].setdefault(side, path)
    examples.pop(None, None)
    return [" and ".join(found.values()) for found in examples.values() if len(found) > 1]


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
    remedy = "add training images, or leave it out with `classes` or `exclude`"
    for label, name in enumerate(dataset.classes):
        if train[label] == 1:
            yield f"class {name!r} has only one training image; {remedy}"
        elif not train[label] and label in anywhere:
            split = "test" if test[label] else "val"
            yield f"class {name!r} is only in the {split} split; check its spelling, {remedy}"
        elif not train[label]:
            yield f"class {name!r} is empty; {remedy}"
    if dataset.name == "folder" and len(train) < 2 <= len(test):
        yield "only one class is trained on; set test_split=seeded to divide all the images anew"
    if len(dataset.classes) < 2:
        yield f"at least two classes are needed, found {dataset.classes}"
    if not test:
        unit = "groups (or groups_from=none)" if dataset.groups else "different images"
        yield f"there are no test images; a class needs three {unit} to be split"


def _file_problems(dataset: Dataset, seen: dict[str, Inspection]) -> Iterator[str]:
    if dataset.is_huge:
        yield from (f"{dataset.root / path} does not exist" for path in missing_files(dataset))
    for path, found in seen.items():
        if found.problem:
            yield found.problem + "; replace or exclude it" * (dataset.name == "folder")
        elif found.span:
            try:
                levels_for(found.span, dataset.decoding)
            except ValueError as error:
                yield f"can't read {dataset.root / path}: {error}"


def _splits(dataset: Dataset) -> list[Split]:
    return [split for split in (dataset.train, dataset.val, dataset.test) if split]


def _leaks(dataset: Dataset, seen: dict[str, Inspection]) -> Iterator[str]:
    for first, second in combinations(_splits(dataset) if dataset.name == "folder" else [], 2):
        twins = dict(zip(dataset.image_hashes(first), first.paths, strict=True))
        for path, content in zip(second.paths, dataset.image_hashes(second), strict=True):
            if (twin := twins.get(content)) and not seen[path].problem:
                yield f"the same image is in both splits: {twin} and {path}; remove or exclude one"


def _faint_splits(dataset: Dataset, seen: dict[str, Inspection]) -> Iterator[str]:
    """One faint image may be an empty field of view, but most of a split is another bit depth."""
    if dataset.name != "folder":
        return
    least = least_ranges(seen[path].span for path in dataset.train.paths)
    for split in _splits(dataset)[1:]:
        faint = [p for p in split.paths if is_too_faint(seen[p].span, dataset.decoding, least)]
        if len(faint) > len(split) / 2:
            yield f"in {some(faint)} {TOO_FAINT}"

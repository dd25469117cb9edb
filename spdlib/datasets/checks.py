"""Find what would spoil a run before it starts."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from spdlib.datasets.files import some
from spdlib.datasets.images import open_image
from spdlib.datasets.index import Dataset, content_hash

MOST_DECODED = 20_000  # of an official dataset; in a larger one the files need only exist
MOST_LISTED = 100  # problems of one kind

_readable: set[str] = set()  # fingerprints of a user's images that this process has decoded


def check_images(dataset: Dataset) -> None:
    """Raise a ValueError that names every problem, and warn of what is left out.

    Problems are missing, unreadable and oversized images, classes with fewer than two training
    images, and, in a user's own data, an image that is in both splits. The official splits are
    taken as they are, since some of them are known to share a few photographs.
    """
    if dataset.skipped:
        skipped = some(dataset.skipped, MOST_LISTED)
        warnings.warn(f"not used in {dataset.root}: {skipped}", stacklevel=2)
    lines = []
    for kind in (_class_problems, _file_problems, _leaks):
        problems = list(kind(dataset))
        lines += problems[:MOST_LISTED]
        if len(problems) > MOST_LISTED:
            lines.append(f"and {len(problems) - MOST_LISTED:,} more of this kind")
    if lines:
        raise ValueError("\n- ".join([f"the data in {dataset.root} can't be used yet:", *lines]))
    tested = set(dataset.test.labels)
    if untested := [repr(name) for i, name in enumerate(dataset.classes) if i not in tested]:
        warnings.warn(f"no test images, so no score, for: {some(untested)}", stacklevel=2)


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
    remedy = "add training images, or leave it out with `classes`"
    for label, name in enumerate(dataset.classes):
        if train[label] == 1:
            yield f"class {name!r} has only one training image; {remedy}"
        elif not train[label] and test[label]:
            yield f"class {name!r} is only in the test split; check its spelling, {remedy}"
        elif not train[label]:
            yield f"class {name!r} is empty; {remedy}"
    if len(dataset.classes) < 2:
        yield f"at least two classes are needed, found {dataset.classes}"
    if not test:
        yield "there are no test images; a class needs three different images to be split"


def _file_problems(dataset: Dataset) -> Iterator[str]:
    paths = dataset.images.paths
    if dataset.name != "folder" and len(paths) > MOST_DECODED:
        yield from (f"{dataset.root / path} does not exist" for path in missing_files(dataset))
    elif dataset.name != "folder" or dataset.fingerprint() not in _readable:
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            outcomes = pool.map(lambda path: _decode_problem(dataset.root / path), paths)
            problems = [problem for problem in outcomes if problem]
        if not problems:
            _readable.add(dataset.fingerprint())
        yield from problems


def _decode_problem(path: Path) -> str | None:
    try:
        open_image(path, min_side=1)
    except (FileNotFoundError, ValueError) as error:
        return str(error)
    return None


def _leaks(dataset: Dataset) -> Iterator[str]:
    if dataset.name != "folder":
        return
    train = {content_hash(dataset.root / path): path for path in dataset.train.paths}
    for path in dataset.test.paths:
        twin = train.get(content_hash(dataset.root / path))
        if twin and (dataset.root / path).is_file():
            yield f"the same image is in both splits: {twin} and {path}; remove one"

"""Find any dataset by its name, and load it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from spdlib.datasets.catalog import OFFICIAL, PROTOCOLS, entry_of, official_counts
from spdlib.datasets.demo import is_demo, write_demo
from spdlib.datasets.index import Dataset
from spdlib.datasets.official import read_folders
from spdlib.datasets.reader import LAYOUTS, SEEDED, read_own
from spdlib.datasets.splits import hold_out, select_classes
from spdlib.datasets.survey import Receiver, cache_path
from spdlib.datasets.tables import is_table
from spdlib.datasets.words import plain, sole_role
from spdlib.images.depth import find_decoding, least_ranges
from spdlib.images.files import has_image_suffix, listing, some

TEST_SHARE = 0.2


def load_dataset(
    name: str,
    data_root: str | Path | None = None,
    *,
    classes: Sequence[str] | None = None,
    protocol: str | None = None,
    val_fraction: float | None = None,
    labels_from: str | int | None = None,
    test_split: str | int | None = None,
    groups_from: str | int | None = None,
    exclude: str | Sequence[str] | None = None,
    on_decoded: Receiver | None = None,
) -> Dataset:
    """Read a dataset's index. Missing data raises FileNotFoundError.

    `data_root` is the dataset's folder or one above it, by default data/. `classes` keeps the
    named classes. `protocol` is "official" (the default) or "paper", for the split sizes that the
    papers state. With `val_fraction`, `test` is that seeded share of the training images.

    Four parameters say how a "folder" is read. `labels_from` and `groups_from` are a column's
    heading or a level of folders (1 for the top ones); `groups_from` may be "none". `test_split` is
    the folder, table or value that marks the test images, "heading:value", or "seeded" to pool all
    the images and draw a split. `exclude` has glob patterns of files and folders to leave out.

    `on_decoded` is given each image that has to be decoded, so that no one need decode it again.
    """
    _check_arguments(name, classes, protocol, val_fraction)
    if name == "folder" and data_root is None:
        raise ValueError(f"dataset 'folder' needs data_root: {LAYOUTS}")
    if name != "folder" and (labels_from or test_split or groups_from or exclude):
        parameters = "labels_from, test_split, groups_from and exclude"
        raise ValueError(f"{parameters} are for the dataset 'folder', not {name!r}")
    root = Path(data_root or "data").expanduser().resolve()
    if name == "demo":
        dataset = _load_demo(root, is_default=not data_root)
    elif name == "folder":
        dataset = read_own(root, exclude, labels_from, test_split, groups_from)
        if not dataset.test:
            dataset.inspect(dataset.train, on_decoded)
            words = f"seeded {TEST_SHARE:.0%} of each class as test"
            dataset = hold_out(dataset, TEST_SHARE, "test", words)
    else:
        dataset = _load_official(name, root, paper=protocol == "paper")
    if classes is not None:
        dataset = select_classes(dataset, classes)
    if name == "folder":  # The training images alone set the levels of black and white.
        found = dataset.inspect(dataset.images, on_decoded)
        decoding = find_decoding(span for path in dataset.train.paths if (span := found[path].span))
        least = least_ranges(one.span for one in found.values())
        dataset = replace(dataset, decoding=decoding, least_ranges=least)
    if name in OFFICIAL:
        full = official_counts(name)
        if len(dataset.classes) > full.classes:
            raise ValueError(
                f"{dataset.root} has {len(dataset.classes)} classes, but {name!r} has "
                f"{full.classes}; expected {OFFICIAL[name].layout}"
            )
        # Not exactly the total: ImageNet100's class lists differ by 3% in size.
        few = len(dataset.train) + len(dataset.test) < 0.95 * (full.train + full.test)
        dataset = replace(dataset, is_sample=few or len(dataset.classes) < full.classes)
    if val_fraction is not None:
        dataset.inspect(dataset.train, on_decoded)
        words = f"{dataset.protocol}; scored on a seeded {100 * val_fraction:g}% of train"
        dataset = hold_out(dataset, val_fraction, "validation", words)
    return dataset


def read_labelled(
    root: str | Path,
    *,
    labels_from: str | int | None = None,
    groups_from: str | int | None = None,
    exclude: str | Sequence[str] | None = None,
) -> Dataset:
    """All of a user's labelled images as `train`, undivided. They may be of just one class."""
    root = Path(root).expanduser().resolve()
    if len(folders := _folders(root)) == 1 and not _folders(folders[0]):
        has_table = any(map(is_table, listing(root)[1] + listing(folders[0])[1]))
        labels_from = labels_from or (None if has_table else 1)
    return read_own(root, exclude, labels_from, SEEDED, groups_from)


def _check_arguments(name: str, classes: object, protocol: object, val_fraction: object) -> None:
    entry_of(name)
    if protocol is not None and protocol not in PROTOCOLS:
        raise ValueError(f"protocol must be one of {PROTOCOLS}, got {protocol!r}")
    if val_fraction is not None and not (isinstance(val_fraction, float) and 0 < val_fraction < 1):
        raise ValueError(f"val_fraction must be a number between 0 and 1, got {val_fraction!r}")
    if classes is not None and not (
        isinstance(classes, list | tuple)
        and all(isinstance(item, str) for item in classes)
        and len(set(classes)) > 1
    ):
        raise ValueError(f"classes must be a list of two or more class names, got {classes!r}")


def _load_demo(root: Path, is_default: bool) -> Dataset:
    """The demo is kept in `root`, unless that holds a user's own images."""
    folder = root if is_demo(root) or (root.name == "demo" and not root.exists()) else root / "demo"
    if folder != root and _holds_own_images(root):
        if not is_default:
            raise ValueError(
                f"data_root {root} holds images of your own, but the dataset is 'demo'. To use "
                "them, set dataset to 'folder' or run `make compare`. For the demo, leave "
                "data_root (DATA) out"
            )
        folder = folder if is_demo(folder) else cache_path(root, "demo")
    if not is_demo(folder):
        write_demo(folder)
    return replace(read_folders(folder), name="demo", protocol="patches from disjoint regions")


def _holds_own_images(root: Path) -> bool:
    """Whether it has images besides the demo's, and is no folder of published datasets."""
    inner = [folder for folder in _folders(root) if not is_demo(folder)]
    is_named = any(_named(name, f) and _is_plain(f) for f in inner for name in OFFICIAL)
    if not root.is_dir() or is_named or {*map(recognise, inner)} - {"folder"}:
        return root.is_file()
    below = (
        f for folder in inner for *_, files in os.walk(folder, followlinks=True) for f in files
    )
    return any(map(has_image_suffix, chain(listing(root)[1], below)))


def _load_official(name: str, data_root: Path, paper: bool) -> Dataset:
    entry, root = OFFICIAL[name], _locate(name, data_root)
    if entry.read is None or not _has_official_layout(name, root):
        dataset = replace(read_folders(root), name=name)
        return entry.mend_plain(dataset) if entry.mend_plain else dataset
    try:
        dataset = replace(entry.read(root), name=name)
    except FileNotFoundError as error:
        layout = entry.layout
        raise FileNotFoundError(f"{name!r} is incomplete: {error}. It needs {layout}") from None
    except (ValueError, LookupError) as error:
        raise ValueError(
            f"the lists of {name!r} in {root} are damaged or of another edition: {error!r}"
        ) from error
    return entry.paper_split(dataset) if paper and entry.paper_split else dataset


def _has_official_layout(name: str, folder: Path) -> bool:
    entry = OFFICIAL[name]

    def has(marker: str) -> bool:
        if not os.access(folder / marker, os.R_OK):
            return False
        if marker not in entry.openings:
            return True
        with (folder / marker).open("rb") as file:
            return bool(re.match(entry.openings[marker], file.read(64)))

    return bool(entry.markers) and all(any(map(has, m.split("|"))) for m in entry.markers)


def recognise(root: str | Path) -> str:
    """The published dataset whose official layout `root` is or wraps, or else "folder".

    A folder wraps the layout if that is its only folder, as after unpacking an archive.
    """
    root = Path(root).expanduser()
    inner = [folder for folder in _folders(root) if not is_demo(folder)]
    for folder in [root, *inner] if len(inner) == 1 else [root]:
        for name in OFFICIAL:
            if _has_official_layout(name, folder):
                return name
    return "folder"


def _locate(name: str, data_root: Path) -> Path:
    """The dataset's folder: `data_root`, or the nearest match up to three levels below it.

    An official layout is known by its files. Plain train/ and val/ folders say nothing of what
    they hold, so below `data_root` they count only in a folder named after the dataset.
    """
    if data_root.is_dir():
        if _has_official_layout(name, data_root):
            return data_root
        # A folder with the dataset's exact name, where downloads go, comes before any other.
        for level in chain(_levels(name, [data_root / name]), _levels(name, _folders(data_root))):
            found = [
                folder
                for folder in level
                if _has_official_layout(name, folder)
                or (_named(name, folder) and _is_plain(folder))
            ]
            if len({folder.resolve() for folder in found}) > 1:
                copies = some([str(folder) for folder in found])
                raise ValueError(f"found {name!r} more than once: {copies}; give one as data_root")
            if found:
                return found[0]
        is_another = any(_named(other, data_root) for other in OFFICIAL.keys() - {name})
        if _is_plain(data_root) and not is_another:
            return data_root
    raise FileNotFoundError(
        f"dataset {name!r} is not in {data_root}. Expected a folder such as {data_root / name} "
        f"with {OFFICIAL[name].layout}; or with train/<class>/ and val/<class>/. "
        "`make data` downloads it or says how to get it"
    )


def _levels(name: str, folders: list[Path]) -> Iterator[list[Path]]:
    """The folders, then two levels below: inside or at folders named after the dataset."""
    yield folders
    for _ in range(2):
        folders = [
            inner
            for folder in folders
            for inner in _folders(folder)
            if _named(name, folder) or _named(name, inner)
        ]
        yield folders


def _folders(folder: Path) -> list[Path]:
    """Nothing for what can't be listed: a shared data folder holds other people's data too."""
    try:
        return [folder / name for name in listing(folder)[0]]
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return []


def _named(name: str, folder: Path) -> bool:
    pattern = OFFICIAL[name].folder or name.replace("_", "")
    return bool(re.fullmatch(pattern, plain(folder.name)))


def _is_plain(folder: Path) -> bool:
    roles = {sole_role(inner.name) for inner in _folders(folder)}
    return "train" in roles and bool(roles & {"val", "test"})

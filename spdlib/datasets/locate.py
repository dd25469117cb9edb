"""Find the folder of one of the papers' datasets."""

import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from spdlib.datasets.catalog import OFFICIAL
from spdlib.datasets.roles import plain_role
from spdlib.images.files import listing, some


def has_official_layout(name: str, folder: Path) -> bool:
    record = OFFICIAL[name]

    def has(entry: str) -> bool:
        if not os.access(folder / entry, os.R_OK):
            return False
        if entry not in record.openings:
            return True
        with (folder / entry).open("rb") as file:
            return bool(re.match(record.openings[entry], file.read(64)))

    return bool(record.markers) and all(any(map(has, m.split("|"))) for m in record.markers)


def recognise(root: str | Path) -> str:
    """The published dataset whose official layout `root` is or wraps, or else "folder".

    A folder wraps the layout if that is its only folder, as after unpacking an archive.
    """
    root = Path(root).expanduser()
    inner = _folders(root)
    for folder in [root, *inner] if len(inner) == 1 else [root]:
        for name in OFFICIAL:
            if has_official_layout(name, folder):
                return name
    return "folder"


def locate(name: str, data_root: Path) -> Path:
    """The dataset's folder: `data_root`, or the nearest match up to three levels below it.

    An official layout is known by its files. Plain train/ and val/ folders say nothing of what
    they hold, so below `data_root` they count only in a folder named after the dataset.
    """
    if data_root.is_dir():
        if has_official_layout(name, data_root):
            return data_root
        # A folder with the dataset's exact name, where downloads go, comes before any other.
        for level in chain(_levels(name, [data_root / name]), _levels(name, _folders(data_root))):
            found = [
                folder
                for folder in level
                if has_official_layout(name, folder) or (_named(name, folder) and _is_plain(folder))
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
    return bool(re.fullmatch(pattern, re.sub(r"[\W_]", "", folder.name.lower())))


def _is_plain(folder: Path) -> bool:
    roles = {plain_role(inner.name) for inner in _folders(folder)}
    return "train" in roles and bool(roles & {"val", "test"})

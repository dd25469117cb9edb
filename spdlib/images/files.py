"""List a folder's images without its clutter."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CLUTTER = re.compile(
    r"\._.*|\.(git|venv|ipynb_checkpoints)|~\$.*|.*[:\uf03a]Zone\.Identifier|(eh)?thumbs\.db"
    r"|desktop\.ini|Icon\r|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN"
    r"|System Volume Information|lost\+found",
    re.IGNORECASE,
)
IMAGE = re.compile(
    r".*\.(jpe?g|jpe|jfif|png|tiff?|bmp|gif|webp|avif|hei[cf]|jp2|j2k|p[bgpn]m|tga)", re.IGNORECASE
)
# Every file but these counts as an image, so that an unknown format is reported and not dropped.
NOT_IMAGE = re.compile(
    r"(README|LICEN[CS]E|NOTICE|COPYING|Makefile)|.*\.(txt|md|rtf|docx?|pdf|html?|log|ini|db"
    r"|[ct]sv|xls[xm]?|ods|jsonl?|manifest|xml|ya?ml|xmp|aae|mat|np[yz]|pkl|parquet|py|ipynb|zip|tar|t?gz"
    r"|mp4|mov|avi)",
    re.IGNORECASE,
)


def normal(name: str) -> str:
    """One spelling for accents, which macOS and other systems store differently."""
    return unicodedata.normalize("NFC", name)


class Contents(NamedTuple):
    """All that lies under a folder, as paths from the root. A folder's path ends in a slash."""

    images: list[str]
    others: list[str]  # files that are no images
    empty: list[str]  # folders with nothing in them
    hidden: list[str]  # images, and folders of images, whose names begin with a dot


def listing(folder: Path, hidden: bool = False) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's folders and of its files, or else of its `hidden` ones."""
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") == hidden and not CLUTTER.fullmatch(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders, key=normal), sorted(files, key=normal)


def hidden_images(folder: Path) -> list[str]:
    """The names of a folder's hidden images, and of its hidden folders that hold images."""
    folders, files = listing(folder, hidden=True)
    return [name for name in files if has_image_suffix(name)] + [
        f"{name}/"
        for name in folders
        if any(has_image_suffix(file) for _, _, inner in os.walk(folder / name) for file in inner)
    ]


def scan(root: Path, start: str = "") -> Contents:
    """Everything under `root / start`, with a folder's files before its folders.

    `start` is empty or ends in a slash. Links are followed.
    """
    contents = Contents([], [], [], [])

    def visit(folder: str, above: tuple[Path, ...]) -> None:
        real = (root / folder).resolve()
        if real in above:
            raise ValueError(f"{root / folder} links to a folder that contains it; remove the link")
        folders, files = listing(real)
        for name in files:
            (contents.images if is_image(name) else contents.others).append(folder + name)
        contents.hidden.extend(f"{folder}{name} (hidden)" for name in hidden_images(real))
        if not folders and not files:
            contents.empty.append(folder)
        for name in folders:
            visit(f"{folder}{name}/", (*above, real))

    visit(start, ())
    return contents


def stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


def is_image(path: str) -> bool:
    return not NOT_IMAGE.fullmatch(path.rpartition("/")[2])


def has_image_suffix(path: str) -> bool:
    return bool(IMAGE.fullmatch(path))


def some(names: Sequence[str], most: int = 10) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more

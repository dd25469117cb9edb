"""Write a comparison's files without touching what is the user's."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from spdlib.store import replacing, spreadsheet_text


def refuse_among_images(data_root: str | Path, **places: str | Path) -> None:
    """Nothing may be written in a folder of images, where it would be read as more of them."""
    root = Path(str(data_root)).expanduser().resolve()
    for name, place in places.items():
        if Path(str(place)).expanduser().resolve().is_relative_to(root):
            raise ValueError(
                f"{name} is {place}, which lies among the images in {root}. Set {name} to a "
                "folder outside it, or put the images in a folder of their own"
            )


@contextmanager
def keeping_edits(folder: Path) -> Iterator[None]:
    """Write in `folder`, after moving the files that were changed since last time into edited/."""
    mark = folder / ".last_written"
    folder.mkdir(parents=True, exist_ok=True)
    for file in [*folder.glob("11_*"), *folder.glob("summary.json")] if mark.exists() else []:
        if file.stat().st_mtime > mark.stat().st_mtime:
            kept = file.replace(_free(folder / "edited" / file.name, file.read_bytes()))
            warnings.warn(f"{file} has been edited, and is kept as {kept}", stacklevel=1)
    try:
        yield
    finally:
        mark.touch()


def save_list(table: pd.DataFrame, path: Path) -> Path:
    """Write a CSV file for the user to work in, and return its path, which may be numbered."""
    content = table.map(spreadsheet_text).to_csv(index=False).encode("utf-8-sig")
    path = _free(path, content)
    with replacing(path) as file:
        file.write(content)
    return path


def _free(path: Path, content: bytes) -> Path:
    """`path`, with a number if another content is there already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    choices = itertools.chain([path], numbered)
    return next(p for p in choices if not p.exists() or p.read_bytes() == content)

"""Write a comparison's files without touching what is the user's."""

import itertools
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


def keep_edited(summary: Path) -> list[Path]:
    """Move the files beside `summary` that were changed after it into edited/, and list them."""
    edited = []
    for file in sorted(summary.parent.glob("11_*")) if summary.exists() else []:
        if file.stat().st_mtime > summary.stat().st_mtime:
            edited.append(
                file.replace(_free(file.parent / "edited" / file.name, file.read_bytes()))
            )
    return edited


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

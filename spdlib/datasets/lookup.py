"""Find the image that a cell of a table names."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from spdlib.images.files import has_image_suffix, normal


class Lookup:
    """The images under `root`, by the names that people give them in tables.

    A name may lack its leading folders, its suffix or the leading zeros of a number, may differ
    in letter case, and may be a path on another computer.
    """

    def __init__(self, root: Path, images: list[str]) -> None:
        self.root, self.images = root, images
        self.known = set(images)

    def find(self, cell: str, folder: str) -> list[str]:
        """The paths, relative to the root, that fit a cell of a table that lies in `folder`."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        for path in (posixpath.normpath(posixpath.join(folder, name)), name):
            if path in self.known:
                return [path]
            # Unlike Path.is_file, this accepts text that is too long to be a path.
            if has_image_suffix(path) and os.path.isfile(self.root / path):  # noqa: PTH113
                return [os.path.relpath(self.root / path, self.root).replace(os.sep, "/")]
        is_absolute = bool(re.match(r"/|\w+:/|\.\./", name))
        parts = name.casefold().split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            found = self._endings.get(ending) or self._endings.get(_without_zeros(ending), [])
            if start and not is_absolute:  # test/1.png is not train/1.png
                found = [path for path in found if path.count("/") == ending.count("/")]
            if found:
                return [path for path in found if path.startswith(f"{folder}/")] or found
        return []

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        endings = defaultdict(list)
        for path in self.images:
            whole = normal(path).casefold()
            stem = posixpath.splitext(whole)[0]
            for spelling in {whole, stem, _without_zeros(stem)}:
                parts = spelling.split("/")
                for start in range(len(parts)):
                    endings["/".join(parts[start:])].append(path)
        return endings


def _without_zeros(name: str) -> str:
    """Spell a numeric name as a spreadsheet does: 007 and 7.0 become 7."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0+)?$", r"\1", name)

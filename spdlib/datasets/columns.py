"""Turn any layout of a user's images into one table, with a row for each image.

Its columns are those of the user's tables, the name of the table that lists the image, each level
of folders (in train/cat/1.jpg, level 1 is train and level 2 is cat), and the file's own name.
"""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from posixpath import dirname, splitext

from spdlib.datasets.demo import is_demo
from spdlib.datasets.tables import ImageList, TableReader, is_table
from spdlib.datasets.words import LABEL_HEADINGS, fits, is_held_out, plain, sole_role
from spdlib.images.files import hidden_images, is_image, listing, normal, scan, some, stem

DOCUMENT = re.compile(r"[^/.]*(\.(txt|md|rtf|docx?|pdf|html?))?|README.*", re.IGNORECASE)
NO_DATA = re.compile(r"(readme|licen[cs]es?)(\..*)?|(sample.?)?submission.*", re.IGNORECASE)
OTHER_DATA = (".yaml", ".yml", ".xml", ".mat", ".npy", ".npz", ".pkl", ".parquet")
MASK_MARK = re.compile(r"^mask[_ -]|[_ .-](mask|gt|seg|segmentation)([_ -]?\d+)?$", re.IGNORECASE)
MASK_FOLDER = re.compile(r"(.*/|)(masks?|gt|ground.?truths?|segmentations?|trimaps)/", re.I)
JPEG = (".jpg", ".jpeg")


@dataclass(eq=False)
class Column:
    kind: str  # "cells", "table", "level", "name" or "prefix"
    key: str  # what the parameters call it: a heading, a level's number, or its kind
    files: list[str] = field(default_factory=list)  # the tables that it is written in
    #: The images that have each value. One that is listed twice may have two values.
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def values(self) -> dict[str, str]:
        return {path: value for value, paths in self.parts.items() for path in paths if value}

    def __str__(self) -> str:
        return {
            "cells": f"the column {self.key!r} of {some(self.files, 3)}",
            "table": f"the names of {some(self.files, 3)}",
            "level": f"the folders at level {self.key}",
            "name": "the files' names",
            "prefix": "the start of the files' names",
        }[self.kind]


@dataclass
class ImageTable:
    root: Path
    images: list[str]
    columns: list[Column]
    lines: dict[str, list[str]]  # where each image is listed
    unread: list[str]  # the files that could hold data, and list no images
    others: list[str]  # masks, empty folders, and other files, but no documents at the top
    excluded: list[str]

    def where(self, path: str) -> str:
        return " and ".join(self.lines.get(path, [path])[:3])

    def __str__(self) -> str:
        """A few rows, spread over the table."""
        columns = self.columns[:-6][:6] + self.columns[-6:]
        rows = [["file", *(column.key for column in columns)]]
        for path in self.images[:: len(self.images) // 5 + 1]:
            rows.append([path, *(column.values.get(path, "")[:20] for column in columns)])
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        return "\n".join("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)


def tabulate(source: Path, exclude: Sequence[str]) -> ImageTable:
    """The table of the images in a folder, or of those that the file `source` lists."""
    root = source.parent if source.is_file() else _unwrap(source)
    found = scan(root)
    # Earlier releases could write the demo among a user's images.
    exclude = [*exclude, glob.escape(f"{root}/demo")] if is_demo(root / "demo") else exclude
    excluded = _matching(root, found.images + found.others + found.empty, exclude)
    masks = _masks([path for path in found.images if path not in excluded])
    images = [path for path in found.images if path not in masks]
    others = [path for path in found.others + found.empty if path not in excluded]

    data = [path for path in others if is_table(path) or path.lower().endswith(OTHER_DATA)]
    data = [path for path in data if not NO_DATA.fullmatch(stem(path))]
    namesakes = {*map(stem, data)} & {*map(stem, images)}  # Many such each describe one image.
    data = [path for path in data if len(namesakes) <= 3 or stem(path) not in namesakes]
    data = [source.name] if source.is_file() else data
    reader = TableReader(root, images if data else [], excluded)
    lists = [one for file in filter(is_table, data) for one in reader.read(file)]

    lines = defaultdict(list)
    for one in lists:
        for path, line in zip(one.paths, one.lines, strict=True):
            lines[path].append(line)
    images = sorted(lines) if source.is_file() else images + sorted(lines.keys() - set(images))
    images = [path for path in images if path not in excluded]
    columns = _table_columns(lists, excluded) + _path_columns(images)
    read = {one.file for one in lists}
    others = [path for path in others if path in read or not DOCUMENT.fullmatch(path)]
    others += found.hidden + [f"{path} (a mask)" for path in masks - lines.keys()]
    return ImageTable(
        root, images, columns, lines, sorted({*data} - read), others, sorted(excluded)
    )


def _unwrap(root: Path) -> Path:
    """Unpacking an archive often wraps the data in one more folder."""
    folders, files = listing(root)
    has_data = any(is_image(file) or is_table(file) for file in files) or hidden_images(root)
    if len(folders) != 1 or sole_role(folders[0]) or has_data:
        return root
    inner_folders, inner_files = listing(root / folders[0])
    return _unwrap(root / folders[0]) if inner_folders or any(map(is_table, inner_files)) else root


def _matching(root: Path, paths: list[str], patterns: Sequence[str]) -> set[str]:
    """The paths that end in one of the glob patterns, or lie in a folder that does."""
    found = set()
    for pattern in filter(None, map(str.strip, patterns)):
        places = ((path, [Path(path), *Path(path).parents[:-1]]) for path in paths)
        matches = {path for path, up in places if any((root / p).match(pattern) for p in up)}
        if not matches:
            raise ValueError(f"exclude={pattern} matches no file or folder in {root}")
        found |= matches
    return found


def _masks(images: list[str]) -> set[str]:
    """The images that lie in masks/ beside images/, or are named after another image.

    Such are 7_mask.png and masks/7.png, and 7.png beside 7.jpg if most of a folder is so paired.
    """
    beside_images = {found[1] for p in images if (found := re.match(r"(.*/|)(?i:images?)/", p))}
    masks, marked = set(), {path for path in images if MASK_MARK.search(stem(path))}
    for found in filter(None, map(MASK_FOLDER.match, images)):
        if found[1] in beside_images:
            masks.add(found.string)
        elif found[2].lower() != "mask" and not found.string.lower().endswith(JPEG):  # else a class
            marked.add(found.string)
    stems = {stem(path) for path in images if path not in marked}
    masks |= {path for path in marked if MASK_MARK.sub("", stem(path)) in stems}

    jpegs_last = sorted(images, key=lambda p: (p.lower().endswith(JPEG), p[-4:].lower() != ".png"))
    twins = {*images} - {*{splitext(path)[0]: path for path in jpegs_last}.values()}
    sizes, paired = Counter(map(dirname, images)), Counter(map(dirname, twins))
    return masks | {path for path in twins if 4 * paired[dirname(path)] > sizes[dirname(path)]}


def _table_columns(lists: list[ImageList], excluded: set[str]) -> list[Column]:
    """A column for each heading, which may run through several tables, and one for their names."""
    columns: dict[str, Column] = {}
    sheets = Counter(one.file for one in lists)
    stems = Counter(map(stem, sheets))
    names = Column("table", "table", list(sheets))
    for file, sheet, paths, _, cells in lists:
        for heading, values in _with_one_hot_joined(cells).items():
            column = columns.setdefault(plain(heading) or heading, Column("cells", heading))
            column.files += [file] if file not in column.files else []
            # A column may be empty throughout, as for test images whose labels are secret.
            for path, value in zip(paths, values, strict=True) if any(values) else []:
                if path not in excluded:  # Doubled and no-break spaces look like one space.
                    column.parts[re.sub(r"[^\S\n]+", " ", value)].append(path)
        title = normal(stem(file) if stems[stem(file)] == 1 else splitext(file)[0])
        names.parts[sheet if sheets[file] > 1 else title] += [p for p in paths if p not in excluded]
    return [*columns.values(), names] if lists else []


def _with_one_hot_joined(cells: dict[str, list[str]]) -> dict[str, list[str]]:
    """Turn a column of 0 and 1 for each class into one column of labels."""
    flags = [h for h, c in cells.items() if any(c) and {*c} <= {"0", "1", "0.0", "1.0", ""}]
    flags = [h for h in flags if not (is_held_out(h) or plain(h) == "istrain")]
    rows = zip(*(cells[heading] for heading in flags), strict=True)
    marked = [list(compress(flags, (cell.startswith("1") for cell in row))) for row in rows]
    has_labels = any(fits("|".join(LABEL_HEADINGS), heading) for heading in cells)
    if has_labels or len(flags) < 2 or sum(len(row) == 1 for row in marked) <= 0.8 * len(marked):
        return cells
    rest = {heading: column for heading, column in cells.items() if heading not in flags}
    return {"label": ["|".join(row) for row in marked]} | rest


def _path_columns(images: list[str]) -> list[Column]:
    """A column for each level of folders, for the cat of cat.1.jpg, and for the p3 of p3_1.jpg."""
    depth = max((path.count("/") for path in images), default=0)
    levels = [Column("level", str(number + 1)) for number in range(depth)]
    names, prefixes = Column("name", "name"), Column("prefix", "prefix")
    for path in images:
        for level, folder in zip(levels, normal(path).split("/")[:-1], strict=False):
            level.parts[folder].append(path)
        names.parts[re.sub(r"^[\W\d_]+|[\W\d_]+$", "", normal(stem(path)))].append(path)
        prefixes.parts["".join(re.findall(r"^([^_ -]*\d[^_ -]*)[_ -]", stem(path)))].append(path)
    are_shared = "" not in prefixes.parts and 0 < len(prefixes.parts) <= len(images) / 2
    return [*levels, names] + [prefixes] * are_shared

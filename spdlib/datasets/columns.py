"""Turn any layout of a user's images into one table, with a row for each image.

Its columns are those of the user's tables, the name of the table that lists the image, each level
of folders (in train/cat/1.jpg, level 1 is train and level 2 is cat), and the file's own name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from posixpath import dirname, splitext

from spdlib.datasets.demo import is_demo
from spdlib.datasets.tables import JSON, ImageFinder, ImageList, is_table, read_lists
from spdlib.datasets.words import LABEL_HEADINGS, is_held_out, plain, role_of, roles_of, sole_role
from spdlib.images.files import hidden_images, is_image, listing, normal, scan, some, stem

# Files that may list images, and give them neither labels nor a split.
NO_DATA = re.compile(r"(readme|licen[cs]es?)(\..*)?|(sample.?)?submission.*", re.IGNORECASE)
OTHER_DATA = re.compile(r".*\.(ya?ml|xml|mat|np[yz]|pkl|parquet)", re.IGNORECASE)
FLAGS = {"0", "1", "0.0", "1.0", ""}
YES = {"1", "true", "True", "TRUE", "yes", "Yes"}
# Files such as README and notes.txt at the top of the folder, which need no warning.
DOCUMENT = re.compile(r"[^/.]*(\.(txt|md|rtf|docx?|pdf|html?))?|README.*", re.IGNORECASE)
MASK_MARK = re.compile(r"^mask[_ -]|[_ .-](mask|gt|seg|segmentation)([_ -]?\d+)?$", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"(.*/|)(masks?|gt|ground.?truths?|segmentations?|trimaps)/.*", re.IGNORECASE
)
JPEG = (".jpg", ".jpeg")


@dataclass(eq=False)
class Column:
    kind: str  # "cells", "table", "level" or "name"
    key: str  # what the parameters call it: a heading, a level's number, or its kind
    #: The images that have each value. One that is listed twice may have two values.
    parts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    lists: list[ImageList] = field(default_factory=list)  # those that it is written in

    @cached_property
    def values(self) -> dict[str, str]:
        return {path: value for value, paths in self.parts.items() for path in paths}

    @cached_property
    def _roles_by_name(self) -> dict[str, str]:
        names = self.parts.keys()
        roles = roles_of(names)
        if not roles and (self.kind != "cells" or len(names - {""}) == 1):
            roles = {name: str(role_of(name)) for name in names if is_held_out(name)}
        if (role := sole_role(self.key)) and len(names) == 2 and (yes := names & YES):  # is_train
            rest = "test" if role == "train" else "train"
            roles = {name: role if name in yes else rest for name in names}
        return roles

    def part(self, test_split: str | None) -> str:
        """The value that `test_split` names here, or else an empty one."""
        name = (test_split or "").removeprefix(f"{self.key}:")
        name = stem(name) if self.kind == "table" and is_table(name) else name
        return name if name in self.parts else ""

    def part_roles(self, test_split: str | None = None) -> dict[str, str]:
        """Train, val or test for the values. Empty unless they are named as a split."""
        roles = self._roles_by_name
        if not (tested := self.part(test_split)):
            return roles
        number = re.findall(r"\d+", tested)  # test2 goes with train2, and not with train1
        fold = {name: role for name, role in roles.items() if re.findall(r"\d+", name) == number}
        roles = fold if "train" in fold.values() else roles
        return {name: role for name, role in roles.items() if role != "test"} | {tested: "test"}

    def roles(self, test_split: str | None = None) -> dict[str, str]:
        """Each image's role. Where lists overlap, as trainval and val do, it is held out."""
        roles = self.part_roles(test_split)
        names = sorted(roles, key=lambda name: ("train", "val", "test").index(roles[name]))
        return {path: roles[name] for name in names for path in self.parts[name]}

    def held_out(self, test_split: str | None = None) -> set[str]:
        return {path for path, role in self.roles(test_split).items() if role != "train"}

    def where(self, path: str) -> str:
        """The lines that list an image, or else its path."""
        rows = ((t, row) for t in self.lists for row in zip(t.lines, t.paths, strict=True))
        lines = [f"{table.name}, line {line}" for table, (line, listed) in rows if listed == path]
        return " and ".join(lines[:3]) or path

    def __str__(self) -> str:
        tables = some([table.name for table in self.lists], 3)
        return {
            "cells": f"the column {self.key!r} of {tables or 'the table'}",
            "table": f"the names of {tables}",
            "level": f"the folders at level {self.key}",
            "name": "the files' names",
        }[self.kind]


@dataclass
class ImageTable:
    root: Path
    images: list[str]
    columns: list[Column]
    others: list[str]  # the files that are neither images nor documents
    unread: list[str]  # the files that could hold data, and list no images
    empty: list[str]  # folders with nothing in them
    left_out: list[str]  # masks and hidden images, in words
    excluded: list[str]

    def of_kind(self, *kinds: str) -> list[Column]:
        return [column for column in self.columns if column.kind in kinds]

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
    contents = scan(root)
    files = contents.images + contents.others
    excluded = _matching(root, files + contents.empty, exclude)
    # Earlier releases could write the demo among a user's images.
    demo = {path for path in files if path.startswith("demo/")} if is_demo(root / "demo") else set()
    masks = _masks([path for path in contents.images if path not in excluded])
    gone = excluded | demo | masks
    images, others, empty = ([p for p in paths if p not in gone] for paths in contents[:3])

    data = [path for path in others if is_table(path) or OTHER_DATA.fullmatch(path)]
    data = [path for path in data if not NO_DATA.fullmatch(stem(path))]
    stems = set(map(stem, contents.images))
    if sum(stem(path) in stems for path in data) > 3:  # Such files each describe one image.
        data = [path for path in data if stem(path) not in stems]
    data = [source.name] if source.is_file() else data
    finder = ImageFinder(root, images + sorted(excluded.intersection(contents.images)), excluded)
    lists = [found for file in data if is_table(file) for found in read_lists(file, finder)]
    listed = {path for table in lists for path in table.paths} - excluded
    images = sorted(listed) if source.is_file() else images + sorted(listed.difference(images))

    columns = _table_columns(lists, listed) + _path_columns(images)
    left_out = contents.hidden + ["demo/ (our demo)"] * bool(demo)
    left_out += [f"{path} (a mask)" for path in sorted(masks - listed)]
    read = {table.file for table in lists}
    others = [path for path in others if path in read or not DOCUMENT.fullmatch(path)]
    unread = sorted(set(data) - read)
    return ImageTable(root, images, columns, others, unread, empty, left_out, sorted(excluded))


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
    for found in filter(None, map(MASK_FOLDER.fullmatch, images)):
        if found[1] in beside_images:
            masks.add(found[0])
        elif found[2].lower() != "mask" and not found[0].lower().endswith(JPEG):  # else a class
            marked.add(found[0])
    stems = {stem(path) for path in images if path not in marked}
    masks |= {path for path in marked if MASK_MARK.sub("", stem(path)) in stems}

    def mask_rank(path: str) -> int:
        return path.lower().endswith(".png") - path.lower().endswith(JPEG)

    lowest = {splitext(p)[0]: mask_rank(p) for p in sorted(images, key=mask_rank, reverse=True)}
    twins = [path for path in images if mask_rank(path) > lowest[splitext(path)[0]]]
    sizes, paired = (Counter(map(dirname, paths)) for paths in (images, twins))
    return masks | {path for path in twins if 4 * paired[dirname(path)] > sizes[dirname(path)]}


def _table_columns(lists: list[ImageList], images: set[str]) -> list[Column]:
    """A column for each heading, which may run through several tables, and one for their names."""
    columns: dict[str, Column] = {}
    sheets = Counter(table.file for table in lists)
    stems = Counter(map(stem, sheets))
    names = Column("table", "table", lists=lists)
    for table in lists:
        for heading, cells in _with_one_hot_joined(table.cells).items():
            column = columns.setdefault(plain(heading) or heading, Column("cells", heading))
            if not any(cells):  # as for test images whose labels are secret
                continue
            column.lists.append(table)
            for path, cell in zip(table.paths, cells, strict=True):
                # A record may lack a field. Doubled and no-break spaces look like one space.
                if path in images and (cell or not table.file.lower().endswith(JSON)):
                    column.parts[re.sub(r"[^\S\n]+", " ", cell)].append(path)
        title = stem(table.file) if stems[stem(table.file)] == 1 else table.file.rpartition(".")[0]
        title = table.sheet if sheets[table.file] > 1 else normal(title)
        names.parts[title] += [path for path in table.paths if path in images]
    return [*columns.values(), names] if lists else []


def _with_one_hot_joined(cells: dict[str, list[str]]) -> dict[str, list[str]]:
    """Turn a column of 0 and 1 for each class into one column of labels."""
    is_split = {h: sole_role(h) and h != "train" for h in cells}  # is_train, but not the vehicle
    flags = [h for h, c in cells.items() if any(c) and {*c} <= FLAGS and not is_split[h]]
    rows = zip(*map(cells.__getitem__, flags), strict=True)
    marked = [list(compress(flags, (cell.startswith("1") for cell in row))) for row in rows]
    has_labels = any(re.fullmatch("|".join(LABEL_HEADINGS), plain(heading)) for heading in cells)
    if has_labels or len(flags) < 2 or sum(len(row) == 1 for row in marked) <= 0.8 * len(marked):
        return cells
    rest = {heading: column for heading, column in cells.items() if heading not in flags}
    return {"label": ["|".join(row) for row in marked]} | rest


def _path_columns(images: Iterable[str]) -> list[Column]:
    """A column for each level of folders, and one for the files' names without their numbers."""
    levels: dict[int, Column] = {}
    names = Column("name", "name")
    for path in images:
        for level, folder in enumerate(normal(path).split("/")[:-1], 1):
            if level not in levels:
                levels[level] = Column("level", str(level))
            levels[level].parts[folder].append(path)
        if name := re.sub(r"^[\W\d_]+|[\W\d_]+$", "", normal(stem(path))):
            names.parts[name].append(path)
    return [*levels.values(), names]

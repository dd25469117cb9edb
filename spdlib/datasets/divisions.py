"""Everything that sorts a user's images into named parts, in one form.

A level is a depth in the tree: in train/cat/1.jpg, level 1 is train and level 2 is cat.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from spdlib.datasets.roles import BATCH, parse, plain_role, roles_of
from spdlib.datasets.table import Column, Table
from spdlib.images.files import normal, some, stem

Parts = dict[str, list[str]]  # the images in each part, by the part's name


@dataclass
class Division:
    """A column, a level of folders, the tables or the files' names. It may leave images out."""

    source: str  # in words, for messages
    parts: Parts
    key: str | int = ""  # what `labels_from` calls it: a column's heading, or a level
    tables: Sequence[Table] = ()  # those that it is written in
    columns: Sequence[Column] = ()

    @property
    def repeats(self) -> bool:
        """Whether it sorts images into groups, unlike a column of measurements or notes."""
        return len(self.parts) <= sum(map(len, self.parts.values())) / 2

    @property
    def is_measured(self) -> bool:
        """Whether it is a column of numbers such as widths, and not of codes such as 0, 1 and 2."""
        names = self.parts.keys() - {""}
        wholes = [re.fullmatch(r"-?(\d+)([.,]0*)?", name) for name in names]
        are_codes = all(whole and int(whole[1]) <= 2 * len(names) for whole in wholes)
        are_numbers = all(re.fullmatch(r"[-+]?[\d.,]+", name) for name in names)
        return bool(self.columns) and are_numbers and not are_codes

    @property
    def is_batches(self) -> bool:
        """Whether its names, such as batch1 and batch2, only say how the images were stored."""
        return all(map(BATCH.fullmatch, self.parts.keys() - {""}))

    def values(self) -> dict[str, str]:
        """The name of each image's part."""
        return {path: name for name, paths in self.parts.items() for path in paths}

    def among(self, images: Container[str]) -> "Division":
        """The same division of fewer images."""
        parts = {name: [p for p in paths if p in images] for name, paths in self.parts.items()}
        return replace(self, parts={name: paths for name, paths in parts.items() if paths})

    def beside(self, labels: dict[str, str]) -> "Division":
        """The same division of the labelled images, with cat_left and dog_left as one part."""
        parts: Parts = defaultdict(list)
        for name, paths in self.among(labels).parts.items():
            label, *others = {labels[path] for path in paths}
            rest = name if others else _without(label, name)
            parts[rest if any(map(str.isalpha, rest)) else name] += paths
        return replace(self, parts=dict(parts))

    def held(self, values: dict[str, str]) -> dict[str, set[str]]:
        """Which of another division's values each part holds."""
        return {n: {values[p] for p in paths if p in values} for n, paths in self.parts.items()}

    def roles(self, test_split: str | None = None) -> dict[str, str]:
        """Train, val or test for each part. Empty unless the parts are named as a split."""
        if test_split is None:
            return roles_of(self.parts)
        titles = {normal(table.file): table.title for table in self.tables}
        return roles_of(self.parts, titles.get(test_split, test_split.removeprefix(f"{self.key}:")))

    def image_roles(self, test_split: str | None = None) -> dict[str, str]:
        """Each image's role. Where lists overlap, train wins, and `find_split` sees the leak."""
        roles = self.roles(test_split)
        names = sorted(roles, key=lambda name: ("val", "test", "train").index(roles[name]))
        return {path: roles[name] for name in names for path in self.parts[name]}


def by_folders(images: Iterable[str]) -> list[Division]:
    """One division for each level of folders, from the top."""
    levels: dict[int, Parts] = defaultdict(lambda: defaultdict(list))
    for folder, paths in _group((path.rpartition("/")[0], path) for path in images).items():
        for level, name in enumerate(normal(folder).split("/") if folder else [], 1):
            levels[level][name] += paths
    return [Division(f"the folders at level {n}", dict(parts), n) for n, parts in levels.items()]


def by_column(columns: list[Column]) -> Division:
    """The division that a column makes. It may run on through several tables."""
    tables, heading = [column.table for column in columns], columns[0].heading
    parts = _group(pair for c in columns for pair in zip(c.values, c.table.paths, strict=True))
    source = f"the column {heading!r} of {some([table.name for table in tables])}"
    return Division(source, parts, heading, tables, columns)


def by_columns(tables: list[Table]) -> list[Division]:
    """One division for each heading."""
    columns = defaultdict(list)
    for column in (column for table in tables for column in table.columns):
        columns[column.heading].append(column)
    return [by_column(alike) for alike in columns.values()]


def by_tables(tables: list[Table], images: Iterable[str]) -> Division:
    """Which table lists which of the images. A table that lists them all divides nothing."""
    tables = [table for table in tables if not set(table.paths).issuperset(images)]
    parts = _group((table.title, path) for table in tables for path in table.paths)
    return Division(some([table.name for table in tables]), parts, tables=tables)


def by_names(labels: dict[str, str]) -> Division:
    """The role that the files' names give beside their class: cat_test_01.jpg says test."""
    roles = ((_role(re.sub(r"\d+", " ", stem(path)), labels[path]), path) for path in labels)
    parts = _group(roles)
    if parts.pop("", None):  # among names that nobody chose, only "test" would stand out
        parts.pop("train", None)
    return Division("the files' names", parts)


@lru_cache(maxsize=2**12)
def _role(name: str, label: str) -> str:
    return parse(_without(label, name))[0] or ""


def _without(label: str, name: str) -> str:
    """A name without the class in it."""
    word = rf"(?<![^\W_]){re.escape(label)}(?![^\W_])"
    if plain_role(label):  # in train_test_1 it is the class, and in train_1 it may be the split
        word = rf"^{word}(?=[\W_]+[^\W\d_])"
    rest, found = re.subn(word, " ", name, flags=re.IGNORECASE)
    return rest.strip(" _-.") if found else name


def _group(pairs: Iterable[tuple[str, str]]) -> Parts:
    parts = defaultdict(list)
    for name, path in pairs:
        parts[name].append(path)
    return dict(parts)

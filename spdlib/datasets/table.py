"""A table that lists images: its header, its column of files, and the image of each row."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PurePosixPath

from spdlib.datasets.files import has_image_suffix, some
from spdlib.datasets.lookup import Lookup
from spdlib.datasets.roles import parse
from spdlib.datasets.sheets import Row, read_sheets

# Headings, in lower case without punctuation, for what a column's values leave open.
HEADINGS = {
    "file": r"(image|img|photo|picture)?(file|path)(name|path)?|(image|img|photo)(name|id)?|id",
    "label": r"(label|class|category)(s|name)?|target",
    "split": r"split|set|subset",
}
# What spreadsheets and programs write where a value is missing, such as #N/A and #REF!.
NO_VALUE = re.compile(r"|#(N/?[ADV]|N/?B|\S+[!?]|#+)|n/a|nan|null|<NA>|\?+", re.IGNORECASE)


@dataclass
class Table:
    """The rows that name images. Columns are known by their place, counting from 0."""

    file: str  # relative to the root
    sheet: str
    headings: list[str]
    rows: list[Row]
    lookup: Lookup
    #: Why the table can't be read. This is raised only if the table turns out to be needed.
    problem: str | None = None
    file_column: int = 0
    label_column: int | None = None

    @property
    def name(self) -> str:
        return f"{self.file} (sheet {self.sheet})" if self.sheet else self.file

    @property
    def title(self) -> str:
        """What may say that the whole table is one part of a split, as "train" does."""
        return self.sheet or str(PurePosixPath(self.file).with_suffix(""))

    def where(self, row: Row) -> str:
        return f"{self.name}, line {row.line}"

    def values(self, column: int) -> list[str]:
        """A column's cells. Doubled and no-break spaces look like one space, and become one."""
        cells = (row.cells[column] if column < len(row.cells) else "" for row in self.rows)
        return [" ".join(cell.split()) for cell in cells]

    @property
    def other_columns(self) -> list[int]:
        """The columns that aren't empty and aren't known to hold the files or the labels."""
        known = (self.file_column, self.label_column)
        return [c for c in range(len(self.headings)) if c not in known and any(self.values(c))]

    @property
    def lists_most_images(self) -> bool:
        return len(self.rows) >= len(self.lookup.images) / 2

    def headed(self, purpose: str) -> int | None:
        """The column whose heading says that it has this purpose, if there is one."""
        found = _headed(purpose, self.headings, range(len(self.headings)))
        if len(found) > 1:
            remedy = "set labels_from to one, or " if purpose == "label" else ""
            raise ValueError(
                f"{self.name}: any of {[self.headings[c] for c in found]} could be the {purpose} "
                f"column; {remedy}call exactly one of them {purpose!r}"
            )
        return found[0] if found else None

    @cached_property
    def paths(self) -> list[str]:
        """Each row's image. One that doesn't exist keeps its name, for `check_images` to report."""
        if self.problem:
            raise ValueError(self.problem)
        return [self._path(row) for row in self.rows]

    def _path(self, row: Row) -> str:
        if any(row.cells[len(self.headings) :]):
            raise ValueError(
                f"{self.where(row)} has too many cells; put quotes around names with commas"
            )
        cell = self._cell(row, self.file_column, "file")
        found = self.lookup.find(cell, self.file.rpartition("/")[0]) or [cell.replace("\\", "/")]
        if len(found) > 1:  # the row's label or split may name the folder
            hints = {*row.cells, *(parse(text)[0] for text in (self.title, *row.cells))} - {None}
            votes = {
                path: sum(bool({name, parse(name)[0]} & hints) for name in path.split("/")[:-1])
                for path in found
            }
            most = max(votes.values())
            found = [path for path in found if votes[path] == most]
        if len(found) > 1:
            raise ValueError(f"{self.where(row)}: {cell} could be {some(found)}; give its path")
        return found[0]

    def _cell(self, row: Row, column: int, purpose: str) -> str:
        """A cell that must have a value."""
        value = row.cells[column] if column < len(row.cells) else ""
        if NO_VALUE.fullmatch(value):
            raise ValueError(f"{self.where(row)} has no {purpose}: {row.cells}")
        if "\n" in value:
            raise ValueError(
                f"{self.where(row)} has an unclosed quote or a line break in its {purpose}"
            )
        return value

    def labels(self) -> list[str]:
        assert self.label_column is not None
        return [" ".join(self._cell(row, self.label_column, "label").split()) for row in self.rows]


def read_tables(file: str, lookup: Lookup) -> list[Table]:
    """The sheets of a file that list images. Their values show which column names the images."""

    @cache
    def fit(cell: str) -> int:
        """One point if the cell looks like an image's name, and one if it leads to an image."""
        return has_image_suffix(cell) + bool(cell and lookup.find(cell, file.rpartition("/")[0]))

    tables = []
    for sheet, rows, problem in read_sheets(lookup.root / file, fit):
        names = defaultdict(set)
        for column, cell in (pair for row in rows for pair in enumerate(row.cells) if fit(pair[1])):
            names[column].add(cell)
        if not names:
            continue
        most = max(map(len, names.values()))
        columns = [column for column in sorted(names) if len(names[column]) > most / 2]
        # Numbers in any column may equal the names of images, so whole file names come first.
        whole = [column for column in columns if any(map(has_image_suffix, names[column]))]
        columns = whole or columns
        start = next(i for i, row in enumerate(rows) if names[columns[0]] & set(row.cells))
        table = Table(file, sheet, *_header_and_body(rows, start), lookup, problem)
        columns = _headed("file", table.headings, columns) or columns
        table.file_column = columns[0]
        if columns[1:]:
            table.problem = f"{table.name} has several columns of images; call one of them 'file'"
        # The numbers in a list of classes may equal images' names too, but no value repeats there.
        repeats = any(len(set(table.values(c))) < len(table.rows) for c in table.other_columns)
        are_numbers = all(map(str.isdecimal, names[table.file_column]))
        is_class_list = are_numbers and table.other_columns and not repeats
        if whole or (most >= len(table.rows) / 4 and not is_class_list):
            tables.append(table)
    return tables


def _header_and_body(rows: list[Row], start: int) -> tuple[list[str], list[Row]]:
    """The headings and the rows below them. `start` is the first row that names an image.

    The header is the nearest row above it that has a heading for labels, or else the nearest that
    is wider than a title.
    """
    width = len(rows[start].cells)
    wide = [i for i in range(start) if sum(map(bool, rows[i].cells)) >= min(2, width)]
    known = [i for i in wide if _headed("label", rows[i].cells, range(len(rows[i].cells)))]
    if not wide:
        return [f"column {number + 1}" for number in range(width)], rows[start:]
    place = (known or wide)[-1]
    header = rows[place].cells
    headings = [cell or f"column {number + 1}" for number, cell in enumerate(header)]
    return headings, [row for row in rows[place + 1 :] if row.cells != header]


def _headed(purpose: str, headings: list[str], columns: Iterable[int]) -> list[int]:
    """The columns whose heading is the purpose itself, or else one of its synonyms."""
    words = {c: re.sub(r"[\W_]", "", headings[c].lower()) for c in columns if c < len(headings)}
    return [c for c in words if words[c] == purpose] or [
        c for c in words if re.fullmatch(HEADINGS[purpose], words[c])
    ]

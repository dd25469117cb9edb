"""A table that lists images: its header, its column of files, and the image of each row."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

from spdlib.datasets.lookup import Lookup
from spdlib.datasets.roles import parse
from spdlib.datasets.sheets import Row, Sheet, read_sheets
from spdlib.images.files import has_image_suffix, normal, some

# Headings, in lower case without punctuation, for what a column's values leave open.
HEADINGS = {
    "file": r"(image|img|photo|picture)?(file|path)(name|path)?|(image|img|photo)(name|id)?|id",
    "label": r"(label|class|category)(s|name)?|target",
}
# What spreadsheets and programs write where a value is missing, such as #N/A and #REF!.
NO_VALUE = re.compile(r"|#(N/?[ADV]|N/?B|\S+[!?]|#+)|n/a|nan|null|<NA>|\?+", re.IGNORECASE)


@dataclass(eq=False)
class Table:
    file: str  # relative to the root
    sheet: str
    rows: list[Row]
    title: str = ""  # the name that may say that it is a part of a split: its file's or its sheet's
    paths: list[str] = field(default_factory=list)  # each row's image
    columns: list["Column"] = field(default_factory=list)  # all but the files and the empty ones

    @property
    def name(self) -> str:
        return f"{self.file} (sheet {self.sheet})" if self.sheet else self.file

    def where(self, row: Row) -> str:
        return f"{self.name}, line {row.line}"


@dataclass(eq=False)
class Column:
    table: Table
    heading: str
    cells: list[str]

    @cached_property
    def values(self) -> list[str]:
        """The cells. Doubled and no-break spaces look like one space, and become one."""
        return [" ".join(cell.split()) for cell in self.cells]

    def filled(self, purpose: str) -> list[str]:
        """The values of a column that needs one in every row."""
        for row, cell in zip(self.table.rows, self.cells, strict=True):
            if NO_VALUE.fullmatch(cell):
                raise ValueError(f"{self.table.where(row)} has no {purpose}: {row.cells}")
            if "\n" in cell:
                where = self.table.where(row)
                raise ValueError(f"{where} has an unclosed quote or a line break in its {purpose}")
        return self.values


def headed(purpose: str, columns: list[Column]) -> list[Column]:
    """The columns whose heading is the purpose itself, or else one of its synonyms."""
    exact = [column for column in columns if _plain(column.heading) == purpose]
    return exact or [c for c in columns if re.fullmatch(HEADINGS[purpose], _plain(c.heading))]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def read_tables(file: str, lookup: Lookup) -> list[Table]:
    """The sheets of a file that list images."""

    @cache
    def find(cell: str) -> list[str]:
        return lookup.find(cell, file.rpartition("/")[0]) if cell else []

    def fit(cell: str) -> int:
        """One point if the cell looks like an image's name, and one if it leads to an image."""
        return has_image_suffix(cell) + bool(find(cell))

    tables = []
    for sheet in read_sheets(lookup.root / file, fit):
        if found := _table(file, sheet, fit, len(lookup.images)):
            tables.append(found)
    for table, files in tables:
        table.title = table.sheet if tables[1:] else normal(file.rpartition(".")[0])
        rows = zip(table.rows, files.cells, strict=True)
        table.paths = [_image(table, row, cell, find(cell)) for row, cell in rows]
    return [table for table, _ in tables]


def _table(
    file: str, sheet: Sheet, fit: Callable[[str], int], images: int
) -> tuple[Table, Column] | None:
    """A sheet as a table, and its column of files, which is known by its values."""
    names = defaultdict(set)
    for row in sheet.rows:
        for place, cell in enumerate(row.cells):
            if fit(cell):
                names[place].add(cell)
    if not names:
        return None
    most = max(map(len, names.values()))
    places = [place for place in sorted(names) if len(names[place]) > most / 2]
    # Numbers in any column may equal the names of images, so whole file names come first.
    places = [place for place in places if any(map(has_image_suffix, names[place]))] or places
    start = next(i for i, row in enumerate(sheet.rows) if names[places[0]] & set(row.cells))

    headings, rows = _header_and_body(sheet.rows, start)
    table = Table(file, sheet.name, rows)
    columns = [
        Column(table, heading, ["".join(row.cells[place : place + 1]) for row in rows])
        for place, heading in enumerate(headings)
    ]
    candidates = [columns[place] for place in places if place < len(columns)] or columns
    files, *rivals = headed("file", candidates) or candidates
    if _counts_rows(files) and _plain(files.heading) != "file":  # It may only number the rows.
        rivals += [c for c in candidates if len({*c.cells}) == len(rows) and not _counts_rows(c)]
    table.columns = [column for column in columns if column is not files and any(column.cells)]
    if not _lists_images(table, [cell for cell in files.cells if fit(cell)], images):
        return None

    if sheet.problem:
        raise ValueError(sheet.problem)
    if rivals:
        raise ValueError(f"{table.name} has several columns of images; call one of them 'file'")
    if long := next((row for row in rows if any(row.cells[len(headings) :])), None):
        if file.lower().endswith(".txt") and len(rows) < images / 2:
            return None  # sentences about a few images
        where = table.where(long)
        raise ValueError(f"{where} has too many cells; put quotes around names with commas")
    files.filled("file")
    return table, files


def _counts_rows(column: Column) -> bool:
    numbers = [cell.lstrip("0") or "0" for cell in column.cells]
    return any(numbers == [str(i + first) for i in range(len(numbers))] for first in (0, 1))


def _lists_images(table: Table, names: list[str], images: int) -> bool:
    """Whether most rows name an image, or most images have a row, and the table can divide them.

    If no value repeats, a table of all the images divides nothing, and one of numbers is a list
    of classes, even if images have those names too.
    """
    rows = len(table.rows)
    repeats = any(len(set(column.cells)) < rows for column in table.columns)
    is_idle = rows >= images or (bool(table.columns) and all(map(str.isdecimal, names)))
    return len(names) > min(rows, images) / 2 and (repeats or not is_idle)


def _image(table: Table, row: Row, cell: str, found: list[str]) -> str:
    """A row's image. One that doesn't exist keeps its name, for `check_images` to report."""
    if found[1:]:  # the row's label or split may name the folder
        hints = {*row.cells, *(parse(text)[0] for text in (table.title, *row.cells))} - {None}
        votes = {
            path: sum(bool({name, parse(name)[0]} & hints) for name in path.split("/")[:-1])
            for path in found
        }
        most = max(votes.values())
        found = [path for path in found if votes[path] == most]
    if found[1:]:
        raise ValueError(f"{table.where(row)}: {cell} could be {some(found)}; give its path")
    return found[0] if found else cell.replace("\\", "/")


def _header_and_body(rows: list[Row], start: int) -> tuple[list[str], list[Row]]:
    """The headings and the rows below them. `start` is the first row that names an image.

    The header is the nearest row above it that has a heading for labels, or else the nearest that
    is wider than a title.
    """
    width = len(rows[start].cells)
    wide = [i for i in range(start) if sum(map(bool, rows[i].cells)) >= min(2, width)]
    if not wide:
        return [f"column {number + 1}" for number in range(width)], rows[start:]
    label = re.compile(HEADINGS["label"])
    known = [i for i in wide if any(label.fullmatch(_plain(cell)) for cell in rows[i].cells)]
    place = (known or wide)[-1]
    header = rows[place].cells
    headings = [cell or f"column {number + 1}" for number, cell in enumerate(header)]
    return headings, [row for row in rows[place + 1 :] if row.cells != header]

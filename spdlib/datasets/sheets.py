"""Turn a text table or a spreadsheet into rows of cells."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from spdlib.images.files import normal

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TEXT_TABLES = (".csv", ".tsv", ".txt")
TOP = 100  # rows from which the delimiter is chosen


class Row(NamedTuple):
    line: int
    cells: list[str]


class Sheet(NamedTuple):
    """The non-empty rows. A `problem` matters only if the sheet turns out to list images."""

    name: str
    rows: list[Row]
    problem: str | None = None


def is_table(path: str) -> bool:
    return path.lower().endswith(SPREADSHEETS + TEXT_TABLES)


def read_sheets(file: Path, fit: Callable[[str], int]) -> list[Sheet]:
    """A file's sheets. The delimiter of a text is the one whose cells score most under `fit`."""
    if file.suffix.lower() in SPREADSHEETS:
        return _read_spreadsheet(file)
    # Text in another encoding is read just well enough to see whether it lists images.
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    problem = None
    if "\ufffd" in text or "\0" in text:
        text, problem = text.replace("\0", ""), f'{file} is not UTF-8 text; save it as "CSV UTF-8"'

    def rows(delimiter: str) -> Iterator[Row]:
        nonlocal problem
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            yield from _tidy((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            problem = f"{file} has an unclosed quote before line {reader.line_num}: {error}"

    def score(delimiter: str) -> tuple[int, int]:
        top = [row.cells for row in islice(rows(delimiter), TOP)]
        return sum(max(map(fit, cells)) for cells in top), sum(len(cells) > 1 for cells in top)

    delimiter = max(",;\t| " if file.suffix.lower() == ".txt" else ",;\t|", key=score)
    return [Sheet("", list(rows(delimiter)), problem)]


def _read_spreadsheet(file: Path) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook  # in the extra `workbook`

    try:
        with CalamineWorkbook.from_path(file) as book:
            pages = [book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names]
            sheets = {page.name: page.to_python(skip_empty_area=False) for page in pages}
    except CalamineError as error:
        raise ValueError(f"can't read {file}: {error}. Save it again, or move it away") from None
    return [Sheet(name, list(_tidy(enumerate(rows, 1)))) for name, rows in sheets.items()]


def _tidy(rows: Iterable[tuple[int, Iterable[object]]]) -> Iterator[Row]:
    for line, values in rows:
        # A spreadsheet stores the label 1 as 1.0.
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in values)
        cells = [normal(str(value)).strip() for value in whole]
        if any(cells):
            yield Row(line, cells)

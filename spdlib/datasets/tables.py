"""Read the tables that list a user's images, and find the image that each row names."""

import csv
import io
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from spdlib.datasets.words import FILE_HEADING, LABEL_HEADINGS, plain, role_of
from spdlib.images.files import has_image_suffix, normal, some

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON = (".json", ".jsonl", ".manifest")
TABLES = (*SPREADSHEETS, *JSON, ".csv", ".tsv", ".txt")

Rows = list[tuple[int, list[str]]]  # each with the number of its line


@dataclass
class ImageList:
    """A file or a sheet with a row for each image."""

    file: str  # relative to the root
    sheet: str
    lines: list[int]
    paths: list[str]  # each row's image
    cells: dict[str, list[str]]  # the other columns, by their headings

    @property
    def name(self) -> str:
        return f"{self.file} (sheet {self.sheet})" if self.sheet else self.file


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLES)


class ImageFinder:
    """The images under `root`, by the names that tables give them.

    A name may lack its leading folders, its suffix or the leading zeros of a number, and may differ
    in letter case. It may be a path on another computer, or a labelling tool's address.
    """

    def __init__(self, root: Path, images: list[str], excluded: set[str]) -> None:
        self.root, self.images, self.excluded, self._known = root, images, excluded, set(images)

    def find(self, cell: str, folder: str) -> list[str]:
        """The paths, relative to the root, that fit a cell of a table that lies in `folder`."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        for path in (posixpath.normpath(posixpath.join(folder, name)), name):
            if path in self._known:
                return [path]
            # Unlike Path.is_file, this accepts text that is too long to be a path.
            if has_image_suffix(path) and os.path.isfile(self.root / path):  # noqa: PTH113
                return [os.path.relpath(self.root / path, self.root).replace(os.sep, "/")]
        found = self._ending_in(name)
        if not found and "/" in name:  # Label Studio puts eight digits before an upload's name.
            address = normal(unquote(name.replace("?d=", "/").partition("?")[0]))
            found = self._ending_in(re.sub(r"/[0-9a-f]{8}-(?!.*/)", "/", address))
        return [path for path in found if path.startswith(f"{folder}/")] or found

    def _ending_in(self, name: str) -> list[str]:
        is_absolute, parts = re.match(r"/|\w+:/|\.\./", name), _spelling(name).split("/")
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            found = self._endings.get(ending) or self._endings.get(_without_zeros(ending), [])
            if start and not is_absolute:  # test/1.png is not train/1.png
                found = [path for path in found if path.count("/") == ending.count("/")]
            if found:
                return found
        return []

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        endings = defaultdict(list)
        for path in self.images:
            stem = posixpath.splitext(_spelling(path))[0]
            for spelling in {_spelling(path), stem, _without_zeros(stem)}:
                parts = spelling.split("/")
                for start in range(len(parts)):
                    endings["/".join(parts[start:])].append(path)
        return endings


def _spelling(name: str) -> str:
    return re.sub(r"\s", "_", normal(name).casefold())


def _without_zeros(name: str) -> str:
    """Spell a numeric name as a spreadsheet does: 007 and 7.0 become 7."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0+)?$", r"\1", name)


def read_lists(file: str, finder: ImageFinder) -> list[ImageList]:
    """The sheets of a file that list images."""
    path = finder.root / file
    if file.lower().endswith(SPREADSHEETS):
        sheets = _spreadsheet(path)
    elif file.lower().endswith(JSON):
        sheets = {"": _json_rows(path)}
    else:
        sheets = {"": _delimited_rows(path, finder)}
    lists = (_as_list(file, sheet, rows, finder) for sheet, rows in sheets.items())
    return [found for found in lists if found]


def _read_text(file: Path) -> str:
    from charset_normalizer import from_path  # in the extra `workbook`

    # A free guess misreads short files, so the choice is among what Excel saves.
    return str(from_path(file, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())


def _spreadsheet(file: Path) -> dict[str, Rows]:
    from python_calamine import CalamineError, CalamineWorkbook  # in the extra `workbook`

    try:
        with CalamineWorkbook.from_path(file) as book:
            pages = [book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names]
            return {p.name: _tidy(enumerate(p.to_python(skip_empty_area=False), 1)) for p in pages}
    except CalamineError as error:
        raise ValueError(f"can't read {file}: {error}. Save it again, or exclude it") from None


def _delimited_rows(file: Path, finder: ImageFinder) -> Rows:
    """The delimiter is the one that leaves an image's name in a cell of its own."""
    text = _read_text(file)

    def rows(delimiter: str, most: int | None = None) -> Rows:
        lines = io.StringIO(text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return _tidy((reader.line_num, cells) for cells in islice(reader, most))

    def fit(delimiter: str) -> tuple[int, int]:
        top = [cells for _, cells in rows(delimiter, 100)]
        points = (max(has_image_suffix(c) + bool(finder.find(c, "")) for c in row) for row in top)
        return sum(points), sum(len(cells) > 1 for cells in top)

    try:
        delimiter = max(",;\t| " if file.suffix.lower() == ".txt" else ",;\t|", key=fit)
        found = rows(delimiter)
    except csv.Error as error:
        raise ValueError(f"{file} has an unclosed quote ({error}); mend it or exclude it") from None
    if delimiter == " ":  # Without its comments, such a list is ragged if its labels have spaces.
        found = [(line, cells) for line, cells in found if not cells[0].startswith("#")]
        if len({len(cells) for _, cells in found}) > 1:
            found = [(line, [first, " ".join(rest).strip()]) for line, (first, *rest) in found]
    return found


def _json_rows(file: Path) -> Rows:
    """A row for each record, unless the file is damaged or of a kind that we don't know."""
    text, is_whole = _read_text(file), file.suffix.lower() == ".json"
    try:
        lines = filter(str.strip, io.StringIO(text, newline=None))
        data = json.loads(text) if is_whole else [*map(json.loads, lines)]
        records = [dict(_fields("value", record)) for record in _records(data)]
    except (ValueError, LookupError, TypeError):
        return []
    headings = list({heading: None for record in records for heading in record})
    return _tidy(enumerate([headings, *([r.get(h, "") for h in headings] for r in records)]))


def _records(data: Any) -> list[Any]:
    match data:
        case {"images": images, "annotations": marks, "categories": categories}:  # COCO
            files, names = {i["id"]: i for i in images}, {c["id"]: c["name"] for c in categories}
            return [files[m["image_id"]] | {"label": names[m["category_id"]]} for m in marks]
        case {"classes": names, "labels": {**labels}}:  # FiftyOne
            return [{"file": f, "label": names[i]} for f, i in labels.items() if i is not None]
        case dict():  # {file: label}, {file: record} or {name: [files]}
            listed = ((key, v if isinstance(v, list) else [v]) for key, v in data.items())
            return [{"key": key, "value": item} for key, items in listed for item in items]
    return data


def _fields(heading: str, value: Any) -> list[tuple[str, Any]]:
    """A nested record's values, each under its innermost key."""
    if isinstance(value, dict):
        return [field for key, inner in value.items() for field in _fields(key, inner)]
    if isinstance(value, list) and len(value) == 1:
        return _fields(heading, value[0])
    return [(heading, "" if value in (None, []) else value)]


def _tidy(rows: Iterable[tuple[int, Iterable[object]]]) -> Rows:
    """The rows that aren't empty, as text. A spreadsheet stores the label 1 as 1.0."""

    def text(value: object) -> str:
        is_whole = isinstance(value, float) and value.is_integer()
        return normal(f"{value:.0f}" if is_whole else str(value)).strip()

    texts = ((line, [*map(text, values)]) for line, values in rows)
    return [(line, cells) for line, cells in texts if any(cells)]


def _as_list(file: str, sheet: str, rows: Rows, finder: ImageFinder) -> ImageList | None:
    """The rows as a list of images, if most of them name an image or most images have a row."""
    distinct = {cell for _, cells in rows for cell in cells if cell}
    found = {cell: finder.find(cell, posixpath.dirname(file)) for cell in distinct}
    names = {cell for cell in distinct if found[cell] or has_image_suffix(cell)}
    if not names:
        return None
    headings, rows = _header_and_body(rows, names)
    cells = {h: ["".join(row[i : i + 1]) for _, row in rows] for i, h in enumerate(headings)}
    heading, *rivals = _file_columns(cells, names)
    files, cells = cells[heading], {h: c for h, c in cells.items() if h != heading}
    # The numbers in a list of classes may be the names of images too.
    repeats = any(len(set(column)) < len(rows) for column in cells.values() if any(column))
    is_class_list = cells and not repeats and all(map(str.isdecimal, files))
    if is_class_list or sum(f in names for f in files) <= min(len(rows), len(finder.images)) / 2:
        return None

    result = ImageList(file, sheet, [line for line, _ in rows], [], cells)
    if rivals:
        raise ValueError(f"{result.name} has several columns of images; call one of them 'file'")
    for (line, row), cell in zip(rows, files, strict=True):
        where = f"{result.name}, line {line}"
        if any(row[len(headings) :]):
            raise ValueError(f"{where} has too many cells; put quotes around names with commas")
        if not cell:
            raise ValueError(f"{where} has no file: {row}")
        paths = _likeliest(found[cell], [file, sheet, *row])
        paths = [path for path in paths if path not in finder.excluded] or paths[:1]
        if paths[1:]:
            raise ValueError(f"{where}: {cell} could be {some(paths)}; give its path, or exclude")
        result.paths.append(paths[0] if paths else cell.replace("\\", "/"))  # for `check_images`
    return result


def _header_and_body(rows: Rows, names: set[str]) -> tuple[list[str], Rows]:
    """The headings, and the rows below them.

    Of the rows above the first image's name, the header is the nearest that has a heading for
    files or labels, or else the nearest that is wider than a title.
    """
    start = next(i for i, (_, cells) in enumerate(rows) if names.intersection(cells))
    width = len(rows[start][1])
    wide = [i for i in range(start) if sum(map(bool, rows[i][1])) >= min(2, width)]
    usual = re.compile(f"{FILE_HEADING}|{LABEL_HEADINGS[1]}")
    known = [i for i in wide if any(usual.fullmatch(plain(cell)) for cell in rows[i][1])]
    header, body = [""] * width, rows[start:]
    if wide:
        header, body = rows[(known or wide)[-1]][1], rows[(known or wide)[-1] + 1 :]
    headings = [
        cell if cell and cell not in header[:i] else f"column {i + 1}"
        for i, cell in enumerate(header)
    ]
    return headings, [row for row in body if row[1] != header]


def _file_columns(cells: dict[str, list[str]], names: set[str]) -> list[str]:
    """The column that names the most images, and any that could be meant as well."""
    named = {heading: names.intersection(column) for heading, column in cells.items()}
    most = max(map(len, named.values()))
    able = [heading for heading in cells if len(named[heading]) >= most * 0.6]
    # Numbers in any column may equal the names of images, so whole file names come first.
    able = [heading for heading in able if any(map(has_image_suffix, named[heading]))] or able
    for pattern in ("file", FILE_HEADING):
        if headed := [heading for heading in able if re.fullmatch(pattern, plain(heading))]:
            # An id may only number the rows.
            unique = [h for h in able if h not in headed and len(named[h]) == most]
            is_id = plain(headed[0]) == "id"
            return headed + [h for h in unique if is_id and not h.startswith("column ")]
    return able


def _likeliest(paths: list[str], row: list[str]) -> list[str]:
    """Of the images that share a name, those whose folders the row or its table names."""
    if not paths[1:]:
        return paths
    hints = {*row, *map(role_of, row)} - {"", None}
    votes = [sum(bool({f, role_of(f)} & hints) for f in path.split("/")[:-1]) for path in paths]
    return [path for path, count in zip(paths, votes, strict=True) if count == max(votes)]

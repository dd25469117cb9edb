"""Read the tables that list a user's images, and find the image that each row names."""

import csv
import io
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from spdlib.datasets.words import FILE_HEADING, LABEL_HEADINGS, fits, role_of
from spdlib.images.files import has_image_suffix, normal, some

SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
JSON = (".json", ".jsonl", ".manifest")

Rows = list[tuple[int, list[str]]]  # each with the number of its line


class ImageList(NamedTuple):
    """A file or a sheet with a row for each image."""

    file: str  # relative to the root
    sheet: str
    paths: list[str]  # each row's image
    lines: list[str]  # where each row stands, in words
    cells: dict[str, list[str]]  # the other columns, by their headings


def is_table(path: str) -> bool:
    return path.lower().endswith((*SPREADSHEETS, *JSON, ".csv", ".tsv", ".txt"))


class TableReader:
    """Reads the tables under `root`. The `images` include the `excluded` ones, which have rows."""

    def __init__(self, root: Path, images: list[str], excluded: set[str]) -> None:
        self.root, self.images, self.excluded = root, set(images), excluded
        self.by_ending = defaultdict(list)
        for path in images:
            stem = posixpath.splitext(_spelling(path))[0]
            for spelling in {_spelling(path), stem, _without_zeros(stem)}:
                for ending in _endings(spelling):
                    self.by_ending[ending].append(path)

    def find(self, cell: str, folder: str = "") -> list[str]:
        """The images that fit a cell of a table that lies in `folder`."""
        name = posixpath.normpath(cell.replace("\\", "/"))
        for path in (posixpath.normpath(posixpath.join(folder, name)), name):
            # Unlike Path.is_file, this accepts text that is too long to be a path.
            if path in self.images or (has_image_suffix(path) and os.path.isfile(self.root / path)):  # noqa: PTH113
                return [os.path.relpath(self.root / path, self.root).replace(os.sep, "/")]
        # An address is escaped, and Label Studio puts eight digits before an upload's name.
        address = unquote(name.replace("?d=", "/").partition("?")[0])
        address = re.sub(r"/[0-9a-f]{8}-(?!.*/)", "/", address)
        is_absolute = re.match(r"/|\w+:/|\.\./", name)
        for start, ending in enumerate(_endings(_spelling(name)) + _endings(_spelling(address))):
            found = self.by_ending.get(ending) or self.by_ending.get(_without_zeros(ending), [])
            if start and not is_absolute:  # test/1.png is not train/1.png
                found = [path for path in found if path.count("/") == ending.count("/")]
            if found:
                return [path for path in found if path.startswith(f"{folder}/")] or found
        return []

    def read(self, file: str) -> list[ImageList]:
        """The sheets of a file that list images."""
        from charset_normalizer import from_path  # like python_calamine, in the extra `workbook`
        from python_calamine import CalamineError, CalamineWorkbook

        path = self.root / file
        try:
            if file.lower().endswith(SPREADSHEETS):
                with CalamineWorkbook.from_path(path) as book:
                    pages = (
                        book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names
                    )
                    sheets = {p.name: _tidy(p.to_python(skip_empty_area=False)) for p in pages}
            else:  # A free guess misreads short files, so the choice is among what Excel saves.
                text = from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
                parse = _json_rows if file.lower().endswith(JSON) else self._delimited_rows
                sheets = {"": parse(str(text.best()), path.suffix.lower())}
        except (CalamineError, csv.Error) as error:
            raise ValueError(f"can't read {path}: {error}. Save it again, or exclude it") from None
        return [found for name, rows in sheets.items() if (found := self._list(file, name, rows))]

    def _delimited_rows(self, text: str, suffix: str) -> Rows:
        """The delimiter is the one that leaves an image's name in a cell of its own."""

        def parse(delimiter: str) -> Iterator[list[str]]:
            return csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)

        def merit(delimiter: str) -> tuple[int, int]:
            top = [cells for _, cells in _tidy(islice(parse(delimiter), 100))]
            named = sum(max(has_image_suffix(c) + bool(self.find(c)) for c in row) for row in top)
            return named, sum(len(row) > 1 for row in top)

        delimiter = max(",;\t| " if suffix == ".txt" else ",;\t|", key=merit)
        rows = _tidy(parse(delimiter))
        if delimiter == " ":  # Without its comments, such a list is ragged if labels have spaces.
            rows = [(line, cells) for line, cells in rows if not cells[0].startswith("#")]
            if len({len(cells) for _, cells in rows}) > 1:
                rows = [(line, [first, " ".join(rest).strip()]) for line, (first, *rest) in rows]
        return rows

    def _list(self, file: str, sheet: str, rows: Rows) -> ImageList | None:
        """The rows as a list of images, if most of them name an image or most images have one."""
        distinct = {cell for _, cells in rows for cell in cells if cell}
        found = {cell: self.find(cell, posixpath.dirname(file)) for cell in distinct}
        if not (names := {cell for cell in distinct if found[cell] or has_image_suffix(cell)}):
            return None
        headings, rows = _header_and_body(rows, names)
        cells = {h: ["".join(row[i : i + 1]) for _, row in rows] for i, h in enumerate(headings)}
        heading, *rivals = _file_columns(cells, names)
        files = cells.pop(heading)
        # The numbers in a list of classes may be the names of images too.
        repeats = any(len(set(column)) < len(rows) for column in cells.values() if any(column))
        is_class_list = cells and not repeats and all(map(str.isdecimal, files))
        if is_class_list or sum(f in names for f in files) <= min(len(rows), len(self.images)) / 2:
            return None

        result = ImageList(file, sheet, [], [], cells)
        for (line, row), cell, *others in zip(
            rows, files, *map(cells.__getitem__, rivals), strict=True
        ):
            where = f"{file}{sheet and f' (sheet {sheet})'}, line {line}"
            if not cell or any(row[len(headings) :]):
                problem = "too many cells; put quotes around names with commas"
                raise ValueError(f"{where} has {problem if cell else 'no file; fill it in'}")
            paths = _likeliest(found[cell], [file, sheet, *row])
            paths = [path for path in paths if path not in self.excluded] or paths[:1]
            if paths[1:]:
                raise ValueError(f"{where} could be {some(paths)}; give its path, or exclude one")
            if paths and any(paths[0] not in (found.get(other) or paths) for other in others):
                raise ValueError(f"{where} names several images; head one column with 'file'")
            result.paths.append(paths[0] if paths else cell.replace("\\", "/"))  # checked later
            result.lines.append(where)
        return result


def _spelling(name: str) -> str:
    return re.sub(r"\s", "_", normal(name).casefold())


def _without_zeros(name: str) -> str:
    """Spell a numeric name as a spreadsheet does: 007 and 7.0 become 7."""
    return re.sub(r"(?<![^/])0*(\d+)(\.0+)?$", r"\1", name)


def _endings(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    return [path.split("/", start)[-1] for start in range(path.count("/") + 1)]


def _tidy(rows: Iterable[Iterable[object]], first_line: int = 1) -> Rows:
    """The rows that aren't empty, as text. A spreadsheet stores the label 1 as 1.0."""

    def text(value: object) -> str:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return normal(str(value)).strip()

    texts = enumerate(([*map(text, row)] for row in rows), first_line)
    return [(line, cells) for line, cells in texts if any(cells)]


def _json_rows(text: str, suffix: str) -> Rows:
    """A row for each record, unless the file is damaged or of a kind that we don't know."""
    lines = filter(str.strip, text.split("\n"))
    try:
        match json.loads(text) if suffix == ".json" else [*map(json.loads, lines)]:
            case {"images": images, "annotations": marks, "categories": kinds}:  # COCO
                files, names = {i["id"]: i for i in images}, {k["id"]: k["name"] for k in kinds}
                data = [files[m["image_id"]] | {"label": names[m["category_id"]]} for m in marks]
            case {"classes": names, "labels": {**labels}}:  # FiftyOne
                data = [{"file": f, "label": names[i]} for f, i in labels.items() if i is not None]
            case {**entries}:  # {file: label}, {file: record} or {name: [files]}
                lists = ((key, v if isinstance(v, list) else [v]) for key, v in entries.items())
                data = [{"key": key, "value": item} for key, items in lists for item in items]
            case other:
                data = other
        records = [dict(_fields("value", record)) for record in data]
    except (ValueError, LookupError, TypeError):
        return []
    headings = list({heading: None for record in records for heading in record})
    return _tidy([headings, *([r.get(h, "") for h in headings] for r in records)], first_line=0)


def _fields(heading: str, value: Any) -> list[tuple[str, Any]]:
    """A nested record's values, each under its innermost key."""
    if isinstance(value, dict):
        return [field for key, inner in value.items() for field in _fields(key, inner)]
    if isinstance(value, list) and len(value) == 1:
        return _fields(heading, value[0])
    return [(heading, "" if value in (None, []) else value)]


def _header_and_body(rows: Rows, names: set[str]) -> tuple[list[str], Rows]:
    """The headings, and the rows below them.

    Of the rows above the first image's name, the header is the nearest that has a heading for
    files or labels, or else the nearest that is wider than a title.
    """
    start = next(i for i, (_, cells) in enumerate(rows) if names.intersection(cells))
    header = [""] * len(rows[start][1])
    wide = [i for i in range(start) if sum(map(bool, rows[i][1])) >= min(2, len(header))]
    usual = f"id|{FILE_HEADING}|{LABEL_HEADINGS[1]}"
    if above := [i for i in wide if any(fits(usual, cell) for cell in rows[i][1])] or wide:
        header, start = rows[above[-1]][1], above[-1] + 1
    headings = [h if h and h not in header[:i] else f"column {i + 1}" for i, h in enumerate(header)]
    return headings, [row for row in rows[start:] if row[1] != header]


def _file_columns(cells: dict[str, list[str]], names: set[str]) -> list[str]:
    """The headings of the columns that name images, narrowed to the likeliest."""
    named = {heading: names.intersection(column) for heading, column in cells.items()}
    able = [h for h in cells if len(named[h]) >= max(map(len, named.values())) / 2]
    # Numbers in any column may equal the names of images, so whole file names come first.
    able = [heading for heading in able if any(map(has_image_suffix, named[heading]))] or able
    for pattern in ("file", FILE_HEADING, r"(?!column\d).*"):
        able = [heading for heading in able if fits(pattern, heading)] or able
    return able


def _likeliest(paths: list[str], row: list[str]) -> list[str]:
    """Of the images that share a name, those whose folders the row or its table names."""
    hints = {*row, *map(role_of, row)} - {"", None} if paths[1:] else set()
    votes = [sum(bool({f, role_of(f)} & hints) for f in path.split("/")[:-1]) for path in paths]
    return [path for path, count in zip(paths, votes, strict=True) if count == max(votes)]

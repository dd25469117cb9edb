"""Read a CSV file of images and their labels, as spreadsheets save it."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from PIL import Image

from spdlib.datasets.files import is_image, listing, normal, some, walk
from spdlib.datasets.folder import ROLES, assemble
from spdlib.datasets.index import Dataset, Sample

# Headings, in lower case without punctuation. A column's own name wins over its synonyms.
HEADINGS = {
    "file": r"(image|img|photo|picture)?(file|path)(name|path)?|(image|img|photo)(name|id)?",
    "label": r"(label|class|category)(s|name)?|target",
    "split": r"split|set|subset",
}
DELIMITERS = ",;\t|"
TOP = 20  # rows in which the header is looked for, since titles may stand above it

Rows = list[tuple[int, list[str]]]  # line numbers and cells


class Entry(NamedTuple):
    where: str
    file: str
    label: str
    role: str


def read_tables(tables: list[Path]) -> Dataset:
    """Read one table, or tables named after their splits, such as train.csv and test.csv."""
    root, names = tables[0].parent, some([table.name for table in tables])
    roles = [ROLES.get(table.stem.lower(), "") for table in tables] if tables[1:] else ["train"]
    if not all(roles):
        raise ValueError(f"{root} has several tables ({names}); give one of them as data_root")
    entries = [e for table, role in zip(tables, roles, strict=True) for e in _entries(table, role)]
    if not entries:
        raise ValueError(f"{names} in {root} lists no images")
    parts: dict[str, list[Sample]] = defaultdict(list)
    listed: dict[str, Entry] = {}
    spellings: dict[str, Entry] = {}
    # Sorted by path, so that sorting the sheet doesn't make another dataset.
    for path, entry in sorted(zip(_find_files(root, entries), entries, strict=True)):
        if (twin := listed.setdefault(path, entry)) is not entry:
            raise ValueError(f"{path} is listed twice, in {twin.where} and {entry.where}")
        if (other := spellings.setdefault(entry.label.casefold(), entry)).label != entry.label:
            raise ValueError(
                f"the labels {other.label!r} ({other.where}) and {entry.label!r} ({entry.where}) "
                "differ only in letter case; spell them alike"
            )
        parts[entry.role].append((path, entry.label))
    classes = {label for samples in parts.values() for _, label in samples}
    dataset = assemble("folder", root, dict(parts), classes, _unlisted(root, set(listed)))
    return replace(dataset, labelled_by=names)


def has_header(table: Path) -> bool:
    """Whether a table names a file column and a label column."""
    return any(_header(table, rows) for rows in _readings(table))


def _readings(table: Path) -> Iterator[Rows]:
    """The table's non-empty rows under each delimiter in turn."""
    try:
        text = table.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{table} is not UTF-8 text; save it as "CSV UTF-8"') from None
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [normal(cell).strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(f"{table}, line {reader.line_num}: {error}") from None
        yield [(line, cells) for line, cells in rows if any(cells)]


def _header(table: Path, rows: Rows) -> tuple[int, dict[str, int]] | None:
    """The header's place among the rows, and the columns of file, label and perhaps split."""
    for place, (line, cells) in enumerate(rows[:TOP]):
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        matches = {
            column: [i for i, word in enumerate(words) if word == column]
            or [i for i, word in enumerate(words) if re.fullmatch(pattern, word)]
            for column, pattern in HEADINGS.items()
        }
        if matches["file"] and matches["label"]:
            for column, found in matches.items():
                if len(found) > 1:
                    raise ValueError(
                        f"{table}, line {line}: any of {[cells[i] for i in found]} could be the "
                        f"{column} column; call exactly one of them {column!r}"
                    )
            return place, {column: found[0] for column, found in matches.items() if found}
    return None


def _body(table: Path) -> tuple[Rows, dict[str, int], int]:
    """The rows of data, their columns and the table's width."""
    for rows in _readings(table):
        if header := _header(table, rows):
            place, columns = header
            heading = rows[place][1]
            return [row for row in rows[place + 1 :] if row[1] != heading], columns, len(heading)
    # With no header that we know, two columns are still plain if one of them names images.
    suffixes = tuple(Image.registered_extensions())
    for rows in _readings(table):
        for place, (_, cells) in enumerate(rows[:2]):
            are_files = [cell.lower().endswith(suffixes) for cell in cells]
            if sorted(are_files) == [False, True]:
                columns = {"file": are_files.index(True), "label": are_files.index(False)}
                return rows[place:], columns, 2
    raise ValueError(f"{table} needs a header row with the columns file and label")


def _entries(table: Path, default_role: str) -> Iterator[Entry]:
    rows, columns, width = _body(table)
    for line, cells in rows:
        where = f"{table.name}, line {line}"
        if any(cells[width:]):
            raise ValueError(f"{where} has too many cells; put quotes around names with commas")
        values = {column: cells[i] if i < len(cells) else "" for column, i in columns.items()}
        for column, value in values.items():
            if not value or "\n" in value:
                problem = "has an unclosed quote or a line break in its" if value else "has no"
                raise ValueError(f"{where} {problem} {column}: {cells}")
        role = ROLES.get(values.get("split", default_role).lower())
        if role is None:
            raise ValueError(f"{where}: split must be train, val or test, got {values['split']!r}")
        path = PurePosixPath(values["file"].replace("\\", "/"))
        label = " ".join(values["label"].split())  # doubled and no-break spaces look like one
        yield Entry(where, str(path), label, role)


def _find_files(root: Path, entries: list[Entry]) -> Iterator[str]:
    """Each entry's path. It may leave out leading folders or the suffix, if one image fits."""

    @cache
    def by_ending() -> dict[str, list[str]]:
        endings = defaultdict(list)
        for path in filter(is_image, walk(root, "")):
            whole = PurePosixPath(normal(path).casefold())
            for parts in {whole.parts, whole.with_suffix("").parts}:
                for start in range(len(parts)):
                    endings["/".join(parts[start:])].append(path)
        return endings

    for entry in entries:
        if (root / entry.file).is_file():
            yield os.path.relpath(root / entry.file, root).replace(os.sep, "/")
            continue
        found = by_ending().get(entry.file.casefold(), [entry.file])  # check_images reports it
        found = [p for p in found if ROLES.get(p.split("/")[0].lower()) == entry.role] or found
        if len(found) > 1:
            raise ValueError(f"{entry.where}: {entry.file} could be {some(found)}; give its path")
        yield found[0]


def _unlisted(root: Path, paths: set[str]) -> list[str]:
    """Images that lie beside the listed ones and are not listed."""
    known = set(map(normal, paths))
    folders = sorted({PurePosixPath(path).parent for path in paths})
    beside = (
        str(f / name) for f in folders if (root / f).is_dir() for name in listing(root / f)[1]
    )
    return [path for path in beside if is_image(path) and normal(path) not in known]

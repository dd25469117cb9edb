"""Take a user's labels from their tables, and stop where the labels are in doubt."""

import os
import re
import unicodedata
from decimal import Decimal
from pathlib import Path

from spdlib.datasets.files import normal, some
from spdlib.datasets.roles import SEEDED, roles_of
from spdlib.datasets.table import Table

_SETTLE = "Set labels_from to a column's heading, or to the class folders' level (1 is the top)"


def find_label_columns(
    tables: list[Table], heading: str | int | None, by_folders: dict[str, str]
) -> list[Table]:
    """Set the `label_column` of the tables that have labels, and return those tables.

    `by_folders` has the labels that folders would give. Only a heading overrules them.
    """
    for table in tables:
        if heading is None:
            table.label_column = table.headed("label")
        elif heading in table.headings:
            table.label_column = table.headings.index(str(heading))
    if all(table.label_column is None for table in tables):
        if heading is not None:
            columns = [name for table in tables for name in table.headings]
            raise ValueError(f"labels_from={heading} is none of the tables' columns: {columns}")
        for table in tables:
            table.label_column = _column_by_values(table, by_folders)
    return [table for table in tables if table.label_column is not None]


def _column_by_values(table: Table, by_folders: dict[str, str]) -> int | None:
    others = [column for column in table.other_columns if not roles_of(table.values(column))]
    possible = [column for column in others if _repeats_as_classes_do(table.values(column))]
    headings = [table.headings[column] for column in possible or others]
    if not by_folders:
        if len(headings) > 1:
            raise ValueError(f"{table.name}: any of {headings} could be the labels. {_SETTLE}")
        return next(iter(possible or others), None)
    if possible and table.lists_most_images:
        folders = [by_folders.get(path) for path in table.paths]
        if not all(_sort_alike(table.values(column), folders) for column in possible):
            raise ValueError(
                f"the labels are ambiguous: they could be any of the columns {headings} of "
                f"{table.name}, or the folders {some(sorted({*by_folders.values()}))}. {_SETTLE}"
            )
    return None


def _repeats_as_classes_do(values: list[str]) -> bool:
    """Numbers count only if they are small whole numbers, and so no measurements."""
    distinct = set(values) - {""}
    are_numbers = all(re.fullmatch(r"[-+\d.,]+", value) for value in distinct)
    are_codes = all(value.isdecimal() and int(value) <= 2 * len(distinct) for value in distinct)
    return 1 < len(distinct) <= len(values) / 2 and (are_codes or not are_numbers)


def _sort_alike(first: list[str], second: list[str | None]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def labels_from_tables(tables: list[Table], test_split: str | None) -> tuple[dict[str, str], str]:
    """Each listed image's label, and words for where the labels came from."""
    names, titles = some([table.name for table in tables]), {table.title for table in tables}
    if tables[1:] and test_split is None and roles_of(titles).keys() != titles:
        raise ValueError(
            f"there are several tables of labels: {names}. Give one of them as data_root, or set "
            f"test_split to the one that lists the test images, or to {SEEDED} to pool them"
        )
    labels: dict[str, str] = {}
    lines: dict[str, str] = {}
    for table in tables:
        for row, path, label in zip(table.rows, table.paths, table.labels(), strict=True):
            if path in lines:
                raise ValueError(f"{path} is listed twice, in {lines[path]} and {table.where(row)}")
            labels[path], lines[path] = label, table.where(row)
    check_spelling({label: lines[path] for path, label in reversed(labels.items())})
    heading = tables[0].headings[tables[0].label_column or 0]
    # Sorted by path, so that sorting the sheet doesn't make another dataset.
    return dict(sorted(labels.items())), f"the column {heading!r} of {names}"


def refuse_contradiction(labels: dict[str, str], source: str) -> None:
    """Stop if a table gives an image one class and it lies in the folder of another."""
    classes = set(labels.values())
    for path, label in labels.items():
        folders = classes.intersection(normal(path).split("/")[:-1])
        if folders and label not in folders:
            raise ValueError(
                f"the labels are ambiguous: {source} calls {path} {label!r}, but it lies in the "
                f"folder of another class. {_SETTLE}"
            )


def refuse_passing_over(root: Path, files: list[str], classes: set[str]) -> None:
    """Stop if a file called labels gave none, unless it just names the class folders."""
    for file in (f for f in files if re.fullmatch(r"(label|annotation)s?\.\w+", f.lower())):
        content = (root / file).read_bytes()
        outside_paths = (re.escape(os.fsencode(name)) + rb"(?![/\\])" for name in classes)
        if not all(re.search(pattern, content) for pattern in outside_paths):
            raise ValueError(
                f"{root / file} gives no labels: it needs to be a table with a row for each image, "
                f"and the columns file and label. If the folders {some(sorted(classes))} are the "
                "classes, set labels_from to their level (1 is the top)"
            )


def check_spelling(places: dict[str, str]) -> None:
    """Stop at two names that are probably one class. `places` says where each name stands."""
    seen: dict[str | Decimal, str] = {}
    for name in places:
        text = unicodedata.normalize("NFKC", name).casefold().strip()
        text = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", text)
        key = Decimal(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text
        if (other := seen.setdefault(key, name)) != name:
            raise ValueError(
                f"the labels {other!r} ({places[other]}) and {name!r} ({places[name]}) differ only "
                "in letter case, spacing or zeros; spell them alike, or tell them apart"
            )

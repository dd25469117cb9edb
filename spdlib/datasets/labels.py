"""Choose the division that gives the labels, stop if it has a rival, and read it."""

import re
import unicodedata
from collections import defaultdict
from decimal import Decimal

from spdlib.datasets.divisions import Division, by_column
from spdlib.datasets.roles import SEEDED, plain_role, roles_of
from spdlib.datasets.table import Table, headed
from spdlib.images.files import some


def find_labels(
    tables: list[Table],
    columns: list[Division],
    levels: list[Division],
    labels_from: str | int | None,
    test_split: str | None,
) -> Division | None:
    """The column headed "label" or the like, or else the only division that could be classes."""
    if labels_from is not None:
        keys = {division.key: division for division in columns + levels}
        if labels_from not in keys:
            raise ValueError(f"labels_from={labels_from} is no column or level among {[*keys]}")
        return keys[labels_from]
    choices = [found for table in tables if (found := headed("label", table.columns))]
    if any(found[1:] for found in choices):
        rivals = [by_column([column]) for found in choices for column in found]
    elif choices:
        rivals = [by_column([found[0] for found in choices])]
        _refuse_contradiction(rivals[0], [level for level in levels if not level.roles()])
    else:
        folders = _class_folders(levels, test_split)
        classes = folders[0].values() if folders else {}
        columns = [c for c in columns if c.repeats and not (c.roles(test_split) or c.roles())]
        columns = [column for column in columns if _sorts_otherwise(column, classes)]
        # Grades and doses look like widths, so only class folders outrank such numbers.
        outranked = folders and not folders[0].is_batches and all(c.is_measured for c in columns)
        rivals = folders if outranked else columns + folders
    if rivals[1:]:
        readings = (f"{d.source}, with {some([*d.parts], 4)} (labels_from={d.key})" for d in rivals)
        raise ValueError(
            f"the labels are ambiguous. They could be {'; or '.join(readings)}. Set labels_from to "
            "one of them. If one of them marks your test images, set test_split to that name"
        )
    return rivals[0] if rivals else None


def _refuse_contradiction(column: Division, levels: list[Division]) -> None:
    labels = column.values()
    for level in levels:
        for name in (name for name in level.parts if name in column.parts):
            if path := next((p for p in level.parts[name] if labels.get(p, name) != name), None):
                raise ValueError(
                    f"the labels are ambiguous: {column.source} calls {path} {labels[path]!r}, but "
                    f"it lies in the folder of another class. Set labels_from={column.key} for the "
                    f"table, or labels_from={level.key} for the folders"
                )


def _sorts_otherwise(column: Division, classes: dict[str, str]) -> bool:
    """Whether a column has several values, which aren't just other names for the classes."""
    held = list(column.held(classes).values())
    is_alike = all(len(names) == 1 for names in held) and len(set().union(*held)) == len(held)
    return len(column.parts.keys() - {""}) > 1 and not is_alike


def _class_folders(levels: list[Division], test_split: str | None) -> list[Division]:
    """The first level at which the training images part ways, and its rivals further down."""
    split, roles = _split_level(levels, test_split)
    training = {path for path in roles if roles[path] == "train"}
    is_pooled = not roles or test_split == SEEDED
    used = [level if is_pooled else level.among(roles) for level in levels if level is not split]
    used = [level for level in used if not level.roles()]
    while used and len((used[0].among(training) if training else used[0]).parts) < 2:
        del used[0]
    if not used:
        return []
    # A rival's names recur in several classes, as in siteA/{cat,dog} beside siteB/cat or cat/,
    # or they lie in a class such as "train".
    classes = used[0].values()
    owners: dict[str, set[str]] = defaultdict(set)
    for level in used:
        for name, held in level.held(classes).items():
            owners[name.casefold()] |= held
    shared = {name for name, held in owners.items() if len(held) > 1 or plain_role(min(held))}
    rivals = [d for d in used[1:] if len(d.parts) > 1 and shared & {*map(str.casefold, d.parts)}]
    if not rivals and used[1:] and _one_holds_the_classes(used[0], used[1]):
        rivals = [used[1]]
    return [level for level in levels if level.key == used[0].key] + rivals


def _one_holds_the_classes(upper: Division, lower: Division) -> bool:
    """Whether just one folder consists of folders, as in labelled/{cat,dog} beside unlabelled/.

    Among many folders of like size, that one is only a class with some order inside.
    """
    inner = lower.values()
    nested = [name for name, held in upper.held(inner).items() if len(held) > 1]
    if len(nested) != 1 or not inner.keys() >= set(paths := upper.parts[nested[0]]):
        return False
    return len(upper.parts) <= 3 or len(paths) > len(upper.values()) / 2


def _split_level(
    levels: list[Division], test_split: str | None
) -> tuple[Division | None, dict[str, str]]:
    """The first level that is named as a split, and its images' roles."""
    for level in levels:
        if roles := level.image_roles(test_split) or level.image_roles():
            return level, roles
    return None, {}


def folder_labels(
    level: Division, images: list[str], levels: list[Division], test_split: str | None
) -> dict[str, str]:
    """The label of each image that lies in a class folder, in the order of `images`."""
    labels = level.values()
    roles = _split_level([other for other in levels if other is not level], test_split)[1]
    if test_split != SEEDED and (bare := {*roles.values()} - {*map(roles.get, labels)}):
        raise ValueError(
            f"the split {min(bare)} has no class folders. If a table labels it, set labels_from to "
            "that column. If not, sort it into classes, or set test_split to another folder, or "
            f"to {SEEDED} to split the images that have labels"
        )
    return {path: labels[path] for path in images if path in labels}


def table_labels(division: Division, test_split: str | None) -> dict[str, str]:
    """Each listed image's label, by path, so that sorting a sheet doesn't make another dataset."""
    titles = {table.title for table in division.tables}
    if division.tables[1:] and test_split is None and roles_of(titles).keys() != titles:
        raise ValueError(
            f"there are several tables of labels: {division.source}. Give one as data_root, or "
            f"set test_split to the one that lists the test images, or to {SEEDED} to pool them"
        )
    labels: dict[str, str] = {}
    lines: dict[str, str] = {}
    for column in division.columns:
        table = column.table
        for row, path, label in zip(table.rows, table.paths, column.filled("label"), strict=True):
            if path in lines:
                raise ValueError(f"{path} is listed twice, in {lines[path]} and {table.where(row)}")
            labels[path], lines[path] = label, table.where(row)
    check_spelling({label: lines[path] for path, label in reversed(labels.items())})
    return dict(sorted(labels.items()))


def check_spelling(places: dict[str, str]) -> None:
    """Stop at two names that are probably one class. `places` says where each name stands."""
    seen: dict[str | Decimal, str] = {}
    for name in places:
        text = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".,;:")
        text = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", text)
        key = Decimal(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text
        if (other := seen.setdefault(key, name)) != name:
            raise ValueError(
                f"the labels {other!r} ({places[other]}) and {name!r} ({places[name]}) differ only "
                "in letter case, spacing, punctuation or zeros; spell them alike or tell them apart"
            )

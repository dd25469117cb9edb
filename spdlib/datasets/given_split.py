"""Find the split that a user made: in a column, in the names of tables, or in folders."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from spdlib.datasets.files import normal, some
from spdlib.datasets.folder import Tree
from spdlib.datasets.roles import SEEDED, parse, roles_of
from spdlib.datasets.table import Table


@dataclass
class GivenSplit:
    roles: dict[str, str]  # train, val or test, for each image that is used
    source: str = ""  # where they came from, in words
    tables: list[Table] = field(default_factory=list)  # those that gave roles
    doubts: list[str] = field(default_factory=list)  # columns that may be a split


def find_split(
    root: Path,
    labels: dict[str, str],
    tables: list[Table],
    class_level: int | None,
    test_split: str | None,
) -> GivenSplit:
    """The role of each labelled image. If the user made no split, all are for training."""
    pooled = GivenSplit(dict.fromkeys(labels, "train"))
    if test_split == SEEDED:
        return pooled
    split = (
        _from_tables([t for t in tables if t.label_column is not None], labels, test_split)
        or _from_tables([t for t in tables if t.label_column is None], labels, test_split)
        or _from_folders(Tree(root, list(labels), class_level, test_split))
    )
    if test_split is not None:
        if split is None:
            raise ValueError(f"test_split={test_split} is no folder, table or value in {root}")
        if "train" not in split.roles.values():  # only the test images were listed
            split.roles = pooled.roles | split.roles
        return split
    _refuse_training_on_test_folders(root, (split or pooled).roles, labels, class_level)
    if split is None:
        pooled.doubts = [doubt for table in tables for doubt in _possible_splits(table, labels)]
    return split or pooled


def _from_folders(tree: Tree) -> GivenSplit | None:
    if not tree.split_level or tree.test_split not in (None, *tree.roles):
        return None
    return GivenSplit(tree.image_roles(), f"the folders {some(sorted(tree.roles))}")


def _from_tables(
    tables: list[Table], labels: dict[str, str], test_split: str | None
) -> GivenSplit | None:
    """A row's role is in its table's split column, or else in the table's name."""
    titles = [table.title for table in tables]
    named = next((t.title for t in tables if test_split in (t.file, t.title)), None)
    by_title = roles_of(titles, named) if named or test_split is None else {}
    split, sources = GivenSplit({}), []
    for table in tables:
        column = None if named else _split_column(table, test_split)
        is_test_list = table.label_column is None and parse(table.title) == ("test", ())
        if column is not None:
            roles = _column_roles(table, column, test_split)
            sources.append(f"the column {table.headings[column]!r} of {table.name}")
        elif table.title in by_title or (is_test_list and test_split is None):
            roles = [by_title.get(table.title, "test")] * len(table.rows)
            sources.append(table.name)
        else:
            continue
        split.tables.append(table)
        for row, path, role in zip(table.rows, table.paths, roles, strict=True):
            if role and path in labels and (first := split.roles.setdefault(path, role)) != role:
                raise ValueError(f"{table.where(row)}: {path} is in both {first} and {role}")
    split.source = some(sources)
    return split if set(split.roles.values()) - {"train"} else None


def _split_column(table: Table, test_split: str | None) -> int | None:
    """The column of train and test values, or the one that `test_split` points at."""
    if test_split is None and (headed := table.headed("split")) is not None:
        return headed

    def fits(column: int) -> bool:
        values = set(table.values(column))
        if test_split is not None:
            return test_split.removeprefix(f"{table.headings[column]}:") in values
        return bool(roles_of(values)) or (len(values) <= 3 and ("test", ()) in map(parse, values))

    found = [column for column in table.other_columns if fits(column)]
    if len(found) > 1:
        headings = [table.headings[column] for column in found]
        raise ValueError(
            f"{table.name}: any of {headings} could be the split; choose one, as in "
            f"test_split={headings[0]}:{test_split or 'test'}"
        )
    return found[0] if found else None


def _column_roles(table: Table, column: int, test_split: str | None) -> list[str | None]:
    """Each row's role, or None if the row isn't used."""
    heading, values = table.headings[column], table.values(column)
    if test_split is not None:
        roles = roles_of(values, test_split.removeprefix(f"{heading}:"))
        return [roles.get(value) for value in values]
    for row, value in zip(table.rows, values, strict=True):
        if not parse(value)[0]:
            raise ValueError(
                f"{table.where(row)}: split must be train, val or test, got {value!r}. For other "
                f"values, name that of the test images, as in test_split={heading}:VALUE"
            )
    return [parse(value)[0] for value in values]


def _refuse_training_on_test_folders(
    root: Path, roles: dict[str, str], labels: dict[str, str], class_level: int | None
) -> None:
    """No image is trained on while a folder above it says that it is held out."""
    folders = {path: normal(path).split("/")[:-1] for path in roles}
    has_train = any(parse(name)[0] == "train" for names in folders.values() for name in names)
    for path in (path for path, role in roles.items() if role == "train"):
        for name in folders[path]:
            role, other_words = parse(name)
            # "test tube" can be a class, and so can "valid" where no folder is for training.
            could_be_class = class_level or other_words or (role == "val" and not has_train)
            is_class = name == labels[path] and could_be_class
            if role in ("val", "test") and (has_train or not other_words) and not is_class:
                raise ValueError(
                    f"{root / path} would be trained on, but it lies in a folder called {name}. "
                    f"Set test_split to the name that marks your test images, or to {SEEDED} to "
                    f"pool all the images. If {name} is a class, set labels_from to its level"
                )


def _possible_splits(table: Table, labels: dict[str, str]) -> list[str]:
    """Stop at a column that divides the classes unevenly in two or three, as a split would.

    Columns that divide them evenly are more often about the images, so they are only named.
    """
    doubts = []
    for column in table.other_columns if table.lists_most_images else []:
        heading, values = table.headings[column], table.values(column)
        counts = Counter(values).most_common()
        if not 2 <= len(counts) <= 3:
            continue
        pairs = set(zip(values, map(labels.get, table.paths), strict=True))
        fewest_classes = min(Counter(value for value, _ in pairs).values())
        crosses = "" not in values and fewest_classes >= max(2, len(set(labels.values())) / 2)
        if parse(heading)[0] or (crosses and counts[0][1] >= 0.6 * len(values)):  # as is_train
            raise ValueError(
                f"the column {heading!r} of {table.name} could be your split: it has "
                f"{dict(counts)}. If so, name the test images' value, as in "
                f"test_split={heading}:{counts[-1][0]}. If not, set test_split={SEEDED}"
            )
        if crosses:
            doubts.append(f"the column {heading!r} of {table.name} (a split needs test_split)")
    return doubts

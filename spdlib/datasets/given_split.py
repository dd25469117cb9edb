"""Find the split that a user made: in a column, or in the names of tables, folders or files."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spdlib.datasets.files import normal, some
from spdlib.datasets.folder import Tree
from spdlib.datasets.roles import SEEDED, parse, plain_role, roles_of
from spdlib.datasets.table import Table


@dataclass
class GivenSplit:
    roles: dict[str, str]  # train, val or test, for each image that is used
    source: str = ""  # where they came from, in words
    tables: list[Table] = field(default_factory=list)  # those that gave roles
    doubts: list[str] = field(default_factory=list)  # what may be a split, and isn't used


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
        or (_from_file_names(labels) if test_split is None else None)
    )
    if test_split is not None:
        if split is None:
            raise ValueError(f"test_split={test_split} is no folder, table or value in {root}")
        if "train" not in split.roles.values():  # only the test images were listed
            split.roles = pooled.roles | split.roles
        return split
    _refuse_training_on_test_folders(root, (split or pooled).roles, labels, class_level)
    if split is None:
        pooled.doubts = _doubts(labels, tables)
    return split or pooled


def _from_folders(tree: Tree) -> GivenSplit | None:
    if not tree.split_level or tree.test_split not in (None, *tree.roles):
        return None
    return GivenSplit(tree.image_roles(), f"the folders {some(sorted(tree.roles))}")


def _from_file_names(labels: dict[str, str]) -> GivenSplit | None:
    """Every image may have its role in its name, as train_001.jpg and test_001.jpg do."""
    names = {path: re.sub(r".*/|\d+|\.\w+$", "", path) for path in labels}
    roles = roles_of(names.values())
    if roles.keys() != set(names.values()):
        return None
    return GivenSplit({path: roles[name] for path, name in names.items()}, "the files' names")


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


def refuse_unread_lists(root: Path, unused: list[str]) -> None:
    """Stop before we draw a split beside files such as train.json and test.json."""
    stems = {path: path.rpartition(".")[0] for path in unused}
    roles = roles_of(stems.values())
    if lists := [path for path, stem in stems.items() if stem in roles]:
        raise ValueError(
            f"{some(lists)} in {root} look like your split, but they are no tables of its images. "
            f"Save the split as CSV, or set test_split={SEEDED} to draw a new one"
        )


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


class _Division(NamedTuple):
    """Something that sorts the images, and that may be a split in words that we don't know."""

    source: str
    values: dict[str, str]  # for each image
    heading: str = ""


def _divisions(labels: dict[str, str], tables: list[Table]) -> Iterator[_Division]:
    for table in (table for table in tables if table.lists_most_images):
        for column in (c for c in table.other_columns if len(set(table.values(c))) <= 3):
            heading, values = table.headings[column], table.values(column)
            by_image = dict(zip(table.paths, values, strict=True))
            yield _Division(f"the column {heading!r} of {table.name}", by_image, heading)
    lists = [table for table in tables if table.label_column is None and not table.problem]
    if len(lists) > 1 and sum(len(table.rows) for table in lists) == len(labels):
        yield _Division("the lists", {path: table.file for table in lists for path in table.paths})
    above = {path: path.split("/")[:-1] for path in labels}
    for level in range(max(map(len, above.values()))):
        folders = {path: "".join(names[level : level + 1]) for path, names in above.items()}
        if len({re.sub(r"\d", "", name) for name in set(folders.values())}) > 1:  # unlike batch1, 2
            yield _Division("the folders", folders)


def _doubts(labels: dict[str, str], tables: list[Table]) -> list[str]:
    """Stop at whatever divides the classes unevenly in two or three, as a split would.

    What divides them evenly is more often a fact about the images, so it is only named.
    """
    doubts, enough = [], max(2, len(set(labels.values())) / 2)
    for source, values, heading in _divisions(labels, tables):
        counts = Counter(values.values()).most_common()
        if not 2 <= len(counts) <= 3:
            continue
        pairs = {(value, labels.get(path)) for path, value in values.items()}
        classes = Counter(value for value, _ in pairs)
        crosses = "" not in classes and min(classes.values()) >= enough
        is_uneven = counts[0][1] >= 0.6 * len(values)
        if parse(heading)[0] or (crosses and (is_uneven or any(map(plain_role, classes)))):
            example = f"{heading}:{counts[-1][0]}" if heading else counts[-1][0]
            raise ValueError(
                f"{source} could be your split, with these numbers of images: {dict(counts)}. If "
                f"so, name the test images, as in test_split={example}. If not, set "
                f"test_split={SEEDED}"
            )
        if crosses:
            doubts.append(f"{source} {sorted(classes)} as a split (that needs test_split)")
    return doubts

"""Choose the labels, the split and the groups among the columns of a user's images.

docs/datasets.md states the rules. Where they don't settle it, an error says which parameter does.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from spdlib.datasets import words
from spdlib.datasets.columns import Column, ImageTable, tabulate
from spdlib.datasets.index import Dataset, assemble
from spdlib.datasets.tables import is_table
from spdlib.datasets.words import is_held_out, plain, role_of, roles_of, sole_role
from spdlib.images.files import normal, some, stem

LAYOUTS = (
    "one folder per class, either directly or inside train/ and val/ or test/, "
    "or a table (CSV in UTF-8, .xlsx or JSON) with the columns file and label"
)
SEEDED = "seeded"  # the value of `test_split` that pools all the images
LEAST_GROUPS = 5  # to a class
# What spreadsheets and programs write where a value is missing, such as #N/A and #REF!.
NO_VALUE = re.compile(r"|#(N/?[ADV]|N/?B|\S+[!?]|#+)|n/a|nan|null|<NA>|\?+|-", re.IGNORECASE)

Values = dict[str, str]  # by the image's path


class UnsettledError(ValueError):
    """The rules don't say how the table of images is to be read."""


def read_own(
    source: Path,
    exclude: str | Sequence[str] | None,
    *parameters: str | int | None,
) -> Dataset:
    """Read a folder or a table, given `labels_from`, `test_split` and `groups_from`.

    If the user made no split, `test` is left empty.
    """
    labels_from, test_split, groups_from = (p if p is None else normal(str(p)) for p in parameters)
    if not (source.is_dir() or (source.is_file() and is_table(source.name))):
        raise FileNotFoundError(f"data_root {source} is no folder or table; expected {LAYOUTS}")
    table = tabulate(source, exclude.split(",") if isinstance(exclude, str) else exclude or [])
    try:
        chosen = _named(table, "labels_from", labels_from) or _label_column(table, test_split)
        labels, labelled_by = _labels(table, chosen, is_named=labels_from is not None)
        others = [column for column in table.columns if column is not chosen]
        roles, split_by = _split(others, labels, test_split)
        if not split_by and test_split is None:
            _refuse_hidden_split(table, chosen, labels)
        others = [column for column in others if column not in labelled_by + split_by]
        named = None if groups_from == "none" else _named(table, "groups_from", groups_from)
        groups, grouped_by = _groups([] if groups_from else others, chosen, labels, named)
    except UnsettledError as error:
        shown = f"\nSome of the {len(table.images):,} images in {table.root}:\n{table}"
        raise ValueError(f"{error}.{shown if table.images else ''}") from None

    # By path, so that sorting a sheet doesn't make another dataset.
    paths = table.images if chosen.kind == "level" else sorted(table.images)
    parts = defaultdict(list)
    for path in (path for path in paths if path in roles):
        parts[roles[path]].append((path, labels[path]))
    classes = {labels[path] for path in roles} | _empty_classes(table, chosen, roles)

    idle = [c for c in others if c.kind in ("cells", "level") and c.parts and c not in grouped_by]
    notes = {
        "Labels": f"from {_listed(labelled_by)}",
        "Groups": f"{len({*groups.values()}):,}, from {_listed(grouped_by)}" if groups else "",
        "Columns not used": "; ".join(f"{c} ({some([*filter(None, c.parts)], 3)})" for c in idle),
        "Excluded": some(table.excluded, 3),
    }
    used = {*roles, *(t.file for c in labelled_by + split_by + grouped_by for t in c.lists)}
    skipped = table.left_out + [path for path in table.images + table.others if path not in used]
    if not split_by and test_split is None:
        skipped += [f"{c} (as a split)" for c in idle if _is_like_a_split(c, labels)]
    dataset = assemble(table.root, dict(parts), classes, skipped)
    protocol = f"{dataset.protocol}, from {_listed(split_by)}"
    return replace(dataset, protocol=protocol, groups=groups, notes=notes)


def _named(table: ImageTable, parameter: str, key: str | None) -> Column | None:
    """The column that a parameter names."""
    if key is None:
        return None
    for column in table.columns:
        if column.key.casefold() == key.casefold():
            return column
    keys = ", ".join(column.key for column in table.columns)
    raise UnsettledError(f"{parameter}={key} is no column or level; choose from {keys}")


def _label_column(table: ImageTable, test_split: str | None) -> Column:
    """The column headed as labels, or else a table's only other column, or else class folders."""
    cells, levels = table.of_kind("cells"), _class_levels(table, test_split)
    cells = [column for column in cells if column.parts or not levels]
    for pattern in words.LABEL_HEADINGS:
        if headed := [column for column in cells if re.fullmatch(pattern, plain(column.key))]:
            first = headed[0].values
            rivals = [column for column in headed[1:] if column.values.keys() & first.keys()]
            return _only([headed[0], *rivals, *(c for c in levels if _contradicts(c, first))])

    cells = [c for c in cells if 1 < len(c.parts) <= len(c.values) / 2]
    cells = [c for c in cells if not (c.part_roles(test_split) or _is_about_people(c))]
    if levels:
        classes = levels[0].values
        cells = [] if any(_agree(c.values, classes) for c in cells) else cells
        cells = [c for c in cells if _rivals_folders(c, classes)]
    if not (cells or levels):
        folders = sorted({path.rpartition("/")[0] + "/" for path in table.images} - {"/"})
        raise UnsettledError(
            f"{table.root} has no class folders or table of labels with two or more classes"
            + (f". Its images are in {some(folders, 3)}" if folders else "")
            + (f". We read no list of images in {some(table.unread, 3)}" if table.unread else "")
            + (f". Not used: {some(table.left_out, 3)}" if table.left_out else "")
            + f". Expected {LAYOUTS}. If a column below has the labels, set labels_from to its "
            "heading, as in labels_from=name for cat.1.jpg and dog.1.jpg"
        )
    return _only(cells + levels)


def _agree(first: Values, second: Values) -> bool:
    """Whether two columns have the same classes, under the same names or others."""
    names = {name for name in {*first.values()} & {*second.values()} if not name.isdecimal()}
    return len(names) > 1 or (_lies_within(first, second) and _lies_within(second, first))


def _rivals_folders(column: Column, classes: Values) -> bool:
    """Whether it covers most images, and holds neither groups nor numbers such as widths."""
    are_numbers = all(re.fullmatch(r"[-+\d.,]*", value) for value in column.parts)
    is_measured = are_numbers and max(map(len, column.parts)) > 1
    are_groups = _are_many(column.values, classes) and _lies_within(column.values, classes)
    return len(column.values) > len(classes) / 2 and not (is_measured or are_groups)


def _only(columns: list[Column]) -> Column:
    if columns[1:]:
        readings = (f"{c}, with {some([*c.parts], 4)} (labels_from={c.key})" for c in columns)
        raise UnsettledError(
            f"the labels are ambiguous. They could be {'; or '.join(readings)}. Set labels_from to "
            "one of them. If another marks your test images, also set test_split to that name, and "
            "if it marks patients or the like, set groups_from"
        )
    return columns[0]


def _class_levels(table: ImageTable, test_split: str | None) -> list[Column]:
    """The highest level with two classes among the training images, and any rivals below.

    Lower levels are rivals if a name recurs in several upper folders, as in siteA/{cat,dog} beside
    siteB/{cat,dog}, or if they fill just one that holds most images, as photos/ does beside plots/.
    """
    levels = table.of_kind("level")
    held_out = {path for level in levels for path in level.held_out(test_split)}
    levels = [c for c in levels if not (roles_of(c.parts) or c.part(test_split))]
    found: dict[Column, Values] = {}
    for left_out in (held_out, set()):  # A set for finding defects trains on one class.
        for level in () if found else levels:
            folders = {p: v for p, v in _class_folders(level).items() if p not in left_out}
            if len({*folders.values()}) > 1 and not _is_about_people(level):
                found[level] = folders
    if len(found) < 2:
        return list(found)
    upper, *lower = found.values()
    inner = [(folders[p].casefold(), upper[p]) for folders in lower for p in folders if p in upper]
    uses = Counter(name for name, _ in {*inner, *((v.casefold(), v) for v in upper.values())})
    fills_one = len({owner for _, owner in inner}) == 1 and len(lower[0]) > len(upper) / 2
    return [
        level
        for level, folders in found.items()
        if folders is upper or fills_one or any(uses[v.casefold()] > 1 for v in level.parts)
    ]


def _class_folders(level: Column, is_named: bool = False) -> Values:
    """The images whose folder at this level can be a class. `labels_from` admits batch1 too."""
    no_class = words.NO_LABEL if is_named else f"{words.NO_LABEL}|{words.STORAGE}"
    names = {n for n in level.parts if not (is_held_out(n) or re.fullmatch(no_class, plain(n)))}
    return {path: name for path, name in level.values.items() if name in names}


def _is_about_people(column: Column) -> bool:
    """Whether it is headed as a patient or a subject, or its folders are patient1 and so on."""
    if column.kind == "level":
        return all(re.fullmatch(rf"({words.PERSON})\d", plain(name)) for name in column.parts)
    return bool(re.fullmatch(words.PERSON, plain(column.key)))


def _are_many(groups: Values, labels: Values) -> bool:
    return len({*groups.values()}) >= LEAST_GROUPS * len({*labels.values()})


def _lies_within(values: Values, labels: Values) -> bool:
    """Whether each value is found in just one class."""
    pairs = {(value, labels[path]) for path, value in values.items() if value and path in labels}
    return 0 < len(pairs) == len({value for value, _ in pairs})


def _contradicts(level: Column, labels: Values) -> bool:
    """Whether an image lies in the folder of another class than its own."""
    folders = level.parts.keys() & labels.values()
    return any((labels.get(path) or name) != name for name in folders for path in level.parts[name])


def _labels(table: ImageTable, chosen: Column, is_named: bool) -> tuple[Values, list[Column]]:
    """Each image's label, and the columns that gave them.

    A part of the split for which `chosen` has no labels takes them from a column that names the
    same classes, as when train/ has class folders and val/ has a table.
    """
    labels, sources = _read_labels(chosen, is_named), [chosen]
    roles: Values = {}
    for column in table.of_kind("level", "table"):
        roles = column.roles() | roles
    for column in table.of_kind("cells", "level"):
        done = {roles.get(path, "train") for path in labels}
        rest = [path for path in column.values if roles.get(path, "train") not in done]
        shared = {column.values[path] for path in rest} & {*labels.values()}
        # Numbers in a column that the labelled images have too are something else, such as a sex.
        is_other = column.kind == "cells" and column.values.keys() & labels.keys()
        if shared and not (is_other and all(map(str.isdecimal, shared))):
            more = _read_labels(column, is_named)
            labels |= {path: more[path] for path in rest if path in more}
            sources.append(column)
    if not labels:
        raise UnsettledError(f"there are no labels in {chosen}")
    examples = {label: path for path, label in reversed(labels.items())}  # each one's first
    seen: dict[str | Decimal, str] = {}
    for label in sorted(examples):
        if (other := seen.setdefault(_essence(label), label)) != label:
            first, second = (f"{n!r} ({chosen.where(examples[n])})" for n in (other, label))
            raise ValueError(
                f"the labels {first} and {second} differ only in letter case, spacing, punctuation "
                "or zeros; spell them alike or tell them apart"
            )
    return labels, sources


def _read_labels(column: Column, is_named: bool) -> Values:
    """A column's labels. With `labels_from`, a name such as "cat dog" may be one class."""
    if column.kind == "level":
        return _class_folders(column, is_named)
    names = column.parts.keys()
    for label, paths in column.parts.items():
        problem = None
        pieces = (re.split(between, label) for between in (r"\s*[,;|/+&]\s*", " "))
        if NO_VALUE.fullmatch(label):
            problem = "has no label; give it one, or exclude the image"
        elif "\n" in label:
            problem = "has an unclosed quote or a line break in its label"
        elif re.fullmatch(r"\[.*\]|\{.*\}|\(.*,.*\)|b'.*'|=.*\(.*\)", label):
            problem = f"has {label}, which is not one plain label"
        elif not is_named and ("|" in label or any(p[1:] and names >= {*p} for p in pieces)):
            problem = f"has several labels, {label!r}. If that is one, set labels_from={column.key}"
        elif twice := [path for path in paths if column.values[path] != label]:
            problem = f"has two labels, in {column.where(twice[0])}"
            raise UnsettledError(f"{twice[0]} {problem}. Correct one, or exclude a table")
        if problem:
            raise UnsettledError(f"{column.where(paths[0])} {problem}")
    unlabelled = {name for name in names if re.fullmatch(words.NO_LABEL, plain(name))}
    return {path: label for path, label in column.values.items() if label not in unlabelled}


def _essence(label: str) -> str | Decimal:
    """What two spellings of one class have in common."""
    text = unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".,;:")
    text = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", text)
    return Decimal(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text


def _split(
    others: list[Column], labels: Values, test_split: str | None
) -> tuple[Values, list[Column]]:
    """Train, val or test for each image that is used, and the columns that said so."""
    if test_split == SEEDED:
        return dict.fromkeys(labels, "train"), []
    # Tables come before folders, and inner folders before outer ones.
    columns = [column for column in others if column.kind in ("cells", "table")]
    columns += [column for column in reversed(others) if column.kind == "level"]
    sources = [column for column in columns if column.held_out() & labels.keys()]
    held_out = {path for column in sources for path in column.held_out()}
    names = _roles_in_names(labels)
    if test_split is not None:
        sources = [c for c in columns if c.part(test_split)] or [names]
        if not (name := sources[0].part(test_split)):
            raise UnsettledError(f"test_split={test_split} is no folder, table or value")
        if len({frozenset(c.parts[c.part(test_split)]) for c in sources}) > 1:
            advice = _advice(sources[0], name)
            raise UnsettledError(f"{name} means different images in {_listed(sources)}. {advice}")
    elif not sources and len(names.held_out()) > len(labels) / 20:  # Fewer are so named by chance.
        if "" in names.parts:
            raise UnsettledError(f"the files' names could be your split. {_advice(names)}")
        sources = [names]

    roles: Values = {}
    for column in sources:
        if test_split is None:
            _refuse_doubtful_split(column, roles, labels)
        roles = {p: role for p, role in column.roles(test_split).items() if p in labels} | roles
    if "train" not in roles.values():  # At most the test images were named.
        roles = dict.fromkeys(labels.keys() - held_out, "train") | roles
    if "train" not in roles.values():
        raise UnsettledError(
            f"there is no train split with labels. Add one, or set test_split={SEEDED} to divide "
            "the labelled images"
        )
    return roles, sources


def _roles_in_names(labels: Values) -> Column:
    """The role that each file's name gives. In train_test_1.jpg, the class is train."""
    names = Column("name", "name")
    for path, label in labels.items():
        name = re.sub(r"\d+", " ", stem(path))
        names.parts[role_of(name) or role_of(name.replace(label, "", 1)) or ""].append(path)
    return names


def _refuse_doubtful_split(column: Column, earlier: Values, labels: Values) -> None:
    """Stop at a cell such as "tset", at two test sets, and before training on a held-out image."""
    named = column.part_roles()
    trained = {p for name in named if named[name] == "train" for p in column.parts[name]}
    for name, paths in column.parts.items():
        role, paths = named.get(name), [path for path in paths if path in labels]
        if column.kind == "cells" and paths and not role:
            problem = f"{column.where(paths[0])}: split must be train, val or test, got {name!r}"
            raise UnsettledError(
                f"{problem}. Correct the cell, or say what is meant. {_advice(column)}"
            )
        for path in paths if role in ("val", "test") else []:
            if earlier.get(path) == "train" or (role == "test" and path in trained):
                problem = f"{path} would be trained on, but it is called {name} by {column}"
                raise UnsettledError(f"{problem}. {_advice(column, name)}")
    for role in ("test", "val"):
        alike = [n for n in named if sole_role(n) == role and labels.keys() & column.parts[n]]
        if alike[1:] and column.kind != "cells":
            raise UnsettledError(f"{column} have both {alike[0]} and {alike[1]}. {_advice(column)}")


def _refuse_hidden_split(table: ImageTable, chosen: Column, labels: Values) -> None:
    """Don't draw a split beside a column, tables or a file that speak of one."""
    for column in table.of_kind("cells"):
        values = {column.values[path] for path in labels.keys() & column.values.keys()}
        speaks = re.fullmatch(words.SPLIT_HEADING, plain(column.key)) or any(map(sole_role, values))
        if speaks and 1 < len(values) <= 10 and not _lies_within(column.values, labels):
            raise UnsettledError(f"{column} could be your split. {_advice(column)}")
    sizes = [len(labels.keys() & listed.paths) for listed in chosen.lists]
    if chosen.kind == "cells" and len(sizes) == 2 and all(sizes) and sum(sizes) == len(labels):
        advice = _advice(table.of_kind("table")[0])
        raise UnsettledError(f"two tables share out the labels, {chosen}. {advice}")
    for file in table.unread:
        if role_of(stem(file)) or "split" in stem(file).lower():
            raise UnsettledError(
                f"{file} may hold your split, but it is no table that lists images. Save it as "
                f"one, or set test_split={SEEDED} to draw a new split"
            )


def _advice(column: Column, name: str | None = None) -> str:
    """The example is the part that is called test or val, or else the smallest."""

    def rank(part: str) -> tuple[bool, bool, int]:
        return role_of(part) != "test", role_of(part) != "val", len(column.parts[part])

    name = name or min(filter(None, column.parts), key=rank)
    return (
        f"Name your test images, as in test_split={column.key}:{name}, or set "
        f"test_split={SEEDED} to pool all the images and draw a split"
    )


def _is_like_a_split(column: Column, labels: Values) -> bool:
    """Whether two or three folders cut across the classes, as a split in unknown words does."""
    folders = _class_folders(column) if column.kind == "level" else {}
    names = {folders[path] for path in folders.keys() & labels.keys()}
    return len(names) in (2, 3) and not _lies_within(folders, labels)


def _groups(
    others: list[Column], chosen: Column, labels: Values, named: Column | None
) -> tuple[Values, list[Column]]:
    """The group of each image that has one, and the column that gave them.

    People come first, and then the column with the fewest values.
    """
    able = []
    for column in [named] if named else [c for c in others if c.kind in ("cells", "level")]:
        names = {name for name in column.parts if not NO_VALUE.fullmatch(name)}
        groups = {p: name for p, name in column.values.items() if p in labels and name in names}
        are_folders, is_people = column.kind == chosen.kind == "level", _is_about_people(column)
        if are_folders and int(column.key) > int(chosen.key) and not (named or is_people):
            groups = {p: f"{labels[p]}/{v}" for p, v in groups.items()}  # cat/01 is not dog/01
        count = len({*groups.values()})
        fits = _are_many(groups, labels) and (are_folders or _lies_within(groups, labels))
        if named or (len({*labels.values()}) < count < len(groups) and (is_people or fits)):
            able.append(((not is_people, count), (groups, [column])))
    return min(able, key=lambda one: one[0])[1] if able else ({}, [])


def _empty_classes(table: ImageTable, chosen: Column, images: Values) -> set[str]:
    """The names of the empty folders that lie beside class folders."""
    if chosen.kind != "level":
        return set()
    parents = {tuple(path.split("/")[: int(chosen.key) - 1]) for path in images}
    folders = (path.split("/")[:-1] for path in table.empty)
    empty = {normal(names[-1]): names[-1:] for names in folders if tuple(names[:-1]) in parents}
    return set(_class_folders(Column("level", chosen.key, empty)).values())


def _listed(columns: list[Column]) -> str:
    return " and ".join(map(str, columns))

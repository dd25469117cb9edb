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
from spdlib.datasets.words import fits, is_held_out, role_of, roles_of, sole_role
from spdlib.images.files import normal, some, stem

LAYOUTS = (
    "one folder per class, either directly or inside train/ and val/ or test/, "
    "or a table (CSV in UTF-8, .xlsx or JSON) with the columns file and label"
)
SEEDED = "seeded"  # the value of `test_split` that pools all the images
POOL = f"set test_split={SEEDED} to pool all the images and draw a split"
LEAST_GROUPS = 5  # to a class
SERIAL = re.compile(r"|[1-9]\d{3,}|\d+[-./]\d+[-./]\d+.*")  # a long number or a date
# What spreadsheets and programs write for a missing value, and for what is more than a value.
NO_VALUE = re.compile(r"#(N/?[ADV]|N/?B|\S+[!?]|#+)|n/a|nan|null|<NA>|\?+|-", re.IGNORECASE)
NOT_PLAIN = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)|b'.*'|=.*\(.*\)|.*\n.*", re.DOTALL)

Values = dict[str, str]  # by the image's path


def read_own(
    source: Path, exclude: str | Sequence[str] | None, *parameters: str | int | None
) -> Dataset:
    """Read a folder or a table, given `labels_from`, `test_split` and `groups_from`.

    If the user made no split, `test` is left empty.
    """
    labels_from, test_split, groups_from = ("" if p is None else normal(str(p)) for p in parameters)
    if not (source.is_dir() or (source.is_file() and is_table(source.name))):
        raise FileNotFoundError(f"data_root {source} is no folder or table; expected {LAYOUTS}")
    table = tabulate(source, exclude.split(",") if isinstance(exclude, str) else exclude or [])
    try:
        labels, labelled_by = _labels(table, labels_from, test_split)
        roles, split_by = _split(table, labels, labelled_by[0], test_split)
        rest = [column for column in table.columns if column not in labelled_by + split_by]
        groups, grouped_by = _groups(table, rest, labels, labelled_by[0], groups_from)
    except ValueError as error:
        shown = f"\nSome of the {len(table.images):,} images in {table.root}:\n{table}"
        raise ValueError(f"{error}.{shown if table.images else ''}") from None

    parts = defaultdict(list)
    # A table's images go by path, so that sorting a sheet doesn't make another dataset.
    for path in table.images if labelled_by[0].kind == "level" else sorted(table.images):
        if path in roles:
            parts[roles[path]].append((path, labels[path]))
    used = {*roles, *(file for c in labelled_by + split_by + grouped_by for file in c.files)}
    skipped = [path for path in table.images + table.others if path not in used]
    idle = [
        c for c in rest if c.kind not in ("name", "prefix") and c.values and c not in grouped_by
    ]
    if not (split_by or test_split):
        skipped += [f"{c} (as a split)" for c in idle if _is_like_a_split(c, labels)]
    idle = [c for c in idle if c.kind != "table" or len(c.parts) > 1]
    notes = {
        "Labels": f"from {_listed(labelled_by)}",
        "Groups": f"{_count(groups):,}, from {_listed(grouped_by)}" if groups else "",
        "Columns not used": "; ".join(f"{c} ({some([*filter(None, c.parts)], 3)})" for c in idle),
        "Excluded": some(table.excluded, 3),
    }
    dataset = assemble(table.root, parts, {labels[path] for path in roles}, skipped)
    protocol = f"{dataset.protocol}, from {_listed(split_by)}"
    return replace(dataset, protocol=protocol, groups=groups, notes=notes)


def _labels(table: ImageTable, labels_from: str, test_split: str) -> tuple[Values, list[Column]]:
    """Each image's label, and the columns that gave them.

    A part of the split that has no labels takes them from a column that names the same classes,
    as when train/ has class folders and val/ has a table.
    """
    roles: Values = {}
    for column in (column for column in table.columns if column.kind in ("level", "table")):
        roles = _image_roles(column, test_split) | roles
    sources = [_named(table, "labels_from", labels_from) or _label_column(table, roles, test_split)]
    labels = _read_labels(table, sources[0], bool(labels_from))
    for column in (column for column in table.columns if column.kind in ("cells", "level")):
        done = {roles.get(path, "train") for path in labels}
        rest = {p: v for p, v in column.values.items() if roles.get(p, "train") not in done}
        shared = {*rest.values()} & {*labels.values()}
        # Numbers in a column that the labelled images have too are something else, such as a sex.
        is_other = column.kind == "cells" and column.values.keys() & labels.keys()
        if shared and not (is_other and all(map(str.isdecimal, shared))):
            more = _read_labels(table, column, bool(labels_from))
            labels |= {path: more[path] for path in rest if path in more}
            sources.append(column)
    if not labels:
        raise ValueError(f"there are no labels in {sources[0]}; fill it in, or set labels_from")
    _refuse_two_spellings(table, labels)
    return labels, sources


def _label_column(table: ImageTable, roles: Values, test_split: str) -> Column:
    """The column headed as labels, or else the only column or level that can be classes."""
    levels = [c for c in table.columns if c.kind == "level"]
    levels = [c for c in levels if not (roles_of(c.parts) or _tested(c, test_split))]
    held_out = {path for path, role in roles.items() if role != "train"}
    levels = _class_levels(levels, held_out) or _class_levels(levels, set())
    cells = [c for c in table.columns if c.kind == "cells" and (c.values or not levels)]
    for pattern in words.LABEL_HEADINGS:
        if headed := [column for column in cells if fits(pattern, column.key)]:
            return _only(headed + [c for c in levels if _contradicts(c.values, headed[0].values)])

    cells = [c for c in cells if 1 < _count(c.values) <= len(c.values) / 2]
    cells = [c for c in cells if not _roles(c, test_split)]
    cells = _rivals_of_folders(cells, levels[0]) if levels else cells
    serial = [c for c in cells + levels if all(map(SERIAL.fullmatch, c.parts))]
    likely = [c for c in cells + levels if not (_is_about_people(c) or c in serial)]
    # Folders of patients beside a table that we can't read are hardly classes.
    if able := likely or ([] if table.unread else cells + levels):
        return _only(able)
    names = next(column for column in table.columns if column.kind == "name")
    if not (table.unread or table.lines) and _are_class_names(names):
        return names
    places = sorted({path.rpartition("/")[0] + "/" for path in table.images} - {"/"})
    raise ValueError(
        f"{table.root} has no class folders or table of labels with two or more classes"
        + (f". Its images are in {some(places, 3)}" if places else "")
        + (f". We read no list of images in {some(table.unread, 3)}" if table.unread else "")
        + f". Expected {LAYOUTS}. If a column below has the labels, set labels_from to its "
        "heading, as in labels_from=name for cat.1.jpg and dog.1.jpg"
    )


def _only(able: list[Column]) -> Column:
    """The first of the columns, if the others only repeat it."""
    rivals = [c for c in able[1:] if c.kind == "level" or not _agree(c.values, able[0].values)]
    if rivals:
        readings = (f"{c}, with {some([*c.parts], 4)} (labels_from={c.key})" for c in able)
        raise ValueError(
            f"the labels are ambiguous. They could be {'; or '.join(readings)}. Set labels_from to "
            "one of them. If another marks your test images, also set test_split to that name, and "
            "if it marks patients or the like, set groups_from"
        )
    return able[0]


def _class_levels(levels: list[Column], left_out: set[str]) -> list[Column]:
    """The highest level with two classes, and its rivals.

    Lower levels are rivals if a name recurs in several upper folders, as in siteA/{cat,dog} beside
    siteB/{cat,dog}, or if they fill just one that holds most images, as photos/ does beside plots/.
    """
    found = {c: {p: v for p, v in _class_folders(c).items() if p not in left_out} for c in levels}
    levels = [level for level in levels if _count(found[level]) > 1]
    if len(levels) < 2:
        return levels
    upper, *lower = (found[level] for level in levels)
    inner = {(folders[p].casefold(), upper[p]) for folders in lower for p in folders if p in upper}
    uses = Counter(name for name, _ in inner | {(v.casefold(), v) for v in upper.values()})
    fills_one = len({owner for _, owner in inner}) == 1 and len(lower[0]) > len(upper) / 2
    rivals = [c for c in levels[1:] if fills_one or any(uses[v.casefold()] > 1 for v in c.parts)]
    return [levels[0], *rivals]


def _class_folders(level: Column, is_named: bool = False) -> Values:
    """The images whose folder at this level can be a class. `labels_from` admits batch1 too."""
    no_class = words.NO_LABEL if is_named else f"{words.NO_LABEL}|{words.STORAGE}"
    names = {name for name in level.parts if not (is_held_out(name) or fits(no_class, name))}
    return {path: name for path, name in level.values.items() if name in names}


def _rivals_of_folders(cells: list[Column], level: Column) -> list[Column]:
    """The columns that could be the labels as well as the class folders."""
    folders = _class_folders(level)
    is_repeated = any(_agree(column.values, folders) for column in cells)
    rivals = []
    for column in cells:
        values, names = column.values, column.parts.keys()
        # Beside a copy of the folders stand such things as noisy labels, or boxes without headings.
        is_side = is_repeated and (names & level.parts.keys() or column.key.startswith("column "))
        are_numbers = all(re.fullmatch(r"[-+\d.,:/ ]*", name) for name in names)
        is_measured = are_numbers and max(map(len, names)) > 1 and not names & {"0", "1"}
        is_other = is_side or is_measured or _agree(values, folders) or _are_groups(values, folders)
        if len(values) > len(folders) / 2 and not is_other:
            rivals.append(column)
    return rivals


def _are_class_names(names: Column) -> bool:
    """Whether the files' names differ, all recur, and were not given by a camera or a browser."""
    sizes = {name: len(paths) for name, paths in names.parts.items() if name}
    is_chance = any(sizes[n] == 1 or fits(words.CAMERA, n) or is_held_out(n) for n in sizes)
    return len(sizes) > 1 and not is_chance


def _read_labels(table: ImageTable, column: Column, is_named: bool) -> Values:
    """A column's labels. With `labels_from`, a name such as "cat dog" may be one class."""
    if column.kind == "level":
        return _class_folders(column, is_named)
    names = column.parts.keys()
    for label, paths in column.parts.items():
        pieces = (re.split(between, label) for between in (r"\s*[,;|/+&]\s*", " "))
        if NO_VALUE.fullmatch(label) or NOT_PLAIN.fullmatch(label):
            problem = f"has {label[:60]!r}, not one plain label. Correct or empty the cell"
        elif not label and len(paths) > len(column.values):  # as below merged cells
            problem = "has no label, like most rows. Give each row its label"
        elif not is_named and ("|" in label or any(p[1:] and names >= {*p} for p in pieces)):
            problem = f"has several labels, {label!r}. Keep one, or set labels_from={column.key}"
        elif label and (paths := [path for path in paths if column.values[path] != label]):
            problem = f"give {paths[0]} two labels. Correct one, or exclude a table"
        else:
            continue
        raise ValueError(f"{table.where(paths[0])} {problem}")
    unlabelled = {name for name in names if fits(words.NO_LABEL, name)}
    return {path: label for path, label in column.values.items() if label not in unlabelled}


def _refuse_two_spellings(table: ImageTable, labels: Values) -> None:
    examples = {label: path for path, label in reversed(labels.items())}  # each one's first
    seen: dict[str | Decimal, str] = {}
    for label in sorted(examples):
        text = unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".,;:")
        text = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", text)
        essence = Decimal(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text
        if (other := seen.setdefault(essence, label)) != label:
            first, second = (f"{name!r} ({table.where(examples[name])})" for name in (other, label))
            raise ValueError(
                f"the labels {first} and {second} differ only in letter case, spacing, punctuation "
                "or zeros; spell them alike or tell them apart"
            )


def _split(
    table: ImageTable, labels: Values, chosen: Column, test_split: str
) -> tuple[Values, list[Column]]:
    """Train, val or test for each image that is used, and the columns that said so."""
    if test_split == SEEDED:
        return dict.fromkeys(labels, "train"), []
    # Tables come before folders, and inner folders before outer ones.
    columns = [c for c in table.columns if c.kind in ("cells", "table") and c is not chosen]
    columns += [c for c in reversed(table.columns) if c.kind == "level" and c is not chosen]
    held_out = {c: {p for p, r in _image_roles(c).items() if r != "train"} for c in columns}
    sources = [column for column in columns if held_out[column] & labels.keys()]
    names = Column("name", "name")
    for path, label in labels.items():  # In train_test_1.jpg, the class is train.
        name = re.sub(r"\d+", " ", stem(path))
        names.parts[role_of(name) or role_of(name.replace(label, "", 1)) or ""].append(path)
    if test_split:
        sources = [column for column in columns if _tested(column, test_split)] or [names]
        if not (name := _tested(sources[0], test_split)):
            raise ValueError(f"test_split={test_split} is no folder, table or value")
        if len({frozenset(c.parts[_tested(c, test_split)]) for c in sources}) > 1:
            raise ValueError(f"{name} differs between {_listed(sources)}. {_advice(sources[0])}")
    elif not sources and sum(r != "train" for r in names.values.values()) > len(labels) / 20:
        sources = [names]  # Fewer are so named by chance.
    elif not sources:
        _refuse_hidden_split(table, columns, labels)

    roles: Values = {}
    for column in sources:
        if not test_split:
            _refuse_doubtful_split(table, column, roles, labels)
        roles = {p: r for p, r in _image_roles(column, test_split).items() if p in labels} | roles
    if "train" not in roles.values():  # At most the test images were named.
        others = set(labels).difference(*held_out.values())
        roles = dict.fromkeys(others, "train") | roles
    if "train" not in roles.values():
        raise ValueError(f"there is no train split with labels. Add one, or {POOL}")
    return roles, sources


def _tested(column: Column, test_split: str) -> str:
    """The value that `test_split` names in a column, or else an empty one."""
    name = test_split.removeprefix(f"{column.key}:")
    name = stem(name) if column.kind == "table" and is_table(name) else name
    return name if name in column.parts else ""


def _roles(column: Column, test_split: str = "") -> dict[str, str]:
    """Train, val or test for a column's values. Empty unless they are named as a split."""
    names = column.parts.keys()
    roles = roles_of(names) or {name: str(role_of(name)) for name in names if is_held_out(name)}
    yes = {name for name in names if name.lower() in ("1", "true", "yes")}
    if (role := sole_role(column.key)) and yes and len(names) == 2:  # a flag, such as is_train
        roles = dict.fromkeys(names, "test" if role == "train" else "train") | {yes.pop(): role}
    if not (tested := _tested(column, test_split)):
        return roles
    number = re.findall(r"\d+", tested)  # test2 goes with train2, and not with train1
    fold = {name: role for name, role in roles.items() if re.findall(r"\d+", name) == number}
    roles = fold if "train" in fold.values() else roles
    return {name: role for name, role in roles.items() if role != "test"} | {tested: "test"}


def _image_roles(column: Column, test_split: str = "") -> Values:
    """Each image's role. Where lists overlap, as trainval and val do, it is held out."""
    roles = _roles(column, test_split)
    names = sorted(roles, key=lambda name: ("train", "val", "test").index(roles[name]))
    return {path: roles[name] for name in names for path in column.parts[name]}


def _refuse_doubtful_split(table: ImageTable, column: Column, said: Values, labels: Values) -> None:
    """Stop at a cell such as "tset", and before training on an image that is held out."""
    roles = _roles(column)
    trained = {path for name in roles if roles[name] == "train" for path in column.parts[name]}
    for name, paths in column.parts.items():
        role, paths = roles.get(name), [path for path in paths if path in labels]
        leaks = [p for p in paths if said.get(p) == "train" or (role == "test" and p in trained)]
        if paths and not role and column.kind in ("cells", "name"):
            problem = f"{table.where(paths[0])}: split must be train, val or test, got {name!r}"
            raise ValueError(f"{problem}. Correct it, or say what is meant. {_advice(column)}")
        if leaks and role in ("val", "test"):
            problem = f"{leaks[0]} would be trained on, but it is called {name} by {column}"
            raise ValueError(f"{problem}. {_advice(column)}")


def _refuse_hidden_split(table: ImageTable, columns: list[Column], labels: Values) -> None:
    """Don't draw a split beside a column or a file that speaks of one."""
    for column in (column for column in columns if column.kind == "cells"):
        values = {column.values[path] for path in labels.keys() & column.values.keys()}
        speaks = fits(words.SPLIT_HEADING, column.key) or any(map(sole_role, values))
        if speaks and len(values) > 1 and not _lies_within(column.values, labels):
            raise ValueError(f"{column} could be your split. {_advice(column)}")
    for file in table.unread:
        if role_of(stem(file)) or "split" in stem(file).lower():
            advice = f"List the test images in test.txt, or {POOL}"
            raise ValueError(f"{file} may hold your split. {advice}")


def _is_like_a_split(column: Column, labels: Values) -> bool:
    """Whether two or three folders or tables cut across the classes, as a split's parts do."""
    parts = {p: name for p, name in _class_folders(column).items() if p in labels}
    return column.kind != "cells" and _count(parts) in (2, 3) and not _lies_within(parts, labels)


def _advice(column: Column) -> str:
    """The example is the part that is called test or val, or else the smallest."""
    sizes = {name: len(paths) for name, paths in column.parts.items() if name}
    name = min(sizes, key=lambda n: (role_of(n) != "test", role_of(n) != "val", sizes[n]))
    return f"Name your test images, as in test_split={column.key}:{name}, or {POOL}"


def _groups(
    table: ImageTable, columns: list[Column], labels: Values, chosen: Column, groups_from: str
) -> tuple[Values, list[Column]]:
    """The group of each image that has one. People come first, and then the coarsest column."""
    if groups_from == "none":
        return {}, []
    named, able = _named(table, "groups_from", groups_from), []
    for column in [named] if named else [c for c in columns if c.kind not in ("table", "name")]:
        is_level, is_people = column.kind == "level", _is_about_people(column)
        values = _class_folders(column, bool(named)) if is_level else column.values
        groups = {p: v for p, v in values.items() if p in labels and not NO_VALUE.fullmatch(v)}
        is_below = is_level and chosen.kind == "level" and int(column.key) > int(chosen.key)
        if is_below and not (named or is_people):  # cat/01 is not dog/01
            groups = {path: f"{labels[path]}/{name}" for path, name in groups.items()}
        may_mix = column.kind != "cells" or fits(words.GROUP_HEADING, column.key)
        is_able = is_people or _are_groups(groups, labels, may_mix)
        if named or (is_able and _count(labels) < _count(groups) < len(groups)):
            able.append(
                ((not is_people, column.kind == "prefix", _count(groups)), (groups, [column]))
            )
    return min(able, key=lambda one: one[0])[1] if able else ({}, [])


def _are_groups(values: Values, labels: Values, may_mix: bool = False) -> bool:
    are_many = _count(values) >= LEAST_GROUPS * _count(labels)
    return are_many and (may_mix or _lies_within(values, labels))


def _is_about_people(column: Column) -> bool:
    """Whether it is headed as a patient or a subject, or its folders are patient1 and so on."""
    if column.kind == "level":
        return all(fits(rf"({words.PERSON})\d", name) for name in column.parts)
    return fits(words.PERSON, column.key)


def _named(table: ImageTable, parameter: str, key: str) -> Column | None:
    named = [column for column in table.columns if column.key.casefold() == key.casefold()]
    if key and not named:
        keys = ", ".join(column.key for column in table.columns)
        raise ValueError(f"{parameter}={key} is no column or level; choose from {keys}")
    return named[0] if named else None


def _count(values: Values) -> int:
    return len({*values.values()})


def _lies_within(values: Values, labels: Values) -> bool:
    """Whether each value is found in just one class."""
    pairs = {(value, labels[path]) for path, value in values.items() if path in labels}
    return 0 < len(pairs) == len({value for value, _ in pairs})


def _contradicts(first: Values, second: Values) -> bool:
    """Whether they give an image different ones of the names that they share."""
    shared = {*first.values()} & {*second.values()}
    return any(len({name, second.get(path)} & shared) > 1 for path, name in first.items())


def _agree(first: Values, second: Values) -> bool:
    """Whether two columns have the same classes, under the same names or others."""
    names = {name for name in {*first.values()} & {*second.values()} if not name.isdecimal()}
    is_renamed = _lies_within(first, second) and _lies_within(second, first)
    return is_renamed or (len(names) > 1 and not _contradicts(first, second))


def _listed(columns: list[Column]) -> str:
    return " and ".join(map(str, columns))

"""Choose the division that is the user's split, and stop at whatever else could be one."""

import re
from collections import Counter

from spdlib.datasets.divisions import Division, by_names
from spdlib.datasets.roles import SEEDED, numbers_in, parse, plain_role
from spdlib.images.files import some

MOST_FOLDS = 10
#: Up to this share of the images, a mark such as "blurry" is a note and no split.
FEW = 0.05


def find_split(
    divisions: list[Division], labels: dict[str, str], test_split: str | None
) -> tuple[dict[str, str], list[Division]]:
    """Train, val or test for each image that is used, and the divisions that said so.

    Tables come before folders, and folders before the files' names. If the user made no split,
    all the images are for training.
    """
    pooled = dict.fromkeys(labels, "train")
    if test_split == SEEDED:
        return pooled, []
    named = [division for division in divisions if division.roles(test_split)]
    names = [] if named else [by_names(labels)]
    named += [division for division in names if division.roles(test_split)]
    if test_split is not None and not named:
        raise ValueError(f"test_split={test_split} is no folder, table or value of labelled images")

    sources = [division for division in named if division.tables] or named[:1]
    roles: dict[str, str] = {}
    for division in reversed(sources):
        found = division.image_roles(test_split)
        if test_split is None:
            _refuse_rows_without_role(division, labels.keys() - found.keys())
        roles |= found
    if not sources or (test_split and "train" not in roles.values()):
        roles = pooled | roles  # at most the test images were named

    for division in named if test_split else divisions:
        _refuse_training_on_held_out(division, roles, labels, test_split)
    if not sources:
        for division in divisions + names:
            _refuse_possible_split(division, labels)
    return roles, sources


def _refuse_rows_without_role(division: Division, left_out: set[str]) -> None:
    """A folder beside train/ and test/ is just not used, but a cell such as "tset" is a mistake."""
    for column in division.columns:
        table = column.table
        for row, path, value in zip(table.rows, table.paths, column.values, strict=True):
            if path in left_out:
                raise ValueError(
                    f"{table.where(row)}: split must be train, val or test, got {value!r}. Or name "
                    f"the test images' value, as in test_split={column.heading}:VALUE"
                )


def _refuse_training_on_held_out(
    division: Division, roles: dict[str, str], labels: dict[str, str], test_split: str | None
) -> None:
    """No image is trained on while a division calls it test or val. A class may be "valid"."""
    names = division.roles(test_split)
    tested = next((name for name in names if names[name] == "test"), None)
    fold = numbers_in(tested) if test_split and tested and "train" in names.values() else []
    for name, paths in division.parts.items():
        if fold and numbers_in(name) not in ([], fold):
            continue  # One fold trains on the others' test images.
        role = names.get(name) or plain_role(name)
        if role == "test" or (role == "val" and not test_split and labels[paths[0]] != name):
            for path in (path for path in paths if roles.get(path) == "train"):
                advised = (tested or name) if role == "val" else name
                raise ValueError(
                    f"{path} would be trained on, but it is called {name} by {division.source}. "
                    f"{_advice(division, advised)}. Where two splits "
                    f"disagree, write HEADING:VALUE or LEVEL:FOLDER. If {name} is a class, or a "
                    "table lists only some of your images, set labels_from"
                )


def cuts_across(division: Division, labels: dict[str, str]) -> bool:
    """Whether two of its parts each hold several classes and share one, as a split's do."""
    rest = {labels[path] for path in labels.keys() - division.values().keys()}
    mixed = [held for held in [*division.held(labels).values(), rest] if len(held) > 1]
    return max(Counter(label for held in mixed for label in held).values(), default=0) > 1


def _refuse_possible_split(division: Division, labels: dict[str, str]) -> None:
    if _has_the_parts_of_a_split(division, len(labels)) and cuts_across(division, labels):
        classes = sorted({*labels.values()})
        counts = {name: len(paths) for name, paths in division.parts.items()}
        raise ValueError(
            f"{division.source} could be your split, across the classes {some(classes, 4)}, with "
            f"these numbers of images: {counts}. "
            + _advice(division, min(reversed(counts), key=counts.__getitem__))
        )


def _has_the_parts_of_a_split(division: Division, images: int) -> bool:
    """Up to three parts. More must be numbered and of one size, as folds are, or be named so."""
    names, sizes = division.parts.keys() - {""}, [*map(len, division.parts.values())]
    key = str(division.key).lower()
    if len(names) > MOST_FOLDS or division.is_batches:
        return False
    if re.search("split|fold", key) or any(parse(name)[0] for name in [key, *names]):
        return True
    if division.is_measured or sum(len(division.parts[name]) for name in names) <= FEW * images:
        return False
    are_folds = len({re.sub(r"\d", "", n) for n in names}) == 1 and max(sizes) <= 1.25 * min(sizes)
    return len(names) <= 3 or are_folds


def _advice(division: Division, name: str) -> str:
    example = f"{division.key}:{name}" if division.columns else name
    return (
        f"Name your test images, as in test_split={example}, or set test_split={SEEDED} to pool "
        "all the images and draw a split"
    )

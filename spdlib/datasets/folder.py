"""Read one folder per class, with or without folders for the splits above them."""

import re
from collections.abc import Container
from itertools import chain
from pathlib import Path

from spdlib.datasets.files import is_image, is_table, listing, normal, some, walk
from spdlib.datasets.index import Dataset, Sample, make_split
from spdlib.datasets.splits import hold_out

ROLES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
TEST_SHARE = 0.2
LAYOUTS = (
    "one folder per class, either directly or inside train/ and val/ or test/, "
    "or a CSV file with the columns file and label"
)


def assemble(
    name: str, root: Path, parts: dict[str, list[Sample]], classes: set[str], skipped: list[str]
) -> Dataset:
    """Score `test`, else `val`, else a seeded share of `train`. `parts` maps these to samples."""
    if "train" not in parts:
        raise ValueError(f"{root} has a {' and a '.join(parts)} split but no train split")
    scored = "test" if "test" in parts else "val"
    names = sorted(classes)
    train, test = (make_split(parts.get(role, []), names) for role in ("train", scored))
    val = make_split(parts["val"], names) if len(parts) == 3 else None
    protocol = f"the given train{', val' if val else ''} and {scored} splits"
    dataset = Dataset(
        name, root, names, train, test, protocol, skipped=skipped, val=val, labelled_by="folders"
    )
    if scored in parts:
        return dataset
    return hold_out(dataset, TEST_SHARE, "test", f"seeded {TEST_SHARE:.0%} of each class as test")


def split_folders(root: Path) -> dict[str, str]:
    """Map train, val and test to their folders. Empty if `root`'s folders are classes."""
    folders = listing(root)[0]
    named = [folder for folder in folders if folder.lower() in ROLES]
    # Among buses and cars, a folder of photographs called "train" is a class.
    is_class = len(named) == 1 and len(folders) > 1 and not listing(root / named[0])[0]
    roles: dict[str, str] = {}
    for folder in [] if is_class else named:
        other = roles.setdefault(ROLES[folder.lower()], folder)
        if other != folder:
            raise ValueError(f"{root} has both {other}/ and {folder}/; keep one of them")
    return roles


def read_folders(
    name: str,
    root: Path,
    splits: dict[str, list[str]] | None = None,
    only: Container[str] | None = None,
) -> Dataset:
    """Read class folders, or `only` some of them. Their own folders belong to the class too.

    `splits` maps train, val and test to their folders, where these have unusual names.
    """
    folders, files = listing(root)
    splits = splits or {role: [folder] for role, folder in split_folders(root).items()}
    skipped = [file for file in files if is_image(file) or is_table(file)]
    if splits:
        skipped += [f"{folder}/" for folder in folders if folder not in chain(*splits.values())]
    else:
        _refuse_misnamed_splits(root, folders)
        splits = {"train": [""]}
    parts: dict[str, list[Sample]] = {role: [] for role in splits}
    classes: set[str] = set()
    for role in splits:
        for split in splits[role]:
            prefix = f"{split}/" if split else ""
            class_folders, loose = listing(root / split)
            if not class_folders:
                raise FileNotFoundError(f"{root / split} has no class folders; expected {LAYOUTS}")
            skipped += [prefix + file for file in loose if split and is_image(file)]
            for folder in (f for f in class_folders if only is None or f in only):
                label = normal(folder)
                classes.add(label)
                paths = list(walk(root, prefix + folder))
                parts[role] += [(path, label) for path in paths if is_image(path)]
                skipped += [path for path in paths if not is_image(path)]
    return assemble(name, root, parts, classes, sorted(skipped))


def _refuse_misnamed_splits(root: Path, folders: list[str]) -> None:
    """seg_train/ and seg_test/, full of class folders, must not be learnt as two classes."""
    suspects = [
        folder
        for folder in folders
        if ROLES.keys() & re.split(r"[^a-z]+|set", folder.lower()) and listing(root / folder)[0]
    ]
    if len(suspects) > 1:
        raise ValueError(
            f"{some(suspects)} in {root} look like splits; name them train and val or test"
        )

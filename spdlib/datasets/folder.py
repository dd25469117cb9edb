"""Read the plain layout <split>/<class>/, and make a dataset of labelled images."""

from collections.abc import Container, Iterable
from pathlib import Path

from spdlib.datasets.index import Dataset, make_split
from spdlib.datasets.roles import roles_of
from spdlib.images.files import is_image, listing, normal, scan


def split_folders(root: Path) -> dict[str, str]:
    """Map train, val and test to the folders directly in `root`. Empty if there is no split."""
    folders: dict[str, str] = {}
    for folder, role in sorted(roles_of(listing(root)[0]).items()):
        if (other := folders.setdefault(role, folder)) != folder:
            raise ValueError(
                f"{root} has both {other}/ and {folder}/; keep one of them, or set test_split to "
                "the folder that is to be scored"
            )
    return folders


def read_folders(
    root: Path, splits: dict[str, list[str]] | None = None, only: Container[str] | None = None
) -> Dataset:
    """Read the known layout <split>/<class>/, or `only` some of its classes.

    `splits` maps train, val and test to their folders, where these have unusual names.
    """
    splits = splits or {role: [folder] for role, folder in split_folders(root).items()}
    parts: dict[str, list[tuple[str, str]]] = {role: [] for role in splits}
    classes, skipped = set(), []
    roles = {split: role for role in splits for split in splits[role]}
    folders, files = listing(root)
    skipped += [f"{name}/" for name in folders if name not in roles] + [*filter(is_image, files)]
    for split, role in roles.items():
        class_folders, loose = listing(root / split)
        if not class_folders:
            raise FileNotFoundError(f"{root / split} has no class folders")
        skipped += [f"{split}/{file}" for file in loose]
        for folder in (folder for folder in class_folders if only is None or folder in only):
            contents = scan(root, f"{split}/{folder}/")
            classes.add(normal(folder))
            parts[role] += [(path, normal(folder)) for path in contents.images]
            skipped += contents.others + contents.hidden
    return assemble(root, parts, classes, "folders", skipped)


def assemble(
    root: Path,
    parts: dict[str, list[tuple[str, str]]],
    classes: Iterable[str],
    labelled_by: str,
    skipped: Iterable[str],
) -> Dataset:
    """Make a dataset of the samples for train, val and test. A lone val is the test split."""
    if "train" not in parts:
        raise ValueError(
            f"{root} has a {' and a '.join(parts)} split but no train split. To train on all the "
            "other images, set test_split to the name that marks the test images"
        )
    names = sorted(classes)
    scored = "test" if "test" in parts else "val"
    train, test = (make_split(parts.get(role, []), names) for role in ("train", scored))
    val = make_split(parts["val"], names) if len(parts) == 3 else None
    protocol = f"the given train{', val' if val else ''} and {scored} splits"
    return Dataset(
        "folder", root, names, train, test, protocol, False, sorted(skipped), val, labelled_by
    )

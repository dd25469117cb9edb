"""Read labels and splits from the folders that images lie in.

A level is a depth in the tree: in train/cat/1.jpg, level 1 is train and level 2 is cat.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from pathlib import Path

from spdlib.datasets.files import is_image, listing, normal, scan, some
from spdlib.datasets.index import Dataset, make_split
from spdlib.datasets.roles import SEEDED, plain_role, roles_of

Folders = tuple[str, ...]  # the names of the folders above an image


class Tree:
    """The folders of some images, and the levels at which their split and their classes lie.

    The split is at the first level whose folders are named as one. Unless it is given, the
    classes' level is the first other one at which the training images part ways. 0 means none.
    """

    def __init__(
        self, root: Path, images: list[str], class_level: int | None, test_split: str | None
    ) -> None:
        self.root, self.is_settled, self.test_split = root, bool(class_level), test_split
        self.folders = {path: tuple(normal(path).split("/")[:-1]) for path in images}
        distinct = set(self.folders.values())
        levels = range(1, max(map(len, distinct), default=0) + 1)

        is_folder = any(test_split in names for names in distinct)
        splits = (
            (level, roles_of(_names_at(level, distinct), test_split if is_folder else None))
            for level in levels
            if level != class_level
        )
        self.split_level, self.roles = next((split for split in splits if split[1]), (0, {}))
        training = {names for names in distinct if self._role(names) == "train"} or distinct
        branching = (n for n in levels if n != self.split_level and len(_names_at(n, training)) > 1)
        self.class_level = class_level or next(branching, 0)

    def _role(self, names: Folders) -> str | None:
        is_split = 0 < self.split_level <= len(names)
        return self.roles.get(names[self.split_level - 1]) if is_split else None

    def image_roles(self) -> dict[str, str]:
        """Train, val or test, for each image that lies in one of the split's folders."""
        if self.split_level == 1 and self.test_split is None:
            split_folders(self.root)  # refuses two folders of one role
        return {path: role for path, names in self.folders.items() if (role := self._role(names))}

    def labels(self) -> dict[str, str]:
        """The class of each image that lies in a class folder."""
        level = self.class_level
        return {path: f[level - 1] for path, f in self.folders.items() if 0 < level <= len(f)}

    def check_classes(self) -> None:
        """Stop if a part of the split has no classes, or if the classes could lie deeper."""
        level = self.class_level
        folders = {names for names in self.folders.values() if len(names) >= level}
        bare = sorted(self.roles.keys() - _names_at(self.split_level, folders))
        if bare and self.test_split != SEEDED:
            raise ValueError(
                f"{self.root / bare[0]} has no class folders. Sort it into classes, or set "
                f"test_split to another folder, or to {SEEDED} to split the images that have labels"
            )
        if self.split_level and self.test_split != SEEDED:
            folders = {names for names in folders if self._role(names)}
        classes = sorted(_names_at(level, folders))
        for deeper in range(level + 1, max(map(len, folders), default=0) + 1):
            inner = _rival_classes(folders, level, deeper)
            if inner and deeper != self.split_level and not self.is_settled:
                raise ValueError(
                    f"the classes in {self.root} are ambiguous: they could be {some(classes)} "
                    f"(set labels_from={level}), or the folders inside, such as {some(inner)} "
                    f"(set labels_from={deeper}). If a folder holds your test images, set "
                    "test_split to its name"
                )


def _names_at(level: int, folders: Iterable[Folders]) -> set[str]:
    return {names[level - 1] for names in folders if 0 < level <= len(names)}


def _rival_classes(folders: set[Folders], level: int, deeper: int) -> list[str]:
    """Folders at a deeper level that recur as classes do: siteA/{cat,dog} beside siteB/cat."""
    inside: dict[str, set[str]] = defaultdict(set)
    for names in folders:
        inside[names[level - 1]] |= {name.casefold() for name in names[deeper - 1 : deeper]}
    uses = Counter(name for owner in inside for name in {owner.casefold(), *inside[owner]})
    for owner, inner in sorted(inside.items()):
        if len(inner) > 1 and (plain_role(owner) or any(uses[name] > 1 for name in inner)):
            return sorted(inner)
    return []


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

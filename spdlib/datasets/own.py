"""Read a user's own images, and account for every file.

`labels.py` finds each image's class, and `given_split.py` its part of the user's split. Where two
readings remain, both raise an error that names `labels_from` or `test_split`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from spdlib.datasets import folder, given_split, labels
from spdlib.datasets.files import Contents, hidden_images, is_image, listing, normal, scan, some
from spdlib.datasets.index import Dataset, Sample
from spdlib.datasets.lookup import Lookup
from spdlib.datasets.roles import plain_role
from spdlib.datasets.sheets import is_table
from spdlib.datasets.table import Table, read_tables

LAYOUTS = (
    "one folder per class, either directly or inside train/ and val/ or test/, "
    "or a table (CSV or .xlsx) with the columns file and label"
)
# Files such as README and notes.txt at the top of the folder, which need no warning.
DOCUMENT = re.compile(r"[^/.]*(\.(txt|md|rtf|docx?|pdf|html?))?", re.IGNORECASE)


def read_own(source: Path, labels_from: str | int | None, test_split: str | None) -> Dataset:
    """Read a folder or a table. If the user made no split, `test` is left empty."""
    is_file = source.is_file() and is_table(source.name)
    if not (is_file or source.is_dir()):
        raise FileNotFoundError(f"data_root {source} is no folder or table; expected {LAYOUTS}")
    root = source.parent if is_file else _unwrap(source)
    contents = scan(root)
    tables = _tables(root, contents, source.name if is_file else None)
    class_level = labels_from if isinstance(labels_from, int) else None
    tree = folder.Tree(root, contents.images, class_level, test_split)

    by_folders = {} if is_file else tree.labels()
    labelled = [] if class_level else labels.find_label_columns(tables, labels_from, by_folders)
    if labelled:
        names, labelled_by = labels.labels_from_tables(labelled, test_split)
        if labels_from is None and not is_file:
            labels.refuse_contradiction(names, labelled_by)
    elif by_folders:
        tree.check_classes()
        names, labelled_by = by_folders, f"the folders at level {tree.class_level}"
    else:
        raise _no_labels(root, contents)

    split = given_split.find_split(root, names, tables, class_level, test_split)
    parts: dict[str, list[Sample]] = defaultdict(list)
    for path in (path for path in names if path in split.roles):
        parts[split.roles[path]].append((path, names[path]))
    classes = {names[path] for path in split.roles}

    # What is left over may have been meant to give the labels or the split.
    used = {*split.roles, *(table.file for table in labelled + split.tables)}
    lists = {table.file for table in tables}
    files = [path for path in contents.others if path in lists or not DOCUMENT.fullmatch(path)]
    if not labelled:
        classes |= _empty_classes(contents.empty, list(split.roles), tree.class_level)
        labels.check_spelling(dict.fromkeys(sorted(classes), f"a folder in {root}"))
        if not class_level:
            labels.refuse_passing_over(root, files, classes)
    if test_split is None and not split.source and not is_file:
        given_split.refuse_unread_lists(root, [path for path in files if path not in lists])
        repeats_folders = labelled and all(names[path] in path.split("/") for path in names)
        if repeats_folders and labels_from is None:
            folder.Tree(root, list(names), None, None).check_classes()

    skipped = contents.hidden + split.doubts + _unused(contents.images + files, used)
    dataset = folder.assemble(root, dict(parts), classes, labelled_by, skipped)
    return replace(dataset, protocol=f"{dataset.protocol}, from {split.source}")


def _unwrap(root: Path) -> Path:
    """Unpacking an archive often wraps the data in one more folder."""
    folders, files = listing(root)
    has_data = any(is_image(file) or is_table(file) for file in files) or hidden_images(root)
    if len(folders) != 1 or plain_role(folders[0]) or has_data:
        return root
    inner_folders, inner_files = listing(root / folders[0])
    return _unwrap(root / folders[0]) if inner_folders or any(map(is_table, inner_files)) else root


def _tables(root: Path, contents: Contents, only: str | None) -> list[Table]:
    """The tables that list images. A file named after an image is about that one image."""

    def stem(path: str) -> str:
        return path.rpartition("/")[2].rpartition(".")[0]

    lookup, stems = Lookup(root, contents.images), set(map(stem, contents.images))
    files = [path for path in contents.others if is_table(path) and stem(path) not in stems]
    return [table for file in ([only] if only else files) for table in read_tables(file, lookup)]


def _no_labels(root: Path, contents: Contents) -> ValueError:
    found = ""
    if folders := sorted({path.rpartition("/")[0] or "." for path in contents.images}):
        found += f" At least two classes are needed, and the images lie in {some(folders)}."
    if tables := [path for path in contents.others if is_table(path)]:
        found += f" {some(tables)} lists no images with labels."
    if contents.hidden:
        found += f" Not used: {some(contents.hidden)}."
    return ValueError(f"{root} has no class folders.{found} Expected {LAYOUTS}")


def _empty_classes(empty: list[str], images: list[str], level: int) -> set[str]:
    """The names of the empty folders that lie beside class folders."""
    parents = {tuple(path.split("/")[: level - 1]) for path in images}
    folders = (path.split("/")[:-1] for path in empty)
    return {normal(names[-1]) for names in folders if tuple(names[:-1]) in parents}


def _unused(files: list[str], used: set[str]) -> list[str]:
    """The files that aren't used. A folder of which nothing is used stands for its files."""

    def folders_above(path: str) -> list[str]:
        return list(accumulate(f"{name}/" for name in path.split("/")[:-1]))

    in_use = {name for path in used for name in folders_above(path)}
    groups = defaultdict(list)
    for path in (path for path in files if path not in used):
        groups[next((f for f in folders_above(path) if f not in in_use), path)].append(path)
    return [
        f"{name} ({len(paths):,} files)" if paths[1:] else paths[0]
        for name, paths in groups.items()
    ]

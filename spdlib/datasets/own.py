"""Read a user's own images, and account for every file.

Each column, each level of folders, the tables and the files' names divide the images into parts
(`divisions.py`). The labels are the column headed "label", or else the only division that could be
classes (`labels.py`), and the split is the division whose parts are named as one
(`given_split.py`). If another division could be the labels, or could be the split when none is
named, the run stops and asks for `labels_from` or `test_split`.
"""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from spdlib.datasets.divisions import by_columns, by_folders, by_tables
from spdlib.datasets.folder import assemble, split_folders
from spdlib.datasets.given_split import cuts_across, find_split
from spdlib.datasets.index import Dataset, Sample
from spdlib.datasets.labels import check_spelling, find_labels, folder_labels, table_labels
from spdlib.datasets.lookup import Lookup
from spdlib.datasets.roles import SEEDED, plain_role
from spdlib.datasets.sheets import is_table
from spdlib.datasets.table import read_tables
from spdlib.datasets.unread import refuse_unread_labels, refuse_unread_split
from spdlib.images.files import (
    Contents,
    hidden_images,
    is_image,
    listing,
    normal,
    scan,
    some,
    stem,
)

LAYOUTS = (
    "one folder per class, either directly or inside train/ and val/ or test/, "
    "or a table (CSV or .xlsx) with the columns file and label"
)
# Files such as README and notes.txt at the top of the folder, which need no warning.
DOCUMENT = re.compile(r"[^/.]*(\.(txt|md|rtf|docx?|pdf|html?))?", re.IGNORECASE)
# Files that list images, and give them neither labels nor a split.
NO_DATA = re.compile(r"(readme|licen[cs]es?)(\..*)?|sample.?submission.*", re.IGNORECASE)
#: So many files may share an image's name by chance, as split.csv does with its plot, split.png.
MOST_NAMESAKES = 10


def read_own(source: Path, labels_from: str | int | None, test_split: str | None) -> Dataset:
    """Read a folder or a table. If the user made no split, `test` is left empty."""
    is_file = source.is_file() and is_table(source.name)
    if not (is_file or source.is_dir()):
        raise FileNotFoundError(f"data_root {source} is no folder or table; expected {LAYOUTS}")
    root = source.parent if is_file else _unwrap(source)
    contents = scan(root)
    files = [source.name] if is_file else _data_files(contents)
    if isinstance(labels_from, int) and test_split == SEEDED:
        files = []  # the parameters leave nothing for them to say
    lookup = Lookup(root, contents.images)
    tables = [table for file in files if is_table(file) for table in read_tables(file, lookup)]
    lists = {table.file for table in tables}

    columns, levels = by_columns(tables), [] if is_file else by_folders(contents.images)
    chosen = find_labels(tables, columns, levels, labels_from, test_split)
    if chosen is None:
        raise _no_labels(root, contents)
    if chosen.columns:
        labels, taken = table_labels(chosen, test_split), {c.heading for c in chosen.columns}
    else:
        labels = folder_labels(chosen, contents.images, levels, test_split)
        if labels_from is None:
            refuse_unread_labels(root, files, chosen, contents.images)
        taken = set()  # a folder that we only took for a class may yet be called test

    others = [*(c for c in columns if c.repeats), by_tables(tables, labels), *by_folders(labels)]
    others = [d.beside(labels) for d in others if d.key != labels_from and d.key not in taken]
    roles, sources = find_split(others, labels, test_split)
    pooled = []
    if test_split is None and not sources:
        refuse_unread_split(root, [file for file in files if file not in lists], contents.images)
        pooled = [d for d in others if not d.is_measured and cuts_across(d, labels)]
    if test_split is None and any(division.key == 1 for division in sources):
        split_folders(root)  # refuses two folders of one role

    parts: dict[str, list[Sample]] = defaultdict(list)
    for path in (path for path in labels if path in roles):
        parts[roles[path]].append((path, labels[path]))
    classes = {labels[path] for path in roles}
    if isinstance(chosen.key, int):
        classes |= _empty_classes(contents.empty, list(roles), chosen.key)
        check_spelling(dict.fromkeys(sorted(classes), f"a folder in {root}"))
    used = {*roles, *(table.file for division in [chosen, *sources] for table in division.tables)}
    named = [path for path in contents.others if path in lists or not DOCUMENT.fullmatch(path)]
    skipped = contents.hidden + _unused(contents.images + named, used)
    skipped += [f"{division.source} (as a split)" for division in pooled]
    dataset = assemble(root, dict(parts), classes, chosen.source, skipped)
    origin = " and ".join(division.source for division in sources)
    return replace(dataset, protocol=f"{dataset.protocol}, from {origin}")


def _data_files(contents: Contents) -> list[str]:
    """The files that may give labels or a split, so not those that each describe one image."""
    files = [path for path in contents.others if not NO_DATA.fullmatch(stem(path))]
    stems = set(map(stem, contents.images))
    general = [path for path in files if stem(path) not in stems]
    return general if len(files) - len(general) > MOST_NAMESAKES else files


def _unwrap(root: Path) -> Path:
    """Unpacking an archive often wraps the data in one more folder."""
    folders, files = listing(root)
    has_data = any(is_image(file) or is_table(file) for file in files) or hidden_images(root)
    if len(folders) != 1 or plain_role(folders[0]) or has_data:
        return root
    inner_folders, inner_files = listing(root / folders[0])
    return _unwrap(root / folders[0]) if inner_folders or any(map(is_table, inner_files)) else root


def _no_labels(root: Path, contents: Contents) -> ValueError:
    found = ""
    if folders := sorted({path.rpartition("/")[0] or "." for path in contents.images}):
        found += f" At least two classes must be trained on. The images lie in {some(folders)}."
    if tables := [path for path in contents.others if is_table(path)]:
        found += f" {some(tables)} lists no images with labels that repeat."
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

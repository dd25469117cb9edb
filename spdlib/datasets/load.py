"""Load any dataset by its name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spdlib.datasets.catalog import OFFICIAL, PROTOCOLS, official_counts, record_of
from spdlib.datasets.demo import write_demo
from spdlib.datasets.files import is_image, is_table, listing
from spdlib.datasets.folder import LAYOUTS, read_folders, split_folders
from spdlib.datasets.index import Dataset
from spdlib.datasets.locate import has_official_layout, locate
from spdlib.datasets.splits import hold_out, select_classes
from spdlib.datasets.table import has_header, read_tables


def load_dataset(
    name: str,
    data_root: str | Path | None = None,
    *,
    classes: Sequence[str] | None = None,
    protocol: str | None = None,
    val_fraction: float | None = None,
) -> Dataset:
    """Read a dataset's index. Missing data raises FileNotFoundError.

    `data_root` is the dataset's folder or one above it, by default data/. `classes` keeps the
    named classes. `protocol` is "official" (the default) or "paper", for the split sizes that the
    papers state. With `val_fraction`, `test` is that seeded share of the training images.
    """
    _check_arguments(name, classes, protocol, val_fraction)
    if name == "folder" and data_root is None:
        raise ValueError(f"dataset 'folder' needs data_root: {LAYOUTS}")
    root = Path(data_root or "data").expanduser().resolve()
    if name == "demo":
        dataset = _load_demo(root)
    elif name == "folder":
        dataset = _load_own(root)
    else:
        dataset = _load_official(name, root, paper=protocol == "paper")
    if classes is not None:
        dataset = select_classes(dataset, classes)
    if name in OFFICIAL:
        full = official_counts(name)
        if len(dataset.classes) > full.classes:
            raise ValueError(
                f"{dataset.root} has {len(dataset.classes)} classes, but {name!r} has "
                f"{full.classes}; expected {OFFICIAL[name].layout}"
            )
        # Not exactly the total: ImageNet100's class lists differ by 3% in size.
        few = len(dataset.train) + len(dataset.test) < 0.95 * (full.train + full.test)
        dataset = replace(dataset, is_sample=few or len(dataset.classes) < full.classes)
    if val_fraction is not None:
        words = f"{dataset.protocol}; scored on a seeded {100 * val_fraction:g}% of train"
        dataset = hold_out(dataset, val_fraction, "validation", words)
    return dataset


def _check_arguments(name: str, classes: object, protocol: object, val_fraction: object) -> None:
    record_of(name)
    if protocol is not None and protocol not in PROTOCOLS:
        raise ValueError(f"protocol must be one of {PROTOCOLS}, got {protocol!r}")
    if val_fraction is not None and not (isinstance(val_fraction, float) and 0 < val_fraction < 1):
        raise ValueError(f"val_fraction must be a number between 0 and 1, got {val_fraction!r}")
    if classes is not None and not (
        isinstance(classes, list | tuple)
        and all(isinstance(item, str) for item in classes)
        and len(set(classes)) > 1
    ):
        raise ValueError(f"classes must be a list of two or more class names, got {classes!r}")


def _load_demo(root: Path) -> Dataset:
    if not (root.name == "demo" and (root / "train").is_dir()):
        root = root / "demo"
    if not (root / "train").is_dir():
        write_demo(root)
    return replace(read_folders("demo", root), protocol="patches from disjoint regions")


def _load_official(name: str, data_root: Path, paper: bool) -> Dataset:
    record, root = OFFICIAL[name], locate(name, data_root)
    if record.read is None or not has_official_layout(name, root):
        dataset = read_folders(name, root)
        return record.mend_plain(dataset) if record.mend_plain else dataset
    try:
        dataset = replace(record.read(root), name=name)
    except FileNotFoundError as error:
        layout = record.layout
        raise FileNotFoundError(f"{name!r} is incomplete: {error}. It needs {layout}") from None
    except (ValueError, LookupError) as error:
        raise ValueError(
            f"the lists of {name!r} in {root} are damaged or of another edition: {error!r}"
        ) from error
    return record.paper_split(dataset) if paper and record.paper_split else dataset


def _load_own(root: Path) -> Dataset:
    if root.is_file() and is_table(root.name):
        return read_tables([root])
    if not root.is_dir():
        raise FileNotFoundError(f"data_root {root} is no folder or CSV file; expected {LAYOUTS}")
    folders, files = listing(root)
    tables = [root / file for file in files if is_table(file)]
    # Where folders could be the classes, a table counts only if its header says it has labels.
    labelled = [table for table in tables if has_header(table)]
    if labelled:
        return read_tables(labelled)
    # Unpacking an archive often wraps the data in one more folder.
    if len(folders) == 1 and not any(map(is_image, files)):
        inner_folders, inner_files = listing(root / folders[0])
        if (inner_folders or any(map(is_table, inner_files))) and not split_folders(root):
            return _load_own(root / folders[0])
    if tables and len(folders) < 2 and not split_folders(root):
        return read_tables(tables)
    return read_folders("folder", root)

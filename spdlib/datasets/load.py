"""Load any dataset by its name."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spdlib.datasets.catalog import OFFICIAL, PROTOCOLS, official_counts, record_of
from spdlib.datasets.demo import write_demo
from spdlib.datasets.folder import read_folders
from spdlib.datasets.index import Dataset
from spdlib.datasets.locate import has_official_layout, locate
from spdlib.datasets.own import LAYOUTS, read_own
from spdlib.datasets.splits import hold_out, select_classes
from spdlib.datasets.survey import Receiver, any_decoded_anew, survey
from spdlib.images.depth import find_decoding, least_ranges
from spdlib.images.files import normal

TEST_SHARE = 0.2


def load_dataset(
    name: str,
    data_root: str | Path | None = None,
    *,
    classes: Sequence[str] | None = None,
    protocol: str | None = None,
    val_fraction: float | None = None,
    labels_from: str | int | None = None,
    test_split: str | int | None = None,
    groups_from: str | int | None = None,
    exclude: str | Sequence[str] | None = None,
    on_decoded: Receiver | None = None,
) -> Dataset:
    """Read a dataset's index. Missing data raises FileNotFoundError.

    `data_root` is the dataset's folder or one above it, by default data/. `classes` keeps the
    named classes. `protocol` is "official" (the default) or "paper", for the split sizes that the
    papers state. With `val_fraction`, `test` is that seeded share of the training images.

    The last two settle how a "folder" is read, where an error asks for them. `labels_from` is a
    column's heading, or the level of the class folders (1 for the top ones). `test_split` is the
    folder, table or value that marks the test images, "heading:value", or "seeded" to pool all
    the images and draw a split.
    """
    _check_arguments(name, classes, protocol, val_fraction)
    if name == "folder" and data_root is None:
        raise ValueError(f"dataset 'folder' needs data_root: {LAYOUTS}")
    if name != "folder" and (labels_from, test_split) != (None, None):
        raise ValueError(f"labels_from and test_split are for the dataset 'folder', not {name!r}")
    root = Path(data_root or "data").expanduser().resolve()
    if name == "demo":
        dataset = _load_demo(root)
    elif name == "folder":
        dataset = _load_own(root, labels_from, test_split, on_decoded)
    else:
        dataset = _load_official(name, root, paper=protocol == "paper")
    if classes is not None:
        dataset = select_classes(dataset, classes)
    if name == "folder":
        dataset = _with_decoding(dataset)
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
        if not dataset.is_huge:
            survey(dataset.root, dataset.train.paths, on_decoded)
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
    return replace(read_folders(root), name="demo", protocol="patches from disjoint regions")


def _load_official(name: str, data_root: Path, paper: bool) -> Dataset:
    record, root = OFFICIAL[name], locate(name, data_root)
    if record.read is None or not has_official_layout(name, root):
        dataset = replace(read_folders(root), name=name)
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


def _load_own(
    root: Path,
    labels_from: str | int | None,
    test_split: str | int | None,
    on_decoded: Receiver | None,
) -> Dataset:
    if labels_from is not None:
        labels_from = normal(str(labels_from))
        labels_from = int(labels_from) if re.fullmatch(r"[1-9]\d?", labels_from) else labels_from
    dataset = read_own(root, labels_from, None if test_split is None else normal(str(test_split)))
    survey(dataset.root, dataset.images.paths, on_decoded)
    if not dataset.test:
        words = f"seeded {TEST_SHARE:.0%} of each class as test"
        dataset = hold_out(dataset, TEST_SHARE, "test", words)
    return dataset


def _with_decoding(dataset: Dataset) -> Dataset:
    """Note how a user's images are to be decoded. The training images alone set the levels."""
    findings = survey(dataset.root, dataset.images.paths)
    spans = [found.span for found in findings[: len(dataset.train)] if found.span]
    anew = any_decoded_anew(dataset.root, (dataset.train + dataset.test).paths)
    least = least_ranges(found.span for found in findings)
    return replace(dataset, decoding=find_decoding(spans), decoded_anew=anew, least_ranges=least)

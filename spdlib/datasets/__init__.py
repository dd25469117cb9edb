"""Each dataset as lists of files and labels. docs/datasets.md has the layouts and protocols.

`load_dataset` is the way in. `catalog` has one record for each dataset, `official` reads the
published layouts, and `own` reads a user's. `checks` finds what would spoil a run. Nothing
here imports torch.
"""

from spdlib.datasets.catalog import DATASETS, OFFICIAL, official_counts
from spdlib.datasets.checks import check_images, missing_files
from spdlib.datasets.copies import image_groups, near_copy_groups
from spdlib.datasets.folder import split_folders
from spdlib.datasets.images import LabelledImages
from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.load import load_dataset
from spdlib.datasets.locate import recognise
from spdlib.datasets.record import Counts

__all__ = [
    "DATASETS",
    "OFFICIAL",
    "Counts",
    "Dataset",
    "LabelledImages",
    "Split",
    "check_images",
    "image_groups",
    "load_dataset",
    "missing_files",
    "near_copy_groups",
    "official_counts",
    "recognise",
    "split_folders",
]

"""Each dataset as lists of files and labels. docs/datasets.md has the layouts and protocols.

`load_dataset` is the way in. `catalog` has one record for each dataset, `official` reads the
published layouts, and `own` reads a user's. `checks` finds what would spoil a run. Nothing
here imports torch.
"""

from spdlib.datasets.catalog import DATASETS, OFFICIAL, official_counts
from spdlib.datasets.checks import check_images, missing_files
from spdlib.datasets.copies import near_copy_groups
from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.load import load_dataset
from spdlib.datasets.locate import recognise

__all__ = [
    "DATASETS",
    "OFFICIAL",
    "Dataset",
    "Split",
    "check_images",
    "load_dataset",
    "missing_files",
    "near_copy_groups",
    "official_counts",
    "recognise",
]

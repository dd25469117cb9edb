"""Each dataset as lists of files and labels. docs/datasets.md has the layouts and protocols.

`load_dataset` is the way in. `catalog` has an entry for each dataset, and `official` reads the
published layouts. A user's `tables` and folders become `columns`, among which the `reader` chooses.
`survey` decodes each image once, for the `checks` and for the `copies` that `splits` keep
together. Nothing here imports torch.
"""

from spdlib.datasets.catalog import DATASETS, OFFICIAL, Counts, official_counts
from spdlib.datasets.checks import check_images, missing_files
from spdlib.datasets.images import LabelledImages
from spdlib.datasets.index import Dataset, Split
from spdlib.datasets.load import load_dataset, read_labelled, recognise
from spdlib.datasets.official import split_folders
from spdlib.datasets.splits import image_groups, near_copy_groups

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
    "read_labelled",
    "recognise",
    "split_folders",
]

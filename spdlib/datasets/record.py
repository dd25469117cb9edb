"""The fields that describe a dataset. `catalog.py` fills them in, once for each dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spdlib.datasets.index import Dataset


class Counts(NamedTuple):
    classes: int
    train: int
    test: int


class Source(NamedTuple):
    """A file to download. Checksums read "algorithm:digest", and any one of them will do."""

    url: str
    checksums: tuple[str, ...] = ()
    gigabytes: float = 0
    into: str = ""  # where it goes inside the dataset's folder


@dataclass(frozen=True)
class Record:
    """All that is known of a dataset without its files."""

    label: str  # its name in tables and figures
    image_size: int = 448

    # The remaining fields are for published datasets.
    counts: Counts | None = None
    #: Reads the official layout. Without a reader, the dataset is in train/ and val/ folders.
    read: Callable[[Path], Dataset] | None = None
    #: The official layout in words, for error messages.
    layout: str = "train/<class>/ and test/<class>/"
    #: Paths that identify the official layout. "a|b" means either of the two.
    markers: tuple[str, ...] = ()
    #: For markers whose names are too common to go by, a pattern for the file's first bytes.
    openings: dict[str, bytes] = field(default_factory=dict)
    #: A pattern for other names of its folder, in lower case and without punctuation.
    folder: str = ""
    #: Repairs a copy that was read from train/ and val/ folders.
    mend_plain: Callable[[Dataset], Dataset] | None = None
    #: The sizes that the papers state, where they differ, and the function that draws that split.
    paper_counts: Counts | None = None
    paper_split: Callable[[Dataset], Dataset] | None = None
    sources: tuple[Source, ...] = ()
    #: What to do where downloading needs an account. {folder} stands for the dataset's folder.
    instructions: str = ""

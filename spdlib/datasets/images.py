"""A split's images, decoded one at a time."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spdlib.datasets.index import Split
from spdlib.images.decode import open_image
from spdlib.images.depth import Decoding

__all__ = ["LabelledImages", "open_image"]


class LabelledImages:
    """A split for torch's DataLoader: item i is (transform(image i), label i).

    The paths are packed into one buffer. Reading a list of strings writes to their reference
    counts, so each forked worker would end up with its own copy of the list.
    """

    def __init__(
        self,
        root: Path,
        split: Split,
        transform: Callable[[Image.Image], Any],
        *,
        min_side: int | None = None,
        decoding: Decoding | None = None,
    ) -> None:
        encoded = [os.fsencode(path) for path in split.paths]
        self.root, self.transform = root, transform
        self.min_side, self.decoding = min_side, decoding
        self.packed = b"".join(encoded)
        self.offsets = np.cumsum([0, *map(len, encoded)])
        self.labels = np.array(split.labels, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        index = range(len(self))[index]
        return self.root / os.fsdecode(self.packed[self.offsets[index] : self.offsets[index + 1]])

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = open_image(self.path(index), self.min_side, self.decoding)
        return self.transform(image), int(self.labels[index])

"""Keep what the network will see of each image while the checks have it decoded.

Decoding a large file takes about as long as a small backbone's pass, so it should happen once.
"""

import math
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from spdlib.images.decode import would_read_the_same
from spdlib.images.depth import Decoding, Span, black_and_white, find_decoding
from spdlib.images.picture import Picture
from spdlib.images.views import probe_min_side, view_for_scoring

#: The share of the free disk that the views may take. Images past it are decoded again.
DISK_SHARE = 0.25


class KeptViews:
    """The test views of a probe at `image_size`, by the hashes of their files.

    They lie in a file without a name in `folder`, which is gone however the process ends.
    """

    def __init__(self, dataset: str, image_size: int, folder: Path) -> None:
        self.dataset, self.folder, self.shape = dataset, folder, (image_size, image_size, 3)
        self._lock = Lock()
        self._file: IO[bytes] | None = None
        self._room = 0.0
        #: Each view's offset, and for over 8 bits its kind of value and its black and white.
        self._places: dict[str, tuple[int, str | None, list[float] | None]] = {}
        self._extremes: dict[str, Span] = {}

    def keep(self, path: Path, content: str, picture: Picture) -> None:
        """Store a picture's view. This is an `on_decoded` for the checks of a dataset."""
        size = self.shape[0]
        if not would_read_the_same(path, probe_min_side(size), picture):
            return
        with suppress(OSError):  # A view that can't be written is decoded again.
            if not self._has_room():
                return
            kind = picture.span.kind if picture.span else None
            levels = self._likely_levels(picture.span) if picture.span else None
            pixels = view_for_scoring(picture, levels, self.dataset, size)
            view = pixels.permute(1, 2, 0).contiguous().numpy()
            with self._lock:
                assert self._file
                offset = self._file.tell()
                if self._file.write(view.data) == view.size:
                    self._places[content] = offset, kind, levels

    def get(self, content: str, decoding: Decoding | None) -> Tensor | None:
        """The view as bytes (size, size, 3), if it is here and has the levels of `decoding`."""
        if self._file is None or content not in self._places:
            return None
        offset, kind, levels = self._places[content]
        if kind and levels != black_and_white(kind, decoding):
            return None
        # Forked loader workers share the file's position, which a map doesn't depend on.
        mapped = np.memmap(self._file, np.uint8, "r", offset, self.shape)
        return torch.from_numpy(np.array(mapped))

    def discard(self) -> None:
        """Free the disk."""
        if self._file:
            self._file.close()
        self._file, self._places = None, {}

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file can't be sent to a spawned loader worker, which gets no views."""
        return KeptViews, (self.dataset, self.shape[0], self.folder)

    def __del__(self) -> None:
        self.discard()

    def _has_room(self) -> bool:
        with self._lock:
            if self._file is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._room = DISK_SHARE * shutil.disk_usage(self.folder).free
                self._file = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
            self._room -= math.prod(self.shape)
            return self._room >= 0

    def _likely_levels(self, span: Span) -> list[float]:
        """The levels of the images so far. A camera's depth shows within the first few."""
        with self._lock:
            kind, low, high = self._extremes.get(span.kind, span)
            self._extremes[kind] = Span(kind, min(low, span.low), max(high, span.high))
            return black_and_white(kind, find_decoding(self._extremes.values()))

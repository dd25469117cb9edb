"""Decode each image once, and keep what the checks and the splits need to know of it.

That is remembered by the image's content. Where decoding took long, it is also kept in the user's
cache folder, because every run is a process of its own.
"""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from spdlib.images.decode import naming_errors, read_picture
from spdlib.images.depth import Span
from spdlib.images.picture import Picture
from spdlib.store import replacing

SIDE = 24  # of a thumbnail
LARGE_JPEG = 250_000  # bytes
WORTH_SAVING = 2.0  # seconds of decoding
CACHE_NAME = "survey-3.npy"  # raise the number when an inspection changes its meaning

#: Takes a file, its hash and its picture. Several threads may call it at once.
Receiver = Callable[[Path, str, Picture], None]


class Inspection(NamedTuple):
    thumbnail: bytes = b""  # SIDE × SIDE pixels of RGB; empty if there is a problem
    span: Span | None = None  # for more than 8 bits
    is_stack: bool = False
    problem: str | None = None


_by_content: dict[str, Inspection] = {}
_STORED = np.dtype(f"S64, V{3 * SIDE * SIDE}, S7, f8, f8, ?")  # hash, thumbnail, span, is_stack


def survey(
    root: Path, hashes: Mapping[str, str], on_decoded: Receiver | None = None
) -> dict[str, Inspection]:
    """Inspect the images under `root`, which are given as {path: hash of the content}."""
    if not _by_content.keys() >= set(hashes.values()):
        _restore(root)
    new = {content: root / path for path, content in hashes.items() if content not in _by_content}
    inspect, start = partial(_inspect, on_decoded=on_decoded), time.process_time()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for content, found in zip(new, pool.map(inspect, new.values(), new), strict=True):
            if not found.problem:  # A problem names its file, so it isn't remembered by content.
                _by_content[content] = found
    if new and time.process_time() - start > WORTH_SAVING:
        _store(root, _by_content.keys() & hashes.values())
    return {
        path: _by_content.get(content) or inspect(root / path, content)
        for path, content in hashes.items()
    }


def content_hash(path: Path) -> str:
    """The SHA-256 of a file, read once per version. `check_images` reports a file that has none."""
    try:
        stat = path.stat()
        # Timestamps are coarse: a file this new could be rewritten without their changing.
        settled = time.time() - stat.st_ctime > 2
        read = _read_hash if settled else _read_hash.__wrapped__
        return read(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    except OSError:
        return f"unreadable {path.name}"


def cache_path(root: Path, name: str) -> Path:
    """A place for a file about the images in `root`, which must not be written among them."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spdlib")
    home.mkdir(parents=True, exist_ok=True)
    return home / f"{hashlib.sha256(bytes(root)).hexdigest()[:16]}-{name}"


@lru_cache(maxsize=2**18)
def _read_hash(path: str, *version: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _inspect(path: Path, content: str, on_decoded: Receiver | None) -> Inspection:
    try:
        with naming_errors(path):
            picture = read_picture(path, min_side=_least_side(path))
            span = picture.span
            image = picture.show([span.low, span.high] if span else None, keep_grey=True)
            small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    except (FileNotFoundError, ValueError) as error:
        return Inspection(problem=str(error))
    if on_decoded:  # Without a span it needs no levels, so its colours are converted only once.
        on_decoded(path, content, picture if span else Picture(image, is_draft=picture.is_draft))
    return Inspection(small.convert("RGB").tobytes(), span, picture.is_stack)


def _least_side(path: Path) -> int:
    """The pixels that each side must keep in decoding.

    A small JPEG is cheap at a reduced size. A large one is dear at any size, so it gets the size
    that a probe at 224 pixels can use too. This depends on the file alone, as its thumbnail must,
    because thumbnails decide splits.
    """
    with path.open("rb") as file:
        is_large_jpeg = file.read(2) == b"\xff\xd8" and file.seek(0, os.SEEK_END) > LARGE_JPEG
    return 448 if is_large_jpeg else 2 * SIDE


def _store(root: Path, hashes: set[str]) -> None:
    found = ((content, _by_content[content]) for content in hashes)
    rows = [(key, one.thumbnail, *(one.span or ("", 0, 0)), one.is_stack) for key, one in found]
    # Without a cache folder or a home, the next run is only slower.
    with suppress(OSError, RuntimeError), replacing(cache_path(root, CACHE_NAME)) as file:
        np.save(file, np.array(rows, _STORED))


def _restore(root: Path) -> None:
    with suppress(OSError, RuntimeError, ValueError, EOFError):
        rows = np.load(cache_path(root, CACHE_NAME), mmap_mode="r").tolist()
        for content, thumbnail, kind, low, high, is_stack in rows:
            span = Span(kind.decode(), low, high) if kind else None
            _by_content[content.decode()] = Inspection(thumbnail, span, is_stack)

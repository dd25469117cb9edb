"""Decode each image once, and keep what the checks need to know of it.

Findings are remembered by the image's content. Where decoding took long, they are also kept in
the user's cache folder, because every run is a process of its own. A caller that needs the pixels
too can have them from the same decoding, through `handing_over`.
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np
from PIL import Image

from spdlib.datasets.index import content_hash
from spdlib.images.decode import naming_errors, read_picture, read_with_pillow, shown
from spdlib.images.depth import Span
from spdlib.images.picture import Picture

SIDE = 24  # of a thumbnail
LARGE_JPEG = 250_000  # bytes
WORTH_SAVING = 2.0  # seconds of decoding
VERSION = 2  # raise this when a finding changes its meaning

#: Takes a file, its hash and its picture. Several threads may call it at once.
Receiver = Callable[[Path, str, Picture], None]


class Finding(NamedTuple):
    content: str  # the file's hash
    thumbnail: bytes = b""  # SIDE × SIDE pixels of RGB; empty if there is a problem
    span: Span | None = None  # for more than 8 bits
    is_stack: bool = False
    decoded_anew: bool = False  # whether spdlib 0.1.0, which had only Pillow, saw other pixels
    is_uncompared: bool = False  # whether that is still to be found out
    problem: str | None = None


_receiver: ContextVar[Receiver | None] = ContextVar("receiver", default=None)
_findings: dict[str, Finding] = {}
_STORED = np.dtype(
    [
        ("content", "S64"),
        ("thumbnail", f"V{3 * SIDE * SIDE}"),
        ("kind", "S7"),
        ("low", "f8"),
        ("high", "f8"),
        ("is_stack", "?"),
        ("decoded_anew", "?"),
        ("is_uncompared", "?"),
    ]
)


@contextmanager
def handing_over(receiver: Receiver) -> Iterator[None]:
    """Within this block, give `receiver` every picture that a survey decodes."""
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


def survey(root: Path, paths: Sequence[str], on_decoded: Receiver | None = None) -> list[Finding]:
    """A finding for each of the images under `root`."""
    contents = [content_hash(root / path) for path in paths]
    if not _findings.keys() >= set(contents):
        _restore(root)
    pairs = zip(contents, paths, strict=True)
    new = {content: root / path for content, path in pairs if content not in _findings}
    examine = partial(_examine, receiver=on_decoded or _receiver.get(), one_differs=Event())
    start = time.process_time()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        readable = [found for found in pool.map(examine, new.values(), new) if not found.problem]
    _findings.update((found.content, found) for found in readable)
    # A problem names its file, so it isn't remembered by content.
    findings = [
        _findings.get(content) or examine(root / path, content)
        for content, path in zip(contents, paths, strict=True)
    ]
    if readable and time.process_time() - start > WORTH_SAVING:
        _store(root, [found for found in findings if not found.problem])
    return findings


def any_decoded_anew(root: Path, paths: Sequence[str]) -> bool:
    """Whether spdlib 0.1.0 saw other pixels in any of these images."""
    findings = survey(root, paths)
    pairs = zip(paths, findings, strict=True)
    uncompared = (root / path for path, found in pairs if found.is_uncompared)
    return any(found.decoded_anew for found in findings) or any(
        _pillow_differs(path, read_picture(path)) for path in uncompared
    )


def _examine(path: Path, content: str, receiver: Receiver | None, one_differs: Event) -> Finding:
    try:
        with naming_errors(path):
            picture = read_picture(path, min_side=_least_side(path))
            span = picture.span
            image = picture.show([span.low, span.high] if span else None, keep_grey=True)
            small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    except (FileNotFoundError, ValueError) as error:
        return Finding(content, problem=str(error))
    if not span:  # It needs no levels, so its colours need not be converted again.
        picture = Picture(image, None, picture.is_stack, picture.is_unusual, picture.is_draft)
    if receiver:
        receiver(path, content, picture)
    # Comparing takes a second decoding, and one image that differs settles it for a dataset.
    uncompared = picture.is_unusual and one_differs.is_set()
    if anew := picture.is_unusual and not uncompared and _pillow_differs(path, picture):
        one_differs.set()
    thumbnail = small.convert("RGB").tobytes()
    return Finding(content, thumbnail, span, picture.is_stack, anew, uncompared)


def _least_side(path: Path) -> int:
    """The pixels that each side must keep in decoding.

    A small JPEG is cheap at a reduced size. A large one is dear at any size, so it gets the size
    that a probe at 224 pixels can use too. This depends on the file alone, as its thumbnail must,
    because thumbnails decide splits.
    """
    with path.open("rb") as file:
        is_large_jpeg = file.read(2) == b"\xff\xd8" and file.seek(0, os.SEEK_END) > LARGE_JPEG
    return 448 if is_large_jpeg else 2 * SIDE


def _pillow_differs(path: Path, picture: Picture) -> bool:
    try:
        return shown(read_with_pillow(path)).tobytes() != shown(picture).tobytes()
    except Exception:  # decoders fail with errors of many types
        return True


def _cache_file(root: Path) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "spdlib" / f"{hashlib.sha256(bytes(root)).hexdigest()[:16]}-{VERSION}.npy"


def _store(root: Path, findings: list[Finding]) -> None:
    rows = [
        (
            f.content,
            f.thumbnail,
            *(f.span or ("", 0, 0)),
            f.is_stack,
            f.decoded_anew,
            f.is_uncompared,
        )
        for f in findings
    ]
    with suppress(OSError, RuntimeError):  # without a cache or a home, the next run is only slower
        file = _cache_file(root)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            np.save(draft, np.array(rows, _STORED))
        Path(draft.name).replace(file)


def _restore(root: Path) -> None:
    with suppress(OSError, RuntimeError, ValueError, EOFError):
        rows = np.load(_cache_file(root), mmap_mode="r").tolist()
        for content, thumbnail, kind, low, high, *flags in rows:
            span = Span(kind.decode(), low, high) if kind else None
            _findings[content.decode()] = Finding(content.decode(), thumbnail, span, *flags)

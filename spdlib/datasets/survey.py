"""Decode each image once, at a small size, and keep what the checks need to know of it.

Findings are remembered by the image's content. Where decoding took long, they are also kept in
the user's cache folder, because every run is a process of its own.
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from spdlib.datasets.depth import Span
from spdlib.datasets.images import naming_errors, read_picture, read_with_pillow, shown
from spdlib.datasets.index import content_hash
from spdlib.datasets.picture import Picture

SIDE = 24  # of a thumbnail
WORTH_SAVING = 2.0  # seconds of decoding
VERSION = 1  # raise this when a finding changes its meaning


class Finding(NamedTuple):
    content: str  # the file's hash
    thumbnail: bytes = b""  # SIDE × SIDE pixels of RGB; empty if there is a problem
    span: Span | None = None  # for more than 8 bits
    is_stack: bool = False
    decoded_anew: bool = False  # whether spdlib 0.1.0, which had only Pillow, saw other pixels
    problem: str | None = None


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
    ]
)


def survey(root: Path, paths: Sequence[str]) -> list[Finding]:
    """A finding for each of the images under `root`."""
    contents = [content_hash(root / path) for path in paths]
    if not _findings.keys() >= set(contents):
        _restore(root)
    pairs = zip(contents, paths, strict=True)
    new = {content: root / path for content, path in pairs if content not in _findings}
    start = time.process_time()
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        readable = [found for found in pool.map(_examine, new.values(), new) if not found.problem]
    _findings.update((found.content, found) for found in readable)
    # A problem names its file, so it isn't remembered by content.
    findings = [
        _findings.get(content) or _examine(root / path, content)
        for content, path in zip(contents, paths, strict=True)
    ]
    if readable and time.process_time() - start > WORTH_SAVING:
        _store(root, [found for found in findings if not found.problem])
    return findings


def _examine(path: Path, content: str) -> Finding:
    try:
        with naming_errors(path):
            picture = read_picture(path, min_side=2 * SIDE)
            span = picture.span
            image = picture.show([span.low, span.high] if span else None)
            small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4)
    except (FileNotFoundError, ValueError) as error:
        return Finding(content, problem=str(error))
    anew = picture.is_unusual and _pillow_differs(path, picture)
    return Finding(content, small.tobytes(), span, picture.is_stack, anew)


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
        (f.content, f.thumbnail, *(f.span or ("", 0, 0)), f.is_stack, f.decoded_anew)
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

"""A dataset's index: which files it has, their labels, and its fingerprint."""

import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path

from spdlib.images.depth import Decoding
from spdlib.images.files import some

Sample = tuple[str, str]  # a path relative to the root, and a class name

MOST_READ = 20_000  # images of a published dataset that are hashed and decoded before a run


@dataclass(frozen=True)
class Split:
    """Image paths relative to the dataset's root, and their indices into its classes."""

    paths: list[str]
    labels: list[int]

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"Split({len(self):,} images)"

    def __add__(self, other: "Split") -> "Split":
        return Split(self.paths + other.paths, self.labels + other.labels)

    def take(self, indices: Sequence[int]) -> "Split":
        return Split([self.paths[i] for i in indices], [self.labels[i] for i in indices])


@dataclass(frozen=True)
class Dataset:
    """A dataset as it was when it was loaded."""

    name: str
    root: Path
    classes: list[str]
    train: Split
    test: Split
    #: How the images were split, in words.
    protocol: str
    #: Whether this is only a part of a published dataset.
    is_sample: bool = False
    #: What lies among the images and is not used, apart from the clutter of operating systems.
    skipped: list[str] = field(default_factory=list)
    #: The user's validation split, if there is a test split too. A lone one becomes `test`.
    val: Split | None = None
    #: Where the labels came from, in words.
    labelled_by: str = "the official lists"
    #: What `open_image` needs to show these images, or None if they are ordinary.
    decoding: Decoding | None = None
    #: Whether any training or test image is of a kind that spdlib 0.1.0 decoded differently.
    decoded_anew: bool = False
    #: `depth.least_ranges` of all the images, by which `predict` knows one of too few bits.
    least_ranges: dict[str, float] = field(default_factory=dict)

    @property
    def images(self) -> Split:
        """The training, validation and test images together."""
        return self.train + (self.val or Split([], [])) + self.test

    def summary(self) -> str:
        """What was understood of the files, in a few lines for the start of a run."""
        splits = {"training": self.train, "validation": self.val, "test": self.test}
        counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        lines = [
            f"Data: {self.root}" + (f", a sample of {self.name}" if self.is_sample else ""),
            f"Labels: from {self.labelled_by}",
            f"Classes: {len(self.classes):,} ({some(self.classes, 6)})",
            f"Split: {self.protocol}",
            f"Images: {counts}",
        ]
        if self.train and self.test:
            label, count = Counter(self.train.labels).most_common(1)[0]
            share = self.test.labels.count(label) / len(self.test)
            lines.append(
                f"Largest class: {self.classes[label]}, with {count / len(self.train):.1%} of the "
                f"training images and {share:.1%} of the test images"
            )
        for kind, (black, white) in (self.decoding or {}).items():
            lines.append(f"Pixels: {kind} values run from {black:g} (black) to {white:g} (white)")
        if self.skipped:
            lines.append(f"Not used: {some(self.skipped, 6)}")
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """A hash of the classes and of every training and test image, for a run's id.

        It doesn't depend on where `root` is. `val` is left out, since no run trains on it.
        """
        return self._fingerprint

    def stored_fingerprints(self) -> set[str]:
        """Every fingerprint under which a release may have stored a run on these same images."""
        variants = (replace(self, decoded_anew=anew).fingerprint() for anew in (False, True))
        return {self.fingerprint(), self.sampled_fingerprint(), *variants}

    def sampled_fingerprint(self) -> str:
        """The fingerprint under which spdlib 0.1.0 stored its runs on a published dataset.

        It covers the lists but only 16 images of each split. Other datasets have just the one
        fingerprint, which this returns too.
        """
        if not self._is_published:
            return self.fingerprint()
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in (self.train, self.test):
            digest.update(b"".join(os.fsencode(path) + b"\0" for path in split.paths))
            sample = split.paths[:: len(split) // 16 + 1]
            contents = [content_hash(self.root / path) for path in sample]
            digest.update(json.dumps([split.labels, contents]).encode())
        return digest.hexdigest()

    def image_hashes(self, split: Split) -> list[str]:
        """A hash of each image's content.

        Reading all of a huge published dataset would take hours, so there a file's path and size
        stand for its content.
        """
        if self.is_huge:
            return [f"{self.name} {path} {_size(f'{self.root}/{path}')}" for path in split.paths]
        return [content_hash(self.root / path) for path in split.paths]

    def split_hash(self, split: Split) -> str:
        """A hash of a split's pixels, in their order. Labels and folder names play no part."""
        pixels = [self.image_hashes(split), self.decoding, self.decoded_anew]
        return hashlib.sha256(json.dumps(pixels, sort_keys=True).encode()).hexdigest()

    @property
    def is_huge(self) -> bool:
        """Whether this is a published dataset with too many images to read before a run."""
        return self._is_published and len(self.train) + len(self.test) > MOST_READ

    @property
    def _is_published(self) -> bool:
        return self.name not in ("folder", "demo")

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in (self.train, self.test):
            digest.update(json.dumps([split.labels, self.image_hashes(split)]).encode())
        if self.is_huge:
            digest.update(self.sampled_fingerprint().encode())
        if self.decoding or self.decoded_anew:
            digest.update(json.dumps(self.decoding, sort_keys=True).encode())
        return digest.hexdigest()


def make_split(samples: Iterable[Sample], classes: Sequence[str]) -> Split:
    """Number the samples' classes by their place in `classes`."""
    numbers = {name: number for number, name in enumerate(classes)}
    split = Split([], [])
    for path, name in samples:
        if name not in numbers:
            raise ValueError(f"{path} has the class {name!r}, which the list of classes lacks")
        split.paths.append(path)
        split.labels.append(numbers[name])
    return split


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


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (faster)
    except OSError:
        return None


@lru_cache(maxsize=2**18)
def _read_hash(path: str, *version: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

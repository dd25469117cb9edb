"""A dataset's index: which files it has, their labels, and its fingerprint."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from spdlib.datasets.survey import Inspection, Receiver, content_hash, survey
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
    #: Whether we drew the test split of a user's images ourselves.
    is_drawn: bool = False
    #: The patient, lesion or the like of each image that has one, by its path.
    groups: dict[str, str] = field(default_factory=dict, repr=False)
    #: What the summary says of how the files were read, such as {"Labels": "from folders"}.
    notes: dict[str, str] = field(default_factory=lambda: {"Labels": "from the official lists"})
    #: What `open_image` needs to show these images, or None if they are ordinary.
    decoding: Decoding | None = None
    #: `depth.least_ranges` of all the images, by which `predict` knows one of too few bits.
    least_ranges: dict[str, float] = field(default_factory=dict)
    #: Each file is hashed once, also for the datasets that `replace` makes of this.
    _hashes: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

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
            *(f"{topic}: {note}" for topic, note in self.notes.items() if note),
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
            lines.append(f"Files not used: {len(self.skipped):,} ({some(self.skipped, 3)})")
        return "\n".join(lines)

    def fingerprint(self) -> str:
        """A hash of the classes and of every training and test image, for a run's id.

        It doesn't depend on where `root` is. `val` is left out, since no run trains on it.
        """
        return self._fingerprints[bool(self.decoding)]

    def stored_fingerprints(self) -> set[str]:
        """Every fingerprint under which a release may have stored a run on these same images."""
        # Earlier releases chose between the two hashes otherwise, and format 1 took a sample.
        return {self.fingerprint(), self._fingerprints[not self.decoding], self._sampled_hash()}

    def image_hashes(self, split: Split) -> list[str]:
        """A hash of each image's content.

        Reading all of a huge published dataset would take hours, so there a file's path and size
        stand for its content.
        """
        if self.is_huge:
            return [f"{self.name} {path} {_size(f'{self.root}/{path}')}" for path in split.paths]
        for path in set(split.paths).difference(self._hashes):
            self._hashes[path] = content_hash(self.root / path)
        return [self._hashes[path] for path in split.paths]

    def split_hash(self, split: Split) -> str:
        """A hash of a split's pixels, in their order. Labels and folder names play no part."""
        pixels = [self.image_hashes(split), self.decoding]
        return hashlib.sha256(json.dumps(pixels, sort_keys=True).encode()).hexdigest()

    def inspect(self, split: Split, on_decoded: Receiver | None = None) -> dict[str, Inspection]:
        """What decoding shows of each image, by its path. Nothing, if the dataset is huge."""
        hashes = [] if self.is_huge else self.image_hashes(split)
        return survey(self.root, dict(zip(split.paths, hashes, strict=False)), on_decoded)

    @property
    def is_huge(self) -> bool:
        """Whether this is a published dataset with too many images to read before a run."""
        return self.name not in ("folder", "demo") and len(self.train) + len(self.test) > MOST_READ

    @cached_property
    def _fingerprints(self) -> tuple[str, str]:
        """The hash of the images alone, and of the images and their decoding."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in (self.train, self.test):
            digest.update(json.dumps([split.labels, self.image_hashes(split)]).encode())
        if self.is_huge:
            digest.update(self._sampled_hash().encode())
        alone = digest.hexdigest()
        digest.update(json.dumps(self.decoding, sort_keys=True).encode())
        return alone, digest.hexdigest()

    def _sampled_hash(self) -> str:
        """A hash of the lists, and of the content of only 16 images of each split."""
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for split in (self.train, self.test):
            digest.update(b"".join(os.fsencode(path) + b"\0" for path in split.paths))
            sample = split.paths[:: len(split) // 16 + 1]
            contents = [content_hash(self.root / path) for path in sample]
            digest.update(json.dumps([split.labels, contents]).encode())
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


def assemble(
    root: Path, parts: dict[str, list[Sample]], classes: Iterable[str], skipped: list[str]
) -> Dataset:
    """Make a dataset of the samples for train, val and test. A lone val is the test split."""
    names = sorted(classes)
    scored = "test" if "test" in parts else "val"
    train, test = (make_split(parts.get(role, []), names) for role in ("train", scored))
    val = make_split(parts["val"], names) if len(parts) == 3 else None
    protocol = f"the given train{', val' if val else ''} and {scored} splits"
    return Dataset("folder", root, names, train, test, protocol, skipped=sorted(skipped), val=val)


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size  # noqa: PTH116 (faster)
    except OSError:
        return None

"""A backbone's features, computed once per image and shared by every run that needs them.

<runs_dir>/cache/<backbone>/ is named by the content of the weights. It holds them, and a folder for
each view of the images and each source. In those, a shard is a file of raw float16 features, of
shape (images, h, w, channels), beside a JSON list of its images' hashes. Images are found by their
content too, so new labels, new splits and added images reuse all that is there.
"""

import itertools
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from spdlib.backbone import Backbone, Features, select
from spdlib.datasets import Dataset, Split
from spdlib.images.views import Preprocessing, view_of
from spdlib.store import digest, locked, replacing, write_json, write_tensors
from spdlib.training.batches import Feed, KeptImages, Key, scoring_batches
from spdlib.training.config import NUMERICS_VERSION
from spdlib.training.machine import Machine
from spdlib.training.views import KeptViews

_BATCH_SIZE = 8  # It is fixed, so that the features don't depend on which run computed them.
_SHARD_IMAGES = 1024  # A stopped extraction loses at most one shard.


def short_name(backbone: str) -> str:
    """The architecture or the hub's repository, for the name of a folder."""
    return re.split("[.@]", backbone.rpartition("/")[2])[0]


class _Shards:
    """The stored features of one source under one view, by the hashes of their images."""

    def __init__(self, folder: Path, shape: list[int]) -> None:
        self.folder, self.shape, self.bytes = folder, shape, 2 * math.prod(shape)
        self.places: dict[str, tuple[Path, int]] = {}
        for index in sorted(folder.glob("*.json")):
            hashes, path = json.loads(index.read_bytes())["images"], index.with_suffix(".float16")
            if not path.is_file() or path.stat().st_size != len(hashes) * self.bytes:
                raise ValueError(f"the feature cache {path} is damaged; delete {folder}")
            self.places |= {image: (path, row) for row, image in enumerate(hashes)}

    def read(self, images: Sequence[str]) -> Tensor:
        """float16 of shape (images, h, w, channels)."""
        features = np.empty([len(images), *self.shape], np.float16)
        for image, target in zip(images, features, strict=True):
            path, row = self.places[image]
            with path.open("rb", buffering=0) as file:  # A memory map would stay resident.
                file.seek(row * self.bytes)
                file.readinto(target.data)
        return torch.from_numpy(features)


class StoredFeatures:
    """A split's features on disk, as the probe's `Examples` and as the source of a `Feed`."""

    weighting: Sequence[str] = ()

    def __init__(self, cache: "FeatureCache", split: Split, views: list[dict[str, _Shards]]):
        """`views` has the shards of each source, and then perhaps those of the mirror images."""
        self.views, self.labels = views, split.labels
        self.hashes = cache.dataset.image_hashes(split)
        self.device = cache.machine.device
        self.scratch: Path | None = cache.folder
        self.channels = {name: s.shape[2] for name, s in views[0].items() if name != "attention"}

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, key: Key) -> tuple[Features, int]:
        """float16 (h, w, channels) and the label. An odd draw gives the mirror, if it is stored."""
        index, draw = key
        view = self.views[draw % len(self.views)]
        maps = {source: shards.read([self.hashes[index]])[0] for source, shards in view.items()}
        return select(maps, list(maps)), self.labels[index]

    def batches(self, indices: Tensor | None = None) -> Iterator[dict[str, Tensor]]:
        """These images' features, or all, as a float32 map (B, channels, h, w) for each source."""
        hashes = self.hashes if indices is None else [self.hashes[i] for i in indices.tolist()]
        for batch in itertools.batched(hashes, 16 if self.device.type == "cpu" else 128):
            maps = {source: shards.read(batch) for source, shards in self.views[0].items()}
            yield {name: x.to(self.device).float().permute(0, 3, 1, 2) for name, x in maps.items()}


class FeatureCache:
    """What `backbone`, as it is now, makes of a dataset's images.

    `spec` is the part of a model.json that describes the backbone and the preprocessing. `kept` has
    views of the images, which then need no decoding.
    """

    def __init__(
        self,
        backbone: Backbone,
        spec: dict[str, Any],
        dataset: Dataset,
        machine: Machine,
        kept: KeptViews,
    ) -> None:
        self.backbone, self.spec, self.preprocessing = backbone.eval(), spec, Preprocessing(spec)
        self.dataset, self.machine, self.kept = dataset, machine, kept
        size = spec["image_size"]
        with torch.no_grad():
            maps = backbone.maps(torch.zeros(1, 3, size, size))
        #: Each source's shape, as (h, w, channels).
        self.shapes = {name: [*x.shape[2:], x.shape[1]] for name, x in maps.items()}
        self.channels = {name: shape[2] for name, shape in self.shapes.items()}
        self.weights_hash = backbone.weights_hash()
        network = [backbone.spec, self.shapes["last"], self.weights_hash, NUMERICS_VERSION]
        self.folder = kept.folder / f"{short_name(spec['backbone'])}-{size}-{digest(network)}"

    def features(self, split: Split, sources: Sequence[str], mirror: bool) -> StoredFeatures:
        """The features of `split`, and with `mirror` those of its mirror images as well."""
        views = [self._complete(self.dataset.images + split, sources, mirrored=False)]
        if mirror:
            views.append(self._complete(split, sources, mirrored=True))
        return StoredFeatures(self, split, [{s: view[s] for s in sources} for view in views])

    @cached_property
    def weights_file(self) -> Path:
        """The backbone's weights, stored once for all the runs that leave them as they are."""
        path = self.folder / "backbone.safetensors"
        with locked(path):
            if not path.exists():
                _remove_drafts(self.folder.glob(".*.partial"))
                write_tensors(path, self.backbone.state_dict(prefix="backbone."))
        return path

    def missing_bytes(self, sources: Sequence[str]) -> int:
        """The disk that those of the dataset's features will take which aren't stored yet."""
        images = set(self.dataset.image_hashes(self.dataset.images))
        shards = self._shards(sources, mirrored=False).values()
        return sum(s.bytes * len(images - s.places.keys()) for s in shards)

    def require_disk(self, size: int, purpose: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if size > shutil.disk_usage(self.folder).free:
            self.kept.discard()
        if size > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"{purpose} need {size / 1e9:,.1f} GB in {self.folder}, which has "
                f"{free / 1e9:,.1f} GB free; choose another runs_dir, or lower image_size or dim"
            )

    def view_folder(self, mirrored: bool = False) -> Path:
        """The folder for these images' view, in the precision that this machine computes in."""
        way, precision = self.preprocessing, str(self.machine.frozen_precision)
        view = [view_of(way.dataset), way.min_side, way.decoding, precision, mirrored]
        return self.folder / digest(view)

    def _shards(self, sources: Sequence[str], mirrored: bool) -> dict[str, _Shards]:
        """Those of `sources`, and of all others but the large previous stage, for later runs."""
        return {
            name: _Shards(self.view_folder(mirrored) / name, shape)
            for name, shape in self.shapes.items()
            if name in sources or name != "previous"
        }

    def _complete(self, split: Split, sources: Sequence[str], mirrored: bool) -> dict[str, _Shards]:
        """The shards, once they hold all the images of `split`."""
        paths = dict(zip(self.dataset.image_hashes(split), split.paths, strict=True))
        shards = self._shards(sources, mirrored)
        if _missing(paths, shards):  # Only then must this wait for another run's extraction.
            with locked(shards["last"].folder):
                _remove_drafts(self.view_folder(mirrored).glob("*/.*.partial"))
                shards = self._shards(sources, mirrored)
                self._extract({h: paths[h] for h in _missing(paths, shards)}, shards, mirrored)
            shards = self._shards(sources, mirrored)
        return shards

    def _extract(self, paths: dict[str, str], shards: dict[str, _Shards], mirrored: bool) -> None:
        """Add the images of `paths`, which has each one's hash and path, to the shards."""
        hashes, split = list(paths), Split(list(paths.values()), [0] * len(paths))
        wanted = {name: s for name, s in shards.items() if not s.places.keys() >= paths.keys()}
        self.require_disk(len(paths) * sum(s.bytes for s in wanted.values()), "the features")
        images = KeptImages(self.dataset.root, split, self.preprocessing, hashes, self.kept)
        feed = Feed(images, self.machine)
        self.backbone.to(self.machine.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        title = "Features of the mirror images" if mirrored else "Features"
        with tqdm(None, title, len(hashes), unit=" images", mininterval=1) as bar:
            for start in range(0, len(hashes), _SHARD_IMAGES):
                indices = range(len(hashes))[start : start + _SHARD_IMAGES]
                index = {"images": hashes[start : start + _SHARD_IMAGES]}
                stems = {source: s.folder / digest(index) for source, s in wanted.items()}
                with ExitStack() as stack:
                    files = {}
                    for source, stem in stems.items():
                        stem.parent.mkdir(parents=True, exist_ok=True)
                        files[source] = stack.enter_context(replacing(stem.with_suffix(".float16")))
                    for inputs, labels in feed(scoring_batches(indices, _BATCH_SIZE, mirror=False)):
                        maps = self._maps(inputs.flip(-1) if mirrored else inputs, files)
                        for source, file in files.items():
                            file.write(maps[source].numpy().data)
                        bar.update(len(labels))
                for stem in stems.values():  # The list is written last, and makes the shard count.
                    write_json(stem.with_suffix(".json"), index)
        self.kept.discard()

    @torch.no_grad()
    def _maps(self, inputs: Tensor, sources: Iterable[str]) -> dict[str, Tensor]:
        with self.machine.autocast(self.machine.frozen_precision):
            maps = self.backbone.maps(inputs)
        halves = {s: maps[s].permute(0, 2, 3, 1).half().cpu().contiguous() for s in sources}
        if not all(x.float().sum().isfinite() for x in halves.values()):
            raise FloatingPointError(f"{self.backbone.tag}'s features don't fit in float16")
        return halves


def _remove_drafts(drafts: Iterable[Path]) -> None:
    """Whoever holds the lock is the only writer, so these were left by a killed process."""
    for draft in drafts:
        draft.unlink()


def _missing(images: Iterable[str], shards: dict[str, _Shards]) -> list[str]:
    return [image for image in images if any(image not in s.places for s in shards.values())]

"""A frozen backbone's features, computed once per image and shared by every run that needs them.

<runs_dir>/cache/<backbone>/ holds the backbone's weights, its description, and a folder for each
view of the images and each source. In those, a shard is a file of raw float16 features, of shape
(images, h, w, channels), beside a JSON list of its images' hashes. Images are found by their
content, so new labels, new splits and added images reuse all that is there.
"""

import json
import math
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

from spdlib.backbone import Backbone, Features, by_source, create_backbone, outline, select
from spdlib.datasets import Dataset, Split
from spdlib.heads import head_class
from spdlib.images.views import Preprocessing, view_of
from spdlib.store import digest, locked, replacing, write_json, write_tensors
from spdlib.training.batches import Feed, Images, KeptImages, Key, scoring_batches
from spdlib.training.config import RunConfig
from spdlib.training.identity import NUMERICS_VERSION
from spdlib.training.machine import Machine
from spdlib.training.views import KeptViews

_BATCH_SIZE = 8  # It is fixed, so that the features don't depend on which run computed them.
_SHARD_IMAGES = 1024  # A stopped extraction loses at most one shard.


def build_backbone(config: RunConfig, sources: Sequence[str], late_norm: bool = True) -> Backbone:
    torch.manual_seed(config.seed)
    layers, size = head_class(config.head).layers, config.recipe.image_size
    # Not every network takes these, so timm is given only those that were changed.
    options = config.model_dump(include={"drop_path_rate", "zero_init_last"}, exclude_defaults=True)
    return create_backbone(
        config.backbone, config.pretrained, size, layers, sources, late_norm=late_norm, **options
    )


@torch.no_grad()
def describe(backbone: Backbone, image_size: int) -> dict[str, Any]:
    """What a run needs to know of its backbone, with each source's shape as (h, w, channels)."""
    blank = next(backbone.parameters()).new_zeros(1, 3, image_size, image_size)
    maps = by_source(backbone.eval()(blank))
    facts = {
        name: getattr(backbone, name) for name in ("tag", "cut", "out_channels", "mean", "std")
    }
    return facts | {"shapes": {name: [*x.shape[2:], x.shape[1]] for name, x in maps.items()}}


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


def _missing(images: Iterable[str], shards: dict[str, _Shards]) -> list[str]:
    return [image for image in images if any(image not in s.places for s in shards.values())]


class StoredFeatures:
    """A split's features on disk. `views` has the shards by source, then those of the mirrors."""

    def __init__(
        self, views: list[dict[str, _Shards]], hashes: list[str], split: Split, machine: Machine
    ) -> None:
        self.views, self.hashes, self.device = views, hashes, machine.device
        self.labels = torch.tensor(split.labels)
        self.sources = tuple(views[0])

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, key: Key) -> tuple[Features, int]:
        """For a `Feed`: float16 (h, w, channels) and the label. An odd draw gives the mirror."""
        index, draw = key
        view = self.views[draw % 2]
        maps = {source: view[source].read([self.hashes[index]])[0] for source in self.sources}
        return select(maps, self.sources), int(self.labels[index])

    def batches(self, source: str, indices: Tensor) -> Iterator[Tensor]:
        """For the probe: these images' features as float32 batches (B, channels, h, w)."""
        for batch in indices.split(16 if self.device.type == "cpu" else 128):
            features = self.views[0][source].read([self.hashes[i] for i in batch.tolist()])
            yield features.to(self.device).float().permute(0, 3, 1, 2)


class FeatureCache:
    """The cache of `config`'s backbone. The backbone is built only if something is missing.

    `kept` has views of a probe's images, which then need no decoding.
    """

    def __init__(self, config: RunConfig, machine: Machine, kept: KeptViews | None = None) -> None:
        self.config, self.machine, self.kept = config, machine, kept
        tag, self.size = config.backbone, config.recipe.image_size
        weights = "pretrained" if config.pretrained else config.seed
        key = digest([tag, weights, head_class(config.head).layers, NUMERICS_VERSION, "by image"])
        self.folder = config.runs_dir / "cache" / f"{tag.partition('.')[0]}-{self.size}-{key}"
        self.weights = self.folder / "backbone.safetensors"

    @cached_property
    def description(self) -> dict[str, Any]:
        """`describe` of the backbone with all its sources."""
        path = self.folder / "backbone.json"
        with locked(self.weights):
            if not (path.exists() and self.weights.exists()):
                write_tensors(self.weights, self._backbone.state_dict(prefix="backbone."))
                write_json(path, describe(self._backbone, self.size))
        return json.loads(path.read_bytes())

    def splits(
        self,
        dataset: Dataset,
        splits: Sequence[Split],
        preprocessing: Preprocessing,
        sources: Sequence[str],
        *,
        mirror: bool,
    ) -> list[StoredFeatures]:
        """The features of each of `splits`. Those that are missing are computed first."""
        hashes = [dataset.image_hashes(split) for split in splits]
        paths = {
            image: path
            for split, images in zip(splits, hashes, strict=True)
            for image, path in zip(images, split.paths, strict=True)
        }
        views = []
        for mirrored in range(1 + mirror):
            folder = self._view_folder(dataset, preprocessing, mirrored)
            shards = self._shards(folder, sources)
            if _missing(paths, shards):  # Only then must this wait for another run's extraction.
                with locked(folder):
                    shards = self._shards(folder, sources)
                    missing = _missing(paths, shards)
                    split = Split([paths[image] for image in missing], [0] * len(missing))
                    if missing:
                        images = KeptImages(dataset.root, split, preprocessing, missing, self.kept)
                        self._extract(images, missing, shards, mirrored)
                shards = self._shards(folder, sources)
            views.append(shards)
        return [
            StoredFeatures(views, *pair, self.machine) for pair in zip(hashes, splits, strict=True)
        ]

    def missing_bytes(
        self, dataset: Dataset, preprocessing: Preprocessing, sources: Sequence[str]
    ) -> int:
        """The disk that those of the dataset's features will take which aren't stored yet."""
        shards = self._shards(self._view_folder(dataset, preprocessing, 0), sources)
        images = set(dataset.image_hashes(dataset.images))
        return sum(s.bytes * len(images - s.places.keys()) for s in shards.values())

    def require_disk(self, size: int, purpose: str) -> None:
        if self.kept and size > shutil.disk_usage(self.folder).free:
            self.kept.discard()
        if size > (free := shutil.disk_usage(self.folder).free):
            raise OSError(
                f"{purpose} need {size / 1e9:,.1f} GB in {self.folder}, which has "
                f"{free / 1e9:,.1f} GB free; choose another runs_dir, or lower image_size or dim"
            )

    @cached_property
    def _backbone(self) -> Any:
        backbone: Any = build_backbone(self.config, outline(self.config.backbone).sources).eval()
        return backbone.to(self.machine.device, memory_format=torch.channels_last)

    def _view_folder(self, dataset: Dataset, preprocessing: Preprocessing, mirrored: int) -> Path:
        view = repr(view_of(dataset.name))
        return self.folder / digest([view, preprocessing.min_side, dataset.decoding, mirrored])

    def _shards(self, folder: Path, sources: Sequence[str]) -> dict[str, _Shards]:
        return {name: _Shards(folder / name, self.description["shapes"][name]) for name in sources}

    @torch.no_grad()
    def _extract(
        self, images: Images, hashes: list[str], shards: dict[str, _Shards], mirrored: int
    ) -> None:
        wanted = {k: s for k, s in shards.items() if not s.places.keys() >= set(hashes)}
        self.require_disk(len(hashes) * sum(s.bytes for s in wanted.values()), "the features")
        feed = Feed(images, self.machine)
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
                        maps = self._maps(inputs.flip(-1) if mirrored else inputs, list(files))
                        for source, file in files.items():
                            file.write(maps[source].numpy().data)
                        bar.update(len(labels))
                for stem in stems.values():  # The list is written last, and makes the shard count.
                    write_json(stem.with_suffix(".json"), index)

    def _maps(self, inputs: Tensor, sources: list[str]) -> dict[str, Tensor]:
        maps = by_source(self._backbone(inputs))
        halves = {
            name: maps[name].permute(0, 2, 3, 1).half().cpu().contiguous() for name in sources
        }
        if not all(x.float().sum().isfinite() for x in halves.values()):
            raise FloatingPointError(f"{self.config.backbone}'s features don't fit in float16")
        return halves

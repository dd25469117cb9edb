"""A frozen backbone's features, computed once and shared by every run that needs them.

<runs_dir>/cache/<backbone>/ holds the backbone's weights and description, and one file per split:
raw float16 of shape (images, 2, h, w, channels), for each image and its mirror.
"""

import json
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from spdlib.backbone import Backbone, create_backbone
from spdlib.datasets import Dataset, Split, check_images
from spdlib.heads import head_class
from spdlib.store import locked, replacing, write_json, write_tensors
from spdlib.training.batches import Feed, Images, Key, scoring_batches
from spdlib.training.config import NUMERICS_VERSION, RunConfig, digest
from spdlib.training.machine import Machine

_BATCH_SIZE = 16  # fixed, so that the features don't depend on which run computed them


def build_backbone(config: RunConfig) -> Backbone:
    torch.manual_seed(config.seed)
    layers = head_class(config.head).layers
    return create_backbone(config.backbone, config.pretrained, config.recipe.image_size, layers)


def describe(backbone: Backbone) -> dict[str, Any]:
    return {name: getattr(backbone, name) for name in ("tag", "cut", "out_channels", "mean", "std")}


class Features:
    """Key -> (float16 (h, w, channels), label), read from disk. An odd draw gives the mirror."""

    def __init__(self, path: Path, shape: list[int], stored: Split, wanted: Split) -> None:
        self.path, self.shape = path, shape
        self.bytes = 2 * math.prod(shape)
        if path.stat().st_size != 2 * len(stored) * self.bytes:
            raise ValueError(f"the feature cache {path} is damaged; delete it")
        row = {image: number for number, image in enumerate(stored.paths)}
        self.rows = np.array([row[image] for image in wanted.paths])
        self.labels = np.array(wanted.labels)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Key) -> tuple[Tensor, int]:
        index, draw = key
        features = np.empty(self.shape, np.float16)
        with self.path.open("rb", buffering=0) as file:  # a memory map would stay resident
            file.seek((2 * int(self.rows[index]) + draw % 2) * self.bytes)
            file.readinto(features.data)
        return torch.from_numpy(features), int(self.labels[index])


class FeatureCache:
    """The cache of `config`'s backbone. The backbone is built only if something is missing."""

    def __init__(self, config: RunConfig, machine: Machine) -> None:
        self.config, self.machine = config.resolved(), machine
        tag, self.size = self.config.backbone, config.recipe.image_size
        weights = "pretrained" if config.pretrained else config.seed
        key = digest([tag, weights, head_class(config.head).layers, NUMERICS_VERSION])
        self.folder = config.runs_dir / "cache" / f"{tag.partition('.')[0]}-{self.size}-{key}"
        self.weights = self.folder / "backbone.safetensors"
        self.description: dict[str, Any] = {}

    def splits(self, dataset: Dataset) -> tuple[Features, Features]:
        """The features of the training and the test images."""
        stored = dataset.train, dataset.test
        if self.config.val_fraction is not None:  # both are then rows of the whole training split
            whole = self.config.model_copy(update={"val_fraction": None}).load_dataset()
            stored = whole.train, whole.train
        paths = [self._path(dataset, split) for split in stored]
        checked = self.folder / f"{dataset.fingerprint()[:12]}.checked"
        if not all(path.exists() for path in (checked, *paths)):
            check_images(dataset)
        with locked(self.weights):
            self.description = self._describe()
        for path, split in zip(paths, stored, strict=True):
            with locked(path):
                if not path.exists():
                    self._extract(dataset, split, path)
        checked.touch()
        shape = self.description["shape"]
        return (
            Features(paths[0], shape, stored[0], dataset.train),
            Features(paths[1], shape, stored[1], dataset.test),
        )

    @cached_property
    def _backbone(self) -> Any:
        backbone: Any = build_backbone(self.config).eval()
        return backbone.to(self.machine.device, memory_format=torch.channels_last)

    def _path(self, dataset: Dataset, split: Split) -> Path:
        images = replace(dataset, train=split, test=Split([], []))
        return self.folder / f"{dataset.name}-{images.fingerprint()[:12]}.float16"

    @torch.no_grad()
    def _describe(self) -> dict[str, Any]:
        path = self.folder / "backbone.json"
        if not (path.exists() and self.weights.exists()):
            blank = torch.zeros(1, 3, self.size, self.size, device=self.machine.device)
            channels, *grid = self._backbone(blank).shape[1:]
            write_tensors(self.weights, self._backbone.state_dict(prefix="backbone."))
            write_json(path, describe(self._backbone) | {"shape": [*grid, channels]})
        return json.loads(path.read_bytes())

    @torch.no_grad()
    def _extract(self, dataset: Dataset, split: Split, path: Path) -> None:
        backbone = self._backbone
        images = Images(dataset, split, self.size, train=False)
        feed = Feed(images, self.machine, backbone.mean, backbone.std)
        batches = scoring_batches(range(len(split)), _BATCH_SIZE, mirror=False)
        with replacing(path) as file:
            for inputs, _ in tqdm(feed(batches), "Features", len(batches), mininterval=1):
                views = [backbone(x).permute(0, 2, 3, 1) for x in (inputs, inputs.flip(-1))]
                features = torch.stack(views, 1).half().cpu().contiguous()
                if not features.isfinite().all():
                    raise FloatingPointError(f"{backbone.tag}'s features don't fit in float16")
                file.write(features.numpy().data)

"""What both ways to fit a run start from: its model's description, and the checks of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from spdlib.datasets import Dataset, Split
from spdlib.heads import head_class
from spdlib.images.views import Preprocessing, probe_min_side
from spdlib.model import build_head
from spdlib.probe import working_bytes
from spdlib.store import read_result, read_spec
from spdlib.training.config import RunConfig
from spdlib.training.features import FeatureCache, StoredFeatures
from spdlib.training.identity import run_id
from spdlib.training.machine import Machine
from spdlib.training.memory import step_bytes

#: What a probe's vectors and solver may take. With the libraries that is less than 8 GB.
PROBE_MEMORY = 6e9


@dataclass(frozen=True)
class Setting:
    """A resolved config with its images, its machine and `describe` of its backbone."""

    config: RunConfig
    dataset: Dataset
    machine: Machine
    backbone: dict[str, Any]

    @property
    def spec(self) -> dict[str, Any]:
        """The run's model.json."""
        config, probe = self.config, self.config.fit == "probe"
        kept = {"backbone", "head", "dim", "head_options", "sources", "dataset", "image_size"}
        spec = config.model_dump(mode="json", include=kept) | {
            "classes": self.dataset.classes,
            "mean": self.backbone["mean"],
            "std": self.backbone["std"],
            "decoding": self.dataset.decoding,
            "least_ranges": self.dataset.least_ranges,
            "min_side": probe_min_side(config.recipe.image_size) if probe else None,
            "reduction": "pca" if probe else "learned",
            "late_norm": True,
        }
        if config.start_from:
            start = read_spec(config.start_from)
            spec |= {key: start[key] for key in ("min_side", "reduction", "late_norm")}
        return spec

    @property
    def probe_sources(self) -> list[str]:
        """The sources that a probe stores: its own, and the last stage, which shows the bursts."""
        return list(dict.fromkeys(["last", *(self.config.sources or ())]))

    def new_head(self) -> Any:
        """The head before any fitting, with the run's seed."""
        torch.manual_seed(self.config.seed)
        return build_head(self.spec, {k: shape[2] for k, shape in self.backbone["shapes"].items()})

    def features(
        self, cache: FeatureCache, splits: Sequence[Split], sources: Sequence[str]
    ) -> list[StoredFeatures]:
        """The stored features of `splits`, with those of the mirror images for gradient steps."""
        mirror = self.config.fit == "gradient"
        return cache.splits(self.dataset, splits, Preprocessing(self.spec), sources, mirror=mirror)

    def check(self, cache: FeatureCache | None) -> None:
        """Refuse a run that could not see its images or would not fit, before any long work."""
        config, shapes = self.config, self.backbone["shapes"]
        sources = config.sources or ()
        if absent := [source for source in sources if source not in shapes]:
            offered = ", ".join(shapes)
            raise ValueError(f"{config.backbone} has no source {absent[0]!r}; it has {offered}")
        head = head_class(config.head)
        pooled = [math.prod(shapes[source][:2]) for source in sources if source != "token"]
        if pooled and min(pooled) < head.least_positions:
            size = config.recipe.image_size
            raise ValueError(
                f"at image_size={size} {config.backbone} has {min(pooled)} position, so "
                f"{head.label} would see nothing of the image; use image_size={4 * size} or more"
            )
        if config.fit == "probe" and config.dim == 1:
            raise ValueError("a probe scales each vector to unit length, so dim must be at least 2")
        if config.start_from:
            self._check_start()
        self._check_room(cache)

    def _check_start(self) -> None:
        folder = self.config.start_from
        assert folder
        start = read_result(folder)
        if "files" in start:
            same = start["files"] == self.dataset.fingerprint()
        else:  # Format 1 has the images' hash only inside its id.
            stored = start["config"] | {"head": self.config.head, "runs_dir": folder.parent}
            same = start["run_id"] == run_id(RunConfig(**stored), self.dataset)
        if not same:
            raise ValueError(
                f"start_from {self.config.start_from} was trained on other images or another split "
                "than this run, so it may have seen the images that would be scored"
            )

    def _check_room(self, cache: FeatureCache | None) -> None:
        config, classes = self.config, len(self.dataset.classes)
        features = self.new_head().out_features
        memory: float
        if config.fit == "probe":
            assert cache is not None
            memory, scratch = working_bytes(len(self.dataset.train), features, classes)
            limit = PROBE_MEMORY
            if scratch:
                preprocessing = Preprocessing(self.spec)
                missing = cache.missing_bytes(self.dataset, preprocessing, self.probe_sources)
                cache.require_disk(scratch + missing, "the features and vectors")
        else:
            images = math.ceil(config.recipe.batch_size / config.accumulation_steps)
            memory = step_bytes((features + 1) * classes, features, images / self.machine.processes)
            limit = psutil.virtual_memory().total
            if self.machine.gpu:
                limit = torch.cuda.get_device_properties(self.machine.device).total_memory
        if memory > limit:
            raise ValueError(
                f"with dim={config.dim} each image becomes {features:,} numbers, which for "
                f"{classes:,} classes would need {memory / 1e9:,.1f} GB of memory, past the limit "
                f"of {limit / 1e9:,.1f} GB; choose a smaller dim"
            )

"""Refuse a run that could not work, before any long work."""

import math
from typing import Any

import psutil
import torch

from spdlib.datasets import Dataset
from spdlib.heads import head_class, head_source
from spdlib.inference import check_spec
from spdlib.model import backbone_sources, build_head
from spdlib.probe import held_out
from spdlib.store import digest, read_result
from spdlib.training.config import RunConfig
from spdlib.training.features import FeatureCache
from spdlib.training.machine import Machine

#: What a probe's vectors and solver may take. With the libraries that is less than 8 GB.
PROBE_MEMORY = 6e9
#: A head keeps some twenty d×d matrices of each image for its backward pass, and its output is
#: half of one such matrix.
KEPT_PER_FEATURE = 40
#: The parameters that a run of format 1 hashed into its id, beside its images.
_ID_OF_FORMAT_1 = """dataset backbone pretrained freeze_backbone head head_options dim image_size
    epochs batch_size learning_rate classifier_factor weight_decay classifier_weight_decay
    milestones accumulation_steps freeze_batch_norm amp seed"""


def probe_bytes(images: int, features: int, classes: int) -> tuple[int, int]:
    """About how much memory, and how much scratch disk, a probe needs for its vectors."""
    if images <= held_out.SAMPLE_SIZE:
        return 4 * features * (2 * images + 6 * classes), 0
    return 4 * features * (3 * held_out.SAMPLE_SIZE + 8 * classes), 2 * images * features


def step_bytes(parameters: int, features: int, images: float, backbone_bytes: float = 0) -> float:
    """About what a pass over `images` images takes, if the head gives each `features` numbers.

    Each of the `parameters` that learn has a gradient and AdamW's two moments. `backbone_bytes`
    is what the backbone keeps of one image.
    """
    return 4 * 4 * parameters + images * (4 * KEPT_PER_FEATURE * features + backbone_bytes)


def check(config: RunConfig, spec: dict[str, Any], cache: FeatureCache) -> None:
    """`config` is resolved, and `spec` is the model.json that its run would write."""
    check_spec(spec)
    _check_sources(config, spec, cache.shapes)
    if config.fit == "gradient":
        _check_batches(config, cache.dataset, cache.machine)
    if config.start_from:
        _check_start(config, cache.dataset)
    _check_room(config, spec, cache)


def _check_sources(config: RunConfig, spec: dict[str, Any], shapes: dict[str, list[int]]) -> None:
    if absent := [source for source in backbone_sources(spec) if source not in shapes]:
        offered = ", ".join(shapes)
        raise ValueError(f"{config.backbone} has no source {absent[0]!r}; it has {offered}")
    head, size = head_class(config.head), spec["image_size"]
    pooled = [math.prod(shapes[source][:2]) for source in spec["sources"] if source != "token"]
    if pooled and min(pooled) < head.least_positions:
        raise ValueError(
            f"at image_size={size} {config.backbone} has {min(pooled)} position, so "
            f"{head.label} would see nothing of the image; use image_size={4 * size} or more"
        )


def _check_batches(config: RunConfig, dataset: Dataset, machine: Machine) -> None:
    passes, batch_size = config.accumulation_steps, config.recipe.batch_size
    if batch_size < 2 * passes * machine.processes:
        raise ValueError(
            f"batch_size {batch_size} is too small for {passes} accumulation_steps × "
            f"{machine.processes} processes: each pass needs two images"
        )
    if machine.processes > 1 and len(dataset.train) < 2 * machine.processes:
        raise ValueError(f"{machine.processes} processes need two training images each")


def _check_start(config: RunConfig, dataset: Dataset) -> None:
    assert config.start_from
    start, ours = read_result(config.start_from), dataset.stored_fingerprints()
    if "files" in start:
        is_same = start["files"] in ours
    else:  # Format 1 has the images' fingerprint only inside its id.
        settings = {name: start["config"][name] for name in _ID_OF_FORMAT_1.split()}
        if (source := head_source(config.head)) is not None:
            settings |= {"head": head_class(config.head).__name__, "head_source": source}
        hashes = tuple(digest(settings | {"numerics": 1, "files": files}) for files in ours)
        is_same = start["run_id"].endswith(hashes)
    if not is_same:
        raise ValueError(
            f"start_from {config.start_from} was trained on other images or another split than "
            "this run, so it may have seen the images that would be scored"
        )


def _check_room(config: RunConfig, spec: dict[str, Any], cache: FeatureCache) -> None:
    machine, classes = cache.machine, len(cache.dataset.classes)
    with torch.random.fork_rng(devices=[]):
        features = build_head(spec, cache.channels).out_features
    memory: float
    if config.fit == "probe":
        memory, scratch = probe_bytes(len(cache.dataset.train), features, classes)
        limit = PROBE_MEMORY
        if scratch:
            missing = cache.missing_bytes(spec["sources"])
            cache.require_disk(scratch + missing, "the features and vectors")
    else:
        images = math.ceil(config.recipe.batch_size / config.accumulation_steps)
        memory = step_bytes((features + 1) * classes, features, images / machine.processes)
        limit = psutil.virtual_memory().total
        if machine.gpu:
            limit = torch.cuda.get_device_properties(machine.device).total_memory
    if memory > limit:
        raise ValueError(
            f"with dim={config.dim} each image becomes {features:,} numbers, which for "
            f"{classes:,} classes would need {memory / 1e9:,.1f} GB of memory, past the limit "
            f"of {limit / 1e9:,.1f} GB; choose a smaller dim"
        )

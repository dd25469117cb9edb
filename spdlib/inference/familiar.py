"""What a run remembers of its training images, to know them again and to notice unlike ones."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from spdlib.backbone import Features, by_source
from spdlib.functional.normalise import unit_length


def summarise(features: Features) -> Tensor:
    """A small vector for each image, from the backbone's last map: (B, channels), on the CPU."""
    return unit_length(by_source(features)["last"].float().mean((2, 3))).cpu()


def remember(
    summaries: Tensor, labels: Sequence[int], groups: Sequence[int], hashes: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors of a run's training_images.safetensors."""
    return {"summaries": summaries.half(), "hashes": short_hashes(hashes)}


def short_hashes(hashes: Sequence[str]) -> Tensor:
    """Eight bytes for each content hash, as int64."""
    heads = [hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in hashes]
    return torch.tensor([int.from_bytes(head, signed=True) for head in heads], dtype=torch.int64)

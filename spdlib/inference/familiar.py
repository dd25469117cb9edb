"""What a run remembers of its training images, to know them again and to notice unlike ones.

An image is unfamiliar if its summary is farther from every class's mean summary than 95% of the
held-out training images are. Means need less room than the images' own summaries, and several
shots of one scene can't make them look closer than a new image would be.
"""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from spdlib.backbone import Features, by_source

FAMILIAR_SHARE = 0.95
_FOLDS = 20


def summarise(features: Features) -> Tensor:
    """The mean of each image's last feature map, at unit length: (B, channels), on the CPU."""
    return normalize(by_source(features)["last"].float().mean((2, 3))).cpu()


def remember(
    summaries: Tensor, labels: Sequence[int], groups: Sequence[int], hashes: Sequence[str]
) -> dict[str, Tensor]:
    """The tensors of a run's training_images.safetensors. Whole groups are held out together."""
    classes = torch.as_tensor(labels)
    folds = torch.as_tensor(groups).unique(return_inverse=True)[1] % _FOLDS
    held_out = []
    for fold in folds.unique():
        means = _class_means(summaries[folds != fold], classes[folds != fold], max(labels) + 1)
        held_out.append(_distances(summaries[folds == fold], means))
    return {
        "class_means": _class_means(summaries, classes, max(labels) + 1),
        "threshold": torch.cat(held_out).quantile(FAMILIAR_SHARE, interpolation="higher"),
        "hashes": _shortened(hashes),
    }


def is_unfamiliar(summaries: Tensor, memory: Mapping[str, Tensor]) -> list[bool]:
    """For each image, whether it is unlike those that `remember` was given."""
    return (_distances(summaries, memory["class_means"]) > memory["threshold"]).tolist()


def was_trained_on(hashes: Sequence[str], memory: Mapping[str, Tensor]) -> list[bool]:
    """For each image's content hash, whether `remember` was given it."""
    return torch.isin(_shortened(hashes), memory["hashes"]).tolist()


def _class_means(summaries: Tensor, labels: Tensor, classes: int) -> Tensor:
    """At unit length, or zero for a class with no image: (classes, channels)."""
    sums = summaries.new_zeros(classes, summaries.shape[1]).index_add(0, labels, summaries)
    return normalize(sums)


def _distances(summaries: Tensor, class_means: Tensor) -> Tensor:
    """From each summary to the nearest mean. In float64, since all may be nearly the same."""
    return torch.cdist(summaries.double(), class_means.double()).amin(1)


def _shortened(hashes: Sequence[str]) -> Tensor:
    """Eight bytes for each content hash, as int64."""
    heads = [hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in hashes]
    return torch.tensor([int.from_bytes(head, signed=True) for head in heads], dtype=torch.int64)

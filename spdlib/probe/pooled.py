"""Start a branch from the training images, and pool them with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from spdlib.joined import Branch

#: About this many positions decide the projection, and this many images a head's own weights.
PCA_POSITIONS = 2**15
STARTING_IMAGES = 128


class Examples(Protocol):
    """Labelled images whose features can be read in any order."""

    labels: Tensor

    def batches(self, source: str, indices: Tensor) -> Iterator[Tensor]:
        """These images' features in order, as float32 batches (B, channels, h, w)."""


@dataclass(frozen=True)
class Pooled:
    """A started branch, and the vectors (images, out_features) of the images that started it."""

    source: str
    branch: Branch
    vectors: Tensor
    kernel: Tensor


def start_branch(source: str, branch: Branch, train: Examples, indices: Tensor) -> Pooled:
    """Set the branch's projection, its head's own weights and its standardisation, in that order.

    None of them sees a label.
    """
    if isinstance(branch.projection, torch.nn.Conv2d):
        moment = _second_moment(train.batches(source, indices), len(indices))
        directions = principal_directions(moment, branch.width, branch.projection.groups)
        branch.projection.weight.copy_(directions[..., None, None])
    some = train.batches(source, indices[:: -(-len(indices) // STARTING_IMAGES)])
    branch.head.pooling.start_from_data(torch.cat([branch.projection(x) for x in some]))

    standardise: Any = branch.eval().standardise
    vectors = pool(source, branch, train, indices)
    mean, scale = centre_and_scale(vectors, f"the source {source!r}")
    standardise.mean.copy_(mean)
    standardise.scale.copy_(scale)
    return Pooled(source, branch, vectors, vectors @ vectors.T)


def centre_and_scale(vectors: Tensor, origin: str) -> tuple[Tensor, Tensor]:
    """Give `vectors` (images, features) mean 0 and mean square length 1, in place.

    Returns the mean and the scale that did so. `origin` names the vectors in an error.
    """
    mean = vectors.mean(0)
    length = vectors.sub_(mean).norm(dim=1).square().mean().sqrt()
    if not length > 1e-6:
        problem = "are all the same" if length.isfinite() else "are not finite"
        raise ValueError(f"the training images' vectors from {origin} {problem}")
    vectors /= length
    return mean, 1 / length


def pool(source: str, branch: Branch, examples: Examples, indices: Tensor) -> Tensor:
    """The branch's vectors of these images: (images, out_features)."""
    device = branch.get_buffer("standardise.mean").device
    vectors, start = torch.empty(len(indices), branch.out_features, device=device), 0
    for x in examples.batches(source, indices):
        vectors[start : start + len(x)] = branch(x)
        start += len(x)
    return vectors


def principal_directions(moment: Tensor, width: int, groups: int = 1) -> Tensor:
    """The top eigenvectors of each of `groups` diagonal blocks: (C, C) -> (width, C/groups)."""
    blocks = moment.unflatten(0, (groups, -1)).unflatten(2, (groups, -1)).diagonal(0, 0, 2)
    vectors = torch.linalg.eigh(blocks.permute(2, 0, 1).double())[1]
    rows = vectors.flip(2)[..., : width // groups].mT.flatten(0, 1)
    # An eigenvector's sign is arbitrary, and some heads would notice which one a device chose.
    return rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()


def _second_moment(batches: Iterator[Tensor], images: int) -> Tensor:
    """Σ xxᵀ, uncentred, over a seeded share of every image's positions."""
    generator, moment = torch.Generator().manual_seed(0), torch.zeros(())
    for batch in batches:
        x = batch.permute(0, 2, 3, 1).flatten(0, 2)
        x = x[torch.randperm(len(x), generator=generator)[: PCA_POSITIONS * len(batch) // images]]
        moment = moment + x.T @ x
    return moment

"""From features to vectors: start a head from the training images, and pool with it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from spdlib.model import Branch, JoinedHead

#: About this many positions decide the projection, and this many images a head's own weights.
PCA_POSITIONS = 2**15
STARTING_IMAGES = 128
#: How much each source counts in the joined vector's square length, beside the others.
SHARES = {"last": 1.0, "previous": 1.0, "token": 0.25}


@runtime_checkable
class Examples(Protocol):
    """Images, or other samples, whose features can be read in any order."""

    #: The number of channels of each source.
    channels: Mapping[str, int]
    #: What weighs the positions; see `spdlib.model.position_weights`.
    weighting: Sequence[str]
    device: torch.device
    #: Where a large temporary file may go. None is the system's choice.
    scratch: Path | None

    def __len__(self) -> int: ...

    def batches(self, indices: Tensor) -> Iterator[dict[str, Tensor]]:
        """These images' features in order, as a float32 map (B, channels, h, w) for each source."""


def start(head: JoinedHead, train: Examples, indices: Tensor) -> Tensor:
    """Set each branch's projection, its head's own weights and its standardisation, in that order.

    None of them sees a label. Returns the images' vectors, as `pool` now would.
    """
    for source, branch in head.branches.items():
        if isinstance(branch.projection, torch.nn.Conv2d):
            moment = _second_moment(head, source, train.batches(indices), len(indices))
            directions = principal_directions(moment, branch.width, branch.projection.groups)
            branch.projection.weight.copy_(directions[..., None, None])
        some = train.batches(indices[:: -(-len(indices) // STARTING_IMAGES)])
        _start_pooling(branch, [maps[source] for maps in some])

    vectors = pool(head, train, indices)
    widths = [branch.out_features for branch in head.branches.values()]
    total = sum(SHARES[source] for source in head.branches)
    for (source, branch), part in zip(head.branches.items(), vectors.split(widths, 1), strict=True):
        mean = part.mean(0)
        length = part.sub_(mean).norm(dim=1).square().mean().sqrt()
        if not length > 1e-6:
            problem = "are all the same" if length.isfinite() else "are not finite"
            raise ValueError(f"the training vectors from the source {source!r} {problem}")
        branch.standardise.mean.copy_(mean)
        branch.standardise.scale.copy_((SHARES[source] / total) ** 0.5 / length)
        part *= branch.standardise.scale
    return vectors


def pool(head: JoinedHead, examples: Examples, indices: Tensor) -> Tensor:
    """The head's vectors of these images: (images, out_features)."""
    vectors, done = torch.empty(len(indices), head.out_features, device=examples.device), 0
    for batch in map(head, examples.batches(indices)):
        vectors[done : done + len(batch)] = batch
        done += len(batch)
    return vectors


def principal_directions(moment: Tensor, width: int, groups: int = 1) -> Tensor:
    """The top eigenvectors of each of `groups` diagonal blocks: (C, C) -> (width, C/groups)."""
    blocks = moment.unflatten(0, (groups, -1)).unflatten(2, (groups, -1)).diagonal(0, 0, 2)
    vectors = torch.linalg.eigh(blocks.permute(2, 0, 1).double())[1]
    rows = vectors.flip(2)[..., : width // groups].mT.flatten(0, 1)
    # An eigenvector's sign is arbitrary, and some heads would notice which one a device chose.
    return rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()


def _second_moment(
    head: JoinedHead, source: str, batches: Iterator[dict[str, Tensor]], images: int
) -> Tensor:
    """Σ w·xxᵀ, uncentred, over a seeded share of every image's positions."""
    generator, moment = torch.Generator().manual_seed(0), torch.zeros(())
    for maps in batches:
        x = maps[source].permute(0, 2, 3, 1).flatten(0, 2)
        count = PCA_POSITIONS * len(maps[source]) // images
        chosen = torch.randperm(len(x), generator=generator)[:count]
        x = x[chosen]
        if (weights := head.weights(maps, source)) is not None:
            x *= weights.flatten()[chosen, None].sqrt()
        moment = moment + x.T @ x
    return moment


def _start_pooling(branch: Branch, batches: list[Tensor]) -> None:
    """Sequences of unequal lengths are handed over as one long sequence."""
    projected = [branch.projection(x) for x in batches]
    if len({x.shape[2:] for x in projected}) > 1:
        projected = [torch.cat([sequence[None] for x in projected for sequence in x], 2)]
    branch.head.pooling.start_from_data(torch.cat(projected))

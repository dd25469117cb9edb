"""A head for several of a backbone's sources, and for the probe: one branch per source."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spdlib.backbone import Features, by_source
from spdlib.functional.normalise import unit_length
from spdlib.heads import create_head


class Standardise(nn.Module):
    """(v/‖v‖ − mean)·scale, after which the training vectors have mean 0 and mean square length 1.

    This is not folded into the classifier, because iSICE's vectors are mostly one large constant,
    which would cost the classifier its precision and gradient steps their conditioning.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, vectors: Tensor) -> Tensor:
        return (unit_length(vectors) - self.mean) * self.scale


class Branch(nn.Module):
    """One source's way to a vector: (B, channels, h, w) -> (B, out_features).

    The last stage is pooled at the width `dim`, and the previous one at half of it. The class
    token is a vector already. With `reduction="learned"` the branch is an ordinary head. With
    "pca" it is a linear projection, the head's pooling and `Standardise`, as the probe needs.
    """

    def __init__(
        self,
        source: str,
        channels: int,
        head: str,
        dim: int | None,
        options: Mapping[str, Any],
        reduction: str,
    ) -> None:
        super().__init__()
        if source == "token":
            head, dim, options = "gap", None, {}
        elif source == "previous" and dim is not None:
            dim = max(2, dim // 4 * 2)  # This is even, for heads that split their channels in two.
        self.projection: nn.Module = nn.Identity()
        self.standardise: nn.Module = nn.Identity()
        if reduction == "learned":
            self.width = dim or channels
            self.head = create_head(head, channels, dim, **options)
        else:
            self.width = min(dim or channels, channels)
            self.head = create_head(head, self.width, None, **options)
            self.standardise = Standardise(self.head.out_features)
            if self.width < channels:
                layers = self.head.pooling.layers  # Stacked layers are projected apart.
                self.projection = nn.Conv2d(channels, self.width, 1, bias=False, groups=layers)
        self.out_features = self.head.out_features

    def forward(self, x: Tensor) -> Tensor:
        return self.standardise(self.head(self.projection(x)))


class JoinedHead(nn.Module):
    """A backbone's features -> its branches' vectors, end to end: (B, out_features)."""

    def __init__(self, branches: Mapping[str, Branch]) -> None:
        super().__init__()
        self.branches: Any = nn.ModuleDict(branches)
        self.out_features = sum(branch.out_features for branch in branches.values())

    @property
    def penalty(self) -> Tensor | float:
        """What the last training pass adds to the loss."""
        return sum(branch.head.penalty for branch in self.branches.values())

    def forward(self, features: Features) -> Tensor:
        maps = by_source(features)
        return torch.cat([branch(maps[source]) for source, branch in self.branches.items()], 1)

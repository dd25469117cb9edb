"""A timm backbone, a head on one or several of its sources, and a linear classifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spdlib.backbone import Features, by_source, create_backbone
from spdlib.functional.dtypes import no_autocast
from spdlib.functional.normalise import unit_length
from spdlib.heads import Head, create_head, head_class, head_settings
from spdlib.heads.options import Count, checked
from spdlib.heads.registry import Dim

#: The keywords of `create_model` that go to timm. Any other is taken for an option of the head.
TIMM_OPTIONS = ("in_chans", "drop_path_rate", "output_stride")
#: What can weigh the positions that a head pools; see `position_weights`.
WEIGHTINGS = ("attention", "centre")
CENTRE_SIGMA = 0.5


class Standardise(nn.Module):
    """(v/‖v‖ − mean)·scale, which centres the training vectors and sets their length.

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
        self.standardise: Any = nn.Identity()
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

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.standardise(self.head(self.projection(x), weights=weights))


class JoinedHead(nn.Module):
    """A backbone's features -> the vectors of a `Branch` for each source, end to end.

    `channels` has each source's number of channels, and `weighting` goes to `position_weights`.
    """

    def __init__(
        self,
        channels: Mapping[str, int],
        head: str,
        dim: int | None,
        options: Mapping[str, Any],
        reduction: str,
        weighting: Sequence[str] = (),
    ) -> None:
        super().__init__()
        branches = {s: Branch(s, c, head, dim, options, reduction) for s, c in channels.items()}
        self.branches: Any = nn.ModuleDict(branches)
        self.weighting = tuple(weighting)
        self.out_features = sum(branch.out_features for branch in branches.values())

    @property
    def penalty(self) -> Tensor | float:
        """What the last training pass adds to the loss."""
        return sum(branch.head.penalty for branch in self.branches.values())

    def weights(self, maps: Mapping[str, Tensor], source: str) -> Tensor | None:
        """The weights (B, h, w) of a source's positions, or None if they all count the same."""
        is_even = source == "token" or not self.weighting
        return None if is_even else position_weights(self.weighting, maps, source)

    def forward(self, features: Features) -> Tensor:
        maps = by_source(features)
        vectors = [branch(maps[s], self.weights(maps, s)) for s, branch in self.branches.items()]
        return torch.cat(vectors, 1)


def position_weights(weighting: Sequence[str], maps: Mapping[str, Tensor], source: str) -> Tensor:
    """The product of the named weights, with a mean of 1 in each image: (B, h, w).

    "attention" is the attention of a ViT's class token to each patch in the last block. "centre"
    is exp(−r²/2σ²), where r is the distance from the middle of the image, and 1 at an edge's.
    """
    weights = torch.ones_like(maps[source][:, 0], dtype=torch.float32)
    if "attention" in weighting:
        weights = weights * maps["attention"][:, 0]
    if "centre" in weighting:
        y, x = ((2 * torch.arange(n, device=weights.device) + 1) / n - 1 for n in weights.shape[1:])
        weights = weights * torch.exp(-(y[:, None] ** 2 + x**2) / (2 * CENTRE_SIGMA**2))
    return weights / weights.mean((1, 2), keepdim=True)


class Model(nn.Module):
    """Normalised images (B, 3, H, W) -> logits (B, num_classes), or with 0 classes the vectors.

    The other methods are those that timm's models have.
    """

    #: The keys of a run's model.json that describe the head.
    spec: dict[str, Any]

    def __init__(self, backbone: nn.Module, head: Head | JoinedHead, num_classes: int) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.head: Any = head
        self.classifier: Any = nn.Identity()
        if num_classes:
            self.classifier = nn.Linear(head.out_features, num_classes)
        self.num_classes, self.num_features = num_classes, head.out_features

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """What timm's `resolve_data_config` reads: the mean, the deviation and the input's size."""
        return self.backbone.pretrained_cfg

    def get_classifier(self) -> nn.Module:
        return self.classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Features:
        return self.backbone(images)

    def forward_head(self, features: Features, pre_logits: bool = False) -> Tensor:
        pooled = self.head(features)
        if pre_logits:
            return pooled
        # Under autocast bfloat16 would round the vector by more than iSICE's steps move it.
        with no_autocast(pooled):
            weight = getattr(self.classifier, "weight", pooled)
            return self.classifier(pooled.to(weight.dtype))


def create_model(
    backbone: str,
    head: str = "isice",
    num_classes: int = 1000,
    pretrained: bool = True,
    image_size: int | None = None,
    dim: Dim = "auto",
    *,
    sources: Sequence[str] = ("last",),
    weights: str | Path | None = None,
    timm_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Put `head` and a new classifier on a timm backbone, cut as docs/models.md describes.

    Transformers must be told their `image_size`. `weights` is a file to load in the place of timm's
    weights. `in_chans`, `drop_path_rate`, `output_stride` and all of `timm_options` go to timm.
    `dim` and the other options go to `create_head`.
    """
    for_timm = {name: options.pop(name) for name in TIMM_OPTIONS if name in options}
    for_timm |= timm_options or {}
    # These are checked first, because the backbone may take a download.
    num_classes = checked("num_classes", num_classes, Count)
    width, options = head_settings(head, dim, **options)
    layers = head_class(head).layers
    trunk = create_backbone(
        backbone, pretrained, image_size, layers, sources, weights=weights, **for_timm
    )
    spec: dict[str, Any] = {"head": head, "dim": width, "head_options": options}
    spec |= {"sources": list(trunk.sources), "reduction": "learned", "weighting": []}
    model = Model(trunk, build_head(spec, trunk.channels), num_classes)
    model.spec = spec
    return model


def build_head(spec: Mapping[str, Any], channels: Mapping[str, int]) -> Head | JoinedHead:
    """The head that a run's model.json describes, for sources with these numbers of channels."""
    name, dim, options, reduction = (spec[k] for k in ("head", "dim", "head_options", "reduction"))
    if list(spec["sources"]) == ["last"] and reduction == "learned" and not spec["weighting"]:
        return create_head(name, channels["last"], dim, **options)
    pooled = {source: channels[source] for source in spec["sources"]}
    return JoinedHead(pooled, name, dim, options, reduction, spec["weighting"])


def backbone_sources(spec: Mapping[str, Any]) -> list[str]:
    """What the backbone must return for the head of a run's model.json."""
    return [*spec["sources"], *(["attention"] if "attention" in spec["weighting"] else [])]

"""A timm backbone, a head and a linear classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from spdlib.backbone import create_backbone
from spdlib.functional.dtypes import no_autocast
from spdlib.heads import Head, create_head, head_class, head_settings
from spdlib.heads.options import Count, checked
from spdlib.heads.registry import Dim
from spdlib.joined import Branch, JoinedHead

#: The keywords of `create_model` that go to timm. Any other is taken for an option of the head.
TIMM_OPTIONS = ("in_chans", "drop_path_rate", "output_stride")


class Model(nn.Module):
    """Normalised images (B, 3, H, W) -> logits (B, num_classes), or with 0 classes the vectors."""

    def __init__(self, backbone: nn.Module, head: Head | JoinedHead, num_classes: int) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.head: Any = head
        self.classifier: Any = nn.Identity()
        if num_classes:
            self.classifier = nn.Linear(head.out_features, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        pooled = self.head(self.backbone(images))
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
    timm_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Put `head` and a new classifier on a timm backbone, cut as docs/models.md describes.

    Transformers must be told their `image_size`. `in_chans`, `drop_path_rate`, `output_stride`
    and all of `timm_options` go to timm. `dim` and the other options go to `create_head`.
    """
    for_timm = {name: options.pop(name) for name in TIMM_OPTIONS if name in options}
    for_timm |= timm_options or {}
    # These are checked first, because the backbone may take a download.
    num_classes = checked("num_classes", num_classes, Count)
    width, options = head_settings(head, dim, **options)
    layers = head_class(head).layers
    trunk = create_backbone(backbone, pretrained, image_size, layers, sources, **for_timm)
    spec: dict[str, Any] = {"head": head, "dim": width, "head_options": options}
    spec |= {"sources": trunk.sources, "reduction": "learned"}
    return Model(trunk, build_head(spec, trunk.channels), num_classes)


def build_head(spec: Mapping[str, Any], channels: Mapping[str, int]) -> Head | JoinedHead:
    """The head that a run's model.json describes, for sources with these numbers of channels."""
    name, dim, options, reduction = (spec[k] for k in ("head", "dim", "head_options", "reduction"))
    if list(spec["sources"]) == ["last"] and reduction == "learned":
        return create_head(name, channels["last"], dim, **options)
    return JoinedHead(
        {s: Branch(s, channels[s], name, dim, options, reduction) for s in spec["sources"]}
    )

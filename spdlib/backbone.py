"""timm networks, cut at their last feature map. timm is slow to import, so it is imported late."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spdlib.heads.options import Size, checked

#: Bare names that don't follow timm's default tag, which changes between its releases.
WEIGHT_TAGS = {
    "vgg16": "vgg16_bn.tv_in1k",
    "vgg19": "vgg19_bn.tv_in1k",
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.tv_in1k",
    "resnet101": "resnet101.tv_in1k",
    "resnext50": "resnext50_32x4d.tv_in1k",
    "resnext101": "resnext101_32x8d.tv_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
    "convnext_base": "convnext_base.fb_in1k",
    "swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
    "swin_base": "swin_base_patch4_window7_224.ms_in1k",
}
WEIGHT_TAGS |= {tag.partition(".")[0]: tag for tag in WEIGHT_TAGS.values()}

#: What a model can read: the last feature map, a CNN's stage before it, and a ViT's class token.
SOURCES = ("last", "previous", "token")

_TOKEN_FAMILIES = ["vision_transformer", "deit", "beit", "eva"]
_STACKING_FAMILIES = ["resnet", "convnext", "swin_transformer", "swin_transformer_v2"]

#: The last feature map alone, or a map for each source.
Features = Tensor | dict[str, Tensor]


class Backbone(nn.Module):
    """Normalised images (B, 3, H, W) -> the last feature map (B, out_channels, h, w).

    With other `sources` than ("last",) it returns a dict with a map for each. The class token is a
    map of one position.
    """

    def __init__(
        self, body: nn.Module, tag: str, cut: str, channels: dict[str, int], in_chans: int
    ) -> None:
        super().__init__()
        self.body, self.tag, self.cut = body, tag, cut
        #: The number of channels of each source that the body returns, in its order.
        self.channels = channels
        self.out_channels = channels["last"]
        self.sources: tuple[str, ...] = ("last",)
        config = _pretrained_config(tag)
        self.mean, self.std = (_per_channel(v, in_chans) for v in (config.mean, config.std))
        self.channels_last = getattr(body, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> Features:
        if images.ndim != 4 or images.shape[1] != len(self.mean):
            raise ValueError(
                f"expected images of shape (batch, {len(self.mean)}, height, width), "
                f"got {tuple(images.shape)}"
            )
        maps = self.body(images)
        if self.channels_last:
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        return select(dict(zip(self.channels, maps, strict=True)), self.sources)


def select(maps: dict[str, Tensor], sources: Sequence[str]) -> Features:
    """The maps of `sources`, in the form in which a backbone returns them."""
    return maps["last"] if tuple(sources) == ("last",) else {name: maps[name] for name in sources}


def by_source(features: Features) -> dict[str, Tensor]:
    """What a backbone returned, as a dict also if it is the last map alone."""
    return features if isinstance(features, dict) else {"last": features}


class _WithInput(nn.Module):
    """A block whose input is stacked in front of its output along the channels."""

    def __init__(self, block: nn.Module, axis: int) -> None:
        super().__init__()
        self.block = block
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.block(x)], self.axis)


class _Tokens(nn.Module):
    """A ViT's last patch tokens as a map, followed by its class token if it has one.

    They pass through the final norm: before it a few tokens are large enough to dominate any
    covariance. BEiT, EVA and average-pooled ViTs keep that norm after their pooling, and
    `late_norm` applies it to the tokens too.
    """

    def __init__(self, model: Any, layers: int, late_norm: bool) -> None:
        super().__init__()
        self.moved_norm = late_norm and _is_identity(model.norm) and not _is_identity(model.fc_norm)
        if self.moved_norm:
            model.norm = model.fc_norm
        self.indices = model.prune_intermediate_layers(layers, prune_norm=False)
        self.has_token = model.cls_token is not None
        self.model = model

    def forward(self, images: Tensor) -> list[Tensor]:
        blocks = self.model.forward_intermediates(
            images, self.indices, self.has_token, norm=True, intermediates_only=True
        )
        if not self.has_token:
            return [torch.cat(blocks, 1)]
        maps, prefixes = zip(*blocks, strict=True)
        return [torch.cat(maps, 1), prefixes[-1][:, 0, :, None, None]]


def weight_tag(name: str) -> str:
    """timm's full name, "architecture.tag", for a short or bare name."""
    if name in WEIGHT_TAGS or "." in name:
        return WEIGHT_TAGS.get(name, name)
    tag = _pretrained_config(name).tag
    return f"{name}.{tag}" if tag else name


def create_backbone(
    name: str,
    pretrained: bool = True,
    image_size: int | None = None,
    layers: int = 1,
    sources: Sequence[str] = ("last",),
    *,
    late_norm: bool = True,
    **timm_options: Any,
) -> Backbone:
    """A timm network without its classifier, its final pooling or (ViTs aside) its final norm.

    Transformers are built for `image_size`, by default the size that they were trained at. With
    `layers=2` the last two blocks' outputs are stacked along the channels, the earlier one first.
    `late_norm=False` is the cut of run folders of format 1; see `_Tokens`.
    """
    import timm
    from timm.models import is_model_in_modules

    tag = weight_tag(checked("backbone", name, str))
    fixed_size = _pretrained_config(tag).fixed_input_size
    options = timm_options | {"pretrained": checked("pretrained", pretrained, bool)}
    if image_size is not None and checked("image_size", image_size, Size) and fixed_size:
        options["img_size"] = image_size
    tokens = is_model_in_modules(tag, _TOKEN_FAMILIES)
    vgg = is_model_in_modules(tag, ["vgg"])
    stacks = tokens or vgg or is_model_in_modules(tag, _STACKING_FAMILIES)
    if layers not in (1, 2) or (layers == 2 and not stacks):
        raise ValueError(
            f"can't stack {layers} layers of {tag}; VGG, ResNet, ConvNeXt, Swin and ViT stack 2"
        )
    stages = ["previous", "last"] if "previous" in sources else ["last"]
    if not tokens:
        # VGG's last feature map in timm is its final max-pool, which is left out.
        indices = range(-len(stages) - vgg, -vgg)
        options |= {"features_only": True, "out_indices": tuple(indices)}
    try:
        body: Any = timm.create_model(tag, **options)
    except (OSError, RuntimeError) as error:
        error.add_note(f"{tag} could not be built with pretrained={pretrained}; see docs/models.md")
        raise

    if tokens:
        width, body = body.embed_dim, _Tokens(body, layers, late_norm)
        channels = {"last": width} | ({"token": width} if body.has_token else {})
        norm = "with no" if _is_identity(body.model.norm) else "after the"
        cut = f"patch tokens {norm} final norm"
    else:
        channels = dict(zip(stages, body.feature_info.channels(), strict=True))
        cut = "last ReLU, before the final max-pool" if vgg else "last stage, before any final norm"
        if layers == 2:
            _stack_last_blocks(body, tag, vgg)
    channels["last"] *= layers
    if not sources or not set(sources) <= channels.keys():
        offered = ", ".join(channels if tokens else ["last", "previous"])
        raise ValueError(f"the sources of {tag} are {offered}; got {sources!r}")
    backbone = Backbone(body, tag, cut, channels, options.get("in_chans", 3))
    backbone.sources = tuple(sources)
    return backbone


class Outline(NamedTuple):
    """What a run must know of a backbone before it is built."""

    sources: tuple[str, ...]
    #: Whether its final norm is one that timm applies after pooling; see `_Tokens`.
    late_norm: bool


@cache
def outline(tag: str) -> Outline:
    """The `Outline` of a full name. For the papers' backbones this does not import timm."""
    if tag not in WEIGHT_TAGS.values():
        from timm.models import is_model_in_modules

        if is_model_in_modules(tag, _TOKEN_FAMILIES):
            with torch.device("meta"):
                backbone: Any = create_backbone(tag, pretrained=False)
            return Outline(tuple(backbone.channels), backbone.body.moved_norm)
    return Outline(("last", "previous"), late_norm=False)


def _is_identity(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity)


def _per_channel(values: Sequence[float], channels: int) -> tuple[float, ...]:
    """The weights' own statistics, or their mean for images with another number of channels."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels


def _pretrained_config(name: str) -> Any:
    import timm

    # Also refuses "hf-hub:" and "local-dir:" names, which a foreign run folder could hold.
    if not timm.is_model(name) or (config := timm.get_pretrained_cfg(name)) is None:
        raise ValueError(
            f"unknown backbone {name!r}; choose from {', '.join(list(WEIGHT_TAGS)[:11])} "
            "or timm.list_models()"
        )
    return config


def _stack_last_blocks(body: Any, tag: str, vgg: bool) -> None:
    """Make the last block return its input as well, which is the output of the block before."""
    if vgg:
        names = list(body)
        start = max(i for i, name in enumerate(names) if isinstance(body[name], nn.Conv2d))
        block = nn.Sequential(*(body.pop(name) for name in names[start:]))
        body[names[-1]] = _WithInput(block, 1)
        return
    stage = list(body.values())[-1]
    blocks = getattr(stage, "blocks", stage)
    if len(blocks) < 2:
        raise ValueError(f"can't stack 2 layers of {tag}: its last stage has one block")
    blocks[-1] = _WithInput(blocks[-1], 3 if body.output_fmt == "NHWC" else 1)

"""timm networks, cut at their last feature map. timm is slow to import, so it is imported late."""

import hashlib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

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

#: What a head can pool: the last feature map, a CNN's stage before it, and a ViT's class token.
SOURCES = ("last", "previous", "token")

_HUB = "hf-hub:"
_STACKING_FAMILIES = ["vgg", "resnet", "convnext", "swin_transformer", "swin_transformer_v2"]
#: The only families that runs of formats 1 and 2 cut as ViTs.
_VITS_BEFORE_FORMAT_3 = ["vision_transformer", "deit", "beit", "eva"]
#: timm's layers that take one softmax. Differential attention subtracts two, and can be negative.
_SOFTMAX_ATTENTION = ("Attention", "AttentionRope", "EvaAttention", "RelPosAttention")

#: The last feature map alone, or a map for each source.
Features = Tensor | dict[str, Tensor]


class Backbone(nn.Module):
    """Normalised images (B, 3, H, W) -> the last feature map (B, out_channels, h, w).

    With other `sources` than ("last",) it returns a dict with a map for each. The class token is a
    map of one position, and "attention" is a map of one channel. `spec` holds the keys of a run's
    model.json from which `rebuild_backbone` makes this network again.
    """

    def __init__(self, spec: dict[str, Any], layers: int, sources: Sequence[str], **loading: Any):
        """`loading` has the options that tell timm which weights to load. By default none are."""
        import timm

        super().__init__()
        self.spec, self.tag, self.sources = spec, spec["backbone"], tuple(sources)
        self.mean, self.std = tuple(spec["mean"]), tuple(spec["std"])
        #: timm's description of the weights, with the mean, deviation and size that hold here.
        self.pretrained_cfg = _registered(spec["architecture"]) | {
            "mean": self.mean,
            "std": self.std,
            "input_size": (len(self.mean), spec["image_size"], spec["image_size"]),
        }
        #: The height and width of the last images, so that `save_model` needn't be told.
        self.last_size: tuple[int, int] | None = None
        stacks = spec["is_vit"] or _is_of(spec["architecture"], _STACKING_FAMILIES)
        if layers not in (1, 2) or (layers == 2 and not stacks):
            raise ValueError(
                f"can't stack {layers} layers of {self.tag}; "
                "VGG, ResNet, ConvNeXt, Swin and ViT stack 2"
            )
        options = {"model_name": spec["architecture"]} | _shape_options(spec) | loading
        #: The number of channels of each source that can be pooled.
        self.channels: dict[str, int]
        self.body: Any
        if spec["is_vit"]:
            model: Any = timm.create_model(**options)
            self.body = _Tokens(model, layers, spec["late_norm"], "attention" in sources)
            offers, self.cut = _outline_of_vit(model), self.body.cut
            self.channels = dict.fromkeys(offers.sources, model.embed_dim)
            offered = [*offers.sources, *["attention"] * offers.has_attention]
        else:
            stages = ["previous", "last"] if "previous" in sources else ["last"]
            # VGG's last feature map in timm is its final max-pool, which is left out.
            vgg = _is_of(spec["architecture"], ["vgg"])
            indices = tuple(range(-len(stages) - vgg, -vgg))
            self.body = timm.create_model(**options, features_only=True, out_indices=indices)
            self.channels = dict(zip(stages, self.body.feature_info.channels(), strict=True))
            self.cut = "last stage, before any final norm"
            if vgg:
                self.cut = "last ReLU, before the final max-pool"
            if layers == 2:
                _stack_last_blocks(self.body, self.tag, vgg)
            offered = ["last", "previous"]
        if not sources or not set(sources) <= set(offered):
            raise ValueError(f"the sources of {self.tag} are {', '.join(offered)}; got {sources!r}")
        self.out_channels = self.channels["last"] = layers * self.channels["last"]

    def forward(self, images: Tensor) -> Features:
        return select(self.maps(images), self.sources)

    def maps(self, images: Tensor) -> dict[str, Tensor]:
        """The maps of `sources`, and those that come with them for free. "last" is always one."""
        if images.ndim != 4 or images.shape[1] != len(self.mean):
            raise ValueError(
                f"expected images of shape (batch, {len(self.mean)}, height, width), "
                f"got {tuple(images.shape)}"
            )
        self.last_size = images.shape[2], images.shape[3]
        maps = self.body(images)
        if isinstance(maps, dict):
            return maps
        if getattr(self.body, "output_fmt", None) == "NHWC":
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        return dict(zip(self.channels, maps, strict=True))

    def weights_hash(self) -> str:
        """Sixteen hexadecimal digits that identify the weights, wherever they came from."""
        content = hashlib.sha256()
        for name, tensor in self.state_dict().items():
            content.update(name.encode())
            content.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return content.hexdigest()[:16]


def select(maps: dict[str, Tensor], sources: Sequence[str]) -> Features:
    """The maps of `sources`, in the form in which a backbone returns them."""
    return maps["last"] if tuple(sources) == ("last",) else {name: maps[name] for name in sources}


def by_source(features: Features) -> dict[str, Tensor]:
    """What a backbone returned, as a dict also if it is the last map alone."""
    return features if isinstance(features, dict) else {"last": features}


def weight_tag(name: str) -> str:
    """timm's full name, "architecture.tag", for a short or bare name."""
    if name in WEIGHT_TAGS or "." in name or name.startswith(_HUB):
        return WEIGHT_TAGS.get(name, name)
    tag = _registered(name).get("tag")
    return f"{name}.{tag}" if tag else name


def create_backbone(
    name: str,
    pretrained: bool = True,
    image_size: int | None = None,
    layers: int = 1,
    sources: Sequence[str] = ("last",),
    *,
    weights: str | os.PathLike | None = None,
    **timm_options: Any,
) -> Backbone:
    """A timm network without its classifier, its final pooling or (ViTs aside) its final norm.

    Transformers are built for `image_size`, by default the size that they were trained at. With
    `layers=2` the last two blocks' outputs are stacked along the channels, the earlier one first.
    `weights` is a file to load in the place of timm's weights.
    """
    tag = weight_tag(checked("backbone", name, str))
    overlay = dict(timm_options.pop("pretrained_cfg_overlay", None) or {})
    weights = weights or overlay.pop("file", None)
    if not checked("pretrained", pretrained, bool) and weights:
        raise ValueError(f"weights={weights} asks for a file to be loaded, but pretrained is False")
    architecture, config, options = _look_up(tag)
    config, options = config | overlay, options | timm_options
    loading = {key: options.pop(key) for key in list(options) if _is_loading_option(key)}
    if image_size is None:
        own = options.get("img_size")
        image_size = own if isinstance(own, int) else config["input_size"][-1]
    elif "img_size" in options:
        options["img_size"] = image_size
    spec = {
        "backbone": tag,
        "architecture": architecture,
        "timm_options": options,
        "image_size": checked("image_size", image_size, Size),
        "mean": _per_channel(config["mean"], options.get("in_chans", 3)),
        "std": _per_channel(config["std"], options.get("in_chans", 3)),
        "is_vit": "previous" not in outline(tag).sources,
        "late_norm": True,
    }
    if weights:
        overlay["state_dict"] = _read_weights(Path(weights).expanduser(), spec)
        loading["num_classes"] = 0  # The file's classifier may have any size, or be absent.
    elif pretrained:
        loading["model_name"] = tag
    try:
        backbone = Backbone(
            spec, layers, sources, pretrained=pretrained, pretrained_cfg_overlay=overlay, **loading
        )
    except (OSError, RuntimeError) as error:
        error.add_note(f"{tag} could not be built with pretrained={pretrained}; see docs/models.md")
        raise
    backbone.pretrained_cfg |= {key: config[key] for key in ("interpolation", "crop_pct")}
    origin = Path(weights).name if weights else overlay.get("hf_hub_id") or overlay.get("url")
    if pretrained and (origin or "state_dict" in overlay):
        backbone.tag = f"{architecture.partition('.')[0]}, weights from {origin or 'a state dict'}"
    return backbone


def rebuild_backbone(
    spec: Mapping[str, Any], layers: int, sources: Sequence[str], **timm_options: Any
) -> Backbone:
    """The backbone of a run's model.json, with random weights. This reads and fetches nothing."""
    keys = ("backbone", "architecture", "image_size", "mean", "std", "is_vit", "late_norm")
    own = {key: spec[key] for key in keys}
    own["timm_options"] = spec["timm_options"] | timm_options
    if refused := [key for key in own["timm_options"] if _is_loading_option(key)]:
        raise ValueError(f"timm_options may only describe the network, but has {refused[0]}")
    if own["is_vit"] is None:
        own["is_vit"] = _is_of(own["architecture"], _VITS_BEFORE_FORMAT_3)
    return Backbone(own, layers, sources)


class Outline(NamedTuple):
    """What a run must know of a backbone before it is built."""

    sources: tuple[str, ...]
    #: Whether it also offers "attention", which weighs positions and is not pooled.
    has_attention: bool = False


@cache
def outline(tag: str) -> Outline:
    """The `Outline` of a full name. For the papers' backbones this does not import timm."""
    stages = Outline(("last", "previous"))
    if tag in WEIGHT_TAGS.values():
        return stages
    import timm

    architecture, _, options = _look_up(tag)
    try:
        with torch.device("meta"):
            model = timm.create_model(architecture, **options)
    except RuntimeError:  # A few convolutional networks compute their widths with tensors.
        return stages
    # A ViT is a network from which timm can take patch tokens apart from the tokens before them.
    method = getattr(model, "forward_intermediates", lambda: None)
    is_vit = "return_prefix_tokens" in inspect.signature(method).parameters
    return _outline_of_vit(model) if is_vit else stages


def _outline_of_vit(model: Any) -> Outline:
    if not getattr(model, "has_class_token", getattr(model, "cls_token", None) is not None):
        return Outline(("last",))
    attention = getattr(model.blocks[-1], "attn", None)
    return Outline(("last", "token"), type(attention).__name__ in _SOFTMAX_ATTENTION)


class _Tokens(nn.Module):
    """A ViT's last patch tokens as a map, its class token, and on request that token's attention.

    The tokens pass through the final norm: before it a few are large enough to dominate any
    covariance. BEiT, EVA and average-pooled ViTs keep that norm after their pooling, and
    `late_norm` applies it to the tokens too, which runs of format 1 did not.
    """

    def __init__(self, model: Any, layers: int, late_norm: bool, attention: bool) -> None:
        super().__init__()
        self.cut = "patch tokens, as forward_features gives them"
        if hasattr(model, "fc_norm"):
            if late_norm and _is_identity(model.norm):
                model.norm = model.fc_norm
            norm = "with no" if _is_identity(model.norm) else "after the"
            self.cut = f"patch tokens {norm} final norm"
        self.indices = model.prune_intermediate_layers(layers, prune_norm=False)
        offers = _outline_of_vit(model)
        self.has_token = "token" in offers.sources
        self.gives_attention = attention and offers.has_attention
        if self.gives_attention:
            model.blocks[-1].attn.fused_attn = True  # the call that `_LastAttention` sees
        self.model = model

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if not self.gives_attention:
            return self._tokens(images)
        attention = _LastAttention()
        with attention:
            maps = self._tokens(images)
        patches = attention.of_first_token()[:, None, self.model.num_prefix_tokens :]
        return maps | {"attention": patches.unflatten(2, maps["last"].shape[2:])}

    def _tokens(self, images: Tensor) -> dict[str, Tensor]:
        blocks = self.model.forward_intermediates(
            images, self.indices, self.has_token, norm=True, intermediates_only=True
        )
        if not self.has_token:
            return {"last": torch.cat(blocks, 1)}
        maps, prefixes = zip(*blocks, strict=True)
        return {"last": torch.cat(maps, 1), "token": prefixes[-1][:, 0, :, None, None]}


class _LastAttention(TorchFunctionMode):
    """Keeps the arguments of the last fused attention, which does not return its weights.

    They already hold each family's norms, rotations and position bias. Unlike a hook this leaves
    no state in the model, so several threads can share one.
    """

    def __torch_function__(
        self, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            self.queries, self.keys, self.bias = args[0], args[1], kwargs.get("attn_mask")
        return function(*args, **kwargs)

    def of_first_token(self) -> Tensor:
        """softmax(q₀·k / √d + bias), averaged over the heads: (B, tokens), at least in float32."""
        dtype = torch.promote_types(self.keys.dtype, torch.float32)
        products = self.queries[:, :, :1].to(dtype) * self.keys
        scores = products.sum(-1) / self.keys.shape[-1] ** 0.5
        if self.bias is not None:
            scores = scores + self.bias[..., 0, :]
        return scores.softmax(-1).mean(1)


class _WithInput(nn.Module):
    """A block whose input is stacked in front of its output along the channels."""

    def __init__(self, block: nn.Module, axis: int) -> None:
        super().__init__()
        self.block = block
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.block(x)], self.axis)


def _is_identity(module: nn.Module) -> bool:
    return isinstance(module, nn.Identity)


def _is_of(architecture: str, families: list[str]) -> bool:
    from timm.models import is_model_in_modules

    return is_model_in_modules(architecture, families)


def _is_loading_option(key: str) -> bool:
    """Whether an option of `timm.create_model` says what to load or where, not what to build."""
    others = ("model_name", "checkpoint_path", "cache_dir", "device", "dtype")
    return key.startswith("pretrained") or key in others


def _per_channel(values: Sequence[float], channels: int) -> list[float]:
    """The weights' own statistics, or their mean for images with another number of channels."""
    return list(values) if len(values) == channels else [sum(values) / len(values)] * channels


def _registered(name: str) -> dict[str, Any]:
    """The `pretrained_cfg` of a name in timm's own list. Any other name could fetch or read."""
    import timm

    if not timm.is_model(name) or (config := timm.get_pretrained_cfg(name)) is None:
        raise ValueError(
            f"unknown backbone {name!r}; choose from {', '.join(list(WEIGHT_TAGS)[:11])}, "
            f"timm.list_models() or {_HUB}owner/name"
        )
    return config.to_dict()


@cache
def _look_up(tag: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """A full name's architecture in timm's list, its `pretrained_cfg`, and its timm options."""
    if not tag.startswith(_HUB):
        return tag, _registered(tag), {}
    from timm.models import load_model_config_from_hf

    try:
        config, architecture, options = load_model_config_from_hf(tag.removeprefix(_HUB))
    except KeyError:
        raise ValueError(f"{tag} is no timm model: its config.json names no architecture") from None
    options = {key: value for key, value in options.items() if not _is_loading_option(key)}
    return architecture, _registered(architecture) | config, options


def _shape_options(spec: Mapping[str, Any]) -> dict[str, Any]:
    fixed = _registered(spec["architecture"])["fixed_input_size"]
    return ({"img_size": spec["image_size"]} if fixed else {}) | spec["timm_options"]


def _read_weights(path: Path, spec: Mapping[str, Any]) -> dict[str, Tensor]:
    """A user's weights under timm's names. timm itself would leave missing ones at random."""
    import timm

    if not path.is_file():
        raise FileNotFoundError(f"weights: {path} is not a file")
    name = spec["architecture"]
    options: dict[str, Any] = _shape_options(spec) | {"num_classes": 0}
    model = timm.create_model(name, **options)
    # This renames the weights of a family's original code, and resizes position embeddings.
    family = import_module(timm.model_entrypoint(name).__module__)
    convert = getattr(family, "checkpoint_filter_fn", lambda state, _: state)
    try:
        state = convert(timm.models.load_state_dict(str(path), weights_only=True), model)
        wanted = {key: state[key] for key in model.state_dict() if key in state}
        missing = model.load_state_dict(wanted, strict=False).missing_keys
    except Exception as error:  # damage and foreign files show as errors of many types
        raise ValueError(f"{path} can't be read as weights of {name}: {error}") from error
    if missing := [key for key in missing if not key.startswith(("head.", "pre_logits."))]:
        raise ValueError(
            f"{path} lacks {len(missing)} of the weights of {name}, such as {missing[0]}; "
            f"its own names begin with {next(iter(state), 'nothing')}"
        )
    return model.state_dict()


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

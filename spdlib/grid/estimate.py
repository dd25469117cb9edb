"""Count a run's arithmetic and memory from its shapes, without data or a GPU."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from spdlib.backbone import create_backbone
from spdlib.datasets import Dataset, official_counts
from spdlib.datasets.record import Counts
from spdlib.heads import create_head, head_class, head_settings
from spdlib.probe import working_bytes
from spdlib.training import RunConfig
from spdlib.training.memory import step_bytes

#: A head's forward pass, in d×d matrix products. An eigendecomposition costs about 15, and
#: SICE's solver is taken to need 100 of them.
PRODUCTS = {"gap": 0, "sice": 100 * 15}
USUAL_PRODUCTS = 15


@dataclass(frozen=True)
class Estimate:
    flops: float
    bytes: float
    #: The bytes of the finished run's weights.
    disk: float


@dataclass(frozen=True)
class Trunk:
    """A backbone's figures for one image."""

    flops: int
    activations: int
    #: The positions that max-pooling keeps for its backward pass, at eight bytes each.
    indices: int
    parameters: int
    channels: int
    positions: int


def sizes(config: RunConfig, data: Dataset | None) -> Counts:
    """The numbers of classes and images: those of `data`, or without it the official ones."""
    if data is None:
        return official_counts(config.dataset, config.protocol)
    return Counts(len(data.classes), len(data.train), len(data.test))


def kind(config: RunConfig, classes: int) -> str:
    """A name that runs share if their steps take about the same time and memory."""
    recipe, (dim, defaults) = config.recipe, head_settings(config.head, config.dim)
    settings = {k: v for k, v in config.head_options.items() if v != defaults.get(k)}
    settings |= {"dim": dim} if dim else {}
    changed = {"fit", "freeze_backbone", "sources", "accumulation_steps", "amp", "compile"}
    settings |= config.model_dump(include=changed | {"augmentation"}, exclude_defaults=True)
    words = [config.backbone, config.head, *(f"{k}={v}" for k, v in settings.items())]
    many = f", {10 ** int(math.log10(classes)):,}+ classes" if classes >= 1000 else ""
    return f"{' '.join(words)} ({recipe.image_size} px, batch {recipe.batch_size}{many})"


def estimate(config: RunConfig, data: Dataset | None) -> Estimate:
    """A frozen backbone's single pass over the images is shared between runs, and left out."""
    recipe = config.recipe
    classes, train, test = sizes(config, data)
    body = trunk(config.backbone, recipe.image_size)
    channels = body.channels * head_class(config.head).layers
    features, parameters = _head(config.head, channels, config.dim)
    d = config.dim or 0

    parameters += (features + 1) * classes
    disk = 4 * (parameters + body.parameters)
    flops = 2 * (channels + d) * d * body.positions + 2 * features * classes
    flops += 2 * d**3 * PRODUCTS.get(config.head, USUAL_PRODUCTS)
    kept = 4 * channels * body.positions
    if config.fit == "probe":
        # One pass, then the kernel of all pairs of images and its eigendecomposition.
        solving = 2 * train * (train + test) * features + 2 * USUAL_PRODUCTS * train**3
        memory = working_bytes(train, features, classes)[0]
        return Estimate((train + test) * flops + solving, memory, disk)
    if not config.freeze_backbone:
        parameters += body.parameters
        flops += body.flops
        kept += (2 if config.amp else 4) * body.activations + 8 * body.indices
    # A backward pass costs two forward ones.
    return Estimate(
        flops=recipe.epochs * (3 * train + test) * flops,
        bytes=step_bytes(parameters, features, recipe.batch_size / config.accumulation_steps, kept),
        disk=disk,
    )


@cache
def trunk(name: str, image_size: int) -> Trunk:
    outputs: dict[int, torch.Tensor] = {}  # by id: an in-place layer returns its input
    pooled: list[int] = []
    with torch.device("meta"):
        backbone = create_backbone(name, pretrained=False, image_size=image_size).eval()
        for layer in backbone.modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, out: outputs.update({id(out): out}))
            if isinstance(layer, torch.nn.MaxPool2d):
                layer.register_forward_hook(lambda _, __, out: pooled.append(out.numel()))
        with FlopCounterMode(display=False) as counter:
            features = backbone(torch.empty(1, 3, image_size, image_size))
    return Trunk(
        flops=counter.get_total_flops(),
        activations=sum(output.numel() for output in outputs.values()),
        indices=sum(pooled),
        parameters=sum(weight.numel() for weight in backbone.parameters()),
        channels=features.shape[1],
        positions=features[0, 0].numel(),
    )


@cache
def _head(name: str, channels: int, dim: int | None) -> tuple[int, int]:
    """The length of the output and the number of weights."""
    head = create_head(name, channels, dim)
    return head.out_features, sum(weight.numel() for weight in head.parameters())

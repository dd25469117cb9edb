"""Count a run's arithmetic and memory from its shapes, without data or a GPU."""

from dataclasses import dataclass
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from spdlib.backbone import create_backbone
from spdlib.datasets import Dataset, official_counts
from spdlib.heads import create_head, head_class
from spdlib.training import RunConfig

#: A head's forward pass, in d×d matrix products. An eigendecomposition costs about 15, and
#: SICE's solver is taken to need 100 of them.
PRODUCTS = {"gap": 0, "sice": 100 * 15}
USUAL_PRODUCTS = 15
#: The d×d matrices that a head keeps per image for its backward pass.
KEPT = 20


@dataclass(frozen=True)
class Estimate:
    flops: float
    bytes: float


@dataclass(frozen=True)
class Trunk:
    """A backbone's figures for one image."""

    flops: int
    activations: int
    parameters: int
    channels: int
    positions: int


def estimate(config: RunConfig, data: Dataset | None) -> Estimate:
    """A frozen backbone's single pass over the images is shared between runs, and left out."""
    recipe = config.recipe
    if data is None:
        classes, train, test = official_counts(config.dataset, config.protocol)
    else:
        classes, train, test = len(data.classes), len(data.train), len(data.test)
    body = trunk(config.backbone, recipe.image_size)
    channels = body.channels * head_class(config.head).layers
    features, parameters = _head(config.head, channels, config.dim)
    d = config.dim or 0

    parameters += (features + 1) * classes
    flops = 2 * (channels + d) * d * body.positions + 2 * features * classes
    flops += 2 * d**3 * PRODUCTS.get(config.head, USUAL_PRODUCTS)
    kept = 4 * (channels * body.positions + features + d**2 * KEPT)
    if config.fit == "probe":
        # One pass, then the kernel of all pairs of images and its eigendecomposition.
        solving = 2 * train * (train + test) * features + 2 * USUAL_PRODUCTS * train**3
        return Estimate((train + test) * flops + solving, 4 * train * features + 24 * train**2)
    if not config.freeze_backbone:
        parameters += body.parameters
        flops += body.flops
        kept += (2 if config.amp else 4) * body.activations
    # A backward pass costs two forward ones. A weight has a gradient and AdamW's two moments.
    return Estimate(
        flops=recipe.epochs * (3 * train + test) * flops,
        bytes=4 * 4 * parameters + kept * recipe.batch_size / config.accumulation_steps,
    )


@cache
def trunk(name: str, image_size: int) -> Trunk:
    outputs: dict[int, torch.Tensor] = {}  # by id: an in-place layer returns its input
    with torch.device("meta"):
        backbone = create_backbone(name, pretrained=False, image_size=image_size).eval()
        for layer in backbone.modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, out: outputs.update({id(out): out}))
        with FlopCounterMode(display=False) as counter:
            features = backbone(torch.empty(1, 3, image_size, image_size))
    return Trunk(
        flops=counter.get_total_flops(),
        activations=sum(output.numel() for output in outputs.values()),
        parameters=sum(weight.numel() for weight in backbone.parameters()),
        channels=features.shape[1],
        positions=features[0, 0].numel(),
    )


@cache
def _head(name: str, channels: int, dim: int | None) -> tuple[int, int]:
    """The length of the output and the number of weights."""
    head = create_head(name, channels, dim)
    return head.out_features, sum(weight.numel() for weight in head.parameters())

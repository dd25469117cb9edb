"""Which positions of an image a trained model's decision rests on."""

from collections.abc import Callable
from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor, nn
from torch.nn.functional import interpolate

from spdlib.backbone import by_source
from spdlib.heads import Head
from spdlib.model import JoinedHead, Model

COLOURS = "RdBu_r"


@torch.no_grad()
def heat_map(
    model: Model, image: Tensor, label: int, most_side: int | None = None
) -> tuple[Tensor, int]:
    """Feature occlusion of one image (3, H, W): the map (h, w), and the predicted class.

    Entry i is how far the logit of `label`, less the mean logit, falls when the pooled feature
    at position i is replaced by the mean over positions. That works for any head, and for average
    pooling it is the class activation map, centred and divided by the number of positions.

    If the model weighs its positions, so does that mean, and the map follows the weights.
    A model that reads two stages has the same region replaced in both. A class token has no
    positions, so the map leaves its evidence out. `most_side` joins positions to save time.
    """
    maps = by_source(model.backbone(image[None]))
    sources = model.head.branches if isinstance(model.head, JoinedHead) else maps
    parts = [_occlusion(model.head, maps, source) for source in sources]
    grid = [min(side, most_side or side) for side in maps[next(iter(sources))].shape[2:]]
    cells = torch.eye(grid[0] * grid[1], device=image.device).view(-1, 1, *grid)

    def scores(masks: Tensor) -> Tensor:
        logits = model.classifier(torch.cat([part(masks) for part in parts], 1))
        return logits - logits.mean(1, keepdim=True)

    whole = scores(0 * cells[:1])[0]
    occluded = torch.cat([scores(masks) for masks in cells.split(16)])
    return (whole[label] - occluded[:, label]).view(grid).cpu(), int(whole.argmax())


def _occlusion(head: Any, maps: dict[str, Tensor], source: str) -> Callable[[Tensor], Tensor]:
    """A function from masks (B, 1, h, w) to a source's vectors with those positions replaced."""
    x, weights, standardise = maps[source], None, nn.Identity()
    if isinstance(head, JoinedHead):
        branch, weights = head.branches[source], head.weights(maps, source)
        x, head, standardise = branch.projection(x), branch.head, branch.standardise
    x = head.reduction(x)
    mean = (x if weights is None else x * weights).mean((2, 3), keepdim=True)
    pool = Head(x.shape[1], None, head.pooling)

    def vectors(masks: Tensor) -> Tensor:
        hidden = interpolate(masks, x.shape[2:], mode="nearest-exact").bool()
        each = None if weights is None else weights.expand(len(masks), -1, -1)
        return standardise(pool(torch.where(hidden, mean, x), weights=each))

    return vectors


def show_image(
    ax: Axes, image: Tensor, mean: tuple[float, ...], std: tuple[float, ...], *, grey: bool = False
) -> None:
    """Draw a normalised image (3, H, W) in its own colours, or in grey to go under a map."""
    pixels = image.cpu().permute(1, 2, 0) * torch.tensor(std) + torch.tensor(mean)
    if grey:
        pixels = pixels.mean(2, keepdim=True).expand_as(pixels)
    ax.imshow(pixels.clamp(0, 1), extent=(0, 1, 0, 1))
    ax.set(xticks=[], yticks=[], frame_on=False)


def show_heat_map(ax: Axes, heat: Tensor) -> None:
    """Lay a map over `show_image`: red for the class, blue against it, scaled to its own peak."""
    peak = float(heat.abs().max()) or 1.0
    ax.imshow(
        heat / peak,
        cmap=COLOURS,
        vmin=-1,
        vmax=1,
        alpha=0.7,
        extent=(0, 1, 0, 1),
        interpolation="catrom",
    )

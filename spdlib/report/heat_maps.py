"""Which positions of an image a trained model's decision rests on."""

from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor, nn
from torch.nn.functional import interpolate

from spdlib.backbone import by_source
from spdlib.joined import JoinedHead
from spdlib.model import Model

COLOURS = "RdBu_r"


@torch.no_grad()
def heat_map(
    model: Model, image: Tensor, label: int, most_side: int | None = None
) -> tuple[Tensor, int]:
    """Feature occlusion of one image (3, H, W): the map (h, w), and the predicted class.

    Entry i is how far the logit of `label`, less the mean logit, falls when the pooled feature
    at position i is replaced by the mean over positions. That works for any head, and for average
    pooling it is the class activation map, centred and divided by the number of positions.

    A model that reads two stages has the same region replaced in both. A class token has no
    positions, so the map leaves its evidence out. `most_side` joins positions to save time.
    """
    features = by_source(model.backbone(image[None]))
    parts = {name: _at_the_pooling(model.head, name, x) for name, x in features.items()}
    grid = [min(side, most_side or side) for side in next(iter(features.values())).shape[2:]]
    cells = torch.eye(grid[0] * grid[1], device=image.device).view(-1, 1, *grid)

    def scores(masks: Tensor) -> Tensor:
        vectors = []
        for x, finish in parts.values():
            hidden = interpolate(masks, x.shape[2:], mode="nearest-exact").bool()
            vectors.append(finish(torch.where(hidden, x.mean((2, 3), keepdim=True), x)))
        logits = model.classifier(torch.cat(vectors, 1))
        return logits - logits.mean(1, keepdim=True)

    whole = scores(0 * cells[:1])[0]
    occluded = torch.cat([scores(masks) for masks in cells.split(16)])
    return (whole[label] - occluded[:, label]).view(grid).cpu(), int(whole.argmax())


def _at_the_pooling(head: Any, source: str, x: Tensor) -> tuple[Tensor, nn.Module]:
    """A source's features as its pooling gets them, and the layers from there to its vector."""
    if not isinstance(head, JoinedHead):
        return head.reduction(x), head.pooling
    branch = head.branches[source]
    reduced = branch.head.reduction(branch.projection(x))
    return reduced, nn.Sequential(branch.head.pooling, branch.standardise)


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

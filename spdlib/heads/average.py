"""The first-order baselines."""

import torch
from torch import Tensor, nn

from spdlib.heads.options import Positive
from spdlib.heads.pooling import WeightedPooling
from spdlib.heads.registry import register_head


@register_head("gap")
class GlobalAverage(WeightedPooling):
    """The mean over positions. Size d."""

    label = "GAP"
    default_dim = None
    channel_layout = "vector"
    scale_degree = 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_features = channels

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        # The zeros outside a mask add nothing.
        return x.mean((2, 3)) if weights is None else x.sum((2, 3)) * (weights.amax(2) / x.shape[2])


@register_head("gem")
class GeneralisedMean(WeightedPooling):
    """GeM: (mean of max(xᵢ, 10⁻⁶)^p)^(1/p) (Radenović, Tolias and Chum, 2018). Size d.

    p is learned, from `power`. It gives the mean at 1, and nears the maximum as it grows.
    """

    label = "GeM"
    caveat = "Not checked against the paper. It ignores negative features, such as a probe's."
    default_dim = None
    channel_layout = "vector"

    def __init__(self, channels: int, power: Positive = 3.0) -> None:
        super().__init__()
        self.power = nn.Parameter(torch.tensor(power))
        self.out_features = channels

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x = x.flatten(2).clamp_min(1e-6)
        # Any constant may be divided out and put back, and the largest entry prevents overflow.
        largest = x.detach().amax(2, keepdim=True)
        powers = (self.power * (x / largest).log()).exp()
        mean = (powers if weights is None else powers * weights).mean(2)
        return largest.squeeze(2) * mean ** (1 / self.power)

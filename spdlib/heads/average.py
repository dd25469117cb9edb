"""The first-order baselines."""

import math

import torch
from torch import Tensor, nn

from spdlib.heads.options import Positive, Size
from spdlib.heads.pooling import BatchNorm, WeightedPooling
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
        return (x if weights is None else x * weights[..., None]).mean((2, 3))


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


@register_head("attentive")
class Attentive(WeightedPooling):
    """Efficient probing: averages under learned attention (Psomas et al., 2026).

    Each of M = min(queries, d) learned queries gives z_m = W_m Σᵢ a_mi xᵢ, where a_m is the softmax
    over i of q_mᵀxᵢ/√d and W_m has ⌈d/M⌉ rows. The output is the z_m end to end, after a batch norm
    without parameters. Its size is M·⌈d/M⌉, which is d if M divides d.
    """

    label = "Attentive"
    default_dim = None
    needs_training = True

    def __init__(self, channels: int, queries: Size = 32) -> None:
        super().__init__()
        queries = min(queries, channels)
        rows, bound = math.ceil(channels / queries), channels**-0.5
        self.queries = nn.Parameter(0.02 * torch.randn(queries, channels))
        self.values = nn.Parameter(torch.empty(queries, rows, channels).uniform_(-bound, bound))
        self.out_features = queries * rows
        self.norm = BatchNorm(self.out_features, affine=False)

    def start_from_data(self, x: Tensor) -> None:
        """The batch norm takes its statistics from x."""
        self.norm.start_from_data(self._attend(x, None))

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.norm(self._attend(x, weights))

    def _attend(self, x: Tensor, weights: Tensor | None) -> Tensor:
        x = x.flatten(2)
        queries = self.queries.to(x.dtype) / math.sqrt(x.shape[1])
        scores = queries.expand(x.shape[0], -1, -1) @ x  # (B, M, n)
        if weights is not None:
            scores = torch.where(weights > 0, scores + weights.clamp_min(1e-30).log(), -torch.inf)
        averages = scores.softmax(2) @ x.mT  # (B, M, d)
        return torch.einsum("bmd,mrd->bmr", averages, self.values.to(x.dtype)).flatten(1)

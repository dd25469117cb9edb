"""Heads that average the positions: evenly, under attention, or around a codebook's centres."""

import math

import torch
from torch import Tensor, nn

from spdlib.functional.normalise import post, unit_length
from spdlib.heads.options import Positive, Size
from spdlib.heads.pooling import BatchNorm, WeightedPooling
from spdlib.heads.registry import built_in
from spdlib.heads.weights import as_counts

_K_MEANS_POINTS, _K_MEANS_STEPS = 8192, 15


@built_in("gap")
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


@built_in("gem")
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


@built_in("attentive")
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


def _k_means(points: Tensor, k: int) -> Tensor:
    """Lloyd's algorithm on shuffled points (N, d), from the first k of them: (k, d)."""
    centres = points[torch.arange(k) % len(points)]
    for _ in range(_K_MEANS_STEPS):
        nearest = (centres.square().sum(1) - 2 * points @ centres.T).argmin(1)
        members = nn.functional.one_hot(nearest, k).T.to(points.dtype)
        counts = members.sum(1, keepdim=True)
        centres = torch.where(counts > 0, members @ points / counts, centres)
    return centres


class _Codebook(WeightedPooling):
    """Centres c_k and the soft assignment a_ik = softmax over k of w_kᵀxᵢ + b_k.

    c, w and b are learned apart. They start where a_ik ∝ exp(−sharpness·‖xᵢ − c_k‖²).
    """

    scale_degree = 0

    def __init__(self, channels: int, clusters: int, sharpness: float) -> None:
        super().__init__()
        centres = unit_length(torch.randn(clusters, channels))
        self.centres = nn.Parameter(centres)
        self.weight = nn.Parameter(2 * sharpness * centres)
        self.bias = nn.Parameter(torch.full((clusters, 1), -sharpness))

    def start_from_data(self, x: Tensor) -> None:
        """The centres come from k-means, and the sharpness is fitted as NetVLAD's authors do.

        At that sharpness a position's nearest centre typically outweighs the next by 100 to 1.
        """
        points = x.movedim(1, -1).flatten(0, -2)
        points = unit_length(points[torch.randperm(len(points))[:_K_MEANS_POINTS]])
        centres = _k_means(points, len(self.centres))
        nearest = torch.cdist(points, centres).square().sort().values[:, :2]
        # The floor is for features that are all alike, and for a single centre.
        sharpness = math.log(100) / (nearest[:, -1] - nearest[:, 0]).mean().clamp_min(1e-3)
        self.centres.copy_(centres)
        self.weight.copy_(2 * sharpness * centres)
        self.bias.copy_(-sharpness * centres.square().sum(1, keepdim=True))

    def assign(self, x: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The positions at unit length, (B, n, d), and their assignments, (B, clusters, n)."""
        x = unit_length(x.flatten(2), dim=1)
        weight = self.weight.to(x.dtype).expand(len(x), -1, -1)
        shares = torch.baddbmm(self.bias.to(x.dtype), weight, x).softmax(1)
        return x.mT, shares if weights is None else shares * weights


@built_in("netvlad")
class NetVLAD(_Codebook):
    """NetVLAD (Arandjelović et al., 2016), of size clusters·d.

    Centre k gives V_k = Σᵢ a_ik(xᵢ − c_k). Each V_k is scaled to unit length, and then the whole.
    """

    label = "NetVLAD"
    caveat = "Gradient runs start from random centres and our sharpness; probes use k-means."

    def __init__(self, channels: int, clusters: Size = 64, sharpness: Positive = 10.0) -> None:
        super().__init__(channels, clusters, sharpness)
        self.out_features = clusters * channels

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x, a = self.assign(x, None if weights is None else as_counts(weights))  # V_k is a sum.
        residuals = a @ x - a.sum(2, keepdim=True) * self.centres.to(x.dtype)
        return unit_length(unit_length(residuals).flatten(1))


@built_in("netfv")
class NetFV(_Codebook):
    """NetFV (Lin, RoyChowdhury and Maji, 2018), of size 2·clusters·d.

    Centre k gives the means of a_ik(xᵢ − c_k) and of a_ik(xᵢ − c_k)². The output is post of them.
    """

    label = "NetFV"
    caveat = "Not checked against the paper; input scaling and starting values follow our NetVLAD."

    def __init__(self, channels: int, clusters: Size = 32, sharpness: Positive = 10.0) -> None:
        super().__init__(channels, clusters, sharpness)
        self.out_features = 2 * clusters * channels

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x, a = self.assign(x, weights)
        centres = self.centres.to(x.dtype)
        # Expanding the square avoids the (B, clusters, n, d) residuals.
        moment = a @ x
        first = moment - a.sum(2, keepdim=True) * centres
        second = a @ x.square() - centres * (moment + first)
        return post(torch.cat([first, second], 2).flatten(1) / x.shape[1])

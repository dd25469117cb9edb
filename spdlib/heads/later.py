"""Second-order heads that the tables of ReDro and iSICE don't include."""

import math

import torch
from torch import Tensor, nn

from spdlib.functional import roots
from spdlib.functional.covariance import gram
from spdlib.functional.normalise import unit_length
from spdlib.functional.triangle import triangle_size, upper_triangle
from spdlib.heads.options import NonNegative, Size
from spdlib.heads.pooling import CovariancePooling, MomentPooling, WeightedPooling
from spdlib.heads.registry import register_head


@register_head("maxexp")
class MaxExp(CovariancePooling):
    """Spectral MaxExp: I − (I − Σ/tr Σ)^power (Koniusz and Zhang, 2021). Size d(d+1)/2.

    Without `centred`, XXᵀ/n takes the place of Σ, as in the paper.
    """

    label = "MaxExp"
    caveat = "Not checked against the paper, which does not centre and takes powers of 20 to 100."
    channel_layout = "triangle"
    scale_degree = 0

    def __init__(self, channels: int, power: Size = 150, centred: bool = True) -> None:
        super().__init__()
        self.power, self.ignores_mean = power, centred
        self.least_positions = 2 if centred else 1
        self.out_features = triangle_size(channels)

    def forward(self, x: Tensor) -> Tensor:
        return roots.maxexp(x.flatten(2), self.power, centred=self.ignores_mean)


@register_head("g2denet")
class GaussianEmbedding(MomentPooling):
    """G²DeNet: the root of [[Σ + μμᵀ, μ], [μᵀ, 1]] (Wang, Li and Zhang, 2017). Size (d+1)(d+2)/2.

    μ is the mean of the xᵢ. `ridge` adds that share of the mean eigenvalue to the diagonal.
    """

    label = "G²DeNet"
    caveat = "Not checked against the paper."
    is_triangle = True

    def __init__(self, channels: int, ridge: NonNegative = 0.0) -> None:
        super().__init__()
        self.ridge = ridge
        self.out_features = triangle_size(channels + 1)

    def forward(self, x: Tensor) -> Tensor:
        # The matrix is XXᵀ/n of the features with one more channel, of ones.
        x = nn.functional.pad(x.flatten(2), (0, 0, 0, 1), value=1.0)
        return roots.mpn_cov(x, 0.5, self.ridge, centred=False)


@register_head("deepbdc")
class BrownianDistance(MomentPooling):
    """DeepBDC: the distances between channels, doubly centred (Xie et al., 2022). Size d(d+1)/2.

    A_ab = √(τ‖r_a − r_b‖²/n + 10⁻⁵) for the rows r of X, where τ is learned, from 1/2. A's row
    means and column means are subtracted, and its overall mean is added.
    """

    label = "DeepBDC"
    channel_layout = "triangle"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.5)))
        self.out_features = triangle_size(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2)
        inner = gram(x - x.mean(1, keepdim=True))  # The same distances, with less to cancel.
        lengths = inner.diagonal(dim1=1, dim2=2)[..., None]
        squares = torch.add(lengths + lengths.mT, inner, alpha=-2).relu()
        a = (squares * (self.log_temperature.exp() / x.shape[2]) + 1e-5).sqrt()
        means = a.mean(2, keepdim=True)
        offsets = means - means.mean(1, keepdim=True) / 2
        return upper_triangle(a - (offsets + offsets.mT))


@register_head("moment_probing")
class MomentProbing(WeightedPooling):
    """Moment Probing: cross-products between groups of channels, convolved (Gao et al., 2023).

    The positions are projected to `groups` groups of `width` channels, which share a layer norm.
    Each group, less its overall mean, is multiplied with the next, and the columns of the product
    are scaled to unit length. The products form an image, which passes a 3×3 convolution of stride
    2, a GELU and another such convolution. The size is (groups − 1)·((width − 3) // 4)².
    """

    label = "Moment Probing"
    caveat = "The second-order branch alone: the authors average its logits with the class token's."
    needs_training = True
    default_dim = None

    def __init__(self, channels: int, groups: Size = 4, width: Size = 128) -> None:
        super().__init__()
        if groups < 2 or width < 7:
            raise ValueError(
                f"moment_probing needs groups >= 2 and width >= 7, got {groups} and {width}"
            )
        self.projection = nn.Linear(channels, groups * width)
        self.norm = nn.LayerNorm(width)
        self.convolutions = nn.Sequential(
            nn.Conv2d(groups - 1, groups - 1, 3, stride=2, bias=False),
            nn.GELU(),
            nn.Conv2d(groups - 1, groups - 1, 3, stride=2, bias=False),
        )
        self.groups = groups
        self.out_features = (groups - 1) * ((width - 3) // 4) ** 2

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        h = self.projection(x.flatten(2).mT).unflatten(2, (self.groups, -1))
        h = self.norm(h.transpose(1, 2))  # (B, groups, n, width)
        share = 1.0 if weights is None else weights[..., None]
        h = h - (h.mean(3, keepdim=True) * share).mean(2, keepdim=True)
        first = h[:, :-1] if weights is None else h[:, :-1] * share
        products = unit_length(first.mT @ h[:, 1:], dim=2)
        return self.convolutions(products).flatten(1)

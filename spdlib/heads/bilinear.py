"""Heads that work on the entries of XXᵀ/n. "post" is the signed root, and then unit length."""

import math

import torch
from torch import Tensor, nn

from spdlib.functional.covariance import gram, gram_triangle
from spdlib.functional.normalise import post, unit_length
from spdlib.functional.triangle import triangle_size, upper_triangle
from spdlib.heads.options import Fraction, Size
from spdlib.heads.pooling import MomentPooling
from spdlib.heads.registry import built_in


def _bilinear_vector(x: Tensor) -> Tensor:
    """post(XXᵀ/n) on the upper triangle: (B, d, n) -> (B, d(d+1)/2)."""
    return post(gram_triangle(x) / x.shape[-1])


@built_in("bcnn")
class Bilinear(MomentPooling):
    """post(XXᵀ/n) (Lin, RoyChowdhury and Maji, 2015), on the triangle alone. Size d(d+1)/2."""

    label = "BCNN"
    channel_layout = "triangle"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.out_features = triangle_size(channels)

    def forward(self, x: Tensor) -> Tensor:
        return _bilinear_vector(x.flatten(2))


@built_in("lrbp")
class LowRankBilinear(MomentPooling):
    """Low-rank bilinear pooling (Kong and Fowlkes, 2017): post(ZZᵀ/n), of size m(m+1)/2.

    Z = PX, where the learned projection P has m = min(max_width, d) rows.
    """

    label = "LRBP"
    is_triangle = True
    caveat = (
        "The authors' quick-training form, without the classifier's rank limit; "
        "gradient runs start the projection at random, and only probes from PCA."
    )

    def __init__(self, channels: int, max_width: Size = 100) -> None:
        super().__init__()
        width = min(max_width, channels)
        self.projection = nn.Parameter(nn.init.orthogonal_(torch.empty(width, channels)))
        self.out_features = triangle_size(width)

    def start_from_data(self, x: Tensor) -> None:
        """P's rows become the leading eigenvectors of the positions' second moment."""
        _, vectors = torch.linalg.eigh(gram(x.flatten(2)).sum(0).cpu().double())
        self.projection.copy_(vectors.T.flip(0)[: len(self.projection)])

    def forward(self, x: Tensor) -> Tensor:
        return _bilinear_vector(self.projection.to(x.dtype).expand(len(x), -1, -1) @ x.flatten(2))


@built_in("run")
class RankOneUpdate(MomentPooling):
    """post(X′X′ᵀ/n), with X′ = X − damping·vvᵀX (Yu, Cai and Li, 2020). Size d(d+1)/2.

    v nears the top eigenvector of XXᵀ through `iterations` steps of the power method.
    """

    label = "RUN"
    is_triangle = True
    caveat = "Not checked against the paper; the defaults and the fixed start vector are ours."
    start: Tensor

    def __init__(self, channels: int, iterations: Size = 2, damping: Fraction = 0.6) -> None:
        super().__init__()
        self.iterations = iterations
        self.damping = damping
        self.register_buffer("start", torch.randn(channels))
        self.out_features = triangle_size(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2)
        v = self.start.to(x.dtype).expand(len(x), 1, -1)  # A row: (B, 1, d).
        for _ in range(self.iterations):
            # Rescaling halfway keeps the squared length of XXᵀv within float32's range.
            v = unit_length(unit_length(v @ x) @ x.mT)
        return _bilinear_vector(torch.addcmul(x, v.mT, v @ x, value=-self.damping))


@built_in("deepbdc")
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

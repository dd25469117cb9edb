"""Heads that shorten a second- or higher-order feature with learned factors."""

import math
from functools import reduce

import torch
from torch import Tensor, nn

from spdlib.functional.covariance import centre, gram
from spdlib.functional.normalise import post, signed_root, unit_length
from spdlib.heads.options import Size
from spdlib.heads.pooling import BatchNorm, MomentPooling, Pooling, WeightedPooling
from spdlib.heads.registry import built_in
from spdlib.heads.sketch import Degree, random_signs
from spdlib.heads.weights import as_counts, mean_and_deviations, normalise_within, root

#: Entries of a projected batch made at a time on a CPU, where larger ones fall out of the cache.
CPU_CHUNK = 2**19


def summed_products(x: Tensor, factors: Tensor, power: int = 1) -> Tensor:
    """Σᵢ ((W₁xᵢ) ∘ … ∘ (W_r xᵢ))^power: x (B, d, n) and factors (r, D, d) -> (B, D)."""
    images, channels, positions = x.shape
    count, size, _ = factors.shape
    # Degree 2 is also the diagonal of W₁(XXᵀ)W₂ᵀ, whose cost hardly grows with n.
    by_gram = count * power == 2 and channels * (size + positions) < count * size * positions
    rows = gram(x) if by_gram else x.mT.contiguous()
    step = size if x.is_cuda else max(64, CPU_CHUNK // max(1, images * rows.shape[1]))
    sums = []
    for part in factors.to(x.dtype).split(step, 1):
        weights = part.unbind()
        if by_gram:
            terms = rows @ weights[0].T * weights[-1].T.contiguous()
        else:
            terms = reduce(torch.mul, [rows @ weight.T for weight in weights] * power)
        sums.append(terms.sum(1))
    return torch.cat(sums, 1)


@built_in("hihca")
class HigherOrderIntegration(WeightedPooling):
    """post(Σᵢ (W₁xᵢ) ∘ … ∘ (W_r xᵢ)), r = degree, over two layers (Cai, Zuo and Zhang, 2017).

    The input holds the channels of two layers, the earlier first, and each half has a learned
    scale. The output's length is `size`. `lower_degrees` puts the mean of the xᵢ and the terms of
    degree 2 to r − 1 in front, which makes the length d + (r − 1)·size.
    """

    label = "HIHCA"
    needs_training = True
    layers = 2
    caveat = "Pools the last two blocks, each reduced; the authors use VGG-16's at full width."

    def __init__(
        self, channels: int, degree: Degree = 2, size: Size = 8192, lower_degrees: bool = False
    ) -> None:
        super().__init__()
        if channels % 2:
            raise ValueError(f"hihca pools two layers, so its width must be even, got {channels}")
        self.lower_degrees = lower_degrees
        self.scales = nn.Parameter(torch.tensor([0.5, 1.0]))
        self.factors = nn.ParameterList(
            random_signs(r, size, channels) / math.sqrt(size)
            for r in range(2 if lower_degrees else degree, degree + 1)
        )
        self.out_features = channels * lower_degrees + size * len(self.factors)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x = x.flatten(2) * self.scales.to(x.dtype).repeat_interleave(x.shape[1] // 2)[:, None]
        terms = [
            summed_products(x if weights is None else x * root(as_counts(weights), len(w)), w)
            for w in self.factors
        ]
        if self.lower_degrees:
            terms.insert(0, (x if weights is None else x * weights).mean(2))
        return post(torch.cat(terms, 1))


@built_in("smso")
class StatisticallyMotivated(Pooling):
    """BN(√(2·w_jᵀΣw_j)) for `size` learned directions w_j (Yu and Salzmann, 2018).

    BN is batch norm, and Σ is the covariance of BN(X).
    """

    label = "SMSO"
    needs_training = True
    least_positions = 2
    caveat = "The authors' code has several forms; the output size and no final ReLU are ours."

    def __init__(self, channels: int, size: Size = 2048) -> None:
        super().__init__()
        self.input_norm = BatchNorm(channels)
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(size, channels)))
        self.output_norm = BatchNorm(size)
        self.out_features = size

    def start_from_data(self, x: Tensor) -> None:
        """Both batch norms take their statistics from x."""
        x = self.input_norm.start_from_data(x.flatten(2))
        self.output_norm.start_from_data(self._deviations(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.output_norm(self._deviations(self.input_norm(x.flatten(2))))

    def weighted(self, x: Tensor, weights: Tensor) -> Tensor:
        x = normalise_within(self.input_norm, x.flatten(2), weights > 0)
        _, x = mean_and_deviations(x[..., None], weights)
        return self.output_norm(self._deviations(x.flatten(2)))

    def _deviations(self, x: Tensor) -> Tensor:
        variances = summed_products(centre(x), self.weight[None], power=2) / x.shape[2]
        return signed_root(2 * variances)


@built_in("tkpf")
class KroneckerFactorised(MomentPooling):
    """post of the mean of (RX)(LX)ᵀ/n over `pairs` learned L and R (Yu, Cai and Li, 2022).

    L = I_r ⊗ L′ and R = R′ ⊗ I_r are `width` × d, so the size is width². r is the largest number
    up to `max_blocks` that divides both `width` and d.
    """

    label = "TKPF"
    needs_training = True
    caveat = "The sizes, starting values and averaging are our reading of the paper's abstract."

    def __init__(
        self, channels: int, width: Size = 96, max_blocks: Size = 32, pairs: Size = 2
    ) -> None:
        super().__init__()
        common = math.gcd(width, channels)
        r = max(r for r in range(1, min(common, max_blocks) + 1) if common % r == 0)
        shape, deviation = (pairs, width // r, channels // r), math.sqrt(r / channels)
        self.blocks = r
        self.left = nn.Parameter(torch.randn(shape) * deviation)
        self.right = nn.Parameter(torch.randn(shape) * deviation)
        self.out_features = width * width

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2).contiguous()  # Each product below would copy channels-last features.
        products = []
        for left, right in zip(self.left.to(x.dtype), self.right.to(x.dtype), strict=True):
            # L′ mixes the channels within each run of d/r, and R′ those that lie r apart.
            lx = left.expand(len(x), self.blocks, -1, -1) @ x.unflatten(1, (self.blocks, -1))
            rx = right.expand(len(x), -1, -1) @ x.unflatten(1, (-1, self.blocks)).flatten(2)
            products.append(rx.unflatten(2, (self.blocks, -1)).flatten(1, 2) @ lx.flatten(1, 2).mT)
        return post(torch.stack(products).mean(0).flatten(1) / x.shape[2])


@built_in("moment_probing")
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

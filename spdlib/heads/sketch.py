"""Heads that shorten a bilinear or higher-order feature with a fixed random map."""

import math
from typing import Annotated

import torch
from torch import Tensor, nn

from spdlib.functional.normalise import post, unit_length
from spdlib.functional.roots import bilinear_root
from spdlib.heads.options import Positive, Rule, Size, Steps
from spdlib.heads.pooling import MomentPooling, Pooling, WeightedPooling
from spdlib.heads.registry import register_head
from spdlib.heads.tensor_sketch import mean_bilinear_sketch, mean_sketches, random_signs

Degree = Annotated[int, Rule("an integer >= 2", lambda value: value >= 2)]


class _CountSketches(Pooling):
    """`count` independent count sketches into `size` bins, saved with the model."""

    hashes: Tensor
    signs: Tensor

    def __init__(self, channels: int, count: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("hashes", torch.randint(size, (count, channels)))
        self.register_buffer("signs", random_signs(count, channels))


@register_head("cbp")
class CompactBilinear(_CountSketches, MomentPooling):
    """post of the mean tensor sketch TS₂(xᵢ) (Gao et al., 2016). Its length is `size`."""

    label = "CBP"

    def __init__(self, channels: int, size: Size = 8192) -> None:
        super().__init__(channels, 2, size)
        self.out_features = size

    def forward(self, x: Tensor) -> Tensor:
        signs = self.signs.to(x.dtype)
        return post(mean_bilinear_sketch(x.flatten(2), self.hashes, signs, self.size))


@register_head("kp")
class KernelPooling(_CountSketches, WeightedPooling):
    """post of the mean of [α₀, α₁xᵢ, α₂TS₂(xᵢ), …, α_p TS_p(xᵢ)] (Cui et al., 2017).

    p is `degree`, each xᵢ has unit length, and the size is 1 + d + (p − 1)·size. The α are learned,
    and start as the series of the kernel exp(−gamma·‖x − y‖²).
    """

    label = "KP"
    caveat = "Not checked against the paper; unit-length inputs and the kernel's width are ours."
    scale_degree = 0

    def __init__(
        self, channels: int, degree: Degree = 4, size: Size = 4096, gamma: Positive = 1.0
    ) -> None:
        super().__init__(channels, degree, size)
        j = torch.arange(degree + 1.0)
        log_series = j * math.log(2 * gamma) - 2 * gamma - torch.lgamma(j + 1)
        self.alpha = nn.Parameter(torch.exp(log_series / 2))
        self.out_features = 1 + channels + (degree - 1) * size

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        x = unit_length(x.flatten(2), dim=1)
        weighted = x if weights is None else x * weights
        sketches = mean_sketches(weighted, x, self.hashes, self.signs.to(x.dtype), self.size)
        terms = [x.new_ones(len(x), 1), weighted.mean(2), *sketches.unbind(1)]
        return post(torch.cat([a * term for a, term in zip(self.alpha, terms, strict=True)], 1))


@register_head("fcbn")
class ShiftedMaclaurin(MomentPooling):
    """post of the first `shifts` wrapped diagonals of W₁RW₂ᵀ (Yu, Li and Li, 2021).

    R is the root of XXᵀ/n that improved_bcnn takes, and each W is `rows` × d with fixed entries
    ±1/√d. The size is rows·shifts.
    """

    label = "FCBN"
    caveat = "The shifted random map and its sizes are our reading of the paper's abstract."
    projections: Tensor

    def __init__(
        self, channels: int, rows: Size = 256, shifts: Size = 16, iterations: Steps = 5
    ) -> None:
        super().__init__()
        if shifts > rows:
            raise ValueError(f"fcbn's shifts must be at most its rows ({rows}), got {shifts}")
        self.shifts = shifts
        self.iterations = iterations
        self.register_buffer("projections", random_signs(2, rows, channels) / math.sqrt(channels))
        self.out_features = rows * shifts

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.projections.to(x.dtype)
        root = bilinear_root(x.flatten(2), self.iterations)
        shifted = torch.cat([right, right[: self.shifts - 1]]).unfold(0, self.shifts, 1)
        return post(torch.einsum("bdj,jds->bjs", root @ left.T, shifted).flatten(1))

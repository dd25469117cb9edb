"""Heads that shorten a bilinear or higher-order feature with a fixed random map.

A count sketch C adds sign[c]·x[c] into bin hash[c] of `size`. The tensor sketch TS_p(x) is the
circular convolution of C₁x, …, C_p x, and its inner products estimate (xᵀy)^p. Throughout, `hashes`
and `signs` are (p, d), with a row for each count sketch.
"""

import math
from itertools import accumulate
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.fft import irfft, rfft

from spdlib.functional.covariance import gram
from spdlib.functional.derivatives import (
    is_transformed,
    use_custom_backward,
    with_autograd_fallback,
)
from spdlib.functional.normalise import post, unit_length
from spdlib.functional.roots import frobenius_root
from spdlib.functional.triangle import symmetric_matrix
from spdlib.heads.options import Positive, Rule, Size, Steps
from spdlib.heads.pooling import MomentPooling, Pooling, WeightedPooling
from spdlib.heads.registry import built_in

Degree = Annotated[int, Rule("an integer >= 2", lambda value: value >= 2)]
#: Entries of a count sketch made at a time: a CPU wants them in cache, a GPU wants few launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24


class _CountSketches(Pooling):
    """`count` independent count sketches into `size` bins, saved with the model."""

    hashes: Tensor
    signs: Tensor

    def __init__(self, channels: int, count: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("hashes", torch.randint(size, (count, channels)))
        self.register_buffer("signs", random_signs(count, channels))


@built_in("cbp")
class CompactBilinear(_CountSketches, MomentPooling):
    """post of the mean tensor sketch TS₂(xᵢ) (Gao et al., 2016). Its length is `size`."""

    label = "CBP"

    def __init__(self, channels: int, size: Size = 8192) -> None:
        super().__init__(channels, 2, size)
        self.out_features = size

    def forward(self, x: Tensor) -> Tensor:
        signs = self.signs.to(x.dtype)
        return post(mean_bilinear_sketch(x.flatten(2), self.hashes, signs, self.size))


@built_in("kp")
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


@built_in("fcbn")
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
        root = symmetric_matrix(frobenius_root(x.flatten(2), self.iterations))
        shifted = torch.cat([right, right[: self.shifts - 1]]).unfold(0, self.shifts, 1)
        return post(torch.einsum("bdj,jds->bjs", root @ left.T, shifted).flatten(1))


def random_signs(*shape: int) -> Tensor:
    """Independent draws of ±1."""
    return torch.randint(2, shape) * 2.0 - 1


def add_into_bins(values: Tensor, bins: Tensor, size: int) -> Tensor:
    """Add values[..., c] into bin bins[c], in the same order every time: (..., size)."""
    sums = values.new_zeros(*values.shape[:-1], size)
    if values.is_cuda:  # There scatter_add races, while index_put sorts first.
        return sums.movedim(-1, 0).index_put((bins,), values.movedim(-1, 0), True).movedim(0, -1)
    add = sums.scatter_add if is_transformed() else sums.scatter_add_
    return add(-1, bins.expand_as(values), values)


def mean_bilinear_sketch(x: Tensor, hashes: Tensor, signs: Tensor, size: int) -> Tensor:
    """The mean of TS₂(xᵢ): (B, d, n) -> (B, size).

    It is a count sketch of XXᵀ/n, which needs no transform of each position.
    """
    bins = (hashes[0, :, None] + hashes[1]) % size
    weights = torch.outer(signs[0], signs[1]) / x.shape[-1]
    return add_into_bins((gram(x) * weights).flatten(1), bins.flatten(), size)


@with_autograd_fallback
def mean_sketches(weighted: Tensor, x: Tensor, hashes: Tensor, signs: Tensor, size: int) -> Tensor:
    """The means of wᵢTS₂(xᵢ), …, wᵢTS_p(xᵢ): (B, d, n) -> (B, p − 1, size).

    `weighted` holds the wᵢxᵢ. It goes into the first count sketch, in which each TS_j is linear.
    """
    if len(x) == 0:  # The FFT refuses an empty batch.
        return x[:, :1, :1].expand(0, len(hashes) - 1, size)
    positions = x.shape[-1]
    rows = max(1, (GPU_CHUNK if x.is_cuda else CPU_CHUNK) // size)
    sums, sketch_sums = [], _SketchSums.apply if use_custom_backward(weighted, x) else _sketch_sums
    for images in torch.stack([weighted.mT, x.mT]).split(max(1, rows // positions), 1):
        parts = [sketch_sums(part, hashes, signs, size) for part in images.split(rows, 2)]
        sums.append(torch.stack(parts).sum(0))
    return torch.cat(sums) / positions


def _spectra(pair: Tensor, hashes: Tensor, signs: Tensor, size: int) -> list[Tensor]:
    """S_k = FFT(C_k xᵢ): the wᵢxᵢ and the xᵢ, (2, B, n, d) -> p tensors of (B, n, size/2 + 1)."""
    weighted, x = pair.unbind()
    return [
        rfft(add_into_bins((x if k else weighted) * signs[k], hashes[k], size))
        for k in range(len(hashes))
    ]


def _sketch_sums(pair: Tensor, hashes: Tensor, signs: Tensor, size: int) -> Tensor:
    """Σᵢ wᵢTS_j(xᵢ) for j = 2..p: (2, B, n, d) -> (B, p − 1, size)."""
    _, *products = accumulate(_spectra(pair, hashes, signs, size), torch.mul)
    return irfft(torch.stack([product.sum(1) for product in products], 1), size)


class _SketchSums(torch.autograd.Function):
    """`_sketch_sums` with a backward pass that needs little memory.

    Autograd would keep every position's spectra, about 100 MB an image at the default size and
    784 positions. This keeps the features and transforms them again.
    """

    @staticmethod
    def forward(ctx: Any, pair: Tensor, hashes: Tensor, signs: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(pair, hashes, signs)
        return _sketch_sums(pair, hashes, signs, size)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        pair, hashes, signs = ctx.saved_tensors
        x, size = pair[1], grad.shape[-1]
        spectra = _spectra(pair, hashes, signs, size)
        before = list(accumulate(spectra[:-1], torch.mul))
        # A convolution's gradient is a correlation: it conjugates all the other spectra. It is
        # cheaper to conjugate the gradient's alone, which mirrors the bins.
        upstream = rfft(grad).conj_physical()[:, :, None]

        def through_sketch(k: int, spectrum: Tensor) -> Tensor:
            return irfft(spectrum, size).gather(2, (-hashes[k] % size).expand_as(x)) * signs[k]

        grad_x, after = torch.zeros_like(x), torch.zeros_like(upstream[:, 0])
        for k in range(len(spectra) - 1, 0, -1):
            after = after + upstream[:, k - 1]
            grad_x = grad_x + through_sketch(k, before[k - 1] * after)
            after = after * spectra[k]
        return torch.stack([through_sketch(0, after), grad_x]), None, None, None

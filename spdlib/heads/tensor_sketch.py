"""Tensor sketches, whose inner products estimate (xᵀy)^p.

A count sketch C adds sign[c]·x[c] into bin hash[c] of `size`. TS_p(x) is the circular convolution
of C₁x, …, C_p x. Throughout, `hashes` and `signs` are (p, d), a row for each count sketch.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fft import irfft, rfft

from spdlib.functional.covariance import gram
from spdlib.functional.derivatives import by_hand, is_transformed, rederived

#: Entries of a count sketch made at a time: a CPU wants them in cache, a GPU wants few launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24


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


@rederived
def mean_sketches(weighted: Tensor, x: Tensor, hashes: Tensor, signs: Tensor, size: int) -> Tensor:
    """The means of wᵢTS₂(xᵢ), …, wᵢTS_p(xᵢ): (B, d, n) -> (B, p − 1, size).

    `weighted` holds the wᵢxᵢ. It goes into the first count sketch, in which each TS_j is linear.
    """
    if len(x) == 0:  # The FFT refuses an empty batch.
        return x[:, :1, :1].expand(0, len(hashes) - 1, size)
    positions = x.shape[-1]
    rows = max(1, (GPU_CHUNK if x.is_cuda else CPU_CHUNK) // size)
    sums, sketch_sums = [], _SketchSums.apply if by_hand(weighted, x) else _sketch_sums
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

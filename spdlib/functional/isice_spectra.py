"""The eigenvalues of iSICE's first S and first G, which both have A's eigenvectors.

S = g(A), with g = z₇², and G = g(S/t)/t − A, with t = tr S. These are short vectors on a CPU, so
they are NumPy's, whose operations start several times sooner than torch's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spdlib.functional.differences import across, nudged
from spdlib.functional.isice_bound import KNEE, scalar_inverse
from spdlib.functional.spectral import NEAR_ZERO


class Spectra(NamedTuple):
    """Eigenvalues (2, B, d): first at A's own, and then at those that are `nudged`."""

    a: np.ndarray
    s: np.ndarray
    #: Of the inner inverse, g(S/t)/t.
    inverse: np.ndarray
    #: t, (B, 1)
    trace: np.ndarray

    @classmethod
    def of(cls, eigenvalues: Tensor, d: int) -> "Spectra":
        """From n ≤ d of A's eigenvalues (B, n). The others are 0, and come last."""
        batch, n = eigenvalues.shape
        a = np.zeros((2, batch, d))
        a[1] = NEAR_ZERO * KNEE
        a[..., :n] = nudged(eigenvalues.float(), KNEE).numpy() + NEAR_ZERO * KNEE
        s = scalar_inverse(a)
        trace = s[0].sum(-1, keepdims=True)
        return cls(a, s, scalar_inverse(s / trace) / trace, trace)

    def norms(self) -> np.ndarray:
        """‖S‖ and ‖G‖: (2, B)."""
        return np.sqrt(np.square([self.s[0], self.inverse[0] - self.a[0]]).sum(-1))

    def trace_slopes(self, n: int) -> Tensor:
        """∂t/∂λ for the first n eigenvalues λ of A: (B, n)."""
        return torch.from_numpy(_slope(self.s, self.a)[:, :n])

    def weights(self, n: int) -> tuple[np.ndarray, np.ndarray]:
        """w (2, 3, B, n) and c (3, B, 1), such that S, G and ∂G/∂t are each V diag(w) Vᵀ + c·I.

        If n = d, V is A's eigenvectors. If not, w is the chord of a `GramFunction`.
        """
        a, s, inverse, trace = self
        # g(s/t)/t has degree −1 in (s, t), so its slope in s gives its slope in t.
        by_trace = (inverse + s * _slope(inverse, s)) / -trace
        values = np.stack([s, inverse - a, by_trace], 1)
        at_zero = values[0, ..., -1:]
        if n == a.shape[-1]:
            return values, 0 * at_zero
        return (values[..., :n] - at_zero) / a[:, None, :, :n], at_zero

    def divided_differences(self, weights: np.ndarray, dtype: torch.dtype) -> list[Tensor]:
        """Those of S's and of G's `weights`, each (B, n, n)."""
        gaps = across(torch.from_numpy(self.a[..., : weights.shape[-1]]))
        return [across(w).div_(gaps).to(dtype) for w in torch.from_numpy(weights).unbind(1)[:2]]


def _slope(values: np.ndarray, at: np.ndarray) -> np.ndarray:
    return (values[1] - values[0]) / (at[1] - at[0])

"""Heads that apply a matrix function to second moments, and ReDro, which makes that cheap."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spdlib.functional import roots
from spdlib.functional.normalise import post
from spdlib.functional.redro import redro
from spdlib.functional.triangle import triangle_size, upper_triangle
from spdlib.heads.options import Fraction, NonNegative, Positive, Size, Steps
from spdlib.heads.pooling import CovariancePooling, MomentPooling
from spdlib.heads.registry import built_in

Evaluation = Literal["full", "fixed", "scaled"]


class GroupedPooling(MomentPooling):
    """A matrix function of all d channels or, with `redro=k`, of k random groups of them.

    The groups are drawn anew for each training batch, from torch's global generator. In evaluation,
    `redro_eval="full"` takes the whole matrix, and "fixed" takes k groups of consecutive channels.
    "scaled" multiplies the whole result's off-diagonal entries by their chance of being kept in
    training, (d/k − 1)/(d − 1), as dropout does. The size is d(d+1)/2 under every rule.
    """

    channel_layout = "triangle"

    def __init__(self, channels: int, redro: int, redro_eval: Evaluation) -> None:
        super().__init__()
        if channels % redro:
            divisors = [k for k in range(1, channels + 1) if channels % k == 0]
            raise ValueError(f"redro={redro} must divide the width {channels}: one of {divisors}")
        self.out_features = triangle_size(channels)
        self.redro, self.redro_eval = redro, redro_eval

    @classmethod
    def footnotes(cls, options: Mapping[str, Any]) -> list[str]:
        notes = super().footnotes(options)
        if options.get("redro", 1) > 1:
            notes.append("ReDro: new groups for each batch, and the rule for evaluation, are ours.")
        return notes

    def pool(self, x: Tensor) -> Tensor:
        """(B, d, n) -> (B, T), or group by group (B, k, d/k, n) -> (B, k, ·)."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2)
        if self.redro == 1 or (not self.training and self.redro_eval == "full"):
            return self.pool(x)
        if not self.training and self.redro_eval == "scaled":
            d = x.shape[1]
            chance = (d // self.redro - 1) / (d - 1)
            diagonal = upper_triangle(torch.eye(d, dtype=x.dtype, device=x.device))
            return self.pool(x) * diagonal.clamp_min(chance)
        draw = torch.randperm if self.training else torch.arange
        return redro(x, self.pool, draw(x.shape[1], device=x.device), self.redro)


@built_in("isqrt_cov")
class IterativeRoot(GroupedPooling, CovariancePooling):
    """iSQRT-COV: √(tr Σ)·Y_N, with Y_N from N Newton–Schulz steps on Σ/tr Σ."""

    label = "iSQRT-COV"
    scale_degree = 1

    def __init__(
        self, channels: int, iterations: Steps = 5, redro: Size = 1, redro_eval: Evaluation = "full"
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.iterations = iterations

    def pool(self, x: Tensor) -> Tensor:
        return roots.isqrt_cov(x, self.iterations)


@built_in("improved_bcnn")
class ImprovedBilinear(GroupedPooling):
    """Improved BCNN: post(√‖B‖·Y_N), with Y_N from N Newton–Schulz steps on B/‖B‖, B = XXᵀ/n.

    The gradient is that of the steps, where the authors solve a Lyapunov equation.
    """

    label = "Improved BCNN"
    takes_weights = True

    def __init__(
        self, channels: int, iterations: Steps = 5, redro: Size = 1, redro_eval: Evaluation = "full"
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.iterations = iterations

    def pool(self, x: Tensor) -> Tensor:
        return roots.frobenius_root(x, self.iterations)

    def forward(self, x: Tensor) -> Tensor:
        return post(super().forward(x))


@built_in("mpn_cov")
class MatrixPower(GroupedPooling, CovariancePooling):
    """MPN-COV: (Σ + εI)^power, with ε = ridge·tr(Σ)/d."""

    label = "MPN-COV"
    caveat = "The ridge is ours: the authors' code has none and drops null eigenvalues."

    def __init__(
        self,
        channels: int,
        power: Fraction = 0.5,
        ridge: NonNegative = 1e-3,
        redro: Size = 1,
        redro_eval: Evaluation = "scaled",
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.power, self.ridge = power, ridge
        self.scale_degree = 2 * power

    def pool(self, x: Tensor) -> Tensor:
        return roots.mpn_cov(x, self.power, self.ridge)


@built_in("deepcov")
class MatrixLogarithm(GroupedPooling, CovariancePooling):
    """DeepCOV: log(Σ + εI), with ε = ridge·tr(Σ)/d."""

    label = "DeepCOV"
    caveat = "The ridge is ours, and the formula was not checked against the paper."

    def __init__(
        self,
        channels: int,
        ridge: Positive = 1e-3,
        redro: Size = 1,
        redro_eval: Evaluation = "fixed",
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.ridge = ridge

    def pool(self, x: Tensor) -> Tensor:
        return roots.deepcov(x, self.ridge)


@built_in("deepkspd")
class KernelLogarithm(GroupedPooling):
    """DeepKSPD: log(K + ridge·I), where K is a Gaussian kernel between the channels.

    K_ab = exp(−θ‖r_a − r_b‖²), for the rows r of X at unit length. θ is learned, from `theta`.
    """

    label = "DeepKSPD"
    least_positions = 2
    caveat = "Our reading: a ridge, no learned matrix power and no batch norm on the output."
    scale_degree = 0

    def __init__(
        self,
        channels: int,
        theta: Positive = 0.1,
        ridge: Positive = 1e-3,
        redro: Size = 1,
        redro_eval: Evaluation = "full",
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.log_theta = nn.Parameter(torch.tensor(math.log(theta)))
        self.ridge = ridge

    def pool(self, x: Tensor) -> Tensor:
        return roots.deepkspd(x, self.log_theta.to(x.dtype).exp(), self.ridge)


@built_in("maxexp")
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
        self.power, self.centred = power, centred
        self.least_positions = 2 if centred else 1
        self.out_features = triangle_size(channels)

    @property
    def ignores_mean(self) -> bool:  # type: ignore[override]
        return self.centred

    def forward(self, x: Tensor) -> Tensor:
        return roots.maxexp(x.flatten(2), self.power, centred=self.centred)


@built_in("g2denet")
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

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
from spdlib.heads.registry import register_head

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
            kept = x.new_full((d, d), (d // self.redro - 1) / (d - 1))
            return self.pool(x) * upper_triangle(kept.fill_diagonal_(1))
        draw = torch.randperm if self.training else torch.arange
        return redro(x, self.pool, draw(x.shape[1], device=x.device), self.redro)


@register_head("isqrt_cov")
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


@register_head("improved_bcnn")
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


@register_head("mpn_cov")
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
        redro_eval: Evaluation = "full",
    ) -> None:
        super().__init__(channels, redro, redro_eval)
        self.power, self.ridge = power, ridge
        self.scale_degree = 2 * power

    def pool(self, x: Tensor) -> Tensor:
        return roots.mpn_cov(x, self.power, self.ridge)


@register_head("deepcov")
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


@register_head("deepkspd")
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

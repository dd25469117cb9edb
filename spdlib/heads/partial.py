"""Heads built on partial correlations, which are the entries of the inverse covariance."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spdlib.functional import roots
from spdlib.functional.isice import Normalisation, isice
from spdlib.functional.isice_bound import ERROR_BUDGET, plan_steps
from spdlib.functional.normalise import FLOOR
from spdlib.functional.sice import sice
from spdlib.functional.triangle import triangle_size
from spdlib.heads.options import Count, NonNegative, Positive, Steps
from spdlib.heads.pooling import CovariancePooling
from spdlib.heads.registry import built_in


@built_in("precision")
class Precision(CovariancePooling):
    """Z_N²/tr Σ, with Z_N from N Newton–Schulz steps on Σ/tr Σ. Size d(d+1)/2.

    This inverse is truncated: its eigenvalues level off at 2.25^N/tr Σ.
    """

    label = "Precision"
    channel_layout = "triangle"
    scale_degree = -2

    def __init__(self, channels: int, iterations: Steps = 7) -> None:
        super().__init__()
        self.out_features = triangle_size(channels)
        self.iterations = iterations

    def forward(self, x: Tensor) -> Tensor:
        return roots.precision(x.flatten(2), self.iterations)


@built_in("sice")
class ConvergedSice(CovariancePooling):
    """SICE: S/√(tr S) for the S that maximises log det S − tr(CS) − λ‖S‖₁. Size d(d+1)/2.

    C = dΣ/tr Σ has a mean diagonal of 1, so that λ = `sparsity` is on the scale of a correlation.
    """

    label = "SICE"
    caveat = "The authors name no solver or scaling; ours is ADMM on Σ at unit mean variance."
    channel_layout = "triangle"
    scale_degree = 0

    def __init__(self, channels: int, sparsity: Positive = 0.01) -> None:
        super().__init__()
        self.out_features = triangle_size(channels)
        self.sparsity = sparsity

    def forward(self, x: Tensor) -> Tensor:
        return sice(x.flatten(2), self.sparsity)


class Modulator(nn.Module):
    """limit·σ(gain·(u − shift)) for each image: (B, d, H, W) -> (B, 1).

    u is a perceptron's response to the mean over channels, averaged onto a 14×14 grid so that any
    resolution fits. The grid is our choice; the authors' code fixes the resolution.
    """

    SIDE = 14

    def __init__(self, limit: float, gain: float, shift: float) -> None:
        super().__init__()
        self.limit, self.gain, self.shift = limit, gain, shift
        n = self.SIDE**2
        self.perceptron = nn.Sequential(nn.Linear(n, n // 2), nn.ReLU(), nn.Linear(n // 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        grid = nn.functional.adaptive_avg_pool2d(x.mean(1), self.SIDE).flatten(1)
        return self.limit * torch.sigmoid(self.gain * (self.perceptron(grid) - self.shift))


@built_in("isice")
class IterativeSice(CovariancePooling):
    """iSICE: S/√(tr S) after `iterations` projected gradient steps from the truncated inverse.

    The steps ascend log det S − tr(AS) − λ‖S‖₁, with A = Σ/tr Σ and λ = `sparsity`; their length
    falls from `step_size` to 0. `normalise="trace"` divides the last S by tr S instead, and
    "covariance" by tr Σ. The size is d(d+1)/2.

    `modulate` replaces the step size by η = 2σ(1.5u), the sparsity by λ = 0.09σ(5(v − 0.005)), or
    both, with u and v predicted per image. `head.penalty` is then −β(log η̄ + log λ̄), of the batch
    means that are modulated.
    """

    label = "iSICE"
    channel_layout = "triangle"
    scale_degree: float | None = 0

    def __init__(
        self,
        channels: int,
        sparsity: NonNegative = 0.01,
        step_size: NonNegative = 1.0,
        iterations: Count = 5,
        modulate: Literal["none", "step_size", "sparsity", "both"] = "none",
        beta: NonNegative = 0.0,
        normalise: Normalisation = "root_trace",
    ) -> None:
        super().__init__()
        if beta and modulate == "none":
            raise ValueError("isice's beta weighs the modulators' loss, so it needs modulate too")
        if modulate != "none" and iterations == 0:
            raise ValueError("isice's modulators act on its steps, so they need iterations >= 1")
        self.out_features = triangle_size(channels)
        self.iterations, self.beta, self.normalise = iterations, beta, normalise
        self.scale_degree = -2 if normalise == "covariance" else 0
        if modulate != "none":  # The modulators read the grid, and the features' size.
            self.orderless, self.takes_weights, self.scale_degree = False, False, None
            self.needs_training = True
        self.modulators = nn.ModuleDict()
        # A modulator's upper limit takes the constant's place, so that the plan covers any value.
        if modulate in ("step_size", "both"):
            step_size = 2.0
            self.modulators["step_size"] = Modulator(step_size, gain=1.5, shift=0.0)
        if modulate in ("sparsity", "both"):
            sparsity = 0.09
            self.modulators["sparsity"] = Modulator(sparsity, gain=5.0, shift=0.005)
        self.channels, self.sparsity, self.step_size = channels, sparsity, step_size
        self._make_plans()

    def _make_plans(self) -> None:
        """Plan ahead of `forward`, in which a compiler could not."""
        settings = self.channels, self.sparsity, self.step_size, self.iterations
        self._plans = {dtype: plan_steps(*settings, dtype) for dtype in ERROR_BUDGET}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("sparsity", "step_size", "iterations") and hasattr(self, "_plans"):
            self._make_plans()

    @classmethod
    def footnotes(cls, options: Mapping[str, Any]) -> list[str]:
        notes = super().footnotes(options)
        if options.get("modulate", "none") != "none":
            notes.append("Modulators: our reading of the authors' early code, not of their paper.")
        return notes

    def forward(self, x: Tensor) -> Tensor:
        predicted = {name: modulator(x) for name, modulator in self.modulators.items()}
        if self.beta and self.training:
            means = torch.cat(list(predicted.values()), 1).mean(0)
            self.penalty = -self.beta * means.clamp_min(FLOOR).log().sum()
        return isice(
            x.flatten(2),
            predicted.get("sparsity", self.sparsity),
            predicted.get("step_size", self.step_size),
            self.iterations,
            self.normalise,
            self._plans[x.dtype],
        )

"""iSICE's update of each entry, S ← (S₊ + η(G − λ))₊ − ((−S)₊ − η(G + λ))₊, for a fixed G."""

from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import by_hand, is_transformed, may_branch_on


def projected_steps(
    s: Tensor,
    g: Tensor,
    sparsity: float | Tensor,
    step_size: float | Tensor,
    fractions: list[float],
) -> Tensor:
    """S (B, T) after a step of length `step_size`·fraction for each fraction.

    λ = `sparsity` and `step_size` are numbers or (B, 1). A caller must be `rederived`.
    """
    if isinstance(step_size, Tensor):
        g, sparsity, steps = g * step_size, sparsity * step_size, fractions
    else:
        steps = [step_size * fraction for fraction in fractions]
    if not isinstance(sparsity, Tensor):
        sparsity = s.new_full((s.shape[0], 1), sparsity)
    if torch.compiler.is_compiling() or is_transformed(s, g):
        for step in steps:
            positive = (s.relu() + step * (g - sparsity)).relu()
            s = positive - ((-s).relu() - step * (g + sparsity)).relu()
        return s
    if by_hand(s, g, sparsity):
        return _ProjectedSteps.apply(s, g, sparsity, steps)
    return _shortest_walk(s, g, sparsity, steps, slopes=0)[0]


def _shortest_walk(
    s: Tensor, g: Tensor, sparsity: Tensor, steps: list[float], slopes: int
) -> list[Tensor]:
    """`_walk`, with one long step in place of many for every entry on which the two agree.

    They differ only where G exceeds λ and pushes the entry across 0, which is rare.
    """
    if len(steps) == 1 or not s.numel() or not may_branch_on(s):
        return _walk(s, g, sparsity, steps, slopes)
    length = sum(steps)
    results = _walk(s, g, sparsity, [length], slopes)
    images, places = (g.abs() > sparsity).nonzero(as_tuple=True)
    start, push = s[images, places], g[images, places]
    crosses = start * torch.add(start, push, alpha=2 * length) < 0
    if crosses.any():
        images, places = images[crosses], places[crosses]
        exact = _walk(start[crosses], push[crosses], sparsity[images, 0], steps, slopes)
        for result, entries in zip(results, exact, strict=True):
            result[images, places] = entries
    return results


def _walk(s: Tensor, g: Tensor, sparsity: Tensor, steps: list[float], slopes: int) -> list[Tensor]:
    """S after the steps, and then the first `slopes` of its derivatives by S, by G and by λ."""
    derivatives: list[Tensor] = []
    rise, fall = g - sparsity, g + sparsity
    for step in steps:
        positive = s.clamp_min(0).add_(rise, alpha=step).clamp_min_(0)
        negative = s.clamp_max(0).add_(fall, alpha=step).clamp_max_(0)
        before, s = s, positive + negative
        if slopes:
            up, down = positive.gt_(0), negative.lt_(0)  # 1 where the part is active, else 0
            # The old S reaches the part of its own sign alone.
            kept = torch.gt(before, 0, out=torch.empty_like(s))
            new = [torch.lerp(down, up, kept, out=kept)]
            if slopes == 3:
                new.append((down - up).mul_(step))
            new.insert(1, up.add_(down).mul_(step))
            if derivatives:
                for derivative, earlier in zip(new[1:], derivatives[1:], strict=True):
                    derivative.addcmul_(kept, earlier)
                kept.mul_(derivatives[0])
            derivatives = new
    return [s, *derivatives]


class _ProjectedSteps(torch.autograd.Function):
    """The steps are piecewise linear, so this keeps their combined slopes and nothing else."""

    @staticmethod
    def forward(ctx: Any, s: Tensor, g: Tensor, sparsity: Tensor, steps: list[float]) -> Tensor:
        result, *slopes = _shortest_walk(s, g, sparsity, steps, 2 + ctx.needs_input_grad[2])
        ctx.save_for_backward(*slopes)
        return result

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        by_s, by_g, *by_sparsity = ctx.saved_tensors
        grad_sparsity = (h * by_sparsity[0]).sum(-1, keepdim=True) if by_sparsity else None
        return h * by_s, h * by_g, grad_sparsity, None

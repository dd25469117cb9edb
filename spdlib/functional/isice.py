"""iSICE. This is `reference.isice` on upper triangles, with the savings of `isice_bound`."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from spdlib.functional import newton_schulz
from spdlib.functional.covariance import gram_triangle, unit_covariance, unit_features
from spdlib.functional.derivatives import is_transformed, may_branch_on, with_autograd_fallback
from spdlib.functional.dtypes import product, promote_if_needed
from spdlib.functional.isice_bound import INNER_STEPS, Plan, Series, plan_steps
from spdlib.functional.normalise import FLOOR
from spdlib.functional.spectral import working_size
from spdlib.functional.triangle import (
    add_to_diagonal_,
    side,
    symmetric_matrix,
    triangle_trace,
    upper_triangle,
)

Normalisation = Literal["root_trace", "trace", "covariance"]


@with_autograd_fallback
def isice(
    x: Tensor,
    sparsity: float | Tensor = 0.01,
    step_size: float | Tensor = 1.0,
    iterations: int = 5,
    normalise: Normalisation = "root_trace",
    plan: Plan | None = None,
    products: bool | None = None,
) -> Tensor:
    """The triangle of S after N projected gradient steps: (B, d, n) -> (B, T).

    With A = Σ/tr Σ and S = inv₇(A) at the start, step i has ηᵢ = η(1 − i/max(1, N − 1)),
    G = inv₇(S) − A and S ← (S₊ + ηᵢ(G − λ))₊ − ((−S)₊ − ηᵢ(G + λ))₊. At the end `normalise`
    divides S by √(tr S), tr S or tr Σ.

    λ and η may be given per image, as (B, 1). `plan` is `plan_steps` for them or for upper bounds
    on them; a compiled caller must bring it. `products` forces matrix products or `eigh`.
    """
    if plan is None:
        largest = [float(torch.as_tensor(value).detach().max()) for value in (sparsity, step_size)]
        plan = plan_steps(x.shape[1], largest[0], largest[1], iterations, x.dtype)
    a, s, trace = _start(promote_if_needed(x), products)  # a and s are triangles, (B, T)
    if may_branch_on(s) and len(s):  # The plan was made for the worst features.
        plan = plan.for_trace(float(triangle_trace(s.detach()).min()))

    for fractions, series in plan.stages:
        gradient = _inner_inverse(s, series, products).sub_(a)
        s = projected_steps(s, gradient, sparsity, [step_size * f for f in fractions])

    if normalise != "covariance":
        trace = triangle_trace(s).clamp_min(FLOOR)
    return (s * (trace.rsqrt() if normalise == "root_trace" else trace.reciprocal())).to(x.dtype)


def _start(x: Tensor, products: bool | None) -> tuple[Tensor, Tensor, Tensor]:
    """The triangles of A = Σ/tr Σ and of inv₇(A), and tr Σ."""
    size = working_size(x)
    inverse = newton_schulz.inverse(x, size, INNER_STEPS, products)
    if size < x.shape[1]:
        y, trace = unit_features(x)
        return gram_triangle(y), inverse.triangle(y), trace
    a, trace = unit_covariance(x)
    return upper_triangle(a), upper_triangle(inverse.direct(a)), trace


def _inner_inverse(s: Tensor, series: Series | None, products: bool | None) -> Tensor:
    """The triangle of inv₇(S) = g(S/tr S)/tr S from that of S, which long steps make indefinite."""
    scale = triangle_trace(s).clamp_min(FLOOR).reciprocal()
    if series is None:
        g = newton_schulz.inverse(s, side(s), INNER_STEPS, products, semidefinite=False)
        return upper_triangle(g.direct(symmetric_matrix(s * scale))) * scale
    coefficients, centre, radius = series
    if len(coefficients) == 2:  # A straight line, as from d = 256, needs no matrix.
        slope = coefficients[1] / radius
        intercept = coefficients[0] - slope * centre
        return add_to_diagonal_(s * (slope * scale.square()), intercept * scale)
    identity = torch.eye(side(s), dtype=s.dtype, device=s.device)
    t = torch.add(symmetric_matrix(s * (scale / radius)), identity, alpha=-centre / radius)
    return upper_triangle(_polynomial(t, identity, coefficients)) * scale


def _polynomial(t: Tensor, identity: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    """Σₖ cₖtᵏ in about 2√degree products, by Paterson and Stockmeyer's Horner rule in tᵐ."""
    degree = len(coefficients) - 1
    m = math.ceil(math.sqrt(degree))
    powers = [identity, t]
    for _ in range(m - 1):
        powers.append(product(powers[-1], t))
    top = (degree - 1) // m * m
    total = coefficients[-1] * powers[degree - top]
    for k in reversed(range(degree)):
        total = torch.add(total, powers[k % m], alpha=coefficients[k])
        if k and k % m == 0:
            total = product(total, powers[m])
    return total


def projected_steps(
    s: Tensor, gradient: Tensor, sparsity: float | Tensor, steps: Sequence[float | Tensor]
) -> Tensor:
    """S after steps of these lengths, all along one gradient."""
    is_learned = isinstance(sparsity, Tensor) or isinstance(steps[0], Tensor)
    if not (is_learned or torch.compiler.is_compiling() or is_transformed(s)):
        return _ProjectedSteps.apply(s, gradient, sparsity, steps)
    for step in steps:
        positive = (s.relu() + step * (gradient - sparsity)).relu()
        negative = ((-s).relu() - step * (gradient + sparsity)).relu()
        s = positive - negative
    return s


class _ProjectedSteps(torch.autograd.Function):
    """The same steps in place. They are piecewise linear, so only their joint slopes are kept."""

    @staticmethod
    def forward(
        ctx: Any, s: Tensor, gradient: Tensor, sparsity: float, steps: list[float]
    ) -> Tensor:
        s, rise, fall = s.clone(), gradient - sparsity, gradient + sparsity
        positive, negative, was_positive = (torch.empty_like(s) for _ in range(3))
        # The derivatives of the current S with respect to the first S and to the gradient.
        slope_in_s, slope_in_gradient = torch.ones_like(s), torch.zeros_like(s)
        for step in steps:
            torch.clamp_min(s, 0, out=positive).add_(rise, alpha=step).clamp_min_(0)
            torch.clamp_max(s, 0, out=negative).add_(fall, alpha=step).clamp_max_(0)
            torch.gt(s, 0, out=was_positive)
            torch.add(positive, negative, out=s)
            if any(ctx.needs_input_grad):
                up, down = positive.gt_(0), negative.lt_(0)  # 1 where the part is active, else 0
                # The earlier S reaches the part of its own sign alone.
                passes = torch.lerp(down, up, was_positive, out=was_positive)
                slope_in_s.mul_(passes)
                slope_in_gradient.mul_(passes).add_(up.add_(down), alpha=step)
        ctx.save_for_backward(slope_in_s, slope_in_gradient)
        return s

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor, None, None]:
        slope_in_s, slope_in_gradient = ctx.saved_tensors
        return h * slope_in_s, h * slope_in_gradient, None, None

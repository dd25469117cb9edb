"""iSICE, with its loop on the upper triangle."""

import math
from typing import Literal

import torch
from torch import Tensor

from spdlib.functional import newton_schulz
from spdlib.functional.covariance import gram_triangle, unit_covariance, unit_features
from spdlib.functional.derivatives import may_branch_on, rederived
from spdlib.functional.isice_bound import INNER_STEPS, Plan, Series, plan_inverses, step_fractions
from spdlib.functional.isice_shortcut import shortcut
from spdlib.functional.normalise import FLOOR
from spdlib.functional.products import precise, product
from spdlib.functional.projected_steps import projected_steps
from spdlib.functional.spectral import GramFunction, function_of_covariance, working_size
from spdlib.functional.triangle import (
    add_to_diagonal_,
    side,
    symmetric_matrix,
    triangle_norm,
    triangle_trace,
    upper_triangle,
)

Normalisation = Literal["root_trace", "trace", "covariance"]


@rederived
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

    λ and η may be given per image, as (B, 1). `plan` is `plan_inverses` for them or for upper
    bounds on them. A caller that keeps it lets this function run without reading a tensor's value.
    """
    if plan is None:
        largest = [float(torch.as_tensor(value).detach().max()) for value in (sparsity, step_size)]
        plan = plan_inverses(x.shape[1], largest[0], largest[1], iterations, x.dtype)
    y = precise(x)
    if iterations == 0:
        s, trace = function_of_covariance(y, _inverse(y, working_size(y), products))
    else:
        y, trace = unit_covariance(y) if working_size(y) == y.shape[1] else unit_features(y)
        end = None if products else shortcut(y, sparsity, step_size, plan)
        s = _ascend(y, sparsity, step_size, plan, products) if end is None else end
    if normalise != "covariance":
        trace = triangle_trace(s).clamp_min(FLOOR)
    return (s * (trace.rsqrt() if normalise == "root_trace" else trace.reciprocal())).to(x.dtype)


def _ascend(
    y: Tensor,
    sparsity: float | Tensor,
    step_size: float | Tensor,
    plan: Plan,
    products: bool | None,
) -> Tensor:
    """The triangle of the last S, from A (B, d, d), or from a Y (B, d, n < d) with A = YYᵀ.

    The steps share the first one's G wherever that provably changes too little.
    """
    inverse = _inverse(y, y.shape[-1], products)
    if y.shape[-1] == y.shape[-2]:
        s, a = upper_triangle(inverse.direct(y)), upper_triangle(y)
    else:
        s, a = inverse.triangle(y), gram_triangle(y)
    # The plan is for the worst features. Where it is dear, look at these, if looking is free.
    look = not plan.is_cheapest() and may_branch_on(s) and len(s) > 0
    if look:
        trace = float(triangle_trace(s.detach()).min())
        plan = plan.for_trace(trace)
    fractions = step_fractions(plan.iterations)
    g = _inner_inverse(s, plan.series[0], products).sub_(a)
    shared = plan.shares_gradient
    if look and not shared:
        norms = triangle_norm(s.detach()).min(), triangle_norm(g.detach()).max()
        shared = plan.sharing_error(trace, float(norms[0]), float(norms[1])) <= plan.spare_budget
    if shared:
        return projected_steps(s, g, sparsity, step_size, fractions)
    s = projected_steps(s, g, sparsity, step_size, fractions[:1])
    for fraction, series in zip(fractions[1:], plan.series[1:], strict=True):
        g = _inner_inverse(s, series, products).sub_(a)
        s = projected_steps(s, g, sparsity, step_size, [fraction])
    return s


def _inverse(
    x: Tensor, size: int, products: bool | None, semidefinite: bool = True
) -> GramFunction:
    if products is None:
        products = newton_schulz.products_are_faster(x, size, INNER_STEPS)
    return newton_schulz.inverse(INNER_STEPS, products, semidefinite)


def _inner_inverse(s: Tensor, series: Series | None, products: bool | None) -> Tensor:
    """The triangle of inv₇(S) = g(S/tr S)/tr S from that of S, which long steps make indefinite."""
    scale = triangle_trace(s).clamp_min(FLOOR).reciprocal()
    if series is None:
        g = _inverse(s, side(s), products, semidefinite=False)
        return upper_triangle(g.direct(symmetric_matrix(s * scale))) * scale
    coefficients, centre, radius = series
    if len(coefficients) <= 3:  # Up to degree 2 the sum is taken on the triangle, in powers of S.
        c0, c1, c2 = (*(c / radius**k for k, c in enumerate(coefficients)), 0.0)[:3]
        total = s * ((c1 - 2 * c2 * centre) * scale.square())
        if c2:
            total = torch.addcmul(total, gram_triangle(symmetric_matrix(s)), scale**3, value=c2)
        return add_to_diagonal_(total, (c0 - c1 * centre + c2 * centre**2) * scale)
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

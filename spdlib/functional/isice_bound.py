"""Two savings on iSICE's inner inverses, and the bounds on their errors.

Each step needs inv₇(S) = g(S/tr S)/tr S, where g = z₇² is a polynomial of degree 2186. S has d
eigenvalues of at most g(0) = 292 and a trace of order 200·d. So g is only evaluated on a short
interval, where a few terms of its Chebyshev series will do. And the steps move S so little that the
first step's inverse can often serve them all. Norms here are Frobenius norms.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial.chebyshev import cheb2poly

from spdlib.functional.newton_schulz import scalar_z

INNER_STEPS = 7
#: The relative error that the two savings may add to S together. In float64 it is far below the
#: tolerance, because an entry that is pushed across a ReLU's kink would change the gradient.
ERROR_BUDGET = {torch.float32: 1.8e-5, torch.float64: 3e-13}
#: Past this degree the exact function is about as cheap.
_MAX_DEGREE = 20
#: While the steps share their inverse, S/tr S may have no eigenvalue below this.
_LEAST_EIGENVALUE = -5e-4


class Series(NamedTuple):
    """Σₖ cₖ·((a − centre)/radius)ᵏ, which is close to g(a) within `radius` of `centre`."""

    coefficients: tuple[float, ...]
    centre: float
    radius: float


class Stage(NamedTuple):
    """Consecutive steps that share one inner inverse."""

    #: Their lengths ηᵢ/η.
    fractions: tuple[float, ...]
    #: What stands in for g, or None where no short series is provably close enough.
    series: Series | None


class Plan(NamedTuple):
    """How to take the steps of these settings, or of any smaller `sparsity` and `step_size`."""

    #: The first five arguments of `plan_steps`.
    settings: tuple[int, float, float, int, torch.dtype]
    stages: tuple[Stage, ...]

    def for_trace(self, trace: float) -> "Plan":
        """A plan that may be cheaper, for features whose first S has at least this trace."""
        if not trace >= 1:  # Also for NaN.
            return self
        # Rounding down to a few values lets the plans be cached.
        return plan_steps(*self.settings, 2 ** (math.floor(16 * math.log2(trace)) / 16))


@functools.lru_cache(maxsize=256)
def plan_steps(
    d: int,
    sparsity: float,
    step_size: float,
    iterations: int,
    dtype: torch.dtype,
    trace: float = 0.0,
) -> Plan:
    """The plan for any features, or for those whose first S has at least this `trace`."""
    # ηᵢ/η = 1 − i/max(1, N − 1). The last of several steps has length 0, and is left out.
    moving = max(1, iterations - 1)
    fractions = tuple(1 - i / moving for i in range(min(iterations, moving)))
    steps = [step_size * fraction for fraction in fractions]
    # S₀ = g(A), where A's eigenvalues are ≥ 0 and sum to at most 1, and g is decreasing and convex.
    highest, lowest, trace = _g(0.0), _g(1.0), max(trace, d * _g(1 / d))

    budget, sharing_error = ERROR_BUDGET[dtype], _sharing_error(d, sparsity, steps, trace)
    if steps and sharing_error <= 0.8 * budget:
        groups, budget = [fractions], budget - sharing_error
    else:
        groups = [(fraction,) for fraction in fractions]

    stages = []
    for group in groups:
        series = None
        if trace > 0:
            # An error δ in g moves S by at most 2η·√d·δ/tr S, and ‖S‖ ≥ tr S/√d.
            amplification = 2 * sum(steps) * d / trace**2
            interval = min(lowest, 0) / trace, highest / trace
            series, largest_g = _shortest_series(*interval, amplification, budget, dtype)
            # No entry moves by more than η(2|G| + λ), where G = inv₇(S) − A and ‖A‖ ≤ tr A ≤ 1.
            step, largest_inverse = step_size * sum(group), largest_g / trace
            drift = step * (2 * (math.sqrt(d) * largest_inverse + 1) + sparsity * d)
            lowest, highest = lowest - drift, highest + drift
            trace -= step * (2 * (d * largest_inverse + 1) + sparsity * d)
        stages.append(Stage(group, series))
    return Plan((d, sparsity, step_size, iterations, dtype), tuple(stages))


def _g(a: Any) -> Any:
    return scalar_z(a, INNER_STEPS) ** 2


def _sharing_error(d: int, sparsity: float, steps: list[float], trace: float) -> float:
    """A bound on the relative error in S that comes of using the first G for every step.

    A step of length η enlarges no difference in S, and passes on at most 2η times one in G.
    """
    # g and |g′| are largest at the left end of their interval.
    highest = _g(_LEAST_EIGENVALUE)
    steepest = (_g(1.01 * _LEAST_EIGENVALUE) - highest) / (-0.01 * _LEAST_EIGENVALUE)
    root_d, penalty = math.sqrt(d), sparsity * d
    # inv₇(S) and A are both positive semidefinite, so ‖G‖² ≤ ‖inv₇(S)‖² + ‖A‖².
    first_gradient = math.hypot(root_d * _g(0.0) / trace, 1)
    error = moved = trace_moved = 0.0
    for step in steps:
        least_trace = trace - trace_moved
        if not (moved <= -_LEAST_EIGENVALUE * least_trace and highest + moved <= least_trace):
            return math.inf
        # The inverse g(S/t)/t changes through S and through t = tr S.
        change = (steepest * moved + root_d * highest * trace_moved) / least_trace**2
        error += 2 * step * change
        # No entry moves by more than η(|G| + max(|G|, λ)).
        gradient = first_gradient + change
        moved += step * (gradient + math.hypot(gradient, penalty))
        trace_moved += step * (2 * root_d * gradient + penalty)
    return error * root_d / trace


def _shortest_series(
    left: float, right: float, amplification: float, budget: float, dtype: torch.dtype
) -> tuple[Series | None, float]:
    """(The shortest series on the interval whose amplified error is in budget, a bound on |g|)."""
    centre, radius = (right + left) / 2, (right - left) / 2
    nodes = 3**INNER_STEPS  # With more nodes than g's degree, its coefficients are exact.
    with np.errstate(all="ignore"):  # After very long steps g overflows, and no series will do.
        values = _g(centre + radius * np.cos(np.arange(2 * nodes) * (np.pi / nodes)))
        chebyshev = np.fft.rfft(values).real / nodes
        chebyshev[0] /= 2
        # |Tₖ| ≤ 1, so tails[k] bounds the terms from degree k on, and tails[0] bounds g itself.
        tails = np.abs(chebyshev)[::-1].cumsum()[::-1].tolist()
    for degree in range(1, _MAX_DEGREE + 1):
        if tails[degree + 1] * amplification <= budget:
            powers = cheb2poly(chebyshev[: degree + 1]).tolist()
            rounding = torch.finfo(dtype).eps * sum(map(abs, powers))
            if (tails[degree + 1] + rounding) * amplification <= budget:
                return Series(tuple(powers), centre, radius), tails[0]
    return None, tails[0]

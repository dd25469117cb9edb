"""Two savings on iSICE's inner inverses, and the bounds on their errors.

Each step needs g(S/tr S)/tr S, where g = z₇² is a polynomial of degree 2186. S has d eigenvalues
of at most g(0) = 292 and a trace of order 200·d. So g is only evaluated on a short interval, where
a few terms of its Chebyshev series will do. And the steps move S so little that the first step's
inverse can often serve them all. Norms here are Frobenius norms.
"""

import functools
import math
from typing import NamedTuple

import torch
from numpy.polynomial.chebyshev import cheb2poly
from torch import Tensor

from spdlib.functional.newton_schulz import Values, scalar_z

INNER_STEPS = 7
#: Below this, g levels off.
KNEE = 2.25**-INNER_STEPS
#: The relative error that the two savings may add to S together. In float64 it is far below the
#: tolerance, because an entry that is pushed across a ReLU's kink would change the gradient.
ERROR_BUDGET = {torch.float32: 1.8e-5, torch.float64: 3e-13}
#: Past this degree the exact function is about as cheap.
MAX_DEGREE = 20
#: S/tr S has no eigenvalue below −_OVERSHOOT while steps share their inverse.
_OVERSHOOT = 5e-4


class Series(NamedTuple):
    """Σₖ cₖ·((a − centre)/radius)ᵏ, which is close to g(a) within `radius` of `centre`."""

    coefficients: tuple[float, ...]
    centre: float
    radius: float


class Plan(NamedTuple):
    """How to take the steps of these settings, or of any smaller `sparsity` and `step_size`."""

    d: int
    sparsity: float
    step_size: float
    iterations: int
    dtype: torch.dtype
    #: For each step that moves, a series, or None where no low degree is provably enough.
    series: tuple[Series | None, ...]
    #: Whether the first step's G = inv₇(S) − A serves all the steps, whatever the features.
    shares_gradient: bool
    #: What the series leave of the error budget for sharing.
    spare_budget: float

    def is_cheapest(self) -> bool:
        first = self.series[0]
        return self.shares_gradient and first is not None and len(first.coefficients) == 2

    def for_trace(self, trace: float) -> "Plan":
        """The plan for features whose first S has at least this trace."""
        if not trace >= 1:  # Also for NaN.
            return self
        # Rounding down to a few values lets the plans be cached.
        return plan_inverses(*self[:5], 2 ** (math.floor(8 * math.log2(trace)) / 8))

    def sharing_error(self, trace: float, norm: float, gradient_norm: float) -> float:
        """A bound on the relative error in S that comes of using the first G for every step.

        It holds if at first tr S ≥ trace, ‖S‖ ≥ norm and ‖G‖ ≤ gradient_norm. A step of length η
        enlarges no difference in S, and passes on at most 2η times a difference in G.
        """
        highest, steepest = _extremes_of_g()
        root_d, penalty = math.sqrt(self.d), self.sparsity * self.d
        error = moved = trace_moved = 0.0
        for fraction in step_fractions(self.iterations):
            step, least_trace = self.step_size * fraction, trace - trace_moved
            if not (moved <= _OVERSHOOT * least_trace and highest + moved <= least_trace):
                return math.inf
            # The inverse g(S/t)/t changes through S and through t = tr S.
            change = (steepest * moved + root_d * highest * trace_moved) / least_trace**2
            error += 2 * step * change
            # No entry moves by more than η(|G| + max(|G|, λ)).
            size = gradient_norm + change
            moved += step * (size + math.hypot(size, penalty))
            trace_moved += step * (2 * root_d * size + penalty)
        return error / norm


def scalar_inverse(a: Values) -> Values:
    """g(a) = z₇(a)², entrywise."""
    return scalar_z(a, INNER_STEPS) ** 2


def step_fractions(iterations: int) -> list[float]:
    """ηᵢ/η = 1 − i/max(1, N − 1) for the steps that move: the last of several has length 0."""
    moving = max(1, iterations - 1)
    return [1 - i / moving for i in range(min(iterations, moving))]


@functools.lru_cache(maxsize=256)
def plan_inverses(
    d: int,
    sparsity: float,
    step_size: float,
    iterations: int,
    dtype: torch.dtype,
    trace: float = 0.0,
) -> Plan:
    """The plan for any features, or for those whose first S has at least this `trace`."""
    steps = [step_size * fraction for fraction in step_fractions(iterations)]
    # S₀ = g(A), where A's eigenvalues are ≥ 0 and sum to at most 1, and g is decreasing and convex.
    highest, lowest, at_mean = scalar_inverse(_float64([0, 1, 1 / d])).tolist()
    least_trace = trace = max(trace, d * at_mean)
    plan = Plan(d, sparsity, step_size, iterations, dtype, (), False, 0.0)
    budget = ERROR_BUDGET[dtype]
    sharing = plan.sharing_error(trace, trace / math.sqrt(d), math.sqrt(d) * highest / trace + 1)
    # Unless sharing is sure to be safe, most of the budget waits for a look at the features.
    spare = min(sharing, 2 / 3 * budget)
    series: list[Series | None] = []
    for step in steps:
        if not least_trace > 0:
            break
        # An error δ in g moves S by at most 2η·√d·δ/tr S, and ‖S‖ ≥ tr S/√d.
        amplification = 2 * sum(steps) * d / least_trace**2
        interval = min(lowest, 0) / least_trace, highest / least_trace
        shortest, largest_g = _shortest_series(*interval, amplification, budget - spare, dtype)
        series.append(shortest)
        # No entry moves by more than η(2|G| + λ), where G = g(S/tr S)/tr S − A and ‖A‖ ≤ tr A ≤ 1.
        inverse_norm = largest_g / least_trace
        drift = step * (2 * (math.sqrt(d) * inverse_norm + 1) + sparsity * d)
        lowest, highest = lowest - drift, highest + drift
        least_trace -= step * (2 * (d * inverse_norm + 1) + sparsity * d)
    series += [None] * (len(steps) - len(series))
    return plan._replace(series=tuple(series), shares_gradient=sharing <= spare, spare_budget=spare)


def _shortest_series(
    left: float, right: float, amplification: float, budget: float, dtype: torch.dtype
) -> tuple[Series | None, float]:
    """(The shortest series on the interval whose amplified error is in budget, a bound on |g|)."""
    centre, radius = (right + left) / 2, (right - left) / 2
    chebyshev = _chebyshev_coefficients(centre, radius)
    # |Tₖ| ≤ 1, so tails[k] bounds the terms from degree k on, and tails[0] bounds g itself.
    tails = chebyshev.abs().flip(0).cumsum(0).flip(0)[: MAX_DEGREE + 2].tolist()
    for degree in range(1, MAX_DEGREE + 1):
        if tails[degree + 1] * amplification <= budget:
            powers = cheb2poly(chebyshev[: degree + 1].tolist()).tolist()
            rounding = torch.finfo(dtype).eps * sum(map(abs, powers))
            if (tails[degree + 1] + rounding) * amplification <= budget:
                return Series(tuple(powers), centre, radius), tails[0]
    return None, tails[0]


@functools.cache
def _extremes_of_g() -> tuple[float, float]:
    """Bounds on g and on |g′| from −_OVERSHOOT to 1, where g is decreasing and convex."""
    further, at_edge = scalar_inverse(_float64([-1.01 * _OVERSHOOT, -_OVERSHOOT])).tolist()
    return at_edge, (further - at_edge) / (0.01 * _OVERSHOOT)


def _float64(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _chebyshev_coefficients(centre: float, radius: float) -> Tensor:
    """All of g's coefficients on the interval: with more nodes than its degree they are exact."""
    nodes = 3**INNER_STEPS
    angles = torch.arange(2 * nodes, dtype=torch.float64, device="cpu") * (math.pi / nodes)
    coefficients = torch.fft.rfft(scalar_inverse(centre + radius * angles.cos())).real / nodes
    coefficients[0] /= 2
    return coefficients

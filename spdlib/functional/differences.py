"""The divided differences in a matrix function's gradient: (..., d) -> (..., d, d).

G_ij = (f(λᵢ) − f(λⱼ))/(λᵢ − λⱼ), or f′(λᵢ) at a tie. The plain quotient cancels near a tie. Each
function here has a way around that, and the more it knows of f, the fewer steps it takes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Map = Callable[[Tensor], Tensor]

_COMPLEX_STEP = 1e-100
#: How far rounding may move a float64 number, relative to its size, in the few steps of an f.
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_NUDGE = 1e-8


def of_any(f: Map, eigenvalues: Tensor) -> Tensor:
    """G in float64, for any f that accepts complex numbers.

    The mean of the two slopes takes the quotient's place wherever the two agree to within the
    quotient's rounding error, a rule that has no scale of its own.
    """
    at = eigenvalues.double()
    # f(λ + ih) = f(λ) + ih·f′(λ) to rounding, so one call gives values and slopes.
    stepped = f(at + _COMPLEX_STEP * 1j)
    value, half_slope = stepped.real.contiguous(), stepped.imag / (2 * _COMPLEX_STEP)
    largest = at.abs().amax(-1, keepdim=True)
    noise = _ROUNDING * torch.addcmul(value.abs(), half_slope.abs(), largest)
    gap, rise = torch.sub(*_pairs(at)), torch.sub(*_pairs(value))
    mean_slope = torch.add(*_pairs(half_slope))
    distinct = torch.addcmul(rise, mean_slope, gap, value=-1).abs_() > noise.unsqueeze(-1)
    return torch.where(distinct, rise.div_(gap), mean_slope, out=gap)


def of_smooth(f: Map, knee: float, eigenvalues: Tensor) -> Tensor:
    """`of_any`, for an f that bends on the scale |λ| + knee."""
    if eigenvalues.dtype != torch.float32:
        return of_any(f, eigenvalues)
    points = nudged(eigenvalues, knee)
    # At λ = 0 without a knee nothing is nudged, and the slope counts as 0.
    return across(f(points)).div_(across(points) if knee else across(points).add_(1e-300))


def nudged(eigenvalues: Tensor, knee: float) -> Tensor:
    """λ and λ + 10⁻⁸(|λ| + knee) in float64, from λ in float32: (..., d) -> (2, ..., d).

    Two float32 numbers are equal, or at least 6·10⁻⁸ of their size apart. So the nudge breaks every
    tie and makes no new one, and a quotient `across` the two keeps 8 digits.
    """
    if not knee:
        at = eigenvalues.double()
        return torch.stack([at, at * (1 + _NUDGE)])
    at = (eigenvalues + knee).sub_(knee).double()  # Near 0 they could lie closer than the nudge.
    return torch.stack([at, torch.add(at + _NUDGE * knee, at.abs(), alpha=_NUDGE)])


def across(values: Tensor) -> Tensor:
    """The value at each nudged point minus that at each plain one: (2, ..., d) -> (..., d, d)."""
    plain, moved = values.unbind()
    return moved.unsqueeze(-1) - plain.unsqueeze(-2)


def of_sqrt(eigenvalues: Tensor) -> Tensor:
    """1/(√a + √b). The infinite slope at 0 is taken as 0, which drops only changes of rank."""
    return torch.add(*_pairs(eigenvalues.sqrt())).reciprocal_().nan_to_num_(posinf=0)


def of_inv_sqrt(eigenvalues: Tensor) -> Tensor:
    """−1/(√a·√b·(√a + √b))."""
    a, b = _pairs(eigenvalues.sqrt())
    return (a + b).mul_(-a).mul_(b).reciprocal_()


def _pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """A column and a row, which broadcast to every pair (a, b) of the values."""
    return values.unsqueeze(-1), values.unsqueeze(-2)

"""Sparse inverse covariance estimation, solved to convergence and differentiated at the optimum.

With a fixed ρ and a fixed number of steps, as in `reference.sice`, ADMM can end far from the
optimum: on white features, with dead channels, or at another λ. So this solver rescales the
problem, adapts ρ and stops on its residuals. It runs in float64 and synchronises with the host.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spdlib.functional.covariance import gram, unit_features
from spdlib.functional.derivatives import is_transformed, without_second_derivative
from spdlib.functional.dtypes import on_cpu_if_mps
from spdlib.functional.triangle import triangle_trace, upper_triangle

#: The relative change per step at which the solver stops. The error is a few times this.
TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
MAX_STEPS = 2000
_OVER_RELAXATION = 1.7
#: Rounding keeps the residuals from going much lower.
_LEAST_RESIDUAL = 1e-13


@on_cpu_if_mps
def sice(x: Tensor, sparsity: float = 0.01) -> Tensor:
    """The triangle of S/√(tr S), S = `sparse_inverse` of dΣ/tr Σ: (B, d, n) -> (B, T)."""
    c = gram(unit_features(x.double())[0]) * x.shape[1]
    s = upper_triangle(sparse_inverse(c, sparsity, TOLERANCE[x.dtype]))
    return (s * triangle_trace(s).rsqrt()).to(x.dtype)


def sparse_inverse(
    c: Tensor, sparsity: float, tolerance: float = 1e-10, penalise_diagonal: bool = True
) -> Tensor:
    """argmax of log det S − tr(CS) − λ‖S‖₁ for symmetric semidefinite C (B, d, d), in float64."""
    if is_transformed(c):
        raise NotImplementedError("the graphical lasso and sice don't work under torch.func")
    identity = torch.eye(c.shape[-1], dtype=torch.float64, device=c.device)
    if penalise_diagonal:  # S's diagonal is positive, so its penalty is tr(λS), which joins C.
        c = c + sparsity * identity
    # An equivalent problem with a unit diagonal is far better conditioned.
    scale = c.detach().diagonal(dim1=1, dim2=2).rsqrt()
    scale = (scale[:, :, None] * scale[:, None, :]).nan_to_num(1.0)
    return _GraphicalLasso.apply(c * scale, sparsity * scale * (1 - identity), tolerance) * scale


class _GraphicalLasso(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, c: Tensor, penalty: Tensor, tolerance: float) -> Tensor:
        def log_determinant_step(target: Tensor, rho: Tensor, c: Tensor) -> Tensor:
            w, v = torch.linalg.eigh(rho * target - c)
            w = w[:, None, :]
            root = (w * w + 4 * rho).sqrt()
            # Two forms of one number, each where it doesn't cancel.
            return v * torch.where(w > 0, (w + root) / (2 * rho), 2 / (root - w)) @ v.mT

        # eigh raises on NaN and infinity, but a loss scaler needs them to reach the loss.
        identity = torch.eye(c.shape[-1], dtype=c.dtype, device=c.device)
        finite = torch.where(_norm(c).isfinite(), c, identity)
        start = torch.linalg.inv(finite + penalty.mean((1, 2), keepdim=True) * identity)
        # A singular C and a small λ give S eigenvalues near 1/λ, beside which its small ones
        # would be lost. The tolerance shrinks to keep those.
        unit = (100 / _mean_diagonal(start)).clamp_max(1)
        s = _admm(
            log_determinant_step, [finite], penalty, start, _first_rho(start), tolerance, unit
        )
        ctx.save_for_backward(c, s, unit)
        ctx.tolerance = tolerance
        return s + 0 * c

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None, None]:
        """On S's support, S⁻¹ − C is the constant λ·sign(S), so there S⁻¹·δS·S⁻¹ = −δC.

        The gradient is therefore the D with S's zeros that minimises ½⟨D, S⁻¹DS⁻¹⟩ + ⟨H, D⟩.
        """

        def quadratic_step(target: Tensor, rho: Tensor, h: Tensor, v: Tensor, g: Tensor) -> Tensor:
            return v @ ((v.mT @ (rho * target - h) @ v) / (rho + g)) @ v.mT

        c, s, unit = ctx.saved_tensors
        with torch.no_grad():
            w, v = torch.linalg.eigh(s)
            w = w.clamp_min(1 / s.shape[-1])  # S⁻¹ has a unit diagonal, so no less is possible.
            data = [(h + h.mT) / 2 * (s != 0), v, 1 / (w[:, :, None] * w[:, None, :])]
            penalty = torch.zeros_like(s).masked_fill_(s == 0, torch.inf)
            start = torch.zeros_like(s)
            grad = _admm(quadratic_step, data, penalty, start, _first_rho(s), ctx.tolerance, unit)
        return without_second_derivative(grad, c + h), None, None


def _norm(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a, dim=(1, 2), keepdim=True)


def _mean_diagonal(s: Tensor) -> Tensor:
    return s.diagonal(dim1=1, dim2=2).mean(1)


def _first_rho(s: Tensor) -> Tensor:
    """ρ should match the curvature 1/s², which matters most at S's large eigenvalues."""
    size = _mean_diagonal(s)[:, None, None]
    return 0.3 / (size * (size / 100).clamp_min(1))


def _admm(
    smooth_step: Callable[..., Tensor],
    data: list[Tensor],
    penalty: Tensor,
    z: Tensor,
    rho: Tensor,
    tolerance: float,
    unit: Tensor,
) -> Tensor:
    """Minimise F(Z) + ‖penalty ∘ Z‖₁ over symmetric (B, d, d), from `z`.

    `smooth_step(target, ρ, *data)` is the argmin of F(S) + ρ‖S − target‖²/2. Each image leaves
    the batch when it is done, so its result doesn't depend on the others. It is done when its
    relative change in a step is below `tolerance` times its `unit`.
    """
    u, solution = torch.zeros_like(z), torch.empty_like(z)
    unsolved = torch.arange(len(z), device=z.device)
    for step in range(1, MAX_STEPS + 1):
        target = z.lerp(smooth_step(z - u, rho, *data), _OVER_RELAXATION).add_(u)
        threshold = penalty / rho
        next_u = target.clamp(-threshold, threshold)
        next_z = target.sub_(next_u)  # Soft thresholding, whose zeros are exact.
        primal, dual = _norm(next_u - u), _norm(next_z - z)
        z, u = next_z, next_u
        if step % (4 if step < 100 else 50) == 0:  # Balance the two residuals.
            change = (primal / dual).nan_to_num(1.0).sqrt().clamp(0.5, 2)
            rho, u = rho * change, u / change
        residual = (torch.hypot(primal, dual) / _norm(z)).flatten()
        going = residual > (tolerance * unit).clamp_min(_LEAST_RESIDUAL)
        unusable = residual > TOLERANCE[torch.float32] * unit
        if not going.any():
            break
        if not going.all():
            solution[unsolved] = z
            unsolved, unit, penalty, z, u, rho, *data = (
                tensor[going] for tensor in (unsolved, unit, penalty, z, u, rho, *data)
            )
    if unusable.any():
        warnings.warn(f"the graphical lasso has not converged in {step} steps", stacklevel=2)
    solution[unsolved] = z
    return solution.triu() + solution.triu(1).mT

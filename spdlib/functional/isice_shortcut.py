"""All of iSICE's steps for little more than the price of their start, in float32 on a CPU.

If the first G serves all the steps, whose lengths add up to L, they are one soft threshold:

    S ← softshrink(W, Lλ), with W = S + LG.

S and G both have A's eigenvectors (`isice_spectra`), so W is a single function of A. The few
entries for which the threshold is wrong are stepped one by one (`isice_opposed`).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn.functional import softshrink

from spdlib.functional.covariance import gram
from spdlib.functional.decomposition import decompose_semidefinite
from spdlib.functional.derivatives import may_branch_on
from spdlib.functional.differences import across
from spdlib.functional.dtypes import cast, no_autocast
from spdlib.functional.isice_bound import ERROR_BUDGET, Plan, step_fractions
from spdlib.functional.isice_opposed import find_opposed, step_opposed
from spdlib.functional.isice_spectra import Spectra
from spdlib.functional.newton_schulz import fit_for_eigh
from spdlib.functional.products import product
from spdlib.functional.spectral import composed
from spdlib.functional.triangle import plus_transpose, symmetric_matrix, upper_triangle

#: Below this width the published steps move S too far for one G to serve them.
_LEAST_WIDTH = 32
#: Below this λ the opposed entries are no longer few.
_LEAST_SPARSITY = 0.005
#: An estimate may use less than the `ERROR_BUDGET`. This also keeps the gradient's error small.
_ESTIMATE_BUDGET = 1.2e-5


def shortcut(
    y: Tensor, sparsity: float | Tensor, step_size: float | Tensor, plan: Plan
) -> Tensor | None:
    """The triangle of the last S, or None where the shortcut doesn't apply or is too inexact.

    y is A (B, d, d), or a Y (B, d, n) with n < d and A = YYᵀ. A caller must be `rederived`.
    """
    batch, d, n = y.shape
    if isinstance(sparsity, Tensor) or isinstance(step_size, Tensor) or not may_branch_on(y):
        return None
    if plan.dtype != torch.float32 or d < _LEAST_WIDTH or sparsity < _LEAST_SPARSITY or not batch:
        return None
    if n == d and plan.is_cheapest():  # The ordinary route then needs no product for G at all.
        return None
    steps, features = step_size * np.array(step_fractions(plan.iterations)), y.detach()
    eigenvalues, u = decompose_semidefinite(fit_for_eigh(features) if n == d else gram(features.mT))
    spectra, u = Spectra.of(eigenvalues, d), cast(u, y.dtype)

    norm, gradient_norm = spectra.norms()
    worst = float(spectra.trace.min()), float(norm.min()), float(gradient_norm.max())
    is_proven = plan.sharing_error(*worst) <= ERROR_BUDGET[plan.dtype]
    # Where the bound is too loose, a full set of eigenvectors lets us measure the error instead.
    if not (is_proven or (n == d and np.isfinite(norm).all())):
        return None
    s = softshrink(_LongStep.apply(y, u, spectra, sparsity, steps), steps.sum() * sparsity)
    if (
        is_proven
        or (_sharing_error(s.detach(), u, spectra, steps) <= _ESTIMATE_BUDGET * norm).all()
    ):
        return s
    return None


def _sharing_error(end: Tensor, u: Tensor, spectra: Spectra, steps: np.ndarray) -> np.ndarray:
    """Twice the first-order estimate of what sharing G did to the last S, `end`: (B,).

    Daleckii and Krein's formula turns S's move into the change of G that was left out. A step
    misses the share of that change which the earlier steps had brought about.
    """
    s, inverse = from_numpy(spectra.s), from_numpy(spectra.inverse)
    move = product(product(u.mT, symmetric_matrix(end)), u) - torch.diag_embed(s[0])
    change = torch.linalg.matrix_norm(across(inverse).div_(across(s)).mul_(move)).numpy()
    return 2 * change * (steps * (steps.cumsum() - steps)).sum() / steps.sum()


class _LongStep(torch.autograd.Function):
    """The triangle of W, with each opposed entry set so that the threshold gives its true end."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, u: Tensor, spectra: Spectra, sparsity: float, steps: np.ndarray
    ) -> Tensor:
        (batch, d, n), length = y.shape, float(steps.sum())
        v = u if n == d else product(y, u)
        weights, at_zero = spectra.weights(n)
        of_s, of_g, of_trace = cast(from_numpy(weights[0]), y.dtype)
        # Selective checkpointing keeps a product for later, and wouldn't see NumPy write to it.
        w = composed(v, torch.add(of_s, of_g, alpha=length)).numpy().copy()
        w.reshape(batch, -1)[:, :: d + 1] += at_zero[0] + length * at_zero[1]

        places, start, push = find_opposed(w, length, v, of_g, at_zero[1], sparsity)
        end, by_s, by_g = step_opposed(start, push, sparsity, steps)
        w[places] = end + np.sign(end) * (length * sparsity)

        opposed = map(from_numpy, (*places, by_s, by_g - length * by_s))
        ctx.save_for_backward(u, v, of_s, of_g, of_trace, *opposed)
        ctx.spectra, ctx.weights, ctx.at_zero, ctx.length = spectra, weights, at_zero, length
        return upper_triangle(from_numpy(w))

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The backward passes of `spectral` for S and for G, added before their last products."""
        u, v, of_s, of_g, of_trace, images, rows, columns, by_s, excess = ctx.saved_tensors
        d, n = v.shape[-2:]
        # Fresh memory is slow, so the large temporaries come first and the others reuse theirs.
        slopes_s, slopes_g = ctx.spectra.divided_differences(ctx.weights, v.dtype)

        # H is S's gradient. G's is L·H, plus an excess at the opposed entries.
        h = plus_transpose(grad)
        arriving = h[images, rows, columns]
        h[images, rows, columns], excess = arriving * by_s, arriving * excess
        with no_autocast(grad):
            hv_s, h_trace = product(h, v), h.diagonal(0, -2, -1).sum(-1)
            del h
            terms = excess.unsqueeze(-1) * v[images, columns]
            hv_g = (ctx.length * hv_s).index_put_((images, rows), terms, accumulate=True)
            inner_s, inner_g = product(v.mT, hv_s), product(v.mT, hv_g)

            # G depends on A through t as well.
            grad_trace = (inner_g.diagonal(0, -2, -1) * of_trace).sum(-1)
            if n < d:
                diagonal = (ctx.length * h_trace).index_add_(0, images, excess * (rows == columns))
                _, _, of_trace_at_zero = from_numpy(ctx.at_zero)
                grad_trace += diagonal * of_trace_at_zero[:, 0]

            inner = inner_s.mul_(slopes_s).addcmul_(inner_g, slopes_g)
            del slopes_s, slopes_g, inner_g
            inner.diagonal(0, -2, -1).add_(grad_trace[:, None] * ctx.spectra.trace_slopes(n))
            left = product(v, inner)
            if n < d:
                left.addcmul_(hv_s, of_s.unsqueeze(-2)).addcmul_(hv_g, of_g.unsqueeze(-2))
            # H counts each entry twice, as Y's gradient needs and A's doesn't.
            return product(left, u.mT if n < d else u.mT / 2), *[None] * 4

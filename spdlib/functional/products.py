"""Matrix products that keep float32's accuracy under autocast and TF32.

An iteration amplifies the rounding of either to whole percents. Both settings are global and are
read again in the backward pass, so each product has to see to them itself.
"""

from typing import Any

import torch
from torch import Tensor

from spdlib.functional import dtypes
from spdlib.functional.derivatives import by_hand, is_transformed

#: TF32 drops this many of float32's bits.
_DROPPED_BITS = 13


def precise(x: Tensor, needs_float64: bool = False) -> Tensor:
    """x in float64 if it needs that, or if `product` can't undo the rounding of float32 products.

    That is so when they are rounded to bfloat16, and for TF32 under `torch.func`.
    """
    rounding = _rounding(x)
    beyond_repair = rounding == "bf16" or (rounding == "tf32" and is_transformed(x))
    return x.double() if needs_float64 or beyond_repair else x


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for equal batch shapes.

    The caller switches autocast off. If it needs a gradient it must be `rederived`, which sees to
    a backward pass under autocast. A compiled graph has no such help, and gets `_Product`.
    """
    split = _rounding(a) == "tf32" and not is_transformed(a, b)
    if (split or torch.compiler.is_compiling()) and by_hand(a, b):
        # The compiler refuses one tensor as two inputs.
        return _Product.apply(a, b.view_as(b) if b is a else b)
    return _multiply(a, b, split)


def _multiply(a: Tensor, b: Tensor, split: bool) -> Tensor:
    if not split:
        return a.bmm(b) if a.ndim == 3 else a @ b  # bmm skips a few microseconds of reshaping.
    # TF32 multiplies the high parts exactly, and the low parts are 2,000 times smaller.
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return (a_high @ b_low).add_(a_low @ b_high).add_(a_high @ b_high)


def _split(a: Tensor) -> tuple[Tensor, Tensor]:
    """(a rounded to TF32, the remainder)."""
    bits = a.detach().view(torch.int32) + 2 ** (_DROPPED_BITS - 1)
    high = (bits & -(2**_DROPPED_BITS)).view(torch.float32)
    return high, a - high


def _rounding(a: Tensor) -> str:
    """The `product_format` that applies to `a`."""
    if a.dtype != torch.float32 or torch.compiler.is_exporting():
        return "none"
    if torch.compiler.is_compiling():
        from spdlib.functional.compiler import product_format

        return product_format(a.device.type)
    rounding = dtypes.product_format(dtypes.device_type(a))
    if rounding in ("tf32", "bf16") and a.is_cpu and not _cpu_rounds():
        return "none"
    return rounding


def _cpu_rounds() -> bool:
    """Most CPUs lack the narrow formats and ignore the setting. One small product tells."""
    a = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32, device="cpu")
    return bool((a @ a)[0, 0] < 64.01)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _multiply(a, b, split=_rounding(a) == "tf32")

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        with dtypes.no_autocast(h):
            if torch.is_grad_enabled():  # This pass will itself be differentiated.
                return product(h, b.mT), product(a.mT, h)
            split = _rounding(h) == "tf32"
            return _multiply(h, b.mT, split), _multiply(a.mT, h, split)

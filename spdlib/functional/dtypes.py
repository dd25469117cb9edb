"""The precision that the heads work in: float32 or better, whatever autocast and TF32 are set to.

An iteration amplifies the rounding of either to whole percents. Both settings are global and are
read again in the backward pass, so each matrix product has to see to them itself.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from spdlib.functional.derivatives import autocast_is_on, is_transformed, use_custom_backward

_BACKENDS: dict[str, Any] = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
#: TF32 drops this many of float32's bits.
_DROPPED_BITS = 13


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def no_autocast(x: Tensor) -> AbstractContextManager:
    """A context in which products on x's device keep their dtype."""
    if torch.compiler.is_compiling() or autocast_is_on(x):
        return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
    return nullcontext()


def exact_compiled_backward() -> AbstractContextManager:
    """A context for the forward pass of a compiled model that runs under autocast.

    By default the compiler builds the backward pass under the caller's autocast, so a head's plain
    products would be differentiated in half precision. Uncompiled models don't need this.
    """
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")


def promote_if_needed(x: Tensor, needs_float64: bool = False) -> Tensor:
    """x in float64 if it needs that, or if `product` can't undo the rounding of float32 products.

    That is so when they are rounded to bfloat16, and for TF32 under `torch.func`.
    """
    if needs_float64 and x.is_mps:
        raise ValueError("so many steps, or so high a power, need float64, which Apple's GPUs lack")
    rounding = _rounding(x)
    beyond_repair = rounding == "bf16" or (rounding == "tf32" and is_transformed(x))
    return x.double() if needs_float64 or beyond_repair else x


def on_cpu_if_mps[**Arguments](
    function: Callable[Arguments, Tensor],
) -> Callable[Arguments, Tensor]:
    """Decorate a function of tensors that needs float64 or `eigh`, which Apple's GPUs lack."""

    def on_cpu(value: Any) -> Any:
        return value.cpu() if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        if not any(getattr(value, "is_mps", False) for value in (*args, *kwargs.values())):
            return function(*args, **kwargs)
        named = {name: on_cpu(value) for name, value in kwargs.items()}
        return function(*map(on_cpu, args), **named).to("mps")

    return call


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for equal batch shapes, with float32's accuracy under TF32.

    The caller switches autocast off. For a backward pass under autocast it needs
    `with_autograd_fallback`. A compiled graph has no such help, and gets `_Product`.
    """
    split = _rounding(a) == "tf32" and not is_transformed(a, b)
    if (split or torch.compiler.is_compiling()) and use_custom_backward(a, b):
        # The compiler refuses one tensor as two inputs.
        return _Product.apply(a, b.view_as(b) if b is a else b)
    return _multiply(a, b, split)


def _multiply(a: Tensor, b: Tensor, split: bool) -> Tensor:
    if not split:
        return a.bmm(b) if a.ndim == 3 else a @ b  # @ would add five reshapes to the graph.
    # TF32 multiplies the high parts exactly, and the low parts are 2,000 times smaller.
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return (a_high @ b_low).add_(a_low @ b_high).add_(a_high @ b_high)


def _split(a: Tensor) -> tuple[Tensor, Tensor]:
    """(a rounded to TF32, the remainder)."""
    bits = a.detach().view(torch.int32) + 2 ** (_DROPPED_BITS - 1)
    high = (bits & -(2**_DROPPED_BITS)).view(torch.float32)
    return high, a - high


def _rounding(a: Tensor) -> str:
    """What torch rounds `a` to in a product: "tf32", "bf16" or neither."""
    if a.dtype != torch.float32 or torch.compiler.is_exporting():
        return "none"
    return _device_rounding(a.device.type)


def _device_rounding(device_type: str) -> str:
    setting = _BACKENDS[device_type].matmul.fp32_precision if device_type in _BACKENDS else "none"
    if device_type == "cpu" and setting in ("tf32", "bf16"):
        # Most CPUs lack the narrow formats and ignore the setting. One small product tells.
        a = torch.full((64, 64), 1 + 2**-12, dtype=torch.float32, device="cpu")
        return setting if (a @ a)[0, 0] < 64.01 else "none"
    return setting


# A graph can't hold a setting, so the compiler must read it once. This is all that
# `torch.compiler.assume_constant_result` does, but that takes seconds to import.
_device_rounding._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return _multiply(a, b, split=_rounding(a) == "tf32")

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        with no_autocast(h):
            if torch.is_grad_enabled():  # This pass will itself be differentiated.
                return product(h, b.mT), product(a.mT, h)
            split = _rounding(h) == "tf32"
            return _multiply(h, b.mT, split), _multiply(a.mT, h, split)

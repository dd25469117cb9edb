"""The precision that the heads work in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_BACKENDS: dict[str, Any] = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
_PRODUCT_SETTINGS = {name: backend.matmul for name, backend in _BACKENDS.items()}


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x.to(dtype), without the call if it would do nothing, which small matrices would notice."""
    return x if x.dtype == dtype else x.to(dtype)


def device_type(x: Tensor) -> str:
    return "cpu" if x.is_cpu else x.device.type  # The second builds an object on the way.


def autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(device_type(x))


def no_autocast(x: Tensor) -> AbstractContextManager:
    """A context in which products on x's device keep their dtype."""
    if torch.compiler.is_compiling() or autocast_is_on(x):
        return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
    return nullcontext()  # Small heads would notice the cost of the other.


def product_format(device_type: str) -> str:
    """What torch may round the factors of a float32 product to: "tf32", "bf16" or neither."""
    settings = _PRODUCT_SETTINGS.get(device_type)
    return "none" if settings is None else settings.fp32_precision

"""The precision that the heads work in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def no_autocast(x: Tensor) -> AbstractContextManager:
    """A context in which products on x's device keep their dtype."""
    if torch.compiler.is_compiling() or autocast_is_on(x):
        return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
    return nullcontext()  # Small heads would notice the cost of the other.


def product_format(device_type: str) -> str:
    """What torch may round the factors of a float32 product to: "tf32", "bf16" or neither."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device_type)
    return "none" if backend is None else backend.matmul.fp32_precision

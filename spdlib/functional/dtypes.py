"""The precision that the heads work in."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def no_autocast(x: Tensor) -> AbstractContextManager:
    """A context in which products on x's device keep their dtype."""
    device_type = "cpu" if x.is_meta else x.device.type
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return nullcontext()  # Small heads would notice the cost of the other.


def product_format(device_type: str) -> str:
    """What torch may round the factors of a float32 product to: "tf32", "bf16" or neither."""
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device_type)
    return "none" if backend is None else backend.matmul.fp32_precision

"""What `torch.compile` needs."""

from contextlib import AbstractContextManager

import torch

from spdlib.functional import dtypes


@torch.compiler.assume_constant_result
def product_format(device_type: str) -> str:
    """`dtypes.product_format`, read once while tracing, since a graph can't hold a setting."""
    return dtypes.product_format(device_type)


def exact_compiled_backward() -> AbstractContextManager:
    """A context for the forward pass of a compiled model that runs under autocast.

    By default the compiler builds the backward pass under the caller's autocast, so a head's plain
    products would be differentiated in half precision. Uncompiled models don't need this.
    """
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")

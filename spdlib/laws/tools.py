"""The heads, features and comparisons that the laws share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spdlib.heads import Head, create_head, head_settings

#: A law takes a head's name and raises an error if it is broken. If it does not apply, it returns
#: the reason. Its one-line docstring is what `check` prints.
Law = Callable[[str], str | None]
WIDTH = 8
#: The sides of feature maps with fewer and with more positions than channels.
SIDES = (2, 4)
TAKES_NO_WEIGHTS = "The head takes no unequal weights."
_OPTIONS_THAT_CHANGE_THE_PATH: list[dict[str, Any]] = [
    {},
    {"redro": 2},
    {"redro": 2, "redro_eval": "fixed"},
    {"redro": 2, "redro_eval": "scaled"},
    {"centred": False},
    {"modulate": "both"},
]


def variants(name: str, dim: int | None = None) -> list[Head]:
    """The head with its defaults, and with each of its options that changes the code that runs."""
    available = head_settings(name)[1]
    return [
        create_head(name, WIDTH, dim=dim, **options)
        for options in _OPTIONS_THAT_CHANGE_THE_PATH
        if options.keys() <= available.keys()
    ]


def features(
    height: int = 3, width: int = 4, dtype: torch.dtype = torch.float64, seed: int = 0
) -> Tensor:
    """Three random feature maps."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(3, WIDTH, height, width, generator=generator, dtype=dtype)


def random_like(tensor: Tensor, seed: int = 1) -> Tensor:
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor)


def with_fixed_draws(head: Head, **keywords: Tensor) -> Callable[..., Tensor]:
    """The head as a function of its features, whatever random numbers it draws in training."""

    def call(*inputs: Tensor | None) -> Tensor:
        torch.manual_seed(0)
        return head(*inputs, **keywords)

    return call


def output_and_gradient(
    function: Callable[[Tensor], Tensor], x: Tensor, seed: int = 1
) -> tuple[Tensor, Tensor]:
    """function(x), and the gradient of its product with a seeded random tensor."""
    x = x.detach().requires_grad_()
    output = function(x)
    return output.detach(), torch.autograd.grad(output, x, random_like(output, seed))[0]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))


def require(condition: bool | Tensor, fault: str) -> None:
    """`assert`, which `python -O` doesn't remove."""
    if not condition:
        raise AssertionError(fault)


def require_close(actual: Tensor, expected: Tensor, what: str, limit: float = 1e-6) -> None:
    shapes = f"the shape {tuple(actual.shape)} in place of {tuple(expected.shape)}"
    require(actual.shape == expected.shape, f"{what} has {shapes}")
    error = relative_error(actual, expected)
    require(error <= limit, f"{what} has a relative error of {error:.2g}, above {limit:g}")

"""Hand-written backward passes serve ordinary first derivatives, and plain operations the rest.

Under `torch.func` and forward-mode differentiation, `is_transformed` sends every function here
down a route of plain torch operations. A backward pass that builds a graph, as second derivatives
need, is sent down the same route by `with_autograd_fallback`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def autocast_is_on(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def is_transformed(*tensors: Tensor) -> bool:
    """Whether a transform of `torch.func` is running, or a tensor has a forward-mode tangent."""
    if torch.compiler.is_compiling():
        return False
    # torch has no public name for this test, by which its own Function.apply goes.
    if torch._C._are_functorch_transforms_active():
        return True
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def use_custom_backward(*tensors: Tensor) -> bool:
    """Whether a gradient is wanted, and a hand-written backward pass may supply it."""
    wanted = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return wanted and not is_transformed(*tensors)


def may_branch_on(x: Tensor) -> bool:
    """Whether reading x's values is free: it stalls no accelerator and breaks no traced graph."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return x.is_cpu and not (traced or is_transformed(x))


def with_autograd_fallback[**Arguments](
    function: Callable[Arguments, Tensor],
) -> Callable[Arguments, Tensor]:
    """Decorate a function whose hand-written backward passes can't be differentiated themselves.

    An ordinary backward pass is unchanged. One with `create_graph=True` runs the function again
    under `torch.func.vjp`, and takes its gradient from there. So does one that is called under
    autocast, which would otherwise round the gradient's products to half precision.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        result = function(*args, **kwargs)
        if torch.compiler.is_compiling() or not result.requires_grad:
            return result
        given = dict(enumerate(args)) | kwargs
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        if is_transformed(*tensors.values()):
            return result
        tensors = {key: value for key, value in tensors.items() if value.requires_grad}
        keys, others = list(tensors), given | dict.fromkeys(tensors)

        def again(*inputs: Tensor) -> Tensor:
            named = others | dict(zip(keys, inputs, strict=True))
            positional = [named.pop(key) for key in list(named) if isinstance(key, int)]
            return function(*positional, **named)  # type: ignore[arg-type]

        return _AutogradFallback.apply(again, result, *tensors.values())

    return call


class _AutogradFallback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Callable, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.again = again
        return result.detach()

    @staticmethod
    def backward(ctx: Any, h: Tensor | None) -> tuple[Tensor | None, ...]:
        if h is None or not (torch.is_grad_enabled() or autocast_is_on(h)):
            return None, h, *[None] * (len(ctx.needs_input_grad) - 2)
        # The hand-written passes behind `result` now get zeros. They run under no_grad.
        with torch.autocast("cpu" if h.is_meta else h.device.type, enabled=False):
            return None, None, *torch.func.vjp(ctx.again, *ctx.saved_tensors)[1](h)


def displacement(a: Tensor) -> Tensor:
    """Zeros that have the first derivative of `a`, and raise an error when asked for the second.

    f(A₀) + f′(A₀)·displacement(A) thus has the value and the gradient of f, and no wrong Hessian.
    """
    return _Displacement.apply(a)


def without_second_derivative(gradient: Tensor, a: Tensor) -> Tensor:
    """`gradient`, which depends on `a` in a way that autograd hasn't seen and must not omit."""
    return gradient + _Refusal.apply(a) if torch.is_grad_enabled() else gradient


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Tensor:
        raise NotImplementedError(
            "a function that needs an eigendecomposition has no second derivative in spdlib; "
            "the heads isqrt_cov, precision and isice have one"
        )


class _Displacement(_Refusal):
    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Tensor:
        return without_second_derivative(h, *ctx.saved_tensors)


def on_real_values(function: Callable[[Tensor], Any], a: Tensor) -> Any:
    """function(a), without a gradient. It may branch on a's values, also under `vmap`.

    `function` treats leading dimensions as a batch, and returns a tuple of tensors.
    """
    return _OnRealValues.apply(function, a.detach()) if is_transformed() else function(a.detach())


class _OnRealValues(torch.autograd.Function):
    @staticmethod
    def forward(function: Callable, a: Tensor) -> tuple[Tensor, ...]:
        return function(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple, function: Callable, a: Tensor) -> tuple[Any, int]:
        return _OnRealValues.apply(function, a.movedim(in_dims[1], 0)), 0

"""Laws on a head's derivatives. Each is right or is refused with an error, and never wrong."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, func

from spdlib.heads import create_head
from spdlib.laws.tools import (
    SIDES,
    TAKES_NO_WEIGHTS,
    WIDTH,
    Law,
    features,
    output_and_gradient,
    random_like,
    relative_error,
    require,
    require_close,
    variants,
    with_fixed_draws,
)

Function = Callable[[Tensor], Tensor]


def _slope(function: Function, x: Tensor, direction: Tensor, step: float = 1e-6) -> Tensor:
    """The derivative along `direction`, by central differences."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def _loss(head: Function, x: Tensor) -> Tensor:
    """It isn't linear, so an omitted second derivative gives a wrong number and not an error."""
    output = head(x)
    return (output + random_like(output)).square().sum()


def _gradient(loss: Function, x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


def _compare_with_differences(function: Function, x: Tensor, what: str) -> None:
    output, computed = output_and_gradient(function, x)
    directions = [random_like(x, seed) for seed in range(2, 6)]
    actual = torch.stack([(computed * direction).sum() for direction in directions])
    # A short step seldom crosses a kink. A long one gets past the rounding in a singular root.
    for step in (1e-6, 1e-4):
        slopes = torch.stack([_slope(function, x, v, step) for v in directions])
        expected = (slopes * random_like(output)).flatten(1).sum(1)
        if relative_error(actual, expected) <= 1e-3:
            return
    require_close(actual, expected, what, 1e-3)


def gradient(name: str) -> None:
    """The gradient agrees with finite differences."""
    for head in variants(name):
        for side in SIDES:
            call = with_fixed_draws(head.double())
            _compare_with_differences(call, features(side, side), "The gradient")


def gradient_of_weights(name: str) -> str | None:
    """The weights' gradient agrees with finite differences, and is finite where a weight is 0."""
    heads = [head.double() for head in variants(name) if head.pooling.takes_weights]
    x, weights = features(), features(seed=1)[:, 0].exp()
    tiny = weights * torch.tensor([0, 1e-300, 1e-12, 1], dtype=torch.float64)
    for head in heads:
        call = partial(with_fixed_draws(head), x, None)
        _compare_with_differences(call, weights, "The weights' gradient")
        require(output_and_gradient(call, tiny)[1].isfinite().all(), "It is not finite near 0")
    return None if heads else TAKES_NO_WEIGHTS


def every_parameter_learns(name: str) -> None:
    """The gradient reaches every parameter."""
    head = create_head(name, WIDTH, dim=WIDTH)
    output = head(features(dtype=torch.float32))
    output.backward(torch.randn_like(output))
    learned = [(key, p) for key, p in head.named_parameters() if p.requires_grad]
    missed = [key for key, p in learned if p.grad is None or not p.grad.any()]
    require(not missed, f"No gradient reaches {', '.join(missed)}")


def _by_autograd(loss: Function, x: Tensor, v: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    return torch.autograd.grad(first, x, v)[0]


def _by_backward(loss: Function, x: Tensor, v: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    torch.autograd.grad(loss(x), x, create_graph=True)[0].backward(v)
    assert x.grad is not None
    return x.grad


#: Ways to ask for the product of a loss's Hessian at x with v.
_HESSIAN_PRODUCTS: dict[str, Callable[[Function, Tensor, Tensor], Tensor]] = {
    "torch.autograd.grad": _by_autograd,
    "backward": _by_backward,
    "torch.func.vjp": lambda loss, x, v: func.vjp(func.grad(loss), x)[1](v)[0],
    "torch.func.jvp": lambda loss, x, v: func.jvp(func.grad(loss), (x,), (v,))[1],
}


def second_derivatives(name: str) -> str | None:
    """Second derivatives agree with finite differences, however they are asked for."""
    refusals = {}
    for head in variants(name):
        for side in SIDES:
            loss, x = partial(_loss, head.double().eval()), features(side, side)
            v = random_like(x)
            expected = _slope(partial(_gradient, loss), x, v)
            for way, hessian_product in _HESSIAN_PRODUCTS.items():
                try:
                    actual = hessian_product(loss, x, v)
                except RuntimeError as error:
                    refusals[way] = error
                    continue
                require_close(actual, expected, f"The second derivative by {way}", 1e-3)
    return _refused(refusals)


def transforms(name: str) -> str | None:
    """torch.func's grad, vmap and jacrev, and vectorised Jacobians, agree with ordinary calls."""
    refusals: dict[str, RuntimeError] = {}
    for head in variants(name):
        for side in SIDES:
            refusals |= _compare_transforms(head.double().eval(), features(side, side))
    return _refused(refusals)


def _compare_transforms(head: Function, x: Tensor) -> dict[str, RuntimeError]:
    def of_image(image: Tensor) -> Tensor:
        return (head(image[None]) + 1).pow(3).sum()  # vmap allows no random draws.

    def projections(x: Tensor) -> Tensor:
        output = head(x).flatten()
        return torch.stack([output @ random_like(output, seed) for seed in (1, 2)])

    jacobian = torch.autograd.functional.jacobian
    comparisons: dict[str, tuple[Callable[[], Tensor], Tensor]] = {
        "grad": (lambda: func.grad(of_image)(x[0]), _gradient(of_image, x[0])),
        "vmap": (lambda: func.vmap(head)(x[:, None])[:, 0], head(x)),
        "vmap of grad": (
            lambda: func.vmap(func.grad(of_image))(x),
            torch.stack([_gradient(of_image, image) for image in x]),
        ),
        "jacrev": (lambda: func.jacrev(projections)(x), jacobian(projections, x)),
        "a vectorised jacobian": (
            lambda: jacobian(projections, x, vectorize=True),
            jacobian(projections, x),
        ),
    }
    refusals = {}
    for way, (transformed, expected) in comparisons.items():
        try:
            require_close(transformed(), expected, f"The result of {way}", 1e-5)
        except RuntimeError as error:
            refusals[way] = error
    return refusals


def _refused(refusals: dict[str, RuntimeError]) -> str | None:
    if not refusals:
        return None
    reason = str(next(iter(refusals.values()))).partition("\n")[0]
    return f"The head refuses {', '.join(refusals)}: {reason}"


LAWS: list[Law] = [
    gradient,
    gradient_of_weights,
    every_parameter_learns,
    second_derivatives,
    transforms,
]

"""Laws on a head's numbers: hard features, precisions, devices and saving."""

import copy
from collections.abc import Callable

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from spdlib.heads import create_head
from spdlib.laws.tools import (
    SIDES,
    WIDTH,
    Law,
    features,
    output_and_gradient,
    require,
    require_close,
    variants,
    with_fixed_draws,
)

_HALVES = (torch.bfloat16, torch.float16)
_DEGENERATE: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": lambda x: 0 * x,
    "constant features": torch.ones_like,
    "one position": lambda x: x[..., :1, :1],
    "features of rank one": lambda x: x[:, :1] * x[..., :1, :1],
    "equal channels": lambda x: x[:, :1].expand_as(x),
    "dead channels": lambda x: x * (torch.arange(WIDTH) % 2)[:, None, None],
    "white features": lambda x: torch.eye(WIDTH).expand(len(x), -1, -1).unflatten(2, (2, -1)),
    "features of size 1e-20": lambda x: 1e-20 * x,
    "features of size 1e6": lambda x: 1e6 * x,
}


def degenerate_features(name: str) -> None:
    """Output and gradient are finite on zero, constant, singular, tiny and huge features."""
    for head in variants(name):
        for kind, make in _DEGENERATE.items():
            for side in SIDES:
                x = make(features(side, side, torch.float32))
                output, gradient = output_and_gradient(head, x)
                require(output.isfinite().all(), f"The output is not finite on {kind}")
                require(gradient.isfinite().all(), f"The gradient is not finite on {kind}")


def overflow(name: str) -> str | None:
    """An infinite feature reaches the loss, as loss scaling needs, and spares the other images."""
    x = features(dtype=torch.float32)
    x[0, 0, 0, 0] = torch.inf
    for head in variants(name):
        try:
            output, _ = output_and_gradient(head.eval(), x)
        except ValueError as error:  # As `spdlib.linalg` raises.
            return f"The head refuses it, so train in bfloat16 or float32, not float16: {error}"
        require(not output[0].isfinite().all(), "The infinite feature left no trace in the output")
        require(output[1:].isfinite().all(), "Another image's output is not finite")
    return None


def autocast(name: str) -> None:
    """Autocast changes nothing: the head works in float32."""
    for dtype in _HALVES:
        x = features(dtype=dtype)
        for head in variants(name):
            expected = with_fixed_draws(head)(x.float())
            require(expected.dtype == torch.float32, f"float32 features give {expected.dtype}")
            with torch.autocast("cpu", dtype):
                require_close(with_fixed_draws(head)(x), expected, f"The output under {dtype}", 0)


def half_precision(name: str) -> None:
    """Cast to half precision, the head trains between ordinary layers and rounds only once."""
    for dtype in _HALVES:
        x = features(dtype=dtype)
        for head in variants(name):
            output = head.eval().to(dtype)(x)
            require(output.dtype == dtype, f"A head in {dtype} returns {output.dtype}")
            expected = head.float()(x.float())
            require_close(output, expected, f"The output in {dtype}", torch.finfo(dtype).eps)
        head = create_head(name, WIDTH, dim=WIDTH)
        layers = nn.Conv2d(WIDTH, WIDTH, 1), head, nn.Linear(head.out_features, 2)
        nn.Sequential(*layers).to(dtype)(x).mean().backward()
        gradient = layers[0].weight.grad
        require(
            gradient is not None and gradient.isfinite().all(), f"No finite gradient in {dtype}"
        )


def evaluation(name: str) -> None:
    """In evaluation an image's output is repeatable, and independent of the rest of its batch."""
    x = features()
    for head in variants(name):
        head.double().eval()
        require_close(head(x), head(x), "A second call's output", 0)
        require_close(head(x[1:2]), head(x)[1:2], "A lone image's output", 1e-9)


def saving(name: str) -> None:
    """Saving, loading and copying leave the output unchanged."""
    head, x = create_head(name, WIDTH, dim=WIDTH), features(dtype=torch.float32)
    head(x)  # This moves the running statistics.
    restored = create_head(name, WIDTH, dim=WIDTH)
    restored.load_state_dict(load(save(head.state_dict())))
    require_close(restored.eval()(x), head.eval()(x), "The loaded head's output", 0)
    require_close(copy.deepcopy(head)(x), head(x), "The copy's output", 0)


def resetting(name: str) -> None:
    """reset_parameters gives values to a head that was built without any, on the meta device."""
    with torch.device("meta"):
        head = create_head(name, WIDTH, dim=WIDTH)
    for tensor in head.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    head.reset_parameters()
    require(head.eval()(features(dtype=torch.float32)).isfinite().all(), "The output is not finite")


def on_a_gpu(name: str) -> str | None:
    """A GPU gives the CPU's numbers."""
    if not torch.cuda.is_available():
        return "There is no CUDA device."
    x = features(dtype=torch.float32)
    for head in variants(name):
        expected = head.eval()(x)
        with torch.autocast("cuda"):
            output, gradient = output_and_gradient(head.cuda(), x.cuda())
        # A head's plain products and convolutions may use TF32, like those of any other layer.
        convolves = any(isinstance(module, nn.Conv2d) for module in head.modules())
        rounds = convolves or torch.backends.cuda.matmul.fp32_precision == "tf32"
        require_close(output.cpu(), expected, "The GPU's output", 1e-2 if rounds else 1e-4)
        require(gradient.isfinite().all(), "The GPU's gradient is not finite")
    return None


LAWS: list[Law] = [
    degenerate_features,
    overflow,
    autocast,
    half_precision,
    evaluation,
    saving,
    resetting,
    on_a_gpu,
]

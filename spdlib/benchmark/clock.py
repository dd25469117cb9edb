"""Time calls, and count what they keep for the backward pass."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


def describe(device: torch.device) -> str:
    """The hardware and the torch version, for a table's notes."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    threads = torch.get_num_threads()
    return f"{platform.machine()} CPU, {threads} thread(s), torch {torch.__version__}"


def now(device: torch.device) -> float:
    """Seconds. With one CPU thread they are this process's, which other programs don't disturb."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    is_alone = device.type == "cpu" and torch.get_num_threads() == 1
    return time.process_time() if is_alone else time.perf_counter()


def race(
    calls: Mapping[Any, Callable[[], object]], device: torch.device, seconds: float
) -> dict[Any, float]:
    """Each call's median time in milliseconds, over at least 3 rounds and about `seconds`.

    The calls take turns, so that a busy spell of the machine slows them all alike. A turn is two
    calls, of which the second is timed. The first pays for what the one before it left behind,
    above all freed memory, which the allocator returns to the system only later.
    """
    times: dict[Any, list[float]] = {name: [] for name in calls}
    rounds, end = 0, now(device) + seconds
    while rounds < 3 or now(device) < end:
        for name, call in calls.items():
            call()
            start = now(device)
            call()
            times[name].append(now(device) - start)
        rounds += 1
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def passes(
    layer: Layer, x: Tensor, mode: str = "training", forward_times: list[float] | None = None
) -> Callable[[], object]:
    """A call of `layer`: forward + backward for "training", forward alone for "inference".

    The milliseconds of each training call's forward pass are appended to `forward_times`.
    """
    infer = torch.no_grad()(lambda: layer(x))
    if mode == "inference":
        return infer
    leaf, upstream = x.detach().requires_grad_(), torch.randn_like(infer())

    def train() -> None:
        start = 0.0 if forward_times is None else now(x.device)
        output = layer(leaf)
        if forward_times is not None:
            forward_times.append(1000 * (now(x.device) - start))
        torch.autograd.grad(output, leaf, upstream)

    return train


def kept_bytes(layer: Layer, x: Tensor) -> int:
    """The size of all that `layer` saves for the backward pass, each storage counted once."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x.detach().requires_grad_())
    return sum(storage.nbytes() for storage in storages.values())

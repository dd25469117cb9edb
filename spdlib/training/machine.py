"""Where a run computes: the device, the precision and the other processes."""

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spdlib.inference.device import choose_device, native_bfloat16
from spdlib.training.config import RunConfig


@dataclass(frozen=True)
class Machine:
    device: torch.device
    #: What autocast computes in; float32 turns it off.
    precision: torch.dtype = torch.float32
    workers: int = 0
    rank: int = 0
    processes: int = 1
    #: What a frozen backbone computes its stored features in.
    frozen_precision: torch.dtype = torch.float32

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self, precision: torch.dtype | None = None) -> torch.autocast:
        precision = precision or self.precision
        mixed = precision != torch.float32
        return torch.autocast(self.device.type, precision if mixed else None, enabled=mixed)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum of `tensor` over the processes, on the CPU."""
        if self.processes > 1:
            tensor = tensor.to(self.device, copy=True)
            dist.all_reduce(tensor)
        return tensor.cpu()

    def take_peak_memory(self) -> int | None:
        """The most bytes that tensors have held on the GPU since the last call."""
        if not self.gpu:
            return None
        peak = torch.cuda.max_memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    def environment(self, is_frozen: bool) -> dict[str, Any]:
        """The keys of result.json that say where a run ran, and in which precision its backbone."""
        commit = None
        if shutil.which("git"):
            git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
            commit = git.stdout.strip() if git.returncode == 0 else None
        libraries = ("spdlib", "torch", "torchvision", "timm", "numpy", "pillow")
        precision = str(self.frozen_precision if is_frozen else self.precision).removeprefix(
            "torch."
        )
        cudnn: Any = torch.backends.cudnn
        if self.gpu and precision == "float32" and cudnn.conv.fp32_precision == "tf32":
            precision = "float32, with TF32 convolutions"
        return {
            "commit": commit,
            "versions": {"python": platform.python_version()} | {x: version(x) for x in libraries},
            "device": torch.cuda.get_device_name(self.device) if self.gpu else "cpu",
            "processes": self.processes,
            "threads": torch.get_num_threads(),
            "precision": precision,
        }


def usable_cores() -> int:
    """The cores that this process may use. Only Linux can tell them from the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def set_up(config: RunConfig) -> Machine:
    device, is_probe = choose_device(config.device), config.fit == "probe"
    frozen = torch.bfloat16 if config.amp and native_bfloat16(device) else torch.float32
    precision, workers = torch.float32, 0  # on a CPU the network needs the cores itself
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        workers = min(16, max(1, usable_cores() // torch.cuda.device_count()))
        if config.amp and not is_probe:
            precision = torch.bfloat16 if native_bfloat16(device) else torch.float16
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    workers = workers if config.workers is None else config.workers
    return Machine(device, precision, workers, rank, 1 if is_probe else processes, frozen)

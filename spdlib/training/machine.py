"""Where a run computes: the device, the precision and the other processes."""

import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spdlib.training.config import RunConfig

WHEEL = (
    "torch's default wheel needs NVIDIA's driver 580 and a Turing card or later. For an older "
    "driver or card, install the CUDA 12.6 wheels (cu126) of torch and torchvision, as "
    "pytorch.org/get-started shows."
)


@dataclass(frozen=True)
class Machine:
    device: torch.device
    #: What autocast computes in; float32 turns it off.
    precision: torch.dtype = torch.float32
    workers: int = 0
    rank: int = 0
    processes: int = 1

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        mixed = self.precision != torch.float32
        return torch.autocast(self.device.type, self.precision if mixed else None, enabled=mixed)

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

    def alone(self) -> "Machine":
        """This process, without the others."""
        return replace(self, processes=1)

    def environment(self) -> dict[str, Any]:
        """The keys of result.json that say where a run ran."""
        commit = None
        if shutil.which("git"):
            git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
            commit = git.stdout.strip() if git.returncode == 0 else None
        libraries = ("spdlib", "torch", "torchvision", "timm", "numpy", "pillow")
        precision = str(self.precision).removeprefix("torch.")
        if self.gpu and precision == "float32" and torch.backends.cudnn.allow_tf32:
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


def choose_device(name: str) -> torch.device:
    """The device for "auto", "cpu", "cuda" or "cuda:N". Under torchrun each process has its own."""
    count = torch.cuda.device_count()
    # Slurm and the grid hand out GPUs through this variable, by index or by UUID.
    given = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    if name == "cpu" or (name == "auto" and not given and not torch.cuda.is_available()):
        return torch.device("cpu")
    if given and not torch.cuda.is_available():
        raise _unusable("CUDA is not available")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= count:
        raise ValueError(f"device cuda:{index} was asked for, but torch sees {count} CUDA devices")
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # torch lists a card even if it has no code for it.
        if "no kernel image" not in str(error):
            raise
        raise _unusable(f"it has no code for a {torch.cuda.get_device_name(device)}") from error
    return device


def _unusable(reason: str) -> ValueError:
    return ValueError(
        f"this run was given a GPU that torch {torch.__version__} can't use: {reason}. {WHEEL} "
        "To train on the CPU instead, set device=cpu."
    )


def set_up(config: RunConfig) -> Machine:
    device = choose_device(config.device)
    precision, workers = torch.float32, 0  # on a CPU the network needs the cores itself
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        workers = min(16, max(1, usable_cores() // torch.cuda.device_count()))
        if config.amp and config.fit == "gradient":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            precision = torch.bfloat16 if native else torch.float16
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    workers = workers if config.workers is None else config.workers
    return Machine(device, precision, workers, rank, processes)

"""Which device computes, for training and prediction alike, and whether it has bfloat16."""

import os
import re
import warnings

import torch

WHEEL = (
    "torch's default wheel needs NVIDIA's driver 580 and a Turing card or later. For an older "
    "driver or card, install the CUDA 12.6 wheels (cu126) of torch and torchvision, as "
    "pytorch.org/get-started shows."
)


def choose_device(name: str = "auto", *, fall_back: bool = False) -> torch.device:
    """The device for "auto", "cpu", "cuda" or "cuda:N". Under torchrun each process has its own.

    A GPU that torch can't use is an error, because training would take days without it. With
    `fall_back`, "auto" warns of it and gives the CPU.
    """
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    # Slurm and the grid hand out GPUs through this variable, by index or by UUID.
    given = re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    if name == "cpu" or (name == "auto" and not given and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")))
    reason = "CUDA is not available" if given and not torch.cuda.is_available() else _try(device)
    if reason is None:
        return device
    problem = f"there is a GPU that torch {torch.__version__} can't use: {reason}. {WHEEL}"
    if not (fall_back and name == "auto"):
        raise ValueError(f"{problem} To use the CPU instead, set device=cpu.")
    warnings.warn(f"using the CPU, because {problem}", stacklevel=2)
    return torch.device("cpu")


def native_bfloat16(device: torch.device) -> bool:
    """Whether `device` has instructions for bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":  # NVIDIA's cards have them from Ampere on.
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # torch's own question to oneDNN is not enough: it says yes to any AVX-512, which emulates.
    offered: dict = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = any(offered.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    # Only oneDNN's kernels use them, and builds for Apple's processors have none.
    has_kernels = torch.backends.mkldnn.is_available()
    return has_instructions and has_kernels and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _try(device: torch.device) -> str | None:
    """Make a GPU the current one and compute on it. Returns why that failed, if it did."""
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {device} was asked for, but torch sees {count} CUDA devices")
    torch.cuda.set_device(device.index)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # torch lists a card even if it has no code for it.
        if "no kernel image" not in str(error):
            raise
        return f"it has no code for a {torch.cuda.get_device_name(device)}"
    return None

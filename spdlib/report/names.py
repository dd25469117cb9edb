"""What heads, datasets, backbones and settings are called in tables and figures."""

import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spdlib.datasets import DATASETS
from spdlib.heads import head_class, list_heads

#: The name of iSICE with no steps. It normalises the precision matrix as iSICE does, so it tells
#: the effect of that normalisation from the effect of sparsity.
CONTROL = "isice_0"

# Okabe and Ito's colours, which stay apart under every kind of colour blindness. No twenty colours
# do, so the other heads share a few darker ones, and figures name them too.
_COLOURS = {
    "gap": "#555555",
    "mpn_cov": "#56B4E9",
    "isqrt_cov": "#0072B2",
    "precision": "#009E73",
    "sice": "#CC79A7",
    CONTROL: "#E69F00",
    "isice": "#D55E00",
}
_OTHER_COLOURS = ["#332288", "#882255", "#999933", "#225555", "#AA4499", "#7F4F24", "#000000"]

# timm's names for the papers' backbones, and how the papers write them.
_BACKBONES = {
    r"vgg(\d+)_bn": r"VGG-\1",
    r"resnet(\d+)": r"ResNet-\1",
    r"resnext101_32x8d": "ResNeXt-101",
    r"vit_small_patch14_dinov2(\.lvd142m)?": "DINOv2-S",
    r"convnext_tiny": "ConvNeXt-T",
    r"swin_tiny_patch4_window7_224": "Swin-T",
    r"swin_base_patch4_window7_224": "Swin-B",
}
_SYMBOLS = {"sparsity": "λ", "step_size": "η", "redro": "k", "dim": "d"}


def head_and_options(name: str) -> tuple[str, dict[str, Any]]:
    """The head and the options that `name` stands for. Only `CONTROL` stands for any options."""
    return ("isice", {"iterations": 0}) if name == CONTROL else (name, {})


def head_label(head: str) -> str:
    """A registered head's label. For "my_file.py:MyHead", which is not executed, that name."""
    name, options = head_and_options(head)
    if name not in list_heads():
        return Path(head).name if ".py:" in head else head
    return ", ".join([head_class(name).label, *(f"{n} {what}" for what, n in options.items())])


def head_colour(head: str) -> str:
    """The colour that `head` has in every figure."""
    other = _OTHER_COLOURS[zlib.crc32(Path(head).name.encode()) % len(_OTHER_COLOURS)]
    return _COLOURS.get(head, other)


def dataset_label(dataset: str) -> str:
    """A dataset's label, or the name of a user's folder."""
    return DATASETS[dataset].label if dataset in DATASETS else dataset


def backbone_label(backbone: str) -> str:
    for pattern, label in _BACKBONES.items():
        if match := re.fullmatch(pattern, backbone):
            return match.expand(label)
    return backbone


def options_label(options: Mapping[str, object]) -> str:
    """Settings in words and in the papers' symbols, as in "λ = 0.01, k = 4"."""
    words = []
    for option, value in options.items():
        name = _SYMBOLS.get(option, option.replace("_", " "))
        if option == "head_options" and isinstance(value, Mapping):
            words.append(options_label(value))
        elif isinstance(value, float):
            words.append(f"{name} = {value:g}")
        else:
            words.append(name if value is True else f"{name} = {value}")
    return ", ".join(words)


def output_stem(name: str, profile: str, figures_dir: str | Path) -> Path:
    """<figures_dir>/<profile>/<name>, with the folder made."""
    folder = Path(figures_dir) / profile
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name

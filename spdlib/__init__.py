"""Second-order pooling heads for any timm backbone."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdlib.export import export_onnx
    from spdlib.heads import Pooling, create_head, list_heads, register_head
    from spdlib.inference import embed, load_model, predict, save_model
    from spdlib.model import create_model
    from spdlib.probe.classifier import ProbeClassifier

__version__ = "0.4.0"
__all__ = [
    "Pooling",
    "ProbeClassifier",
    "create_head",
    "create_model",
    "embed",
    "export_onnx",
    "list_heads",
    "load_model",
    "predict",
    "register_head",
    "save_model",
]

# Imported on first use: the heads need no timm, and the datasets and tables no torch.
_MODULES = {
    "ProbeClassifier": "probe.classifier",
    "create_model": "model",
    "embed": "inference",
    "export_onnx": "export",
    "load_model": "inference",
    "predict": "inference",
    "save_model": "inference",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'spdlib' has no attribute {name!r}")
    return getattr(importlib.import_module(f"spdlib.{_MODULES.get(name, 'heads')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

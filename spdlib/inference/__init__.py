"""Load a finished run and classify image files. This needs a plain install and no network."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spdlib.backbone import rebuild_backbone
from spdlib.heads import head_class, head_settings, list_heads
from spdlib.images.views import Preprocessing
from spdlib.model import Model, build_head
from spdlib.store import read_spec, read_weights

Paths = str | os.PathLike | Iterable[str | os.PathLike]

#: The most that a model.json may ask for. Other sizes must match the weights beside it.
LIMITS = {"image_size": 2048, "iterations": 1000, "degree": 100}
MAX_SIZE = 2**20
_BATCH_PIXELS = 8 * 224**2


class TrainedModel(Model):
    """A run's model, which also knows its `classes` and how to `preprocess` an image file."""

    def __init__(self, spec: dict[str, Any]) -> None:
        backbone = rebuild_backbone(spec, head_class(spec["head"]).layers, spec["sources"])
        super().__init__(backbone, build_head(spec, backbone.channels), len(spec["classes"]))
        self.spec = spec
        self.classes: list[str] = spec["classes"]
        self.image_size: int = spec["image_size"]
        self.preprocessing = Preprocessing(spec)

    def preprocess(self, path: str | os.PathLike) -> Tensor:
        """An image file as the run saw its test images: (3, image_size, image_size)."""
        pixels = self.preprocessing.pixels(Path(path).expanduser())
        return self.preprocessing.normalise(pixels.contiguous())


class Predictions(NamedTuple):
    """Each image's likeliest class, and probabilities (images, classes) as in `model.classes`."""

    names: list[str]
    probabilities: Tensor


def load_model(run_folder: str | Path, head: str | None = None) -> TrainedModel:
    """A finished run's model, on the CPU and in evaluation mode.

    Nothing in the folder is executed. A head from a user's file is code, so the caller must name
    it: `head="my_file.py:MyHead"`.
    """
    folder = Path(run_folder).expanduser()
    spec = read_spec(folder)
    if head is not None:
        spec["head"] = head
    elif spec["head"] not in list_heads():
        raise ValueError(
            f"{folder} was trained with the head {spec['head']!r}, which is not part of spdlib; "
            'if you trust its code, register it or pass head="my_file.py:MyHead"'
        )
    weights = read_weights(folder)
    try:
        check_spec(spec)
        # First without memory, so that a small folder can't ask for a huge model. A constructor
        # that reads its tensors' values can't run that way.
        with suppress(RuntimeError), torch.device("meta"):
            _check_fit(TrainedModel(spec), weights)
        with torch.random.fork_rng(devices=[]):
            model = TrainedModel(spec)
        _check_fit(model, weights)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"can't load {folder / 'model.json'}: {error}") from error
    model.load_state_dict(weights)
    return model.eval()


@torch.no_grad()
def predict(model: TrainedModel, paths: Paths) -> Predictions:
    """Classify one image file or several, a few at a time, on the model's device."""
    _check_model(model, "predict")
    probabilities = _apply(lambda x: model(x).float().softmax(1), len(model.classes), model, paths)
    return Predictions([model.classes[i] for i in probabilities.argmax(1).tolist()], probabilities)


@torch.no_grad()
def embed(model: TrainedModel, paths: Paths) -> Tensor:
    """The vectors that the classifier is given, as float32 (images, features) on the CPU."""
    _check_model(model, "embed")
    return _apply(lambda x: model.head(model.backbone(x)), model.head.out_features, model, paths)


def _check_model(model: Any, function: str) -> None:
    if not isinstance(model, TrainedModel):
        raise TypeError(f"{function} needs a model from load_model, got {type(model).__name__}")
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() first")


def _apply(
    function: Callable[[Tensor], Tensor], width: int, model: TrainedModel, paths: Paths
) -> Tensor:
    """`function` of the preprocessed images, batch by batch: (images, width)."""
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    step = max(1, _BATCH_PIXELS // model.image_size**2)
    rows = torch.empty(len(files), width)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(files), step):
            images = torch.stack(list(pool.map(model.preprocess, files[start : start + step])))
            images = images.to(model.classifier.weight, memory_format=torch.channels_last)
            rows[start : start + step] = function(images)
    return rows


def check_spec(spec: dict[str, Any]) -> None:
    classes = spec["classes"]
    if not (isinstance(classes, list) and classes and all(isinstance(c, str) for c in classes)):
        raise ValueError("classes must be a list of names")
    for name, least in (("mean", -math.inf), ("std", 0)):
        values = spec[name]
        numbers = isinstance(values, list) and all(isinstance(v, int | float) for v in values)
        if not (numbers and len(values) == 3 and all(least < v < MAX_SIZE for v in values)):
            raise ValueError(f"{name} must be three finite numbers above {least}")
    if not isinstance(spec["image_size"], int):
        raise ValueError("image_size must be an integer")
    if not isinstance(spec["dataset"], str):
        raise ValueError("dataset must be a name")
    dim, options = head_settings(spec["head"], spec["dim"], **spec["head_options"])
    for name, value in (options | {"dim": dim, "image_size": spec["image_size"]}).items():
        if isinstance(value, int) and value > (limit := LIMITS.get(name, MAX_SIZE)):
            raise ValueError(f"{name} is {value:,}, past the limit of {limit:,}")


def _check_fit(model: Model, weights: dict[str, Tensor]) -> None:
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stored = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in needed | stored:
        if needed.get(name) != stored.get(name):
            raise ValueError(
                f"it does not fit the weights beside it: {name} would be "
                f"{needed.get(name, 'absent')}, but is {stored.get(name, 'absent')}"
            )

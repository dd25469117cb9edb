"""From a run folder to a model, and back."""

import copy
import json
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spdlib import store
from spdlib.backbone import rebuild_backbone
from spdlib.heads import head_class, head_settings, head_source, list_heads
from spdlib.images.views import AnyImage, Preprocessing
from spdlib.model import Model, backbone_sources, build_head

#: The most that a model.json may ask for. Other sizes must match the weights beside it.
LIMITS = {"image_size": 2048, "img_size": 2048, "iterations": 1000, "degree": 100}
LIMITS |= dict.fromkeys(["depth", "depths", "layers"], 1000)  # timm's numbers of blocks
MAX_SIZE = 2**20


class TrainedModel(Model):
    """A run's model, which also knows its `classes` and how to `preprocess` an image."""

    def __init__(self, spec: dict[str, Any]) -> None:
        backbone = rebuild_backbone(spec, head_class(spec["head"]).layers, backbone_sources(spec))
        super().__init__(backbone, build_head(spec, backbone.channels), len(spec["classes"]))
        self.spec = spec
        self.classes: list[str] = spec["classes"]
        self.image_size: int = spec["image_size"]
        self.preprocessing = Preprocessing(spec)
        #: What `familiar.remember` returned for the training images, if the run stored that.
        self.training_images: dict[str, Tensor] | None = None

    def preprocess(self, image: AnyImage) -> Tensor:
        """An image as the run saw its test images: (3, image_size, image_size)."""
        return self.preprocessing.normalise(self.preprocessing.pixels(image).contiguous())


def load_model(run_folder: str | os.PathLike, head: str | None = None) -> TrainedModel:
    """A finished run's model, on the CPU and in evaluation mode.

    Nothing in the folder is executed. A head from a user's file is code, so the caller must name
    it: `head="my_file.py:MyHead"`.
    """
    folder = Path(run_folder).expanduser()
    spec = store.read_spec(folder)
    if head not in (None, spec["head"]):
        if spec["head"] in list_heads() and head_source(spec["head"]) is None:
            raise ValueError(f"{folder} has spdlib's own head {spec['head']!r}, so leave out head")
        spec["head"] = head
    elif head is None and spec["head"] not in list_heads():
        raise ValueError(
            f"{folder} was trained with the head {spec['head']!r}, which is not part of spdlib; "
            'if you trust its code, register it or pass head="my_file.py:MyHead"'
        )
    head_class(spec["head"])  # An error in the user's own file keeps its traceback.
    if (code := spec.get("head_code")) and code != store.digest(head_source(spec["head"])):
        message = f"the code of {spec['head']} is not that with which {folder} was trained"
        warnings.warn(f"{message}, so its predictions may be wrong", stacklevel=2)
    weights = store.read_weights(folder)
    try:
        model = _build(spec, weights)
    except Exception as error:  # timm refuses wrong options with errors of many types
        raise ValueError(f"can't load {folder / 'model.json'}: {error}") from error
    if (path := folder / store.TRAINING_IMAGES).exists():
        model.training_images = memory = store.read_tensors(path)
        is_whole = memory.keys() == {"class_means", "threshold", "hashes"}
        if not is_whole or memory["class_means"].shape[1:] != (model.backbone.out_channels,):
            raise ValueError(f"{path} does not belong to the model beside it")
    return model


@torch.no_grad()
def save_model(
    model: nn.Module,
    folder: str | os.PathLike,
    classes: Sequence[str],
    image_size: int | None = None,
) -> Path:
    """Write a model from `create_model` or `load_model` to a new folder, for `load_model`.

    `classes` names the logits in their order. `predict` will squeeze each image into a square of
    `image_size`, which by default is the size of the images that the model saw last.
    """
    folder = Path(folder).expanduser()
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; choose a new one")
    # It may lie inside torch.compile's or DistributedDataParallel's wrapper.
    inner: Any = next((part for part in model.modules() if isinstance(part, Model)), None)
    if not getattr(inner, "spec", None):
        raise TypeError(f"save_model needs a model from create_model, got {type(model).__name__}")
    inner = copy.deepcopy(inner).to("cpu", torch.float32).eval()
    spec = _describe(inner, classes, image_size)
    try:
        loaded = _build(spec, inner.state_dict())
        size = spec["image_size"]
        images = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
        expected = inner(images)
        if not (loaded(images) - expected).norm() <= 1e-3 * expected.norm():
            raise ValueError("it was changed after create_model, or its logits are not finite")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"this model could not be loaded again: {error}") from error
    folder.mkdir(parents=True, exist_ok=True)
    store.write_model(folder, spec, inner.state_dict())
    return folder


def check_spec(spec: Mapping[str, Any]) -> None:
    """Raise a ValueError for a model.json that `load_model` would refuse whatever its weights."""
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
    sizes = options | spec["timm_options"] | {"dim": dim, "image_size": spec["image_size"]}
    for name, given in sizes.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, int) and value > (limit := LIMITS.get(name, MAX_SIZE)):
                raise ValueError(f"{name} is {value:,}, past the limit of {limit:,}")


def _describe(model: Any, classes: Sequence[str], image_size: int | None) -> dict[str, Any]:
    """The model.json of a model that no run has trained."""
    if isinstance(classes, str) or len(classes) != model.num_classes:
        raise ValueError(f"classes must be a list of {model.num_classes} names, one for each logit")
    backbone = model.backbone
    height, width = map(int, backbone.last_size or [backbone.spec["image_size"]] * 2)
    if image_size is None and height != width:
        raise ValueError(f"predict makes images square, not {height} × {width}; give image_size")
    plain = {"dataset": "folder", "min_side": None, "decoding": None, "least_ranges": None}
    given = {"classes": [str(name) for name in classes], "image_size": image_size or height}
    return json.loads(json.dumps(plain | backbone.spec | model.spec | given))


def _build(spec: dict[str, Any], weights: Mapping[str, Tensor]) -> TrainedModel:
    check_spec(spec)
    # First without memory, so that a small folder can't ask for a huge model. A constructor
    # that reads its tensors' values can't run that way.
    with suppress(RuntimeError), torch.device("meta"):
        _check_fit(TrainedModel(spec), weights)
    with torch.random.fork_rng(devices=[]):
        model = TrainedModel(spec)
    _check_fit(model, weights)
    model.load_state_dict(weights)
    return model.eval()


def _check_fit(model: Model, weights: Mapping[str, Tensor]) -> None:
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stored = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in needed | stored:
        if needed.get(name) != stored.get(name):
            raise ValueError(
                f"it does not fit the weights beside it: {name} would be "
                f"{needed.get(name, 'absent')}, but is {stored.get(name, 'absent')}"
            )

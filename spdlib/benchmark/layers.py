"""Heads in float32 beside `spdlib.reference`, and inside a whole training step."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import skimage.data
import timm
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate

from spdlib import reference
from spdlib.benchmark.clock import Layer, kept_bytes, passes, race
from spdlib.heads import create_head
from spdlib.model import create_model

Row = dict[str, Any]
#: (batch, d, side of the feature map)
Shape = tuple[int, int, int]

MAIN_HEADS = ["isqrt_cov", "precision", "isice"]
PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket"]


@functools.cache
def _stages() -> list[Tensor]:
    """ResNet-50's four stages at 448 pixels, coarsest first: sides 14, 28, 56 and 112."""
    network: Any = timm.create_model("resnet50.a1_in1k", pretrained=True, features_only=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    images = [torch.tensor(getattr(skimage.data, name)()) / 255 for name in PHOTOGRAPHS]
    batch = [((image - mean) / std).permute(2, 0, 1)[None] for image in images]
    batch = [interpolate(x, 448, mode="bilinear", antialias=True) for x in batch]
    with torch.no_grad():
        return network(torch.cat(batch))[:0:-1]


def real_features(batch: int, d: int, side: int, device: torch.device) -> Tensor:
    """(batch, d, side, side): the coarsest stage that is large enough, through a new reduction.

    Random numbers would not do, because an eigensolver's speed depends on the spectrum.
    """
    stage = next(stage for stage in _stages() if stage.shape[-1] >= side)[..., :side, :side]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        features = create_head("gap", stage.shape[1], dim=d).reduction(stage)
    return features[torch.arange(batch) % len(features)].contiguous().to(device)


def literal(head: str, k: int = 1) -> Layer | None:
    """The head in `reference`, with ReDro's k groups as a dense mask; None if it has none."""
    formula = getattr(reference, head, None)
    if formula is None:
        return None

    def layer(x: torch.Tensor) -> torch.Tensor:
        if k == 1:
            return formula(x.flatten(2))
        permutation = torch.randperm(x.shape[1], device=x.device)
        if head == "deepcov":  # The paper's own four phases, with one decomposition per group.
            return reference.upper_triangle(
                reference.redro(x.flatten(2), torch.log, permutation, k)
            )
        return formula(x.flatten(2), mask=reference.redro_mask(permutation, k, x.dtype))

    return layer


def against_reference(
    heads: Iterable[str],
    shapes: Iterable[Shape],
    device: torch.device,
    seconds: float,
    modes: Iterable[str] = ("training",),
) -> Iterator[Row]:
    """Milliseconds, the speed-up, and the share of `reference`'s memory for the backward pass."""
    for (batch, d, side), head, mode in itertools.product(shapes, heads, modes):
        x = real_features(batch, d, side, device)
        layers: dict[str, Layer] = {
            "fast ms": create_head(head, d, dim=None).to(device).train(mode == "training")
        }
        if formula := literal(head):
            layers["literal ms"] = formula
        calls = {name: passes(layer, x, mode) for name, layer in layers.items()}
        row: Row = {"head": head, "d": d, "n": side**2, "batch": batch, "mode": mode}
        row |= race(calls, device, seconds)
        if formula:
            row["speed-up"] = row["literal ms"] / row["fast ms"]
        if formula and mode == "training":
            row["memory share"] = kept_bytes(layers["fast ms"], x) / kept_bytes(formula, x)
        yield row


def redro_times(
    methods: Iterable[tuple[str, int]], shape: Shape, device: torch.device, seconds: float
) -> Iterator[Row]:
    """Forward, backward and total milliseconds of each (head, k), fast and literal."""
    batch, d, side = shape
    x, methods = real_features(batch, d, side, device), list(methods)
    layers = {}
    for head, k in methods:
        layers[head, k, "fast"] = create_head(head, d, dim=None, redro=k).to(device)
        layers[head, k, "literal"] = literal(head, k)  # type: ignore[assignment]
    forwards: dict[tuple, list[float]] = {key: [] for key in layers}
    calls = {key: passes(layer, x, "training", forwards[key]) for key, layer in layers.items()}
    totals = race(calls, device, seconds)
    for key in layers:
        forward, total = statistics.median(forwards[key][1::2]), totals[key]
        row = dict(zip(("head", "k", "path"), key, strict=True))
        row |= {"d": d, "n": side**2, "batch": batch}
        yield row | {"forward ms": forward, "backward ms": total - forward, "total ms": total}


def training_steps(
    methods: Mapping[str, dict[str, Any]],
    backbone: str,
    image_size: int,
    batch: int,
    device: torch.device,
    seconds: float,
) -> Iterator[Row]:
    """Forward, backward and AdamW for 200 classes, in bfloat16 on a GPU, on random weights.

    Each method is a name and arguments of `create_model`. The first is the baseline.
    """
    layout = torch.channels_last
    images = torch.randn(batch, 3, image_size, image_size, device=device).to(memory_format=layout)
    labels = torch.randint(200, (batch,), device=device)

    def stepper(options: dict[str, Any]) -> Callable[[], None]:
        model = create_model(
            backbone, num_classes=200, pretrained=False, image_size=image_size, **options
        )
        model.to(device, memory_format=layout)  # type: ignore[call-overload]
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

        return step

    times = race({name: stepper(options) for name, options in methods.items()}, device, seconds)
    baseline = next(iter(times))
    for name, time in times.items():
        row = {"backbone": backbone, "pixels": image_size, "batch": batch, "method": name}
        yield row | {"step ms": time, f"× {baseline}": time / times[baseline]}

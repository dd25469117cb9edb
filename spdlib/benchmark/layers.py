"""Heads alone, in float32 and without their reduction layer, beside `spdlib.reference`."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from spdlib import reference
from spdlib.benchmark.clock import Layer, kept_bytes, passes, race
from spdlib.benchmark.features import real_features
from spdlib.heads import create_head

Row = dict[str, Any]
#: (batch, d, side of the feature map)
Shape = tuple[int, int, int]

MAIN_HEADS = ["isqrt_cov", "precision", "isice"]
CPU_SHAPES = [(8, 256, 14), (8, 256, 28), (4, 512, 14), (1, 1024, 14)]
GPU_SHAPES = [(64, 256, 14), (64, 256, 28), (32, 512, 14), (32, 1024, 14)]
ISICE_SHAPES = [
    (32, 32, 14),
    (8, 48, 14),
    (32, 48, 14),
    (8, 96, 7),
    (32, 96, 7),
    (8, 128, 14),
    (8, 256, 14),
    (4, 384, 14),
    (4, 512, 14),
    (1, 1024, 14),
]
MASK_SHAPES = [(16, 32, 7), (8, 256, 14)]
SWEEP_SHAPES = [
    (1, 32, 7),
    (128, 32, 7),
    (2, 48, 56),
    (16, 64, 14),
    (1, 96, 9),
    (8, 128, 20),
    (3, 192, 13),
    (1, 320, 56),
    (1, 768, 7),
]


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


def isice_over_precision(
    shapes: Iterable[Shape], device: torch.device, seconds: float
) -> Iterator[Row]:
    """What iSICE's steps cost, forward + backward, over the inverse that they start from."""
    for batch, d, side in shapes:
        x = real_features(batch, d, side, device)
        heads = {name: create_head(name, d, dim=None).to(device) for name in ("precision", "isice")}
        times = race({f"{name} ms": passes(f, x) for name, f in heads.items()}, device, seconds)
        ratio = times["isice ms"] / times["precision ms"]
        yield {"d": d, "n": side**2, "batch": batch, **times, "ratio": ratio}


def masks_and_tokens(
    heads: Iterable[str], shapes: Iterable[Shape], device: torch.device, seconds: float
) -> Iterator[Row]:
    """Forward + backward on a map in milliseconds, and relative to that on tokens and with a mask.

    The mask keeps from half to all of the positions, and another number for each image.
    """
    for (batch, d, side), name in itertools.product(shapes, heads):
        x, n = real_features(batch, d, side, device), side**2
        head = create_head(name, d, dim=None).to(device)
        on_tokens = create_head(name, d, dim=None, layout="tokens").to(device)
        mask = torch.arange(n) < torch.linspace(n / 2, n, batch)[:, None]
        calls = {
            "map": passes(head, x),
            "tokens": passes(on_tokens, x.flatten(2).mT.contiguous()),
            "mask": passes(partial(head, mask=mask.view(-1, side, side).to(device)), x),
        }
        times = race(calls, device, seconds)
        row: Row = {"head": name, "d": d, "n": n, "batch": batch, "map ms": times["map"]}
        yield row | {f"× {kind}": times[kind] / times["map"] for kind in ("tokens", "mask")}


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
    calls = {str(key): passes(layer, x, "training", forwards[key]) for key, layer in layers.items()}
    totals = race(calls, device, seconds)
    for key in layers:
        forward, total = statistics.median(forwards[key][1:]), totals[str(key)]
        row = dict(zip(("head", "k", "path"), key, strict=True))
        row |= {"d": d, "n": side**2, "batch": batch}
        yield row | {"forward ms": forward, "backward ms": total - forward, "total ms": total}

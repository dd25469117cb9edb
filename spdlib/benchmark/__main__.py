"""python -m spdlib.benchmark [part ...]; docs/performance.md describes the parts."""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import torch

from spdlib.benchmark import layers
from spdlib.benchmark.clock import describe
from spdlib.benchmark.compare import BACKBONE, against_a_script
from spdlib.benchmark.layers import Row
from spdlib.heads import head_class, list_heads
from spdlib.inference.device import choose_device

#: Shapes are (batch, d, side of the feature map).
CPU_SHAPES = [(8, 256, 14), (8, 256, 28), (4, 512, 14), (1, 1024, 14)]
GPU_SHAPES = [(64, 256, 14), (64, 256, 28), (32, 512, 14), (32, 1024, 14)]
SWEEP_SHAPES = [(1, 32, 7), (128, 32, 7), (2, 48, 56), (16, 64, 14), (8, 128, 20), (1, 768, 7)]
DEFAULT_PARTS = ["heads", "redro", "step", "compare"]
PARTS = [*DEFAULT_PARTS, "sweep"]


def measure(part: str, options: argparse.Namespace, device: torch.device) -> Iterator[Row]:
    gpu, heads, shapes = device.type == "cuda", options.heads, options.shape
    if part == "heads":
        shapes = shapes or (GPU_SHAPES if gpu else CPU_SHAPES)
        yield from layers.against_reference(
            heads or layers.MAIN_HEADS, shapes, device, options.seconds
        )
    elif part == "sweep":
        cases = heads or list_heads(), shapes or SWEEP_SHAPES
        yield from layers.against_reference(
            *cases, device, options.seconds / 10, ["training", "inference"]
        )
    elif part == "redro":
        shapes = shapes or [(8 if gpu else 1, 1024, side) for side in (28, 14)]
        for shape, head in itertools.product(shapes, heads or ["mpn_cov"]):
            yield from layers.redro_times([(head, 1), (head, 8)], shape, device, options.seconds)
    elif part == "step":
        methods = {head: {"head": head} for head in ["gap", *(heads or layers.MAIN_HEADS)]}
        for backbone, batch in [("resnet50", 64), ("vgg16", 32)] if gpu else [("resnet50", 2)]:
            yield from layers.training_steps(methods, backbone, 448, batch, device, options.seconds)
    else:
        yield against_a_script(options.data, options.backbone)


def print_table(rows: Iterable[Row]) -> None:
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, na_rep="", float_format="{:.4g}".format), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m spdlib.benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all but sweep")
    parser.add_argument("--heads", nargs="+", help="names, or my_file.py:MyHead")
    parser.add_argument(
        "--shape", nargs=3, type=int, action="append", metavar=("BATCH", "D", "SIDE")
    )
    parser.add_argument("--seconds", type=float, default=2, help="spent on each comparison")
    parser.add_argument("--data", type=Path, help="for compare: a folder of labelled images")
    parser.add_argument("--backbone", default=BACKBONE, help="for compare")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(
            f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}. "
            "The scripts in the repository's benchmarks/ time peers, linalg, loop, checks, masks "
            "and probe. For isice, use: heads --heads precision isice"
        )
    if any(min(shape) < 1 or shape[2] > 112 for shape in options.shape or []):
        parser.error("--shape takes positive numbers, and a side of at most 112")
    for name in options.heads or []:
        head_class(name)
    device = choose_device("auto", fall_back=True)
    print(describe(device))
    for part in options.parts or DEFAULT_PARTS:
        print(f"\n{part}")
        print_table(measure(part, options, device))


if __name__ == "__main__":
    main()

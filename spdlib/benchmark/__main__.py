"""python -m spdlib.benchmark [part ...]; docs/performance.md describes the parts."""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator

import pandas as pd

from spdlib.benchmark import compare, layers, peers, probe, training
from spdlib.benchmark.clock import default_device, describe
from spdlib.benchmark.layers import Row
from spdlib.heads import head_class, list_heads

DEVICE = default_device()
GPU = DEVICE.type == "cuda"


def heads(options: argparse.Namespace) -> Iterable[Row]:
    shapes = options.shape or (layers.GPU_SHAPES if GPU else layers.CPU_SHAPES)
    names = options.heads or layers.MAIN_HEADS
    return layers.against_reference(names, shapes, DEVICE, options.seconds)


def sweep(options: argparse.Namespace) -> Iterable[Row]:
    names, shapes = options.heads or list_heads(), options.shape or layers.SWEEP_SHAPES
    modes = ["training", "inference"]
    return layers.against_reference(names, shapes, DEVICE, options.seconds / 10, modes)


def isice(options: argparse.Namespace) -> Iterable[Row]:
    return layers.isice_over_precision(
        options.shape or layers.ISICE_SHAPES, DEVICE, options.seconds
    )


def masks(options: argparse.Namespace) -> Iterable[Row]:
    names, shapes = options.heads or list_heads(), options.shape or layers.MASK_SHAPES
    return layers.masks_and_tokens(names, shapes, DEVICE, options.seconds / 5)


def redro(options: argparse.Namespace) -> Iterator[Row]:
    """The last column compares with the same head and path at k = 1, or with the literal k = 1."""
    widths = [(32, d, 28) for d in (128, 256, 512, 1024)] if GPU else [(1, 1024, 28), (1, 1024, 14)]
    for shape, head in itertools.product(options.shape or widths, options.heads or ["mpn_cov"]):
        methods = [(head, k) for k in ((1, 2, 4, 8, 16) if GPU else (1, 8))]
        rows = list(layers.redro_times(methods, shape, DEVICE, 2 * options.seconds))
        whole = {row["path"]: row["total ms"] for row in rows if row["k"] == 1}
        for row in rows:
            yield row | {f"× {path} k=1": time / row["total ms"] for path, time in whole.items()}


def step(options: argparse.Namespace) -> Iterator[Row]:
    for backbone, batch in [("resnet50", 64), ("vgg16", 32)] if GPU else [("resnet50", 4)]:
        yield from training.training_steps(backbone, 448, batch, DEVICE, 3 * options.seconds)


def loop(options: argparse.Namespace) -> Iterator[Row]:
    for backbone in ["resnet50", "vgg16"] if GPU else ["resnet18"]:
        yield from training.whole_loops(backbone, *((448, 32, 60) if GPU else (224, 8, 4)), DEVICE)


PARTS: dict[str, Callable[[argparse.Namespace], Iterable[Row]]] = {
    "heads": heads,
    "isice": isice,
    "redro": redro,
    "peers": lambda options: peers.against_peers(options.seconds),
    "linalg": lambda options: peers.matrix_functions(options.seconds / 4),
    "step": step,
    "loop": loop,
    "compare": lambda options: compare.against_a_script(),
    "checks": lambda options: compare.cost_of_checks(),
    "sweep": sweep,
    "masks": masks,
    "probe": lambda options: probe.growth(),
}
#: These take long, and run only when they are named.
LONG_PARTS = ["checks", "sweep", "masks", "probe"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m spdlib.benchmark", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all but {', '.join(LONG_PARTS)}"
    )
    parser.add_argument("--heads", nargs="+", help="names, or my_file.py:MyHead")
    parser.add_argument(
        "--shape", nargs=3, type=int, action="append", metavar=("BATCH", "D", "SIDE")
    )
    parser.add_argument("--seconds", type=float, default=2, help="spent on each comparison")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    if any(min(shape) < 1 or shape[2] > 112 for shape in options.shape or []):
        parser.error("--shape takes positive numbers, and a side of at most 112")
    for name in options.heads or []:
        head_class(name)
    print(describe(DEVICE))
    for part in options.parts or [name for name in PARTS if name not in LONG_PARTS]:
        table = pd.DataFrame(PARTS[part](options))
        text = table.to_string(index=False, na_rep="", float_format=lambda value: f"{value:.4g}")
        print(f"\n{part}\n{text}", flush=True)


if __name__ == "__main__":
    main()

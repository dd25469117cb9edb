"""What tokens, a mask and weights cost each head, relative to a plain feature map."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from spdlib.benchmark.__main__ import print_table
from spdlib.benchmark.clock import passes, race
from spdlib.benchmark.layers import Row, real_features
from spdlib.heads import create_head, list_heads
from spdlib.inference.device import choose_device

SHAPES = [(16, 32, 7), (8, 256, 14)]


def against_a_map(heads: list[str], device: torch.device, seconds: float) -> Iterator[Row]:
    """Forward + backward. The mask keeps from half to all of the positions."""
    for (batch, d, side), name in itertools.product(SHAPES, heads):
        x, n = real_features(batch, d, side, device), side**2
        head = create_head(name, d, dim=None).to(device)
        on_tokens = create_head(name, d, dim=None, layout="tokens").to(device)
        mask = torch.arange(n) < torch.linspace(n / 2, n, batch)[:, None]
        calls = {
            "map": passes(head, x),
            "tokens": passes(on_tokens, x.flatten(2).mT.contiguous()),
            "mask": passes(partial(head, mask=mask.view(-1, side, side).to(device)), x),
            "weights": passes(partial(head, weights=torch.rand_like(x[:, 0])), x),
        }
        times = race(calls, device, seconds)
        row: Row = {"head": name, "d": d, "n": n, "batch": batch, "map ms": times.pop("map")}
        yield row | {f"× {kind}": time / row["map ms"] for kind, time in times.items()}


if __name__ == "__main__":
    print_table(against_a_map(list_heads(), choose_device("auto", fall_back=True), seconds=0.4))

"""The benchmarks' bookkeeping, and the memory that they report. No test here depends on a time."""

import pytest
import torch
from support import relative_error

from spdlib import create_head, list_heads
from spdlib.benchmark.clock import kept_bytes, race
from spdlib.benchmark.layers import (
    MAIN_HEADS,
    against_reference,
    literal,
    real_features,
    redro_times,
)

CPU = torch.device("cpu")


def test_every_timed_call_follows_a_call_of_its_own():
    order = []
    race({name: lambda name=name: order.append(name) for name in "ab"}, CPU, 0)
    assert "".join(order) == "aabb" * 3


def test_kept_bytes_counts_a_storage_once():
    assert kept_bytes(lambda x: x @ x.mT, torch.zeros(5, 7)) == 5 * 7 * 4


@pytest.mark.parametrize("side", [14, 28])
@pytest.mark.parametrize("head", MAIN_HEADS)
def test_real_features_give_the_same_numbers_in_a_quarter_of_the_memory(head, side):
    x, fast = real_features(2, 256, side, CPU), create_head(head, 256, dim=None)
    assert relative_error(fast(x), literal(head)(x.double())) < 2e-5
    assert kept_bytes(fast, x) < kept_bytes(literal(head), x) / 4


def test_every_head_is_timed_and_those_with_a_formula_are_compared():
    rows = list(against_reference(list_heads(), [(2, 8, 2)], CPU, 0))
    assert [row["head"] for row in rows] == list_heads()
    assert {row["head"] for row in rows if "speed-up" in row} >= {*MAIN_HEADS, "sice", "mpn_cov"}


@pytest.mark.parametrize("head", ["deepcov", "isqrt_cov"])
def test_redro_is_compared_with_the_same_function(head):
    x = real_features(1, 16, 7, CPU).double()
    outputs = []
    for layer in (create_head(head, 16, dim=None, redro=4), literal(head, 4)):
        torch.manual_seed(0)
        outputs.append(layer(x))
    assert relative_error(*outputs) < 1e-6
    assert [row["path"] for row in redro_times([(head, 4)], (1, 16, 7), CPU, 0)] == [
        "fast",
        "literal",
    ]

"""Other libraries' versions of the same functions, on a CPU. Errors are against float64."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator

import torch
from sklearn.covariance import graphical_lasso
from torch import Tensor

from spdlib import linalg, reference
from spdlib.benchmark.__main__ import print_table
from spdlib.benchmark.clock import Layer, passes, race
from spdlib.benchmark.layers import Row, real_features
from spdlib.heads import create_head
from spdlib.laws.tools import relative_error

_CPU = torch.device("cpu")


def against_peers(seconds: float) -> Iterator[Row]:
    """scikit-learn's graphical lasso, and spd_learn's root and logarithm if it is installed."""
    for shape in [(2, 32, 14), (1, 128, 28)]:
        yield _compare("sice", "scikit-learn", _graphical_lasso, shape, "inference", seconds)
    if importlib.util.find_spec("spd_learn") is None:
        return
    from spd_learn.functional import matrix_log, matrix_sqrt

    for head, function in [("mpn_cov", matrix_sqrt), ("deepcov", matrix_log)]:

        def peer(x: Tensor, function: type[torch.autograd.Function] = function) -> Tensor:
            sigma = reference.with_ridge(reference.covariance(x.flatten(2)), 1e-3)
            return reference.upper_triangle(function.apply(sigma))

        for shape in [(32, 64, 14), (8, 256, 14), (8, 256, 28), (1, 1024, 14)]:
            yield _compare(head, "spd_learn", peer, shape, "training", seconds)


def matrix_functions(seconds: float) -> Iterator[Row]:
    """`spdlib.linalg` in float32 beside spd_learn and pyRiemann, where those are installed."""
    # Each function's name in spd_learn and in pyRiemann, and its further arguments.
    names = {
        "logm": ("matrix_log", "logm", ()),
        "sqrtm": ("matrix_sqrt", "sqrtm", ()),
        "inv_sqrtm": ("matrix_inv_sqrt", "invsqrtm", ()),
        "expm": ("matrix_exp", "expm", ()),
        "powm": ("matrix_power", "powm", (0.3,)),
    }
    functions = {name: {"our": getattr(linalg, name)} for name in names}
    if importlib.util.find_spec("spd_learn"):
        from spd_learn import functional

        for name, layers in functions.items():
            layers["spd_learn"] = getattr(functional, names[name][0]).apply
    if importlib.util.find_spec("pyriemann"):
        from pyriemann.geometry import base

        for name, layers in functions.items():
            layers["pyRiemann"] = getattr(base, names[name][1])
    sizes = [(2048, 8), (256, 22), (64, 64), (4, 256)]
    for (batch, d), name in itertools.product(sizes, names):
        a = linalg.covariance(real_features(batch, d, 28, _CPU).flatten(2))
        layers = {key: _with(f, names[name][2]) for key, f in functions[name].items()}
        exact = layers["our"](a.double())
        for mode in ("inference", "training"):
            times = race({key: passes(f, a, mode) for key, f in layers.items()}, _CPU, seconds)
            row: Row = {"function": name, "d": d, "batch": batch, "mode": mode}
            row["our ms"] = times.pop("our")
            row |= {f"× {key}": time / row["our ms"] for key, time in times.items()}
            yield row | {f"{key} error": relative_error(f(a), exact) for key, f in layers.items()}


def _with(function: Callable[..., Tensor], arguments: tuple) -> Layer:
    return lambda a: function(a, *arguments)


def _graphical_lasso(x: Tensor) -> Tensor:
    sigma = reference.covariance(x.flatten(2).double())
    # scikit-learn doesn't penalise the diagonal, so it gets C + λI.
    c = x.shape[1] * sigma / reference.trace(sigma) + 0.01 * reference.identity_like(sigma)
    with warnings.catch_warnings(action="ignore"):
        s = torch.stack([torch.tensor(graphical_lasso(one.numpy(), 0.01)[1]) for one in c])
    return reference.upper_triangle(s / reference.trace(s).sqrt())


def _compare(
    head: str, library: str, peer: Layer, shape: tuple[int, int, int], mode: str, seconds: float
) -> Row:
    batch, d, side = shape
    x, ours = real_features(batch, d, side, _CPU), create_head(head, d, dim=None)
    layers: dict[str, Layer] = {"our": ours, "peer's": peer}
    exact = ours(x.double())
    row: Row = {"head": head, "peer": library, "d": d, "n": side**2, "batch": batch, "mode": mode}
    row |= race({f"{name} ms": passes(f, x, mode) for name, f in layers.items()}, _CPU, seconds)
    row["speed-up"] = row["peer's ms"] / row["our ms"]
    return row | {f"{name} error": relative_error(f(x), exact) for name, f in layers.items()}


if __name__ == "__main__":
    print_table(against_peers(seconds=2))
    print_table(matrix_functions(seconds=0.5))

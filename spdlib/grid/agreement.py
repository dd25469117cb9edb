"""Compare heads with `spdlib.reference` on the device that will train them."""

import inspect
from functools import partial
from itertools import product
from typing import Any

import torch

from spdlib import reference
from spdlib.heads import create_head
from spdlib.laws.tools import output_and_gradient, relative_error
from spdlib.training import RunConfig
from spdlib.training.machine import Machine, set_up

#: The least limits on the relative error in float32. A formula that loses more when it is
#: written literally is allowed three times its own error, which counts up to 1%. iSICE's gradient
#: jumps where rounding moves an entry across 0, so gradients have the wider limit.
LIMITS = {"output": 2e-5, "gradient": 1e-2}


def check_heads(configs: list[RunConfig], dim: int, sides: tuple[int, ...]) -> dict[str, Any]:
    """Where this ran, and the errors of each head that has a formula, on maps with these sides."""
    machine, rows = set_up(configs[0]), []
    cases = {}
    for config in configs:
        if formula := getattr(reference, config.head, None):
            taken = inspect.signature(formula).parameters
            options = {k: v for k, v in config.head_options.items() if k in taken}
            cases[config.head, repr(options)] = config.head, options
    for (head, options), side in product(cases.values(), sides):
        place = {"head": head, "options": options, "d": dim, "n": side**2}
        rows += [place | row for row in _errors(head, options, dim, side, machine)]
    return {"machine": machine.environment(), "heads": rows}


def _errors(
    name: str, options: dict[str, Any], dim: int, side: int, machine: Machine
) -> list[dict[str, Any]]:
    # Non-negative features with a decaying spectrum, like a network's.
    torch.manual_seed(0)
    mixing = torch.randn(dim, dim) / torch.arange(1, dim + 1).sqrt()
    x = torch.nn.functional.softplus(mixing @ torch.randn(2, dim, side**2), 4).to(machine.device)
    formula = partial(getattr(reference, name), **options)
    head = create_head(name, dim, dim=None, **options).to(machine.device)
    exact, literal = output_and_gradient(formula, x.double()), output_and_gradient(formula, x)
    fast = output_and_gradient(machine.autocast()(head), x)
    rows = []
    # With fewer positions than channels eigenvalues repeat, and the literal gradient is noise.
    for i, part in enumerate(["output", "gradient"] if side**2 > dim else ["output"]):
        error = relative_error(fast[i], exact[i])
        limit = max(LIMITS[part], 3 * min(1e-2, relative_error(literal[i], exact[i])))
        rows.append({"of": part, "error": error, "limit": limit, "agrees": error <= limit})
    return rows

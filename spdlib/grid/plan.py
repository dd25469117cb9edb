"""Turn cells into runs, cheapest first, and say what they will take."""

from collections import Counter
from statistics import median

import pandas as pd

from spdlib.grid.estimate import estimate
from spdlib.grid.listing import Cell

#: Sustained FLOP/s, assumed until runs have finished.
ASSUMED_RATES = {"GPU": 40e12, "CPU": 40e9}


def distinct(cells: list[Cell]) -> list[Cell]:
    """One cell for each run that the cells need, their trials included."""
    runs: dict[str, Cell] = {}
    for cell in cells:
        for run in (*cell.trials, cell):
            runs.setdefault(run.run_id or run.config.resolved().model_dump_json(), run)
    return list(runs.values())


def cheapest_first(cells: list[Cell]) -> list[Cell]:
    return sorted(cells, key=lambda cell: estimate(cell.config, cell.data).flops)


def missing_data(cells: list[Cell]) -> str:
    """A line for each dataset that was not found."""
    counts = Counter((cell.dataset, cell.missing) for cell in cells if cell.missing)
    return "\n".join(f"{name} ({count} runs): {why}" for (name, why), count in counts.items())


def plan_table(cells: list[Cell], device: str) -> pd.DataFrame:
    """A row for each run, with its state and the estimated hours and gigabytes on one device."""
    needs = [(cell, estimate(cell.config, cell.data)) for cell in cells]
    rates: dict[str, list[float]] = {}
    for cell, need in needs:
        if result := cell.result():
            seconds = result["timings"]["train"] + result["timings"]["test"]
            rates.setdefault(cell.head, []).append(need.flops / seconds)
    usual = [rate for of_head in rates.values() for rate in of_head] or [ASSUMED_RATES[device]]
    return pd.DataFrame(
        {
            "state": "no data" if cell.missing else "done" if cell.done else "to do",
            "what": str(cell),
            "hours": need.flops / median(rates.get(cell.head, usual)) / 3600,
            "GB": need.bytes / 1e9,
            "run": cell.run_id or "-",
        }
        for cell, need in needs
    )


def describe(cells: list[Cell], device: str) -> str:
    """The text of `make plan`."""
    cells = distinct(cells)
    if not cells:
        return "There is nothing to run."
    table = plan_table(cheapest_first(cells), device)
    totals = table.groupby("state").agg(
        runs=("run", "size"), hours=("hours", "sum"), **{"largest GB": ("GB", "max")}
    )
    rate = f"an assumed {ASSUMED_RATES[device] / 1e9:,.0f} GFLOP/s on one {device}"
    if any(cell.done for cell in cells):
        rate = "the median rate of the finished runs (of the same head, if there are any)"
    missing = missing_data(cells)
    parts = [
        table.to_markdown(index=False, tablefmt="plain", floatfmt=".2f"),
        missing and f"Missing data (`make data` downloads or explains it):\n{missing}",
        totals.reset_index().to_string(index=False, float_format="%.2f"),
        f"Hours are each run's counted arithmetic at {rate}.\n"
        "GB are the weights, classifier included, with their gradients and AdamW's state, and one "
        "batch's activations.\nBoth are rough estimates; docs/reproduce.md gives the method.",
    ]
    return "\n\n".join(filter(None, parts))

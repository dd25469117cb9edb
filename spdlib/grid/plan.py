"""Turn cells into runs, put them in order, and say what they will take."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from spdlib.grid.estimate import estimate
from spdlib.grid.listing import Cell
from spdlib.grid.rates import Rates
from spdlib.grid.rehearsal import rehearsed
from spdlib.grid.status import read_failure
from spdlib.training.progress import read_progress


def distinct(cells: list[Cell]) -> list[Cell]:
    """One cell for each run that the cells need, their trials included."""
    runs: dict[str, Cell] = {}
    for cell in cells:
        for run in (*cell.trials, cell):
            runs.setdefault(run.run_id or run.config.resolved().model_dump_json(), run)
    return list(runs.values())


def in_order(cells: list[Cell]) -> list[Cell]:
    """The headline runs, then the others, and last the timed ones; each cheapest first."""
    return sorted(cells, key=lambda c: (c.timed, not c.headline, estimate(c.config, c.data).flops))


def missing_data(cells: list[Cell]) -> str:
    """A line for each dataset that was not found."""
    counts = Counter((cell.dataset, cell.missing) for cell in cells if cell.missing)
    return "\n".join(f"{name} ({count} runs): {why}" for (name, why), count in counts.items())


def state(cell: Cell) -> tuple[str, str]:
    """A word for how the run stands, and why it failed or how far it has come."""
    if cell.missing or cell.done:
        return "no data" if cell.missing else "done", ""
    if cell.run_id and (reason := read_failure(cell.folder)):
        return "failed", reason
    if cell.run_id and (progress := read_progress(cell.folder)):
        return "begun", progress
    return "to do", ""


def elapsed(hours: Iterable[float], devices: int) -> float:
    """When the last run ends, if each in turn takes the device that is free first."""
    busy_until = [0.0] * devices
    for length in hours:
        busy_until[busy_until.index(min(busy_until))] += length
    return max(busy_until)


def plan_table(cells: list[Cell], device: str) -> pd.DataFrame:
    """A row for each run, with its state and the estimated hours and gigabytes on one device."""
    rates = Rates(cells, device, rehearsed(cells[0].config.runs_dir) if device == "GPU" else [])
    return pd.DataFrame(
        {
            **dict(zip(("state", "detail"), state(cell), strict=True)),
            **dict(zip(("hours", "rate"), rates.hours(cell), strict=True)),
            "what": str(cell),
            "GB": rates.gigabytes(cell),
            "run": cell.run_id or "-",
            "table": cell.experiment,
            "dataset": cell.dataset,
            "headline": cell.headline,
            "disk GB": estimate(cell.config, cell.data).disk / 1e9,
        }
        for cell in cells
    )


def describe(cells: list[Cell], device: str, devices: int = 1) -> str:
    """The text of `make plan`, for `devices` of the kind `device`."""
    cells = distinct(cells)
    if not cells:
        return "There is nothing to run."
    table = plan_table(in_order(cells), device)
    table["hours left"] = table.hours.where(table.state != "done", 0.0)
    listed = table[["state", "what", "hours", "rate", "GB", "run"]]
    missing = missing_data(cells)
    parts = [
        listed.to_markdown(index=False, tablefmt="plain", floatfmt=".2f"),
        "\n".join(f"{r.state}: {r.what}\n    {r.detail}" for r in table.itertuples() if r.detail),
        missing and f"Missing data (`make data` downloads or explains it):\n{missing}",
        *(_subtotals(table, by) for by in ("table", "dataset", "state")),
        _totals(table, f"{devices} {device}{'s' * (devices > 1)}", devices),
    ]
    return "\n\n".join(filter(None, parts))


def _subtotals(table: pd.DataFrame, by: str) -> str:
    sums = {name: (name, "sum") for name in ("hours", "hours left", "disk GB")}
    totals = table.groupby(by).agg(runs=("run", "size"), **sums, **{"largest GB": ("GB", "max")})
    return totals.reset_index().to_string(index=False, float_format="%.1f")


def _totals(table: pd.DataFrame, hardware: str, devices: int) -> str:
    left, headline = table["hours left"], table["hours left"][table.headline]
    lines = [f"On {hardware}, what is left takes about {elapsed(left, devices):,.1f} hours."]
    if headline.any():
        lines.append(
            f"The headline runs come first, and end after {elapsed(headline, devices):,.1f}."
        )
    # A checkpoint has four copies of the weights, and there are two while one replaces the other.
    finished, running = table["disk GB"].sum(), 8 * table["disk GB"].nlargest(devices).sum()
    lines.append(f"The runs take {finished:,.1f} GB of disk, and checkpoints up to {running:,.1f}.")
    if (table.rate == "assumed").any():
        lines.append("The rate is assumed, not measured. `make rehearse` measures it on a GPU.")
    return "\n".join([*lines, "These are estimates; docs/reproduce.md gives the method."])

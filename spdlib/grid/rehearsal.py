"""`make rehearse`: a few real steps of each kind of run, and a report of what they took."""

import json
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd

from spdlib.grid.agreement import check_heads
from spdlib.grid.estimate import estimate, kind, sizes
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import Cell
from spdlib.grid.runner import Run, Worker, share_out
from spdlib.grid.stand_ins import SMALL_DIM, shrunk, stand_in
from spdlib.grid.status import say
from spdlib.store import read_result, write_json
from spdlib.training import RunConfig, run_id

#: The report, in the folder of the runs. A CPU's small one must not replace a GPU's.
REPORT, SMALL_REPORT = "rehearsal.json", "rehearsal-cpu.json"
#: The heads whose times the report divides.
MEASURED, BASELINE = "isice", "gap"


def rehearse(cells: list[Cell], workers: list[Worker], minutes: int, small: bool) -> None:
    """Rehearse the kinds in the order of `cells`, and begin none after `minutes`."""
    deadline, runs_dir = time.monotonic() + 60 * minutes, cells[0].config.runs_dir
    file, lock = runs_dir / (SMALL_REPORT if small else REPORT), threading.Lock()
    kinds = _kinds(cells, small)
    rows: dict[str, Any] = {name: {"kind": name, "state": "not tried"} for name in kinds}
    report: dict[str, Any] = {"small": small, "heads": [], "runs": list(rows.values())}
    runs_dir.mkdir(parents=True, exist_ok=True)
    write_json(file, report)
    say(f"{len(kinds)} kinds of run{', made small for a CPU' * small}. The report is {file}.")
    report |= _check_heads([cell.config for cell in kinds.values()], small)
    write_json(file, report)

    def attempt(worker: Worker, name: str) -> None:
        if time.monotonic() > deadline:
            return
        cell, start = kinds[name], time.monotonic()
        with lock:
            config = stand_in(cell, Path(scratch), small)
        worker.keeps_kernel = True  # Here start-up would take longer than the steps.
        row = _measure(config, worker) | {"seconds": round(time.monotonic() - start, 1)}
        if not small:
            row["estimated GB"] = estimate(cell.config, cell.data).bytes / 1e9
        say(f"[{list(kinds).index(name) + 1}/{len(kinds)}] {name}: {row['state']}")
        with lock:
            rows[name].update(row)
            report["iSICE over GAP"] = _cost_ratios(rows, kinds, small)
            write_json(file, report)

    with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=runs_dir) as scratch:
        share_out(kinds, workers, attempt)
    say(f"\n{describe(report)}\n\nThe report is {file}.")
    if faults := _faults(report):
        raise NotebookError("\n".join(["the rehearsal found faults.", *faults]))


def rehearsed(runs_dir: Path) -> list[dict[str, Any]]:
    """A row for each kind of run in the last rehearsal on a GPU."""
    file = runs_dir / REPORT
    return json.loads(file.read_bytes())["runs"] if file.exists() else []


def describe(report: dict[str, Any]) -> str:
    """The report in short, for the terminal."""
    shown = ["kind", "state", "images/s", "GB", "estimated GB"]
    table = pd.DataFrame(report["runs"]).filter(shown).dropna(axis="columns", how="all")
    lines = [table.to_string(index=False, float_format="%.1f", na_rep="–"), ""]
    for name, ratio in ({} if report["small"] else report.get("iSICE over GAP", {})).items():
        lines.append(f"A step takes {ratio:.2f} times as long as with GAP: {name}.")
    agreeing = sum(row["agrees"] for row in report["heads"])
    lines.append(f"{agreeing} of {len(report['heads'])} checks against the literal formulas hold.")
    if any(row["state"] == "not tried" for row in report["runs"]):
        lines.append("Time ran out before some kinds were tried; give more with MINUTES=.")
    if report["small"]:
        lines.append("These runs were made small for a CPU, so they say nothing about a GPU.")
    return "\n".join(lines)


def _kind(cell: Cell, small: bool, **changes: Any) -> str:
    config = cell.config.model_copy(update=changes)
    return kind(shrunk(config), 0) if small else kind(config, sizes(config, cell.data).classes)


def _kinds(cells: list[Cell], small: bool) -> dict[str, Cell]:
    """For each kind, its cell with the most classes, whose classifier is the largest."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(_kind(cell, small), []).append(cell)
    return {
        name: max(group, key=lambda cell: sizes(cell.config, cell.data).classes)
        for name, group in groups.items()
    }


def _check_heads(configs: list[RunConfig], small: bool) -> dict[str, Any]:
    """In a process of its own, which gives the GPU back before the runs begin."""
    shapes = (SMALL_DIM, (4, 8)) if small else (256, (14, 28))
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(check_heads, configs, *shapes).result()
    except Exception as error:
        return {"error": f"the heads could not be checked: {type(error).__name__}: {error}"}


def _measure(config: RunConfig, worker: Worker) -> dict[str, Any]:
    folder = config.runs_dir / run_id(config)
    run = Run(folder, config.model_dump(mode="json", exclude_unset=True), folder.name)
    if reason := worker.train(run):
        state = "does not fit" if "OutOfMemoryError" in reason else "failed"
        return {"state": state, "reason": reason, "notebook": str(run.notebook)}
    result, row = read_result(folder), dict[str, Any](state="ok")
    shutil.rmtree(folder)
    run.notebook.unlink()
    if result["history"]:
        # The first step also waits for the loaders, which a real epoch hardly notices.
        epoch, images = result["history"][-1], result["n_train"] - config.recipe.batch_size
        row["images/s"] = images / (epoch["train_seconds"] - epoch["first_step_seconds"])
        row["GB"] = epoch["gpu_bytes"] and epoch["gpu_bytes"] / 1e9
    return row | {key: result[key] for key in ("device", "processes", "precision", "history")}


def _cost_ratios(
    rows: dict[str, dict[str, Any]], kinds: dict[str, Cell], small: bool
) -> dict[str, float]:
    ratios = {}
    for name, cell in kinds.items():
        if cell.head == MEASURED and not cell.options and "images/s" in rows[name]:
            for dim in (None, cell.dim):
                baseline = rows.get(_kind(cell, small, head=BASELINE, dim=dim), {})
                if "images/s" in baseline:
                    ratios[name] = baseline["images/s"] / rows[name]["images/s"]
    return ratios


def _faults(report: dict[str, Any]) -> list[str]:
    faults = [report["error"]] if "error" in report else []
    for row in report["heads"]:
        if not row["agrees"]:
            faults.append(
                f"{row['head']} at n = {row['n']}: the error of its {row['of']} is "
                f"{row['error']:.1e}, above {row['limit']:.1e}"
            )
    faults += [f"{row['kind']}\n    {row['reason']}" for row in report["runs"] if "reason" in row]
    if any(row["state"] == "does not fit" for row in report["runs"]):
        faults.append("SET=accumulation_steps=5 takes each batch in five passes, in less memory.")
    return faults

"""`make rehearse`: a few real steps of each kind of run, and a report of what they took."""

import inspect
import math
import shutil
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.nn.functional import softplus

from spdlib import reference
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import Cell
from spdlib.grid.plan import REHEARSAL, counts, estimate, kind
from spdlib.grid.runner import Task, Worker, say, share_out
from spdlib.heads import create_head
from spdlib.laws.tools import output_and_gradient, relative_error
from spdlib.store import read_result, write_json
from spdlib.training import RunConfig, run_id
from spdlib.training.config import SELECTION
from spdlib.training.machine import set_up

#: The least number of steps in an epoch. The first of the two epochs only warms up.
STEPS = 12
#: What a CPU puts in the place of the plan's settings.
SMALL = {"backbone": "test_resnet", "image_size": 64, "batch_size": 4, "accumulation_steps": 1}
SMALL_CLASSES, SMALL_DIM = 4, 32
#: The least limits on the relative error in float32. A formula that loses more when it is
#: written literally is allowed three times its own error, which counts up to 1%. iSICE's gradient
#: jumps where rounding moves an entry across 0, so gradients have the wider limit.
LIMITS = {"output": 2e-5, "gradient": 1e-2}


def rehearse(cells: list[Cell], workers: list[Worker], minutes: int, small: bool) -> None:
    """Rehearse the kinds in the order of `cells`, and begin none after `minutes`."""
    deadline, runs_dir = time.monotonic() + 60 * minutes, cells[0].config.runs_dir
    # A CPU's small report must not replace a GPU's.
    file, lock = runs_dir / ("rehearsal-cpu.json" if small else REHEARSAL), threading.Lock()
    kinds: dict[str, Cell] = {}
    for cell in cells:  # Of each kind, the cell whose classifier is the largest.
        name = kind(*_as_rehearsed(cell, small))
        kinds[name] = max(kinds.get(name, cell), cell, key=lambda cell: counts(cell).classes)
    rows: dict[str, Any] = {name: {"kind": name, "state": "not tried"} for name in kinds}
    say(f"{len(kinds)} kinds of run{', made small for a CPU' * small}. The report is {file}.")

    # This has a process of its own, which gives the GPU back before the runs begin.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        shapes = (SMALL_DIM, (4, 8)) if small else (256, (14, 28))
        checks = pool.submit(check_heads, [cell.config for cell in kinds.values()], *shapes)
    report: dict[str, Any] = {"small": small, "heads": [], "runs": list(rows.values())}
    report |= {"error": repr(checks.exception())} if checks.exception() else checks.result()
    runs_dir.mkdir(parents=True, exist_ok=True)
    write_json(file, report)

    def attempt(worker: Worker, name: str) -> None:
        if time.monotonic() > deadline:
            return
        with lock:
            config = stand_in(kinds[name], Path(scratch), small)
        worker.keeps_kernel = True  # Here start-up would take longer than the steps.
        row, gigabytes = _measure(config, worker), estimate(kinds[name]).memory / 1e9
        say(f"[{list(kinds).index(name) + 1}/{len(kinds)}] {name}: {row['state']}")
        with lock:
            rows[name] |= row | {"estimated GB": None if small else gigabytes}
            write_json(file, report)

    with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=runs_dir) as scratch:
        share_out(kinds, workers, attempt)
    _conclude(report)


def check_heads(configs: list[RunConfig], dim: int, sides: tuple[int, ...]) -> dict[str, Any]:
    """Where this ran, and the errors of each head that has a formula, on maps with these sides."""
    machine, cases, rows = set_up(configs[0]), {}, []
    for config in configs:
        if formula := getattr(reference, config.head, None):
            taken = inspect.signature(formula).parameters
            options = {k: v for k, v in config.head_options.items() if k in taken}
            cases[config.head, repr(options)] = config.head, options
    for (name, options), side in product(cases.values(), sides):
        # Non-negative features with a decaying spectrum, like a network's.
        torch.manual_seed(0)
        mixing = torch.randn(dim, dim) / torch.arange(1, dim + 1).sqrt()
        x = softplus(mixing @ torch.randn(2, dim, side**2), 4).to(machine.device)
        formula = partial(getattr(reference, name), **options)
        head = create_head(name, dim, dim=None, **options).to(machine.device)
        exact, literal = output_and_gradient(formula, x.double()), output_and_gradient(formula, x)
        fast = output_and_gradient(machine.autocast()(head), x)
        # With fewer positions than channels eigenvalues repeat, and the literal gradient is noise.
        for i, part in enumerate(["output", "gradient"] if side**2 > dim else ["output"]):
            error = relative_error(fast[i], exact[i])
            limit = max(LIMITS[part], 3 * min(1e-2, relative_error(literal[i], exact[i])))
            check = f"{name} {options} at {dim} × {side**2}: the error of its {part}"
            rows.append({"check": check, "error": error, "limit": limit, "agrees": error <= limit})
    return {"machine": machine.environment(is_frozen=False), "heads": rows}


def stand_in(cell: Cell, folder: Path, small: bool) -> RunConfig:
    """The cell's run for two short epochs, from random weights, on images written to `folder`."""
    config, classes = _as_rehearsed(cell, small)
    batch = config.recipe.batch_size
    root = folder / f"{classes}-{batch}" / config.dataset
    if not root.exists():
        # Whole batches only, since cuDNN tunes itself anew for each shape.
        _write_images(root / "train", classes, batch * max(STEPS, math.ceil(2 * classes / batch)))
        _write_images(root / "val", classes, batch)
    changes = asdict(config.recipe) | dict.fromkeys([*SELECTION, "start_from", "weights"])
    changes |= {"data_root": root, "runs_dir": folder / "runs", "pretrained": False}
    changes |= {"epochs": 2, "warmup_epochs": 0}
    return RunConfig.model_validate(config.model_dump(exclude_unset=True) | changes)


def _as_rehearsed(cell: Cell, small: bool) -> tuple[RunConfig, int]:
    """The run and its number of classes; if `small`, at a size that a CPU trains in a second."""
    if small:
        return cell.config.model_copy(update=SMALL | {"dim": cell.dim and SMALL_DIM}), SMALL_CLASSES
    return cell.config, counts(cell).classes


def _write_images(folder: Path, classes: int, count: int) -> None:
    """Blurred noise with the size of a photograph of Birds or ImageNet."""
    random = np.random.default_rng(count)
    for number in range(count):
        file = folder / f"{number % classes:04}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        noise = Image.fromarray(random.integers(256, size=(47, 62, 3), dtype=np.uint8))
        noise.resize((500, 375)).save(file, quality=90)


def _measure(config: RunConfig, worker: Worker) -> dict[str, Any]:
    task = Task.of(config, config.runs_dir / run_id(config), "")
    if reason := worker.train(task):
        state = "does not fit" if "OutOfMemoryError" in reason else "failed"
        return {"state": state, "reason": reason, "notebook": str(task.notebook)}
    result, row = read_result(task.folder), dict[str, Any](state="ok")
    shutil.rmtree(task.folder)
    task.notebook.unlink()
    if result["history"]:
        # The first step also waits for the loaders, which a real epoch hardly notices.
        epoch, images = result["history"][-1], result["n_train"] - config.recipe.batch_size
        row["images/s"] = images / (epoch["train_seconds"] - epoch["first_step_seconds"])
        row["GB"] = epoch["gpu_bytes"] and epoch["gpu_bytes"] / 1e9
    return row | {key: result[key] for key in ("device", "processes", "precision", "history")}


def _conclude(report: dict[str, Any]) -> None:
    """Print the report in short, and raise an error with its faults."""
    runs, wrong = report["runs"], [row for row in report["heads"] if not row["agrees"]]
    table = pd.DataFrame(runs).filter(["kind", "state", "images/s", "GB", "estimated GB"])
    if "images/s" in table:
        setting = table.kind.str.replace(r" .*\(", " (", regex=True)  # All but the head is equal.
        of_gap = table["images/s"].where(table.kind.str.contains(" gap "))
        table["time over GAP's"] = of_gap.groupby(setting).transform("max") / table["images/s"]
    say(table.dropna(axis=1, how="all").to_string(index=False, float_format="%.2f", na_rep="–"))
    say(f"{len(wrong)} of {len(report['heads'])} checks against the literal formulas fail.")
    if any(row["state"] == "not tried" for row in runs):
        say("Time ran out before some kinds were tried; give more with MINUTES=.")
    if report["small"]:
        say("These runs were made small for a CPU, so they say nothing about a GPU.")
    faults = [f"{row['check']} is {row['error']:.1e}, above {row['limit']:.1e}" for row in wrong]
    faults += [f"the heads could not be checked: {report['error']}"] if "error" in report else []
    faults += [f"{row['kind']}\n    {row['reason']}" for row in runs if "reason" in row]
    if any(row["state"] == "does not fit" for row in runs):
        faults.append(
            "SET=accumulation_steps=5 takes each batch in five passes, in less memory. Batch norm "
            "then sees smaller batches, so those runs get no verdict."
        )
    if faults:
        raise NotebookError("\n".join(["the rehearsal found faults.", *faults]))

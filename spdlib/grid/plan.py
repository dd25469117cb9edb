"""`make plan`: put the runs in order, and estimate from their shapes what they will take."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from spdlib.backbone import create_backbone
from spdlib.datasets import Counts, official_counts
from spdlib.grid.listing import HEADLINE, Cell
from spdlib.grid.runner import failure_file
from spdlib.heads import create_head, head_class
from spdlib.training import RunConfig
from spdlib.training.limits import probe_bytes, step_bytes
from spdlib.training.progress import read_progress

#: The report of the last rehearsal on a GPU, in the folder of the runs.
REHEARSAL = "rehearsal.json"
#: Sustained FLOP/s, assumed until something has been measured.
ASSUMED_RATES = {"GPU": 40e12, "CPU": 40e9}
#: A head's forward pass, in d×d matrix products. An eigendecomposition costs about 15, and
#: SICE's solver is taken to need 100 of them.
PRODUCTS, USUAL_PRODUCTS = {"gap": 0, "sice": 100 * 15}, 15


def distinct(cells: list[Cell]) -> list[Cell]:
    """One cell for each run that the cells need, their trials included."""
    runs: dict[str, Cell] = {}
    for cell in cells:
        for run in (*cell.trials, cell):
            runs.setdefault(run.run_id or run.resolved.model_dump_json(), run)
    return list(runs.values())


def in_order(cells: list[Cell]) -> list[Cell]:
    """Stage by stage, and within a stage the cheapest first."""
    return sorted(cells, key=lambda cell: (cell.stage, estimate(cell).flops))


def missing_data(cells: list[Cell]) -> str:
    """A line for each dataset that was not found."""
    counts = Counter((cell.dataset, cell.missing) for cell in cells if cell.missing)
    return "\n".join(f"{name} ({count} runs): {why}" for (name, why), count in counts.items())


def describe(cells: list[Cell], device: str, devices: int = 1) -> str:
    """The text of `make plan`, for `devices` of the kind `device`."""
    if not (cells := in_order(distinct(cells))):
        return "There is nothing to run."
    table, missing = plan_table(cells, device), missing_data(cells)
    table["hours left"] = left = table.hours.where(table.state != "done", 0.0)
    listed = table[["state", "what", "hours", "rate", "GB", "run"]]
    parts = [
        listed.to_markdown(index=False, tablefmt="plain", floatfmt=".2f"),
        "\n".join(f"{r.state}: {r.what}\n    {r.detail}" for r in table.itertuples() if r.detail),
        missing and f"Missing data (`make data` downloads or explains it):\n{missing}",
    ]
    sums = {name: (name, "sum") for name in ("hours", "hours left", "disk GB")}
    for by in ("table", "dataset", "state"):
        totals = table.groupby(by).agg(runs=("run", "size"), **sums, largest_GB=("GB", "max"))
        parts.append(totals.reset_index().to_string(index=False, float_format="%.1f"))

    hardware, first = f"{devices} {device}{'s' * (devices > 1)}", left[table.stage <= HEADLINE]
    lines = [f"On {hardware}, what is left takes about {elapsed(left, devices):,.1f} hours."]
    if first.any():
        lines.append(f"The headline runs come first, and end after {elapsed(first, devices):,.1f}.")
    # A checkpoint has four copies of the weights, and there are two while one replaces the other.
    finished, running = table["disk GB"].sum(), 8 * table["disk GB"].nlargest(devices).sum()
    lines.append(f"The runs take {finished:,.1f} GB of disk, and checkpoints up to {running:,.1f}.")
    if (table.rate == "assumed").any():
        lines.append("The rate is assumed, not measured. `make rehearse` measures it on a GPU.")
    lines.append("These are estimates; docs/reproduce.md gives the method.")
    return "\n\n".join([*filter(None, parts), "\n".join(lines)])


def plan_table(cells: list[Cell], device: str) -> pd.DataFrame:
    """A row for each run, with its state and the estimated hours and gigabytes on one device."""
    report = cells[0].config.runs_dir / REHEARSAL
    tried = json.loads(report.read_bytes())["runs"] if device == "GPU" and report.exists() else []
    rehearsed = {row["kind"]: row for row in tried if "images/s" in row}
    rates, rows = _measured_rates(cells, rehearsed), []
    for cell in cells:
        need, name = estimate(cell), kind(cell.config, counts(cell).classes)
        keys = [("finished", name), ("rehearsal", name), ("similar", cell.head), ("similar", "")]
        key = next((key for key in keys if key in rates), ("assumed", ""))
        rows.append(
            dict(zip(("state", "detail"), _state(cell), strict=True))
            | {"what": str(cell), "run": cell.run_id or "-", "stage": cell.stage}
            | {"table": cell.experiment, "dataset": cell.dataset, "rate": key[0]}
            | {"hours": need.flops / median(rates.get(key, [ASSUMED_RATES[device]])) / 3600}
            | {"GB": rehearsed.get(name, {}).get("GB") or need.memory / 1e9}
            | {"disk GB": need.disk / 1e9}
        )
    return pd.DataFrame(rows)


def elapsed(hours: Iterable[float], devices: int) -> float:
    """When the last run ends, if each in turn takes the device that is free first."""
    busy_until = [0.0] * devices
    for length in hours:
        busy_until[busy_until.index(min(busy_until))] += length
    return max(busy_until)


def _state(cell: Cell) -> tuple[str, str]:
    """A word for how the run stands, and why it failed or how far it has come."""
    if cell.missing or cell.done:
        return "no data" if cell.missing else "done", ""
    if cell.run_id and (failure := failure_file(cell.folder)).exists():
        return "failed", failure.read_text(encoding="utf-8")
    if cell.run_id and (progress := read_progress(cell.folder)):
        return "begun", progress
    return "to do", ""


def _measured_rates(cells: list[Cell], rehearsed: dict[str, Any]) -> dict[tuple, list[float]]:
    """The FLOP/s on one device of finished and rehearsed runs: by kind, by head, and of all."""
    rates = defaultdict(list)
    for cell in cells:
        (classes, train, test), seconds = counts(cell), {}
        name = kind(cell.config, classes)
        if result := cell.result():
            timings = result["timings"]
            seconds["finished"] = (timings["train"] + timings["test"]) * result.get("processes", 1)
        if row := rehearsed.get(name):
            images = cell.config.recipe.epochs * (train + test / 3)  # Scoring has no backward pass.
            seconds["rehearsal"] = images / row["images/s"] * row["processes"]
        for source, duration in seconds.items():
            for key in [(source, name), ("similar", cell.head), ("similar", "")]:
                rates[key].append(estimate(cell).flops / duration)
    return rates


# --- What one run takes ---


class Estimate(NamedTuple):
    flops: float
    #: The bytes that the run needs while it computes, and the bytes of its finished weights.
    memory: float
    disk: float


class Trunk(NamedTuple):
    """A backbone's figures for one image."""

    flops: int
    activations: int
    #: The positions that max-pooling keeps for its backward pass, at eight bytes each.
    indices: int
    parameters: int
    channels: int
    positions: int


def counts(cell: Cell) -> Counts:
    """The numbers of classes and images in the cell's data, or without it the official ones."""
    if cell.data is None:
        return official_counts(cell.config.dataset, cell.config.protocol)
    return Counts(len(cell.data.classes), len(cell.data.train), len(cell.data.test))


def kind(config: RunConfig, classes: int) -> str:
    """A name that runs share if their steps take about the same time and memory."""
    changed = {"fit", "freeze_backbone", "sources", "accumulation_steps", "amp", "compile"}
    settings = config.head_options | ({"dim": config.dim} if config.dim else {})
    settings |= config.model_dump(include=changed | {"augmentation"}, exclude_defaults=True)
    words = [config.backbone, config.head, *(f"{k}={v}" for k, v in settings.items())]
    many = f", {10 ** int(math.log10(classes)):,}+ classes" if classes >= 1000 else ""
    recipe = config.recipe
    return f"{' '.join(words)} ({recipe.image_size} px, batch {recipe.batch_size}{many})"


def estimate(cell: Cell) -> Estimate:
    """A frozen backbone's single pass over the images is shared between runs, and left out."""
    config, recipe, d = cell.config, cell.config.recipe, cell.dim or 0
    classes, train, test = counts(cell)
    body = _trunk(config.backbone, recipe.image_size)
    channels = body.channels * head_class(config.head).layers
    features, parameters = _head(config.head, channels, config.dim, json.dumps(cell.options))

    parameters += (features + 1) * classes
    disk = 4 * (parameters + body.parameters)
    flops = 2 * (channels + d) * d * body.positions + 2 * features * classes
    flops += 2 * d**3 * PRODUCTS.get(config.head, USUAL_PRODUCTS)
    if config.fit == "probe":
        # One pass, then the kernel of all pairs of images and its eigendecomposition.
        flops = (train + test) * (flops + 2 * train * features) + 2 * USUAL_PRODUCTS * train**3
        return Estimate(flops, probe_bytes(train, features, classes)[0], disk)
    kept = 4 * channels * body.positions
    if not config.freeze_backbone:
        parameters += body.parameters
        flops += body.flops
        kept += (2 if config.amp else 4) * body.activations + 8 * body.indices
    memory = step_bytes(parameters, features, recipe.batch_size / config.accumulation_steps, kept)
    return Estimate(recipe.epochs * (3 * train + test) * flops, memory, disk)  # Backward costs two.


@cache
def _trunk(name: str, image_size: int) -> Trunk:
    outputs: dict[int, torch.Tensor] = {}  # by id: an in-place layer returns its input
    pooled: list[int] = []
    with torch.device("meta"):
        backbone = create_backbone(name, pretrained=False, image_size=image_size).eval()
        for layer in backbone.modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, out: outputs.update({id(out): out}))
            if isinstance(layer, torch.nn.MaxPool2d):
                layer.register_forward_hook(lambda _, __, out: pooled.append(out.numel()))
        with FlopCounterMode(display=False) as counter:
            (features,) = backbone(torch.empty(1, 3, image_size, image_size))
    activations = sum(output.numel() for output in outputs.values())
    parameters = sum(weight.numel() for weight in backbone.parameters())
    return Trunk(
        counter.get_total_flops(), activations, sum(pooled), parameters, *features.flatten(1).shape
    )


@cache
def _head(name: str, channels: int, dim: int | None, options: str) -> tuple[int, int]:
    """The length of the output and the number of weights. `options` are in JSON."""
    head = create_head(name, channels, dim, **json.loads(options))
    return head.out_features, sum(weight.numel() for weight in head.parameters())

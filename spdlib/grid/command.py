"""The steps behind the Makefile's targets: plan the runs, train them, and render the notebooks."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import torch

from spdlib.backbone import WEIGHT_TAGS, weight_tag
from spdlib.grid.gallery import write_gallery
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import Cell, Grid
from spdlib.grid.notebooks import Notebook, collect, find_notebooks
from spdlib.grid.plan import describe, distinct, in_order, missing_data
from spdlib.grid.rehearsal import rehearse
from spdlib.grid.render import Record, render
from spdlib.grid.runner import Run, Worker, local_workers, one_per_device, run_locally
from spdlib.grid.status import say, showing_progress
from spdlib.grid.variables import Variables, given
from spdlib.training.config import GRADIENT_ONLY
from spdlib.training.machine import WHEEL

NO_GPU = f"""make reproduce needs a GPU, and torch sees none. Without one:
  make quick DATA=folder   real datasets on a frozen backbone
  make demo                every notebook on built-in images
On a cluster, add SLURM="partition=...".
If this machine has a GPU: {WHEEL}"""


def main(step: str, profile: str, environment: Mapping[str, str]) -> None:
    """Carry out one step. "run" is "train" and then the rendering of the notebooks concerned."""
    variables = Variables(environment)
    on_gpu = bool(variables.pairs("SLURM")) or torch.cuda.is_available()
    wants_cpu = variables.pairs("SET").get("device") == "cpu"
    if step in ("run", "train") and profile == "paper" and not (on_gpu or wants_cpu):
        raise ValueError(NO_GPU)
    if step == "rehearse" and variables.text("SLURM"):
        raise ValueError("rehearse on a node: srun --gpus=1 --cpus-per-task=8 make rehearse")
    notebooks = find_notebooks(variables.names("NOTEBOOKS"))
    if profile != "demo" and step != "gallery":
        notebooks = [notebook for notebook in notebooks if notebook.reads_grid]
    parameters = parameters_of(profile, variables, notebooks)
    with ExitStack() as stack:
        gpus = 1 if variables.text("SLURM") else variables.count("GPUS_PER_RUN") or 1
        workers = [
            stack.enter_context(closing(worker))
            for worker in local_workers(variables.count("JOBS"), gpus if step != "plan" else 1)
        ]
        if step == "gallery":
            return write_gallery(profile, notebooks, workers)
        record = Record(profile)
        if step == "tables":
            return render(record.recall(notebooks, parameters), record, workers)

        grid = Grid.of(parameters)
        grid.experiments = collect(notebooks, parameters)
        tier = variables.text("TIER") or "core"
        cells = grid.select(tier)
        if step == "plan":
            device = "GPU" if (on_gpu or profile == "paper") and not wants_cpu else "CPU"
            here = torch.cuda.device_count() if not variables.text("SLURM") else 0
            return print(describe(cells, device, here or variables.count("JOBS") or 1))
        if step == "rehearse":
            runs, minutes = in_order(distinct(cells)), variables.count("MINUTES") or 10
            return rehearse(runs, one_per_device(workers), minutes, small=wants_cpu or not on_gpu)
        if tables := grid.profile.only.get("tables"):
            notebooks = [n for n in notebooks if collect([n], parameters).keys() & set(tables)]
        if cells and all(cell.missing for cell in cells):
            raise ValueError(f"every run lacks its data (see `make data`):\n{missing_data(cells)}")
        jobs = dict.fromkeys(notebooks, grid)
        record.remember(jobs)
        train(grid, tier, variables, workers)
        if step == "run":
            render(jobs, record, workers)


def parameters_of(profile: str, variables: Variables, notebooks: list[Notebook]) -> dict[str, Any]:
    """The parameters of a notebook that the variables set."""
    datasets, classes = variables.names("DATASETS"), variables.names("CLASSES")
    if classes and len(datasets) != 1:
        raise ValueError("CLASSES belong to one dataset; name it, as in DATASETS=birds")
    # Tables and published numbers use timm's name of the architecture: vgg16 is vgg16_bn.
    bare = {tag: tag.partition(".")[0] for tag in WEIGHT_TAGS.values()}
    backbones = [bare.get(weight_tag(name), name) for name in variables.names("BACKBONES")]
    experiments = collect(notebooks, {"profile": profile}).values()
    declared = {name for e in experiments for block in e.blocks for name in block.backbones}
    only_selects = profile == "paper" and set(backbones) <= declared
    heads = variables.names("HEADS")
    only = {"tables": variables.names("TABLES"), "datasets": datasets, "heads": heads}
    overrides = {
        "seeds": variables.count("SEEDS"),
        "dim": variables.count("DIM"),
        "folders": variables.names("FOLDERS"),
        "own_heads": [head for head in heads if ".py:" in head],
        "backbones": [] if only_selects else backbones,
        "classes": classes and {datasets[0]: classes},
        "settings": variables.pairs("SET"),
        "only": given(only | {"backbones": backbones}),
    }
    folders = {"data_root": variables.path("DATA"), "runs_dir": variables.path("RUNS")}
    return given({"profile": profile, **folders, "overrides": given(overrides)})


def train(grid: Grid, tier: str, variables: Variables, workers: list[Worker]) -> None:
    """Execute the selected runs that have not finished, and raise an error if any of them fail."""
    cells = distinct(grid.select(tier))
    _announce(grid, cells)
    failures: list[tuple[Run, str]] = []
    attempted: set[str | None] = {None}
    # A run that has a setting to choose gets its id once its trials are done, so this goes twice.
    while waiting := [cell for cell in cells if not (cell.done or cell.run_id in attempted)]:
        if len(attempted) > 1:
            print(f"{len(waiting)} runs with the settings that were chosen", flush=True)
        attempted |= {cell.run_id for cell in waiting}
        with showing_progress({cell.folder: str(cell) for cell in waiting}):
            failures += _execute(in_order(waiting), variables, workers)
        cells = distinct(grid.select(tier))
    if failures:
        notebooks = defaultdict(list)
        for run, reason in failures:
            notebooks[reason].append(str(run.notebook))
        listed = "\n".join("\n".join([*files, f"    {why}"]) for why, files in notebooks.items())
        raise NotebookError(
            f"{len(failures)} of the runs failed. The same command retries them, and "
            f"`make tables PROFILE={grid.profile.name}` renders what has finished.\n{listed}"
        )


def _execute(
    cells: list[Cell], variables: Variables, workers: list[Worker]
) -> list[tuple[Run, str]]:
    if slurm := variables.pairs("SLURM"):
        from spdlib.grid.slurm import run_on_slurm

        return run_on_slurm([*map(Run.of, cells)], slurm, variables.count("GPUS_PER_RUN") or 1)
    failures = run_locally([Run.of(cell) for cell in cells if not cell.timed], workers)
    if timed := [Run.of(cell) for cell in cells if cell.timed]:
        say(f"{len(timed)} timed runs, each with its device to itself")
        failures += run_locally(timed, one_per_device(workers))
    return failures


def download(variables: Variables) -> int:
    """Fetch the named datasets, or else those that the paper profile's selected runs need."""
    from spdlib.datasets import OFFICIAL, download

    if not (names := variables.names("DATASETS")):
        notebooks = find_notebooks(variables.names("NOTEBOOKS"))
        parameters = parameters_of("paper", variables, notebooks)
        grid = Grid.of(parameters)
        grid.experiments = collect(notebooks, parameters)
        cells = in_order(grid.select(variables.text("TIER") or "core"))
        names = [name for name in dict.fromkeys(c.dataset for c in cells) if name in OFFICIAL]
    return download.main(["--", variables.path("DATA") or "data", *names]) if names else 0


def _announce(grid: Grid, cells: list[Cell]) -> None:
    done, runnable = sum(cell.done for cell in cells), sum(not cell.missing for cell in cells)
    print(f"{runnable} runs: {done} done, {runnable - done} to do")
    if runnable < len(cells):
        print(f"Skipped for lack of data (see `make data`):\n{missing_data(cells)}")
    probes = sum(cell.config.fit == "probe" for cell in cells)
    if probes and (ignored := sorted(grid.profile.settings.keys() & GRADIENT_ONLY)):
        print(
            f"{probes} of the runs are probes, on which {', '.join(ignored)} has no effect. "
            "Add fit=gradient to SET to train them by gradient steps."
        )

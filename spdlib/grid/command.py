"""The steps behind the Makefile's targets: plan the runs, train them, and render the notebooks."""

from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from typing import Any

import torch

from spdlib.backbone import WEIGHT_TAGS, weight_tag
from spdlib.datasets import OFFICIAL, download
from spdlib.grid import runner
from spdlib.grid.experiment import Notebook, collect, find_notebooks
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import HEADLINE, PILOT, TIMED, Cell, Grid
from spdlib.grid.plan import describe, distinct, in_order, missing_data
from spdlib.grid.rehearsal import rehearse
from spdlib.grid.render import RenderLog, render, write_gallery
from spdlib.grid.runner import Task, Worker, one_per_device, say
from spdlib.grid.variables import Variables, given
from spdlib.inference.device import WHEEL
from spdlib.training.config import GRADIENT_ONLY

NO_GPU = f"""make reproduce needs a GPU, and torch sees none. Without one:
  make quick DATA=folder   real datasets on a frozen backbone
  make demo                every notebook on built-in images
On a cluster, add SLURM="partition=...".
If this machine has a GPU: {WHEEL}"""


def main(step: str, profile: str, variables: Variables) -> None:
    """Carry out one step. "run" is "train" and then the rendering of the notebooks concerned."""
    if step == "data" and variables.datasets:
        return _download(variables.datasets, variables)
    on_gpu = bool(variables.slurm) or torch.cuda.is_available()
    wants_cpu = variables.settings.get("device") == "cpu"
    if step in ("run", "train") and profile == "paper" and not (on_gpu or wants_cpu):
        raise ValueError(NO_GPU)
    if step == "rehearse" and variables.slurm:
        raise ValueError("rehearse on a node: srun --gpus=1 --cpus-per-task=8 make rehearse")
    notebooks = find_notebooks(variables.notebooks)
    if profile != "demo" and step != "gallery":
        notebooks = [notebook for notebook in notebooks if notebook.reads_grid]
    parameters, log = parameters_of(profile, variables, notebooks), RenderLog(profile)
    with ExitStack() as stack:
        gpus = 1 if variables.slurm or step in ("plan", "data") else variables.gpus_per_run
        workers = runner.local_workers(variables.jobs, gpus)
        workers = [stack.enter_context(closing(worker)) for worker in workers]
        if step == "gallery":
            return write_gallery(profile, notebooks, workers)
        if step == "tables":
            return render(log.recall(notebooks, parameters), log, workers)

        grid = Grid.of(parameters)
        grid.experiments = collect(notebooks, parameters)
        cells = grid.select(variables.tier)
        if step == "data":
            needed = dict.fromkeys(cell.dataset for cell in in_order(distinct(cells)))
            return _download([name for name in needed if name in OFFICIAL], variables)
        if step == "plan":
            device = "GPU" if (on_gpu or profile == "paper") and not wants_cpu else "CPU"
            here = 0 if variables.slurm else torch.cuda.device_count()
            say(describe(cells, device, here or variables.jobs or 1))
            return _say_what_to_expect(grid, cells)
        if step == "rehearse":
            runs, small = in_order(distinct(cells)), wants_cpu or not on_gpu
            return rehearse(runs, one_per_device(workers), variables.minutes, small)
        if tables := variables.tables:
            notebooks = [n for n in notebooks if collect([n], parameters).keys() & set(tables)]
        if cells and all(cell.missing for cell in cells):
            raise ValueError(f"every run lacks its data (see `make data`):\n{missing_data(cells)}")
        jobs = dict.fromkeys(notebooks, grid)
        log.remember(jobs)
        train(grid, cells, variables, workers)
        if step == "run":
            render(jobs, log, workers)


def parameters_of(profile: str, variables: Variables, notebooks: list[Notebook]) -> dict[str, Any]:
    """The parameters of a notebook that the variables set."""
    datasets, heads, settings = variables.datasets, variables.heads, dict(variables.settings)
    if variables.classes and len(datasets) != 1:
        raise ValueError("CLASSES belong to one dataset; name it, as in DATASETS=birds")
    # Tables and published numbers use timm's name of the architecture: vgg16 is vgg16_bn.
    bare = {tag: tag.partition(".")[0] for tag in WEIGHT_TAGS.values()}
    backbones = [bare.get(weight_tag(name), name) for name in variables.backbones]
    experiments = collect(notebooks, {"profile": profile}).values()
    declared = {name for e in experiments for block in e.blocks for name in block.backbones}
    only_selects = profile == "paper" and set(backbones) <= declared
    only = {"tables": variables.tables, "datasets": datasets, "heads": heads}
    overrides = {
        "seeds": variables.seeds,
        "dim": variables.dim,
        "folders": variables.folders,
        "own_heads": [head for head in heads if ".py:" in head],
        "backbones": [] if only_selects else backbones,
        "classes": variables.classes and {datasets[0]: variables.classes},
        "normalisations": [settings.pop("normalise")] if "normalise" in settings else [],
        "settings": settings,
        "only": given(only | {"backbones": backbones}),
    }
    folders = {"data_root": variables.data, "runs_dir": variables.runs}
    return given({"profile": profile, **folders, "overrides": given(overrides)})


def train(grid: Grid, selected: list[Cell], variables: Variables, workers: list[Worker]) -> None:
    """Execute the selected runs that have not finished, and raise an error if any of them fail."""
    cells = distinct(selected)
    done, runnable = sum(cell.done for cell in cells), sum(not cell.missing for cell in cells)
    say(f"{runnable} runs: {done} done, {runnable - done} to do")
    if runnable < len(cells):
        say(f"Skipped for lack of data (see `make data`):\n{missing_data(cells)}")
    _say_what_to_expect(grid, selected)
    notebooks_by_reason = defaultdict(list)
    attempted: set[str | None] = {None}
    # A run that has a setting to choose gets its id once its trials are done, so this repeats.
    while waiting := [cell for cell in cells if not (cell.done or cell.run_id in attempted)]:
        if is_pilot := any(cell.stage == PILOT for cell in waiting):
            # The headline runs of iSICE wait for the pilot, and must not come after all the others.
            waiting = [cell for cell in waiting if cell.stage <= HEADLINE]
        attempted |= {cell.run_id for cell in waiting}
        for task, reason in _execute(in_order(waiting), variables, workers):
            notebooks_by_reason[reason].append(str(task.notebook))
        cells = distinct(grid.select(variables.tier))
        if is_pilot:
            say(grid.normalisation()[1])
    if notebooks_by_reason:
        lines = ["\n".join([*files, f"    {why}"]) for why, files in notebooks_by_reason.items()]
        raise NotebookError(
            f"some runs failed. The same command retries them, and `make tables "
            f"PROFILE={grid.profile.name}` renders what has finished.\n" + "\n".join(lines)
        )


def _execute(
    cells: list[Cell], variables: Variables, workers: list[Worker]
) -> list[tuple[Task, str]]:
    tasks = [Task.of(cell.config, cell.folder, str(cell)) for cell in cells]
    untimed = sum(cell.stage != TIMED for cell in cells)  # These come first.
    with runner.showing_progress(tasks):
        if variables.slurm:
            return runner.run_on_slurm(tasks, variables.slurm, variables.gpus_per_run)
        failures = runner.run_locally(tasks[:untimed], workers)
        return failures + runner.run_locally(tasks[untimed:], one_per_device(workers))


def _say_what_to_expect(grid: Grid, cells: list[Cell]) -> None:
    """What a user should know before the hours are spent."""
    if grid.profile.name == "paper":
        if any(cell.head == "isice" and cell.stage != TIMED for cell in cells):
            say(grid.normalisation()[1])
        for reason, count in Counter(filter(None, (cell.departure for cell in cells))).items():
            say(f"{count} cells get no verdict, because {reason}.")
    probes = sum(cell.config.fit == "probe" for cell in cells)
    if probes and (ignored := sorted(grid.profile.settings.keys() & GRADIENT_ONLY)):
        say(
            f"{probes} of the runs are probes, on which {', '.join(ignored)} has no effect. "
            "Add fit=gradient to SET to train them by gradient steps."
        )


def _download(names: list[str], variables: Variables) -> None:
    if names and download.main(["--", variables.data or "data", *names]):
        raise SystemExit(1)

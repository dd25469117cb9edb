"""Execute 06_train once per run, several runs at a time."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from spdlib.grid.kernel import Kernel, NotebookError
from spdlib.grid.listing import Cell
from spdlib.grid.status import note_failure, say
from spdlib.store import FROM_GRID, is_finished
from spdlib.training.machine import usable_cores

NOTEBOOK = Path("notebooks/06_train.py")
EXECUTED = Path("build/runs")


@dataclass(frozen=True)
class Run:
    """All that a worker is told: 06_train's parameters and where its result must appear."""

    folder: Path
    parameters: dict[str, Any]
    label: str

    @classmethod
    def of(cls, cell: Cell) -> "Run":
        return cls(cell.folder, cell.config.model_dump(mode="json", exclude_unset=True), str(cell))

    @property
    def notebook(self) -> Path:
        return EXECUTED / f"{self.folder.name}.ipynb"

    @property
    def done(self) -> bool:
        return is_finished(self.folder)

    def claim(self) -> FileLock:
        """Held by the worker that has this run. The system frees it if the worker dies."""
        return FileLock(self.folder.parent / ".claims" / f"{self.folder.name}.lock")


class Worker:
    """Executes one notebook after another, with `variables` added to their environment.

    Each run has `processes` training processes, and each of those `loaders` that decode images.
    """

    def __init__(
        self, variables: dict[str, str], processes: int = 1, loaders: int | None = None
    ) -> None:
        self.environment = os.environ | variables
        self.processes = processes
        self.defaults = {"workers": loaders} if loaders else {}
        self.kernel = Kernel(self.environment)
        #: Whether the kernel also outlives a run that fine-tunes.
        self.keeps_kernel = False

    def execute(self, source: Path, target: Path, parameters: dict[str, Any]) -> None:
        try:
            self.kernel.execute(source, target, parameters)
        except Exception:
            self.close()  # The next notebook must not inherit whatever went wrong.
            raise

    def train(self, run: Run) -> str | None:
        """Return why the run failed, or None. The caller holds the run's claim."""
        run = replace(run, parameters=self.defaults | run.parameters)
        try:
            if self.processes > 1 and run.parameters.get("fit") != "probe":
                self._torchrun(run)
            self.execute(NOTEBOOK, run.notebook, run.parameters)
            if not run.done:
                return f"the notebook ended without a result in {run.folder}"
            (run.folder / FROM_GRID).touch()
        except NotebookError as error:
            return str(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        # Beside fine-tuning, start-up is nothing, and a new process returns all the GPU's memory.
        frozen = run.parameters.get("freeze_backbone") or run.parameters.get("fit") == "probe"
        if not (frozen or self.keeps_kernel):
            self.close()
        return None

    def close(self) -> None:
        self.kernel.close()
        self.kernel = Kernel(self.environment)

    def _torchrun(self, run: Run) -> None:
        """Train with DDP. The notebook then finds the run finished, and plots it."""
        config, log = run.notebook.with_suffix(".json"), run.notebook.with_suffix(".log")
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(json.dumps(run.parameters))
        command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
        command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={self.processes}", "-m", "spdlib.training", str(config)]
        with log.open("w") as output:
            ended = subprocess.run(command, env=self.environment, stdout=output, stderr=output)
        if ended.returncode:
            raise NotebookError(f"torchrun failed; see {log}")


def local_workers(jobs: int | None = None, gpus_per_run: int = 1) -> list[Worker]:
    """One worker for each `gpus_per_run` GPUs; without a GPU, one per core, up to four."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(i) for i in range(count)]
    if gpus_per_run > max(count, 1):
        raise ValueError(f"a run can't have {gpus_per_run} GPUs: this machine shows {count}")
    groups = [gpus[i : i + gpus_per_run] for i in range(0, count - gpus_per_run + 1, gpus_per_run)]
    cores = usable_cores()
    jobs = jobs or len(groups) or min(cores, 4)
    share = max(1, cores // (jobs * gpus_per_run))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}
    if not groups:
        return [Worker(threads) for _ in range(jobs)]
    return [
        Worker(threads | {"CUDA_VISIBLE_DEVICES": ",".join(group)}, gpus_per_run, min(share, 16))
        for group in islice(cycle(groups), jobs)
    ]


def one_per_device(workers: list[Worker]) -> list[Worker]:
    """Workers of which no two share a GPU; without a GPU, just one."""
    return list({w.environment.get("CUDA_VISIBLE_DEVICES"): w for w in workers}.values())


def run_locally(runs: list[Run], workers: list[Worker]) -> list[tuple[Run, str]]:
    """Execute the runs in order, and return those that failed, each with its reason."""
    failures, taken = [], []
    ended = threading.Event()

    def attempt(worker: Worker, run: Run, wait: bool = False) -> None:
        count = f"[{runs.index(run) + 1}/{len(runs)}]"
        try:
            with run.claim().acquire(blocking=wait):
                if not run.done:
                    say(f"{count} {run.label}")
                    note_failure(run.folder, None)
                    # After Ctrl-C the kernel is shut down under the run, which is no failure.
                    if (reason := worker.train(run)) and not ended.wait(0.2):
                        say(f"{count} failed: {reason.splitlines()[0]}")
                        note_failure(run.folder, reason)
                        failures.append((run, reason))
        except Timeout:
            say(f"{count} another command is on {run.label}")
            taken.append(run)

    try:
        share_out(runs, workers, attempt)
        share_out(taken, workers, lambda worker, run: attempt(worker, run, wait=True))
    finally:
        ended.set()
    return failures


def share_out(
    tasks: Iterable[Any], workers: list[Worker], do: Callable[[Worker, Any], None]
) -> None:
    """Call `do(worker, task)` for each task in order, with whichever worker is free."""
    waiting = deque(tasks)

    def work(worker: Worker) -> None:
        while True:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            do(worker, task)

    # Ctrl-C does not wait for these threads. With nothing left to take, they start no new kernel.
    try:
        with ThreadPool(len(workers)) as pool:
            pool.map(work, workers, chunksize=1)
    finally:
        waiting.clear()

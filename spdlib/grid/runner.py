"""Execute 06_train once for each run, several at a time, on this machine or through Slurm."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched, cycle, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import submitit
import torch
from filelock import FileLock, Timeout

from spdlib.grid.kernel import Kernel, NotebookError
from spdlib.store import FROM_GRID, is_finished
from spdlib.training import RunConfig
from spdlib.training.machine import usable_cores
from spdlib.training.progress import read_progress

NOTEBOOK = Path("notebooks/06_train.py")
#: Slurm's default MaxArraySize is 1001.
ARRAY_SIZE = 1000


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # one write, so that threads don't mix their lines


def failure_file(run_folder: Path) -> Path:
    """Where `make plan` finds why the last attempt at a run failed."""
    return run_folder.parent / ".failures" / f"{run_folder.name}.txt"


@dataclass(frozen=True)
class Task:
    """All that a worker is told of a run: 06_train's parameters, and where its result appears."""

    folder: Path
    parameters: dict[str, Any]
    label: str

    @classmethod
    def of(cls, config: RunConfig, folder: Path, label: str) -> "Task":
        return cls(folder, config.model_dump(mode="json", exclude_unset=True), label)

    @property
    def notebook(self) -> Path:
        return Path("build/runs", f"{self.folder.name}.ipynb")

    @property
    def done(self) -> bool:
        return is_finished(self.folder)

    def claim(self) -> FileLock:
        """Held by the worker that has this run. The system frees it if the worker dies."""
        return FileLock(self.folder.parent / ".claims" / f"{self.folder.name}.lock")

    def note_failure(self, reason: str | None) -> None:
        """Keep the reason, or with None forget an earlier one."""
        file = failure_file(self.folder)
        file.unlink(missing_ok=True)
        if reason:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(reason, encoding="utf-8")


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

    def train(self, task: Task) -> str | None:
        """Return why the run failed, or None. The caller holds the run's claim."""
        parameters = self.defaults | task.parameters
        try:
            if self.processes > 1 and parameters.get("fit") != "probe":
                self._torchrun(task.notebook, parameters)
            self.kernel.execute(NOTEBOOK, task.notebook, parameters)
            if not task.done:
                return f"the notebook ended without a result in {task.folder}"
            (task.folder / FROM_GRID).touch()
        except Exception as error:
            self.close()  # The next run must not inherit whatever went wrong.
            return str(error) if isinstance(error, NotebookError) else repr(error)
        # Beside fine-tuning, start-up is nothing, and a new process returns all the GPU's memory.
        frozen = parameters.get("freeze_backbone") or parameters.get("fit") == "probe"
        if not (frozen or self.keeps_kernel):
            self.close()
        return None

    def close(self) -> None:
        self.kernel.close()
        self.kernel = Kernel(self.environment)

    def _torchrun(self, notebook: Path, parameters: dict[str, Any]) -> None:
        """Train with DDP. The notebook then finds the run finished, and plots it."""
        config, log = notebook.with_suffix(".json"), notebook.with_suffix(".log")
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(json.dumps(parameters))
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


def run_locally(tasks: list[Task], workers: list[Worker]) -> list[tuple[Task, str]]:
    """Execute the tasks in order, and return those that failed, each with its reason."""
    failures, taken = [], []
    ended = threading.Event()

    def attempt(worker: Worker, task: Task, wait: bool = False) -> None:
        count = f"[{tasks.index(task) + 1}/{len(tasks)}]"
        try:
            with task.claim().acquire(blocking=wait):
                if not task.done:
                    say(f"{count} {task.label}")
                    task.note_failure(None)
                    # After Ctrl-C the kernel is shut down under the run, which is no failure.
                    if (reason := worker.train(task)) and not ended.wait(0.2):
                        say(f"{count} failed: {reason.splitlines()[0]}")
                        task.note_failure(reason)
                        failures.append((task, reason))
        except Timeout:
            say(f"{count} another command is on {task.label}")
            taken.append(task)

    try:
        share_out(tasks, workers, attempt)
        share_out(taken, workers, lambda worker, task: attempt(worker, task, wait=True))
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


@contextmanager
def showing_progress(tasks: list[Task]) -> Iterator[None]:
    """Meanwhile, twice a minute, print a line for each task in which an epoch has ended.

    The lines come from files, so they also show runs on a cluster's other machines.
    """
    shown, ended = {task.folder: read_progress(task.folder) for task in tasks}, threading.Event()

    def watch() -> None:
        while not ended.wait(30):
            for task in tasks:
                if (line := read_progress(task.folder)) and line != shown[task.folder]:
                    shown[task.folder] = line
                    say(f"    {task.label}: {line}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


# --- Slurm: one job for each run, in job arrays ---


class Job(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable at its time limit. The run resumes from its last epoch."""

    def __call__(self, task: Task, processes: int) -> str | None:
        signal.signal(signal.SIGTERM, _wait_to_be_killed)
        try:
            with task.claim().acquire(timeout=0), closing(Worker({}, processes)) as worker:
                reason = None if task.done else worker.train(task)
                task.note_failure(reason)
                return reason
        except Timeout:
            return "another worker has this run"  # waiting for it would waste the allocation


def _wait_to_be_killed(*_: object) -> None:
    """Slurm takes a pre-empted job that exits within its grace time for complete, and drops it."""
    while True:
        signal.pause()


def run_on_slurm(
    tasks: list[Task], options: dict[str, Any], gpus_per_run: int = 1
) -> list[tuple[Task, str]]:
    """Submit the runs, wait, and return those that failed. `options` are submitit's for sbatch."""
    defaults: dict[str, Any] = {
        "job_name": "spdlib",
        "time": 12 * 60,
        "gpus_per_node": gpus_per_run,
        "cpus_per_task": 8 * gpus_per_run,
        "mem": f"{32 * gpus_per_run}G",
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True},
    }
    if not isinstance(options.get("time", 0), int):
        raise ValueError(f"Slurm's time must be a number of minutes, got {options['time']!r}")
    executor = submitit.SlurmExecutor("build/slurm", max_num_timeout=100)
    options = defaults | options
    if cores := options["cpus_per_task"]:
        # Slurm 22.05 to 23.02 don't pass sbatch's --cpus-per-task on to srun.
        options["srun_args"] = [f"--cpus-per-task={cores}", *options.get("srun_args", [])]
    executor.update_parameters(**options)
    for task in tasks:
        task.note_failure(None)
    jobs = []
    for array in batched(tasks, ARRAY_SIZE):
        with executor.batch():
            jobs += [executor.submit(Job(), task, gpus_per_run) for task in array]
    arrays = {job.job_id.partition("_")[0] for job in jobs}
    print(f"Submitted. They go on if you stop this command; scancel {' '.join(arrays)} ends them.")
    started = time.monotonic()
    while _queued(arrays):
        time.sleep(min(60, 1 + (time.monotonic() - started) / 20))
    for task in tasks:
        with task.claim():  # Waits for a job that an earlier command started on the same run.
            pass
    failures = []
    for task, job in zip(tasks, jobs, strict=True):
        if reason := _reason(task, job):
            task.note_failure(reason)
            failures.append((task, reason))
    return failures


def _queued(arrays: set[str]) -> bool:
    """submitit would ask sacct, which needs accounting, and take a pre-empted job for ended."""
    queue = subprocess.run(
        ["squeue", "--me", "--all", "--noheader", "--format=%F"], stdout=subprocess.PIPE, text=True
    )
    # A controller that does not answer for a while has not lost the jobs.
    return queue.returncode != 0 or not arrays.isdisjoint(queue.stdout.split())


def _reason(task: Task, job: submitit.Job) -> str | None:
    if task.done:
        return None
    try:
        reason = job.result() if job.paths.result_pickle.exists() else None
    except submitit.core.utils.UncompletedJobError:
        reason = None
    return f"{reason or 'the job ended without a result'} (log: {job.paths.stdout})"

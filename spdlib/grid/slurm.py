"""Run the grid as Slurm job arrays, one job per run, through submitit."""

import signal
import subprocess
import time
from contextlib import closing
from typing import Any

import submitit
from filelock import Timeout

from spdlib.grid.runner import Run, Worker
from spdlib.grid.status import note_failure

LOGS = "build/slurm"
#: Slurm's default MaxArraySize is 1001.
ARRAY_SIZE = 1000


class Job(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable at its time limit. The run resumes from its last epoch."""

    def __call__(self, run: Run, processes: int) -> str | None:
        signal.signal(signal.SIGTERM, _wait_to_be_killed)
        try:
            with run.claim().acquire(timeout=0), closing(Worker({}, processes)) as worker:
                reason = None if run.done else worker.train(run)
                note_failure(run.folder, reason)
                return reason
        except Timeout:
            return "another worker has this run"  # waiting for it would waste the allocation


def _wait_to_be_killed(*_: object) -> None:
    """Slurm takes a pre-empted job that exits within its grace time for complete, and drops it."""
    while True:
        signal.pause()


def run_on_slurm(
    runs: list[Run], options: dict[str, Any], gpus_per_run: int = 1
) -> list[tuple[Run, str]]:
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
    executor = submitit.SlurmExecutor(LOGS, max_num_timeout=100)
    options = defaults | options
    if cores := options["cpus_per_task"]:
        # Slurm 22.05 to 23.02 don't pass sbatch's --cpus-per-task on to srun.
        options["srun_args"] = [f"--cpus-per-task={cores}", *options.get("srun_args", [])]
    executor.update_parameters(**options)
    for run in runs:
        note_failure(run.folder, None)
    jobs = []
    for start in range(0, len(runs), ARRAY_SIZE):
        with executor.batch():
            jobs += [executor.submit(Job(), run, gpus_per_run) for run in runs[start:][:ARRAY_SIZE]]
    arrays = {job.job_id.partition("_")[0] for job in jobs}
    print(f"Submitted. They go on if you stop this command; scancel {' '.join(arrays)} ends them.")
    started = time.monotonic()
    while _queued(arrays):
        time.sleep(min(60, 1 + (time.monotonic() - started) / 20))
    for run in runs:
        with run.claim():  # Waits for a job that an earlier command started on the same run.
            pass
    failures = []
    for run, job in zip(runs, jobs, strict=True):
        if reason := _reason(run, job):
            note_failure(run.folder, reason)
            failures.append((run, reason))
    return failures


def _queued(arrays: set[str]) -> bool:
    """submitit would ask sacct, which needs accounting, and take a pre-empted job for ended."""
    queue = subprocess.run(
        ["squeue", "--me", "--all", "--noheader", "--format=%F"], stdout=subprocess.PIPE, text=True
    )
    # A controller that does not answer for a while has not lost the jobs.
    return queue.returncode != 0 or not arrays.isdisjoint(queue.stdout.split())


def _reason(run: Run, job: submitit.Job) -> str | None:
    if run.done:
        return None
    try:
        reason = job.result() if job.paths.result_pickle.exists() else None
    except submitit.core.utils.UncompletedJobError:
        reason = None
    return f"{reason or 'the job ended without a result'} (log: {job.paths.stdout})"

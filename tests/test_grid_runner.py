"""The runner, with papermill and real kernels. A small notebook stands in for 06_train."""

import json
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import jupytext
import pytest
import torch

from spdlib.grid.runner import NOTEBOOK, Task, Worker, local_workers, run_locally

STAND_IN = """# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: python3}
# ---

# %% tags=["parameters"]
name = fault = freeze_backbone = None

# %%
import json, os, pathlib

assert "folder" not in globals(), "left over from the last run"
folder = pathlib.Path("runs", name)
folder.mkdir()  # fails if the run is executed twice
if fault == "dies":
    os._exit(1)
assert fault != "raises", "the loss is not finite"
if fault != "writes nothing":
    (folder / "result.json").write_text(json.dumps([os.getpid(), os.environ.get("MARK")]))
"""


@pytest.fixture(autouse=True)
def workbook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NOTEBOOK.parent.mkdir()
    NOTEBOOK.write_text(STAND_IN)


@pytest.fixture
def worker():
    with ExitStack() as stack:
        yield lambda **variables: stack.enter_context(closing(Worker(variables)))


def make_run(name, fault=None, frozen=True):
    return Task(Path("runs", name), {"name": name, "fault": fault, "freeze_backbone": frozen}, name)


def result(run):
    return json.loads((run.folder / "result.json").read_text())


def test_failures_are_listed_and_stop_nothing(worker):
    runs = [make_run(f"r{i}", f) for i, f in enumerate(["raises", "dies", "writes nothing", None])]
    failures = run_locally(runs, [worker()])
    assert [run for run, _ in failures] == runs[:3]
    for (_, reason), words in zip(
        failures, ["not finite", "kernel died", "without a result"], strict=True
    ):
        assert words in reason
    assert "not finite" in jupytext.read(runs[0].notebook).cells[-1].outputs[0].evalue
    assert [run.done for run in runs] == [False, False, False, True]


def test_only_frozen_runs_pass_their_kernel_on(worker):
    runs = [make_run("a"), make_run("b", frozen=False), make_run("c")]
    assert run_locally(runs, [worker(MARK="mine")]) == []
    (a, mark), (b, _), (c, _) = map(result, runs)
    assert a == b != c
    assert mark == "mine"


def test_two_commands_never_execute_the_same_run(worker):
    runs = [make_run(name) for name in "abcdef"]
    others = []
    other = threading.Thread(target=lambda: others.append(run_locally(runs, [worker()])))
    other.start()
    assert run_locally(runs, [worker()]) == []
    assert all(run.done for run in runs)
    other.join()
    assert others == [[]]
    assert len({result(run)[0] for run in runs}) == 2


@pytest.mark.parametrize(
    ("visible", "jobs", "per_run", "expected"),
    [
        (None, None, 1, ["0", "1", "2"]),
        ("4,GPU-ab,7", None, 1, ["4", "GPU-ab", "7"]),
        ("4,5,7", None, 2, ["4,5"]),
        (None, 4, 1, ["0", "1", "2", "0"]),
    ],
)
def test_each_worker_gets_its_gpus(visible, jobs, per_run, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    workers = local_workers(jobs, per_run)
    assert [worker.environment["CUDA_VISIBLE_DEVICES"] for worker in workers] == expected
    with pytest.raises(ValueError, match="this machine shows 3"):
        local_workers(gpus_per_run=4)

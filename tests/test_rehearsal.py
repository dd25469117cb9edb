"""The rehearsal, and what the plan makes of it and of unfinished runs."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from spdlib import reference
from spdlib.datasets import download
from spdlib.grid import Block, Experiment, Grid, Method, command
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import TIMED
from spdlib.grid.plan import describe, distinct, elapsed, estimate, in_order, kind, plan_table
from spdlib.grid.rehearsal import check_heads, rehearse, stand_in
from spdlib.grid.runner import Task, Worker, one_per_device
from spdlib.grid.variables import Variables
from spdlib.training import RunConfig

ROOT = Path(__file__).resolve().parents[1]
TOO_LARGE = """
import torch

class Large(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.out_features = dim

    def forward(self, x):
        raise torch.OutOfMemoryError("CUDA out of memory")
"""


@pytest.fixture(autouse=True)
def workbook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "notebooks", "notebooks")


def cells(*methods, datasets=("birds",), backbone="resnet50", **overrides):
    block = Block(datasets, [backbone], methods)
    return Grid("paper", **overrides).cells(Experiment("mine", block))


def test_a_rehearsal_goes_on_after_a_run_that_does_not_fit(monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", "nothing")
    Path("large.py").write_text(TOO_LARGE)
    planned = cells("large.py:Large", "gap", "isice", datasets=["mit", "imagenet100"])
    with closing(Worker({})) as worker, pytest.raises(NotebookError, match="accumulation_steps"):
        rehearse(planned, [worker], 10, small=True)
    report = json.loads(Path("runs/rehearsal-cpu.json").read_text())
    large, gap, isice = report["runs"]
    assert [row["state"] for row in report["runs"]] == ["does not fit", "ok", "ok"]
    assert "out of memory" in large["reason"]
    assert f" {gap['images/s'] / isice['images/s']:.2f}\n" in capsys.readouterr().out
    assert [row["agrees"] for row in report["heads"]] == [True] * 3
    assert [path.name for path in Path("runs").iterdir()] == ["rehearsal-cpu.json"]


def test_a_head_that_differs_from_its_formula_is_found(monkeypatch):
    formula = reference.isqrt_cov
    monkeypatch.setattr(reference, "isqrt_cov", lambda x: formula(x, 4))
    checked = check_heads([RunConfig(head="isqrt_cov"), RunConfig(head="gap")], 16, (3, 5))
    assert [row["agrees"] for row in checked["heads"]] == [False] * 3


def test_a_stand_in_has_the_runs_shapes_and_rates_and_needs_no_download(tmp_path):
    (cell,) = cells("isice", backbone="vgg16_bn")
    config = stand_in(cell, tmp_path, small=False)
    data = config.load_dataset()
    assert kind(config, len(data.classes)) == kind(cell.config, 200)
    assert (len(data.classes), len(data.train) % 65) == (200, 0)
    assert (config.pretrained, config.recipe.learning_rate) == (False, 1.2e-4)


def test_the_plan_takes_its_rates_and_memory_from_the_rehearsal():
    planned = cells("isice", "gap")
    assert list(plan_table(planned, "GPU").rate) == ["assumed"] * 2
    row = {"kind": kind(planned[0].config, 200), "images/s": 500, "GB": 7.0, "processes": 1}
    Path("runs").mkdir()
    Path("runs/rehearsal.json").write_text(json.dumps({"runs": [row]}))
    table = plan_table(planned, "GPU")
    assert list(table.rate) == ["rehearsal", "similar"]
    assert table.hours[0] == pytest.approx(100 * (5_994 + 5_794 / 3) / 500 / 3600)
    assert table.GB[0] == 7 != table.GB[1]


def test_the_plan_tells_failed_and_begun_runs_from_the_rest():
    demo = cells("gap", "bcnn", "isice", datasets=["demo"])
    failed = Task(demo[0].folder, {}, "")
    failed.note_failure("the loss is not finite")
    demo[1].folder.mkdir()
    (demo[1].folder / "progress.txt").write_text("epoch 3/100")
    assert list(plan_table(demo, "GPU").state) == ["failed", "begun", "to do"]
    text = describe(demo, "GPU", 2)
    assert "not finite" in text and "epoch 3/100" in text and "On 2 GPUs" in text
    failed.note_failure(None)
    assert plan_table(demo, "GPU").state[0] == "to do"


def test_elapsed_time_follows_the_order_of_the_runs():
    assert [elapsed([1, 1, 4], devices) for devices in (1, 2, 8)] == [6, 5, 4]


def test_the_headline_comes_first_and_timed_runs_last():
    core = in_order(distinct(Grid("paper").select()))
    assert len(core) == 3 + 4 * 2 * 5 + 18
    assert [cell.options["normalise"] for cell in core[:3]] == ["root_trace", "trace", "covariance"]
    assert {cell.method.name for cell in core[3:27]} == {"isice", "isice_0", "isqrt_cov"}
    redro = {(cell.dataset, cell.backbone) for cell in core if cell.experiment == "redro"}
    assert redro == {("birds", "resnet50")}
    both = in_order(Grid("paper", only={"tables": ["cost", "heat_maps"]}).select())
    assert [cell.stage == TIMED for cell in both] == [False] * 5 + [True] * 7
    assert len(one_per_device([Worker({"CUDA_VISIBLE_DEVICES": gpu}) for gpu in "0101"])) == 2


def test_vgg_keeps_the_indices_of_its_max_pools():
    (cell,) = cells("isice", backbone="vgg16_bn")
    assert estimate(cell).memory == pytest.approx(19e9, rel=0.02)


def test_the_paper_profile_follows_the_authors_settings():
    birds, *scratch = cells("isice", datasets=["birds", "imagenet100", "mini_imagenet"])
    assert birds.config.resolved().zero_init_last and birds.config.pretrained
    for cell in scratch:
        assert not (cell.config.pretrained or cell.config.resolved().zero_init_last)
    (swin,) = cells("isice", backbone="swin_tiny_patch4_window7_224")
    assert swin.config.drop_path_rate == 0.2
    assert not any(cell.departure for cell in [birds, *scratch, swin])
    departures = cells(Method("isice", pretrained=True), datasets=["imagenet100"])
    departures += cells(Method("isice", label_smoothing=0.1), Method("isice", pretrained=False))
    departures += cells(Method("isice", accumulation_steps=5), Method("isice", flip=False))
    for backbone in ("vgg16_bn", "vgg19_bn", "swin_tiny_patch4_window7_224"):
        departures += cells("isice", datasets=["imagenet100", "mini_imagenet"], backbone=backbone)
    assert all(cell.departure for cell in departures)
    assert not cells("isice", settings={"epochs": 100, "compile": True})[0].departure


def test_make_data_fetches_what_the_tier_needs(monkeypatch):
    fetched = []
    monkeypatch.setattr(download, "main", lambda arguments: fetched.append(set(arguments[2:])))
    for variables in ({}, {"TIER": "all"}, {"DATASETS": "imagenet100"}):
        command.main("data", "paper", Variables(variables))
    assert fetched[0] == {"mit", "aircraft", "birds", "cars"}
    assert len(fetched[1]) == 8 and fetched[2] == {"imagenet100"}

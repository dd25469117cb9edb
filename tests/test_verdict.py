"""The verdict's rules, on made-up results."""

import shutil
from contextlib import closing
from math import nan
from pathlib import Path

import pandas as pd
import pytest

from spdlib.grid.experiment import Notebook
from spdlib.grid.kernel import Kernel
from spdlib.grid.render import _printed

ROOT = Path(__file__).resolve().parents[1]
RULES = {}
exec(*Notebook(ROOT / "notebooks/15_verdict.py").tagged("rules"), RULES)
STAND_IN, judge_cells, judge_claim = (RULES[x] for x in ("STAND_IN", "judge_cells", "judge_claim"))


def made_up(scores, published, datasets=None, comparable=True):
    fixed = {"backbone": "b", "head": "h", "label": "H", "options": "", "dim": 8, "paper_dim": 8}
    varied = {"dataset": datasets or range(len(scores)), "top1": scores, "paper_top1": published}
    frame = pd.DataFrame(varied | fixed | {"quoted": False, "comparable": comparable})
    return frame.astype({"top1": float, "paper_top1": float})


def test_a_cell_is_reproduced_within_the_margin_on_either_side():
    results = made_up([64.4, 62.4, 64.5, 62.3, nan, 50], [63.4] * 5 + [nan])
    assert list(judge_cells(results, "top1", "paper_top1", 1).verdict) == [
        "reproduced",
        "reproduced",
        "not reproduced: higher",
        "not reproduced: lower",
        "not run",
    ]


def test_seeds_are_averaged_and_a_stand_in_is_never_judged():
    results = made_up([78, 82, nan, 80], 80, [*"aaab"], [True, True, True, False])
    cells = judge_cells(results, "top1", "paper_top1", 1)
    assert list(cells.verdict) == ["reproduced", STAND_IN]
    assert list(cells.seeds) == [2, 1]


@pytest.mark.parametrize(
    ("ours", "published", "verdict"),
    [
        ([73, 70], [82, 82], "reproduced"),
        ([79, 79], [82, 82], "reproduced"),
        ([72, 70.8], [82, 82], "not reproduced"),
        ([70, 70], [80.3, 80.3], "not reproduced"),
        ([70.1, 70], [80.3, 80.3], "reproduced"),
        ([72, 0], [82, nan], "reproduced"),
        ([72, 72], [nan, nan], STAND_IN),
        ([79, nan], [82, 82], "unfinished"),
        ([nan, nan], [82, 82], "not run"),
    ],
)
def test_a_claim_needs_its_sign_its_size_and_all_its_runs(ours, published, verdict):
    baseline = made_up([70, 70], [80, 80])
    assert judge_claim(made_up(ours, published), baseline, "top1", 0.5).verdict == verdict


@pytest.mark.parametrize(("second", "verdict"), [(69, "reproduced"), (68.8, "not reproduced")])
def test_a_claim_of_no_loss_needs_no_published_number(second, verdict):
    method, baseline = made_up([70, second], nan), made_up([70, 70], nan)
    assert judge_claim(method, baseline, "top1", 0.5, no_loss=True).verdict == verdict


def test_a_claim_is_not_judged_on_a_stand_in_or_on_nothing():
    method, baseline = made_up([72, 72], 82), made_up([70, 70], 80, comparable=[True, False])
    assert judge_claim(method, baseline, "top1", 0.5).verdict == STAND_IN
    assert judge_claim(method[:0], baseline, "top1", 0.5).verdict == "not run"


def test_the_notebook_scores_both_ways(tmp_path, monkeypatch):
    """Each run ends two points below its published number, which its best epoch has."""
    monkeypatch.chdir(tmp_path)
    for folder in ("notebooks", "data/published"):
        shutil.copytree(ROOT / folder, folder)
    made_up_results = """
from spdlib.grid import Cell
from spdlib.report.results import read_published
printed = read_published("accuracy").query("table == 'main'")
printed = printed.set_index(["dataset", "backbone", "head"]).value.to_dict()
def result(cell):
    best = printed.get((cell.dataset, cell.backbone, cell.method.name))
    if cell.experiment != "main" or not best:
        return {}
    return {"history": [1], "top1": best - 2, "top1_best_on_test": best}
Cell.result = result
"""
    source = Path("notebooks/15_verdict.py")
    source.write_text(source.read_text().replace("grid = Grid(", made_up_results + "grid = Grid("))
    only = {"datasets": ["birds", "cars"], "heads": ["isice", "isqrt_cov"]}
    with closing(Kernel()) as kernel:
        kernel.execute(source, Path("out.ipynb"), {"profile": "paper", "overrides": {"only": only}})
    cells = pd.read_csv("figures/paper/15_verdict_cells.csv")
    assert len(cells) >= 8
    assert cells["Last epoch"].str.startswith("not reproduced: lower").all()
    assert cells["Best on test"].str.startswith("reproduced").all()
    # Birds and Cars on the two backbones: the published gains are 2.0, 2.8, 1.6 and 1.4.
    (line,) = [x for x in _printed(Path("out.ipynb")).splitlines() if "COV   4 of 4" in x]
    assert line.count(" reproduced (+1.95)") == 2 and "not reproduced" not in line
    assert "iSICE runs with normalise=root_trace" in _printed(Path("out.ipynb"))

"""`spdlib init`, and `make compare` in the folder that it writes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pandas as pd
import pytest
from tiny_runs import result_of, write_images

from spdlib import cli
from spdlib.cli import workbook

ROOT = Path(__file__).resolve().parents[1]
NAMES = {"a_red": r"=1+1 $\frac$", "b_green": "_crème 100%", "c_blue": "<b>x $y^$"}


def make(folder, *arguments):
    """With no environment activated."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTHON"))}
    environment["PATH"] = f"{Path(shutil.which('make')).parent}:{os.defpath}"
    command = ["make", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_init_writes_the_workbook_and_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "Makefile").write_text("mine")
    (tmp_path / ".gitignore").symlink_to(tmp_path / "elsewhere")
    cli.main(["init", str(tmp_path)])
    assert (tmp_path / "Makefile").read_text() == "mine" and not (tmp_path / "elsewhere").exists()
    assert f"Kept your {tmp_path / 'Makefile'}" in capsys.readouterr().out
    for pattern in ("notebooks/*.py", "notebooks/*.ipynb", "data/published/*", "book/*.*"):
        assert {f.name for f in tmp_path.glob(pattern)} == {f.name for f in ROOT.glob(pattern)}
    pairing = jupytext.config.load_jupytext_config(str(tmp_path / "notebooks/06_train.py"))
    assert pairing.default_formats("06_train.py") == "ipynb,py:percent"
    cli.main(["init", str(tmp_path)])
    assert "Wrote 0 files" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="can't write the workbook"):
        cli.main(["init", str(tmp_path / "Makefile")])


def test_init_says_how_to_get_a_missing_extra(tmp_path, capsys, monkeypatch):
    workbook.init(tmp_path)
    assert "pip install" not in capsys.readouterr().out
    installed = workbook.metadata.distributions
    without = lambda name: [] if name == "papermill" else installed(name=name)  # noqa: E731
    monkeypatch.setattr(workbook.metadata, "distributions", without)
    workbook.init(tmp_path)
    assert 'pip install "spdlib[workbook]"' in capsys.readouterr().out


def test_the_interpreters_path_stays_text(tmp_path, monkeypatch):
    python = tmp_path / """a 'é' "b" $HOME `c` #d"""
    python.write_text('#!/bin/sh\necho "ran $2"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    workbook.init(tmp_path / "workbook")
    assert make(tmp_path / "workbook", "plan").stdout == "ran spdlib.grid\n"


def test_compare_keeps_names_as_text_and_scores_one_model_on_the_test_images(tmp_path):
    folder, data = tmp_path / "workbook", write_images(tmp_path / "$HOME é 5%", train=6, test=2)
    for path in list(data.glob("*/*")):
        path.rename(path.with_name(NAMES[path.name]))
    # Wrong labels, so that there are mistakes to show.
    red, green, blue = (data / "val" / name for name in NAMES.values())
    (red / "0.png").rename(green / "=a <i>_$b$ 5%.png")
    (green / "0.png").rename(blue / "x.png")
    (blue / "0.png").rename(red / "x.png")
    (data / "train" / NAMES["a_red"] / "notes.txt").touch()
    workbook.init(folder)
    before = set(folder.iterdir())
    settings = "pretrained=false image_size=64 fine_tune=true fine_tune_epochs=1"
    variables = ["HEADS=bcnn", "SEEDS=2", "DIM=8", "BACKBONES=test_resnet", f"SET={settings}"]
    done = make(folder, "compare", f"DATA={data}", *variables)
    assert done.returncode == 0, done.stderr
    assert "within the noise" in " ".join(done.stdout.split()) and "notes.txt" in done.stdout

    assert {path.name for path in set(folder.iterdir()) - before} == {"build", "runs"}
    assert {"/build/", "/runs/"} <= set((folder / ".gitignore").read_text().split())
    assert not (folder / "data/demo").exists()
    summary = json.loads((folder / "build/compare/summary.json").read_text())
    final = result_of(folder / summary["run"])["config"]
    assert not final["freeze_backbone"] and final["epochs"] == 1
    assert result_of(folder / final["start_from"])["config"]["fit"] == "probe"

    output = folder / "build/compare"
    assert len(list(output.glob("*.png"))) == 3
    ranking = pd.read_csv(output / "11_your_images_ranking.csv")
    assert ranking["head"][0].lower() == final["head"]
    mistakes = pd.read_csv(output / "11_your_images_mistakes.csv")
    cells = set(mistakes[["true class", "predicted"]].to_numpy().flat)
    assert cells == {"'" + NAMES["a_red"], NAMES["b_green"], NAMES["c_blue"]}
    latex = (output / "11_your_images_mistakes.tex").read_text()
    assert r"100\%" in latex and r"\$y" in latex and r"\frac" not in latex
    notebook = nbformat.read(folder / "build/11_your_images.ipynb", 4)
    shown = [o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", [])]
    html = json.dumps([item.get("text/html") for item in shown])
    assert "&lt;b&gt;x" in html and "<b>" not in html and "<i>" not in html
    assert sum("image/png" in item for item in shown) == 3

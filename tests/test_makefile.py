"""The Makefile in a workbook of its own, as `spdlib init` leaves it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import jupytext
import pytest
from test_grid import write_photos

from spdlib.grid import command
from spdlib.grid.kernel import NotebookError
from spdlib.grid.variables import Variables

ROOT = Path(__file__).resolve().parents[1]
AWKWARD = """-a b 'é' "c" $HOME $(shell echo x) `d` 100% <e> #f"""
ECHO = """# ---
# jupyter:
#   kernelspec: {display_name: Python 3, language: python, name: someone-elses}
# ---

# %% tags=["parameters"]
data_root = runs_dir = heads = backbone = size = None

# %%
import json, sys
from spdlib.notebook import check_parameters

check_parameters()
with open("calls", "a") as calls:
    print(json.dumps([data_root, runs_dir, heads, backbone, size, sys.prefix]), file=calls)
print("the verdict")
"""
TABLE = """# %% tags=["parameters"]
profile = data_root = runs_dir = overrides = None

# %% tags=["experiment"]
from spdlib.grid import Block, Experiment

table = Experiment("NAME", Block(["birds"], ["resnet50"], ["gap"]))

# %%
import json

with open("calls", "a") as calls:
    print(json.dumps(["NAME", runs_dir, overrides]), file=calls)
"""


@pytest.fixture(autouse=True)
def workbook(tmp_path, monkeypatch):
    folder = tmp_path / "my workbook's é"
    (folder / "notebooks").mkdir(parents=True)
    shutil.copy(ROOT / "Makefile", folder)
    monkeypatch.chdir(folder)
    for name in ("MAKEFLAGS", "MAKELEVEL"):  # Under `make test` this would be a sub-make.
        monkeypatch.delenv(name, raising=False)
    write_photos(AWKWARD)


def make(*arguments):
    command = ["make", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_a_path_stays_text_and_the_kernel_is_the_projects(tmp_path, monkeypatch):
    foreign = tmp_path / "jupyter" / "kernels" / "python3"
    foreign.mkdir(parents=True)
    (foreign / "kernel.json").write_text('{"argv": ["false"], "display_name": "Foreign"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    Path("notebooks/11_your_images.py").write_text(ECHO)
    assert "DATA=folder" in make("compare").stderr
    assert "among your images" in make("compare", "DATA=..").stderr and not Path("build").exists()
    variables = [f"DATA={AWKWARD}", "RUNS=2024", "HEADS=a b.py:C,gap", "BACKBONES=a,b"]
    done = make("compare", *variables, "SET=size=1e-3")
    assert done.stdout.startswith("the verdict") and done.stderr == ""
    assert calls() == [[AWKWARD, "2024", "a b.py:C,gap", "a,b", 0.001, sys.prefix]]

    *told, from_make = make("compare", *variables, "SET=sise=1").stderr.splitlines()
    assert len(told) == 2 and "unknown parameter 'sise'" in told[-1] and "Error" in from_make


def test_the_comparisons_launcher_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "spdlib.grid", "compare", "none.py"]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    loaded = {line.split()[-1] for line in lines}
    assert "papermill" in loaded and not {"torch", "pandas", "matplotlib"} & loaded


def test_ctrl_c_stops_the_comparison_and_its_kernel_without_a_traceback():
    waits = "import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)\n"
    Path("notebooks/11_your_images.py").write_text(f"# %%\n{waits}")
    command = ["make", f"PYTHON={sys.executable}", "compare", "DATA=x"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # Tests that were started in the background pass on that SIGINT is ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, start_new_session=True, preexec_fn=heed, **pipes) as process:
        kernel = int(process.stdout.readline())
        os.killpg(process.pid, signal.SIGINT)
        *told, from_make = process.communicate(timeout=30)[1].splitlines()
    assert told == ["Stopped. The same command goes on from here."] and "make" in from_make
    with pytest.raises(ProcessLookupError):
        os.kill(kernel, 0)


def test_tables_recall_their_variables_and_are_rebuilt_only_for_a_reason(monkeypatch):
    for name in ("first", "second"):
        Path(f"notebooks/{name}.py").write_text(TABLE.replace("NAME", name))
    monkeypatch.setattr(command, "train", lambda grid, *_: grids.append(grid))
    grids = []

    def executed(step, **variables):
        Path("calls").write_text("")
        command.main(step, "quick", Variables(variables | {"JOBS": "1"}))
        return calls()

    asked = {"folders": [AWKWARD], "only": {"tables": ["first"]}}
    assert executed("run", RUNS="2024", FOLDERS=AWKWARD, TABLES="first") == [
        ["first", "2024", asked]
    ]
    assert executed("tables") == [["second", "2024", asked]]
    assert executed("tables") == []

    (cell,) = grids[0].cells("first")
    cell.folder.mkdir(parents=True)
    (cell.folder / "result.json").write_text('{"format_version": 1}')
    assert len(executed("tables")) == 2

    executed("run", RUNS="elsewhere", FOLDERS=AWKWARD, TABLES="second")
    assert [runs for _, runs, _ in executed("tables", SEEDS="2")] == ["2024", "elsewhere"]

    Path("notebooks/first.py").write_text(TABLE + "1 / 0\n")
    for _ in range(2):
        with pytest.raises(NotebookError, match=r"first\.unfinished\.ipynb\n *ZeroDivisionError"):
            executed("tables")


def test_tables_are_kept_when_their_data_has_gone(monkeypatch):
    Path("notebooks/first.py").write_text(TABLE)
    for name in ("birds", "dtd"):
        write_photos(f"sets/{name}")
    monkeypatch.setattr(command, "train", lambda *_: None)
    command.main("train", "quick", Variables({"DATA": "sets"}))
    shutil.rmtree("sets/dtd")
    with pytest.raises(ValueError, match="the tables show dtd, but that data is no longer in sets"):
        command.main("tables", "quick", Variables({}))


def test_the_example_runs_through_make_and_shows_only_its_own_rows():
    for folder in ("notebooks", "examples", "data/published"):
        shutil.copytree(ROOT / folder, folder, dirs_exist_ok=True)
    write_photos("more", 4)
    done = make(
        "quick",
        "NOTEBOOKS=examples/my_experiment.py",
        "FOLDERS=more",
        "TABLES=my_head",
        "BACKBONES=test_resnet.r160_in1k",
        "DIM=32",
        "JOBS=1",
        f"RUNS={AWKWARD} runs",
        "SET=pretrained=false image_size=64",
    )
    assert done.returncode == 0 and done.stderr == "", done.stderr
    assert [file.name for file in Path("build/quick").iterdir()] == ["my_experiment.ipynb"]
    table = Path("figures/quick/my_head.md").read_text(encoding="utf-8")
    assert table.count("| test\\_resnet |") == 4 and "ridge = " in table and "probe" in table
    assert "not run" not in table and "NetVLAD" not in table and "in1k" not in table
    assert "not run" not in Path("figures/quick/my_ridges.md").read_text(encoding="utf-8")


def test_the_gallery_takes_lessons_and_complete_tables_but_no_photograph():
    lesson = Path("notebooks/lesson.py")
    lesson.write_text('# %% tags=["parameters"]\nprofile = None\n\n# %%\nprint(profile)\n')
    jupytext.write(jupytext.read(lesson), lesson.with_suffix(".ipynb"))
    Path("notebooks/first.py").write_text(TABLE)
    Path("figures/quick").mkdir(parents=True)
    rows = {"a.md": "\n| 50.0 |", "b.md": "\n| not run |"}
    for name in ("a.md", "a.png", "a.pdf", "b.md", "b.png", "empty.md", "photographs.png"):
        Path("figures/quick", name).write_text("Caption\n| ours |\n|---|" + rows.get(name, ""))
    command.main("gallery", "quick", Variables({"JOBS": "1"}))
    assert sorted(file.name for file in Path("figures/gallery").iterdir()) == ["a.md", "a.png"]
    assert jupytext.read(lesson.with_suffix(".ipynb")).cells[-1].outputs[0].text == "demo\n"

"""`spdlib predict` and `spdlib evaluate`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from test_inference import STORED
from tiny_runs import result_of, tiny_config, write_images

import spdlib
from spdlib import cli
from spdlib.training import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A probe that tells the three colours apart, beside its images."""
    root = tmp_path_factory.mktemp("cli")
    images = write_images(root / "images", train=12, test=6)
    return train(tiny_config(images, root / "runs", fit="probe", head="gap", epochs=None))


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_predict_writes_a_row_for_each_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_images(tmp_path, 1, 1))
    shutil.copy("val/a_red/0.png", "=é.png")
    Path("train/.DS_Store").touch()
    cli.main(["predict", str(STORED), "train", "=é.png", "--output", "out.csv"])
    rows, files = rows_of("out.csv"), [*sorted(map(str, Path("train").rglob("*.png"))), "=é.png"]
    names, probabilities = spdlib.predict(spdlib.load_model(STORED), files)
    assert [row["file"] for row in rows] == [*files[:3], "'=é.png"]
    assert [row["label"] for row in rows] == names
    sureness = [float(row["probability"]) for row in rows]
    assert sureness == pytest.approx(probabilities.amax(1).tolist(), abs=1e-2)
    assert {row["unfamiliar"] for row in rows} == {""}  # This run is too old to say.
    assert "4/4" in capsys.readouterr().err

    Path("train/a_red/broken.jpg").write_text("no image")
    with pytest.raises(SystemExit, match=r"no label(.|\n)*broken\.jpg"):
        cli.main(["predict", str(STORED), "train", "--output", "out.csv"])
    assert [bool(row["label"]) for row in rows_of("out.csv")] == [True, False, True, True]
    with pytest.raises(SystemExit, match="nowhere does not exist"):
        cli.main(["predict", str(STORED), "nowhere"])
    capsys.readouterr()
    cli.main(["predict", str(STORED), "val"])
    assert capsys.readouterr().out.startswith("file,label,probability,unfamiliar\nval/a_red/0.png,")


def test_predict_replaces_nothing_but_its_own_unedited_table(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, 1, 0))
    command, table = ["predict", str(STORED), "train", "-o", "out.csv"], Path("out.csv")
    cli.main(command)
    written = table.read_text()
    with pytest.raises(SystemExit, match="not a finished run"):
        cli.main(["predict", "train", "train", "-o", "out.csv"])
    assert table.read_text() == written
    corrected = written.replace(f",{rows_of(table)[0]['label']},", ",tissue,", 1)
    for content in (corrected, "file,label\n"):
        table.write_text(content)
        with pytest.raises(SystemExit, match="was edited or holds something else"):
            cli.main(command)
        assert table.read_text() == content
    table.unlink()
    cli.main(command)
    assert table.read_text() == written


def test_predict_marks_what_is_none_of_the_classes(run, tmp_path):
    write_images(tmp_path / "new", 10, 0, seed=1)
    Image.new("RGB", (64, 64), "white").save(tmp_path / "new/white.png")
    cli.main(["predict", str(run), str(tmp_path / "new"), "-o", str(tmp_path / "out.csv")])
    white, *others = (int(row["unfamiliar"]) for row in rows_of(tmp_path / "out.csv"))
    assert white == 1 and sum(others) <= 6


def test_predict_imports_only_what_it_needs(tmp_path):
    image = write_images(tmp_path, 1, 0) / "train/a_red/0.png"
    script = "import sys, spdlib.cli; spdlib.cli.main(); print(*sys.modules)"
    command = [sys.executable, "-c", script, "predict", STORED, image]
    modules = set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "spdlib.inference" in modules
    assert not modules & {"spdlib.datasets", "spdlib.training", "spdlib.probe", "sklearn", "pandas"}


def test_evaluate_leaves_out_what_the_run_has_seen(run, tmp_path, capsys):
    images = run.parents[1] / "images"
    fresh = shutil.copytree(images / "val", tmp_path / "fresh")
    shutil.copy(images / "train/a_red/3.png", fresh / "a_red/renamed.png")
    (fresh / "white").mkdir()
    Image.new("RGB", (64, 64), "white").save(fresh / "white/only.png")
    cli.main(["evaluate", str(run), str(fresh), "-o", str(tmp_path / "out.csv")])
    output = capsys.readouterr().out
    assert "was trained on them: 1 (a_red/renamed.png)" in output
    assert "does not have their class: 1 (white/only.png)" in output
    assert f"Accuracy: {result_of(run)['top1']:.1f}% of 18 images" in output
    rows = rows_of(tmp_path / "out.csv")
    assert len(rows) == 20 and all(bool(row["left_out"]) != bool(row[str(run)]) for row in rows)
    with pytest.raises(SystemExit, match="left to score"):
        cli.main(["evaluate", str(run), str(images / "train")])


def test_evaluate_says_whether_one_of_two_runs_is_better(run, tmp_path, capsys):
    """The other is the same run with its classes misnamed, and no record of its images."""
    other = shutil.copytree(run, tmp_path / "other", copy_function=shutil.copyfile)
    (other / "training_images.safetensors").unlink()
    spec = json.loads((other / "model.json").read_text())
    spec["classes"].append(spec["classes"].pop(0))
    (other / "model.json").write_text(json.dumps(spec))
    fresh = str(run.parents[1] / "images/val")
    cli.main(["evaluate", str(other), str(run), fresh])
    output = capsys.readouterr().out
    assert f"Can't tell whether {other}" in output and output.endswith(f"{run} is better.\n")
    cli.main(["evaluate", str(run), str(run), fresh])
    assert "don't show that either is better" in capsys.readouterr().out

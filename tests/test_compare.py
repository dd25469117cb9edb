"""The comparison's choice and its verdict, and `spdlib predict`."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_runs import result_of, weights_of, write_images

import spdlib
from spdlib import cli
from spdlib.compare import Candidate, Comparison, Ranking
from spdlib.training import RunConfig, probing, train
from spdlib.training.probing import Probing

STORED = Path(__file__).parent / "run_format_1"


def ranking(images=200, **heads):
    """Each head is (images right, loss)."""
    candidates = [
        Candidate(head, ("last",), np.arange(images)[None] < right, loss, 1.0, 8)
        for head, (right, loss) in heads.items()
    ]
    return Ranking(candidates, np.arange(images) % 2, np.arange(images))


def test_the_verdict_follows_the_numbers():
    text = ranking(gap=(150, 0.4), bcnn=(179, 0.3), isice=(180, 0.2)).verdict()
    assert "iSICE (last stage) ranks first, with 90.0% on 200" in text
    assert "+15.0 points" in text and "iSICE beats GAP" in text
    assert "GAP beats iSICE" in ranking(gap=(180, 0.2), isice=(150, 0.4)).verdict()
    assert "don't show" in ranking(20, gap=(18, 0.2), isice=(20, 0.1)).verdict()
    close = ranking(gap=(150, 0.4), bcnn=(175, 0.3), isice=(152, 0.2))
    assert "lead of BCNN (last stage) over GAP is not" in close.verdict()


def test_the_winner_never_gets_fewer_right_than_gap_and_a_tie_goes_to_gap():
    assert ranking(gap=(150, 0.4), isice=(149, 0.1)).winner.head == "gap"
    assert ranking(isice=(150, 0.4), gap=(150, 0.4)).winner.head == "gap"


def test_a_head_that_misses_the_rare_class_does_not_win():
    labels = (np.arange(96) >= 86).astype(int)
    blind = Candidate("isice", ("last",), (labels == 0)[None], 0.1, 1.0, 8)
    seeing = Candidate("gap", ("last",), (np.arange(96) >= 15)[None], 0.2, 1.0, 8)
    ranked = Ranking([blind, seeing], labels, np.arange(96))
    assert ranked.winner is seeing and ranked.accuracy(blind).mean == pytest.approx(50)


@pytest.fixture
def compare(tmp_path):
    settings = {"backbone": "resnet18", "image_size": 64, "dim": 8, "device": "cpu"}
    settings |= {"data_root": write_images(tmp_path / "images", 6), "runs_dir": tmp_path / "runs"}
    return lambda heads="bcnn", **changes: Comparison(heads, **settings | changes)


def test_gap_gets_the_same_sources_and_the_run_is_the_ranked_one(compare, monkeypatch):
    comparison = compare()
    ranked = comparison.rank()
    tried = {(candidate.head, candidate.sources) for candidate in ranked.candidates}
    assert tried == {(h, s) for h in ("gap", "bcnn") for s in [("last",), ("last", "previous")]}
    for candidate in ranked.candidates:
        result = result_of(comparison.fit(candidate).folder)
        assert result["config"]["head"] == candidate.head and result["penalty"] == candidate.penalty
        assert result["held_out_loss"] == pytest.approx(candidate.loss)
    monkeypatch.delattr(Probing, "probe")  # A repeat solves nothing.
    assert compare().rank().verdict() == ranked.verdict()


@pytest.mark.parametrize("head", ["isice", "cbp"])
def test_the_winner_is_pooled_once_and_is_the_run_made_afresh(compare, tmp_path, monkeypatch, head):
    started, searched = [], []
    start, join = probing.start_branch, probing.join_bursts
    monkeypatch.setattr(probing, "start_branch", lambda *a: started.append(a) or start(*a))
    monkeypatch.setattr(probing, "join_bursts", lambda *a: searched.append(a) or join(*a))
    comparison = compare(head, seeds=2)
    ranked = comparison.rank()
    count, chosen = len(started), {c.head: c for c in (ranked.baseline, ranked.winner)}
    folders = [comparison.fit(candidate).folder for candidate in chosen.values()]
    assert len(started) == count and len(searched) == 1
    for folder in folders:
        afresh = train(RunConfig(**result_of(folder)["config"] | {"runs_dir": tmp_path / "anew"}))
        assert afresh.name == folder.name
        torch.testing.assert_close(weights_of(afresh), weights_of(folder), rtol=0, atol=0)


def test_the_test_labels_have_no_say(compare, tmp_path):
    table = compare().rank().table()
    test = tmp_path / "images" / "val"
    for old, new in [("a_red", "x"), ("b_green", "a_red"), ("x", "b_green")]:
        (test / old).rename(test / new)
    assert compare().rank().table().equals(table)


def test_a_validation_split_beside_the_test_split_ranks_the_heads(compare, tmp_path):
    shutil.move(write_images(tmp_path / "new", 0, 2, seed=5) / "val", tmp_path / "images" / "test")
    comparison = compare()
    ranked = comparison.rank()
    assert len(ranked.labels) == 9 and len(comparison.fit(ranked.winner).hits) == 6


def test_settings_without_effect_are_named_and_seeds_go_to_random_heads(compare):
    given = {"seeds": 2, "epochs": 3, "learning_rate": 0.1, "val_fraction": 0.3}
    assert set(compare(**given).idle) == given.keys()
    comparison = compare("cbp", fine_tune=True, **given)
    assert comparison.idle == []
    assert {c.head: len(c.hits) for c in comparison.rank().candidates} == {"gap": 1, "cbp": 2}


def test_fine_tuning_that_wrecks_the_model_is_not_handed_over(compare, tmp_path):
    images = write_images(tmp_path / "more", 24)
    comparison = compare(data_root=images, fine_tune=True, epochs=1, learning_rate=0.01)
    tuned, words = comparison.fine_tune(comparison.rank().baseline)
    assert tuned is None and "stays frozen" in words


@pytest.mark.shared
def test_an_official_layout_keeps_its_split(compare, shared):
    data = compare(data_root=shared / "data/cub20").data
    assert (data.name, len(data.train), len(data.test)) == ("birds", 600, 581)


def test_predict_labels_files_and_folders_and_loses_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_images(tmp_path, 1, 1))
    shutil.copy("val/a_red/0.png", "=é.png")
    Path("train/.DS_Store").touch()
    cli.main(["predict", str(STORED), "train", "=é.png", "--output", "out.csv"])
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    files = [*sorted(map(str, Path("train").rglob("*.png"))), "=é.png"]
    names, probabilities = spdlib.predict(spdlib.load_model(STORED), files)
    assert [row["file"] for row in rows] == [*files[:3], "'=é.png"]
    assert [row["label"] for row in rows] == names
    sureness = [float(row["probability"]) for row in rows]
    assert sureness == pytest.approx(probabilities.amax(1).tolist(), abs=1e-2)

    Path("train/a_red/broken.jpg").write_text("no image")
    with pytest.raises(SystemExit, match=r"no label(.|\n)*broken\.jpg"):
        cli.main(["predict", str(STORED), "train", "--output", "out.csv"])
    assert Path("out.csv").read_text().count("\n") == 5

    Path("labels.csv").write_text("file,label\n")
    with pytest.raises(SystemExit, match="holds something else"):
        cli.main(["predict", str(STORED), "val", "--output", "labels.csv"])
    with pytest.raises(SystemExit, match="nowhere does not exist"):
        cli.main(["predict", str(STORED), "nowhere"])
    capsys.readouterr()
    cli.main(["predict", str(STORED), "val"])
    assert capsys.readouterr().out.startswith("file,label,probability\nval/a_red/0.png,")

"""The comparison's choice, its verdict, its scores and its list of suspect labels."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_runs import result_of, write_images
from torch.nn.functional import one_hot

import spdlib
from spdlib.compare import Candidate, Comparison, Outcome, Ranking, files
from spdlib.compare.suspects import find_suspects
from spdlib.probe.held_out import HeldOut
from spdlib.store import read_predictions, write_tensors
from spdlib.training import RunConfig, run_id

LABELS = torch.arange(200) % 2


def candidate(head, right, sure=0.8, labels=LABELS, backbone=""):
    """It gets the first `right` images right, or those of a mask, and is as `sure` of each."""
    images = torch.arange(len(labels))
    guesses = torch.where(images < right if isinstance(right, int) else right, labels, 1 - labels)
    probabilities = 1 - sure + (2 * sure - 1) * one_hot(guesses, 2)
    held_out = HeldOut(images, labels, images, probabilities, 1.0, 1.0)
    return Candidate(head, "last stage", backbone, [held_out], None)


def test_the_verdict_follows_the_numbers():
    clear = Ranking([candidate("isice", 180), candidate("bcnn", 179), candidate("gap", 150)])
    text = clear.verdict()
    assert "iSICE (last stage) ranks first, with 90.0% on 200" in text
    assert (
        "+15.0 points" in text and "iSICE beats GAP" in text and clear.clear_winner is clear.winner
    )
    assert "GAP beats iSICE" in Ranking([candidate("isice", 150), candidate("gap", 180)]).verdict()
    close = Ranking([candidate("isice", 152), candidate("gap", 150)])
    assert "don't show" in close.verdict() and close.clear_winner is None


def test_the_words_fit_every_outcome():
    generator, kinds = np.random.default_rng(0), set()
    for _ in range(150):
        heads = ["isice", "bcnn", "gap", "gap"]
        rights, sures = generator.integers(150, 176, 4).tolist(), generator.uniform(0.55, 0.95, 4)
        ranking = Ranking(list(map(candidate, heads, rights, sures)))
        gain, text = ranking.gain(ranking.winner), ranking.verdict()
        assert gain.high > 0  # The winner is never clearly the worse one.
        assert ("That is more than the noise" in text) == (gain.low > 0)
        assert ("don't show" in text) == (ranking.clear_winner is None)
        assert ("The ranking goes by" in text) == (gain.mean < 0)
        kinds.add((gain.low > 0, ranking.clear_winner is None, gain.mean < 0))
    assert len(kinds) >= 4


def test_a_head_must_beat_the_most_accurate_gap():
    ranking = Ranking([candidate("isice", 180), candidate("gap", 150), candidate("gap", 178, 0.51)])
    assert ranking.gain(ranking.winner).mean == pytest.approx(1) and ranking.clear_winner is None


def test_the_default_gives_way_only_to_a_lead_beyond_a_standard_error():
    default, others = candidate("isice", 160), torch.arange(200).flip(0)
    assert Ranking([default, candidate("gap", others < 163)]).winner is default
    assert Ranking([default, candidate("gap", others < 175)]).winner.head == "gap"


def test_a_head_that_misses_the_rare_class_does_not_win():
    labels = (torch.arange(96) >= 86).long()
    blind = candidate("isice", labels == 0, labels=labels)
    seeing = candidate("gap", torch.arange(96) >= 15, labels=labels)
    ranking = Ranking([blind, seeing])
    assert ranking.winner is seeing and ranking.accuracy(blind).mean == pytest.approx(50)
    assert ranking.recalls(["common", "rare"]).to_numpy().tolist()[1] == ["rare", 10, 100]


def test_a_better_backbone_is_no_claim_about_heads():
    rights = {"small": 140, "large": 180}
    ranking = Ranking(
        [candidate(h, n, backbone=name) for name, n in rights.items() for h in ("isice", "gap")]
    )
    assert ranking.winner.backbone == "large" and ranking.clear_winner is None
    assert "another backbone, iSICE (small; last stage), it gains +20.0" in ranking.verdict()


def test_a_head_whose_weights_stay_random_is_called_untrained():
    ranking = Ranking([candidate("gap", 180), candidate("attentive", 150)])
    assert "GAP beats untrained" in ranking.verdict() and "freeze_backbone" in ranking.verdict()
    assert ranking.table()["head"][1].startswith("untrained")


@pytest.mark.parametrize("counts", [(20, 20), (30, 10), (10, 10, 10, 10)])
def test_random_labels_are_seldom_given_a_verdict(counts):
    labels, claims, misses = torch.repeat_interleave(torch.tensor(counts)), 0, 0
    for _ in range(30):
        candidates = []
        for head in ("isice", "bcnn", "gap", "gap"):  # Unrelated features differ the most by luck.
            probe = spdlib.ProbeClassifier("gap").fit(torch.randn(40, 60), labels.numpy())
            candidates.append(Candidate(head, "", "", [probe.held_out_], None))
        ranking = Ranking(candidates)
        accuracy = ranking.accuracy(ranking.winner)
        claims += ranking.clear_winner is not None
        misses += not accuracy.low < 100 / len(counts) < accuracy.high
    assert claims <= 2 and misses <= 5


@pytest.fixture
def compare(tmp_path):
    settings = {"backbones": "test_resnet", "pretrained": False, "image_size": 64, "dim": 8}
    settings |= {"seeds": 1, "device": "cpu", "amp": False, "runs_dir": tmp_path / "runs"}
    settings["data_root"] = write_images(tmp_path / "images", 8)
    return lambda heads="bcnn", **changes: Comparison(heads, **settings | changes)


def tried(comparison):
    return [
        (run.config.head, run.config.sources, run.config.weighting) for run, *_ in comparison.runs
    ]


def test_gap_gets_the_same_sources_and_weights(compare):
    both, weightings = ("last", "previous"), [("centre",), ()]
    expected = [(head, both, w) for head in ("maxexp", "bcnn", "gap") for w in weightings]
    assert tried(compare(None)) == expected
    default, named = (compare(heads, dim="auto") for heads in (None, "maxexp,bcnn"))
    assert [runs[0].id for runs in default.runs] == [runs[0].id for runs in named.runs]
    on_a_vit = tried(compare(backbones="test_vit"))
    assert ("gap", ("last", "token"), ("attention", "centre")) in on_a_vit
    assert on_a_vit[-1] == ("gap", ("token",), ())
    given = tried(compare(sources="last", weighting=""))
    assert given == [("bcnn", ("last",), ()), ("gap", ("last",), ())]


def test_the_run_is_the_ranked_one(compare):
    comparison = compare(backbones="test_resnet,test_vit", weighting="centre")
    ranking = comparison.rank()
    assert len({c.backbone for c in ranking.candidates}) == 2
    for ranked in ranking.candidates:
        result = result_of(comparison.fit(ranked).run.folder)
        assert result["held_out_loss"] == pytest.approx(ranked.loss)
        assert run_id(RunConfig(**result["config"])) == result["run_id"]


def test_a_users_head_keeps_its_label_and_gets_no_weights(compare, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Peak(torch.nn.Module):\n"
        "    label = 'Highest value'\n"
        "    def __init__(self, dim):\n"
        "        super().__init__()\n"
        "        self.out_features = dim\n"
        "    def forward(self, x):\n"
        "        return x.amax((2, 3))\n"
    )
    comparison = compare(f"{tmp_path}/mine.py:Peak")
    assert [weighting for *_, weighting in tried(comparison)] == [(), ("centre",), ()]
    ranking = comparison.rank()
    assert "Highest value" in ranking.verdict() and "Highest value" in set(ranking.table()["head"])


def test_every_candidate_is_checked_before_any_features(compare, tmp_path):
    with pytest.raises(ValueError, match="has no source 'previous'"):
        compare(backbones="test_resnet,test_vit", sources="last,previous")
    assert not list((tmp_path / "runs").rglob("*.float16"))


def test_the_test_labels_have_no_say(compare, tmp_path):
    table = compare().rank().table()
    test = tmp_path / "images" / "val"
    for old, new in [("a_red", "x"), ("b_green", "a_red"), ("x", "b_green")]:
        (test / old).rename(test / new)
    assert compare().rank().table().equals(table)


def test_a_small_validation_split_decides_nothing_alone(compare, tmp_path):
    shutil.move(write_images(tmp_path / "new", 0, 2, seed=5) / "val", tmp_path / "images" / "test")
    comparison = compare(fine_tune=True, epochs=1)
    ranking = comparison.rank()
    assert len(ranking.labels) == 24 + 9
    tuned, words = comparison.fine_tune(ranking.winner)
    assert f"On {6 + 9} held-out images" in words and len(tuned.hits) == 6
    everything = result_of(comparison.fit_all(ranking.winner, fine_tuned=True))
    assert everything["n_train"] == 24 + 9 + 6 and everything["config"]["fit"] == "gradient"


def test_settings_without_effect_are_named_and_seeds_go_to_random_heads(compare):
    given = {"seeds": 2, "epochs": 3, "learning_rate": 0.1, "flip": True, "val_fraction": 0.3}
    given |= {"backbones": "resnet18", "pretrained": True, "weighting": ""}
    assert set(compare(**given).unused_settings) == set(list(given)[:5])
    comparison = compare("cbp", fine_tune=True, **given)
    assert comparison.unused_settings == []
    assert {c.head: len(c.hits) for c in comparison.rank().candidates} == {"gap": 1, "cbp": 2}


def test_fine_tuning_that_wrecks_the_model_is_not_handed_over(compare, tmp_path):
    images = write_images(tmp_path / "more", 24)
    comparison = compare(data_root=images, fine_tune=True, epochs=1, learning_rate=0.5)
    tuned, words = comparison.fine_tune(comparison.rank().winner)
    assert tuned is None and "stays frozen" in words


def test_only_scored_test_images_count_and_a_group_counts_together(compare, tmp_path):
    comparison = compare(weighting="")
    apart = comparison.fit(comparison.rank().winner)
    for file in list((tmp_path / "images/val").rglob("*.png")):
        shutil.copy(file, file.with_stem(f"copy{file.stem}"))
    comparison = compare(weighting="")
    run = comparison.fit(comparison.rank().winner).run
    doubled = Outcome(run, "It")
    assert len(doubled.hits) == 18 and doubled.accuracy.low == pytest.approx(apart.accuracy.low)

    def scoring(count):
        stored = read_predictions(run.folder) | {"is_scored": np.arange(18) < count}
        tensors = {name: torch.tensor(values) for name, values in stored.items()}
        write_tensors(run.folder / "predictions.safetensors", tensors)
        return Outcome(run, "It")

    assert "on 10 test images" in scoring(10).score() and "and 8 test images" in scoring(10).score()
    assert scoring(10).gain(doubled).mean == 0
    assert "10 of the 18" in scoring(8).score() and "%" not in scoring(8).score()
    assert "Go by the held-out score" in scoring(0).score() and scoring(0).mistakes().empty


@pytest.mark.parametrize("sample_size", [2000, 36])
def test_wrong_labels_come_first_among_the_suspects(compare, tmp_path, monkeypatch, sample_size):
    for module in ("spdlib.probe.held_out", "spdlib.training.run"):
        monkeypatch.setattr(f"{module}.SAMPLE_SIZE", sample_size)
    images = write_images(tmp_path / "more", 20)
    moves = {"a_red/3": "b_green/x", "b_green/5": "c_blue/y", "c_blue/7": "a_red/z"}
    for old, new in moves.items():
        (images / f"train/{old}.png").rename(images / f"train/{new}.png")
    suspects = find_suspects(compare(data_root=images).rank().winner.run)
    found = dict(suspects[["file", "predicted"]].to_numpy()[:3])
    assert found == {f"train/{new}.png": old[:-2] for old, new in moves.items()}


def test_a_file_that_the_user_has_edited_is_kept(tmp_path):
    table = pd.DataFrame({"file": ["=a.png"]})
    path = files.save_list(table, tmp_path / "lists/labels.csv")
    assert pd.read_csv(path)["file"][0] == "'=a.png" and files.save_list(table, path) == path
    path.write_text("checked")
    assert files.save_list(table, path) != path and path.read_text() == "checked"

    for name in ("11_untouched.csv", "11_edited.csv"):
        with files.keeping_edits(tmp_path):
            (tmp_path / name).write_text(name)
    os.utime(tmp_path / "11_edited.csv", (time.time() + 1,) * 2)
    with pytest.warns(match="has been edited"), files.keeping_edits(tmp_path):
        (tmp_path / "11_edited.csv").write_text("new")
    assert [file.read_text() for file in (tmp_path / "edited").iterdir()] == ["11_edited.csv"]


def test_nothing_is_written_among_the_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.refuse_among_images("images", runs_dir="images_runs", figures_dir=Path("build"))
    files.refuse_among_images("labels.csv", runs_dir="runs")
    with pytest.raises(ValueError, match="runs_dir is runs, which lies among the images"):
        files.refuse_among_images(".", runs_dir="runs")


@pytest.mark.shared
def test_an_official_layout_keeps_its_split(compare, shared):
    data = compare(data_root=shared / "data/cub20").data
    assert (data.name, len(data.train), len(data.test)) == ("birds", 600, 581)

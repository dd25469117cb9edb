"""What users stored with a release still opens, predicts the same, and can be trained further."""

import shutil
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import spdlib
from spdlib.datasets import load_dataset
from spdlib.store import read_result
from spdlib.training import RunConfig, train

# Never regenerate these: they stand for the folders that users have. A new format gets new ones.
STORED = ["run_format_1", "run_format_2_gradient", "run_format_2_probe"]
stored_runs = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / n for n in STORED], ids=STORED
)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return load_dataset("demo", tmp_path_factory.mktemp("data") / "demo")


@stored_runs
def test_a_stored_run_predicts_its_values_offline(folder, demo, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    model, stored = spdlib.load_model(folder), load_file(folder / "predictions.safetensors")
    names, probabilities = spdlib.predict(model, [demo.root / path for path in demo.test.paths])
    assert names == [demo.classes[i] for i in stored["top_classes"][:, 0]]
    assert probabilities.std(0).max() > 0.01  # or any preprocessing would pass
    ours = probabilities.gather(1, stored["top_classes"])
    # A probe was scored on features that had been stored in float16.
    tolerance = 1e-2 if "probe" in folder.name else 1e-3
    torch.testing.assert_close(ours, stored["top_probabilities"], rtol=0, atol=tolerance)


@stored_runs
def test_a_stored_run_is_a_start_on_its_own_images_only(folder, demo, tmp_path):
    root = shutil.copytree(demo.root, tmp_path / "demo")
    settings = {"dataset": "demo", "data_root": root, "runs_dir": tmp_path / "runs", "epochs": 1}
    config = RunConfig(start_from=folder, freeze_batch_norm=True, **settings)
    assert read_result(train(config))["top1"] == pytest.approx(read_result(folder)["top1"], abs=3)
    shutil.copy(root / "test/cat/00.png", root / "train/cat/00.png")
    with pytest.raises(ValueError, match="may have seen the images"):
        train(config)


def test_a_seeded_split_is_the_one_that_stored_runs_were_scored_on(demo):
    dataset = load_dataset("folder", demo.root / "train", classes=["astronaut", "cat", "tissue"])
    drawn = {
        "astronaut": [4, 9, 10, 11, 15],
        "cat": [1, 9, 11, 12, 18],
        "tissue": [5, 10, 12, 15, 19],
    }
    assert dataset.test.paths == [f"{name}/{n:02}.png" for name in drawn for n in drawn[name]]

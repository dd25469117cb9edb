"""What users stored with a release still opens, predicts the same, and can be trained further."""

import socket
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import spdlib
from spdlib.datasets import Dataset, load_dataset
from spdlib.store import read_result
from spdlib.training import RunConfig, train

# Never regenerate these: they stand for the folders that users have. A new format gets new ones.
# Each stands beside the fingerprint of the demo as it was written then. The pixels are the same,
# but a PNG's bytes depend on Pillow's build of zlib.
STORED = {
    "run_format_1": "d422e2d7d7a315a49a434a7475cedaa31842a82cff53c557b9622edfdb5d733d",
    "run_format_2_gradient": "7ab74d1d50ded277ac6cf86c9f9d485172728f3167458408501acd7dff02516b",
    "run_format_2_probe": "7ab74d1d50ded277ac6cf86c9f9d485172728f3167458408501acd7dff02516b",
}
stored_runs = pytest.mark.parametrize(
    "folder", [Path(__file__).parent / name for name in STORED], ids=list(STORED)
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
def test_a_stored_run_is_a_start_on_its_own_images_only(folder, demo, tmp_path, monkeypatch):
    config = RunConfig(
        start_from=folder,
        dataset="demo",
        data_root=demo.root,
        runs_dir=tmp_path,
        epochs=1,
        freeze_batch_norm=True,
    )
    monkeypatch.setattr(Dataset, "stored_fingerprints", lambda _: {"other images"})
    with pytest.raises(ValueError, match="may have seen the images"):
        train(config)
    monkeypatch.setattr(Dataset, "stored_fingerprints", lambda _: {STORED[folder.name]})
    assert read_result(train(config))["top1"] == pytest.approx(read_result(folder)["top1"], abs=3)


def test_a_fingerprint_is_the_one_that_stored_runs_hold(tmp_path):
    for number, folder in enumerate(["train/a", "train/b"] * 2 + ["test/a", "test/b"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        pixels = bytes([number, 9, 90, 200])
        (tmp_path / folder / f"{number}.pgm").write_bytes(b"P5 2 2 255 " + pixels)
    assert load_dataset("folder", tmp_path).fingerprint().startswith("f1b3e9c1211fcea9")


def test_a_seeded_split_is_the_one_that_stored_runs_were_scored_on(demo, tmp_path):
    drawn = {
        "astronaut": [8, 10, 15, 17, 22],
        "cat": [2, 8, 14, 21, 23],
        "tissue": [2, 4, 7, 11, 18],
    }
    for name in drawn:
        (tmp_path / name).mkdir()
        for file in (demo.root / "train" / name).iterdir():
            with Image.open(file) as image:  # as bytes that no library's version can change
                content = b"P5 %d %d 255 " % image.size + image.tobytes()
            (tmp_path / name / f"{file.stem}.pgm").write_bytes(content)
    expected = [f"{name}/{number:02}.pgm" for name in drawn for number in drawn[name]]
    assert load_dataset("folder", tmp_path).test.paths == expected

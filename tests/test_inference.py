"""load_model and predict, on new runs, on a stored one and on hostile ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny_runs import tiny_config, write_images

import spdlib
from spdlib import inference
from spdlib.training import train

STORED = Path(__file__).parent / "run_format_1"


def assert_predicts_what_is_stored(folder, dataset, tolerance):
    model, stored = spdlib.load_model(folder), load_file(folder / "predictions.safetensors")
    names, probabilities = spdlib.predict(model, (dataset.root / p for p in dataset.test.paths))
    assert model.classes == dataset.classes
    assert names == [dataset.classes[i] for i in stored["top_classes"][:, 0]]
    assert probabilities.std(0).max() > 2 * tolerance  # or any preprocessing would pass
    ours = probabilities.gather(1, stored["top_classes"])
    torch.testing.assert_close(ours, stored["top_probabilities"], rtol=0, atol=tolerance)


# Frozen features are stored in float16.
@pytest.mark.parametrize(
    ("frozen", "head", "tolerance"), [(0, "isqrt_cov", 1e-5), (1, "cbp", 2e-3)]
)
def test_a_copied_run_predicts_its_values(frozen, head, tolerance, tmp_path, monkeypatch):
    settings = {"freeze_backbone": bool(frozen), "head": head, "image_size": 96, "epochs": 4}
    config = tiny_config(write_images(tmp_path / "images"), tmp_path / "runs", **settings)
    folder = shutil.copytree(train(config), tmp_path / "copy")
    shutil.rmtree(config.runs_dir)
    monkeypatch.setattr(inference, "_BATCH_PIXELS", 4 * 96**2)  # a last batch of one
    assert_predicts_what_is_stored(folder, config.load_dataset(), tolerance)


def test_predict_takes_one_path_or_none_and_names_what_is_wrong(tmp_path):
    state = torch.get_rng_state()
    model = spdlib.load_model(str(STORED))
    assert state.equal(torch.get_rng_state())
    image = write_images(tmp_path, 1, 0) / "train/a_red/0.png"
    assert spdlib.predict(model, str(image)).probabilities.sum(1).tolist() == [pytest.approx(1)]
    assert spdlib.predict(model, []).probabilities.shape == (0, 10)
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        spdlib.predict(model, [image, tmp_path / "absent.png"])
    with pytest.raises(ValueError, match=r"can't read .*model\.json"):
        spdlib.predict(model, STORED / "model.json")
    with pytest.raises(ValueError, match="eval"):
        spdlib.predict(model.train(), image)
    with pytest.raises(TypeError, match="load_model"):
        spdlib.predict(STORED, image)


@pytest.mark.gpu
def test_predict_on_a_gpu(tmp_path):
    model, paths = spdlib.load_model(STORED), list(write_images(tmp_path).rglob("*.png"))
    expected = spdlib.predict(model, paths).probabilities
    found = spdlib.predict(model.cuda(), paths).probabilities
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format 3.*upgrade spdlib"),
        ({"head": "trap.py:Head"}, "if you trust its code"),
        ({"backbone": "local-dir:./."}, "unknown backbone"),
        ({"backbone": "test_resnet.no_such_tag"}, "no_such_tag"),
        ({"backbone": "vit_gigantic_patch14_224"}, "does not fit the weights"),
        ({"dim": 2**20}, "does not fit the weights"),
        ({"dim": 10**30}, "dim is .* past the limit"),
        ({"image_size": 10**5}, "image_size is 100,000, past the limit of 2,048"),
        ({"image_size": None}, "image_size must be"),
        ({"head_options": {"iterations": 10**12}}, "iterations is .* past the limit"),
        ({"head": "hihca", "head_options": {"degree": 10**6}}, "degree is .* past the limit"),
        ({"head": "fcbn", "head_options": {"rows": 2**20, "shifts": 2**20}}, "does not fit"),
        ({"head_options": {"pretrained": True}}, "no option 'pretrained'"),
        ({"head_options": [1]}, "can't load"),
        ({"classes": ["a", "b"]}, r"classifier\.weight would be \(2, "),
        ({"classes": "0123456789"}, "list of names"),
        ({"std": [1, 0, 1]}, "std must be"),
        ({"mean": [0, float("nan"), 0]}, "mean must be"),
        ({"dataset": ["birds"]}, "dataset must be a name"),
    ],
)
def test_a_hostile_description_is_refused(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "run"))
    Path("trap.py").write_text("raise SystemExit('executed')")
    Path("model.json").write_text(json.dumps(json.loads(Path("model.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        spdlib.load_model(".")


def test_pickled_or_missing_weights_are_refused(tmp_path):
    weights = shutil.copytree(STORED, tmp_path / "run") / "head.safetensors"
    torch.save(load_file(STORED / weights.name), weights)
    with pytest.raises(ValueError, match=r"head\.safetensors is damaged"):
        spdlib.load_model(weights.parent)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="copy the whole run folder"):
        spdlib.load_model(weights.parent)

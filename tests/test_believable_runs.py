"""Runs whose scores would be wrong without a word, if the defaults were."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from tiny_runs import result_of, tiny_config, write_images

import spdlib
from spdlib.store import read_predictions
from spdlib.training import Run, RunConfig, machine, train


def write_scenes(root, scenes, shots, draw):
    """`draw(generator, label)` gives a scene, which is saved in several shots with noise."""
    generator = np.random.default_rng(0)
    for scene in range(scenes):
        (folder := root / f"class {scene % 2}").mkdir(parents=True, exist_ok=True)
        pixels = draw(generator, scene % 2)
        for shot in range(shots):
            Image.fromarray(pixels(shot)).save(folder / f"{scene}x{shot}.png")
    return root


def texture(generator, _):
    """Shots share the colours of two stripes, but lie apart, so only features reveal them."""
    colours, (y, x) = generator.integers(256, size=(2, 3)), np.mgrid[:64, :64]
    waves = x * generator.uniform(-1, 1) + y * generator.uniform(0.4, 1)

    def shot(number):
        share = (1 + np.sin(waves + 1.5 * number)[..., None]) / 2
        return np.uint8(share * colours[0] + (1 - share) * colours[1])

    return shot


@pytest.mark.parametrize("fit", ["probe", "gradient"])
@pytest.mark.parametrize("shots", [2, 4])
def test_test_images_of_a_training_scene_are_not_scored(shots, fit, tmp_path):
    root = write_scenes(tmp_path / "images", 24 if shots == 2 else 16, shots, texture)
    settings = {"backbone": "resnet18", "pretrained": True, "head": "gap", "dim": None}
    run = Run(tiny_config(root, tmp_path / "runs", fit=fit, epochs=1, batch_size=32, **settings))
    result, stored = result_of(run.fit()), read_predictions(run.folder)
    trained, scored = {path[:-6] for path in run.dataset.train.paths}, stored["is_scored"]
    is_leak = np.array([path[:-6] in trained for path in run.dataset.test.paths])
    assert (is_leak & scored).sum() < is_leak.sum() / 3
    assert (result["n_test"], result["n_test_left_out"]) == (scored.sum(), (~scored).sum())
    hits = stored["top_classes"][:, 0] == stored["labels"]
    assert result["top1"] == (pytest.approx(100 * hits[scored].mean()) if scored.any() else None)


def test_classes_that_mirror_each_other_are_learnt(tmp_path):
    def slope(generator, label):
        y, x = np.mgrid[:64, :64]
        stripes = 100 * np.sin((y + (x if label else -x)) / 2 + 7 * generator.random())
        return lambda _: np.uint8(128 + stripes + generator.normal(0, 9, (64, 64)))

    for split in ("train", "test"):
        write_scenes(tmp_path / "images" / split, 40 + (split == "test") * 2, 1, slope)
    for path in sorted((tmp_path / "images/test").rglob("*.png")):
        Image.open(path).transpose(Image.Transpose.ROTATE_180).save(path)
    settings = {"head": "gap", "dim": None, "epochs": 6, "learning_rate": 3e-3}
    config = tiny_config(tmp_path / "images", tmp_path / "runs", **settings)
    assert result_of(train(config))["top1"] > 95
    assert result_of(train(config.model_copy(update={"flip": True})))["top1"] < 80
    assert RunConfig(dataset="birds").resolved().flip


def test_other_weights_under_one_name_share_neither_features_nor_a_run(tmp_path, monkeypatch):
    file, images = tmp_path / "weights.safetensors", write_images(tmp_path / "images")
    stock = timm.get_pretrained_cfg("test_resnet.r160_in1k")
    monkeypatch.setattr(stock, "file", str(file))
    monkeypatch.setitem(
        timm.models._registry._model_pretrained_cfgs, "test_resnet.r160_in1k", stock
    )
    folders = []
    for _ in range(2):
        weights = timm.create_model("test_resnet").state_dict()
        save_file(weights, file)
        for changes in ({}, {"weights": file}):
            config = tiny_config(images, tmp_path / "runs", fit="probe", pretrained=True, **changes)
            folders.append(train(config))
            assert train(config) == folders[-1]
            body = spdlib.load_model(folders[-1]).backbone.body
            assert body.conv1[0].weight.equal(weights["conv1.0.weight"])
        torch.seed()
    assert len(set(folders)) == 4
    assert len(list((tmp_path / "runs").rglob("*.float16"))) == 2


def test_bfloat16_features_are_recorded_kept_apart_and_predict_alike(tmp_path, monkeypatch):
    images = write_images(tmp_path / "images", train=8)
    config = tiny_config(images, tmp_path / "runs", fit="probe", backbone="test_vit", amp=True)
    runs = []
    for is_native in (False, True):
        monkeypatch.setattr(machine, "native_bfloat16", lambda _, answer=is_native: answer)
        runs.append(Run(config.model_copy(update={"penalty": 0.1 + 1e-9 * is_native})))
        assert result_of(runs[-1].fit())["precision"] == ["float32", "bfloat16"][is_native]
    exact, rounded = (next(run.features(run.dataset.test).batches())["last"] for run in runs)
    assert 1e-3 < (exact - rounded).norm() / exact.norm() < 0.05
    paths = [images / path for path in runs[1].dataset.test.paths]
    ours = spdlib.predict(spdlib.load_model(runs[1].folder), paths).probabilities.amax(1)
    assert np.allclose(ours, read_predictions(runs[1].folder)["top_probabilities"][:, 0], atol=0.03)


def test_redro_may_divide_the_backbones_own_width(tmp_path):
    settings = {"head": "mpn_cov", "dim": None, "head_options": {"redro": 3}, "fit": "probe"}
    folder = train(tiny_config(write_images(tmp_path / "images"), tmp_path / "runs", **settings))
    assert result_of(folder)["head_features"] == 96 * 97 // 2

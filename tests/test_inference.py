"""load_model and predict, on new runs, on a stored one and on hostile ones."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file
from tiny_runs import tiny_config, write_images

import spdlib
from spdlib.inference import familiar, predictions
from spdlib.inference.device import choose_device, native_bfloat16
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
    monkeypatch.setattr(predictions, "_BATCH_PIXELS", 4 * 96**2)  # a last batch of one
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


def test_an_image_gets_the_same_answer_in_every_form(tmp_path):
    model, folder = spdlib.load_model(STORED), write_images(tmp_path, 1, 0) / "train"
    expected = spdlib.predict(model, folder)
    assert expected.files == sorted(folder.rglob("*.png")) and expected.unfamiliar is None
    assert expected.probabilities.std(0).max() > 1e-3
    assert pickle.loads(pickle.dumps(expected)).files == expected.files
    images = [Image.open(file) for file in expected.files]
    arrays = np.stack(images)
    turned = [image.transpose(Image.Transpose.ROTATE_90) for image in images]
    for image in turned:
        image.getexif()[ExifTags.Base.Orientation] = 6
    forms = [
        images,
        turned,
        arrays,
        arrays / 255,
        arrays.astype(np.uint16) * 257,
        [np.asarray(image.convert("RGBA")) for image in images],
        torch.from_numpy(arrays).permute(0, 3, 1, 2),
        np.array([str(file) for file in expected.files]),
        iter([expected.files[0], images[1], arrays[2]]),
    ]
    for form in forms:
        _, probabilities = spdlib.predict(model, form)
        torch.testing.assert_close(probabilities, expected.probabilities)
    assert turned[0].getexif()[ExifTags.Base.Orientation] == 6
    grey = images[0].convert("L")
    assert spdlib.embed(model, grey).equal(spdlib.embed(model, np.asarray(grey)))
    for wrong, message in [(arrays[0].T[:, :5], "channels last"), (arrays[0] * 1.0, "white is 1")]:
        with pytest.raises(ValueError, match=message):
            spdlib.predict(model, wrong)
    with pytest.raises(TypeError, match="got int"):
        spdlib.predict(model, [3])


@pytest.mark.parametrize("shots", [1, 10])
def test_one_new_image_in_twenty_is_unfamiliar_and_another_class_always(shots):
    centres = torch.randn(4, 64)

    def draw(labels):
        return torch.nn.functional.normalize(centres[labels] + 0.5 * torch.randn(len(labels), 64))

    scenes = torch.arange(3).repeat(20 if shots > 1 else 200)
    groups = torch.arange(len(scenes)).repeat_interleave(shots)
    hashes = [str(number) for number in range(len(groups))]
    memory = familiar.remember(draw(scenes)[groups], scenes[groups].tolist(), groups, hashes)
    assert 0.01 < np.mean(familiar.is_unfamiliar(draw(torch.arange(3).repeat(500)), memory)) < 0.1
    assert all(familiar.is_unfamiliar(draw([3] * 50), memory))
    assert familiar.was_trained_on(["5", "x"], memory) == [True, False]


def test_a_model_from_ones_own_loop_is_saved_as_it_is(tmp_path):
    options = {"dim": 6, "iterations": 2, "output_stride": 16, "sources": ["last", "previous"]}
    model = spdlib.create_model("test_resnet", "isice", 3, False, **options)
    model(torch.randn(4, 3, 64, 64))  # This moves the batch norms, and shows the size.
    folder = spdlib.save_model(torch.nn.DataParallel(model), tmp_path / "new", ["a", "b", "c"])
    assert model.training
    loaded, images = spdlib.load_model(folder), torch.randn(2, 3, 64, 64)
    assert (loaded.classes, loaded.image_size) == (["a", "b", "c"], 64)
    torch.testing.assert_close(loaded(images), model.eval()(images))
    again = spdlib.load_model(spdlib.save_model(loaded, tmp_path / "again", loaded.classes))
    torch.testing.assert_close(again(images), model(images))

    with pytest.raises(FileExistsError, match="not an empty folder"):
        spdlib.save_model(model, folder, ["a", "b", "c"])
    with pytest.raises(ValueError, match="list of 3 names"):
        spdlib.save_model(model, tmp_path / "no", ["a", "b"])
    with pytest.raises(TypeError, match="from create_model"):
        spdlib.save_model(model.head, tmp_path / "no", ["a", "b", "c"])
    model.backbone.body.act1 = torch.nn.Sigmoid()
    with pytest.raises(ValueError, match="changed after create_model"):
        spdlib.save_model(model, tmp_path / "no", ["a", "b", "c"])
    assert not (tmp_path / "no").exists()


def test_only_prediction_falls_back_from_a_gpu_that_torch_cannot_use(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="using the CPU.*cu126"):
        assert choose_device("auto", fall_back=True).type == "cpu"
    for name, fall_back in [("auto", False), ("cuda", True)]:
        with pytest.raises(ValueError, match="cu126"):
            choose_device(name, fall_back=fall_back)
    with pytest.raises(ValueError, match="device must be"):
        choose_device("gpu")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("offered", ["avx512_f", "avx512_bf16", "amx_bf16", "bf16"])
def test_emulated_bfloat16_does_not_count(offered, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {offered: True}, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    assert native_bfloat16(torch.device("cpu")) == (offered != "avx512_f")


@pytest.mark.gpu
def test_predict_on_a_gpu(tmp_path):
    model, paths = spdlib.load_model(STORED), list(write_images(tmp_path).rglob("*.png"))
    expected = spdlib.predict(model, paths).probabilities
    found = spdlib.predict(model.cuda(), paths).probabilities
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format 99.*upgrade spdlib"),
        ({"head": "trap.py:Head"}, "if you trust its code"),
        ({"backbone": "local-dir:./."}, "unknown backbone"),
        ({"backbone": "hf-hub:lab/model"}, "unknown backbone"),
        ({"timm_options": {"layers": [1, 10**6]}}, "layers is .* past the limit"),
        ({"timm_options": {"stem_size": "wide"}}, "can't load"),
        ({"timm_options": {"pretrained": True}}, "may only describe the network"),
        ({"timm_options": {"checkpoint_path": "trap.py"}}, "may only describe the network"),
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

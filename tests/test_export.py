"""Exported models, run in onnxruntime."""

import json

import onnx
import onnxruntime
import pytest
import torch
from test_inference import STORED
from tiny_runs import tiny_config, write_images
from torch import nn

import spdlib
from spdlib import export
from spdlib.model import Model
from spdlib.store import read_predictions
from spdlib.training import train


def small_model(head, dim, **options):
    """At 16 pixels it has 16 positions."""
    backbone = nn.Conv2d(3, 6, 4, 4)
    backbone.mean = (0.0, 0.0, 0.0)
    return Model(backbone, spdlib.create_head(head, 6, dim, **options), 5).eval()


def assert_agrees(model, path, size, tolerance=2e-5):
    images, session = torch.randn(5, 3, size, size), onnxruntime.InferenceSession(path)
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    expected = model(images).detach()
    assert (torch.from_numpy(logits) - expected).norm() < tolerance * expected.norm()
    return session


@pytest.mark.parametrize("size", [16, 64], ids=["fewer positions than channels", "as many"])
@pytest.mark.parametrize("head", ["gap", "isqrt_cov", "precision", "isice"])
def test_export_at_the_defaults(head, size, tmp_path):
    model = small_model(head, "auto")
    assert_agrees(model, spdlib.export_onnx(model, tmp_path / "model.onnx", size), size)


def test_a_loaded_run_exports_to_one_file_that_describes_itself(tmp_path):
    """iSICE with more positions than channels."""
    model, path = spdlib.load_model(STORED), tmp_path / "é $x.onnx"
    session = assert_agrees(model, spdlib.export_onnx(model, path), model.image_size)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert list(tmp_path.iterdir()) == [path]
    assert b"spdlib/heads" not in path.read_bytes()
    assert model.classifier.weight.requires_grad

    spdlib.export_onnx(small_model("gap", None), path, 16)
    edited = onnx.load(path)
    edited.doc_string = "mine"
    onnx.save(edited, path)
    with pytest.raises(FileExistsError, match="was edited or holds something else"):
        spdlib.export_onnx(model, path)
    assert onnx.load(path).doc_string == "mine"


def test_predict_embed_and_onnx_follow_the_position_weights(tmp_path):
    settings = {"fit": "probe", "epochs": None, "backbone": "test_vit", "head": "isqrt_cov"}
    images = write_images(tmp_path / "images")
    config = tiny_config(images, tmp_path / "runs", weighting="attention,centre", **settings)
    model = spdlib.load_model(folder := train(config))
    stored = torch.tensor(read_predictions(folder)["top_probabilities"][:, 0])
    probabilities = spdlib.predict(model, images / "val").probabilities
    torch.testing.assert_close(probabilities.amax(1), stored, rtol=0, atol=5e-3)
    vectors = spdlib.embed(model, images / "val")
    torch.testing.assert_close(model.classifier(vectors).softmax(1), probabilities)
    assert_agrees(model, spdlib.export_onnx(model, tmp_path / "model.onnx"), 64, 2e-4)
    for one_alone in (["attention"], ["centre"]):
        model.head.weighting = one_alone
        assert (spdlib.embed(model, images / "val") - vectors).norm() > 2e-3 * vectors.norm()


def test_a_failed_export_says_so_and_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    old = spdlib.export_onnx(small_model("gap", None), path, 16).read_bytes()
    with pytest.raises(ValueError, match="'mpn_cov' can't be exported"):
        spdlib.export_onnx(small_model("mpn_cov", 8), path, 16)
    with pytest.raises(TypeError, match="image_size"):
        spdlib.export_onnx(small_model("gap", None), path)
    monkeypatch.setattr(export, "TOLERANCE", -1)
    with pytest.raises(ValueError, match="are off by"):
        spdlib.export_onnx(small_model("gap", None), path, 16)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old

import pytest
import timm
import torch

from spdlib.heads import create_head
from spdlib.model import Model, create_model


@pytest.mark.parametrize("head", ["gap", "isice", "hihca"])
def test_gradients_reach_the_backbone(head):
    model = create_model("convnext_atto", head, 7, pretrained=False, dim=8)
    logits = model(torch.randn(2, 3, 64, 64))
    logits.logsumexp(1).sum().backward()
    assert logits.shape == (2, 7)
    assert next(model.backbone.parameters()).grad.abs().sum() > 0


def test_missing_weights_stop_the_build(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", refuse)
    with pytest.raises(ConnectionError, match=r"resnet18\.tv_in1k could not be built"):
        create_model("resnet18.tv_in1k")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "resnet51"}, "unknown backbone 'resnet51'.*resnet50"),
        ({"backbone": "local-dir:x.y"}, "unknown backbone"),
        ({"backbone": "resnet50.nope"}, "nope"),
        ({"backbone": None}, "backbone must be"),
        ({"backbone": "densenet121", "head": "hihca"}, "can't stack 2 layers"),
        ({"backbone": "resnet50", "sparsty": 1}, "no option 'sparsty'"),
        ({"backbone": "resnet50", "num_classes": -1}, "num_classes must be"),
        ({"backbone": "resnet50", "pretrained": "false"}, "pretrained must be"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_downloaded(arguments, message, monkeypatch):
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        create_model(**arguments)


def test_images_of_the_wrong_shape_are_named():
    with pytest.raises(ValueError, match=r"\(batch, 3, height, width\), got \(3, 64, 64\)"):
        create_model("test_resnet", pretrained=False, dim=4)(torch.zeros(3, 64, 64))


def test_the_classifier_is_exact_under_autocast():
    model = Model(torch.nn.Identity(), create_head("isice", 8, dim=None), 3)
    x = torch.randn(2, 8, 3, 3)
    with torch.autocast("cpu"):
        logits = model(x)
    assert torch.equal(logits, model(x))


def test_timms_options_reach_it_and_no_classes_give_the_vector():
    options = {"in_chans": 1, "drop_path_rate": 0.3, "output_stride": 16}
    model = create_model("resnet18", "isqrt_cov", 0, False, dim=8, iterations=3, **options)
    images = torch.randn(2, 1, 64, 64)
    assert model.backbone(images).shape == (2, 512, 4, 4) and model(images).shape == (2, 36)
    assert max(getattr(module, "drop_prob", 0) for module in model.modules()) == pytest.approx(0.3)


def test_a_model_of_two_sources_trains_both():
    model = create_model("test_resnet", "isice", 3, False, dim=8, sources=("last", "previous"))
    model(torch.randn(2, 3, 64, 64)).logsumexp(1).sum().backward()
    assert model.head.out_features == 36 + 10
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_answers_timms_questions():
    model = create_model("vit_tiny_patch16_224", "gap", 7, pretrained=False, image_size=32).eval()
    config = timm.data.resolve_data_config(model=model)
    assert (config["mean"], config["input_size"]) == ((0.5, 0.5, 0.5), (3, 32, 32))
    images = torch.randn(2, 3, 32, 32)
    vectors = model.forward_head(model.forward_features(images), pre_logits=True)
    assert vectors.shape == (2, model.num_features) and model.num_classes == 7
    assert model.get_classifier()(vectors).equal(model(images))

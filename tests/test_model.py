import pytest
import timm
import torch

from spdlib.backbone import WEIGHT_TAGS, create_backbone, outline, weight_tag
from spdlib.heads import create_head
from spdlib.model import Model, create_model


@pytest.mark.parametrize(
    ("name", "tag", "channels", "stride"),
    [
        ("vgg16", "vgg16_bn.tv_in1k", 512, 16),
        ("vgg19", "vgg19_bn.tv_in1k", 512, 16),
        ("resnet50", "resnet50.tv_in1k", 2048, 32),
        ("resnet101", "resnet101.tv_in1k", 2048, 32),
        ("resnext50", "resnext50_32x4d.tv_in1k", 2048, 32),
        ("resnext101_32x8d", "resnext101_32x8d.tv_in1k", 2048, 32),
        ("convnext_tiny", "convnext_tiny.fb_in1k", 768, 32),
        ("convnext_base", "convnext_base.fb_in1k", 1024, 32),
        ("swin_tiny", "swin_tiny_patch4_window7_224.ms_in1k", 768, 32),
        ("swin_base", "swin_base_patch4_window7_224.ms_in1k", 1024, 32),
        ("vit_tiny_patch16_224", "vit_tiny_patch16_224.augreg_in21k_ft_in1k", 192, 16),
    ],
)
def test_tags_and_shapes(name, tag, channels, stride):
    for size in (224, 448) if "tiny" in name else (448,):
        with torch.device("meta"), torch.no_grad():
            backbone = create_backbone(name, pretrained=False, image_size=size).eval()
            features = backbone(torch.zeros(2, 3, size, size))
        assert features.shape == (2, channels, size // stride, size // stride)
    assert (backbone.tag, backbone.out_channels) == (tag, channels)


def test_every_short_name_has_published_weights():
    assert set(WEIGHT_TAGS.values()) <= set(timm.list_pretrained())


def nchw(x):
    return x.permute(0, 3, 1, 2)


# Each family: small settings, its last two blocks in timm's whole model, their output as a map.
FAMILIES = {
    "vgg11_bn": ({"mlp_ratio": 0.001}, ("features.24", "features.27"), lambda model, x: x),
    "resnet18": ({}, ("layer4.0", "layer4.1"), lambda model, x: x),
    "convnext_atto": ({}, ("stages.3.blocks.0", "stages.3.blocks.1"), lambda model, x: x),
    "swin_tiny": (
        {"embed_dim": 24, "depths": (1, 1, 1, 2)},
        ("layers.3.blocks.0", "layers.3.blocks.1"),
        lambda model, x: nchw(x),
    ),
    "test_vit": (
        {"reg_tokens": 3},
        ("blocks.4", "blocks.5"),
        lambda model, x: nchw(model.norm(x)[:, 4:].unflatten(1, (4, 4))),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_features_are_those_of_timms_own_last_blocks(name, monkeypatch):
    small, blocks, as_map = FAMILIES[name]
    real, wholes = timm.create_model, []

    def seeded(model_name, features_only=False, out_indices=None, **options):
        tag = model_name
        torch.manual_seed(0)
        wholes.append(real(tag, **options, **small).eval())
        torch.manual_seed(0)
        cut = {"features_only": True, "out_indices": out_indices} if features_only else {}
        return real(tag, **options, **small, **cut)

    outline(weight_tag(name))
    monkeypatch.setattr(timm, "create_model", seeded)
    single, stacked = (create_backbone(name, False, 64, layers).eval() for layers in (1, 2))
    images, seen = torch.randn(2, 3, 64, 64), []
    for block in blocks:
        wholes[0].get_submodule(block).register_forward_hook(lambda _, __, out: seen.append(out))
    wholes[0].forward_features(images)
    expected = [as_map(wholes[0], output) for output in seen]

    torch.testing.assert_close(single(images), expected[1])
    torch.testing.assert_close(stacked(images), torch.cat(expected, 1))
    assert stacked.out_channels == 2 * expected[1].shape[1]
    stacked(images).sum().backward()
    unused = [name for name, p in stacked.named_parameters() if p.grad is None]
    assert not unused  # DDP would refuse them


def test_normalisation_comes_from_the_weights():
    with torch.device("meta"):
        assert create_backbone("resnet18", False).mean == (0.485, 0.456, 0.406)
        assert create_backbone("vit_tiny_patch16_224", False).std == (0.5, 0.5, 0.5)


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


@pytest.mark.parametrize("name", ["resnet18", "vgg11_bn", "swin_tiny", "convnext_atto"])
def test_the_previous_stage_has_twice_the_side(name):
    with torch.device("meta"):
        backbone = create_backbone(name, False, 224, sources=("last", "previous"))
        maps = backbone(torch.zeros(1, 3, 224, 224))
        alone = create_backbone(name, False, 224)
    assert maps["previous"].shape[2] == 2 * maps["last"].shape[2]
    assert {source: x.shape[1] for source, x in maps.items()} == backbone.channels
    assert alone.state_dict().keys() == backbone.state_dict().keys()


def test_the_token_is_timms_pooled_feature():
    backbone = create_backbone("test_vit", False, 64, sources=("token",), reg_tokens=2).eval()
    whole = timm.create_model("test_vit", img_size=64, num_classes=0, reg_tokens=2).eval()
    whole.load_state_dict(backbone.body.model.state_dict())
    images = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(backbone(images)["token"].flatten(1), whole(images))
    with pytest.raises(ValueError, match=r"sources of .* are last, previous"):
        create_backbone("test_resnet", False, sources=("last", "token"))


@pytest.mark.parametrize("name", ["beit_base_patch16_224", "eva02_tiny_patch14_224", "test_vit2"])
def test_tokens_get_the_norm_that_timm_applies_after_pooling(name):
    images = 50 * torch.randn(1, 3, 224, 224)
    for late_norm in (True, False):
        backbone = create_backbone(name, False, 224, late_norm=late_norm, depth=1).eval()
        deviation = backbone(images).std(1, correction=0)
        assert bool((deviation - 1).abs().max() < 1e-2) == late_norm
        assert ("after the final norm" in backbone.cut) == late_norm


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

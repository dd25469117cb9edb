"""Backbones, checked against timm's whole models."""

import argparse
import json
import os
import socket

import pytest
import timm
import torch
from safetensors.torch import save_file

from spdlib.backbone import WEIGHT_TAGS, create_backbone, outline, rebuild_backbone, weight_tag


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


@pytest.mark.parametrize(
    ("image_size", "img_size", "sides"),
    [(None, 64, (4, 4)), (None, (32, 64), (2, 4)), (32, 64, (2, 2))],
)
def test_timms_own_img_size_holds_unless_image_size_is_given(image_size, img_size, sides):
    backbone = create_backbone("test_vit", False, image_size, img_size=img_size, depth=1)
    assert backbone(torch.zeros(1, 3, 16 * sides[0], 16 * sides[1])).shape[2:] == sides


# One model of each family and kind of attention, with whether it has a class token.
VITS = {
    "vit_tiny_patch16_224": True,
    "vit_small_patch14_reg4_dinov2": True,
    "vit_base_patch16_siglip_224": False,
    "test_vit2": False,
    "deit_tiny_distilled_patch16_224": True,
    "beit_base_patch16_224": True,
    "eva02_tiny_patch14_224": True,
    "vit_small_patch16_dinov3": True,
    "vit_pe_core_tiny_patch16_384": True,
    "naflexvit_base_patch16_gap": False,
    "vit_tiny_r_s16_p8_224": True,
    "vit_relpos_base_patch16_cls_224": True,
    "vit_relpos_small_patch16_224": False,
    "vitamin_small_224": False,
    "tnt_s_patch16_224": True,
}


def small_vit(name, sources, **options):
    """A backbone of one block, and timm's whole model with the same, well spread, weights."""
    size = 112 if "patch14" in name else 64
    backbone = create_backbone(name, False, size, 1, sources, depth=1, **options).eval()
    shape = {} if "naflex" in name else {"img_size": size}
    whole = timm.create_model(name, depth=1, **shape, **options).eval()
    for parameter in backbone.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    weights = backbone.body.model.state_dict()
    if isinstance(whole.norm, torch.nn.Identity):
        weights |= {f"fc_{key}": weights[key] for key in weights if key.startswith("norm.")}
    whole.load_state_dict(weights, strict=False)
    return backbone, whole, torch.randn(2, 3, size, size)


@pytest.mark.parametrize("name", VITS)
def test_a_vit_is_cut_where_forward_features_ends_and_is_normalised(name):
    sources = outline(weight_tag(name)).sources
    assert sources == (("last", "token") if VITS[name] else ("last",))
    backbone, whole, images = small_vit(name, sources)
    tokens, maps = whole.forward_features(images), backbone.maps(images)
    if isinstance(whole.norm, torch.nn.Identity):
        tokens = whole.fc_norm(tokens)
    torch.testing.assert_close(maps["last"].flatten(2).mT, tokens[:, whole.num_prefix_tokens :])
    if VITS[name]:
        torch.testing.assert_close(maps["token"].flatten(1), tokens[:, 0])
    maps["last"].square().sum().backward()
    assert not [name for name, p in backbone.named_parameters() if p.grad is None]


@pytest.mark.parametrize("name", ["deepseek_vit_412m", "qwen3_vit_88m", "qwen3_vit_88m_enc"])
def test_a_language_models_encoder_is_cut_at_its_patch_tokens(name):
    backbone = create_backbone(name, False, depth=1).eval()
    whole, images = timm.create_model(name, depth=1).eval(), torch.randn(1, 3, 224, 224)
    whole.load_state_dict(backbone.body.model.state_dict(), strict=False)
    torch.testing.assert_close(backbone(images), nchw(whole.forward_features(images)))


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in VITS if VITS[name] and "tnt" not in name]
    + [("vit_tiny_patch16_224", {"qk_norm": True})],
)
def test_attention_is_the_last_blocks_own(name, options):
    assert outline(weight_tag(name)).has_attention
    backbone, whole, images = small_vit(name, ("last", "attention"), **options)
    layer, seen = whole.blocks[-1].attn, []
    layer.fused_attn = False
    layer.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    whole.forward_features(images)
    expected = seen[0][:, :, 0, whole.num_prefix_tokens :].mean(1)
    maps = backbone(images)
    assert maps["attention"].shape == (2, 1, *maps["last"].shape[2:])
    assert expected.std(1).min() > 0.02 * expected.mean()
    torch.testing.assert_close(maps["attention"].flatten(1), expected, rtol=1e-4, atol=1e-7)
    maps["attention"].square().sum().backward()
    assert backbone.body.model.cls_token.grad.abs().sum() > 0


def test_attention_compiles_into_one_graph():
    backbone, _, images = small_vit("test_vit", ("last", "attention"))
    compiled = torch.compile(backbone, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(images), backbone(images))


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("test_vit2", {}), ("test_vit", {"attn_layer": "diff"})],
)
def test_attention_is_refused_where_it_would_be_wrong(name, options):
    with pytest.raises(ValueError, match=r"sources of .* are last(, \w+)?; got"):
        create_backbone(name, False, 64, sources=("last", "attention"), **options)


@pytest.mark.parametrize(
    ("name", "late_norm", "cut"),
    [
        ("test_vit2", False, "patch tokens with no final norm"),
        ("test_vit2", True, "patch tokens after the final norm"),
        ("vit_tiny_r_s16_p8_224", True, "last stage, before any final norm"),
    ],
)
def test_runs_of_earlier_formats_keep_their_cut(name, late_norm, cut):
    spec = create_backbone(name, False, 64, depth=3).spec | {"is_vit": None, "late_norm": late_norm}
    backbone = rebuild_backbone(spec, 1, ["last"]).eval()
    deviations = backbone(50 * torch.randn(1, 3, 64, 64)).std(1, correction=0)
    assert backbone.cut == cut
    assert bool((deviations - 1).abs().max() < 1e-2) == ("after the" in cut)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_a_users_weights_are_loaded_and_named(name, tmp_path):
    whole = timm.create_model(name, num_classes=7).eval()
    save_file(whole.state_dict(), tmp_path / "mine.safetensors")
    wrapped = {f"module.{key}": value for key, value in whole.state_dict().items()}
    torch.save({"state_dict": wrapped, "args": argparse.Namespace()}, tmp_path / "mine.pth")
    ours = create_backbone(name, weights=tmp_path / "mine.safetensors").eval()
    assert ours.tag == f"{name}, weights from mine.safetensors"
    images = torch.randn(1, 3, 160, 160)
    norm = name == "test_vit"
    (expected,) = whole.forward_intermediates(images, 1, norm=norm, intermediates_only=True)
    torch.testing.assert_close(ours(images), expected)

    overlay = {"file": tmp_path / "mine.pth", "mean": (0.1, 0.2, 0.3), "std": (1, 2, 3)}
    other = create_backbone(name, pretrained_cfg_overlay=overlay)
    assert (other.mean, other.std) == (overlay["mean"], overlay["std"]) and "mine.pth" in other.tag
    assert other.weights_hash() == ours.weights_hash()
    next(other.parameters()).data.view(-1)[0] += 1
    assert other.weights_hash() != ours.weights_hash()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_wrong_weights_are_refused_and_never_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = timm.create_model("test_resnet").state_dict()
    torch.save({f"encoder.{key}": value for key, value in weights.items()}, "prefixed.pt")
    torch.save(weights | {"conv1.0.weight": torch.zeros(1)}, "other.pt")
    torch.save(Trap(), "trap.pt")
    cases = {"prefixed": "lacks .* begin with encoder", "other": "size mismatch", "trap": "be read"}
    for name, message in cases.items():
        with pytest.raises(ValueError, match=message):
            create_backbone("test_resnet", weights=f"{name}.pt")
    assert not (tmp_path / "executed").exists()
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        create_backbone("test_resnet", weights="absent.pt")
    with pytest.raises(ValueError, match="pretrained is False"):
        create_backbone("test_resnet", False, weights="other.pt")


def test_a_hub_model_is_built_again_without_the_hub(tmp_path, monkeypatch):
    whole = timm.create_model("test_vit", depth=2, reg_tokens=1, num_classes=0).eval()
    config = {
        "architecture": "test_vit",
        "num_classes": 0,
        "model_args": {"depth": 2, "reg_tokens": 1},
        "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "input_size": [3, 160, 160]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(whole.state_dict(), tmp_path / "model.safetensors")
    with monkeypatch.context() as hub:
        hub.setattr(
            timm.models._hub, "hf_hub_download", lambda *a, **k: download(tmp_path, *a, **k)
        )
        ours = create_backbone("hf-hub:lab/slides", sources=["token"]).eval()
    monkeypatch.delattr(socket, "socket")
    again = rebuild_backbone(json.loads(json.dumps(ours.spec)), 1, ["token"]).eval()
    again.load_state_dict(ours.state_dict())
    images = torch.randn(1, 3, 160, 160)
    torch.testing.assert_close(again(images)["token"].flatten(1), whole(images))
    assert (again.tag, again.mean) == ("hf-hub:lab/slides", (0.1, 0.2, 0.3))


def download(folder, repo_id, filename, **_):
    assert repo_id == "lab/slides"
    return str(folder / filename)

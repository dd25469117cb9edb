"""Probe runs, runs with several sources, and runs that start from another."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import pixels, result_of, tiny_config, weights_of, write_images

import spdlib
from spdlib.datasets import load_dataset
from spdlib.probe import held_out
from spdlib.report.heat_maps import heat_map
from spdlib.store import read_predictions, read_spec
from spdlib.training import Run, RunConfig, run_id, train

OWN = f"{Path(__file__).parents[1] / 'examples/my_head.py'}:MyHead"
VIT = {"backbone": "test_vit", "image_size": 64}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"), train=8)


@pytest.fixture(scope="module")
def probe(images, tmp_path_factory):
    """The runs share a folder, and so their features."""
    settings = {"fit": "probe", "image_size": 128, "runs_dir": tmp_path_factory.mktemp("runs")}
    return lambda **changes: tiny_config(images, **settings | changes)


def assert_the_saved_model_is_the_solvers(config, tolerance=0.02):
    folder, dataset = train(config), config.load_dataset()
    model, stored = spdlib.load_model(folder, config.head), read_predictions(folder)
    paths = [dataset.root / path for path in dataset.test.paths]
    ours = spdlib.predict(model, paths).probabilities.gather(1, torch.tensor(stored["top_classes"]))
    torch.testing.assert_close(
        ours, torch.tensor(stored["top_probabilities"]), rtol=0, atol=tolerance
    )
    assert ours[:, 0].min() > 0.35
    return folder, model


@pytest.mark.parametrize("head", [*spdlib.list_heads(), OWN], ids=lambda head: Path(head).name)
def test_every_head_is_probed(probe, head):
    config = probe(head=head, **VIT if head == "hihca" else {})  # which stacks two blocks
    folder, _ = assert_the_saved_model_is_the_solvers(config, tolerance=0.05)
    assert result_of(folder)["top1"] > 50


@pytest.mark.parametrize(
    ("settings", "sources"),
    [
        ({"sources": "previous, last"}, ["last", "previous"]),
        (VIT | {"head": "gap"}, ["last", "token"]),
        ({"sources": "previous,last", "dim": 3, "head": "bcnn"}, ["last", "previous"]),
        (VIT | {"sources": "token"}, ["token"]),
        (VIT | {"weighting": "attention,centre"}, ["last", "token"]),
        ({"weighting": "centre", "sources": "last,previous"}, ["last", "previous"]),
        (VIT | {"weighting": "attention", "fit": "gradient", "epochs": 6}, ["last"]),
        (
            VIT | {"sources": "last,token", "fit": "gradient", "freeze_backbone": True},
            ["last", "token"],
        ),
    ],
)
def test_a_run_reads_its_sources(probe, settings, sources):
    config = probe(**settings)
    folder, model = assert_the_saved_model_is_the_solvers(config)
    assert read_spec(folder)["sources"] == list(model.head.branches) == sources
    path = config.data_root / "val/a_red/0.png"
    logits = model.classifier(spdlib.embed(model, path))
    torch.testing.assert_close(logits.softmax(1), spdlib.predict(model, path).probabilities)
    heat, predicted = heat_map(model, model.preprocess(path), 0)
    assert predicted == logits.argmax() and bool(heat.abs().max() > 1e-4) == ("last" in sources)


def test_a_probe_of_two_stages_exports_to_onnx(probe, tmp_path):
    model = spdlib.load_model(train(probe(head="isqrt_cov", sources="last,previous")))
    assert spdlib.export_onnx(model, tmp_path / "model.onnx").stat().st_size > 10_000


def test_past_the_kernels_size_the_run_is_an_ordinary_one(probe, monkeypatch):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 12)
    folder, _ = assert_the_saved_model_is_the_solvers(probe(head="bcnn", dim=6))
    assert result_of(folder)["top1"] > 80


def test_only_what_changes_a_probe_changes_its_id(probe):
    def identify(**changes):
        return run_id(probe(pretrained=True, **changes))

    assert identify() == identify(epochs=7, learning_rate=0.1, seed=3, freeze_backbone=True)
    assert len({identify(), identify(penalty=1), identify(sources="last,previous")}) == 3
    assert identify(head="cbp") != identify(head="cbp", seed=1)
    assert probe(pretrained=True, seed=3).ignored() == ["batch_size", "epochs", "seed"]
    assert probe(fit="gradient", penalty=1).ignored() == ["penalty"]


def test_the_test_images_have_no_say_in_the_model(probe, images, tmp_path):
    other = shutil.copytree(images, tmp_path / "other")
    shutil.rmtree(other / "val")
    shutil.move(write_images(tmp_path / "new", 0, 2, seed=5) / "val", other)
    first, second = (weights_of(train(probe(data_root=root))) for root in (images, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_validation_split_chooses_and_calibrates(probe, images, tmp_path, monkeypatch):
    monkeypatch.setattr("spdlib.probe.classifier.ENOUGH_TO_JUDGE", 9)
    root = shutil.copytree(images, tmp_path / "three")
    shutil.move(write_images(tmp_path / "new", 0, 2, seed=5) / "val", root / "test")
    right = result_of(train(probe(data_root=root)))
    (root / "val/a_red").rename(root / "val/x")
    (root / "val/b_green").rename(root / "val/a_red")
    (root / "val/x").rename(root / "val/b_green")
    swapped = result_of(train(probe(data_root=root)))
    assert right["held_out_loss"] < 0.2 and swapped["held_out_loss"] > 0.5


def test_gradient_steps_begin_at_the_finished_run(probe, tmp_path):
    start = train(probe(head="isqrt_cov", sources="last,previous"))
    config = RunConfig(start_from=start, epochs=1, learning_rate=1e-7, runs_dir=tmp_path)
    folder = train(config)
    before, after = weights_of(start), weights_of(folder)
    torch.testing.assert_close(after, before, rtol=0, atol=1e-6)
    assert not after["backbone.body.conv1.0.weight"].equal(before["backbone.body.conv1.0.weight"])
    assert result_of(folder)["top1"] == result_of(start)["top1"]
    dataset = config.load_dataset()
    inputs = pixels(dataset, dataset.test, read_spec(folder))
    torch.testing.assert_close(
        *(spdlib.load_model(f)(inputs) for f in (start, folder)), rtol=0, atol=0.05
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_fraction": 0.25}, "may have seen the images that would be scored"),
        ({"backbone": "resnet18"}, "backbone is 'resnet18.a1_in1k', but 'test_resnet"),
        ({"dataset": "demo"}, "may have seen the images"),
        ({"head": "gap"}, "head is 'gap', but 'isice' in start_from"),
        ({"fit": "probe"}, "a probe has no starting point"),
        ({"start_from": "nowhere"}, "not a finished run"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(probe, changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(RunConfig(**{"start_from": train(probe()), "runs_dir": tmp_path} | changes))


def test_a_start_finds_its_images_where_they_have_moved(probe, images, tmp_path):
    start, moved = train(probe(val_fraction=0.25)), shutil.copytree(images, tmp_path / "moved")
    run = Run(RunConfig(start_from=start, data_root=moved, epochs=1, runs_dir=tmp_path))
    assert result_of(run.fit())["files"] == result_of(start)["files"]
    assert run.cache.backbone.weights_hash() == result_of(start)["backbone"]["weights_hash"]


def test_a_run_is_not_silently_given_another_head(probe, tmp_path):
    with pytest.raises(ValueError, match="own head 'bcnn'"):
        spdlib.load_model(train(probe(head="bcnn")), head="isice")
    file = Path(shutil.copy(OWN.rpartition(":")[0], tmp_path))
    folder = train(probe(head=f"{file}:MyHead"))
    file.write_text(file.read_text() + "EDITED = True\n")
    with pytest.warns(UserWarning, match="predictions may be wrong"):
        spdlib.load_model(folder, head=f"{file}:MyHead")


def test_a_class_token_alone_can_be_fine_tuned(probe, tmp_path):
    start = train(probe(sources="token", **VIT))
    folder = train(RunConfig(start_from=start, epochs=1, runs_dir=tmp_path))
    assert result_of(folder)["top1"] == result_of(start)["top1"] > 80


def test_a_start_never_names_code(probe):
    with pytest.raises(ValueError, match="if you trust its code"):
        RunConfig(start_from=train(probe(head=OWN))).resolved()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_size": 32}, "1 position.*image_size=128"),
        ({"image_size": 32, "fit": "gradient"}, "1 position.*image_size=128"),
        ({"dim": 1}, "dim must be at least 2"),
        ({"sources": "last,token"}, "no source 'token'"),
        ({"weighting": "attention"}, "no source 'attention'"),
        ({"weighting": "centre", "head": OWN}, "can't weigh positions"),
        ({"head_options": {"iterations": 1001}}, "past the limit of 1,000"),
        ({"head": "cbp", "head_options": {"size": 10**8}}, "past the limit"),
    ],
)
def test_what_cannot_work_is_refused_before_the_features(probe, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(probe(runs_dir=tmp_path, **changes))
    assert not list(tmp_path.rglob("*.float16"))


def test_renaming_a_class_or_adding_an_image_reuses_the_features(probe, images, tmp_path):
    root, runs = shutil.copytree(images, tmp_path / "images"), tmp_path / "runs"

    def stored_bytes():
        train(probe(data_root=root, runs_dir=runs))
        return sum(file.stat().st_size for file in runs.rglob("*.float16"))

    first = stored_bytes()
    for split in ("train", "val"):
        (root / split / "a_red").rename(root / split / "red")
    assert stored_bytes() == first
    shutil.copy(
        write_images(tmp_path / "new", 1, 0, seed=5) / "train/a_red/0.png",
        root / "train/red/new.png",
    )
    assert stored_bytes() == first // 33 * 34


def test_images_of_a_huge_dataset_with_one_name_and_size_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("spdlib.datasets.index.MOST_READ", 2)
    for path in list(write_images(tmp_path).rglob("*.png")):
        path.write_bytes(path.read_bytes().ljust(20_000, b"\0"))
    dataset = load_dataset("mit", tmp_path)
    assert dataset.is_huge and len(set(dataset.image_hashes(dataset.images))) == 21


def test_the_bit_depth_of_the_training_images_is_kept_for_predict(probe, images, tmp_path):
    root = shutil.copytree(images, tmp_path / "deep")
    for path in root.rglob("*.png"):
        red = np.asarray(Image.open(path))[..., 0].astype(np.uint16)
        Image.fromarray(red * 16).save(path)
    _, model = assert_the_saved_model_is_the_solvers(probe(data_root=root))
    assert model.spec["decoding"] == {"integer": [0, 4095]}
    Image.fromarray(red // 2).save(tmp_path / "shallow.png")
    of_8_bits = spdlib.load_model(train(probe()))
    for trained in (model, of_8_bits):
        with pytest.raises(ValueError, match=r"shallow\.png: .* lower bit depth"):
            spdlib.predict(trained, tmp_path / "shallow.png")

    Image.fromarray(np.sort(red) // 3).save(root / "train/a_red/empty_field.png")
    with pytest.warns(UserWarning, match=r"bit depths may be mixed.*empty_field\.png"):
        used_to_faint_ones = spdlib.load_model(train(probe(data_root=root)))
    with pytest.warns(UserWarning, match=r"bit depths may be mixed.*shallow\.png"):
        spdlib.predict(used_to_faint_ones, tmp_path / "shallow.png")


def test_the_disk_check_credits_only_this_datasets_features(probe, tmp_path, monkeypatch):
    runs, other = tmp_path / "runs", write_images(tmp_path / "other", train=8, seed=7)
    train(probe(runs_dir=runs))
    size = sum(file.stat().st_size for file in runs.rglob("*.float16"))
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", 12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
    train(probe(runs_dir=runs, head="bcnn"))
    with pytest.raises(OSError, match="the features and vectors need"):
        train(probe(runs_dir=runs, head="bcnn", data_root=other))


def test_writing_over_one_run_leaves_the_others(probe, tmp_path):
    first, second = (train(probe(head=head, runs_dir=tmp_path)) for head in ("gap", "bcnn"))
    before = (second / "backbone.safetensors").read_bytes()
    try:
        (first / "backbone.safetensors").write_bytes(b"another run's")
    except PermissionError:
        assert (first / "backbone.safetensors").samefile(second / "backbone.safetensors")
    assert (second / "backbone.safetensors").read_bytes() == before


@pytest.mark.gpu
@pytest.mark.parametrize("sample_size", [2000, 12])
@pytest.mark.parametrize("head", ["gap", "isice", "netvlad"])
def test_a_probe_on_a_gpu_gives_a_model_for_the_cpu(
    probe, head, sample_size, tmp_path, monkeypatch
):
    monkeypatch.setattr(held_out, "SAMPLE_SIZE", sample_size)
    config = probe(head=head, sources="last,previous", device="cuda", amp=True, runs_dir=tmp_path)
    assert result_of(assert_the_saved_model_is_the_solvers(config, 0.05)[0])["top1"] > 80

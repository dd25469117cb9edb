import copy
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import jupytext
import papermill
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_runs import pixels, result_of, tiny_config, weights_of, write_images
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_pre_hook
from tqdm import tqdm

from spdlib import load_model
from spdlib.heads import create_head
from spdlib.images.views import Preprocessing
from spdlib.model import Model, create_model
from spdlib.store import read_spec
from spdlib.training import Run, RunConfig, train
from spdlib.training.batches import Feed, Images, epoch_steps
from spdlib.training.loop import Trainer
from spdlib.training.machine import Machine, set_up

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "06_train.ipynb"
OWN_HEADS = """
import torch
from spdlib import reference

class Literal(torch.nn.Module):
    def __init__(self, channels, step_size: float = 1.0):
        super().__init__()
        self.out_features, self.step_size = channels * (channels + 1) // 2, step_size

    def forward(self, x):
        return reference.isice(x.flatten(2), step_size=self.step_size)

class Gram(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.out_features = channels**2

    def forward(self, x):
        return (x.flatten(2) @ x.flatten(2).mT).flatten(1)

class Failing(torch.nn.Module):
    def __init__(self, channels, eigh: bool = False):
        super().__init__()
        self.out_features, self.eigh, self.steps = channels, eigh, 0

    def forward(self, x):
        self.steps += self.training
        x = x.flatten(2) * (torch.nan if self.steps == 5 else 1)
        return torch.linalg.eigvalsh(x @ x.mT) if self.eigh else x.mean(2)
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def tiny(images, tmp_path):
    return lambda **changes: tiny_config(images, tmp_path / "runs", **changes)


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN_HEADS)
    return lambda name: f"{tmp_path / 'own.py'}:{name}"


def make_trainer(config):
    machine, dataset = set_up(config), config.load_dataset()
    model = create_model(config.backbone, config.head, 3, False, dim=8, **config.head_options)
    spec = {"dataset": "folder", "image_size": 64, "mean": [0.5] * 3, "std": [0.25] * 3}
    preprocessing = Preprocessing(spec | {"min_side": None, "decoding": None})
    feeds = [
        Feed(Images(dataset.root, split, preprocessing, view), machine)
        for split, view in ((dataset.train, preprocessing.view(train=True)), (dataset.test, None))
    ]
    return Trainer(model, config, machine, *feeds, torch.ones(len(dataset.test), dtype=torch.bool))


@given(st.integers(8, 99), st.integers(0, 30), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_uses_each_image_once_and_no_pass_has_one(size, spare, processes, passes):
    batch_size = 2 * processes * passes + spare
    steps = epoch_steps(size, batch_size, 0, 1, processes, passes)
    pieces = [piece for step in steps for piece in step]
    assert sorted(index for piece in pieces for index, _ in piece) == list(range(size))
    assert min(map(len, pieces)) >= 2
    assert all(len(step) % processes == 0 for step in steps)
    assert all(sum(map(len, step)) == batch_size for step in steps[:-1])
    assert steps != epoch_steps(size, batch_size, 0, 2, processes, passes)


def test_a_last_batch_of_one_image_does_not_break_batch_norm(tiny):
    # At 32 pixels the last map has one position, and 12 images leave one over.
    assert result_of(train(tiny(head="gap", image_size=32, batch_size=11)))["n_train"] == 12


def test_the_loop_is_plain_adamw_with_the_recipes_groups(tiny):
    options = {"modulate": "both", "beta": 0.5}
    config = tiny(
        head_options=options,
        learning_rate=1e-3,
        classifier_factor=5,
        weight_decay=9,
        classifier_weight_decay=0,
        milestones=[1],
    )
    trainer = make_trainer(config)
    model = copy.deepcopy(trainer.model)
    groups = [
        {"params": [*model.backbone.parameters(), *model.head.parameters()], "weight_decay": 9},
        {"params": model.classifier.parameters(), "weight_decay": 0, "lr": 5e-3},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
    for epoch in (1, 2):
        losses = []
        for inputs, labels in trainer.train([step[0] for step in trainer.steps(epoch)]):
            losses.append(cross_entropy(model(inputs), labels) + model.head.penalty)
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        schedule.step()
        ours, _ = trainer.train_epoch(epoch, tqdm(disable=True))
        assert ours == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), atol=2e-3, rtol=0)


def test_a_compiled_model_under_autocast_has_the_eager_gradients(tiny, own, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    features, labels, gradients = torch.rand(4, 8, 4, 4), torch.tensor([0, 1, 2, 0]), []
    for compile in (False, True):
        torch.manual_seed(0)
        config = tiny(compile=compile)
        model = Model(torch.nn.Identity(), create_head(own("Gram"), 8, None), 3)
        trainer = Trainer(model, config, Machine(torch.device("cpu"), torch.bfloat16), *[None] * 3)
        inputs = features.clone().requires_grad_()
        trainer._loss(inputs, labels).backward()
        gradients.append(inputs.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_stored_model_gives_the_stored_scores(tiny, frozen):
    config = tiny(freeze_backbone=frozen, epochs=12, head="gap", learning_rate=1e-2)
    folder = train(config)
    result, model, dataset = result_of(folder), load_model(folder), config.load_dataset()
    inputs, labels = (
        pixels(dataset, dataset.test, read_spec(folder)),
        torch.tensor(dataset.test.labels),
    )
    stored = load_file(folder / "predictions.safetensors")
    with torch.no_grad():
        logits, mirrored = model(inputs), model(inputs.flip(-1))
    expected = logits.softmax(1).gather(1, stored["top_classes"])
    torch.testing.assert_close(stored["top_probabilities"], expected, atol=3e-3, rtol=0)
    for key, scores in {"top1": logits, "top1_flip": logits + mirrored}.items():
        assert result[key] == pytest.approx(100 * (scores.argmax(1) == labels).float().mean())
    assert result["top1"] == result["history"][-1]["top1"] > 80
    loss = cross_entropy(logits, labels).item()
    assert result["history"][-1]["test_loss"] == pytest.approx(loss, rel=0.02)
    assert (result["n_train"], result["n_test"], result["n_classes"]) == (12, 9, 3)
    assert RunConfig(**result["config"]) == config.resolved()


def test_the_best_epoch_on_test_is_kept_apart_from_the_last(tiny):
    settings = {"head": "gap", "learning_rate": 1e-2, "freeze_backbone": True, "milestones": []}
    first = result_of(train(tiny(epochs=10, **settings)))
    steps = []

    def wreck(optimizer, *_):
        steps.append(None)
        if len(steps) == 33:
            for parameter in optimizer.param_groups[1]["params"]:
                parameter.data.neg_()

    with register_optimizer_step_pre_hook(wreck):
        folder = train(tiny(epochs=11, **settings))
    result = result_of(folder)
    assert result["top1"] < 30 < 60 < result["top1_best_on_test"] == first["top1_best_on_test"]
    assert result["top1_flip"] < 30 < result["top1_best_on_test_flip"]
    assert result["best_epoch"] == first["best_epoch"]
    dataset = tiny().load_dataset()
    guesses = load_model(folder)(pixels(dataset, dataset.test, read_spec(folder))).argmax(1)
    assert (guesses == torch.tensor(dataset.test.labels)).float().mean() < 0.3


def test_fast_isice_follows_the_literal_formulas_loss_curve(tiny, own):
    def curve(head, **options):
        config = tiny(head=head, head_options=options, epochs=4, learning_rate=1e-3, image_size=128)
        return [epoch["train_loss"] for epoch in result_of(train(config))["history"]]

    literal = curve(own("Literal"))
    assert curve("isice") == pytest.approx(literal, rel=2e-3)
    assert curve("isqrt_cov") != pytest.approx(literal, rel=2e-2)


@pytest.mark.parametrize("eigh", [False, True])
def test_a_loss_that_is_not_finite_names_its_step(tiny, own, eigh):
    config = tiny(head=own("Failing"), head_options={"eigh": eigh})
    with pytest.raises(FloatingPointError, match="step 2 of epoch 2"):
        train(config)
    assert not list(config.runs_dir.rglob("result.json"))


def test_bad_data_and_batches_stop_before_training(tiny, images, tmp_path):
    with pytest.raises(ValueError, match="batch_size 4 is too small for 3 accumulation_steps"):
        train(tiny(accumulation_steps=3))
    with pytest.raises(ValueError, match="cuda:99"):
        train(tiny(device="cuda:99"))
    root = shutil.copytree(images, tmp_path / "broken")
    (root / "val" / "a_red" / "0.png").write_text("no image")
    for frozen in (False, True):
        with pytest.raises(ValueError, match=r"can't be used yet(.|\n)*0\.png"):
            train(tiny(data_root=root, freeze_backbone=frozen))


def test_cached_features_are_the_backbones_and_are_computed_once(tiny):
    first = train(tiny(freeze_backbone=True))
    backbone, shards = load_model(first).backbone, set(first.parent.rglob("*.float16"))
    run = Run(tiny(freeze_backbone=True, head="gap", val_fraction=0.25))
    dataset = run.dataset
    run.features(dataset.train)
    assert set(first.parent.rglob("*.float16")) == shards
    held_out = run.features(dataset.test, mirror=True)
    inputs = pixels(dataset, dataset.test, run.spec)
    for draw, view in enumerate([inputs, inputs.flip(-1)]):
        stored = torch.stack([held_out[index, draw][0] for index in range(3)]).permute(0, 3, 1, 2)
        torch.testing.assert_close(stored.float(), backbone(view), atol=1e-4, rtol=2e-3)

    shard = next(run.cache.view_folder().rglob("*.float16"))
    os.truncate(shard, 100)
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        train(tiny(freeze_backbone=True, epochs=1))


def test_a_frozen_backbone_without_the_cache_stays_as_it_was(tiny):
    cached = weights_of(train(tiny(freeze_backbone=True, epochs=1)))
    direct = weights_of(train(tiny(freeze_backbone=True, augmentation="AugMix")))
    assert all(direct[name].equal(cached[name]) for name in cached if name.startswith("backbone."))


def test_a_run_folder_stands_alone_and_is_never_executed(tiny, own, tmp_path):
    config = tiny(head=own("Literal"), freeze_backbone=True, epochs=1)
    folder = Path(shutil.copytree(train(config), tmp_path / "copy"))
    shutil.rmtree(config.runs_dir)
    assert not load_model(folder, head=own("Literal")).training

    spec, path = read_spec(folder), folder / "model.json"
    (folder / "trap.py").write_text("raise SystemExit('executed')")
    for change, message in [
        ({"head": f"{folder / 'trap.py'}:Head"}, "if you trust its code"),
        ({"head": "isice", "architecture": f"local-dir:{folder}/."}, "unknown backbone"),
        ({"format_version": 4}, "format 4.*upgrade spdlib"),
    ]:
        path.write_text(json.dumps(spec | change))
        with pytest.raises(ValueError, match=message):
            load_model(folder)
    path.write_text(json.dumps(spec))
    os.truncate(folder / "head.safetensors", 50)
    with pytest.raises(ValueError, match=r"head\.safetensors is damaged"):
        load_model(folder, head=own("Literal"))


def test_the_notebooks_parameters_are_the_configs():
    cells = jupytext.read(NOTEBOOK.with_suffix(".py")).cells
    defaults = {}
    exec(next(c.source for c in cells if "parameters" in c.metadata.get("tags", [])), {}, defaults)
    assert defaults == RunConfig().model_dump(mode="json")


def test_the_notebook_trains_through_papermill(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    typed = {"head_options": '{"iterations": 1}', "freeze_backbone": "true", "amp": "false"}
    parameters = tiny().model_dump(mode="json") | typed
    executed = papermill.execute_notebook(NOTEBOOK, None, parameters, progress_bar=False)
    (path,) = (tmp_path / "runs").glob("*/result.json")
    config = result_of(path.parent)["config"]
    assert (config["head_options"]["iterations"], config["amp"]) == (1, False)
    assert "image/png" in executed.cells[-3].outputs[-1].data
    returned = executed.cells[-1].outputs[0].data["application/json"]
    assert (returned["run"], returned["top1"]) == (str(path.parent), result_of(path.parent)["top1"])


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"compile": True}, {"freeze_backbone": True}])
def test_mixed_precision_learns_on_a_gpu(tiny, settings):
    config = tiny(device="cuda", workers=2, amp=True, epochs=12, learning_rate=3e-3, **settings)
    result = result_of(train(config))
    assert result["precision"] != "float32"
    assert result["train_loss"] < 0.8 * result["history"][0]["train_loss"]


@pytest.mark.gpu
def test_a_step_on_a_gpu_never_waits_for_it(tiny):
    trainer = make_trainer(tiny(device="cuda", workers=2, batch_size=2))
    trainer.train_epoch(1, tqdm(disable=True))
    modes = iter(["error"] * 4 + ["default"] * 2)  # only the last of six steps reads the losses
    try:
        with register_optimizer_step_pre_hook(
            lambda *_: torch.cuda.set_sync_debug_mode(next(modes))
        ):
            trainer.train_epoch(2, tqdm(disable=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert next(modes, None) is None

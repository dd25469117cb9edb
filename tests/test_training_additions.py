"""What a run may add to the papers' recipe, and a GPU that can't be used."""

import pytest
import torch
from tiny_runs import result_of, tiny_config, weights_of, write_images

from spdlib.inference.device import choose_device
from spdlib.training import Run, RunConfig, run_id, train
from spdlib.training.loop import learning_rates
from spdlib.training.progress import read_progress, write_progress


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("additions")
    images = write_images(folder / "images")
    return lambda **changes: tiny_config(images, folder / "runs", **{"head": "gap"} | changes)


def test_the_rates_are_those_of_torchs_schedulers():
    config = RunConfig(epochs=5, warmup_epochs=2, schedule="cosine", learning_rate=0.1)
    rates = [rate for epoch in range(1, 6) for rate in learning_rates(config, epoch, 3)]
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), []
    for _ in range(9):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert rates == pytest.approx([0.1 * step / 6 for step in range(1, 7)] + expected)
    assert learning_rates(RunConfig(learning_rate=1), 16, 2) == [0.1, 0.1]


@pytest.mark.parametrize(
    "addition",
    [
        {"schedule": "cosine"},
        {"warmup_epochs": 1},
        {"flip": True},
        {"flip": True, "freeze_backbone": True},
        {"label_smoothing": 0.1},
        {"augmentation": "TrivialAugmentWide"},
        {"augmentation": "AugMix", "freeze_backbone": True},
        {"drop_path_rate": 0.5},
        {"zero_init_last": False},
    ],
    ids=str,
)
def test_each_addition_changes_the_id_and_the_weights(config, addition):
    plain = train(config(freeze_backbone=addition.get("freeze_backbone", False)))
    added = train(config(**addition))
    assert added != plain
    weights = [weights_of(folder)["classifier.weight"] for folder in (plain, added)]
    assert (weights[0] - weights[1]).abs().max() > 1e-3


def test_an_addition_without_effect_keeps_the_id(config):
    for base, idle in [
        ({"pretrained": True}, {"zero_init_last": False, "tensorboard": True}),
        ({"freeze_backbone": True}, {"zero_init_last": False, "drop_path_rate": 0.1}),
        ({"fit": "probe"}, {"schedule": "cosine", "augmentation": "AugMix"}),
    ]:
        assert run_id(config(**base)) == run_id(config(**base, **idle))


@pytest.mark.parametrize(
    "wrong",
    [{"warmup_epochs": 3}, {"schedule": "cosine", "milestones": [1]}, {"label_smoothing": 1}],
)
def test_a_wrong_addition_is_named(config, wrong):
    with pytest.raises(ValueError, match=list(wrong)[-1]):
        config(**wrong)


def test_from_scratch_the_blocks_can_start_as_torchvisions_do(config):
    backbone = Run(config(zero_init_last=False)).cache.backbone
    norms = [m for m in backbone.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert all(norm.weight.eq(1).all() for norm in norms)


def test_tensorboard_has_the_curves(config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = train(config(tensorboard=True, seed=5))
    points = EventAccumulator(str(folder / "curves")).Reload().Scalars("train_loss")
    assert [point.step for point in points] == [1, 2]
    losses = [epoch["train_loss"] for epoch in result_of(folder)["history"]]
    assert [point.value for point in points] == pytest.approx(losses)
    assert read_progress(folder) == ""


def test_progress_has_the_epoch_the_accuracy_and_the_time_left(tmp_path):
    history = [{"train_seconds": s, "test_seconds": 10, "top1": 61.25 + s} for s in (500, 50, 20)]
    write_progress(tmp_path, history, 100)
    assert read_progress(tmp_path) == "epoch 3/100, top-1 81.2, 1:37:00 left"


@pytest.mark.parametrize("visible", ["0", "GPU-ab,GPU-cd"])
def test_a_run_that_cant_use_its_gpu_stops(visible, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(ValueError, match="cu126"):
        choose_device("auto")
    assert choose_device("cpu").type == "cpu"
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert choose_device("auto").type == "cpu"

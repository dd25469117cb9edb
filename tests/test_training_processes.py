"""Runs that are killed, starved of disk, contended for, or spread over processes."""

import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tiny_runs import exit_code, pixels, result_of, start, tiny_config, weights_of, write_images
from torch.optim.optimizer import register_optimizer_step_pre_hook

from spdlib import load_model
from spdlib.store import read_spec
from spdlib.training import run_id, train


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


def train_until(config, fatal):
    """Die by SIGKILL at the `fatal`-th event: a step, or a file just before it takes its name."""
    events = itertools.count(1)

    def event(*_):
        if next(events) == fatal:
            os.killpg(0, signal.SIGKILL)

    register_optimizer_step_pre_hook(event)
    os.fsync = event
    train(config)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_killed_again_and_again_ends_with_the_same_weights(images, tmp_path, frozen):
    settings = {"head": "mpn_cov", "head_options": {"redro": 2}, "freeze_backbone": frozen}
    settings |= {"epochs": 3, "milestones": [2]}
    unbroken = tiny_config(images, tmp_path / "unbroken", **settings)
    assert exit_code(start(train, unbroken)) == 0
    for fatal in itertools.count(1):
        config = tiny_config(images, tmp_path / "killed", workers=fatal % 3, **settings)
        if (code := exit_code(start(train_until, config, fatal))) != -signal.SIGKILL:
            break
    assert (code, fatal > 6) == (0, True)
    ours, theirs = train(config), train(unbroken)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), atol=0, rtol=0)
    for key in ("train_loss", "top1", "best_epoch", "top1_best_on_test_flip"):
        assert result_of(ours)[key] == result_of(theirs)[key]
    assert not list(config.runs_dir.rglob("*.partial")) + list(ours.glob("checkpoint*"))


def test_a_damaged_checkpoint_is_named_and_kept(images, tmp_path):
    config = tiny_config(images, tmp_path)
    exit_code(start(train_until, config, 5))
    path = tmp_path / run_id(config) / "checkpoint.pt"
    whole = path.read_bytes()
    weights = torch.load(path, weights_only=True)["model"]["classifier.weight"]
    middle = whole.index(weights.numpy().tobytes())
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (b"", whole[:middle], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
            train(config)
        assert path.read_bytes() == content


def train_without_space(config, name):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(OSError, match=f"can't write .*{name}: File too large"):
        train(config)


def test_a_failed_write_is_named_and_loses_nothing(images, tmp_path):
    train(tiny_config(images, tmp_path, seed=1))
    longer = tiny_config(images, tmp_path, epochs=3)
    exit_code(start(train_until, longer, 5))

    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("*/[!.]*")}

    before = contents()
    single = tiny_config(images, tmp_path, epochs=1)
    assert exit_code(start(train_without_space, longer, "checkpoint.pt")) == 0
    assert exit_code(start(train_without_space, single, "backbone.safetensors")) == 0
    assert contents() == before
    assert len(result_of(train(longer))["history"]) == 3


def train_and_log(config, log):
    with log.open("a", buffering=1) as file:
        register_optimizer_step_pre_hook(lambda *_: print(config.head, file=file))
        train(config)


def test_workers_share_the_cache_and_never_the_run(images, tmp_path):
    heads, log = ["gap", "gap", "isice"], tmp_path / "steps"
    configs = [tiny_config(images, tmp_path, head=head, freeze_backbone=True) for head in heads]
    children = [start(train_and_log, config, log) for config in configs]
    assert [exit_code(child) for child in children] == [0, 0, 0]
    assert sorted(log.read_text().split()) == ["gap"] * 6 + ["isice"] * 6


def save_gradients(config, rank, processes):
    if processes > 1:
        store = dist.FileStore(str(config.runs_dir) + ".store", processes)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=processes)
    steps = []

    def record(optimizer, *_):
        groups = optimizer.param_groups
        steps.append(torch.cat([p.grad.flatten() for group in groups for p in group["params"]]))

    register_optimizer_step_pre_hook(record)
    train(config)
    torch.save(steps, f"{config.runs_dir}.{rank}")


def train_as_one_of_two(config, rank):
    store = dist.FileStore(str(config.runs_dir) + ".store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    train(config)


def test_processes_train_a_backbone_whose_cut_leaves_weights_unused(images, tmp_path):
    config = tiny_config(images, tmp_path / "runs", backbone="pit_ti_224", head="gap", epochs=1)
    children = [start(train_as_one_of_two, config, rank) for rank in range(2)]
    assert not any(map(exit_code, children))
    assert result_of(train(config))["processes"] == 2


def test_processes_and_accumulation_leave_the_gradients_unchanged(images, tmp_path):
    def gradients(processes, passes):
        # Batches of 7 and 5 are cut unevenly. The tiny rate keeps the weights equal.
        config = tiny_config(
            images,
            tmp_path / f"{processes}x{passes}",
            batch_size=7,
            accumulation_steps=passes,
            freeze_batch_norm=True,
            learning_rate=1e-12,
            epochs=1,
            head="gap",
        )
        children = [start(save_gradients, config, rank, processes) for rank in range(processes)]
        assert not any(map(exit_code, children))
        return [torch.load(f"{config.runs_dir}.{rank}") for rank in range(processes)]

    (expected,) = gradients(1, 1)
    assert len(expected) == 2
    for steps in gradients(1, 3) + gradients(2, 1):
        torch.testing.assert_close(steps, expected, atol=1e-6, rtol=1e-4)


def test_torchrun_scores_each_test_image_once(images, tmp_path):
    config = tiny_config(images, tmp_path, batch_size=8, accumulation_steps=2, head="gap")
    (tmp_path / "config.json").write_text(config.model_dump_json())
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--local-addr=127.0.0.1", "-m", "spdlib.training", tmp_path / "config.json"]
    subprocess.run(launch, check=True, timeout=600)

    folder, dataset = tmp_path / run_id(config), config.load_dataset()
    result, stored = result_of(folder), load_file(folder / "predictions.safetensors")
    logits = load_model(folder)(pixels(dataset, dataset.test, read_spec(folder)))
    assert (result["processes"], result["n_test"]) == (2, 9)
    torch.testing.assert_close(stored["top_probabilities"], logits.softmax(1).topk(3).values)
    assert result["top1"] == 100 * int((logits.argmax(1) == stored["labels"]).sum()) / 9

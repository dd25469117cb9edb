"""The training loop: AdamW on cross-entropy, scored and checkpointed after every epoch."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from spdlib.functional.dtypes import exact_compiled_backward
from spdlib.model import Model
from spdlib.probe.ridge import balancing_weights
from spdlib.store import read_checkpoint, write_checkpoint
from spdlib.training.batches import Feed, Key, epoch_steps
from spdlib.training.config import RunConfig
from spdlib.training.machine import Machine
from spdlib.training.progress import write_curves, write_progress
from spdlib.training.scores import Scores, score

_GPU_STEPS_PER_CHECK = 100  # reading a loss makes the host wait for the GPU


def learning_rates(config: RunConfig, epoch: int, steps: int) -> list[float]:
    """The rate of each of the `steps` steps of an epoch, which is counted from 1.

    It rises linearly over the warm-up. Then it drops tenfold after each milestone, or falls along
    half a cosine that would reach 0 one step after the last.
    """
    recipe, warmup = config.recipe, config.warmup_epochs * steps
    drop = 10 ** sum(milestone < epoch for milestone in recipe.milestones)

    def share(done: int) -> float:
        if done < warmup:
            return (done + 1) / warmup
        if config.schedule == "steps":
            return 1
        return (1 + math.cos(math.pi * (done - warmup) / (recipe.epochs * steps - warmup))) / 2

    first = (epoch - 1) * steps
    return [recipe.learning_rate / drop * share(first + step) for step in range(steps)]


class Trainer:
    """Trains `model` on the feed `train`, and scores it on those of `test` that `is_scored`."""

    def __init__(
        self,
        model: Model,
        config: RunConfig,
        machine: Machine,
        train: Feed,
        test: Feed,
        is_scored: Tensor,
    ) -> None:
        self.config, self.recipe, self.machine = config, config.recipe, machine
        self.train, self.test, self.is_scored = train, test, is_scored
        #: What an image of each class counts for in the loss. None counts all alike.
        self.class_weights: Tensor | None = None
        model.backbone.requires_grad_(not config.freeze_backbone)
        if machine.gpu and machine.processes > 1:
            from timm.layers import convert_sync_batchnorm

            # Statistics of the whole batch, so that the number of GPUs doesn't change the run.
            model = convert_sync_batchnorm(model)
        self.model = model.to(machine.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.parallel = None
        if machine.processes > 1:
            # The cut leaves some networks, such as PiT, with weights that get no gradient.
            self.parallel = DistributedDataParallel(
                model, gradient_as_bucket_view=True, find_unused_parameters=True
            )
        self.network: Callable[[Tensor], Tensor] = self.parallel or model
        self.exact_backward: Callable[[], Any] = nullcontext
        if config.compile:
            # By default a compiled backward pass runs a head's plain products in half precision.
            self.exact_backward = exact_compiled_backward
            self.network = torch.compile(self.network, dynamic=False)

        body = [*model.backbone.parameters(), *model.head.parameters()]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in body if p.requires_grad]},
            {
                "params": model.classifier.parameters(),
                "weight_decay": self.recipe.classifier_weight_decay,
            },
        ]
        self.optimizer = torch.optim.AdamW(
            groups, weight_decay=self.recipe.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(enabled=machine.precision == torch.float16)
        self.history: list[dict[str, Any]] = []
        #: The weights of the first epoch with the highest score on the test images.
        self.best: dict[str, Tensor] = {}

    def balance(self, labels: Tensor) -> None:
        """Make every class of the training images' `labels` count the same in the loss."""
        weights = torch.zeros(int(labels.max()) + 1)
        weights[labels] = balancing_weights(labels).float()
        self.class_weights = weights.to(self.machine.device)

    def fit(self, checkpoint: Path) -> tuple[Scores, dict[str, Any]]:
        """Train, from `checkpoint` if it exists. Returns the last scores, and `_result`."""
        if checkpoint.exists():
            self._resume(read_checkpoint(checkpoint))
        epochs, steps = self.recipe.epochs, len(self.steps(1))
        done, quiet = len(self.history), self.machine.rank > 0
        with tqdm(
            None, "Training", epochs * steps, initial=done * steps, mininterval=1, disable=quiet
        ) as bar:
            for epoch in range(done + 1, epochs + 1):
                start = time.perf_counter()
                loss, first_step_ended = self.train_epoch(epoch, bar)
                trained = time.perf_counter()
                last = self.score(mirror=epoch == epochs)
                improved = all((last.top1 or 0) > (past["top1"] or 0) for past in self.history)
                if improved:
                    self.best = self._weights()
                self.history.append(
                    {
                        "epoch": epoch,
                        "learning_rate": self.optimizer.param_groups[0]["lr"],
                        "train_loss": loss,
                        "test_loss": last.loss,
                        "top1": last.top1,
                        "top5": last.top5,
                        "train_seconds": trained - start,
                        "test_seconds": time.perf_counter() - trained,
                        "first_step_seconds": first_step_ended - start,
                        "gpu_bytes": self.machine.take_peak_memory(),
                    }
                )
                bar.set_postfix(epoch=epoch, loss=loss, top1=last.top1, refresh=False)
                if self.machine.rank == 0:
                    self._record(checkpoint)
        if improved:
            return last, self._result(last)
        final = self._weights()
        self.model.load_state_dict(self.best)
        best = self.score(mirror=True)
        self.model.load_state_dict(final)
        return last, self._result(best)

    def steps(self, epoch: int) -> list[list[list[Key]]]:
        split = self.machine.processes, self.config.accumulation_steps
        return epoch_steps(self.train.size, self.recipe.batch_size, self.config.seed, epoch, *split)

    def train_epoch(self, epoch: int, bar: tqdm) -> tuple[float, float]:
        """One pass over the training images. Returns the mean loss, and when step 1 ended."""
        self._begin(epoch)
        machine, steps = self.machine, self.steps(epoch)
        own = [pieces[machine.rank :: machine.processes] for pieces in steps]
        batches = self.train([piece for pieces in own for piece in pieces])
        losses = torch.zeros(len(steps), device=machine.device)  # each summed over its images
        body, classifier = self.optimizer.param_groups
        rates = learning_rates(self.config, epoch, len(steps))
        for step, (pieces, rate) in enumerate(zip(steps, rates, strict=True)):
            body["lr"], classifier["lr"] = rate, rate * self.recipe.classifier_factor
            self.optimizer.zero_grad()
            images = sum(map(len, pieces))
            for remaining in reversed(range(len(own[step]))):
                # Processes exchange gradients in a step's last pass only, and average them.
                with self.parallel.no_sync() if self.parallel and remaining else nullcontext():
                    try:
                        loss = self._loss(*next(batches))
                    except torch.linalg.LinAlgError as error:  # what eigh makes of a NaN
                        losses[step] = torch.nan
                        raise _diverged(losses, epoch) from error
                    self.scaler.scale(loss * (machine.processes / images)).backward()
                losses[step] += loss.detach()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if not machine.gpu or step % _GPU_STEPS_PER_CHECK == 0 or step + 1 == len(steps):
                totals = machine.total(losses)
                if not totals.isfinite().all():
                    raise _diverged(totals, epoch)
            if step == 0:
                first_step_ended = time.perf_counter()
            bar.update()
        return totals.double().sum().item() / self.train.size, first_step_ended

    def score(self, *, mirror: bool) -> Scores:
        if self.parallel:  # on CPUs each process has gathered its own batch statistics
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        pieces = self.machine.processes * self.config.accumulation_steps
        batch_size = self.recipe.batch_size // pieces
        return score(self.model, self.test, self.is_scored, self.machine, batch_size, mirror=mirror)

    def _result(self, best: Scores) -> dict[str, Any]:
        """The keys of result.json that only gradient steps have. `best` is the best epoch's."""
        history = self.history
        best_epoch = max(history, key=lambda epoch: epoch["top1"] or 0)
        per_epoch = statistics.median(epoch["train_seconds"] for epoch in history)
        return {
            "best_epoch": best_epoch["epoch"],
            "top1_best_on_test": best_epoch["top1"],
            "top5_best_on_test": best_epoch["top5"],
            "top1_best_on_test_flip": best.top1_flip,
            "top5_best_on_test_flip": best.top5_flip,
            "train_loss": history[-1]["train_loss"],
            "timings": {
                "train": sum(epoch["train_seconds"] for epoch in history),
                "test": sum(epoch["test_seconds"] for epoch in history),
                "per_epoch": per_epoch,
                "per_batch": per_epoch / len(self.steps(1)),
            },
            "history": history,
        }

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Summed over the images."""
        with self.exact_backward(), self.machine.autocast():
            logits = self.network(inputs)
        smoothing = self.config.label_smoothing
        losses = cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
        if self.class_weights is not None:
            losses = losses * self.class_weights[labels]
        return losses.sum() + self.model.head.penalty * len(labels)

    def _begin(self, epoch: int) -> None:
        """Set the random state from the epoch alone, so that a checkpoint need not hold it."""
        seed = int(np.random.SeedSequence([self.config.seed, epoch]).generate_state(1)[0])
        torch.manual_seed(seed + self.machine.rank)
        self.model.train()
        self.model.backbone.train(not self.config.freeze_backbone)
        for module in self.model.modules():
            if self.config.freeze_batch_norm and hasattr(module, "running_mean"):
                module.eval()

    def _record(self, checkpoint: Path) -> None:
        """Write what an epoch leaves in the run's folder. The last one needs no checkpoint."""
        if self.config.tensorboard:
            write_curves(checkpoint.parent, self.history)
        if len(self.history) < self.recipe.epochs:
            write_checkpoint(checkpoint, self._state())
            write_progress(checkpoint.parent, self.history, self.recipe.epochs)

    def _weights(self) -> dict[str, Tensor]:
        return {name: t.to("cpu", copy=True) for name, t in self.model.state_dict().items()}

    def _state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "history": self.history,
            "best": self.best,
        }

    def _resume(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:  # empty if the run began on a device that needs no loss scaling
            self.scaler.load_state_dict(state["scaler"])
        self.history, self.best = state["history"], state["best"]


def _diverged(losses: Tensor, epoch: int) -> FloatingPointError:
    step = int(losses.isfinite().logical_not().nonzero()[0]) + 1
    return FloatingPointError(
        f"the loss is not finite at step {step} of epoch {epoch}; try a lower learning_rate"
    )

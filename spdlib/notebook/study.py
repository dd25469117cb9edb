"""For notebooks that measure more than a run reports: a run's parts in memory, and a store."""

import ast
import inspect
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from spdlib.backbone import outline
from spdlib.datasets import Split, image_groups
from spdlib.grid import Block, Experiment, Grid, Method
from spdlib.heads import create_head
from spdlib.model import Model
from spdlib.probe.held_out import draw_sample, fit_inverse_temperature, join_bursts
from spdlib.report.intervals import Interval, paired_difference
from spdlib.report.names import dataset_label
from spdlib.store import digest, locked, replacing
from spdlib.training import Run, RunConfig
from spdlib.training.batches import Key
from spdlib.training.loop import Trainer
from spdlib.training.machine import set_up


class Study:
    """One dataset and one backbone. `train` and `test` index the labels and the features.

    Unless the study is `whole`, a large split is cut to the probe's seeded sample.
    """

    def __init__(
        self, grid: Grid, dataset: str, backbone: str, image_size: int | None, whole: bool = False
    ) -> None:
        method = Method("isice", fit="probe", image_size=image_size, weighting=[])
        cells = grid.cells(Experiment("study", Block([dataset], [backbone], [method])))
        cell = next(c for c in cells if (c.dataset, c.backbone) == (dataset, backbone))
        if (data := cell.data) is None:
            raise FileNotFoundError(cell.missing)
        train, test = (data.train, data.test) if whole else _samples(data.train, data.test)
        self.run = Run(cell.config, replace(data, train=train, test=test, val=None))
        self.dataset, self.backbone, self.dim = dataset, self.run.config.backbone, cell.dim
        self.image_size, self.sources = self.run.image_size, outline(self.backbone).sources
        self.labels, self.classes = torch.tensor(train.labels + test.labels), len(data.classes)
        self.train, self.test = torch.arange(len(self.labels)).split([len(train), len(test)])

    def describe(self) -> str:
        """The images, in a sentence for a table's notes."""
        sample = "a sample of " * self.run.dataset.is_sample
        total = len(self.run.dataset.train)
        of_all = f" of its {total:,}" if len(self.train) < total else ""
        return (
            f"{dataset_label(self.dataset)}: {sample}{len(self.labels.unique())} classes, "
            f"{len(self.train):,}{of_all} training and {len(self.test):,} test images."
        )

    def stored(self, measure: Callable[..., Mapping[str, Any]], *args: Any, **options: Any) -> Any:
        """`measure(self, *args, **options)`, a dict of arrays, computed once and then read.

        The store's key holds the arguments and the code of every function among them, so editing
        one of those measures again. Editing a function that they call does not.
        """
        key = digest(_identity([measure, *args, options]))
        path = self.run.config.runs_dir / "cache" / "studies" / self.run.id / f"{key}.npz"
        with locked(path):
            if not path.exists():
                result = measure(self, *args, **options)
                with replacing(path) as file:
                    np.savez(file, **result)
        return dict(np.load(path))

    def features(self, source: str = "last") -> Tensor:
        """A source's feature maps, in float16 on the CPU: (images, channels, h, w)."""
        data = self.run.dataset
        stored = self.run.cache.features(data.train + data.test, [source], mirror=False)
        return torch.cat([maps[source].half().cpu() for maps in stored.batches()])

    @cached_property
    def groups(self) -> dict[str, np.ndarray]:
        """For "train" and for "test", a number for each image, which shots of one scene share."""
        return self.stored(_groups)

    def hits(self, guesses: np.ndarray) -> np.ndarray:
        """Whether each guess (..., test images) is right."""
        return guesses == self.labels[self.test].numpy()

    def hold_out(self, seed: int) -> tuple[Tensor, Tensor]:
        """The training images without and within a fifth of their groups. Each seed has another."""
        numbers = np.unique(self.groups["train"], return_inverse=True)[1]
        aside = torch.tensor(numbers % 5 == seed % 5)
        return self.train[~aside], self.train[aside]

    def descend(
        self, model: Model, inputs: Tensor, images: Tensor, **parameters: Any
    ) -> Iterator[dict[str, float]]:
        """Train on `inputs[images]`, on their device, with these parameters of 06_train.

        After each epoch this yields its number, its loss, and the training's CPU seconds so far.
        """
        config, seconds = RunConfig(**parameters, device=str(inputs.device)), 0.0
        feed: Any = _InMemory(inputs, self.labels, images, bool(config.flip))
        trainer = Trainer(model, config, set_up(config), feed, feed, is_scored=images >= 0)
        for epoch in range(1, config.recipe.epochs + 1):
            start = time.process_time()
            loss, _ = trainer.train_epoch(epoch, tqdm(disable=True))
            seconds += time.process_time() - start
            yield {"epoch": epoch, "train_loss": loss, "seconds": seconds}

    @torch.no_grad()
    def judge(self, model: nn.Module, inputs: Tensor, held_out: Tensor) -> dict[str, Any]:
        """How `model` does on the held-out images, and its guesses for the test images.

        The loss is the cross-entropy at the best temperature, so confidence alone can't raise it.
        """
        model.eval()
        with set_up(RunConfig(device=str(inputs.device))).autocast():
            batches = torch.cat([held_out, self.test]).split(64)
            logits = torch.cat([model(inputs[batch].float()) for batch in batches]).float().cpu()
        scores, labels = logits[: len(held_out)], self.labels[held_out]
        scores = (scores - scores.mean(1, keepdim=True)) / scores.std(1).mean()
        loss = cross_entropy(fit_inverse_temperature(scores, labels) * scores, labels)
        return {
            "held_out_loss": loss.item(),
            "held_out_top1": 100 * (scores.argmax(1) == labels).double().mean().item(),
            "guesses": logits[len(held_out) :].argmax(1).int(),
        }


def mean_difference(
    studies: list[Study], guesses: list[np.ndarray], baseline_guesses: list[np.ndarray]
) -> Interval:
    """By how many points each study's `guesses` beat its others. The studies count the same."""
    sizes = np.array([len(study.test) for study in studies])
    groups = np.concatenate([study.groups["test"] for study in studies])
    return paired_difference(
        np.concatenate(list(map(Study.hits, studies, guesses))),
        np.concatenate(list(map(Study.hits, studies, baseline_guesses))),
        weights=np.repeat(1 / sizes, sizes),
        groups=groups + np.repeat(sizes.cumsum() - sizes, sizes),
    )


def linear_script(study: Study) -> dict[str, Any]:
    """Logistic regression on the backbone's usual summary: its class token, or else its mean."""
    x = study.features("token" if "token" in study.sources else "last").float().mean((2, 3))
    script = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="accuracy", max_iter=999))
    return {"guesses": script.fit(x[study.train], study.labels[study.train]).predict(x[study.test])}


def attentive(study: Study, epochs: int) -> dict[str, Any]:
    """The head `attentive`, trained on all the training images at the rate that a fifth chose."""
    features, (train, held_out) = study.features().to(study.run.machine.device), study.hold_out(0)
    recipe = {"epochs": epochs, "schedule": "cosine", "warmup_epochs": epochs // 5}
    recipe |= {"weight_decay": 0.05, "classifier_weight_decay": 0.05, "label_smoothing": 0.1}

    def trained(rate: float, images: Tensor) -> dict[str, Any]:
        torch.manual_seed(0)
        model = Model(nn.Identity(), create_head("attentive", features.shape[1]), study.classes)
        steps = recipe | {"learning_rate": rate, "freeze_backbone": True}
        list(study.descend(model, features, images, **steps))
        return study.judge(model, features, held_out)

    rate = 0.01
    if epochs > 1:  # One epoch only shows that the code runs.
        rate, _ = best_rate(lambda rate: trained(rate, train)["held_out_loss"], rate)
    return {"guesses": trained(rate, study.train)["guesses"], "rate": rate}


def best_rate(loss: Callable[[float], float], start: float) -> tuple[float, list[float]]:
    """Move from `start` by factors of 3 until the rates on both sides have a higher `loss`.

    Returns that rate, and all that were tried.
    """
    loss_at = cache(lambda rung: float(loss(start * 3**rung)))
    low, high = 0, 1
    while (best := min(range(low, high + 1), key=loss_at)) in (low, high):
        if high - low == 10:
            raise ValueError(f"the loss has no minimum near a rate of {start:g}")
        low, high = (low - 1, high) if best == low else (low, high + 1)
    return start * 3**best, [start * 3**rung for rung in range(low, high + 1)]


def by_key(rows: Iterable[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Dicts with the same keys -> one dict of their stacked values."""
    rows = list(rows)
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


class _InMemory:
    """In the place of a `Feed`: batches of `inputs[images]`, which need no decoding."""

    def __init__(self, inputs: Tensor, labels: Tensor, images: Tensor, flip: bool) -> None:
        self.inputs, self.flip, self.size = inputs, flip, len(images)
        self.labels, self.images = labels.to(inputs.device), images.to(inputs.device)

    def __call__(self, batches: list[list[Key]]) -> Iterator[tuple[Tensor, Tensor]]:
        keys = torch.tensor([key for batch in batches for key in batch], device=self.inputs.device)
        for batch in keys.split([len(batch) for batch in batches]):
            images, mirrored = self.images[batch[:, 0]], batch[:, 1] % 2 == 1
            x = self.inputs[images]
            if self.flip:
                x = torch.where(mirrored[:, None, None, None], x.flip(-1), x)
            yield x.to(torch.float32, memory_format=torch.channels_last), self.labels[images]


def _samples(train: Split, test: Split) -> tuple[Split, Split]:
    """The probe's sample of the training images, and one of the test images of those classes."""

    def sample(split: Split, classes: list[int]) -> Split:
        labels = torch.tensor(split.labels)
        known = torch.isin(labels, torch.tensor(classes)).nonzero()[:, 0]
        kept = known[draw_sample(labels[known])].tolist()
        return Split([split.paths[i] for i in kept], labels[kept].tolist())

    train = sample(train, train.labels)
    return train, sample(test, train.labels)


def _groups(study: Study) -> dict[str, Tensor]:
    data, features = study.run.dataset, study.features()[len(study.train) :]
    means, by_files = features.mean((2, 3), dtype=torch.float32), image_groups(data, data.test)
    of_test = join_bursts(means, study.labels[study.test], torch.tensor(by_files))
    return {"train": study.run.groups, "test": of_test}


def _identity(value: Any) -> Any:
    """A JSON value for `digest`. A function stands for its code, whatever the layout."""
    if isinstance(value, partial):
        return _identity([value.func, value.args, value.keywords])
    if isinstance(value, list | tuple):
        return [_identity(item) for item in value]
    if isinstance(value, dict):
        return {key: _identity(item) for key, item in value.items()}
    if callable(value):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
        if ast.get_docstring(definition):
            del definition.body[0]
        return ast.unparse(definition)
    return value

"""For notebooks that measure more than runs can: frozen features, a probe, and stored results."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spdlib.backbone import outline
from spdlib.grid import Block, Experiment, Grid, Method
from spdlib.probe import Probe, Trial
from spdlib.probe.fit import judged_images, kernel_sample
from spdlib.probe.held_out import join_bursts
from spdlib.probe.pooled import Pooled, centre_and_scale
from spdlib.report.names import dataset_label
from spdlib.store import digest, locked, replacing
from spdlib.training.features import FeatureCache
from spdlib.training.machine import set_up
from spdlib.training.probing import Probing
from spdlib.training.setting import Setting


@dataclass(frozen=True)
class Fit:
    """A probe's held-out trial, and its classifier: logits = ((v − mean)·scale)·weightᵀ + bias."""

    trial: Trial
    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor

    def logits(self, vectors: Tensor) -> Tensor:
        return ((vectors - self.mean) * self.scale) @ self.weight.T + self.bias


@torch.no_grad()
def fit_probe(parts: Sequence[Tensor], labels: Tensor, groups: Tensor) -> Fit:
    """The probe of docs/probe.md on vectors (images, features) that are given, one for each source.

    They are centred and share one scale, but are not brought to unit length one by one.
    """
    pooled, means, scales = [], [], []
    unused: Any = None
    for number, part in enumerate(parts):
        vectors = part.clone()
        mean, scale = centre_and_scale(vectors, f"part {number}")
        means.append(mean)
        scales.append(scale.expand(part.shape[1]))
        pooled.append(Pooled("", unused, vectors, vectors @ vectors.T))
    examples: Any = SimpleNamespace(labels=labels)
    probe = Probe(pooled, examples, int(labels.max()) + 1, groups)
    trial = probe.best_trial()
    return Fit(trial, torch.cat(means), torch.cat(scales), *probe.classifier(trial, unused))


class Study:
    """One dataset as one frozen backbone sees it. The training images come first, then the test's.

    Nothing is read or computed until a result is missing from the store. Of a split with more
    than 2,000 images, a seeded sample of that size is used.
    """

    def __init__(self, grid: Grid, dataset: str, backbone: str, image_size: int | None) -> None:
        method = Method("isice", fit="probe", image_size=image_size)
        block = Block([dataset], [backbone], [method])
        cells = grid.cells(Experiment("study", block))
        self.cell = next(c for c in cells if (c.dataset, c.backbone) == (dataset, backbone))
        self.dataset, self.backbone = dataset, backbone
        self.image_size = self.cell.config.recipe.image_size
        self.dim: int = self.cell.dim
        self.sources = outline(self.cell.config.resolved().backbone).sources
        self.folder = grid.runs_dir / "cache" / "studies" / str(self.cell.run_id)

        assert self.cell.data is not None
        train, test = (torch.tensor(s.labels) for s in (self.cell.data.train, self.cell.data.test))
        self._train, self._test = kernel_sample(train), judged_images(train, test)
        self.train_labels, self.test_labels = train[self._train], test[self._test]

    def describe(self) -> str:
        """The images, in a sentence for a table's notes."""
        assert self.cell.data is not None
        sample = "a sample of " * self.cell.data.is_sample
        return (
            f"{dataset_label(self.dataset)}: {sample}{len(self.train_labels.unique())} classes, "
            f"{len(self._train):,} training and {len(self._test):,} test images."
        )

    def stored(self, measure: Callable[..., dict[str, Any]], *args: Any, **options: Any) -> Any:
        """`measure(self, *args, **options)`, a dict of arrays, computed once and then read.

        The store's key holds the arguments and the code of every function among them, so editing
        one of those measures again. Editing a function that they call does not.
        """
        path = self.folder / f"{digest(_identity([measure, *args, options]))}.npz"
        with locked(path):
            if not path.exists():
                result = measure(self, *args, **options)
                with replacing(path) as file:
                    np.savez(file, **result)
        return dict(np.load(path))

    def features(self, source: str = "last") -> Tensor:
        """A source's feature maps, in float16: (images, channels, h, w)."""
        splits = [self._setting.dataset.train, self._setting.dataset.test]
        train, test = self._setting.features(self._cache, splits, [source])
        batches = [*map(Tensor.half, train.batches(source, self._train))]
        return torch.cat([*batches, *map(Tensor.half, test.batches(source, self._test))])

    @cached_property
    def means(self) -> Tensor:
        """The last stage's mean over positions: (images, channels)."""
        return torch.cat([x.float().mean((2, 3)) for x in self.features().split(16)])

    @cached_property
    @torch.no_grad()
    def projected(self) -> Tensor:
        """The last stage on the probe's `dim` principal directions: (images, dim, positions)."""
        projection = self._probing.parts["last"].branch.projection
        return torch.cat([projection(x.float()).flatten(2) for x in self.features().split(16)])

    @cached_property
    def spectra(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues (images, s) and eigenvectors (images, dim, s) of each Σ/tr Σ.

        The other dim − s eigenvalues are 0, because n centred positions span n − 1 directions.
        """
        values, vectors = [], []
        for x in self.projected.split(16):
            x = x.double() - x.mean(2, keepdim=True, dtype=torch.float64)
            x = x / x.norm(dim=(1, 2), keepdim=True)
            if x.shape[2] > x.shape[1]:
                a, u = torch.linalg.eigh(x @ x.mT)
            else:
                a, v = torch.linalg.eigh(x.mT @ x)
                a, u = a[:, 1:], torch.nn.functional.normalize(x @ v[..., 1:], dim=1)
            values.append(a.clamp_min(0))
            vectors.append(u.float())
        return torch.cat(values), torch.cat(vectors)

    @property
    def train_groups(self) -> Tensor:
        """A number for each training image, which shots of one scene share."""
        return self._probing.groups[self._train]

    def test_groups(self) -> Tensor:
        """The same for the test images, whose intervals must not count such shots apart."""
        means = self.means[len(self._train) :]
        return join_bursts(means, self.test_labels, torch.arange(len(means)))

    def score(self, *parts: Tensor) -> dict[str, Any]:
        """Fit a probe to the vectors of the training images, and guess the test images' classes."""
        count = len(self._train)
        fit = fit_probe([part[:count] for part in parts], self.train_labels, self.train_groups)
        guesses = fit.logits(torch.cat([part[count:] for part in parts], 1)).argmax(1)
        return {"guesses": guesses, "held_out_loss": fit.trial.loss, "penalty": fit.trial.penalty}

    def release(self) -> None:
        """Free the memory of the features, which are read again if they are needed."""
        for name in ("means", "projected", "spectra", "_probing", "_cache", "_setting"):
            vars(self).pop(name, None)

    @cached_property
    def _cache(self) -> FeatureCache:
        config = self.cell.config.model_copy(update={"sources": ("last",), "device": "cpu"})
        return FeatureCache(config.resolved(), set_up(config))

    @cached_property
    def _setting(self) -> Setting:
        cache = self._cache
        return Setting(cache.config, self.cell.data, cache.machine, cache.description)  # type: ignore[arg-type]

    @cached_property
    def _probing(self) -> Probing:
        return Probing(self._setting, self._cache)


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

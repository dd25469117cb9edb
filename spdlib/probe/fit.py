"""Choose the penalty on held-out images, and solve for a calibrated classifier."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from spdlib.probe import iterative
from spdlib.probe.held_out import draw_sample, fit_sharpness
from spdlib.probe.pooled import Examples, Pooled, pool
from spdlib.probe.ridge import KernelRidge, balancing_weights

PENALTIES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
#: The most images in a kernel. With more, a sample of this size makes the choices.
KERNEL_IMAGES = 2000


@dataclass(frozen=True)
class Trial:
    """How the fit with one penalty did on the held-out images."""

    penalty: float
    #: The factor that turns the ridge's scores into logits.
    sharpness: float
    #: The squared error of the probabilities (Brier's score), with every class counting the same.
    #: It follows the accuracy more closely than the ridge's own error, and is less noisy.
    loss: float
    #: Each held-out image's predicted class.
    guesses: Tensor


def working_bytes(images: int, features: int, classes: int) -> tuple[int, int]:
    """About how much memory, and how much scratch disk, a probe needs for its vectors."""
    if images <= KERNEL_IMAGES:
        return 4 * features * (2 * images + 4 * classes), 0
    return 4 * features * (3 * KERNEL_IMAGES + 8 * classes), 2 * images * features


class Probe:
    """Ridge regression on the joined vectors of started branches. Use it under `torch.no_grad`.

    Images are judged by a fit that has not seen them. These are the images of `val` if there is
    one. Otherwise they are the training images, each left out together with the others that have
    its number in `groups`.
    """

    def __init__(
        self,
        parts: Sequence[Pooled],
        train: Examples,
        classes: int,
        groups: Tensor,
        val: Examples | None = None,
    ) -> None:
        """`parts` hold the vectors of `kernel_sample(train.labels)`."""
        self.parts, self.train, self.val, self.classes = parts, train, val, classes
        self.device = parts[0].vectors.device
        self.groups, self.sample = groups, kernel_sample(train.labels)
        self.labels = train.labels[self.sample].to(self.device)
        self.judged = judged_images(train.labels, val.labels if val else None)

    def best_trial(self, penalty: float | None = None) -> Trial:
        """The trial of `penalty`, or without one the trial of `PENALTIES` with the least loss."""
        penalties = PENALTIES if penalty is None else [penalty]
        return min(map(self._trial, penalties), key=lambda trial: trial.loss)

    def classifier(self, trial: Trial, scratch: Path) -> tuple[Tensor, Tensor]:
        """The weight (classes, features) and bias of the linear layer, from all training images."""
        if len(self.sample) < len(self.train.labels):
            weight, bias, sharpness = self._solve_iteratively(trial.penalty, scratch)
        else:
            alpha, bias = self._ridge.solve(trial.penalty)
            alpha = alpha.float() / len(self.parts)
            weight = torch.cat([part.vectors.T @ alpha for part in self.parts])
            sharpness = trial.sharpness
        return sharpness * weight.T, sharpness * bias.float()

    @cached_property
    def _ridge(self) -> KernelRidge:
        kernel = torch.stack([part.kernel for part in self.parts]).mean(0)
        targets = one_hot(self.labels, self.classes)
        return KernelRidge(kernel, targets, balancing_weights(self.labels))

    @cached_property
    def _val_kernel(self) -> Tensor:
        assert self.val is not None
        vectors = [part.vectors for part in self.parts]
        rows = [
            sum(a @ b.T for a, b in zip(block, vectors, strict=True))
            for block in self._blocks(self.val, self.judged)
        ]
        return torch.cat(rows).double() / len(self.parts)  # type: ignore[arg-type]

    def _trial(self, penalty: float) -> Trial:
        if self.val is None:
            labels = self.labels
            scores = self._ridge.leave_out(penalty, self.groups[self.sample].to(self.device))
        else:
            labels = self.val.labels[self.judged].to(self.device)
            alpha, intercept = self._ridge.solve(penalty)
            scores = self._val_kernel @ alpha + intercept
        sharpness = fit_sharpness(scores, labels)
        losses = ((sharpness * scores).softmax(1) - one_hot(labels, self.classes)).square().sum(1)
        loss = float(losses @ balancing_weights(labels)) / len(labels)
        return Trial(penalty, sharpness, loss, scores.argmax(1).cpu())

    def _solve_iteratively(self, penalty: float, scratch: Path) -> tuple[Tensor, Tensor, float]:
        """W, b and the sharpness. The sample's sharpness would undersell a fit to all the images,
        so it is fitted again, on images that a first solution leaves out."""
        labels = self.train.labels.to(self.device)
        weights = balancing_weights(labels)
        penalty *= len(self.parts)  # Joining the vectors sums the kernels, which trials average.
        sample = torch.cat([part.vectors for part in self.parts], 1)
        precondition = iterative.make_preconditioner(sample, len(labels), penalty)
        weight = sample.new_zeros(sample.shape[1], self.classes)
        del sample
        with tempfile.TemporaryFile(dir=scratch) as file:
            x = iterative.DiskMatrix(file, len(weight), self.device)
            for block in self._blocks(self.train, torch.arange(len(labels))):
                x.append(torch.cat(block, 1))

            if self.val is None:
                judge, indices = self.train, _some_groups(self.groups)
                first = weights.index_fill(0, indices.to(self.device), 0)
            else:
                judge, indices, first = self.val, kernel_sample(self.val.labels), weights
            weight, bias = iterative.solve(x, labels, first, penalty, precondition, weight)
            scores = [torch.cat(block, 1) @ weight + bias for block in self._blocks(judge, indices)]
            sharpness = fit_sharpness(torch.cat(scores), judge.labels[indices].to(self.device))
            if self.val is None:
                weight, bias = iterative.solve(x, labels, weights, penalty, precondition, weight)
        return weight, bias, sharpness

    def _blocks(self, examples: Examples, indices: Tensor) -> Iterator[list[Tensor]]:
        """Each part's vectors of these images, a bounded number of images at a time."""
        features = sum(part.branch.out_features for part in self.parts)
        for block in indices.split(max(1, iterative.BLOCK_ENTRIES // features)):
            yield [pool(part.source, part.branch, examples, block) for part in self.parts]


def kernel_sample(labels: Tensor) -> Tensor:
    """The indices of the images that enter a kernel: all of them, up to `KERNEL_IMAGES`."""
    return draw_sample(labels, KERNEL_IMAGES)


def judged_images(train: Tensor, val: Tensor | None) -> Tensor:
    """The indices of a trial's held-out images, given the labels of the two splits.

    They index `val` if there is one, and are then only of the classes that the trial has seen.
    """
    sample = kernel_sample(train)
    if val is None:
        return sample
    known = torch.isin(val, train[sample]).nonzero()[:, 0]
    return known[kernel_sample(val[known])]


def _some_groups(groups: Tensor) -> Tensor:
    """The indices of the images in a seeded tenth of the groups, or in `KERNEL_IMAGES` groups."""
    numbers = groups.unique()
    order = torch.randperm(len(numbers), generator=torch.Generator().manual_seed(0))
    chosen = numbers[order[: min(1 + len(numbers) // 10, KERNEL_IMAGES)]]
    return torch.isin(groups, chosen).nonzero()[:, 0]

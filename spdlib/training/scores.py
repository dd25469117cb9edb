"""Score a model on the test images."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from spdlib.model import Model
from spdlib.training.batches import Feed, scoring_batches
from spdlib.training.machine import Machine


@dataclass(frozen=True)
class Scores:
    """Accuracies in percent, or None if no image was scored.

    The `flip` ones average the logits of an image and its mirror.
    """

    loss: float | None
    top1: float | None
    top5: float | None
    top1_flip: float | None
    top5_flip: float | None
    #: (images, up to 5): the likeliest classes from one view, and their probabilities.
    top_classes: Tensor
    top_probabilities: Tensor


@torch.no_grad()
def score(
    model: Model, feed: Feed, is_scored: Tensor, machine: Machine, batch_size: int, *, mirror: bool
) -> Scores:
    """Predict all the images, and count those for which `is_scored` is true.

    Each process fills its own images' rows of a table of zeros, so each image counts once.
    """
    model.eval()
    k = min(5, model.classifier.out_features)
    table = torch.zeros(feed.size, 2 + 3 * k, device=machine.device)
    own = range(machine.rank, feed.size, machine.processes)
    batches = feed(scoring_batches(own, batch_size, mirror=mirror))
    rows = table[machine.rank :: machine.processes]
    for number, (inputs, labels) in enumerate(batches):
        with machine.autocast():
            logits = model(inputs).float()
            mirrored = model(next(batches)[0]).float() if mirror else logits
        loss = cross_entropy(logits, labels, reduction="none")
        top = logits.topk(k).indices
        columns = [labels, loss, top, logits.softmax(1).gather(1, top)]
        columns.append((logits + mirrored).topk(k).indices)
        rows[number * batch_size :][: len(labels)] = torch.column_stack(columns)
    labels, losses, top, probabilities, top_flip = machine.total(table).split([1, 1, k, k, k], 1)
    if not losses.isfinite().all():
        raise FloatingPointError("the test loss is not finite; try a lower learning_rate")

    def mean(values: Tensor) -> float | None:
        return values[is_scored].double().mean().item() if is_scored.any() else None

    def percent(guesses: Tensor) -> float | None:
        return mean(100 * (guesses == labels).sum(1))

    return Scores(
        loss=mean(losses),
        top1=percent(top[:, :1]),
        top5=percent(top),
        top1_flip=percent(top_flip[:, :1]) if mirror else None,
        top5_flip=percent(top_flip) if mirror else None,
        top_classes=top.long(),
        top_probabilities=probabilities,
    )

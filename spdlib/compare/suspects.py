"""The training labels that are probably wrong."""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from spdlib.training import Run


def find_suspects(run: Run) -> pd.DataFrame:
    """The training images to which a probe that has not seen them gives another class.

    The first are those whose label it finds the least probable.
    """
    train, classes = run.dataset.train, run.dataset.classes
    indices, probabilities = _unseen_probabilities(run)
    labels = torch.tensor(train.labels)[indices]
    of_guess, guesses = probabilities.max(1)
    of_label = probabilities[range(len(labels)), labels]
    table = pd.DataFrame(
        {
            "file": [train.paths[index] for index in indices],
            "label": [classes[label] for label in labels],
            "predicted": [classes[guess] for guess in guesses],
            "probability of the label": of_label.numpy().round(4),
            "probability of the predicted": of_guess.numpy().round(4),
        }
    )
    order = of_label.argsort(stable=True)
    return table.iloc[order[(guesses != labels)[order]].numpy()].reset_index(drop=True)


def _unseen_probabilities(run: Run) -> tuple[Tensor, Tensor]:
    """Indices of training images, and their probabilities (images, classes)."""
    if run.dataset.val:  # It might be held out in their place.
        run = run.variant(replace(run.dataset, val=None))
    train, held = run.dataset.train, run.held_out
    # Of many images only a sample is held out. Its fit judges the rest of the sample's classes.
    is_rest = torch.isin(torch.tensor(train.labels), held.labels).index_fill(0, held.indices, False)
    rest = is_rest.nonzero()[:, 0]
    if not len(rest):
        return held.indices, held.probabilities
    of_rest = run.sample_probe.predict_proba(run.features(train.take(rest.tolist())))
    return torch.cat([held.indices, rest]), torch.cat([held.probabilities, torch.tensor(of_rest)])

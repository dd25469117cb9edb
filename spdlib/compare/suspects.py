"""The training labels that are probably wrong."""

import pandas as pd
import torch
from torch import Tensor

from spdlib.probe.classifier import ProbeClassifier
from spdlib.training import Run


def find_suspects(run: Run) -> pd.DataFrame:
    """The training images to which a probe that has not seen them gives another class.

    The first are those where its guess leads their label by the most probability.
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
    order = (of_label - of_guess).argsort(stable=True)
    return table.iloc[order[(guesses != labels)[order]].numpy()].reset_index(drop=True)


def _unseen_probabilities(run: Run) -> tuple[Tensor, Tensor]:
    """Indices of training images, and their probabilities (images, classes)."""
    train, held = run.dataset.train, run.held_out
    is_training = held.indices < len(train)
    if is_training.sum() == len(train):
        return held.indices[is_training], held.probabilities[is_training]

    # Only a sample, or only validation images, were held out. The sample's fit judges the rest.
    settings = run.config.model_dump(include={"head", "dim", "head_options"})
    probe = ProbeClassifier(**settings, penalty=held.penalty, random_state=run.config.seed)
    held = probe.fit_sample(run.features(train), train.labels, run.groups).held_out_
    is_rest = torch.isin(torch.tensor(train.labels), held.labels)  # It may lack some classes.
    rest = is_rest.index_fill(0, held.indices, False).nonzero()[:, 0]
    parts = [held.probabilities]
    if len(rest):
        parts.append(torch.tensor(probe.predict_proba(run.features(train.take(rest.tolist())))))
    return torch.cat([held.indices, rest]), torch.cat(parts)

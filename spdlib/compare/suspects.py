"""The training labels that are probably wrong."""

import itertools
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from spdlib.probe.classifier import ProbeClassifier
from spdlib.store import replacing, spreadsheet_text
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


def save_suspects(suspects: pd.DataFrame, path: Path) -> Path:
    """Write a CSV file, and return its path. A file with other content is left as it is."""
    content = suspects.map(spreadsheet_text).to_csv(index=False).encode("utf-8-sig")
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    choices = itertools.chain([path], numbered)
    path = next(p for p in choices if not p.exists() or p.read_bytes() == content)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    return path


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

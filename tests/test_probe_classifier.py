"""`spdlib.ProbeClassifier` as scikit-learn's users meet it."""

import pickle
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from spdlib import ProbeClassifier


def sequences(count, lengths=(30, 31), seed=0):
    """Two classes of mean 0, which differ in the sign of one correlation."""
    generator, labels = np.random.default_rng(seed), np.array(["up", "down"] * (count // 2))
    tokens = [generator.normal(size=(generator.integers(*lengths), 6)) for _ in labels]
    for x, label in zip(tokens, labels, strict=True):
        x[:, 1] += x[:, 0] if label == "up" else -x[:, 0]
    return tokens, labels


@parametrize_with_checks([ProbeClassifier("gap")])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("lengths", [(30, 31), (15, 50)], ids=["equal", "unequal"])
def test_it_works_with_model_selection_and_pickle(lengths):
    (tokens, labels), test = sequences(40, lengths), sequences(40, lengths, seed=1)
    search = GridSearchCV(ProbeClassifier(), {"head": ["gap", "isice"]}, cv=2)
    assert search.fit(tokens, labels).best_params_ == {"head": "isice"}
    probe = pickle.loads(pickle.dumps(search.best_estimator_))
    assert probe.score(*test) > 0.9
    assert np.array_equal(probe.predict_proba(test[0]), search.predict_proba(test[0]))
    groups = np.arange(40) // 4
    assert (
        cross_val_score(clone(probe), tokens, labels, groups=groups, cv=GroupKFold(2)).min() > 0.8
    )
    assert make_pipeline(probe, KNeighborsClassifier()).fit(tokens, labels).score(*test) > 0.9


@pytest.mark.parametrize("head", ["isice", "netvlad", "cbp"])
def test_a_sample_has_one_vector_whatever_its_neighbours_or_its_type(head):
    tokens, labels = sequences(20, (2, 9))
    state = torch.get_rng_state()
    probe = ProbeClassifier(head, 4).fit(tokens, labels)
    assert state.equal(torch.get_rng_state())
    vectors = probe.transform(tokens)
    assert np.allclose(probe.transform(tokens[3][None])[0], vectors[3], atol=1e-4)
    tensors = [torch.tensor(x, requires_grad=True) for x in tokens]
    assert np.allclose(clone(probe).fit_transform(tensors, list(labels)), vectors, atol=1e-4)


def test_a_head_from_a_file_survives_pickling(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\nclass Mine(torch.nn.Module):\n"
        "    def __init__(self, channels):\n"
        "        super().__init__()\n        self.out_features = channels\n"
        "    def forward(self, x):\n        return x.amax((2, 3))\n"
    )
    tokens, labels = sequences(8)
    probe = ProbeClassifier(f"{tmp_path / 'own.py'}:Mine", 4).fit(tokens, labels)
    copy = pickle.loads(pickle.dumps(probe))
    assert np.array_equal(copy.predict_proba(tokens), probe.predict_proba(tokens))


def test_mistakes_beside_the_training_tokens_are_named():
    (tokens, labels), probe = sequences(8), ProbeClassifier()
    with pytest.raises(ValueError, match="missing value"):
        probe.fit(tokens, labels, [None, *"aabbccd"])
    with pytest.raises(ValueError, match="3 features"):
        probe.fit(tokens, labels, validation=([tokens[0][:, :3]], labels[:1]))
    with pytest.raises(ValueError, match="needs several positions"):
        probe.fit(tokens, labels).predict(tokens[0])


def test_groups_are_held_out_together():
    generator = np.random.default_rng(0)
    patients, labels = np.arange(300) // 3, np.arange(300) // 3 % 2
    x = generator.normal(size=(100, 500))[patients] + 0.1 * generator.normal(size=(300, 500))
    names = [f"patient {number}" for number in patients]
    assert ProbeClassifier("gap").fit(x, labels).held_out_.hits.double().mean() > 0.95
    assert ProbeClassifier("gap").fit(x, labels, names).held_out_.hits.double().mean() < 0.65


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:-1], "inconsistent numbers of samples"),
        (lambda x: [x[0][:, :3], *x[1:]], "same channels"),
        (lambda x: [x[0][:0], *x[1:]], "0 sample"),
        (lambda x: [np.nan * x[0], *x[1:]], "NaN"),
        (lambda x: np.array(x)[..., None], r"must be \(positions, channels\)"),
        (lambda x: np.array(x).mean(1), 'take head="gap"'),
    ],
)
def test_bad_tokens_are_named(change, message):
    tokens, labels = sequences(8)
    with pytest.raises(ValueError, match=message):
        ProbeClassifier().fit(change(tokens), labels)


def test_the_example_classifies_text_from_distilberts_tokens(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/text_tokens.py")
    accuracies = re.findall(r"([\d.]+)% ±", capsys.readouterr().out)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 50  # Chance is about 20.

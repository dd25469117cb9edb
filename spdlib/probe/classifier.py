"""The probe as a scikit-learn classifier."""

import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from spdlib.heads import head_class, head_settings
from spdlib.heads.options import Positive, checked
from spdlib.heads.registry import Dim
from spdlib.model import JoinedHead
from spdlib.probe import iterative
from spdlib.probe.held_out import HeldOut, draw_sample, fit_inverse_temperature
from spdlib.probe.ridge import Ridge, balancing_weights
from spdlib.probe.tokens import Tokens
from spdlib.probe.vectors import Examples, pool, start

PENALTIES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
#: With fewer validation samples than this, the training samples judge a fit together with them.
ENOUGH_TO_JUDGE = 200
#: A fit to more samples than `SAMPLE_SIZE` is calibrated on at least this many.
ENOUGH_TO_CALIBRATE = 1000


class _Labelled(NamedTuple):
    examples: Examples
    labels: Tensor
    groups: Tensor


class ProbeClassifier(ClassifierMixin, TransformerMixin, BaseEstimator):
    """Pool each sample's tokens with `head`, and classify the vectors by ridge regression.

    X is (samples, positions, channels), or a list of arrays (positions, channels) of any lengths.
    Vectors (samples, channels) count as one position each, which suits `head="gap"`. The channels
    are first projected onto their `dim` principal directions. Without a `penalty`, the one with
    the best held-out probabilities is taken. `random_state` seeds a head's random parts.

    After fitting, `head_` is the torch module that pools, `coef_` and `intercept_` turn its
    vectors into logits, and `held_out_` tells how the fit did on samples that it had not seen.
    """

    def __init__(
        self,
        head: str = "isice",
        dim: Dim = "auto",
        *,
        head_options: Mapping[str, Any] | None = None,
        penalty: float | None = None,
        device: str = "cpu",
        random_state: int = 0,
    ) -> None:
        self.head = head
        self.dim = dim
        self.head_options = head_options
        self.penalty = penalty
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None, *, validation: Any = None) -> Self:
        """Samples with one value in `groups`, such as a patient's, are held out together.

        `validation` is another pair (X, y), which judges the fit and is not trained on.
        """
        train, val = self._labelled(X, y, groups, validation)
        ridge = self._fit_sample(train, val)
        if len(ridge.x) < len(train.labels):
            self._fit_all(train, val, ridge)
        return self

    def fit_sample(self, X: Any, y: Any, groups: Any = None, *, validation: Any = None) -> Self:
        """`fit` to at most `SAMPLE_SIZE` of the samples, which gives the same `held_out_`."""
        self._fit_sample(*self._labelled(X, y, groups, validation))
        return self

    @torch.no_grad()
    def transform(self, X: Any) -> np.ndarray:
        """The vectors that are classified, in float32: (samples, features)."""
        check_is_fitted(self, "coef_")
        examples = self._examples(X)
        return pool(self.head_, examples, torch.arange(len(examples))).cpu().numpy()

    def predict_proba(self, X: Any) -> np.ndarray:
        """(samples, classes), in the order of `classes_`."""
        check_is_fitted(self, "coef_")
        examples = self._examples(X)
        weight, bias = torch.tensor(self.coef_).T, torch.tensor(self.intercept_)
        blocks = self._blocks(examples, torch.arange(len(examples)))
        return torch.cat([x.cpu().double() @ weight + bias for x in blocks]).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        guesses = self.predict_proba(X).argmax(1)
        return self.classes_[guesses]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The head is stored by its weights, since pickle can't find a class in a user's file."""
        state = dict(super().__getstate__())
        return state | ({"head_": state["head_"].state_dict()} if "head_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "head_" in state:
            with torch.random.fork_rng(devices=[]):
                self.head_ = JoinedHead(*self._head_arguments).eval().requires_grad_(False)
            self.head_.to(self.device).load_state_dict(state["head_"])

    @torch.no_grad()
    def _fit_sample(self, train: _Labelled, val: _Labelled) -> Ridge:
        """Start the head, choose the penalty and the temperature, and solve exactly."""
        examples, sample = train.examples, draw_sample(train.labels)
        penalties = [checked("penalty", self.penalty, Positive)] if self.penalty is not None else []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.random_state)
            self.head_ = self._new_head(examples)
            vectors = start(self.head_, examples, sample)
        ridge = Ridge(vectors, train.labels[sample].to(examples.device), len(self.classes_))
        del vectors

        # Validation samples can judge only the classes that the sample holds.
        known = torch.isin(val.labels, train.labels[sample]).nonzero()[:, 0]
        of_val = known[draw_sample(val.labels[known])]
        val_vectors = pool(self.head_, val.examples, of_val)
        of_train = sample if len(of_val) < ENOUGH_TO_JUDGE else sample[:0]
        indices = torch.cat([of_train, len(train.labels) + of_val])
        labels = torch.cat([train.labels, val.labels])[indices]
        groups = torch.cat([train.groups, val.groups])[indices]

        def trial(penalty: float) -> HeldOut:
            parts = []
            if len(of_train):
                parts.append(ridge.leave_out(penalty, train.groups[sample].to(examples.device)))
            if len(of_val):
                weight, bias = ridge.solve(penalty)
                parts.append(val_vectors @ weight.float() + bias)
            scores = torch.cat(parts).cpu()
            beta = fit_inverse_temperature(scores, labels)
            return HeldOut(indices, labels, groups, (beta * scores).softmax(1), penalty, beta)

        self.held_out_ = min(map(trial, penalties or PENALTIES), key=lambda held: held.loss)
        weight, bias = ridge.solve(self.held_out_.penalty)
        self._set_classifier(weight, bias, self.held_out_.inverse_temperature)
        return ridge

    @torch.no_grad()
    def _fit_all(self, train: _Labelled, val: _Labelled, ridge: Ridge) -> None:
        """Solve for all the samples by conjugate gradients.

        The sample's temperature would undersell this fit, so it is fitted again, on validation
        samples if there are enough, and otherwise by leaving out a fifth of the groups at a time.
        """
        examples, penalty, device = train.examples, self.held_out_.penalty, train.examples.device
        precondition = iterative.make_preconditioner(ridge, len(examples), penalty)
        with tempfile.TemporaryFile(dir=examples.scratch) as file:
            x = iterative.DiskMatrix(file, self.head_.out_features, device)
            for block in self._blocks(examples, torch.arange(len(examples))):
                x.append(block)
            weight = torch.zeros(x.columns, len(self.classes_), device=device)

            def solve(kept: Tensor, first_guess: Tensor) -> tuple[Tensor, Tensor]:
                weights = torch.zeros(len(kept), dtype=torch.float64)
                weights[kept] = balancing_weights(train.labels[kept])
                on_device = train.labels.to(device), weights.to(device)
                return iterative.solve(x, *on_device, penalty, precondition, first_guess)

            scores: list[Tensor] = []
            labels: list[Tensor] = []
            for held in _folds(train.groups) if len(val.labels) < ENOUGH_TO_JUDGE else []:
                # From zero, because an earlier solution has seen this fold.
                weight, bias = solve(~held, torch.zeros_like(weight))
                scores.append(torch.cat([block @ weight + bias for _, block in x.blocks()])[held])
                labels.append(train.labels[held])
                if sum(map(len, labels)) >= ENOUGH_TO_CALIBRATE:
                    break
            weight, bias = solve(torch.ones(len(examples), dtype=torch.bool), weight)
        of_val = draw_sample(val.labels)
        scores += [block @ weight + bias for block in self._blocks(val.examples, of_val)]
        labels.append(val.labels[of_val])
        beta = fit_inverse_temperature(torch.cat(scores).cpu(), torch.cat(labels))
        self._set_classifier(weight, bias, beta)

    def _new_head(self, examples: Examples) -> JoinedHead:
        dim, options = head_settings(self.head, self.dim, **self.head_options or {})
        if min(dim or 2, *examples.channels.values()) < 2:
            raise ValueError(
                "a probe scales each vector to unit length, so dim must be at least 2, and "
                "n_features=1 is too few"
            )
        self._head_arguments = examples.channels, self.head, dim, options, "pca", examples.weighting
        return JoinedHead(*self._head_arguments).to(examples.device).eval().requires_grad_(False)

    def _set_classifier(self, weight: Tensor, bias: Tensor, inverse_temperature: float) -> None:
        self.coef_ = inverse_temperature * weight.T.double().cpu().numpy()
        self.intercept_ = inverse_temperature * bias.double().cpu().numpy()

    def _blocks(self, examples: Examples, indices: Tensor) -> Iterator[Tensor]:
        """The vectors of these samples, a bounded number at a time."""
        for block in indices.split(max(1, iterative.BLOCK_ENTRIES // self.head_.out_features)):
            yield pool(self.head_, examples, block)

    def _examples(self, X: Any, reset: bool = False) -> Examples:
        if isinstance(X, Examples):
            return X
        tokens = Tokens(X, self.device)
        # scikit-learn remembers the number of columns, and a table's names for them.
        columns = X if hasattr(X, "columns") else tokens.sequences[0]
        validate_data(self, columns, reset=reset, skip_check_array=True)
        if tokens.is_pooled and head_class(self.head).least_positions > 1:
            raise ValueError(
                f"the head {self.head!r} needs several positions, as in X of shape (samples, "
                'positions, channels); vectors that are pooled already take head="gap"'
            )
        return tokens

    def _labelled(self, X: Any, y: Any, groups: Any, validation: Any) -> list[_Labelled]:
        """The training and the validation samples, checked, with classes and groups as numbers."""
        examples, y = self._examples(X, reset=True), column_or_1d(y, warn=True)
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        groups = np.arange(len(y)) if groups is None else column_or_1d(groups)
        if any(group is None or group != group for group in groups.tolist()):
            raise ValueError("groups has a missing value; give such a sample a group of its own")
        if not len(examples) == len(y) == len(groups):
            counts = f"{len(examples)}, {len(y)} and {len(groups)}"
            raise ValueError(f"X, y and groups have inconsistent numbers of samples: {counts}")
        self.classes_, labels = np.unique(y, return_inverse=True)
        numbers = torch.tensor(np.unique(groups, return_inverse=True)[1])
        if len(self.classes_) < 2 or numbers.max() < 1:
            raise ValueError("a probe needs more than one class, and more than one group")
        val_examples, val_y = examples, y[:0]
        if validation is not None:
            val_examples, val_y = self._examples(validation[0]), column_or_1d(validation[1])
            if len(val_examples) != len(val_y) or not np.isin(val_y, self.classes_).all():
                raise ValueError("validation needs one of y's classes for each of its samples")
        val_labels = torch.tensor(np.searchsorted(self.classes_, val_y))
        return [
            _Labelled(examples, torch.tensor(labels), numbers),
            _Labelled(val_examples, val_labels, len(y) + torch.arange(len(val_y))),
        ]


def _folds(groups: Tensor) -> Iterator[Tensor]:
    """Masks (samples,) of five seeded folds of whole groups."""
    order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0))
    fold = order[groups] % 5
    return (fold == number for number in fold.unique())

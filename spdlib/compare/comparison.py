"""Which candidates are tried on a user's images, and which runs are then made of them."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from spdlib.backbone import outline, weight_tag
from spdlib.compare.outcome import Outcome
from spdlib.compare.ranking import BASELINE, Candidate, Ranking, in_points
from spdlib.compare.trials import Trials
from spdlib.datasets import Dataset, check_images, recognise
from spdlib.datasets.survey import handing_over
from spdlib.heads import list_heads
from spdlib.heads.options import Size, checked
from spdlib.store import FROM_GRID
from spdlib.training import RunConfig, train
from spdlib.training.probing import Probing
from spdlib.training.views import KeptViews

SEEDS = 3
VAL_FRACTION = 0.25


class Comparison:
    """Several heads on one frozen backbone. Making this object checks the images and the settings.

    `shared` are parameters of `RunConfig` that every run gets. `epochs`, `learning_rate` and
    `val_fraction` are for fine-tuning, and `seeds` is for heads with random parts. `idle` names
    those of them that were given although nothing uses them.
    """

    def __init__(
        self,
        heads: str | Sequence[str],
        *,
        dim: int | None,
        seeds: int | None = None,
        fine_tune: bool = False,
        epochs: int | None = None,
        learning_rate: float | None = None,
        val_fraction: float | None = None,
        **shared: Any,
    ) -> None:
        names = list(dict.fromkeys([BASELINE, *_as_list(heads)]))
        if len(names) < 2:
            raise ValueError(f"heads must name one to compare with {BASELINE}: {list_heads()}")
        shared["classes"] = shared.get("classes") and _as_list(shared["classes"])
        if "dataset" not in shared:
            is_own = shared.get("labels_from") or shared.get("test_split")
            root = Path(str(shared["data_root"])).expanduser()
            shared["dataset"] = "folder" if is_own else recognise(root)
        self.configs = {
            head: RunConfig(fit="probe", head=head, dim=None if head == BASELINE else dim, **shared)
            for head in names
        }
        if self.configs[BASELINE].sources == ("token",):
            raise ValueError("no head pools the class token, so add last to the sources")
        self.steps: dict[str, Any] = {"epochs": epochs, "learning_rate": learning_rate}
        self.val_fraction = RunConfig(val_fraction=val_fraction, **self.steps).val_fraction
        first = self.configs[BASELINE]
        self.kept = KeptViews(first.dataset, first.recipe.image_size, first.runs_dir / "cache")
        with handing_over(self.kept.keep):
            self.data = first.load_dataset()
            check_images(self.data)

        count = SEEDS if seeds is None else checked("seeds", seeds, Size)
        random = {head: config.has_random_parts() for head, config in self.configs.items()}
        self.trials = {
            head: [self._trials(head, seed) for seed in range(count if random[head] else 1)]
            for head in names
        }
        unused = {} if fine_tune else dict(self.steps)
        if not fine_tune or self.data.val:
            unused["val_fraction"] = val_fraction
        if not any(random.values()):
            unused["seeds"] = seeds
        self.idle = [name for name, value in unused.items() if value is not None]

    @property
    def setting(self) -> str:
        """The images and the backbone, for the note under a table or a figure."""
        config = self.trials[BASELINE][0].setting.config
        backbone = config.backbone
        if not config.pretrained:
            backbone = f"{backbone.partition('.')[0]} with random weights"
        return f"{self.data.root.name}; {backbone}, frozen, at {config.image_size} pixels."

    def rank(self) -> Ranking:
        """Try every head on every choice of sources. No test image is looked at."""
        groups: dict[Path, Tensor] = {}
        first = self.trials[BASELINE][0].outcome(groups)
        self.kept.discard()  # All the features are stored by now.
        candidates: list[Candidate] = []
        for head in self.trials:
            candidates = [*candidates, *self._candidates(head, groups)]
            ranking = Ranking(candidates, np.array(first["labels"]), np.array(first["groups"]))
            for beaten in self.trials.keys() - {BASELINE, ranking.winner.head}:
                self.trials[beaten][0].probing = None
        return ranking

    def fit(self, candidate: Candidate) -> Outcome:
        """Fit a candidate to all the training images, and score it on the test images."""
        config, trials = self._config(candidate), self.trials[candidate.head][0]
        probing = trials.probing if config.seed == trials.setting.config.seed else None
        trials.probing = None
        return _outcome(config, self.data, candidate.label, probing)

    def fine_tune(self, candidate: Candidate) -> tuple[Outcome | None, str]:
        """The candidate after gradient steps through its backbone, and what those gained.

        The gain is first measured on images that are held out of the training split. If the steps
        clearly lose there, the outcome is None.
        """
        config = self._config(candidate)
        if self.data.val:
            trial, held_out = config, replace(self.data, test=self.data.val, val=None)
        else:
            trial = config.model_copy(update={"val_fraction": self.val_fraction or VAL_FRACTION})
            held_out = trial.load_dataset()
        before = _outcome(trial, held_out, candidate.label)
        gain = _outcome(self._continued(trial, before), held_out, "").gain(before)
        words = f"On {len(held_out.test):,} held-out images fine-tuning gains {in_points(gain)}"
        if gain.verdict == "lower":
            return None, f"{words}, so the backbone stays frozen."
        tuned = self._continued(config, self.fit(candidate))
        return _outcome(tuned, self.data, f"{candidate.label}, fine-tuned"), f"{words}."

    def _trials(self, head: str, seed: int) -> Trials:
        """Every head gets the same sources, and the baseline may also read a class token alone."""
        config = self.configs[head]
        offered = config.sources or outline(weight_tag(config.backbone)).sources
        config = config.model_copy(update={"sources": offered, "seed": seed}).resolved()
        choices: list[Any] = [config.sources]
        if self.configs[head].sources is None:
            choices.append(("last",))
            if head == BASELINE and "token" in offered:
                choices.append(("token",))
        return Trials(config, self.data, list(dict.fromkeys(choices)), self.kept)

    def _candidates(self, head: str, groups: dict[Path, Tensor]) -> Iterator[Candidate]:
        outcomes = []
        for seed, trials in enumerate(self.trials[head]):
            outcomes.append(trials.outcome(groups))
            if seed:  # A winner's run has the first seed.
                trials.probing = None
        for number, sources in enumerate(self.trials[head][0].choices):
            seeds = [outcome["trials"][number] for outcome in outcomes]
            hits = np.array([trial["guesses"] for trial in seeds]) == outcomes[0]["labels"]
            loss = float(np.mean([trial["loss"] for trial in seeds]))
            yield Candidate(head, sources, hits, loss, seeds[0]["penalty"], seeds[0]["features"])

    def _config(self, candidate: Candidate) -> RunConfig:
        return self.configs[candidate.head].model_copy(update={"sources": candidate.sources})

    def _continued(self, probe: RunConfig, start: Outcome) -> RunConfig:
        changes = {"fit": "gradient", "penalty": None, "start_from": start.folder, **self.steps}
        return RunConfig(**probe.model_dump() | changes)


def _outcome(
    config: RunConfig, data: Dataset, label: str, probing: Probing | None = None
) -> Outcome:
    folder = train(config, data, probing=probing)
    (folder / FROM_GRID).touch()  # The accuracy tables then leave this run to the comparison.
    return Outcome(folder, label, data)


def _as_list(names: Any) -> list[str]:
    return next(csv.reader([names], skipinitialspace=True)) if isinstance(names, str) else names

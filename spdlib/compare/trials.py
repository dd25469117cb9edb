"""Try one head on each choice of sources, and keep the outcome for the next comparison."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from spdlib.datasets import Dataset
from spdlib.probe.fit import PENALTIES
from spdlib.store import locked, write_json
from spdlib.training import RunConfig, run_id
from spdlib.training.features import FeatureCache
from spdlib.training.machine import set_up
from spdlib.training.probing import Probing
from spdlib.training.setting import Setting
from spdlib.training.views import KeptViews


class Trials:
    """The trials of the probe `config` on `choices`, each of which is some of its sources.

    Making this object refuses what can't work, and computes no features yet.
    """

    def __init__(
        self,
        config: RunConfig,
        dataset: Dataset,
        choices: Sequence[tuple[str, ...]],
        kept: KeptViews,
    ) -> None:
        config, machine = config.resolved(), set_up(config)
        self.choices, self.cache = choices, FeatureCache(config, machine, kept)
        self.setting = Setting(config, dataset, machine, self.cache.description)
        self.setting.check(self.cache)
        name = f"{run_id(config, dataset)}-{len(choices)}.json"
        self.path = config.runs_dir / "cache" / "trials" / name

    def outcome(self) -> dict[str, Any]:
        """The held-out images' `labels` and `groups`, and for each choice the best trial."""
        with locked(self.path):
            if not self.path.exists():
                write_json(self.path, self._run())
        return json.loads(self.path.read_bytes())

    @torch.no_grad()
    def _run(self) -> dict[str, Any]:
        probing, penalty = Probing(self.setting, self.cache), self.setting.config.penalty
        trials = []
        for sources in self.choices:
            trial = probing.probe(sources).best_trial([penalty] if penalty else PENALTIES)
            features = sum(probing.parts[source].branch.out_features for source in sources)
            trials.append(vars(trial) | {"guesses": trial.guesses.tolist(), "features": features})
        labels, groups = probing.held_out()
        return {"labels": labels.tolist(), "groups": groups.tolist(), "trials": trials}

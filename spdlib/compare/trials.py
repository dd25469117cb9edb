"""Try one head on each choice of sources, and keep the outcome for the next comparison."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spdlib.datasets import Dataset, near_copy_groups
from spdlib.store import digest, locked, write_json
from spdlib.training import RunConfig, run_id
from spdlib.training.features import FeatureCache
from spdlib.training.machine import set_up
from spdlib.training.probing import Probing
from spdlib.training.setting import Setting
from spdlib.training.views import KeptViews

#: The bytes of one head's vectors that may wait in memory while other heads are tried.
MOST_HELD = 5e8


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
        name = f"{run_id(config, dataset)}-{digest([choices, near_copy_groups(dataset)])}.json"
        self.path = config.runs_dir / "cache" / "trials" / name
        #: The started head and its vectors, which spare a run of this head the pooling.
        self.probing: Probing | None = None

    def outcome(self, groups: dict[Path, Tensor]) -> dict[str, Any]:
        """The held-out images' `labels` and `groups`, and for each choice the best trial.

        The argument is shared between heads, so that the training images' groups are found once
        for each feature cache.
        """
        with locked(self.path):
            if not self.path.exists():
                self.probing = Probing(self.setting, self.cache, groups.get(self.cache.folder))
                groups[self.cache.folder] = self.probing.groups
                write_json(self.path, self._run(self.probing))
                if sum(part.vectors.nbytes for part in self.probing.parts.values()) > MOST_HELD:
                    self.probing = None
        return json.loads(self.path.read_bytes())

    @torch.no_grad()
    def _run(self, probing: Probing) -> dict[str, Any]:
        trials = []
        for sources in self.choices:
            trial = probing.probe(sources).best_trial(self.setting.config.penalty)
            features = sum(probing.parts[source].branch.out_features for source in sources)
            trials.append(vars(trial) | {"guesses": trial.guesses.tolist(), "features": features})
        labels, groups = probing.held_out()
        return {"labels": labels.tolist(), "groups": groups.tolist(), "trials": trials}

"""Give the probe a run's images."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from spdlib.datasets import near_copy_groups
from spdlib.heads import head_class
from spdlib.probe import Probe
from spdlib.probe.fit import judged_images, kernel_sample
from spdlib.probe.held_out import join_bursts
from spdlib.probe.pooled import start_branch
from spdlib.training.features import FeatureCache
from spdlib.training.setting import Setting


class Probing:
    """A probe run's head, started from the training images, and probes on its sources."""

    @torch.no_grad()
    def __init__(self, setting: Setting, cache: FeatureCache) -> None:
        dataset, sources = setting.dataset, setting.config.sources or ()
        splits = [dataset.train, dataset.test, *([dataset.val] if dataset.val else [])]
        stored = list(dict.fromkeys(["last", *sources]))
        self.train, self.test, *val = setting.features(cache, splits, stored)
        #: When the features were ready, which is where the probe's own time begins.
        self.began = time.perf_counter()
        self.val, self.classes = next(iter(val), None), len(dataset.classes)
        sample = kernel_sample(self.train.labels)

        # Bursts are found on the last block's means, so that every head leaves out the same groups.
        means = torch.cat([x.mean((2, 3)) for x in self.train.batches("last", sample)])
        means = means.chunk(head_class(setting.config.head).layers, 1)[-1]
        self.groups = torch.tensor(near_copy_groups(dataset))
        self.groups[sample] = join_bursts(means, self.train.labels[sample], self.groups[sample])

        self.head = setting.new_head().to(setting.machine.device).eval()
        self.parts = {}
        for source, branch in self.head.branches.items():
            torch.manual_seed(setting.config.seed)
            self.parts[source] = start_branch(source, branch, self.train, sample)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The labels and the groups of the images on which trials are judged."""
        judged = judged_images(self.train, self.val)
        labels = (self.val or self.train).labels[judged]
        return labels, judged if self.val else self.groups[judged]

    def probe(self, sources: Sequence[str]) -> Probe:
        parts = [self.parts[source] for source in sources]
        return Probe(parts, self.train, self.classes, self.groups, self.val)

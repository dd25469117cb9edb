"""Give the probe a run's images."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from spdlib.datasets import near_copy_groups
from spdlib.heads import head_class
from spdlib.joined import JoinedHead
from spdlib.probe import Probe
from spdlib.probe.fit import judged_images, kernel_sample
from spdlib.probe.held_out import join_bursts
from spdlib.probe.pooled import start_branch
from spdlib.training.features import FeatureCache
from spdlib.training.setting import Setting


class Probing:
    """A probe run's head, started from the training images, and probes on its sources.

    `groups` are those of another head's `Probing` on the same images and the same cache.
    """

    @torch.no_grad()
    def __init__(self, setting: Setting, cache: FeatureCache, groups: Tensor | None = None) -> None:
        dataset = setting.dataset
        splits = [dataset.train, dataset.test, *([dataset.val] if dataset.val else [])]
        self.train, self.test, *val = setting.features(cache, splits, setting.probe_sources)
        began = time.perf_counter()
        self.val, self.classes = next(iter(val), None), len(dataset.classes)
        sample = kernel_sample(self.train.labels)
        self.groups = self._find_groups(setting, sample) if groups is None else groups

        head = setting.new_head().to(setting.machine.device).eval()
        self.parts = {}
        for source, branch in head.branches.items():
            torch.manual_seed(setting.config.seed)
            self.parts[source] = start_branch(source, branch, self.train, sample)
        #: What this took once the features were ready.
        self.seconds = time.perf_counter() - began

    def head(self, sources: Sequence[str]) -> JoinedHead:
        """The started head, with the branches of `sources` alone."""
        return JoinedHead({source: self.parts[source].branch for source in sources}).eval()

    def held_out(self) -> tuple[Tensor, Tensor]:
        """The labels and the groups of the images on which trials are judged."""
        judged = judged_images(self.train.labels, self.val.labels if self.val else None)
        labels = (self.val or self.train).labels[judged]
        return labels, judged if self.val else self.groups[judged]

    def probe(self, sources: Sequence[str]) -> Probe:
        parts = [self.parts[source] for source in sources]
        return Probe(parts, self.train, self.classes, self.groups, self.val)

    def _find_groups(self, setting: Setting, sample: Tensor) -> Tensor:
        """A number for each training image, which near-copies and shots of one scene share."""
        # Bursts are found on the last block's means, so that every head leaves out the same groups.
        means = torch.cat([x.mean((2, 3)) for x in self.train.batches("last", sample)])
        means = means.chunk(head_class(setting.config.head).layers, 1)[-1]
        groups = torch.tensor(near_copy_groups(setting.dataset))
        groups[sample] = join_bursts(means, self.train.labels[sample], groups[sample])
        return groups

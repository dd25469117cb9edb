"""Which runs are tried on a user's images, and which are then made of the winner."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from spdlib.backbone import outline, weight_tag
from spdlib.compare.outcome import Outcome
from spdlib.compare.ranking import BASELINE, Candidate, Ranking, in_points
from spdlib.datasets import Split, recognise
from spdlib.heads import head_class, list_heads
from spdlib.heads.options import Size, checked
from spdlib.heads.registry import Dim
from spdlib.probe.classifier import ENOUGH_TO_JUDGE
from spdlib.store import FROM_GRID
from spdlib.training import Run, RunConfig

#: The heads that are tried beside GAP, with their options. Notebook 16 gives the reasons.
DEFAULT_HEADS: dict[str, dict] = {"maxexp": {"power": 64, "centred": False}, "bcnn": {}}
#: On a ViT, this width serves them about as well as 256, with a quarter of the entries.
VIT_WIDTH = 128
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
SEEDS = 3
VAL_FRACTION = 0.25
SOURCE_WORDS = {"last": "last stage", "previous": "previous stage", "token": "class token"}


class Comparison:
    """Several heads on frozen backbones. Making this object checks the images and the settings.

    `shared` are parameters of `RunConfig` that every run gets. `seeds` is for heads with random
    parts. `epochs`, `learning_rate`, `flip` and `val_fraction` are for fine-tuning.
    `unused_settings` names those of them that were given although nothing uses them.
    """

    def __init__(
        self,
        heads: str | Sequence[str] | None = None,
        backbones: str | Sequence[str] = DEFAULT_BACKBONE,
        *,
        dim: Dim = "auto",
        seeds: int | None = None,
        fine_tune: bool = False,
        epochs: int | None = None,
        learning_rate: float | None = None,
        flip: bool | None = None,
        val_fraction: float | None = None,
        **shared: Any,
    ) -> None:
        heads, backbones = _as_list(heads or list(DEFAULT_HEADS)), _as_list(backbones)
        if not set(heads) - {BASELINE}:
            raise ValueError(f"heads must name one to compare with {BASELINE}: {list_heads()}")
        if shared.get("weights") and len(backbones) > 1:
            raise ValueError("weights are those of one backbone, so name only that one")
        shared["classes"] = shared.get("classes") and _as_list(shared["classes"])
        shared["dataset"] = shared.get("dataset") or _kind_of_dataset(shared)
        seed_count = SEEDS if seeds is None else checked("seeds", seeds, Size)
        tuning: dict[str, Any] = {"epochs": epochs, "learning_rate": learning_rate, "flip": flip}
        self.fine_tune_settings = tuning
        self.val_fraction = RunConfig(val_fraction=val_fraction, **tuning).val_fraction

        # A misspelt name is refused here, before any image is read.
        given = RunConfig(head=BASELINE, **shared)
        configs = [
            RunConfig(fit="probe", backbone=backbone, **shared | choice)
            for backbone in dict.fromkeys(map(weight_tag, backbones))
            for choice in _choices(heads, backbone, dim, given)
        ]
        feature_owner = Run(configs[0])
        feature_owner.check()
        self.data = feature_owner.dataset
        #: For each candidate, its run under each seed.
        self.runs: list[list[Run]] = []
        for config in configs:
            settings = config.model_dump(exclude_unset=True, exclude={"dataset"})
            run = feature_owner.variant(**settings)
            if config.backbone != feature_owner.config.backbone:
                feature_owner = run
            run.check()
            others = range(1, seed_count) if config.has_random_parts() else []
            self.runs.append([run, *(run.variant(seed=seed) for seed in others)])
        self.backbones = list(dict.fromkeys(_backbone_name(run) for run, *_ in self.runs))

        unused = {} if fine_tune else dict(tuning)
        if not fine_tune or len(self.data.val or []) >= ENOUGH_TO_JUDGE:
            unused["val_fraction"] = val_fraction
        if not any(config.has_random_parts() for config in configs):
            unused["seeds"] = seeds
        self.unused_settings = [name for name, value in unused.items() if value is not None]

    @property
    def setting(self) -> str:
        """The images and the backbones, for the note under a table or a figure."""
        backbones, size = " and ".join(self.backbones), self.runs[0][0].image_size
        return f"{self.data.root.name}; {backbones}, frozen, at {size} pixels."

    def rank(self) -> Ranking:
        """Try every candidate on held-out images. No test image has a say."""
        candidates = []
        for runs in self.runs:
            config, held_out = runs[0].config, [run.held_out for run in runs]
            reads = " + ".join(SOURCE_WORDS[source] for source in config.sources or [])
            if config.weighting:
                reads += f", weighted by {' and '.join(config.weighting)}"
            backbone = _backbone_name(runs[0]) if len(self.backbones) > 1 else ""
            candidates.append(Candidate(config.head, reads, backbone, held_out, runs[0]))
        return Ranking(candidates)

    def fit(self, candidate: Candidate) -> Outcome:
        """Fit a candidate to all the training images, and score it on the test images."""
        return Outcome(_fitted(candidate.run), candidate.label)

    def fine_tune(self, candidate: Candidate) -> tuple[Outcome | None, str]:
        """The candidate after gradient steps through its backbone, and what those gained.

        The gain is first measured on the validation images, and, if those are few, on a share of
        the training images too. If the steps clearly lose there, the outcome is None.
        """
        run, val = candidate.run, self.data.val or Split([], [])
        share, trial_data = None, replace(self.data, test=Split([], []))
        if len(val) < ENOUGH_TO_JUDGE:
            share = self.val_fraction or VAL_FRACTION
            trial_data = run.config.model_copy(update={"val_fraction": share}).load_dataset()
        # The trial is scored on the images that judge it, and never sees the real test images.
        trial_data = replace(trial_data, test=trial_data.test + val, val=None)
        before = Outcome(_fitted(run.variant(trial_data, val_fraction=share)), candidate.label)
        if not len(before.hits):
            return None, "No held-out image could judge fine-tuning, so the backbone stays frozen."
        gain = Outcome(self._continued(before.run), "").gain(before)
        words = f"On {len(before.hits):,} held-out images fine-tuning gains {in_points(gain)}"
        if gain.verdict == "lower":
            return None, f"{words}, so the backbone stays frozen."
        tuned = self._continued(_fitted(run))
        return Outcome(tuned, f"{candidate.label}, fine-tuned"), f"{words}."

    def fit_all(self, candidate: Candidate, fine_tuned: bool) -> Path:
        """The folder of one more fit, which takes in the validation and test images too."""
        data = replace(self.data, train=self.data.images, val=None, test=Split([], []))
        run = _fitted(candidate.run.variant(data))
        return (self._continued(run) if fine_tuned else run).folder

    def _continued(self, probe: Run) -> Run:
        changes = {"fit": "gradient", "penalty": None, "weights": None, **self.fine_tune_settings}
        return _fitted(probe.variant(start_from=probe.folder, **changes))


def _choices(
    heads: list[str], backbone: str, dim: Dim, given: RunConfig
) -> Iterator[dict[str, Any]]:
    """The candidates on one backbone. The first is the one to beat.

    Each head reads all the sources, with and without more weight on the centre of the image. GAP
    gets the same, so that a gain is the pooling's, and may also read a class token alone.
    """
    offers = outline(backbone)
    sources, attention = given.sources or offers.sources, ("attention",) * offers.has_attention
    if sources == ("token",):
        raise ValueError("no head pools the class token, so add last to the sources")
    weightings = [(*attention, "centre"), attention]
    if given.weighting is not None:
        weightings = [given.weighting]
    is_vit = "previous" not in offers.sources
    options = {head: DEFAULT_HEADS.get(head, {}) for head in [*heads, BASELINE]}
    if options.keys() <= {*DEFAULT_HEADS, BASELINE} and dim == "auto" and is_vit:
        dim = VIT_WIDTH
    # A head whose weights stay random is never the one to beat.
    for head in sorted(options, key=lambda head: head_class(head).needs_training):
        choice = {"head": head, "head_options": options[head], "sources": sources}
        for weighting in weightings if head_class(head).takes_weights else [()]:
            yield choice | {"dim": None if head == BASELINE else dim, "weighting": weighting}
    if "token" in offers.sources and not given.sources:
        alone = {"sources": ["token"], "weighting": []}
        yield {"head": BASELINE, "head_options": {}, "dim": None} | alone


def _kind_of_dataset(shared: dict[str, Any]) -> str:
    """A published dataset keeps its official split, unless the user says how to read the files."""
    is_own = any(map(shared.get, ["labels_from", "test_split", "groups_from", "exclude"]))
    return "folder" if is_own else recognise(str(shared.get("data_root")))


def _backbone_name(run: Run) -> str:
    config = run.config
    if not config.pretrained:
        return f"{config.backbone.partition('.')[0]} with random weights"
    return f"{config.backbone} with {config.weights.name}" if config.weights else config.backbone


def _fitted(run: Run) -> Run:
    (run.fit() / FROM_GRID).touch()  # The accuracy tables then leave this run to the comparison.
    return run


def _as_list(names: Any) -> list[str]:
    return next(csv.reader([names], skipinitialspace=True)) if isinstance(names, str) else names

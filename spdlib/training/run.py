"""A run, from its parameters to its finished folder."""

import copy
import time
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from spdlib import store
from spdlib.backbone import Backbone, create_backbone, outline, rebuild_backbone
from spdlib.datasets import Dataset, Split, check_images, image_groups
from spdlib.datasets.survey import content_hash
from spdlib.heads import head_class, head_source
from spdlib.images.views import probe_min_side, view_of
from spdlib.inference.familiar import remember, summarise
from spdlib.model import Model, backbone_sources, build_head
from spdlib.probe.held_out import (
    SAMPLE_SIZE,
    HeldOut,
    bursts_inflate_scores,
    join_bursts,
    shows_a_known_scene,
)
from spdlib.training import limits, progress
from spdlib.training.batches import Feed, Images, scoring_batches
from spdlib.training.config import MACHINE, NUMERICS_VERSION, SELECTION, RunConfig
from spdlib.training.features import FeatureCache, StoredFeatures, short_name
from spdlib.training.loop import Trainer
from spdlib.training.machine import Machine, set_up
from spdlib.training.scores import Scores, score
from spdlib.training.views import KeptViews

if TYPE_CHECKING:
    from spdlib.probe.classifier import ProbeClassifier

#: Probes that agree in these, and in their head's `layers`, read the same features.
_FEATURE_SETTINGS = {"backbone", "pretrained", "weights", "image_size", "fit", "amp", "device"}
_FOR_TIMM = {"drop_path_rate", "zero_init_last"}


def train(config: RunConfig, dataset: Dataset | None = None) -> Path:
    """Fit and score one run, unless it is finished, and return its folder."""
    return Run(config, dataset).fit()


def run_id(config: RunConfig, dataset: Dataset | None = None) -> str:
    """The `id` of a run, which names its folder."""
    return Run(config, dataset or config.load_dataset()).id


class Run:
    """One head on one backbone and one dataset. Each part is made when it is first needed.

    `dataset` is `config.load_dataset()`, for callers that have it already.
    """

    def __init__(self, config: RunConfig, dataset: Dataset | None = None) -> None:
        self.given, self.config = config, config.resolved()
        self.image_size = self.config.recipe.image_size
        self._kept = KeptViews(self.config.dataset, self.image_size, config.runs_dir / "cache")
        # The checks decode every image, and a probe takes its views from that same decoding.
        self._on_decoded = self._kept.keep if config.fit == "probe" else None
        self.dataset = dataset or self.config.load_dataset(self._on_decoded)
        self.id = self._identify()
        self._has_checked_images = False
        self._shares_with: Run | None = None

    def variant(self, dataset: Dataset | None = None, **changes: Any) -> "Run":
        """This run with other parameters, on its images or on another split of them.

        It repeats neither the checks of the images nor, if it can share them, the features.
        """
        config = RunConfig(**self.given.model_dump(exclude_unset=True) | changes)
        run = Run(config, dataset or self.dataset)
        run._has_checked_images = True
        if dataset is None and config.fit == "probe" and run._feature_key() == self._feature_key():
            run._shares_with = self
        return run

    # --- What the run starts from ---

    @cached_property
    def machine(self) -> Machine:
        return set_up(self.config)

    @cached_property
    def cache(self) -> FeatureCache:
        """The backbone with the weights that it starts from, and the features that it gives."""
        if self._shares_with:
            return self._shares_with.cache
        config, backbone = self.config, self._build_backbone()
        min_side = probe_min_side(self.image_size) if config.fit == "probe" else None
        if config.start_from:
            min_side = store.read_spec(config.start_from)["min_side"]
        view = {"dataset": config.dataset, "image_size": self.image_size, "min_side": min_side}
        view |= {"decoding": self.dataset.decoding, "least_ranges": self.dataset.least_ranges}
        return FeatureCache(backbone, backbone.spec | view, self.dataset, self.machine, self._kept)

    @cached_property
    def spec(self) -> dict[str, Any]:
        """The run's model.json."""
        config = self.config
        of_head = {"head", "dim", "head_options", "sources", "weighting"}
        reduction = "pca" if config.fit == "probe" else "learned"
        if config.start_from:
            reduction = store.read_spec(config.start_from)["reduction"]
        spec = self.cache.spec | config.model_dump(mode="json", include=of_head)
        if (source := head_source(config.head)) is not None:
            spec["head_code"] = store.digest(source)
        return spec | {"classes": self.dataset.classes, "reduction": reduction}

    @cached_property
    def folder(self) -> Path:
        """`runs_dir / id`, unless that holds a run on the weights that timm's tag had earlier."""
        config = self.config
        folder = config.runs_dir / self.id
        if store.is_finished(folder) and config.pretrained and not config.start_from:
            weights_hash = self.cache.weights_hash
            if store.read_result(folder)["backbone"]["weights_hash"] != weights_hash:
                return folder.with_name(f"{self.id}-{weights_hash[:6]}")
        return folder

    def check(self) -> None:
        """Refuse bad images, and settings that could not work, before any long work."""
        if not self._has_checked_images:
            check_images(self.dataset, self._on_decoded)
            self._has_checked_images = True
        limits.check(self.config, self.spec, self.cache)

    def features(self, split: Split, *, mirror: bool = False) -> StoredFeatures:
        """What the head reads of these images. Those that aren't stored yet are computed first."""
        features = self.cache.features(split, backbone_sources(self.spec), mirror)
        features.weighting = self.spec["weighting"]
        return features

    @cached_property
    def groups(self) -> Tensor:
        """A number for each training image. Images that belong together share one."""
        return self._shares_with.groups if self._shares_with else self.groups_of(self.dataset.train)

    def groups_of(self, split: Split) -> Tensor:
        """The groups that the files show, joined with the bursts that only the features do."""
        by_files = torch.tensor(image_groups(self.dataset, split), dtype=torch.long)
        if not split:
            return by_files
        return join_bursts(self._means(split), torch.tensor(split.labels), by_files)

    @cached_property
    def is_scored(self) -> Tensor:
        """Which test images count. In a split that we drew, a training scene's shots do not."""
        if self._shares_with:
            return self._shares_with.is_scored
        dataset = self.dataset
        if dataset.is_drawn and dataset.test:
            train = self._means(dataset.train), torch.tensor(dataset.train.labels)
            if bursts_inflate_scores(*train, torch.tensor(image_groups(dataset)), self.groups):
                return ~shows_a_known_scene(self._means(dataset.test), *train)
        return torch.ones(len(dataset.test), dtype=torch.bool)

    # --- The probe ---

    @cached_property
    def probe(self) -> "ProbeClassifier":
        """The probe, fitted to all the training images."""
        return self._new_probe().fit(**self._examples())

    @cached_property
    def sample_probe(self) -> "ProbeClassifier":
        """The probe of the sample that makes the choices. Up to its size, that is all images."""
        is_large = len(self.dataset.train) > SAMPLE_SIZE
        return self._new_probe().fit_sample(**self._examples()) if is_large else self.probe

    @cached_property
    def held_out(self) -> HeldOut:
        """`probe.held_out_`, which is stored for the next comparison."""
        path = self.cache.view_folder() / "held_out" / f"{self.id}.pt"
        with store.locked(path):
            if not path.exists():
                held_out = tuple(self.sample_probe.held_out_)
                with store.replacing(path) as file:
                    torch.save(held_out, file)
        return HeldOut(*torch.load(path, weights_only=True))

    # --- The fit ---

    def fit(self) -> Path:
        """Fit, score and save the model, unless that has been done, and return the folder.

        A stopped run resumes after its last whole epoch. If another process is on the same run,
        this one waits for it.
        """
        if store.is_finished(self.folder) and not torch.distributed.is_initialized():
            return self.folder
        start, machine = time.perf_counter(), self.machine
        if machine.rank > 0 and self.config.fit == "probe":  # One process is all that it needs.
            return self.folder
        self.check()
        environment = machine.environment(self._runs_on_stored_features())
        with store.locked(self.folder / "result.json") if machine.rank == 0 else nullcontext():
            # The first process decides for all, once it has the lock.
            is_finished = machine.rank == 0 and store.is_finished(self.folder)
            if not machine.total(torch.tensor(int(is_finished))):
                fit = self._fit_probe if self.config.fit == "probe" else self._take_steps
                model, scores, result = fit()
                timings = result["timings"]
                timings["setup"] = time.perf_counter() - start - timings["train"] - timings["test"]
                if machine.rank == 0:
                    self._save(model, scores, environment | result)
        return self.folder

    def _fit_probe(self) -> tuple[Model, Scores, dict[str, Any]]:
        test = Feed(self.features(self.dataset.test), self.machine)
        began = time.perf_counter()
        probe = self.probe
        self._check_unedited()
        model = Model(nn.Identity(), probe.head_, len(self.dataset.classes))
        solution = {"weight": torch.tensor(probe.coef_), "bias": torch.tensor(probe.intercept_)}
        model.to(self.machine.device).classifier.load_state_dict(solution)
        fitted = time.perf_counter()
        scores = score(model, test, self.is_scored, self.machine, 16, mirror=False)
        timings = {"train": fitted - began, "test": time.perf_counter() - fitted}
        of_epochs = [f"top{k}_best_on_test{flip}" for flip in ("", "_flip") for k in (1, 5)]
        result = dict.fromkeys(["best_epoch", "train_loss", *of_epochs]) | {
            "penalty": probe.held_out_.penalty,
            "held_out_loss": probe.held_out_.loss,
            "timings": timings | {"per_epoch": None, "per_batch": None},
            "history": [],
        }
        return model, scores, result

    def _take_steps(self) -> tuple[Model, Scores, dict[str, Any]]:
        config, dataset, is_scored = self.config, self.dataset, self.is_scored
        backbone: nn.Module
        if self._runs_on_stored_features():
            backbone = nn.Identity()
            train: Any = self.features(dataset.train, mirror=bool(config.flip))
            test: Any = self.features(dataset.test, mirror=True)
        else:
            # A copy, since the cache must go on giving the features of the starting weights.
            backbone, way = copy.deepcopy(self.cache.backbone), self.cache.preprocessing
            view = way.view(train=True, flip=bool(config.flip))
            train = Images(dataset.root, dataset.train, way, view, config.augmentation)
            test = Images(dataset.root, dataset.test, way)
        torch.manual_seed(config.seed)
        model = Model(backbone, build_head(self.spec, self.cache.channels), len(dataset.classes))
        self._check_unedited()
        if config.start_from:
            stored = store.read_weights(config.start_from)
            model.load_state_dict({name: stored[name] for name in model.state_dict()})
        feeds = Feed(train, self.machine), Feed(test, self.machine)
        trainer = Trainer(model, config, self.machine, *feeds, is_scored)
        if self.spec["reduction"] == "pca":  # It began as a probe, whose classes count the same.
            trainer.balance(torch.tensor(dataset.train.labels))
        scores, result = trainer.fit(self.folder / "checkpoint.pt")
        return trainer.model, scores, result

    def _save(self, model: Model, scores: Scores, of_the_fit: dict[str, Any]) -> None:
        config, dataset, cache, folder = self.config, self.dataset, self.cache, self.folder
        shared = cache.weights_file if self._runs_on_stored_features() else None
        store.write_model(
            folder, self.spec, model.state_dict(), self._familiarity_record(model), shared
        )
        predictions = {
            "labels": torch.tensor(dataset.test.labels, dtype=torch.long),
            "top_classes": scores.top_classes,
            "top_probabilities": scores.top_probabilities,
            "is_scored": self.is_scored,
        }
        store.write_tensors(folder / "predictions.safetensors", predictions)

        learnt = [*model.head.parameters(), *model.classifier.parameters()]
        tag = cache.backbone.tag
        result = {
            "run_id": folder.name,
            **{key: getattr(scores, key) for key in ("top1", "top5", "top1_flip", "top5_flip")},
            "n_train": len(dataset.train),
            "n_test": int(self.is_scored.sum()),
            "n_test_left_out": int((~self.is_scored).sum()),
            "n_classes": len(dataset.classes),
            "protocol": dataset.protocol,
            "is_sample": dataset.is_sample,
            "files": dataset.fingerprint(),
            "head_features": model.head.out_features,
            "head_parameters": sum(parameter.numel() for parameter in learnt),
            "config": config.model_dump(mode="json"),
            "backbone": {
                "tag": tag if config.pretrained else f"{tag.partition('.')[0]}, random weights",
                "cut": cache.backbone.cut,
                "out_channels": cache.backbone.out_channels,
                "weights_hash": cache.weights_hash,
            },
            "classes": dataset.classes,
        }
        store.write_json(folder / "result.json", result | of_the_fit)
        for name in ("checkpoint.pt", progress.FILE):
            (folder / name).unlink(missing_ok=True)

    # --- Details ---

    def _identify(self) -> str:
        """A readable prefix, and a hash of all that changes the result and of nothing else."""
        config, dataset = self.config, self.dataset
        # The dataset's fingerprint stands for the parameters that select its files.
        settings = config.model_dump(mode="json", exclude={*SELECTION, *MACHINE})
        settings |= {"files": dataset.fingerprint(), "numerics": NUMERICS_VERSION}
        settings["is_drawn"] = dataset.is_drawn
        if (source := head_source(config.head)) is not None:
            settings |= {"head": head_class(config.head).__name__, "head_source": source}
        if config.start_from:
            settings["start_from"] = store.read_result(config.start_from)["run_id"]
        if config.weights:
            if not config.weights.is_file():
                raise FileNotFoundError(f"weights: {config.weights} is not a file")
            settings["weights"] = content_hash(config.weights)
        if config.fit == "probe":
            settings["groups"] = [dataset.groups.get(path) for path in dataset.train.paths]
            settings["val"] = dataset.val and [dataset.split_hash(dataset.val), dataset.val.labels]
        prefix = f"{config.dataset}-{short_name(config.backbone)}-{settings['head']}"
        return f"{prefix}-s{config.seed}-{store.digest(settings)}"

    def _check_unedited(self) -> None:
        if self._identify() != self.id:
            raise RuntimeError(f"{self.config.head} was edited while this run was starting")

    def _feature_key(self) -> list[Any]:
        config = self.config
        seed = None if config.pretrained else config.seed
        return [config.model_dump(include=_FEATURE_SETTINGS), head_class(config.head).layers, seed]

    def _build_backbone(self) -> Backbone:
        """For stored features it has every source, so that other runs can share them."""
        config = self.config
        layers, sources = head_class(config.head).layers, backbone_sources(vars(config))
        if self._runs_on_stored_features():
            offers = outline(config.backbone)
            sources = [*offers.sources, *["attention"] * offers.has_attention]
        # Not every network takes these, so timm is given only those that were changed.
        options = config.model_dump(include=_FOR_TIMM, exclude_defaults=True)
        torch.manual_seed(config.seed)
        if not config.start_from:
            shape = self.image_size, layers, sources
            return create_backbone(
                config.backbone, config.pretrained, *shape, weights=config.weights, **options
            )
        backbone = rebuild_backbone(store.read_spec(config.start_from), layers, sources, **options)
        stored = store.read_weights(config.start_from)
        backbone.load_state_dict(
            {name: stored[f"backbone.{name}"] for name in backbone.state_dict()}
        )
        return backbone

    def _runs_on_stored_features(self) -> bool:
        """Stored features stand in for a backbone that is frozen, if its images don't vary."""
        config = self.config
        vary = config.augmentation or view_of(config.dataset).random_crop
        return config.fit == "probe" or (config.freeze_backbone and not vary)

    def _means(self, split: Split) -> Tensor:
        """The last block's mean over positions, by which every head finds the same bursts."""
        batches = self.cache.features(split, ["last"], mirror=False).batches()
        means = torch.cat([maps["last"].mean((2, 3)).cpu() for maps in batches])
        return means.chunk(head_class(self.config.head).layers, 1)[-1]

    @torch.no_grad()
    def _familiarity_record(self, model: Model) -> dict[str, Tensor] | None:
        """What the model keeps of its training images, as its final backbone sees them."""
        dataset, train, cache = self.dataset, self.dataset.train, self.cache
        if dataset.is_huge:
            return None
        if self._runs_on_stored_features():
            features: Any = cache.features(train, ["last"], mirror=False).batches()
        else:
            feed = Feed(Images(dataset.root, train, cache.preprocessing), self.machine)
            batches = feed(scoring_batches(range(len(train)), 16, mirror=False))
            features = (model.backbone.eval().maps(images) for images, _ in batches)
        summaries = torch.cat([*map(summarise, features)])
        groups = self.groups.tolist() if self.config.fit == "probe" else image_groups(dataset)
        return remember(summaries, train.labels, groups, dataset.image_hashes(train))

    def _new_probe(self) -> "ProbeClassifier":
        from spdlib.probe.classifier import ProbeClassifier  # scikit-learn is slow to import.

        config = self.config
        settings = config.model_dump(include={"head", "dim", "head_options", "penalty"})
        return ProbeClassifier(**settings, random_state=config.seed)

    def _examples(self) -> dict[str, Any]:
        train, val = self.dataset.train, self.dataset.val
        validation = (self.features(val), val.labels) if val else None
        examples = {"X": self.features(train), "y": train.labels, "groups": self.groups}
        return examples | {"validation": validation}

"""Turn an experiment into runs under a profile, and find their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch

from spdlib.backbone import create_backbone
from spdlib.datasets import DATASETS, Dataset, load_dataset, split_folders
from spdlib.grid.experiment import BestOf, Experiment, Method, collect, find_notebooks
from spdlib.grid.profiles import PAPER_DIM, departure, get_profile
from spdlib.heads import head_class
from spdlib.store import FROM_GRID, is_finished, read_result
from spdlib.training import Run, RunConfig
from spdlib.training.config import GRADIENT_ONLY, SELECTION

#: The parameters of 06_train that place a run in a table, so that no setting may change them.
_PLACE = {"dataset", "data_root", "backbone", "head", "dim", "seed", "runs_dir"}
#: The order in which runs are made.
PILOT, HEADLINE, OTHER, TIMED = range(4)


@dataclass(frozen=True)
class Cell:
    """One run, and where it stands in a table. Cells with the same `run_id` share the run."""

    experiment: str
    #: A dataset's name, or the name of a user's folder.
    dataset: str
    method: Method
    #: The width that the experiment declares. `dim` is the width that runs.
    paper_dim: int | None
    #: The parameters as 06_train is given them, and with nothing left to defaults.
    config: RunConfig
    resolved: RunConfig
    #: If the dataset was not found, `data` is None and `missing` says why.
    data: Dataset | None
    missing: str
    #: None without the data, and while a setting is still to be chosen.
    run_id: str | None
    #: The settings to choose, the runs on held-out images that it waits for, and their choice.
    choices: dict[str, BestOf] = field(default_factory=dict)
    trials: Sequence["Cell"] = ()
    chosen: dict[str, Any] = field(default_factory=dict)
    stage: int = OTHER

    backbone = property(lambda self: self.config.backbone)
    head = property(lambda self: self.config.head)
    options = property(lambda self: self.config.head_options)
    dim = property(lambda self: self.config.dim)
    seed = property(lambda self: self.config.seed)
    departure = cached_property(lambda self: departure(self.config))

    @property
    def folder(self) -> Path:
        if self.run_id is None:
            raise ValueError(f"{self} has no folder yet: {self.missing or 'its trials come first'}")
        return self.config.runs_dir / self.run_id

    @property
    def done(self) -> bool:
        return self.run_id is not None and is_finished(self.folder)

    def result(self) -> dict[str, Any]:
        """The run's result.json, which is empty until the run has finished."""
        return read_result(self.folder) if self.done else {}

    def is_among(self, wanted: Mapping[Any, Sequence[str]]) -> bool:
        """Whether each of the lists "tables", "datasets", "backbones" and "heads" has this cell."""
        return all(self.place[axis] in names for axis, names in wanted.items())

    @property
    def place(self) -> dict[str, str]:
        where = {"tables": self.experiment, "datasets": self.dataset}
        return where | {"backbones": self.backbone, "heads": self.head}

    def __str__(self) -> str:
        settings = self.method.settings | self.options | self.chosen
        settings |= {"head_options": None, "dim": self.dim, "seed": self.seed or None}
        words = [f"{name}={value}" for name, value in settings.items() if value is not None]
        fit = self.config.fit + (", on held-out images" if self.config.val_fraction else "")
        return " ".join([self.dataset, self.backbone, self.head, *words, f"({fit})"])


class Grid:
    """Experiments under one profile. `overrides` replace fields of the `Profile`."""

    def __init__(
        self,
        profile: str,
        data_root: str | Path | None = None,
        runs_dir: str | Path = "runs",
        **overrides: Any,
    ) -> None:
        self.profile = get_profile(profile, **overrides)
        _refuse_place(self.profile.settings, "head_options")
        # load_dataset would take such a folder for each of the papers' datasets in turn.
        if data_root and Path(data_root).is_dir() and split_folders(Path(data_root)):
            raise ValueError(
                f"{data_root} is one dataset. Name the folder above the datasets with DATA=, "
                "or your own images with FOLDERS="
            )
        self.data_root, self.runs_dir = data_root, Path(runs_dir)
        #: The parameters with which a notebook makes this same grid.
        self.parameters: dict[str, Any] = {"profile": profile, "overrides": overrides}
        self.parameters |= {"data_root": data_root and str(data_root), "runs_dir": str(runs_dir)}
        self.folders = {_name(folder): folder for folder in self.profile.folders}
        if len(self.folders) < len(self.profile.folders):
            raise ValueError("two of the folders have the same name, so tables would mix them up")
        self._loaded: dict[str, tuple[Dataset | None, str]] = {}

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "Grid":
        """The grid that a notebook makes from these parameters. It must have datasets to list."""
        folders = parameters.get("data_root"), parameters.get("runs_dir", "runs")
        grid = cls(parameters["profile"], *folders, **parameters.get("overrides", {}))
        if not grid.datasets():
            raise ValueError(
                f"no dataset was found in {grid.data_root or 'data'}. Name their folder with DATA=,"
                " download them with `make data`, or add your own images with FOLDERS="
            )
        return grid

    @cached_property
    def experiments(self) -> dict[str, Experiment]:
        """The experiments that the notebooks in notebooks/ declare, by name."""
        return collect(find_notebooks(), self.parameters)

    def experiment(self, name: str) -> Experiment:
        if name not in self.experiments:
            raise ValueError(f"unknown table {name!r}; choose from {', '.join(self.experiments)}")
        return self.experiments[name]

    def cells(self, experiment: Experiment | str) -> list[Cell]:
        """The cells of an experiment, or of the one with that name, in the order of its rows."""
        if isinstance(experiment, str):
            experiment = self.experiment(experiment)
        profile, seeds = self.profile, range(max(self.profile.seeds, experiment.seeds))
        # Rows can coincide once the profile has replaced their datasets, backbones and widths. So
        # can seeds, because a probe with nothing random in it has only one.
        unique: dict[tuple, Cell] = {}
        for block in experiment.blocks:
            datasets = self.datasets() if profile.datasets else [*block.datasets, *self.folders]
            backbones = profile.backbones or block.backbones
            for backbone, method, dataset, seed in product(backbones, block.rows, datasets, seeds):
                cell = self._cell(experiment, backbone, method, dataset, seed)
                row = (backbone, method.head, repr(method.settings), cell.dim)
                unique.setdefault((*row, dataset, cell.resolved.seed), cell)
        return list(unique.values())

    def select(self, tier: str = "core") -> list[Cell]:
        """The cells to run: those that the profile's `only` names, within the tier.

        The tier "core" keeps what each experiment calls its core. A list in `only` is used in the
        place of the core's list of the same kind, and a table that `only` names runs whole.
        """
        if tier not in ("core", "all"):
            raise ValueError(f"unknown tier {tier!r}; choose core or all")
        only, cells = self.profile.only, []
        if not self.experiments and "tables" not in only:  # The notebooks measure for themselves.
            return []
        for experiment in map(self.experiment, only.get("tables", self.experiments)):
            core = True if tier == "all" or "tables" in only else experiment.core
            if core is not False:
                wanted: dict[Any, Sequence[str]] = {} if core is True else dict(core)
                if "datasets" in wanted:
                    wanted["datasets"] = [*wanted["datasets"], *self.folders]
                cells += [cell for cell in self.cells(experiment) if cell.is_among(wanted | only)]
        for axis in sorted(only.keys() - {"tables"}):
            if absent := set(only[axis]) - {cell.place[axis] for cell in cells}:
                offered = sorted({cell.place[axis] for cell in self.everything()})
                raise ValueError(
                    f"no run of tier {tier} is left for {', '.join(sorted(absent))}. "
                    f"With TIER=all the grid has these {axis}: {', '.join(offered)}"
                )
        return cells

    def everything(self) -> list[Cell]:
        return [cell for name in self.experiments for cell in self.cells(name)]

    def other_runs(self) -> list[Path]:
        """The folders of the finished runs that were made by calling 06_train directly."""
        folders = [folder for folder in sorted(self.runs_dir.glob("*")) if is_finished(folder)]
        folders = [folder for folder in folders if not (folder / FROM_GRID).exists()]
        shown = {cell.run_id for cell in self.everything()} if folders else set()
        return [folder for folder in folders if folder.name not in shown]

    def datasets(self) -> list[str]:
        """The datasets on which experiments can be listed. Under `paper` some may be missing."""
        found = [name for name in self.profile.datasets if self.load(name)[0] is not None]
        return [*(found if self.profile.datasets else DATASETS), *self.folders]

    def load(
        self, dataset: str, settings: Mapping[str, Any] | None = None
    ) -> tuple[Dataset | None, str]:
        """A dataset as this profile uses it, or None and the reason. Each is read only once."""
        settings = settings or self._source(dataset) | self.profile.settings
        selection = {key: settings.get(key) for key in SELECTION}
        key = repr([dataset, selection])
        if key not in self._loaded:
            try:
                self._loaded[key] = load_dataset(settings["dataset"], **selection), ""
            except FileNotFoundError as error:
                if dataset in self.folders:
                    raise
                self._loaded[key] = None, str(error)
        return self._loaded[key]

    @cached_property
    def pilot(self) -> list[Cell]:
        """iSICE with each of the profile's normalisations, on held-out training images of Birds."""
        names, held_out = self.profile.normalisations, self.profile.held_out
        backbone = (self.profile.backbones or ["resnet50"])[0]
        methods = [Method("isice", normalise=name, val_fraction=held_out) for name in names]
        cells = [self._cell(Experiment("pilot"), backbone, m, "birds", 0) for m in methods]
        return [replace(cell, stage=PILOT) for cell in cells] if len(cells) > 1 else []

    def normalisation(self) -> tuple[str | None, str]:
        """iSICE's `normalise`, which is None until the pilot has ended, and a sentence on why."""
        names, pilot = self.profile.normalisations or ["root_trace"], self.pilot
        if not pilot or pilot[0].missing:
            reason = f", because the trials of {', '.join(names)} need Birds" * bool(pilot)
            return names[0], f"iSICE runs with normalise={names[0]}{reason}."
        where = f"on held-out training images of Birds with {pilot[0].backbone}"
        if not all(cell.done for cell in pilot):
            skip = f"SET=normalise={names[0]} would skip that"
            return None, f"iSICE first tries normalise={', '.join(names)} {where}; {skip}."
        scores = {cell.options["normalise"]: cell.result()["top1"] for cell in pilot}
        best = max(names, key=scores.__getitem__)
        listed = ", ".join(f"{name} {score:.1f}%" for name, score in scores.items())
        return best, f"iSICE runs with normalise={best}, the best {where} ({listed})."

    def _source(self, dataset: str) -> dict[str, Any]:
        """The parameters of 06_train that select a dataset's images."""
        return {
            "dataset": "folder" if dataset in self.folders else dataset,
            "data_root": self.folders.get(dataset, self.data_root),
            "classes": self.profile.classes.get(dataset),
            **self.profile.dataset_settings.get(dataset, {}),
        }

    def _settings(
        self, experiment: Experiment, backbone: str, method: Method, dataset: str
    ) -> dict[str, Any]:
        """A run's parameters and head options, of which some may still be a `BestOf`."""
        profile = self.profile
        _refuse_place(experiment.settings | method.settings)
        settings = profile.recipe | self._source(dataset)
        settings |= profile.backbone_settings.get(backbone, {})
        # A probe would ignore a rate or a schedule, and give the same score for each.
        rows = [row.settings for block in experiment.blocks for row in block.rows]
        needs_steps = set(experiment.settings).union(*rows) & {*GRADIENT_ONLY, "start_from"}
        if needs_steps or profile.settings.get("freeze_backbone") is False:
            settings["fit"] = "gradient"
        settings |= experiment.settings | profile.settings | method.settings
        frozen_steps = settings.get("fit") != "probe" and settings.get("freeze_backbone")
        if frozen_steps and profile.learning_rates and not settings.get("val_fraction"):
            settings.setdefault("learning_rate", BestOf(*profile.learning_rates))
        return settings

    def _cell(
        self, experiment: Experiment, backbone: str, method: Method, dataset: str, seed: int
    ) -> Cell:
        """The cell with its settings chosen, or with no `run_id` while it waits for trials."""
        settings, pilot, is_ready = self._settings(experiment, backbone, method, dataset), [], True
        is_open = "normalise" not in settings | settings.get("head_options", {})
        if method.head == "isice" and is_open and not experiment.timed:
            pilot, (normalise, _) = self.pilot, self.normalisation()
            is_ready = normalise is not None
            if normalise not in (None, "root_trace"):  # The head's default goes without saying.
                settings["normalise"] = normalise

        def cell(chosen: dict[str, Any], is_ready: bool, **changes: Any) -> Cell:
            given = settings | chosen | changes | {"backbone": backbone, "head": method.head}
            paper_dim, dim = self._widths(experiment, method, given)
            config = self._config(given | {"dim": dim})
            data, missing = self.load(dataset, given)
            run = Run(config, data) if data and is_ready else None
            resolved, run_id = (run.config, run.id) if run else (config.resolved(), None)
            place = (experiment.name, dataset, method, paper_dim)
            made = Cell(*place, config, resolved, data, missing, run_id, chosen=chosen)
            is_headline = experiment.headline and made.is_among(experiment.headline)
            stage = TIMED if experiment.timed else HEADLINE if is_headline else OTHER
            return replace(made, trials=pilot, stage=stage)

        choices = {name: value for name, value in settings.items() if isinstance(value, BestOf)}
        if not choices:
            return cell({}, is_ready, seed=seed)
        if settings.get("val_fraction"):
            raise ValueError(
                f"with val_fraction, the images that choose {', '.join(choices)} would also score "
                "it; set one value for it, or leave val_fraction out"
            )
        trials = [
            cell(dict(zip(choices, row, strict=True)), is_ready, val_fraction=self.profile.held_out)
            for row in product(*(choice.values for choice in choices.values()))
        ]
        if all(trial.done for trial in trials):
            final = cell(max(trials, key=lambda t: t.result()["top1"]).chosen, True, seed=seed)
        else:
            final = replace(cell(trials[0].chosen, False, seed=seed), chosen={})
        return replace(final, choices=choices, trials=[*pilot, *trials])

    def _widths(
        self, experiment: Experiment, method: Method, settings: dict[str, Any]
    ) -> tuple[int | None, int | None]:
        """The declared width, and the width that runs under this profile."""
        declared = head_class(method.head).default_dim if method.dim == "auto" else method.dim
        if not isinstance(declared, int):
            return declared, declared
        scale = min(self.profile.dim, experiment.dim or self.profile.dim)
        dim = max(1, declared * scale // PAPER_DIM)
        # On frozen features, a matrix wider than the backbone's channels holds nothing more.
        if settings.get("freeze_backbone") or settings.get("fit") == "probe":
            dim = min(dim, _channels(settings["backbone"]))
        return declared, min(dim, self.profile.widest.get(method.head, dim))

    def _config(self, settings: dict[str, Any]) -> RunConfig:
        """Whatever is no parameter of 06_train is an option of the head."""
        parameters = {k: v for k, v in settings.items() if k in RunConfig.model_fields}
        options = {k: v for k, v in settings.items() if k not in parameters}
        if unknown := sorted(options.keys() & self.profile.settings.keys()):
            raise ValueError(
                f"06_train has no parameter {unknown[0]!r}; docs/training.md lists its parameters"
            )
        options |= parameters.get("head_options", {})
        parameters |= {"head_options": options, "runs_dir": self.runs_dir}
        return RunConfig.model_validate(parameters)


def _refuse_place(settings: Mapping[str, Any], *others: str) -> None:
    if taken := sorted(settings.keys() & {*_PLACE, *others}):
        raise ValueError(f"the grid sets {', '.join(taken)} itself; see docs/reproduce.md")


def _name(folder: Path) -> str:
    """A folder called "birds" must not be compared with the papers' Birds."""
    name = folder.expanduser().resolve().name
    return f"{name} (folder)" if name in DATASETS else name


@cache
def _channels(backbone: str) -> int:
    with torch.device("meta"):
        return create_backbone(backbone, pretrained=False, image_size=224).out_channels

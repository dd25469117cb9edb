"""A run's parameters, and the recipe that fills those left unset."""

import json
import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from spdlib.backbone import SOURCES, outline, weight_tag
from spdlib.datasets import DATASETS, Dataset, load_dataset
from spdlib.heads import create_head, head_class, head_settings, list_heads
from spdlib.model import WEIGHTINGS
from spdlib.store import is_finished, read_result

#: Raise this when a change to spdlib changes what a run computes: every run then gets a new id.
NUMERICS_VERSION = 2

_Size = Annotated[int, Field(ge=1)]
_Rate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Share = Annotated[float, Field(ge=0, lt=1)]
_Decay = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Recipe:
    """AdamW's settings and the schedule. The rates drop tenfold after each milestone epoch."""

    learning_rate: float
    classifier_factor: float
    weight_decay: float
    classifier_weight_decay: float
    batch_size: int
    epochs: int = 100
    milestones: tuple[int, ...] = (15, 30)
    image_size: int = 448


# The first four are the settings of the iSICE authors' scripts.
VGG = Recipe(1.2e-4, 5.0, 1e-4, 0.0, 65)
RESNET = Recipe(1.2e-4, 5.0, 1e-4, 1e-4, 50)
MODERN = Recipe(5e-5, 1.0, 0.05, 0.05, 50)
FROM_SCRATCH = Recipe(1e-2, 1.0, 1e-4, 1e-4, 50, milestones=(15, 30, 45))
FROZEN = Recipe(1e-2, 1.0, 1e-4, 1e-4, 32, epochs=10)
# The rate is for steps that begin at a finished run; docs/training.md says how it was chosen.
CONTINUED = Recipe(3e-6, 1.0, 1e-4, 1e-4, 32, epochs=10)

#: The parameters that a probe has no use for.
GRADIENT_ONLY = {field.name for field in fields(Recipe)} - {"image_size"}
GRADIENT_ONLY |= {"accumulation_steps", "freeze_batch_norm", "flip", "compile", "tensorboard"}
#: The parameters that add to the recipe. At their defaults they leave it as it is.
ADDITIONS = {"schedule", "warmup_epochs", "label_smoothing", "augmentation"}
ADDITIONS |= {"drop_path_rate", "zero_init_last"}
GRADIENT_ONLY |= ADDITIONS
#: The parameters that select a run's images.
SELECTION: tuple[str, ...] = (
    "data_root",
    "classes",
    "protocol",
    "val_fraction",
    "labels_from",
    "test_split",
)
SELECTION += ("groups_from", "exclude")
#: The parameters that say where and how fast a run computes. They are no part of its id.
MACHINE = ("device", "workers", "compile", "tensorboard", "runs_dir")
_ARCHITECTURE = ["head", "backbone", "pretrained", "head_options", "dim", "image_size"]
_ARCHITECTURE += ["sources", "weighting"]


class RunConfig(BaseModel):
    """The parameters of notebook 06_train, described in docs/training.md."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    dataset: str = "demo"
    data_root: Path | None = None
    classes: list[str] | None = None
    protocol: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    labels_from: int | str | None = None
    test_split: int | str | None = None
    groups_from: int | str | None = None
    exclude: str | list[str] | None = None

    backbone: Annotated[str, Field(pattern=r"^(hf-hub:[\w.-]+/)?\w[\w.@-]*$")] = "resnet18"
    pretrained: bool = True
    weights: Path | None = None
    freeze_backbone: bool = False
    head: str = "isice"
    head_options: dict[str, Any] = {}
    dim: Any = "auto"  # checked with the head's options
    sources: tuple[Literal["last", "previous", "token"], ...] | None = None
    weighting: tuple[Literal["attention", "centre"], ...] | None = None

    fit: Literal["gradient", "probe"] = "gradient"
    penalty: _Rate | None = None
    start_from: Path | None = None

    # None: from the recipe.
    image_size: Annotated[int, Field(ge=32, le=2048)] | None = None
    epochs: _Size | None = None
    batch_size: Annotated[int, Field(ge=2)] | None = None
    learning_rate: _Rate | None = None
    classifier_factor: _Rate | None = None
    weight_decay: _Decay | None = None
    classifier_weight_decay: _Decay | None = None
    milestones: tuple[_Size, ...] | None = None

    flip: bool | None = None
    schedule: Literal["steps", "cosine"] = "steps"
    warmup_epochs: Annotated[int, Field(ge=0)] = 0
    label_smoothing: _Share = 0.0
    augmentation: Literal["TrivialAugmentWide", "RandAugment", "AutoAugment", "AugMix"] | None = (
        None
    )
    drop_path_rate: _Share | None = None
    zero_init_last: bool = True

    accumulation_steps: _Size = 1
    freeze_batch_norm: bool = False
    amp: bool = True
    seed: Annotated[int, Field(ge=0)] = 0

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    workers: Annotated[int, Field(ge=0)] | None = None
    compile: bool = False
    tensorboard: bool = False
    runs_dir: Path = Path("runs")

    @field_validator("*", mode="before")
    @classmethod
    def _from_command_line(cls, value: Any, info: ValidationInfo) -> Any:
        """`papermill -p` gives only None, bools, numbers and strings, whatever was meant."""
        name = str(info.field_name)
        if isinstance(value, bool) and cls.model_fields[name].annotation not in (bool, bool | None):
            raise ValueError("this is not a True/False setting")
        if name in ("data_root", "runs_dir", "start_from", "weights") and value is not None:
            return str(Path(str(value)).expanduser())
        if name in ("sources", "weighting") and isinstance(value, str):
            return re.findall(r"\w+", value)
        if name in ("head_options", "classes", "milestones") and isinstance(value, str):
            try:
                return json.loads(value)
            except json.JSONDecodeError:
                example = '{"iterations": 3}' if name == "head_options" else '["a", "b"] or [5, 8]'
                raise ValueError(f"expected JSON, such as {example}") from None
        return {} if name == "head_options" and value is None else value

    @field_validator("head_options")
    @classmethod
    def _read_exponents(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The YAML of `papermill -y` leaves 1e-3 a string."""
        exponent = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")
        return {k: float(v) if exponent.fullmatch(str(v)) else v for k, v in options.items()}

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.dataset not in DATASETS:
            raise ValueError(f"unknown dataset {self.dataset!r}; choose from {', '.join(DATASETS)}")
        if "dim" in self.head_options:
            raise ValueError("dim is a parameter of its own, not one of head_options")
        if self.fit == "probe" and self.start_from:
            raise ValueError('start_from is for fit="gradient": a probe has no starting point')
        if self.fit == "probe" and self.dim == 1:
            raise ValueError("a probe scales each vector to unit length, so dim must be at least 2")
        if self.weights and (self.start_from or not self.pretrained):
            raise ValueError("weights go with neither start_from nor pretrained=False")
        if self.weighting and not head_class(self.head).takes_weights:
            raise ValueError(f"the head {self.head!r} can't weigh positions; leave out weighting")
        if self.schedule == "cosine" and self.milestones:
            raise ValueError('milestones are for schedule="steps"; leave them out with "cosine"')
        if self.sources is not None and not self.sources:
            raise ValueError(f"sources must name at least one of {', '.join(SOURCES)}")
        if self.warmup_epochs and self.warmup_epochs > (epochs := self.recipe.epochs):
            raise ValueError(f"warmup_epochs is {self.warmup_epochs}, but epochs is only {epochs}")
        head_settings(self.head, self.dim, **self.head_options)
        return self

    @property
    def recipe(self) -> Recipe:
        """The given settings, and the recipe's for those that are None."""
        if self.start_from or self.freeze_backbone:
            base = CONTINUED if self.start_from else FROZEN
            base = replace(base, milestones=(round(0.8 * (self.epochs or base.epochs)),))
        elif not self.pretrained:
            rate = 1e-3 if self.head == "isqrt_cov" else FROM_SCRATCH.learning_rate
            base = replace(FROM_SCRATCH, learning_rate=rate)
        elif self.backbone.startswith("vgg"):
            base = VGG
        else:
            base = RESNET if re.search("resne[xs]?t", self.backbone) else MODERN
        base = replace(base, image_size=DATASETS[self.dataset].image_size)
        given = {field.name: getattr(self, field.name) for field in fields(Recipe)}
        recipe = replace(base, **{k: v for k, v in given.items() if v is not None})
        reached = sorted(epoch for epoch in recipe.milestones if epoch < recipe.epochs)
        return replace(recipe, milestones=tuple(reached) if self.schedule == "steps" else ())

    def resolved(self) -> Self:
        """The same run with nothing left to defaults, and with `ignored` ones back at theirs."""
        config = self._inheriting()
        dim, options = head_settings(config.head, config.dim, **config.head_options)
        tag = weight_tag(config.backbone)
        sources = config.sources or ["last"]
        if config.fit == "probe" and not config.sources and "token" in outline(tag).sources:
            sources = ["last", "token"]
        update = {"backbone": tag, "dim": dim, "head_options": options, **asdict(config.recipe)}
        update["sources"] = tuple(source for source in SOURCES if source in sources)
        update["weighting"] = tuple(name for name in WEIGHTINGS if name in (config.weighting or ()))
        # A user's classes may be each other's mirror images, as left and right hands are.
        update["flip"] = config.dataset != "folder" if config.flip is None else config.flip
        update["freeze_backbone"] = config.freeze_backbone or config.fit == "probe"
        return config.model_copy(
            update=update | {name: _default(name) for name in config._unused()}
        )

    def ignored(self) -> list[str]:
        """The parameters that were given a value which has no effect on this run."""
        return sorted(name for name in self._unused() if getattr(self, name) != _default(name))

    def has_random_parts(self) -> bool:
        """Whether a probe depends on the seed, through a random backbone, sketch or codebook."""
        dim = head_settings(self.head, self.dim, **self.head_options)[0]
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            width = dim or 64 * self.head_options.get("redro", 1)
            create_head(self.head, width, None, **self.head_options)
            return not (self.pretrained and before.equal(torch.get_rng_state()))

    def load_dataset(self, on_decoded: Any = None) -> Dataset:
        """The images that this run trains on and scores."""
        config = self._inheriting()
        selection = {name: getattr(config, name) for name in SELECTION}
        return load_dataset(config.dataset, **selection, on_decoded=on_decoded)

    def _unused(self) -> set[str]:
        if self.fit == "gradient":
            idle = {
                "penalty": True,
                "drop_path_rate": self.freeze_backbone,
                "zero_init_last": self.freeze_backbone or self.pretrained or self.start_from,
            }
            return {name for name, is_idle in idle.items() if is_idle}
        return GRADIENT_ONLY if self.has_random_parts() else GRADIENT_ONLY | {"seed"}

    def _inheriting(self) -> Self:
        """This config with the architecture of `start_from`, and its choice of images."""
        if self.start_from is None:
            return self
        if not is_finished(self.start_from):
            raise FileNotFoundError(f"start_from {self.start_from} is not a finished run's folder")
        stored = read_result(self.start_from)["config"]
        if stored["head"] not in list_heads():
            # A folder never gets to name a file that is then executed.
            if self.head in list_heads():
                raise ValueError(
                    f"{self.start_from} was trained with the head {stored['head']!r}, which is not "
                    "part of spdlib; if you trust its code, name it as this run's head too"
                )
            stored["head"] = self.head
        start = RunConfig(**stored | {"start_from": None})
        names = [*_ARCHITECTURE]
        given = {name for name in self.model_fields_set if getattr(self, name) is not None}
        if "dataset" not in given:
            names += ["dataset", *SELECTION]
        elif self.dataset == start.dataset:
            names += [name for name in SELECTION if name != "data_root"]
        unset = [name for name in names if name not in given]
        config = self.model_copy(update={name: getattr(start, name) for name in unset})
        ours, its = config, start
        if config.head == start.head:  # The options of another head could not be spelt out.
            ours, its = config.model_copy(update={"start_from": None}).resolved(), start.resolved()
        for name in _ARCHITECTURE:
            if getattr(ours, name) != getattr(its, name):
                raise ValueError(
                    f"{name} is {getattr(ours, name)!r}, but {getattr(its, name)!r} in start_from "
                    f"{self.start_from}; leave it out to take that run's"
                )
        # Steps from a frozen run must see the batch statistics that its head was fitted to.
        frozen = self.freeze_batch_norm or start.freeze_backbone or start.freeze_batch_norm
        return config.model_copy(update={"freeze_batch_norm": frozen})


def _default(name: str) -> Any:
    return RunConfig.model_fields[name].default

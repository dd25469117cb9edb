"""Profiles say what stands in for an experiment's datasets, backbones, widths and recipe."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from spdlib.datasets import OFFICIAL
from spdlib.report.results import PAPER_DIM
from spdlib.training.config import MACHINE, RunConfig


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    #: What a table or figure says about the runs behind it.
    description: str
    #: If any are listed, those that are found replace every experiment's own datasets.
    datasets: list[str] = []
    #: If any are listed, they replace every experiment's own backbones.
    backbones: list[str] = []
    #: The width that stands in for 256. Other widths scale with it.
    dim: Annotated[int, Field(gt=0, multiple_of=32)] = PAPER_DIM
    #: The largest width for each head that is too slow at the others.
    widest: dict[str, PositiveInt] = {}
    seeds: PositiveInt = 1
    #: Parameters of 06_train for every run, and for the runs on one dataset or one backbone.
    recipe: dict[str, Any] = {}
    dataset_settings: dict[str, dict[str, Any]] = {}
    backbone_settings: dict[str, dict[str, Any]] = {}
    #: A run that takes gradient steps on a frozen backbone uses the best of these rates.
    learning_rates: list[float] = []
    #: iSICE runs with the one of these values of `normalise` that wins the trials of `Grid.pilot`.
    normalisations: list[str] = []
    #: The share of the training images on which a setting is chosen.
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.25
    #: The dataset or backbone whose published numbers are shown beside one that has none.
    stands_for: dict[str, str] = {"demo": "birds", "resnet18": "resnet50"}

    # The remaining fields are the user's, and come from the Makefile's variables.
    #: Parameters of 06_train that replace those of the recipe and of each experiment.
    settings: dict[str, Any] = {}
    #: Image folders that join every experiment as datasets.
    folders: list[Path] = []
    #: Heads named as "my_file.py:MyHead", for a notebook to add to its experiment.
    own_heads: list[str] = []
    #: The classes to keep, for each dataset that is not used whole.
    classes: dict[str, list[str]] = {}
    #: What was asked for by name. Nothing else runs, and nothing else is shown as "not run".
    only: dict[Literal["tables", "datasets", "backbones", "heads"], list[str]] = {}


PROFILES = {
    profile.name: profile
    for profile in [
        Profile(
            name="demo",
            description="built-in image patches and a frozen backbone",
            datasets=["demo"],
            backbones=["resnet18"],
            dim=32,
            recipe={"fit": "probe", "freeze_backbone": True, "epochs": 4},
            learning_rates=[3e-3, 3e-2],
        ),
        Profile(
            name="quick",
            description="real images and a frozen backbone",
            datasets=list(OFFICIAL),
            backbones=["resnet18"],
            widest={"sice": 128},
            recipe={"fit": "probe", "freeze_backbone": True, "image_size": 224, "epochs": 6},
            learning_rates=[1e-4, 1e-3, 1e-2, 1e-1],
        ),
        Profile(
            name="paper",
            description="the papers' datasets and recipe, trained end to end",
            # The authors' code has had all three, and which one made their tables is unknown.
            normalisations=["root_trace", "trace", "covariance"],
            dataset_settings={
                "dtd": {"protocol": "paper"},
                # The pretrained weights have seen these images.
                "imagenet100": {"pretrained": False},
                "mini_imagenet": {"pretrained": False},
            },
            # The authors build torchvision's networks, and these are where timm's differ.
            backbone_settings={
                "resnet50": {"zero_init_last": False},
                "resnet101": {"zero_init_last": False},
                "resnext101_32x8d": {"zero_init_last": False},
                "convnext_tiny": {"drop_path_rate": 0.1},
                "swin_tiny_patch4_window7_224": {"drop_path_rate": 0.2},
                "swin_base_patch4_window7_224": {"drop_path_rate": 0.5},
            },
        ),
    ]
}


def get_profile(name: str, **overrides: Any) -> Profile:
    """The profile `name`, with `overrides` in the place of its fields."""
    if name not in PROFILES:
        raise ValueError(f"unknown profile {name!r}; choose from {', '.join(PROFILES)}")
    return Profile(**PROFILES[name].model_dump() | overrides)


def departure(config: RunConfig) -> str:
    """How a run's training differs from the authors', which is empty if it doesn't."""
    paper, architecture = PROFILES["paper"], config.backbone.partition(".")[0]
    place = config.model_dump(include={"dataset", "backbone", "head", "head_options", "dim"})
    place |= paper.dataset_settings.get(config.dataset, {})
    published = RunConfig.model_construct(**place | paper.backbone_settings.get(architecture, {}))
    ours, theirs = (vars(run) | asdict(run.recipe) for run in (config, published))
    # Another split is still the same recipe. A sample is told by its numbers of images.
    free = {*MACHINE, "seed", "amp", "data_root", "protocol", "classes"}
    if changed := [name for name in ours if name not in free and ours[name] != theirs[name]]:
        return f"the published recipe has another {', '.join(changed)}"
    if not config.pretrained and architecture.startswith("vgg"):
        return "from scratch, the authors' VGG keeps its two hidden layers"
    if not config.pretrained and architecture.startswith("swin"):
        return "the authors never train Swin from scratch"
    return ""

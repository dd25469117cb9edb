# ---
# jupyter:
#   jupytext:
#     notebook_metadata_filter: kernelspec,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # What each head looks at
#
# The slides compare heat maps of GAP, iSQRT-COV, the precision matrix and iSICE, and don't say how
# they were made. **The method here is our choice: feature occlusion.** The head pools the vectors
# $x_1, \dots, x_n$ of an image's n positions. We replace one of them by their mean $\bar x$, and
# see how far the true class's score $s$ falls:
#
# $$h_i = s(x_1, \dots, x_i, \dots, x_n) - s(x_1, \dots, \bar x, \dots, x_n),$$
#
# where $s$ is that class's logit less the mean logit. For average pooling this is the familiar
# class activation map, centred. For a covariance it takes out what position i contributes.
#
# Grad-CAM, the usual choice, doesn't suit these heads. It averages the gradient over positions,
# and since a covariance ignores a shift common to all positions, that average is exactly zero at
# the pooling's input.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md
images = 5  # how many test images to show

# %%
from spdlib.notebook import check_parameters, show_photographs

check_parameters()

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from spdlib import load_model
from spdlib.grid import Grid
from spdlib.inference.device import choose_device
from spdlib.report import head_colour, literal, save_figure, use_style
from spdlib.report.comparison import NOT_RUN, placeholder
from spdlib.report.heat_maps import COLOURS, heat_map, show_heat_map, show_image
from spdlib.report.names import backbone_label, dataset_label
from spdlib.report.results import load_results, setting_notes

if images < 1:
    raise ValueError(f"images must be at least 1, got {images}")
use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
device = choose_device(grid.profile.settings.get("device", "auto"), fall_back=True)

# %% tags=["experiment"]
from spdlib.grid import CONTROL, Block, Experiment

heads = ["gap", "isqrt_cov", "precision", CONTROL, "isice"]
as_published = Block(["cars"], ["resnext101_32x8d"], heads)
heat_maps = Experiment("heat_maps", as_published, core=profile != "paper")

# %% [markdown]
# The images are not picked for their looks: each is the first test image of its class, and the
# classes are evenly spaced in the dataset's list. The models are those of the first seed.


# %%
def chosen(data):
    """Paths and labels of the images to show."""
    labels, firsts = np.unique(data.test.labels, return_index=True)
    spaced = np.linspace(0, len(labels) - 1, min(images, len(labels))).round().astype(int)
    return [(data.root / data.test.paths[firsts[i]], int(labels[i])) for i in spaced]


def has_model(cell):
    """Results may have been copied from another machine without their weights."""
    return cell.done and (cell.folder / "head.safetensors").exists()


def draw(runs):
    """One row for each image, and one column for each of `runs`, which share data and backbone."""
    data = runs.cell.iloc[0].data
    samples = chosen(data)
    size = (1.3 * len(runs) + 2.4, 1.45 * len(samples) + 0.6)
    fig, axes = plt.subplots(len(samples), len(runs) + 1, figsize=size, squeeze=False)
    axes[0, 0].set_title("Input")
    for run, column in zip(runs.itertuples(), axes.T[1:], strict=True):
        column[0].set_title(run.label, color=head_colour(run.head))
        if not has_model(run.cell):
            for ax in column:
                ax.text(0.5, 0.5, NOT_RUN, ha="center", va="center")
                ax.set(xticks=[], yticks=[], frame_on=False, aspect=1)
            continue
        model = load_model(run.cell.folder).to(device)
        colours = (model.backbone.mean, model.backbone.std)
        for (path, label), first, ax in zip(samples, axes[:, 0], column, strict=True):
            image = model.preprocess(path)
            if not first.images:
                show_image(first, image, *colours)
                first.set_xlabel(literal(shorten(data.classes[label])), size=7)
            heat, predicted = heat_map(model, image.to(device), label)
            show_image(ax, image, *colours, grey=True)
            show_heat_map(ax, heat)
            verdict = "correct" if predicted == label else f"→ {shorten(data.classes[predicted])}"
            ax.set_xlabel(literal(verdict), size=7)
    scale = ScalarMappable(Normalize(-1, 1), COLOURS)
    label = "Evidence for the true class, relative to each map's peak"
    fig.colorbar(scale, ax=axes, label=label, location="bottom", shrink=0.5, aspect=40, pad=0.02)
    return fig


def shorten(name):
    return name if len(name) <= 22 else f"{name[:21]}…"


# %%
results = load_results(grid, heat_maps).query("seed == 0")
for (dataset, backbone), runs in results.groupby(["dataset", "backbone"], sort=False):
    fig = draw(runs) if any(map(has_model, runs.cell)) else placeholder("No model is at hand.")
    fig.suptitle(
        literal(f"Feature occlusion: {dataset_label(dataset)}, {backbone_label(backbone)}")
    )
    key = (
        "→ names a wrong prediction. An inverse grows as variance is removed, which reads as blue."
    )
    note = " ".join([key, *setting_notes(grid, runs)])
    name = f"10_feature_maps_{dataset}_{backbone.rpartition('/')[2]}"  # not "hf-hub:owner/"
    save_figure(fig, name, profile, figures_dir, note=note)
    plt.close(fig)
    show_photographs(Path(figures_dir, profile, f"{name}.png"), public=dataset == "demo")
if results.empty:
    print(*setting_notes(grid, results))

# %% [markdown]
# Red positions speak for the true class and blue ones against it. Each map has its own scale, so
# compare where the colour is and not how strong it is. A position of the last layer sees much of
# the image, so a map is coarser than it looks; and under `demo` and `quick` all heads read the
# same frozen features, so they can differ only in how they weigh them.
#
# Read the precision matrix's maps with care. An inverse grows as the variance shrinks, so taking
# out a strong position can enlarge the whole output, and the true class's lead with it: the object
# then turns blue. iSICE's output doesn't depend on the features' scale.
#
# Outside the demo these figures contain the datasets' photographs, which may not be
# redistributed. `make gallery` leaves them out.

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
# # Accuracy tables
#
# The accuracy tables of both papers. Each section declares its runs, at the papers' size, in a cell
# tagged `experiment`, and shows those that have finished. The notebook trains nothing itself:
# `make demo`, `make quick` and `make reproduce` collect these cells and make the runs.
#
# The papers' numbers stand in their own columns. A difference is taken only where our run repeats
# their experiment: the whole dataset, the same backbone and width, the published recipe. Under
# `demo` and `quick` none does. There the backbone is frozen and the classifier is solved in closed
# form, so the tables show how the heads rank on fixed features.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
from pathlib import Path

import pandas as pd
from IPython.display import display

from spdlib.grid import Grid
from spdlib.heads import head_class
from spdlib.notebook.summary import points
from spdlib.report import load_results, plot_comparison, save_comparison, save_table, use_style
from spdlib.report.comparison import hits_and_groups, number
from spdlib.report.intervals import paired_difference
from spdlib.report.names import backbone_label, dataset_label, options_label
from spdlib.report.results import (
    METHOD,
    SCORES,
    data_words,
    fit_words,
    read_published,
    setting_notes,
)
from spdlib.store import read_result

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
NAME = "07_accuracy_tables"

# %% tags=["experiment"]
from spdlib import list_heads
from spdlib.grid import CONTROL, Block, Experiment, Method, sweep

FOUR = ["mit", "aircraft", "birds", "cars"]
FIVE = [*FOUR, "dtd"]
VGG, RESNET = BOTH = ["vgg16_bn", "resnet50"]
COMPARED = ["isqrt_cov", "precision", CONTROL, "isice"]

# %% [markdown]
# ## The main table
#
# iSICE against earlier pooling methods. d is the number of channels that are pooled, and a dash
# means all of the backbone's. The slides don't state d in this table; their other tables show it
# to be 256 wherever they overlap. Heads that the slides don't have, and your own, come last.
#
# Some heads have weights that must be trained, and the probe leaves those random. Their scores
# then say little of the methods, so they stand in a table of their own and are not ranked.

# %% tags=["experiment"]
ON_VGG = ["gap", "netvlad", "netfv", "bcnn", "cbp", "lrbp", "kp", "hihca", "improved_bcnn", "smso"]
ON_VGG += ["mpn_cov", "deepcov", "deepkspd", "run", "fcbn", "tkpf"]
ON_RESNET = ["gap", "cbp", "kp", "smso", "deepcov", "tkpf"]
BACKBONES = [*BOTH, "vgg19_bn", "resnet101", "resnext101_32x8d", "convnext_tiny"]
BACKBONES += ["swin_tiny_patch4_window7_224", "swin_base_patch4_window7_224"]
further = [head for head in list_heads() if head not in ON_VGG + COMPARED]
own = [Method(head, dim=256) for head in overrides.get("own_heads", [])]
core = True
if profile == "paper":
    further.remove("sice")  # It is far slower than the rest, and the next table has it.
    core = {"datasets": FOUR, "backbones": BOTH, "heads": ["gap", *COMPARED]}

main_table = Experiment(
    "main",
    Block(FIVE, [VGG], ON_VGG),
    Block(FIVE, [RESNET], ON_RESNET),
    Block([*FIVE, "inaturalist", "mini_imagenet"], BACKBONES, COMPARED),
    Block(FIVE, BOTH, [*further, *own]),
    core=core,
    headline={"datasets": FOUR, "backbones": BOTH, "heads": ["isqrt_cov", "isice"]},
)

# %%
main = load_results(grid, main_table)
is_untrained = pd.Series(
    [cell.config.fit == "probe" and head_class(cell.head).needs_training for cell in main.cell],
    dtype=bool,
)
ranked = main[~is_untrained]
save_comparison(grid, ranked, f"{NAME}_main", figures_dir, "The main table.")

# %%
plot_comparison(grid, ranked, f"{NAME}_main", figures_dir, "The main table")

# %%
if is_untrained.any():
    caption = "Heads whose weights the probe leaves random, which are not ranked."
    display(save_comparison(grid, main[is_untrained], f"{NAME}_untrained", figures_dir, caption))

# %% [markdown]
# ## What second order gains
#
# Average pooling is not always the best that first order can do. So each head is set against the
# best first-order row on the same dataset and backbone, image by image. That row is picked by its
# test score, which can only understate a gain.

# %%
FIRST_ORDER = ["gap", "gem", "netvlad", "attentive"]

gains, scored = {}, ranked.dropna(subset="top1")
for (backbone, dataset), runs in scored.groupby(["backbone", "dataset"], sort=False):
    is_first_order = runs["head"].isin(FIRST_ORDER)
    if is_first_order.any():
        means = runs[is_first_order].groupby("label").top1.mean()
        best, groups = hits_and_groups(runs[runs.label == means.idxmax()])
        column = gains.setdefault(dataset_label(dataset), {})
        column[backbone_label(backbone), "Best first order"] = (
            f"{means.max():.1f} ({means.idxmax()})"
        )
        for label, rows in runs[~is_first_order].groupby("label", sort=False):
            ours, _ = hits_and_groups(rows)
            rival = best if len(best) == len(ours) else best.mean(0)  # The seeds may not pair.
            difference = paired_difference(ours, rival, groups=groups)
            column[backbone_label(backbone), label] = points(difference)
table = pd.DataFrame(gains)
save_table(
    table.rename_axis(["Backbone", "Method"]) if gains else table,
    f"{NAME}_gains",
    profile,
    figures_dir,
    caption="Points of top-1 accuracy over the best first-order head, with 95% intervals.",
    notes=[
        "The intervals are not widened for their number: one in twenty excludes 0 by luck.",
        *setting_notes(grid, scored),
    ],
)

# %% [markdown]
# ## The size of the matrix
#
# Doubling d gives the classifier four times as many inputs. The slides also average each row over
# their four datasets, and so do we for each seed that has finished on all four.
#
# A covariance of n positions has a rank below n, so a width beyond n tests little. Under `quick`
# this table therefore takes images of 384 pixels, which have 144 positions, and widths of 64 and
# 128. The demo's images have too few positions for either of its widths.

# %% tags=["experiment"]
wide = [Method(head, dim=dim) for head in COMPARED for dim in (256, 512)]
matrix_size = Experiment(
    "matrix_size",
    Block(FOUR, BOTH, wide + sweep("sice", dim=[128, 256])),
    core=profile != "paper",
    **({"settings": {"image_size": 384}, "dim": 64} if profile == "quick" else {}),
)

# %%
sizes = load_results(grid, matrix_size)
with_average = sizes
if set(FOUR) <= set(sizes.dataset):
    groups = sizes[sizes.dataset.isin(FOUR)].groupby([*METHOD, "seed"], sort=False)
    average = groups.agg(
        top1=("top1", lambda scores: scores.mean(skipna=False)),
        comparable=("comparable", "all"),
        quoted=("quoted", "any"),
        paper_backbone=("paper_backbone", "first"),
    ).reset_index()
    printed = read_published("accuracy_summaries").query("table == 'matrix_size'")
    printed = printed[["backbone", "head", "dim", "value"]].set_axis(
        ["paper_backbone", "head", "paper_dim", "paper_top1"], axis="columns"
    )
    average = average.merge(printed, how="left")
    average["dataset"] = average["paper_dataset"] = "Average of the four"
    average["chosen"] = ""
    with_average = pd.concat([sizes, average], ignore_index=True)
save_comparison(grid, with_average, f"{NAME}_matrix_size", figures_dir, "The size of the matrix.")

# %%
plot_comparison(grid, sizes, f"{NAME}_matrix_size", figures_dir, "The size of the matrix", "dim")

# %% [markdown]
# ## Average pooling at the same width
#
# The slides' table for ImageNet100 is the one in which the authors ran average pooling themselves,
# with the same reduction layer as the other heads. They don't say which hundred classes they used.
# The pretrained weights have seen these images, so under `paper` the runs start from random ones.

# %% tags=["experiment"]
imagenet100 = Experiment(
    "imagenet100",
    Block(["imagenet100"], BOTH, [Method("gap", dim=256), *COMPARED]),
    core=profile != "paper",
)

# %%
imagenet = load_results(grid, imagenet100)
# Only `paper` runs this table on ImageNet100. The other profiles bring their own datasets.
name = f"{NAME}_imagenet100" if profile == "paper" else f"{NAME}_equal_width"
caption = "Average pooling and the second-order heads, all at one width."
save_comparison(grid, imagenet, f"{name}_top1", figures_dir, caption)

# %%
save_comparison(grid, imagenet, f"{name}_top5", figures_dir, caption, score="top5")

# %% [markdown]
# ## ReDro
#
# ReDro trains on k diagonal blocks of the covariance, drawn anew at each step; k = 1 is the whole
# matrix. Notebook 09 shows the time that this saves, and here is what it does to accuracy.
#
# ReDro acts only while a model learns, so these runs take gradient steps under every profile.
# VGG-16 has 512 channels, so a wider matrix would add nothing there. The profiles `demo` and
# `quick` keep to one width, which under `quick` is all of ResNet-18's channels. With k groups,
# most entries see data in only one step of k, so `quick` trains for 48 epochs. The demo's four
# epochs only show that the code runs.

# %% tags=["experiment"]
widths = [256, 512, 1024] if profile == "paper" else [512]
grouped = sweep("deepcov", dim=widths, redro=[1, 4, 8])
grouped += sweep("mpn_cov", dim=widths, redro=[1, 4, 8])
redro_table = Experiment(
    "redro",
    Block(FOUR, [VGG], [method for method in grouped if method.dim <= 512]),
    Block(FOUR, [RESNET], grouped),
    settings={"fit": "gradient"} | ({"epochs": 48} if profile == "quick" else {}),
    core={"datasets": ["birds"], "backbones": [RESNET]}
    if profile == "paper"
    else profile == "demo",
)

# %%
redro = load_results(grid, redro_table)
unpublished = "The supplement has no accuracies, so there are no published numbers to show."
save_comparison(
    grid, redro, f"{NAME}_redro", figures_dir, "ReDro with k groups.", notes=[unpublished]
)

# %%
plot_comparison(grid, redro, f"{NAME}_redro", figures_dir, "ReDro with k groups", "redro")

# %% [markdown]
# ## Other ways to score a run
#
# Above, a run that takes gradient steps is scored after its last epoch. The iSICE authors' script
# keeps the epoch that does best on the test set, and then averages the logits of each image and its
# mirror image. Choosing on the test set flatters a model, and this table shows by how much. A probe
# has no epochs, so it has no row here.

# %%
finished = pd.concat([main, sizes, imagenet, redro]).dropna(subset="top1_best_on_test")
finished = finished.loc[~finished.cell.map(lambda cell: cell.run_id).duplicated()]
runs = finished.groupby(["dataset", "backbone", "head", "options", "dim"], sort=False)
scores = runs[[score for score in SCORES if score != "top5"]].mean().map(number)
scores = scores.rename(columns=SCORES).assign(seeds=runs.size())
scores = scores.rename(index=dataset_label, level=0).rename(index=backbone_label, level=1)
scores = scores.rename(index=lambda dim: dim or "–", level=4)
save_table(
    scores.rename_axis(["Dataset", "Backbone", "Head", "Options", "d"]),
    f"{NAME}_scores",
    profile,
    figures_dir,
    caption="Top-1 accuracy (%) after gradient steps, scored in four ways; means over seeds.",
    notes=[
        "The best epoch on the test set is optimistic: the images that score it also chose it.",
        "Flip-averaged: the logits are averaged over each image and its mirror image.",
        *setting_notes(grid, finished),
    ],
)

# %% [markdown]
# ## Your own runs
#
# Runs that were made by calling `06_train` directly belong to no table above. Each has its own
# setting, so compare only rows that share one.

# %%
rows, notes = [], []
for folder in grid.other_runs():
    result = read_result(folder)
    # Not through RunConfig, which would execute the file of a user's head.
    config, name = result["config"], result["config"]["dataset"]
    dataset = Path(config["data_root"] or name).name if name == "folder" else dataset_label(name)
    rows.append(
        {
            "Dataset": dataset,
            "Backbone": backbone_label(config["backbone"].partition(".")[0]),
            "Head": config["head"],
            "Options": options_label(config["head_options"]),
            "d": config["dim"] or "–",
            "Training": fit_words(config),
            "Seed": config["seed"],
            "Scored on": "held out" if config["val_fraction"] else "test",
            "top-1": f"{result['top1']:.1f}",
            "top-5": f"{result['top5']:.1f}",
            "Run": folder.name.rpartition("-")[2],
        }
    )
    notes.append(f"{dataset}: {data_words(result)}")
    if config["head"] in list_heads():
        notes += head_class(config["head"]).footnotes(config["head_options"])
save_table(
    pd.DataFrame(rows),
    f"{NAME}_other_runs",
    profile,
    figures_dir,
    caption="Accuracy (%) of runs outside the grids, each in its own setting.",
    notes=notes or ["There are none."],
)

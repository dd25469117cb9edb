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
# # Where to look
#
# A covariance gives the sky behind a bird as much weight as the bird. An attentive probe learns
# from the labels where to look, which makes it the strongest simple use of a frozen backbone.
# `make compare` weighs the positions without any labels, and then pools second moments. Here we
# look at its weights, set it against that rival, and take its ingredients away one at a time.
#
# The code writes every sentence about an outcome from the numbers. Without running anything, you
# can read the [last results](../figures/gallery/16_where_to_look_summary.md) on real tasks:
#
# ![The last results on real tasks](../figures/gallery/16_where_to_look_overview.png)
#
# They come from `make quick NOTEBOOKS=notebooks/16_where_to_look.py DATA=folder
# FOLDERS=cars20,fruit20 BACKBONES=vit_small_patch14_dinov2.lvd142m,resnet18` on a CPU, where the
# folder holds the samples of Birds and DTD. DINOv2-S also got `cars123`. The defaults of
# `make compare` were developed on these samples, which favours them a little.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"backbones": ["resnet18"]}; see docs/reproduce.md

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %% [markdown]
# ## Summary

# %%
from spdlib.notebook.summary import Summary

summary = Summary()

# %% [markdown]
# ## The method
#
# Every backbone is frozen, and every choice is made on held-out training images. Two methods answer
# on the same test images, so we take their difference image by image, with a 95% interval. Datasets
# count equally, and shots of one scene count as one. The intervals aren't widened for their number.
#
# The demo only shows that the code runs, and the profile `paper`, which freezes nothing, shows the
# demo. Its ResNet-18 has no attention, so the figure below then shows the centre alone.
# [The gallery's](../figures/gallery/16_where_to_look_weights.png) has both weights.

# %% jupyter={"source_hidden": true}
# Set-up
from dataclasses import replace
from functools import partial
from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import display
from torch.nn.functional import interpolate

from spdlib import create_head
from spdlib.compare import Comparison
from spdlib.datasets.demo import PHOTOGRAPHS
from spdlib.functional.triangle import upper_triangle
from spdlib.grid import Grid
from spdlib.model import position_weights
from spdlib.notebook.study import Study, attentive, linear_script, mean_difference
from spdlib.notebook.summary import points
from spdlib.notebook.teaching import check
from spdlib.report import literal, save_figure, save_table, use_style
from spdlib.report.names import backbone_label, dataset_label
from spdlib.training.config import MACHINE, SELECTION

use_style()
torch.manual_seed(0)
NAME = "16_where_to_look"
if profile == "paper":
    profile, overrides = "demo", {}
grid = Grid(profile, data_root, runs_dir, **overrides)
size = (grid.profile.recipe | grid.profile.settings).get("image_size")
by_backbone = {
    backbone_label(backbone.partition(".")[0]): [
        Study(grid, dataset, backbone, size, whole=True)
        for dataset in grid.profile.only.get("datasets") or grid.datasets()
    ]
    for backbone in grid.profile.backbones
}

# %% [markdown]
# ## The weights
#
# With weights $w_i \ge 0$ that sum to 1, the features $x_i$ of an image are pooled into
#
# $$B = \sum_i w_i x_i x_i^\top, \qquad
# \operatorname{MaxExp}(B) = I - (I - B / \operatorname{tr} B)^{64}.$$
#
# MaxExp sends each eigenvalue $a$ of $B / \operatorname{tr} B$ to $1 - (1 - a)^{64}$, which is near
# 1 once $a$ is well above $1/64$. So it records which directions are present in an image, and
# hardly how much of the image they fill. A strip of background then counts as fully as the object,
# unless its weight pushes it below that threshold.

# %%
x, w = torch.randn(8, 20, dtype=torch.float64), torch.rand(20, dtype=torch.float64)
moment, identity = (w * x) @ x.T / w.sum(), torch.eye(8, dtype=torch.float64)
by_formula = identity - torch.linalg.matrix_power(identity - moment / moment.trace(), 64)
head = create_head("maxexp", 8, dim=None, power=64, centred=False)
check("weighted MaxExp", upper_triangle(by_formula), head(x[None], weights=w[None])[0])

# %% [markdown]
# Two weights need no labels, so they leave the probe's held-out scores honest:
#
# - **Attention** is what a vision transformer's class token pays to each patch in the last block,
#   averaged over the attention heads.
# - **The centre** is $\exp(-r^2 / (2 \cdot 0.5^2))$, where $r$ is the distance from the middle of
#   the picture, and 1 at the middle of an edge. People point a camera at what matters.
#
# `make compare` multiplies them. A convolutional network gets the centre alone.

# %% jupyter={"source_hidden": true}
# Figure: the weights over four photographs
SHOWN = ["astronaut", "cat", "coffee", "camera"]
firsts = {name: some[0] for name, some in by_backbone.items()}
name = max(firsts, key=lambda name: "attention" in firsts[name].run.cache.shapes)
cache = firsts[name].run.cache
paths = [files("skimage") / "data" / PHOTOGRAPHS[photograph][0] for photograph in SHOWN]
pixels = torch.stack([cache.preprocessing.pixels(path) for path in paths])
with torch.no_grad():
    maps = cache.backbone.cpu().maps(cache.preprocessing.normalise(pixels))
weightings = [[], ["centre"]]
if "attention" in maps:
    weightings += [["attention"], ["attention", "centre"]]

shape = len(SHOWN), len(weightings)
fig, axes = plt.subplots(*shape, figsize=(1.7 * shape[1], 1.7 * shape[0]))
for column, weighting in zip(axes.T, weightings, strict=True):
    weights = position_weights(weighting, maps, "last")[:, None]
    brightness = interpolate(weights / weights.amax((2, 3), keepdim=True), pixels.shape[2:]).sqrt()
    for ax, picture in zip(column, pixels / 255 * brightness, strict=True):
        ax.imshow(picture.permute(1, 2, 0))
        ax.set_axis_off()
    column[0].set_title(" × ".join(weighting) or "even weights")
credits = "; ".join(PHOTOGRAPHS[photograph][1] for photograph in SHOWN)
note = f"{name}. Brightness is the square root of a position's weight. Photographs: {credits}."
save_figure(fig, f"{NAME}_weights", profile, figures_dir, note=note)

# %% [markdown]
# ## The measurements
#
# A comparison starts from a default, and leaves it only for a candidate that clearly does better on
# held-out images. We score its winner, its best first-order candidate, and the default with one
# thing changed at a time. The two rivals are those of [notebook 12](12_findings.ipynb).


# %%
def probe(study, settings, shuffled=False):
    """The probe with these settings: its guesses for the test images, and its held-out accuracy."""
    data = study.run.dataset
    if shuffled:
        labels = np.random.default_rng(0).permutation(data.train.labels).tolist()
        data = replace(data, train=replace(data.train, labels=labels))
    run = study.run.variant(data if shuffled else None, **settings)
    guesses = run.probe.predict(run.features(data.test))
    return {"guesses": guesses, "held_out": run.probe.held_out_.hits.double().mean()}


def settings_of(run):
    return run.config.model_dump(include={"head", "head_options", "dim", "sources", "weighting"})


def changes_to(default):
    """Each ingredient of the default, and the settings that take it away."""
    changes = {
        "second moments": {"head": "gap", "head_options": {}, "dim": None},
        "the centre": {"weighting": tuple(w for w in default["weighting"] if w != "centre")},
        "attention": {"weighting": tuple(w for w in default["weighting"] if w != "attention")},
        "both weights": {"weighting": ()},
        "the class token": {"sources": tuple(s for s in default["sources"] if s != "token")},
        "the previous stage": {"sources": tuple(s for s in default["sources"] if s != "previous")},
        "leaving the mean in": {"head_options": default["head_options"] | {"centred": True}},
        "MaxExp in iSICE's place": {"head": "isice", "head_options": {}},
    }
    others = {}
    for name, change in changes.items():
        if default | change not in [default, *others.values()]:  # A backbone may lack some.
            others[name] = default | change
    return others


def measure(study):
    """The results of all the rows for one dataset and backbone, and the winner in words."""
    given = study.run.config.model_dump(include={"dataset", *SELECTION, "image_size", *MACHINE})
    narrow = {"dim": study.dim} if profile == "demo" else {}
    comparison = Comparison(backbones=study.backbone, **given, **narrow)
    ranking, default = comparison.rank(), settings_of(comparison.runs[0][0])
    first_order = min((c for c in ranking.candidates if c.head == "gap"), key=lambda c: c.loss)
    probes = {"default": default, OURS: settings_of(ranking.winner.run)}
    probes["first order"] = settings_of(first_order.run)
    probes |= changes_to(default)
    rows = {row: study.stored(probe, settings) for row, settings in probes.items()}
    rows["shuffled"] = study.stored(probe, default, shuffled=True)
    rows["linear"] = study.stored(linear_script)
    rows["attentive"] = study.stored(partial(attentive, epochs=1 if profile == "demo" else 30))
    return rows, "the default" if probes[OURS] == default else ranking.winner.label, default


OURS = "make compare"
results, winners, defaults = {}, {}, {}
for name, some in by_backbone.items():
    for study in some:
        results[study], winners[study], defaults[name] = measure(study)

# %% jupyter={"source_hidden": true}
# The functions that pair the rows and show them
samples = max(by_backbone.values(), key=len)
NOTES = [f"Frozen backbones at {samples[0].image_size} pixels."]
NOTES += [f"On {name} the default has d = {default['dim']}." for name, default in defaults.items()]
NOTES += [study.describe() for study in samples]
if profile == "demo":
    NOTES.append("The demo's patches, width and one epoch say nothing about real tasks.")


def top1(study, row):
    return 100 * study.hits(results[study][row]["guesses"]).mean()


def gain(some, row, baseline):
    """`row` − `baseline` over some studies, each of which counts the same."""
    guesses = ([results[study][name]["guesses"] for study in some] for name in (row, baseline))
    return mean_difference(some, *guesses)


def show(table, name, caption, *notes):
    words = {"caption": caption, "notes": [*notes, *NOTES]}
    display(save_table(table, f"{NAME}_{name}", profile, figures_dir, **words))


# %% [markdown]
# ## 1. Does it beat a linear and an attentive probe?
#
# The last column takes whichever rival scored higher on the test images, which flatters the rival.

# %%
question, table = "Does make compare beat a linear and an attentive probe?", {}
for name, some in by_backbone.items():
    leads = {}
    for study in some:
        rival = max(["linear", "attentive"], key=partial(top1, study))
        label = dataset_label(study.dataset)
        leads[label] = gain([study], OURS, rival)
        rows = ["linear", "attentive", "first order", OURS]
        table[name, label] = {row: f"{top1(study, row):.1f}" for row in rows} | {
            "its winner": winners[study],
            "against the better rival": points(leads[label]),
        }
    errors = [sum(100 - top1(study, row) for study in some) for row in (OURS, "attentive")]
    worst = min(leads, key=lambda label: leads[label].mean)
    summary.say(
        question,
        f"On {name} it gains {points(gain(some, OURS, 'linear'))} over the linear probe and "
        f"{points(gain(some, OURS, 'attentive'))} over the attentive one. It gets "
        f"{errors[0] / len(some):.1f}% of the images wrong, against the attentive probe's "
        f"{errors[1] / len(some):.1f}%. Against the better of the two, its worst result is "
        f"{points(leads[worst])}, on {worst}.",
    )

rates = [f"{rate:.2g}" for rate in np.unique([r["attentive"]["rate"] for r in results.values()])]
show(
    pd.DataFrame(table).T.rename_axis(["Backbone", "Dataset"]),
    "rivals",
    "Top-1 accuracy (%) on the test images, and a difference with its 95% interval.",
    "Linear is a logistic regression on the class token, or else on the mean. Attentive is trained "
    f"from one seed, at a rate that held-out images chose ({', '.join(rates)}). "
    "Both read the last stage alone. First order is the best average pooling that make compare "
    "tried, by its held-out loss.",
)

# %% [markdown]
# ## 2. What is each ingredient worth?
#
# Each row is the default, less the default without that one ingredient. Without second moments the
# head is the weighted mean, with the same weights and sources. The rows need not add up: either
# weight can make up for some of the other. Look at each dataset too, because where the whole
# picture is the subject, as in a texture or an aerial photograph, uneven weights can cost accuracy.

# %%
question, worth, table = "What is each ingredient worth?", {}, {}
for name, some in by_backbone.items():
    worth[name] = {row: gain(some, "default", row) for row in changes_to(defaults[name])}
    table[name, "all"] = {row: points(found) for row, found in worth[name].items()}
    for study in some:
        each = {row: f"{top1(study, 'default') - top1(study, row):+z.1f}" for row in worth[name]}
        table[name, dataset_label(study.dataset)] = each
    listed = "; ".join(f"{row} {words}" for row, words in table[name, "all"].items())
    summary.say(question, f"On {name}: {listed}.")

show(
    pd.DataFrame(table).T.fillna("").rename_axis(["Backbone", "Dataset"]),
    "ingredients",
    "Points of top-1 accuracy that the default loses without each ingredient.",
    "The means over all the datasets have 95% intervals.",
)

# %% [markdown]
# ## 3. Does the choice help, and could the scores be a leak?
#
# A choice among close candidates can lose to never choosing, because held-out scores are noisy.
# And with shuffled training labels the default must be at chance, on the test images and also on
# the held-out ones, which the projection has seen without their labels.

# %%
question = "Does the choice help, and could the scores be a leak?"
for name, some in by_backbone.items():
    others = sum(winners[study] != "the default" for study in some)
    held_out = 100 * np.mean([results[study]["shuffled"]["held_out"] for study in some])
    summary.say(
        question,
        f"On {name} the comparison left its default on {others} of {len(some)} datasets, which "
        f"gained {points(gain(some, OURS, 'default'))}. With shuffled labels the default scores "
        f"{held_out:.1f}% held out and {np.mean([top1(study, 'shuffled') for study in some]):.1f}% "
        f"on the test images, where chance is {np.mean([100 / s.classes for s in some]):.1f}%.",
    )

# %% [markdown]
# ## The results in one picture

# %% jupyter={"source_hidden": true}
# Figure: the overview
against_attentive = {
    name: {dataset_label(study.dataset): gain([study], OURS, "attentive") for study in some}
    for name, some in by_backbone.items()
}
panels = {"make compare against the attentive probe": against_attentive}
panels["What each ingredient is worth"] = worth
fig, axes = plt.subplots(1, 2, figsize=(9.5, 3.9))
for ax, (title, panel) in zip(axes, panels.items(), strict=True):
    labels = list(dict.fromkeys(label for intervals in panel.values() for label in intervals))
    for index, (name, intervals) in enumerate(panel.items()):
        found = pd.DataFrame(map(vars, intervals.values()))
        y = [labels.index(label) + 0.24 * (index - (len(panel) - 1) / 2) for label in intervals]
        ax.hlines(y, found.low, found.high, color=f"C{index}")
        ax.plot(found["mean"], y, "o", color=f"C{index}", markersize=4, label=literal(name))
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(range(len(labels)), [literal(label) for label in labels])
    ax.set(ylim=(len(labels) - 0.5, -0.5), xlabel="points of top-1 accuracy", title=title)
axes[1].legend(loc="center right", frameon=True)
note = "Frozen backbones, with 95% intervals. On the right is the mean over the datasets."
save_figure(fig, f"{NAME}_overview", profile, figures_dir, note=note)

# %%
HOW = "Differences are in points of top-1 accuracy, over all the datasets unless one is named."
summary.save(f"{NAME}_summary", profile, figures_dir, [HOW, *NOTES])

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
# # Where does iSICE's lead come from?
#
# In the papers iSICE is 2.4 points above the precision matrix, on average. It differs from that
# matrix in two ways: it takes steps towards sparsity, and it divides the result by another number.
# [Notebook 04](04_isice.ipynb) showed that the steps hardly move the output, but do move the
# gradient, which a frozen backbone never sees. So here we train through each head, until the
# training converges. iSICE with no steps has only the division, so it splits the lead in two.
#
# The code writes every sentence about an outcome from the numbers. Without running anything, you
# can read the [last results](../figures/gallery/13_fine_tuning_summary.md). They come from
# `make quick NOTEBOOKS=notebooks/13_fine_tuning.py FOLDERS=cars123 DATASETS=cars123`.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md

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
# The papers train all heads at one rate. But the heads' vectors differ in length, and under AdamW a
# vector that is twice as long makes the logits move twice as fast. So we train each head twice: at
# one rate for all, and at its own, which a held-out fifth of the training images chooses. A seed
# draws that fifth, the starting weights and the order of the images, and all the heads share it.
# The reduction layer and the classifier start at random.
#
# **On a GPU** the whole of a pretrained ResNet-18 is tuned, at 224 pixels. Its last stage is
# dilated instead of strided, so it has the 196 positions of the papers' ResNets. The one rate is
# the papers'. The first 15 epochs follow [their recipe](../docs/training.md#the-recipe), and three
# more at a tenth of the rate stand for their other 85.
#
# **On a CPU** that would take days. There the backbone is a frozen DINOv2-S, and the reduction
# layer, to 64 channels, is all that learns through the head. The papers' rate was not made for so
# small a model, so the one rate is iSICE's own. This takes about a quarter of an hour of one core.
#
# The control "iSICE, frozen" holds still the backbone on a GPU and the reduction layer on a CPU, so
# it shows what that tuning gains. [Notebook 12](12_findings.ipynb) has the first-order rivals.
#
# The experiment runs only under `quick`, on the first dataset that `DATASETS` names. Otherwise a
# token version runs on the demo's patches. Each result is kept in `<runs_dir>/cache/studies`.

# %% jupyter={"source_hidden": true}
# Set-up
from functools import cache

import matplotlib.pyplot as plt
import pandas as pd
import torch
from IPython.display import display

from spdlib import create_head, create_model
from spdlib.grid import CONTROL, Grid
from spdlib.inference.device import choose_device
from spdlib.model import Model
from spdlib.notebook.study import Study, best_rate, by_key
from spdlib.notebook.summary import points
from spdlib.report import head_colour, save_figure, save_table, use_style
from spdlib.report.intervals import accuracy_interval, paired_difference
from spdlib.report.names import backbone_label

use_style()
NAME = "13_fine_tuning"

# %%
PAPERS_RATE = 1.2e-4
HEADS = {
    "iSQRT-COV": {"head": "isqrt_cov"},
    "Precision": {"head": "precision"},
    "iSICE, no steps": {"head": "isice", "iterations": 0},
    "iSICE": {"head": "isice"},
}
CONTROLS = {"iSICE, frozen": {"head": "isice", "frozen": True}}

if profile == "quick" and (named := overrides.get("only", {}).get("datasets")):
    tuned = choose_device(overrides.get("settings", {}).get("device", "auto")).type == "cuda"
    backbone = "resnet18" if tuned else "vit_small_patch14_dinov2.lvd142m"
    grid = Grid(profile, data_root, runs_dir, **overrides | {"backbones": [backbone]})
    study = Study(grid, named[0], backbone, 224, whole=tuned)
    seeds, epochs = max(3, grid.profile.seeds), 18 if tuned else 12
else:
    grid = Grid("demo", data_root, runs_dir, classes={"demo": ["cat", "coins"]})
    study = Study(grid, "demo", "resnet18", 32)
    profile, tuned, seeds, epochs = "demo", True, 1, 1


# %%
@cache
def pixels(study):
    """All the images, normalised and on the device. Decoding them would hold a GPU back."""
    data, way = study.run.dataset, study.run.cache.preprocessing
    views = torch.stack([way.pixels(data.root / path) for path in (data.train + data.test).paths])
    batches = views.to(study.run.machine.device).split(64)
    return torch.cat([way.normalise(batch).half() for batch in batches])


def follow(study, model, inputs, rate, seed, epochs, **recipe):
    """Train `model`, and score it after each third of the epochs."""
    train, held_out = study.hold_out(seed)
    recipe |= {"learning_rate": rate, "classifier_factor": 5, "batch_size": 50, "seed": seed}
    recipe |= {"epochs": epochs, "milestones": [epochs - epochs // 6]}
    return by_key(
        progress | study.judge(model, inputs, held_out)
        for progress in study.descend(model, inputs, train, **recipe)
        if 3 * progress["epoch"] % epochs == 0
    )


def fine_tune(study, rate, seed, epochs, head, frozen=False, **options):
    torch.manual_seed(seed)
    options |= {"dim": study.dim, "output_stride": 16}
    model = create_model(study.backbone, head, study.classes, **options)
    recipe = {"flip": True, "freeze_backbone": frozen}
    return follow(study, model, pixels(study), rate, seed, epochs, **recipe)


def train_head(study, rate, seed, epochs, head, frozen=False, **options):
    features, width = study.features(), study.dim // 4
    torch.manual_seed(seed)
    pooling = create_head(head, features.shape[1], width, **options).requires_grad_(not frozen)
    model = Model(torch.nn.Identity(), pooling, study.classes)
    return follow(study, model, features, rate, seed, epochs)


def run(name, rate, seed=0):
    train = fine_tune if tuned else train_head
    return study.stored(train, rate, seed, epochs, **(HEADS | CONTROLS)[name])


def own_rate(name):
    """The best rate, and all that were tried."""
    if profile == "demo":
        return PAPERS_RATE, [PAPERS_RATE]
    start = PAPERS_RATE if tuned else 3e-3
    return best_rate(lambda rate: run(name, rate)["held_out_loss"][-1], start)


# %%
SHARED, OWN = "At one rate", "At its own rate"
searches = {name: own_rate(name) for name in HEADS | CONTROLS}
rates = {(SHARED, name): PAPERS_RATE if tuned else searches["iSICE"][0] for name in HEADS}
rates |= {(OWN, name): best for name, (best, _) in searches.items()}
runs = {
    (setting, name): by_key(run(name, rate, seed) for seed in range(seeds))
    for (setting, name), rate in rates.items()
}

# %% [markdown]
# ## Did the runs converge?
#
# A run that stops while it is still learning measures speed, not accuracy. So we look at the
# training loss, and at what the last third of the epochs still gained. The intervals cover the
# choice of test images, and the chance of training.

# %% jupyter={"source_hidden": true}
# The tables of rates and accuracies, and the learning curves
LEARNT = "the backbone" if tuned else "the reduction layer"
HOW = f"is tuned, with an output stride of 16 and d = {study.dim}. The one rate is the papers'"
if not tuned:
    HOW = f"is frozen, and d = {study.dim // 4}. The one rate is iSICE's own"
NOTES = [
    f"{backbone_label(study.backbone.partition('.')[0])} at {study.image_size} pixels {HOW}. "
    f"Epochs: {epochs}. Seeds: {seeds}. A fifth of the training images is held out. The papers "
    "tune larger networks at 448 pixels, so this neither confirms nor refutes their tables. "
    "The division changes both the vectors' overall length and each image's scale, which this "
    "does not separate.",
    study.describe(),
]
test_groups = study.groups["test"]


def show(table, name, caption):
    words = {"caption": caption, "notes": NOTES}
    display(save_table(table, f"{NAME}_{name}", profile, figures_dir, **words))


def hits(row, scoring=-1):
    """Whether each seed was right on each test image: (seeds, images)."""
    return study.hits(runs[row]["guesses"][:, scoring])


def accuracy(row, scoring=-1):
    return accuracy_interval(hits(row, scoring), groups=test_groups)


def difference(row, baseline):
    return paired_difference(hits(row), hits(baseline), groups=test_groups)


losses = {
    name: {rate: f"{run(name, rate)['held_out_loss'][-1]:.3f}" for rate in tried}
    for name, (_, tried) in searches.items()
}
table = pd.DataFrame(losses).sort_index().rename("{:.2g}".format).T.rename_axis("Method")
show(table, "rates", "The cross-entropy of the held-out images at each rate, with the first seed.")

scored = runs[OWN, "iSICE"]["epoch"][0]
two_thirds = scored.searchsorted(2 * epochs / 3)
late_gains = {row: accuracy(row).mean - accuracy(row, two_thirds).mean for row in runs}
table = pd.DataFrame(
    {
        "Setting": row[0],
        "Method": row[1],
        "Rate": f"{rates[row]:.2g}",
        "Training loss": f"{runs[row]['train_loss'][:, -1].mean():.3f}",
        "Last third": f"{late_gains[row]:+z.1f}",
        "Top-1 (%)": "{mean:.1f} ({low:.1f} to {high:.1f})".format(**vars(accuracy(row))),
    }
    for row in runs
)
show(table, "accuracy", "The last epoch, and the points that the last third of the epochs gained.")

fig, axes = plt.subplots(1, 2, figsize=(9.4, 3.6), sharey=True)
panels = dict(zip((SHARED, OWN), axes, strict=True))
for setting, name in runs:
    options = (HEADS | CONTROLS)[name]
    colour = head_colour(CONTROL if "iterations" in options else options["head"])
    curve = pd.DataFrame(vars(accuracy((setting, name), i)) for i in range(len(scored)))
    width = 5 if name == "iSICE, no steps" else 1.3  # iSICE's line may lie on top of that one.
    style = ":" if name in CONTROLS else "-"
    panels[setting].plot(scored, curve["mean"], style, color=colour, lw=width, label=name)
    panels[setting].fill_between(scored, curve.low, curve.high, color=colour, alpha=0.12, lw=0)
    panels[setting].set(title=setting, xlabel="epochs", xticks=scored)
axes[0].set_ylabel("top-1 accuracy (%)")
fig.legend(*axes[1].get_legend_handles_labels(), loc="outside right center")
save_figure(
    fig, f"{NAME}_accuracy", profile, figures_dir, note=" ".join(["95% intervals.", *NOTES])
)

# %% [markdown]
# ## The differences

# %%
CONTRASTS = {
    "iSICE − Precision": ("iSICE", "Precision"),
    "The division: no steps − Precision": ("iSICE, no steps", "Precision"),
    "The steps: iSICE − no steps": ("iSICE", "iSICE, no steps"),
    "iSICE − iSQRT-COV": ("iSICE", "iSQRT-COV"),
    "The tuning: iSICE − iSICE, frozen": ("iSICE", "iSICE, frozen"),
}
found = {
    setting: {
        label: points(difference((setting, ours), (setting, theirs)))
        for label, (ours, theirs) in CONTRASTS.items()
        if (setting, theirs) in runs
    }
    for setting in (SHARED, OWN)
}
table = pd.DataFrame(found, index=list(CONTRASTS)).rename_axis("Difference")
show(table, "differences", "Points of top-1 accuracy, paired by test image, with 95% intervals.")


# %% jupyter={"source_hidden": true}
# The sentences
def in_words(setting, ours, theirs):
    interval = difference((setting, ours), (setting, theirs))
    return f"{points(interval)} points, which is {interval.verdict}"


for setting, opening in ((SHARED, "With all heads at one rate"), (OWN, "Each at its own rate")):
    summary.say(
        "Where does iSICE's lead over the precision matrix come from?",
        f"{opening}, iSICE against the precision matrix is "
        f"{in_words(setting, 'iSICE', 'Precision')}. The division gives "
        f"{in_words(setting, 'iSICE, no steps', 'Precision')}. The steps give "
        f"{in_words(setting, 'iSICE', 'iSICE, no steps')}.",
    )
for sentence in [
    f"At one rate, iSICE against iSQRT-COV is {in_words(SHARED, 'iSICE', 'iSQRT-COV')}.",
    f"Each at its own rate, it is {in_words(OWN, 'iSICE', 'iSQRT-COV')}.",
]:
    summary.say("Does iSICE beat iSQRT-COV?", sentence)

question = "Could this experiment have shown an effect?"
summary.say(question, f"Tuning {LEARNT} gives {in_words(OWN, 'iSICE', 'iSICE, frozen')}.")
for setting in (SHARED, OWN):
    rows = [(setting, name) for name in HEADS]
    summary.say(
        question,
        f"{setting}, no second-order head ends with a training loss above "
        f"{max(runs[row]['train_loss'][:, -1].mean() for row in rows):.3f}, or gains more than "
        f"{max(late_gains[row] for row in rows):z.1f} points in the last third of its epochs.",
    )
summary.save(f"{NAME}_summary", profile, figures_dir, NOTES)

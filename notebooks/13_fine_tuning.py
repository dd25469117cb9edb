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
# gradient, which a frozen backbone never sees. So here we fine-tune a whole network through each
# head. iSICE with no steps has only the division, so it splits the lead in two.
#
# The code writes every sentence about an outcome from the numbers. Without running anything, you
# can read the [last results](../figures/gallery/13_fine_tuning_summary.md).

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
# The network is a pretrained ResNet-18 at 224 pixels. Its last stage is dilated instead of strided,
# so it has the 196 positions of the papers' ResNets. The reduction layer and the classifier start
# at random. The first 15 epochs follow the [papers' recipe](../docs/training.md#the-recipe), and
# three more at a tenth of the rate stand for their other 85.
#
# The papers train all heads at one rate. But the heads' vectors differ in length, and under AdamW a
# vector that is twice as long makes the logits move twice as fast. So each head is also trained at
# its own rate, which a held-out fifth of the training images chooses. A seed draws that fifth, the
# starting weights and the order of the images, and all the heads share it.
#
# There are two controls. GAP is the simple rival, and iSICE on a frozen backbone shows what the
# tuning itself gains.
#
# The experiment needs a GPU, so it runs only under `quick`, on the first dataset that `DATASETS`
# names. Otherwise a token version runs on the demo's patches. Each result is kept in
# `<runs_dir>/cache/studies` as it comes.

# %% jupyter={"source_hidden": true}
# Set-up
from functools import cache

import matplotlib.pyplot as plt
import pandas as pd
import torch
from IPython.display import display

from spdlib import create_model
from spdlib.grid import CONTROL, Grid
from spdlib.notebook.study import Study, best_rate, by_key
from spdlib.notebook.summary import points
from spdlib.report import head_colour, save_figure, save_table, use_style
from spdlib.report.intervals import accuracy_interval, paired_difference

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
CONTROLS = {"GAP": {"head": "gap"}, "iSICE, frozen": {"head": "isice", "frozen": True}}

if profile == "quick" and (named := overrides.get("only", {}).get("datasets")):
    grid = Grid(profile, data_root, runs_dir, **overrides | {"backbones": ["resnet18"]})
    study = Study(grid, named[0], "resnet18", 224, whole=True)
    seeds, epochs = max(3, grid.profile.seeds), 18
else:
    grid = Grid("demo", data_root, runs_dir, classes={"demo": ["cat", "coins"]})
    study, seeds, epochs, profile = Study(grid, "demo", "resnet18", 32), 1, 1, "demo"


# %%
@cache
def pixels(study):
    """All the images, normalised and on the device. Decoding them would hold a GPU back."""
    data, way = study.run.dataset, study.run.cache.preprocessing
    views = torch.stack([way.pixels(data.root / path) for path in (data.train + data.test).paths])
    return torch.cat(
        [way.normalise(x.to(study.run.machine.device)).half() for x in views.split(64)]
    )


def fine_tune(study, rate, seed, epochs, head, frozen=False, **options):
    """Train one network, and score it after every third epoch and after the last."""
    torch.manual_seed(seed)
    width = None if head == "gap" else study.dim
    model = create_model(
        study.backbone, head, study.classes, dim=width, output_stride=16, **options
    )
    train, held_out = study.hold_out(seed)
    recipe = {"learning_rate": rate, "classifier_factor": 5, "batch_size": 50, "flip": True}
    recipe |= {"epochs": epochs, "milestones": [epochs - epochs // 6], "freeze_backbone": frozen}
    return by_key(
        progress | study.judge(model, pixels(study), held_out)
        for progress in study.descend(model, pixels(study), train, seed=seed, **recipe)
        if progress["epoch"] % 3 == 0 or progress["epoch"] == epochs
    )


def run(name, rate, seed=0):
    return study.stored(fine_tune, rate, seed, epochs, **(HEADS | CONTROLS)[name])


def own_rate(name):
    """The best rate, and all that were tried."""
    if profile == "demo":
        return PAPERS_RATE, [PAPERS_RATE]
    return best_rate(lambda rate: run(name, rate)["held_out_loss"][-1], PAPERS_RATE)


# %%
SHARED, OWN = "At the papers' rate", "At its own rate"
searches = {name: own_rate(name) for name in HEADS | CONTROLS}
rates = {(SHARED, name): PAPERS_RATE for name in HEADS}
rates |= {(OWN, name): best for name, (best, _) in searches.items()}
runs = {
    (setting, name): by_key(run(name, rate, seed) for seed in range(seeds))
    for (setting, name), rate in rates.items()
}

# %% [markdown]
# ## Did the runs converge?
#
# A run that stops while it is still learning measures speed, not accuracy. So we look at the
# training loss, and at what the last third of the epochs still gained. The intervals cover both the
# choice of test images and the seeds.

# %% jupyter={"source_hidden": true}
# The tables of rates and accuracies, and the learning curves
NOTES = [
    f"ResNet-18 ({study.backbone}) at {study.image_size} pixels with an output stride of 16, "
    f"d = {study.dim}. Epochs: {epochs}. Seeds: {seeds}. A fifth of the training images is held "
    "out. The papers have larger networks with other pretrained weights, at 448 pixels.",
    study.describe(),
]
test_groups = study.groups["test"]


def show(table, name, caption):
    words = {"caption": caption, "notes": NOTES}
    display(save_table(table, f"{NAME}_{name}", profile, figures_dir, **words))


def hits(row, scoring=-1):
    """Whether each seed was right on each test image: (seeds, images)."""
    return runs[row]["guesses"][:, scoring] == study.labels[study.test].numpy()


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
    style = "o:" if name in CONTROLS else "o-"
    panels[setting].plot(scored, curve["mean"], style, color=colour, markersize=3, label=name)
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
    "iSICE − GAP": ("iSICE", "GAP"),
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


for setting, opening in ((SHARED, "With all heads at the papers' rate"), (OWN, "Each at its own")):
    summary.say(
        "Where does iSICE's lead over the precision matrix come from?",
        f"{opening}, iSICE against the precision matrix is "
        f"{in_words(setting, 'iSICE', 'Precision')}. The division gives "
        f"{in_words(setting, 'iSICE, no steps', 'Precision')}. The steps give "
        f"{in_words(setting, 'iSICE', 'iSICE, no steps')}.",
    )
for sentence in [
    f"At the papers' rate, iSICE against iSQRT-COV is {in_words(SHARED, 'iSICE', 'iSQRT-COV')}.",
    f"Each at its own rate, it is {in_words(OWN, 'iSICE', 'iSQRT-COV')}.",
    f"Each at its own rate, iSICE against GAP is {in_words(OWN, 'iSICE', 'GAP')}.",
]:
    summary.say("Does iSICE beat the other heads?", sentence)

question = "Could this experiment have shown an effect?"
summary.say(question, f"Tuning the backbone gives {in_words(OWN, 'iSICE', 'iSICE, frozen')}.")
for setting in (SHARED, OWN):
    rows = [(setting, name) for name in HEADS]
    summary.say(
        question,
        f"{setting}, no second-order head ends with a training loss above "
        f"{max(runs[row]['train_loss'][:, -1].mean() for row in rows):.3f}, or gains more than "
        f"{max(late_gains[row] for row in rows):z.1f} points in the last third of its epochs.",
    )
summary.save(f"{NAME}_summary", profile, figures_dir, NOTES)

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
# # Do iSICE's steps matter in fine-tuning?
#
# [Notebook 04](04_isice.ipynb) showed that the steps hardly move the output, but do move the
# gradient. A frozen backbone never sees that gradient. So here we train through the head, with the
# steps and without them, under each of the three normalisations that the authors' code has had.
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
# This is a small experiment, sized for a CPU, and it is not the papers' recipe. It tunes the last
# block of ResNet-18 and the papers' reduction layer, for two epochs without augmentation.
#
# It starts from the [probe](../docs/probe.md), and the classifier then stays fixed. So all that is
# learnt comes through the head's backward pass, and the common length of its vectors plays no part.
# A seed draws the reduction layer and the order of the images, and iSICE and its control share it.
# Each row takes the rate with the least loss on a held-out quarter of the training images.
#
# The whole experiment takes a quarter of an hour of one core for 400 training images. It therefore
# runs only under `quick`, and only on the first dataset that `DATASETS` names. Otherwise a token
# version runs on the demo's patches. Results are kept in `<runs_dir>/cache/studies`. Notebook 14
# declares the same comparison at the papers' size, for a GPU.

# %% jupyter={"source_hidden": true}
# Set-up
from copy import deepcopy
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from IPython.display import display
from torch import nn
from torch.nn.functional import cross_entropy

from spdlib import create_head
from spdlib.backbone import create_backbone
from spdlib.grid import Grid
from spdlib.notebook.study import Study, fit_probe
from spdlib.notebook.summary import points
from spdlib.notebook.teaching import distance
from spdlib.probe.held_out import fit_sharpness
from spdlib.report import save_table
from spdlib.report.intervals import paired_difference

NAME = "13_fine_tuning"

# %%
if profile == "quick" and (named := overrides.get("only", {}).get("datasets")):
    grid = Grid(profile, data_root, runs_dir, **overrides | {"backbones": ["resnet18"]})
    study = Study(grid, named[0], "resnet18", 224)
    divisions, rates = ["root_trace", "trace", "covariance"], [1e-5, 1e-4, 1e-3, 1e-2]
    seeds, epochs = max(3, grid.profile.seeds), 2
else:
    profile, study = "demo", Study(Grid("demo", data_root, runs_dir), "demo", "resnet18", 64)
    divisions, rates, seeds, epochs = ["root_trace"], [1e-3], 1, 1


# %%
@cache
@torch.no_grad()
def frozen_part(study):
    """ResNet-18's last block, and that block's input and output for every image."""
    first, last = create_backbone(study.backbone).eval().body.layer4
    inputs = torch.cat([first(x.float()) for x in study.features("previous").split(32)])
    return last, inputs, study.features().float()


@torch.no_grad()
def from_probe(study, train, seed, **options):
    """The last block, a newly drawn iSICE head, and the probe's classifier for the two."""
    block, _, features = frozen_part(study)
    torch.manual_seed(seed)
    head = create_head("isice", features.shape[1], study.dim, **options)
    head.reduction[1].momentum = None  # One pass then sets the batch norm's statistics for good.
    head.reduction(features[train])
    vectors = torch.cat([head.eval()(x) for x in features[train].split(16)])
    fit = fit_probe([vectors], study.train_labels[train], study.train_groups[train])
    return nn.Sequential(deepcopy(block), head), fit


def fine_tune(study, rate, seed, epochs, held_out=False, **options):
    """Tune from the probe. Score the test images, or else a held-out quarter of the others."""
    _, inputs, features = frozen_part(study)
    labels = torch.cat([study.train_labels, study.test_labels])
    train, scored = torch.arange(len(labels)).tensor_split([len(study.train_labels)])
    if held_out:
        aside = study.train_groups.unique(return_inverse=True)[1] % 4 == 0
        train, scored = train[~aside], train[aside]
    network, fit = from_probe(study, train, seed, **options)
    with torch.no_grad():
        before = torch.cat([fit.logits(network[1](x)) for x in features[scored].split(16)])

    # The probe is so sure of every training image that its loss has no gradient. Without its
    # sharpness it makes the same guesses, and leaves the network something to learn.
    fit.weight.div_(fit.trial.sharpness)
    fit.bias.div_(fit.trial.sharpness)
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=1e-4, fused=True)
    batches = [b for _ in range(epochs) for b in train[torch.randperm(len(train))].split(32)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        cross_entropy(fit.logits(network(inputs[batch])), labels[batch]).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        after = torch.cat([fit.logits(network(x)) for x in inputs[scored].split(16)])
        some = scored[:32]
        moved = distance(network[0](inputs[some]), features[some])
    return {"before": before, "after": after, "labels": labels[scored], "moved": moved}


def held_out_loss(rate, **options):
    """The cross-entropy of the held-out images, at the sharpness that suits them best."""
    run = study.stored(fine_tune, rate, 0, epochs, held_out=True, **options)
    scores, labels = torch.tensor(run["after"]), torch.tensor(run["labels"])
    return cross_entropy(fit_sharpness(scores, labels) * scores, labels)


# %%
chosen, runs = {}, {}
for division in divisions:
    for steps in (0, 5):
        options = {"normalise": division, "iterations": steps}
        rate = min(rates, key=partial(held_out_loss, **options)) if rates[1:] else rates[0]
        chosen[division, steps] = rate
        runs[division, steps] = [
            study.stored(fine_tune, rate, seed, epochs, **options) for seed in range(seeds)
        ]

# %% [markdown]
# ## What came out
#
# The intervals are paired by test image, and cover both the choice of images and the seeds.

# %% jupyter={"source_hidden": true}
# The tables and the sentences
SYMBOLS = {"root_trace": "÷ √tr S", "trace": "÷ tr S", "covariance": "÷ tr Σ"}
NOTES = [
    f"ResNet-18 at {study.image_size} pixels, d = {study.dim}. Only its last block and the "
    f"reduction layer are tuned, from the probe. Epochs: {epochs}. Seeds: {seeds}. This is not the "
    "papers' recipe.",
    study.describe(),
]


def test_groups(study):
    return {"groups": study.test_groups()}


def guesses(row, when="after"):
    """(seeds, images)."""
    return np.stack([run[when].argmax(1) for run in runs[row]])


def hits(row, when="after"):
    return guesses(row, when) == study.test_labels.numpy()


def difference(ours, theirs):
    return paired_difference(ours, theirs, groups=study.stored(test_groups)["groups"])


moved = {row: np.mean([run["moved"] for run in runs[row]]) for row in runs}
gains = {row: difference(hits(row), hits(row, "before")) for row in runs}
table = pd.DataFrame(
    {
        "Normalisation": SYMBOLS[row[0]],
        "Steps": row[1],
        "Rate": f"{chosen[row]:g}",
        "Features moved": f"{moved[row]:.1%}",
        "Before": f"{100 * hits(row, 'before').mean():.1f}",
        "After": f"{100 * hits(row).mean():.1f}",
        "After − before": points(gains[row]),
    }
    for row in runs
)
notes = [f"The rates on offer were {', '.join(f'{rate:g}' for rate in rates)}.", *NOTES]
caption = "Top-1 accuracy (%) before and after fine-tuning, as the mean over the seeds."
display(save_table(table, f"{NAME}_accuracy", profile, figures_dir, caption=caption, notes=notes))

question = "Do iSICE's steps help under fine-tuning?"
for division in divisions:
    ours, control = (division, 5), (division, 0)
    found = difference(hits(ours), hits(control))
    summary.say(
        question,
        f"With {SYMBOLS[division]}, iSICE against its control is {points(found)} points, which is "
        f"{found.verdict}. They disagree on {(guesses(ours) != guesses(control)).mean():.1%} of "
        "the test images.",
    )
if seeds > 1:
    apart = np.mean([guesses(row) != np.roll(guesses(row), 1, 0) for row in runs])
    summary.say(question, f"For comparison, two seeds of one row disagree on {apart:.1%}.")

question = "Does the normalisation matter under fine-tuning?"
for division in divisions[1:]:
    found = difference(hits((divisions[0], 5)), hits((division, 5)))
    summary.say(
        question,
        f"iSICE with {SYMBOLS[divisions[0]]} against {SYMBOLS[division]} is {points(found)} "
        f"points, which is {found.verdict}.",
    )

question, means = "How much can this show?", [gain.mean for gain in gains.values()]
clear = sum(gain.verdict == "higher" for gain in gains.values())
summary.say(
    question,
    f"The tuning moved the backbone's features by {min(moved.values()):.0%} to "
    f"{max(moved.values()):.0%}, and the accuracy by {min(means):+z.1f} to {max(means):+z.1f} "
    f"points. That is a clear gain in {clear} of {len(gains)} rows. An effect that needs a long "
    "training of the whole backbone would not show here.",
)
summary.save(f"{NAME}_summary", profile, figures_dir, NOTES)

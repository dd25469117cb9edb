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
# # A classifier in full view
#
# This notebook builds an image classifier from three parts, each a few lines long: features,
# pooling and a linear classifier. Nothing is trained by gradient steps, so it runs in seconds.
#
# **You will learn**
#
# - where a *head*, the pooling between features and classifier, sits in a model;
# - how the *probe* solves for a classifier in closed form;
# - when a covariance beats a mean, and why.
#
# Each `check` stops the notebook unless two tensors agree. Plotting code is folded: click to open
# it. [Notation](../docs/notation.md) lists the terms and symbols.

# %% tags=["parameters"]
profile = "demo"  # figures are saved in <figures_dir>/<profile>
figures_dir = "figures"

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
from itertools import islice

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch.nn.functional import normalize, one_hot

from spdlib import create_head
from spdlib.backbone import create_backbone
from spdlib.datasets import demo
from spdlib.notebook.teaching import as_batch, check
from spdlib.probe.ridge import Ridge
from spdlib.report import head_colour, save_figure, use_style

use_style()
torch.manual_seed(0)
NAME = "00_a_classifier"

# %% [markdown]
# ## The task
#
# Which of ten photographs does a small grey patch come from? The training patches and the test
# patches are cut from different regions, so they share no pixel.

# %%
photographs = {name: demo.photograph(name).convert("RGB") for name in demo.PHOTOGRAPHS}
patches, labels, per_class = [], [], {"train": 60, "test": 40}
for split, count in per_class.items():
    for label, photograph in enumerate(photographs.values()):
        patches += map(photograph.crop, islice(demo.patch_boxes(photograph, split), count))
        labels += [label] * count
labels = torch.tensor(labels)
train, test = torch.arange(len(labels)).tensor_split([10 * per_class["train"]])
print(f"{len(train)} training and {len(test)} test patches")

# %% jupyter={"source_hidden": true}
# Figure: two patches of each class
fig, axes = plt.subplots(1, 10, figsize=(10, 2.3))
for label, (ax, name) in enumerate(zip(axes, photographs, strict=True)):
    for row, index in enumerate(train[labels[train] == label][[0, 9]]):
        ax.imshow(patches[index], extent=(0, 1, 1.05 * row, 1.05 * row + 1))
    ax.set(title=name, ylim=(0, 2.05))
    ax.axis("off")
save_figure(fig, f"{NAME}_patches", profile, figures_dir, note="scikit-image's photographs.")

# %% [markdown]
# ## 1. Features
#
# A ResNet-18 that was trained on ImageNet turns each patch into $d$ channels at $n$ positions. We
# stop after its first layer, whose channels respond to simple things such as edges and spots.

# %%
backbone = create_backbone("resnet18").eval().requires_grad_(False)
net = backbone.body
images = torch.cat([as_batch(patch, backbone) for patch in patches])
stem = torch.nn.Sequential(net.conv1, net.bn1, net.act1, net.maxpool)
maps = torch.cat([stem(batch) for batch in images.split(50)])
x = maps.flatten(2)
print("patches × channels d × positions n:", tuple(x.shape))

# %% [markdown]
# ## 2. Pooling
#
# The classifier wants one vector for each patch. The *mean* over positions says how much each
# channel fires. The *covariance* says which channels fire in the same places. Its matrix *square
# root* says the same, but keeps a few strong patterns from drowning the rest.


# %%
def mean(x):  # (patches, d, n) -> (patches, d)
    return x.mean(2)


def covariance(x):  # (patches, d, n) -> (patches, d, d)
    centred = x - x.mean(2, keepdim=True)
    return centred @ centred.mT / x.shape[2]


def root(x):  # (patches, d, n) -> (patches, d, d)
    eigenvalues, u = torch.linalg.eigh(covariance(x).double())
    return u * eigenvalues.clamp_min(0).sqrt()[:, None] @ u.mT


head = create_head("mpn_cov", 64, dim=None, ridge=0)
check("the root is spdlib's head mpn_cov", root(x[:4]), head.matrix(maps[:4]).double(), 1e-3)

# %% [markdown]
# ## 3. The probe
#
# Scale each vector to unit length, and subtract the training mean. With the training vectors as the
# rows of $V$ and their one-hot labels as the rows of $T$, ridge regression finds the weights
#
# $$
# W = V^\top (V V^\top + \text{penalty} \cdot I)^{-1} \, T .
# $$
#
# The matrix to invert has one row for each training patch, however long the vectors are. A patch's
# class is the one with the highest score. We keep the penalty fixed here, and spdlib's
# [probe](../docs/probe.md) chooses it on training images that it leaves out.

# %%
PENALTY = 0.1
targets = one_hot(labels[train]).double()


def prepare(pooled):
    v = normalize(pooled.flatten(1).double())
    v = v - v[train].mean(0)
    return v / v[train].norm(dim=1).square().mean().sqrt()


def weights(v):
    return v.T @ torch.linalg.solve(v @ v.T + PENALTY * torch.eye(len(v)).double(), targets)


def accuracy(pooled):
    v = prepare(pooled)
    guesses = (v[test] @ weights(v[train])).argmax(1)
    return 100 * (guesses == labels[test]).double().mean().item()


v = prepare(mean(x))[train]
solved, _ = Ridge(v, labels[train], classes=10).solve(PENALTY)
check("these are the weights of spdlib's probe", weights(v), solved)

scores = {"mean": accuracy(mean(x)), "covariance": accuracy(covariance(x))}
scores["root"] = accuracy(root(x))
assert scores["root"] > scores["mean"] + 3
pd.Series(scores, name="test accuracy, %").round(1).to_frame()

# %% [markdown]
# ## Why it wins
#
# The root knows two things that the mean doesn't: how much each channel varies, and which channels
# fire *together*. To tell them apart, keep the variances alone. The root of that diagonal matrix
# holds the 64 standard deviations.
#
# The root also has 2,080 distinct numbers where the mean has 64, so perhaps any long vector would
# do. To test that, shuffle each channel's positions separately. The variances and the vector's
# length stay, but the pairs are replaced by noise.

# %%
apart = x.gather(2, torch.rand(x.shape).argsort(2))
check("the variances stay", apart.var(2), x.var(2), 1e-5)
scores["variances\nalone"] = accuracy(x.std(2))
scores["root,\nshuffled"] = accuracy(root(apart))
assert scores["root"] > max(scores["variances\nalone"], scores["root,\nshuffled"]) + 5
table = pd.Series(scores, name="test accuracy, %").round(1).to_frame()
table.rename(lambda name: name.replace("\n", " "))

# %% [markdown]
# The variances alone fall short of the root, and what is missing is the worth of the pairs. They
# act as new detectors, which the backbone never had to learn. The shuffled root does no better, so
# length alone is no help. To see more of the pairs' worth, take fewer channels.

# %%
widths = (4, 8, 16, 32, 64)
poolings = {"mean": mean, "variances alone": lambda x: x.std(2), "root": root}
by_width = pd.DataFrame(
    {name: {d: accuracy(pool(x[:, :d])) for d in widths} for name, pool in poolings.items()}
)

# %% jupyter={"source_hidden": true}
# Figure: what second order gains, and why
fig, (left, right) = plt.subplots(1, 2, figsize=(9.4, 3.2), sharey=True)
colours = {"mean": head_colour("gap"), "root": head_colour("mpn_cov")}
bars = left.bar(scores.keys(), scores.values(), color=[colours.get(name, "0.8") for name in scores])
left.bar_label(bars, fmt="{:.0f}")
left.set(title="All 64 channels", ylabel="test accuracy, %", ylim=(0, 100))
by_width.plot(ax=right, marker="o", color=colours | {"variances alone": "0.6"}, logx=True)
right.set_xticks(by_width.index, by_width.index)
right.minorticks_off()
right.set(title="The first d channels", xlabel="channels d")
note = f"{len(test)} test patches, so a difference of a few points may be chance."
save_figure(fig, f"{NAME}_accuracy", profile, figures_dir, note=note)

# %% [markdown]
# We chose a shallow layer because it shows the effect well. A deeper one can spend a channel on a
# useful combination, and then the mean sees it too. [Notebook 12](12_findings.ipynb) measures what
# is left of the gain on whole backbones and real tasks, also where nothing is.
#
# [Notebook 01](01_covariance_pooling.ipynb) goes on with the covariance itself, and
# `make compare` builds this kind of classifier for [your own images](../docs/your-images.md).

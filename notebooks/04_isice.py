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
# # iSICE: partial correlation
#
# Two channels can fire together merely because both follow a third. iSICE (Rahman, Koniusz, Wang,
# Zhou, Moghadam and Sun, CVPR 2023) sets out to describe an image by its *direct* relations only.
# Those are held by the inverse of the covariance, and
# [notebook 01](01_covariance_pooling.ipynb) showed that the covariance usually has none.
#
# **You will learn**
#
# - how a confounder fakes a correlation, and why the inverse covariance sees through it;
# - how sparse inverse covariance estimation (SICE) makes do with too few samples;
# - how iSICE turns that optimisation into a layer, and where the layer sits in a network;
# - what its steps do at the published settings, which is less than you might expect;
# - how well each method recovers a graph that we know.

# %% tags=["parameters"]
profile = "demo"  # figures are saved in <figures_dir>/<profile>
figures_dir = "figures"

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from matplotlib.collections import LineCollection

import spdlib
from spdlib.notebook.teaching import as_batch, check, distance, head_matrix, photograph, show_matrix
from spdlib.reference import covariance, newton_schulz, upper_triangle
from spdlib.report import head_colour, head_label, save_figure, use_style

use_style()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
NAME = "04_isice"

# %% [markdown]
# ## Confounding
#
# Simulate three channels. Channel 0 fires on birds. Channel 1 fires on beaks and channel 2 on
# feathers; each follows channel 0, plus noise of its own. Neither has any effect on the other.
#
# The *partial correlation* of two channels is their correlation once all the other channels are
# accounted for: predict each of the two from the others by least squares, and correlate what is
# left over.


# %%
def simulate(parents, strengths, n):
    """Channel i + 1 follows channel parents[i], with correlation strengths[i]: (d, n)."""
    x = torch.randn(len(parents) + 1, n)
    for child, (parent, r) in enumerate(zip(parents, strengths, strict=True), 1):
        x[child] = r * x[parent] + (1 - r**2) ** 0.5 * x[child]
    return x


def left_over(x, pair):
    """What least squares on all the other channels fails to predict of `pair`: (2, n)."""
    x = x - x.mean(1, keepdim=True)
    others = x[[channel for channel in range(len(x)) if channel not in pair]]
    return x[pair] - torch.linalg.lstsq(others.T, x[pair].T).solution.T @ others


x = simulate([0, 0], [0.9, 0.9], 1000)
residuals = left_over(x, [1, 2])
plain, partial = x.corrcoef()[1, 2], residuals.corrcoef()[0, 1]
assert plain > 0.75 and abs(partial) < 0.1

# %% jupyter={"source_hidden": true}
# Figure: a correlation that the confounder explains away
fig, (graph, left, right) = plt.subplots(1, 3, figsize=(9.6, 3.1))
places = {"0\nbird": (0.5, 0.85), "1\nbeak": (0.12, 0.2), "2\nfeather": (0.88, 0.2)}
for label, place in places.items():
    graph.scatter(*place, s=1900, color="white", edgecolor="black", zorder=2, clip_on=False)
    graph.text(*place, label, ha="center", va="center")
top, *children = places.values()
for child in children:
    arrow = {"arrowstyle": "-|>", "shrinkA": 23, "shrinkB": 23, "color": "black", "lw": 1.5}
    graph.annotate("", child, top, arrowprops=arrow)
graph.plot(*zip(*children, strict=True), ":", color="0.4", linewidth=1.5, zorder=1)
graph.text(0.5, 0.16, "correlated,\nbut not linked", ha="center", va="top", color="0.3")
graph.set(xlim=(-0.05, 1.05), ylim=(0, 1.05), title="The true graph")
graph.axis("off")
for ax, values, suffix in ((left, x[1:], ""), (right, residuals, ", with the bird taken out")):
    dots = ax.scatter(*values, c=x[0], s=6, cmap="viridis", linewidths=0, rasterized=True)
    ax.set(xlabel=f"beak{suffix}", ylabel=f"feather{suffix}", box_aspect=1)
left.set_title(f"Correlation {plain:.2f}")
right.set_title(f"Partial correlation {partial:.2f}")
fig.colorbar(dots, cax=right.inset_axes((1.05, 0, 0.06, 1)), label="bird")
save_figure(fig, f"{NAME}_confounding", profile, figures_dir, note="1,000 simulated positions.")

# %% [markdown]
# Beaks and feathers are strongly correlated, and the colours show why. Take out the bird and
# nothing is left. A covariance cannot tell such an echo from a direct link.
#
# ## One inverse holds every partial correlation
#
# A regression for each of 32,640 pairs would be slow. The *precision matrix* $\Omega = \Sigma^{-1}$
# does them all at once. To see why, look at the mixtures of channels $R = \Omega \bar X$:
#
# $$
# \tfrac1n R \bar X^\top = \Omega \Sigma = I, \qquad
# \tfrac1n R R^\top = \Omega \Sigma \Omega = \Omega .
# $$
#
# By the first equation, rows $i$ and $j$ of $R$ are uncorrelated with every channel but $i$ and
# $j$. That is what defines a least-squares residual. Let $B$ be the $2 \times 2$ block of $\Omega$
# at $i$ and $j$. Multiplying the two rows by $B^{-1}$ makes them "channel $i$ minus a mixture of
# the others" and "channel $j$ minus a mixture of the others": the two residuals. By the second
# equation their covariance is $B^{-1} B B^{-1} = B^{-1}$. Inverting a $2 \times 2$ matrix swaps its
# diagonal and negates the rest, so their correlation is
#
# $$
# \rho_{ij} = -\frac{\Omega_{ij}}{\sqrt{\Omega_{ii} \Omega_{jj}}} .
# $$
#
# We test it on a larger graph, a random tree, in which each channel follows one earlier channel.


# %%
def random_tree(d, n):
    """Features (d, n), and which pairs of channels are linked (d, d)."""
    parents = (torch.rand(d - 1) * torch.arange(1, d)).long()
    links = torch.zeros(d, d)
    links[parents, torch.arange(1, d)] = 1
    return simulate(parents, 0.6 + 0.35 * torch.rand(d - 1), n), links + links.T


def unit_diagonal(a):
    scale = a.diagonal(dim1=-2, dim2=-1).rsqrt()
    return a * scale[..., :, None] * scale[..., None, :]


d = 12
x, links = random_tree(d, 2000)
omega = torch.linalg.inv(covariance(x))
i, j = torch.triu_indices(d, d, 1)
regressed = [left_over(x, pair).corrcoef()[0, 1] for pair in torch.stack([i, j], 1).tolist()]
check("one inverse equals 66 regressions", -unit_diagonal(omega)[i, j], torch.stack(regressed))

# %% jupyter={"source_hidden": true}
# Figure: correlation and partial correlation on a tree
few = x[:, :14]
panels = {
    "True links": links,
    "Correlation, n = 2,000": x.corrcoef(),
    "Partial, n = 2,000": -unit_diagonal(omega),
    "Partial, n = 14": -unit_diagonal(torch.linalg.inv(covariance(few))),
}
fig, axes = plt.subplots(1, 4, figsize=(10.4, 2.6))
for ax, (title, matrix) in zip(axes, panels.items(), strict=True):
    show_matrix(
        ax, matrix * (1 - torch.eye(d)), title, "" if ax is not axes[0] else "channel", limit=1
    )
save_figure(fig, f"{NAME}_partial", profile, figures_dir, note="Simulated; diagonals left out.")

# %% [markdown]
# With plenty of samples, the partial correlations are the graph. With barely more samples than
# channels they are noise, and with fewer they do not exist. Real features have fewer.
#
# ## SICE: assume that most links are absent
#
# If the columns of $X$ were Gaussian with precision matrix $S$, their mean log-likelihood would be
# $\frac12 (\log\det S - \operatorname{tr} \Sigma S)$ plus a constant. Maximising that gives
# $S = \Sigma^{-1}$ again. SICE, also called the graphical lasso, charges a price $\lambda$ for the
# size of each entry:
#
# $$
# J(S) = \log\det S - \operatorname{tr}(\Sigma S) - \lambda \sum_{ij} |S_{ij}| .
# $$
#
# The price keeps the maximum finite even when $\Sigma$ is singular, and an entry that does not earn
# its price is exactly zero there.
#
# For the gradient, $\det(S + \delta S) = \det S \cdot \det(I + S^{-1} \delta S)$, and the last
# factor is $1 + \operatorname{tr}(S^{-1} \delta S)$ to first order. So, where no entry is zero,
#
# $$
# \frac{\partial J}{\partial S} = G - \lambda \operatorname{sign}(S), \qquad G = S^{-1} - \Sigma .
# $$
#
# $G$ is the covariance that the model predicts, minus the one that we saw.


# %%
def objective(s, sigma, sparsity):
    return s.logdet() - (sigma @ s).trace() - sparsity * s.abs().sum()


autograd = torch.autograd.functional.jacobian
sigma, s, sparsity = covariance(few), omega, 0.1
gaussian = torch.distributions.MultivariateNormal(few.mean(1), precision_matrix=s)
constant = d * torch.tensor(2 * torch.pi).log()
check("likelihood", (objective(s, sigma, 0) - constant) / 2, gaussian.log_prob(few.T).mean())

g = torch.linalg.inv(s) - sigma
check("∂J/∂S", g - sparsity * s.sign(), autograd(lambda s: objective(s, sigma, sparsity), s))

# %% [markdown]
# ## The split into two signs
#
# Plain gradient ascent would hop back and forth across the kink of $|S_{ij}|$, and never land on
# zero. So write $S = S^+ - S^-$, with the positive entries in $S^+$ and the sizes of the negative
# ones in $S^-$. The penalty becomes $\lambda \sum (S^+ + S^-)$, which is linear, and
#
# $$
# \frac{\partial J}{\partial S^+} = G - \lambda, \qquad
# \frac{\partial J}{\partial S^-} = -G - \lambda .
# $$
#
# The kink has become a constraint, $S^\pm \ge 0$, and a ReLU enforces it. One *projected* step of
# length $\eta$ is
#
# $$
# S \leftarrow \operatorname{relu}\big(S^+ + \eta (G - \lambda)\big) -
# \operatorname{relu}\big(S^- - \eta (G + \lambda)\big) .
# $$


# %%
def split_objective(plus, minus):
    return objective(plus - minus, sigma, 0) - sparsity * (plus + minus).sum()


def projected_step(s, g, sparsity, length):
    plus = (s.relu() + length * (g - sparsity)).relu()
    minus = ((-s).relu() - length * (g + sparsity)).relu()
    return plus - minus


parts = s.relu(), (-s).relu()
grad_plus, grad_minus = autograd(split_objective, parts)
check("the split leaves J as it is", split_objective(*parts), objective(s, sigma, sparsity))
check("∂J/∂S⁺", g - sparsity, grad_plus)
check("∂J/∂S⁻", -g - sparsity, grad_minus)

# %% [markdown]
# An entry at zero stays there unless $|G_{ij}| > \lambda$, that is, unless the model gets that
# covariance wrong by more than the price. Let us watch many short steps on the 14 samples whose
# partial correlations were noise. We scale $\Sigma$ to a mean variance of 1, which puts $\lambda$
# on the scale of a correlation, as spdlib's `sice` head does. That head finds the optimum by
# another method, ADMM, so the two can check each other.

# %%
sigma, sparsity = d * sigma / sigma.trace(), 0.2
path = [torch.linalg.inv(sigma + sparsity * torch.eye(d))]
for _ in range(3000):
    path.append(projected_step(path[-1], torch.linalg.inv(path[-1]) - sigma, sparsity, 0.03))
best = path[-1]
solved = head_matrix("sice", few, sparsity=sparsity)
check("spdlib's sice", best / best.trace().sqrt(), solved, tolerance=1e-5)

# %% jupyter={"source_hidden": true}
# Figure: the iteration, run to convergence
fig, axes = plt.subplots(1, 4, figsize=(10.4, 2.8))
for ax, count in zip(axes, (0, 30, 150, 3000), strict=True):
    s = path[count]
    title = f"Step {count:,}\nJ = {objective(s, sigma, sparsity):.2f}, "
    title += f"{(s[i, j] == 0).sum()} of {len(i)} pairs zero"
    rows = "" if count else "channel"
    show_matrix(ax, -unit_diagonal(s).fill_diagonal_(0), title, rows, limit=0.6)
    ax.scatter(*links.nonzero().T, s=5, color="black")
note = "Partial correlations from 14 simulated samples, λ = 0.2. Dots mark the true links."
save_figure(fig, f"{NAME}_convergence", profile, figures_dir, note=note)

# %% [markdown]
# ## iSICE: a few steps, as a layer
#
# A network cannot wait for thousands of steps per image. iSICE takes a few, made of products and
# ReLUs, and lets autograd run back through them. It makes four changes:
#
# 1. $\Sigma$ is scaled to trace 1: $A = \Sigma / \operatorname{tr} \Sigma$.
# 2. Every inverse is the truncated one of [notebook 02](02_matrix_function_gradients.ipynb), seven
#    Newton–Schulz steps. The start is $S_0 = \operatorname{inv}_7(A)$.
# 3. There are $N = 5$ steps, whose length falls from $\eta = 1$ to 0, with $\lambda = 0.01$.
# 4. The output is $S / \sqrt{\operatorname{tr} S}$.
#
# We follow the authors' released code. (Their Algorithm 2 divides by $\operatorname{tr} S$.)


# %%
def inverse_7(a):
    _, z = newton_schulz(a / a.trace(), 7)
    return z @ z / a.trace()


def isice_path(x, sparsity=0.01, step_size=1.0, iterations=5):
    """S₀, S₁, …, S_N for features (d, n)."""
    a = covariance(x) / covariance(x).trace()
    path = [inverse_7(a)]
    for length in torch.linspace(step_size, 0, iterations):
        s = projected_step(path[-1], inverse_7(path[-1]) - a, sparsity, length)
        path.append((s + s.T) / 2)  # against rounding
    return path


def normalised(s):
    return s / s.trace().sqrt()


# %% [markdown]
# Here is the layer in a real network, on the photograph of notebook 01. The backbone is pretrained.
# The reduction to 256 channels and the classifier are as they are at the start of training.

# %%
model = spdlib.create_model("resnet18", head="isice", num_classes=200).requires_grad_(False)
model.backbone.float().eval()
image = as_batch(photograph(448), model.backbone)
maps = model.backbone(image).double()
reduced = model.head.reduction(maps)
vector = model.head.pooling(reduced)
logits = model.classifier(vector)

x = reduced[0].flatten(1)
a = covariance(x) / covariance(x).trace()
published, long = isice_path(x), isice_path(x, step_size=100.0)
start, end = normalised(published[0]), normalised(published[-1])
check("spdlib's isice", upper_triangle(end), vector[0], 1e-6)
check("what its steps add", end - start, head_matrix("isice", x) - start, 1e-3)
check("with long steps", normalised(long[-1]), head_matrix("isice", x, step_size=100.0), 1e-6)

# %% jupyter={"source_hidden": true}
# Figure: iSICE inside a network


def corner(matrix, size=32):
    return matrix[:size, :size].clone().fill_diagonal_(0)


def tiles(features):
    return (
        features[0, features[0].var((1, 2)).argsort()[-9:]].view(3, 3, 14, 14).permute(0, 2, 1, 3)
    )


def shape(tensor):
    return " × ".join(["B", *(f"{side:,}" for side in tensor.shape[1:])])


triangle = corner(end).masked_fill(torch.ones(32, 32).tril(-1).bool(), torch.nan)
stages = [  # what leads here, name, shape, picture
    ("", "Image", shape(image), photograph(448)),
    ("backbone", "Feature maps", shape(maps), tiles(maps).reshape(42, 42)),
    ("1 × 1 conv,\nnorm, ReLU", "Reduced maps X", shape(reduced), tiles(reduced).reshape(42, 42)),
    ("covariance", "A = Σ / tr Σ", shape(a[None]), corner(a)),
    ("Newton–Schulz\ninverse", "Precision $S_0$", shape(a[None]), corner(published[0])),
    ("N projected\nsteps (η, λ)", "$S_N$", shape(a[None]), corner(published[-1])),
    ("÷ √tr S, upper\ntriangle", "Representation", shape(vector), triangle),
    ("linear\nclassifier", "Class scores", shape(logits), logits.view(10, 20)),
]
fig, ax = plt.subplots(figsize=(10, 4.9))
ax.set(xlim=(-0.75, 6.85), ylim=(-2.75, 1), aspect=1)
ax.axis("off")
spots = torch.tensor([(2.0 * c, 0) for c in range(4)] + [(2.0 * c, -1.85) for c in (3, 2, 1, 0)])
colour = head_colour("isice")
for index, (operation, name, size, picture) in enumerate(stages):
    spot = spots[index]
    box = ax.inset_axes((*(spot - 0.5).tolist(), 1, 1), transform=ax.transData)
    limit = picture.nan_to_num().abs().max() if index >= 3 else None
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} if limit else {}
    box.imshow(picture, aspect="auto", interpolation="nearest", **colours)
    box.set(xticks=[], yticks=[])
    box.spines[:].set_visible(True)
    above = index < 4
    ax.text(spot[0], spot[1] + (0.56 if above else -0.84), f"{name}\n{size}", ha="center")
    if index:
        before, ink = spots[index - 1], colour if 3 <= index <= 6 else "black"
        margin = 0.55 * (spot - before).sign()
        arrow = {"arrowstyle": "-|>", "color": ink, "lw": 1.6}
        ax.annotate("", (spot - margin).tolist(), (before + margin).tolist(), arrowprops=arrow)
        middle = (spot + before) / 2 + torch.tensor([-0.5, -0.1] if index == 4 else [0, 0.08])
        ax.text(*middle, operation, ha="center", va="bottom", color=ink, size=8.5)
note = (
    "ResNet-18 and 200 classes; batch size B. The coloured arrows are iSICE, and have no weights. "
)
note += "Shown: 9 channels of each map, and 32 of each matrix without its diagonal."
save_figure(fig, f"{NAME}_network", profile, figures_dir, note=note)

# %% [markdown]
# ## The steps, one by one
#
# In that diagram $S_N$ looks just like $S_0$. Let us measure it, at the published step size and at
# one a hundred times as large.
#
# We can also say where the steps are heading. If $\lambda$ exceeds every off-diagonal $|A_{ij}|$,
# no link earns its price, and the optimum is the diagonal matrix $S_{ii} = 1/(A_{ii} + \lambda)$.
# A matrix of trace 1 has entries of order $1/d$, and here the published $\lambda$ exceeds them all.

# %%
largest = a.triu(1).abs().max()
assert largest < 0.01
optimum = torch.diag(1 / (a.diagonal() + 0.01))
solved = head_matrix("sice", x, sparsity=256 * 0.01)  # it solves for 256·A, so S is 256 times less
check("the optimum is diagonal", normalised(optimum / 256), solved, 1e-6)
print(f"the largest off-diagonal entry of A is {largest:.4f}, against λ = 0.01")
print(f"J at the optimum is {objective(optimum, a, 0.01):.0f}")

off_diagonal = ~torch.eye(256, dtype=torch.bool)
watched = {
    (f"η = {step_size}", column): [measure(s) for s in path]
    for step_size, path in ((1, published), (100, long))
    for column, measure in {
        "J": lambda s: objective(s, a, 0.01).item(),
        "output moved, %": lambda s: 100 * distance(normalised(s), start),
        "pairs at zero, %": lambda s: 100 * (s[off_diagonal] == 0).double().mean().item(),
    }.items()
}
assert distance(end, start) < 0.01 and (end == 0).double().mean() < 0.01
pd.DataFrame(watched).rename_axis("step").round(2)

# %% jupyter={"source_hidden": true}
# Figure: iSICE's steps on real features
fig, axes = plt.subplots(2, 5, figsize=(10, 4.3), sharex=True, sharey=True)
limit = corner(published[0]).abs().max()
for row, path, label in zip(axes, (published, long), ("η = 1, published", "η = 100"), strict=True):
    for count, ax in enumerate(row):
        picture = ax.imshow(corner(path[count]), cmap="RdBu_r", vmin=-limit, vmax=limit)
        zero = (path[count][off_diagonal] == 0).double().mean()
        ax.set(title=f"$S_{count}$: {zero:.1%} zero", xticks=[0, 15, 30], yticks=[0, 15, 30])
        ax.grid(False)
    row[0].set_ylabel(f"{label}\nchannel")
for ax in axes[1]:
    ax.set_xlabel("channel")
fig.colorbar(picture, ax=axes, label="entry of S", shrink=0.8, pad=0.02)
note = "One photograph, ResNet-18, untrained reduction; 32 of 256 channels, diagonal left out. "
save_figure(fig, f"{NAME}_steps", profile, figures_dir, note=note + "The fifth step has length 0.")

# %% [markdown]
# At the published settings the steps move the output by a fraction of a percent, zero fewer than
# one pair in a hundred, and end far from the optimum. The reason is scale. The entries of $S_0$
# are a few units off the diagonal and about 200 on it, while the steps' lengths add up to 2.5, so
# the penalty moves an entry by at most $2.5 \lambda = 0.025$. It is as well that they stop, since
# the optimum has no relations left in it at all.
#
# So the published iSICE is very nearly $S_0 / \sqrt{\operatorname{tr} S_0}$, a *normalised,
# truncated precision matrix*. The `precision` head is the same $S_0$ divided by
# $\operatorname{tr} \Sigma$ instead. A gain of iSICE over that head could therefore come from the
# normalisation and not from sparsity. That is why this workbook's tables have a control, iSICE with
# 0 iterations, and why notebook 12 tests the question by training. What we saw here is one
# photograph through an untrained reduction; training can change the features.
#
# ## Recovering a known graph
#
# Finally, the job that SICE was made for. Draw a tree of 48 channels and $n$ samples from it. Let
# each method rank the pairs by the size of its entry, scaled to a unit diagonal, and count how many
# of its 47 strongest pairs are among the 47 true links.
#
# The exact precision matrix is the pseudo-inverse when $\Sigma$ is singular. For SICE we take a
# textbook price, $\lambda = \sqrt{\log d / n}$, with no tuning; iSICE has its published settings.

# %%
torch.manual_seed(0)
d, trees, sizes = 48, 10, (12, 24, 48, 96, 192, 768)
samples, truth = map(
    torch.stack, zip(*(random_tree(d, max(sizes)) for _ in range(trees)), strict=True)
)
i, j = torch.triu_indices(d, d, 1)


def estimates(x):  # (trees, d, n) -> matrices (trees, d, d)
    price = (torch.tensor(d).log() / x.shape[-1]).sqrt().item()
    return {
        "Covariance": covariance(x),
        "Exact precision": torch.linalg.pinv(covariance(x), hermitian=True),
        "precision": head_matrix("precision", x),
        "isice": head_matrix("isice", x),
        "sice": head_matrix("sice", x.float(), sparsity=price),
    }


def strongest(matrices):
    """The d − 1 strongest pairs of each matrix, as places in (i, j), and which are true links."""
    size, pairs = unit_diagonal(matrices)[:, i, j].abs().topk(d - 1)
    return pairs, truth[:, i, j].gather(1, pairs).bool() & (size > 0)


found = {n: {name: strongest(s) for name, s in estimates(samples[..., :n]).items()} for n in sizes}
scores = pd.DataFrame(
    {"samples": n, "method": head_label(name), "links found, %": 100 * share}
    for n in sizes
    for name, (_, right) in found[n].items()
    for share in right.double().mean(1).tolist()
)
means = scores.pivot_table("links found, %", "method", "samples", sort=False)
assert (means.loc["iSICE"] - means.loc["Precision"]).abs().max() < 2
assert [means[n].idxmax() for n in (12, 48, 768)] == ["Covariance", "SICE", "Exact precision"]
assert means.loc["iSICE", 24] < means.loc["Covariance", 24]
means.round(1)

# %% jupyter={"source_hidden": true}
# Figure: recovering a known graph
SHOWN = 48
palette = {name: head_colour(name) for name in ("precision", "isice", "sice")}
palette |= {"Covariance": "black", "Exact precision": "0.6"}


def tree_layout(links):
    """Leaves around a circle, and each channel at a radius given by its depth."""
    depth, angle, leaves = torch.zeros(d), torch.zeros(d), []

    def visit(node):
        children = [child for child in range(node + 1, d) if links[node, child]]
        for child in children:
            depth[child] = depth[node] + 1
            visit(child)
        if not children:
            leaves.append(node)
        angle[node] = angle[children].mean() if children else len(leaves)

    visit(0)
    return torch.view_as_real(torch.polar(depth**0.7, 2 * torch.pi * angle / len(leaves)))


fig = plt.figure(figsize=(10.4, 4.6))
axes = fig.subplot_mosaic("abcS;defS", width_ratios=(1, 1, 1, 2))
places = tree_layout(truth[0])
drawn = {"True graph": (truth[0, i, j].nonzero()[:, 0], torch.ones(d - 1, dtype=torch.bool))}
drawn |= {name: (pairs[0], right[0]) for name, (pairs, right) in found[SHOWN].items()}
for key, (name, (pairs, right)) in zip("abcdef", drawn.items(), strict=True):
    ax, ends = axes[key], torch.stack([places[i[pairs]], places[j[pairs]]], 1).numpy()
    ax.add_collection(LineCollection(ends[~right], colors="0.45", linewidths=0.7, linestyles=":"))
    ax.add_collection(LineCollection(ends[right], colors=palette.get(name, "black"), linewidths=2))
    ax.scatter(*places.T, s=9, color="white", edgecolor="black", linewidth=0.6, zorder=3)
    ax.set_title(f"{head_label(name)}: {right.sum()} of {d - 1}" if key != "a" else name)
    ax.axis("off")
colours = {head_label(name): colour for name, colour in palette.items()}
style = {"hue": "method", "style": "method", "markers": True, "palette": colours}
style |= {
    "size": "method",
    "sizes": dict.fromkeys(colours, 1.5) | {"Precision": 4.5},
    "dashes": False,
}
sns.lineplot(scores, x="samples", y="links found, %", errorbar="se", ax=axes["S"], **style)
axes["S"].axvline(SHOWN, color="0.8", zorder=0)
axes["S"].set(
    xscale="log", ylim=(0, 102), xlabel="samples n", title=f"{trees} trees of {d} channels"
)
axes["S"].set_xticks(sizes, sizes)
axes["S"].minorticks_off()
axes["S"].legend(loc="lower right")
note = f"Simulated. Left: each method's 47 strongest pairs from {SHOWN} samples of the first tree; "
note += "dotted ones are false. Right: mean and standard error."
save_figure(fig, f"{NAME}_graph_recovery", profile, figures_dir, note=note)

# %% [markdown]
# - **Covariance** levels off, however many samples it gets. It is confounded: two channels with a
#   common parent can be more correlated than a true but weaker link. Yet it is the steadiest
#   estimate, and with the fewest samples it wins.
# - **The exact precision matrix** is best with plenty of samples, and of little use until $n$ is
#   well above $d$.
# - **Precision**, the truncated inverse, repairs much of that, as truncation acts like a ridge.
# - **iSICE** scores as Precision does: its five steps add nothing here. With no more samples than
#   channels, both find fewer links than the plain covariance.
# - **SICE**, run to convergence, is best where $n$ is near $d$, as it is for 256 channels
#   at 196 positions. So sparsity does help to find a graph, once it is actually reached.
#
# These are Gaussian trees, which suit SICE, and finding a graph is not classifying an image. In the
# authors' own tables, converged SICE classifies *worse* than iSICE. Notebooks 07 and 12 take up
# that question.
#
# ## Exercises
#
# **1.** Conditioning can also *create* a relation. Let channels 0 and 1 be independent, and let
# channel 2 be their sum plus noise, all three terms of variance 1. What is the partial correlation
# of 0 and 1?

# %% jupyter={"outputs_hidden": true, "source_hidden": true} tags=["solution"]
# Solution 1
# The density's exponent is −(x₀² + x₁² + (x₂ − x₀ − x₁)²)/2, from which Ω₀₀ = Ω₁₁ = 2 and Ω₀₁ = 1.
# So ρ = −1/2: once you know the sum, more of one term means less of the other.
mixed = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 1]]) @ torch.randn(3, 200_000)
check("ρ = −1/2", left_over(mixed, [0, 1]).corrcoef()[0, 1], torch.tensor(-0.5), tolerance=0.02)

# %% [markdown]
# **2.** Show that at SICE's optimum $(S^{-1})_{ii} = \Sigma_{ii} + \lambda$, and that no entry of
# $S^{-1}$ is further than $\lambda$ from $\Sigma$'s. Check it on `best`, from the 14 samples.

# %% jupyter={"outputs_hidden": true, "source_hidden": true} tags=["solution"]
# Solution 2
# The step must leave S as it is. Where S is not zero, that needs G = λ·sign(S), and the diagonal is
# positive. Where S is zero, both ReLUs must stay shut, and that needs |G| ≤ λ.
g = torch.linalg.inv(best) - sigma
check("G = λ sign(S) off the zeros", g[best != 0], sparsity * best.sign()[best != 0], 1e-5)
assert g[best == 0].abs().max() <= sparsity

# %% [markdown]
# **3.** Why does iSICE give the same output with 2 iterations as with 1? And what does multiplying
# the features by 10 do to `isice`, and to `precision`?

# %% jupyter={"outputs_hidden": true, "source_hidden": true} tags=["solution"]
# Solution 3
# The last of several steps has length 0. iSICE sees only Σ/tr Σ, so the scale is lost on it, while
# Precision shrinks a hundredfold: a faint image gives it large features and a vivid one small.
check("N = 2 is N = 1", isice_path(few, iterations=2)[-1], isice_path(few, iterations=1)[-1])
check("iSICE ignores scale", head_matrix("isice", 10 * few), head_matrix("isice", few))
check("Precision does not", head_matrix("precision", 10 * few), head_matrix("precision", few) / 100)

# %% [markdown]
# **4.** The steps need $S^{-1}$ and use $\operatorname{inv}_7(S)$. How good is that on the real
# features? Think of the eigenvalues of $S / \operatorname{tr} S$, and notebook 02's figure.

# %% jupyter={"outputs_hidden": true, "source_hidden": true} tags=["solution"]
# Solution 4
# S₀ is close to a multiple of I in most directions, so the eigenvalues of S₀/tr S₀ are about 1/256
# or less. That is on the shoulder of z₇², where it is far from 1/a and nearly a straight line.
# spdlib uses this: a short polynomial in S replaces the inner Newton–Schulz iteration.
s = published[0]
spectrum = torch.linalg.eigvalsh(s / s.trace())
print(f"eigenvalues of S₀/tr S₀: at most {256 * spectrum[-1]:.2f}/256")
print(f"inv₇(S₀) is {distance(inverse_7(s), torch.linalg.inv(s)):.0%} away from the true inverse")
terms = torch.stack([torch.eye(256).flatten(), s.flatten()], 1)
line = (terms @ torch.linalg.lstsq(terms, inverse_7(s).flatten()).solution).view(256, 256)
check("inv₇(S₀) is nearly c₀I + c₁S₀", line, inverse_7(s), tolerance=0.05)

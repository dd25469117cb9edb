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
# Two channels can fire together merely because both follow a third. [iSICE](https://arxiv.org/abs/2304.11597)
# (Rahman, Koniusz, Wang, Zhou, Moghadam and Sun, CVPR 2023)
# sets out to describe an image by its *direct* relations only.
# Those are held by the inverse of the covariance, and
# [notebook 01](01_covariance_pooling.ipynb) showed that the covariance usually has none.
#
# **You will learn**
#
# - how a confounder fakes a correlation, and why the inverse covariance sees through it;
# - how sparse inverse covariance estimation (SICE) makes do with too few samples;
# - how iSICE turns that optimisation into a layer, and where the layer sits in a network;
# - what its steps do at the published settings, which is less than you might expect;
# - how a gradient gets back through those steps, and through an optimum;
# - how well each method recovers a graph that we know.
#
# [Notation](../docs/notation.md) lists the symbols and the sources.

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
from spdlib.functional.spectral import matrix_function
from spdlib.linalg import graphical_lasso
from spdlib.notebook.teaching import (
    as_batch,
    check,
    distance,
    head_matrix,
    photograph,
    show_matrix,
    sliders,
)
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
# There is a picture for this. Each centred channel is a vector with one coordinate per position,
# and a correlation is the cosine of the angle between two such vectors. Least squares removes the
# part that lies along the bird, which leaves a shadow on the plane at right angles to it. The
# partial correlation is the cosine of the angle between the two shadows.

# %%
centred = x - x.mean(1, keepdim=True)
# Three vectors span three dimensions. These are their coordinates there, the first along the bird.
arrows = torch.linalg.qr((centred / centred.norm(dim=1, keepdim=True)).T).R.T
arrows = arrows * arrows.diagonal().sign()
shadows = arrows[1:] * torch.tensor([0, 1, 1])
check("correlation is a cosine", torch.cosine_similarity(*arrows[1:], dim=0), plain)
check("and so is partial correlation", torch.cosine_similarity(*shadows, dim=0), partial)

# %% jupyter={"source_hidden": true}
# Figure: partial correlation as an angle between residuals
fig, ax = plt.subplots(figsize=(6.4, 4))
view = torch.tensor([[0, 1], [-0.95, -0.35], [0.95, -0.35]])  # from three dimensions to the page
floor = torch.tensor([[0, -0.2, -0.2], [0, 0.65, -0.2], [0, 0.65, 0.65], [0, -0.2, 0.65]]) @ view
ax.fill(*floor.T, color="0.93")
ax.text(0, -0.36, "at right angles\nto the bird", ha="center", color="0.4", size=8)
tips = zip(["bird", "beak", "feather", "residual", "residual"], [*arrows, *shadows], strict=True)
for (name, tip), ink in zip(tips, ["black", "C0", "C0", "C3", "C3"], strict=True):
    ax.annotate("", tip @ view, (0, 0), arrowprops={"arrowstyle": "-|>", "color": ink, "lw": 2})
    ax.text(*(1.1 * tip @ view - torch.tensor([0, 0.05])), name, ha="center", color=ink)
for arrow, shadow in zip(arrows[1:], shadows, strict=True):
    ax.plot(*(torch.stack([arrow, shadow]) @ view).T, ":", color="0.4")
for pair, cosine, ink, radius, height, kind in (
    (arrows[1:], plain, "C0", 0.55, 0.5, "correlation"),
    (shadows, partial, "C3", 0.18, -0.1, "partial correlation"),
):
    arc = torch.nn.functional.normalize(torch.lerp(*pair, torch.linspace(0, 1, 30)[:, None]))
    ax.plot(*(radius * arc @ view).T, color=ink)
    ax.text(0.7, height, f"{kind}:\ncos {cosine.acos().rad2deg():.0f}° = {cosine:.2f}", color=ink)
ax.set(xlim=(-0.9, 1.4), ylim=(-0.5, 1.12), aspect=1)
ax.axis("off")
note = "The simulated channels, to scale. The idea of the picture is from the iSICE poster."
save_figure(fig, f"{NAME}_angle", profile, figures_dir, note=note)

# %% [markdown]
# ## One inverse holds every partial correlation
#
# A regression for each of 32,640 pairs would be slow. The *precision matrix* $\Omega = \Sigma^{-1}$
# does them all at once. Here is why, in four steps.
#
# **1. What a residual is.** The least-squares residual of channel $i$ is the one vector that has
# the form "channel $i$ minus a mixture of the others" and is uncorrelated with all those others.
# In the picture, it is at right angles to the bird. "The others" are all channels but $i$ and $j$.
#
# **2. Two mixtures that are uncorrelated with the others.** Let $V$ be rows $i$ and $j$ of
# $\Omega$, and look at the two mixtures of channels $V \bar X$. Their covariances with the channels
# are $V \bar X \bar X^\top / n = V \Sigma$. These are rows $i$ and $j$ of $\Omega \Sigma = I$, so
# they are zero for every other channel. That stays true if we mix the two rows.
#
# **3. Bringing them into the right form.** Columns $i$ and $j$ of $V$ are a $2 \times 2$ block $B$
# of $\Omega$. In $B^{-1} V$ those columns become the identity. So the first row of
# $E = B^{-1} V \bar X$ has all of channel $i$, none of channel $j$ and some of the others, and the
# second row likewise. By step 1, the rows of $E$ are the two residuals.
#
# **4. Their covariance.** $V \Sigma V^\top$ is the block of $\Omega \Sigma \Omega = \Omega$ at $i$
# and $j$, which is $B$. Hence
#
# $$
# \tfrac1n E E^\top = B^{-1} B B^{-1} = B^{-1} = \frac{1}{\det B}
# \begin{pmatrix} \Omega_{jj} & -\Omega_{ij} \\ -\Omega_{ij} & \Omega_{ii} \end{pmatrix} .
# $$
#
# Divide the covariance by the two standard deviations, and $\det B$ cancels:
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
pair = [2, 5]
v, b = omega[pair], omega[pair][:, pair]
e = b.inverse() @ v @ (x - x.mean(1, keepdim=True))
check("step 2: VΣ is two rows of I", v @ covariance(x), torch.eye(d)[pair])
check("step 3: E holds the residuals", e, left_over(x, pair))
check("step 4: their covariance is B⁻¹", covariance(e), b.inverse())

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
# $S = \Sigma^{-1}$ again. SICE, also called the
# [graphical lasso](https://doi.org/10.1093/biostatistics/kxm045), charges a price $\lambda$ for the
# size of each entry:
#
# $$
# \Phi(S) = \log\det S - \operatorname{tr}(\Sigma S) - \lambda \sum_{ij} |S_{ij}| .
# $$
#
# The price keeps the maximum finite even when $\Sigma$ is singular, and an entry that does not earn
# its price is exactly zero there.
#
# For the gradient, $\det(S + \delta S) = \det S \cdot \det(I + S^{-1} \delta S)$, and the last
# factor is $1 + \operatorname{tr}(S^{-1} \delta S)$ to first order. So, where no entry is zero,
#
# $$
# \frac{\partial \Phi}{\partial S} = G - \lambda \operatorname{sign}(S),
# \qquad G = S^{-1} - \Sigma .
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
check("∂Φ/∂S", g - sparsity * s.sign(), autograd(lambda s: objective(s, sigma, sparsity), s))

# %% [markdown]
# ## The split into two signs
#
# Plain gradient ascent would hop back and forth across the kink of $|S_{ij}|$, and never land on
# zero. So write $S = S^+ - S^-$, with the positive entries in $S^+$ and the sizes of the negative
# ones in $S^-$. The penalty becomes $\lambda \sum (S^+ + S^-)$, which is linear, and
#
# $$
# \frac{\partial \Phi}{\partial S^+} = G - \lambda, \qquad
# \frac{\partial \Phi}{\partial S^-} = -G - \lambda .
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
check("the split leaves Φ as it is", split_objective(*parts), objective(s, sigma, sparsity))
check("∂Φ/∂S⁺", g - sparsity, grad_plus)
check("∂Φ/∂S⁻", -g - sparsity, grad_minus)

# %% [markdown]
# An entry at zero stays there unless $|G_{ij}| > \lambda$, that is, unless the model gets that
# covariance wrong by more than the price. Let us watch many short steps on the 14 samples whose
# partial correlations were noise. We scale $\Sigma$ to a mean variance of 1, which puts $\lambda$
# on the scale of a correlation, as spdlib's `sice` head does. That head finds the optimum by
# another method, so the two can check each other. That method is ADMM, the alternating direction
# method of multipliers: it takes turns between the smooth part of $\Phi$ and the penalty, and
# solves each of them exactly.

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
# The projection only keeps $S^+$ and $S^-$ non-negative. **It does not keep $S$ positive
# definite**, although $\log\det S$ and the whole model need that. Short steps stay inside, because
# $S^{-1}$ grows near the boundary and pushes them back. One long step jumps over it.

# %%
g = torch.linalg.inv(path[30]) - sigma
stepped = {length: projected_step(path[30], g, sparsity, length) for length in (0.03, 30)}
least = {length: torch.linalg.eigvalsh(s)[0] for length, s in stepped.items()}
assert least[0.03] > 0 > least[30]
for length, eigenvalue in least.items():
    print(f"after one step of length {length}, the least eigenvalue of S is {eigenvalue:.2f}")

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
# We follow the latest version of the [authors' code](https://github.com/csiro-robotics/iSICE).
# Their Algorithm 2 divides by $\operatorname{tr} S$ in the end, and earlier versions of the code
# divide by that or by $\operatorname{tr} \Sigma$. spdlib's option `normalise` has all three.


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
print(f"Φ at the optimum is {objective(optimum, a, 0.01):.0f}")

off_diagonal = ~torch.eye(256, dtype=torch.bool)
watched = {
    (f"η = {step_size}", column): [measure(s) for s in path]
    for step_size, path in ((1, published), (100, long))
    for column, measure in {
        "Φ": lambda s: objective(s, a, 0.01).item(),
        "output moved, %": lambda s: 100 * distance(normalised(s), start),
        "pairs at zero, %": lambda s: 100 * (s[off_diagonal] == 0).double().mean().item(),
    }.items()
}
assert all(torch.linalg.eigvalsh(s)[0] > 0 for s in published)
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
# truncated precision matrix*. That is why this workbook's tables have a control, iSICE with 0
# iterations. What we saw here is one photograph through an untrained reduction, and
# [notebook 12](12_findings.ipynb) measures what it means for accuracy.
#
# In JupyterLab, the sliders below set $\lambda$ and $\eta$. See how large their product must be
# before $S$ gets sparse, and when it stops being positive definite.


# %% jupyter={"source_hidden": true}
# Sliders: the price and the step size
def show_steps(sparsity, step_size, x=x):
    first, *_, last = isice_path(x, sparsity, step_size)
    _, (left, right) = plt.subplots(1, 2, figsize=(7.6, 3))
    moved = distance(normalised(last), normalised(first))
    title = f"λ = {sparsity:g}, η = {step_size:g}\n{(last == 0).double().mean():.1%} zero, "
    show_matrix(left, corner(last), f"{title}moved by {moved:.1%}", limit=corner(first).abs().max())
    for s, label, ink in ((first, "$S_0$", "0.6"), (last, "$S_N$", head_colour("isice"))):
        right.plot(torch.linalg.eigvalsh(s), color=ink, label=label)
    right.axhline(0, color="black", linewidth=0.8)
    right.set(xlabel="eigenvalue, least first", title="The spectrum of S")
    right.legend()


sliders(
    show_steps,
    sparsity=("λ", [0.0001, 0.001, 0.01, 0.03, 0.1, 0.3, 1.0], 0.1),
    step_size=("η", [0.1, 1.0, 5.0, 20.0, 50.0], 20.0),
)

# %% [markdown]
# ## The backward pass of iSICE
#
# We use the recipe of notebook 02: $J$ is the loss, and $H$ is the gradient that arrives at a
# layer's output. iSICE is made of three kinds of layer.
#
# **Division by a trace.** The layer $R = B / t^p$, with $t = \operatorname{tr} B$, makes $A$ with
# $p = 1$ and the output with $p = \frac12$. Since $\delta t = \langle I, \delta B \rangle$,
#
# $$
# \delta R = \frac{\delta B}{t^p} - \frac{p \, \delta t}{t} R, \qquad
# \frac{\partial J}{\partial B} = \frac{H}{t^p} - \frac{p \, \langle H, R \rangle}{t} I .
# $$
#
# **The truncated inverse** is $\operatorname{inv}_7(B) = z_7(B/t)^2 / t$. The last division gives
# $H/t$ and a multiple of $I$, just as above. $H/t$ then goes back through the matrix function
# $z_7^2$ by Daleckii and Krein, and through the first division.


# %%
def back_through_trace(b, h, p):
    t = b.trace()
    return h / t**p - p * (h * b / t**p).sum() / t * torch.eye(len(b))


def z_7_squared(a):
    z = torch.ones_like(a)
    for _ in range(7):
        z = z * (3 - a * z**2) / 2
    return z**2


def back_through_inverse(b, h):
    t = b.trace()
    # The backward pass of spdlib's matrix_function is the Daleckii–Krein formula.
    value, inner = vjp(lambda a: matrix_function(a, z_7_squared), b / t, h / t)
    return back_through_trace(b, inner, 1) - (h * value / t).sum() / t * torch.eye(len(b))


vjp = torch.autograd.functional.vjp  # autograd's value and gradient, for a given H
h = torch.randn(256, 256)
h, s = h + h.T, published[0]
check("through S/√(tr S)", back_through_trace(s, h, 0.5), vjp(normalised, s, h)[1])
check("through inv₇", back_through_inverse(s, h), vjp(inverse_7, s, h)[1], 1e-6)

# %% [markdown]
# **A projected step.** A ReLU passes a nudge where it is open and stops it where it is shut. Let
# the masks $M^+$ and $M^-$ be 1 where the step's two outer ReLUs are open. A nudge to $S$ reaches
# $S^+$ where $S > 0$, and $S^-$ where $S < 0$. So the step's result moves by
#
# $$
# K \circ \delta S + \eta \, (M^+ + M^-) \circ \delta G ,
# $$
#
# where the mask $K$ is $M^+$ at the positive entries of $S$, and $M^-$ at the negative ones. Move
# the masks across. With $G = \operatorname{inv}_7(S) - A$, the gradient $H$ splits three ways:
#
# - $K \circ H$ goes straight to the earlier $S$;
# - $H_G = \eta \, (M^+ + M^-) \circ H$ goes to it through the inverse;
# - $-H_G$ goes to $A$.
#
# After the first step, what is left goes through $S_0 = \operatorname{inv}_7(A)$ to $A$, through
# the trace to $\Sigma$, and on to $X$ by notebook 02's first example.


# %%
def isice_backward(x, h, sparsity=0.01, step_size=1.0, iterations=5):
    """∂J/∂X for a symmetric H, and the entries that every step's K lets through."""
    sigma = covariance(x)
    a = sigma / sigma.trace()
    *earlier, last = isice_path(x, sparsity, step_size, iterations)
    h, to_a, through = back_through_trace(last, h, 0.5), 0, torch.ones_like(a)
    lengths = torch.linspace(step_size, 0, iterations)
    for s, length in reversed(list(zip(earlier, lengths, strict=True))):
        g = inverse_7(s) - a
        plus = (s.relu() + length * (g - sparsity) > 0).double()
        minus = ((-s).relu() - length * (g + sparsity) > 0).double()
        kept, to_g = plus * (s > 0) + minus * (s < 0), length * (plus + minus) * h
        h, to_a, through = kept * h + back_through_inverse(s, to_g), to_a - to_g, through * kept
    to_sigma = back_through_trace(sigma, to_a + back_through_inverse(a, h), 1)
    return 2 * to_sigma @ (x - x.mean(1, keepdim=True)) / x.shape[1], through


gradient, through = isice_backward(x, h)
check("autograd's gradient", gradient, vjp(lambda x: normalised(isice_path(x)[-1]), x, h)[1], 1e-6)
check("spdlib's gradient", gradient, vjp(lambda x: head_matrix("isice", x), x, h)[1], 1e-6)

control, _ = isice_backward(x, h, iterations=0)
masked, _ = isice_backward(x, through * h, iterations=0)
print(f"the steps move the output by {distance(end, start):.2%}")
print(f"they move the gradient by {distance(gradient, control):.1%}")
stopped = 1 - through.mean()
print(f"K stops {stopped:.2%} of H's entries, and the root of that is {stopped.sqrt():.1%}")
check("the gradient is the control's, with H masked", masked, gradient, tolerance=0.01)

# %% [markdown]
# The steps move the gradient far more than the output, and $K$ is the reason. An entry that a step
# sets to zero was tiny already, so the output hardly notices. Its gradient was as large as any
# other, and now it is gone. Dropping a share of a vector's entries changes it by the root of that
# share. [Notebook 13](13_fine_tuning.ipynb) asks whether this matters in training.
#
# ## The gradient of an optimum
#
# Converged SICE would need thousands of such steps backwards. It needs none, because the optimum
# doesn't depend on the way to it. Let the mask $M$ be 1 where the optimum $S$ is not zero. There
# the gradient of $\Phi$ vanishes:
#
# $$
# M \circ (S^{-1} - \Sigma) = \lambda \operatorname{sign}(S) .
# $$
#
# Nudge $\Sigma$. Unless an entry is just about to appear or vanish, the zeros and the signs stay as
# they are, so the right-hand side is constant. With $\delta(S^{-1}) = -S^{-1} \delta S \, S^{-1}$,
#
# $$
# M \circ (S^{-1} \delta S \, S^{-1}) = -M \circ \delta\Sigma .
# $$
#
# This is a linear system for the entries of $\delta S$ within $M$. Now let $W$ be zero outside $M$
# too, and solve the same system with $H$ in the place of $\delta\Sigma$. Then
#
# $$
# \begin{aligned}
# \delta J = \langle H, \delta S \rangle &= -\langle S^{-1} W S^{-1}, \delta S \rangle \\
# &= -\langle W, S^{-1} \delta S \, S^{-1} \rangle = \langle W, \delta\Sigma \rangle ,
# \end{aligned}
# $$
#
# so $W$ is the gradient. The masks could be left out, since $\delta S$ and $W$ are zero outside
# them. We check it on the 14 samples, where the system is small enough to write down: its matrix is
# the Kronecker product of $S^{-1}$ with itself.


# %%
def optimum_of(sigma):
    return graphical_lasso(sigma, sparsity, penalise_diagonal=True)


s, inside = optimum_of(sigma), best.flatten() != 0
h, nudge = (e + e.T for e in torch.randn(2, 12, 12))
inverse = s.inverse().contiguous()
system = torch.kron(inverse, inverse)[inside][:, inside]
w = torch.zeros(144).masked_scatter(inside, system.inverse() @ -h.flatten()[inside]).view(12, 12)

change = (optimum_of(sigma + 1e-5 * nudge) - optimum_of(sigma - 1e-5 * nudge)) / 2e-5
check("a finite difference", (w * nudge).sum(), (h * change).sum(), 1e-4)
check("spdlib's gradient, which solves the system by ADMM", w, vjp(optimum_of, sigma, h)[1], 1e-6)

# %% [markdown]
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
# authors' own tables, converged SICE classifies *worse* than iSICE. Notebook 12 takes up that
# question.
#
# ## Exercises
#
# **1.** Conditioning can also *create* a relation. Let channels 0 and 1 be independent, and let
# channel 2 be their sum plus noise, all three terms of variance 1. What is the partial correlation
# of 0 and 1?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 1
# The density's exponent is −(x₀² + x₁² + (x₂ − x₀ − x₁)²)/2, from which Ω₀₀ = Ω₁₁ = 2 and Ω₀₁ = 1.
# So ρ = −1/2: once you know the sum, more of one term means less of the other.
mixed = torch.tensor([[1.0, 0, 0], [0, 1, 0], [1, 1, 1]]) @ torch.randn(3, 200_000)
check("ρ = −1/2", left_over(mixed, [0, 1]).corrcoef()[0, 1], torch.tensor(-0.5), tolerance=0.02)

# %% [markdown]
# **2.** Show that at SICE's optimum $(S^{-1})_{ii} = \Sigma_{ii} + \lambda$, and that no entry of
# $S^{-1}$ is further than $\lambda$ from $\Sigma$'s. Check it on `best`, from the 14 samples.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 2
# The step must leave S as it is. Where S is not zero, that needs G = λ·sign(S), and the diagonal is
# positive. Where S is zero, both ReLUs must stay shut, and that needs |G| ≤ λ.
g = torch.linalg.inv(best) - sigma
check("G = λ sign(S) off the zeros", g[best != 0], sparsity * best.sign()[best != 0], 1e-5)
assert g[best == 0].abs().max() <= sparsity

# %% [markdown]
# **3.** Why does iSICE give the same output with 2 iterations as with 1? And what does multiplying
# the features by 10 do to `isice`, and to `precision`?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# The last of several steps has length 0. iSICE sees only Σ/tr Σ, so the scale is lost on it, while
# Precision shrinks a hundredfold: a faint image gives it large features and a vivid one small.
check("N = 2 is N = 1", isice_path(few, iterations=2)[-1], isice_path(few, iterations=1)[-1])
check("iSICE ignores scale", head_matrix("isice", 10 * few), head_matrix("isice", few))
check("Precision does not", head_matrix("precision", 10 * few), head_matrix("precision", few) / 100)

# %% [markdown]
# **4.** The steps need $S^{-1}$ and use $\operatorname{inv}_7(S)$. How good is that on the real
# features? Think of the eigenvalues of $S / \operatorname{tr} S$, and notebook 02's figure.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 4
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

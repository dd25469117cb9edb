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
# # The inverse covariance
#
# Two channels can fire together merely because both follow a third. Their *direct* relations are
# held by the inverse of the covariance, and [notebook 01](01_covariance_pooling.ipynb) showed that
# the covariance usually has none. This notebook finds a stand-in for it by optimisation, and
# [the next](04_isice.ipynb) turns that into a layer, iSICE.
#
# **You will learn**
#
# - how a confounder fakes a correlation, and why the inverse covariance sees through it;
# - how sparse inverse covariance estimation (SICE) makes do with too few samples;
# - how a gradient gets back through an optimum;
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
import math

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch
from matplotlib.collections import LineCollection
from torch.autograd.functional import vjp

from spdlib.linalg import graphical_lasso
from spdlib.notebook.teaching import begin_exercises, check, head_matrix, show_matrix
from spdlib.reference import covariance
from spdlib.report import head_colour, head_label, save_figure, use_style

use_style()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
NAME = "04_inverse_covariance"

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
    title = f"Step {count:,}\nΦ = {objective(s, sigma, sparsity):.2f}, "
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


s = optimum_of(sigma)
h, nudge = (e + e.T for e in torch.randn(2, 12, 12))
inside = s.flatten() != 0  # M, with one place for each of the 144 entries
inverse = s.inverse().contiguous()
system = torch.kron(inverse, inverse)  # takes a flattened W to a flattened S⁻¹WS⁻¹
w = torch.zeros(144)
w[inside] = torch.linalg.solve(system[inside][:, inside], -h.flatten()[inside])
w = w.view(12, 12)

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
# The exact precision matrix is the pseudo-inverse when $\Sigma$ is singular, and "Precision" is
# notebook 02's truncated inverse. For SICE we take a textbook price, $\lambda = \sqrt{\log d / n}$,
# with no tuning. iSICE, the few steps of the next notebook, has its published settings.

# %%
torch.manual_seed(0)
d, trees, sizes = 48, 10, (12, 24, 48, 96, 192, 768)


def forest(trees, d, n):
    """The features (trees, d, n) of random trees, and their links (trees, d, d)."""
    features, links = zip(*(random_tree(d, n) for _ in range(trees)), strict=True)
    return torch.stack(features), torch.stack(links)


def estimates(x):  # (trees, d, n) -> matrices (trees, d, d)
    price = math.sqrt(math.log(x.shape[1]) / x.shape[2])
    return {
        "Covariance": covariance(x),
        "Exact precision": torch.linalg.pinv(covariance(x), hermitian=True),
        "precision": head_matrix("precision", x),
        "isice": head_matrix("isice", x),
        "sice": head_matrix("sice", x.float(), sparsity=price),
    }


def strongest(matrices, links):
    """The d − 1 strongest pairs of each matrix, as places in (i, j), and which are true links."""
    d = matrices.shape[-1]
    i, j = torch.triu_indices(d, d, 1)
    strength, pairs = unit_diagonal(matrices)[:, i, j].abs().topk(d - 1)
    is_link = links[:, i, j].gather(1, pairs).bool()
    return pairs, is_link & (strength > 0)


samples, truth = forest(trees, d, max(sizes))
found, rows = {n: {} for n in sizes}, []
for n in sizes:
    for name, matrices in estimates(samples[..., :n]).items():
        pairs, right = found[n][name] = strongest(matrices, truth)
        for share in right.double().mean(1).tolist():
            rows.append({"samples": n, "method": head_label(name), "links found, %": 100 * share})
scores = pd.DataFrame(rows)
means = scores.pivot_table("links found, %", "method", "samples", sort=False)
assert (means.loc["iSICE"] - means.loc["Precision"]).abs().max() < 2
assert [means[n].idxmax() for n in (12, 48, 768)] == ["Covariance", "SICE", "Exact precision"]
assert means.loc["iSICE", 24] < means.loc["Covariance", 24]
means.round(1)

# %% jupyter={"source_hidden": true}
# Figure: recovering a known graph
SHOWN = 48
i, j = torch.triu_indices(d, d, 1)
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
# - **iSICE** scores as Precision does: its five steps add nothing here. Up to 48 samples,
#   both find fewer links than the plain covariance.
# - **SICE**, run to convergence, is best where $n$ is near $d$. So sparsity does help to find a
#   graph, once it is actually reached.
#
# Does that hold at the papers' size, 256 channels at 196 positions?

# %%
wide, wide_links = forest(3, 256, 196)
shares = {
    head_label(name): 100 * strongest(matrices, wide_links)[1].double().mean().item()
    for name, matrices in estimates(wide).items()
}
assert max(shares, key=shares.get) == "SICE"
pd.Series(shares, name="links found in 3 trees, %").round(1).to_frame()

# %% [markdown]
# It does. At this size the truncated inverse also finds more links than the covariance.
#
# These are Gaussian trees, which suit SICE, and finding a graph is not classifying an image. In the
# authors' own tables, converged SICE classifies *worse* than iSICE. Notebook 12 takes up that
# question.

# %%
begin_exercises()

# %% [markdown]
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
# **3.** Which $\lambda$ is the smallest that leaves no link at all, and what is $S$ then? Check it
# on `sigma`, from the 14 samples.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# For a diagonal S, G is −Σ off the diagonal. By exercise 2 the zeros stay while λ ≥ every such
# |Σᵢⱼ|, and then Sᵢᵢ = 1/(Σᵢᵢ + λ).
price = sigma.triu(1).abs().max().item()
above, below = (graphical_lasso(sigma, share * price, True) for share in (1.01, 0.99))
check("just above, S is diagonal", above, torch.diag(1 / (sigma.diagonal() + 1.01 * price)), 1e-6)
assert below.triu(1).count_nonzero() == 1

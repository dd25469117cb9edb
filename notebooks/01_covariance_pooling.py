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
# # Covariance pooling
#
# A convolutional network ends with a grid of feature vectors, and a classifier wants one vector.
# Nearly every network takes their mean. This workbook is about taking their covariance instead.
#
# **You will learn**
#
# - what a covariance sees that a mean cannot;
# - what the covariance of real features looks like, and why it is singular;
# - what the square root, the logarithm and the inverse do to it;
# - the shape of the space in which covariances live, and how those functions flatten it.
#
# You need linear algebra and some PyTorch. Every formula is followed by its code and by a `check`,
# which stops the notebook unless two tensors agree. Plotting code and solutions are folded: click
# to open them. The first run downloads ResNet-18's weights. [Notation](../docs/notation.md) lists
# the symbols, the terms and the sources.

# %% tags=["parameters"]
profile = "demo"  # figures are saved in <figures_dir>/<profile>
figures_dir = "figures"

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import matplotlib.pyplot as plt
import timm
import torch

import spdlib
from spdlib import reference
from spdlib.backbone import create_backbone
from spdlib.notebook.teaching import (
    as_batch,
    begin_exercises,
    check,
    head_matrix,
    photograph,
    show_matrix,
)
from spdlib.report import head_colour, save_figure, use_style

use_style()
torch.manual_seed(0)
NAME = "01_covariance_pooling"

# %% [markdown]
# ## Two summaries of a feature map
#
# A feature map has $d$ channels at $n = h \times w$ positions. Flatten it into a $d \times n$
# matrix $X$. A row is one detector's response over the image, and a column $x_i$ is what all the
# detectors say about one place. *Global average pooling* (GAP) keeps the mean column, and
# *covariance pooling* keeps the spread around it:
#
# $$
# \mu = \frac1n \sum_{i=1}^n x_i, \qquad
# \Sigma = \frac1n \sum_{i=1}^n (x_i - \mu)(x_i - \mu)^\top = \frac1n \bar X \bar X^\top .
# $$
#
# Here $\bar X$ is $X$ with $\mu$ taken from each column. $\mu_p$ says how much channel $p$ fires.
# $\Sigma_{pq}$ says whether channels $p$ and $q$ fire *in the same places*.
#
# Such a summary, the layer between the last feature map and the classifier, is called a *head*.


# %%
def average(x):  # (d, n) -> (d,)
    return x.mean(1)


def covariance(x):  # (d, n) -> (d, d)
    centred = x - average(x)[:, None]
    return centred @ centred.T / x.shape[1]


x = torch.randn(5, 40, dtype=torch.float64)
check("μ is spdlib's gap", average(x), spdlib.create_head("gap", 5)(x.view(1, 5, 5, 8))[0])
check("Σ is spdlib's covariance", covariance(x), reference.covariance(x))
check("Σ is torch's covariance", covariance(x), torch.cov(x, correction=0))

# %% [markdown]
# ## Two textures with the same mean
#
# Take a texture of diagonal streaks and its mirror image, and the smallest network imaginable: one
# channel fires where the image brightens to the right, and the other where it brightens downwards.

# %%
noise = torch.randn(64, 64, dtype=torch.float64)
noise = sum(noise.roll((i, j), (0, 1)) for i in range(3) for j in range(3))  # blur
streaks = sum(noise.roll((i, i), (0, 1)) for i in range(24))  # smear along the diagonal
streaks = streaks / streaks.std()
textures = {"falling": streaks, "rising": streaks.flip(1)}


def edge_features(image):  # (h, w) -> (2, n)
    slopes = [image.roll(-1, axis) - image.roll(1, axis) for axis in (1, 0)]
    return torch.stack(slopes).relu().flatten(1)


falling, rising = (edge_features(image) for image in textures.values())
check("the means are equal", average(falling), average(rising))
assert covariance(falling)[0, 1] < 0 < covariance(rising)[0, 1]

# %% jupyter={"source_hidden": true}
# Figure: the textures, their features and their covariances
fig, axes = plt.subplots(2, 3, figsize=(8.4, 5.2))
for (left, middle, right), (name, image) in zip(axes, textures.items(), strict=True):
    x = edge_features(image)
    left.imshow(image, cmap="gray")
    left.set_title(f"{name.capitalize()} streaks")
    left.axis("off")
    middle.scatter(*x, s=5, alpha=0.4, color="#8FB8D8", linewidths=0, rasterized=True)
    middle.scatter(*average(x), s=130, marker="P", color=head_colour("gap"), edgecolor="white")
    middle.set(xlim=(-0.15, 3.2), ylim=(-0.15, 3.2), aspect=1)
    middle.set(xlabel="channel 0: brighter to the right", ylabel="channel 1: brighter below")
    middle.set_title("Positions, and their mean ({:.2f}, {:.2f})".format(*average(x)))
    show_matrix(right, covariance(x), "Covariance Σ", limit=0.6)
    for row, column in torch.cartesian_prod(torch.arange(2), torch.arange(2)):
        right.text(column, row, f"{covariance(x)[row, column]:+.2f}", ha="center", color="black")
save_figure(fig, f"{NAME}_textures", profile, figures_dir, note="Synthetic textures.")

# %% [markdown]
# Each channel fires exactly as much on one texture as on the other, so no classifier on $\mu$ can
# tell them apart. But on the rising streaks the two channels fire together, and on the falling
# ones they take turns. The sign of one entry of $\Sigma$ settles it.
#
# A larger network could spend a channel on each diagonal. The attraction of $\Sigma$ is that it
# holds *every* pair, $d(d-1)/2$ conjunctions such as "red and beak-shaped", without a filter having
# been learned for any of them.
#
# ## Real features
#
# Here is a photograph of 448 × 448 pixels, the size that the iSICE paper uses, seen by a ResNet-18
# that was trained on ImageNet.

# %%
backbone = create_backbone("resnet18").eval().requires_grad_(False)
maps = {size: backbone(as_batch(photograph(size), backbone))[0] for size in (224, 448, 672)}
x = maps[448].flatten(1).double()
d, n = x.shape
sigma = covariance(x)
print(f"feature map {tuple(maps[448].shape)}, so d = {d} and n = {n}")

# %% jupyter={"source_hidden": true}
# Figure: the most active channels
active = sigma.diagonal().argsort(descending=True)[:40]
fig = plt.figure(figsize=(9, 3))
axes = fig.subplot_mosaic("AAbcdSS;AAefgSS")
axes["A"].imshow(photograph(448))
axes["A"].set_title("Input")
for key, channel in zip("bcdefg", active, strict=False):
    axes[key].imshow(maps[448][channel])
    axes[key].set_title(f"channel {channel}", size=8)
for key in "Abcdefg":
    axes[key].axis("off")
order = "channel, by variance"
show_matrix(axes["S"], sigma[active][:, active], "Σ of the 40 most active", order, order)
credit = "ResNet-18 on a photograph by Stefan van der Walt (CC0)."
save_figure(fig, f"{NAME}_features", profile, figures_dir, note=credit)

# %% [markdown]
# Yellow marks where a channel fires. A few channels vary far more than the rest, and several of
# them fire in the same places. Both facts show in the *spectrum*. $\Sigma$ is symmetric and
# positive semidefinite, so
#
# $$
# \Sigma = U \operatorname{diag}(a) \, U^\top, \qquad U^\top U = I, \qquad a_i \ge 0 .
# $$
#
# Each column of $U$ is a mixture of channels, and its eigenvalue $a_i$ is the variance of
# that mixture over the image. If none of them is zero, the matrix is *symmetric positive definite*,
# or SPD, which is the name by which the papers call these representations.

# %%
eigenvalues, u = torch.linalg.eigh(sigma)
check("Σ = U diag(a) Uᵀ", u * eigenvalues @ u.T, sigma)
check("the eigenvalues are the variances along U", (u.T @ x).var(1, correction=0), eigenvalues)
print(f"5 of the {d} eigenvalues hold {eigenvalues[-5:].sum() / sigma.trace():.0%} of the variance")

# %% jupyter={"source_hidden": true}
# Figure: the spectrum at three image sizes
fig, ax = plt.subplots(figsize=(7, 3.4))
for (size, features), style in zip(maps.items(), (":", "-", "--"), strict=True):
    spectrum = torch.linalg.eigvalsh(covariance(features.flatten(1).double())).flip(0)
    shares = (spectrum / spectrum.sum()).clamp_min(1e-16)
    label = f"{size} pixels, n = {features[0].numel()}"
    ax.semilogy(range(1, d + 1), shares, style, color="black", label=label)
ax.set(xlabel="eigenvalue, largest first", ylabel="share of the variance, a / tr Σ")
ax.set(title=f"The spectrum of Σ, d = {d}", xlim=(0, d), ylim=(1e-10, 1))
ax.legend()
save_figure(fig, f"{NAME}_spectra", profile, figures_dir, note=credit)

# %% [markdown]
# ## Why the covariance is singular
#
# Each curve slides down several orders of magnitude and then falls off a cliff. The cliff is
# arithmetic. $\Sigma$ is built from the $n$ columns of $\bar X$, and those sum to zero, so they
# span at most $n - 1$ dimensions:
#
# $$
# \operatorname{rank} \Sigma \le \min(d,\, n - 1) .
# $$

# %%
for size, features in maps.items():
    positions = features[0].numel()
    rank = torch.linalg.matrix_rank(covariance(features.flatten(1).double()), hermitian=True)
    assert rank <= min(d, positions - 1)
    print(f"{size} pixels: n = {positions}, rank {rank} of {d}")

# %% [markdown]
# Along each remaining direction this image has a variance of exactly zero, because there were too
# few positions to see any. $\Sigma$ has no inverse and no logarithm, and zero is an eigenvalue
# hundreds of times over.
#
# This is the normal state of affairs. A typical stage doubles the channels and quarters
# the positions. timm can tell us the numbers without allocating a single weight.

# %%
BACKBONES = {
    "VGG-16": "vgg16_bn",
    "ResNet-18": "resnet18",
    "ResNet-50, ResNeXt-50": "resnet50",
    "ConvNeXt-T": "convnext_tiny",
    "Swin-B": "swin_base_patch4_window7_224",
}


def stages(name):
    """(channels, stride) of each stage."""
    with torch.device("meta"):
        info = timm.create_model(name, features_only=True).feature_info
    # VGG is pooled before its final max-pool.
    return list(zip(info.channels(), info.reduction(), strict=True))[
        : -1 if "vgg" in name else None
    ]


shapes = {label: stages(name) for label, name in BACKBONES.items()}
assert stages("resnext50_32x4d") == shapes["ResNet-50, ResNeXt-50"]
channels, stride = shapes["ResNet-18"][-1]
assert maps[448].shape == (channels, 448 // stride, 448 // stride)

# %% jupyter={"source_hidden": true}
# Figure: channels against positions
fig, axes = plt.subplots(1, 2, figsize=(9, 4), sharey=True)
for ax, size in zip(axes, (224, 448), strict=True):
    ax.fill_between([20, 5000], [20, 5000], 5000, color="#F0E442", alpha=0.25, linewidth=0)
    ax.text(30, 2900, "d ≥ n: Σ is singular")
    for (label, shape), marker in zip(shapes.items(), "os^Dv", strict=True):
        points = torch.tensor([((size // stride) ** 2, width) for width, stride in shape])
        ax.plot(*points.T, marker=marker, color="0.55", mfc="white", linewidth=0.7)
        ax.plot(*points[-1], marker, color="black", markersize=7, label=label, zorder=3)
    sides = [side for side in (7, 14, 28, 56, 112, 224, 448) if side <= size]
    ax.set(xscale="log", yscale="log", xlim=(25, 2 * size**2), ylim=(45, 4000))
    ax.set_xticks([side**2 for side in sides], [f"{side}²" for side in sides])
    ax.set_yticks([2**i for i in range(6, 12)], [2**i for i in range(6, 12)])
    ax.minorticks_off()
    ax.set(xlabel="positions n (deeper stages to the left)", title=f"{size} × {size} pixels")
axes[0].set_ylabel("channels d")
fig.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
note = "One marker per stage, from timm's model definitions."
save_figure(fig, f"{NAME}_channels_resolution", profile, figures_dir, note=note)

# %% [markdown]
# The black markers are where pooling happens. All but VGG at 448 pixels are on the singular side.
#
# The width is also a problem of size: 2,048 channels have 2.1 million distinct covariances. So a
# head first mixes the channels down, usually to $d = 256$, with a 1 × 1 convolution, batch norm and
# ReLU (`dim=256` in spdlib), and passes on only the upper triangle, $d(d+1)/2 = 32{,}896$ numbers.
# Even then, $d = 256$ exceeds $n = 196$.
#
# ## Reshaping the spectrum
#
# A linear classifier on $\Sigma$ hears mostly the few largest eigenvalues. Those belong to whatever
# is large or repeated in the image, which need not be what tells its class from the next. The
# remedy is a *matrix function*, which keeps the directions and changes the variances:
#
# $$
# f(\Sigma) = U \operatorname{diag}\big(f(a)\big) \, U^\top .
# $$
#
# This is not $f$ applied to each entry. The square root, for instance, is the matrix whose square
# is $\Sigma$. To keep the zeros away from the logarithm and the inverse, we first add a small
# *ridge* $\varepsilon I$, a thousandth of the mean eigenvalue.


# %%
def matrix_function(a, f):
    eigenvalues, u = torch.linalg.eigh(a)
    return u * f(eigenvalues) @ u.T


def with_ridge(a):
    return a + 1e-3 * a.trace() / len(a) * torch.eye(len(a), dtype=a.dtype)


a = with_ridge(sigma)
root, log, inverse = (matrix_function(a, f) for f in (torch.sqrt, torch.log, torch.reciprocal))
check("the root squares to A", root @ root, a)
check("exp undoes the logarithm", torch.linalg.matrix_exp(log), a)
check("1/a gives the inverse", inverse, torch.linalg.inv(a))
check("the root is spdlib's mpn_cov", root, head_matrix("mpn_cov", x), 1e-6)
check("the logarithm is spdlib's deepcov", log, head_matrix("deepcov", x), 1e-6)

# %% jupyter={"source_hidden": true}
# Figure: three functions of one spectrum
spectrum = torch.linalg.eigvalsh(a).flip(0)
panels = [
    ("Covariance", "a", spectrum, a, "black"),
    ("Square root (MPN-COV)", "√a", spectrum.sqrt(), root, head_colour("mpn_cov")),
    ("Logarithm (DeepCOV)", "log a", spectrum.log(), log, head_colour("deepcov")),
    ("Inverse", "1 / a", 1 / spectrum, inverse, "black"),
]
fig, axes = plt.subplots(2, 4, figsize=(10, 4.4))
for (top, bottom), (title, symbol, values, matrix, colour) in zip(axes.T, panels, strict=True):
    top.semilogx(range(1, d + 1), values, color=colour, linewidth=2)
    top.axvspan(n, d, color="0.9")
    top.set(title=title, xlabel="direction, by variance", ylabel=symbol)
    corner = matrix[active][:, active].fill_diagonal_(0)
    show_matrix(bottom, corner, "", order if matrix is a else "", order)
note = f"{credit} Grey band: no variance seen. Below: 40 channels, diagonal left out."
save_figure(fig, f"{NAME}_matrix_functions", profile, figures_dir, note=note)

# %% [markdown]
# - The **square root** turns variances into standard deviations. A ratio of 10,000 becomes 100,
#   and zero stays zero, so it needs no ridge to be defined.
# - The **logarithm** turns ratios into differences. It evens out the top of the spectrum further,
#   but its largest values in magnitude now lie in the grey band, where the ridge sets them.
# - The **inverse** turns the spectrum over: the directions that we know least about get the most
#   weight. It is worth the trouble because its entries mean something new, as notebook 04 shows.
#
# ## The geometry of SPD matrices
#
# There is a second reason for these functions. A $2 \times 2$ symmetric matrix
# $\begin{pmatrix} p & r \\ r & q \end{pmatrix}$ is a point in three dimensions, and it is SPD when
# $p > 0$ and $r^2 < pq$. That is the inside of a *cone*, whose wall holds the singular matrices. A
# matrix can also be drawn as an ellipse, with the half-axes $\sqrt{a_i}$ along its eigenvectors.
#
# A linear classifier treats its inputs as points of a flat space, in which the way from $A$ to $B$
# is the straight line $(1 - t) A + t B$. Between two thin ellipses that line passes through a fat
# one, which has more spread than either end. If the classifier sees $f(A)$ instead, its straight
# line is $f^{-1}\big((1 - t) f(A) + t f(B)\big)$, which is curved in the cone.


# %%
def between(a, b, t, f, inverse):
    """The point at t on the straight line from f(A) to f(B), taken back to the cone."""
    return matrix_function(torch.lerp(matrix_function(a, f), matrix_function(b, f), t), inverse)


start = torch.tensor([[1.0, 0.55], [0.55, 0.34]], dtype=torch.float64)
end = torch.tensor([[0.34, -0.55], [-0.55, 1.0]], dtype=torch.float64)
functions = {
    "Covariance": (torch.clone, torch.clone),
    "Square root": (torch.sqrt, torch.square),
    "Logarithm": (torch.log, torch.exp),
}
paths = {
    name: torch.stack([between(start, end, t / 24, *pair) for t in range(25)])
    for name, pair in functions.items()
}
for name, path in paths.items():
    print(f"{name}: halfway, the ellipse has {(path[12].det() / start.det()).sqrt():.1f}× the area")
check("under the logarithm the area stays", paths["Logarithm"].det(), start.det().expand(25))

# %% jupyter={"source_hidden": true}
# Figure: the cone, and three ways across it
fig = plt.figure(figsize=(9.6, 3.8))
cone, right = fig.add_subplot(1, 2, 1, projection="3d"), fig.add_subplot(1, 2, 2)
angle, height = torch.linspace(0, 2 * torch.pi, 41), torch.linspace(0, 0.8, 9)[:, None]
wall = height * angle.cos(), height * angle.sin(), height.expand(-1, 41)
cone.plot_wireframe(*(part.numpy() for part in wall), color="0.8", linewidth=0.5, cstride=2)
circle = torch.stack([angle.cos(), angle.sin()]).double()
inks = ["black", head_colour("mpn_cov"), head_colour("deepcov")]
for row, ((name, path), ink) in enumerate(zip(paths.items(), inks, strict=True)):
    p, q, r = path[:, 0, 0], path[:, 1, 1], path[:, 0, 1]
    cone.plot((p - q) / 2, r, (p + q) / 2, color=ink, linewidth=2, marker="o", markevery=24)
    right.text(-1.3, -2.3 * row, name, ha="right", va="center", color=ink)
    for column, matrix in enumerate(path[::6]):
        across, up = matrix_function(matrix, torch.sqrt) @ circle
        right.fill(across + 2.1 * column, up - 2.3 * row, color=ink, alpha=0.6)
cone.view_init(elev=14, azim=-30)
cone.set(xlabel="(p − q)/2", ylabel="r", zlabel="(p + q)/2", title="The cone of SPD matrices")
cone.set(xticks=[-0.5, 0, 0.5], yticks=[-0.5, 0, 0.5], zticks=[0, 0.4, 0.8])
right.set(aspect=1, xlim=(-4, 9.6), title="The same paths as ellipses")
right.axis("off")
save_figure(fig, f"{NAME}_cone", profile, figures_dir, note="2 × 2 matrices, from A to B.")

# %% [markdown]
# The logarithm stretches the cone over the whole space of symmetric matrices, and moves its wall
# infinitely far away. The distance $\lVert \log A - \log B \rVert$ is called *log-Euclidean*. It
# measures ratios, so it stays the same when both matrices are scaled, or both are inverted.


# %%
def log_distance(a, b):
    return (matrix_function(a, torch.log) - matrix_function(b, torch.log)).norm()


far = log_distance(start, end)
check("scaling changes nothing", log_distance(7 * start, 7 * end), far)
check("nor does inverting", log_distance(start.inverse(), end.inverse()), far)

# %% [markdown]
# But our covariances lie *on* the wall, where that distance is infinite and only the ridge saves
# it. The square root flattens the cone part of the way, and keeps the wall within reach.
#
# That leaves three questions. How does a gradient get through $f(\Sigma)$
# ([notebook 02](02_matrix_function_gradients.ipynb))? Can we avoid decomposing a large matrix
# ([ReDro, notebook 03](03_redro.ipynb))? And how do we invert a matrix that has no inverse
# ([notebook 04](04_inverse_covariance.ipynb), which leads to [iSICE](04_isice.ipynb))?

# %%
begin_exercises()

# %% [markdown]
# ## Exercises
#
# **1.** Shuffle the positions of $X$. What happens to $\Sigma$? And if you shuffle each channel's
# positions separately, what happens to $\mu$, to the diagonal of $\Sigma$ and to the rest?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 1
# Σ is a sum over positions, so their order is lost. Separate shuffles keep each channel's mean
# and variance but break up the pairs: only chance is left off the diagonal.
check("Σ ignores the order", covariance(x[:, torch.randperm(n)]), sigma)
apart = rising.gather(1, torch.rand(rising.shape).argsort(1))
check("the means stay", average(apart), average(rising))
check("the variances stay", covariance(apart).diagonal(), covariance(rising).diagonal())
assert covariance(apart)[0, 1].abs() < 0.1 * covariance(rising)[0, 1]

# %% [markdown]
# **2.** *Bilinear pooling* does not centre: $B = XX^\top / n$. Write $B$ in terms of $\mu$ and
# $\Sigma$. Which of the three notices a constant added to a channel?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 2
# X = X̄ + μ1ᵀ and X̄1 = 0, so the cross terms vanish and B = Σ + μμᵀ. μ and B notice; Σ does not.
check("B = Σ + μμᵀ", sigma + torch.outer(average(x), average(x)), x @ x.T / n)
check("Σ ignores constants", covariance(x + torch.randn(d, 1)), sigma)

# %% [markdown]
# **3.** Multiply the features by $c > 0$. What happens to the root, the logarithm and the inverse?
# Which entries of the logarithm change?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# Σ and its ridge grow by c², and U stays. So the root grows by c, the inverse shrinks by c², and
# the logarithm gains U (2 log c) Uᵀ = (2 log c) I: only its diagonal changes.
c = torch.tensor(3.0, dtype=torch.float64)
scaled = with_ridge(covariance(c * x))
check("root", matrix_function(scaled, torch.sqrt), c * root)
check("inverse", matrix_function(scaled, torch.reciprocal), inverse / c**2)
check("logarithm", matrix_function(scaled, torch.log), log + torch.diag(2 * c.log().expand(d)))

# %% [markdown]
# **4.** A linear classifier on $\Sigma$ computes the score $\sum_{pq} W_{pq} \Sigma_{pq}$. Show
# that this is the average of one score per position. What kind of function is that score?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 4
# Σ is the mean of x̄ᵢx̄ᵢᵀ, so the score is the mean of x̄ᵢᵀWx̄ᵢ. Each position casts a vote that is
# quadratic in its features, where under GAP it is linear.
w = torch.randn(d, d, dtype=torch.float64)
centred = x - average(x)[:, None]
votes = torch.einsum("ai,ab,bi->i", centred, w, centred)
check("the score is the mean vote", votes.mean(), (w * sigma).sum())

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
# # iSICE: the optimisation as a layer
#
# [iSICE](https://arxiv.org/abs/2304.11597) (Rahman, Koniusz, Wang, Zhou, Moghadam and Sun, CVPR
# 2023) sets out to describe an image by the direct relations between its channels. It takes a few
# steps of the optimisation of [the last notebook](04_inverse_covariance.ipynb), inside a network.
#
# **You will learn**
#
# - how iSICE turns that optimisation into a layer, and where the layer sits in a network;
# - what its steps do at the published settings, which is less than you might expect;
# - how a gradient gets back through those steps, and how to train with it.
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
import torch
from torch import nn
from torch.autograd.functional import vjp  # autograd's value and gradient, for a given H

import spdlib
from spdlib.functional.spectral import matrix_function
from spdlib.notebook.teaching import (
    accuracy,
    as_batch,
    begin_exercises,
    check,
    distance,
    epochs,
    head_matrix,
    patch_features,
    photograph,
    show_matrix,
    sliders,
)
from spdlib.reference import covariance, newton_schulz, upper_triangle
from spdlib.report import head_colour, save_figure, use_style

use_style()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
NAME = "04_isice"

# %% [markdown]
# ## Where we left off
#
# SICE maximises $\Phi(S) = \log\det S - \operatorname{tr}(\Sigma S) - \lambda \sum |S_{ij}|$. With
# $G = S^{-1} - \Sigma$, one projected step of length $\eta$ moves the positive and the negative
# entries of $S$ apart, and stops each at zero.


# %%
def objective(s, sigma, sparsity):
    return s.logdet() - (sigma @ s).trace() - sparsity * s.abs().sum()


def projected_step(s, g, sparsity, length):
    plus = (s.relu() + length * (g - sparsity)).relu()
    minus = ((-s).relu() - length * (g + sparsity)).relu()
    return plus - minus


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


def measure(s):
    return {
        "Φ": objective(s, a, 0.01).item(),
        "output moved, %": 100 * distance(normalised(s), start),
        "pairs at zero, %": 100 * (s[off_diagonal] == 0).double().mean().item(),
    }


watched = {
    "η = 1": pd.DataFrame(map(measure, published)),
    "η = 100": pd.DataFrame(map(measure, long)),
}
assert all(torch.linalg.eigvalsh(s)[0] > 0 for s in published)
assert distance(end, start) < 0.01 and (end == 0).double().mean() < 0.01
pd.concat(watched, axis=1).rename_axis("step").round(2)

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
# The sliders below set $\lambda$ and $\eta$. See how large their product must be before $S$ gets
# sparse. For other values, call `show_steps` yourself.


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
    sparsity=("λ", [0.01, 0.1, 1.0], 0.1),
    step_size=("η", [1.0, 20.0], 20.0),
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


h = torch.randn(256, 256)
h = h + h.T
s = published[0]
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
    lengths = torch.linspace(step_size, 0, iterations)

    h = back_through_trace(last, h, 0.5)  # now the gradient of the last S
    to_a, through = torch.zeros_like(a), torch.ones_like(a)
    for step in reversed(range(iterations)):
        s, length = earlier[step], lengths[step]
        g = inverse_7(s) - a
        plus = (s.relu() + length * (g - sparsity) > 0).double()  # M⁺
        minus = ((-s).relu() - length * (g + sparsity) > 0).double()  # M⁻
        kept = plus * (s > 0) + minus * (s < 0)  # K
        to_g = length * (plus + minus) * h
        h = kept * h + back_through_inverse(s, to_g)  # now the gradient of the earlier S
        to_a = to_a - to_g
        through = through * kept

    to_a = to_a + back_through_inverse(a, h)
    to_sigma = back_through_trace(sigma, to_a, 1)
    centred = x - x.mean(1, keepdim=True)
    return 2 * to_sigma @ centred / x.shape[1], through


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
# ## Train it
#
# Here is the layer that you wrote, `isice_path`, in notebook 02's small network, beside the control
# without steps. `vmap` applies it to each patch of a batch, and autograd does what we just derived.


# %%
class Isice(nn.Module):
    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def pool(self, x):  # (d, n) -> (d(d+1)/2,)
        return upper_triangle(normalised(isice_path(x, iterations=self.iterations)[-1]))

    def forward(self, x):
        return torch.vmap(self.pool)(x)


train, test = patch_features()
losses = {}
for iterations in (5, 0):
    torch.manual_seed(0)
    layers = nn.Conv1d(64, 16, 1, bias=False), Isice(iterations), nn.Linear(16 * 17 // 2, 10)
    network = nn.Sequential(*layers)
    losses[f"loss with {iterations} steps"] = list(epochs(network, train, 6, rate=0.02))
    print(f"{iterations} steps: {accuracy(network, test):.0f}% of the test patches right")
losses = pd.DataFrame(losses, index=pd.RangeIndex(1, 7, name="epoch"))
assert (losses.iloc[-1] < losses.iloc[0] / 2).all()
losses.round(2)

# %% [markdown]
# Both learn, and at much the same pace. That is one seed at 16 channels, on a small task.

# %%
begin_exercises()

# %% [markdown]
# ## Exercises
#
# **1.** Why does iSICE give the same output with 2 iterations as with 1? And what does multiplying
# the features by 10 do to `isice`, and to `precision`?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 1
# The last of several steps has length 0. iSICE sees only Σ/tr Σ, so the scale is lost on it, while
# Precision shrinks a hundredfold: a faint image gives it large features and a vivid one small.
few = torch.randn(12, 14)
check("N = 2 is N = 1", isice_path(few, iterations=2)[-1], isice_path(few, iterations=1)[-1])
check("iSICE ignores scale", head_matrix("isice", 10 * few), head_matrix("isice", few))
check("Precision does not", head_matrix("precision", 10 * few), head_matrix("precision", few) / 100)

# %% [markdown]
# **2.** The steps need $S^{-1}$ and use $\operatorname{inv}_7(S)$. How good is that on the real
# features? Think of the eigenvalues of $S / \operatorname{tr} S$, and notebook 02's figure.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 2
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

# %% [markdown]
# **3.** Suppose that $G = 0$. How many of $S_0$'s entries do the five published steps set to zero?
# Compare that with the real steps on the real features.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# Each step then takes ηᵢλ from an entry's size, so together they zero all below 2.5λ = 0.025. The
# real G is smaller than λ for nearly every pair, and only shifts that window.
predicted = (published[0].abs() < 0.025).double().mean()
check("the share of zeros", predicted, (published[-1] == 0).double().mean(), tolerance=0.25)
print(f"{predicted:.2%} of the entries")

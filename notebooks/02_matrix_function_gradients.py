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
# # Gradients of matrix functions
#
# [Notebook 01](01_covariance_pooling.ipynb) ended with $f(\Sigma)$, a function applied to a
# covariance's eigenvalues. To train the layers below it, we need its gradient.
# [Notation](../docs/notation.md) lists the symbols and the sources.
#
# **You will learn**
#
# - to derive a matrix gradient in three lines, with no indices;
# - the Daleckii–Krein formula, which is the gradient of *every* matrix function;
# - why autograd through `eigh` fails on the very matrices that we care about;
# - what the Newton–Schulz iteration really computes when it is stopped early;
# - how to get a $d \times d$ result from an $n \times n$ decomposition;
# - to train a network through the layer that you derived.

# %% tags=["parameters"]
profile = "demo"  # figures are saved in <figures_dir>/<profile>
figures_dir = "figures"

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import matplotlib.pyplot as plt
import torch
from matplotlib.colors import LogNorm
from torch import nn

from spdlib import reference
from spdlib.functional import spectral
from spdlib.notebook.teaching import (
    accuracy,
    begin_exercises,
    check,
    distance,
    head_matrix,
    patch_features,
    show_matrix,
)
from spdlib.report import head_colour, save_figure, use_style

use_style()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
NAME = "02_matrix_function_gradients"

# %% [markdown]
# ## Differentials and the trace trick
#
# Nudge a matrix $X$ by $\delta X$. To first order, the loss $J$ moves by a weighted sum of the
# nudges, and the weights *are* the gradient. A sum of entrywise products is a trace, so
#
# $$
# \delta J = \sum_{ij} \frac{\partial J}{\partial X_{ij}} \, \delta X_{ij}
# = \Big\langle \frac{\partial J}{\partial X}, \delta X \Big\rangle,
# \qquad \langle A, B \rangle = \operatorname{tr}(A^\top B) .
# $$
#
# That gives a recipe for the backward pass of any layer $R(X)$, given the gradient
# $H = \partial J / \partial R$ that arrives from above:
#
# 1. Write $\delta R$ in terms of $\delta X$, by the product rule.
# 2. Put it into $\delta J = \langle H, \delta R \rangle$.
# 3. Move everything off $\delta X$. What then stands on the left is the gradient.
#
# Three moves suffice for step 3. They follow from $\operatorname{tr}(AB) = \operatorname{tr}(BA)$
# and from the definition; $\circ$ is the entrywise product.
#
# $$
# \langle H, A E B \rangle = \langle A^\top H B^\top, E \rangle, \qquad
# \langle H, E^\top \rangle = \langle H^\top, E \rangle, \qquad
# \langle H, M \circ E \rangle = \langle M \circ H, E \rangle .
# $$


# %%
def inner(a, b):
    return torch.trace(a.T @ b)


h, a, e, b, m = torch.randn(5, 6, 6)
check("factors cross over, transposed", inner(h, a @ e @ b), inner(a.T @ h @ b.T, e))
check("a transpose crosses over", inner(h, e.T), inner(h.T, e))
check("a mask crosses over", inner(h, m * e), inner(m * h, e))

# %% [markdown]
# Try it on $R = XX^\top$. The product rule gives $\delta R = \delta X X^\top + X \delta X^\top$, so
#
# $$
# \delta J = \langle H, \delta X X^\top \rangle + \langle H, X \delta X^\top \rangle
# = \langle H X, \delta X \rangle + \langle H^\top X, \delta X \rangle ,
# $$
#
# and the gradient is $(H + H^\top) X$. We have two judges for such claims: autograd, and a finite
# difference, which trusts nothing but the forward pass.


# %%
def autograd(layer, x, h):
    """∂J/∂X, when ∂J/∂R = H."""
    x = x.clone().requires_grad_()
    return torch.autograd.grad(layer(x), x, h)[0]


def finite_difference(layer, x, dx, t=1e-6):
    """δR for the nudge δX."""
    return (layer(x + t * dx) - layer(x - t * dx)) / (2 * t)


x, dx = torch.randn(2, 6, 20)
check("δR", dx @ x.T + x @ dx.T, finite_difference(lambda x: x @ x.T, x, dx), 1e-7)
check("∂J/∂X", (h + h.T) @ x, autograd(lambda x: x @ x.T, x, h))

# %% [markdown]
# ## The Daleckii–Krein formula
#
# Now let $R = f(A)$, for a symmetric $A = U D U^\top$, with the eigenvalues $a_i$ on the diagonal
# of $D$. It is tempting to differentiate $U$ and $D$.
# Don't: start with a power, $f(A) = A^p$, which needs only the product rule.
#
# $$
# \delta (A^p) = \sum_{m=0}^{p-1} A^m \, \delta A \, A^{p-1-m} .
# $$
#
# Look at this in the basis of eigenvectors, writing $\tilde E = U^\top E U$ for any $E$. There $A$
# is diagonal. On the left it scales row $i$ by $a_i$, and on the right it scales column $j$
# by $a_j$. So each entry is merely multiplied by a number, a geometric sum:
#
# $$
# \widetilde{\delta R}_{ij}
# = \Big( \sum_{m=0}^{p-1} a_i^m a_j^{p-1-m} \Big) \widetilde{\delta A}_{ij}
# = \frac{a_i^p - a_j^p}{a_i - a_j} \, \widetilde{\delta A}_{ij} .
# $$
#
# If $a_i = a_j$, the sum is simply $p a_i^{p-1}$, the derivative. Both sides are
# linear in $f$, so what holds for powers holds for polynomials. And polynomials approximate any
# continuously differentiable $f$, slope and all. Hence
#
# $$
# \delta R = U \big( L \circ (U^\top \delta A \, U) \big) U^\top, \qquad
# L_{ij} = \begin{cases}
# \dfrac{f(a_i) - f(a_j)}{a_i - a_j} & a_i \ne a_j, \\
# f'(a_i) & a_i = a_j .
# \end{cases}
# $$


# %%
def chord_slopes(eigenvalues, f):
    """L. Eigenvalues that agree to six digits count as tied: their quotient is mostly rounding."""
    a_i, a_j = eigenvalues[..., :, None], eigenvalues[..., None, :]
    tangent = autograd(f, a_i, torch.ones_like(a_i))
    tied = (a_i - a_j).abs() <= 1e-6 * a_j.abs() + 1e-14
    return torch.where(tied, (tangent + tangent.mT) / 2, (f(a_i) - f(a_j)) / (a_i - a_j))


def daleckii_krein(a, f, e):
    eigenvalues, u = torch.linalg.eigh(a)
    return u @ (chord_slopes(eigenvalues, f) * (u.T @ e @ u)) @ u.T


def through_eigh(f):
    """The layer A -> U f(D) Uᵀ, on plain autograd."""
    return lambda a: reference.matrix_function(a, f)


a, da = reference.covariance(x), e + e.T
product_rule = da @ a @ a + a @ da @ a + a @ a @ da
check("δ(A³)", daleckii_krein(a, lambda t: t**3, da), product_rule)
for f in (torch.sqrt, torch.log, torch.reciprocal):
    dr = finite_difference(through_eigh(f), a, da)
    check(f"δR for {f.__name__}", daleckii_krein(a, f, da), dr, tolerance=1e-7)

# %% [markdown]
# That was step 1 of the recipe. Steps 2 and 3 put it into $\delta J = \langle H, \delta R \rangle$
# and make three moves. The outer $U$s cross over, then $L$ does, and then the inner $U$s:
#
# $$
# \begin{aligned}
# \delta J &= \big\langle H, \; U \big( L \circ (U^\top \delta A \, U) \big) U^\top \big\rangle \\
# &= \big\langle U^\top H U, \; L \circ (U^\top \delta A \, U) \big\rangle \\
# &= \big\langle L \circ (U^\top H U), \; U^\top \delta A \, U \big\rangle \\
# &= \big\langle U \big( L \circ (U^\top H U) \big) U^\top, \; \delta A \big\rangle .
# \end{aligned}
# $$
#
# So the same expression comes out, with $H$ in the place of $\delta A$:
#
# $$
# \frac{\partial J}{\partial A} = U \big( L \circ (U^\top H U) \big) U^\top .
# $$
#
# *Rotate, scale each entry, rotate back.* Only symmetric nudges keep $A$ symmetric, so only the
# symmetric part of $H$ matters, and we take $H$ symmetric from here on.

# %%
h = h + h.T
eigenvalues, u = torch.linalg.eigh(a)
slopes, dj = chord_slopes(eigenvalues, torch.sqrt), inner(h, daleckii_krein(a, torch.sqrt, da))
check("the outer Us cross over", inner(u.T @ h @ u, slopes * (u.T @ da @ u)), dj)
check("L crosses over", inner(slopes * (u.T @ h @ u), u.T @ da @ u), dj)
check("the inner Us cross over", inner(u @ (slopes * (u.T @ h @ u)) @ u.T, da), dj)
for f in (torch.sqrt, torch.log, torch.reciprocal):
    check(f"∂J/∂A for {f.__name__}", daleckii_krein(a, f, h), autograd(through_eigh(f), a, h))

# %% jupyter={"source_hidden": true}
# Figure: what L is, and what it looks like
fig, (left, *others) = plt.subplots(1, 3, figsize=(9.6, 3.1), width_ratios=(1.15, 1, 1))
t = torch.linspace(0, 1, 400)
left.plot(t, t.sqrt(), color=head_colour("mpn_cov"), linewidth=2.5, label="f(a) = √a")
left.plot([0.09, 0.81], [0.3, 0.9], "o-", color="black", label="chord: slope $L_{ij}$")
left.plot([0, 0.3], [0.15, 0.65], "--", color="black", label="tangent: slope $L_{ii}$")
left.set_xticks([0, 0.09, 0.81, 1], ["0", "$a_i$", "$a_j$", "1"])
left.set(xlabel="eigenvalue a", ylabel="f(a)", title="L holds the slopes of chords")
left.legend(loc="lower right")
spectrum = torch.logspace(-4, 0, 17)
for ax, f, name in zip(others, (torch.sqrt, torch.log), ("square root", "logarithm"), strict=True):
    image = ax.pcolormesh(
        spectrum.log10(), spectrum.log10(), chord_slopes(spectrum, f), norm=LogNorm(0.5, 1e4)
    )
    ax.set(
        xlabel=r"$\log_{10} a_j$", ylabel=r"$\log_{10} a_i$", title=f"L for the {name}", aspect=1
    )
    ax.set(xticks=range(-4, 1), yticks=range(-4, 1))
fig.colorbar(image, cax=others[1].inset_axes((1.05, 0, 0.06, 1)), label="$L_{ij}$")
save_figure(fig, f"{NAME}_chords", profile, figures_dir)

# %% [markdown]
# $L$, the Loewner matrix of $f$, is a table of gains.
# It is smooth across the diagonal, where the eigenvalues tie, and it is
# large only where *both* eigenvalues are small. There the logarithm amplifies the gradient far
# more than the root does, and in just the directions that the image says least about.
#
# ## Why autograd through `eigh` fails
#
# Autograd cannot see $f(A)$ whole. It differentiates the eigenvectors on their own, and
#
# $$
# \delta u_j = \sum_{i \ne j} \frac{u_i^\top \delta A \, u_j}{a_j - a_i} \, u_i .
# $$
#
# (Differentiate $A u_j = a_j u_j$ and multiply by $u_i^\top$.)

# %%
gaps = (eigenvalues - eigenvalues[:, None]).fill_diagonal_(torch.inf)
_, du = torch.autograd.functional.jvp(lambda a: torch.linalg.eigh(a).eigenvectors, a, da)
check("δU", u @ (u.T @ da @ u / gaps), du)

# %% [markdown]
# At a tie this divides by zero, and rightly so: any rotation of two tied eigenvectors is as good a
# pair, so they have no derivative. But $f(A)$ does not care which pair was picked. Its factor
# $f(a_i) - f(a_j)$ would cancel the zero, and autograd never gets to cancel it.
#
# The cure is a layer that saves $U$ and $a$, and applies the formula itself. Test it on the
# identity, where every eigenvalue ties and the root's gradient must be $f'(1) H = H/2$.


# %%
class MatrixFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, f):
        eigenvalues, u = torch.linalg.eigh(a)
        ctx.save_for_backward(eigenvalues, u)
        ctx.f = f
        return u * f(eigenvalues)[..., None, :] @ u.mT  # .mT transposes each matrix of a batch

    @staticmethod
    def backward(ctx, h):
        eigenvalues, u = ctx.saved_tensors
        with torch.enable_grad():  # for f′
            slopes = chord_slopes(eigenvalues, ctx.f)
        return u @ (slopes * (u.mT @ h @ u)) @ u.mT, None


def our_root(a):
    return MatrixFunction.apply(a, torch.sqrt)


def spdlib_root(a):
    return spectral.matrix_function(a, torch.sqrt)


identity = torch.eye(6)
broken = autograd(through_eigh(torch.sqrt), identity, h)
assert not broken.isfinite().any()
print("autograd through eigh:", broken[0].tolist())
check("ours at a tie", autograd(our_root, identity, h), h / 2)
check("spdlib at a tie", autograd(spdlib_root, identity, h), h / 2)
check("ours is spdlib's elsewhere too", autograd(our_root, a, h), autograd(spdlib_root, a, h))

# %% [markdown]
# NaN at least announces itself. A *near* tie is worse, because the gradient is finite and wrong.
# Let two eigenvalues approach each other in float32, the precision of training.

# %%
rotations = torch.linalg.qr(torch.randn(50, 6, 6)).Q
separations = torch.logspace(-1, -8, 15)
errors = {"autograd through eigh": [], "Daleckii–Krein (spdlib)": []}
for gap in separations:
    matrices = rotations * torch.tensor([0.2, 0.5, 1, 1 + gap, 2, 3]) @ rotations.mT
    truth = torch.stack([daleckii_krein(matrix, torch.sqrt, h) for matrix in matrices])
    for found, layer in zip(errors.values(), (through_eigh(torch.sqrt), spdlib_root), strict=True):
        gradients = autograd(layer, matrices.float(), h.float().expand(50, 6, 6))
        found.append(torch.tensor(list(map(distance, gradients, truth))).nanmedian())
assert max(errors["Daleckii–Krein (spdlib)"]) < 1e-5 < 1e-2 < max(errors["autograd through eigh"])

# %% jupyter={"source_hidden": true}
# Figure: the gradient's error near a tie
fig, ax = plt.subplots(figsize=(6.4, 3.2))
styles = ({"color": "black", "marker": "s"}, {"color": head_colour("mpn_cov"), "marker": "o"})
for (label, found), style in zip(errors.items(), styles, strict=True):
    ax.loglog(separations, found, label=label, **style)
ax.invert_xaxis()
ax.set(xlabel="gap between two eigenvalues near 1", ylabel="relative error of the gradient")
ax.set_title("The square root's gradient in float32")
ax.legend()
note = "Median over 50 random 6 × 6 matrices, leaving out gradients that were NaN."
save_figure(fig, f"{NAME}_ties", profile, figures_dir, note=note)

# %% [markdown]
# Ties are no rarity here. A $256 \times 256$ covariance of 196 positions has the eigenvalue zero at
# least 61 times, and a ridge only moves the tie to $\varepsilon$. Rounding usually pulls those
# apart a little, but two channels that a ReLU has silenced tie exactly. Here is MPN-COV on such
# features.

# %%
silenced = torch.cat([torch.zeros(2, 20), x[2:]])
upstream = reference.upper_triangle(h)
assert autograd(reference.mpn_cov, silenced, upstream).isnan().any()
gradient = autograd(lambda x: head_matrix("mpn_cov", x), silenced, h.triu())
slope = upstream @ finite_difference(reference.mpn_cov, silenced, dx)
check("the literal formula gives NaN, and spdlib the true slope", inner(gradient, dx), slope, 1e-6)

# %% [markdown]
# ## Train the layer
#
# A gradient is for training, so let us train. The task is notebook 00's: which of ten photographs
# does a patch come from? The network mixes 64 channels down to 6, takes the root of their
# covariance with *your* `MatrixFunction`, and classifies it. The mixing lies below the root, so all
# that it learns must come through your backward pass. As a control, we also leave it at its random
# start, and train the classifier alone.


# %%
class RootPooling(nn.Module):
    def forward(self, x):  # (patches, d, n) -> (patches, d²)
        sigma = reference.with_ridge(reference.covariance(x), 1e-3)
        return our_root(sigma).flatten(1)


def fit(learn_the_mixing, d=6, epochs=30):
    torch.manual_seed(0)
    mixing = nn.Conv1d(64, d, 1, bias=False).requires_grad_(learn_the_mixing)
    model = nn.Sequential(mixing, RootPooling(), nn.Linear(d * d, 10))
    optimiser, losses = torch.optim.Adam(model.parameters(), lr=0.03), []
    for _ in range(epochs):
        for batch in torch.randperm(len(train.x)).split(30):
            loss = nn.functional.cross_entropy(model(train.x[batch]), train.labels[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return torch.tensor(losses).view(epochs, -1).mean(1), accuracy(model, test)


train, test = patch_features()
fits = {"mixing learned": fit(True), "mixing left random": fit(False)}
assert fits["mixing learned"][0][-1] < fits["mixing left random"][0][-1] / 2

# %% jupyter={"source_hidden": true}
# Figure: learning through the square root
fig, ax = plt.subplots(figsize=(6.4, 3))
for (name, (losses, right)), ink in zip(fits.items(), (head_colour("mpn_cov"), "0.5"), strict=True):
    label = f"{name}: {right:.0f}% of the test patches right"
    ax.plot(range(1, len(losses) + 1), losses, color=ink, label=label)
ax.set(xlabel="epoch", ylabel="training loss", ylim=(0, None))
ax.legend()
note = "One seed; 300 training and 300 test patches, through ResNet-18's first layer."
save_figure(fig, f"{NAME}_training", profile, figures_dir, note=note)

# %% [markdown]
# The loss falls much further when the mixing learns: it finds six channels whose covariance tells
# the photographs apart. Try `torch.log` in the place of the root, or another `d`.
#
# ## Newton–Schulz is a scalar function
#
# On a GPU, `eigh` is slow and matrix products are fast. So iSQRT-COV and iSICE replace the
# decomposition by an iteration made of products, as [Li et al.](https://arxiv.org/abs/1712.01034)
# proposed. Start from $Y_0 = A$ and $Z_0 = I$, and repeat
#
# $$
# F = \tfrac12 (3I - Z_N Y_N), \qquad Y_{N+1} = Y_N F, \qquad Z_{N+1} = F Z_N .
# $$
#
# Then $Y \to A^{1/2}$ and $Z \to A^{-1/2}$, provided that $A$'s eigenvalues lie in $(0, 1]$.
# Dividing a covariance by its trace sees to the upper end.


# %%
def newton_schulz(a, steps):
    identity = torch.eye(len(a))
    y, z = a, identity
    for _ in range(steps):
        factor = (3 * identity - z @ y) / 2
        y, z = y @ factor, factor @ z
    return y, z


a = a / a.trace()
y, z = newton_schulz(a, 20)
check("Y tends to the root", y, our_root(a))
check("Z² tends to the inverse", z @ z, torch.linalg.inv(a))

# %% [markdown]
# The papers stop after 5 or 7 steps, not 20. What do they get? Every matrix in the loop is a
# polynomial in $A$, so all of them share $A$'s eigenvectors, and the loop runs on each eigenvalue
# $a$ separately. Both $y$ and $z$ are multiplied by the same factor, so $y_N = a z_N$ throughout,
# and only $z$ is left to follow:
#
# $$
# z_0 = 1, \qquad z_{N+1} = \tfrac12 z_N (3 - a z_N^2) .
# $$
#
# This is Newton's method for $1/z^2 = a$. To find a zero of $g(z) = 1/z^2 - a$, Newton follows the
# tangent, whose slope is $g'(z) = -2/z^3$, down to the axis:
#
# $$
# z - \frac{g(z)}{g'(z)} = z + \frac{z^3}{2} \Big( \frac{1}{z^2} - a \Big)
# = \tfrac12 z (3 - a z^2) .
# $$
#
# The divisions cancel. That is the reason to solve $1/z^2 = a$ and not $z^2 = a$: on matrices,
# every division would be an inverse.
#
# So a stopped iteration is a matrix function in its own right, $Z_N = z_N(A)$, and Daleckii–Krein
# gives its gradient without going back through the loop. Two heads are no more than this. With
# $A = \Sigma / \operatorname{tr} \Sigma$,
#
# $$
# \text{iSQRT-COV} = \sqrt{\operatorname{tr} \Sigma} \; A \, z_5(A), \qquad
# \text{Precision} = z_7(A)^2 / \operatorname{tr} \Sigma .
# $$


# %%
def scalar_z(a, steps):
    z = torch.ones_like(a)
    for _ in range(steps):
        z = z * (3 - a * z**2) / 2
    return z


def root_5(a):
    return a * scalar_z(a, 5)


def inverse_7(a):
    return scalar_z(a, 7) ** 2


values = torch.linspace(0.05, 1, 20)
z = scalar_z(values, 2)
tangent = autograd(lambda z: 1 / z**2 - values, z, torch.ones(20))
check("a step is Newton's", scalar_z(values, 3), z - (1 / z**2 - values) / tangent)

x = torch.randn(24, 9)  # fewer positions than channels, so Σ is singular
sigma = reference.covariance(x)
a, h = sigma / sigma.trace(), reference.covariance(torch.randn(24, 48))
root, inverse = MatrixFunction.apply(a, root_5), MatrixFunction.apply(a, inverse_7)
check("five steps on A are five steps on its eigenvalues", root, newton_schulz(a, 5)[0])
loop_gradient = autograd(lambda a: newton_schulz(a, 5)[0], a, h)
check("and so is their gradient", daleckii_krein(a, root_5, h), loop_gradient)
check("spdlib's isqrt_cov", sigma.trace().sqrt() * root, head_matrix("isqrt_cov", x), 1e-6)
check("spdlib's precision", inverse / sigma.trace(), head_matrix("precision", x), 1e-6)

# %% jupyter={"source_hidden": true}
# Figure: Newton–Schulz, step by step
t = torch.logspace(-5, 0, 300)
fig, (left, right) = plt.subplots(1, 2, figsize=(9.4, 3.8))
for k in range(10):
    for ax, curve, head, label, used in (
        (left, t * scalar_z(t, k), "isqrt_cov", "N = 5: iSQRT-COV", 5),
        (right, scalar_z(t, k) ** 2, "precision", "N = 7: Precision", 7),
    ):
        chosen = {"color": head_colour(head), "linewidth": 2.5, "label": label, "zorder": 3}
        ax.loglog(t, curve, **(chosen if k == used else {"color": "0.7", "linewidth": 0.9}))
        ax.text(0.9e-5, curve[0], f"N = {k}", ha="right", va="center", size=7)
left.loglog(t, t.sqrt(), "--", color="black", label="the limit, √a")
right.loglog(t, 1 / t, "--", color="black", label="the limit, 1/a")
left.set(title="Towards the root", ylabel="$a\\,z_N(a)$")
right.set(title="Towards the inverse", ylabel="$z_N(a)^2$", ylim=(0.7, 1e4))
for ax in (left, right):
    ax.set(xlabel="eigenvalue a of Σ / tr Σ", xlim=(2.5e-6, 1))
    ax.legend(loc="lower right" if ax is left else "upper right")
save_figure(fig, f"{NAME}_newton_schulz", profile, figures_dir)

# %% [markdown]
# While $a z^2$ is small, a step just multiplies $z$ by 1.5. So $N$ steps reach the eigenvalues
# above about $2.25^{-N}$, and leave the others on the way. With 256 channels the *mean* eigenvalue
# is $1/256$, so most of the spectrum is left on the way, and that is useful:
#
# - **iSQRT-COV** is a root for the large eigenvalues and a straight line for the small ones. Its
#   slope, and with it every gain in $L$, is at most $1.5^5 \approx 7.6$. The true root's slope at
#   zero is infinite.
# - **Precision** is not an inverse. It levels off at $2.25^7 \approx 292$, much as
#   $1 / (a + 1/292)$ would, and that is why it exists for a singular $\Sigma$.

# %%
grid = torch.linspace(0, 1, 500)
check("the largest gain is 1.5⁵", chord_slopes(grid, root_5).max(), torch.tensor(1.5**5))
check("Precision levels off at 2.25⁷", inverse_7(grid).max(), torch.tensor(2.25**7))

# %% [markdown]
# ## Working in the smaller space
#
# When $n < d$, most of the work on a $d \times d$ covariance goes into eigenvalues that we know to
# be zero. Let $X$ now be centred and scaled so that $A = XX^\top$, and regroup a power:
#
# $$
# (XX^\top)^p = X \, (X^\top X)^{p-1} X^\top, \qquad p \ge 1 .
# $$
#
# The matrix in the middle is only $n \times n$. Any polynomial can be written as
# $f(a) = f(0) + a \, h(a)$, and as before polynomials speak for all smooth functions:
#
# $$
# f(XX^\top) = f(0) \, I + X \, h(X^\top X) \, X^\top, \qquad h(a) = \frac{f(a) - f(0)}{a} .
# $$
#
# This is exact. For iSQRT-COV, $f(a) = a z_5(a)$, so $f(0) = 0$ and $h$ is $z_5$ itself.


# %%
def isqrt_cov_small(x):  # (d, n) -> (d, d)
    x = (x - x.mean(1, keepdim=True)) / x.shape[1] ** 0.5
    scale = x.norm()  # √(tr Σ)
    x = x / scale
    middle = MatrixFunction.apply(x.T @ x, lambda a: scalar_z(a, 5))  # (n, n)
    return scale * x @ middle @ x.T


def isqrt_cov_literal(x):
    sigma = reference.covariance(x)
    return sigma.trace().sqrt() * newton_schulz(sigma / sigma.trace(), 5)[0]


gradient = autograd(isqrt_cov_small, x, h)
check("the same output", isqrt_cov_small(x), isqrt_cov_literal(x))
check("the same gradient", gradient, autograd(isqrt_cov_literal, x, h))
check("spdlib's gradient", gradient, autograd(lambda x: head_matrix("isqrt_cov", x), x, h), 1e-6)

# %% jupyter={"source_hidden": true}
# Figure: the identity, to scale
unit = x - x.mean(1, keepdim=True)
unit = unit / unit.norm()
middle = MatrixFunction.apply(unit.T @ unit, lambda a: scalar_z(a, 5))
fig, axes = plt.subplots(1, 4, figsize=(10, 3), width_ratios=(24, 9, 9, 24))
show_matrix(axes[0], root, "$f(XX^T)$  =")
show_matrix(axes[1], unit, "$X$", "channel", "position")
show_matrix(axes[2], middle, "$h(X^T X)$", "position", "position")
show_matrix(axes[3], unit.T, "$X^T$", "position", "channel")
note = "24 channels at 9 positions. Only the small square is decomposed."
save_figure(fig, f"{NAME}_smaller_space", profile, figures_dir, note=note)

# %% [markdown]
# A decomposition costs the cube of the side, so at $d = 1024$ and $n = 196$ this one has 143 times
# less arithmetic. You now have the ideas behind spdlib's matrix heads: one layer with the
# Daleckii–Krein gradient, Newton–Schulz on eigenvalues or on matrices, whichever is faster on the
# device, and the smaller of the two spaces. Notebook 09 times them.

# %%
begin_exercises()

# %% [markdown]
# ## Exercises
#
# **1.** Derive the gradient of $R = A^{-1}$ twice: by differentiating $AR = I$, and from $L$.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 1
# δA·R + A·δR = 0 gives δR = −R·δA·R, and moving the factors across gives −RHR. The chords of 1/a
# have slopes L = −1/(aᵢaⱼ): rows scaled by 1/aᵢ and columns by 1/aⱼ, which is the same thing.
spd = reference.covariance(torch.randn(24, 100))
r = torch.linalg.inv(spd)
check("by the trace trick", -r @ h @ r, autograd(torch.linalg.inv, spd, h))
check("by Daleckii–Krein", -r @ h @ r, daleckii_krein(spd, torch.reciprocal, h))

# %% [markdown]
# **2.** Simplify $L$ for the square root so that it needs no special case at a tie. Deduce that the
# gradient $W$ solves the Lyapunov equation $RW + WR = H$, where $R = A^{1/2}$.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 2
# aᵢ − aⱼ is a difference of squares, so L = 1/(√aᵢ + √aⱼ). In the eigenbasis, then,
# √aᵢ·Wᵢⱼ + Wᵢⱼ·√aⱼ = Hᵢⱼ, and that is the Lyapunov equation.
spd = reference.covariance(torch.randn(24, 100))
roots = torch.linalg.eigvalsh(spd).sqrt()
check("L", 1 / (roots[:, None] + roots), chord_slopes(roots**2, torch.sqrt))
r, gradient = our_root(spd), autograd(our_root, spd, h)
check("RW + WR = H", r @ gradient + gradient @ r, h)

# %% [markdown]
# **3.** Why divide by the trace before Newton–Schulz? Find the eigenvalue at which the scalar
# iteration first goes wrong.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# z₁ = (3 − a)/2. At a = 3 that is 0, and z stays there. Just above, z turns negative and finds
# the wrong root; past a = 5 it diverges. The eigenvalues of Σ/tr Σ are at most 1.
below, above = torch.tensor(2.9), torch.tensor(3.1)
check("a = 2.9 converges", scalar_z(below, 30), below.rsqrt())
check("a = 3.1 finds the negative root", scalar_z(above, 30), -above.rsqrt())
assert not scalar_z(torch.tensor(5.1), 30).isfinite()

# %% [markdown]
# **4.** Since $Y_N = A Z_N$, one could drop $Y$ and iterate
# $Z \leftarrow \tfrac12 Z (3I - A Z^2)$ on matrices. Run both forms for 30 steps on a matrix whose
# eigenvalues span four orders of magnitude. What happens, and why?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 4
# The two forms agree only while Z commutes with A, and rounding errors don't commute with it. Near
# the limit, a step of the short form multiplies entry (i, j) of an error, in the eigenbasis, by
# (1 − √(aᵢ/aⱼ))/2. That exceeds 1 in size once aᵢ > 9aⱼ, and the error explodes.
spectrum, u = torch.logspace(-4, 0, 24), torch.linalg.qr(torch.randn(24, 24)).Q
wide, limit = u * spectrum @ u.T, u * spectrum.rsqrt() @ u.T


def short_step(z):
    return z @ (3 * torch.eye(24) - wide @ z @ z) / 2


gain = (1 - (spectrum[:, None] / spectrum).sqrt()) / 2
check("the gain", u @ (gain * (u.T @ h @ u)) @ u.T, finite_difference(short_step, limit, h), 1e-5)
z = torch.eye(24)
for _ in range(30):
    z = short_step(z)
assert not z.isfinite().all()
check("the coupled form converges", newton_schulz(wide, 30)[1], limit)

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
# # ReDro: relation dropout
#
# A matrix function of a $d \times d$ covariance costs about $d^3$ operations, for every image at
# every step. [ReDro](https://doi.org/10.1007/978-3-030-58555-6_1) (Rahman, Wang, Sun and Zhou, ECCV
# 2020) deals the channels into $k$ random
# groups and drops the covariances *between* groups. One large decomposition becomes $k$ small ones.
# The groups change from step to step, so every pair of channels gets its turn.
#
# **You will learn**
#
# - ReDro's four phases, and the one formula that they add up to;
# - its gradient, following equations 1 to 15 of the paper's supplement;
# - how often a pair of channels survives, and what the dropout does on average;
# - how it changes the learning curves, and which matrix to use at test time;
# - why the cost falls as $1/k^2$, and why the backward pass can be cheap too.
#
# We use the trace trick and the Daleckii–Krein formula of
# [notebook 02](02_matrix_function_gradients.ipynb). The supplement calls the mask $S$ and the
# result $Z$. Our [notation](../docs/notation.md) has other uses for those letters, so here they are
# $M$ and $R$.

# %% tags=["parameters"]
profile = "demo"  # figures are saved in <figures_dir>/<profile>
figures_dir = "figures"

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import time
import timeit

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.autograd.functional import jvp

from spdlib import create_head, reference
from spdlib.notebook.teaching import (
    Patches,
    accuracy,
    begin_exercises,
    check,
    distance,
    epochs,
    head_matrix,
    patch_features,
    show_matrix,
    sliders,
)
from spdlib.report import head_colour, save_figure, use_style

use_style()
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
NAME = "03_redro"

# %% [markdown]
# ## The four phases
#
# Our example has $d$ channels in $k$ groups, and the square root for $f$. The supplement
# writes a covariance as $XX^\top$, so we centre and scale $X$ once, to make $\Sigma = XX^\top$.

# %%
d, n, k = 12, 60, 3
if d % k:
    raise ValueError(f"ReDro's groups are of equal size, so k = {k} must divide d = {d}")
EXAMPLE = f"{d} simulated channels in {k} groups."
likeness = 0.85 ** (torch.arange(d)[:, None] - torch.arange(d)).abs().double()  # of near channels
features = torch.linalg.cholesky(likeness / d) @ torch.randn(d, n)
x = (features - features.mean(1, keepdim=True)) / n**0.5
sigma = x @ x.T

# %% [markdown]
# **Phase 1: permute the channels.** A permutation matrix $P$ is the identity with its rows
# shuffled, and $P^\top$ undoes it.
#
# $$
# Y = PX .
# $$

# %%
SEED = 1
torch.manual_seed(SEED)
permutation = torch.randperm(d)
p = torch.eye(d)[permutation]
y = p @ x
check("P shuffles the rows", y, x[permutation])

# %% [markdown]
# **Phase 2: decompose group by group.** Cut $Y$ into $k$ groups of rows $Y_g$, and decompose each
# group's covariance, $Y_g Y_g^\top = U_g D_g U_g^\top$. Set side by side along a diagonal, the
# small answers decompose a large matrix. With $M$ a mask of $k$ diagonal blocks of ones,
#
# $$
# C_b = (YY^\top) \circ M = U_b D U_b^\top, \qquad U_b = \operatorname{diag}(U_1, \dots, U_k) .
# $$

# %%
groups = y.view(k, d // k, n)
small_eigenvalues, small_u = torch.linalg.eigh(groups @ groups.mT)  # k problems of side d/k
eigenvalues, u_b = small_eigenvalues.flatten(), torch.block_diag(*small_u)

m = torch.block_diag(*torch.ones(k, d // k, d // k))
c_b = (y @ y.T) * m
check("the small answers decompose C_b", u_b * eigenvalues @ u_b.T, c_b)

# %% [markdown]
# **Phase 3: permute the eigenvectors back.** The classifier has one weight per pair of channels, so
# each pair must always land in the same place. $\hat U = P^\top U_b$ decomposes
#
# $$
# A = P^\top C_b P = \hat U D \hat U^\top .
# $$
#
# **Phase 4: normalise**, as if $A$ had been decomposed the hard way: $R = \hat U f(D) \hat U^\top$.
#
# Taken together, the phases mask the covariance and then apply $f$:
#
# $$
# R = f\big(\Sigma \circ (P^\top M P)\big) .
# $$

# %%
u_hat = p.T @ u_b
a = p.T @ c_b @ p
r = u_hat * eigenvalues.sqrt() @ u_hat.T
check("R = f(Σ ∘ PᵀMP)", r, reference.matrix_function(sigma * (p.T @ m @ p), torch.sqrt))


def spdlib_redro(features):
    torch.manual_seed(SEED)  # so that the head draws our permutation
    return head_matrix("mpn_cov", features, redro=k, ridge=0)


check(f"spdlib's mpn_cov with redro={k}", r, spdlib_redro(features), 1e-6)

# %% jupyter={"source_hidden": true}
# Figure: the four phases
shuffled = "shuffled channel"
panels = [
    (sigma, "The covariance Σ", "channel", "channel"),
    (y @ y.T, "1. Permute: $YY^T$", shuffled, shuffled),
    (c_b, "2. Keep the blocks: $C_b$ …", shuffled, shuffled),
    (u_b, "… and decompose each: $U_b$", shuffled, "eigenvector"),
    (u_hat, r"3. Permute back: $\hat U$", "channel", "eigenvector"),
    (r, "4. Normalise: R", "channel", "channel"),
]
fig, axes = plt.subplots(2, 3, figsize=(9.4, 5.4))
for ax, panel in zip(axes.flat, panels, strict=True):
    show_matrix(ax, *panel)
    if panel[2] == shuffled:
        for start in range(0, d, d // k):
            ax.add_patch(plt.Rectangle((start - 0.5,) * 2, d // k, d // k, fill=False, ec="black"))
save_figure(fig, f"{NAME}_phases", profile, figures_dir, note=EXAMPLE)

# %% [markdown]
# $R$ has the size and the layout of the full $f(\Sigma)$, with zeros for the dropped pairs. The
# layers above need not know that anything happened.
#
# ## The gradient, equation by equation
#
# The numbers are the supplement's. The layer is a chain of four maps,
#
# $$
# X \to Y = PX \to C_b = (YY^\top) \circ M \to A = P^\top C_b P \to R = f(A) \to J , \tag{1}
# $$
#
# and the loss can be read as a function of any link:
#
# $$
# J(X) = J_1(Y) = J_2(C_b) = J_3(A) = J_4(R) . \tag{2}
# $$
#
# For the layers above we invent a loss. For $f$ we run Newton–Schulz to convergence, so that
# autograd, our judge, sees only matrix products and knows nothing of the formulas on trial.

# %%
weights = torch.randn(d, d)


def j4(r):
    return (weights * r).sum().sin()


def j3(a):
    return j4(reference.newton_schulz(a, 25)[0])


def j2(c_b):
    return j3(p.T @ c_b @ p)


def j1(y):
    return j2((y @ y.T) * m)


def j(x):
    return j1(p @ x)


def autograd(loss, at):
    return torch.autograd.functional.jacobian(loss, at)


check("(1), (2)", torch.stack([j1(y), j2(c_b), j3(a), j4(r)]), j(x).expand(4))

# %% [markdown]
# **Forwards.** Nudge $X$, and follow the nudge up the chain. $P$ and $M$ are constants.
#
# $$
# \delta Y = P \, \delta X \tag{3}
# $$
#
# $$
# \delta C_b = \big( \delta Y \, Y^\top + Y \, \delta Y^\top \big) \circ M \tag{4}
# $$
#
# $$
# \delta A = P^\top \delta C_b \, P \tag{5}
# $$
#
# At the top, the change in the loss is a trace, by the definition of a gradient:
#
# $$
# \delta J = \Big\langle \frac{\partial J_3}{\partial A}, \delta A \Big\rangle
# = \operatorname{tr}\Big( \Big(\frac{\partial J_3}{\partial A}\Big)^{\!\top} \delta A \Big) .
# \tag{6}
# $$
#
# Daleckii and Krein supply that gradient, from the decomposition that phase 3 left us. With
# $H = \partial J_4 / \partial R$, it is $\hat U (L \circ \hat U^\top H \hat U) \hat U^\top$.
# For the square root, $L_{ij} = 1 / (\sqrt{a_i} + \sqrt{a_j})$.


# %%
def inner(a, b):
    return torch.trace(a.T @ b)


def daleckii_krein(eigenvalues, u, h):  # for the square root; works on batches
    roots = eigenvalues.sqrt()
    return u @ ((u.mT @ h @ u) / (roots[..., :, None] + roots[..., None, :])) @ u.mT


dx = torch.randn(d, n)
dy = p @ dx
dc = (dy @ y.T + y @ dy.T) * m
da = p.T @ dc @ p
h = autograd(j4, r)
grad_a = daleckii_krein(eigenvalues, u_hat, h)

dj = jvp(j, x, dx)[1]  # jvp is autograd's own differential
check("(3)", dy, jvp(lambda x: p @ x, x, dx)[1])
check("(4)", dc, jvp(lambda y: (y @ y.T) * m, y, dy)[1])
check("(5)", da, jvp(lambda c_b: p.T @ c_b @ p, c_b, dc)[1])
check("(6)", inner(grad_a, da), dj)
check("∂J₃/∂A", grad_a, autograd(j3, a))

# %% [markdown]
# **Back through the second permutation.** Put (5) into (6), and move both $P$s across:
#
# $$
# \delta J = \Big\langle \frac{\partial J_3}{\partial A}, P^\top \delta C_b \, P \Big\rangle
# = \Big\langle P \frac{\partial J_3}{\partial A} P^\top, \delta C_b \Big\rangle . \tag{7}
# $$
#
# This holds for every $\delta C_b$, so the left-hand factor is the gradient:
#
# $$
# \frac{\partial J_2}{\partial C_b} = P \, \frac{\partial J_3}{\partial A} \, P^\top . \tag{8}
# $$

# %%
grad_c = p @ grad_a @ p.T
check("(7), before the move", inner(grad_a, p.T @ dc @ p), dj)
check("(7), after it", inner(grad_c, dc), dj)
check("(8)", grad_c, autograd(j2, c_b))

# %% [markdown]
# **Back through the mask.** Put in (4), and move the mask across:
#
# $$
# \delta J = \Big\langle \frac{\partial J_2}{\partial C_b},
# \big( \delta Y \, Y^\top + Y \, \delta Y^\top \big) \circ M \Big\rangle \tag{9}
# $$
#
# $$
# \delta J = \big\langle Q, \; \delta Y \, Y^\top + Y \, \delta Y^\top \big\rangle,
# \qquad Q = M \circ \frac{\partial J_2}{\partial C_b} . \tag{10}
# $$

# %%
q = m * grad_c
check("(9)", inner(grad_c, (dy @ y.T + y @ dy.T) * m), dj)
check("(10)", inner(q, dy @ y.T + y @ dy.T), dj)

# %% [markdown]
# **Back through the product.** This is notebook 02's first example. Move $Y$ across in each term,
# transposing the second:
#
# $$
# \delta J = \big\langle (Q + Q^\top) Y, \; \delta Y \big\rangle \tag{11}
# $$
#
# $$
# \frac{\partial J_1}{\partial Y} = (Q + Q^\top) Y . \tag{12}
# $$
#
# The mask is symmetric, so it comes out of the sum:
#
# $$
# \frac{\partial J_1}{\partial Y} = \Big( M \circ \Big( \frac{\partial J_2}{\partial C_b} +
# \Big(\frac{\partial J_2}{\partial C_b}\Big)^{\!\top} \Big) \Big) Y . \tag{13}
# $$

# %%
grad_y = (m * (grad_c + grad_c.T)) @ y
check("(11)", inner((q + q.T) @ y, dy), dj)
check("(12)", (q + q.T) @ y, autograd(j1, y))
check("(13)", grad_y, autograd(j1, y))

# %% [markdown]
# **Back through the first permutation.** Put in (3). At this point the supplement quotes it as
# $\delta Y = P \, \delta Y$, a slip for $\delta Y = P \, \delta X$; its next line has it right.
#
# $$
# \delta J = \Big\langle \frac{\partial J_1}{\partial Y}, P \, \delta X \Big\rangle
# = \Big\langle P^\top \frac{\partial J_1}{\partial Y}, \delta X \Big\rangle \tag{14}
# $$
#
# $$
# \frac{\partial J}{\partial X} = P^\top \frac{\partial J_1}{\partial Y} . \tag{15}
# $$

# %%
grad_x = p.T @ grad_y
check("(14), before the move", inner(grad_y, p @ dx), dj)
check("(14), after it", inner(grad_x, dx), dj)
check("(15)", grad_x, autograd(j, x))
check("spdlib's gradient", grad_x, autograd(lambda x: j4(spdlib_redro(x * n**0.5)), x), 1e-6)

# %% [markdown]
# ## What the dropout does
#
# How often do two given channels meet? Put the first one anywhere. Of the $d - 1$ places left for
# the second, $d/k - 1$ are in the same group, so the pair is kept with probability
#
# $$
# \pi = \frac{d/k - 1}{d - 1} \approx \frac1k .
# $$
#
# A channel always meets itself. So on average ReDro shrinks the covariance towards its diagonal:
#
# $$
# \mathbb E[A] = \pi \, \Sigma + (1 - \pi) \operatorname{diag}(\Sigma) .
# $$


# %%
def random_masks(d, k, draws):  # PᵀMP, (draws, d, d)
    group = torch.rand(draws, d).argsort(1) // (d // k)
    return (group[:, :, None] == group[:, None, :]).double()


def chance(d, k):
    return (d / k - 1) / (d - 1)


masks, pi = random_masks(d, k, 20_000), chance(d, k)
print(f"π = {pi:.3f}; channels 0 and 1 met in {masks[:, 0, 1].mean():.3f} of {len(masks):,} draws")
check("π", masks.mean(0), torch.full((d, d), pi).fill_diagonal_(1), tolerance=0.02)
check("E[A]", (sigma * masks).mean(0), pi * sigma + (1 - pi) * sigma.diag().diag(), tolerance=0.02)

full = reference.matrix_function(sigma, torch.sqrt)
mean_r = reference.matrix_function(sigma * masks[:2000], torch.sqrt).mean(0)
print(f"the mean R of training differs from the full root by {distance(mean_r, full):.0%}")

# %% jupyter={"source_hidden": true}
# Figure: single draws and their mean
fig, axes = plt.subplots(1, 4, figsize=(10.4, 2.6))
draws = reference.matrix_function(sigma * masks[:2], torch.sqrt)
titles = ["R at one step", "R at the next", "Mean of 2,000 steps", "f(Σ), without ReDro"]
for ax, matrix, title in zip(axes, [*draws, mean_r, full], titles, strict=True):
    show_matrix(ax, matrix, title, "" if ax is not axes[0] else "channel", limit=0.3)
save_figure(fig, f"{NAME}_dropout", profile, figures_dir, note=EXAMPLE)

# %% [markdown]
# The slider below sets $k$. More groups keep fewer pairs, and pull the mean further towards the
# diagonal.


# %% jupyter={"source_hidden": true}
# Slider: the number of groups
def show_groups(k):
    results = reference.matrix_function(sigma * random_masks(d, k, 300), torch.sqrt)
    _, (left, right) = plt.subplots(1, 2, figsize=(6.4, 2.7))
    show_matrix(left, results[0], f"One step, k = {k}: π = {chance(d, k):.2f}", limit=0.3)
    title = f"The mean: {distance(results.mean(0), full):.0%} from f(Σ)"
    show_matrix(right, results.mean(0), title, "", limit=0.3)


sliders(show_groups, k=("k", [count for count in range(1, d + 1) if d % count == 0], k))

# %% [markdown]
# ## Training with ReDro
#
# The classifier is trained on weaker relations than the full matrix has, and the supplement does
# not say which matrix is used at test time. Ordinary dropout has the same problem, and solves it by
# scaling each input by its chance of being kept. spdlib's `redro_eval` offers three rules:
#
# - `"full"` takes $f(\Sigma)$ as it is;
# - `"scaled"` multiplies its off-diagonal entries by $\pi$;
# - `"fixed"` keeps $k$ fixed groups.
#
# Let us train a linear classifier on the root of 32 channels of real features, with notebook 02's
# task and loop, and score it by each rule as it learns.

# %%
RULES, EPOCHS = ("full", "scaled", "fixed"), 48
train, test = (Patches(part.x[:, :32], part.labels) for part in patch_features())


def learning_curves(groups):
    """The loss after each epoch, and each rule's test accuracy after every sixth."""
    torch.manual_seed(0)
    head = create_head("mpn_cov", 32, dim=None, redro=groups)
    model = nn.Sequential(head, nn.Linear(head.out_features, 10))
    losses, scores = [], {rule: {} for rule in RULES}
    for epoch, loss in enumerate(epochs(model, train, EPOCHS, rate=0.03), 1):
        losses.append(loss)
        if epoch % 6 == 0:
            for rule in RULES:
                head.pooling.redro_eval = rule
                scores[rule][epoch] = accuracy(model, test)
    return losses, scores


curves = {groups: learning_curves(groups) for groups in (1, 8)}
(plain_losses, _), (redro_losses, redro_scores) = curves.values()
assert redro_losses[-1] > 2 * plain_losses[-1]
assert redro_scores["scaled"][EPOCHS] > redro_scores["full"][EPOCHS] + 5

# %% jupyter={"source_hidden": true}
# Figure: learning curves with and without ReDro
fig, (left, right) = plt.subplots(1, 2, figsize=(8.6, 3.2))
left.plot(range(1, EPOCHS + 1), plain_losses, color="black", label="k = 1")
left.plot(range(1, EPOCHS + 1), redro_losses, color=head_colour("mpn_cov"), label="k = 8")
right.plot(*zip(*curves[1][1]["full"].items(), strict=True), color="black", label="k = 1")
for rule, line in zip(RULES, (":", "-", "--"), strict=True):
    points = zip(*redro_scores[rule].items(), strict=True)
    right.plot(*points, line, color=head_colour("mpn_cov"), label=f"k = 8, {rule}")
left.set(xlabel="epoch", ylabel="training loss", ylim=(0, None))
right.set(xlabel="epoch", ylabel="test accuracy, %")
left.legend()
right.legend()
note = "One seed and 300 test patches, so a difference of 5 points may be chance."
save_figure(fig, f"{NAME}_training", profile, figures_dir, note=note)

# %% [markdown]
# With $k = 8$ the weight of a pair sees data in about a tenth of the steps, so the loss falls more
# slowly. With groups of only four channels, ReDro has not caught up when we stop. The rule matters
# even more: under `"full"` the classifier hears ten times as many pairs as it ever did in training.
# [Heads](../docs/heads.md#redro) compares the rules on whole photographs.
#
# ## The cost
#
# Decomposing a matrix of side $d$ takes about $c\,d^3$ operations. ReDro decomposes $k$ matrices of
# side $d/k$:
#
# $$
# k \cdot c \Big(\frac dk\Big)^3 = \frac{c\,d^3}{k^2} .
# $$
#
# Forming the groups' covariances falls only as $1/k$, from $2d^2n$ operations, so it takes over as
# $k$ grows.
#
# The supplement says that ReDro saves nothing in the backward pass. That is true of equations 8,
# 13 and 15 as they are written, since they multiply $d \times d$ matrices. But look at what they
# compute.

# %% jupyter={"source_hidden": true}
# Figure: what the backward pass computes, and what it keeps
fig, axes = plt.subplots(1, 3, figsize=(9.4, 2.8))
show_matrix(axes[0], grad_a, "$∂J/∂A$ is dense")
show_matrix(axes[1], grad_c, "So is $∂J/∂C_b$, equation 8", shuffled, shuffled)
show_matrix(
    axes[2], q, "Q, all that equation 12 uses", shuffled, shuffled, grad_c.abs().max().item()
)
save_figure(fig, f"{NAME}_backward", profile, figures_dir, note=EXAMPLE)

# %% [markdown]
# The mask throws away all but the diagonal blocks. And since $U_b$ is block-diagonal, block $g$ of
# the result needs only block $g$ of each factor. With $H_g$ the $g$th diagonal block of $PHP^\top$,
#
# $$
# Q_g = U_g \big( L_g \circ (U_g^\top H_g U_g) \big) U_g^\top, \qquad
# \frac{\partial J}{\partial Y_g} = (Q_g + Q_g^\top) \, Y_g .
# $$
#
# So ReDro is $k$ small, independent layers, in both directions, and the four products of the
# backward pass fall as $1/k^2$ too. No $P$ and no $M$ are needed: a permutation is an index.


# %%
def decompose(x, members):  # members[g] lists the channels of group g
    groups = x[members]  # (k, d/k, n)
    return groups, *torch.linalg.eigh(groups @ groups.mT)


def block_backward(h, members, groups, eigenvalues, u):
    q = daleckii_krein(eigenvalues, u, h[members[:, :, None], members[:, None, :]])
    return ((q + q.mT) @ groups).flatten(0, 1)[members.flatten().argsort()]


def dense_backward(h, members, groups, eigenvalues, u):
    """Equations 8, 13 and 15, with the permutations by index."""
    order, mask = members.flatten(), torch.block_diag(*torch.ones_like(u))
    grad_c = daleckii_krein(eigenvalues.flatten(), torch.block_diag(*u), h[order][:, order])
    return ((mask * (grad_c + grad_c.T)) @ groups.flatten(0, 1))[order.argsort()]


members = permutation.view(k, d // k)
check("block by block", block_backward(h, members, *decompose(x, members)), autograd(j, x))
check("dense", dense_backward(h, members, *decompose(x, members)), autograd(j, x))

# %% [markdown]
# Now time them, at the largest size in the supplement's Table 2.


# %%
def milliseconds(function, *arguments):
    runs = timeit.repeat(lambda: function(*arguments), timer=time.process_time, number=1, repeat=2)
    return 1000 * min(runs)


threads = torch.get_num_threads()
torch.set_num_threads(1)
wide, upstream = torch.randn(1024, 1200).float(), torch.randn(1024, 1024).float()
counts, times = (1, 2, 4, 8, 16), []
for count in counts:
    members = torch.randperm(1024).view(count, -1)
    saved = decompose(wide, members)
    backward = [
        milliseconds(f, upstream, members, *saved) for f in (dense_backward, block_backward)
    ]
    times.append([milliseconds(decompose, wide, members), *backward])
torch.set_num_threads(threads)

forward, dense, block = torch.tensor(times).T
for name, total in (("dense", forward + dense), ("block by block", forward + block)):
    print(f"backward pass {name}: k = 8 is {total[0] / total[3]:.1f} times as fast as k = 1")

# %% jupyter={"source_hidden": true}
# Figure: time against the number of groups
fig, (left, right) = plt.subplots(1, 2, figsize=(8.6, 3.4), sharey=True)
colour, ks = head_colour("mpn_cov"), torch.tensor(counts)
left.plot(ks, forward, "o-", color=colour, label="measured")
right.plot(ks, dense, "s-", color="black", label="dense, as in the supplement")
right.plot(ks, block, "o-", color=colour, label="block by block")
for ax, start in ((left, forward[0]), (right, block[0])):
    ax.plot(ks, start / ks, ":", color="0.5", label="1/k")
    ax.plot(ks, start / ks**2, "--", color="0.5", label="1/k²")
    ax.set(xscale="log", yscale="log", xlabel="groups k")
    ax.set_xticks(counts, counts)
    ax.minorticks_off()
    ax.legend(loc="lower left")
left.set(title="Covariances and their decomposition", ylabel="milliseconds per image")
right.set_title("Backward pass")
note = f"d = 1024, n = 1200, float32, one CPU thread, torch {torch.__version__}; best of two runs."
save_figure(fig, f"{NAME}_cost", profile, figures_dir, note=note)

# %% [markdown]
# The dense backward pass is flat in $k$, as the supplement found, and it soon costs more than the
# decomposition that ReDro set out to shrink. Block by block, the backward pass falls with the
# forward one. Neither keeps up with $1/k^2$, because the products with $Y$ fall only as $1/k$ and
# small matrices use a processor less well. spdlib's heads work block by block, and notebook 09 sets
# their times beside the supplement's table.

# %%
begin_exercises()

# %% [markdown]
# ## Exercises
#
# **1.** With $d = 1024$ and $k = 8$, how many steps pass before a given pair of channels has met
# with probability 99%?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 1
# Steps are independent, so a pair is still waiting after t steps with probability (1 − π)ᵗ.
steps = next(t for t in range(1000) if (1 - chance(1024, 8)) ** t <= 0.01)
print(steps, "steps")
met = masks.view(-1, 5, d, d).amax(1).mean(0)  # the small example, five steps at a time
check("1 − (1 − π)ᵗ", met, torch.full((d, d), 1 - (1 - pi) ** 5).fill_diagonal_(1), tolerance=0.02)

# %% [markdown]
# **2.** Zeroing entries of a covariance at random can give it negative eigenvalues. Why can't
# ReDro's mask? Show that $A$'s eigenvalues even lie between $\Sigma$'s smallest and largest.

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 2
# Each block is the covariance of some of the channels. A unit vector within a block is also a unit
# vector for Σ, with the same variance vᵀΣv, and that lies between Σ's extreme eigenvalues.
whole, masked = torch.linalg.eigvalsh(sigma), torch.linalg.eigvalsh(sigma * masks[:500])
assert whole[0] <= masked.min() and masked.max() <= whole[-1]
coins = (torch.rand(500, d, d) < pi).triu(1)
negative = torch.linalg.eigvalsh(sigma * (coins + coins.mT + torch.eye(d)))[:, 0] < 0
print(f"dropping pairs independently gave a negative eigenvalue in {negative.double().mean():.0%}")

# %% [markdown]
# **3.** Take $d = 64$ channels at $n = 10$ positions, so that $\Sigma$ has rank 9. What is the rank
# of $A$ for each $k$? When does ReDro cure the singularity?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 3
# The blocks' ranks add up, to k·min(d/k, n − 1). A is invertible once d/k < n.
singular = reference.covariance(torch.randn(64, 10))
for count in (1, 2, 4, 8):
    rank = torch.linalg.matrix_rank(singular * random_masks(64, count, 1)[0])
    assert rank == count * min(64 // count, 9)
    print(f"k = {count}: rank {rank}")

# %% [markdown]
# **4.** We centred and scaled $X$ beforehand. What does equation 13 become if the layer does that
# itself, with $C_b = (\bar Y \bar Y^\top / n) \circ M$?

# %% jupyter={"source_hidden": true} tags=["solution"]
# %%solution 4
# Its last factor Y becomes Ȳ/n. Centring multiplies on the right by I − 11ᵀ/n, which crosses over
# to the gradient and leaves Ȳ as it is.
raw = p @ features
centred = raw - raw.mean(1, keepdim=True)
truth = autograd(lambda y: j2(reference.covariance(y) * m), raw)
check("(13) with centring", (m * (grad_c + grad_c.T)) @ centred / n, truth)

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
# # What iSICE really does
#
# iSICE is presented as a sparse partial correlation. [Notebook 04](04_isice.ipynb) showed that it
# takes a truncated inverse, hardly moves it, and rescales it. Here we take those parts away one at
# a time, and see which of them the accuracy needs.
#
# The code writes every sentence about an outcome from the numbers. Without running anything, you
# can read the [last results](../figures/gallery/12_findings_summary.md) on four real tasks:
#
# ![The last results on four real tasks](../figures/gallery/12_findings_overview.png)
#
# They come from `make quick NOTEBOOKS=notebooks/12_findings.py DATA=folder FOLDERS=cars20,fruit20
# BACKBONES=resnet18,vit_small_patch14_dinov2.lvd142m`, where the folder holds the samples of Birds
# and DTD.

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
# Each backbone is frozen, its last stage is projected on its leading principal directions, and
# the [probe](../docs/probe.md) solves for the classifier. So no learning rate and no seed can
# favour a head. This shows what a head computes on fixed features. It can't confirm or refute a
# published ranking, because in the papers the backbone adapts to the head.
# [Notebook 13](13_fine_tuning.ipynb) lets it adapt, if there is a GPU.
#
# Two heads answer on the same test images, so we take their difference image by image, with a 95%
# interval. Datasets count equally, and shots of one scene count as one. The intervals aren't
# widened for their number, so about one in twenty will exclude zero by luck.
#
# `quick` runs at the papers' width of 256, with ResNet-50 at their 448 pixels and other backbones
# at 224. After the backbone's pass it needs a few minutes of one core for each thousand images, and
# keeps its measurements in `<runs_dir>/cache/studies`. The demo only shows that the code runs, and
# the profile `paper`, which freezes nothing, shows the demo.

# %% jupyter={"source_hidden": true}
# Set-up
from functools import lru_cache, partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import display
from torch.nn.functional import normalize

from spdlib import ProbeClassifier, create_head, reference
from spdlib.functional.triangle import upper_triangle
from spdlib.grid import Grid
from spdlib.notebook.study import Study, attentive, linear_script, mean_difference
from spdlib.notebook.summary import points
from spdlib.notebook.teaching import check, head_matrix
from spdlib.report import head_colour, literal, save_figure, save_table, use_style
from spdlib.report.names import backbone_label, dataset_label
from spdlib.store import read_predictions

use_style()
torch.manual_seed(0)
NAME = "12_findings"
if profile == "paper":
    profile, overrides = "demo", {}
grid = Grid(profile, data_root, runs_dir, **overrides)
size = (grid.profile.recipe | grid.profile.settings).get("image_size")
studies = [
    Study(grid, dataset, backbone, 448 if size and backbone.startswith("resnet50") else size)
    for backbone in grid.profile.backbones
    for dataset in grid.profile.only.get("datasets") or grid.datasets()
]

# %% [markdown]
# ## Every matrix head is a function of the eigenvalues
#
# Up to one factor for each image, these heads keep the eigenvectors of
# $A = \Sigma / \operatorname{tr} \Sigma$ and change each eigenvalue $a$. So one decomposition for
# each image serves them all.


# %%
def covariance(a):
    return a


def newton_root(a, steps=5):
    """iSQRT-COV."""
    y, z = a, torch.ones_like(a)
    for _ in range(steps):
        y, z = y * (3 - z * y) / 2, z * (3 - z * y) / 2
    return y


def newton_inverse(a, steps=7):
    """The precision head, which is also where iSICE starts."""
    z = torch.ones_like(a)
    for _ in range(steps):
        z = z * (3 - a * z**2) / 2
    return z**2


def maxexp(a, exponent=155):
    return 1 - (1 - a) ** exponent


def ridge_inverse(a, ridge):
    """The inverse of A + εI, times ε."""
    return ridge / (a + ridge)


def exact_inverse(a):
    """1/a, and 0 where a is 0 up to rounding: the pseudo-inverse."""
    return torch.where(a > 1e-9, 1 / a, 0)


x = torch.randn(16, 9, dtype=torch.float64)
x = x / reference.covariance(x).trace().sqrt()
for name, f in {
    "isqrt_cov": newton_root,
    "precision": newton_inverse,
    "maxexp": partial(maxexp, exponent=150),
}.items():
    check(name, reference.matrix_function(reference.covariance(x), f), head_matrix(name, x), 1e-6)

# %% [markdown]
# ## An inverse that levels off is a flattening
#
# The probe centres the vectors, and a linear classifier doesn't mind their sign or length. So $f$
# and $c_0 - c_1 f$ are nearly the same head. A covariance of few positions has no inverse, and the
# usual remedy is a ridge $\varepsilon$. But
#
# $$\frac{\varepsilon}{a + \varepsilon} = 1 - \frac{a}{a + \varepsilon}.$$
#
# On the left is an inverse, whose entries give regularised partial correlations. On the right is
# the covariance with its spectrum flattened, so that every eigenvalue well above $\varepsilon$
# counts the same. We need not choose between those two readings, because they are one head. What we
# can ask is how far towards the true inverse it pays to go.
#
# iSICE's truncated inverse is a function of the same kind. Its step is
#
# $$z_{k+1} = \tfrac32 z_k (1 - a z_k^2 / 3),$$
#
# from $z_0 = 1$. At $a = 0$ that gives
# $z_k^2 = (9/4)^k$, so we divide that out and follow $w_k = z_k^2 / (9/4)^k$:
#
# $$w_{k+1} = w_k \left(1 - \tfrac13 (9/4)^k a\, w_k\right)^2.$$
#
# While $a$ is small, $w_k$ is near 1 and each step takes away $\tfrac23 (9/4)^k a$. The sum of
# those is a geometric series:
#
# $$w_N \approx 1 - p\,a, \qquad p = \tfrac23 \sum_{k<N} (9/4)^k
# = \tfrac{8}{15} \left((9/4)^N - 1\right).$$
#
# Seven steps give $p \approx 155$. So $1 - w_7$ leaves 0 with a slope of 155, and levels off
# near 1. So does MaxExp, $1 - (1 - a)^{155}$, which inverts nothing, and so does the flattening
# with the ridge $\varepsilon = 1/155$. The three differ only in how they turn the corner.

# %%
a = torch.zeros((), dtype=torch.float64, requires_grad=True)
(slope,) = torch.autograd.grad(1 - newton_inverse(a) / 2.25**7, a)
check("the slope at 0", slope, torch.tensor(8 / 15 * (2.25**7 - 1), dtype=torch.float64), 1e-12)
print(f"p = {slope:.1f}")

# %% jupyter={"source_hidden": true}
# Figure: the heads as functions of the eigenvalues
CURVES = {
    "Covariance": (covariance, "black"),
    "iSQRT-COV": (newton_root, head_colour("isqrt_cov")),
    "Ridge, ε = 1/155": (partial(ridge_inverse, ridge=1 / 155), head_colour("sice")),
    "MaxExp, p = 155": (maxexp, head_colour("precision")),
    "iSICE's start": (newton_inverse, head_colour("isice")),
}


def draw_functions(ax):
    a = torch.logspace(-4, 0, 200, dtype=torch.float64)
    for label, (f, colour) in CURVES.items():
        at_zero = f(a.new_zeros(()))
        scaled = (f(a) - at_zero) / (f(a)[-1] - at_zero)
        ax.semilogx(a, scaled, color=colour, label=label, lw=2.6 if f is newton_inverse else 1.3)
    ax.set(xlabel="eigenvalue a of Σ / tr Σ", ylabel="f(a), scaled to run from 0 to 1")
    ax.set_title("What each head does to an eigenvalue")
    ax.legend(loc="upper left", fontsize=7.5)


draw_functions(plt.subplots()[1])

# %% [markdown]
# ## The measurements
#
# Each of the second-order rows pools some of a study's images, and `probe` scores it.


# %%
@lru_cache(maxsize=1)
@torch.no_grad()
def projected(study):
    """The last stage on the probe's principal directions: (images, d, positions)."""
    projection = study.run.probe.head_.branches["last"].projection.cpu()
    return torch.cat([projection(x.float()).flatten(2) for x in study.features().split(16)])


@lru_cache(maxsize=1)
def spectra(study):
    """Each A's eigenvalues and eigenvectors. n positions span n − 1 directions, so only those."""
    rank = min(study.dim, projected(study).shape[2] - 1)
    values, vectors = [], []
    for x in projected(study).split(16):
        x = x.double() - x.mean(2, keepdim=True, dtype=torch.float64)
        x = x / x.norm(dim=(1, 2), keepdim=True)
        a, v = torch.linalg.eigh(x.mT @ x)  # This has the same eigenvalues as A = xxᵀ.
        values.append(a[:, -rank:].clamp_min(0))
        vectors.append(normalize(x @ v[..., -rank:], dim=1).float())
    return torch.cat(values), torch.cat(vectors)


def spectral(study, images, f):
    """The triangles of f(A). Its other eigenvalues are f(0), which we add on the diagonal."""
    a, u = (part[images] for part in spectra(study))
    at_zero = f(a.new_zeros(())).item()
    matrices = u * (f(a) - at_zero).float()[:, None] @ u.mT
    matrices.diagonal(dim1=1, dim2=2).add_(at_zero)
    return upper_triangle(matrices)


def of_head(study, images, name, width=None, **options):
    """The output of one of the library's heads, on the first `width` principal directions."""
    x = projected(study)[images, :width]
    return create_head(name, x.shape[1], dim=None, **options)(x)


def thresholded(study, images, zeros):
    """iSICE's start, with the smallest share `zeros` of the entries off the diagonal set to 0."""
    start = spectral(study, images, newton_inverse)
    diagonal = upper_triangle(torch.eye(study.dim)[None])[0].bool()
    cut = np.quantile(start[:, ~diagonal].abs().numpy(), zeros, axis=1, keepdims=True)
    return start * (diagonal | (start.abs() > torch.from_numpy(cut)))


def partial_correlations(study, images, width):
    """−Ω_ij/√(Ω_ii Ω_jj), with the true Ω = Σ⁻¹ of the first `width` principal directions."""
    sigma = reference.covariance(projected(study)[images, :width].double())
    omega = torch.linalg.pinv(sigma, hermitian=True).float()
    scale = omega.diagonal(dim1=1, dim2=2).rsqrt()
    return upper_triangle(-omega * scale[:, None] * scale[:, :, None])


@torch.no_grad()
def probe(study, pool, shuffled=False):
    """Pool every image, fit the probe on the training images, and classify the test images."""
    vectors = torch.cat([pool(study, some) for some in torch.arange(len(study.labels)).split(16)])
    labels = study.labels[study.train]
    if shuffled:
        labels = np.random.default_rng(0).permutation(labels.numpy())
    fitted = ProbeClassifier("gap").fit(vectors[study.train], labels, study.groups["train"])
    return {
        "guesses": fitted.predict(vectors[study.test]),
        "held_out_loss": fitted.held_out_.loss,
        "zeros": (vectors == 0).float().mean(),
    }


# %% [markdown]
# The first-order rivals see all of the backbone's channels. GAP, GeM and the class token go through
# the probe. The "linear script" is a logistic regression, as most people would write it. The head
# `attentive` learns which positions to average, by gradient steps at a rate that held-out images
# choose.


# %%
def probe_run(study, head, sources):
    """An ordinary probe run, which can also join the class token to a head's vectors."""
    run = study.run.variant(head=head, sources=sources, dim=study.dim if head == "isice" else None)
    return {"guesses": read_predictions(run.fit())["top_classes"][:, 0]}


# %% jupyter={"source_hidden": true}
# Measurements of the matrices themselves
@torch.no_grad()
def look(study):
    """What the matrices of 32 evenly spaced training images are like. No label is used."""
    images = torch.linspace(0, len(study.train) - 1, 32).long()
    a = spectra(study)[0][images]
    isice, start = (of_head(study, images, "isice", iterations=n) for n in (5, 0))

    def likeness(f):
        """The cosine between iSICE's vectors and f's, each at unit length and then centred."""
        pair = [normalize(v) - normalize(v).mean(0) for v in (isice, spectral(study, images, f))]
        return torch.cosine_similarity(*pair).mean()

    return {
        "positions": projected(study).shape[2],
        "inverted": ((a * newton_inverse(a) - 1).abs() < 0.1).sum(1).double().mean(),
        "like_maxexp": likeness(maxexp),
        "like_ridge": likeness(partial(ridge_inverse, ridge=1 / 155)),
        "like_inverse": likeness(exact_inverse),
        "moved": ((isice - start).norm(dim=1) / start.norm(dim=1)).mean(),
    }


# %% [markdown]
# These are the rows. "no steps" is where iSICE starts, which is also the precision head. The
# "narrow" rows keep so few channels that the covariance has a true inverse, and that SICE can be
# solved for every image.


# %%
def pooled(pool, **options):
    return partial(probe, pool=partial(pool, **options))


def function(f, **options):
    return pooled(spectral, f=partial(f, **options))


NARROW = 8 if profile == "demo" else 32
RIDGES = {f"ridge {ridge:g}": ridge for ridge in (0.3, 0.03, 0.01, 0.003, 0.001, 0.0001)}
ROWS = {
    "linear script": linear_script,
    "GAP": partial(probe_run, head="gap", sources=["last"]),
    "GeM": partial(probe_run, head="gem", sources=["last"]),
    "attentive": partial(attentive, epochs=1 if profile == "demo" else 30),
    "covariance": function(covariance),
    "iSQRT-COV": function(newton_root),
    "MaxExp": function(maxexp),
    **{name: function(ridge_inverse, ridge=ridge) for name, ridge in RIDGES.items()},
    "no steps": function(newton_inverse),
    "pseudo-inverse": function(exact_inverse),
    "iSICE": pooled(of_head, name="isice"),
    "shuffled labels": partial(function(newton_inverse), shuffled=True),
    **{f"{z:.0%} zeros": pooled(thresholded, zeros=z) for z in (0.9, 1.0)},
    "narrow iSICE": pooled(of_head, name="isice", width=NARROW),
    "narrow partial correlations": pooled(partial_correlations, width=NARROW),
    "narrow SICE": pooled(of_head, name="sice", width=NARROW, sparsity=0.1),
}
TOKEN_ROWS = {
    "class token": partial(probe_run, head="gap", sources=["token"]),
    "GAP + token": partial(probe_run, head="gap", sources=["last", "token"]),
    "iSICE + token": partial(probe_run, head="isice", sources=["last", "token"]),
}

# %%
results, facts = {}, {}
for study in studies:
    rows = ROWS | (TOKEN_ROWS if "token" in study.sources else {})
    results[study] = {name: study.stored(measure) for name, measure in rows.items()}
    facts[study] = study.stored(look)
    vars(study.run).pop("probe", None)  # It is large, and no longer needed.

# %% jupyter={"source_hidden": true}
# The functions that pair the rows and put their differences in words
by_backbone = {}
for study in studies:
    by_backbone.setdefault(backbone_label(study.backbone.partition(".")[0]), []).append(study)
samples = next(iter(by_backbone.values()))
SETTING = "The probe on frozen backbones: " + "; ".join(
    f"{name} at {s.image_size} pixels, d = {s.dim}, n = {facts[s]['positions']}"
    for name, (s, *_) in by_backbone.items()
)
NOTES = [f"{SETTING}.", *(study.describe() for study in samples)]
if profile == "demo":
    NOTES.append("The demo's patches and width say nothing about real tasks.")
POINTS = "Points of top-1 accuracy, mean over the datasets, with 95% intervals."


def show(table, name, caption, *notes, heads=()):
    words = {"caption": caption, "notes": [*notes, *NOTES], "heads": heads}
    display(save_table(table, f"{NAME}_{name}", profile, figures_dir, **words))


def guesses(study, row):
    """A row's guesses for the test images. A function may name the row for each study."""
    return results[study][row(study) if callable(row) else row]["guesses"]


def top1(study, row):
    return 100 * study.hits(guesses(study, row)).mean()


def difference(some, *rows):
    return mean_difference(some, *([guesses(study, row) for study in some] for row in rows))


def differences(contrasts):
    """A table of `contrasts`, label -> (row, baseline), with a column for each backbone."""
    table = {
        backbone: {label: points(difference(some, *rows)) for label, rows in contrasts.items()}
        for backbone, some in by_backbone.items()
    }
    return pd.DataFrame(table).rename_axis("Difference")


def in_words(row, baseline):
    """The difference on each backbone, grouped by verdict."""
    verdicts = {}
    for name, some in by_backbone.items():
        found = difference(some, row, baseline)
        verdicts.setdefault(found.verdict, []).append(f"{name} ({found.mean:+z.1f})")
    return "; ".join(f"{word} on {' and '.join(names)}" for word, names in verdicts.items())


def span(values, form):
    """The least and the greatest of `values`."""
    return " to ".join(dict.fromkeys(format(v, form) for v in (min(values), max(values))))


def fact(name, form, some=studies):
    return span([facts[study][name] for study in some], form)


# %% [markdown]
# ## 1. Does second order beat averaging?
#
# iSICE gets a transformer's class token, as it does in any probe run. Its rival is whichever
# first-order row scored highest on the test images. That choice flatters the rival, so a gain over
# it is a cautious one. Here all positions count the same.
# [Notebook 16](16_where_to_look.ipynb) weighs them.

# %%
FIRST_ORDER = ["linear script", "GAP", "GeM", "attentive", "class token", "GAP + token"]


def second_order(study):
    return "iSICE + token" if "token" in study.sources else "iSICE"


def best_first_order(study):
    rivals = [row for row in FIRST_ORDER if row in results[study]]
    return max(rivals, key=partial(top1, study))


gains = {study: difference([study], second_order, best_first_order) for study in studies}
table = pd.DataFrame(
    {
        "Backbone": name,
        "Dataset": dataset_label(study.dataset),
        "iSICE": f"{top1(study, second_order):.1f}",
        "Best first order": best_first_order(study),
        "Its top-1": f"{top1(study, best_first_order):.1f}",
        "Difference": points(gains[study]),
    }
    for name, some in by_backbone.items()
    for study in some
)
caption = "Top-1 accuracy (%) of iSICE and of the best first-order row, with 95% intervals."
offered = f"The rivals are: {', '.join(FIRST_ORDER)}. iSICE gets any class token."
show(
    table,
    "order",
    caption,
    offered,
    "The best is picked on the test images, which flatters it. NetVLAD is not among them; "
    "notebook 07 compares with it.",
)
for sample in samples:
    words = [
        f"{gains[study].mean:+z.1f} points on {name} ({gains[study].verdict})"
        for name, some in by_backbone.items()
        for study in some
        if study.dataset == sample.dataset
    ]
    summary.say(
        "Does second order beat averaging?",
        f"On {dataset_label(sample.dataset)}, iSICE against the best average is "
        f"{', '.join(words)}.",
    )

# %% [markdown]
# ## 2. How far towards the inverse does it pay to go?
#
# The ridge sweeps the whole way. A large one is nearly linear in $a$, so it gives the plain
# covariance with its sign turned. A small one inverts all but the least eigenvalues. The "tuned"
# ridge is the point of that way with the least loss on held-out training images.


# %%
ROUTE = ["covariance", *RIDGES, "pseudo-inverse"]


def tuned_ridge(study):
    return min(ROUTE, key=lambda row: results[study][row]["held_out_loss"])


others = ["MaxExp", "iSQRT-COV"]
contrasts = {f"{row} − iSICE": (row, "iSICE") for row in ROUTE + others}
contrasts["tuned ridge − iSICE"] = (tuned_ridge, "iSICE")
contrasts["narrow partial correlations − narrow iSICE"] = (
    "narrow partial correlations",
    "narrow iSICE",
)
tuned = ", ".join(row for row in ROUTE if row in map(tuned_ridge, studies))
NARROW_NOTE = f'The "narrow" rows have d = {NARROW}, where the true inverse exists.'
notes = [f"Held-out images chose these as the tuned ridge: {tuned}.", NARROW_NOTE]
show(differences(contrasts), "inverse", f"From the covariance to its inverse. {POINTS}", *notes)

FACTS = {
    "Cosine with MaxExp, p = 155": ("like_maxexp", ".3f"),
    "Cosine with the ridge inverse, ε = 1/155": ("like_ridge", ".3f"),
    "Cosine with the pseudo-inverse": ("like_inverse", "z.2f"),
    "Eigenvalues that are inverted to within 10%": ("inverted", ".0f"),
    "How far the steps move the output": ("moved", ".2%"),
}
table = {
    name: {label: fact(*how, some) for label, how in FACTS.items()}
    for name, some in by_backbone.items()
}
caption = "iSICE's vectors, centred for the cosines. The ranges are over the datasets."
show(pd.DataFrame(table).rename_axis("Measure"), "matrices", caption)

for sentence in [
    f"iSICE's start inverts {fact('inverted', '.0f')} of its {studies[0].dim} eigenvalues. Once "
    f"centred, its vectors have a cosine of {fact('like_maxexp', '.3f')} with MaxExp's, and of "
    f"{fact('like_ridge', '.3f')} with a ridge inverse's. A classifier ignores the sign.",
    f"Against iSICE, MaxExp is {in_words('MaxExp', 'iSICE')}.",
    f"The tuned ridge inverse is {in_words(tuned_ridge, 'iSICE')}.",
    f"The plain covariance is {in_words('covariance', 'iSICE')}.",
    f"A ridge of 0.0001, which is nearer the true inverse, is {in_words('ridge 0.0001', 'iSICE')}.",
    f"At d = {NARROW} the true partial correlations exist. Against iSICE at that width they are "
    f"{in_words('narrow partial correlations', 'narrow iSICE')}.",
]:
    summary.say("How far towards the inverse does it pay to go?", sentence)

# %% [markdown]
# ## 3. Do the steps help, or does true sparsity?
#
# The published steps leave almost no zeros, so we also make some: by cutting the smallest entries
# off the diagonal, and by solving SICE. Those rows also show that this test can see a change.
#
# Unlike a function of the eigenvalues, sparsity depends on what the channels are. Here it is tested
# between principal directions. The papers learn their channels, and a network could learn ones
# whose partial correlations are sparse. Notebook 13 gives it that chance.

# %%
contrasts = {
    "published steps − no steps": ("iSICE", "no steps"),
    **{f"cut to {z:.0%} zeros − no steps": (f"{z:.0%} zeros", "no steps") for z in (0.9, 1)},
    "narrow SICE (λ = 0.1) − narrow iSICE": ("narrow SICE", "narrow iSICE"),
}


def zeros(row):
    return span([rows[row]["zeros"] for rows in results.values()], ".0%")


def changed(row, baseline):
    differ = np.concatenate([r[row]["guesses"] != r[baseline]["guesses"] for r in results.values()])
    return f"{differ.sum():,} of {len(differ):,}"


table = differences(contrasts)
table["Zeros"] = [zeros(row) for row, _ in contrasts.values()]
table["Guesses changed"] = [changed(*rows) for rows in contrasts.values()]
show(table, "sparsity", f"Sparsity between principal directions. {POINTS}", NARROW_NOTE)
for sentence in [
    f"The published steps move the output by {fact('moved', '.2%')}, and change "
    f"{changed('iSICE', 'no steps')} guesses.",
    f"Cutting 90% of the entries changes {changed('90% zeros', 'no steps')}, and is "
    f"{in_words('90% zeros', 'no steps')}.",
    f"Converged SICE leaves {zeros('narrow SICE')} zeros at d = {NARROW}. Against iSICE at that "
    f"width it is {in_words('narrow SICE', 'narrow iSICE')}.",
]:
    summary.say("Does sparsity between principal directions help?", sentence)

# %% [markdown]
# ## The results in one picture, and every score

# %% jupyter={"source_hidden": true}
# Figure: the overview
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(11.5, 3.9), width_ratios=(1, 1.15, 1))
draw_functions(left)
places = np.log10([3, *RIDGES.values()])
for index, (name, some) in enumerate(by_backbone.items()):
    line = {"color": f"C{index}", "marker": "o", "markersize": 4, "label": literal(name)}
    found = pd.DataFrame(vars(difference(some, row, "iSICE")) for row in ["covariance", *RIDGES])
    middle.plot(places, found["mean"], **line)
    middle.fill_between(places, found.low, found.high, color=f"C{index}", alpha=0.15, linewidth=0)

    found = pd.DataFrame(vars(gains[study]) for study in some)
    y = np.arange(len(some)) + 0.22 * (index - (len(by_backbone) - 1) / 2)
    right.hlines(y, found.low, found.high, color=f"C{index}")
    right.plot(found["mean"], y, linestyle="", **line)

middle.axvline(-np.log10(155), color=head_colour("isice"), linestyle=":", label="iSICE's slope")
middle.axhline(0, color="0.3", linewidth=0.8)
middle.set_xticks([places[0], -1, -2, -3, -4], ["Σ", "0.1", "0.01", "0.001", "0.0001"])
middle.set(xlim=(0.7, -4.2), xlabel="ridge ε", ylabel="points against iSICE")
middle.set_title("From the covariance towards its inverse")
middle.legend(loc="lower left", fontsize=7.5, frameon=True)
right.set_yticks(range(len(samples)), [literal(dataset_label(study.dataset)) for study in samples])
right.axvline(0, color="0.3", linewidth=0.8)
right.set(
    ylim=(len(samples) - 0.5, -0.5), xlabel="points", title="iSICE against the best first order"
)
right.legend(fontsize=7.5, frameon=True)
note = f"The probe on frozen backbones, d = {studies[0].dim}, with 95% intervals. The middle is "
note += "the mean over the datasets. These are not the papers' experiments."
save_figure(fig, f"{NAME}_overview", profile, figures_dir, note=note)

# %%
HOW = "Differences are in points of top-1 accuracy, over all the datasets unless one is named."
summary.save(f"{NAME}_summary", profile, figures_dir, [HOW, *NOTES])
scores = {
    (name, dataset_label(study.dataset)): {row: f"{top1(study, row):.1f}" for row in results[study]}
    for name, some in by_backbone.items()
    for study in some
}
rates = span([rows["attentive"]["rate"] for rows in results.values()], ".2g")
notes = [NARROW_NOTE, f"Held-out images chose rates of {rates} for attentive."]
table = pd.DataFrame(scores).rename_axis("Row")
show(table, "overview", "Top-1 accuracy (%) of every row.", *notes, heads=["gem", "sice"])

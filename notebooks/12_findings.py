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
# published ranking, because in the papers the backbone adapts to the head for 100 epochs.
# [Notebook 13](13_fine_tuning.ipynb) takes a step in that direction.
#
# Two heads answer on the same test images, so we take their difference image by image, with a 95%
# interval. Datasets count equally, and shots of one scene count as one. The intervals aren't
# widened for their number, so about one in twenty will exclude zero by luck.
#
# `quick` runs at the papers' width of 256, with ResNet-50 at their 448 pixels and other backbones
# at 224. It needs about two minutes of one core for each thousand images and backbone, and keeps
# its measurements in `<runs_dir>/cache/studies`. The demo only shows that the code runs, and the
# profile `paper`, which freezes nothing, shows the demo.

# %% jupyter={"source_hidden": true}
# Set-up
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import display
from torch.nn.functional import normalize, pad

from spdlib import create_head, reference
from spdlib.benchmark.clock import race
from spdlib.functional.triangle import symmetric_matrix, upper_triangle
from spdlib.grid import Grid
from spdlib.notebook.study import Study
from spdlib.notebook.summary import points
from spdlib.notebook.teaching import check, head_matrix
from spdlib.report import head_colour, literal, save_figure, save_table, use_style
from spdlib.report.intervals import paired_difference
from spdlib.report.names import backbone_label, dataset_label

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
# Up to one factor for each image, and for DeepCOV a multiple of the identity, these heads keep the
# eigenvectors of $A = \Sigma / \operatorname{tr} \Sigma$ and change each eigenvalue $a$. So one
# decomposition for each image serves them all.


# %%
def covariance(a):
    return a


def power(a, exponent=0.5):
    """MPN-COV, with its ridge of 0.001 times the mean eigenvalue."""
    return (a + 1e-3 * a.mean(-1, keepdim=True)) ** exponent


def logarithm(a):
    """DeepCOV, with the same ridge."""
    return (a + 1e-3 * a.mean(-1, keepdim=True)).log()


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


def maxexp(a, exponent=150):
    return 1 - (1 - a) ** exponent


def exact_inverse(a):
    """1/a, and 0 where a is 0 up to rounding: the pseudo-inverse."""
    return torch.where(a > 1e-9, 1 / a, 0)


x = torch.randn(16, 9, dtype=torch.float64)
x = x / reference.covariance(x).trace().sqrt()
for name, f in {
    "mpn_cov": power,
    "deepcov": logarithm,
    "isqrt_cov": newton_root,
    "precision": newton_inverse,
    "maxexp": maxexp,
}.items():
    check(name, reference.matrix_function(reference.covariance(x), f), head_matrix(name, x), 1e-6)

# %% [markdown]
# ## The measurements
#
# Each of these functions pools some of a study's images, and `probe` scores one of them.


# %%
def spectral(study, images, f):
    """The triangles of f(Σ/tr Σ) for some of a study's images, from the stored eigenvectors."""
    a, u = (part[images] for part in study.spectra)
    values = f(pad(a, (study.dim - a.shape[1], 0)))
    floor = values[:, :1]  # It is f(0) if Σ is singular. The eigenvectors of 0 aren't stored.
    matrices = u * (values[:, -a.shape[1] :] - floor).float()[:, None] @ u.mT
    matrices.diagonal(dim1=1, dim2=2).add_(floor.float())
    return upper_triangle(matrices)


def of_head(study, images, name, width=None, **options):
    """The output of one of the library's heads, on the first `width` principal directions."""
    x = study.projected[images, :width]
    return create_head(name, x.shape[1], dim=None, **options)(x)


def start(study, images):
    """The matrices from which iSICE's steps start."""
    return symmetric_matrix(spectral(study, images, newton_inverse))


def rescaled(study, images, by):
    """iSICE's start under one of the three last divisions that its authors have used."""
    s = start(study, images)
    trace = s.diagonal(dim1=1, dim2=2).sum(1)
    variance = study.projected[images].var(2, correction=0).sum(1)
    divisors = {"root_trace": trace.sqrt(), "trace": trace, "covariance": variance}
    return upper_triangle(s) / divisors[by][:, None]


def thresholded(study, images, zeros):
    """iSICE's start, with the smallest share `zeros` of the entries off the diagonal set to 0."""
    s = start(study, images)
    off = upper_triangle(s.triu(1)).abs()
    cut = np.quantile(off[:, off.any(0)].numpy(), zeros, axis=1, keepdims=True)
    diagonal = upper_triangle(torch.eye(study.dim)[None]).bool()
    return upper_triangle(s) * (diagonal | (off > torch.from_numpy(cut)))


def partial_correlations(study, images, exact_at=None):
    """−Ω_ij/√(Ω_ii Ω_jj), with iSICE's start for Ω, or the true inverse at the width `exact_at`."""
    if exact_at:
        x = study.projected[images, :exact_at].double()
        omega = torch.linalg.pinv(reference.covariance(x), hermitian=True).float()
    else:
        omega = start(study, images)
    scale = omega.diagonal(dim1=1, dim2=2).rsqrt()
    return upper_triangle(-omega * scale[:, None] * scale[:, :, None])


def true_inverse(study, images, width):
    """The inverse of the covariance of the first `width` principal directions."""
    sigma = reference.covariance(study.projected[images, :width].double())
    return upper_triangle(torch.linalg.pinv(sigma, hermitian=True)).float()


def average(study, images):
    """GAP, on all of the backbone's channels."""
    return study.means[images]


@torch.no_grad()
def probe(study, pool, unit_length=True, token=False):
    """Pool every image, fit the probe on the training images, and classify the test images."""
    count = len(study.train_labels) + len(study.test_labels)
    parts = [torch.cat([pool(study, slice(i, i + 16)) for i in range(0, count, 16)])]
    length = parts[0].norm(dim=1).mean()
    if token:
        parts.append(study.features("token").flatten(1).float())
    if unit_length:
        parts = [part.div_(part.norm(dim=1, keepdim=True)) for part in parts]
    return study.score(*parts) | {"length": length}


# %% jupyter={"source_hidden": true}
# Measurements of the matrices themselves
@torch.no_grad()
def look(study):
    """What the matrices of 32 evenly spaced training images are like. No label is used."""
    images = torch.linspace(0, len(study.train_labels) - 1, 32).long()
    x, a = study.projected[images], study.spectra[0][images]
    isice, control = (of_head(study, images, "isice", iterations=n) for n in (5, 0))
    large = of_head(study, images, "isice", step_size=20.0, sparsity=0.1)

    def likeness(f):
        """The cosine between iSICE's vectors and f's, each at unit length and then centred."""
        pair = [normalize(v) - normalize(v).mean(0) for v in (isice, spectral(study, images, f))]
        return torch.cosine_similarity(*pair).mean()

    def moved(output):
        return ((output - control).norm(dim=1) / control.norm(dim=1)).mean()

    narrow = [of_head(study, images, "sice", 32, sparsity=value) for value in (0.01, 0.1)]
    return {
        "positions": x.shape[2],
        "eigenvalues": a,
        "inverted": ((a * newton_inverse(a) - 1).abs() < 0.1).sum(1).double().mean(),
        "likeness": [likeness(f) for f in (maxexp, newton_root, covariance, exact_inverse)],
        "moved": [moved(isice), moved(large)],
        "zeros": [(output == 0).double().mean() for output in (isice, large, *narrow)],
        "test_groups": study.test_groups(),
    }


# %% [markdown]
# These are the rows. "inverse 7" is the precision head, which is also iSICE with no steps. The
# "narrow" rows keep so few channels that the covariance has a true inverse, and that SICE can be
# solved for every image.


# %%
def function(f, **options):
    return {"pool": partial(spectral, f=partial(f, **options))}


def head(name, **options):
    return {"pool": partial(of_head, name=name, **options)}


NARROW = 8 if profile == "demo" else 32
DIVISIONS = {"÷ √tr S": "root_trace", "÷ tr S": "trace", "÷ tr Σ": "covariance"}
STEPS = [1, 3, 5, 6, 7, 8, 10, 12, 15]
ROWS = {
    "GAP": {"pool": average},
    "covariance": function(covariance),
    "iSQRT-COV": function(newton_root),
    "MPN-COV": function(power),
    "DeepCOV": function(logarithm),
    **{f"MaxExp {p}": function(maxexp, exponent=p) for p in (30, 150, 600)},
    **{f"inverse {n}": function(newton_inverse, steps=n) for n in STEPS},
    "exact inverse": function(exact_inverse),
    "partial correlations": {"pool": partial_correlations},
    "iSICE": head("isice"),
    "large steps": head("isice", step_size=20.0, sparsity=0.1),
    **{f"{z:.0%} zeros": {"pool": partial(thresholded, zeros=z)} for z in (0.5, 0.9, 1.0)},
    **{
        name: {"pool": partial(rescaled, by=by), "unit_length": False}
        for name, by in DIVISIONS.items()
    },
    "narrow iSICE": head("isice", width=NARROW),
    "narrow iSQRT-COV": head("isqrt_cov", width=NARROW),
    "narrow inverse": {"pool": partial(true_inverse, width=NARROW)},
    "narrow partial correlations": {"pool": partial(partial_correlations, exact_at=NARROW)},
    **{f"narrow SICE {v}": head("sice", width=NARROW, sparsity=v) for v in (0.01, 0.1)},
}
WITH_TOKEN = {f"{name} + token": ROWS[name] | {"token": True} for name in ("GAP", "iSICE")}

results, facts = {}, {}
for study in studies:
    rows = ROWS | (WITH_TOKEN if "token" in study.sources else {})
    facts[study] = study.stored(look)
    results[study] = {name: study.stored(probe, **row) for name, row in rows.items()}
    study.release()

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


def hits(study, row):
    """Whether a row was right on each test image. A function may name the row for each study."""
    name = row(study) if callable(row) else row
    return results[study][name]["guesses"] == study.test_labels.numpy()


def difference(some, row, baseline):
    """`row` − `baseline` over some studies, each of which counts the same."""
    sizes = [len(study.test_labels) for study in some]
    starts = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    return paired_difference(
        *(np.concatenate([hits(study, name) for study in some]) for name in (row, baseline)),
        weights=np.repeat(1 / np.array(sizes), sizes),
        groups=np.concatenate([facts[study]["test_groups"] for study in some]) + starts,
    )


def in_words(row, baseline):
    """The difference on each backbone, grouped by verdict."""
    verdicts = {}
    for name, some in by_backbone.items():
        found = difference(some, row, baseline)
        verdicts.setdefault(found.verdict, []).append(f"{name} ({found.mean:+z.1f})")
    return "; ".join(f"{word} on {' and '.join(names)}" for word, names in verdicts.items())


def compare(name, caption, contrasts, *notes):
    """Show and save `contrasts`, label -> (row, baseline), with a column for each backbone."""
    table = {
        backbone: {label: points(difference(some, *rows)) for label, rows in contrasts.items()}
        for backbone, some in by_backbone.items()
    }
    caption += " Points of top-1 accuracy, mean over the datasets, with 95% intervals."
    table = pd.DataFrame(table).rename_axis("Difference")
    words = {"caption": caption, "notes": [*notes, *NOTES]}
    display(save_table(table, f"{NAME}_{name}", profile, figures_dir, **words))


def span(values, form):
    """The least and the greatest of `values`."""
    return " to ".join(dict.fromkeys(format(v, form) for v in (min(values), max(values))))


def fact(name, index=()):
    return [facts[study][name][index] for study in studies]


# %% [markdown]
# ## 1. Does second order help?
#
# First order is GAP on all of the backbone's channels. A transformer's class token is its usual
# summary, so where there is one, both sides get it too. Neither side gets an earlier stage.


# %%
def with_token(row):
    return lambda study: f"{row} + token" if "token" in study.sources else row


question, orders = "Does second order help?", (with_token("iSICE"), with_token("GAP"))
gains = {study: difference([study], *orders) for study in studies}
contrasts = {
    "iSICE − GAP, with any class token": orders,
    "iSICE − GAP, without it": ("iSICE", "GAP"),
    "iSQRT-COV − GAP, without it": ("iSQRT-COV", "GAP"),
    "Plain covariance − GAP, without it": ("covariance", "GAP"),
}
compare("order", "Second order against first order.", contrasts)
summary.say(
    question, "First order is GAP. Where a backbone has a class token, both sides get it too."
)
for sample in samples:
    words = [
        f"{gains[study].mean:+z.1f} points on {name} ({gains[study].verdict})"
        for name, some in by_backbone.items()
        for study in some
        if study.dataset == sample.dataset
    ]
    label = dataset_label(sample.dataset)
    summary.say(question, f"On {label}, iSICE against first order is {', '.join(words)}.")

# %% [markdown]
# ## 2. A partial correlation, or a flatter spectrum?
#
# The probe centres the vectors, and a linear classifier doesn't mind their sign or length. So
# $f$ and $c_0 - c_1 f$ are nearly the same head, and we draw each function scaled to run from 0 at
# $a = 0$ to 1 at $a = 0.3$. Drawn like that, the truncated inverse is a curve that rises and levels
# off: it gives all the large eigenvalues the same weight. The true inverse has no value at 0, and
# gives its largest weights to the least eigenvalues.

# %% jupyter={"source_hidden": true}
# Figure: the heads as functions of the eigenvalues
CURVES = {
    "Covariance": (covariance, "black"),
    "iSQRT-COV": (newton_root, head_colour("isqrt_cov")),
    "MPN-COV": (power, head_colour("mpn_cov")),
    "DeepCOV": (logarithm, head_colour("deepcov")),
    "MaxExp": (maxexp, head_colour("precision")),
    "iSICE's start": (newton_inverse, head_colour("isice")),
}


def draw_functions(ax):
    a = torch.logspace(-5, np.log10(0.3), 200, dtype=torch.float64)
    for label, (f, colour) in CURVES.items():
        if f in (power, logarithm):  # Their ridge is a share of the mean eigenvalue, 1/d.
            ridged = pad(a, (1, 0)) + 1e-3 / studies[0].dim
            values = ridged.sqrt() if f is power else ridged.log()
        else:
            values = f(pad(a, (1, 0)))
        scaled = (values[1:] - values[0]) / (values[-1] - values[0])
        ax.semilogx(a, scaled, color=colour, label=label, lw=2.6 if f is newton_inverse else 1.3)
    ax.set(xlabel="eigenvalue a of Σ / tr Σ", ylabel="f(a), scaled to run from 0 to 1")
    ax.legend(loc="upper left", fontsize=7.5)


fig, (left, right) = plt.subplots(1, 2, figsize=(9.4, 3.5), sharex=True)
draw_functions(left)
for name, some in by_backbone.items():
    a = np.concatenate([facts[study]["eigenvalues"] for study in some])
    bins, each = np.logspace(-5, 0, 41), np.full(a.size, 1 / len(a))
    right.hist(a.ravel(), bins, weights=each, histtype="step", lw=1.5, label=literal(name))
right.axvline(2.25**-7, color=head_colour("isice"), linestyle=":", label="where 7 steps level off")
right.set(xlabel="eigenvalue a of Σ / tr Σ", ylabel="eigenvalues for each image")
left.set_title("What each head does to an eigenvalue")
right.set_title("Where the eigenvalues are")
right.legend()
save_figure(fig, f"{NAME}_functions", profile, figures_dir, note=f"d = {studies[0].dim}.")

# %% [markdown]
# That gives two tests. If iSICE works as a partial correlation, then coming nearer to the true
# inverse should help. If it works by flattening, then MaxExp, which inverts nothing, should give
# nearly the same vectors and the same accuracy.
#
# The number of Newton–Schulz steps sweeps the whole way. One step is nearly linear in $a$, so it is
# the plain covariance with its sign turned. Many steps invert all but the eigenvalues that are 0.
# A singular covariance has no inverse, so the sweep ends with the pseudo-inverse.

# %% jupyter={"source_hidden": true}
# Figure: from the plain covariance to the inverse
SWEEP = ["covariance", *(f"inverse {n}" for n in STEPS), "exact inverse"]
PLACES = [-1.5, *STEPS, 18]


def draw_sweep(ax):
    for index, (name, some) in enumerate(by_backbone.items()):
        found = pd.DataFrame(vars(difference(some, row, "iSICE")) for row in SWEEP)
        ax.plot(PLACES, found["mean"], "o-", color=f"C{index}", markersize=4, label=literal(name))
        ax.fill_between(PLACES, found.low, found.high, color=f"C{index}", alpha=0.15, linewidth=0)
    ax.axvline(7, color=head_colour("isice"), linestyle=":", label="iSICE's 7 steps")
    ax.set_yscale("symlog", linthresh=5, linscale=1.5)
    ticks = [t for t in (-50, -20, -10, -5, -2, 0, 2, 5, 10) if t >= ax.get_ylim()[0]]
    ax.set_yticks([t for t in ticks if t <= ax.get_ylim()[1]])
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_xticks(PLACES, ["Σ", *STEPS, "pseudo-\ninverse"])
    ax.set(xlabel="Newton–Schulz steps", ylabel="points against iSICE (log scale past 5)")
    ax.legend(loc="lower left", fontsize=7.5, frameon=True)


fig, ax = plt.subplots()
draw_sweep(ax)
ax.set_title("From the plain covariance to its inverse")
note = "The probe; means over the datasets, with 95% intervals."
save_figure(fig, f"{NAME}_truncation", profile, figures_dir, note=note)

# %%
question = "Is iSICE a partial correlation, or a flattening of the spectrum?"
narrow_pair = ("narrow partial correlations", "narrow iSICE")
contrasts = {f"{row} − iSICE": (row, "iSICE") for row in SWEEP}
contrasts |= {
    f"{row} − iSICE": (row, "iSICE")
    for row in ("MaxExp 150", "iSQRT-COV", "MPN-COV", "DeepCOV", "partial correlations")
}
contrasts[f"true inverse − iSICE, both at d = {NARROW}"] = ("narrow inverse", "narrow iSICE")
contrasts[f"true partial correlations − iSICE, both at d = {NARROW}"] = narrow_pair
compare(
    "truncation",
    "Functions of the eigenvalues, against iSICE.",
    contrasts,
    '"inverse N" has N Newton–Schulz steps, and "exact inverse" is the pseudo-inverse.',
    '"partial correlations" is iSICE\'s start, scaled to a unit diagonal.',
)
for sentence in [
    f"Once centred, iSICE's vectors have a cosine of {span(fact('likeness', 0), '.3f')} with "
    f"MaxExp's, and of {span(fact('likeness', 3), 'z.2f')} with the pseudo-inverse's.",
    f"Against iSICE, MaxExp is {in_words('MaxExp 150', 'iSICE')}.",
    f"iSICE's start is within 10% of the inverse along {span(fact('inverted'), '.0f')} of the "
    f"{studies[0].dim} eigenvectors.",
    f"With 12 Newton–Schulz steps in the place of 7 it is {in_words('inverse 12', 'iSICE')}.",
    f"At d = {NARROW} a true inverse exists. Against iSICE at that width it is "
    f"{in_words('narrow inverse', 'narrow iSICE')}.",
]:
    summary.say(question, sentence)

# %% [markdown]
# ## 3. Does the scale matter?
#
# A head's scale has two parts. One is common to all images. Under gradient steps it acts like a
# learning rate, so heads of different lengths can't be compared at one rate, and the probe removes
# it. The other differs from image to image. To see that part we leave out the probe's scaling to
# unit length, and try the three divisions that the authors' code has had. Division by
# $\operatorname{tr} \Sigma$ is the precision head.

# %%
question = "Does the normalisation matter?"
contrasts = {f"({name}) − (÷ tr Σ)": (name, "÷ tr Σ") for name in ("÷ √tr S", "÷ tr S")}
contrasts["unit length − (÷ √tr S)"] = ("inverse 7", "÷ √tr S")
compare("scale", "iSICE's start under each normalisation.", contrasts)
ratios = [rows["÷ √tr S"]["length"] / rows["÷ tr Σ"]["length"] for rows in results.values()]
summary.say(
    question,
    f"iSICE's normalisation makes the vectors {span(ratios, '.2g')} times as long as the precision "
    f"head's. With that common factor removed, it is {in_words('÷ √tr S', '÷ tr Σ')}.",
)

# %% [markdown]
# ## 4. Do the steps help, or does true sparsity?
#
# The published steps leave almost no zeros, so we also make some: by much larger steps, by cutting
# the smallest entries, and by solving SICE. Unlike a function of the eigenvalues, sparsity depends
# on what the channels are. Here they are principal directions, where the papers learn them.

# %%
question = "Do the steps help, or does true sparsity?"
contrasts = {
    "published steps − no steps": ("iSICE", "inverse 7"),
    "large steps (η = 20, λ = 0.1) − no steps": ("large steps", "inverse 7"),
    **{f"cut to {z:.0%} zeros − no steps": (f"{z:.0%} zeros", "inverse 7") for z in (0.5, 0.9, 1)},
    **{
        f"SICE at λ = {value} − iSICE, both at d = {NARROW}": (
            f"narrow SICE {value}",
            "narrow iSICE",
        )
        for value in (0.01, 0.1)
    },
}
compare("sparsity", "Steps and sparsity.", contrasts, "The cuts leave the diagonal as it is.")
changed = np.concatenate(
    [rows["iSICE"]["guesses"] != rows["inverse 7"]["guesses"] for rows in results.values()]
)
for sentence in [
    f"The published steps move the output by {span(fact('moved', 0), '.2%')}, leave "
    f"{span(fact('zeros', 0), '.1%')} of it zero, and change {changed.sum():,} of "
    f"{len(changed):,} predictions. They are {in_words('iSICE', 'inverse 7')}.",
    f"Large steps leave {span(fact('zeros', 1), '.0%')} zero, and against no steps they are "
    f"{in_words('large steps', 'inverse 7')}.",
    f"Cutting 90% of the entries is {in_words('90% zeros', 'inverse 7')}.",
    f"Converged SICE with λ = 0.1 leaves {span(fact('zeros', 3), '.0%')} zero at d = 32. Against "
    f"iSICE, both at d = {NARROW}, it is {in_words('narrow SICE 0.1', 'narrow iSICE')}.",
]:
    summary.say(question, sentence)

# %% [markdown]
# ## 5. Does anything beat iSICE at no more cost?
#
# The candidates are spdlib's heads that need fewer matrix products than iSICE. For each dataset we
# pick the one with the least held-out loss on the training images of the *other* datasets, with the
# same backbone. So a dataset never chooses the head that it judges. If there is only one dataset,
# its own training images choose.

# %%
CANDIDATES = {
    "iSQRT-COV": ("isqrt_cov", {}),
    **{f"MaxExp {p}": ("maxexp", {"power": p}) for p in (30, 150, 600)},
    **{f"inverse {n}": ("precision", {"iterations": n}) for n in STEPS if n <= 7},
}


def chosen(study):
    others = [s for s in studies if s.backbone == study.backbone and s is not study] or [study]
    return min(CANDIDATES, key=lambda row: sum(results[s][row]["held_out_loss"] for s in others))


def training_step(name, options):
    pooling = create_head(name, x.shape[1], dim=None, **options)
    return lambda: pooling(x).sum().backward()


question = "Does anything beat iSICE at no more cost?"
picks = {name: list(dict.fromkeys(map(chosen, some))) for name, some in by_backbone.items()}
listed = "; ".join(f"{' or '.join(rows)} on {name}" for name, rows in picks.items())
contrasts = {"chosen − iSICE": (chosen, "iSICE"), "chosen − iSQRT-COV": (chosen, "iSQRT-COV")}
compare("rival", "The head that other datasets chose.", contrasts, f"Chosen: {listed}.")

x = torch.randn(4, studies[0].dim, 196).relu().requires_grad_()
timed = {row: CANDIDATES[row] for rows in picks.values() for row in rows} | {"iSICE": ("isice", {})}
times = pd.Series(race({row: training_step(*h) for row, h in timed.items()}, x.device, seconds=0.5))
summary.say(question, f"Against iSICE, the chosen head is {in_words(chosen, 'iSICE')}.")
summary.say(
    question,
    f"The choices were {listed}. Forward and backward on this CPU, at 196 positions, they take "
    f"{span(times.drop('iSICE') / times['iSICE'], '.1f')} times iSICE's time.",
)

# %% [markdown]
# ## The results in one picture, and every score

# %% jupyter={"source_hidden": true}
# Figure: the overview
fig, (left, middle, right) = plt.subplots(1, 3, figsize=(11.5, 3.7), width_ratios=(1, 1.15, 1))
draw_functions(left)
draw_sweep(middle)
for index, (name, some) in enumerate(by_backbone.items()):
    found = pd.DataFrame(vars(gains[study]) for study in some)
    y = np.arange(len(some)) + 0.22 * (index - (len(by_backbone) - 1) / 2)
    right.hlines(y, found.low, found.high, color=f"C{index}")
    right.plot(found["mean"], y, "o", color=f"C{index}", markersize=4, label=literal(name))
labels = [literal(dataset_label(study.dataset)) for study in samples]
right.set_yticks(range(len(samples)), labels)
right.axvline(0, color="0.3", linewidth=0.8)
right.set(ylim=(len(samples) - 0.5, -0.5), xlabel="points against first order")
left.set_title("The heads as functions of an eigenvalue")
middle.set_title("From the covariance to its inverse")
right.set_title("iSICE against average pooling")
note = f"The probe on frozen backbones, d = {studies[0].dim}, with 95% intervals. On the right, "
note += "both sides get a transformer's class token. These are not the papers' "
save_figure(fig, f"{NAME}_overview", profile, figures_dir, note=note + "experiments.")

# %%
scores = {
    (name, dataset_label(study.dataset)): {
        row: f"{100 * hits(study, row).mean():.1f}" for row in results[study]
    }
    for name, some in by_backbone.items()
    for study in some
}
HOW = "Differences are in points of top-1 accuracy, over all the datasets unless one is named."
summary.save(f"{NAME}_summary", profile, figures_dir, [HOW, *NOTES])
save_table(
    pd.DataFrame(scores).rename_axis("Row"),
    f"{NAME}_overview",
    profile,
    figures_dir,
    caption="Top-1 accuracy (%) of every row.",
    notes=[f'The "narrow" rows have d = {NARROW}, and GAP has all the channels.', *NOTES],
    heads=["mpn_cov", "deepcov", "maxexp", "sice"],
)

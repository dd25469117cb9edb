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
# # The papers' other claims
#
# Each claim of the two papers, the experiment that tests it, and what came out. Every sentence
# about an outcome is written by the code from the numbers above it, so it changes with the profile
# and with the runs that have finished.
#
# **What `demo` and `quick` can and can't show.** They fit a head and a classifier on a frozen
# backbone, in closed form wherever nothing has to be learnt. That shows what a head computes,
# whether two heads compute nearly the same thing, and how they rank on fixed features. It can't
# confirm or refute a published ranking, because in the papers the backbone adapts to the head for
# 100 epochs. Only the `paper` profile tests those rankings.
#
# **Intervals.** Two heads answer on the same test images, so we take their difference image by
# image and give a 95% interval for its mean. It covers the choice of test images, and with one seed
# it leaves out the chance of training by gradient steps. It isn't widened for the number of
# comparisons: about one in twenty will exclude zero by luck. "Within the noise" doesn't mean equal.
#
# The runs below are this notebook's own. It also reads the experiments of notebooks 07 and 08.
# Notebook 09 tests the claims about time, and notebooks 12 and 13 ask what iSICE computes. Without
# running anything, you can read the [last results](../figures/gallery/14_claims_summary.md).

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

# %% tags=["experiment"]
from spdlib.grid import CONTROL, BestOf, Block, Experiment, Method, sweep

# These steps move the output by over 10%; the step size alone would move it by 2%.
LARGE_STEPS = {"step_size": 20.0, "sparsity": 0.1}
heads = ["gap", "isqrt_cov", "precision", CONTROL, "isice"]
if profile == "paper":  # On a frozen backbone, notebook 12 measures these two.
    heads += [Method("isice", **LARGE_STEPS), "sice"]
compared = Experiment(
    "findings",
    Block(["mit", "birds", "dtd"], ["resnet50"], heads),
    seeds=5 if profile == "paper" else 1,  # A probe of these heads has nothing random in it.
    core=profile != "paper",
)
# Notebook 13's comparison at full size. The outputs differ in length, so each has its own rate.
DIVISIONS = ["root_trace", "trace", "covariance"]
normalisations = Experiment(
    "normalisations",
    Block(["birds"], ["resnet50"], sweep("isice", normalise=DIVISIONS, iterations=[0, 5])),
    settings={"learning_rate": BestOf(4e-5, 1.2e-4, 3.6e-4)},
    seeds=3,
    core=False,
)

# %% jupyter={"source_hidden": true}
# Set-up, and the functions that pair runs and put their differences in words
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from IPython.display import display

from spdlib.grid import Grid
from spdlib.notebook.summary import points
from spdlib.report import (
    head_colour,
    head_label,
    literal,
    save_figure,
    save_table,
    use_style,
)
from spdlib.report.comparison import placeholder, save_comparison
from spdlib.report.intervals import paired_difference
from spdlib.report.names import backbone_label, dataset_label, options_label
from spdlib.report.results import (
    across_options,
    load_results,
    method_notes,
    read_published,
    setting_notes,
)
from spdlib.store import read_hits, read_predictions

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
findings = load_results(grid, compared)
published = read_published("accuracy")
say = summary.say


def pairs_of(results, method, baseline):
    """The finished runs of two queries, side by side where dataset, backbone and seed agree.

    Where a query has runs of several widths, the pair of equal widths is taken.
    """
    finished = results.dropna(subset="top1")
    keys = ["dataset", "backbone", "seed"]
    pairs = finished.query(method).merge(finished.query(baseline), on=keys, suffixes=("", "_base"))
    return pd.concat([pairs.query("dim == dim_base"), pairs]).drop_duplicates(keys)


def hits(cells):
    """Whether each run was right on each test image: (seeds, images)."""
    return np.stack([read_hits(cell.folder) for cell in cells])


def contrast(results, label, method, baseline):
    """`method` − `baseline`, both queries, on each dataset and backbone where both have run."""
    rows = []
    pairs = pairs_of(results, method, baseline)
    for (dataset, backbone), runs in pairs.groupby(["dataset", "backbone"], sort=False):
        difference = paired_difference(hits(runs.cell), hits(runs.cell_base))
        widths = dict.fromkeys(dim for dim in (runs.dim.iloc[0], runs.dim_base.iloc[0]) if dim)
        rows.append(
            {
                "label": label,
                "setting": f"{dataset_label(dataset)}, {backbone_label(backbone)}",
                "d": " against ".join(map(str, widths)),
                "head": runs["head"].iloc[0],
                "fit": "the probe" if runs.cell.iloc[0].config.fit == "probe" else "gradient steps",
                "seeds": len(runs),
                "points": points(difference),
                **{key: getattr(difference, key) for key in ("mean", "low", "high", "verdict")},
            }
        )
    return rows


def in_words(label, rows):
    """The mean of a contrast over its settings, and how many of them gave each verdict."""
    if not rows:
        return f"{label}: not run."
    table = pd.DataFrame(rows)
    verdicts = "; ".join(f"{word} in {n}" for word, n in table.verdict.value_counts().items())
    mean = f"{table['mean'].mean():+z.1f} points"
    label += f" at d = {' or '.join(table.d.unique())}, by {rows[0]['fit']}"
    if len(rows) == 1:
        return f"{label}: {mean} on {rows[0]['setting']} ({rows[0]['verdict']})."
    return f"{label}: {mean} on average over {len(rows)} settings ({verdicts})."


def compare(claim, name, results, contrasts):
    """Tabulate `contrasts` (label -> method, baseline), say what they show, and return them."""
    found = {label: contrast(results, label, *queries) for label, queries in contrasts.items()}
    columns = ["Difference", "Setting", "d", "Seeds", "Points (95% interval)", "Verdict"]
    cells = [
        [label, *(row[key] for key in ("setting", "d", "seeds", "points", "verdict"))]
        for label, rows in found.items()
        for row in rows
    ]
    cells += [[label, *[""] * 4, "not run"] for label, rows in found.items() if not rows]
    shown = pd.concat([results.query(query) for query in sum(contrasts.values(), ())])
    shown = shown.dropna(subset="top1")
    table = save_table(
        pd.DataFrame(cells, columns=columns),
        f"14_claims_{name}",
        profile,
        figures_dir,
        caption=f"Claim: {claim}. Differences in top-1 accuracy, paired by test image.",
        notes=setting_notes(grid, shown, name_classes=False) + method_notes(grid, shown),
    )
    display(table)
    for label, rows in found.items():
        say(claim, in_words(label, rows))
    return pd.DataFrame([row for rows in found.values() for row in rows])


def method(head, **options):
    """A query for the runs of one head."""
    return f"head == {head!r} and options == {options_label(options)!r}"


def slides_say(claim, head, baseline):
    scores = published.query("table == 'main'").pivot(
        index=["dataset", "backbone"], columns="head", values="value"
    )
    gains = (scores[head] - scores[baseline]).dropna()
    say(
        claim,
        f"Published: {head_label(head)} is above {head_label(baseline)} in {(gains > 0).sum()} of "
        f"{len(gains)} settings, by {gains.mean():+.1f} points on average.",
    )


# %% [markdown]
# ## 1. Is iSICE's gain from sparsity, or from normalising?
#
# The slides credit sparsity for iSICE's lead over the precision matrix. But iSICE changes two
# things: it takes steps towards a sparse matrix, and it rescales each image's matrix to
# $S/\sqrt{\operatorname{tr} S}$. With zero iterations it only rescales, so that run splits the
# gain in two. If sparsity helps, then more of it should show too: larger steps, or converged SICE.
#
# The probe scales every image's vector to unit length. That makes the precision matrix and iSICE
# with zero iterations the same vector, so under the probe normalising can't show an effect. Only
# gradient steps can tell those two apart.

# %%
save_comparison(grid, findings, "14_claims_accuracy", figures_dir, "The heads compared here.")

# %%
claim = "Sparsity improves on the precision matrix"
slides_say(claim, "isice", "precision")
NORMALISING, STEPS = "Normalising (0 iterations − Precision)", "The steps (iSICE − 0 iterations)"
large = options_label(LARGE_STEPS)
contrasts = {
    "Both (iSICE − Precision)": (method("isice"), method("precision")),
    NORMALISING: (method(CONTROL), method("precision")),
    STEPS: (method("isice"), method(CONTROL)),
}
if profile == "paper":
    contrasts[f"Large steps (iSICE at [{large}] − 0 iterations)"] = (
        method("isice", **LARGE_STEPS),
        method(CONTROL),
    )
    contrasts["Convergence (SICE − 0 iterations)"] = (method("sice"), method(CONTROL))
effects = compare(claim, "sparsity", findings, contrasts)

# %%
if effects.empty:
    fig = placeholder("No pair of runs has finished.")
else:
    labels, settings = list(effects.label.unique()), effects.groupby("setting", sort=False)
    size = (max(7.0, 3 + 2.1 * len(settings)), 2.6)
    fig, (axes,) = plt.subplots(1, len(settings), figsize=size, sharey=True, squeeze=False)
    for ax, (setting, rows) in zip(axes, settings, strict=True):
        y, colours = rows.label.map(labels.index), rows["head"].map(head_colour).tolist()
        ax.axvline(0, color="0.3", linewidth=0.8)
        ax.hlines(y, rows.low, rows.high, colors=colours)
        ax.scatter(rows["mean"], y, c=colours, zorder=3)
        ax.set(title=literal(setting), xlabel="Difference in top-1 (points)")
    axes[0].set_yticks(range(len(labels)), labels)
    axes[0].set_ylim(len(labels) - 0.5, -0.5)
fig.suptitle("From the precision matrix to iSICE: paired differences, with 95% intervals")
note = " ".join(setting_notes(grid, findings)[:2])
save_figure(fig, "14_claims_sparsity", profile, figures_dir, note=note)

# %% [markdown]
# Two models can reach one accuracy with different answers, so we also count the test images on
# which iSICE and its starting point disagree.

# %%
pairs = pairs_of(findings, method("isice"), method(CONTROL))
if len(pairs):
    ours, controls = (
        np.concatenate([read_predictions(cell.folder)["top_classes"][:, 0] for cell in cells])
        for cells in (pairs.cell, pairs.cell_base)
    )
    say(claim, f"The steps change {(ours != controls).sum():,} of {len(ours):,} predictions.")
if any(cell.config.fit == "probe" for cell in pairs.cell):
    say(claim, "The probe normalises every head's output, so it can't test that part of iSICE.")
elif len(effects) and {NORMALISING, STEPS} <= set(effects.label):
    moves = effects.pivot(index="setting", columns="label", values="mean")[[NORMALISING, STEPS]]
    moves = moves.dropna().abs()
    say(
        claim,
        f"Normalising moves the accuracy further than the steps do in "
        f"{(moves[NORMALISING] > moves[STEPS]).sum()} of {len(moves)} settings: by "
        f"{moves[NORMALISING].mean():.1f} points on average, against {moves[STEPS].mean():.1f}.",
    )

# %% [markdown]
# ## 2. Do the steps help under each normalisation?
#
# The authors' code has ended with three different divisions. `TABLES=normalisations` trains iSICE
# and its control under each of them, which takes 36 runs.

# %%
divided = load_results(grid, normalisations)
steps = {
    f"The steps, with normalise={name}": tuple(
        method("isice", normalise=name, iterations=count) for count in (5, 0)
    )
    for name in DIVISIONS
}
if profile == "paper" or divided.top1.notna().any():
    compare("The steps help under each normalisation", "normalisations", divided, steps)

# %% [markdown]
# ## 3. Does partial correlation beat pairwise correlation?
#
# The paper's main claim, with iSQRT-COV standing for pairwise correlation. The last row asks
# whether second-order pooling pays at all. The main table's runs are counted too.

# %%
claim = "Partial correlation beats pairwise correlation"
slides_say(claim, "isice", "isqrt_cov")
slides_say(claim, "precision", "isqrt_cov")
both = pd.concat([findings, load_results(grid, "main")])
both = both.drop_duplicates(["dataset", "backbone", "head", "options", "seed"])
against_covariance = {
    f"{head_label(head)} − iSQRT-COV": (method(head), method("isqrt_cov"))
    for head in ("isice", CONTROL, "precision")
}
against_average = {"iSQRT-COV − GAP": (method("isqrt_cov"), method("gap"))}
_ = compare(claim, "correlation", both, against_covariance | against_average)

# %% [markdown]
# ## 4. Is iSICE robust to λ?
#
# Notebook 08 has the table. Read it with notebook 04: a score that ignores λ is robustness only if
# λ changes the output.

# %%
claim = "iSICE is robust to its sparsity constant"
printed = read_published("accuracy_summaries").query("statistic == 'std over sparsities'").value
say(claim, f"Published: the std across λ is {printed.min():.2f} to {printed.max():.2f} points.")
spreads = across_options(load_results(grid, "sparsity").query("head == 'isice'")).dropna(
    subset="std"
)
for row in spreads.itertuples():
    seeds = "" if pd.isna(row.seed_std) else f", and {row.seed_std:.2f} over seeds"
    setting = f"{dataset_label(row.dataset)}, {backbone_label(row.backbone)}"
    say(claim, f"{setting}: the std is {row.std:.2f} points across λ{seeds}.")
if spreads.empty:
    say(claim, "Our sweep over λ: not run.")

# %% [markdown]
# ## 5. Do larger matrices and modulators help?
#
# Both papers want larger matrices: it is the reason for ReDro.

# %%
doubled = {
    f"{head_label(head)}, twice the width": tuple(
        f"head == {head!r} and paper_dim == {width}" for width in (512, 256)
    )
    for head in ("isqrt_cov", "precision", CONTROL, "isice")
}
_ = compare("A larger matrix is more accurate", "size", load_results(grid, "matrix_size"), doubled)

# %%
modulated = {"Modulated − plain iSICE": (method("isice", modulate="both"), method("isice"))}
_ = compare("Modulators improve iSICE", "modulators", load_results(grid, "modulators"), modulated)

# %% [markdown]
# ## 6. Does ReDro improve the accuracy?
#
# Its abstract says that ReDro, like dropout, improves recognition. It is meant for large matrices,
# so we take the largest width that has run, which the column d states. Each row has its own
# learning rate under `demo` and `quick`. Notebook 07 has the scores themselves.

# %%
dropped = {
    f"{head_label(head)}, k = {k} − k = 1": (method(head, redro=k), method(head, redro=1))
    for head in ("deepcov", "mpn_cov")
    for k in (4, 8)
}
widest = load_results(grid, "redro")
widest = widest[widest.dim == widest.dropna(subset="top1").dim.max()]
_ = compare("ReDro improves the accuracy", "redro", widest, dropped)

# %%
notes = setting_notes(grid, pd.concat([findings, widest]), name_classes=False)
if not findings.comparable.all() or findings.empty:
    notes.append(
        "These runs are not the papers' experiments: they neither confirm nor refute them."
    )
summary.save("14_claims_summary", profile, figures_dir, notes + method_notes(grid, findings))

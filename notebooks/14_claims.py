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
import torch
from IPython.display import display

from spdlib import create_head
from spdlib.grid import Grid
from spdlib.model import Model
from spdlib.notebook.study import Study, best_rate, by_key
from spdlib.notebook.summary import points
from spdlib.report import head_colour, head_label, literal, save_figure, save_table, use_style
from spdlib.report.comparison import placeholder, save_comparison
from spdlib.report.intervals import accuracy_interval, paired_difference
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
        notes=setting_notes(grid, shown) + method_notes(grid, shown),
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
    say(
        claim,
        "The probe normalises every head's output, so it can't test that part of iSICE. "
        "Notebook 13 does.",
    )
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
# The paper's main claim, with iSQRT-COV standing for pairwise correlation. The main table's runs
# are counted too. Notebook 12 asks whether second order beats the best first order at all.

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
_ = compare(claim, "correlation", both, against_covariance)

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
# Both papers want larger matrices: it is the reason for ReDro. A covariance of n positions has a
# rank below n, so `quick` compares two widths that are both below n.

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
# so under `paper` we take the largest width of notebook 07 that has run.

# %%
if profile == "paper":
    dropped = {
        f"{head_label(head)}, k = {k} − k = 1": (method(head, redro=k), method(head, redro=1))
        for head in ("deepcov", "mpn_cov")
        for k in (4, 8)
    }
    widest = load_results(grid, "redro")
    widest = widest[widest.dim == widest.dropna(subset="top1").dim.max()]
    compare("ReDro improves the accuracy", "redro", widest, dropped)

notes = setting_notes(grid, findings)
if not findings.comparable.all() or findings.empty:
    notes.append("These are not the papers' experiments: they neither confirm nor refute them.")
summary.save("14_claims_summary", profile, figures_dir, notes + method_notes(grid, findings))

# %% [markdown]
# ## 7. ReDro on frozen features, trained to convergence
#
# With k groups, a classifier's weight between two channels sees data in about one step of k. So
# ReDro needs more steps, and a short run would make it look worse than it is. Here a reduction
# layer and a classifier learn through MPN-COV on ResNet-18's frozen features, with 8 groups and
# with none. There are 128 channels and 144 positions, so the matrix has full rank.
#
# The paper's rule for evaluation is not known, so we score each trained model under four: the
# **full** matrix; **fixed** groups; the mean over **four masks** of random groups; and the full
# matrix **scaled**, with its entries off the diagonal multiplied by their chance of being kept, as
# in dropout. A held-out fifth of the training images chooses the rate and the rule.
#
# This runs on the CPU, since a GPU decomposes large matrices one at a time. It takes ten minutes of
# one core for 500 training images, so `quick` runs it only on the first dataset that `DATASETS`
# names. The [last results](../figures/gallery/14_claims_redro_summary.md) come from
# `make quick NOTEBOOKS=notebooks/14_claims.py FOLDERS=cars20 DATASETS=cars20`.

# %%
HEAD, K, RULES = "mpn_cov", 8, ["full", "fixed", "four masks", "scaled"]
study, seeds, scored = None, max(3, grid.profile.seeds), [3, 6, 12, 24, 36, 48]
if profile == "demo":
    study, seeds, scored = Study(grid, "demo", grid.profile.backbones[0], None), 1, [1]
elif profile == "quick" and (named := overrides.get("only", {}).get("datasets")):
    study = Study(grid, named[0], grid.profile.backbones[0], 384)


class UnderRule(torch.nn.Module):
    """A trained model, evaluated by one of the rules."""

    def __init__(self, model, rule):
        super().__init__()
        self.model, self.rule = model, rule

    def forward(self, x):
        pooling = self.model.head.pooling
        if self.rule == "four masks":
            pooling.train()  # It draws new groups for each call. Batch norm is no part of it.
            return sum(self.model(x) for _ in range(4)) / 4
        pooling.redro_eval = self.rule
        return self.model(x)


def learn(study, head, k, rate, seed, scored):
    """Train one model. Its scores have the shape (scored epochs, rules, ...)."""
    features, (train, held_out) = study.features(), study.hold_out(seed)
    torch.manual_seed(seed)
    pooling = create_head(head, features.shape[1], study.dim // 2, redro=k)
    model = Model(torch.nn.Identity(), pooling, study.classes)
    ruled = [UnderRule(model, rule) for rule in (RULES if k > 1 else ["full"])]
    recipe = {"freeze_backbone": True, "learning_rate": rate, "epochs": scored[-1], "seed": seed}
    return by_key(
        progress | by_key(study.judge(each, features, held_out) for each in ruled)
        for progress in study.descend(model, features, train, **recipe)
        if progress["epoch"] in scored
    )


def at_best_rate(k):
    """Every seed's run at the chosen rate, and the rule with the least held-out loss over them."""

    def run(rate, seed=0):
        return study.stored(learn, HEAD, k, rate, seed, scored)

    rate, tried = 3e-3, [3e-3]
    if profile != "demo":
        rate, tried = best_rate(lambda rate: run(rate)["held_out_loss"][-1].min(), rate)
    runs = by_key(run(rate, seed) for seed in range(seeds))
    rule = runs["held_out_loss"][:, -1].mean(0).argmin()
    return runs | {"rate": rate, "tried": tried, "rule": rule}


learnt = {k: at_best_rate(k) for k in (1, K) if study}


# %% jupyter={"source_hidden": true}
# The learning curves, the tables and the sentences
def right(k, scoring=-1, rule=None):
    """Whether each seed was right on each test image: (seeds, images)."""
    return study.hits(learnt[k]["guesses"][:, scoring, learnt[k]["rule"] if rule is None else rule])


def against_none(scoring=-1, rule=None):
    pair = right(K, scoring, rule), right(1, scoring)
    return paired_difference(*pair, groups=study.groups["test"])


def show_curves(notes):
    fig, axes = plt.subplots(1, 2, figsize=(8.4, 3.4), sharey=True)
    table, name = {}, "14_claims_redro_learning"
    for (k, runs), colour in zip(learnt.items(), ("C0", "C1"), strict=True):
        label = "No ReDro" if k == 1 else f"k = {k}"
        seconds, loss = runs["seconds"].mean(0), runs["train_loss"].mean(0)
        curve = pd.DataFrame(
            vars(accuracy_interval(right(k, scoring), groups=study.groups["test"]))
            for scoring in range(len(scored))
        )
        for ax, x in zip(axes, (scored, seconds), strict=True):
            ax.plot(x, curve["mean"], "o-", color=colour, markersize=3, label=label)
            ax.fill_between(x, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
        table[label, "loss"] = map("{:.3f}".format, loss)
        table[label, "seconds"] = map("{:.0f}".format, seconds)
        table[label, "top-1"] = map("{:.1f}".format, curve["mean"])
    table["Difference", ""] = [points(against_none(scoring)) for scoring in range(len(scored))]
    axes[0].set(xlabel="epochs", ylabel="top-1 accuracy (%)")
    axes[1].set(xlabel="CPU seconds of training")
    axes[1].legend(loc="lower right")
    fig.suptitle(f"{head_label(HEAD)} with and without ReDro")
    save_figure(fig, name, profile, figures_dir, note=" ".join(["95% intervals.", *notes]))
    table = pd.DataFrame({("Epoch", ""): scored} | {key: list(row) for key, row in table.items()})
    caption = "The training loss, its CPU seconds, and top-1 accuracy (%) under the chosen rule."
    display(save_table(table, name, profile, figures_dir, caption=caption, notes=notes))


def show_rules(notes):
    table = pd.DataFrame(
        {
            "Rule": f"{name} (chosen)" if rule == learnt[K]["rule"] else name,
            "Held-out loss": f"{learnt[K]['held_out_loss'][:, -1, rule].mean():.3f}",
            "Held-out top-1": f"{learnt[K]['held_out_top1'][:, -1, rule].mean():.1f}",
            "Test top-1": f"{100 * right(K, rule=rule).mean():.1f}",
            "Against no ReDro": points(against_none(rule=rule)),
        }
        for rule, name in enumerate(RULES)
    )
    words = {"caption": f"ReDro with {K} groups, under each rule for evaluation.", "notes": notes}
    display(save_table(table, "14_claims_redro_rules", profile, figures_dir, **words))


if study:
    rates = "; ".join(
        f"for k = {k}, {runs['rate']:g} of {', '.join(f'{rate:g}' for rate in runs['tried'])}"
        for k, runs in learnt.items()
    )
    notes = [
        f"{head_label(HEAD)} on a frozen {backbone_label(study.backbone.partition('.')[0])} at "
        f"{study.image_size} pixels, d = {study.dim // 2}. Seeds: {seeds}. This is not the paper's "
        "experiment.",
        f"A held-out fifth of the training images chose the rule, and these rates: {rates}.",
        study.describe(),
    ]
    show_curves(notes)
    show_rules(notes)
    share = learnt[K]["seconds"][:, -1].sum() / learnt[1]["seconds"][:, -1].sum()
    redro_summary = Summary()
    for sentence in [
        f"With {K} groups against none, {head_label(HEAD)} is {points(against_none(0))} points "
        f"after epoch {scored[0]}.",
        f"After epoch {scored[-1]}, at a training loss of "
        f"{learnt[K]['train_loss'][:, -1].mean():.3f}, it is {points(against_none())} points, "
        f"which is {against_none().verdict}.",
        f"An epoch with ReDro takes {share:.0%} of the time of one without.",
        f'Held-out images chose to evaluate by the rule "{RULES[learnt[K]["rule"]]}". With the '
        f"full matrix the difference is {points(against_none(rule=0))} points.",
    ]:
        redro_summary.say("Does ReDro improve the accuracy?", sentence)
    redro_summary.save("14_claims_redro_summary", profile, figures_dir, notes)

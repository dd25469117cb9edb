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
# # Did the papers reproduce?
#
# A verdict on each published accuracy and on each claim about accuracy. The rules are fixed here,
# before any run. The notebook declares no runs: it reads those of notebooks 07 and 08.
#
# - A **cell** is reproduced if our mean over seeds lies within `margin` points of the published
#   number, on either side.
# - A **claim** is a mean gain over datasets and backbones. It is reproduced if ours is positive
#   too, and at most `claim_margin` points below the published one. It waits for all its runs.
#   If `DATASETS` or `BACKBONES` narrowed the grid, both gains are over the settings that are left.
# - Only a run that repeats the experiment is judged: the whole dataset, the same backbone and
#   width, and the published recipe. Under `demo` and `quick` none does. Nor does a run that splits
#   its batches with `accumulation_steps`, since batch norm then sees fewer images, or a VGG or Swin
#   from scratch: there the authors' VGG keeps its hidden layers, and their Swin is pretrained.
# - The authors' code has ended iSICE with three different divisions. The one that is judged is the
#   one that did best on held-out training images of Birds, and the verdict names it.
#
# The papers give one number per cell and no spread, so the margins are our choice. One point is
# about the standard error of an accuracy on MIT's 1,340 test images. A claim averages over several
# settings, so its margin is half of that.
#
# Each verdict is given **our way**, after the last epoch, and **the authors' way**, at the epoch
# that does best on the test images. Their script also averages that epoch's logits over each image
# and its mirror. We don't know which of their two scores they published, so both are here.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md
margin = 1.0
claim_margin = 0.5

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %% [markdown]
# ## The rules, in code
#
# `results` are frames from `load_results`, and `score` is one of their columns.

# %% tags=["rules"]
from collections import namedtuple

import pandas as pd

from spdlib.report.results import METHOD

REPRODUCED, NOT_REPRODUCED = "reproduced", "not reproduced"
NOT_RUN, STAND_IN = "not run", "not the papers' experiment"
SETTING = ["dataset", "backbone"]


#: A claim's published and measured gain, and on how many of its settings it was measured.
Judgement = namedtuple("Judgement", "published ours finished settings verdict")


def judge_cells(results, score, published, margin):
    """A row for each cell with a number in the column `published`, with `ours` and a `verdict`.

    A cell is reproduced if the mean of its finished seeds is within `margin` of that number. One
    that is too high is not: that points to another experiment, or to a leak.
    """
    cells = results.dropna(subset=published).groupby(["dataset", *METHOD], sort=False)
    table = cells.agg(
        published=(published, "first"),
        ours=(score, "mean"),
        seeds=(score, "count"),
        quoted=("quoted", "any"),
        comparable=("comparable", "all"),
    )

    def verdict(ours, theirs, comparable):
        if pd.isna(ours) or not comparable:
            return NOT_RUN if pd.isna(ours) else STAND_IN
        if round(abs(ours - theirs), 6) <= margin:
            return REPRODUCED
        return f"{NOT_REPRODUCED}: {'higher' if ours > theirs else 'lower'}"

    return table.assign(verdict=[*map(verdict, table.ours, table.published, table.comparable)])


def judge_claim(method, baseline, score, margin, no_loss=False):
    """Whether `method` gains over `baseline` what was published, on average over their settings.

    The claim is reproduced if our gain falls short of the published one by at most `margin`, and
    is positive where that is. With `no_loss` the claim is a gain of 0, and needs no published
    numbers. There is no verdict until every setting has run, since the first to finish are no fair
    sample.
    """
    ours, theirs = (
        rows.groupby(SETTING).agg(
            score=(score, "mean"),
            published=("paper_top1", "mean"),
            comparable=("comparable", "all"),
        )
        for rows in (method, baseline)
    )
    ours, theirs = ours.align(theirs, join="inner", axis=0)
    gains, printed = ours.score - theirs.score, (ours.published - theirs.published).dropna()
    if len(printed) and not no_loss:
        # A setting with no published number must not dilute those that have one.
        gains = gains[printed.index]
    published, gain = printed.mean(), gains.mean()
    expected = 0.0 if no_loss else round(published, 6)
    if gains.count() == 0:
        verdict = NOT_RUN
    elif pd.isna(expected) or not (ours.comparable & theirs.comparable)[gains.index].all():
        verdict = STAND_IN
    elif gains.isna().any():
        verdict = "unfinished"
    elif round(expected - gain, 6) <= margin and (round(gain, 6) > 0 or expected <= 0):
        verdict = REPRODUCED
    else:
        verdict = NOT_REPRODUCED
    return Judgement(published, gain, int(gains.count()), len(gains), verdict)


# %%
from spdlib.grid import Grid
from spdlib.report import load_results, save_table
from spdlib.report.comparison import number
from spdlib.report.names import backbone_label, dataset_label
from spdlib.report.results import setting_notes

grid = Grid(profile, data_root, runs_dir, **overrides)
WAYS = {"Last epoch": "", "Best on test": "_best_on_test", "Best, mirrored": "_best_on_test_flip"}


def with_every_score(table):
    """A table's results. A probe has no epochs, so it has the same score in every way."""
    results = load_results(grid, table)
    stored = [cell.result() for cell in results.cell]
    for top in ("top1", "top5"):
        for way in WAYS.values():
            scores = [run.get(top + way if run.get("history") else top) for run in stored]
            results[top + way] = pd.Series(scores, dtype=float)
    return results


TABLES = ["main", "matrix_size", "imagenet100", "sparsity", "redro"]
results = {table: with_every_score(table) for table in TABLES}
finished = pd.concat(results.values()).dropna(subset="top1")
notes = setting_notes(grid, finished) if len(finished) else []
# Which iSICE is judged, and which finished runs are not.
scope = [grid.normalisation()[1]]
departures = finished.cell.map(lambda cell: cell.departure).value_counts().drop("", errors="ignore")
if profile == "paper":
    scope += [f"{count} cells get no verdict, because {why}." for why, count in departures.items()]
notes += scope

# %% [markdown]
# ## The claims
#
# The first three are taken on the four datasets and two backbones of the default tier, or on
# whatever stands in for them. ReDro's supplement has no accuracies, so there the claim is only
# that grouping loses no more than the margin. Notebook 09 has the claims about time, and notebook
# 14 gives the differences with their intervals.

# %%
CORE = (
    "paper_dataset in ['mit', 'aircraft', 'birds', 'cars'] "
    "and paper_backbone in ['vgg16_bn', 'resnet50']"
)
ISICE, ISQRT, PRECISION = "head == 'isice'", "head == 'isqrt_cov'", "head == 'precision'"
REDRO = "paper_dataset == 'birds' and paper_backbone == 'resnet50'"
main, wide, redro = results["main"], results["matrix_size"], results["redro"].query(REDRO)
# Each claim has its results, and the queries of its method and of its baseline.
CLAIMS = {
    "iSICE beats iSQRT-COV": (main.query(CORE), ISICE, ISQRT),
    "iSICE beats the precision matrix": (main.query(CORE), ISICE, PRECISION),
    "The precision matrix beats iSQRT-COV": (main.query(CORE), PRECISION, ISQRT),
    "iSICE beats iSQRT-COV in the rest of the main table": (
        main.query(f"not ({CORE})"),
        ISICE,
        ISQRT,
    ),
    "iSICE beats iSQRT-COV at d = 512": (wide.query("paper_dim == 512"), ISICE, ISQRT),
    "iSICE gains from d = 512": (wide.query(ISICE), "paper_dim == 512", "paper_dim == 256"),
    "iSICE beats GAP on ImageNet100": (results["imagenet100"], ISICE, "head == 'gap'"),
}
for (head, dim), runs in redro.groupby(["label", "paper_dim"], sort=False):
    k = runs.cell.map(lambda cell: cell.options["redro"])
    for groups in sorted(set(k) - {1}):
        claim = f"ReDro with k = {groups} keeps the accuracy of {head} at d = {dim}"
        CLAIMS[claim] = (runs.assign(k=k), f"k == {groups}", "k == 1")

rows = []
for claim, (runs, method, baseline) in CLAIMS.items():
    row = {"Claim": claim}
    for way, suffix in WAYS.items():
        pair = runs.query(method), runs.query(baseline)
        found = judge_claim(*pair, f"top1{suffix}", claim_margin, no_loss=claim.startswith("ReDro"))
        row.setdefault("Settings", f"{found.finished} of {found.settings}")
        row["Published"] = number(found.published, "+.2f", "–")
        row[way] = found.verdict + f" ({found.ours:+.2f})" * (
            found.verdict not in (NOT_RUN, STAND_IN)
        )
    rows.append(row)
claims = pd.DataFrame(rows)
caption = f"The claims: mean gains in points of top-1 accuracy, with a margin of {claim_margin:g}."
save_table(claims, "15_verdict_claims", profile, figures_dir, caption=caption, notes=notes)

# %% [markdown]
# ## The cells
#
# A number that the authors quoted from another paper came from another recipe, so missing it says
# less. Cells that have not run, or that only stand in for the papers', have no row here.

# %%
rows, verdicts = [], []
for table, runs in results.items():
    for top in ("top1", "top5"):
        judged = {
            way: judge_cells(runs, top + suffix, f"paper_{top}", margin).reset_index()
            for way, suffix in WAYS.items()
        }
        verdicts.append(pd.DataFrame({way: cells.verdict for way, cells in judged.items()}))
        for cell in judged["Last epoch"].query("seeds > 0 and comparable").itertuples():
            row = {
                "Table": table + " (top-5)" * (top == "top5"),
                "Dataset": dataset_label(cell.dataset),
                "Backbone": backbone_label(cell.backbone),
                "Head": f"{cell.label} {cell.options}".strip(),
                "d": cell.dim or "–",
                "Seeds": cell.seeds,
                "Published": f"{cell.published:g}" + " (quoted)" * cell.quoted,
            }
            for way, cells in judged.items():
                row[way] = f"{cells.verdict[cell.Index]} ({cells.ours[cell.Index]:.1f})"
            rows.append(row)
verdicts = pd.concat(verdicts)
caption = f"Accuracy (%) against each published cell, with a margin of {margin:g}."
save_table(
    pd.DataFrame(rows), "15_verdict_cells", profile, figures_dir, caption=caption, notes=notes
)

# %% [markdown]
# ## In short
#
# make prints this when it ends.

# %% tags=["terminal"]
if finished.empty:
    print("Verdict: none of the runs has finished.")
elif not finished.comparable.any():
    print("Verdict: these runs are not the papers' experiments, so they neither confirm nor refute")
    print("them. That takes the whole datasets, the papers' backbones and the published recipe.")
else:
    print(f"Verdict on {len(verdicts)} published cells, with a margin of {margin:g}:")
    print(verdicts.apply(pd.Series.value_counts).fillna(0).astype(int).to_string())
    print(f"\nVerdict on the claims, with our gain in points and a margin of {claim_margin:g}:")
    print(claims[claims["Last epoch"] != NOT_RUN].to_string(index=False))
if profile == "paper":
    print(*scope, sep="\n")

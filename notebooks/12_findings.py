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
# # Findings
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

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %% tags=["experiment"]
from spdlib.grid import CONTROL, Block, Experiment, Method

# These steps move the output by over 10%; the step size alone would move it by 2%.
LARGE_STEPS = {"step_size": 20.0, "sparsity": 0.1}
heads = ["gap", "isqrt_cov", "precision", CONTROL, "isice", Method("isice", **LARGE_STEPS), "sice"]
if profile == "quick":  # It runs SICE at this width, so the control must too.
    heads.append(Method(CONTROL, dim=128))
compared = Experiment(
    "findings",
    Block(["mit", "birds", "dtd"], ["resnet50"], heads),
    seeds=5 if profile == "paper" else 1,  # A probe of these heads has nothing random in it.
    core=profile != "paper",
)

# %% jupyter={"source_hidden": true}
# Set-up, and the functions that pair runs and put their differences in words
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from IPython.display import Markdown, display

from spdlib import create_head, load_model, reference
from spdlib.backbone import by_source, create_backbone
from spdlib.benchmark.clock import race
from spdlib.datasets import load_dataset
from spdlib.datasets.images import open_image
from spdlib.datasets.transforms import make_view
from spdlib.grid import Grid
from spdlib.joined import JoinedHead
from spdlib.notebook.teaching import as_batch
from spdlib.report import (
    head_colour,
    head_label,
    literal,
    save_figure,
    save_table,
    use_style,
)
from spdlib.report.comparison import number, placeholder, save_comparison
from spdlib.report.intervals import paired_difference
from spdlib.report.names import backbone_label, dataset_label, options_label
from spdlib.report.results import (
    across_options,
    load_results,
    method_notes,
    read_published,
    setting_notes,
)
from spdlib.report.tables import markdown_text
from spdlib.store import read_hits, read_predictions

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
findings = load_results(grid, compared)
published = read_published("accuracy")
outcomes = []


def say(claim, sentence):
    """Show an outcome, and keep it for the summary."""
    outcomes.append((claim, sentence))
    display(Markdown(f"> {markdown_text(sentence)}"))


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
    columns = ["Difference", "Setting", "d", "Seeds", "Points", "95% from", "to", "Verdict"]
    cells = [
        [label, row["setting"], row["d"], row["seeds"]]
        + [number(row[key], "+.2f") for key in ("mean", "low", "high")]
        + [row["verdict"]]
        for label, rows in found.items()
        for row in rows
    ]
    cells += [[label, *[""] * 6, "not run"] for label, rows in found.items() if not rows]
    shown = pd.concat([results.query(query) for query in sum(contrasts.values(), ())])
    table = save_table(
        pd.DataFrame(cells, columns=columns),
        f"12_findings_{name}",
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
save_comparison(grid, findings, "12_findings_accuracy", figures_dir, "The heads compared here.")

# %%
claim = "Sparsity improves on the precision matrix"
slides_say(claim, "isice", "precision")
NORMALISING, STEPS = "Normalising (0 iterations − Precision)", "The steps (iSICE − 0 iterations)"
large = options_label(LARGE_STEPS)
effects = compare(
    claim,
    "sparsity",
    findings,
    {
        "Both (iSICE − Precision)": (method("isice"), method("precision")),
        NORMALISING: (method(CONTROL), method("precision")),
        STEPS: (method("isice"), method(CONTROL)),
        f"Large steps (iSICE at [{large}] − 0 iterations)": (
            method("isice", **LARGE_STEPS),
            method(CONTROL),
        ),
        "Convergence (SICE − 0 iterations)": (method("sice"), method(CONTROL)),
    },
)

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
note = " ".join(setting_notes(grid, findings, name_classes=False))
save_figure(fig, "12_findings_sparsity", profile, figures_dir, note=note)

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
# ## 2. Does iSICE solve the SICE problem?
#
# This needs no training. We pass four test images through the runs' backbone at the papers'
# 448 pixels, reduce them to the papers' 256 channels with a newly initialised layer, and apply the
# literal formulas in float64. If an iSICE model is at hand, its fitted features are measured too.

# %%
found = [cell for cell in findings.query(method("isice")).cell if cell.data is not None]
trained = next((cell for cell in found if cell.done and any(cell.folder.glob("head.*"))), None)
example = trained or next(iter(found), None)
data = example.data if example else load_dataset("demo")
backbone_name = example.backbone if example else "resnet18"
pretrained = grid.profile.settings.get("pretrained", True)


@torch.no_grad()
def features_of(backbone, reduction, size):
    """(4, d, h, w), of evenly spaced test images."""
    paths = [data.root / data.test.paths[i * len(data.test) // 4] for i in range(4)]
    view = make_view(data.name, size)
    images = torch.cat([as_batch(view(open_image(path)), backbone) for path in paths])
    return reduction(by_source(backbone(images))["last"]).double()


def reduction_of(head):
    """The layers before the pooling. A probe has a projection where others have a learnt layer."""
    if not isinstance(head, JoinedHead):
        return head.reduction
    last = head.branches["last"]
    return torch.nn.Sequential(last.projection, last.head.reduction)


torch.manual_seed(0)
backbone = create_backbone(backbone_name, pretrained, image_size=448).eval()
untrained = features_of(backbone, create_head("isice", backbone.out_channels).reduction, 448)
features = {"untrained": untrained}
if trained:
    model = load_model(trained.folder)
    size = trained.config.recipe.image_size
    features["fitted"] = features_of(model.backbone, reduction_of(model.head), size)

# %% [markdown]
# For each output we measure its distance from iSICE's starting point, its share of exact zeros, and
# its distance from the optimum of the problem that iSICE states (Σ at trace 1, λ = 0.01).
#
# That optimum needs no solver when λ is at least every $|\Sigma_{ij}|$ off the diagonal. The
# diagonal matrix $S_{ii} = 1/(\Sigma_{ii} + \lambda)$ then meets the optimality condition
# $|S^{-1} - \Sigma|_{ij} \le \lambda$, and it holds no correlation at all. The last column covers
# the images for which this is so. It is also why our `sice` head scales Σ up by d: it solves
# another problem, and has no entry there.

# %%
SPARSITY = 0.01
SETTINGS = {
    "0 iterations": {"iterations": 0},
    "published": {},
    "λ = 0.00001": {"sparsity": 1e-5},
    "λ = 1": {"sparsity": 1.0},
    large: LARGE_STEPS,
}


def distance(a, b):
    """‖a − b‖/‖b‖ in percent, averaged over the images; NaN if there are none."""
    return 100 * ((a - b).norm(dim=1) / b.norm(dim=1)).mean().item()


claim = "iSICE estimates a sparse inverse covariance"
rows, sentences = [], []
for kind, maps in features.items():
    x = maps.flatten(2)
    d, n = x.shape[1:]
    sigma = reference.covariance(x)
    sigma = sigma / reference.trace(sigma)
    is_diagonal = sigma.triu(1).abs().amax((1, 2)) <= SPARSITY
    optimum = torch.diag_embed(1 / (sigma.diagonal(dim1=1, dim2=2) + SPARSITY))
    optimum = reference.upper_triangle(optimum / reference.trace(optimum).sqrt())[is_diagonal]

    outputs = {name: reference.isice(x, **options) for name, options in SETTINGS.items()}
    outputs["converged SICE"] = create_head("sice", d, dim=None)(maps)
    start = outputs["0 iterations"]
    # The control really is the precision matrix times one number for each image.
    assert torch.cosine_similarity(start, reference.precision(x)).min() > 1 - 1e-9
    measured = {}
    for name, output in outputs.items():
        same_problem = name in SETTINGS and "sparsity" not in SETTINGS[name]
        measured[name] = {
            "From the start (%)": distance(output, start),
            "Zeros (%)": 100 * (output == 0).double().mean().item(),
            "From the optimum (%)": distance(output[is_diagonal], optimum)
            if same_problem
            else None,
        }
        rows.append({"Features": f"{kind}, {d} × {n}", "Output": name} | measured[name])
    moved, zeros, remaining = measured["published"].values()
    sentences.append(
        f"On the {kind} features (d = {d}) the published steps move the output by {moved:.2g}% and "
        f"leave {zeros:.2g}% of it zero; converged SICE leaves "
        f"{measured['converged SICE']['Zeros (%)']:.0f}%. The optimum of iSICE's problem is "
        f"diagonal for {is_diagonal.sum()} of {len(x)} images"
        + (f", and iSICE ends {remaining:.0f}% away from it." if is_diagonal.any() else ".")
    )

source = f"four test images of {dataset_label(example.dataset if example else data.name)} through "
source += backbone_label(backbone_name.partition(".")[0]) + ("" if pretrained else ", untrained")
display(
    save_table(
        pd.DataFrame(rows).round(2),
        "12_findings_outputs",
        profile,
        figures_dir,
        caption=f"What iSICE's steps do to its output: means over {source}.",
        notes=[
            "Distances are relative, between upper triangles of S/√(tr S).",
            "A channel that is zero at every position gives zeros even at the start.",
        ],
        heads=["isice", "sice"],
    )
)
for sentence in sentences:
    say(claim, sentence)

# %% [markdown]
# The starting point is itself not an inverse. Seven Newton–Schulz steps can't exceed
# $2.25^7 \approx 292$, however small an eigenvalue of $\Sigma/\operatorname{tr}\Sigma$ is.

# %%
sigma = reference.covariance(untrained.flatten(2))
sigma = sigma / reference.trace(sigma)
# A true inverse would make all of these 1.
products = torch.linalg.eigvalsh(reference.truncated_inverse(sigma) @ sigma)
say(
    claim,
    f"At d = {sigma.shape[-1]} the precision matrix is within 10% of the inverse along "
    f"{((products - 1).abs() < 0.1).double().mean():.0%} of the covariance's eigenvectors.",
)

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
# Notebook 08 has the table. Read it with section 2: a score that ignores λ is robustness only if λ
# changes the output.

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
# ## 6. Does ReDro keep the accuracy?
#
# ReDro is meant for large matrices, so we take the largest width that the profile has. Notebook 07
# has the others, and notebook 03 checks the supplement's gradients against autograd.

# %%
dropped = {
    f"{head_label(head)}, k = {k} − k = 1": (method(head, redro=k), method(head, redro=1))
    for head in ("deepcov", "mpn_cov")
    for k in (4, 8)
}
widest = load_results(grid, "redro").query("dim == dim.max()")
_ = compare("ReDro keeps the accuracy", "redro", widest, dropped)

# %% [markdown]
# ## 7. Where is time saved?
#
# iSICE is said to be far cheaper than SICE, and ReDro to save time in the forward pass only. Here
# is a spot check of the heads alone on this machine's CPU: one image, the median of a few tries.
# Notebook 09 measures with care.


# %%
def timed(name, x, **options):
    """The forward and the backward time of a head without its reduction layer."""
    head = create_head(name, x.shape[1], dim=None, **options)
    x = x.float().requires_grad_()
    output = head(x)
    calls = {
        "forward": lambda: head(x),
        "backward": lambda: torch.autograd.grad(output, x, output.detach(), retain_graph=True),
    }
    return pd.Series(race(calls, x.device, seconds=0.3))


claim = "iSICE is cheaper than SICE"
cost = read_published("isice_cost").query("not modulators").set_index("head").minutes_per_epoch
say(claim, f"Read from the poster: SICE's epoch is {cost.sice / cost.isice:.1f} times iSICE's.")
ratio = timed("sice", untrained[:1]).sum() / timed("isice", untrained[:1]).sum()
say(claim, f"The heads alone, with our solver: SICE takes {ratio:,.0f} times as long at d = 256.")

# %%
claim = "ReDro saves time, in the forward pass only"
times = read_published("redro_timing").query("head == 'deepcov' and dim == 1024")
times = times.pivot(index="phase", columns="redro", values="seconds")
x = torch.randn(1, 1024, 28, 28)
for whose, ratios in [
    ("Published", times[1] / times[8]),
    ("Ours, on 784 random positions", timed("deepcov", x) / timed("deepcov", x, redro=8)),
]:
    say(
        claim,
        f"{whose}: at d = 1024, k = 8 gives DeepCOV {ratios['forward']:.1f} times the speed "
        f"forward and {ratios['backward']:.1f} times backward.",
    )

# %% [markdown]
# ## Summary

# %%
summary = pd.DataFrame(outcomes, columns=["Claim", "Outcome"])
summary["Claim"] = summary.Claim.mask(summary.Claim.duplicated(), "")
notes = setting_notes(grid, pd.concat([findings, widest]))
if not findings.comparable.all() or findings.empty:
    notes.append(
        "These runs are not the papers' experiments: they neither confirm nor refute them."
    )
save_table(
    summary,
    "12_findings_summary",
    profile,
    figures_dir,
    caption="The papers' claims, and what came out.",
    notes=notes,
    heads=[*findings["head"], "deepcov", "mpn_cov"],
)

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
# # What the heads cost
#
# Three questions: how much faster are our heads than their formulas written literally, what does
# ReDro save, and how much does a head slow training down?
#
# All three are timed here, on this machine. Heads alone run in float32, on ResNet-50 features of
# real photographs. Whatever is compared is timed in turn and the median is kept, so read the
# ratios: the milliseconds change with the hardware and its load. The demo keeps to small sizes.
# [Performance](../docs/performance.md) has more.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md
seconds = 0.2  # spent on each comparison, after at least three rounds
threads = 1  # on a CPU; several stall each other whenever anything else runs

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns
import torch

from spdlib.benchmark.clock import describe
from spdlib.benchmark.layers import MAIN_HEADS, against_reference, redro_times, training_steps
from spdlib.grid import Grid
from spdlib.inference.device import choose_device
from spdlib.report import head_colour, head_label, save_figure, save_table, use_style
from spdlib.report.comparison import NOT_RUN
from spdlib.report.names import backbone_label, dataset_label
from spdlib.report.results import load_results, method_notes, read_published, setting_notes

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
torch.set_num_threads(threads)
device = choose_device("auto", fall_back=True)
on_gpu, is_demo = device.type == "cuda", profile == "demo"
machine = f"Timed on: {describe(device)}."


def log_axis(set_scale, axis):
    """On a log axis, twice as fast and half as fast are equally far from 1."""
    set_scale("log", base=2)
    axis.set_major_formatter("{x:g}")


# %% [markdown]
# ## Fast against literal
#
# `spdlib.reference` is the baseline: the papers' formulas on plain autograd. The heads give the
# same numbers with less work (notebook 02). Once there are fewer positions n than channels d, they
# work on an n×n matrix, so their lead grows with d. "Memory" is what is kept for the backward pass.

# %%
sizes = [(256, 28), (256, 14)] if is_demo else [(256, 28), (256, 14), (512, 14)]
shapes = [(64 if on_gpu else 1, d, side) for d, side in sizes]
speed = pd.DataFrame(against_reference(MAIN_HEADS, shapes, device, seconds)).drop(columns="mode")

fig, ax = plt.subplots()
sns.barplot(
    x=speed.d.astype(str) + " × " + speed.n.astype(str),
    y=speed["speed-up"],
    hue=speed["head"].map(head_label),
    palette=[head_colour(head) for head in MAIN_HEADS],
    saturation=1,
    ax=ax,
)
for bars in ax.containers:
    ax.bar_label(bars, fmt="{:.1f}×")
ax.axhline(1, color="0.3", linewidth=0.8)
ax.set(xlabel="Channels d × positions n", ylabel="Times faster than the literal formula")
log_axis(ax.set_yscale, ax.yaxis)
ax.legend(title=None)
note = f"Forward + backward, batch {shapes[0][0]}. {machine}"
save_figure(fig, "09_timing_speedups", profile, figures_dir, note=note)
save_table(
    speed.round(2),
    "09_timing_speedups",
    profile,
    figures_dir,
    caption="The heads against their literal formulas.",
    notes=[note, "Memory share: of what the literal formula keeps for the backward pass."],
)

# %% [markdown]
# ## ReDro
#
# The supplement's Table 2 times four heads without ReDro, and DeepCOV with k groups. It states
# neither n nor the batch, and it ran in MatConvNet, so its times can't be set against ours. What
# can be is the last pair of columns: how much faster k groups are than one.
#
# The literal path is the paper's: it forms the permutation matrix, the mask and the dense
# eigenvectors. The fast path never leaves the blocks, in the backward pass either.

# %%
paper = read_published("redro_timing").rename(columns={"dim": "d", "redro": "k"})
paper = 1000 * paper.pivot(index=["d", "head", "k"], columns="phase", values="seconds")
PHASES = ["forward", "backward", "total"]
methods = [(head, 1) for head in ("mpn_cov", "improved_bcnn", "isqrt_cov", "deepcov")]
methods += [("deepcov", k) for k in (2, 4, 8, 16)]
batch, side = 4 if on_gpu else 1, 28

ours = pd.DataFrame(
    row
    for d in paper.index.unique("d")
    if d <= 256 or not is_demo
    for row in redro_times(methods, (batch, d, side), device, seconds)
).rename(columns={f"{phase} ms": phase for phase in PHASES})
times = {path: rows.set_index(["d", "head", "k"])[PHASES] for path, rows in ours.groupby("path")}
times["paper"] = paper.loc[times["fast"].index, PHASES]
table = pd.concat({f"{path} (ms)": frame for path, frame in times.items()}, axis=1)
for path, frame in times.items():
    grouped = frame.total.xs("deepcov", level="head", drop_level=False)
    table["ReDro's gain", path] = grouped.groupby("d").transform("first") / grouped

gains = table["ReDro's gain"].dropna().reset_index()
fig, axes = plt.subplots(1, 3, figsize=(8, 2.9), sharey=True)
titles = {"paper": "Published", "literal": "Ours, literal", "fast": "Ours, fast"}
for ax, (path, title) in zip(axes, titles.items(), strict=True):
    width = gains.d.astype(str).rename("d")
    style = {"hue": width, "style": width, "palette": "crest", "markers": True}
    sns.lineplot(gains, x="k", y=path, legend=ax is axes[0], ax=ax, **style)
    ax.set_xscale("log", base=2)
    ax.set_xticks(gains.k.unique(), gains.k.unique())
    ax.set(title=title, xlabel="Groups k", ylabel="Times faster than k = 1")
    log_axis(ax.set_yscale, ax.yaxis)
note = f"DeepCOV, forward + backward; ours at n = {side**2}, batch {batch}. {machine}"
save_figure(fig, "09_timing_redro", profile, figures_dir, note=note)
save_table(
    table.round(1).reset_index(),
    "09_timing_redro",
    profile,
    figures_dir,
    caption="Time for covariance and normalisation, with k groups.",
    notes=[
        f"Ours: n = {side**2}, batch {batch}. {machine}",
        "Paper: ReDro's supplement, Table 2, on other hardware, at an unstated n and batch.",
        "ReDro's gain: DeepCOV's total at k = 1 over its total at k, on the same path.",
    ],
)

# %% [markdown]
# ## Time per batch
#
# The iSICE poster charts what fine-tuning costs with each head. It names no dataset, backbone or
# hardware, so only its ratios can be set beside ours. We time whole steps: forward, backward and
# AdamW. A CPU spends nearly all of a step in the backbone, so its ratios are lower than a GPU's.

# %%
poster = read_published("isice_cost").set_index(["head", "modulators"]).seconds_per_batch
backbone, pixels, dim = ("resnet18", 96, 32) if is_demo else ("resnet50", 448, 256)
steps = {head_label(head): {"head": head, "dim": dim} for head in ["gap", *MAIN_HEADS]}
steps["iSICE, modulated"] = {"head": "isice", "dim": dim, "modulate": "both"}
if not on_gpu:  # There its hundreds of decompositions take minutes for one batch.
    steps["SICE"] = {"head": "sice", "dim": dim}
batch = 64 if on_gpu else 2

cost = pd.DataFrame(training_steps(steps, backbone, pixels, batch, device, 10 * seconds))
cost = cost.set_index("method")[["step ms", "× GAP"]].rename(columns={"× GAP": "× GAP, ours"})
cost["× GAP, paper"] = [
    poster.get((options["head"], "modulate" in options), float("nan")) / poster["gap", False]
    for options in steps.values()
]

fig, ax = plt.subplots(figsize=(6.8, 3.6))
ratios = cost.drop(columns="step ms")
ratios.plot.barh(ax=ax, color=["C0", "0.6"], width=0.8)
for bars in ax.containers:
    ax.bar_label(bars, fmt=lambda ratio: f"{ratio:.2f}" if ratio else "", padding=2, size=8)
log_axis(ax.set_xscale, ax.xaxis)
ax.invert_yaxis()
ax.set(xlabel="Time, as a multiple of GAP's", ylabel="", xlim=(0.5, 2 * ratios.max(axis=None)))
note = f"Ours: {backbone_label(backbone)}, {pixels} pixels, d = {dim}, batch {batch}. {machine}"
save_figure(fig, "09_timing_cost", profile, figures_dir, note=note)
save_table(
    cost.round(2).reset_index(),
    "09_timing_cost",
    profile,
    figures_dir,
    caption="Time for one step of fine-tuning.",
    notes=[note, "Paper: readings of the iSICE poster's bar chart of time per batch."],
)

# %% [markdown]
# ## Time per epoch
#
# These come from the clocks of finished runs, without their first epoch, which pays for warming
# up. With a frozen backbone an epoch holds nothing but the head and the classifier.

# %% tags=["experiment"]
from spdlib.grid import CONTROL, Block, Experiment, Method

timed = [Method("gap", dim=256), "isqrt_cov", "precision", CONTROL, "isice"]
timed += [Method("isice", modulate="both"), "sice"]
cost_table = Experiment(
    "cost",
    Block(["imagenet100"], ["resnet50"], timed),
    # Only the clock is read, so two epochs at the recipe's own rate will do.
    settings={"fit": "gradient", "epochs": 2, "learning_rate": None},
    core=profile == "demo",  # Elsewhere SICE makes it slow, so it waits for TABLES=cost.
    timed=True,
)

# %%
results = load_results(grid, cost_table)
rows = []
for run in results.itertuples():
    per_epoch = per_batch = float("nan")
    if result := run.cell.result():
        epochs = pd.DataFrame(result["history"]).train_seconds
        per_epoch = epochs[min(1, len(epochs) - 1) :].median()
        per_batch = per_epoch * result["timings"]["per_batch"] / result["timings"]["per_epoch"]
    rows.append(
        {
            "dataset": dataset_label(run.dataset),
            "backbone": backbone_label(run.backbone),
            "head": run.head,
            "options": run.options,
            "d": run.dim,
            "ms per batch": 1000 * per_batch,
            "s per epoch": per_epoch,
        }
    )
keys, measured = ["dataset", "backbone", "head", "options", "d"], ["ms per batch", "s per epoch"]
clocks = (
    pd.DataFrame(rows, columns=keys + measured).groupby(keys, sort=False).median().reset_index()
)
clocks[measured] = clocks[measured].astype(float).round(2).astype(object).fillna(NOT_RUN)
devices = {cell.result()["device"] for cell in results.cell if cell.done}
save_table(
    clocks,
    "09_timing_epochs",
    profile,
    figures_dir,
    caption="Training time per batch and per epoch.",
    notes=[
        *setting_notes(grid, results),
        f"Runs' devices: {', '.join(sorted(devices)) or 'none'}.",
        "On a machine with several GPUs, other runs may have shared the CPU cores and the disk.",
        *method_notes(grid, results),
    ],
)

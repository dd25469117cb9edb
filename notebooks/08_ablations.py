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
# # Ablations of iSICE
#
# iSICE starts from the precision matrix and takes N gradient steps, of length at most η, on
#
# $$\log\det S - \operatorname{tr}(\Sigma S) - \lambda \lVert S \rVert_1 .$$
#
# The published settings are λ = 0.01, N = 5 and η = 1. Each section changes one of them. Every
# table also has the row with no steps at all: a setting that scores as that row does has shown no
# effect of sparsity. Like notebook 07, this one declares its runs and shows those that finished.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as {"seeds": 3}; see docs/reproduce.md

# %%
from spdlib.notebook import check_parameters

check_parameters()

# %%
import pandas as pd

from spdlib.grid import Grid
from spdlib.report import load_results, plot_comparison, save_comparison, save_table, use_style
from spdlib.report.comparison import NOT_RUN, comparison_notes, number
from spdlib.report.names import backbone_label, dataset_label
from spdlib.report.results import across_options, read_published, setting_notes

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)


def ablation(experiment, title, *notes):
    """Show an experiment's figure and return its table."""
    results, name = load_results(grid, experiment), f"08_ablations_{experiment.name}"
    along = None if experiment.name == "modulators" else experiment.name
    plot_comparison(grid, results, name, figures_dir, title, along)
    return save_comparison(grid, results, name, figures_dir, f"{title}.", digits=2, notes=notes)


UNPUBLISHED = "The slides give no numbers for this experiment."

# %% tags=["experiment"]
from spdlib.grid import CONTROL, BestOf, Block, Experiment, Method, sweep


def everywhere(*methods):
    """The methods on the four datasets and two backbones of the slides' ablations."""
    return Block(["mit", "aircraft", "birds", "cars"], ["vgg16_bn", "resnet50"], methods)


core = profile != "paper"  # `make reproduce` runs these only with TIER=all or TABLES.

# %% [markdown]
# ## Sparsity

# %% tags=["experiment"]
constants = sweep("isice", sparsity=[1.0, 0.5, 0.1, 0.01, 0.001, 0.0001, 0.00001])
sparsity = Experiment(
    "sparsity", everywhere("isqrt_cov", "precision", CONTROL, *constants), core=core
)

# %%
ablation(sparsity, "The sparsity constant λ")

# %% [markdown]
# The slides end each row with a mean ± standard deviation. That is taken **across the seven values
# of λ**, not across seeds. A small one says that λ hardly matters, and if it is no larger than the
# spread over seeds, it can't say that λ matters at all.

# %%
results = load_results(grid, sparsity).query("head == 'isice'")
printed = read_published("accuracy_summaries").query("table == 'sparsity'")
printed = printed.pivot(index=["dataset", "backbone"], columns="statistic", values="value")
printed = printed.rename(columns=lambda statistic: f"paper_{statistic.split()[0]}")
summary = across_options(results).join(printed, on=["paper_dataset", "paper_backbone"])
rows = [
    {
        "Dataset": dataset_label(row.dataset),
        "Backbone": backbone_label(row.backbone),
        "values of λ run": f"{row.finished} of {row.values}",
        "mean": number(row.mean, ".2f", NOT_RUN),
        "std across λ": number(row.std, ".2f", NOT_RUN),
        "std over seeds": number(row.seed_std, ".2f", "–"),
        "paper's mean": number(row.paper_mean, ".2f", "–")
        + "*" * (pd.notna(row.paper_mean) and not row.comparable),
        "paper's std across λ": number(row.paper_std, ".2f", "–"),
        "diff.": number(row.mean - row.paper_mean, "+.2f") if row.comparable else "",
    }
    for row in summary.itertuples()
]
save_table(
    pd.DataFrame(rows),
    "08_ablations_sparsity_summary",
    profile,
    figures_dir,
    caption="iSICE's top-1 accuracy (%): mean and spread across λ.",
    notes=[
        "Seeds are averaged first. A summary is given once every λ has run.",
        *[note for note in comparison_notes(results) if note.startswith(("*", "diff."))],
        *setting_notes(grid, results),
    ],
    heads=["isice"],
)

# %% [markdown]
# ## Iterations
#
# The steps shrink linearly from η to 0. The last one therefore does nothing, and two iterations
# give exactly what one gives.

# %% tags=["experiment"]
counts = sweep("isice", iterations=[1, 5, 10])
iterations = Experiment("iterations", everywhere(CONTROL, *counts), core=core)

# %%
ablation(iterations, "The number of iterations", UNPUBLISHED)

# %% [markdown]
# ## Step size
#
# The entries of the starting matrix reach into the hundreds, while one step moves each by about
# ηλ. Notebook 12 measures how far small and large steps move the output.

# %% tags=["experiment"]
lengths = sweep("isice", step_size=[0.1, 1.0, 5.0, 20.0, 100.0])
step_size = Experiment("step_size", everywhere(CONTROL, *lengths), core=core)

# %%
ablation(step_size, "The step size η", UNPUBLISHED)

# %% [markdown]
# ## Modulators
#
# Two small perceptrons predict η and λ for each image, in place of the constants. They have to be
# learnt, so all three rows take gradient steps under every profile. Under `quick` each row takes
# the best of six learning rates on held-out images, and a footnote tells if that is an outer one.

# %% tags=["experiment"]
modulated = [CONTROL, "isice", Method("isice", modulate="both")]
if profile == "paper":  # The authors' scripts sweep the weight β of the modulators' loss.
    modulated += sweep("isice", modulate=["both"], beta=[1e-6, 1e-3, 0.5])
rates = {"learning_rate": BestOf(1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)} if profile == "quick" else {}
modulators = Experiment(
    "modulators",
    Block(["imagenet100"], ["resnet50"], modulated),
    settings={"fit": "gradient"} | rates,
    core=profile == "demo",
)

# %%
ablation(modulators, "Modulators of the step size and the sparsity", UNPUBLISHED)

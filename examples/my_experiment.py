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
# # An experiment of your own
#
# How does the example head, correlation pooling, compare with the papers' heads, and does its
# option `ridge` matter? This notebook is the whole experiment. To make its runs and its tables:
#
# ```sh
# make demo NOTEBOOKS=examples/my_experiment.py
# make quick NOTEBOOKS=examples/my_experiment.py FOLDERS=my_images
# ```
#
# Copy it into `notebooks/`, and it runs with the others.

# %% tags=["parameters"]
profile = "demo"  # demo, quick or paper
data_root = None  # the folder that holds the datasets; None is ./data
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # make passes its variables here; see docs/reproduce.md

# %%
from spdlib.grid import Grid
from spdlib.notebook import check_parameters
from spdlib.report import load_results, plot_comparison, save_comparison, use_style

check_parameters()
use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)

# %% [markdown]
# ## Against the papers' heads
#
# make executes the cells tagged `experiment` to learn which runs to make, so they import what they
# need themselves. `BestOf` tries each value on held-out training images, and only the winner is
# scored on the test images. Birds and ResNet-50 are for `make reproduce`: the other profiles bring
# their own datasets and backbone.

# %% tags=["experiment"]
from spdlib.grid import BestOf, Block, Experiment, Method, sweep

MINE = "examples/my_head.py:MyHead"
heads = ["gap", "isqrt_cov", "isice", Method(MINE, ridge=BestOf(0.01, 0.1, 1.0))]
against_others = Experiment("my_head", Block(["birds"], ["resnet50"], heads))

# %%
results = load_results(grid, against_others)
plot_comparison(grid, results, "my_head", figures_dir, "Correlation pooling")
save_comparison(grid, results, "my_head", figures_dir, "Correlation pooling and the papers' heads.")

# %% [markdown]
# ## A sweep
#
# `sweep` makes a row for each combination of values. It takes a head's options and the parameters
# of `06_train` alike. Widths are written at the papers' scale, and the table shows those that ran.

# %% tags=["experiment"]
rows = sweep(MINE, dim=[128, 256], ridge=[0.01, 1.0])
ridges = Experiment("my_ridges", Block(["birds"], ["resnet50"], rows))

# %%
results = load_results(grid, ridges)
save_comparison(grid, results, "my_ridges", figures_dir, "The ridge and the width.")

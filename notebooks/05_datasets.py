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
# # The datasets
#
# Two accuracies can be compared only if they were measured on the same images. This notebook
# counts the files that our runs use, sets the counts beside those that the two papers state, and
# shows what the network is given.
#
# The `demo` profile looks only at the built-in patches. With `profile = "quick"` or `"paper"` it
# counts the real datasets in `data_root`; `make data` downloads them.

# %% tags=["parameters"]
profile = "demo"
data_root = None
runs_dir = "runs"
figures_dir = "figures"
overrides = {}  # fields of the profile, such as the classes to keep

# %%
from spdlib.notebook import check_parameters, show_photographs

check_parameters()

# %%
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from spdlib.datasets import OFFICIAL, missing_files
from spdlib.datasets.images import open_image
from spdlib.grid import Grid
from spdlib.images.files import some
from spdlib.images.views import make_view
from spdlib.report import literal, save_figure, save_table, use_style
from spdlib.report.names import dataset_label
from spdlib.report.results import read_published

use_style()
grid = Grid(profile, data_root, runs_dir, **overrides)
wanted = [*(grid.profile.datasets or OFFICIAL), *grid.folders]
found = {name: data for name in wanted if (data := grid.load(name)[0])}

# %% [markdown]
# ## Counted and stated
#
# iSICE uses eight datasets, and ReDro four of them. Our columns stay empty where a dataset was
# not counted, and a part of a dataset is marked as a sample.

# %%
published = read_published("datasets")
COUNTS = ["classes", "images", "train", "test"]


def counted(name):
    if name not in found:
        return [None] * len(COUNTS), "not found" if name in wanted else "not in this profile"
    data = found[name]
    counts = [len(data.classes), len(data.train) + len(data.test), len(data.train), len(data.test)]
    if missing := len(missing_files(data)):
        return counts, f"{missing:,} listed but missing"
    return counts, "sample" if data.is_sample else "whole"


def note(name, with_classes):
    data = found[name]
    sample = f" A sample of these classes: {some(data.classes, 50)}." if with_classes else ""
    return f"{dataset_label(name)}: {data.protocol}.{sample if data.is_sample else ''}"


def dataset_table(paper, title):
    stated = published[published.paper == paper].set_index("dataset")
    names = [*stated.index, *(name for name in found if name not in OFFICIAL)]
    stated = stated.reindex(names)
    counts, status = zip(*map(counted, names), strict=True)
    ours = pd.DataFrame(counts, index=names, columns=COUNTS)
    table = pd.concat({"Counted": ours, "Paper": stated[COUNTS]}, axis="columns").astype("Int64")
    table.insert(0, ("Dataset", ""), [dataset_label(name) for name in names])
    table.insert(1, ("Files", ""), status)
    table["Paper", "difficulty"] = stated.difficulty
    notes = [note(name, with_classes=paper == "isice") for name in names if name in found]
    caption = f"{title}'s datasets: counted from our files, and as the paper states them."
    name = f"05_datasets_{paper}"
    return save_table(table, name, profile, figures_dir, caption=caption, notes=notes)


dataset_table("isice", "iSICE")

# %%
dataset_table("redro", "ReDro")

# %% [markdown]
# ## Where the splits differ
#
# The authors released no lists of files, and for half of the datasets the stated sizes don't
# identify an official split. Each result therefore records the protocol that ran.
#
# - **Aircraft.** The official split has 6,667 training images, not 6,600. We use the official one.
# - **DTD.** The stated sizes mean 80/20, and all ten official splits are in thirds. The `paper`
#   profile draws a seeded 80/20; the others use official split 1.
# - **mini-ImageNet.** Its lists divide the classes, for few-shot learning. We pool the 60,000
#   images and draw a seeded 90/10.
# - **ImageNet100.** At least three lists of classes go by this name. Kaggle's is the likeliest,
#   going by its size.
#
# A drawn split has the paper's size but not its images, so expect a difference of the order of
# the test set's sampling error. For an accuracy $p$ on $n$ images that is $\sqrt{p(1-p)/n}$:

# %%
for name, data in found.items():
    error = 100 * np.sqrt(0.8 * 0.2 / len(data.test))
    print(f"{dataset_label(name)}: ±{error:.1f} points at 80% on {len(data.test):,} test images")

# %% [markdown]
# ## What the network sees
#
# Each row has one training image from each of eight evenly spaced classes, resized and cropped as
# it is for testing. Under the `paper` profile this is our version of Figure 1 of ReDro's
# supplement.
#
# The real datasets' licences don't allow passing their photographs on. A figure with any of them
# is saved as `05_datasets_photographs`, which `make gallery` leaves out; mind that the executed
# notebook in `build/` holds it too.


# %%
def show_samples(datasets, columns=8):
    size = (1.25 * columns, 1.6 * len(datasets))
    fig, rows = plt.subplots(len(datasets), columns, figsize=size, squeeze=False)
    for (name, data), row in zip(datasets.items(), rows, strict=True):
        view = make_view(data.name, 224)
        examples = sorted(dict(zip(data.train.labels, data.train.paths, strict=True)).items())
        shown = min(columns, len(examples))
        for column, ax in enumerate(row[:shown]):
            label, path = examples[column * len(examples) // shown]
            ax.imshow(view(open_image(data.root / path)))
            title = textwrap.fill(data.classes[label].replace("_", " "), 20, max_lines=2)
            ax.set_title(literal(title), size=7)
            ax.set(xticks=[], yticks=[], frame_on=False)
        for ax in row[shown:]:
            ax.set_axis_off()
        row[0].set_ylabel(literal(dataset_label(name) + (" (sample)" if data.is_sample else "")))
    return fig


if not found:
    print("No dataset was found, so there is nothing to show. `make data` downloads them.")
elif list(found) == ["demo"]:
    credit = "Patches of scikit-image's photographs, credited in docs/datasets.md."
    save_figure(show_samples(found), "05_datasets_samples", profile, figures_dir, note=credit)
else:
    credit = "The photographs belong to their datasets: don't redistribute this figure."
    save_figure(show_samples(found), "05_datasets_photographs", profile, figures_dir, note=credit)
    plt.close()
    show_photographs(Path(figures_dir, profile, "05_datasets_photographs.png"), public=False)

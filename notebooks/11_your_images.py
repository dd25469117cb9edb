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
# # Your own images
#
# Which classifier is best for your photographs, and does a second-order head beat average pooling
# (GAP) on them? This notebook passes each image through a pretrained backbone once, solves for a
# classifier under each of several heads, and leaves you the best model.
#
# **In JupyterLab,** set `data_root` in the next cell, as in `data_root = "~/my_images"`, and choose
# *Run > Run All Cells*. Nothing else needs setting. A relative path starts at the folder with the
# Makefile. **In a terminal,** this does the same:
#
# ```sh
# make compare DATA=~/my_images
# ```
#
# `my_images` has one folder per class, with or without `train` and `test` above them, or it is a
# table of files and labels. With no images named, the notebook runs on the built-in patches.

# %% tags=["parameters"]
data_root = None  # your folder or table
classes = None  # the classes to keep, such as "oak,ash"; None keeps all
exclude = None  # files or folders to leave out, such as "*_mask.png"
labels_from = None  # the column or level of folders with the labels, if the summary shows another
test_split = None  # likewise for the test images
groups_from = None  # likewise for the images that belong together, such as one patient's

heads = (
    None  # such as "isice,bcnn" or "my_file.py:MyHead"; None is MaxExp and BCNN. GAP always runs
)
backbone = None  # one, or several as "a,b"; None is DINOv2-S, or ResNet-18 for the built-in patches
pretrained = True
weights = None  # a file with your own weights for the backbone
dim = "auto"  # the width that the second-order heads pool
image_size = None  # None is 224, or 128 for the built-in patches
sources = None  # such as "last"; None reads all that the backbone offers
weighting = None  # of the positions: "attention", "centre", both, or "" for even ones; None chooses
penalty = None  # the ridge penalty; None chooses it
seeds = None  # how often a head with random parts is tried; None is 3
fit_all = False  # at the end, fit the winner once more, to the test images too

fine_tune = False  # let the winner's backbone learn too, which is slow without a GPU
fine_tune_epochs = None  # None is 10
epochs = None  # another name for fine_tune_epochs
learning_rate = None  # None takes the recipe's
flip = None  # whether fine-tuning mirrors images at random; None doesn't mirror your own
val_fraction = None  # the share of the training images that judges the fine-tuning; None is 0.25

device = "auto"
amp = True  # compute in 16 bits where the machine does that natively
runs_dir = "runs"
figures_dir = None  # None is build, or figures for the built-in patches
profile = None  # `make demo` passes "demo": data_root is then where the built-in patches are kept

# %%
from spdlib.notebook import check_parameters, show_photographs

check_parameters()

# %%
import functools
import json
import shlex
import textwrap
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
from IPython.display import JSON

import spdlib
from spdlib.compare import Comparison, files, plots
from spdlib.compare.comparison import DEFAULT_BACKBONE
from spdlib.compare.suspects import find_suspects
from spdlib.report import save_figure, save_table, use_style


def say(text):
    print(textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False), flush=True)


@functools.cache  # Once is enough to be told.
def note(text):
    say(f"Note: {text}")


def save(writer, content, name, **notes):
    with files.keeping_edits(output):
        return writer(content, f"11_your_images_{name}", *place, **notes)


use_style()
warnings.showwarning = lambda message, *_: note(str(message))
demo = profile == "demo" or data_root is None
place = ("demo", figures_dir or "figures") if demo else ("compare", figures_dir or "build")
output = Path(place[1], place[0])
if not demo:
    files.refuse_among_images(data_root, runs_dir=runs_dir, figures_dir=output)

# %% [markdown]
# ## The images
#
# Every file is read first, and every problem is named. Check that the summary is what you meant.

# %%
comparison = Comparison(
    heads,
    backbone or ("resnet18" if demo else DEFAULT_BACKBONE),
    dataset="demo" if demo else None,
    data_root=data_root,
    classes=classes,
    exclude=exclude,
    labels_from=labels_from,
    test_split=test_split,
    groups_from=groups_from,
    pretrained=pretrained,
    weights=weights,
    dim=64 if demo and dim == "auto" else dim,
    image_size=image_size or (None if demo else 224),
    sources=sources,
    weighting=weighting,
    penalty=penalty,
    seeds=seeds,
    fine_tune=fine_tune,
    epochs=epochs or fine_tune_epochs,
    learning_rate=learning_rate,
    flip=flip,
    val_fraction=val_fraction,
    device=device,
    amp=amp,
    runs_dir=runs_dir,
)
data = comparison.data
print(data.summary())
if comparison.unused_settings:
    note(
        f"{', '.join(comparison.unused_settings)} had no effect. The heads are solved in closed "
        "form: seeds are for heads with random parts, and the others for fine_tune."
    )

# %% [markdown]
# ## The ranking
#
# Each head reads the backbone's last feature map and a second source: the previous stage of a
# convolutional network, or the class token of a transformer. The positions are weighted by a
# transformer's own attention, and each head is tried with and without more weight on the centre.
# GAP gets the same sources and weights, so that a gain is the pooling's alone.
#
# The classifier is a ridge regression, for which one formula gives each training image's prediction
# by a model that has not seen it, nor any image that belongs with it. Images in a `val` folder
# beside `test` are held out too. The test images have no say.

# %%
say("Computing the features, once, and trying the heads.")
ranking = comparison.rank()
winner = ranking.winner
say("Held-out accuracies, in the order of the ranking:")
for candidate in ranking.candidates:
    print(f"  {ranking.accuracy(candidate).mean:5.1f}%  {candidate.label}")
say(ranking.verdict())

# %% [markdown]
# To see whether a head beats GAP, read the right-hand panel. It compares the two image by image,
# and it allows for all that was tried. An interval that crosses zero is within the noise.

# %%
with files.keeping_edits(output):  # These must not outlast the last comparison's other files.
    for earlier in [output / "summary.json", *output.glob("11_your_images_suspects.*")]:
        earlier.unlink(missing_ok=True)

method = f"{comparison.setting} Probe; 95% intervals; every class counts the same."
save(save_figure, plots.plot_ranking(ranking), "ranking", note=method)
plt.show()
notes = [
    method,
    "The ranking goes by the loss, which is the squared error of the probabilities. The first head "
    "that was tried gives way only to a loss that is lower by a standard error.",
]
save(save_table, ranking.table(), "ranking", caption=ranking.verdict(), notes=notes)

# %% [markdown]
# ## The winner, on the test images
#
# Only now are the test images scored, by the winner and by the best GAP. If you go back and change
# settings because of this score, it is no longer a fair one.

# %%
say("Scoring the test images.")
outcome, held_out = comparison.fit(winner), ranking.accuracy(winner)
has_score = outcome.has_score
say(outcome.score())
if not outcome.is_scored.all():
    low, high = held_out.low, held_out.high
    say(f"The held-out score is {held_out.mean:.1f}% (95% interval {low:.1f}% to {high:.1f}%).")
if has_score and winner.head != "gap":
    say(outcome.against(comparison.fit(ranking.rival(winner))))
every_class = set(ranking.labels) == set(outcome.labels[outcome.is_scored])
if has_score and every_class and outcome.mean_recall.high < held_out.low:
    say(
        "The score is well below the held-out one, so the test images differ from the training "
        "images. On images like them, the ranking may not hold and the probabilities are too sure."
    )

# %% [markdown]
# With `fine_tune = True`, gradient steps go on from this model, through the whole backbone.

# %%
tuned = None
if fine_tune:
    tuned, gain = comparison.fine_tune(winner)
    say(gain)
    if tuned and has_score:
        say(f"{tuned.score()} {tuned.against(outcome)}")
    outcome = tuned or outcome
model = spdlib.load_model(outcome.run.folder, head=winner.head)

# %% [markdown]
# ## Where it goes wrong
#
# A rare class can be missed altogether and hardly move the accuracy, so here is each class's
# recall: the share of its images that were recognised. It comes from the held-out images, which
# are usually far more than the test images.

# %%
about = f"{comparison.setting} {winner.label}, on held-out images."
recalls = ranking.recalls(data.classes)
lowest = ", ".join(f"{name} {recall:.0f}%" for name, _, recall in recalls.to_numpy()[:5])
say(f"The lowest recalls: {lowest}.")
fig = plots.plot_confusion(ranking, data.classes)
save(save_figure, fig, "confusion", note=about)
plt.show()
save(save_table, recalls, "recalls", caption="Each class's recall.", notes=[about])

# %% [markdown]
# ## Labels to check
#
# Where a model that has not seen an image all but rules out its label, the label is often wrong. Go
# through the list from the top, until the labels turn out to be right. The rest are just hard.

# %%
suspects = find_suspects(winner.run)
suspects_file = files.save_list(suspects, output / "suspect_labels" / f"{winner.run.id}.csv")
say(f"Training labels to check: {len(suspects):,}, with the most suspect first in {suspects_file}")
if len(suspects):
    fig = plots.plot_suspects(suspects, data.root, model)
    key = f"{about} Above: the file and its label. Below: the predicted class."
    save(save_figure, fig, "suspects", note=key)
    plt.close(fig)
    show_photographs(output / "11_your_images_suspects.png", public=demo)

# %% [markdown]
# Wrong labels among the test images show up as the mistakes that the model is surest of.

# %%
about = f"{comparison.setting} {outcome.score()}"
caption = f"The surest of {(~outcome.hits).sum():,} mistakes on the test images."
save(save_table, outcome.mistakes(), "mistakes", caption=caption, notes=[about])

# %% [markdown]
# ## What it looks at
#
# The heat maps are those of notebook 10: red regions speak for the predicted class and blue ones
# against it. If the red lies on the background, the model has learnt where you took the
# photographs. A class token has no place in the image, so its evidence doesn't show.

# %%
fig = plots.plot_evidence(outcome, model)
key = f"{about} Above: the true class. Below: the predicted one, and its evidence."
save(save_figure, fig, "heat_maps", note=key)
plt.close(fig)
show_photographs(output / "11_your_images_heat_maps.png", public=demo)

# %% [markdown]
# ## Use the model
#
# The run's folder is the whole model. Copy it to any machine that has spdlib: it needs no GPU, no
# training images and no network. With `fit_all = True` a second model learns from the test images
# too. It is likely to be a little better, but no images are left to score it on.

# %%
folder = outcome.run.folder
if fit_all:
    folder = comparison.fit_all(winner, fine_tuned=tuned is not None)
    say(f"The model that was scored is {outcome.run.folder}. The next one has seen every image.")
    model = spdlib.load_model(folder, head=winner.head)

own_head = [] if winner.head in spdlib.list_heads() else ["--head", winner.head]
command = ["spdlib", "predict", str(folder), "new_images", *own_head]
print(f"Tables and figures are in {output}. To use the model in a terminal:")
print(f"  {shlex.join(command)} --output predictions.csv")

# %% [markdown]
# To use it here, list your own files or folders in `new_images`, and run this cell again.

# %%
new_images = [data.root / data.test.paths[0]]
names, probabilities = spdlib.predict(model, new_images)
[(name, round(float(row.max()), 3)) for name, row in zip(names, probabilities, strict=True)]

# %% [markdown]
# ## For the calling script
#
# The last cell's output is what `summary.json` holds. A script that calls papermill finds it in
# `executed.cells[-1].outputs[0].data["application/json"]`.

# %%
chosen = winner.run.config
summary = {
    "run": str(outcome.run.folder),
    "run_on_all_images": str(folder) if fit_all else None,
    **chosen.model_dump(mode="json", include={"backbone", "head", "sources", "weighting"}),
    "verdict": ranking.verdict(),
    "is_clear": ranking.clear_winner is not None,
    "held_out_accuracy": held_out.mean,
    "held_out_interval": [held_out.low, held_out.high],
    "test_images": len(outcome.hits),
    "test_images_left_out": len(data.test) - len(outcome.hits),
    "test_accuracy": outcome.accuracy.mean if has_score else None,
    "test_interval": [outcome.accuracy.low, outcome.accuracy.high] if has_score else None,
    "test_mean_recall": outcome.mean_recall.mean if has_score else None,
    "test_majority_share": outcome.majority if has_score else None,
    "suspect_labels": str(suspects_file),
}
with files.keeping_edits(output):
    (output / "summary.json").write_text(json.dumps(summary, indent=1))
JSON(summary)

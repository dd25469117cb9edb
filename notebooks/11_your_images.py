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
# Does a second-order head beat average pooling (GAP) on your photographs? This notebook passes
# each image through a pretrained backbone once, solves for a classifier under each of several
# heads, and leaves you the best model.
#
# ```sh
# make compare DATA=my_images
# ```
#
# `my_images` has one folder per class, with or without `train` and `test` above them, or it is a
# table of files and labels. With no images named, the notebook runs on the built-in patches.

# %% tags=["parameters"]
data_root = None  # your folder or table
classes = None  # the classes to keep, such as "oak,ash"; None keeps all
labels_from = None  # needed only if an error says that your folder can be read in two ways
test_split = None  # likewise

heads = "gap,bcnn,isqrt_cov,isice"  # from spdlib.list_heads(), or "my_file.py:MyHead"
backbone = None  # None is DINOv2-S, or ResNet-18 for the built-in patches
pretrained = True
dim = "auto"  # the width that the second-order heads pool, which is 256
image_size = None  # None is 224, or 128 for the built-in patches
sources = None  # such as "last,previous"; None tries the last stage with and without the others
penalty = None  # the ridge penalty; None chooses it
seeds = None  # how often a head with random parts is tried; None is 3

fine_tune = False  # let the winner's backbone learn too, which is slow without a GPU
fine_tune_epochs = None  # None is 10
epochs = None  # another name for fine_tune_epochs
learning_rate = None  # None takes the recipe's
val_fraction = None  # the share of the training images that judges the fine-tuning; None is 0.25

device = "auto"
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

import spdlib
from spdlib.compare import Comparison
from spdlib.compare.plots import plot_confusion, plot_evidence, plot_ranking
from spdlib.report import save_figure, save_table, use_style


def say(text):
    print(textwrap.fill(text, 100), flush=True)


@functools.cache  # Each run checks the images again, and once is enough to be told.
def note(text):
    say(f"Note: {text}")


use_style()
warnings.showwarning = lambda message, *_: note(str(message))
demo = profile == "demo" or data_root is None
place = ("demo", figures_dir or "figures") if demo else ("compare", figures_dir or "build")
output = Path(place[1], place[0])

# %% [markdown]
# ## The images
#
# Every file is read first, and every problem is named. Check that the summary is what you meant.

# %%
comparison = Comparison(
    heads,
    **({"dataset": "demo"} if demo else {}),
    data_root=data_root,
    classes=classes,
    labels_from=labels_from,
    test_split=test_split,
    backbone=backbone or ("resnet18" if demo else "vit_small_patch14_dinov2.lvd142m"),
    pretrained=pretrained,
    dim=64 if demo and dim == "auto" else dim,
    image_size=image_size or (None if demo else 224),
    sources=sources,
    penalty=penalty,
    seeds=seeds,
    fine_tune=fine_tune,
    epochs=epochs or fine_tune_epochs,
    learning_rate=learning_rate,
    val_fraction=val_fraction,
    device=device,
    runs_dir=runs_dir,
)
print(comparison.data.summary())
if comparison.idle:
    say(
        f"Note: {', '.join(comparison.idle)} had no effect. The heads are solved in closed form: "
        "seeds are for heads with random parts, and the others for fine_tune."
    )

# %% [markdown]
# ## The ranking
#
# Each head pools the backbone's last feature map, alone and together with a second source: the
# previous stage of a convolutional network, or the class token of a transformer. GAP gets the same
# sources, so that a gain is the pooling's and not the extra source's.
#
# The classifier is a ridge regression, for which one formula gives each training image's prediction
# by a model that has not seen it, nor any near-copy of it. If you have a `val` folder beside
# `test`, its images are used instead. The test images have no say.

# %%
say("Computing the features, once, and trying the heads.")
ranking = comparison.rank()
say("Held-out accuracies, with the best probabilities first:")
for candidate in ranking.candidates:
    print(f"  {ranking.accuracy(candidate).mean:5.1f}%  {candidate.label}")
say(ranking.verdict())

# %% [markdown]
# To see whether a head beats GAP, read the right-hand panel. It compares the two image by image,
# and it allows for having tried several heads. An interval that crosses zero is within the noise.

# %%
method = f"{comparison.setting} Probe; 95% intervals; every class counts the same."
save_figure(plot_ranking(ranking), "11_your_images_ranking", *place, note=method)
plt.show()
notes = [method, "The ranking goes by the loss, which is the squared error of the probabilities."]
save_table(
    ranking.table(), "11_your_images_ranking", *place, caption=ranking.verdict(), notes=notes
)

# %% [markdown]
# ## The winner, on the test images
#
# Only now are the test images scored, by the winner and by the best GAP. If you go back and change
# settings because of this score, it is no longer a fair one.

# %%
say("Scoring the test images.")
outcome = comparison.fit(ranking.winner)
say(outcome.score())
if ranking.winner is not ranking.baseline:
    say(outcome.against(comparison.fit(ranking.baseline)))
every_class = ranking.classes == len(comparison.data.classes)
if every_class and outcome.mean_recall.high < ranking.accuracy(ranking.winner).low:
    say(
        "The score is well below the held-out one, so the test images differ from the training "
        "images. On images like them, the ranking may not hold and the probabilities are too sure."
    )

# %% [markdown]
# With `fine_tune = True`, gradient steps go on from this model, through the whole backbone.

# %%
if fine_tune:
    tuned, gain = comparison.fine_tune(ranking.winner)
    say(gain)
    if tuned:
        say(f"{tuned.score()} {tuned.against(outcome)}")
        outcome = tuned

# %% [markdown]
# ## Where it goes wrong
#
# A rare class can be missed altogether and hardly move the accuracy, so here is each class's
# recall: the share of its test images that were recognised.

# %%
about = f"{comparison.setting} {outcome.score()}"
recalls = outcome.recalls()
lowest = ", ".join(f"{name} {recall:.0f}%" for name, _, recall in recalls.to_numpy()[:5])
say(f"The lowest recalls: {lowest}.")
save_figure(plot_confusion(outcome), "11_your_images_confusion", *place, note=about)
plt.show()
save_table(recalls, "11_your_images_recalls", *place, caption="Each class's recall.", notes=[about])

# %% [markdown]
# The mistakes that the model is surest of often turn out to be wrong labels.

# %%
caption = f"The surest of {(~outcome.hits).sum():,} mistakes on the test images."
save_table(outcome.mistakes(), "11_your_images_mistakes", *place, caption=caption, notes=[about])

# %% [markdown]
# The heat maps are those of notebook 10: red regions speak for the predicted class and blue ones
# against it. If the red lies on the background, the model has learnt where you took the
# photographs. A class token has no place in the image, so its evidence doesn't show.

# %%
model = spdlib.load_model(outcome.folder, head=ranking.winner.head)
fig = plot_evidence(outcome, model)
key = f"{about} Above: the true class. Below: the predicted one, and its evidence."
save_figure(fig, "11_your_images_heat_maps", *place, note=key)
plt.close(fig)
show_photographs(output / "11_your_images_heat_maps.png", public=demo)

# %% [markdown]
# ## Use the model
#
# The run's folder is the whole model. Copy it to any machine that has spdlib: it needs no GPU, no
# training images and no network. `spdlib.export_onnx(model, "model.onnx")` writes it for other
# runtimes.

# %%
summary = {
    "run": str(outcome.folder),
    "head": ranking.winner.head,
    "sources": ranking.winner.sources,
    "verdict": ranking.verdict(),
    "held_out_accuracy": ranking.accuracy(ranking.winner).mean,
    "test_accuracy": outcome.accuracy.mean,
    "test_mean_recall": outcome.mean_recall.mean,
    "test_majority_share": outcome.majority,
}
(output / "summary.json").write_text(json.dumps(summary, indent=1))

own_head = [] if ranking.winner.head in spdlib.list_heads() else ["--head", ranking.winner.head]
command = ["spdlib", "predict", str(outcome.folder), "new_images", *own_head]
print(f"Tables and figures are in {output}. To use the model:")
print(f"  {shlex.join(command)} --output predictions.csv")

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
# # Train one model
#
# One run is one dataset, one backbone and one head. Every accuracy in this workbook comes from a
# run of this notebook. Change the parameters below, or pass them from a shell:
#
# ```sh
# papermill notebooks/06_train.ipynb build/mine.ipynb -p dataset folder -p data_root my_images \
#     -p head isice -p dim 64 -p head_options '{"sparsity": 0.02}' -p fit probe
# ```
#
# As it stands, the notebook fine-tunes a ResNet-18 on the built-in image patches for 100 epochs,
# which takes half an hour without a GPU. Set `fit = "probe"` to solve for the classifier in closed
# form on the frozen backbone, which takes seconds on a laptop.

# %% tags=["parameters"]
dataset = "demo"  # or folder, mit, birds, aircraft, cars, dtd, inaturalist, mini_imagenet, ...
data_root = None  # the dataset's folder or the one above it
classes = None  # a list of the class names to keep
protocol = None  # "official" or "paper"
val_fraction = None  # score this share of the training images instead of the test images
labels_from = None  # the column or the level of folders with the labels; see docs/datasets.md
test_split = None  # what marks the test images
groups_from = None  # what marks images that belong together, such as a patient's
exclude = None  # patterns of files and folders to leave out

backbone = "resnet18"
pretrained = True
weights = None  # a file with the backbone's weights, in the place of timm's
freeze_backbone = False
head = "isice"  # a name from spdlib.list_heads(), or "my_file.py:MyHead"
head_options = {}
dim = "auto"  # the width that is pooled; None pools the backbone's own channels
sources = None  # any of "last,previous,token": the last stage, the one before, a ViT's class token
weighting = None  # what weighs the positions: "centre", a ViT's "attention", or "attention,centre"

fit = "gradient"  # or "probe", which needs none of the gradient settings below
penalty = None  # the probe's ridge penalty; None chooses it on held-out images
start_from = None  # a finished run's folder, at which the gradient steps begin

# None takes the recipe's value.
image_size = None
epochs = None
batch_size = None
learning_rate = None
classifier_factor = None  # the classifier's rate, as a multiple of learning_rate
weight_decay = None
classifier_weight_decay = None
milestones = None  # the epochs after which the rates drop tenfold
flip = None  # the random mirroring; None has it for the published datasets, but not for a folder

# These defaults add nothing to the recipe.
schedule = "steps"  # or "cosine"
warmup_epochs = 0
label_smoothing = 0.0
augmentation = None  # "TrivialAugmentWide", "RandAugment", "AutoAugment" or "AugMix"
drop_path_rate = None  # stochastic depth; None is timm's default for the backbone
zero_init_last = True  # without pretrained weights, timm starts a ResNet's blocks at zero

accumulation_steps = 1  # passes per batch, to fit a small GPU
freeze_batch_norm = False
amp = True  # mixed precision on a GPU, and bfloat16 for a frozen backbone where that is native
seed = 0

device = "auto"
workers = None  # processes that decode images
compile = False
tensorboard = False  # write curves for `tensorboard --logdir runs`
runs_dir = "runs"

# %%
import matplotlib.pyplot as plt
from IPython.display import JSON
from matplotlib.ticker import MaxNLocator

from spdlib.notebook import check_parameters, given_parameters
from spdlib.report import head_colour, head_label, literal, use_style
from spdlib.store import read_result
from spdlib.training import Run, RunConfig

check_parameters()
# What you left alone is not passed on, so that `start_from` can fill it in.
defaults = RunConfig().model_dump(mode="json")
given = given_parameters() | {name for name in defaults if globals()[name] != defaults[name]}
config = RunConfig(**{name: globals()[name] for name in given})
run = Run(config)
data = run.dataset
print(data.summary())
if fit == "gradient":
    print(run.config.recipe)
if ignored := config.ignored():
    print(f"With this fit and head, these have no effect: {', '.join(ignored)}.")

# %% [markdown]
# ## Train
#
# The run's folder is named by a hash of everything that changes its result. So a finished run
# returns at once, and a stopped one resumes after its last whole epoch. A frozen backbone's
# features are computed once and shared by all runs on the same images.

# %%
folder = run.fit()
result = read_result(folder)
print(folder)

# %% [markdown]
# ## Scores
#
# A probe has one score. After gradient steps, the score to quote is the last epoch's.
# The iSICE authors' script keeps the epoch that does best on the test images, which flatters the
# model, and then averages the logits of each image and its mirror.
# Those scores are here to compare with published ones.

# %%
rows = {
    "Last epoch": "",
    "Last epoch, flip-averaged": "_flip",
    f"Best epoch on test ({result['best_epoch']})": "_best_on_test",
    "Best epoch on test, flip-averaged": "_best_on_test_flip",
}
if fit == "probe":
    rows = {f"Probe, penalty {result['penalty']:g}": ""}
print(f"{data.name}{' (a sample)' if result['is_sample'] else ''}: {result['protocol']}\n")
if left_out := result["n_test_left_out"]:
    print(f"{left_out:,} test images show the scene of a training image, and are not scored.\n")
print(f"{'':40}top-1  top-5")
for label, suffix in rows.items() if result["n_test"] else []:
    print(f"{label:40}{result['top1' + suffix]:5.1f}  {result['top5' + suffix]:5.1f}")


# %%
def plot_history(result):
    history = {key: [epoch[key] for epoch in result["history"]] for key in result["history"][0]}
    ran = result["config"]
    scored = "test" if ran["val_fraction"] is None else "held out"
    figure, (loss, accuracy) = plt.subplots(1, 2, figsize=(8, 3))
    for axes, key, label, style in [
        (loss, "train_loss", "training", ".--"),
        (loss, "test_loss", scored, ".-"),
        (accuracy, "top5", "top-5", ".--"),
        (accuracy, "top1", "top-1", ".-"),
    ]:
        colour = head_colour(ran["head"])
        axes.plot(history["epoch"], history[key], style, color=colour, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    loss.set(xlabel="Epoch", ylabel="Loss")
    accuracy.set(xlabel="Epoch", ylabel=f"Accuracy, {scored} (%)")
    title = f"{head_label(ran['head'])} on {result['backbone']['tag']}, {ran['dataset']}"
    figure.suptitle(literal(title))
    plt.show()


if result["history"]:
    use_style()
    plot_history(result)

# %% [markdown]
# ## For the calling script
#
# The last cell's output is the run's folder and its `result.json`. A script that calls papermill
# finds it in `executed.cells[-1].outputs[0].data["application/json"]`.

# %%
JSON({"run": str(folder), **result})

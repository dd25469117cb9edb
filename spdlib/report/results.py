"""Gather an experiment's results, the papers' numbers for them, and what a reader must be told.

`grid` is whatever lists the runs, such as a `spdlib.grid.Grid`. It is asked for its `profile`, its
`datasets()`, an experiment's `cells()` and iSICE's `normalisation()`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from spdlib.heads import head_class
from spdlib.report.names import CONTROL, dataset_label, head_label, options_label

#: The width at which the papers pool, unless they state another.
PAPER_DIM = 256
#: Relative to the workbook's root, which is where a notebook runs.
PUBLISHED = Path("data/published")
#: The keys of result.json that are accuracies, and their labels.
SCORES = {
    "top1": "last epoch",
    "top1_best_on_test": "best epoch on the test set",
    "top1_flip": "last epoch, flip-averaged",
    "top1_best_on_test_flip": "best on test, flip-averaged",
    "top5": "top-5, last epoch",
}
#: The columns that tell one row of a table from another.
METHOD = ["backbone", "head", "label", "options", "dim", "paper_dim"]


def read_published(name: str) -> pd.DataFrame:
    return pd.read_csv(PUBLISHED / f"{name}.csv")


def load_results(grid: Any, experiment: Any) -> pd.DataFrame:
    """A row for each cell of `experiment` that has finished or was asked for.

    The `SCORES` of a cell that has not run are NaN. `paper_top1` and `paper_top5` are the numbers
    published for `paper_dataset` and `paper_backbone`, in the table of the experiment's name.
    `comparable` says whether the cell repeats that experiment, or only stands in for it.
    """
    cells = [c for c in grid.cells(experiment) if c.done or c.is_among(grid.profile.only)]
    published = read_published("accuracy")
    published = published[published.table.isin({cell.experiment for cell in cells})]
    numbers: dict[tuple, dict[str, Any]] = {}
    for row in published.fillna({"dim": PAPER_DIM, "sparsity": 0}).itertuples():
        options = options_label({"sparsity": row.sparsity} if row.sparsity else {})
        entry = numbers.setdefault((row.dataset, row.backbone, row.head, options, row.dim), {})
        entry |= {f"paper_{row.metric}": row.value, "quoted": row.origin == "quoted"}
    sizes = read_published("datasets").query("paper == 'isice'").set_index("dataset").train
    stands_for, labels = grid.profile.stands_for, _labels(cells)

    rows = []
    for cell in cells:
        head = cell.method.name
        options = "" if head == CONTROL else options_label(cell.method.settings)
        dataset = stands_for.get(cell.config.dataset, cell.config.dataset)
        if dataset != cell.config.dataset and published.dataset.nunique() == 1:
            dataset = published.dataset.iloc[0]
        backbone = stands_for.get(cell.backbone, cell.backbone)
        # The slides' splits differ from the official ones by a few images; a sample by far more.
        whole = dataset in sizes and (
            cell.data is None
            or (not cell.data.is_sample and abs(len(cell.data.train) / sizes[dataset] - 1) < 0.03)
        )
        same = (dataset, backbone, cell.paper_dim) == (cell.dataset, cell.backbone, cell.dim)
        result, architecture = cell.result(), cell.backbone.partition(".")[0]
        rows.append(
            {
                "dataset": cell.dataset,
                # A tag names pretrained weights.
                "backbone": cell.backbone if cell.config.pretrained else architecture,
                "head": head,
                "label": labels[head],
                "options": options,
                "dim": cell.dim or 0,
                "paper_dim": cell.paper_dim or 0,
                "seed": cell.seed,
                "chosen": options_label(cell.chosen),
                **{score: result.get(score) for score in SCORES},
                "paper_dataset": dataset,
                "paper_backbone": backbone,
                "quoted": False,
                **numbers.get((dataset, backbone, head, options, cell.paper_dim or PAPER_DIM), {}),
                "comparable": whole and same and not cell.departure,
                "cell": cell,
            }
        )
    types = dict.fromkeys([*SCORES, "paper_top1", "paper_top5"], float)
    types |= {"quoted": bool, "comparable": bool}
    coordinates = ["dataset", *METHOD, "seed", "chosen", "paper_dataset", "paper_backbone"]
    return pd.DataFrame(rows, columns=[*coordinates, *types, "cell"]).astype(types)


def across_options(results: pd.DataFrame) -> pd.DataFrame:
    """The mean and std of top-1 across the rows of a sweep, for each dataset and backbone.

    Seeds are averaged first, and `seed_std` is their pooled std. The mean and the std are NaN
    until every row has finished.
    """
    keys = ["dataset", "backbone", "paper_dataset", "paper_backbone"]
    runs = results.groupby([*keys, "options"], sort=False)
    each = runs.agg(top1=("top1", "mean"), var=("top1", "var"), comparable=("comparable", "all"))
    summary = each.groupby(keys, sort=False).agg(
        values=("top1", "size"),
        finished=("top1", "count"),
        mean=("top1", lambda scores: scores.mean(skipna=False)),
        std=("top1", lambda scores: scores.std(skipna=False)),
        seed_std=("var", lambda variances: variances.mean() ** 0.5),
        comparable=("comparable", "all"),
    )
    return summary.reset_index()


def setting_notes(grid: Any, results: pd.DataFrame) -> list[str]:
    """What the profile is, how the runs were fitted, and which images each dataset has."""
    if not grid.datasets():
        return ["None of this profile's datasets was found."]
    cells = list(results.cell.dropna())
    if not cells:
        return ["None of these runs was asked for, and none has finished."]
    fits = dict.fromkeys(
        fit_words(vars(cell.resolved)) + " (not the published recipe)" * bool(cell.departure)
        for cell in cells
    )
    notes = [f"Setting: {grid.profile.description}.", f"Fit: {'; '.join(fits)}."]
    if grid.profile.name == "paper":
        notes += [f"Unlike in some rows here, {c.departure}." for c in cells if c.departure]
    if grid.profile.settings:
        notes.append(f"Set for every run: {options_label(grid.profile.settings)}.")
    for cell in cells:
        if data := cell.data:
            facts = vars(data) | {"n_train": len(data.train), "n_test": len(data.test)}
            notes.append(f"{dataset_label(cell.dataset)}: {data_words(facts)}")
    if missing := dict.fromkeys(dataset_label(cell.dataset) for cell in cells if cell.missing):
        notes.append(f"Not found: {', '.join(missing)}.")
    return list(dict.fromkeys(notes))


def method_notes(grid: Any, results: pd.DataFrame) -> list[str]:
    """How settings were chosen, and what in the heads shown is our reading of their sources."""
    cells = list(results.cell.dropna())
    notes = [
        f"Chosen: {name.replace('_', ' ')} is the best of {', '.join(map(str, choice.values))} "
        f"on a held-out {grid.profile.held_out:.0%} of the training images, never on test images."
        for cell in cells
        for name, choice in cell.choices.items()
    ]
    for cell in cells:
        for name, value in cell.chosen.items():
            if len(tried := cell.choices[name].values) > 2 and value in (tried[0], tried[-1]):
                notes.append(f"{options_label({name: value})} is at an end of what was tried.")
    if grid.profile.normalisations and any(cell.head == "isice" for cell in cells):
        notes.append(grid.normalisation()[1])
    if CONTROL in set(results["head"]):
        notes.append(
            f"{head_label(CONTROL)} is our control: the precision matrix, normalised as in iSICE, "
            "with no step towards sparsity."
        )
    notes += [note for cell in cells for note in head_class(cell.head).footnotes(cell.options)]
    return list(dict.fromkeys(notes))


def _labels(cells: list[Any]) -> dict[str, str]:
    """Each method's label. Heads that share a label are told apart by their names."""
    labels = {
        cell.method.name: head_label(CONTROL)
        if cell.method.name == CONTROL
        else head_class(cell.head).label
        for cell in cells
    }
    taken = list(labels.values())
    return {
        name: f"{label} ({name})" if taken.count(label) > 1 else label
        for name, label in labels.items()
    }


def data_words(facts: Mapping[str, Any]) -> str:
    """A dataset in a sentence, from the keys that describe it in a run's result.json."""
    classes = f"{'a sample of ' * facts['is_sample']}{len(facts['classes']):,} classes"
    images = f"{facts['n_train']:,} training and {facts['n_test']:,} test images"
    return f"{classes}, {images}. Protocol: {facts['protocol']}."


def fit_words(config: Mapping[str, Any]) -> str:
    """How a run was fitted, from its resolved parameters."""
    if config.get("fit") == "probe":
        words = ["the probe, solved in closed form on a frozen backbone"]
    else:
        where = "on a frozen backbone" if config["freeze_backbone"] else "end to end"
        words = [f"gradient steps {where}, {config['epochs']} epoch{'s' * (config['epochs'] > 1)}"]
    words += [] if config["pretrained"] else ["random initial weights"]
    return ", ".join([*words, f"{config['image_size']} px"])

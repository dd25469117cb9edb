"""The report notebooks on made-up results, at the paper profile's full size."""

import json
import shutil
from pathlib import Path

import jupytext
import matplotlib as mpl
import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from test_grid import OWN_HEAD
from torch import nn

from spdlib import create_head
from spdlib.datasets import Dataset, Split
from spdlib.grid import PROFILES, Grid, listing
from spdlib.model import JoinedHead, Model
from spdlib.report import comparison, head_label
from spdlib.report.comparison import comparison_notes, side_by_side
from spdlib.report.heat_maps import heat_map
from spdlib.report.results import SCORES, load_results, method_notes, read_published, setting_notes

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    """A workbook whose datasets have the published sizes and no files. Tests may replace them."""
    shutil.copytree(ROOT / "data/published", tmp_path / "data/published")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    monkeypatch.chdir(tmp_path)
    found = {
        row.dataset: dataset(row.dataset, row.train)
        for row in read_published("datasets").itertuples()
    }

    def load(name, *args, **kwargs):
        if name not in found:
            raise FileNotFoundError(name)
        return found[name]

    monkeypatch.setattr(listing, "load_dataset", load)
    monkeypatch.setattr(Dataset, "fingerprint", lambda self: self.name)
    monkeypatch.setitem(
        PROFILES, "paper", PROFILES["paper"].model_copy(update={"normalisations": []})
    )
    return found


def dataset(name, size, is_sample=False):
    split = Split(range(size), range(size))
    return Dataset(name, Path(), ["a_1", "$b"], split, split, "a protocol", is_sample)


def finish(cells, top1, from_grid=True):
    for cell in cells:
        cell.folder.mkdir(parents=True, exist_ok=True)
        result = {score: top1(cell) + offset for offset, score in enumerate(SCORES)}
        result |= {"format_version": 1, "config": cell.resolved.model_dump(mode="json")}
        result |= {"classes": ["a"], "is_sample": False, "n_train": 1, "n_test": 1, "protocol": ""}
        (cell.folder / "result.json").write_text(json.dumps(result))
        right = (torch.arange(100) < top1(cell)).long()
        predictions = {"top_classes": right[:, None], "labels": torch.ones(100).long()}
        save_file(predictions, cell.folder / "predictions.safetensors")
        if from_grid:
            (cell.folder / "from_grid").touch()


def birds(grid, experiment="main", head="isice"):
    cells = [cell for cell in grid.cells(experiment) if cell.dataset == "birds"]
    return [c for c in cells if c.head == head and c.backbone in ("resnet18", "resnet50")]


def row(table, head, backbone="ResNet-50"):
    return table[(table["Backbone"] == backbone) & (table["Head"] == head_label(head))].iloc[0]


@pytest.fixture
def run_notebook(monkeypatch):
    """Execute a notebook's cells here, up to a heading. Figures are built but not rendered."""
    monkeypatch.setattr(comparison, "save_figure", lambda *args, **kwargs: None)
    monkeypatch.setattr("spdlib.report.save_figure", lambda *args, **kwargs: None)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))

    def run(name, until=None, **parameters):
        variables = {}
        with mpl.rc_context():
            for cell in jupytext.read(ROOT / f"notebooks/{name}.py").cells:
                if until and cell.source.startswith(until):
                    break
                if cell.cell_type == "code":
                    exec(cell.source, variables)
                if "parameters" in cell.metadata.get("tags", []):
                    variables |= parameters
        plt.close("all")
        return variables

    return run


def written(name, profile="paper"):
    return pd.read_csv(f"figures/{profile}/{name}.csv", dtype=str, keep_default_na=False)


@pytest.mark.parametrize("table", ["main", "matrix_size", "imagenet100", "sparsity"])
def test_every_published_number_is_shown_once_and_none_as_ours(table):
    results = load_results(Grid("paper"), table)
    for metric, published in read_published("accuracy").query("table == @table").groupby("metric"):
        shown = side_by_side(results, metric, digits=2)
        paper = shown.xs("paper", axis=1, level=1).stack().str.rstrip("†*")
        assert sorted(paper[~paper.isin(["", "–"])].astype(float)) == sorted(published.value)
        assert set(shown.xs("ours", axis=1, level=1).stack()) <= {"not run", ""}
        assert "iSICE, 0 iterations" in set(shown["Head"])


def test_seeds_are_averaged_and_compared_with_the_paper():
    grid = Grid("paper", seeds=3)
    finish(birds(grid, "matrix_size"), lambda cell: 84.0 + cell.seed)
    finish(birds(grid, "matrix_size", "precision")[:1], lambda cell: 80.0)
    table = side_by_side(load_results(grid, "matrix_size"))
    assert row(table, "isice")["Birds"].tolist() == ["85.0", "1.0", "3", "85.9", "-0.9"]
    assert row(table, "precision")["Birds"].tolist() == ["80.0", "", "1", "84.7", "-4.7"]
    assert row(table, "isqrt_cov")["Birds"].tolist() == ["not run", "", "", "84.3", ""]


@pytest.mark.parametrize(
    "profile, overrides, data",
    [
        ("quick", {}, None),
        ("paper", {}, dataset("birds", 5994, is_sample=True)),
        ("paper", {}, dataset("birds", 600)),
        ("paper", {"dim": 64}, None),
        ("paper", {"settings": {"epochs": 20}}, None),
        ("paper", {"settings": {"image_size": 224}}, None),
        ("paper", {"settings": {"accumulation_steps": 5}}, None),
        ("paper", {"settings": {"freeze_backbone": True, "epochs": 100}}, None),
        ("paper", {"settings": {"pretrained": False}}, None),
    ],
)
def test_no_difference_is_taken_from_another_experiment(datasets, profile, overrides, data):
    datasets["birds"] = data or datasets["birds"]
    grid = Grid(profile, **overrides)
    finish(birds(grid, "matrix_size"), lambda cell: 70.0)
    results = load_results(grid, "matrix_size")
    shown = side_by_side(results)["Birds"]
    assert list(shown) == ["ours", "paper"] and "70.0" in set(shown.ours)
    assert "85.9*" in set(shown.paper)
    assert any(note.startswith("* Another experiment") for note in comparison_notes(results))


def test_notes_name_samples_schedules_and_missing_data(datasets):
    datasets["birds"] = dataset("birds", 600, is_sample=True)
    del datasets["cars"]
    grid = Grid("paper", settings={"epochs": 3})
    notes = "\n".join(setting_notes(grid, load_results(grid, "iterations")))
    assert "Birds: a sample of 2 classes, 600 training" in notes
    assert "Fit: gradient steps end to end, 3 epochs, 448 px (not the published" in notes
    assert "Not found: Cars." in notes


def test_own_heads_and_runs_outside_the_grid_appear(run_notebook):
    Path("mine.py").write_text(OWN_HEAD)
    grid = Grid("quick", datasets=["birds"], own_heads=["mine.py:Max"])
    finish(birds(grid, head="mine.py:Max"), lambda cell: 61.0)
    assert side_by_side(load_results(grid, "main")).iloc[-1]["Birds", "ours"] == "61.0"

    finish(birds(grid), lambda cell: 50.0, from_grid=False)  # By hand, but a cell of the grid.
    steps = {"fit": "gradient", "epochs": 77, "learning_rate": 0.1}
    longer = Grid("quick", datasets=["birds"], own_heads=["mine.py:Max"], settings=steps)
    finish(birds(longer, head="mine.py:Max"), lambda cell: 62.0, from_grid=False)
    Path("mine.py").write_text("raise SystemExit")
    run_notebook("07_accuracy_tables", profile="quick", overrides={"datasets": ["birds"]})
    table = written("07_accuracy_tables_other_runs", "quick")
    assert table[["Head", "top-1"]].to_numpy().tolist() == [["mine.py:Max", "62.0"]]
    assert "77 epochs" in table.Training[0]
    assert table["Scored on"][0] == "test"


def test_a_table_has_only_the_rows_and_footnotes_that_were_asked_for_or_have_finished():
    grid = Grid("quick", datasets=["birds"], only={"heads": ["gap", "kp"]})
    finish(birds(grid, head="bcnn"), lambda cell: 61.0)
    table = comparison.save_comparison(grid, load_results(grid, "main"), "t", "figures", "")
    assert table.cells["Head"].tolist() == ["GAP", "BCNN", "KP"]
    assert table.cells["Birds", "ours"].tolist() == ["not run", "61.0", "not run"]
    assert "KP: " in table.markdown() and "NetVLAD" not in table.markdown()


@pytest.mark.parametrize("text, error", [("{", "damaged"), ('{"format_version": 99}', "newer")])
def test_an_unreadable_result_is_named(text, error):
    grid = Grid("paper")
    cell = grid.cells("heat_maps")[0]
    cell.folder.mkdir(parents=True)
    (cell.folder / "result.json").write_text(text)
    with pytest.raises(ValueError, match=f"{cell.run_id}.*{error}"):
        load_results(grid, "heat_maps")


def test_accuracy_notebook_averages_only_complete_rows(run_notebook):
    cells = [c for c in Grid("paper").cells("matrix_size") if c.backbone == "vgg16_bn"]
    cells = [c for c in cells if (c.head, c.dataset) != ("sice", "cars")]
    finish(cells, lambda cell: 84.0 if cell.dataset == "mit" else 88.0)
    run_notebook("07_accuracy_tables", profile="paper")
    table = written("07_accuracy_tables_matrix_size").set_index(["Backbone", "Head", "d"])
    average = table.filter(like="Average")
    assert average.loc["VGG-16", "iSICE", "256"].tolist() == ["87.0", "87.9", "-0.9"]
    assert average.loc["VGG-16", "SICE", "256"].tolist() == ["not run", "82.7", ""]
    scores = written("07_accuracy_tables_scores").iloc[0]
    assert (scores["last epoch"], scores["best epoch on the test set"]) == ("84.0", "85.0")


def test_gains_are_over_the_best_first_order_head_and_untrained_heads_stand_apart(run_notebook):
    overrides = {"datasets": ["birds"], "only": {"heads": ["gap", "gem", "isice", "attentive"]}}
    scores = {"gap": 60, "gem": 65, "attentive": 90, "isice": 67}
    cells = [cell for cell in Grid("quick", **overrides).cells("main") if cell.head in scores]
    finish(cells, lambda cell: scores[cell.head])
    run_notebook("07_accuracy_tables", "## The size", profile="quick", overrides=overrides)
    gains = written("07_accuracy_tables_gains", "quick").set_index("Method").Birds
    assert gains["Best first order"] == "65.0 (GeM)" and gains["iSICE"].startswith("'+2.0 (")
    apart = head_label("attentive")
    assert list(written("07_accuracy_tables_untrained", "quick").Head) == [apart]
    assert apart not in set(written("07_accuracy_tables_main", "quick").Head)


@pytest.mark.parametrize("along", [None, "iterations"])
def test_a_plot_shows_each_accuracy_with_its_interval(along, monkeypatch):
    grid, figures = Grid("quick", datasets=["birds"]), []
    finish(birds(grid, "iterations"), lambda cell: 50)
    monkeypatch.setattr(comparison, "save_figure", lambda fig, *_, **__: figures.append(fig))
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    comparison.plot_comparison(grid, load_results(grid, "iterations"), "f", "figures", "", along)
    (ax,) = figures[0].axes
    shown = ax.dataLim.intervaly if along else ax.dataLim.intervalx
    assert shown == pytest.approx([50 - 9.8, 50 + 9.8], abs=0.1)


def test_a_choice_at_the_end_of_its_range_is_named():
    grid = Grid("quick", datasets=["birds"])
    for cell, best in zip(grid.cells("modulators"), (0.01, 0.01, 0.3), strict=True):
        finish(cell.trials, lambda trial, best=best: 50 + (trial.config.learning_rate == best))
    notes = method_notes(grid, load_results(grid, "modulators"))
    assert [note.split(" is ")[0] for note in notes if "an end" in note] == ["learning rate = 0.3"]


def test_under_quick_both_widths_have_enough_positions():
    cells = Grid("quick", datasets=["birds"]).cells("matrix_size")
    assert {cell.dim for cell in cells if cell.head == "isice"} == {64, 128}
    assert all((cell.resolved.image_size // 32) ** 2 > cell.dim for cell in cells)


def test_sparsity_summary_is_across_lambda_not_seeds(run_notebook):
    cells = birds(Grid("paper", seeds=2), "sparsity")
    finish(cells, lambda cell: 80.0 + 7 * (cell.options.get("sparsity") == 1) + 10 * cell.seed)
    run_notebook("08_ablations", "## Iterations", profile="paper", overrides={"seeds": 2})
    summary = written("08_ablations_sparsity_summary").set_index(["Dataset", "Backbone"])
    expected = ["7 of 7", "86.00", f"{7**0.5:.2f}", f"{50**0.5:.2f}", "85.50", "0.51", "+0.50"]
    assert summary.loc["Birds", "ResNet-50"].tolist()[:7] == expected
    assert summary.loc["Cars", "VGG-16"]["mean"] == "not run"


@pytest.mark.parametrize("name", ["07_accuracy_tables", "08_ablations"])
def test_tables_render_with_no_dataset_at_all(run_notebook, datasets, name):
    datasets.clear()
    run_notebook(name, profile="quick")
    tables = [file.read_text(encoding="utf-8") for file in Path("figures/quick").glob("*.md")]
    assert sum("None of this profile's datasets was found" in table for table in tables) >= 5


@pytest.mark.parametrize("normalising, steps", [(20, 0), (0, 20)])
def test_findings_follow_the_numbers(run_notebook, normalising, steps):
    def top1(cell):
        return 50 + (cell.head == "isice") * (normalising + steps * (not cell.options))

    cells = [cell for cell in Grid("paper").cells("findings") if cell.dataset == "birds"]
    finish(cells, top1)
    summary = run_notebook("14_claims", "## 2.", profile="paper")["summary"]
    text = "\n".join(map("\n".join, summary.sentences.values()))
    gain, nothing = "+20.0 points on Birds, ResNet-50 (higher)", "+0.0 points"
    how = "at d = 256, by gradient steps"
    assert f"(0 iterations − Precision) {how}: {gain if normalising else nothing}" in text
    assert f"(iSICE − 0 iterations) {how}: {gain if steps else nothing}" in text
    assert f"change {5 * steps} of 500 predictions" in text
    assert f"further than the steps do in {int(not steps)} of 1" in text


def test_heat_map_of_average_pooling_is_the_class_activation_map():
    model, x = Model(nn.Identity(), create_head("gap", 4), 3).eval(), torch.rand(4, 5, 6)
    weights = model.classifier.weight.detach()
    activation = torch.einsum("c,chw->hw", weights[1] - weights.mean(0), x)
    heat, predicted = heat_map(model, x, 1)
    torch.testing.assert_close(heat, (activation - activation.mean()) / 30)
    assert predicted == model(x[None]).argmax()


def test_heat_map_follows_the_weights_of_the_positions():
    x, attention = torch.rand(4, 5, 6), torch.rand(1, 1, 5, 6) * (torch.rand(5, 6) > 0.3)
    head = JoinedHead({"last": 4}, "gap", None, {}, "learned", ["attention"])
    model = Model(nn.Identity(), head, 3).eval()
    model.backbone.register_forward_hook(lambda _, __, out: {"last": out, "attention": attention})
    weights, shares = model.classifier.weight.detach(), attention[0, 0] / attention.sum()
    activation = torch.einsum("c,chw->hw", weights[1] - weights.mean(0), x)
    expected = shares * (activation - (shares * activation).sum())
    torch.testing.assert_close(heat_map(model, x, 1)[0], expected)

"""The grid covers the papers, narrows as asked, and estimates what it will take."""

import json
import shutil
from contextlib import chdir
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from spdlib.backbone import create_backbone
from spdlib.grid import BestOf, Block, Experiment, Grid, Method, command, sweep
from spdlib.grid.experiment import find_notebooks
from spdlib.grid.plan import distinct, estimate, in_order, plan_table
from spdlib.grid.variables import Variables
from spdlib.heads import create_head, head_class, list_heads
from spdlib.model import Model

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "data" / "published"
OWN_HEAD = """
from torch import nn

class Max(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.out_features = dim

    def forward(self, x):
        return x.amax((2, 3))
"""


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    grid = Grid("paper", tmp_path_factory.mktemp("no_data"))
    with chdir(ROOT):
        assert grid.experiments
    return grid


@pytest.fixture(scope="module")
def everything(paper):
    return paper.select("all")


def write_photos(folder, count=2):
    random = np.random.default_rng(0)
    for split, label, number in np.ndindex(2, 3, count):
        file = Path(folder, ("train", "val")[split], "abc"[label], f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(file)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A user's folder, in a workbook with the notebooks and no data."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "notebooks", "notebooks")
    write_photos("my photos", 4)
    return "my photos"


def select(profile, overrides=None, **only):
    return Grid(profile, only=only, **overrides or {}).select()


def finish(cell, **result):
    cell.folder.mkdir(parents=True, exist_ok=True)
    (cell.folder / "result.json").write_text(json.dumps({"format_version": 1, **result}))


def experiment(*methods, **options):
    return Experiment("mine", Block(["birds"], ["resnet50"], methods), **options)


def test_every_published_accuracy_has_a_run(everything):
    planned = set()
    for cell in everything:
        if cell.options.keys() <= {"sparsity"}:
            sparsity = cell.resolved.head_options.get("sparsity")
            place = (cell.experiment, cell.dataset, cell.backbone, cell.head)
            planned |= {(*place, cell.dim, sparsity), (*place, cell.dim, None)}
            if cell.dim in (256, None) and not cell.options:
                planned.add((*place, None, None))
    table = pd.read_csv(PUBLISHED / "accuracy.csv").astype(object)
    columns = ["table", "dataset", "backbone", "head", "dim", "sparsity"]
    published = set(table.where(table.notna(), None)[columns].itertuples(index=False, name=None))
    assert len(published) > 300
    assert published - planned == set()


def test_every_published_cost_has_a_run(paper):
    table = pd.read_csv(PUBLISHED / "isice_cost.csv")
    planned = {(cell.head, "modulate" in cell.options) for cell in paper.cells("cost")}
    assert set(zip(table["head"], table["modulators"], strict=True)) <= planned


def test_the_control_stands_wherever_precision_and_isice_do(everything):
    def places(head, options):
        return {
            (cell.experiment, cell.dataset, cell.backbone, cell.dim, cell.seed)
            for cell in everything
            if cell.head == head and options in (None, cell.options)
        }

    both = places("precision", None) & places("isice", None)
    assert both and both <= places("isice", {"iterations": 0})


def test_each_backbone_and_head_takes_a_step(everything):
    pairs = sorted({(c.backbone, head_class(c.head).layers, c.head) for c in everything})
    images, labels = torch.randn(2, 3, 64, 64), torch.tensor([0, 1])
    for (name, layers), group in groupby(pairs, key=lambda pair: pair[:2]):
        backbone = create_backbone(name, pretrained=False, image_size=64, layers=layers)
        features = backbone(images)
        upstream = 0
        for *_, head in group:
            shared = features.detach().requires_grad_()
            model = Model(torch.nn.Identity(), create_head(head, backbone.out_channels, 32), 2)
            before = model.classifier.weight.detach().clone()
            torch.nn.functional.cross_entropy(model(shared), labels).backward()
            torch.optim.AdamW(model.parameters()).step()
            assert all(weight.isfinite().all() for weight in model.parameters()), (name, head)
            assert (model.classifier.weight - before).abs().max() > 5e-4, (name, head)
            assert shared.grad.isfinite().all() and shared.grad.any(), (name, head)
            upstream = upstream + shared.grad
        features.backward(upstream)
        first = next(backbone.parameters()).grad
        assert first.isfinite().all() and first.any(), name


def test_the_core_is_four_datasets_on_two_backbones(paper):
    core = paper.select()
    assert {cell.dataset for cell in core} == {"mit", "aircraft", "birds", "cars"}
    assert {cell.backbone for cell in core} == {"vgg16_bn", "resnet50"}
    assert {"iterations": 0} in [cell.options for cell in core]
    assert {"redro": 8} in [cell.options for cell in core]


def test_narrowing_replaces_the_core_axis_by_axis(photos):
    cells = select("paper", datasets=["dtd"], heads=["bcnn"])
    assert [(c.experiment, c.backbone, c.config.protocol) for c in cells] == [
        ("main", "vgg16_bn", "paper")
    ]
    assert len(select("paper", tables=["imagenet100"])) == 2 * 5


def test_tables_share_runs(photos):
    grid = Grid("quick", folders=[photos])

    def run(table, options):
        return next(c.run_id for c in grid.cells(table) if (c.head, c.options) == options)

    isice = run("main", ("isice", {}))
    assert isice == run("sparsity", ("isice", {"sparsity": 0.01})) == run("findings", ("isice", {}))
    assert isice != run("main", ("isice", {"iterations": 0}))


def test_the_demo_has_every_head_and_every_cell_can_be_built(photos):
    cells = Grid("demo", datasets=["mit"], folders=[photos]).select()
    built_in = [name for name in list_heads() if head_class(name).__module__.startswith("spdlib")]
    assert sorted({cell.head for cell in cells}) == built_in
    assert {"main", "redro", "modulators", "cost"} <= {cell.experiment for cell in cells}
    for cell in distinct(cells):
        create_head(cell.head, 512, cell.dim, **cell.options)


def test_variables_widen_the_grid(photos):
    Path("mine.py").write_text(OWN_HEAD)
    variables = {
        "FOLDERS": photos,
        "DATASETS": photos,
        "CLASSES": "a, c",
        "HEADS": "gap,mine.py:Max",
        "BACKBONES": "vgg16",
        "SEEDS": "2",
        "DIM": "64",
        "SET": "fit=gradient epochs=3 amp=false learning_rate=1e-4",
    }
    grid = Grid.of(command.parameters_of("quick", Variables(variables), find_notebooks()))
    own = [cell for cell in grid.select() if cell.head == "mine.py:Max"]
    assert [(c.dataset, c.backbone, c.dim, c.paper_dim, c.seed) for c in own] == [
        (photos, "vgg16_bn", 64, 256, seed) for seed in (0, 1)
    ]
    config = own[0].config
    assert (config.epochs, config.amp, config.learning_rate) == (3, False, 1e-4)
    assert config.freeze_backbone
    assert own[0].data.classes == ["a", "c"]


def test_a_folder_is_never_taken_for_one_of_the_papers_datasets(photos):
    Path(photos).rename("birds")
    cells = Grid("paper", folders=["birds"]).cells(experiment("gap"))
    assert {(c.dataset, c.config.dataset) for c in cells} == {
        ("birds", "birds"),
        ("birds (folder)", "folder"),
    }


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"NOTEBOOKS": "mine.py"}, "there is no notebook mine.py"),
        ({"TABLES": "mian"}, "unknown table 'mian'; choose from main"),
        ({"TIER": "most"}, "choose core or all"),
        ({"HEADS": "isice,ice"}, "(?s)left for ice.*heads: .*bcnn"),
        ({"DATASETS": "cub"}, "(?s)left for cub.*datasets: aircraft"),
        ({"BACKBONES": "resnet5"}, "unknown backbone"),
        ({"SEEDS": "0"}, "SEEDS must be an integer >= 1"),
        ({"DIM": "50"}, "multiple of 32"),
        ({"CLASSES": "a,b"}, "DATASETS=birds"),
        ({"SET": "epoch=3"}, "06_train has no parameter 'epoch'"),
        ({"SET": "seed=3"}, "the grid sets seed itself"),
        ({"SET": "amp"}, "key=value"),
        ({"FOLDERS": "a/x,b/x"}, "same name"),
        ({"FOLDERS": "nowhere"}, "nowhere"),
        ({"DATA": "my photos"}, "FOLDERS="),
    ],
)
def test_a_wrong_variable_is_named(variables, words, photos):
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        command.main("plan", "paper", Variables(variables))


def test_without_a_gpu_or_data_nothing_starts(photos, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for profile, variables, words in [
        ("paper", {}, "make quick"),
        ("quick", {}, "no dataset was found"),
        ("paper", {"SLURM": "time=5"}, r"mit \("),
    ]:
        with pytest.raises(ValueError, match=words):
            command.main("run", profile, Variables(variables))
    assert not Path("build").exists()


def test_the_estimate_counts_the_classifier_and_the_images(photos):
    def isice(dataset):
        return select("paper", datasets=[dataset], backbones=["resnet50"], heads=["isice"])[0]

    large, small = isice("inaturalist"), isice("birds")
    extra = estimate(large).memory - estimate(small).memory
    assert extra == 16 * (32_896 + 1) * (5_089 - 200)
    # ResNet-50 is known to take 4.1 billion multiply-adds at 224 pixels.
    backbone = 100 * (3 * 5_994 + 5_794) * 4 * 2 * 4.1e9
    assert estimate(small).flops == pytest.approx(backbone, rel=0.05)
    assert in_order([large, small])[0] is small


def test_finished_runs_calibrate_the_plan(photos, capsys):
    first, second = select(
        "quick", {"folders": [photos], "seeds": 2}, tables=["cost"], heads=["gap"]
    )
    finish(first, timings={"train": 7000, "test": 200})
    table = plan_table([first, second], "CPU")
    assert list(table["state"]) == ["done", "to do"]
    assert list(table["hours"]) == pytest.approx([2, 2])

    variables = Variables({"DATASETS": "cars", "HEADS": "gap", "BACKBONES": "resnet50"})
    command.main("plan", "paper", variables)
    printed = capsys.readouterr().out
    assert "cars (1 runs)" in printed and "assumed" in printed


def test_the_plan_builds_a_head_with_its_options(photos):
    Path("mine.py").write_text(
        OWN_HEAD.replace("self, dim)", "self, dim, times)").replace("= dim", "= dim * times")
    )
    rows = [Method("mine.py:Max", dim=8, head_options={"times": times}) for times in (1, 3)]
    cells = Grid("paper").cells(experiment(*rows))
    small, large = plan_table(cells, "GPU")["disk GB"]
    assert (large - small) * 1e9 == pytest.approx(4 * 16 * 200)


def test_isice_waits_for_the_trials_of_its_normalisation(photos, monkeypatch, capsys):
    write_photos("data/birds", 4)
    scores, rounds = {"root_trace": 50, "trace": 40, "covariance": 60}, []

    def run_locally(tasks, workers):
        rounds.extend([[task.parameters for task in tasks]] if tasks else [])
        for task in tasks:
            top1 = scores.get(task.parameters["head_options"].get("normalise"), 0)
            finish(task, top1=top1, timings={"train": 1, "test": 1})
        return []

    monkeypatch.setattr(command.runner, "run_locally", run_locally)
    variables = {"DATASETS": "birds", "TABLES": "main", "HEADS": "gap,isqrt_cov,isice"}
    variables |= {"BACKBONES": "vgg16", "SET": "device=cpu"}
    command.main("plan", "paper", Variables(variables))
    plan = capsys.readouterr().out
    assert all(
        f"normalise={name} " in line
        for name, line in zip(scores, plan.splitlines()[1:4], strict=True)
    )

    command.main("train", "paper", Variables(variables))
    first, second = rounds
    assert [(run["head"], run.get("val_fraction")) for run in first] == [
        *[("isice", 0.25)] * 3,
        ("isqrt_cov", None),
    ]
    assert [run["head_options"].get("normalise") for run in second] == [*["covariance"] * 2, None]
    assert "normalise=covariance, the best on held-out" in capsys.readouterr().out

    command.main("train", "paper", Variables(variables | {"SET": "device=cpu normalise=trace"}))
    assert [run["head_options"]["normalise"] for run in rounds[2]] == ["trace"] * 2


def test_without_birds_isice_keeps_its_default_and_says_so(photos):
    write_photos("data/cars", 4)
    grid = Grid("paper")
    (cell,) = grid.cells(Experiment("mine", Block(["cars"], ["resnet50"], ["isice"])))
    assert cell.run_id and cell.resolved.head_options["normalise"] == "root_trace"
    assert "need Birds" in grid.normalisation()[1]


def test_a_users_setting_replaces_the_profiles_setting_for_a_dataset(photos):
    (cell,) = select(
        "paper", {"settings": {"protocol": "official"}}, datasets=["dtd"], heads=["bcnn"]
    )
    assert cell.config.protocol == "official"


def test_a_sweep_takes_options_and_parameters_and_outranks_set(photos):
    grid = Grid("quick", folders=[photos], settings={"image_size": 96})
    cells = grid.cells(experiment(*sweep("isice", sparsity=[0.1, 1.0], image_size=[32, 64])))
    assert [(c.options["sparsity"], c.config.image_size) for c in cells] == [
        (sparsity, size) for sparsity in (0.1, 1.0) for size in (32, 64)
    ]
    assert len({cell.run_id for cell in cells}) == 4


def test_a_setting_that_a_probe_ignores_makes_the_whole_table_take_gradient_steps(photos):
    grid = Grid("quick", folders=[photos])
    cells = grid.cells(experiment("gap", *sweep("isice", learning_rate=[0.1, 0.01])))
    assert [cell.config.fit for cell in cells] == ["gradient"] * 3
    assert [len(cell.trials) for cell in cells] == [len(grid.profile.learning_rates), 0, 0]


def test_a_setting_is_chosen_for_each_head_on_training_images_alone(photos):
    grid = Grid("quick", folders=[photos], seeds=2)
    settings = {"learning_rate": BestOf(0.1, 0.2, 0.3)}
    mine = experiment("gap", "isice", settings=settings)
    cells = grid.cells(mine)
    assert [cell.run_id for cell in cells] == [None] * 4
    assert len(distinct(cells)) == 2 * 3 + 4
    for cell, scores in zip(cells[::2], [(50, 70, 70), (50, 60, 70)], strict=True):
        for trial, score in zip(cell.trials, scores, strict=True):
            assert set(trial.data.test.paths) < set(cell.data.train.paths)
            finish(trial, top1=score)
    cells = grid.cells(mine)
    assert [cell.config.learning_rate for cell in cells] == [0.2, 0.2, 0.3, 0.3]
    assert len({cell.run_id for cell in cells}) == 4
    assert not any(cell.config.val_fraction for cell in cells)
    with pytest.raises(ValueError, match="would also score it"):
        Grid("quick", folders=[photos], settings={"val_fraction": 0.25}).cells(mine)


def test_quick_states_the_widths_that_run_and_repeats_no_row(photos):
    grid = Grid("quick", folders=[photos], seeds=3)
    wide = grid.cells(experiment(*sweep("mpn_cov", dim=[256, 512, 1024])))
    assert [cell.dim for cell in wide] == [256, 512]
    rows = [(c.head, c.dim) for c in grid.cells(experiment("isice", Method("isice"), "sice"))]
    assert rows == [("isice", 256), ("sice", 128)]


def test_a_new_notebook_joins_the_grid_and_its_mistakes_name_it(photos):
    example = (ROOT / "examples/my_experiment.py").read_text()
    shutil.copytree(ROOT / "examples", "examples")
    Path("notebooks/mine.py").write_text(example)
    assert "my_head" in {cell.experiment for cell in select("quick", {"folders": [photos]})}
    for old, new, words in [('"my_head", B', '"main", B', "two exp"), ("Best", "Worst", "Import")]:
        Path("notebooks/mine.py").write_text(example.replace(old, new))
        with pytest.raises(ValueError, match=f"{words}.*mine.py|mine.py.*{words}"):
            Grid("paper").select()


def test_set_reads_json_python_constants_and_text():
    text = """a=1e-3 b=false c=True d=None e=x,y f='{"g": [1]}' 'h=two words'"""
    expected = {"a": 0.001, "b": False, "c": True, "d": None, "e": "x,y", "f": {"g": [1]}}
    assert Variables({"SET": text}).settings == expected | {"h": "two words"}

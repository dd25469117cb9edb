import shutil
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from papermill.translators import translate_parameters
from tiny_runs import write_images
from traitlets.config import Config

from spdlib.notebook import check_parameters
from spdlib.training import RunConfig, run_id
from spdlib.training.config import ADDITIONS


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def identify(images):
    base = {"dataset": "folder", "data_root": images, "backbone": "resnet50", "head": "mpn_cov"}
    return lambda **changes: run_id(RunConfig(**base | changes))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"backbone": "vgg16"}, (1.2e-4, 5, 1e-4, 0, 65, 100, (15, 30), 448)),
        ({"backbone": "resnext101"}, (1.2e-4, 5, 1e-4, 1e-4, 50, 100, (15, 30), 448)),
        ({"backbone": "swin_tiny"}, (5e-5, 1, 0.05, 0.05, 50, 100, (15, 30), 448)),
        ({"pretrained": False}, (1e-2, 1, 1e-4, 1e-4, 50, 100, (15, 30, 45), 448)),
        (
            {"dataset": "imagenet100", "epochs": 20, "weight_decay": 0},
            (1.2e-4, 5, 0, 1e-4, 50, 20, (15,), 224),
        ),
    ],
)
def test_the_published_recipe_fills_what_is_unset(settings, expected):
    config = RunConfig(**{"dataset": "birds"} | settings)
    assert astuple(config.recipe) == expected
    assert RunConfig.model_validate_json(config.resolved().model_dump_json()) == config.resolved()


def test_equivalent_runs_share_an_id(identify, images, tmp_path):
    spellings = [
        {"head_options": {"redro": 1}},
        {"head_options": '{"power": 0.5}'},
        {"head_options": {"ridge": "1e-3"}},
        {"backbone": "resnet50.tv_in1k"},
        {"dim": 256, "epochs": 100, "classifier_factor": 5, "milestones": "[30, 15, 200]"},
        {"workers": 3, "device": "cuda:1", "compile": True, "runs_dir": "elsewhere"},
        {"data_root": shutil.copytree(images, tmp_path / "moved")},
    ]
    assert {identify(**spelling) for spelling in spellings} == {identify()}
    assert identify().startswith("folder-resnet50-mpn_cov-s0-")


def test_whatever_changes_the_result_changes_the_id(identify, tmp_path):
    changes = {
        "data_root": write_images(tmp_path, seed=1),
        "classes": ["a_red", "c_blue"],
        "val_fraction": 0.25,
        "backbone": "resnet50.a1_in1k",
        "pretrained": False,
        "freeze_backbone": True,
        "head": "deepcov",
        "head_options": {"redro": 2},
        "dim": None,
        "image_size": 64,
        "epochs": 99,
        "batch_size": 8,
        "learning_rate": 0.1,
        "classifier_factor": 2,
        "weight_decay": 0,
        "classifier_weight_decay": 0,
        "milestones": [],
        "accumulation_steps": 2,
        "freeze_batch_norm": True,
        "amp": False,
        "seed": 1,
        "fit": "probe",
        "sources": "last,previous",
        "weighting": "centre",
        "flip": True,
        "weights": __file__,
    }
    tested_elsewhere = {"penalty", "start_from", "labels_from", "test_split", "tensorboard"}
    tested_elsewhere |= ADDITIONS | {"groups_from", "exclude"}
    others = tested_elsewhere | {"dataset", "protocol", "device", "workers", "compile", "runs_dir"}
    assert changes.keys() | others == RunConfig.model_fields.keys()
    hashes = {identify(**{name: value})[-12:] for name, value in changes.items()}
    assert len(hashes | {identify()[-12:]}) == len(changes) + 1


def test_a_users_head_is_identified_by_its_source(identify, tmp_path):
    source = "import torch\nclass Mine(torch.nn.Module):\n    def __init__(self, channels): ...\n"
    ids = []
    for name, text in [("a.py", source), ("b.py", source), ("a.py", source + "X = 1\n")]:
        (tmp_path / name).write_text(text)
        ids.append(identify(head=f"{tmp_path / name}:Mine"))
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "epoch\n.*not permitted"),
        ({"epochs": 0}, "epochs\n.*greater than or equal to 1"),
        ({"epochs": True}, "epochs\n.*not a True/False"),
        ({"epochs": 2.5}, "epochs\n.*integer"),
        ({"amp": "maybe"}, "amp\n.*boolean"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"dataset": "bird"}, "unknown dataset 'bird'.*birds"),
        ({"head": "icise"}, "unknown head 'icise'.*isice"),
        ({"head_options": "iterations=3"}, "head_options\n.*expected JSON"),
        ({"head_options": {"iteration": 3}}, "no option 'iteration'.*iterations"),
        ({"head_options": {"dim": 3}}, "dim is a parameter of its own"),
        ({"dim": "wide"}, "dim must be an integer"),
        ({"image_size": 2080}, "image_size\n.*2048"),
        ({"device": "gpu"}, "device\n.*cuda"),
        ({"backbone": "../x.y"}, "backbone"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RunConfig(**settings)


def test_listing_runs_imports_neither_timm_nor_torchvision(images):
    code = (
        "import sys; from spdlib.training import RunConfig, run_id;"
        "run_id(RunConfig(dataset='folder', data_root=sys.argv[1], backbone='vgg16'));"
        "assert not {'timm', 'torchvision'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, images], check=True)


@pytest.fixture
def inject(monkeypatch, tmp_path):
    """Run a parameters cell, papermill's cell and the guard; return the notebook's variables."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    monkeypatch.setattr("spdlib.notebook.get_ipython", lambda: shell)

    def run(**parameters):
        shell.run_cell("amp = True\nseed: int = 0\nnote = 'a=b'", store_history=True)
        shell.run_cell(translate_parameters("python3", "python", parameters), store_history=True)
        check_parameters()
        return shell.user_ns

    return run


def test_the_guard_converts_and_refuses(inject):
    assert inject(amp="false", note="c=d")["amp"] is False
    with pytest.raises(ValueError, match=r"unknown parameter 'sed'.*amp, seed, note"):
        inject(sed=1)
    for wrong in ("many", True, 0.5):
        with pytest.raises(TypeError, match="seed must be of type int"):
            inject(seed=wrong)
    assert inject(seed=3)["seed"] == 3  # earlier notebooks in the same kernel don't count


def test_the_guard_leaves_the_notebooks_folder_once(tmp_path, monkeypatch):
    root = tmp_path / "notebooks"
    (root / "notebooks").mkdir(parents=True)
    monkeypatch.chdir(root / "notebooks")
    check_parameters()
    check_parameters()
    assert Path.cwd().samefile(root)

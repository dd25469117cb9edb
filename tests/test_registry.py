import copy
import linecache
import re
import runpy
import subprocess
import sys

import pytest
import torch

import spdlib
from spdlib import create_head, list_heads, register_head
from spdlib.heads import head_class, head_order, head_source, registry

OWN = """
import torch

class Mine(torch.nn.Module):
    def __init__(self, channels, gain: float = {gain}):
        super().__init__()
        self.out_features, self.gain = channels, gain

    def forward(self, x):
        return self.gain * x.amax((2, 3))
"""


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("isise", {}, "unknown head 'isise'; choose from attentive, bcnn"),
        ("isice", {"sparsty": 1}, "no option 'sparsty'; it accepts: dim, sparsity"),
        ("isice", {"sparsity": -1}, "sparsity must be a finite number >= 0, got -1"),
        ("isice", {"step_size": float("nan")}, "step_size must be a finite number"),
        ("isice", {"step_size": "1"}, "step_size must be a finite number >= 0, got '1'"),
        ("isice", {"iterations": 2.5}, "iterations must be an integer >= 0"),
        ("isice", {"iterations": True}, "iterations must be an integer >= 0"),
        ("isice", {"modulate": True}, "modulate must be one of"),
        ("isice", {"beta": 0.1}, "needs modulate"),
        ("isice", {"modulate": "both", "iterations": 0}, "need iterations >= 1"),
        ("precision", {"iterations": 65}, "an integer from 0 to 64"),
        ("isice", {"dim": 0}, "dim must be an integer >= 1"),
        ("isice", {"dim": "64"}, "dim must be an integer >= 1"),
        ("mpn_cov", {"dim": 10, "redro": 4}, "redro=4 must divide the width 10: one of [1, 2, 5"),
        ("isice", {"redro": 2}, "can't take redro; these can: deepcov, deepkspd"),
        ("absent.py:Mine", {}, "absent.py does not exist"),
    ],
)
def test_bad_settings_are_named(name, options, words):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=re.escape(words)):
        create_head(name, 8, **options)


@pytest.mark.parametrize(
    "shape", [(8, 3, 3), (2, 3, 3, 8), (2, 8, 0, 3), (2, 8), (2, 8, 1, 1, 1, 1)]
)
def test_a_wrong_shape_is_named(shape):
    with pytest.raises(ValueError, match=re.escape(f"(batch, 8, height, width), got {shape}")):
        create_head("isice", 8)(torch.zeros(shape))


def test_integer_features_are_refused():
    with pytest.raises(TypeError, match="floating-point"):
        create_head("gap", 8)(torch.zeros(1, 8, 2, 2, dtype=torch.uint8))


def test_default_widths():
    assert create_head("gap", 512).out_features == 512
    assert create_head("isice", 512).out_features == 32_896


def test_half_precision_features_pass_a_float32_reduction():
    head, x = create_head("isqrt_cov", 8, dim=4), torch.randn(2, 8, 3, 3).half()
    assert torch.equal(head(x), head(x.float()))


def test_a_head_first_used_under_inference_mode_still_trains():
    head, x = create_head("isice", 41, dim=None), torch.randn(1, 41, 3, 3)
    with torch.inference_mode():
        head(x)
    head(x.requires_grad_()).sum().backward()
    assert x.grad.any()


def test_a_head_with_a_pending_penalty_can_be_copied():
    head = create_head("isice", 8, dim=None, modulate="both", beta=0.1)
    head(torch.randn(2, 8, 3, 3))
    assert head.penalty > 0
    assert copy.deepcopy(head).penalty == 0


def test_an_edited_file_gives_the_edited_head(tmp_path):
    file, x = tmp_path / "my file.py", torch.ones(1, 2, 1, 1)
    for gain in (2.0, 3.0):
        file.write_text(OWN.format(gain=gain))
        assert create_head(f"{file}:Mine", 2, dim=None)(x).tolist() == [[gain, gain]]
        assert head_source(f"{file}:Mine") == file.read_text()
    with pytest.raises(ValueError, match="defines no class 'Yours'"):
        create_head(f"{file}:Yours", 2)


def test_registering(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    for gain in (2.0, 3.0):  # As when a notebook's cell is run again.
        namespace = {"__name__": __name__}
        exec(OWN.format(gain=gain), namespace)
        register_head("mine")(namespace["Mine"])
    assert "mine" in list_heads()
    assert create_head("mine", 1, dim=None)(torch.ones(1, 1, 1, 1)).item() == 3
    with pytest.raises(ValueError, match="already registered"):
        register_head("gap")(namespace["Mine"])
    with pytest.raises(ValueError, match="expected a name"):
        register_head(namespace["Mine"])


def test_a_registered_heads_source_is_that_of_the_class_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    file = tmp_path / "mine.py"
    for gain in (2.0, 30.0):
        file.write_text(OWN.format(gain=gain))
        register_head("mine")(runpy.run_path(str(file))["Mine"])
        file.write_text("edited, but not loaded again")
        assert head_source("mine") == OWN.format(gain=gain)


def test_a_head_from_a_notebook_cell_has_that_cell_as_its_source(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    cell, name = OWN.format(gain=2.0), "<cell 1>"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    namespace = {"__name__": "a_notebook"}
    exec(compile(cell, name, "exec"), namespace)
    register_head("mine")(namespace["Mine"])
    assert head_source("mine") == cell


def test_heads_import_torch_alone():
    script = "import sys, spdlib; spdlib.create_head('isice', 8); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"timm", "torchvision", "pydantic", "pandas", "torch._dynamo"} & set(modules)


def test_every_public_name_exists():
    assert all(callable(getattr(spdlib, name)) for name in spdlib.__all__)


@pytest.mark.parametrize(
    "statement",
    ["from own_tools.gains import GAIN", "import own_tools\nGAIN = own_tools.GAIN"],
    ids=["by name", "through a relative import"],
)
def test_editing_an_imported_file_changes_the_head_and_its_source(statement, tmp_path):
    file, package = tmp_path / "mine.py", tmp_path / "own_tools"
    file.write_text(statement + OWN.format(gain="GAIN"))
    package.mkdir()
    (package / "__init__.py").write_text("from .gains import GAIN")
    for gain in (2.0, 3.0):
        (package / "gains.py").write_text(f"import json, numpy, spdlib\nGAIN = {gain}")
        assert create_head(f"{file}:Mine", 1, dim=None)(torch.ones(1, 1, 1, 1)).item() == gain
        texts = [path.read_text() for path in (file, package / "__init__.py", package / "gains.py")]
        assert head_source(f"{file}:Mine") == "".join(texts)


def test_labels_footnotes_and_order(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(OWN.format(gain=1.0))
    mine = f"{file}:Mine"
    assert [head_class(name).label for name in ("isice", mine)] == ["iSICE", "Mine"]
    assert type("Variant", (head_class("isice"),), {}).label == "Variant"
    assert head_class("isice").footnotes({}) == []
    assert head_class("isice").footnotes({"modulate": "both"})[0].startswith("Modulators")
    notes = head_class("deepcov").footnotes({"redro": 2})
    assert [note.partition(":")[0] for note in notes] == ["DeepCOV", "ReDro"]
    rows = sorted([mine, *list_heads()], key=head_order)
    assert [rows[0], *rows[-2:]] == ["gap", "isice", mine]


@pytest.mark.parametrize("name", list_heads())
def test_reset_parameters_draws_what_a_new_head_would(name):
    head, states = create_head(name, 16, dim=None), []
    for tensor in head.state_dict().values():
        tensor.fill_(7)
    for build in (lambda: head.reset_parameters() or head, lambda: create_head(name, 16, dim=None)):
        torch.manual_seed(1)
        states.append(build().state_dict())
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("name", ["gem", "cbp", "netvlad", "deepkspd", "attentive"])
def test_from_pretrained_starts_a_new_head_and_keeps_a_saved_one(name, tmp_path):
    transformers = pytest.importorskip("transformers")

    class WithHead(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.bert, self.head = transformers.BertModel(config), create_head(name, 8, dim=None)
            self.post_init()

    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "bare")
    model, usual = WithHead.from_pretrained(tmp_path / "bare"), create_head(name, 8, dim=None)
    for key, tensor in usual.state_dict().items():
        size = model.head.state_dict()[key].float().norm().item()
        assert size == pytest.approx(tensor.float().norm().item(), rel=0.6)
    for parameter in model.head.parameters():
        parameter.data += 1
    model.save_pretrained(tmp_path / "trained")
    loaded = WithHead.from_pretrained(tmp_path / "trained")
    torch.testing.assert_close(loaded.head.state_dict(), model.head.state_dict())

"""The whole of `make compare`: beside the short script that it replaces, and its checks' share."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from spdlib import scaffold
from spdlib.benchmark.checks import KINDS, write_files
from spdlib.benchmark.layers import Row
from spdlib.datasets import load_dataset, recognise
from spdlib.datasets.demo import PHOTOGRAPHS, patch_boxes, photograph

#: timm's pooled features, standardised, into a logistic regression with a cross-validated penalty.
SCRIPT = """
import json, sys, timm, torch
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

name, (train, train_labels, test, test_labels) = sys.argv[1], json.load(sys.stdin)
size = {"img_size": 224} if name.startswith("vit") else {}
model = timm.create_model(name, pretrained=True, num_classes=0, **size).eval()
config = timm.data.resolve_model_data_config(model) | {"input_size": 224, "crop_pct": 1}
view = timm.data.create_transform(**config | {"crop_mode": "squash"})

@torch.no_grad()
def features(paths):
    batches = (paths[start : start + 32] for start in range(0, len(paths), 32))
    images = ([view(Image.open(path).convert("RGB")) for path in batch] for batch in batches)
    return torch.cat([model(torch.stack(batch)) for batch in images]).numpy()

classifier = make_pipeline(StandardScaler(), LogisticRegressionCV())
print(100 * classifier.fit(features(train), train_labels).score(features(test), test_labels))
"""

SETS = [*((kind, 1000) for kind in KINDS), ("JPEG 500×375", 10_000)]
#: These go into the notebook's first cell of code, and after its last.
START_METER = "\n# %%\nfrom spdlib.benchmark.checks import Meter\n\nmeter = Meter()\n"
READ_METER = "\n# %%\nmeter.write(comparison, Path('meter.json'))\n"


def against_a_script(data: Path | None = None, backbone: str = "resnet18.a1_in1k") -> Iterator[Row]:
    """CPU seconds from a cold start, and test accuracy, on `data` or on 1,000 built-in JPEGs."""
    with tempfile.TemporaryDirectory() as scratch:
        workbook = Path(scratch)
        data = data.resolve() if data else _write_photographs(workbook / "photographs")
        dataset = load_dataset(recognise(data), data)
        lists: list[list] = []
        for split in (dataset.train, dataset.test):
            lists += [[str(dataset.root / path) for path in split.paths], split.labels]
        _write_workbook(workbook)

        script = [sys.executable, "-W", "ignore", "-c", SCRIPT, backbone]
        theirs, accuracy = _cpu_seconds(script, workbook, json.dumps(lists))
        ours, _ = _cpu_seconds(
            ["make", "compare", f"DATA={data}", f"BACKBONES={backbone}"], workbook
        )
        summary = json.loads((workbook / "build/compare/summary.json").read_bytes())
    yield {
        "images": len(dataset.images),
        "backbone": backbone,
        "script s": theirs,
        "make compare s": ours,
        "× script": ours / theirs,
        "script's top-1": float(accuracy),
        "our top-1": summary["test_accuracy"],
        "winner": f"{summary['head']} on {'+'.join(summary['sources'])}",
    }


def cost_of_checks(
    sets: Sequence[tuple[str, int]] = SETS, backbone: str = "resnet18.a1_in1k"
) -> Iterator[Row]:
    """What the checks add to a cold `make compare`, on each (kind of file, number of images)."""
    for kind, count in sets:
        with tempfile.TemporaryDirectory() as scratch:
            workbook = Path(scratch)
            size = write_files(workbook / "images", kind, count)
            _write_workbook(workbook)
            notebook = workbook / "notebooks/11_your_images.py"
            source = notebook.read_text(encoding="utf-8").replace("\n# %%\n", START_METER, 1)
            notebook.write_text(source + READ_METER, encoding="utf-8")
            command = ["make", "compare", "DATA=images", f"BACKBONES={backbone}"]
            whole, _ = _cpu_seconds(command, workbook)
            meter = json.loads((workbook / "meter.json").read_bytes())
        whole, checks = whole - meter["spared"], meter["checks"] - meter["spared"]
        yield {
            "files": kind,
            "images": count,
            "MB each": size / count / 1e6,
            "make compare s": whole,
            "checks s": checks,
            "% added": 100 * checks / (whole - checks),
            "decoded once": meter["decoded once"],
            "peak GB": meter["peak bytes"] / 1e9,
        }


def _write_workbook(folder: Path) -> None:
    for name, content in scaffold.workbook_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _cpu_seconds(command: list[str], folder: Path, text: str = "") -> tuple[float, str]:
    """The CPU time of a command and of all its children, on the CPU alone, and what it printed."""

    def spent() -> float:
        times = psutil.Process().cpu_times()
        return times.children_user + times.children_system

    environment = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(folder / "cache")}
    environment["HF_HOME"] = HF_HOME  # The weights stay where they are.
    before = spent()
    done = subprocess.run(
        command, cwd=folder, env=environment, input=text, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return spent() - before, done.stdout


def _write_photographs(root: Path) -> Path:
    """The demo's kind of patches, as many and as large as a small set of photographs."""
    for name in PHOTOGRAPHS:
        source = photograph(name)
        for split, count in {"train": 60, "test": 40}.items():
            (root / split / name).mkdir(parents=True)
            boxes = dict.fromkeys(
                box for box, _ in zip(patch_boxes(source, split), range(999), strict=False)
            )
            for number, box in enumerate(list(boxes)[:count]):
                source.resize((500, 375), box=box).save(root / split / name / f"{number}.jpg")
    return root

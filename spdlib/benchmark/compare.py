"""The whole of `make compare`, beside the short script that it replaces."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from spdlib.benchmark.layers import Row
from spdlib.cli.workbook import workbook_files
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

BACKBONE = "vit_small_patch14_dinov2.lvd142m"


def against_a_script(data: Path | None = None, backbone: str = BACKBONE) -> Row:
    """CPU seconds from a cold start, and test accuracy, on `data` or on 1,000 built-in JPEGs."""
    with tempfile.TemporaryDirectory() as scratch:
        workbook = Path(scratch)
        data = data.resolve() if data else _write_photographs(workbook / "photographs")
        dataset = load_dataset(recognise(data), data)
        lists: list[list] = []
        for split in (dataset.train, dataset.test):
            lists += [[str(dataset.root / path) for path in split.paths], split.labels]
        for name, content in workbook_files().items():
            (workbook / name).parent.mkdir(parents=True, exist_ok=True)
            (workbook / name).write_bytes(content)

        script = [sys.executable, "-W", "ignore", "-c", SCRIPT, backbone]
        theirs, accuracy = _cpu_seconds(script, workbook, json.dumps(lists))
        ours, _ = _cpu_seconds(
            ["make", "compare", f"DATA={data}", f"BACKBONES={backbone}"], workbook
        )
        summary = json.loads((workbook / "build/compare/summary.json").read_bytes())
    return {
        "images": len(dataset.images),
        "backbone": backbone,
        "script s": theirs,
        "make compare s": ours,
        "× script": ours / theirs,
        "script's top-1": float(accuracy),
        "our top-1": summary["test_accuracy"],
    }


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

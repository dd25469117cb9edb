"""A run's id, which names its folder."""

from pathlib import Path

from spdlib.backbone import outline
from spdlib.datasets import Dataset
from spdlib.heads import head_class, head_source, identifying_options
from spdlib.store import digest, read_result
from spdlib.training.config import ADDITIONS, SELECTION, RunConfig

#: Raise this when a change to spdlib changes what a run computes: every run then gets a new id.
NUMERICS_VERSION = 1

_MACHINE = ("device", "workers", "compile", "tensorboard", "runs_dir")
#: At these values the parameters stay out of the id, so runs from before they existed keep theirs.
_LATER = {"fit": "gradient", "sources": ["last"], "penalty": None, "start_from": None}
_LATER |= {name: RunConfig.model_fields[name].default for name in ADDITIONS}


def run_id(config: RunConfig, dataset: Dataset | None = None) -> str:
    """A readable prefix, and a hash of all that changes the run's result and of nothing else."""
    config, dataset = config.resolved(), dataset or config.load_dataset()
    # The dataset's fingerprint stands for the parameters that select its files.
    settings = config.model_dump(mode="json", exclude={*SELECTION, *_MACHINE})
    settings = {k: v for k, v in settings.items() if k not in _LATER or v != _LATER[k]}
    settings["head_options"] = identifying_options(config.head, settings["head_options"])
    settings["numerics"] = NUMERICS_VERSION
    if (source := head_source(config.head)) is not None:
        settings |= {"head": head_class(config.head).__name__, "head_source": source}
    if config.start_from:
        settings["start_from"] = read_result(config.start_from)["run_id"]
    if config.fit == "probe" and dataset.val:
        settings["val"] = [dataset.split_hash(dataset.val), dataset.val.labels]
    if outline(config.backbone).late_norm:
        settings["late_norm"] = True

    def name(files: str) -> str:
        prefix = f"{config.dataset}-{config.backbone.partition('.')[0]}-{settings['head']}"
        return f"{prefix}-s{config.seed}-{digest(settings | {'files': files})}"

    # Format 1 hashed only a sample of a published dataset's images. Such a run stays ours unless
    # an image has been written since.
    current, earlier = name(dataset.fingerprint()), name(dataset.sampled_fingerprint())
    if earlier != current and _images_predate(config.runs_dir / earlier, dataset):
        return earlier
    return current


def _images_predate(run_folder: Path, dataset: Dataset) -> bool:
    saved = [file for file in ("result.json", "checkpoint.pt") if (run_folder / file).is_file()]
    if not saved:
        return False
    written = (run_folder / saved[0]).stat().st_mtime
    images = (dataset.root / path for path in dataset.images.paths)
    return all(image.is_file() and image.stat().st_mtime <= written for image in images)

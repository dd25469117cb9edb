"""Download the papers' datasets: python -m spdlib.datasets.download DATA [names]."""

import argparse
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from spdlib.datasets.catalog import OFFICIAL
from spdlib.datasets.checks import check_images
from spdlib.datasets.fetch import fetch, unpack
from spdlib.datasets.load import load_dataset
from spdlib.datasets.record import Counts


def download(name: str, data: Path) -> Path:
    """Put a dataset in `data / name`, which appears only once it is whole and checked."""
    folder, archives, draft = data / name, data / "archives", data / f".unpacking-{name}"
    archives.mkdir(parents=True, exist_ok=True)
    with FileLock(archives / f".{name}.lock"):
        if folder.exists() and any(folder.iterdir()):
            raise OSError(f"{folder} exists but isn't the whole dataset; move it away and retry")
        shutil.rmtree(draft, ignore_errors=True)  # left by a run that was killed
        files = {s: archives / s.url.rpartition("/")[2] for s in OFFICIAL[name].sources}
        fetched = sum(f.stat().st_size for p in files.values() for f in archives.glob(f"{p.name}*"))
        needed = 2 * sum(source.gigabytes for source in files) - fetched / 1e9
        if (free := shutil.disk_usage(data).free / 1e9) < needed:
            raise OSError(f"it needs {needed:.0f} GB with its archives; {data} has {free:.0f} GB")
        for source, file in files.items():
            fetch(source.url, file, source.checksums)
        try:
            for source, file in files.items():
                unpack(file, draft / name / source.into)
            _verify(name, draft, [file for source, file in files.items() if not source.checksums])
            (draft / name).replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _verify(name: str, data: Path, unchecked: list[Path]) -> None:
    """Some files have no published checksum, so the result must be the official dataset too."""
    try:
        dataset = load_dataset(name, data)
        counts = Counts(len(dataset.classes), len(dataset.train), len(dataset.test))
        if counts != OFFICIAL[name].counts:
            raise ValueError(f"it has {counts}, not {OFFICIAL[name].counts}")
        check_images(dataset)
    except (FileNotFoundError, ValueError) as error:
        remedy = f"\nDelete {', '.join(map(str, unchecked))} and retry" if unchecked else ""
        raise OSError(f"the download isn't the official dataset: {error}{remedy}") from error


def _whole_copy(name: str, data: Path) -> Path | None:
    try:
        dataset = load_dataset(name, data)
    except FileNotFoundError:
        return None
    return None if dataset.is_sample else dataset.root


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m spdlib.datasets.download")
    parser.add_argument("data", type=Path, help="the folder that holds the datasets")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(OFFICIAL)}; by default all")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in OFFICIAL]:
        parser.error(f"unknown dataset {unknown[0]!r}; choose from {', '.join(OFFICIAL)}")
    data = options.data.expanduser().resolve()
    failures = []
    sizes = {name: sum(s.gigabytes for s in record.sources) for name, record in OFFICIAL.items()}
    for name in options.names or sorted(sizes, key=sizes.__getitem__):
        try:
            if root := _whole_copy(name, data):
                print(f"{name}: already in {root}")
            elif not OFFICIAL[name].sources:
                steps = OFFICIAL[name].instructions or f"{name}: put your copy in {{folder}}"
                print(steps.format(folder=shlex.quote(str(data / name))), end="\n\n")
            else:
                size = f"about {sizes[name]:.1f} GB"
                print(f"{name}: downloading {size}, for research use only", flush=True)
                print(f"{name}: ready in {download(name, data)}; {data / 'archives'} may go")
        except (OSError, ValueError) as error:
            failures.append(f"{name} failed: {error}")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

"""Download the papers' datasets: python -m spdlib.datasets.download DATA [names]."""

import argparse
import gzip
import hashlib
import shlex
import shutil
import sys
import tarfile
import time
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import requests
from filelock import FileLock
from tqdm import tqdm

from spdlib.datasets.catalog import OFFICIAL, Counts
from spdlib.datasets.checks import check_images
from spdlib.datasets.load import load_dataset

ATTEMPTS = 4  # in a row that bring nothing
PAUSE = 3.0  # seconds before the second attempt; then doubled
CHUNK = 2**16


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


def fetch(url: str, file: Path, checksums: Sequence[str] = ()) -> None:
    """Download `url` unless `file` is there. `file` appears only whole and verified."""
    if file.exists():
        if not _matches(file, checksums):
            raise OSError(f"{file} doesn't have the checksum {checksums[0]}; delete it and retry")
        return
    part = file.with_name(file.name + ".part")
    failures = furthest = 0
    while True:
        try:
            _continue_download(url, part)
            if _matches(part, checksums):
                part.replace(file)
                return
            furthest = part.stat().st_size
            part.unlink()
            reason = f"it doesn't have the checksum {checksums[0]}"
        except requests.RequestException as error:
            reason = str(error)
            if part.exists() and part.stat().st_size > furthest:
                failures, furthest = 0, part.stat().st_size
        failures += 1
        if failures == ATTEMPTS:
            raise OSError(f"can't download {url}: {reason}. Retry, or save it yourself as {file}")
        tqdm.write(f"{file.name}: {reason}; trying again")
        time.sleep(PAUSE * 2 ** (failures - 1))


def _continue_download(url: str, part: Path) -> None:
    have = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if have and response.status_code == 416:  # there is no more
            return
        response.raise_for_status()
        if response.status_code != 206:  # the server starts from the beginning
            have = 0
        total = have + int(response.headers.get("Content-Length", 0))
        bar = tqdm(desc=part.stem, initial=have, total=total or None, unit="B", unit_scale=True)
        with bar, part.open("ab" if have else "wb") as output:
            for chunk in response.iter_content(CHUNK):
                bar.update(output.write(chunk))


def _matches(file: Path, checksums: Sequence[str]) -> bool:
    for algorithm in {checksum.partition(":")[0] for checksum in checksums}:
        with file.open("rb") as content:
            if f"{algorithm}:{hashlib.file_digest(content, algorithm).hexdigest()}" in checksums:
                return True
    return not checksums


def unpack(file: Path, folder: Path) -> None:
    """Unpack an archive, or copy any other file, into `folder` and nowhere else."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                archive.extractall(folder)  # makes no links, and drops ".." and leading slashes
        elif file.suffix in (".tar", ".tgz", ".gz"):
            _untar(file, folder)
        else:
            shutil.copyfile(file, folder / file.name)
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise OSError(f"can't unpack {file}: {error}; delete it and retry") from error


def _untar(file: Path, folder: Path) -> None:
    """Write plain files only. tarfile's own filter lets links through."""
    opener = open if file.suffix == ".tar" else gzip.open
    with opener(file, "rb") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in tqdm(archive, desc=f"unpacking {file.name}", unit=" files"):
            target = (folder / member.name).resolve()
            if not target.is_relative_to(folder.resolve()) or member.issym() or member.islnk():
                raise tarfile.TarError(f"{member.name} is a link or lies outside its folder")
            if member.isfile() and (content := archive.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as output:
                    shutil.copyfileobj(content, output)
        while stream.read(CHUNK):  # gzip checks its CRC at the very end
            pass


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
    sizes = {name: sum(s.gigabytes for s in entry.sources) for name, entry in OFFICIAL.items()}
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

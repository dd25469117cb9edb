import hashlib
import io
import random
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from image_trees import write_classes

from spdlib.datasets import DATASETS, OFFICIAL, download, load_dataset
from spdlib.datasets.catalog import Counts, Source


class Handler(BaseHTTPRequestHandler):
    """Serves `server.body`, with the next of `server.faults`."""

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        if fault == "busy" or start >= len(self.server.body):
            return self.send_error(503 if fault else 416)
        start = 0 if fault == "no ranges" else start
        body = self.server.body[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(
            {"cut": body[: download.CHUNK + 9], "corrupt": body[::-1]}.get(fault, body)
        )

    def log_message(self, *arguments):
        pass


def change(monkeypatch, name, **fields):
    record = replace(OFFICIAL[name], **fields)
    for records in (DATASETS, OFFICIAL):
        monkeypatch.setitem(records, name, record)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server with a tiny DTD, as the only source that the downloader knows."""
    write_classes(tmp_path / "source", "train/a", "train/b", "val/a", "val/b")
    (tmp_path / "source/padding.txt").write_bytes(random.Random(0).randbytes(7 * download.CHUNK))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.add(tmp_path / "source", "dtd")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.faults, server.starts = buffer.getvalue(), [], []
        server.url = f"http://127.0.0.1:{server.server_port}/dtd.tar.gz"
        checksums = ("md5:another", f"md5:{hashlib.md5(server.body).hexdigest()}")
        for name in [name for name, record in OFFICIAL.items() if record.sources]:
            change(monkeypatch, name, sources=())
        sources = (Source(server.url, checksums, 0.001),)
        change(monkeypatch, "dtd", sources=sources, counts=Counts(2, 6, 6))
        monkeypatch.setattr(download, "PAUSE", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def data(tmp_path):
    return tmp_path / "my data"


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ([], [0]),
        (["busy", "corrupt"], [0, 0, 0]),
        (["cut"] * 5, [0, 1, 2, 3, 4, 5]),
        (["cut", "no ranges"], [0, 1]),
    ],
)
def test_download_retries_and_resumes(server, data, capsys, faults, starts):
    server.faults = faults
    for _ in range(2):
        assert download.main([str(data)]) == 0
    assert [start // download.CHUNK for start in server.starts] == starts
    assert load_dataset("dtd", data).root == data / "dtd/dtd"
    output = capsys.readouterr()
    assert "dtd: already in" in output.out and "100%" in output.err
    assert f"--unzip -p '{data}/imagenet100'" in output.out and "image-net.org" in output.out


def test_a_download_that_stopped_just_before_its_check(server, data):
    (data / "archives").mkdir(parents=True)
    (data / "archives/dtd.tar.gz.part").write_bytes(server.body)
    assert download.main([str(data), "dtd"]) == 0
    assert server.starts == [len(server.body)]


@pytest.mark.parametrize(("fault", "words"), [("corrupt", "checksum"), ("busy", "503")])
def test_a_failure_leaves_no_dataset_and_stops_no_other(server, data, capsys, fault, words):
    server.faults = [fault] * download.ATTEMPTS
    assert download.main([str(data), "dtd", "imagenet100"]) == 1
    output = capsys.readouterr()
    assert words in output.err.splitlines()[-1] and "kaggle" in output.out
    assert [path.name for path in data.iterdir()] == ["archives"]
    assert download.main([str(data), "dtd"]) == 0


@pytest.mark.parametrize("damage", ["cut", "flipped", "web page", "edition"])
def test_damage_is_found_without_a_checksum(server, data, monkeypatch, damage):
    change(monkeypatch, "dtd", sources=(Source(server.url),))
    body, middle = server.body, len(server.body) // 2
    flipped = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
    server.body = {"cut": body[:-4], "flipped": flipped, "web page": b"<html>"}.get(damage, body)
    if damage == "edition":
        change(monkeypatch, "dtd", counts=Counts(2, 7, 6))
    with pytest.raises(OSError, match=r"dtd\.tar\.gz.* and retry"):
        download.download("dtd", data)
    assert [path.name for path in data.iterdir()] == ["archives"]


def test_nothing_is_overwritten_or_begun_without_room(server, data, monkeypatch):
    write_classes(data, "dtd/mine")
    with pytest.raises(OSError, match="move it away"):
        download.download("dtd", data)
    (data / "dtd").rename(data / "away")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(OSError, match="has 0 GB"):
        download.download("dtd", data)
    assert server.starts == []


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "a/../../outside", "link"])
def test_no_member_is_written_outside(tmp_path, name):
    member = tarfile.TarInfo(name.format(tmp_path))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member.name, "text")
    download.unpack(tmp_path / "a.zip", tmp_path / "zip")
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, ".."
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(member)
    with pytest.raises(OSError, match="outside its folder"):
        download.unpack(tmp_path / "a.tar", tmp_path / "tar")
    assert {path.name for path in tmp_path.iterdir()} == {"a.tar", "a.zip", "tar", "zip"}


def test_every_dataset_has_a_source_or_instructions():
    assert all(record.sources or record.instructions for record in OFFICIAL.values())


def test_an_unknown_name_is_refused(server, data, capsys):
    with pytest.raises(SystemExit):
        download.main([str(data), "cub"])
    assert "choose from mit, birds" in capsys.readouterr().err

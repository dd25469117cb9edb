"""The one atomic write, and what the files of earlier formats mean today."""

import pytest
from test_inference import STORED

from spdlib.store import read_result, read_spec, replacing


def test_two_writers_never_mix_and_a_failed_one_leaves_nothing(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as slow:
        slow.write(b"slow")
        with replacing(path) as quick:
            quick.write(b"quick and longer")
        assert path.read_bytes() == b"quick and longer"
    with pytest.raises(KeyboardInterrupt), replacing(path) as stopped:
        stopped.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"slow" and list(tmp_path.iterdir()) == [path]


def test_an_early_run_weighed_its_positions_evenly_and_was_flipped():
    config = read_result(STORED)["config"]
    assert read_spec(STORED)["weighting"] == config["weighting"] == [] and config["flip"]

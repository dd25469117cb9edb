from spdlib.store import read_result, read_spec  # noqa: F401

"""Parse the Makefile's variables, which arrive in the environment. docs/reproduce.md lists them."""

import csv
import json
import shlex
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class Variables:
    """Each variable's value, which is None or empty if it is not set."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._text = defaultdict(str, environment)
        self.data, self.runs = self._path("DATA"), self._path("RUNS")
        self.tier = self._text["TIER"] or "core"
        self.tables, self.notebooks = self._list("TABLES"), self._list("NOTEBOOKS")
        self.datasets, self.backbones = self._list("DATASETS"), self._list("BACKBONES")
        self.heads, self.classes = self._list("HEADS"), self._list("CLASSES")
        self.folders = self._list("FOLDERS")
        self.seeds, self.dim, self.jobs = map(self._count, ("SEEDS", "DIM", "JOBS"))
        self.gpus_per_run = self._count("GPUS_PER_RUN") or 1
        self.minutes = self._count("MINUTES") or 10
        self.settings, self.slurm = self._pairs("SET"), self._pairs("SLURM")

    def of_comparison(self) -> dict[str, Any]:
        """The parameters of notebook 11, which reads its own lists."""
        lists = {"heads": "HEADS", "backbone": "BACKBONES", "classes": "CLASSES"}
        parameters = {"data_root": self.data, "runs_dir": self.runs, "seeds": self.seeds}
        parameters |= {"dim": self.dim} | {key: self._text[name] for key, name in lists.items()}
        return given(parameters) | self.settings

    def _path(self, name: str) -> str:
        return self._text[name] and str(Path(self._text[name]).expanduser())

    def _count(self, name: str) -> int | None:
        text = self._text[name]
        if text and not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"{name} must be an integer >= 1, got {text!r}")
        return int(text) if text else None

    def _list(self, name: str) -> list[str]:
        """A list such as `a,b,"c, d"`."""
        return next(csv.reader([self._text[name]], skipinitialspace=True))

    def _pairs(self, name: str) -> dict[str, Any]:
        """Settings such as `epochs=3 amp=false partition=gpu`. A value is JSON, or else text."""
        pairs: dict[str, Any] = {}
        for pair in shlex.split(self._text[name]):
            key, equals, value = pair.partition("=")
            if not equals:
                raise ValueError(f'expected {name}="key=value key=value", got {pair!r}')
            try:
                pairs[key] = json.loads(_FROM_PYTHON.get(value, value))
            except json.JSONDecodeError:
                pairs[key] = value
        return pairs


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without those that come from unset variables."""
    return {name: value for name, value in values.items() if value}

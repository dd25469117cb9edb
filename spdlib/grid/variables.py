"""Read the Makefile's variables, which arrive in the environment. docs/reproduce.md lists them."""

import csv
import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Variables:
    """Each method reads one kind of variable. An empty variable counts as unset."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment

    def text(self, name: str) -> str:
        return self.environment.get(name, "")

    def path(self, name: str) -> str | None:
        return str(Path(self.text(name)).expanduser()) if self.text(name) else None

    def count(self, name: str) -> int | None:
        text = self.text(name)
        if text and not (text.isdecimal() and int(text) > 0):
            raise ValueError(f"{name} must be an integer >= 1, got {text!r}")
        return int(text) if text else None

    def names(self, name: str) -> list[str]:
        """A list such as `a,b,"c, d"`."""
        return next(csv.reader([self.text(name)], skipinitialspace=True))

    def pairs(self, name: str) -> dict[str, Any]:
        """Settings such as `epochs=3 amp=false partition=gpu`. A value is JSON, or else text."""
        pairs: dict[str, Any] = {}
        for pair in shlex.split(self.text(name)):
            key, equals, value = pair.partition("=")
            if not equals:
                raise ValueError(f'expected {name}="key=value key=value", got {pair!r}')
            try:
                pairs[key] = json.loads(_FROM_PYTHON.get(value, value))
            except json.JSONDecodeError:
                pairs[key] = value
        return pairs


_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` without those that come from unset variables."""
    return {name: value for name, value in values.items() if value}

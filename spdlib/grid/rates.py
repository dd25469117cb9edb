"""How fast runs go: as measured where anything has been, and otherwise as assumed."""

from collections import defaultdict
from statistics import median
from typing import Any

from spdlib.grid.estimate import estimate, kind, sizes
from spdlib.grid.listing import Cell

#: Sustained FLOP/s, assumed until something has been measured.
ASSUMED_RATES = {"GPU": 40e12, "CPU": 40e9}


class Rates:
    """The FLOP/s on one device of the finished runs among `cells`, and of the rehearsed kinds."""

    def __init__(self, cells: list[Cell], device: str, rehearsed: list[dict[str, Any]]) -> None:
        self.assumed = ASSUMED_RATES[device]
        self.rehearsed = {row["kind"]: row for row in rehearsed if "images/s" in row}
        self.measured: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for cell in cells:
            for source, seconds in self._device_seconds(cell).items():
                rate = estimate(cell.config, cell.data).flops / seconds
                for key in [(source, _kind(cell)), ("similar", cell.head), ("similar",)]:
                    self.measured[key].append(rate)

    def hours(self, cell: Cell) -> tuple[float, str]:
        """The run's hours on one device, and a word for where its rate comes from."""
        keys = [("finished", _kind(cell)), ("rehearsal", _kind(cell))]
        keys_in_order = [*keys, ("similar", cell.head), ("similar",)]
        key = next((key for key in keys_in_order if key in self.measured), ("assumed",))
        rate = median(self.measured.get(key, [self.assumed]))
        return estimate(cell.config, cell.data).flops / rate / 3600, key[0]

    def gigabytes(self, cell: Cell) -> float:
        """The rehearsal's peak of memory for this kind of run, or else the estimate."""
        measured = self.rehearsed.get(_kind(cell), {}).get("GB")
        return measured or estimate(cell.config, cell.data).bytes / 1e9

    def _device_seconds(self, cell: Cell) -> dict[str, float]:
        seconds = {}
        if result := cell.result():
            elapsed = result["timings"]["train"] + result["timings"]["test"]
            seconds["finished"] = elapsed * result.get("processes", 1)
        if row := self.rehearsed.get(_kind(cell)):
            _, train, test = sizes(cell.config, cell.data)
            images = cell.config.recipe.epochs * (train + test / 3)  # Scoring has no backward pass.
            seconds["rehearsal"] = images / row["images/s"] * row["processes"]
        return seconds


def _kind(cell: Cell) -> str:
    return kind(cell.config, sizes(cell.config, cell.data).classes)

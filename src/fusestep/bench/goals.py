"""Targets: a figure worked out from a trial's rows, and the bound that it should keep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fusestep.bench.results import OURS, Row, Target

Figures = Mapping[str, Mapping[str, Any]]  # the rows that are "ok", by label


@dataclass(frozen=True)
class Goal:
    name: str
    measure: Callable[[Figures], float]
    at_least: float | None = None
    at_most: float | None = None

    def judge(self, rows: list[Row]) -> Target:
        try:
            value = self.measure({row["label"]: row for row in rows if row["status"] == "ok"})
        except (KeyError, ZeroDivisionError):
            value = None
        met = None
        if value is not None and self.at_least is not None:
            met = value >= self.at_least
        elif value is not None and self.at_most is not None:
            met = value <= self.at_most
        return Target(
            name=self.name, value=value, at_least=self.at_least, at_most=self.at_most, met=met
        )


def figure(name: str, key: str, label: str = OURS, **bound: float | None) -> Goal:
    return Goal(name, lambda rows: rows[label][key], **bound)


def ratio(name: str, top: str, bottom: str, key: str = "seconds", **bound: float | None) -> Goal:
    return Goal(name, lambda rows: rows[top][key] / rows[bottom][key], **bound)


def speedup(*rivals: str, at_least: float | None = None) -> Goal:
    """Over the fastest of the rivals."""
    return Goal(
        f"speed-up over {' or '.join(rivals)}",
        lambda rows: min(rows[rival]["seconds"] for rival in rivals) / rows[OURS]["seconds"],
        at_least,
    )


def footprint(label: str, at_most: float) -> list[Goal]:
    """To a hundredth of a byte, which leaves room for each tensor's step count."""

    def held(rows: Figures) -> float:
        return round(float(rows[label]["bytes_per_parameter"]), 2)

    def temporary(rows: Figures) -> float:
        return round(float(rows[label]["extra_bytes"] / rows[label]["elements"]), 2)

    return [
        Goal(f"{label}: bytes a parameter", held, at_most=at_most),
        Goal(f"{label}: temporary bytes a parameter", temporary, at_most=0),
    ]

"""What a run finds, laid out as its JSON is. Times are in seconds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

FORMAT = 1
OURS, ROOF = "fusestep", "roof"


class Row(TypedDict):
    """One contender in one trial. Its figures count only if its status is "ok"."""

    label: str
    contender: str
    status: Literal["ok", "skipped", "failed", "wrong"]
    note: NotRequired[str]
    rule: NotRequired[str]
    options: NotRequired[dict[str, str]]
    model: NotRequired[str]
    dtype: NotRequired[str]
    tensors: NotRequired[int]
    elements: NotRequired[int]
    seconds: NotRequired[float]  # the median
    mean_seconds: NotRequired[float]  # where some steps take much longer
    quartiles: NotRequired[list[float]]
    seconds_per_element: NotRequired[float]  # in the cache, on one thread
    first_step_seconds: NotRequired[float]
    extra_bytes: NotRequired[int]  # the peak of what one step allocates
    bytes_per_parameter: NotRequired[float]  # weights, gradients and state
    bytes_moved: NotRequired[float]  # by the passes that the rule needs
    gb_per_s: NotRequired[float]
    share_of_roof: NotRequired[float]
    steps: NotRequired[int]
    grown_bytes: NotRequired[int]
    grown_objects: NotRequired[int]


class Target(TypedDict):
    name: str
    value: float | None  # None: a contender that it needs has no figures
    at_least: float | None
    at_most: float | None
    met: bool | None  # None: no value, or no bound


class Result(TypedDict):
    suite: str
    title: str
    rows: list[Row]
    targets: list[Target]


class Machine(TypedDict):
    device: str
    processor: str
    threads: int
    system: str
    versions: dict[str, str]
    torch_add_gb_per_s: float | None


class Report(TypedDict):
    format: int
    machine: Machine
    scale: float
    repeats: int
    interrupted: bool
    results: list[Result]


def load(files: Sequence[Path], suites: Sequence[str]) -> Report:
    """Saved reports as one, with only these suites if any are named. A later trial wins."""
    first, *others = map(_read, files)
    if any(_conditions(other) != _conditions(first) for other in others):
        raise ValueError("these files differ in their hardware, threads or scale")
    found = {(x["suite"], x["title"]): x for one in (first, *others) for x in one["results"]}
    first["results"] = list(found.values())
    if suites:
        first["results"] = [x for suite in suites for x in found.values() if x["suite"] == suite]
    if not first["results"]:
        raise ValueError(f"the saved JSON has no results of {', '.join(suites) or 'any suite'}")
    return first


def _read(file: Path) -> Report:
    try:
        report: Report = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    is_whole = isinstance(report, dict) and Report.__required_keys__ <= report.keys()
    if not is_whole or report["format"] != FORMAT:
        raise ValueError(f"{file} is not the output of this version's `fusestep bench --json`")
    return report


def _conditions(report: Report) -> tuple[object, ...]:
    machine = report["machine"]
    return machine["device"], machine["processor"], machine["threads"], report["scale"]


def require_sound(report: Report) -> None:
    """A missed target or a broken peer is a finding, but these are errors."""
    if report["interrupted"]:
        raise ValueError("interrupted: the results are incomplete")
    for result in report["results"]:
        for row in result["rows"]:
            if row["contender"] == OURS and row["status"] != "ok":
                raise ValueError(f"{result['title']}: {row['label']}: {row['note']}")

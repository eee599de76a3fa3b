"""A report as text."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fusestep.bench.results import OURS, ROOF, Report, Result, Row, Target
from fusestep.cli import units

_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("time", units.duration),
    "mean_seconds": ("mean", units.duration),
    "spread": ("spread", "±{:.0%}".format),
    "seconds_per_element": ("an element", lambda seconds: f"{seconds * 1e9:.2f} ns"),
    "share_of_roof": ("of roof", "{:.0%}".format),
    "gb_per_s": ("GB/s", "{:,.1f}".format),
    "bytes_per_parameter": ("B/param", "{:.2f}".format),
    "extra_bytes": ("peak extra", units.size),
    "first_step_seconds": ("first step", units.duration),
    "grown_bytes": ("memory gained", units.size),
}
_VERDICTS = {True: ("met", "green"), False: ("missed", "red"), None: ("not measured", "yellow")}


def hardware(report: Report) -> str:
    machine = report["machine"]
    threads = f", threads: {machine['threads']}" if machine["device"] == "cpu" else ""
    scale = f", at {report['scale']:g} of full size" if report["scale"] != 1 else ""
    return f"{machine['processor']}{threads}{scale}"


def show(report: Report, console: Console) -> None:
    machine = report["machine"]
    console.print(f"{hardware(report)}, {machine['system']}", style="bold")
    console.print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
    bandwidth = machine["torch_add_gb_per_s"]
    addition = f"PyTorch's own a += b moves {bandwidth:,.1f} GB/s. " if bandwidth else ""
    console.print(f"{addition}Times are medians of {report['repeats']} turns.")
    for suite, results in groupby(report["results"], key=lambda result: result["suite"]):
        if suite in ("rules", "first-step"):
            _show_together(suite, list(results), console)
        else:
            for result in results:
                _show_alone(result, console)
    verdicts = Counter(x["met"] for one in report["results"] for x in one["targets"] if _bound(x))
    if verdicts:
        counts = ", ".join(f"{count} {_VERDICTS[met][0]}" for met, count in verdicts.items())
        caveat = " They are meant for --scale 1." if report["scale"] != 1 else ""
        console.print(f"\nTargets: {counts}.{caveat}")


def _show_alone(result: Result, console: Console) -> None:
    console.print(f"\n{result['title']}", style="bold")
    _show_rows([(row["label"], row, None) for row in result["rows"]], console)
    for target in result["targets"]:
        console.print(target_text(target))


def target_text(target: Target) -> Text:
    value = "-" if target["value"] is None else f"{target['value']:,.6g}"
    if target["value"] is not None and abs(target["value"]) < 100:
        value = f"{target['value']:.3g}"
    return Text.assemble(f"  {target['name']}: {value}  ", _verdict(target))


def _show_together(suite: str, results: list[Result], console: Console) -> None:
    """Trials that are only ours against one target take a line each."""
    console.print(f"\n{suite}", style="bold")
    _show_rows([(x["title"], x["rows"][0], _verdict(x["targets"][0])) for x in results], console)


def _show_rows(lines: list[tuple[str, Row, Text | None]], console: Console) -> None:
    figures = [_figures(row) for _, row, _ in lines]
    keys = [key for key in _COLUMNS if any(key in found for found in figures)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    table.add_column(overflow="fold")
    for key in keys:
        table.add_column(_COLUMNS[key][0], justify="right", no_wrap=True)
    for (label, row, verdict), found in zip(lines, figures, strict=True):
        if row["status"] == "ok":
            cells = [_COLUMNS[key][1](found[key]) if key in found else "" for key in keys]
            style = {OURS: "cyan", ROOF: "dim"}.get(row["contender"]) if verdict is None else None
            table.add_row(label, *cells, *([verdict] if verdict else []), style=style)
    if table.rows:
        console.print(table)
    for label, row, _ in lines:
        if row["status"] != "ok":
            console.print(f"  {label}: {row['status']}: {row['note']}", style="yellow")


def _figures(row: Row) -> Mapping[str, object]:
    if row["status"] != "ok" or "seconds" not in row:
        return row if row["status"] == "ok" else {}
    low, high = row["quartiles"]
    return {**row, "spread": (high - low) / 2 / row["seconds"]}


def _bound(target: Target) -> str:
    if target["at_least"] is not None:
        return f"at least {target['at_least']:,.10g}"
    return "" if target["at_most"] is None else f"at most {target['at_most']:,.10g}"


def _verdict(target: Target) -> Text:
    word, colour = _VERDICTS[target["met"]]
    return Text(f"{word} ({_bound(target)})" if _bound(target) else "", style=colour)

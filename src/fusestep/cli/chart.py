"""A report as a picture: bars for each race, and dots for many rules or classes."""

from __future__ import annotations

import importlib.util
import statistics
import textwrap
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from fusestep.bench.results import OURS, ROOF, Report, Result, Row
from fusestep.cli import units
from fusestep.cli.tables import hardware

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_BLUE, _PALE_BLUE, _ORANGE, _GREY, _INK = "#1769d2", "#8fb8ee", "#e07b1a", "#b9bfc7", "#24292f"
_FAINT = "#57606a"
_BAR_INCHES, _TITLE_INCHES, _RULES_INCHES = 0.27, 0.65, 3.4


def check_possible(file: Path) -> None:
    """Before minutes of measuring, not after."""
    if file.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"the chart's name must end in {', '.join(_SUFFIXES)}, got {file}")
    if not file.parent.is_dir():
        raise ValueError(f"the chart's folder {file.parent} does not exist")
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("--chart needs matplotlib: pip install matplotlib")


def draw(report: Report, file: Path) -> None:
    from matplotlib.figure import Figure

    rules = [x for x in report["results"] if x["suite"] == "rules" and _timed(x)]
    races = [x for x in report["results"] if len(_timed(x)) > 1]
    fused = [x for x in races if x["suite"] == "foreign"]
    races = [x for x in races if x not in fused]
    if not (rules or races or fused):
        raise ValueError("there is nothing to chart: no trial has timed a step beside another")
    pairs = [races[i : i + 2] for i in range(0, len(races), 2)]
    bars = [max(len(_timed(race)) for race in pair) for pair in pairs]
    heights = [count * _BAR_INCHES + _TITLE_INCHES for count in bars]
    overviews = [(draw, x) for draw, x in ((_draw_rules, rules), (_draw_gains, fused)) if x]
    heights += [_RULES_INCHES] * len(overviews)

    figure = Figure(figsize=(11, sum(heights) + 0.8), layout="constrained")
    strips = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for strip, pair, count in zip(strips, pairs, bars, strict=False):
        halves = strip.subfigures(1, min(len(races), 2), squeeze=False)[0]
        for half, race in zip(halves, pair, strict=False):
            half.suptitle(race["title"], x=0.02, ha="left", size=10.5, weight="bold", color=_INK)
            height = count * _BAR_INCHES + _TITLE_INCHES
            area = (0.36, 0.15 / height, 0.62, count * _BAR_INCHES / height)
            _draw_race(half.add_axes(area), race, count)
    for strip, (draw_overview, results) in zip(strips[len(pairs) :], overviews, strict=True):
        draw_overview(strip.subplots(), results)
    heading = "Time of one optimizer step (shorter is better)" if races else "One optimizer step"
    figure.suptitle(heading + "\n", size=13, weight="bold", linespacing=1.1)
    version = report["machine"]["versions"]["torch"]
    footer = f"{hardware(report)}; PyTorch {version}."
    footer += " Roof: the time to move the step's bytes." * bool(races or rules)
    figure.supxlabel(footer, size=8.5, color=_FAINT)
    figure.savefig(file, dpi=150, facecolor="white")


def _timed(result: Result) -> list[Row]:
    rows = [x for x in result["rows"] if x["status"] == "ok" and "seconds" in x]
    return [row for row in rows if row["contender"] != ROOF]


def _draw_race(axes: Axes, result: Result, slots: int) -> None:
    ours, *others = _timed(result)
    rows = [ours, *sorted(others, key=lambda row: row["seconds"])]
    longest = max(row["seconds"] for row in rows)
    for place, row in enumerate(rows):
        colour = _GREY if row["contender"] != OURS else _BLUE if row is ours else _PALE_BLUE
        axes.barh(place, row["seconds"], height=0.72, color=colour)
        text = units.duration(row["seconds"])
        text += "" if row is ours else f"  ({row['seconds'] / ours['seconds']:.1f}×)"
        weight = "bold" if row is ours else "normal"
        axes.text(row["seconds"] + longest * 0.025, place, text, va="center", size=9, weight=weight)
    for roof in (row["seconds"] for row in result["rows"] if row["contender"] == ROOF):
        axes.vlines(roof, -0.5, len(rows) - 0.5, color=_INK, linewidth=0.9, linestyle=(0, (3, 2)))
        axes.text(roof, -0.55, "roof", ha="center", va="bottom", size=7.5, color=_INK)
    if ours.get("tensors", 0) > 1 and all(row["model"] == ours["model"] for row in rows):
        size = f"{ours['elements']:,} parameters, {ours['tensors']:,} tensors"
        place_of_size = axes.get_yaxis_transform()
        axes.text(-0.548, -0.75, size, transform=place_of_size, va="bottom", size=7, color=_FAINT)
    labels = [textwrap.fill(row["label"], 28) for row in rows]
    axes.set_yticks(range(len(rows)), labels, size=9, color=_INK, linespacing=0.9)
    axes.set(xlim=(0, longest * 1.55), ylim=(slots - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_rules(axes: Axes, results: list[Result]) -> None:
    rows = [_timed(result)[0] for result in results]
    names = list(dict.fromkeys(row["rule"] for row in rows))
    series: dict[tuple[str, bool], list[Row]] = {}
    for row in rows:
        series.setdefault((row["dtype"], "max_grad_norm" in row["options"]), []).append(row)
    for i, ((dtype, clipped), members) in enumerate(series.items()):
        colour = _BLUE if dtype == "float32" else _ORANGE
        axes.scatter(
            [names.index(row["rule"]) + (i - 1.5) * 0.14 for row in members],
            [100 * row["share_of_roof"] for row in members],
            s=24,
            edgecolors=colour,
            facecolors="white" if clipped else colour,
            label=dtype + ", with clipping" * clipped,
            zorder=3,
        )
    axes.axhline(100, color=_INK, linewidth=0.9, linestyle=(0, (3, 2)))
    title = f"Every rule's speed as a share of the roof, {rows[0]['model']} (higher is better)"
    axes.set_title(title, loc="left", pad=22, size=10.5, weight="bold", color=_INK)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.6, len(names) - 0.4), ylim=(0, max(110, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter("{x:.0f}%")
    axes.tick_params(length=0, labelsize=9)
    axes.grid(axis="y", color="#e6e8eb")
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 0.97), frameon=False, fontsize=9)
    axes.spines[:].set_visible(False)


def _draw_gains(axes: Axes, results: list[Result]) -> None:
    """For each model, the classes in the order of their gains."""
    series: dict[str, list[tuple[float, str]]] = {}
    for result in results:
        (fused, plain), (name, _, model) = _timed(result), result["title"].rpartition(", ")
        series.setdefault(model, []).append((plain["seconds"] / fused["seconds"], name))
    for (model, gains), colour in zip(series.items(), cycle([_BLUE, _ORANGE])):
        gains.sort(reverse=True)
        median = statistics.median(gain for gain, _ in gains)
        label = f"{model}: {len(gains)} classes, median {median:.1f}×"
        axes.scatter(range(len(gains)), [x for x, _ in gains], s=12, color=colour, label=label)
    for place, (gain, name) in list(enumerate(next(iter(series.values()))))[::8]:
        offset = {"xytext": (3, 4), "textcoords": "offset points"}
        axes.annotate(name.rpartition(".")[2], (place, gain), size=7.5, rotation=30, **offset)  # type: ignore[arg-type]
    axes.axhline(1, color=_INK, linewidth=0.9, linestyle=(0, (3, 2)))
    title = "Speed-up of each class after fuse, over its plain step (higher is better)"
    axes.set_title(title, loc="left", size=10.5, weight="bold", color=_INK)
    axes.set(xticks=[], ylim=(0, axes.get_ylim()[1] * 1.15))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="y", color="#e6e8eb")
    axes.legend(frameon=False, fontsize=9)
    axes.spines[:].set_visible(False)

"""Samples for the recommender: a label, and a bag of ids for each feature."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import typer
from torch import Tensor

PADDING = 0  # the id that fills up a short bag
MIN_SAMPLES, MAX_BAG = 10, 100
LABELS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


class Clicks(NamedTuple):
    name: str
    labels: Tensor
    bags: dict[str, Tensor]  # for each feature, a row of ids for each sample


def synthetic(samples: int = 200_000) -> Clicks:
    """Ids are skewed, and each has a hidden taste. Tastes that agree make a click likelier."""
    generator, bags, tastes = torch.Generator().manual_seed(0), {}, []
    for name, count, size in (("user", 1000, 1), ("item", 500, 1), ("history", 500, 5)):
        bags[name] = 1 + (torch.rand(samples, size, generator=generator) ** 4 * count).long()
        tastes.append(torch.randn(count + 1, 2, generator=generator)[bags[name]].mean(1))
    user, item, history = tastes
    score = ((user + history) * item).sum(1) + item[:, 0]
    return Clicks("synthetic data", score.sigmoid().bernoulli(generator=generator).long(), bags)


def read(path: Path, label: str) -> Clicks:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _clicks(path.name, _records(list(file)), label.lower())
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"{path} is not UTF-8", param_hint="--csv") from error
    except (ValueError, csv.Error) as error:
        raise typer.BadParameter(f"{path}: {error}", param_hint="--csv") from error


def _records(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with the numbers of their lines."""
    header = next((line for line in lines if line.strip()), "")
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for record in reader:
        if any(cells := [cell.strip() for cell in record]):
            yield reader.line_num, cells


def _clicks(name: str, records: Iterator[tuple[int, list[str]]], label: str) -> Clicks:
    line, header = next(records, (1, []))
    columns = [column.lower() for column in header]
    features = [column for column in columns if column not in (label, "")]
    if columns.count(label) != 1 or not features or len(set(features)) < len(features):
        raise ValueError(
            f"line {line} must name the column {label!r} (see --label) and the columns of ids, "
            f"each once, but has {header}"
        )
    labels, bags = [], {feature: [] for feature in features}
    for line, cells in records:
        if len(cells) != len(columns):
            raise ValueError(f"line {line} has {len(cells)} cells, and the header {len(columns)}")
        sample = dict(zip(columns, cells, strict=True))
        if sample[label].lower() not in LABELS:
            raise ValueError(f"line {line}: the label must be 0 or 1, got {sample[label]!r}")
        labels.append(LABELS[sample[label].lower()])
        for feature in features:
            bags[feature].append([x.strip() for x in sample[feature].split("|") if x.strip()])
            if len(bags[feature][-1]) > MAX_BAG:
                raise ValueError(f"line {line}: {feature!r} has more than {MAX_BAG} ids")
    if len(labels) < MIN_SAMPLES:
        raise ValueError(f"it needs at least {MIN_SAMPLES} samples, and has {len(labels)}")
    return Clicks(name, torch.tensor(labels), {x: _numbered(its) for x, its in bags.items()})


def _numbered(bags: list[list[str]]) -> Tensor:
    """Each distinct id gets the next row of its table, however large or textual it is."""
    rows: dict[str, int] = {}
    size = max(1, *map(len, bags))
    numbers = [[rows.setdefault(id, len(rows) + 1) for id in bag] for bag in bags]
    return torch.tensor([bag + [PADDING] * (size - len(bag)) for bag in numbers])

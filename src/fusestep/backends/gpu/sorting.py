"""Sorts the entries of many sparse gradients by id, in one go and without a sync."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Entries
from fusestep.backends.table import Sorted
from fusestep.backends.tiling import Sizes
from fusestep.backends.transfer import on_device


def sort(gradients: Sequence[Entries], rows: Sizes) -> Sorted:
    """Every entry stays, since the host cannot count those whose ids are not rows."""
    columns: dict[int, Sequence[Tensor | None]] = {}  # ids, places and weights
    named: dict[int, Tensor] = {}  # many tensors may share one mask
    for i, entries in enumerate(gradients):
        if entries.is_mask:
            if (key := id(entries.ids)) not in named:
                named[key] = _numbers(entries).masked_fill_(~entries.ids, -1)
            columns[i] = named[key], named[key], None
        elif entries.is_coalesced:
            columns[i] = entries.ids, _places(entries), entries.weights
    if unsorted := [i for i in range(len(gradients)) if i not in columns]:
        found = _sorted_together([gradients[i] for i in unsorted], rows[unsorted])
        columns |= zip(unsorted, found, strict=True)
    addresses = [[0 if x is None else x.data_ptr() for x in columns[i]] for i in sorted(columns)]
    ids, places, weights = np.array(addresses, np.int64).T
    return Sorted(np.array([len(x.ids) for x in gradients]), ids, places, weights, columns)


def _numbers(entries: Entries) -> Tensor:
    return torch.arange(len(entries.ids), device=entries.ids.device)


def _places(entries: Entries) -> Tensor:
    return _numbers(entries) if entries.places is None else entries.places


def _sorted_together(gradients: Sequence[Entries], rows: Sizes) -> list[tuple[Tensor | None, ...]]:
    """Each tensor has its own range of keys, the last of which stands for ids that are not rows."""
    lengths, device = np.array([len(x.ids) for x in gradients]), gradients[0].ids.device
    stops = lengths.cumsum()
    facts = on_device(
        np.stack([stops, stops - lengths, rows, (rows + 1).cumsum() - rows - 1]), device
    )
    owners = torch.searchsorted(facts[0], torch.arange(stops[-1], device=device), right=True)
    starts, ends, first_keys = (x[owners] for x in facts[1:])
    ids = torch.cat([x.ids for x in gradients])
    keys = torch.where(ids < 0, ends, ids.minimum(ends)).add_(first_keys)
    keys, order = (keys.int() if (rows + 1).sum() < 2**31 else keys).sort(stable=True)
    has_places = any(x.places is not None for x in gradients)
    places = torch.cat(list(map(_places, gradients)))[order] if has_places else order - starts
    weights: Sequence[Tensor | None] = [None] * len(gradients)
    if any(x.weights is not None for x in gradients):
        one = gradients[0].values.new_ones((), dtype=gradients[0].sum_dtype)
        own = [one.expand(len(x.ids)) if x.weights is None else x.weights for x in gradients]
        weights = torch.cat(own)[order].split(lengths.tolist())
    by_tensor = (x.split(lengths.tolist()) for x in (keys - first_keys, places))
    return list(zip(*by_tensor, weights, strict=True))

"""Reads a checkpoint of `torch.distributed.checkpoint` by its own keys, and not by the reader's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader

from fusestep.checkpoint.format import FROZEN
from fusestep.checkpoint.streaming import StreamingReader
from fusestep.compiler.storage import LOW_BITS
from fusestep.parameters.allocation import Allocator
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.shards import Sharding, local

_OF_PARAMETERS = ("params", "param_names")


class Reader:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        metadata = FileSystemReader(path).read_metadata()
        self._stored: Mapping[str, Any] = metadata.state_dict_metadata
        self._places: Mapping[str, Sequence[Any]] = metadata.planner_data  # in the nested dicts

    def _keys_under(self, prefix: str) -> list[str]:
        if keys := [key for key in self._stored if key.startswith(f"{prefix}.")]:
            return keys
        tops = sorted({str(place[0]) for place in self._places.values()})
        raise ValueError(f"the checkpoint has nothing under {prefix!r}, but has {tops[:10]}")

    def check_weights(self, prefix: str, weights: Mapping[str, Any]) -> None:
        self._keys_under(prefix)
        for name, weight in weights.items():
            found = getattr(self._stored.get(f"{prefix}.{name}"), "size", None)
            if isinstance(weight, Tensor) and found != weight.shape:
                has = "lacks it" if found is None else f"has {tuple(found)}"
                raise ValueError(
                    f"{name} has shape {tuple(weight.shape)}, and the checkpoint {has}"
                )

    def read_weights(self, prefix: str, weights: dict[str, Any]) -> None:
        dcp.load({prefix: weights}, checkpoint_id=self._path)  # type: ignore[attr-defined]

    def read_optimizer(
        self, prefix: str, members: Members, names: Sequence[str]
    ) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
        """Each named parameter's state and its group's values, flattened or not."""
        by_name, wanted, places = dict(zip(names, members, strict=True)), dict[str, Any](), {}
        for key in self._keys_under(prefix):
            kind, *place = places[key] = self._place(key, prefix, by_name)
            if kind == "param_groups":
                wanted[key] = _room_for(self._stored[key], None, "")
            elif kind == "state" and place[0] in by_name:
                wanted[key] = _room_for(self._stored[key], by_name[place[0]], place[1])
        dcp.load(wanted, storage_reader=StreamingReader(self._path))  # type: ignore[attr-defined]
        found: dict[str, dict[Any, Any]] = {"state": {}, "param_groups": {}}
        for key, value in wanted.items():
            _put(found, places[key], value)
        groups: dict[str, dict[str, Any]] = {}
        for owner, group in found["param_groups"].items():
            values = {key: _as_sequence(x) for key, x in group.items() if key not in _OF_PARAMETERS}
            values |= {FROZEN: 0} if FROZEN in values else {}  # their state is here
            groups |= dict.fromkeys(group.get("params", [owner]), values)
        return found["state"], groups

    def _place(self, key: str, prefix: str, names: Mapping[str, Any]) -> Sequence[Any]:
        """Such as ("state", "head.weight", "step"), or ("param_groups", 0, "lr")."""
        place = self._places[key]
        depth = next(
            i for i in range(len(place) + 1) if _dotted(place[:i]) == prefix or i == len(place)
        )
        first, *rest = place[depth:] or [key.removeprefix(f"{prefix}.")]
        kind, is_flat, tail = str(first).partition(".")
        if not is_flat:
            return kind, *rest
        parts = tail.split(".")
        length = next((i for i in range(len(parts), 0, -1) if _dotted(parts[:i]) in names), 0)
        return (kind, _dotted(parts[:length]), *parts[length:], *rest) if length else ("",)


def _dotted(parts: Sequence[Any]) -> str:
    return ".".join(map(str, parts))


def _put(tree: dict[Any, Any], place: Sequence[Any], value: Any) -> None:
    for step in place[:-1]:
        tree = tree.setdefault(step, {})
    tree[place[-1]] = value


def _as_sequence(value: Any) -> Any:
    """A list of tensors was saved member by member."""
    is_list = isinstance(value, dict) and value and all(isinstance(key, int) for key in value)
    return tuple(value[i] for i in sorted(value)) if is_list else value


def _room_for(stored: Any, member: Member | None, name: str) -> Tensor | None:
    """In the saved shape and dtype. Where it can be, it is only this rank's part."""
    if not hasattr(stored, "size"):
        return None
    shape, dtype = tuple(stored.size), stored.properties.dtype
    if not member:
        return torch.empty(shape, dtype=dtype, device="cpu")
    whole, allocator = torch.empty(shape, dtype=dtype, device="meta"), Allocator(member)
    if not (sharding := _sharding_for(member, name, shape, dtype)):
        return allocator.empty_like(whole, device=torch.device("cpu"))
    shard = allocator.empty_like(sharding.shard_of(whole), device=local(member.param).device)
    return sharding.wrap(shard, shape)


def _sharding_for(
    member: Member, name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> Sharding | None:
    if not (sharding := Sharding.of(member.param)):
        return None
    layout = layout_of(member.param, member.settings, {})
    if dtype == torch.int8 and name != LOW_BITS and layout.cuts_blocks:
        return None
    alike = (
        x.sharding for buffer, x in layout.specs.items() if (buffer.name, x.shape) == (name, shape)
    )
    is_per_element = shape in (layout.shape, (*layout.shape, 1))
    return next(alike, sharding if is_per_element else None)

"""Takes a `_foreach_` call apart: into one for each tensor, or into one for some of them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fusestep.fusing.calls import Calls
from fusestep.fusing.writers import Arguments, Keywords, Writer, writer_for
from fusestep.host import torch_private

# These also take numbers, which their namesakes do not.
_SINGLE_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}


def writer_of_each(name: str) -> Writer | None:
    """For the arguments that `one` gives."""
    bare = name.removeprefix("_foreach_").removesuffix("_")
    single = _SINGLE_NAMES.get(bare, bare) + "_" * name.endswith("_")
    if not (name.startswith("_foreach_") and (writer := writer_for(single))):
        return None
    if single == "mul_":
        return functools.partial(_with_rounded_factor, writer)
    return functools.partial(_with_value, writer) if bare in ("addcmul", "addcdiv") else writer


def _with_value(writer: Writer, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """A tensor's own method takes that only by its keyword."""
    return writer(calls, args[:3], {"value": args[3]} if len(args) == 4 else keywords)


def _with_rounded_factor(writer: Writer, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if len(args) == 2 and type(args[1]) in (int, float) and (x := args[0]).itemsize == 2:
        is_rounded = x.is_cpu and x.is_floating_point() and torch_private.foreach_rounds_factors()
        factor = torch.tensor(args[1], dtype=x.dtype, device="cpu") if is_rounded else None
        args = args if factor is None else (x, factor.item())
    return writer(calls, args, keywords)


def can_split(args: Arguments, keywords: Keywords) -> bool:
    if not (args and isinstance(args[0], list | tuple) and args[0]):
        return False
    values, count = (*args, *keywords.values()), len(args[0])
    are_alike = all(len(x) == count for x in values if isinstance(x, list | tuple))
    return are_alike and not any(isinstance(x, Tensor) and x.dim() for x in values)


def one(args: Arguments, keywords: Keywords, place: int) -> tuple[Arguments, Keywords]:
    def item(x: Any) -> Any:
        return x[place] if isinstance(x, list | tuple) else x

    return tuple(map(item, args)), {key: item(x) for key, x in keywords.items()}


def some(args: Arguments, keywords: Keywords, places: list[int]) -> tuple[Arguments, Keywords]:
    def items(x: Any) -> Any:
        return [x[i] for i in places] if isinstance(x, list | tuple) else x

    return tuple(map(items, args)), {key: items(x) for key, x in keywords.items()}

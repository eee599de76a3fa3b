"""Reads the arguments of each of PyTorch's functions that can be written down."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.fusing.calls import PLAIN, Calls, broadcast
from fusestep.fusing.operations import NAMES
from fusestep.fusing.reductions import READERS
from fusestep.host import modes
from fusestep.parameters.shards import is_sharded, local

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]
Writer = Callable[[Calls, Arguments, Keywords], Any]  # None for a call that it cannot write down

REFLECTED = {"rsub": "sub", "rdiv": "div", "rpow": "pow"}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_NUMBERS = (int, float)


def writer_for(name: str, function: Any = None) -> Writer | None:
    match name:
        case "data" | "detach":
            return partial(_alias, function)
        case "view" | "view_as" | "reshape" | "reshape_as" | "flatten" | "ravel" | "contiguous":
            return partial(_reshaped, function)
        case "squeeze" | "unsqueeze" | "__getitem__":
            return partial(_with_other_ones, function)
        case "data=":
            return partial(_rebound, function)
        case "to" | "type_as" | "float" | "double" | "half" | "bfloat16" | "bool":
            return partial(_converted, function)
        case "zeros_like" | "ones_like" | "full_like":
            return partial(_filled, {"zeros_like": (0,), "ones_like": (1,)}.get(name, ()))
        case "copy_" | "fill_" | "zero_":
            return partial(_assigned, name)
        case "matmul" | "mm" | "outer":
            return partial(_outer_product, name)
        case "conj" | "resolve_conj" | "real":
            return _itself_if_real
        case "__setitem__":
            return _item_assigned
        case "clone":
            return _clone
        case "where" if function is Tensor.where:
            return _where
        case _ if name in READERS:
            return partial(_reduced, name)
        case _ if (bare := name.removesuffix("_")) in NAMES or name in REFLECTED:
            return partial(_element_wise, bare, name != bare)
    return None


def _element_wise(
    name: str, is_in_place: bool, calls: Calls, args: Arguments, keywords: Keywords
) -> Any:
    if not args:
        return None
    target = args[0] if is_in_place else keywords.get("out")
    if keywords:
        keywords = {key: x for key, x in keywords.items() if key != "out" and x is not None}
    if name in REFLECTED:
        if len(args) != 2 or keywords:
            return None
        name, args = REFLECTED[name], args[::-1]
    elif len(args) > 2 and type(args[1]) in _NUMBERS and not keywords and name in _FACTORS:
        keywords, args = {_FACTORS[name]: args[1]}, (args[0], *args[2:])  # as old code writes it
    values = (*args, *keywords.values())
    if target is not None and not is_in_place:  # which is resized to fit the arguments
        shapes = tuple(x.shape for x in values if isinstance(x, Tensor))
        if not isinstance(target, Tensor) or target.shape != broadcast(shapes):
            return None
    return calls.apply(name, values, tuple(keywords), target)


def _where(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """The method has the condition second."""
    if len(args) != 3:
        return None
    return _element_wise("where", False, calls, (args[1], args[0], args[2]), keywords)


def _assigned(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    args = (*args, 0) if name == "zero_" else args
    if len(args) != 2 or keywords.keys() - {"non_blocking"}:
        return None
    target, source = args
    is_tensor = isinstance(source, Tensor) and (name == "copy_" or not source.dim())
    if not (is_tensor or type(source) in _NUMBERS):
        return None
    return calls.apply("convert", [source], target=target, dtype=target.dtype)


def _item_assigned(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """`x[:] = value` and `x[mask] = number`. Python drops the result."""
    target, key, value = args
    if key is ... or (type(key) is slice and key == slice(None)):
        is_on_its_device = not isinstance(value, Tensor) or value.device == target.device
        return _assigned("copy_", calls, (target, value), {}) if is_on_its_device else None
    is_mask = isinstance(key, Tensor) and (key.dtype, key.shape) == (torch.bool, target.shape)
    is_fill = is_mask and type(value) in _NUMBERS
    return calls.apply("masked_fill", args, target=target) if is_fill else None


def _clone(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    is_usual = len(args) == 1 and all(x is torch.preserve_format for x in keywords.values())
    return calls.apply("convert", args, dtype=args[0].dtype) if is_usual else None


def _itself_if_real(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    return args[0] if _is_dense(args) and not (args[0].is_complex() or args[0].is_neg()) else None


def _outer_product(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if keywords or len(args) != 2 or not (_is_dense(args) and _is_dense(args[1:])):
        return None
    a, b = args
    if name == "outer":
        if not (a.dim() == b.dim() == 1 and a.is_contiguous() and b.is_contiguous()):
            return None
        a, b = a.view(len(a), 1), b.view(1, len(b))
    is_outer = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] == 1 and a.dtype == b.dtype
    is_fit = is_outer and a.is_floating_point() and not modes.is_autocasting()
    return calls.apply("mul", (a, b)) if is_fit else None


def _converted(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """An empty tensor shows what the arguments come to."""
    tensor, *others = args
    if not (_is_dense(args) or is_sharded(tensor)) or local(tensor).numel() < calls.least:
        return None
    likes = (x for x in (*others, *keywords.values()) if isinstance(x, Tensor))
    if "memory_format" in keywords or not PLAIN.issuperset(map(type, likes)):
        return None
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if (result := function(empty, *others, **keywords)) is empty:
        return tensor
    is_moved = result.device != empty.device
    return None if is_moved else calls.apply("convert", [tensor], dtype=result.dtype)


def _filled(numbers: Arguments, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if len(args + numbers) != 2 or not _is_dense(args):
        return None
    like, number = args + numbers
    usual = {"memory_format": torch.preserve_format, "device": like.device, "requires_grad": False}
    if any(key != "dtype" and usual.get(key, ...) != x for key, x in keywords.items()):
        return None
    return calls.filled(like, number, keywords.get("dtype") or like.dtype)


def _reduced(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
        return _element_wise(f"{name}imum", False, calls, args, keywords)
    if not _is_dense(args) or args[0].numel() < calls.least:
        return None
    try:
        asked = READERS[name](*args[1:], **keywords)
    except TypeError:
        return None
    return calls.reduce(args[0], asked)


# These give all of a tensor's elements another name, which PyTorch does without their memory.


def _alias(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    return calls.record.named(function(*args)) if _is_dense(args) and not keywords else None


def _reshaped(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if not (_is_dense(args) and args[0].is_contiguous()):
        return None
    if any(isinstance(x, torch.dtype | torch.memory_format) for x in (*args, *keywords.values())):
        return None
    return calls.record.named(function(*args, **keywords))


def _with_other_ones(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """A view that adds or drops dimensions of size 1. PyTorch's own would look at the storage."""
    if not (_is_dense(args) and args[0].numel() >= calls.least and args[0].is_contiguous()):
        return None
    tensor, *others = args
    keys = [x for its in others for x in (its if type(its) is tuple else [its])]
    if not all(x is None or x is ... or type(x) in (int, slice) for x in keys):
        return None
    like = function(torch.empty(tensor.shape, device="meta"), *others, **keywords)
    return calls.record.named(tensor.view(like.shape)) if like.numel() == tensor.numel() else None


def _rebound(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """`x.data = y`, which also ends `x.data -= y`. Python drops the result."""
    if not (_is_dense(args) and _is_dense(args[1:])):
        return None
    function(*args)
    return calls.record.named(args[0])


def _is_dense(args: Arguments) -> bool:
    """Of the first one."""
    return bool(args) and type(args[0]) in PLAIN and args[0].layout == torch.strided

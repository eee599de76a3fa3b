"""Turns what users type into shapes, dtypes, devices and settings."""

import ast
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import torch

from fusestep.optim.optimizer import Optimizer
from fusestep.optim.reports import dtype_name
from fusestep.parameters.members import DTYPES

_SIZE = re.compile(r"(0|[1-9][0-9_]*)(\.[0-9]+)?(e\+?[0-9]{1,2})?")
_MAX_ELEMENTS = 2**58  # whose bytes PyTorch can still count, in any dtype
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_WORDS = {"true": True, "false": False, "none": None}


def shape(text: str) -> tuple[int, ...]:
    bare = re.sub(r"[x×*]", "x", text.lower().strip("()[], "))
    words = re.split(r"\s*x\s*" if "x" in bare else r"\s*,\s*|\s+", bare)
    sizes = [Decimal(word.replace("_", "")) for word in words if _SIZE.fullmatch(word)]
    if len(sizes) < len(words) or any(size != int(size) for size in sizes):
        raise ValueError(
            f"{text!r} is not a shape: give whole numbers, as in 1e8,64 or 100_000_000x64"
        )
    if math.prod(max(int(size), 1) for size in sizes) > _MAX_ELEMENTS:
        raise ValueError(f"the shape {text!r} has more elements than a tensor can hold")
    return tuple(map(int, sizes))


def dtype(text: str) -> torch.dtype:
    found = _dtype_called(text)
    if found is None or found not in DTYPES:
        raise ValueError(f"the dtype must be {', '.join(map(dtype_name, DTYPES))}, got {text!r}")
    return found


def _dtype_called(text: str) -> torch.dtype | None:
    name = text.lower().removeprefix("torch.")
    found = vars(torch).get(_SHORT_DTYPES.get(name, name))
    return found if isinstance(found, torch.dtype) else None


def device(text: str | None) -> torch.device:
    """Without a name, the GPU if there is one."""
    name = (text or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", name)):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, got {text!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"there is no device {text!r}: PyTorch finds {count} CUDA devices")
    return torch.device("cuda", index)


def settings(rule: type[torch.optim.Optimizer], assignments: Iterable[str]) -> dict[str, Any]:
    given = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise ValueError(f"--set takes key=value, got {assignment!r}")
        field = rule._fields.get(key) if issubclass(rule, Optimizer) else None
        is_dtype = field is not None and field.parts[0].kind is torch.dtype
        given[key] = (_dtype_called(text) if is_dtype else None) or _value(text)
    return given


def _value(text: str) -> Any:
    """A Python literal. Any other word is a string, for the rule to accept or refuse."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text

"""What a checkpoint holds, and the refusal of anything that is none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.compiler.options import Options
from fusestep.compiler.storage import SCALE_SUFFIX
from fusestep.runtime.shards import local

FORMAT = 1
HEADER = "fusestep"  # a top-level key, which torch.optim ignores

Groups = list[dict[str, Any]]


def check_layout(saved: Mapping[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer's state_dict has the keys 'state' and 'param_groups'")
    for key in ("state", HEADER):
        if not isinstance(saved.get(key, {}), Mapping):
            raise ValueError(f"{key!r} must be a dict, got {type(saved[key]).__name__}")
    groups = saved["param_groups"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence) for group in groups
    ):
        raise ValueError("'param_groups' must be a list of dicts, each with a list of 'params'")


def check_header(rule: type[Options], header: Mapping[str, Any]) -> None:
    version = header.get("format", FORMAT)
    if not isinstance(version, int):
        raise ValueError(f"its format must be an integer, got {version!r}")
    if version > FORMAT:
        raise ValueError(f"its format {version} is newer than format {FORMAT}: upgrade fusestep")
    writer = header.get("optimizer", rule.__name__)
    if writer not in (ancestor.__name__ for ancestor in rule.__mro__):
        raise ValueError(
            f"another optimizer, {writer}, wrote it. If that is this rule under an earlier name, "
            f"set checkpoint[{HEADER!r}]['optimizer'] = {rule.__name__!r}"
        )


def checked_count(what: str, given: Any) -> int:
    is_scalar = isinstance(given, Tensor) and given.numel() == 1 and not given.is_meta
    value = local(given).item() if is_scalar else given
    if not isinstance(value, int | float | np.integer | np.floating) or value < 0 or value % 1:
        raise ValueError(f"{what} must be a count, got {value!r}")
    return int(value)


def parameter_keys(saved: Mapping[str, Any]) -> list[Any]:
    return [key for group in saved["param_groups"] for key in group["params"]]


def has_stayed_wide(param: Tensor, entry: Mapping[str, Any]) -> bool:
    """Under int8, a vector with sparse gradients does. Saving and loading must not narrow it."""
    may_be_sparse = param.dim() == 1 and param.grad is None
    return may_be_sparse and bool(entry) and not any(str(x).endswith(SCALE_SUFFIX) for x in entry)

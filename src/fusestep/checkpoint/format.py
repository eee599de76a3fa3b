"""What a checkpoint holds, and the refusal of anything that is none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.compiler.modes import TRAIN_MODE
from fusestep.parameters.memory import check_backed
from fusestep.parameters.shards import local

FORMAT = 2
HEADER = "fusestep"  # a top-level key, which torch.optim ignores
# A group's state_dtype. The second says that state which int8 cannot code is bfloat16, which a
# distributed checkpoint, loaded into float32 temporaries, would not show.
INT8, INT8_AND_BFLOAT16 = "torch.int8", "torch.int8, torch.bfloat16"
# In a group with averaged weights: how many frozen parameters have state. PyTorch's distributed
# helpers drop that state, and the average with it.
FROZEN = "fusestep:frozen"


def check_structure(saved: Mapping[str, Any]) -> None:
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer's state_dict has the keys 'state' and 'param_groups'")
    for key in ("state", HEADER):
        if not isinstance(saved.get(key, {}), Mapping):
            raise ValueError(f"{key!r} must be a dict, got {type(saved[key]).__name__}")
    groups = saved["param_groups"]
    if not isinstance(groups, Sequence) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), Sequence | np.ndarray)
        for group in groups
    ):
        raise ValueError("'param_groups' must be a list of dicts, each with a list of 'params'")
    header = saved.get(HEADER, {})
    names = [header.get("optimizer", ""), *_listed(header.get("parts", []))]
    if not all(isinstance(plain(name), str) for name in names):
        raise ValueError(f"its header must name its rules by strings, got {brief(names)}")
    version = plain(header.get("format", FORMAT))
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"its format must be an integer, got {brief(version)}")
    if version > FORMAT:
        raise ValueError(f"its format {version} is newer than format {FORMAT}: upgrade fusestep")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [None]


def number_in(given: Any, what: str = "a number") -> Any:
    """Whatever has carried it. Anything else comes back as it is."""
    if not (isinstance(given, Tensor) and given.numel() == 1 and not given.is_meta):
        return plain(given)
    check_backed(local(given), what)
    return local(given).item()


def checked_mode(group: Mapping[str, Any]) -> bool:
    mode = number_in(group.get(TRAIN_MODE, True))
    if not isinstance(mode, int | float) or mode not in (0, 1):
        raise ValueError(f"a group's {TRAIN_MODE} must be True or False, got {brief(mode)}")
    return bool(mode)


def checked_count(what: str, given: Any) -> int:
    value = number_in(given, what)
    if not isinstance(value, int | float) or not 0 <= value < 2**62 or value % 1:
        raise ValueError(f"{what} must be a count, got {brief(value)}")
    return int(value)


def plain(value: Any) -> Any:
    """`weights_only=True` refuses NumPy's numbers, which schedulers and searches leave behind."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value


def saved_entries(saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Any, Any]]:
    """The parameters' entries, by their keys as JSON writes them, and what else is in the state."""
    keys = {str(key) for group in saved["param_groups"] for key in group["params"]}
    entries = {str(key): x for key, x in saved["state"].items() if str(key) in keys}
    others = {key: x for key, x in saved["state"].items() if str(key) not in keys}
    if entries:  # then a number that no group has is a parameter that the user has taken out
        others = {key: x for key, x in others.items() if not str(key).isdigit()}
    # Going on would start afresh without a word.
    lost = [x for x in others if not isinstance(x, str) or x[:1].isdigit() or not entries]
    if lost := [x for x in lost if _may_be_state(others[x])]:
        raise ValueError(f"its state has the key {brief(lost[0])}, which is in no group's 'params'")
    return entries, others


def _may_be_state(value: Any) -> bool:
    """A dict with parameters as keys is a wrapper's."""
    if isinstance(value, Mapping):
        return not any(isinstance(key, Tensor) for key in value)
    return isinstance(value, Tensor | np.ndarray | list)


def as_state(value: Any) -> Any:
    """A state that has been through NumPy or JSON, as a tensor again."""
    if isinstance(value, list):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return (
        torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray | np.generic) else value
    )

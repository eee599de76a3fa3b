"""Eval mode: a rule's `to_eval` and `to_train`, or else the swap with `ema_decay`'s average."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusestep.compiler import rounding
from fusestep.compiler.options import Options
from fusestep.compiler.rounding import Noise
from fusestep.compiler.storage import Format, Split
from fusestep.language.graph import F32, Node, select
from fusestep.language.operations import Factories
from fusestep.language.states import State, signature_of
from fusestep.language.symbolic import Symbolic

TRAIN_MODE = "train_mode"  # a key of the groups, as in the schedulefree package
AVERAGE, AVERAGE_MARKER = "param:ema", State(weights=True)


def has_methods(rule: type[Options]) -> bool:
    return hasattr(rule, "to_eval") and hasattr(rule, "to_train")


def has_modes(rule: type[Options], group: Mapping[str, Any]) -> bool:
    return "ema_decay" in group or has_methods(rule)


def call_method(rule: Options, name: str, p: Symbolic, states: Mapping[str, Any]) -> None:
    if not has_methods(type(rule)):
        if AVERAGE in states:
            p.node, states[AVERAGE].node = states[AVERAGE].node, p.node
        return
    method = getattr(rule, name)
    _, *wanted = signature_of(method).parameters.values()
    names = (
        list(states) if any(x.kind == x.VAR_KEYWORD for x in wanted) else [x.name for x in wanted]
    )
    if unknown := [x for x in names if x not in states]:
        raise TypeError(f"{name}() takes p and states of update(), and {unknown[0]!r} is none")
    with Factories():
        result = method(p, **{x: states[x] for x in names})
    if result is not None and result is not p:
        raise TypeError(f"{name}() must change p in place (p -= ...); what it returns is not used")


def on_grid_of(param: Format, value: Node, noise: Noise) -> Node:
    """Rounds the average to a value that the weight can hold, so that swapping loses nothing."""
    dtype, extra_bits = param.buffer.dtype, param.extra_bits if isinstance(param, Split) else 0
    if dtype == torch.float16 and not extra_bits:
        return rounding.to_half_grid(value, noise.draw() >> 3)
    spare = {torch.bfloat16: 16, torch.float16: 13}.get(dtype, 0) - extra_bits
    if spare <= 0:
        return value
    bits = (value.bits() + (noise.draw() >> (16 - spare))) & -(1 << spare)
    return select(value.is_nan(), value, bits.bitcast(F32))

"""Eval mode: a rule's `to_eval` and `to_train`, or else the swap with `ema_decay`'s average."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusestep.compiler import rounding
from fusestep.compiler.options import Options
from fusestep.compiler.rounding import Noise
from fusestep.compiler.storage import Split, StorageFormat
from fusestep.language.graph import F32, Extent, Node, select
from fusestep.language.operations import Factories
from fusestep.language.states import State, signature_of
from fusestep.language.symbolic import Symbolic, call

TRAIN_MODE = "train_mode"  # a key of the groups, as in the schedulefree package
# The average takes in a step's weights only at the next step, or in `eval()`, so that it sees
# what the user does to them in between. Its decay is the one that is owed until then.
AVERAGE, DECAY, FOLDS = "param:average", "param:average_decay", "param:average_count"
_NUMBER = State(per="tensor", nonnegative=True)
AVERAGE_STATES = {AVERAGE: State(weights=True), DECAY: _NUMBER, FOLDS: _NUMBER}


def has_methods(rule: type[Options]) -> bool:
    return hasattr(rule, "to_eval") and hasattr(rule, "to_train")


def has_modes(rule: type[Options], group: Mapping[str, Any]) -> bool:
    return "ema_decay" in group or has_methods(rule)


def fold(
    param: StorageFormat, p: Node, states: Mapping[str, Any], seed: Sequence[Node], owed: Any = None
) -> None:
    """Takes the last step's weights into the average. A new step makes a new decay `owed`."""
    average, decay, count = (states[name] for name in AVERAGE_STATES)
    weights = Symbolic(p, Extent.ELEMENT)
    # The decay starts at zero, so the average starts as the weights.
    folded = call("where", decay == 1, average, average.lerp(weights, 1 - decay)).node
    average.node = _on_grid_of(param, folded, Noise(seed, -count.node - 1))
    decay.assign(1.0 if owed is None else owed)
    count += owed is not None


def call_method(rule: Options, name: str, p: Symbolic, states: Mapping[str, Any]) -> None:
    """`to_eval` or `to_train`."""
    if not has_methods(type(rule)):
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


def _on_grid_of(param: StorageFormat, value: Node, noise: Noise) -> Node:
    """Rounds the average to a value that the weight can hold, so that swapping loses nothing."""
    dtype, extra_bits = param.buffer.dtype, param.extra_bits if isinstance(param, Split) else 0
    if dtype == torch.float16 and not extra_bits:
        return rounding.to_half_grid(value, noise.draw() >> 3)
    spare = {torch.bfloat16: 16, torch.float16: 13}.get(dtype, 0) - extra_bits
    if spare <= 0:
        return value
    bits = (value.bits() + (noise.draw() >> (16 - spare))) & -(1 << spare)
    return select(value.is_nan(), value, bits.bitcast(F32))

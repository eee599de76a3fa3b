"""Any rule as an operator with explicit state, on tensors or NumPy arrays.

`params` is one array, with one state dict, or a list of arrays, with a list of state dicts.
Keywords are the rule's fields and options. NumPy arrays are used without a copy.
"""

from __future__ import annotations

import numbers
import operator
import threading
import warnings
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.compiler.settings import Settings, host_can_read
from fusestep.language.states import shown_keys
from fusestep.optim import constructor
from fusestep.optim.engine import Engine, Scaling
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.registry import find
from fusestep.parameters.layout import layout_of
from fusestep.parameters.state import StateEntry, States

__all__ = ["init", "update", "update_"]

Rule = str | type[Optimizer]

_Assumptions = Mapping[tuple[int, float], bool]


# With the branches that a state is known to fit, since a float may take another.
_Kept = tuple[Engine, list[_Assumptions]]
_MOST_PLANS = 64
_kept: dict[Any, _Kept] = {}
_lock = threading.Lock()
_dtype = operator.attrgetter("dtype")


def init(rule: Rule, params: Any, **options: Any) -> Any:
    """The state before the first step, in arrays of the same kind as the parameters."""
    call = _Call(rule, params, options)
    return call.like_params([call.as_given(x) for x in call.conformed(call.new_engine(), {})])


def update(
    rule: Rule, params: Any, grads: Any, state: Any, step: Any = None, **options: Any
) -> tuple[Any, Any]:
    """One step that leaves its inputs alone, and returns the new parameters and state.

    `step` is the number of this step, from 1. Without it, the count in the state goes on.
    """
    call = _Call(rule, params, options)
    params = call.like_params([_copy(x) for x in call.given])
    entries = call.per_param(state, "state")
    state = call.like_params([{key: _copy(x) for key, x in entry.items()} for entry in entries])
    update_(rule, params, grads, state, step, **options)
    return params, state


def update_(
    rule: Rule, params: Any, grads: Any, state: Any, step: Any = None, **options: Any
) -> None:
    """One step that writes to the parameters and to the arrays of the state."""
    call = _Call(rule, params, options, writes=True)
    gradients = [None if x is None else _tensor(x, "grads") for x in call.per_param(grads, "grads")]
    given = call.per_param(state, "state")
    states = dict(zip(call.params, _as_tensors(given), strict=True))
    for param, grad in zip(call.params, gradients, strict=True):
        if step is not None and grad is not None:
            states[param]["step"] = _count_before(step, param.device)
    counts = [name for name, key in shown_keys(call.rule._states) if key == "step"]
    for name, param in product(counts, call.params) if step is not None else ():
        states[param][name] = _count_before(step, param.device)
    before = {param: dict(entry) for param, entry in states.items()}
    engine, checked = _kept_for(call, states)
    groups = [call.group(engine)]

    def prepare() -> list[Call]:
        members = engine.members(groups)
        if not any(map(members.settings[0].satisfies, checked)):
            checked.append(_check_made_alike(call, engine, states))
        return engine.step_calls(members, gradients, states, Scaling())

    engine.run(groups, prepare)
    for param, entry in zip(call.params, given, strict=True):
        for key, new in states[param].items():
            if key not in entry:
                continue
            if not isinstance(entry[key], Tensor | np.ndarray):
                entry[key] = call.as_given({key: new})[key]
            elif new is not before[param][key] or (key in ("step", *counts) and step is not None):
                # The step has worked on a conversion, such as float64 for a float32 scalar.
                _tensor(entry[key], key).detach().copy_(new)


def _kept_for(call: _Call, states: States) -> _Kept:
    """A call like an earlier one takes its plan, which holds no array."""
    key = (
        call.rule,
        *((name, _structure(x)) for name, x in call.options.items()),
        *((x.dtype, x.shape, *its, *map(_dtype, its.values())) for x, its in states.items()),
    )
    if (kept := _kept.get(key)) is None:
        kept = call.new_engine(), []
        with _lock:
            _kept[key] = kept
            if len(_kept) > _MOST_PLANS:
                del _kept[next(iter(_kept))]
    return kept


def _structure(option: Any) -> Any:
    """What of an option a plan depends on. Floats are inputs, whatever their values."""
    if isinstance(option, tuple | list):
        return tuple(map(_structure, option))
    return float if isinstance(option, float | np.floating | Tensor) else repr(option)


def _as_tensors(entries: Sequence[StateEntry]) -> list[StateEntry]:
    return [{k: _tensor(x, f"state {k!r}", writes=True) for k, x in e.items()} for e in entries]


def _check_made_alike(call: _Call, engine: Engine, states: States) -> _Assumptions:
    """Each call repeats the options, and one left out must not quietly change the state.

    Returns the conditions on the floats under which the answer stays the same.
    """
    for ordinal, entry in enumerate(call.conformed(engine, states)):
        found = states[call.params[ordinal]]
        faults = [f"has no {key!r}" for key in entry.keys() - found.keys()]
        faults += [f"has {key!r} to spare" for key in found.keys() - entry.keys()]
        faults += [
            f"has {key!r} in {found[key].dtype}, not {entry[key].dtype}"
            for key in found.keys() & entry.keys()
            if found[key].dtype != entry[key].dtype and entry[key].dtype != torch.float64
        ]
        if faults:
            raise ValueError(
                f"{call.rule.__name__}: the state of parameter {ordinal} {min(faults)}; "
                "make it with init() and the same options"
            )
    members = engine.members([call.group(engine)])
    layouts = (layout_of(x.param, x.settings, states[x.param]) for x in members)
    return {key: answer for x in layouts for key, answer in x.compiled.assumptions.items()}


class _Call:
    def __init__(
        self, rule: Rule, params: Any, options: Mapping[str, Any], writes: bool = False
    ) -> None:
        self.rule = find(rule) if isinstance(rule, str) else rule
        self.is_single = isinstance(params, Tensor | np.ndarray)
        self.given = [params] if self.is_single else list(params)
        self.params = [_tensor(x, "params", writes) for x in self.given]
        self.options = options

    def new_engine(self) -> Engine:
        given = constructor.named_arguments(self.rule, (), self.options)
        part = constructor.part_of(self.rule, given)
        Settings(part, part.defaults).check(self.rule.check)
        return Engine([part], has_same_params=False)

    def group(self, engine: Engine) -> dict[str, Any]:
        part = engine.parts[0]
        return (
            part.defaults | constructor.cleaned(part.rule, self.options) | {"params": self.params}
        )

    def per_param(self, values: Any, what: str) -> list[Any]:
        if self.is_single:
            return [values]
        if not isinstance(values, Sequence) or len(values) != len(self.params):
            raise ValueError(f"{what} must be a list with one entry for each of the parameters")
        return list(values)

    def like_params(self, values: list[Any]) -> Any:
        return values[0] if self.is_single else values

    def conformed(self, engine: Engine, states: States) -> list[StateEntry]:
        members = engine.members([self.group(engine)])
        draft = engine.transaction(members, states)
        for member in members:
            with member.named_in_errors():
                member.check()
            with torch.inference_mode(False), torch.no_grad():
                draft.conform(member, layout_of(member.param, member.settings, draft.found(member)))
        return [draft.entries[param] for param in self.params]

    def as_given(self, entry: StateEntry) -> StateEntry:
        """NumPy state for NumPy parameters, except in bfloat16, which NumPy lacks."""
        if not any(isinstance(x, np.ndarray) for x in self.given):
            return entry
        return {key: x if x.dtype == torch.bfloat16 else x.numpy() for key, x in entry.items()}


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else np.array(value)


def _tensor(value: Any, what: str, writes: bool = False) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{what} must be tensors or NumPy arrays, got {type(value).__name__}")
    if writes and not value.flags.writeable:
        raise ValueError(f"update_ cannot write to {what}: the array is read-only; use update")
    if min(value.strides, default=0) < 0 or not value.dtype.isnative:
        if writes:
            raise ValueError(f"update_ cannot write to {what}: it is reversed or byte-swapped")
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(value)


def _count_before(step: Any, device: torch.device) -> Tensor:
    if isinstance(step, Tensor) and not host_can_read(step):
        return step.reshape(()).to(device, torch.float64) - 1
    number = step.item() if isinstance(step, Tensor | np.ndarray) else step
    if not isinstance(number, numbers.Real) or not (float(number) >= 1 and number % 1 == 0):
        raise ValueError(f"step counts from 1, and must be a whole number, got {step!r:.80}")
    return torch.full((), float(number) - 1, dtype=torch.float64, device=device)

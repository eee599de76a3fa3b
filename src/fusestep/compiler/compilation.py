"""Compiles a rule: traces it between its options and its storage formats."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fusestep.compiler import options, storage
from fusestep.compiler.options import Surroundings
from fusestep.compiler.program import Program, Store, Walk
from fusestep.compiler.rounding import Noise
from fusestep.compiler.sensitivity import Sensitivity, sensitivity
from fusestep.compiler.settings import GRAD_SCALE, SEED, SKIP, Settings, slot_of
from fusestep.compiler.stages import split
from fusestep.compiler.storage import Blocks, Coding, Format, Plain
from fusestep.language.calling import call_update, nodes_of
from fusestep.language.graph import (
    F32,
    F64,
    INPUTS,
    Buffer,
    Extent,
    Node,
    Role,
    in_order,
    load,
    select,
)
from fusestep.language.states import MAX_WINDOW, STEP, State
from fusestep.language.symbolic import Symbolic, Window
from fusestep.language.trace import Input, RuleError, Trace, tracing


@dataclass(frozen=True)
class CacheKey:
    """All that a program depends on beside its group's settings. Dtypes are real ones."""

    param_dtype: torch.dtype = F32
    grad_dtype: torch.dtype = F32
    is_complex: bool = False
    sparse: bool = False
    compact_dtype: torch.dtype = torch.int8  # what state_dtype=int8 comes to for this tensor
    ragged: bool = False  # rows end within a block
    scaled: bool = False  # GradScaler has left its scale to the step
    skippable: bool = False  # the runtime may find a reason to skip that the host cannot see
    checks_finite: bool = False  # some group has skip_nonfinite

    @property
    def compute_dtype(self) -> torch.dtype:
        return F64 if self.param_dtype == F64 else F32


@dataclass(frozen=True)
class StoredState:
    name: str
    marker: State
    format: Format
    window: int | None


@dataclass(frozen=True, eq=False)
class CompiledRule:
    program: Program
    param: Format
    grad: Buffer
    states: tuple[StoredState, ...]
    lazy: bool
    guards: Mapping[tuple[int, float], bool]
    shared_stores: tuple[Store, ...]

    @cached_property
    def state_buffers(self) -> list[Buffer]:
        formats = [*(state.format for state in self.states), self.param]
        return [x for format in formats for x in format.buffers if x.role == Role.STATE]

    @cached_property
    def large_buffers(self) -> list[Buffer]:
        """The parameter, and the states that grow with it."""
        return [self.param.buffer, *(x for x in self.state_buffers if x.extent > Extent.TENSOR)]

    @cached_property
    def needs_logical_order(self) -> bool:
        """Rows and blocks follow a tensor's shape, whatever order its memory is in."""
        has_blocks = any(buffer.extent == Extent.BLOCK for buffer in self.state_buffers)
        return has_blocks or self.program.walk != Walk.FLAT


_cache: WeakKeyDictionary[type, dict[Any, list[CompiledRule]]] = WeakKeyDictionary()
_lock = threading.RLock()


def compile_rule(settings: Settings, key: CacheKey) -> CompiledRule:
    with _lock:
        known = _cache.setdefault(settings.rule, {}).setdefault((settings.structure, key), [])
        for compiled in known:
            if settings.satisfies(compiled.guards):
                return compiled
        compilation = _Compilation(settings, key, Sensitivity())
        compiled = compilation.compiled()
        if found := compilation.endangered():
            compiled = _Compilation(settings, key, found).compiled()
        known.append(compiled)
        return compiled


class _Fields(dict[str, Any]):
    """The seed is an input of the kernels, so only a rule that reads it depends on its value."""

    def __init__(self, settings: Settings, trace: Trace) -> None:
        self._settings, self._trace = settings, trace

    def __missing__(self, name: str) -> Any:
        value = self._settings[name]
        self._trace.guards |= {(slot, self._settings.floats[slot]): True for slot in SEED}
        return value


class _Compilation:
    def __init__(self, settings: Settings, key: CacheKey, sensitive: Sensitivity) -> None:
        self.settings, self.key, self.name = settings, key, settings.rule.__name__
        self.sensitive = sensitive
        self.inputs: dict[Node, Input] = {}
        self.trace = Trace(key.compute_dtype, self.inputs)
        master_bits = None if key.is_complex else settings["master_bits"]
        self.param = storage.param_format(key.param_dtype, master_bits)
        markers = settings.rule._states
        self.states = [self._stored(name, marker) for name, marker in markers.items()]
        self.step = self._stored("step", STEP)
        self.results: list[Node] = []
        self.state_values: dict[Node, str] = {}

    def endangered(self) -> Sensitivity | None:
        """What the trace has shown of its states, if that calls for another format."""
        if not any(state.format.is_narrow for state in self.states):
            return None
        self.sensitive = sensitivity(self.results, self.state_values)
        changes = any(self._stored(x.name, x.marker) != x for x in self.states)
        return self.sensitive if changes else None

    def _stored(self, name: str, marker: State) -> StoredState:
        window = self.settings.resolve(marker.window)
        if window is not None and not 1 <= window <= MAX_WINDOW:
            raise ValueError(f"{self.name}: window {name!r} holds 1 to {MAX_WINDOW}, got {window}")
        coding = Coding.ROOTS if name in self.sensitive.magnified else Coding.LEVELS
        if marker.nonnegative is not None:
            coding = Coding.NONNEGATIVE if marker.nonnegative else Coding.LEVELS
        format = storage.state_format(name, marker.extent, self._dtype(name, marker), coding)
        return StoredState(name, marker, format, window)

    def _dtype(self, name: str, marker: State) -> torch.dtype:
        key = self.key
        wanted: torch.dtype | None = self.settings["state_dtype"]
        if marker.extent <= Extent.TENSOR:
            return F64
        is_wide = self.settings.resolve(marker.wide) or name in self.sensitive.cancelling
        if marker.extent == Extent.ROW or key.is_complex or is_wide:
            return key.compute_dtype
        if wanted is None:
            return F32 if key.param_dtype == torch.float16 else key.param_dtype
        return key.compact_dtype if wanted == torch.int8 else wanted

    def compiled(self) -> CompiledRule:
        p = self._symbolic(self.param)
        grad = Buffer(Role.GRAD, "", Extent.ELEMENT, self.key.grad_dtype)
        g = self._symbolic(Plain(grad))
        values = {state.name: self._load(state) for state in self.states}
        count = self.step.format.load() + 1
        if "step" in values:
            values["step"] = Symbolic(count, Extent.TENSOR)
        loaded = {name: nodes_of(value) for name, value in values.items()}
        first_p = p.node

        skip, lazy = self._run(p, g, values)
        if "step" in values and nodes_of(values["step"]) != [count]:
            raise RuleError(f"{self.name}: step is counted for you; update() must not change it")

        changes = [(self.param, 0, p.node)] if p.node is not first_p else []
        for state in self.states:
            pairs = zip(loaded[state.name], nodes_of(values[state.name]), strict=True)
            changes += [(state.format, i, x) for i, (old, x) in enumerate(pairs) if x is not old]
            if state.marker.extent == Extent.ELEMENT:
                ends = (*loaded[state.name], *nodes_of(values[state.name]))
                self.state_values |= {x: state.name for x in ends if x.op != "const"}
        self.results = [value for _, _, value in changes]
        stochastic = self.settings["rounding"] == "stochastic"
        noise = Noise([load(INPUTS, slot) for slot in SEED], count) if stochastic else None
        stores = [x for format, slot, value in changes for x in format.store(value, noise, slot)]
        # State first: its stores fill the wait for the parameter's root and division.
        stores.sort(key=lambda store: store.buffer.role == Role.PARAM)
        states = self._touched(stores)
        if self.step in states:
            stores.append(Store(self.step.format.buffer, count))
        if skip is not None:
            stores = [_unless(skip, store) for store in stores]

        with tracing(self.trace, self.name):
            program = split(stores, self.trace.totals, skip, self._walk(states))
        shared = tuple(store for store in stores if store.buffer.extent == Extent.SHARED)
        return CompiledRule(program, self.param, grad, states, lazy, self.trace.guards, shared)

    def _symbolic(self, format: Format, slot: int = 0) -> Symbolic:
        extent = format.buffer.extent
        dtype = self.key.compute_dtype if extent > Extent.TENSOR else F64
        return Symbolic(format.load(slot).cast(dtype), extent)

    def _load(self, state: StoredState) -> Symbolic | Window:
        if state.window is None:
            return self._symbolic(state.format)
        return Window([self._symbolic(state.format, slot) for slot in range(state.window)])

    def _symbolic_fields(self) -> dict[str, Any]:
        values = _Fields(self.settings, self.trace)
        for name, field in self.settings.rule._fields.items():
            if field.name == "seed" and self.settings.has_seed_input:
                continue
            members = list(field.members(self.settings[name]))
            for i, part in enumerate(field.parts):
                if part.kind is float and members[i] is not None:
                    slot = slot_of(field) + i
                    members[i] = _input(slot)
                    known = self.settings.known(slot)
                    self.inputs[members[i].node] = Input(slot, known, part.range.lowest)
            values[name] = field.joined(members)
        return values

    def _run(self, p: Symbolic, g: Symbolic, values: dict[str, Any]) -> tuple[Node | None, bool]:
        """Traces the step. Returns the condition for skipping it, and whether rows are lazy."""
        key, trace = self.key, self.trace
        rule = self.settings.rule._bind(self._symbolic_fields())
        around = Surroundings(
            _input(GRAD_SCALE) if key.scaled else None,
            _input(SKIP) if key.skippable else None,
            key.checks_finite,
        )
        with tracing(trace, self.name):
            g, skip = options.prepare_gradient(rule, p, g, around)
            trace.reduces_tensor = False  # the options' norms are right for lazy rows too
            options.run_update(rule, p, lambda rule: call_update(rule, p, g, values))
            lazy = rule.lazy
            if lazy is None:
                lazy = key.sparse and not trace.reduces_tensor and bool(rule.lazy_by_default())
        if lazy and trace.reduces_tensor:
            raise ValueError(
                f"{self.name}: lazy=True cannot go with a rule that reduces over a whole tensor, "
                "since the reduction needs every row"
            )
        if not rule.sum_duplicates and (
            trace.reduces_tensor or trace.reduces_rows or key.checks_finite
        ):
            raise ValueError(
                f"{self.name}: sum_duplicates=False cannot go with a reduction, which needs the "
                "summed gradient"
            )
        return None if skip is None else skip.node, lazy

    def _touched(self, stores: list[Store]) -> tuple[StoredState, ...]:
        nodes = in_order([*(store.value for store in stores), *self.trace.totals.values()])
        used = {node.attr[0] for node in nodes if node.op == "load"} | {x.buffer for x in stores}
        touched = [state for state in self.states if state.format.buffer in used]
        # Rounding noise needs the count. A declared count stays beside any other state, as in
        # torch.optim's checkpoints.
        counts = self.step.format.buffer in used or (touched and self.step in self.states)
        kept = [x for x in self.states if x in touched or (counts and x == self.step)]
        return (*kept, self.step) if counts and self.step not in kept else tuple(kept)

    def _walk(self, states: tuple[StoredState, ...]) -> Walk:
        if self.key.sparse:
            return Walk.SUMMED_ROWS if self.settings["sum_duplicates"] else Walk.EACH_ENTRY
        has_rows = self.trace.reduces_rows or any(x.marker.extent == Extent.ROW for x in states)
        has_blocks = any(isinstance(state.format, Blocks) for state in states)
        return Walk.ROWS if has_rows or (has_blocks and self.key.ragged) else Walk.FLAT


def _input(slot: int) -> Symbolic:
    return Symbolic(load(INPUTS, slot), Extent.SHARED, is_number=True)


def _unless(skip: Node, store: Store) -> Store:
    """A pass is skipped as a whole, but a scalar stage has other work: it keeps the old value."""
    if store.buffer.extent > Extent.TENSOR:
        return store
    return replace(store, value=select(skip, load(store.buffer, store.slot), store.value))

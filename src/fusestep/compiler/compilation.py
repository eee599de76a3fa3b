"""Compiles a rule: traces it between its options and its storage formats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusestep.compiler import missed_decay, modes, options, storage
from fusestep.compiler.compiled import CacheKey, CompiledRule, StoredState
from fusestep.compiler.influence import Graph, reduces_tensor
from fusestep.compiler.options import Prepared, Surroundings
from fusestep.compiler.program import Program, Store, Walk
from fusestep.compiler.rounding import Noise
from fusestep.compiler.sensitivity import Sensitivity, sensitivity
from fusestep.compiler.settings import GRAD_SCALE, SEED, SKIP, Settings, slot_of
from fusestep.compiler.stages import split
from fusestep.compiler.storage import Blocks, Coding, Plain, Split, StorageFormat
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
from fusestep.language.reports import NORMS
from fusestep.language.stacking import sides_for
from fusestep.language.states import MAX_WINDOW, STEP, State, check_sides
from fusestep.language.symbolic import Given, Symbolic, Window
from fusestep.language.trace import Input, RuleError, Trace, tracing

_SEED = [load(INPUTS, slot) for slot in SEED]


class _Fields(dict[str, Any]):
    """The seed is an input of the kernels, so only a rule that reads it depends on its value."""

    def __init__(self, settings: Settings, trace: Trace) -> None:
        self._settings, self._trace = settings, trace

    def __missing__(self, name: str) -> Any:
        value = self._settings[name]
        self._trace.assumptions |= {(slot, self._settings.floats[slot]): True for slot in SEED}
        return value


class Findings(NamedTuple):
    """What earlier traces, of all branches, have shown about the states."""

    sensitive: Sensitivity = Sensitivity()
    weights: frozenset[str] = frozenset()  # those that a first step has to fill
    is_idle: bool = False


class Compilation:
    def __init__(self, settings: Settings, key: CacheKey, found: Findings) -> None:
        self.settings, self.key, self.name = settings, key, settings.rule.__name__
        self.found = found
        self.inputs: dict[Node, Input] = {}
        view = getattr(settings.rule._bind(settings.values), "matrix_view", None)
        self.trace = Trace(
            key.compute_dtype,
            self.inputs,
            given_dtypes=(key.param_dtype, key.grad_dtype),
            traits=vars(key),
            stacked=isinstance(view, str) and view == "stack",
            seed=_SEED,
        )
        master_bits = None if key.is_complex else settings["master_bits"]
        self.param = storage.param_format(key.param_dtype, master_bits)
        markers = {} if found.is_idle else dict(settings.rule._states)
        if settings["ema_decay"] is not None or key.has_average:
            markers |= modes.AVERAGE_STATES
        if settings.watches_spikes:
            markers |= options.SPIKE_STATES
        if settings["lazy"] == missed_decay.CATCH_UP or key.owes_decay:
            markers |= missed_decay.STATES
        self._shapes = {name: self._shape(name, x) for name, x in markers.items() if x.shape}
        self.states = [self._stored(name, marker) for name, marker in markers.items()]
        self.step = self._stored("step", STEP)
        self.results: list[Node] = []
        self.state_values: dict[Node, str] = {}

    def sensitive(self) -> Sensitivity:
        has_narrow = any(state.format.is_narrow for state in self.states)
        return sensitivity(self.results, self.state_values) if has_narrow else Sensitivity()

    def _shape(self, name: str, marker: State) -> dict[str, Any]:
        """The sides and the rank of a state."""
        with tracing(self.trace, f"{self.name}: state {name!r}"):
            if callable(marker.shape) and self.trace.ndim < 2:
                return {}
            rule, (rows, columns) = self.settings.rule._bind(self.settings.values), self.trace.sides
            named = {**self.settings.values, "rows": rows, "columns": columns}
            given = marker.shape(rule, rows, columns) if callable(marker.shape) else marker.shape
            shape = tuple(named[x] if isinstance(x, str) else x for x in given or ())
            # A field that is None switches the state off, and the rule then leaves it alone.
            check_sides(shape := tuple(0 if x is None else x for x in shape))
            is_like_p = len(shape) == 1 and shape == self.trace.ask("shape")
            return {"sides": None if is_like_p else sides_for(shape), "rank": len(shape)}

    def _stored(self, name: str, marker: State) -> StoredState:
        window = self.settings.resolve(marker.window)
        if window is not None and not 1 <= window <= MAX_WINDOW:
            raise ValueError(f"{self.name}: window {name!r} holds 1 to {MAX_WINDOW}, got {window}")
        divisors = self.found.sensitive.magnified
        coding = (
            Coding.DIVISOR if name in divisors else Coding.SIGNED if divisors else Coding.TAPERED
        )
        coding = Coding.NONNEGATIVE if marker.nonnegative else coding
        extent = self.trace.in_memory(marker.extent)
        format = storage.state_format(name, extent, self._dtype(name, marker), coding)
        sides, rank = map(self._shapes.get(name, {}).get, ("sides", "rank"))
        if sides:
            dtype = torch.bfloat16 if isinstance(format, Blocks) else format.buffer.dtype
            format = Plain(format.buffer._replace(dtype=dtype, sides=sides))
        if marker.weights:  # whose every value has to survive a swap
            format = Plain(format.buffer, flushes=False)
        return StoredState(name, marker, format, window, is_vector=rank == 1)

    def _dtype(self, name: str, marker: State) -> torch.dtype:
        key = self.key
        wanted: torch.dtype | None = self.settings["state_dtype"]
        if marker.extent <= Extent.TENSOR or name in missed_decay.STATES:
            return F64
        is_wide = self.settings.resolve(marker.wide) or name in self.found.sensitive.cancelling
        if marker.weights:
            is_wide |= key.param_dtype != torch.bfloat16 or isinstance(self.param, Split)
            return key.compute_dtype if is_wide or wanted == F32 else torch.bfloat16
        if marker.extent != Extent.ELEMENT or key.is_complex or is_wide or marker.is_identity:
            return key.compute_dtype
        if wanted is None:
            return F32 if key.param_dtype == torch.float16 else key.param_dtype
        dtype = key.compact_dtype if wanted == torch.int8 else wanted
        return torch.bfloat16 if dtype == torch.int8 and not marker.coded else dtype

    def compiled(self) -> CompiledRule:
        key = self.key
        p = Given(self._value(self.param), Extent.ELEMENT, key.param_dtype)
        grad = Buffer(Role.GRAD, "", Extent.ELEMENT, key.grad_dtype)
        g = Given(self._value(Plain(grad)), Extent.ELEMENT, key.grad_dtype)
        count = self.trace.step = self.step.format.load() + 1
        values = {state.name: self._load(state, p.node, count.eq(1)) for state in self.states}
        if "step" in values:
            values["step"] = Symbolic(count, Extent.TENSOR)
        loaded = {name: nodes_of(value) for name, value in values.items()}
        first_p = p.node

        noise = Noise(_SEED, count)
        prepared, rule = self._run(p, g, values)
        if modes.AVERAGE in values:
            with tracing(self.trace, self.name):
                modes.fold(self.param, first_p, values, _SEED, rule.ema_decay)
        if "step" in values and nodes_of(values["step"]) != [count]:
            raise RuleError(f"{self.name}: step is counted for you; update() must not change it")

        changes = [(self.param, 0, p.node)] if p.node is not first_p else []
        for state in self.states:
            pairs = zip(loaded[state.name], nodes_of(values[state.name]), strict=True)
            changes += [(state.format, i, x) for i, (old, x) in enumerate(pairs) if x is not old]
            if state.marker.extent == Extent.ELEMENT:
                ends = (*loaded[state.name], *nodes_of(values[state.name]))
                self.state_values |= {x: state.name for x in ends if x.op != "const"}
        # A copy of the weights has to be stored even if the rule only reads it.
        used = set(in_order([*(x for _, _, x in changes), *self._measured()]))
        changes += [
            (state.format, 0, first)
            for state in self.states
            for first in loaded[state.name]
            if state.marker.weights and nodes_of(values[state.name]) == [first]
            if first in used or state.name in self.found.weights
        ]
        self.results = [value for _, _, value in changes]
        stochastic = noise if self.settings["rounding"] == "stochastic" else None
        stores = []
        for format, slot, value in changes:
            is_rounded = format.buffer.name == modes.AVERAGE
            stores += format.store(value, None if is_rounded else stochastic, slot)
        # State first: its stores fill the wait for the parameter's root and division.
        stores.sort(key=lambda store: store.buffer.role == Role.PARAM)
        states = self._touched(stores)
        if self.step in states:
            stores.append(Store(self.step.format.buffer, count))
        trace, skip = self.trace, prepared.skip
        own_totals = {x: its for x, its in trace.totals.items() if x.name not in options.OUTPUTS}
        own_stores = [x for x in stores if x.buffer.name != options.RECENT_NORMS]
        self.graph = Graph(own_stores, own_totals, trace.reports.values(), [prepared.scale])
        # Passes add up and round in the order of their walk, which must not follow `statistics`.
        reported = in_order(trace.reports.values())
        needs_tiles = any(x.extent in (Extent.COLUMN, Extent.MATRIX) for x in reported)
        reports = trace.reports if needs_tiles and not key.sparse else {}
        if self.settings[options.STATISTICS]:
            reports = self._statistics(prepared, first_p, p.node, stores)
        if skip is not None:
            stores = [_unless(skip, x, bool(reports)) if x in own_stores else x for x in stores]

        with tracing(trace, self.name):
            program = split(stores, trace.totals, skip, reports)
        # A rule's own sums are promised in float64. Those of the options are not.
        own = self.graph.needed_by([*(x.value for x in own_stores), *own_totals.values()])
        program = replace(program, has_rough_norms=not reduces_tensor(set(own) - {prepared.scale}))
        outputs = frozenset(x.name for x in program.terms) & options.OUTPUTS
        program = replace(program, outputs=outputs, vetoes=outputs.intersection(options.VETOES))
        program = replace(program, walk=self._walk(program, states))
        program = program if self.settings[options.STATISTICS] else replace(program, reports={})
        has_calls = bool(program.stacks) or any(x.op == "matrix" for x in reported)
        has_rows = any(x.marker.per in ("row", "column") or x.marker.shape for x in states)
        has_blocks = any(isinstance(x.format, Blocks) for x in states)
        is_flat = program.walk == Walk.FLAT and not (trace.reads_positions or trace.draws)
        return CompiledRule(
            program,
            self.param,
            grad,
            states,
            False,
            trace.assumptions,
            stores_for_all=_stores_to(states, "all", stores),
            stores_for_group=_stores_to(states, "group", stores),
            stacked=trace.stacked,
            needs_logical_order=has_rows or has_blocks or has_calls or not is_flat,
            has_matrices=bool(program.stacks or program.sides[1:]),
            has_totals=bool(own_totals),
            needs_matrix=trace.needs_matrix and bool(program.stacks),
            reads_positions=trace.reads_positions,
            reads_shape="shape" in trace.asked,
            is_idle=self.found.is_idle,
            draws=bool(trace.draws),
            limits=frozenset(trace.limits),
            answers=trace.answers,
        )

    def _statistics(
        self, prepared: Prepared, old: Node, new: Node, stores: list[Store]
    ) -> dict[str, Node]:
        """A weight counts as it is stored, since rounding may be most of its change."""
        stored = next((x.value for x in stores if x.buffer == self.param.buffer), old)
        if stored is not old and isinstance(self.param, Plain):
            new = self.param.decoded(stored)
        new = new if prepared.skip is None else select(prepared.skip, old, new)
        with tracing(self.trace, self.name):
            weight, update = (Symbolic(x, Extent.ELEMENT).norm().node for x in (new, new - old))
        norms = dict(zip(NORMS, (prepared.norm, weight, update), strict=True))
        return norms | self.trace.reports

    def compiled_method(self, update: CompiledRule) -> CompiledRule:
        """What takes no gradient and counts no step. All but decay is rounded to nearest."""
        trace, count, self.trace.step = self.trace, self.step.format.load(), None
        p = Given(self._value(self.param), Extent.ELEMENT, self.key.param_dtype)
        values = {state.name: self._load(state, p.node, count.eq(0)) for state in self.states}
        cells = [(self.param, p), *((state.format, values[state.name]) for state in self.states)]
        before, trace.totals = [nodes_of(value) for _, value in cells], {}
        with tracing(trace, self.name):
            rule = self.settings.rule._bind(self._symbolic_fields())
            noise = None
            if self.key.method in ("to_eval", "average") and modes.AVERAGE in values:
                owed = rule.ema_decay if self.key.method == "average" else None
                modes.fold(self.param, p.node, values, _SEED, owed)
            if self.key.method == missed_decay.CATCH_UP:
                missed_decay.catch_up(rule, p, values, is_step=False)
                noise = Noise(_SEED, -count - 1) if rule.rounding == "stochastic" else None
            elif self.key.method != "average" and not self.found.is_idle:
                modes.call_method(rule, self.key.method, p, values)
            stores = [
                store
                for (format, value), olds in zip(cells, before, strict=True)
                for slot, (old, new) in enumerate(zip(olds, nodes_of(value), strict=True))
                if new is not old
                for store in format.store(new, noise, slot)
            ]
            skip = load(INPUTS, SKIP).ne(0) if self.key.skippable else None
            program = split([_unless(skip, x) if skip else x for x in stores], {}, skip)
            used = {x for x in program.buffers if x.role == Role.STATE}
            if trace.totals or not used <= set(update.state_buffers):
                raise TypeError(
                    f"{self.key.method}() cannot use a total, or a state that update() does not"
                )
        # It needs only its own states, so those that the rule has not begun stay as they are.
        states = tuple(x for x in update.states if x.format.buffer in used)
        program = replace(program, walk=self._walk(program, states))
        unshared: dict[str, Any] = {"stores_for_all": (), "stores_for_group": ()}
        return replace(
            update, program=program, states=states, answers={}, branches=(1,), **unshared
        )

    def _value(self, format: StorageFormat, slot: int = 0) -> Node:
        is_f64 = format.buffer.extent <= Extent.TENSOR or format.buffer.name in missed_decay.STATES
        return format.load(slot).cast(F64 if is_f64 else self.key.compute_dtype)

    def _load(self, state: StoredState, p: Node, is_first: Node) -> Symbolic | Window:
        format, marker = state.format, state.marker
        if state.window is not None:
            cells = (self._value(format, slot) for slot in range(state.window))
            return Window([Symbolic(cell, marker.extent) for cell in cells])
        value = self._value(format)
        if marker.weights and state.name != modes.AVERAGE:
            value = select(is_first, p, value)
        is_like_p = marker.extent == Extent.ELEMENT and not self.settings.resolve(marker.wide)
        dtype = self.key.param_dtype if is_like_p else None
        return Symbolic(value, marker.extent, dtype, **self._shapes.get(state.name, {}))

    def _symbolic_fields(self) -> dict[str, Any]:
        values = _Fields(self.settings, self.trace)
        for name, field in self.settings.fields.items():
            if field.name == "seed" and self.settings.has_seed_input:
                continue
            members = list(field.members(self.settings[name]))
            for i, part in enumerate(field.parts):
                if part.kind is float and isinstance(members[i], float | torch.Tensor):
                    slot = slot_of(field) + i
                    members[i] = _input(slot)
                    known, is_tensor = self.settings.known(slot), slot in self.settings.live
                    lowest = min(part.range.lowest, math.inf if known is None else known)
                    self.inputs[members[i].node] = Input(slot, known, lowest, is_tensor)
            values[name] = field.joined(members)
        return values

    def _run(self, p: Symbolic, g: Symbolic, values: dict[str, Any]) -> tuple[Prepared, Any]:
        """Traces the step. Also returns the rule's `self`."""
        key, trace = self.key, self.trace
        rule = self.settings.rule._bind(self._symbolic_fields())
        around = Surroundings(
            _input(GRAD_SCALE) if key.scaled else None,
            _input(SKIP) if key.skippable else None,
            key.checks_finite,
            key.checks_spikes,
        )
        own = {name: x for name, x in values.items() if name in self.settings.rule._states}
        with tracing(trace, self.name):
            if missed_decay.SUM in values:
                missed_decay.catch_up(rule, p, values, is_step=True)
            recent = values.get(options.RECENT_NORMS)
            prepared = options.prepare_gradient(rule, p, g, around, recent)
            if self.found.is_idle:
                trace.ask("shape")
            else:
                options.run_update(rule, p, lambda x: call_update(x, p, prepared.gradient, own))
        return prepared, rule

    def is_lazy(self, states: tuple[StoredState, ...], needs_all_rows: bool) -> bool:
        """Whether rows that a sparse gradient does not name are left alone."""
        key, trace = self.key, self.trace
        rule: Any = self.settings.rule._bind(self._symbolic_fields())
        copies_weights = any(state.marker.weights for state in states)
        lazy = None if rule.lazy is None else bool(rule.lazy)
        if key.masked and (needs_all_rows or copies_weights):
            raise ValueError(
                f"{self.name}: rows= cannot go with a rule that reduces over a whole tensor, or "
                "with a state that holds weights, such as ema_decay's, since these need every row"
            )
        if lazy is None:
            with tracing(trace, self.name):
                own_weights = any(x.marker.weights and x.name != modes.AVERAGE for x in states)
                is_possible = key.sparse and not (needs_all_rows or own_weights)
                lazy = is_possible and bool(rule.lazy_by_default())
        if lazy and needs_all_rows:
            raise ValueError(
                f"{self.name}: lazy={rule.lazy!r} cannot go with a rule that reduces over a whole "
                "tensor, since the reduction needs every row"
            )
        if copies_weights and (lazy or not rule.sum_duplicates):
            raise ValueError(
                f"{self.name}: lazy=True and sum_duplicates=False cannot go with a state that "
                "holds weights, such as ema_decay's, since every row has to follow: pass lazy=False"
            )
        nodes = self.graph.needed_by(x.value for x in self.graph.stores)
        reduces = reduces_tensor(nodes) or any(x.op in ("sum", "max") for x in nodes)
        checks = key.checks_finite or key.checks_spikes
        if not rule.sum_duplicates and (needs_all_rows or reduces or checks):
            raise ValueError(
                f"{self.name}: sum_duplicates=False cannot go with a reduction, which needs the "
                "summed gradient"
            )
        return lazy or key.masked

    def _measured(self) -> list[Node]:
        """With the reports that are switched off, so that the state does not follow the switch."""
        return [*self.trace.totals.values(), *self.trace.reports.values()]

    def _touched(self, stores: list[Store]) -> tuple[StoredState, ...]:
        nodes = in_order([*(store.value for store in stores), *self._measured()])
        used = {node.attr[0] for node in nodes if node.op == "load"} | {x.buffer for x in stores}
        touched = [state for state in self.states if state.format.buffer in used]
        # Rounding noise needs the count. A declared count stays beside any other state, as in
        # torch.optim's checkpoints.
        has_state = any(x.name != options.RECENT_NORMS for x in touched)
        counts = self.step.format.buffer in used or (has_state and self.step in self.states)
        counts = counts or bool(self.trace.answers)
        kept = [x for x in self.states if x in touched or (counts and x == self.step)]
        return (*kept, self.step) if counts and self.step not in kept else tuple(kept)

    def _walk(self, program: Program, states: tuple[StoredState, ...]) -> Walk:
        key, trace = self.key, self.trace
        has_rows = trace.reduces_rows and trace.in_memory(Extent.ROW) == Extent.ROW
        has_rows |= Extent.ROW in program.extents()
        has_columns = program.dense_walk() == Walk.TILES
        has_blocks = any(isinstance(state.format, Blocks) for state in states)
        in_stack = key.sparse and trace.stacked and (has_rows or has_blocks)
        if (key.sparse and has_columns) or (in_stack and trace.ask("ndim") != 2):
            raise ValueError(
                f"{self.name}: a sparse gradient cannot go with a rule that works on columns or on "
                "a stack of matrices: make the gradient dense, as nn.Embedding(sparse=False) does"
            )
        if key.sparse:
            return Walk.SUMMED_ROWS if self.settings["sum_duplicates"] else Walk.EACH_ENTRY
        if has_columns:
            return Walk.TILES
        return Walk.ROWS if has_rows or (has_blocks and key.ragged) else Walk.FLAT


def _stores_to(states: Sequence[StoredState], per: str, stores: list[Store]) -> tuple[Store, ...]:
    buffers = {x.format.buffer for x in states if x.marker.per == per}
    return tuple(x for x in stores if x.buffer in buffers)


def _input(slot: int) -> Symbolic:
    return Symbolic(load(INPUTS, slot), Extent.SHARED, F32, is_number=True)


def _unless(skip: Node, store: Store, has_reports: bool = False) -> Store:
    """A pass is skipped as a whole. A stage that has other work keeps the old value."""
    if store.buffer.extent > Extent.TENSOR and not has_reports:
        return store
    old = load(store.buffer, store.slot).cast(store.value.dtype)
    return replace(store, value=select(skip, old, store.value))

"""The one owner of state: finds it, drafts what a layout needs, and puts that in place."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler.storage import LOW_BITS, Coding, Split
from fusestep.language.graph import Extent
from fusestep.language.states import State
from fusestep.parameters.conversion import Converter
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.room import check_room
from fusestep.parameters.shards import is_sharded, local

StateEntry = dict[str, Any]  # one parameter's state, by checkpoint key
States = MutableMapping[Tensor, StateEntry]

_NO_STATE: StateEntry = {}


def are_in_order(params: Sequence[Tensor], states: States) -> bool:
    """A tensor's hash is a Python function, and `states` mostly has just these, in this order."""
    return len(states) == len(params) and all(map(operator.is_, states, params))


def entries_for(params: Sequence[Tensor], states: States) -> list[StateEntry]:
    if are_in_order(params, states):
        return list(states.values())
    return list(map(states.get, params, repeat(_NO_STATE)))


def with_count(found: Mapping[str, Any]) -> Mapping[str, Any]:
    """`torch.optim.SGD` keeps no count: its momentum has begun if there is a buffer."""
    if "momentum_buffer" not in found or found.keys() - {"momentum_buffer", "step"}:
        return found
    if found["momentum_buffer"] is None:
        return {**found, "step": 0}
    return {"step": 1, **found}


_SMALL = 1 << 16  # bytes


class Scope(NamedTuple):
    """The parameters that share a state: those of one part, or of one of its groups."""

    part: int
    group: int | None

    @classmethod
    def of(cls, marker: State, part: int, group: int) -> Scope:
        return cls(part, group if marker.per == "group" else None)


class StateOwner:
    """A shared state is one tensor, which each entry of its scope names."""

    def __init__(self) -> None:
        self.of_placeholders: dict[Tensor, StateEntry] = {}
        self.scopes_in_entries: set[Scope] = set()  # whose state the user could see, and clear
        self.shapes: dict[int, tuple[int, torch.Size]] = {}  # of those whose state holds weights

    def entries_of(self, scope: Scope, members: Members, states: States) -> Iterator[StateEntry]:
        groups = [scope.group] if scope.group is not None else members.of_part(scope.part)
        params = chain.from_iterable(members.groups[i]["params"] for i in groups)
        entries = filter(None, map(states.get, params))
        first = list(islice(entries, 1))
        has_placeholders = members.placeholders and (first or scope not in self.scopes_in_entries)
        placeholders = [members.placeholders[i] for i in groups if has_placeholders]
        return chain(first, entries, filter(None, map(self.of_placeholders.get, placeholders)))

    def find(self, name: str, scope: Scope, members: Members, states: States) -> Any:
        return next((x[name] for x in self.entries_of(scope, members, states) if name in x), None)

    def has_one_copy(
        self, names: Iterable[str], scope: Scope, members: Members, states: States
    ) -> bool:
        """A second copy would go stale, and might later be taken for the state."""
        entries = list(self.entries_of(scope, members, states))
        found = ({*map(id, map(dict.get, entries, repeat(name)))} - {id(None)} for name in names)
        return all(len(ids) == 1 for ids in found)


class Transaction:
    """Drafts complete entries. Nothing that the user can see changes before `commit`."""

    def __init__(self, owner: StateOwner, members: Members, states: States) -> None:
        self._owner, self._members, self._states = owner, members, states
        self.entries: dict[Tensor, StateEntry] = {}
        self.shared: dict[tuple[Scope, str], Tensor] = {}  # with the state's name
        self.changed: list[Member] = []
        self._shapes: dict[int, tuple[int, torch.Size]] = {}
        self._has_room = False
        self.is_temporary = False  # its entries only fill in a checkpoint
        self._fresh: dict[Layout, StateEntry] = {}  # small ones, quicker to copy than to make

    def found(self, member: Member) -> Mapping[str, Any]:
        return self._home(member).get(member.param) or {}

    def conform(self, member: Member, layout: Layout) -> tuple[Form, ...]:
        """Drafts the member's entry. Returns the forms of the states that its kernels use."""
        found = self.found(member)
        if layout.compiled.weights:
            self._check_weights(member, layout, found)
        if not (found or self._has_room) and layout.compiled.has_matrices:
            self._check_room()
        if not found and (example := self._fresh.get(layout)):
            self.entries[member.param] = {name: x.clone() for name, x in example.items()}
            self.changed.append(member)
            return layout.state_forms
        entry = self._drafted(member, layout, found)
        if found or self.shared:
            return tuple(Form.of(local(entry[buffer.name])) for buffer in layout.specs)
        is_plain = not (layout.sharding or member.settings["state_dir"])
        if is_plain and 0 < layout.form.nbytes <= _SMALL:
            self._fresh[layout] = dict(entry)
        return layout.state_forms

    def _check_room(self) -> None:
        """For all that is still to come, before any of it is allocated."""
        trained = (x for x in self._members if x.can_have_state and x.param.requires_grad)
        unstarted = (x for x in trained if not (self.found(x) or x.settings["state_dir"]))
        shaped = (x for x in unstarted if any(y.shape for y in x.settings.rule._states.values()))
        check_room((x, layout_of(x.param, x.settings, {})) for x in shaped)
        self._has_room = True

    def _check_weights(self, member: Member, layout: Layout, found: Mapping[str, Any]) -> None:
        """Code that adds rows by hand pads every state with zeros, also one that holds weights."""
        param = member.param
        self._shapes[member.ordinal] = now = id(param), param.shape
        if is_sharded(param) or self._owner.shapes.get(member.ordinal, now) == now:
            return
        for name in layout.compiled.weights:
            state = found.get(name)
            if isinstance(state, Tensor) and state.shape == param.shape and param.numel():
                has, wants = (x.reshape(*param.shape[:1], -1).any(-1) for x in (state, param))
                if (wants & ~has).any():
                    raise ValueError(
                        f"{member.title}: state {name!r} holds weights, but has been padded with "
                        "zeros. Add and remove rows with optimizer.select_rows"
                    )

    def _drafted(self, member: Member, layout: Layout, found: Mapping[str, Any]) -> StateEntry:
        compiled = layout.compiled
        if any(state.name == "step" for state in compiled.states):
            found = with_count(found)
        entry, converter = dict(found), Converter(member, layout, self.is_temporary)
        with member.named_in_errors():
            if found and converter.is_outgrown(found):
                found = {}
            for state in compiled.states:
                for coding in Coding if found else ():
                    if state.name + coding.value != state.format.buffers[-1].name:
                        entry.pop(state.name + coding.value, None)
                if state.marker.extent != Extent.SHARED:
                    entry |= converter.state(state, found)
                    continue
                name, scope = state.name, Scope.of(state.marker, member.settings.part, member.group)
                if (key := (scope, name)) not in self.shared:
                    value = self._owner.find(name, scope, self._members, self._states)
                    if value is None and state.marker.shown_as:
                        group = self._members.groups[member.group]
                        value = group.get(state.marker.shown_under or name)
                        value = value.clone() if isinstance(value, Tensor) else value
                    self.shared[key] = converter.state(state, {name: value})[name]
                entry[name] = self.shared[key]
            if isinstance(compiled.param, Split):
                entry[LOW_BITS] = converter.low_bits(compiled.param.low, found.get(LOW_BITS))
            else:
                entry.pop(LOW_BITS, None)
        self.entries[member.param] = entry
        if entry.keys() != found.keys() or any(x is not found[key] for key, x in entry.items()):
            self.changed.append(member)
        return entry

    def commit(self) -> None:
        """Fills the dicts that are already there, since the user may hold them."""
        params, states = self._members.params, self._states
        was_complete = len(states) >= len(params)
        for member in self.changed:
            entry = self.entries[member.param]
            if (current := self._home(member).setdefault(member.param, entry)) is not entry:
                current.clear()
                current.update(entry)
        if not was_complete and len(states) == len(params) and not are_in_order(params, states):
            states.update({x: states.pop(x) for x in params if x in states})
        for (scope, name), tensor in self.shared.items():
            for entry in self._owner.entries_of(scope, self._members, self._states):
                entry.update({name: tensor} if name in entry else {})
        if self.shared:
            seen = {(x.settings.part, x.group) for x in self.changed if not x.is_placeholder}
            self._owner.scopes_in_entries |= {Scope(x, y) for x, i in seen for y in (i, None)}
        self._owner.shapes |= self._shapes

    def _home(self, member: Member) -> States:
        return self._owner.of_placeholders if member.is_placeholder else self._states

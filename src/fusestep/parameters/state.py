"""The one owner of state: finds it, drafts what a layout needs, and puts that in place."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from fusestep.compiler.storage import LOW_BITS, ROOT_SCALE_SUFFIX, SCALE_SUFFIX, Split
from fusestep.language.graph import Extent
from fusestep.parameters.conversion import Converter
from fusestep.parameters.layout import Layout
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form
from fusestep.parameters.shards import local

Entry = dict[str, Any]  # one parameter's state, by checkpoint key
States = MutableMapping[Tensor, Entry]

_NO_STATE: Entry = {}


def entries_for(params: Sequence[Tensor], states: States) -> list[Entry]:
    """A tensor's hash is a Python function, and `states` mostly has just these, in this order."""
    if len(states) == len(params) and all(map(operator.is_, states, params)):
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


class StateOwner:
    """State that all tensors of a part share is one tensor, which each of their entries names."""

    def __init__(self) -> None:
        self.of_placeholders: dict[Tensor, Entry] = {}
        self.parts_in_entries: set[int] = set()  # whose shared state the user could see, and clear

    def entries_of(self, part: int, members: Members, states: States) -> Iterator[Entry]:
        groups = [i for i, settings in enumerate(members.settings) if settings.part == part]
        entries = [x for i in groups for x in map(states.get, members.groups[i]["params"]) if x]
        yield from entries
        if members.placeholders and (entries or part not in self.parts_in_entries):
            yield from (self.of_placeholders.get(members.placeholders[i], {}) for i in groups)

    def has_one_copy(
        self, names: Iterable[str], part: int, members: Members, states: States
    ) -> bool:
        """A second copy would go stale, and might later be taken for the state."""
        entries = list(self.entries_of(part, members, states))
        return all(len({id(x[name]) for x in entries if name in x}) == 1 for name in names)


class Transaction:
    """Drafts complete entries. Nothing that the user can see changes before `commit`."""

    def __init__(self, owner: StateOwner, members: Members, states: States) -> None:
        self._owner, self._members, self._states = owner, members, states
        self.entries: dict[Tensor, Entry] = {}
        self.shared: dict[tuple[int, str], Tensor] = {}  # by part and name
        self.changed: list[Member] = []
        self._fresh: dict[Layout, Entry] = {}  # small ones, which are quicker to copy than to make

    def found(self, member: Member) -> Mapping[str, Any]:
        return self._home(member).get(member.param) or {}

    def conform(self, member: Member, layout: Layout) -> tuple[Form, ...]:
        """Drafts the member's entry. Returns the forms of the states that its kernels use."""
        found = self.found(member)
        if not found and (example := self._fresh.get(layout)):
            self.entries[member.param] = {name: x.clone() for name, x in example.items()}
            self.changed.append(member)
            return layout.state_forms
        entry = self._drafted(member, layout, found)
        if found or self.shared:
            return tuple(Form.of(local(entry[buffer.name])) for buffer in layout.specs)
        if 0 < layout.form.nbytes <= _SMALL and not layout.sharding:
            self._fresh[layout] = dict(entry)
        return layout.state_forms

    def _drafted(self, member: Member, layout: Layout, found: Mapping[str, Any]) -> Entry:
        compiled = layout.compiled
        if any(state.name == "step" for state in compiled.states):
            found = with_count(found)
        entry, converter = dict(found), Converter(member, layout)
        with member.named_in_errors():
            if found and converter.is_outgrown(found):
                found = {}
            for state in compiled.states:
                for suffix in (SCALE_SUFFIX, ROOT_SCALE_SUFFIX) if found else ():
                    if state.name + suffix != state.format.buffers[-1].name:
                        entry.pop(state.name + suffix, None)
                if state.marker.extent != Extent.SHARED:
                    entry |= converter.state(state, found)
                    continue
                key = part, name = member.settings.part, state.name
                if key not in self.shared:
                    entries = self._owner.entries_of(part, self._members, self._states)
                    first = next((x for x in entries if name in x), {})
                    self.shared[key] = converter.state(state, first)[name]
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
        for member in self.changed:
            entry = self.entries[member.param]
            if (current := self._home(member).setdefault(member.param, entry)) is not entry:
                current.clear()
                current.update(entry)
        for (part, name), tensor in self.shared.items():
            for entry in self._owner.entries_of(part, self._members, self._states):
                entry.update({name: tensor} if name in entry else {})
        self._owner.parts_in_entries |= {
            member.settings.part for member in self.changed if not member.is_placeholder
        }

    def _home(self, member: Member) -> States:
        return self._owner.of_placeholders if member.is_placeholder else self._states

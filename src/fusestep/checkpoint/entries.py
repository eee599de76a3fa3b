"""Drafts each parameter's state from a checkpoint, leaving the optimizer's own alone."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fusestep.checkpoint import installing, references, upgrade
from fusestep.checkpoint.format import (
    HEADER,
    INT8,
    INT8_AND_BFLOAT16,
    as_state,
    checked_count,
    number_in,
    plain,
    saved_entries,
)
from fusestep.checkpoint.matching import Matching, Place
from fusestep.compiler import missed_decay
from fusestep.compiler.modes import AVERAGE_STATES, DECAY, FOLDS
from fusestep.compiler.options import RECENT_NORMS
from fusestep.compiler.storage import LOW_BITS, Split
from fusestep.language.graph import Extent
from fusestep.parameters.allocation import LARGE, Allocator
from fusestep.parameters.conversion import Converter
from fusestep.parameters.groups import PART
from fusestep.parameters.layout import Layout, Spec, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form, check_backed
from fusestep.parameters.shards import Sharding, local
from fusestep.parameters.state import Scope, StateEntry, StateOwner, States, Transaction, with_count

_OF_OPTIONS = {*AVERAGE_STATES, *missed_decay.STATES, LOW_BITS, RECENT_NORMS}


class EntryReader:
    """A parameter whose saved state has not started gets no entry, as before its first step."""

    def __init__(
        self, members: Members, states: States, saved: Mapping[str, Any], strict: bool
    ) -> None:
        self._members, self._states, self._strict = members, states, strict
        self._saved_groups = saved["param_groups"]
        self._saved, others = saved_entries(saved)
        # What a wrapper keeps in the state may name the parameters, so those are not copied.
        self._copied: dict[int, Any] = {id(param): param for param in members.params}
        self.others = copy.deepcopy(others, self._copied)
        # A flat distributed checkpoint brings no state to an entry that it finds empty.
        self._is_emptied = HEADER not in saved and all(
            isinstance(key, str) and entry == {} for key, entry in saved["state"].items()
        )
        self.entries: dict[Tensor, StateEntry] = {}
        self.left_out: dict[str | int, str] = {}
        self.loses_low_bits = False
        self.unfilled: list[tuple[Tensor, Tensor]] = []  # new memory, and the values that it gets
        self._draft = Transaction(StateOwner(), members, self.entries)
        self._unstarted: list[tuple[Member, Layout, StateEntry]] = []
        self._shared_from: dict[int, int] = {}  # for each part, the saved part that it continues

    def read(self, matching: Matching, was_captured: bool) -> None:
        for member, place in zip(self._members, matching.params, strict=True):
            try:
                self._read(member, place)
            except ValueError as error:
                if self._strict:
                    raise
                self.entries.pop(member.param, None)
                self._leave_out(member, str(error).removeprefix(f"{member.title}: "))
        self._keep_shared_state()
        self._reset_what_stays(was_captured)
        for place in matching.unused:
            if self._saved.get(str(place.key)):
                key = f"saved parameter {place.key}" if place.name is None else place.name
                self.left_out.setdefault(key, "it is only in the checkpoint")

    def _read(self, member: Member, place: Place | None) -> None:
        if place is None:
            if member.param.requires_grad:
                self._leave_out(member, "the checkpoint has no state of this rule for it")
            return
        given, group = self._saved.get(str(place.key)), self._saved_groups[place.group]
        with member.named_in_errors():
            found = _as_entry(member, given, group)
        if not member.is_ready or not (found or (self._is_emptied and given is not None)):
            return
        storage = plain(group.get("state_dtype"))
        of_options = dict.fromkeys(found.keys() & {*AVERAGE_STATES, *missed_decay.STATES})
        stored = found if storage in (INT8, INT8_AND_BFLOAT16) else of_options
        layout = layout_of(member.param, member.settings, stored, keeps_wide=storage == INT8)
        with member.named_in_errors():
            self._check_complete(member, layout, found)
            found = upgrade.with_old_codes_decoded(found, member.settings.rule)
            self._check_one_source(member, layout, plain(group.get(PART, 0)))
            has_only_state = all(_is_state(member, key) for key in found)
            is_unstarted = has_only_state and Converter(member, layout).is_unstarted(found)
        if is_unstarted:
            self._unstarted.append((member, layout, found))
        else:
            self._take(member, layout, found)

    def _check_complete(self, member: Member, layout: Layout, found: StateEntry) -> None:
        if not found and layout.specs:
            raise ValueError(
                "its state is empty, as optimizer.state's entry was: clear that mapping, "
                "and call get_optimizer_state_dict first"
            )
        for what, names in (("average", AVERAGE_STATES), ("missed decay", missed_decay.STATES)):
            if 0 < len(found.keys() & names.keys()) < len(names):
                raise ValueError(f"its {what} needs all of {list(names)}")
        # A count that only the rounding needs may start afresh.
        needed = [x.name for x in layout.compiled.states if x.name in member.settings.rule._states]
        shown = {x.name for x in layout.compiled.states if x.marker.shown_as}
        if shown & found.keys():  # a package makes some of them late, as it reports them
            needed = [x for x in needed if x not in shown]
        if (lacks := [x for x in needed if x not in found]) and found.keys() - _OF_OPTIONS:
            if self._strict:
                raise ValueError(f"the checkpoint has {sorted(found)} for it, but not {lacks}")
            self._leave_out(member, f"the checkpoint has no {', '.join(lacks)} for it")

    def _check_one_source(self, member: Member, layout: Layout, saved_part: int) -> None:
        shares = any(x.marker.extent == Extent.SHARED for x in layout.compiled.states)
        if shares and self._shared_from.setdefault(member.settings.part, saved_part) != saved_part:
            raise ValueError("it was in another part of a Combined, with shared state of its own")

    def _keep_shared_state(self) -> None:
        """It may have moved on, though none of this rank's parameters has."""
        for member, layout, found in self._unstarted:
            shared = (x for x in layout.compiled.states if x.marker.extent == Extent.SHARED)
            scopes = (
                (Scope.of(x.marker, member.settings.part, member.group), x.name) for x in shared
            )
            is_held = all(key in self._draft.shared for key in scopes)
            if not (is_held or Converter(member, layout).is_unstarted(found, shared=True)):
                self._take(member, layout, found)

    def _reset_what_stays(self, was_captured: bool) -> None:
        """Memory that others rely on cannot be dropped, so it gets the start values."""
        for member in self._members:
            old = self._states.get(member.param, {})
            if member.param not in self.entries and installing.stays(old, was_captured):
                self._take(member, layout_of(member.param, member.settings, old), {})

    def _take(self, member: Member, layout: Layout, found: StateEntry) -> None:
        old = self._states.get(member.param, {})
        with member.named_in_errors():
            new = {key: x for key, x in found.items() if x is not old.get(key)}
            copies = found | {key: self._copy(member, key, x) for key, x in new.items()}
        self.entries[member.param] = copies
        self._draft.conform(member, layout)
        entry = self.entries[member.param] = self._draft.entries[member.param]
        specs = {buffer.name: spec for buffer, spec in layout.specs.items()}
        unconverted = [key for key, x in new.items() if entry.get(key) is x]
        for key in (key for key in unconverted if _is_large(member, key, entry[key])):
            entry[key] = self._room_for(member, entry[key], specs.get(key))
        low = found.get(LOW_BITS)
        if isinstance(low, Tensor) and not isinstance(layout.compiled.param, Split):
            self.loses_low_bits |= bool(local(low).count_nonzero())

    def _copy(self, member: Member, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value, self._copied)
        check_backed(local(value), f"state {key!r}")
        if _is_large(member, key, value):  # it is either converted, or gets `_room_for`
            return value
        # A wrapper's tensor goes to its parameter, as in torch.optim. Ours follow their layout.
        device = value.device if _is_state(member, key) else member.param.device
        return value.detach().to(device, copy=True)

    def _room_for(self, member: Member, saved: Tensor, spec: Spec | None) -> Tensor:
        """It is filled once the old state is gone, and takes no memory until then."""
        allocator, shard, sharding = Allocator(member), local(saved).detach(), Sharding.of(saved)
        room = allocator.empty(spec.form) if spec else allocator.empty_like(shard)
        self.unfilled.append((room, shard))
        return sharding.wrap(room, saved.shape) if sharding else room

    def _leave_out(self, member: Member, reason: str) -> None:
        self.left_out[member.ordinal if member.name is None else member.name] = reason


def _as_entry(member: Member, given: Any, group: Mapping[str, Any]) -> StateEntry:
    """A saved entry with tensors for its states, whatever has carried them."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"its state must be a dict, got {type(given).__name__}")
    found = {
        key: as_state(value) if _is_state(member, key) else value
        for key, value in (given or {}).items()
        if value is not None
    }
    found = references.with_shown(found, group, member.settings.rule._states)
    if "step" in member.settings.rule._states:
        found = dict(with_count(found))
    if "step" in found:
        checked_count("its step", found["step"])
    for name, marker in (member.settings.rule._states | AVERAGE_STATES).items():
        if name in found and (marker.shown_as or name in (DECAY, FOLDS)):
            marker.check(f"its {name}", number_in(found[name]))
    if found and member.param.requires_grad and not member.is_ready:
        raise ValueError("it has no shape yet: load the model's weights first")
    return found


def _is_large(member: Member, key: Any, value: Any) -> bool:
    if not (isinstance(value, Tensor) and _is_state(member, key)):
        return False
    form = Form.of(local(value))
    return form.is_plain and form.sparse_dims is None and form.nbytes >= LARGE


def _is_state(member: Member, key: Any) -> bool:
    """False for what the user's own code keeps in an entry."""
    is_the_rules = str(key).partition(":")[0] in member.settings.rule._states
    return is_the_rules or key == "step" or key in _OF_OPTIONS

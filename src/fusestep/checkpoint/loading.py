"""Takes over a `state_dict`. All is checked and converted first, so a refusal changes nothing."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from fusestep.checkpoint import installing, origin
from fusestep.checkpoint.format import (
    HEADER,
    INT8,
    INT8_AND_BFLOAT16,
    as_state,
    check_structure,
    checked_count,
    plain,
    saved_entries,
)
from fusestep.checkpoint.matching import match
from fusestep.compiler.settings import Settings
from fusestep.compiler.storage import LOW_BITS, Split
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.conversion import Converter
from fusestep.runtime.engine import PART, Engine
from fusestep.runtime.layout import Layout, layout_of
from fusestep.runtime.members import Member, Members
from fusestep.runtime.memory import check_backed
from fusestep.runtime.shards import local
from fusestep.runtime.state import Entry, StateOwner, States, Transaction

LeftOut = dict[str | int, str]  # for a parameter's name or number, the reason


def load(
    engine: Engine,
    groups: list[dict[str, Any]],
    states: States,
    saved: Mapping[str, Any],
    name: str,
    strict: bool,
) -> LeftOut:
    try:
        check_structure(saved)
        reader = _Reader(engine, groups, states, saved, strict)
        copies = installing.home_states(states, reader.entries, engine.was_captured)
    except ValueError as error:
        cause = str(error).removeprefix(f"{name}: ")
        raise ValueError(f"{name} cannot load this checkpoint: {cause}") from None
    if reader.loses_low_bits:
        warnings.warn(
            f"{name}: the low bits that master_bits kept in this checkpoint are lost here. To keep "
            "them, load it beside 16-bit weights with master_bits, and take master_weights()",
            stacklevel=4,
        )

    def install() -> None:
        installing.assign_groups(groups, reader.merged, reader.members.settings)
        installing.assign_states(states, reader.members, reader.entries, reader.others)
        for target, source in copies:
            target.copy_(source)
        engine.outcome.skipped_steps.fill_(reader.skipped_steps)
        for part, loaded in zip(engine.parts, reader.parts, strict=True):
            part.added = loaded.added
            part.defaults |= loaded.defaults
        engine.forget()

    run_atomically([partial(install)])
    return reader.left_out


class _Reader:
    def __init__(
        self,
        engine: Engine,
        groups: Sequence[Mapping[str, Any]],
        states: States,
        saved: Mapping[str, Any],
        strict: bool,
    ) -> None:
        header, self._saved_groups = saved.get(HEADER, {}), saved["param_groups"]
        self._strict, self._states, self._was_captured = strict, states, engine.was_captured
        self.skipped_steps = checked_count("skipped_steps", header.get("skipped_steps", 0))
        self.parts = list(engine.parts)
        for index, part in enumerate(self.parts):
            later = part.rule._added_fields
            if new := later.keys() & set(header.get("added", ())) - part.added:
                defaults = part.defaults | {name: later[name].default for name in new}
                self.parts[index] = replace(part, added=part.added | new, defaults=defaults)
        if len(self.parts) == 1 and "parts" not in header and "optimizer" in header:
            origin.check_writer(self.parts[0].rule, plain(header["optimizer"]))
        self._matching = match(groups, self._saved_groups, strict)
        self.merged = [
            self._merged(group, its, header)
            for group, its in zip(groups, self._matching.groups, strict=True)
        ]
        settings = [Settings(self.parts[x.get(PART, 0)], x, x.get(PART, 0)) for x in self.merged]
        self.members = Members(groups, settings)
        self._saved, others = saved_entries(saved)
        self.others = copy.deepcopy(others)
        # A flat distributed checkpoint brings no state to an entry that it finds empty.
        self._is_emptied = HEADER not in saved and all(
            isinstance(key, str) and entry == {} for key, entry in saved["state"].items()
        )
        self.left_out: LeftOut = {}
        self.loses_low_bits = False
        self.entries: dict[Tensor, Entry] = {}
        self._read_entries()

    def _merged(
        self, group: Mapping[str, Any], index: int | None, header: Mapping[str, Any]
    ) -> dict[str, Any]:
        part = self.parts[group.get(PART, 0)]
        if index is None:
            return dict(group)
        theirs = self._saved_groups[index]
        if writers := header.get("parts", [header["optimizer"]] if "optimizer" in header else []):
            origin.check_writer(part.rule, plain(writers[theirs.get(PART, 0) % len(writers)]))
        return origin.merged_group(part, group, theirs, has_header=bool(header))

    def _read_entries(self) -> None:
        draft = Transaction(StateOwner(), self.members, self.entries)
        unstarted: list[tuple[Member, Layout, Entry]] = []
        for member, place in zip(self.members, self._matching.params, strict=True):
            if place is None and member.param.requires_grad:
                self._leave_out(member, "it is not in the checkpoint")
            found = self._saved.get(str(place.key)) if place else None
            storage = self._saved_groups[place.group].get("state_dtype") if place else None
            try:
                if waiting := self._read(member, found, plain(storage), draft):
                    unstarted.append((member, *waiting))
            except ValueError as error:
                if self._strict:
                    raise
                self.entries.pop(member.param, None)
                self._leave_out(member, str(error).removeprefix(f"{member.title}: "))
        for member, layout, found in unstarted:
            # Shared state may have moved on, though none of this rank's parameters has.
            is_held = any(part == member.settings.part for part, _ in draft.shared)
            if not (is_held or Converter(member, layout).is_unstarted(found, shared=True)):
                self._conform(member, layout, found, draft)
        for member in self.members:
            old = self._states.get(member.param, {})
            if member.param not in self.entries and installing.stays(old, self._was_captured):
                self._conform(member, layout_of(member.param, member.settings, old), {}, draft)
        for place in self._matching.unused:
            if self._saved.get(str(place.key)):
                key = f"saved parameter {place.key}" if place.name is None else place.name
                self.left_out[key] = "it is only in the checkpoint"

    def _read(
        self, member: Member, given: Any, storage: Any, draft: Transaction
    ) -> tuple[Layout, Entry] | None:
        """Conforms an entry that has started, and returns one that has not."""
        rule = member.settings.rule
        with member.named_in_errors():
            if not isinstance(given, Mapping | None):
                raise ValueError(f"its state must be a dict, got {type(given).__name__}")
            found = {key: x for key, x in (given or {}).items() if x is not None}
            known = (*rule._states, "step", LOW_BITS)
            found |= {x: as_state(found[x]) for x in found if str(x).startswith(known)}
            if found.keys() == {"momentum_buffer"} and "step" in rule._states:
                found["step"] = 1  # torch.optim.SGD keeps no count; its momentum has begun
            if "step" in found:
                checked_count("its step", found["step"])
            if not member.can_have_state or member.param.is_meta:
                if found and member.param.requires_grad:
                    raise ValueError("it has no shape yet: load the model's weights first")
                return None
        if not found and not (self._is_emptied and given is not None):
            return None
        stored = found if storage in (INT8, INT8_AND_BFLOAT16) else {}
        layout = layout_of(member.param, member.settings, stored, keeps_wide=storage == INT8)
        with member.named_in_errors():
            if not found and layout.specs:
                raise ValueError(
                    "its state is empty, as optimizer.state's entry was: clear that mapping, "
                    "and call get_optimizer_state_dict first"
                )
            # A count that only the rounding needs may start afresh.
            needed = [x.name for x in layout.compiled.states if x.name in rule._states]
            if (lacks := [x for x in needed if x not in found]) and found.keys() - {LOW_BITS}:
                if self._strict:
                    raise ValueError(f"the checkpoint has {sorted(found)} for it, but not {lacks}")
                self._leave_out(member, f"the checkpoint has no {', '.join(lacks)} for it")
            is_ours = all(str(key).startswith(known) for key in found)
            if is_ours and Converter(member, layout).is_unstarted(found):
                return layout, found
        self._conform(member, layout, found, draft)
        return None

    def _conform(self, member: Member, layout: Layout, found: Entry, draft: Transaction) -> None:
        old = self._states.get(member.param, {})
        with member.named_in_errors():
            copies = {key: x if x is old.get(key) else _copy(key, x) for key, x in found.items()}
        self.entries[member.param] = copies
        draft.conform(member, layout)
        self.entries[member.param] = draft.entries[member.param]
        if isinstance(low := found.get(LOW_BITS), Tensor) and not isinstance(
            layout.compiled.param, Split
        ):
            self.loses_low_bits |= bool(local(low).any())

    def _leave_out(self, member: Member, reason: str) -> None:
        self.left_out[member.ordinal if member.name is None else member.name] = reason


def _copy(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    check_backed(local(value), f"state {key!r}")
    return value.detach().clone()

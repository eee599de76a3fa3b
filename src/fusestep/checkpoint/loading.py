"""Takes over a `state_dict`. All is checked and converted first, so a refusal changes nothing."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from fusestep.checkpoint import installing, origin, upgrade
from fusestep.checkpoint.entries import EntryReader
from fusestep.checkpoint.format import HEADER, check_structure, checked_count
from fusestep.checkpoint.matching import Matching, match
from fusestep.compiler.modes import TRAIN_MODE, has_modes
from fusestep.compiler.settings import Part, Settings
from fusestep.parameters.groups import PART
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.state import States
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.engine import Engine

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
        skipped = checked_count("skipped_steps", saved.get(HEADER, {}).get("skipped_steps", 0))
        matching = _matched(engine.parts, groups, saved, strict)
        parts = engine.parts
        saved = upgrade.upgraded(saved, [part.rule for part in parts])
        merged = _merged_groups(parts, groups, saved, matching)
        _keep_modes(parts, merged, saved["param_groups"], matching)
        settings = [Settings(parts[x.get(PART, 0)], x, x.get(PART, 0)) for x in merged]
        members = Members(groups, settings)
        reader = EntryReader(members, states, saved, strict)
        reader.read(matching, engine.was_captured)
        others = copy.deepcopy(reader.others)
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
        installing.assign_groups(groups, merged, settings)
        installing.assign_states(states, members, reader.entries, others)
        for target, source in copies:
            target.copy_(source)
        engine.outcome.skipped_steps.fill_(skipped)
        engine.forget()

    run_atomically([partial(install)])
    return reader.left_out


def _matched(
    parts: Sequence[Part], groups: Groups, saved: Mapping[str, Any], strict: bool
) -> Matching:
    """Pairs only groups of one rule. Without `strict`, one such pair is enough."""
    rules, writers = [parts[x.get(PART, 0)].rule for x in groups], origin.writers(saved)
    alike = {
        (ours, theirs)
        for ours, rule in enumerate(rules)
        for theirs, writer in enumerate(writers)
        if origin.can_read(rule, writer)
    }
    if strict or not alike:
        for index, (rule, writer) in enumerate(zip(rules, writers, strict=False)):
            if (index, index) not in alike:
                raise ValueError(origin.refusal(rule, writer, saved))
    return match(groups, saved["param_groups"], strict, alike)


def _merged_groups(
    parts: Sequence[Part], groups: Groups, saved: Mapping[str, Any], matching: Matching
) -> list[dict[str, Any]]:
    has_header = bool(saved.get(HEADER))
    return [
        dict(group)
        if theirs is None
        else origin.merged_group(
            parts[group.get(PART, 0)], group, saved["param_groups"][theirs], has_header
        )
        for group, theirs in zip(groups, matching.groups, strict=True)
    ]


def _keep_modes(
    parts: Sequence[Part], merged: list[dict[str, Any]], saved: Groups, matching: Matching
) -> None:
    """Weights are in the mode that they were saved in, whichever group they are in now."""
    places = iter(matching.params)
    for index, group in enumerate(merged):
        own = filter(None, islice(places, len(group["params"])))
        modes = {bool(saved[place.group].get(TRAIN_MODE, True)) for place in own}
        if has_modes(parts[group.get(PART, 0)].rule, group) and False in modes:
            if True in modes:
                raise ValueError(f"group {index} would mix weights in eval and in train mode")
            group[TRAIN_MODE] = False

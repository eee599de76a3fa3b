"""Takes over a `state_dict`. All is checked and converted first, so a refusal changes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import islice, product, starmap
from typing import Any

from fusestep.checkpoint import installing, origin, upgrade
from fusestep.checkpoint.entries import EntryReader
from fusestep.checkpoint.format import (
    FROZEN,
    HEADER,
    check_structure,
    checked_count,
    checked_mode,
    saved_entries,
)
from fusestep.checkpoint.matching import Matching, match
from fusestep.compiler.modes import AVERAGE, TRAIN_MODE, has_methods, has_modes
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part, Settings
from fusestep.host.wrappers import warn_caller
from fusestep.parameters import allocation
from fusestep.parameters.groups import PART
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.state import States

LeftOut = dict[str | int, str]  # for a parameter's name or number, the reason


def load(
    parts: Sequence[Part],
    groups: list[dict[str, Any]],
    states: States,
    saved: Mapping[str, Any],
    name: str,
    strict: bool,
    was_captured: bool,
) -> tuple[Callable[[], None], int, LeftOut]:
    """Returns what installs it, its count of skipped steps, and what it leaves out."""
    try:
        check_structure(saved)
        skipped = checked_count("skipped_steps", saved.get(HEADER, {}).get("skipped_steps", 0))
        matching = _matched(parts, groups, saved, strict)
        saved = upgrade.upgraded(saved, [part.rule for part in parts])
        merged = _merged_groups(parts, groups, saved, matching)
        _keep_modes(parts, merged, saved, matching)
        settings = [Settings(parts[x.get(PART, 0)], x, x.get(PART, 0)) for x in merged]
        reader = EntryReader(Members(merged, settings), states, saved, strict)
        reader.read(matching, was_captured)
        copies = installing.home_states(states, reader.entries, was_captured)
    except ValueError as error:
        cause = str(error).removeprefix(f"{name}: ")
        raise ValueError(f"{name} cannot load this checkpoint: {cause}") from None
    if reader.loses_low_bits:
        warn_caller(
            f"{name}: the low bits that master_bits kept in this checkpoint are lost here. To keep "
            "them, load it beside 16-bit weights with master_bits, and take master_weights()"
        )

    def install() -> None:
        installing.assign_groups(groups, merged, settings)
        installing.assign_states(states, reader.entries, reader.others)
        for target, source in [*reader.unfilled, *copies]:
            allocation.fill(target, source)

    return install, skipped, reader.left_out


def _matched(
    parts: Sequence[Part], groups: Groups, saved: Mapping[str, Any], strict: bool
) -> Matching:
    """Pairs only groups of one rule. Without `strict`, one such pair is enough."""
    rules, writers = [parts[x.get(PART, 0)].rule for x in groups], origin.writers(saved)
    can_read: Callable[..., bool] = functools.cache(origin.can_read)

    def alike(ours: int, theirs: int) -> bool:
        return can_read(rules[ours], writers[theirs])

    if strict or not any(starmap(can_read, product(set(rules), set(writers)))):
        for index, (rule, writer) in enumerate(zip(rules, writers, strict=False)):
            if not alike(index, index):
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
    parts: Sequence[Part],
    merged: list[dict[str, Any]],
    saved: Mapping[str, Any],
    matching: Matching,
) -> None:
    """Weights are in the mode that they were saved in, whichever group they are in now."""
    places, theirs = iter(matching.params), saved["param_groups"]
    entries, _ = saved_entries(saved)
    for index, group in enumerate(merged):
        rule, own = parts[group.get(PART, 0)].rule, list(islice(places, len(group["params"])))
        if not has_modes(rule, group):
            continue
        sources = {place.group for place in own if place}
        for source in sources:
            _check_averages(rule, theirs[source], entries, HEADER in saved)
        modes = {checked_mode(theirs[source]) for source in sources}
        if len(modes) > 1:
            raise ValueError(f"group {index} would mix weights in eval and in train mode")
        group |= {TRAIN_MODE: modes != {False}, FROZEN: 0}


def _check_averages(
    rule: type[Options], group: Mapping[str, Any], entries: Mapping[str, Any], is_whole: bool
) -> None:
    """Without the mode or the average, the model's weights could be taken for the other kind."""
    found = [entries.get(str(key)) for key in group["params"]]
    started = [entry for entry in found if entry and isinstance(entry, Mapping)]
    is_averaged = has_methods(rule) or any(AVERAGE in entry for entry in started)
    if started and is_averaged and TRAIN_MODE not in group:
        raise ValueError(f"it has averaged weights, but no {TRAIN_MODE!r} says where they are")
    if not is_whole and len(found) - len(started) and group.get(FROZEN):
        raise ValueError(
            "set_state_dict has dropped the averages of frozen parameters: use "
            "fusestep.load_distributed"
        )
    has_ema = group.get("ema_decay") is not None and not has_methods(rule)
    lacks = any(AVERAGE not in entry for entry in started if has_ema) or (is_whole and not started)
    if lacks and not checked_mode(group):
        raise ValueError("it is in eval mode, and lacks the weights to go on training with")

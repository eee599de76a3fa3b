"""Whether a checkpoint is this rule's, and the values that its groups take from it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

import torch

from fusestep.checkpoint import references
from fusestep.checkpoint.format import HEADER, number_in, plain
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CacheKey
from fusestep.compiler.options import STATISTICS, STORAGE_OPTIONS, SWITCHES, Options
from fusestep.compiler.settings import Part, Settings
from fusestep.language.rule import descendants
from fusestep.language.states import shown_keys, start_values
from fusestep.parameters.groups import PART

_NOT_LOADED = (*STORAGE_OPTIONS, *SWITCHES, STATISTICS, "params", "param_names", PART)
_NEWER_THAN_SOME_CHECKPOINTS = {"decoupled_weight_decay"}


def writers(saved: Mapping[str, Any]) -> list[str | None]:
    """The name of each saved group's rule, where a header gives it."""
    header = saved.get(HEADER, {})
    names = [plain(x) for x in header.get("parts", [header.get("optimizer")])]
    parts = [plain(x.get(PART, 0)) if len(names) > 1 else 0 for x in saved["param_groups"]]
    if not all(isinstance(part, int) and 0 <= part < len(names) for part in parts):
        raise ValueError(
            f"its groups belong to the parts {brief(parts)}, and its header names {brief(names)}"
        )
    return [names[part] for part in parts]


def can_read(rule: type[Options], writer: str | None) -> bool:
    """A parent's checkpoint is judged on its content, and so is one of the same `update`."""
    if writer is None or writer in (x.__name__ for x in rule.__mro__):
        return True
    update = getattr(rule, "update", None)
    namesakes = (x for x in descendants(Options) if x.__name__ == writer)
    return any(getattr(x, "update", None) is update for x in namesakes)


def refusal(rule: type[Options], writer: str | None, saved: Mapping[str, Any]) -> str:
    place = "['parts'][i]" if "parts" in saved[HEADER] else "['optimizer']"
    return (
        f"another optimizer, {writer}, wrote it. If that is this rule under an earlier name, "
        f"set checkpoint[{HEADER!r}]{place} = {rule.__name__!r}"
    )


def merged_group(
    part: Part, group: Mapping[str, Any], theirs: Mapping[str, Any], has_header: bool
) -> dict[str, Any]:
    rule = part.rule
    if not has_header:
        references.check_switches(theirs, rule._fields)
        _check_fields(part, theirs.keys() - group.keys() - rule._fields.keys(), theirs)
    merged = {**group, **({} if has_header else _lacking(part, theirs))}
    for name, key in shown_keys(rule._states):
        merged.pop(key, None)  # it starts afresh, unless the checkpoint has it
        if key in theirs:
            rule._states[name].check(f"a group's {key}", number_in(theirs[key]))
    merged.pop("initial_lr", None)  # the next scheduler would start from a rate finder's
    merged |= {key: copy.deepcopy(plain(x)) for key, x in theirs.items() if key not in _NOT_LOADED}
    for key, field in rule._fields.items():
        if field.fixed and merged.get(key, field.default) != field.default:
            merged, as_saved = merged | {key: field.default}, merged
            if _stages(part, merged) != _stages(part, as_saved):
                raise ValueError(f"another optimizer wrote it: it has {key}={brief(as_saved[key])}")
    return merged | start_values(rule._states, merged)


def _check_fields(part: Part, extra: set[str], theirs: Mapping[str, Any]) -> None:
    """Without a header, the writer is the rule that accounts for most of a group's keys."""

    def own(rule: type[Options]) -> set[str]:
        return {name for name, x in rule._fields.items() if not x.is_option} - {*Options._fields}

    fitting = (x for x in descendants(Options) if own(x) <= theirs.keys() and own(x) & extra)
    writer = max(fitting, key=lambda x: len(own(x)), default=part.rule)
    is_closer = len(own(writer)) > len(own(part.rule) & theirs.keys())
    if is_closer and not can_read(part.rule, writer.__name__):
        raise ValueError(
            f"another optimizer wrote it: its groups have {sorted(own(writer) & extra)}"
        )


def _stages(part: Part, group: Mapping[str, Any]) -> object:
    return compile_rule(Settings(part, group), CacheKey()).program.stages


def _lacking(part: Part, theirs: Mapping[str, Any]) -> dict[str, Any]:
    """An older PyTorch saved fewer keys, and behaved as if each was off."""
    rule, arguments = part.rule, _torch_arguments()
    keys = theirs.keys() & set().union(*arguments.values())
    own = rule._fields.keys() - part.options - _NEWER_THAN_SOME_CHECKPOINTS
    # An optional keyword is no switch, and the constructor's value stays.
    own -= {key for key, x in rule._fields.items() if x.keyword_only and x.optional}
    lacks, foreign = sorted(own - theirs.keys()), sorted(keys - rule._fields.keys())
    writers = tuple(x for x, its in arguments.items() if its == keys)
    is_another = bool(writers) and not issubclass(rule, writers)
    if writers and not is_another:  # the namesake, beside which a rule may take more keywords
        lacks = [key for key in lacks if not rule._fields[key].keyword_only]
    if lacks and (is_another or foreign or any(rule._fields[key].default for key in lacks)):
        raise ValueError(f"another optimizer wrote it: its groups have no {lacks}")
    if foreign and is_another:
        raise ValueError(f"another optimizer wrote it: its groups have {foreign}")
    return {key: rule._fields[key].default for key in lacks}


@functools.cache
def _torch_arguments() -> dict[type, set[str]]:
    classes = [x for x in vars(torch.optim).values() if inspect.isclass(x)]
    optimizers = [x for x in classes if torch.optim.Optimizer in x.__mro__[1:]]
    left_out = {"params", *_NEWER_THAN_SOME_CHECKPOINTS}
    return {x: inspect.signature(x).parameters.keys() - left_out for x in optimizers}

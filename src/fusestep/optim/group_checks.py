"""The checks on a new group, whose keys may be fields, slips or the user's own."""

import difflib
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from fusestep.checkpoint.format import FROZEN
from fusestep.compiler.cache import compile_rule
from fusestep.compiler.compiled import CacheKey
from fusestep.compiler.modes import TRAIN_MODE, has_modes
from fusestep.compiler.options import SWITCHES
from fusestep.compiler.settings import Part, Settings
from fusestep.language.quoting import quoted
from fusestep.language.states import start_values
from fusestep.optim import eval_mode
from fusestep.optim.constructor import GivenKeys, cleaned, unknown_key
from fusestep.parameters.allocation import check_directory
from fusestep.parameters.groups import Group

_TWO_READINGS = (
    "If fusestep is to multiply lr by it, give the constructor lr_factor=1.0 too. If your own loop "
    "multiplies it into lr, it would be applied twice: give that key another name"
)


def checked(part: Part, group: Mapping[str, Any]) -> dict[str, Any]:
    """Its clean values, with those that it lacks."""
    _check_keys(part, group)
    values = cleaned(part.rule, {**part.defaults, **group})
    settings = Settings(part, {**group, **values})
    settings.check(part.rule.check)
    eval_mode.check_group(part, values)
    check_directory(settings)
    if settings["lazy"] or not settings["sum_duplicates"]:
        compile_rule(settings, CacheKey(sparse=True))  # refuses these beside a reduction
    values = {key: x for key, x in values.items() if key in group or key not in part.unset}
    if has_modes(part.rule, values):
        values |= {TRAIN_MODE: group.get(TRAIN_MODE, True), FROZEN: 0}
    return values | start_values(part.rule._states, {**group, **values})


def _check_keys(part: Part, group: Mapping[str, Any]) -> None:
    """A group may carry keys of the user's own, but not one that looks meant for the rule."""
    rule, fields = part.rule, part.rule._fields
    for key, value in group.items():
        if key in fields and fields[key].fixed and value != fields[key].default:
            always = f"{key} is always {fields[key].default}"
            raise ValueError(f"{rule.__name__}: {always}, got {quoted(value)}")
        if key in fields or not isinstance(key, str):
            continue
        if key == "decoupled_weight_decay" and "betas" in group:  # it was an Adam's group
            continue
        near = difflib.get_close_matches(key, fields.keys() - SWITCHES, n=1, cutoff=0.8)
        is_derived = near and (key.endswith(f"_{near[0]}") or key.startswith(f"{near[0]}_"))
        if (near and not is_derived) or (key == "weight_decay" and value):
            raise ValueError(unknown_key(rule.__name__, key, value, fields))


def check_lr_factor(part: Part, group: Mapping[str, Any], given: set[str]) -> None:
    """Training loops have long used this key for themselves. `given` are the constructor's."""
    factor = group.get("lr_factor", 1)
    is_known = isinstance(group, Group) or "lr_factor" in given
    if not is_known and (isinstance(factor, Tensor) or factor != 1):
        raise ValueError(f"{part.rule.__name__}: a group has lr_factor={factor}. {_TWO_READINGS}")


def refuse_factors_in_rates(settings: Sequence[Settings], given: GivenKeys) -> None:
    """For keys that were written after the groups were added: the rates betray the loop."""
    pairs: list[tuple[Any, Any]] = [(x.values.get("lr"), x["lr_factor"]) for x in settings]
    if len({factor for _, factor in pairs}) < 2 or any("lr_factor" in x for x in given.parts):
        return
    if any("lr_factor" in x for x in given.groups) or {type(x) for x in chain(*pairs)} != {float}:
        return
    rate, factor = max(pairs)
    if rate > 0 and all(math.isclose(x * factor, y * rate, rel_tol=1e-6) for x, y in pairs):
        raise ValueError(
            f"{settings[0].rule.__name__}: the groups' rates stand in the ratio of their "
            f"lr_factor. {_TWO_READINGS}"
        )

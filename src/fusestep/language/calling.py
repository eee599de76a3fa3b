"""Calls a rule's `update` on symbolic values, and catches the slips that would train nothing."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

from fusestep.language import introspection
from fusestep.language.graph import Node, in_order
from fusestep.language.operations import Factories
from fusestep.language.rule import Rule
from fusestep.language.states import signature_of
from fusestep.language.symbolic import Symbolic, Window
from fusestep.language.trace import refuse


class _Unavailable:
    """Stands for what an optimizer has and a rule cannot see, so that `getattr` finds it."""

    def _refuse(self, *args: Any) -> NoReturn:
        refuse(
            "update() sees one group's fields, and not the optimizer's param_groups, state or "
            "defaults: use a field or a state"
        )

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __eq__ = __repr__ = _refuse


_OF_THE_OPTIMIZER = dict.fromkeys(("param_groups", "state", "defaults"), _Unavailable())


def nodes_of(value: Symbolic | Window) -> list[Node]:
    return [cell.node for cell in value] if isinstance(value, Window) else [value.node]


def call_update(
    rule: Rule, p: Symbolic, g: Symbolic, states: Mapping[str, Symbolic | Window]
) -> None:
    update = getattr(rule, "update", None)
    if update is None:
        raise TypeError("a rule needs a method update(self, p, g, ...)")
    arguments = signature_of(update).parameters
    kinds = {argument.kind for argument in arguments.values()}
    by_position = inspect.Parameter.VAR_POSITIONAL in kinds and (
        inspect.Parameter.VAR_KEYWORD not in kinds
    )
    values = dict.fromkeys(list(arguments)[:1], p) | dict(states)
    before = {name: nodes_of(value) for name, value in values.items()}
    vars(rule).update(_OF_THE_OPTIMIZER)
    known = set(vars(rule))
    with Factories():
        result = update(p, g, *states.values()) if by_position else update(p, g, **states)

    if result is not None and result is not p:
        raise TypeError("update() must change p in place (p -= ...); what it returns is not used")
    if stray := set(vars(rule)) - known:
        raise TypeError(
            f"update() runs once, to be compiled, so it cannot keep anything in self.{min(stray)}: "
            "make that a state"
        )
    used = set(in_order(node for value in values.values() for node in nodes_of(value)))
    unchanged = {name for name, value in values.items() if nodes_of(value) == before[name]}
    for name, line in introspection.rebound(update):
        feeds_others = name in unchanged and any(before[name][0] in node.args for node in used)
        if name != "step" and name in unchanged and (values[name] is p or feeds_others):
            raise TypeError(
                f"`{name} = ...` on line {line} only renames a value, and {name} itself never "
                f"changes: write {name}.copy_(...), or an in-place operator such as -="
            )

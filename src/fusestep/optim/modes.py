"""Moves an optimizer's groups between train mode and eval mode."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusestep.compiler.modes import TRAIN_MODE, has_methods, has_modes
from fusestep.compiler.settings import Part
from fusestep.parameters.groups import PART
from fusestep.parameters.members import Members
from fusestep.parameters.state import States
from fusestep.runtime.engine import Engine


def check_group(part: Part, group: dict[str, Any]) -> None:
    if group["ema_decay"] is not None and has_methods(part.rule):
        raise ValueError(
            f"{part.rule.__name__}: ema_decay cannot go with a rule whose eval() already gives an "
            "average of its own"
        )


def refuse_eval_mode(parts: Sequence[Part], groups: Sequence[dict[str, Any]]) -> None:
    for group in groups:
        if group.get(TRAIN_MODE, True):
            continue
        if has_modes((part := parts[group.get(PART, 0)]).rule, group):
            raise RuntimeError(
                f"{part.rule.__name__} is in eval mode, where the weights are those to evaluate "
                "and not those to train: call optimizer.train() first"
            )


def switch(engine: Engine, members: Members, states: States, train: bool) -> None:
    changing = []
    for index, group in enumerate(members.groups):
        part = engine.parts[group.get(PART, 0)]
        if bool(group.get(TRAIN_MODE, True)) == train or not has_modes(part.rule, group):
            continue
        if has_methods(part.rule) or group.get("ema_decay") is not None:
            changing.append(index)
        elif train:
            raise ValueError(
                f"{part.rule.__name__}: group {index} lost its ema_decay in eval mode, so the "
                "average would stay in the weights: set it again, and call train() first"
            )
    ordinals = [x for i in changing for x in members.of_group(i) if states.get(members.params[x])]
    marks = [partial(operator.setitem, members.groups[i], TRAIN_MODE, train) for i in changing]
    engine.run_method("to_train" if train else "to_eval", members, tuple(ordinals), states, marks)

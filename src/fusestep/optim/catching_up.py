"""`optimizer.catch_up()`: gives every row the decay that it has missed."""

from __future__ import annotations

from functools import partial

from fusestep.backends.launcher import Call
from fusestep.compiler.missed_decay import CATCH_UP, ROW_SUMS
from fusestep.host import torch_private
from fusestep.optim.engine import Engine
from fusestep.optim.peers import Waiting
from fusestep.parameters.members import Groups
from fusestep.parameters.state import States


@torch_private.hidden_from_dynamo
def catch_up(engine: Engine, groups: Groups, states: States) -> None:
    engine.run(groups, partial(_calls, engine, groups, states), Waiting.NOBODY)


def _calls(engine: Engine, groups: Groups, states: States) -> list[Call]:
    members = engine.members(groups)
    ordinals = tuple(x.ordinal for x in members if ROW_SUMS in states.get(x.param, ()))
    engine.planner_for(members)
    torch_private.drop_gathered_weights(members.params[i] for i in ordinals)
    return engine.calls(CATCH_UP, members, ordinals, [None] * len(ordinals), states)[0]

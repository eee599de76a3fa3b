"""The ranks that a step exchanges values with, and that therefore have to fail together."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch

from fusestep.backends.choice import requested
from fusestep.backends.transfer import is_capturing
from fusestep.compiler.settings import Part, Settings
from fusestep.optim.planner import Conditions, Planner
from fusestep.parameters import ranks
from fusestep.parameters.groups import PART
from fusestep.parameters.layout import layout_of
from fusestep.parameters.members import Groups, Members
from fusestep.parameters.shards import Sharding, is_sharded
from fusestep.runtime.runner import Runner
from fusestep.runtime.schedule import groups_used


class Waiting(Enum):
    """The ranks that take part in some work."""

    NOBODY = auto()
    MESH = auto()  # in a piece of a step: the ranks of `process_group` have other pieces
    ALL = auto()


class Peers:
    """They follow from parameters and options, which all ranks share, and not from gradients."""

    def __init__(self, process_group: Any | None) -> None:
        self._process_group, self._are_known = process_group, False
        # For each process group: the parameters that need it, and their numbers among those.
        self.groups: dict[Any, dict[int, int]] = {}

    def find(self, members: Members, planner: Planner) -> None:
        groups: dict[Any, dict[int, int]] = {}
        needs: dict[Any, list[Any]] = {}
        for ordinal in (i for i, x in enumerate(members.params) if is_sharded(x)):
            member = members[ordinal]
            kind = member.group, member.param.shape, member.param.dtype, Sharding.of(member.param)
            if kind not in needs and member.can_have_state:
                layout = layout_of(member.param, member.settings, {})
                programs = planner.programs(member, layout)
                needs[kind] = [x for program in programs for x in groups_used(program, layout)]
            for group in needs.get(kind, ()):
                groups.setdefault(group, {}).setdefault(ordinal, len(groups[group]))
        for ordinal in range(members.count, len(members.params) * bool(self._process_group)):
            layout = layout_of(members.params[ordinal], members[ordinal].settings, {})
            programs = planner.programs(members[ordinal], layout)
            if layout.compiled.is_idle or any(x.terms for x in programs):
                groups.setdefault(self._process_group, {})
        self.groups, self._are_known = groups, True

    def agree(self, runners: Sequence[Runner], waiting: Waiting) -> None:
        """Raises unless every rank is ready, and is about to make the same collectives."""
        launches = [x for runner in runners for x in runner.launches.values() if x.key.is_sharded]
        ordinals = [i for launch in launches for i in launch.ordinals.tolist()]
        work = {x: [its[i] for i in ordinals if i in its] for x, its in self.groups.items()}
        if self._process_group in work:  # whose ranks might have taken different branches
            totals = [its for runner in runners for its in runner.across_ranks]
            work[self._process_group] += [zlib.crc32(str(totals).encode())] if totals else []
        if not is_capturing() and (any(work.values()) or waiting is Waiting.ALL):
            hashes = {group: hash((waiting.value, *its)) for group, its in work.items()}
            ranks.agree(self._in_step(waiting), None, hashes)

    def _in_step(self, waiting: Waiting) -> list[Any]:
        if waiting is Waiting.NOBODY:
            return []
        return [
            group for group, numbers in self.groups.items() if numbers or waiting is Waiting.ALL
        ]

    def fail(
        self, error: Exception, parts: Sequence[Part], groups: Groups, waiting: Waiting
    ) -> None:
        """Tells the others. If the groups have never been readable, the defaults stand in."""
        if not self._are_known:
            with contextlib.suppress(Exception):
                own = [parts[group.get(PART, 0)] for group in groups]
                settings = [Settings(part, part.defaults) for part in own]
                planner = Planner(Conditions(requested.get(), [], []), settings, None)
                self.find(Members(groups, settings, [torch.empty(0)] * len(groups)), planner)
        ranks.agree(self._in_step(waiting), error)

"""A runner that is kept from step to step, with what has to hold beside its guard."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fusestep.compiler.compiled import CompiledRule
from fusestep.language.graph import Extent
from fusestep.parameters.members import Members
from fusestep.parameters.state import Scope, StateOwner, States, are_in_order, entries_for
from fusestep.runtime.launch import picker
from fusestep.runtime.plan import Ordinals, Task
from fusestep.runtime.runner import Runner


class KeptRunner:
    """For some parameters that are stepped together."""

    def __init__(
        self,
        runner: Runner,
        members: Members,
        ordinals: Ordinals,
        compiled: Mapping[Task, CompiledRule],
        has_same_params: bool,
    ) -> None:
        self.runner, self.pick = runner, picker(ordinals)
        self._real = bisect_left(ordinals, members.count)  # so many come before the placeholders
        self._shared: dict[Scope, set[str]] = defaultdict(set)  # the names of such states
        writers: dict[int, set[tuple[int, CompiledRule]]] = defaultdict(set)
        rules = [(x, compiled[x.bucket.tasks[0]]) for x in runner.schedule.batches]
        for batch, rule in rules if members.placeholders else ():
            part = batch.bucket.key.part
            for group in set(batch.bucket.groups[batch.rows].tolist()):
                for state in (x for x in rule.states if x.marker.extent == Extent.SHARED):
                    self._shared[Scope.of(state.marker, part, group)].add(state.name)
                if rule.stores_for_all:
                    writers[part].add((group, rule))
        self.writers = list(writers.values())  # for each part's shared state, the groups
        # A state that holds weights would not fit another tensor.
        has_weights = has_same_params and any(rule.weights for _, rule in rules)
        self._ids = list(map(id, self.pick(members.params))) if has_weights else None

    def take(
        self, members: Members, grads: Sequence[Any], states: States, owner: StateOwner
    ) -> bool:
        """Whether all is as it was planned."""
        params = self.pick(members.params)
        if 4 * len(params) > len(states) > len(params) and are_in_order(members.params, states):
            entries = list(self.pick(list(states.values())))
        else:
            entries = entries_for(params, states)
        if members.placeholders:
            entries[self._real :] = entries_for(params[self._real :], owner.of_placeholders)
        holds = self.runner.take(params, grads, entries)
        holds = holds and (self._ids is None or self._ids == list(map(id, params)))
        for scope, names in self._shared.items():
            holds = holds and owner.has_one_copy(names, scope, members, states)
        return holds

"""Everything that a step needs, checked and compiled before its first write."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_private
from fusestep.backends.choice import launcher_for
from fusestep.backends.transfer import is_capturing
from fusestep.compiler import settings as settings_module
from fusestep.compiler.settings import Settings
from fusestep.language.graph import Extent
from fusestep.runtime.bucket import Bucket, Kind, picker
from fusestep.runtime.errors import prefixed
from fusestep.runtime.inputs import Inputs
from fusestep.runtime.lockstep import Lockstep
from fusestep.runtime.members import Member
from fusestep.runtime.memory import Written, subclass_among
from fusestep.runtime.shards import local
from fusestep.runtime.shared_state import check_agreement, has_one_copy
from fusestep.runtime.state import Conformer, Entry
from fusestep.runtime.watch import Operands

States = MutableMapping[Tensor, Entry]


class Scaling(NamedTuple):
    """What `GradScaler` leaves to the step."""

    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Plan:
    """Holds for as long as the tensors, their layouts and the groups' structure do.

    Dropped layers and idle experts lose their gradients for a step, and planning takes long. So
    such a member *rests*: it is checked as if it were its own gradient, and left out of launches.
    """

    def __init__(
        self,
        settings: Sequence[Settings],
        members: Sequence[Member],
        grads: Sequence[Tensor | None],
        states: States,
        scaling: Scaling,
        process_group: Any | None,
        resting: Sequence[int] = (),
    ) -> None:
        self._settings, self._rule_name = settings, settings[0].rule.__name__
        self._structures = _structures(settings)
        self._versions = [one.version for one in settings]
        self._params = [member.param for member in members]
        self._process_group, self._resting, self._turnout = process_group, resting, _turnout(grads)
        grads = self._filled(grads)
        self._planned = _turnout(grads)
        present = {m: grad for m, grad in zip(members, grads, strict=True) if grad is not None}
        self.skippable = bool(present) and (
            scaling.found_inf is not None
            or any(one.remote for one in settings)
            or any(x.is_sparse and not settings_module.host_can_read(x) for x in present.values())
        )
        flags = {
            "scaled": scaling.grad_scale is not None,
            "skippable": self.skippable,
            "checks_finite": any(one["skip_nonfinite"] for one in settings),
        }
        self._conformer = Conformer(states.values())
        self._entries: dict[Member, Entry] = {}
        kinds: dict[Kind, list[Member]] = defaultdict(list)
        for member, grad in present.items():
            kinds[self._classify(member, grad, states, flags)].append(member)
        self._uses = {(m.group, kind.variant) for kind, some in kinds.items() for m in some}
        check_agreement(self._uses, settings)
        if process_group is None and any(kind.variant.program.terms for kind in kinds):
            self._refuse_hidden_shards(list(present))

        devices = list(dict.fromkeys(kind.device for kind in kinds))
        self.home = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        with prefixed(self._rule_name):
            if is_capturing() and any(device.type != "cuda" for device in devices):
                raise ValueError("a CUDA graph cannot replay the step of parameters on the CPU")
            self.inputs = {device: Inputs(settings, device) for device in devices}
            self.buckets: list[Bucket] = []
            self._operands: list[Operands] = []  # of the coming step
            for kind, some in kinds.items():
                tensors = [present[x] for x in some], [self._entries[x] for x in some]
                self.buckets.append(Bucket(kind, some, *tensors, self.inputs[kind.device]))
                self._operands.append(self.buckets[-1].operands(*tensors))
            self._written = {device: self._written_on(device) for device in devices}
            restful = [x for x in self.buckets if x.kind.can_rest and len(devices) == 1]
            self._can_rest = {member.ordinal for bucket in restful for member in bucket.members}
            if not self._can_rest.issuperset(resting):
                raise ValueError("these parameters cannot rest")
            self._activate()
        self._keys: list[Tensor] | None = None  # of the optimizer's state, after the first step

    def _classify(
        self, member: Member, grad: Tensor, states: States, flags: Mapping[str, bool]
    ) -> Kind:
        settings, found = self._settings[member.group], states.get(member.param, {})
        with member.named_in_errors(settings):
            member.check()
            member.check_gradient(grad)
        variant = member.variant(settings, grad, **flags)
        with member.named_in_errors(settings):
            entry = self._entries[member] = self._conformer.conform(
                found, member, variant, settings
            )
            if is_capturing() and _is_remade(entry, found):
                raise ValueError(
                    "a CUDA graph would reset its state at each replay: step once first"
                )
            if not self._turnout[member.ordinal] and _is_remade(entry, found):
                raise ValueError("it cannot rest while its state changes")
        tensors = [member.param, grad, *(entry[buffer.name] for buffer in variant.state_buffers)]
        subclass = subclass_among(map(local, tensors))
        sharding = member.sharding
        return Kind(
            variant,
            member.device,
            launcher_for(local(member.param).device, subclass),
            subclass is None,
            sharding is not None,
            sharding.groups(from_dim=0) if sharding else (),
            sharding.groups(from_dim=1) if sharding else (),
            member.is_stand_in,
        )

    def _refuse_hidden_shards(self, members: Sequence[Member]) -> None:
        if any(torch_private.is_fsdp1_shard(member.param) for member in members):
            raise ValueError(
                f"{self._rule_name}: FSDP1 hides the other ranks' shards, so a global norm would "
                "be local: pass process_group=, the group over which the model is sharded"
            )

    def _written_on(self, device: torch.device) -> Written:
        return Written(
            [
                (tensor, label, f"state {buffer.name!r} of " if buffer.name else "")
                for bucket, operands in zip(self.buckets, self._operands, strict=True)
                if bucket.kind.device == device and bucket.kind.is_plain
                for buffer, tensors in operands.columns.items()
                if buffer.extent != Extent.SHARED
                for tensor, label in zip(tensors, bucket.labels, strict=True)
            ]
        )

    def _filled(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        filled = list(grads)
        for ordinal in self._resting:
            filled[ordinal] = self._params[ordinal].detach()
        return filled

    def _activate(self) -> None:
        """Orders the buckets as a plan without resting members would, so that totals add alike."""
        for bucket in self.buckets:
            bucket.activate([i for i, x in enumerate(bucket.members) if self._turnout[x.ordinal]])
        active = [bucket for bucket in self.buckets if bucket.active]
        active.sort(key=lambda bucket: bucket.members[bucket.active[0]].ordinal)
        self.lockstep = Lockstep(active, self.home, self._process_group)

    def might_rest(self, params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[int]:
        """Those without a gradient that this plan has, and the next one may keep."""
        known, turnout = {id(self._params[i]) for i in self._can_rest}, _turnout(grads)
        if not any(turnout):
            return []
        return [i for i, param in enumerate(params) if not turnout[i] and id(param) in known]

    def take(
        self, params: Sequence[Tensor], grads: Sequence[Tensor | None], states: States
    ) -> bool:
        """Reads afresh all that the plan relies on. If that is as it was, `load` may follow."""
        if not (
            self._keys is not None
            and _same_objects(params, self._params)
            and _same_objects(list(states), self._keys)
            and self._fits_settings()
            and has_one_copy(self._shared_names, states.values())
            and self._follow_turnout(_turnout(grads))
        ):
            return False
        grads, entries = self._filled(grads), [*states.values(), {}]
        for bucket, (its_grads, its_entries) in zip(self.buckets, self._pickers, strict=True):
            try:
                operands = bucket.operands(its_grads(grads), its_entries(entries))
            except (KeyError, AttributeError):
                return False
            if not (bucket.watch and bucket.watch.sees_no_change(operands)):
                return False
            self._operands.append(operands)
        return True

    def _fits_settings(self) -> bool:
        """Whether the groups have changed in nothing but their floats."""
        settings, versions = self._settings, [one.version for one in self._settings]
        if versions == self._versions:
            return True
        if _structures(settings) != self._structures:
            return False
        if not all(settings[group].satisfies(variant.guards) for group, variant in self._uses):
            return False
        check_agreement(self._uses, settings)
        self._versions = versions
        return True

    def _follow_turnout(self, turnout: bytes) -> bool:
        """Wakes and rests members. Returns False if that is not enough."""
        if turnout == self._turnout:
            return True
        changed = [i for i, planned in enumerate(self._planned) if turnout[i] != planned]
        if not (any(turnout) and self._can_rest.issuperset(changed)):
            return False
        self._turnout, self._resting = turnout, changed
        self._activate()
        return True

    def load(self, scaling: Scaling) -> None:
        """Makes the last checks, and changes nothing."""
        vetoes = [] if scaling.found_inf is None else [scaling.found_inf]
        with prefixed(self._rule_name):
            for bucket, operands in self._work():
                vetoes += bucket.load(operands, self._written[bucket.kind.device])
        for inputs in self.inputs.values():
            inputs.write(self._settings, scaling.grad_scale, vetoes)

    def run(self, states: States) -> None:
        if self._keys is None:
            self._adopt(states)
        self.lockstep.run()
        for bucket, operands in self._work():
            bucket.finish(operands)
        self._operands = []

    def _work(self) -> list[tuple[Bucket, Operands]]:
        return [pair for pair in zip(self.buckets, self._operands, strict=True) if pair[0].active]

    def _adopt(self, states: States) -> None:
        self._conformer.install({m.param: x for m, x in self._entries.items()}, states)
        self._shared_names = list(self._conformer.shared)
        self._conformer, self._entries, self._keys = Conformer(()), {}, list(states)
        places = {key: place for place, key in enumerate(self._keys)}
        self._pickers = [
            (
                picker([member.ordinal for member in bucket.members]),
                picker([places.get(member.param, len(places)) for member in bucket.members]),
            )
            for bucket in self.buckets
        ]


def _structures(settings: Sequence[Settings]) -> list[Any]:
    return [(one.structure, sorted(one.remote)) for one in settings]


def _same_objects(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _turnout(grads: Sequence[Tensor | None]) -> bytes:
    """For each member, whether it has a gradient."""
    return bytes(map(operator.is_not, grads, repeat(None)))


def _is_remade(entry: Entry, found: Entry) -> bool:
    return entry.keys() != found.keys() or any(x is not found[key] for key, x in entry.items())

"""What the last step has measured for each tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusestep.backends.transfer import on_device
from fusestep.language.graph import F64
from fusestep.parameters.members import Members
from fusestep.runtime.runner import Runner


class Statistics(Mapping[str, Tensor]):
    """For each name, a float64 value for each parameter in order. NaN where the step had none.

    It is a copy, which later steps leave alone.
    """

    def __init__(
        self, names: Iterable[str], runners: Sequence[Runner], members: Members, home: torch.device
    ) -> None:
        self._rows, self._members = {name: row for row, name in enumerate(names)}, members
        shape = len(self._rows), len(members.params)
        self._values = torch.full(shape, torch.nan, dtype=F64, device=home)
        self._measured: dict[str, list[int]] = {name: [] for name in self._rows}
        for launch in (x for runner in runners for x in runner.launches.values()):
            if launch.key.program.reports and not launch.key.is_placeholder:
                ordinals, found = on_device(launch.ordinals, home), launch.scratch.to(home)
                for name, slot in launch.key.program.reports.items():
                    self._values[self._rows[name]].index_copy_(0, ordinals, found[:, slot])
                    self._measured[name] += launch.ordinals.tolist()

    def __getitem__(self, name: str) -> Tensor:
        return self._values[self._rows[name], : self._members.count]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Statistics({dict(self)})"

    def by_name(self, model: torch.nn.Module | None = None) -> dict[str, float]:
        """`{"update_norm/layer.weight": 0.01, ...}`, of those that were measured, with one sync.

        The names are those that the optimizer was given, or else the model's, or else positions.
        Where two are equal, each gets its position too.
        """
        if not any(self._measured.values()):
            return {}
        names = {id(x): name for name, x in model.named_parameters()} if model is not None else {}
        labels = [x.name or names.get(id(x.param), x.ordinal) for x in self._members]
        uses = Counter(labels)
        labels = [x if uses[x] == 1 else f"{x}#{i}" for i, x in enumerate(labels)]
        return {
            f"{name}/{labels[ordinal]}": values[ordinal]
            for name, values in zip(self._rows, self._values.tolist(), strict=True)
            for ordinal in sorted(self._measured[name])
        }

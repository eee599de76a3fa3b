"""What `list` and `explain` show. The parameter is a meta tensor, so nothing is allocated."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from rich import box
from rich.table import Table

from fusestep.backends.choice import BackendName, backend
from fusestep.cli import units
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.reports import dtype_name


class Sketch:
    """A rule on one parameter that has a shape but no memory."""

    def __init__(
        self,
        rule: type[Optimizer],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        options: Mapping[str, Any],
        sparse: bool = False,
    ) -> None:
        self.rule, self._sparse = rule, sparse
        self.param = torch.empty(shape, dtype=dtype, device="meta")
        self._optimizer = rule.__new__(rule)  # a constructor of the user's may need real tensors
        Optimizer.__init__(self._optimizer, [self.param], **options)
        self.states = self._optimizer.state_spec()

    @property
    def parameter(self) -> str:
        shape, dtype = " x ".join(f"{x:,}" for x in self.param.shape), dtype_name(self.param.dtype)
        return f"one {dtype} parameter of {shape} ({units.size(self.param.nbytes)})"

    def program(self, backend_name: BackendName, code: bool) -> str:
        with backend(backend_name):
            return self._optimizer.explain(code, sparse=self._sparse)


def state_table(sketches: Iterable[Sketch]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in ("rule", "state", "extent", "dtype"):
        table.add_column(heading, overflow="fold", no_wrap=heading != "rule")
    for heading in ("start", "bytes"):
        table.add_column(heading, justify="right", no_wrap=True)
    for sketch in sketches:
        rule = sketch.rule
        names = list(dict.fromkeys([rule.__name__, rule.display_name]))
        rows = [
            [
                x.name,
                x.extent,
                dtype_name(x.dtype),
                x.start if isinstance(x.start, str) else f"{x.start:g}",
                f"{x.bytes:,}",
            ]
            for x in sketch.states
        ]
        rows.append(["total" if rows else "no state", "", "", "", units.size(sketch.states.bytes)])
        columns = ("\n".join(column) for column in zip(*rows, strict=True))
        table.add_row("\n".join(names), *columns, end_section=True)
    return table

"""What `list` and `explain` show. The parameter is a meta tensor, so nothing is allocated."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from rich import box
from rich.table import Table

from fusestep import constructor, reports
from fusestep.backends.choice import BackendName, backend, launcher_for
from fusestep.cli import units
from fusestep.compiler.settings import Settings
from fusestep.optimizer import Optimizer
from fusestep.reports import dtype_name
from fusestep.runtime.members import Member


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
        self.rule = rule
        self.settings = Settings(rule, constructor.bind(rule, (), options))
        self.settings.check(rule.check)
        self.param = torch.empty(shape, dtype=dtype, device="meta")
        if sparse:
            no_ids = torch.empty(1, 0, dtype=torch.int64, device="meta")
            no_rows = self.param.new_empty(0, *shape[1:])
            self.param.grad = torch.sparse_coo_tensor(
                no_ids, no_rows, shape, check_invariants=False
            )
        self.member = Member(self.param, group=0, ordinal=0)
        self.states = reports.state_spec(rule.display_name, [self.member], [self.settings])

    @property
    def parameter(self) -> str:
        shape, dtype = " x ".join(f"{x:,}" for x in self.param.shape), dtype_name(self.param.dtype)
        return f"one {dtype} parameter of {shape} ({units.size(self.param.nbytes)})"

    def program(self, backend_name: BackendName, code: bool) -> str:
        checks_finite = self.settings["skip_nonfinite"]
        variant = self.member.variant(self.settings, self.param.grad, checks_finite=checks_finite)
        with backend(backend_name):
            launcher = launcher_for(torch.device("cpu"))
        return reports.explain(self.rule.display_name, [(variant, launcher, self.member)], code)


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
            [x.name, x.extent, dtype_name(x.dtype), f"{x.start:g}", f"{x.bytes:,}"]
            for x in sketch.states
        ]
        rows.append(["total" if rows else "no state", "", "", "", units.size(sketch.states.bytes)])
        columns = ("\n".join(column) for column in zip(*rows, strict=True))
        table.add_row("\n".join(names), *columns, end_section=True)
    return table

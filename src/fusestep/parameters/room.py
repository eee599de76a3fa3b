"""Refuses matrix states that would not fit, since they grow with the square of a side."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from fusestep.parameters.layout import Layout
from fusestep.parameters.members import Member


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # which few programs need

    return float(psutil.virtual_memory().available) if device.type == "cpu" else math.inf


def check_room(unstarted: Iterable[tuple[Member, Layout]]) -> None:
    found = [
        (spec.form.nbytes, spec, buffer.name, member, layout)
        for member, layout in unstarted
        for buffer, spec in layout.specs.items()
        if buffer.sides
    ]
    for device in {spec.form.device for _, spec, *_ in found}:
        here = [x for x in found if x[1].form.device == device]
        if (needed := sum(x[0] for x in here)) > (free := free_bytes(device)):
            size, spec, name, member, layout = max(here, key=lambda x: x[0])
            raise ValueError(
                f"{member.title}: state {name!r} of shape {spec.shape} would take {_gb(size)}, and "
                f"all such states {_gb(needed)}, but {device} has {_gb(free)} free: "
                + _advice(member, layout.compiled.limits | set(spec.shape))
            )


def _gb(size: float) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"


def _advice(member: Member, limits: frozenset[int]) -> str:
    """Integer fields are constants to a trace, so they are recognised by their values."""
    values = member.settings.values.items()
    names = [name for name, x in values if type(x) is int and x in limits and name != "seed"]
    return f"lower {' or '.join(names)}" if names else "let the rule branch on its sizes"

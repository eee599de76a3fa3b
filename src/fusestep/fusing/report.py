"""What a fused step has done, as text."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fusestep.compiler.program import Program
from fusestep.fusing.running import MOST_PROGRAMS, Programs


class Cut(NamedTuple):
    """A call on large tensors that ran as it always did."""

    call: str
    file: str
    line: int
    needed_work: bool  # which was recorded, and had to run first


Cuts = Mapping[Cut, int]


def lines(name: str, programs: Programs, cuts: Cuts) -> list[str]:
    tensors, elements = Counter[Program | None](), Counter[Program | None]()
    for (program, matrix), count in programs.used.items():
        tensors[program] += count
        elements[program] += count * matrix.rows * matrix.width
    found = [f"{name}: {len(tensors.keys() - {None})} programs; launches: {programs.launches}"]
    for program, count in tensors.items():
        size = f"tensors: {count:,}; elements: {elements[program]:,}"
        if program is None:
            found.append(f"  without a kernel, after {MOST_PROGRAMS} different records; {size}")
            continue
        passes = sum(stage.bytes_per_element > 0 for stage in program.stages)
        kind = "reduction" if program.has_folds else "update"
        moved = f"bytes moved per element: {program.bytes_per_element:g}"
        found.append(f"  {kind}; {size}; passes: {passes}; {moved}")
    cutting, others = (_listed(cuts, needed_work) for needed_work in (True, False))
    found += ["cut by:", *cutting] if cutting else ["nothing cut the record"]
    return found + (["left to PyTorch:", *others] if others else [])


def _listed(cuts: Cuts, needed_work: bool) -> list[str]:
    return [
        f"  {cut.call}, {count} times, at {cut.file}:{cut.line}\n"
        f"      {linecache.getline(cut.file, cut.line).strip()}"
        for cut, count in Counter(cuts).most_common()
        if cut.needed_work == needed_work
    ]

"""What a fused step has done, as text."""

from __future__ import annotations

import linecache
from collections import Counter
from collections.abc import Mapping

from fusestep.compiler.program import Program
from fusestep.fusing.running import MOST_PROGRAMS, Programs

_BYTES_WITHOUT_KERNEL = 1000  # for each element: more than the plain step's, whatever that moves


def bytes_moved(programs: Programs) -> float:
    return sum(
        count * matrix.rows * matrix.width * (x.bytes_per_element if x else _BYTES_WITHOUT_KERNEL)
        for (x, matrix), count in programs.used.items()
    )


def of_step(name: str, programs: Programs, cuts: Mapping[tuple[str, int, str], int]) -> str:
    tensors, elements = Counter[Program | None](), Counter[Program | None]()
    for (program, matrix), count in programs.used.items():
        tensors[program] += count
        elements[program] += count * matrix.rows * matrix.width
    lines = [f"{name}: {len(tensors.keys() - {None})} programs; launches: {programs.launches}"]
    for program, count in tensors.items():
        size = f"tensors: {count:,}; elements: {elements[program]:,}"
        if program is None:
            lines.append(f"  without a kernel, after {MOST_PROGRAMS} different records; {size}")
            continue
        passes = sum(stage.bytes_per_element > 0 for stage in program.stages)
        kind = "reduction" if program.has_folds else "update"
        moved = f"bytes moved per element: {program.bytes_per_element:g}"
        lines.append(f"  {kind}; {size}; passes: {passes}; {moved}")
    lines.append("cut by:" if cuts else "nothing cut the record")
    for (file, line, call), count in sorted(cuts.items(), key=lambda item: -item[1]):
        lines.append(f"  {call}, {count} times, at {file}:{line}")
        lines.append(f"      {linecache.getline(file, line).strip()}")
    return "\n".join(lines)

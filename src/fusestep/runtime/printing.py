"""A schedule, its stages and their code as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusestep.compiler.passes import passes_of
from fusestep.compiler.program import MatrixStage, Stage
from fusestep.language.graph import Buffer, Extent, Role
from fusestep.runtime.batches import Batch
from fusestep.runtime.plan import Bucket
from fusestep.runtime.schedule import Collective, Copy, Function, Item, Kernel, Schedule, Sum

_STAGE_WORDS = {
    Extent.TENSOR: "scalars",
    Extent.MATRIX: "matrices",
    Extent.ROW: "rows",
    Extent.COLUMN: "columns",
    Extent.ELEMENT: "pass",
}
_MOST_LINES = 40


def describe(schedule: Schedule, buckets: Sequence[Bucket]) -> str:
    """A line for each item, up to a screenful."""

    def name(batch: Batch) -> str:
        bucket, own = batch.bucket, [x for x in schedule.batches if x.bucket is batch.bucket]
        return f"bucket {buckets.index(bucket)}" + f", batch {own.index(batch)}" * (len(own) > 1)

    def line(item: Item) -> str:
        match item:
            case Kernel(batch, stage, _, _):
                return f"kernel      {name(batch)}, stage {stage}"
            case Copy(batch, _, is_back):
                return f"copy {'back' if is_back else 'in  '}   {name(batch)}"
            case Function(batch, stage):
                return f"function    {name(batch)}, stage {stage}"
            case Collective(stages):
                return "collective  " + "; ".join(f"{name(x)}, stage {i}" for x, i in stages)
            case Sum(totals):
                return f"sum         over all tensors, of {len(totals)}"

    lines, more = list(map(line, schedule.items[:_MOST_LINES])), len(schedule.items) - _MOST_LINES
    return "\n".join(f"  {x}" for x in lines + [f"and {more} more"] * (more > 0))


def summary(stage: Stage) -> str:
    def names(buffers: Sequence[Buffer]) -> str:
        kept = (x for x in buffers if x.role in (Role.PARAM, Role.GRAD, Role.STATE))
        return ", ".join(x.name or x.role.value for x in kept)

    folds = sum(store.fold is not None for store in stage.stores)
    parts = [
        _STAGE_WORDS[stage.extent] + (" over {} x {}".format(*stage.sides) if stage.sides else ""),
        f"reads {names(stage.reads)}" if names(stage.reads) else "",
        f"writes {names(stage.writes)}" if names(stage.writes) else "",
        f"{folds} reduction{'s' * (folds > 1)}" if folds else "",
    ]
    return "; ".join(filter(None, parts))


def code_of(bucket: Bucket) -> Iterator[str]:
    backend = bucket.key.launcher_class
    programs, places = passes_of(bucket.program, backend.tiled_walks)
    for index, stage in enumerate(bucket.program.stages):
        if not isinstance(stage, MatrixStage):
            code = (backend.code(programs[domain], i) for domain, i in places[index])
            yield "\n".join([f"code of stage {index}:", *code])

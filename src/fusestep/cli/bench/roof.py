"""The least time in which a step could move its bytes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusestep.backends.launcher import Launcher, Matrix
from fusestep.compiler.program import SCRATCH, Program, Stage, Store, Walk
from fusestep.language.graph import F32, F64, I32, Buffer, Extent, Node, load
from fusestep.optimizer import Optimizer
from fusestep.runtime.bucket import Bucket

_ZERO, _SINK = range(2)  # slots of the scratch memory, which starts as zeros


class Roof(NamedTuple):
    run: Callable[[], object]
    factor: float = 1.0  # from the time of `run` to the time of the step's bytes


def bytes_moved(optimizer: Optimizer) -> float:
    return sum(
        bucket.program.bytes_per_element * sum(x.param.numel() for x in bucket.members)
        for bucket in _buckets(optimizer)
    )


def copy(size: int, moved: float, device: torch.device) -> Roof:
    """A GPU's roof: the bandwidth of copying `size` bytes."""
    source = torch.ones(max(size // 4, 1), dtype=F32, device=device)
    target = torch.zeros_like(source)
    return Roof(functools.partial(target.copy_, source), moved / (2 * source.nbytes))


def loop(optimizer: Optimizer) -> Roof:
    """The CPU's roof: the last step's loads and stores, with one addition and no checks."""
    launches = [_launcher(bucket, optimizer) for bucket in _buckets(optimizer)]

    def run() -> None:
        for launcher, _ in launches:
            for index in range(len(launcher.program.stages)):
                launcher.run(index)

    return Roof(run)


def _buckets(optimizer: Optimizer) -> list[Bucket]:
    assert optimizer._engine.plan, "it has not stepped yet"
    return optimizer._engine.plan.buckets


def _launcher(bucket: Bucket, optimizer: Optimizer) -> tuple[Launcher, object]:
    """It holds only addresses, so it comes with the tensors that must outlive it."""
    grads = [x.param.grad for x in bucket.members if x.param.grad is not None]
    entries = [optimizer.state.get(member.param, {}) for member in bucket.members]
    columns = bucket.operands(grads, entries).columns | {bucket.kind.variant.grad: grads}
    shapes = [Matrix(1, grad.numel()) for grad in grads]
    launcher = bucket.kind.launcher(bare_program(bucket.program), bucket.kind.device, shapes)
    for buffer, tensors in columns.items():
        launcher.attach(buffer, tensors)
    return launcher, columns


def bare_program(program: Program) -> Program:
    passes = [_bare_pass(stage) for stage in program.stages if stage.bytes_per_element]
    return Program(tuple(passes), Walk.FLAT, scratch_slots=2)


def _bare_pass(stage: Stage) -> Stage:
    """Adds to what is stored a zero that the compiler cannot foresee, made of all other loads."""
    reads = [x for x in stage.reads if x.extent >= Extent.BLOCK]
    writes = [x for x in stage.writes if x.extent >= Extent.BLOCK]
    only_read = [x for x in reads if x not in writes]
    zero = load(SCRATCH, _ZERO).cast(I32)
    addend = functools.reduce(_masked, map(_bits, only_read), zero)
    stores = []
    for buffer in writes:
        # A state that is written and never read gets zeros, which the next step will not see.
        bits = (addend if buffer.extent == Extent.ELEMENT else zero).cast(_bits(buffer).dtype)
        bits = _bits(buffer) + bits if buffer in reads else bits
        stores.append(Store(buffer, bits.bitcast(F32) if buffer.loaded_dtype == F32 else bits))
    sink = Store(SCRATCH, addend.cast(I32).cast(F64), _SINK, fold="sum")
    return Stage(True, tuple(stores) or (sink,))


def _masked(zero: Node, bits: Node) -> Node:
    return zero.cast(bits.dtype) & bits


def _bits(buffer: Buffer) -> Node:
    return load(buffer).bits() if buffer.loaded_dtype == F32 else load(buffer)

"""The least time in which a step could move its bytes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusestep.backends.launcher import Launcher, Matrix
from fusestep.compiler.program import SCRATCH, Program, Stage, Store, Walk
from fusestep.language.graph import F32, F64, I32, Buffer, Extent, Fact, Node, load
from fusestep.optim.optimizer import Optimizer
from fusestep.runtime.atomic import run_atomically
from fusestep.runtime.plan import Bucket, Plan

_ZERO, _SINK = range(2)  # slots of the scratch memory, which starts as zeros


class Roof(NamedTuple):
    run: Callable[[], object]
    factor: float = 1.0  # from the time of `run` to the time of the step's bytes


def bytes_moved(optimizer: Optimizer) -> float:
    return sum(
        bucket.program.bytes_per_element * sum(x.facts[Fact.NUMEL] for x in bucket.tasks)
        for bucket in last_plan(optimizer).buckets
    )


def copy(size: int, moved: float, device: torch.device) -> Roof:
    """A GPU's roof: the bandwidth of copying `size` bytes."""
    source = torch.ones(max(size // 4, 1), dtype=F32, device=device)
    target = torch.zeros_like(source)
    return Roof(functools.partial(target.copy_, source), moved / (2 * source.nbytes))


def loop(optimizer: Optimizer) -> Roof:
    """The CPU's roof: the last step's loads and stores, with one addition and no checks."""
    buckets = last_plan(optimizer).buckets
    launches = [launch for bucket in buckets for launch in _launches(bucket, optimizer)]

    def run() -> None:
        for launcher, index, _ in launches:
            launcher.run(index)

    return Roof(run)


def launches_alone(optimizer: Optimizer) -> Callable[[], None]:
    """The last step's kernels again, with no check. Its tensors must stay where they are."""
    runner = optimizer._engine.last_runner
    assert runner, "it has not stepped yet"
    return functools.partial(run_atomically, runner.calls())


def last_plan(optimizer: Optimizer) -> Plan:
    assert optimizer._engine.plan, "it has not stepped yet"
    return optimizer._engine.plan


def _launches(bucket: Bucket, optimizer: Optimizer) -> Iterator[tuple[Launcher, int, object]]:
    """A launcher holds only addresses, so each comes with the tensors that must outlive it."""
    members, (weight, *states, grad) = optimizer._members(), bucket.key.operands
    params = [members.params[x] for x in bucket.ordinals if members.params[x].grad is not None]
    grads: list[Any] = [param.grad for param in params]
    columns = {weight: params, grad: grads}
    columns |= {x: [optimizer.state[p][x.name] for p in params] for x in states}
    passes = [stage for stage in bucket.program.stages if stage.bytes_per_element]
    program = Program(tuple(map(_bare_pass, passes)), Walk.FLAT, scratch_slots=2)
    for index, stage in enumerate(passes):
        shapes = [Matrix(1, grad.numel() // (2 if _reads_pairs(stage) else 1)) for grad in grads]
        launcher = bucket.key.launcher_class(program, bucket.key.device, shapes)
        for buffer, tensors in columns.items():
            launcher.attach(buffer, tensors)
            launcher.attach(_as_pairs(buffer), tensors)
        yield launcher, index, columns


def _reads_pairs(stage: Stage) -> bool:
    """To sum 16-bit numbers one by one takes longer than to read them."""
    return not _large(stage.writes) and all(x.dtype.itemsize == 2 for x in _large(stage.reads))


def _as_pairs(buffer: Buffer) -> Buffer:
    return buffer._replace(dtype=F32)


def _large(buffers: list[Buffer]) -> list[Buffer]:
    return [buffer for buffer in buffers if buffer.extent >= Extent.BLOCK]


def _bare_pass(stage: Stage) -> Stage:
    """Adds to what is stored a zero that the compiler cannot foresee, made of all other loads."""
    reads, writes = _large(stage.reads), _large(stage.writes)
    reads = list(map(_as_pairs, reads)) if _reads_pairs(stage) else reads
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
    return Stage(Extent.ELEMENT, tuple(stores) or (sink,))


def _masked(zero: Node, bits: Node) -> Node:
    return zero.cast(bits.dtype) & bits


def _bits(buffer: Buffer) -> Node:
    return load(buffer).bits() if buffer.loaded_dtype == F32 else load(buffer)

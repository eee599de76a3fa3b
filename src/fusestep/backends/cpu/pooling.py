"""Sums the bags of many tables in one launch, each into its columns of one matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value, mangled, vector
from fusestep.backends.cpu.shares import Shares, claimed_chunks
from fusestep.backends.cpu.values import TYPES
from fusestep.host import pool
from fusestep.language.graph import F32, F64

_BAGS_IN_A_CHUNK = 512
_WORTH_A_THREAD = 1 << 15  # elements
_REGISTERS = 8  # that hold sums
_AHEAD = 16  # ids, whose rows are asked for before they are needed
_CACHE_LINE = 64
_MOST_AHEAD = 8 * _CACHE_LINE  # of one row


class _Job(IntEnum):
    SHARES = 0
    TABLES = 1
    IDS = 2
    STARTS = 3
    SCALES = 4
    OUTPUT = 5
    BATCH = 6
    COLUMNS = 7
    CHUNKS = 8  # of each table
    HAS_STRAYS = 9  # the kernel's answer


class _Table(IntEnum):
    ADDRESS = 0
    ROWS = 1
    WIDTH = 2
    PADDING = 3  # or -1
    IS_MEAN = 4
    COLUMN = 5  # its first in the output


def can_pool(dtype: torch.dtype) -> bool:
    is_half = dtype == torch.float16 and jit.host().converts_half
    return is_half or dtype in (F32, F64, torch.bfloat16)


def pool_bags(
    tables: Sequence[tuple[Tensor, int, bool]],
    ids: Tensor,
    starts: Tensor,
    scales: Tensor | None,
    output: Tensor,
) -> bool:
    """Each table comes with its padding row and whether it takes means. False for a stray id.

    All tensors are contiguous, ids and starts int64, and the others of one dtype. The bags come
    table by table, and `starts` rise from zero to the number of ids.
    """
    words = np.array([(x.data_ptr(), *x.shape, *its, 0) for x, *its in tables], np.int64)
    widths, (batch, columns) = words[:, _Table.WIDTH], output.shape
    words[:, _Table.COLUMN] = widths.cumsum() - widths
    chunks = -(-batch // _BAGS_IN_A_CHUNK)
    work = (len(ids) // len(tables) + batch) * columns
    threads = pool.threads_for(min(work // _WORTH_A_THREAD, chunks * len(tables)))
    shares = Shares(np.repeat(widths + 16.0, max(chunks, 1)) if chunks else np.zeros(0), threads)
    addresses = (0 if x is None else x.data_ptr() for x in (ids, starts, scales, output))
    job = np.array([shares.address, words.ctypes.data, *addresses, batch, columns, chunks, 0])
    _kernel(output.dtype, scales is not None, jit.host()).call(job.ctypes.data, threads)()
    return not job[_Job.HAS_STRAYS]


@functools.cache
def _kernel(dtype: torch.dtype, has_scales: bool, target: jit.Target) -> jit.Kernel:
    return jit.kernel(source(dtype, has_scales, target), target)


def source(dtype: torch.dtype, has_scales: bool, target: jit.Target) -> str:
    f = Function()
    job = {x: f.read(f.job, x, "ptr" if x < _Job.BATCH else "i64") for x in _Job}
    with claimed_chunks(f, job[_Job.SHARES]) as chunk:
        table, part = (f.binary(op, chunk, job[_Job.CHUNKS]) for op in ("udiv", "urem"))
        first = f.mul(part, _BAGS_IN_A_CHUNK)
        bags = _Bags(f, job, table, dtype, has_scales, target)
        with f.loop(first, f.least(f.add(first, _BAGS_IN_A_CHUNK), job[_Job.BATCH])) as sample:
            bags.write(sample)
    return str(f)


class _Bags:
    """Those of one table. Each is summed in order, a block of columns at a time, in registers."""

    def __init__(
        self,
        f: Function,
        job: dict[_Job, Value],
        table: Value,
        dtype: torch.dtype,
        has_scales: bool,
        target: jit.Target,
    ) -> None:
        self.f, self.job, self.dtype, self.has_scales = f, job, dtype, has_scales
        self.wide = "double" if dtype == F64 else "float"
        self.most_lanes = _REGISTERS * target.lanes // (1 + (dtype == F64))
        words = f.at(job[_Job.TABLES], "i64", f.mul(table, len(_Table)))
        self.table = {x: f.read(words, x, "i64" if x else "ptr") for x in _Table}
        self.starts = f.at(job[_Job.STARTS], "i64", f.mul(table, job[_Job.BATCH]))
        self.last = f.add(f.read(self.starts, job[_Job.BATCH]), -1)

    def write(self, sample: Value) -> None:
        f, width = self.f, self.table[_Table.WIDTH]
        self.span = f.read(self.starts, sample), f.read(self.starts, f.add(sample, 1))
        place = f.add(f.mul(sample, self.job[_Job.COLUMNS]), self.table[_Table.COLUMN])
        output, size = self._at(self.job[_Job.OUTPUT], place), self._counted()
        self._prefetch(self._at(output, f.mul(self.job[_Job.COLUMNS], 4)))
        whole = f.binary("and", width, -self.most_lanes)
        with f.loop(0, whole, self.most_lanes) as column:
            self._sum(output, column, self.most_lanes, size)
        with f.when(f.less(whole, width)):
            for lanes in (self.most_lanes >> i for i in range(1, self.most_lanes.bit_length())):
                with f.when(f.binary("icmp ne", f.binary("and", width, lanes), 0)):
                    self._sum(output, f.binary("and", width, -2 * lanes), lanes, size)

    def _counted(self) -> Value:
        """The bag's size without its padding. Notes a stray id, and asks for the rows to come."""
        f, size = self.f, self.f.variable("i64")
        f.store(0, size)
        with f.loop(*self.span) as i:
            self._prefetch(self._row(self._id(f.least(f.add(i, _AHEAD), self.last))))
            id = self._id(i)
            with f.when(f.binary("icmp uge", id, self.table[_Table.ROWS])):
                f.store(1, f.at(f.job, "i64", _Job.HAS_STRAYS))
            f.store(f.add(f.load("i64", size), f.convert("zext", self._counts(id), "i64")), size)
        return f.load("i64", size)

    def _sum(self, output: Value, column: Value, lanes: int, size: Value) -> None:
        f, type = self.f, vector(self.wide, lanes)
        sum = f.variable(type)

        def change(how: Callable[[Value], Value]) -> None:
            f.store(how(f.load(type, sum)), sum)

        f.store(Value(type, "zeroinitializer"), sum)
        with f.loop(*self.span) as i, f.when(self._counts(id := self._id(i))):
            row = self._loaded(self._at(self._row(id), column), lanes)
            if self.has_scales:
                scale = f.pick([0] * lanes, self._loaded(self._at(self.job[_Job.SCALES], i), 1))
                change(lambda x: f.call(type, f"llvm.fmuladd.{mangled(type)}", row, scale, x))
            else:
                change(lambda x: f.binary("fadd", x, row))
        with f.when(f.less(1, f.mul(size, self.table[_Table.IS_MEAN]))):
            divisor = f.splat(f.convert("sitofp", size, self.wide), lanes)
            change(lambda x: f.binary("fdiv", x, divisor))
        f.store(self._rounded(f.load(type, sum)), self._at(output, column))

    def _id(self, i: Value) -> Value:
        return self.f.read(self.job[_Job.IDS], i)

    def _counts(self, id: Value) -> Value:
        is_padding = self.f.binary("icmp eq", id, self.table[_Table.PADDING])
        return self.f.binary("icmp ugt", self.f.less(id, self.table[_Table.ROWS]), is_padding)

    def _row(self, id: Value) -> Value:
        return self._at(self.table[_Table.ADDRESS], self.f.mul(id, self.table[_Table.WIDTH]))

    def _at(self, base: Value, offset: Value) -> Value:
        return self.f.at(base, TYPES[self.dtype], offset)

    def _prefetch(self, row: Value) -> None:
        f = self.f
        size = f.least(f.mul(self.table[_Table.WIDTH], self.dtype.itemsize), _MOST_AHEAD)
        with f.loop(0, size, _CACHE_LINE) as byte:
            f.prefetch(f.at(row, "i8", byte))

    def _loaded(self, address: Value, lanes: int) -> Value:
        f, value = self.f, self.f.load(vector(TYPES[self.dtype], lanes), address)
        if self.dtype == torch.bfloat16:
            return f.reinterpret(
                f.binary("shl", f.convert("zext", value, "i32"), 16), "float", lanes
            )
        return f.convert("fpext", value, "float") if self.dtype == torch.float16 else value

    def _rounded(self, sum: Value) -> Value:
        f = self.f
        if self.dtype != torch.bfloat16:
            return f.convert("fptrunc", sum, "half") if self.dtype == torch.float16 else sum
        # A NaN that comes from bfloat16, or from the processor, has no low bits to carry.
        bits = f.reinterpret(sum, "i32", sum.lanes)
        nudge = f.add(f.binary("and", f.binary("lshr", bits, 16), 1), 0x7FFF)
        return f.convert("trunc", f.binary("lshr", f.add(bits, nudge), 16), "i16")

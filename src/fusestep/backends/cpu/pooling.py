"""Sums the bags of many tables in one launch, each into its columns of one matrix."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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
_AHEAD = 24  # ids, whose rows are asked for before they are needed
_BAGS_AHEAD = 4  # likewise, for their place in the output
_CACHE_LINE = 64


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
    shares = Shares(np.repeat(widths + 16.0, chunks), threads)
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
        output = self._at(self.job[_Job.OUTPUT], place)
        whole = f.binary("and", width, -self.most_lanes)
        with f.loop(0, whole, self.most_lanes) as column:
            self._block(output, column, self.most_lanes)
        for lanes in (self.most_lanes >> i for i in range(1, self.most_lanes.bit_length())):
            with f.when(f.binary("icmp ne", f.binary("and", width, lanes), 0)):
                self._block(output, f.binary("and", width, -2 * lanes), lanes)

    def _block(self, output: Value, column: Value, lanes: int) -> None:
        f, table, type = self.f, self.table, vector(self.wide, lanes)
        sum, size = f.variable(type), f.variable("i64")
        first, output = self._at(table[_Table.ADDRESS], column), self._at(output, column)

        def row_of(id: Value) -> Value:
            return self._at(first, f.mul(id, table[_Table.WIDTH]))

        f.store(Value(type, "zeroinitializer"), sum)
        f.store(0, size)
        self._prefetch(self._at(output, f.mul(self.job[_Job.COLUMNS], _BAGS_AHEAD)), lanes)
        with f.loop(*self.span) as i:
            id, coming = (
                f.read(self.job[_Job.IDS], x) for x in (i, f.least(f.add(i, _AHEAD), self.last))
            )
            self._prefetch(row_of(coming), lanes)
            with f.when(f.binary("icmp uge", id, table[_Table.ROWS])):
                f.store(1, f.at(f.job, "i64", _Job.HAS_STRAYS))
                f.return_if(Value("i1", "1"))
            with f.when(f.binary("icmp ne", id, table[_Table.PADDING])):
                f.store(self._added(f.load(type, sum), self._loaded(row_of(id), lanes), i), sum)
                f.store(f.add(f.load("i64", size), 1), size)
        with f.when(f.less(1, f.mul(f.load("i64", size), table[_Table.IS_MEAN]))):
            divisor = f.splat(f.convert("sitofp", f.load("i64", size), self.wide), lanes)
            f.store(f.binary("fdiv", f.load(type, sum), divisor), sum)
        f.store(self._rounded(f.load(type, sum)), output)

    def _added(self, sum: Value, row: Value, i: Value) -> Value:
        f = self.f
        if not self.has_scales:
            return f.binary("fadd", sum, row)
        scale = f.pick([0] * row.lanes, self._loaded(self._at(self.job[_Job.SCALES], i), 1))
        return f.call(sum.type, f"llvm.fmuladd.{mangled(sum.type)}", row, scale, sum)

    def _at(self, base: Value, offset: Value) -> Value:
        return self.f.at(base, TYPES[self.dtype], offset)

    def _prefetch(self, start: Value, lanes: int) -> None:
        for byte in range(0, lanes * self.dtype.itemsize, _CACHE_LINE):
            self.f.prefetch(self.f.at(start, "i8", byte), level=2)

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

"""Adds up the entries of one row of a sparse gradient, in a few rows that each thread has."""

from __future__ import annotations

from enum import IntEnum

import torch

from fusestep.backends.cpu.ir import Function, Value, vector
from fusestep.backends.cpu.jit import Target
from fusestep.backends.cpu.kernels import Job
from fusestep.backends.cpu.values import TYPES
from fusestep.backends.table import FAN_IN
from fusestep.language.graph import F32, F64


class Room(IntEnum):
    """The words that say where threads keep the sums of a row."""

    TAKEN = 0  # by so many threads
    THREADS = 1
    ROW_BYTES = 2
    LEVELS = 3  # rows for each thread, after a row of zeros and one of negative zeros
    ADDRESS = 4


class Sums:
    """Each level sums an aligned span of positions, and hands that on to the level above.

    So the rounding error of a long run grows with its logarithm.
    """

    def __init__(self, f: Function, values: torch.dtype, target: Target) -> None:
        """Claims a thread's room. One that finds none leaves its chunks to the others."""
        self.f, self._values, self.dtype = f, values, F64 if values == F64 else F32
        self._lanes = target.lanes * F32.itemsize // self.dtype.itemsize
        room = f.read(f.job, Job.ROOM, "ptr")
        thread = f.emit("i64", f"atomicrmw add {room}, i64 1 monotonic")
        f.return_if(f.binary("icmp uge", thread, f.read(room, Room.THREADS)))
        self.zeros, self._stride = f.read(room, Room.ADDRESS, "ptr"), f.read(room, Room.ROW_BYTES)
        self._nothing = f.at(self.zeros, "i8", self._stride)  # adding to it changes no bit
        own = f.add(f.mul(thread, f.read(room, Room.LEVELS)), 2)
        self._lowest = f.at(self.zeros, "i8", f.mul(own, self._stride))
        self._so_far = f.variable("ptr")

    def begin(self) -> None:
        self.f.store(self._nothing, self._so_far)

    def add(self, values: Value, weight: Value, width: Value) -> None:
        """Takes one of the entries that a run has within a span."""
        f = self.f
        self._add(self._lowest, f.load("ptr", self._so_far), values, width, self._values, weight)
        f.store(self._lowest, self._so_far)

    def hand_on(self, first: Value, position: Value, has_more: Value, width: Value) -> Value:
        """After the last of those, at `position`. At the run's end, returns where its sum is."""
        f = self.f
        span, level = f.variable("i64"), f.variable("ptr")

        def start_in(span: Value) -> Value:
            aligned = f.binary("and", position, f.binary("sub", 0, span))
            return f.select(f.less(aligned, first), first, aligned)

        def so_far(sum: Value, span: Value, term_start: Value) -> Value:
            return f.select(f.binary("icmp eq", start_in(span), term_start), self._nothing, sum)

        def hands_on() -> Value:
            size = f.load("i64", span)
            ends = f.binary("icmp eq", f.binary("and", f.add(position, 1), f.add(size, -1)), 0)
            return f.select(has_more, ends, f.less(first, start_in(size)))

        f.store(self._lowest, level)
        f.store(FAN_IN, span)
        with f.as_long_as(hands_on):
            below, size = f.load("ptr", level), f.load("i64", span)
            above, wider = f.at(below, "i8", self._stride), f.mul(size, FAN_IN)
            self._add(above, so_far(above, wider, start_in(size)), below, width, self.dtype)
            f.store(above, level)
            f.store(wider, span)
        return f.load("ptr", level)

    def _add(
        self,
        sum: Value,
        so_far: Value,
        term: Value,
        width: Value,
        dtype: torch.dtype,
        weight: Value | None = None,
    ) -> None:
        """Only the term may end within a vector."""
        f, lanes, element = self.f, self._lanes, TYPES[self.dtype]
        type = vector(TYPES[dtype], lanes)
        whole, factor = f.binary("and", width, -lanes), weight and f.splat(weight, lanes)

        def add(column: Value, value: Value) -> None:
            if dtype == torch.bfloat16:
                bits = f.binary("shl", f.convert("zext", value, "i32"), 16)
                value = f.reinterpret(bits, element, lanes)
            elif dtype == torch.float16:
                value = f.convert("fpext", value, element)
            value = f.binary("fmul", value, factor) if factor else value
            before = f.load(value.type, f.at(so_far, element, column))
            f.store(f.binary("fadd", before, value), f.at(sum, element, column))

        with f.loop(0, whole, lanes) as column:
            add(column, f.load(type, f.at(term, TYPES[dtype], column)))
        with f.when(f.less(whole, width)):
            mask = f.first_lanes(f.binary("sub", width, whole), lanes)
            add(whole, f.masked_load(type, f.at(term, TYPES[dtype], whole), mask))

"""Sorts the entries of many sparse gradients by id, in one launch with a chunk for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value
from fusestep.backends.cpu.masks import Listing, listing_of
from fusestep.backends.cpu.shares import Shares, claimed_chunks
from fusestep.backends.launcher import SparseEntries
from fusestep.backends.table import Sorted
from fusestep.backends.tiling import Sizes, offsets_for
from fusestep.host import pool
from fusestep.host.recycling import Recycler

_MOST_DIGIT_BITS = 11  # whose counters stay in the nearest cache
_WORTH_A_THREAD = 1 << 13  # entries
_TOGETHER = 4  # keys
_CPU = torch.device("cpu")


class _Job(IntEnum):
    SHARES = 0
    TASKS = 1
    SPARE = 2  # room for one tensor's keys, which each thread moves on as it takes its own
    SPARE_BYTES = 3


class _Word(IntEnum):
    """Of a tensor's task. A key is an id, with the entry's number in the bits below it."""

    LENGTH = 0  # of the entries; the kernel takes off those whose ids are not rows
    ROWS = 1
    NUMBER_BITS = 2
    DIGIT_BITS = 3
    DIGITS = 4
    IDS = 5
    KEYS = 6


def sort(gradients: Sequence[SparseEntries], rows: Sizes, recycler: Recycler) -> Sorted:
    """Equal ids keep their order, so the result depends on nothing but the entries."""
    tasks = np.array(list(map(_task, gradients, rows.tolist())))
    lengths = tasks[:, _Word.LENGTH]
    # One word more, which a pass may read but does not use.
    offsets, size = offsets_for(lengths + 1)
    threads = pool.threads_for(min(-(-int(lengths.sum()) // _WORTH_A_THREAD), len(tasks)))
    longest = int(lengths.max())
    memory = recycler.empty([size + threads * longest], torch.int64, _CPU)
    tasks[:, _Word.KEYS] = memory.data_ptr() + memory.itemsize * offsets
    if longest:
        shares, spare = Shares(lengths + 1.0, threads), memory.data_ptr() + memory.itemsize * size
        job = np.array([shares.address, tasks.ctypes.data, spare, longest * memory.itemsize])
        _kernel(jit.host()).call(job.ctypes.data, threads)()

    # A mask is in order already, and its rows are their own numbers. Many tensors may share one.
    listings, bitmaps = dict[int, Listing](), np.zeros_like(lengths)
    for i, mask in ((i, x.ids) for i, x in enumerate(gradients) if x.is_mask):
        if id(mask) not in listings:
            listings[id(mask)] = listing_of(mask)
        _, bitmaps[i], lengths[i], tasks[i, _Word.KEYS] = listings[id(mask)]
    given = [[0 if x is None else x.data_ptr() for x in (y.places, y.weights)] for y in gradients]
    places, weights = np.array(given, np.int64).T
    keys, bits = tasks[:, _Word.KEYS], tasks[:, _Word.NUMBER_BITS]
    return Sorted(lengths, keys, places, weights, (memory, listings), bits, bitmaps)


def _task(entries: SparseEntries, rows: int) -> list[int]:
    length = 0 if entries.is_mask else entries.ids.numel()
    id_bits, number_bits = max(rows - 1, 0).bit_length(), length.bit_length()
    if id_bits + number_bits > 64:
        raise ValueError(f"{length} ids are too many to sort for a table of {rows} rows")
    digits = -(-id_bits // _MOST_DIGIT_BITS)
    digit_bits = -(-id_bits // max(digits, 1))
    return [length, rows, number_bits, digit_bits, digits, entries.ids.data_ptr(), 0]


@functools.cache
def _kernel(target: jit.Target) -> jit.Kernel:
    f = Function()
    claim = f"atomicrmw add {f.at(f.job, 'i64', _Job.SPARE)}, {f.read(f.job, _Job.SPARE_BYTES)}"
    spare = f.convert("inttoptr", f.emit("i64", f"{claim} monotonic"), "ptr")
    with claimed_chunks(f, f.read(f.job, _Job.SHARES, "ptr")) as chunk:
        task = f.at(f.read(f.job, _Job.TASKS, "ptr"), "i64", f.mul(chunk, len(_Word)))
        _Sort(f, task).write(spare)
    return jit.kernel(str(f), target)


class _Sort:
    """A radix sort from the lowest digit. Each pass over the keys counts the next one's digits."""

    def __init__(self, f: Function, task: Value) -> None:
        self.f, self.task = f, task
        self.words = {x: f.read(task, x, "ptr" if x >= _Word.IDS else "i64") for x in _Word}
        histogram = f"[{1 << _MOST_DIGIT_BITS} x i64]"
        self.counts, self.starts = f.variable(histogram), f.variable(histogram)
        self.radix = f.binary("shl", 1, self.words[_Word.DIGIT_BITS])

    def write(self, spare: Value) -> None:
        f, words = self.f, self.words

        def ends(place: Value | int) -> tuple[Value, Value]:
            """Of a pass: they take turns, so that the last one writes the keys."""
            is_odd = f.convert("trunc", f.binary("sub", words[_Word.DIGITS], place), "i1")
            keys = words[_Word.KEYS]
            return f.select(is_odd, spare, keys), f.select(is_odd, keys, spare)

        with f.loop(0, self.radix) as digit:
            f.store(0, f.at(self.counts, "i64", digit))
        packed, other = ends(0)
        length, is_in_order = self._pack(packed, other)
        with f.when(f.binary("and", is_in_order, f.binary("icmp eq", packed, spare))):
            size = f.mul(length, torch.int64.itemsize)
            f.call("void", "llvm.memcpy.p0.p0.i64", other, packed, size, Value("i1", "0"))
        f.store(length, f.at(self.task, "i64", _Word.LENGTH))
        with f.loop(0, f.select(is_in_order, 0, words[_Word.DIGITS])) as place:
            source, target = ends(place)
            shift = f.mul(place, words[_Word.DIGIT_BITS])
            self._start_each_digit()
            is_last = f.binary("icmp eq", f.add(place, 1), words[_Word.DIGITS])
            with f.when(is_last):  # counting zeros, each key would wait for the one before
                self._by_digit(source, target, length, shift, counts_next=False)
            with f.when(f.binary("xor", is_last, 1)):
                self._by_digit(source, target, length, shift, counts_next=True)

    def _pack(self, packed: Value, other: Value) -> tuple[Value, Value]:
        """Returns the number of keys, and whether they are in order as they are."""
        f, words = self.f, self.words
        kept, last, descents = (f.variable("i64") for _ in range(3))
        for variable in (kept, last, descents):
            f.store(0, variable)
        with f.loop(0, words[_Word.LENGTH]) as number:
            id, position = f.read(words[_Word.IDS], number), f.load("i64", kept)
            with f.when(f.less(id, words[_Word.ROWS])):
                key = f.binary("or", f.binary("shl", id, words[_Word.NUMBER_BITS]), number)
                f.store(key, f.at(packed, "i64", position))
                f.prefetch(f.at(other, "i64", position))  # to be written at random
                f.store(f.add(position, 1), kept)
                self._count(self.counts, id)
                descends = f.convert("zext", f.less(id, f.load("i64", last)), "i64")
                f.store(f.add(f.load("i64", descents), descends), descents)
                f.store(id, last)
        return f.load("i64", kept), f.binary("icmp eq", f.load("i64", descents), 0)

    def _count(self, counters: Value, digits: Value) -> Value:
        """Counts the lowest of the digits. Returns its counter as it was."""
        f = self.f
        counter = f.at(counters, "i64", f.binary("and", digits, f.add(self.radix, -1)))
        before = f.load("i64", counter)
        f.store(f.add(before, 1), counter)
        return before

    def _start_each_digit(self) -> None:
        f, total = self.f, self.f.variable("i64")
        f.store(0, total)
        with f.loop(0, self.radix) as digit:
            start = f.load("i64", total)
            f.store(start, f.at(self.starts, "i64", digit))
            f.store(f.add(start, f.read(self.counts, digit)), total)
            f.store(0, f.at(self.counts, "i64", digit))

    def _by_digit(
        self, source: Value, target: Value, length: Value, shift: Value, counts_next: bool
    ) -> None:
        f, shift = self.f, self.f.add(shift, self.words[_Word.NUMBER_BITS])

        def move(first: Value, count: int) -> None:
            """The counters go first, so that none waits behind a store whose place is unknown."""
            keys = [f.read(source, f.add(first, i)) for i in range(count)]
            digits = [f.binary("lshr", key, shift) for key in keys]
            places = [self._count(self.starts, its) for its in digits]
            for its in digits if counts_next else ():
                self._count(self.counts, f.binary("lshr", its, self.words[_Word.DIGIT_BITS]))
            for key, place in zip(keys, places, strict=True):
                f.store(key, f.at(target, "i64", place))

        whole = f.binary("and", length, -_TOGETHER)
        with f.loop(0, whole, _TOGETHER) as i:
            move(i, _TOGETHER)
        with f.loop(whole, length) as i:
            move(i, 1)

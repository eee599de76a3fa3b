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
from fusestep.backends.launcher import Entries
from fusestep.backends.table import Sorted
from fusestep.backends.tiling import Sizes, offsets_for
from fusestep.host import pool

_MOST_DIGIT_BITS = 11  # whose counters stay in the nearest cache
_WORTH_A_THREAD = 1 << 13  # entries


class _Word(IntEnum):
    """Of a tensor's task. A key is an id, with the entry's number in the bits below it."""

    LENGTH = 0  # of the entries; the kernel takes off those whose ids are not rows
    ROWS = 1
    NUMBER_BITS = 2
    DIGIT_BITS = 3
    DIGITS = 4
    IDS = 5
    KEYS = 6  # the kernel leaves here whichever of these two has the sorted ones
    SPARE = 7


def sort(gradients: Sequence[Entries], rows: Sizes) -> Sorted:
    """Equal ids keep their order, so the result depends on nothing but the entries."""
    tasks = np.array(list(map(_task, gradients, rows.tolist())))
    lengths = tasks[:, _Word.LENGTH]
    # One word more, which a pass may read but does not use.
    offsets, size = offsets_for(np.repeat(lengths + 1, 2))
    memory = torch.empty(size, dtype=torch.int64, device="cpu")
    tasks[:, _Word.KEYS :] = (memory.data_ptr() + memory.itemsize * offsets).reshape(-1, 2)
    if threads := -(-int(lengths.sum()) // _WORTH_A_THREAD):
        threads = min(threads, len(tasks))
        shares = Shares(lengths + 1.0, pool.threads_for(threads))
        job = np.array([shares.address, tasks.ctypes.data], np.int64)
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


def _task(entries: Entries, rows: int) -> list[int]:
    length = 0 if entries.is_mask else entries.ids.numel()
    id_bits, number_bits = max(rows - 1, 0).bit_length(), length.bit_length()
    if id_bits + number_bits > 64:
        raise ValueError(f"{length} ids are too many to sort for a table of {rows} rows")
    digits = -(-id_bits // _MOST_DIGIT_BITS)
    digit_bits = -(-id_bits // max(digits, 1))
    return [length, rows, number_bits, digit_bits, digits, entries.ids.data_ptr(), 0, 0]


@functools.cache
def _kernel(target: jit.Target) -> jit.Kernel:
    f = Function()
    with claimed_chunks(f, f.read(f.job, 0, "ptr")) as chunk:
        _Sort(f, f.at(f.read(f.job, 1, "ptr"), "i64", f.mul(chunk, len(_Word)))).write()
    return jit.kernel(str(f), target)


class _Sort:
    """A radix sort from the lowest digit. Each pass over the keys counts the next one's digits."""

    def __init__(self, f: Function, task: Value) -> None:
        self.f, self.task = f, task
        self.words = {x: f.read(task, x, "ptr" if x >= _Word.IDS else "i64") for x in _Word}
        histogram = f"[{1 << _MOST_DIGIT_BITS} x i64]"
        self.counts, self.starts = f.variable(histogram), f.variable(histogram)
        self.radix = f.binary("shl", 1, self.words[_Word.DIGIT_BITS])

    def write(self) -> None:
        f, words = self.f, self.words
        keys, spare = (f.at(self.task, "i64", x) for x in (_Word.KEYS, _Word.SPARE))
        with f.loop(0, self.radix) as digit:
            f.store(0, f.at(self.counts, "i64", digit))
        length, is_in_order = self._pack()
        f.store(length, f.at(self.task, "i64", _Word.LENGTH))
        with f.loop(0, f.select(is_in_order, 0, words[_Word.DIGITS])) as place:
            source, target = f.load("ptr", keys), f.load("ptr", spare)
            shift = f.mul(place, words[_Word.DIGIT_BITS])
            self._start_each_digit()
            is_last = f.binary("icmp eq", f.add(place, 1), words[_Word.DIGITS])
            with f.when(is_last):  # counting zeros, each key would wait for the one before
                self._by_digit(source, target, length, shift, counts_next=False)
            with f.when(f.binary("xor", is_last, 1)):
                self._by_digit(source, target, length, shift, counts_next=True)
            f.store(target, keys)
            f.store(source, spare)

    def _pack(self) -> tuple[Value, Value]:
        """Returns the number of keys, and whether they are in order as they are."""
        f, words = self.f, self.words
        kept, last, descents = (f.variable("i64") for _ in range(3))
        for variable in (kept, last, descents):
            f.store(0, variable)
        with f.loop(0, words[_Word.LENGTH]) as number:
            id, position = f.read(words[_Word.IDS], number), f.load("i64", kept)
            with f.when(f.less(id, words[_Word.ROWS])):
                key = f.binary("or", f.binary("shl", id, words[_Word.NUMBER_BITS]), number)
                f.store(key, f.at(words[_Word.KEYS], "i64", position))
                f.prefetch(f.at(words[_Word.SPARE], "i64", position))  # to be written at random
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
        with f.loop(0, length) as i:
            key = f.read(source, i)
            digits = f.binary("lshr", key, shift)
            f.store(key, f.at(target, "i64", self._count(self.starts, digits)))
            if counts_next:
                self._count(self.counts, f.binary("lshr", digits, self.words[_Word.DIGIT_BITS]))

"""Sorts the entries of many sparse gradients by id, in one launch with a chunk for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.cpu import jit
from fusestep.backends.cpu.ir import Function, Value
from fusestep.backends.cpu.shares import Shares, claimed_chunks
from fusestep.backends.launcher import Entries
from fusestep.backends.table import Sorted
from fusestep.backends.tiling import Sizes, offsets_for

_MOST_DIGIT_BITS = 11  # whose counters stay in the nearest cache
_WORTH_A_THREAD = 1 << 13  # entries
_WORD = 8  # bytes


class _Word(IntEnum):
    """Of a tensor's task. A key is an id, with the entry's number in the bits below it."""

    LENGTH = 0  # of the entries; the kernel takes off those whose ids are not rows
    ROWS = 1
    NUMBER_BITS = 2
    DIGIT_BITS = 3
    DIGITS = 4
    IDS = 5
    PLACES = 6
    WEIGHTS = 7
    SORTED_IDS = 8
    SORTED_PLACES = 9
    SORTED_WEIGHTS = 10


def sort(gradients: Sequence[Entries], rows: Sizes) -> Sorted:
    """Equal ids keep their order, so the result depends on nothing but the entries."""
    tasks = np.array([_task(*pair) for pair in zip(gradients, rows.tolist(), strict=True)])
    lengths, has_weights = tasks[:, _Word.LENGTH], tasks[:, _Word.WEIGHTS] != 0
    # One word more, since a pass reads a tensor's first entry even if there is none.
    sizes = np.concatenate([lengths + 1, lengths + 1, lengths * has_weights])
    offsets, size = offsets_for(sizes)
    memory = torch.empty(size, dtype=torch.int64, device="cpu")
    tasks[:, _Word.SORTED_IDS :] = (memory.data_ptr() + _WORD * offsets).reshape(3, -1).T
    tasks[:, _Word.SORTED_WEIGHTS] *= has_weights
    threads = min(int(lengths.sum()) // _WORTH_A_THREAD, len(tasks))
    shares = Shares(lengths + 1.0, jit.threads_for(threads))
    job = np.array([shares.address, tasks.ctypes.data], np.int64)
    _kernel(gradients[0].sum_dtype.itemsize, jit.host()).call(job.ctypes.data, threads)()

    # A mask is in order already, and names each row's own place. Many tensors may share one.
    named: dict[int, Tensor] = {}
    for task, mask in ((x, y.ids) for x, y in zip(tasks, gradients, strict=True) if y.is_mask):
        if id(mask) not in named:
            named[id(mask)] = torch.from_numpy(np.flatnonzero(mask.numpy()))
        if length := len(named[id(mask)]):
            task[_Word.LENGTH] = length
            task[_Word.SORTED_IDS] = task[_Word.SORTED_PLACES] = named[id(mask)].data_ptr()
    ids, places, weights = tasks[:, _Word.SORTED_IDS :].T
    return Sorted(lengths, ids, places, weights, (memory, named))


def _task(entries: Entries, rows: int) -> list[int]:
    length = 0 if entries.is_mask else entries.ids.numel()
    id_bits, number_bits = max(rows - 1, 0).bit_length(), length.bit_length()
    if id_bits + number_bits > 64:
        raise ValueError(f"{length} ids are too many to sort for a table of {rows} rows")
    digits = -(-id_bits // _MOST_DIGIT_BITS)
    given = (
        0 if x is None else x.data_ptr() for x in (entries.ids, entries.places, entries.weights)
    )
    return [length, rows, number_bits, -(-id_bits // max(digits, 1)), digits, *given, 0, 0, 0]


@functools.cache
def _kernel(weight_size: int, target: jit.Target) -> jit.Kernel:
    f = Function()
    with claimed_chunks(f, f.read(f.job, 0, "ptr")) as chunk:
        task = f.at(f.read(f.job, 1, "ptr"), "i64", f.mul(chunk, len(_Word)))
        _Sort(f, task).write(f"i{8 * weight_size}")
    return jit.kernel(str(f), target)


class _Sort:
    """A radix sort from the lowest digit. Keys go to and fro between the two sorted columns."""

    def __init__(self, f: Function, task: Value) -> None:
        self.f, self.task = f, task
        self.words = {x: f.read(task, x, "ptr" if x >= _Word.IDS else "i64") for x in _Word}
        self.counters = f.variable(f"[{1 << _MOST_DIGIT_BITS} x i64]")

    def write(self, weight: str) -> None:
        f, words = self.f, self.words
        length, is_in_order = self._pack()
        f.store(length, f.at(self.task, "i64", _Word.LENGTH))
        digits = f.select(is_in_order, 0, words[_Word.DIGITS])

        def keys_after(digits: Value) -> Value:
            is_odd = f.convert("trunc", digits, "i1")
            return f.select(is_odd, words[_Word.SORTED_PLACES], words[_Word.SORTED_IDS])

        with f.loop(0, digits) as digit:
            shift = f.add(words[_Word.NUMBER_BITS], f.mul(digit, words[_Word.DIGIT_BITS]))
            self._by_digit(keys_after(digit), keys_after(f.add(digit, 1)), length, shift)
        self._unpack(keys_after(digits), length, weight)

    def _pack(self) -> tuple[Value, Value]:
        """Returns the number of keys, and whether they are in order as they are."""
        f, words = self.f, self.words
        kept, last, descents = (f.variable("i64") for _ in range(3))
        for variable in (kept, last, descents):
            f.store(0, variable)
        with f.loop(0, words[_Word.LENGTH]) as number:
            id, position = f.read(words[_Word.IDS], number), f.load("i64", kept)
            key = f.binary("or", f.binary("shl", id, words[_Word.NUMBER_BITS]), number)
            f.store(key, f.at(words[_Word.SORTED_IDS], "i64", position))
            is_row, descends = f.less(id, words[_Word.ROWS]), f.less(id, f.load("i64", last))
            f.store(f.add(position, f.convert("zext", is_row, "i64")), kept)
            f.store(f.add(f.load("i64", descents), f.convert("zext", descends, "i64")), descents)
            f.store(id, last)
        return f.load("i64", kept), f.binary("icmp eq", f.load("i64", descents), 0)

    def _by_digit(self, keys: Value, target: Value, length: Value, shift: Value) -> None:
        f, total = self.f, self.f.variable("i64")
        values = f.binary("shl", 1, self.words[_Word.DIGIT_BITS])
        largest = f.add(values, -1)

        def count(key: Value) -> Value:
            digit = f.binary("and", f.binary("lshr", key, shift), largest)
            counter = f.at(self.counters, "i64", digit)
            before = f.load("i64", counter)
            f.store(f.add(before, 1), counter)
            return before

        with f.loop(0, values) as digit:
            f.store(0, f.at(self.counters, "i64", digit))
        with f.loop(0, length) as i:
            count(f.read(keys, i))
        f.store(0, total)
        with f.loop(0, values) as digit:
            start = f.load("i64", total)
            f.store(f.add(start, f.read(self.counters, digit)), total)
            f.store(start, f.at(self.counters, "i64", digit))
        with f.loop(0, length) as i:
            key = f.read(keys, i)
            f.store(key, f.at(target, "i64", count(key)))

    def _unpack(self, keys: Value, length: Value, weight: str) -> None:
        f, words = self.f, self.words
        numbers = f.add(f.binary("shl", 1, words[_Word.NUMBER_BITS]), -1)
        with f.loop(0, length) as i:
            key, place = f.read(keys, i), f.at(words[_Word.SORTED_PLACES], "i64", i)
            id, number = (
                f.binary("lshr", key, words[_Word.NUMBER_BITS]),
                f.binary("and", key, numbers),
            )
            f.store(id, f.at(words[_Word.SORTED_IDS], "i64", i))
            f.store(number, place)
            with f.when(f.is_set(words[_Word.PLACES])):
                f.store(f.read(words[_Word.PLACES], number), place)
            with f.when(f.is_set(words[_Word.WEIGHTS])):
                found = f.load(weight, f.at(words[_Word.WEIGHTS], weight, number))
                f.store(found, f.at(words[_Word.SORTED_WEIGHTS], weight, i))

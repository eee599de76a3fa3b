"""Works out the values of a batch of blocks together, with a lane for each block."""

from __future__ import annotations

from collections.abc import Mapping

from fusestep.backends.cpu.ir import Value, mangled, vector
from fusestep.backends.cpu.phases import Phase
from fusestep.backends.cpu.values import TYPES, Values
from fusestep.language.graph import BLOCK, Buffer, Extent, Node


class BlockBatch:
    """`rings` hold a value for each of its blocks or elements, from one phase to another."""

    def __init__(self, size: int, elements: Values, rings: Mapping[Node, Value]) -> None:
        self.size, self.f, self._elements, self._rings = size, elements.f, elements, rings

    def write(
        self, phase: Phase, places: Mapping[Buffer, Value], count: Value, lanes: Value
    ) -> None:
        """It has `count` blocks. A short block comes alone, and has so many `lanes`."""
        f, values = self.f, Values(self.f, self.size, wide=Extent.BLOCK)
        self._in_first, self._greatest = f.first_lanes(lanes, BLOCK), dict[Node, Value]()
        used = [*(arg for x in phase.nodes for arg in x.args), *(x.value for x in phase.stores)]
        for node in dict.fromkeys(x for x in used if x.extent < Extent.BLOCK):
            values[node] = self._elements[node]
        for node in (x for x in phase.takes if x.extent == Extent.BLOCK):
            values[node] = f.load(vector(TYPES[node.dtype], self.size), self._rings[node])
        for node in phase.nodes:
            if node.op == "load":
                values[node] = self._load(TYPES[node.dtype], places[node.attr[0]], count)
            elif node.op.startswith("block_"):
                values[node] = self._reduced(node)
            else:
                values[node] = values.compute(node)
            if node in self._rings:
                f.store(values[node], self._rings[node])
        for store in phase.stores:
            self._store(values.stored(store.buffer, store.value), places[store.buffer], count)

    def _load(self, type: str, address: Value, count: Value) -> Value:
        """Not through the stack, where a vector would wait for all earlier stores."""
        f, whole = self.f, vector(type, self.size)
        f.store(Value(whole, "zeroinitializer"), result := f.variable(whole))
        with f.when(f.binary("icmp eq", count, self.size)):
            f.store(f.load(whole, address), result)
        with f.loop(0, f.binary("and", count, self.size - 1)) as i:
            number = f.splat(f.load(type, f.at(address, type, i)), self.size)
            f.store(f.select(f.first_lanes(i, self.size), f.load(whole, result), number), result)
        return f.load(whole, result)

    def _store(self, value: Value, address: Value, count: Value) -> None:
        f = self.f
        with f.when(f.binary("icmp eq", count, self.size)):
            f.store(value, address)
        with f.loop(0, f.binary("and", count, self.size - 1)) as i:
            number = f.emit(value.element, f"extractelement {value}, {i}")
            f.store(number, f.at(address, value.element, i))

    def _reduced(self, node: Node) -> Value:
        f, sizes = self.f, node.args[0]
        if node.op == "block_min":  # less one, a zero is the greatest
            return f.add(self._folded("umin", [f.add(x, -1) for x in self._blocks(sizes)]), 1)
        if sizes not in self._greatest:
            self._greatest[sizes] = self._folded("smax", self._blocks(sizes))
        greatest = self._greatest[sizes]
        if node.op == "block_max":
            return greatest
        limit, result = node.args[1].attr, f.variable(greatest.type)
        f.store(greatest, result)
        is_over = f.binary("icmp sge", greatest, limit)
        with f.when(f.call("i1", f"llvm.vector.reduce.or.{mangled(is_over.type)}", is_over)):
            blocks = [self._where(f.binary("icmp slt", x, limit), x) for x in self._blocks(sizes)]
            f.store(self._folded("smax", blocks), result)
        return f.load(greatest.type, result)

    def _blocks(self, node: Node) -> list[Value]:
        f, type = self.f, vector("i16", BLOCK)
        first, *others = (
            f.load(type, f.at(self._rings[node], type, i))
            if node in self._rings
            else self._elements.spread(node)
            for i in range(self.size)
        )
        return [self._where(self._in_first, first), *others]

    def _where(self, mask: Value, x: Value) -> Value:
        return self.f.select(mask, x, Value(x.type, "zeroinitializer"))

    def _folded(self, op: str, vectors: list[Value]) -> Value:
        """Each round halves a block's lanes, and puts two vectors' blocks into one."""
        f, width = self.f, BLOCK
        while width := width // 2:
            half = max(len(vectors) // 2, 1)
            pairs = zip(vectors[:half], vectors[-half:], strict=True)
            lows = [i + (BLOCK - width) * bool(i & width) for i in range(BLOCK)]
            sides = lows, [i + width for i in lows]
            name = f"llvm.{op}.{mangled(vectors[0].type)}"
            vectors = [f.call(a.type, name, *(f.pick(x, a, b) for x in sides)) for a, b in pairs]
        return f.pick(range(0, BLOCK, BLOCK // self.size), *vectors)

"""The graph's primitives as LLVM instructions: vectors for elements, and scalars for the rest."""

from __future__ import annotations

import math
import struct

import torch

from fusestep.backends.cpu.ir import Function, Value, integers, mangled, vector
from fusestep.compiler.elementary import FUNCTIONS
from fusestep.compiler.program import ALONG_ROWS
from fusestep.language import graph
from fusestep.language.graph import BOOL, F32, F64, I16, I32, I64, Buffer, Extent, Node, Role

TYPES = {
    BOOL: "i1",
    torch.int8: "i8",
    I16: "i16",
    torch.bfloat16: "i16",
    torch.float16: "half",
    I32: "i32",
    I64: "i64",
    F32: "float",
    F64: "double",
}
_ON_FLOATS = {
    **{op: f"f{op}" for op in ("add", "sub", "mul", "div")},
    **{"fmod": "frem", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
_ON_INTEGERS = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"shr": "lshr", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"},
}
IN_C_LIBRARY = ("exp", "log", "pow", "sin", "cos")  # worth calling for scalars only
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", **{op: op for op in ("sqrt", *IN_C_LIBRARY)}}


def literal(value: float, dtype: torch.dtype) -> Value:
    if dtype.is_floating_point:
        return Value(TYPES[dtype], "0x" + struct.pack(">d", value).hex())
    return Value(TYPES[dtype], str(int(value)))


class Values:
    """With `paired`, all elements are 16-bit integers in memory, and are widened two from a word.

    In wide values, the even elements then take the first half of the lanes and the odd ones the
    second, which spares all shuffles. `short_nan` is then free: a NaN that the processor makes or
    passes on is short, as long as the scalars that come in are.
    """

    def __init__(
        self, function: Function, lanes: int, paired: bool = False, wide: Extent = Extent.ELEMENT
    ) -> None:
        """Values of the extent `wide` are vectors."""
        self.f, self.lanes, self.paired, self._wide = function, lanes, paired, wide
        order = [*range(0, lanes, 2), *range(1, lanes, 2)] if paired else range(lanes)
        self.positions = integers(order)  # of each lane's element, within the vector
        self._values: dict[Node, Value] = {}
        self._vectors: dict[Node, Value] = {}

    def __getitem__(self, node: Node) -> Value:
        return self._values[node]

    def __setitem__(self, node: Node, value: Value) -> None:
        self._values[node] = value
        if self.lanes:  # spread at once, outside the loops below; LLVM drops what goes unused
            if self._is_uniform_mask(node):
                value = self.f.convert("sext", value, "i32")
            elif self.paired and node.dtype.is_floating_point and not value.lanes:
                is_nan = self.f.binary("fcmp uno", value, value)
                value = self.f.select(is_nan, literal(math.nan, node.dtype), value)
                self._values[node] = value
            self._vectors[node] = value if value.lanes else self.f.splat(value, self.lanes)

    def _is_uniform_mask(self, node: Node) -> bool:
        """Kept as words: LLVM would unpack a vector of bits again in every round of a loop."""
        return node.dtype == BOOL and node.extent != self._wide

    def spread(self, node: Node) -> Value:
        spread = self._vectors[node]
        return self.f.binary("icmp slt", spread, 0) if self._is_uniform_mask(node) else spread

    def compute(self, node: Node) -> Value:
        if node.op == "const":
            return literal(node.attr, node.dtype)
        args = [self.spread(x) if node.extent == self._wide else self[x] for x in node.args]
        if node.op == "short_nan":
            return args[0]
        if node.op == "low_product":
            return self._low_product(*args)
        if node.op == "gate":
            return self._gate(*args)
        if node.op == "select":
            return (
                self._seldom(self[node.args[0]], *args[1:]) if node.attr else self.f.select(*args)
            )
        if node.op == "cast":
            return self.convert(args[0], node.args[0].dtype, node.dtype)
        if node.op == "bitcast":
            return self.f.reinterpret(args[0], TYPES[node.dtype], args[0].lanes)
        if node.op in FUNCTIONS and (self.lanes or node.op not in IN_C_LIBRARY):
            return self._call(node, args)
        if node.op in _INTRINSICS:
            type = args[0].type
            return self.f.call(type, f"llvm.{_INTRINSICS[node.op]}.{mangled(type)}", *args)
        table = _ON_FLOATS if node.args[0].dtype.is_floating_point else _ON_INTEGERS
        return self.f.binary(table[node.op], *args)

    def _call(self, call: Node, args: list[Value]) -> Value:
        """An elementary function that is not spelled out in place, but once for all its uses."""
        extent = Extent.ELEMENT if args[0].lanes else Extent.TENSOR

        def write(function: Function, *arguments: Value) -> Value:
            values = Values(function, args[0].lanes)
            buffer = Buffer(Role.SCRATCH, "arguments", extent, call.dtype)
            given = {graph.load(buffer, i): x for i, x in enumerate(arguments)}
            result = FUNCTIONS[call.op](*given)
            for node in graph.in_order([result]):
                values[node] = given.get(node) or values.compute(node)
            return values[result]

        name = f"{call.op}.{mangled(args[0].type)}"
        self.f.define(name, [arg.type for arg in args], write)
        return self.f.call(args[0].type, name, *args)

    def convert(self, value: Value, source: torch.dtype, target: torch.dtype) -> Value:
        if TYPES[source] == TYPES[target]:
            return value
        if self.paired and value.lanes and {source, target} == {torch.int8, I32}:
            return self.convert(self.convert(value, source, I16), I16, target)
        if self.paired and value.lanes and {source, target} == {I16, I32}:
            return self._unpacked(value) if source == I16 else self._packed(value)
        from_float, to_float = TYPES[source][0] != "i", TYPES[target][0] != "i"
        widens = target.itemsize > source.itemsize
        if from_float != to_float:
            instruction = "fptosi" if from_float else "sitofp"
        elif from_float:
            instruction = "fpext" if widens else "fptrunc"
        else:
            instruction = "sext" if widens else "trunc"
        return self.f.convert(instruction, value, TYPES[target])

    def load(self, node: Node, address: Value) -> Value:
        buffer = node.attr[0]
        lanes = self.lanes if buffer.extent in ALONG_ROWS else 0
        stored = self.f.load(vector(TYPES[buffer.dtype], lanes), address)
        return self.convert(stored, buffer.dtype, node.dtype)

    def stored(self, buffer: Buffer, node: Node) -> Value:
        """As it is to lie in the buffer."""
        value = self.spread(node) if buffer.extent == self._wide else self[node]
        return self.convert(value, node.dtype, buffer.dtype)

    def store(self, buffer: Buffer, node: Node, address: Value) -> None:
        self.f.store(self.stored(buffer, node), address)

    def _low_product(self, a: Value, b: Value) -> Value:
        """In one instruction, which LLVM does not find."""
        f = self.f
        halves = (f.reinterpret(x, "i16", 2 * a.lanes) for x in (a, f.binary("and", b, 0xFFFF)))
        return f.reinterpret(f.mul(*halves), "i32", a.lanes)

    def _seldom(self, condition: Value, yes: Value, no: Value) -> Value:
        """LLVM moves what only `yes` needs into the branch."""
        f, result = self.f, self.f.variable(no.type)
        f.store(no, result)
        with f.when(f.call("i1", "llvm.expect.i1", condition, Value("i1", "0"))):
            f.store(yes, result)
        return f.load(no.type, result)

    def _gate(self, x: Value, guide: Value) -> Value:
        if x.lanes > 16:
            return self.f.pick(range(x.lanes), *map(self._gate, *map(self._halves, (x, guide))))
        if x.lanes:
            return self.f.call(x.type, "llvm.x86.avx2.psign.w", x, guide)
        return self.f.select(self.f.binary("icmp eq", guide, 0), literal(0, I16), x)

    def _unpacked(self, pairs: Value) -> Value:
        f, words = self.f, self.f.reinterpret(pairs, "i32", pairs.lanes // 2)
        halves = (f.binary("ashr", x, 16) for x in (f.binary("shl", words, 16), words))
        return f.pick(range(pairs.lanes), *halves)

    def _packed(self, value: Value) -> Value:
        f, (even, odd) = self.f, self._halves(value)
        words = f.binary("or", f.binary("and", even, 0xFFFF), f.binary("shl", odd, 16))
        return f.reinterpret(words, "i16", value.lanes)

    def _halves(self, value: Value) -> tuple[Value, Value]:
        half = value.lanes // 2
        return self.f.pick(range(half), value), self.f.pick(range(half, 2 * half), value)

    def accumulate(self, fold: str, running: Value, term: Node) -> Value:
        """A product of two float32 is exact in float64, so fusing it changes no bit."""
        widened = all(x.op == "cast" and x.args[0].dtype == F32 for x in term.args)
        if fold == "sum" and term.op == "mul" and widened:
            name = f"llvm.fmuladd.{mangled(running.type)}"
            return self.f.call(running.type, name, *map(self.spread, term.args), running)
        return self.combine(fold, running, self.spread(term))

    def combine(self, fold: str, a: Value, b: Value) -> Value:
        if fold == "sum":
            return self.f.binary("fadd", a, b)
        is_greater, is_nan = self.f.binary("fcmp ogt", a, b), self.f.binary("fcmp uno", a, a)
        return self.f.select(self.f.binary("or", is_greater, is_nan), a, b)

    def fold_lanes(self, fold: str, value: Value) -> Value:
        while value.lanes > 1:
            value = self.combine(fold, *self._halves(value))
        return self.f.emit(value.element, f"extractelement {value}, i32 0")

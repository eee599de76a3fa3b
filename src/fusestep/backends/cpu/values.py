"""The graph's primitives as LLVM instructions: vectors for elements, and scalars for the rest."""

from __future__ import annotations

import struct

import torch

from fusestep.backends.cpu.ir import Function, Value, mangled, vector
from fusestep.language.graph import BOOL, F32, F64, I32, I64, Buffer, Extent, Node

TYPES = {
    BOOL: "i1",
    torch.int8: "i8",
    torch.int16: "i16",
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
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "exp": "exp", "log": "log", "pow": "pow"}
IN_C_LIBRARY = ("exp", "log", "pow")  # worth calling for scalars only


def literal(value: float, dtype: torch.dtype) -> Value:
    if dtype.is_floating_point:
        return Value(TYPES[dtype], "0x" + struct.pack(">d", value).hex())
    return Value(TYPES[dtype], str(int(value)))


class Values:
    def __init__(self, function: Function, lanes: int) -> None:
        self.f, self.lanes = function, lanes
        self._values: dict[Node, Value] = {}
        self._vectors: dict[Node, Value] = {}

    def __getitem__(self, node: Node) -> Value:
        return self._values[node]

    def __setitem__(self, node: Node, value: Value) -> None:
        self._values[node] = value
        if self.lanes:  # spread at once, outside the loops below; LLVM drops what goes unused
            self._vectors[node] = value if value.lanes else self.f.splat(value, self.lanes)

    def spread(self, node: Node) -> Value:
        return self._vectors[node]

    def compute(self, node: Node) -> Value:
        if node.op == "const":
            return literal(node.attr, node.dtype)
        source = self._vectors if node.extent == Extent.ELEMENT else self._values
        args = [source[arg] for arg in node.args]
        if node.op == "select":
            return self.f.select(*args)
        if node.op == "cast":
            return self.convert(args[0], node.args[0].dtype, node.dtype)
        if node.op == "bitcast":
            return self.f.convert("bitcast", args[0], TYPES[node.dtype])
        if node.op in _INTRINSICS:
            type = args[0].type
            return self.f.call(type, f"llvm.{_INTRINSICS[node.op]}.{mangled(type)}", *args)
        table = _ON_FLOATS if node.args[0].dtype.is_floating_point else _ON_INTEGERS
        return self.f.binary(table[node.op], *args)

    def convert(self, value: Value, source: torch.dtype, target: torch.dtype) -> Value:
        if source == target:
            return value
        from_float, to_float = TYPES[source][0] != "i", TYPES[target][0] != "i"
        widens = target.itemsize > source.itemsize
        if from_float != to_float:
            instruction = "fptosi" if from_float else "sitofp"
        elif from_float:
            instruction = "fpext" if widens else "fptrunc"
        else:
            instruction = "sext" if widens else "trunc"
        return self.f.convert(instruction, value, TYPES[target])

    def load(self, buffer: Buffer, address: Value) -> Value:
        lanes = self.lanes if buffer.extent == Extent.ELEMENT else 0
        stored = self.f.load(vector(TYPES[buffer.dtype], lanes), address)
        return self.convert(stored, buffer.dtype, buffer.loaded_dtype)

    def store(self, buffer: Buffer, node: Node, address: Value) -> None:
        value = self.spread(node) if buffer.extent == Extent.ELEMENT else self[node]
        self.f.store(self.convert(value, node.dtype, buffer.dtype), address)

    def combine(self, fold: str, a: Value, b: Value) -> Value:
        if fold == "sum":
            return self.f.binary("fadd", a, b)
        keeps = self.f.binary("fcmp ogt", a, b)
        if fold == "max":  # NaN wins, except among a block's numbers, which have none
            keeps = self.f.binary("or", keeps, self.f.binary("fcmp uno", a, a))
        return self.f.select(keeps, a, b)

    def fold_lanes(self, fold: str, value: Value, dtype: torch.dtype) -> Value:
        while value.lanes > 1:
            half = value.lanes // 2
            halves = [
                self.f.emit(
                    vector(TYPES[dtype], half),
                    f"shufflevector {value}, {value.type} poison, {vector('i32', half)} "
                    f"<{', '.join(f'i32 {first + i}' for i in range(half))}>",
                )
                for first in (0, half)
            ]
            value = self.combine(fold, *halves)
        return self.f.emit(TYPES[dtype], f"extractelement {value}, i32 0")

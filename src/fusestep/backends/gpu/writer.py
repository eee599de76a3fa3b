"""The graph's primitives as lines of Triton. Only numbers go into them, never names."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

import torch

from fusestep.compiler.program import Program, Stage
from fusestep.language.graph import BITS_OF, BOOL, F32, Extent, Node

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{op: f"{{}} {sign} {{}}" for op, sign in _INFIX.items()},
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shl": "{} << {}",
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "abs": "tl.abs({})",
    "fma": "fma({}, {}, {})",
    "fmod": "fmod({}, {})",
    "select": "tl.where({}, {}, {})",
    "lanes": "tl.arange(0, {attr})[None, :].to(tl.int64)",
    "fold": "fold_vector({attr!r}, {})",
    "scatter": "{}",
}
_FLOAT32_TEMPLATES = {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}  # else approximate


def type_of(dtype: torch.dtype) -> str:
    special = {BOOL: "int1", torch.bfloat16: "int16"}
    return "tl." + special.get(dtype, str(dtype).removeprefix("torch."))


def constant(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.full((), {int(value)}, {type_of(dtype)})"
    # Through its bits, since a literal is float32 and loses the sign of zero.
    (bits,) = struct.unpack(
        "i" if dtype == F32 else "q", struct.pack("f" if dtype == F32 else "d", value)
    )
    return f"{constant(bits, BITS_OF[dtype])}.to({type_of(dtype)}, bitcast=True)"


class Writer:
    def __init__(self, program: Program, stage: Stage) -> None:
        self.program, self.stage = program, stage
        self.names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._depth = 0
        self._numbers = count()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        """A name of its own for each value, since Triton's variables cannot change type."""
        name = f"v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def compute(self, extents: tuple[Extent, ...], special: Callable[[Node], str]) -> None:
        for node in self.stage.nodes:
            if node.extent in extents:
                is_special = node.op in ("load", "ramp", "block_max", "block_min")
                self.names[node] = self.let(special(node) if is_special else self._expression(node))

    def _expression(self, node: Node) -> str:
        args, type = [self.names[arg] for arg in node.args], type_of(node.dtype)
        if node.op == "const":
            return constant(node.attr, node.dtype)
        if node.op in ("cast", "bitcast"):
            return f"{args[0]}.to({type}, bitcast={node.op == 'bitcast'})"
        if node.op == "shr":
            unsigned = type.replace("int", "uint")
            return f"({args[0]}.to({unsigned}) >> {args[1]}.to({unsigned})).to({type})"
        template = _FLOAT32_TEMPLATES.get(node.op) if node.dtype == F32 else None
        expression = (template or _TEMPLATES[node.op]).format(*args, attr=node.attr)
        if node.dtype == BOOL and node.extent <= Extent.MATRIX:
            # The interpreter would spread a scalar comparison in the type of its operands.
            return f"tl.where({expression}, True, False)"
        return expression

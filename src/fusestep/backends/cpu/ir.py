"""Writes one function of LLVM IR as text. Variables are stack slots, which LLVM promotes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def lanes(self) -> int:
        return int(self.type[1:].split()[0]) if self.type.startswith("<") else 0

    @property
    def element(self) -> str:
        return self.type.split()[-1].removesuffix(">")

    def shaped(self, element: str) -> str:
        """The type with this value's lanes and another element."""
        return vector(element, self.lanes)


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def word(value: Value | int) -> Value:
    return value if isinstance(value, Value) else Value("i64", str(int(value)))


def integers(values: Iterable[int]) -> Value:
    members = [f"i32 {value}" for value in values]
    return Value(vector("i32", len(members)), f"<{', '.join(members)}>")


def mangled(type: str) -> str:
    """A type as the name of an intrinsic spells it."""
    return (
        re.sub(r"<(\d+) x (\w+)>", r"v\1\2", type).replace("float", "f32").replace("double", "f64")
    )


class Function:
    """`void work(ptr job)`, where a job is an array of 64-bit words."""

    job = Value("ptr", "%job")

    def __init__(self) -> None:
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._defined: set[str] = set()
        self._numbers = count()

    def __str__(self) -> str:
        body = [*self._slots, *self._lines, "  br label %done", "done:", "  ret void"]
        return "\n".join(
            [*self._declarations, "define void @work(ptr %job) nounwind {", *body, "}"]
        )

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def emit(self, type: str, instruction: str) -> Value:
        result = Value(type, f"%v{next(self._numbers)}")
        self.do(f"{result.name} = {instruction}")
        return result

    def binary(self, instruction: str, a: Value | int, b: Value | int) -> Value:
        a = word(a)
        b = self.splat(Value(a.element, str(b)), a.lanes) if a.lanes and isinstance(b, int) else b
        type = a.shaped("i1") if "cmp" in instruction else a.type
        return self.emit(type, f"{instruction} {a}, {word(b).name}")

    def add(self, a: Value | int, b: Value | int) -> Value:
        return self.binary("add", a, b)

    def mul(self, a: Value | int, b: Value | int) -> Value:
        return self.binary("mul", a, b)

    def less(self, a: Value | int, b: Value | int) -> Value:
        return self.binary("icmp ult", a, b)

    def least(self, a: Value | int, b: Value | int) -> Value:
        return self.select(self.less(a, b), a, b)

    def select(self, condition: Value, yes: Value | int, no: Value | int) -> Value:
        return self.emit(word(yes).type, f"select {condition}, {word(yes)}, {word(no)}")

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        return self.emit(value.shaped(element), f"{instruction} {value} to {value.shaped(element)}")

    def reinterpret(self, value: Value, element: str, lanes: int) -> Value:
        return self.emit(vector(element, lanes), f"bitcast {value} to {vector(element, lanes)}")

    def splat(self, value: Value, lanes: int) -> Value:
        type = vector(value.type, lanes)
        if not value.name.startswith("%"):
            return Value(type, f"splat ({value})")
        first = self.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.pick([0] * lanes, first)

    def pick(self, lanes: Iterable[int], first: Value, second: Value | None = None) -> Value:
        """A vector of these lanes. Those of `second` are numbered after those of `first`."""
        chosen, second = integers(lanes), second or Value(first.type, "poison")
        return self.emit(chosen.shaped(first.element), f"shufflevector {first}, {second}, {chosen}")

    def define(self, name: str, types: Iterable[str], write: Callable[..., Value]) -> None:
        """Adds a function for `call`, once. `write(function, *arguments)` gives its result."""
        if name in self._defined:
            return
        body, arguments = Function(), [Value(type, f"%a{i}") for i, type in enumerate(types)]
        result = write(body, *arguments)
        head = f"define internal {result.type} @{name}({', '.join(map(str, arguments))}) nounwind"
        text = "\n".join([head + " {", *body._lines, f"  ret {result}", "}"])
        self._declarations |= body._declarations | {text: None}
        self._defined.add(name)

    def call(self, type: str, name: str, *args: Value) -> Value:
        if name not in self._defined:
            self._declarations[f"declare {type} @{name}({', '.join(x.type for x in args)})"] = None
        return self._call(type, f"@{name}", args)

    def call_address(self, type: str, address: Value | int, *args: Value) -> Value:
        return self._call(type, self.convert("inttoptr", word(address), "ptr").name, args)

    def _call(self, type: str, function: str, args: Iterable[Value]) -> Value:
        instruction = f"call {type} {function}({', '.join(map(str, args))})"
        if type != "void":
            return self.emit(type, instruction)
        self.do(instruction)
        return Value(type, "")

    def prefetch(self, address: Value, level: int = 1) -> None:
        hint = [Value("i32", str(x)) for x in (0, 4 - level, 1)]  # to read, into that cache, data
        self.call("void", "llvm.prefetch.p0", address, *hint)

    def at(self, base: Value, element: str, offset: Value | int) -> Value:
        return self.emit("ptr", f"getelementptr {element}, {base}, {word(offset)}")

    def load(self, type: str, address: Value) -> Value:
        return self.emit(type, f"load {type}, {address}, align 1")

    def first_lanes(self, count: Value, lanes: int) -> Value:
        return self.less(
            integers(range(lanes)), self.splat(self.convert("trunc", count, "i32"), lanes)
        )

    def masked_load(self, type: str, address: Value, mask: Value) -> Value:
        name, zeros = f"llvm.masked.load.{mangled(type)}.p0", Value(type, "zeroinitializer")
        return self.call(type, name, address, Value("i32", "1"), mask, zeros)

    def store(self, value: Value | int, address: Value) -> None:
        self.do(f"store {word(value)}, {address}, align 1")

    def read(self, words: Value, offset: Value | int, type: str = "i64") -> Value:
        return self.load(type, self.at(words, "i64", offset))

    def variable(self, type: str) -> Value:
        slot = Value("ptr", f"%v{next(self._numbers)}")
        self._slots.append(f"  {slot.name} = alloca {type}, align 64")
        return slot

    @contextmanager
    def when(self, condition: Value, then_go_to: str | None = None) -> Iterator[None]:
        body, end = f"b{next(self._numbers)}", f"b{next(self._numbers)}"
        self.do(f"br {condition}, label %{body}, label %{end}")
        self._lines.append(f"{body}:")
        yield
        self.do(f"br label %{then_go_to or end}")
        self._lines.append(f"{end}:")

    def return_if(self, condition: Value) -> None:
        with self.when(condition, then_go_to="done"):
            pass

    @contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = f"b{next(self._numbers)}"
        self.do(f"br label %{head}")
        self._lines.append(f"{head}:")
        with self.when(condition(), then_go_to=head):
            yield

    @contextmanager
    def repeating(self, goes_on: Value) -> Iterator[None]:
        """At least once, and again for as long as the body leaves this variable true."""
        self.store(Value("i1", "1"), goes_on)
        with self.as_long_as(lambda: self.load("i1", goes_on)):
            yield

    @contextmanager
    def counting(
        self, start: Value | int, goes_on: Callable[[Value], Value], step: Value | int = 1
    ) -> Iterator[Value]:
        counter = self.variable("i64")
        self.store(start, counter)
        with self.as_long_as(lambda: goes_on(self.load("i64", counter))):
            current = self.load("i64", counter)
            yield current
            self.store(self.add(current, step), counter)

    @contextmanager
    def loop(self, start: Value | int, end: Value | int, step: int = 1) -> Iterator[Value]:
        with self.counting(start, lambda i: self.less(i, end), step) as current:
            yield current

    def is_set(self, address: Value) -> Value:
        return self.binary("icmp ne", address, Value("ptr", "null"))

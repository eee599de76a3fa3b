"""Draws straight-line rules from the whole table of operations."""

import inspect
import math
from dataclasses import dataclass

import torch
from campaign import one_of
from hypothesis import strategies as st

import fusestep
from fusestep import State
from fusestep.language.symbolic import ELEMENTWISE
from fusestep.language.trace import is_tracing

WIDTH = 3
MARKERS = {
    "all": State(per="tensor"),  # the same for all tensors, but recorded by each
    "tensor": State(per="tensor"),
    "window": State(window=WIDTH),
    "matrix": State(per="row"),  # recorded by each of its rows
    "row": State(per="row"),
    "column": State(per="column"),
    "element": State(),
}
BROADCASTS = {
    "all": ["all"],
    "tensor": ["tensor", "all"],
    "window": ["window", "tensor", "all"],
    "matrix": ["matrix", "tensor", "all"],
    "row": ["row", "matrix", "tensor", "all"],
    "column": ["column", "matrix", "tensor", "all"],
    "element": ["element", "row", "column", "matrix", "tensor", "all"],
}
# In each view, the reductions from one extent to another, and their dim.
_WHOLE = dict.fromkeys([(x, "tensor") for x in ("element", "row", "column", "window")])
SPANS = {
    "flatten": _WHOLE | {("element", "row"): 1, ("element", "column"): 0},
    "stack": _WHOLE
    | {("element", "row"): -1, ("element", "column"): -2, ("element", "matrix"): (-2, -1)}
    | {("row", "matrix"): -2, ("column", "matrix"): -1, ("matrix", "tensor"): None},
}
STATES = {
    "elements": State(),
    "rows": State(per="row"),
    "columns": State(per="column"),
    "scalar": State(per="tensor"),
    "window": State(window=WIDTH),
}
REDUCTIONS = {
    **{name: (name, ()) for name in ("sum", "mean", "amax", "amin", "var", "std")},
    **{f"norm {p}": ("norm", (p,)) for p in (1, 2, math.inf)},
}
CONSTANTS = [0.0, -0.0, 1.0, -1.0, 2.0, 3.0, 0.5, -0.5, -2.0, 0.1, 1e-30, 1e30, math.inf, math.nan]
GIVE_MASKS = "lt le gt ge eq ne less less_equal greater greater_equal not_equal isnan isfinite bool"


@dataclass(frozen=True)
class Value:
    """One line of a rule. Operands are the numbers of earlier lines."""

    op: str
    extent: str
    operands: tuple[int, ...] = ()
    detail: object = None
    is_mask: bool = False


INPUTS = [
    Value("input", "element", detail="p"),
    Value("input", "element", detail="g"),
    Value("input", "element", detail="elements"),
    Value("input", "element", detail="weights"),  # a state that starts as p
    Value("input", "row", detail="rows"),
    Value("input", "column", detail="columns"),
    Value("input", "tensor", detail="scalar"),
    Value("input", "window", detail="window"),
    Value("input", "tensor", detail="k"),  # differs between groups
]


@dataclass(frozen=True)
class RandomRule:
    values: list[Value]
    writes: dict[str, int]  # p and states, and the line that each gets
    view: str

    def run(self, k, p, g, states):
        """The body of `update`. Returns the value of every line."""
        inputs, results = {**states, "p": p, "g": g, "k": torch.tensor(k)}, []
        for value in self.values:
            if value.op == "input":
                results.append(inputs[value.detail].clone())
            else:
                results.append(compute(value, [results[i] for i in value.operands]))
        for name, line in self.writes.items():
            inputs[name].copy_(results[line])
        return results


def compute(value, operands):
    """Works on traced values, and on real tensors."""
    name = value.op
    if name == "constant":
        return torch.tensor(value.detail, dtype=torch.float64)
    first, *rest = operands
    if name == "total":
        return fusestep.total(first)
    if name == "cell":
        return first[value.detail].clone()
    if name in REDUCTIONS:
        method, arguments = REDUCTIONS[name]
        over = {} if value.detail is None else {"dim": value.detail, "keepdim": True}
        over |= {"correction": 0} if name in ("var", "std") else {}
        return getattr(first, method)(*arguments, **over)
    if name == "float":  # which never narrows in a rule
        return first.float() if is_tracing() else first.double()
    if name == "tensor" and not is_tracing():
        return first.clone()
    if name == "size":
        return torch.tensor(first.size(value.detail) + first.ndim, dtype=torch.float64)
    if name == "nan_to_num":  # its defaults depend on the dtype
        return first.nan_to_num(0.5, 4.0, -8.0)
    if name == "softplus":
        return torch.nn.functional.softplus(first)
    if name in ("copy", "fill", "zero"):
        return getattr(first.clone(), f"{name}_")(*rest)
    if name == "where" or not hasattr(torch.Tensor, name):
        return getattr(torch, name)(first, *rest)
    return getattr(first, name)(*rest)


def arguments_of(name):
    if name.startswith(("bitwise", "logical")):
        return ["mask"] * (1 if name.endswith("not") else 2)
    declared = inspect.signature(ELEMENTWISE[name]).parameters.values()
    required = [x for x in declared if x.default is x.empty or x.name in ("min", "max")]
    return [x.name for x in required if x.kind != x.VAR_KEYWORD]


class _Drawer:
    def __init__(self, draw, without):
        self.draw, self.values, self.without = draw, list(INPUTS), without
        self.view = one_of(draw, list(SPANS))
        if self.view == "stack":
            self.add(Value("amax", "matrix", (self.pick(["row"]),), -2))

    def add(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def pick(self, extents, is_mask=False):
        """An earlier line, and more often a late one, so that lines form chains."""
        lines = [i for i, x in enumerate(self.values) if x.extent in extents]
        lines = [i for i in reversed(lines) if self.values[i].is_mask == is_mask]
        if lines:
            return one_of(self.draw, lines[:2] * 3 + lines)
        if not is_mask:
            return self.constant()
        operands = (self.pick(extents[:1]), self.pick(extents))
        return self.add(Value("lt", extents[0], operands, is_mask=True))

    def constant(self):
        return self.add(Value("constant", "all", detail=one_of(self.draw, CONSTANTS)))

    def elementwise(self):
        name = one_of(self.draw, sorted(ELEMENTWISE.keys() - self.without))
        known = [x for x in reversed(MARKERS) if x != "matrix" or self.view == "stack"]
        extents = BROADCASTS[one_of(self.draw, ["element", "element", *known])]
        operands = []
        for argument in arguments_of(name):
            allowed = extents
            if argument in ("value", "fill_value"):
                allowed = [x for x in self.fitting(operands[0]) if x in ("tensor", "all")]
            elif argument == "src":
                allowed = self.fitting(operands[0])
            elif not operands:
                allowed = extents[:1]
            is_mask = argument in ("mask", "condition")
            if operands and not is_mask and self.draw(st.integers(0, 4)) == 4:
                operands.append(self.constant())
            else:
                operands.append(self.pick(allowed, is_mask))
        if name in ("mul", "add", "sub", "div", "pow", "remainder") and self.draw(st.booleans()):
            operands.reverse()
        if name in ("float", "double", "type_as") and self.draw(st.booleans()):
            operands[0] = self.pick(extents[:1], is_mask=True)
        is_mask = name in GIVE_MASKS.split() or name.startswith(("bitwise", "logical"))
        self.add(Value(name, extents[0], tuple(operands), is_mask=is_mask))

    def fitting(self, line):
        return BROADCASTS[self.values[line].extent]

    def reduction(self):
        (source, extent), dim = one_of(self.draw, list(SPANS[self.view].items()))
        name = one_of(self.draw, [x for x in REDUCTIONS if x not in self.without])
        self.add(Value(name, extent, (self.pick([source]),), dim))

    def outer(self):
        operands = (self.pick(["row"]), self.pick(["column"]))
        self.add(Value(one_of(self.draw, ["mul", "sub", "maximum"]), "element", operands))

    def size(self):
        if self.view == "stack":
            self.add(
                Value("size", "tensor", (self.pick(["element"]),), one_of(self.draw, [-1, -2]))
            )

    def total(self):
        self.add(Value("total", "all", (self.pick(["tensor", "all"]),)))

    def cell(self):
        position = self.draw(st.integers(-WIDTH, WIDTH - 1))
        self.add(Value("cell", "tensor", (self.pick(["window"]),), position))


def draw_rule(draw, most_lines, without=()):
    drawer = _Drawer(draw, {*without, "rand_like", "randn_like"})
    moves = ["elementwise"] * 10 + ["reduction"] * 4 + ["total", "cell", "outer", "size"]
    for _ in range(draw(st.integers(most_lines // 2, most_lines))):
        getattr(drawer, one_of(draw, moves))()
    targets = [x for x in INPUTS if x.detail == "p" or (x.detail in STATES and draw(st.booleans()))]
    writes = {x.detail: drawer.pick(BROADCASTS[x.extent]) for x in targets}
    return RandomRule(drawer.values, writes, drawer.view)

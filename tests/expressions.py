"""Makes a rule of a function, to see what the rule language computes for it."""

import inspect
import math
from typing import Annotated

import torch
from torch import Tensor

import fusestep
from fusestep import State

# Of two zeros, PyTorch picks one in its vector loop and the other in its tail.
PICK_EITHER_ZERO = (
    "maximum",
    "minimum",
    "clamp",
    "clip",
    "clamp_min",
    "clamp_max",
    "fmax",
    "fmin",
    "relu",
)


def special_values(dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, 1.0, math.inf, info.max / 16, info.tiny * 3, info.tiny / 8]
    return torch.tensor([math.nan, 0.3, -2.5, 7.0, *sizes, *(-x for x in sizes)], dtype=dtype)


def rule_of(body, states, **attributes):
    """The rule whose update is `body(self, p, g, **states)`, with a float field `k`."""

    def update(self, p, g, /, **given):
        body(self, p, g, **given)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    marked = {name: Annotated[Tensor, marker] for name, marker in states.items()}
    arguments = dict.fromkeys(("self", "p", "g"), Tensor) | marked
    update.__signature__ = inspect.Signature(
        [inspect.Parameter(name, kind, annotation=x) for name, x in arguments.items()]
    )
    namespace = {"__annotations__": {"k": float}, "k": 0.75, "update": update, **attributes}
    return type("Expression", (fusestep.Optimizer,), namespace)


class Record:
    """Keeps a value bit for bit. One state cannot, since its store flushes subnormals and -0."""

    def __init__(self, name, marker):
        self.large, self.small = f"{name}_large", f"{name}_small"
        self.states = {self.large: marker, self.small: marker}

    def write(self, states, value):
        value = states[self.large].copy_(value)
        states[self.small].copy_((value.abs() / torch.finfo(value.dtype).tiny + 1).copysign(value))

    def read(self, states):
        large, small = states[self.large].cpu(), states[self.small].cpu()
        restored = ((small.abs() - 1) * torch.finfo(small.dtype).tiny).copysign(small)
        return torch.where(large == 0, restored, large)


def evaluate(functions, columns, device="cpu", per="element"):
    """Each `function(k, *columns)`, with one lane of a kernel for each entry of the columns."""
    inputs = {f"in{i}": column for i, column in enumerate(columns)}
    records = [Record(f"out{i}", State(per=per)) for i in range(len(functions))]

    def body(self, p, g, **states):
        for function, record in zip(functions, records, strict=True):
            record.write(states, function(self.k, *(states[name].clone() for name in inputs)))

    markers = dict.fromkeys(inputs, State(per=per))
    markers |= {name: marker for record in records for name, marker in record.states.items()}
    pieces = [slice(None)] if per == "element" else range(len(columns[0]))
    params = [torch.zeros_like(columns[0][piece], device=device) for piece in pieces]
    optimizer = rule_of(body, markers)(params)
    for param, piece in zip(params, pieces, strict=True):
        param.grad = torch.zeros_like(param)
        optimizer.state[param] = {k: x[piece].to(device, copy=True) for k, x in inputs.items()}
    optimizer.step()
    states = {
        name: torch.cat([optimizer.state[param][name].reshape(-1) for param in params])
        for name in markers
        if name not in inputs
    }
    return [record.read(states) for record in records]


def disagree(actual, expected, allowance, signed_zeros=True):
    """Where two results differ by more than the allowance, or in NaN, inf or the sign of zero."""
    actual, expected = actual.double(), expected.double()
    close = ((actual - expected).abs() <= allowance) & actual.isfinite() & expected.isfinite()
    wrong = ~(close | (actual == expected) | (actual.isnan() & expected.isnan()))
    flipped = (actual == 0) & (expected == 0) & (actual.signbit() != expected.signbit())
    return wrong | (flipped & signed_zeros)


def ulp(x, dtype):
    """The spacing of this dtype at x, or up to twice that."""
    info = torch.finfo(dtype)
    return x.double().abs().clamp(min=info.tiny) * info.eps

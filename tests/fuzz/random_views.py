"""Random programs of views, products and broadcasts, which plain PyTorch runs as the reference."""

import random
import re
from contextlib import contextmanager
from typing import NamedTuple

import torch
from expressions import rule_of

import fusestep
from fusestep import State

STATES = {
    "left": State(shape=("rows", "rows")),
    "right": State(shape=("columns", "columns")),
    "low": State(shape=(2, "columns")),
    "tall": State(shape=("rows", 2)),
    "one": State(shape=(1, 1)),
    "u": State(shape=("rows",)),
    "w": State(shape=("columns",)),
    "r": State(per="row"),
    "c": State(per="column"),
    "m": State(),
    "s": State(per="tensor"),
}
# Sides that are equal, or 1, let a value pass for one of another shape.
MATRICES = [(3, 3), (3, 3), (2, 2), (3, 4), (4, 2), (1, 3), (3, 1), (1, 1), (3,), (2,), (1,)]
STACKS = [(3, 3, 3), (2, 3, 4), (2, 2, 2), (2, 1, 1), (1, 3, 3), (2, 1, 3), (3, 3, 1)]
EXPRESSIONS = """
    A.mT  A.mT  A.T  A.transpose(-1,-2)  A.view(-1)  A.flatten()  A.flatten(-2)  A.reshape(-1)
    A.reshape(-1,1)  A.reshape(1,-1)  A[:,None]  A[None]  A[...,None]  A[...,None,:]  A.unsqueeze(1)
    A.squeeze()  A.squeeze(-1)  A.view_as(B)  A.reshape(B.shape)  A.expand_as(B)  A.contiguous()
    A.sum(-1,True)  A.sum(-2,True)  A.mean(0,True)  A.amax(1,True)  A.mean((-2,-1),True)  A.mean()
    A.sum(-1)  A.mean(0)  A.amax(-2)  A.norm(dim=1)  A.var(-1,False,True)  A.sin()  A.clone()
    A*A.numel()  A*A.shape[0]  A*A.shape[-1]  A*A.ndim  A>0.1  torch.ones_like(A)  torch.eye(len(A))
    A*B  A+B  A-B  A*B  A@B  A@B  A@B  A@B  A.dot(B)  A.outer(B)  A.addmm(B,C,beta=0.5,alpha=0.3)
    A.add_(B)  A.add_(B)  A.copy_(B)  A.mul_(B)  A.lerp_(B,0.3)  A.mul_(0.5)  A.addcmul(B,C)
    torch.where(A>0,B,A)  A.masked_fill(B>0,0.3)
    to_matrix(A*1.0)  to_vector(A*1.0)  pair(A*1.0,B)[1]
""".split()  # noqa: SIM905


@fusestep.matrix_function
def to_matrix(x):
    return x.flip(-1).cumsum(-2)


@fusestep.matrix_function
def to_vector(x):
    return x.sum(-1).cumsum(-1)


@fusestep.matrix_function
def pair(x, y):
    return x.mul_(2), y.flip(-1) + x.flatten(1).sum(1).view(-1, *[1] * (y.dim() - 1))


class Case(NamedTuple):
    view: str
    start: dict  # p, g and the states
    lines: list

    def run(self):
        values = {name: x.clone() for name, x in self.start.items()}
        for line in self.lines:
            known = set(map(_memory, values.values()))
            with _in_float64():
                exec(line, globals(), values)
            # A rule knows no strides, so there each new value counts as contiguous.
            values |= {k: x.contiguous() for k, x in values.items() if _memory(x) not in known}
        return values

    def rule(self):
        names = [name for name in self.start if name in STATES]
        lines = [f"{name}.add_(1e-300)" for name in names] + self.lines  # so that each is kept
        source = "\n    ".join([f"def body(self, p, g, {', '.join(names)}):", *lines])
        exec(source, scope := dict(globals()))
        return rule_of(scope["body"], {x: STATES[x] for x in names}, matrix_view=self.view)


@contextmanager
def _in_float64():
    """As a rule computes with masks, beside float64 weights."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _memory(x):
    return x.untyped_storage().data_ptr()


def _shapes(shape, view):
    *stack, rows, columns = (
        shape if shape[1:] else (*shape, 1) if view == "flatten" else (1, *shape)
    )
    sides = {"rows": rows, "columns": columns}
    shapes = {"p": shape, "g": shape, "m": shape, "s": ()}
    shapes |= {"r": (*stack, rows, 1), "c": (*stack, 1, columns)} if shape[1:] else {}
    shaped = {name: x.shape for name, x in STATES.items() if x.shape}
    return shapes | {name: (*stack, *(sides.get(n, n) for n in x)) for name, x in shaped.items()}


def _is_fair(expression, values):
    """PyTorch does not define an overlapping write, and a vector parameter's dim=-1 is its own."""
    if written := re.match(r"(\w+)\.\w+_\((\w+)", expression):
        target, source = values[written[1]], values.get(written[2])
        return 0 not in target.stride() and (source is None or _memory(source) != _memory(target))
    return values["p"].dim() > 1 or "(-1," not in expression or "True" not in expression


def case_of(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    view = rng.choice(["flatten", "stack"])
    shape = rng.choice(MATRICES + STACKS * (view == "stack"))
    start = {name: torch.randn(x, dtype=torch.float64) for name, x in _shapes(shape, view).items()}
    case, values, length = Case(view, start, []), start, rng.randint(1, 6)

    def operand(_):
        own = [name for name in values if name not in start]
        return rng.choice(own if own and rng.random() < 0.6 else list(values))

    while len(case.lines) < length:
        expression = re.sub(r"\b[ABC]\b", "{\\g<0>}", rng.choice(EXPRESSIONS))
        expression = expression.format(**{letter: operand(letter) for letter in "ABC"})
        longer = case._replace(lines=[*case.lines, f"x{len(case.lines)} = {expression}"])
        try:
            found = longer.run()
        except (RuntimeError, IndexError, TypeError, fusestep.RuleError):
            continue
        if _is_fair(expression, values) and max(map(torch.Tensor.dim, found.values())) <= max(
            2, len(shape)
        ):
            case, values = longer, found
    for name in list(values)[len(start) :][-3:]:
        alike = [x for x in start if x != "g" and start[x].shape == values[name].shape]
        case.lines.append(f"s.add_(({name} * 1.0).sin().sum())")
        case.lines.extend(f"{x}.add_({name} * 1.0)" for x in rng.sample(alike, min(len(alike), 1)))
    return case


def is_computed(case, place=torch.clone, whole=lambda x: x):
    """False if the rule is refused. Otherwise it must give what PyTorch does."""
    param = place(case.start["p"]).requires_grad_()
    param.grad, optimizer = place(case.start["g"]), case.rule()([param])
    try:
        saved = optimizer.state_dict()
    except fusestep.RuleError:
        return False
    saved["state"][0] = {k: case.start[k].view(x.shape) for k, x in saved["state"][0].items()}
    optimizer.load_state_dict(saved)
    optimizer.step()
    expected = case.run()
    for name, x in {"p": param, **optimizer.state[param]}.items():
        found, message = (
            whole(x.detach()).cpu().view_as(expected[name]),
            f"{name}: {case.view} {case.lines}",
        )
        torch.testing.assert_close(found, expected[name], equal_nan=True, msg=message)
    return True

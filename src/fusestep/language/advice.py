"""What to write instead: the wording of the errors that a rule's author meets."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

NO_BRANCHES = (
    "Python cannot branch on a value that is only known when the step runs: write "
    "torch.where(condition, a, b), torch.maximum or torch.minimum. An `if` may test bool, int and "
    "str fields, sizes, `step` against integers, and whether a float field is zero (`> 0` needs "
    "its Range(ge=0))"
)
NO_REMOTE_BRANCHES = (
    "Python cannot branch on a field that is a tensor on a GPU, which the host never reads: write "
    "torch.where(condition, a, b), or give the field as a number"
)
IN_A_FUNCTION = "call it inside a @fusestep.matrix_function, which may run any PyTorch code"
NO_SHAPES = (
    "in a rule, a view must keep the rows and columns, or flatten them: reduce with keepdim=True, "
    "and reshape inside a @fusestep.matrix_function"
)
NO_INDICES = (
    "only a window can be indexed: write torch.where(mask, new, old), or index inside a "
    "@fusestep.matrix_function"
)
NO_IDENTITY = (
    "one compiled rule serves many tensors, so it cannot tell which one it has: put such tensors "
    "in a group of their own, and give the rule a field"
)
NO_TYPE = f"the type of a stand-in is not its value's: write isinstance. Also, {NO_IDENTITY}"
NO_RANDOM = "a rule draws random numbers only with torch.randn_like and torch.rand_like"
RUNS_ONCE = "a rule runs only to be compiled, so it cannot"
USE_A_FIELD = "use `step`, a state, or a field that is set before each step"
NO_CLOCK = f"{RUNS_ONCE} read the clock: {USE_A_FIELD}"
NO_FILES = f"{RUNS_ONCE} open a file: {USE_A_FIELD}"
NO_TENSORS = (
    "a rule cannot use a tensor from outside, since later changes to it would go unseen: "
    "make it a field or a state"
)
STACK = 'matrix_view: ClassVar[str] = "stack"'
NO_READS = "keep it a tensor: use torch functions or ** 0.5 in place of math, float() and item()"

_INSTEAD = {
    "permute expand unflatten": NO_SHAPES,
    "item tolist numpy": NO_READS,
    "normal uniform bernoulli random": NO_RANDOM,
    "grad": "the gradient is the argument after p",
    "is_sparse is_complex is_cuda": "the same rule serves every layout, dtype and device",
    "any all count_nonzero": "count with mask.sum()",
    "linalg_norm": "write x.norm()",
    "roll": "write window[1:] = window[:-1].clone()",
    "type": "write x.to(dtype)",
}


def unknown_operation(name: str, known: Sequence[str]) -> str:
    near = difflib.get_close_matches(name, known, n=1, cutoff=0.9)
    usual = f"did you mean {near[0]}?" if near else IN_A_FUNCTION
    instead = next((text for names, text in _INSTEAD.items() if name in names.split()), usual)
    name = name.replace("linalg_", "torch.linalg.")
    return f"{name} is not an operation of the rule language: {instead}"


def check_arguments(
    name: str, operation: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    signature = _plain_signature(operation)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}: {error}; write {name}{signature}") from None


@functools.cache
def _plain_signature(operation: Callable[..., Any]) -> inspect.Signature:
    arguments = inspect.signature(operation).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in arguments])

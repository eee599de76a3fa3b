"""Every element-wise operation of the table against PyTorch, in every spelling that it accepts."""

import inspect
import itertools
import operator
import warnings

import numpy as np
import pytest
import torch
from expressions import PICK_EITHER_ZERO, disagree, evaluate, special_values, ulp

import fusestep
from fusestep.language.symbolic import ELEMENTWISE

# What each argument is given, by its name in the table.
ARGUMENTS = {
    "x": ["x", "x > 0"],
    "data": ["x", "k"],
    "condition": ["z > 0"],
    "mask": ["z > 0"],
    "input": ["x", "x > 0", "2.5"],
    "other": ["y", "y > 0", "-1.5", "k"],
    "end": ["y"],
    "src": ["y", "y > 0"],
    "tensor1": ["y"],
    "tensor2": ["z"],
    "weight": ["z", "0.25", "1", "k"],
    "exponent": ["y", "k", "0", "1", "2", "3", "4", "0.5", "-0.5", "-1", "-2"],
    "min": ["y", "-1.5", "None"],
    "max": ["z", "k", "None"],
    "alpha": ["-2", "k"],
    "value": ["-2", "k"],
    "fill_value": ["-2", "k"],
    "dtype": ["y.dtype", "torch.bool"],
    "device": ["y.device"],
    "memory_format": ["torch.preserve_format"],
    "non_blocking": ["True"],
    "inplace": ["False"],
    "rounding_mode": ["None"],
    "beta": ["2", "-0.5"],
    "threshold": ["1.5"],
    "nan": ["1.5", "None"],
    "posinf": ["k"],
    "neginf": ["-2"],
}
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")},
    **{"floor_divide": "floordiv"},
    **{"div": "truediv", "remainder": "mod", "neg": "neg", "abs": "abs", "detach": "pos"},
    **{"bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor", "bitwise_not": "invert"},
}
NAMES = sorted(ELEMENTWISE.keys() - {"rand_like", "randn_like"})
# Where it can, PyTorch does not round the product that these add to x.
FUSED = ("addcmul", "lerp")


def argument_lists(name):
    """Pairs of positional and keyword arguments, as text."""
    declared = list(inspect.signature(ELEMENTWISE[name]).parameters.values())
    if declared[0].kind == inspect.Parameter.VAR_POSITIONAL:
        for count in (1, 2):
            for values in itertools.product(*[ARGUMENTS["x"], ARGUMENTS["other"]][:count]):
                yield values, {}
        return
    declared = [x for x in declared if x.kind != x.VAR_KEYWORD]
    choices = [ARGUMENTS[x.name] + [None] * (x.default is not x.empty) for x in declared]
    for values in itertools.product(*choices):
        given = {x.name: value for x, value in zip(declared, values, strict=True) if value}
        by_position = [x.name for x in declared if x.kind != x.KEYWORD_ONLY]
        for count in range(len(given), 0, -1):
            if list(given)[:count] == by_position[:count]:
                yield list(given.values())[:count], dict(list(given.items())[count:])


def spellings(name, positional, keywords):
    first, *rest = [*positional, *(f"{key}={value}" for key, value in keywords.items())]
    rest = ", ".join(rest)
    yield f"torch.{name}({first}, {rest})"
    yield f"({first}).{name}({rest})"
    yield f"[t := {first}, t.{name}_({rest})][0]"
    yield f"[t := z.clone(), torch.{name}({', '.join(filter(None, [first, rest]))}, out=t)][0]"
    if len(positional) == 1 and "input" not in keywords:
        yield f"torch.{name}(input={first}, {rest})"
    if name == "softplus":
        yield f"torch.nn.functional.softplus({first}, {rest})"
    if name == "where" and len(positional) == 3:
        yield "({1}).where({0}, {2})".format(*positional)
    if name in OPERATORS and not keywords:
        function = OPERATORS[name]
        yield f"operator.{function}({first}, {rest})"
        yield f"[t := {first}, operator.i{function.rstrip('_')}(t, {rest})][0]"
        for left in ("-1.5", "k", "np.float64(2)"):
            yield f"operator.{function}({left}, {first})"


def as_function(text):
    return eval(f"lambda k, x, y, z: {text}", {"torch": torch, "operator": operator, "np": np})


def by_pytorch(text, columns):
    """PyTorch's result, or None where it refuses the spelling."""
    try:
        with warnings.catch_warnings(action="ignore"):
            result = as_function(text)(0.75, *(column.clone() for column in columns))
    except (TypeError, RuntimeError, AttributeError):
        return None
    return result if torch.is_tensor(result) else None


def special_columns(dtype, triples):
    values = special_values(dtype)
    if triples:
        return torch.cartesian_prod(values, values, values).unbind(1)
    x, y = torch.cartesian_prod(values, values).unbind(1)
    return x, y, x[torch.randperm(len(x))]


def check(name, texts, columns, device="cpu", per="element"):
    x, y, z = columns
    results = evaluate([as_function(text) for text in texts], columns, device, per)
    for text, actual in zip(texts, results, strict=True):
        # Precision is the compiler's choice, so float() never narrows.
        expected = by_pytorch(text.replace(".float()", ".double()"), columns).to(x.dtype)
        allowance = 4 * ulp(expected, x.dtype) + (ulp(x, x.dtype) if name in FUSED else 0)
        wrong = disagree(actual, expected, allowance, name not in PICK_EITHER_ZERO + FUSED)
        if name == "addcmul":  # nor does that product overflow
            wrong &= ~(x.isinf() & y.isfinite() & z.isfinite() & (y * z).isinf())
        if name == "remainder":  # PyTorch's vector loop gives NaN where the quotient overflows
            wrong &= ~(expected.isnan() & x.isfinite() & ((x / y).isinf() | (1 / x).isinf()))
        lanes = torch.stack([*columns, actual, expected.expand_as(x)], 1)[wrong]
        assert not len(lanes), f"{text}: x, y, z, result, PyTorch's\n{lanes[:5]}"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(5)
def test_every_spelling_means_what_it_does_in_pytorch(name):
    columns = special_columns(torch.float32, triples=True)
    texts = {text for arguments in argument_lists(name) for text in spellings(name, *arguments)}
    accepted = sorted(text for text in texts if by_pytorch(text, columns) is not None)
    assert accepted
    with fusestep.backend("eager"):
        for start in range(0, len(accepted), 200):
            check(name, accepted[start : start + 200], columns)


@pytest.mark.parametrize(
    ("per", "dtype"),
    [("element", torch.float32), ("element", torch.float64), ("tensor", torch.float64)],
)
@pytest.mark.parametrize("name", sorted({ELEMENTWISE[x]: x for x in NAMES}.values()))
@pytest.mark.sampled(7)
def test_every_back_end_agrees_on_special_values(name, per, dtype, device):
    columns = special_columns(dtype, triples=False)
    texts = (text for arguments in argument_lists(name) for text in spellings(name, *arguments))
    check(
        name, [next(x for x in texts if by_pytorch(x, columns) is not None)], columns, device, per
    )


def test_a_product_is_fused_only_where_pytorch_fuses_it(device):
    """An operator's product must cancel against a stored copy, or a sign would be noise."""
    x, y = torch.randn(2, 1000)
    product = x * y
    plain, fused = evaluate(
        [lambda k, x, y, z: z - x * y, lambda k, x, y, z: z.addcmul(x, y, value=-1)],
        [x, y, product],
        device,
    )
    assert not plain.any()
    assert torch.equal(fused.double(), product.double() - x.double() * y.double())


def test_a_product_of_scalars_stays_in_float64():
    x = torch.zeros(3)
    (result,) = evaluate([lambda k, x: x.addcmul(k * 1e-50, k * 1e50)], [x])
    assert result.tolist() == [0.75**2] * 3


def test_a_comparison_for_each_matrix_meets_one_for_each_element(device):
    class Rule(fusestep.Optimizer):
        matrix_view = "stack"

        def update(self, p, g):
            p.copy_((g < 0) ^ (g.sum((-2, -1), keepdim=True) < 0))

    grad = torch.tensor([[[1.0, -2], [3, 4]], [[1, -2], [-3, -4]]], device=device)
    param = torch.zeros_like(grad, requires_grad=True)
    param.grad = grad
    Rule([param]).step()
    assert param.tolist() == [[[0, 1], [0, 0]], [[1, 0], [0, 0]]]

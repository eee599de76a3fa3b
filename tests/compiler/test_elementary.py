"""The compiled back ends' own elementary functions, over their whole range."""

import math
import time

import numpy as np
import pytest
import torch
from expressions import disagree, evaluate, rule_of, special_values, ulp
from oracle import follow, parameter

import fusestep

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture
def count(request, device):
    backend = request.node.callspec.params["device"]
    if backend == "eager":
        pytest.skip("calls PyTorch's own functions")
    return 1024 if backend == "gpu" and device.type == "cpu" else 200_000


def any_bits(count, dtype):
    """Numbers of every exponent and sign."""
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def between(low, high, count, dtype):
    return torch.empty(count, dtype=torch.float64).uniform_(low, high).to(dtype)


def exp_range(dtype):
    """The arguments at which exp underflows to zero, and overflows."""
    info = torch.finfo(dtype)
    return math.log(info.tiny) + math.log(info.eps) - 1, math.log(info.max)


def assert_within(ulps, name, columns, device):
    dtype = columns[0].dtype
    (actual,) = evaluate([lambda k, *x: getattr(torch, name)(*x)], columns, device)
    with np.errstate(all="ignore"):
        exact = getattr(np, {"pow": "power", "atan2": "arctan2"}.get(name, name))(
            *(column.numpy().astype(np.longdouble) for column in columns)
        )
        expected = torch.from_numpy(exact.astype(columns[0].numpy().dtype))
    wrong = disagree(actual, expected, ulps * ulp(expected, dtype))
    assert not wrong.any(), torch.stack([*columns, actual, expected], 1)[wrong][:5].tolist()


def test_exp(dtype, device, count):
    low, high = exp_range(dtype)
    ranges = [(low - 1, high + 1), (-1, 1), (high - 0.01, high + 0.01), (low, low + 20)]
    x = [
        special_values(dtype),
        any_bits(count, dtype),
        *(between(*r, count, dtype) for r in ranges),
    ]
    assert_within(1, "exp", [torch.cat(x)], device)


def test_log(dtype, device, count):
    ranges = [(0.5, 2), (1 - 1e-5, 1 + 1e-5), (0, torch.finfo(dtype).tiny)]
    x = [
        special_values(dtype),
        any_bits(count, dtype),
        *(between(*r, count, dtype) for r in ranges),
    ]
    # Half a unit for each rounding: m + 1, the quotient, the series, the product, two sums, and
    # that of the expected value.
    assert_within(3.5, "log", [torch.cat(x)], device)


def test_tanh(dtype, device, count):
    ranges = [(-25, 25), (-1, 1), (-1e-3, 1e-3)]
    x = [
        special_values(dtype),
        any_bits(count, dtype),
        *(between(*r, count, dtype) for r in ranges),
    ]
    assert_within(3, "tanh", [torch.cat(x)], device)


def across(ranges, count, dtype):
    parts = (between(*r, count // 4, dtype) for r in ranges)
    return torch.cat([special_values(dtype), any_bits(count // 4, dtype), *parts])


def test_expm1(dtype, device, count):
    low, high = exp_range(dtype)
    ranges = [(low, high + 1), (-1, 1), (-1e-4, 1e-4), (-45, 45)]
    assert_within(2, "expm1", [across(ranges, count, dtype)], device)


def test_log1p(dtype, device, count):
    ranges = [(-1.1, 2), (-1e-6, 1e-6), (-1, -1 + 1e-5)]
    assert_within(3, "log1p", [across(ranges, count, dtype)], device)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sin_and_cos_of_any_angle(name, dtype, device, count):
    # Of all numbers of their dtype, these two are the nearest to a multiple of π/2.
    hardest = 16367173 * 2.0**72 if dtype == torch.float32 else 6381956970095103 * 2.0**797
    near_zeros = torch.arange(count // 4, dtype=torch.float64) * (math.pi / 2)
    x = [across([(-7, 7), (-1e6, 1e6)], count, dtype), near_zeros, near_zeros[1:2] * 0 + hardest]
    assert_within(2, name, [torch.cat(x).to(dtype)], device)


def test_atan2(dtype, device, count):
    specials = torch.cartesian_prod(special_values(dtype), special_values(dtype)).unbind(1)
    columns = [torch.cat([x, across([(-2, 2), (-1e-3, 1e-3)], count, dtype)]) for x in specials]
    assert_within(3, "atan2", columns, device)


def test_a_thousand_functions_compile_or_are_refused_quickly(dtype, device, count, request):
    def body(self, p, g):
        for _ in range(1000):
            g = g.tanh()
        p -= g

    optimizer = rule_of(body, {})([parameter(70, dtype=dtype, device=device)])
    start = time.thread_time()
    if request.node.callspec.params["device"] == "gpu":
        with pytest.raises(ValueError, match="1000 times; on a GPU the limit is 300"):
            follow(optimizer, steps=1)
    else:
        follow(optimizer, steps=1)
    assert time.thread_time() - start < 2


def test_functions_that_are_called_give_the_bits_of_those_spelled_out(dtype):
    names = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
    few = [lambda k, x, name=name: getattr(x, name)() for name in names]
    few += [lambda k, x: x.atan2(k * x + 1), lambda k, x: x**k]
    many = [lambda k, x, i=i: (x + i).exp() for i in range(1, 30)]
    x = across([(-3, 3)], 400, dtype)
    with fusestep.backend("cpu"):
        for ours, theirs in zip(evaluate(few, [x]), evaluate(few + many, [x]), strict=False):
            assert not disagree(ours, theirs, 0).any()


def test_pow_of_any_base_to_any_result(dtype, device, count):
    x = any_bits(count, dtype).abs()
    y = between(*exp_range(dtype), count, dtype) / x.log()
    assert_within(1 if dtype == torch.float32 else 16, "pow", [x, y], device)


def test_pow_with_large_exponents(dtype, device, count):
    """The hardest case: the logarithm's last bits are magnified 700 times."""
    x = between(0.5, 2, count, dtype)
    y = between(*exp_range(dtype), count, dtype) / x.log()
    assert_within(1 if dtype == torch.float32 else 32, "pow", [x, y], device)


def test_pow_of_decay_rates(dtype, device, count):
    beta, step = 1 - 10 ** between(-7, -1, count, dtype), 10 ** between(0, 7, count, dtype)
    assert_within(2, "pow", [beta, step.round()], device)


def test_pow_of_special_and_negative_numbers(dtype, device, count):
    odd_and_even = [-3, -2, -0.5, 0.5, 2, 3, 2**23 + 1, 2**52 + 1, 2**53 - 1, 2**53 + 2]
    values = torch.cat([special_values(dtype), torch.tensor(odd_and_even, dtype=dtype)])
    assert_within(2, "pow", torch.cartesian_prod(values, values).unbind(1), device)


def test_powers_of_two_are_exact(dtype, device, count):
    low, high = (round(x / math.log(2)) for x in exp_range(dtype))
    y = torch.arange(low + 1, high + 1, dtype=dtype)
    assert_within(0, "pow", [torch.full_like(y, 2), y], device)

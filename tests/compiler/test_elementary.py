"""The compiled back ends' own exp, log, tanh and pow, over their whole range."""

import math

import numpy as np
import pytest
import torch
from expressions import disagree, evaluate, special_values, ulp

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
        exact = getattr(np, name.replace("pow", "power"))(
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
    assert_within(2, "log", [torch.cat(x)], device)


def test_tanh(dtype, device, count):
    ranges = [(-25, 25), (-1, 1), (-1e-3, 1e-3)]
    x = [
        special_values(dtype),
        any_bits(count, dtype),
        *(between(*r, count, dtype) for r in ranges),
    ]
    assert_within(3, "tanh", [torch.cat(x)], device)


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

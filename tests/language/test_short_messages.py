"""A refusal does not print the whole of a huge value."""

import numpy as np
import pytest
import torch

import fusestep
from fusestep import schedules

LONG = "x" * 1_700_000
HUGE = {
    "string": LONG,
    "bytes": LONG.encode(),
    "list": [0.5] * 100_000,
    "nested": [[[LONG] * 7] * 7] * 7,
    "dict": dict.fromkeys(range(100_000)),
    "array": np.full(2, LONG),
    "integer": -(10**5000),
}


def params():
    return [torch.zeros(2, 2)]


def step_with(**values):
    optimizer = fusestep.SGD(params())
    optimizer.param_groups[0].update(values)
    optimizer.step()


USES = {
    "lr": lambda x: fusestep.AdamW(params(), lr=x),
    "betas": lambda x: fusestep.AdamW(params(), betas=x),
    "choice": lambda x: fusestep.AdamW(params(), rounding=x),
    "group": lambda x: fusestep.AdamW([{"params": params(), "lr": x}]),
    "later": lambda x: step_with(lr=x),
    "keyword": lambda x: fusestep.AdamW(params(), nonsense=x),
    "key": lambda x: fusestep.AdamW([{"params": params(), "weight_decy": x}]),
    "schedule": lambda x: schedules.cosine(x, 10),
    "count": lambda x: schedules.cosine(0.1, x),
    "scheduler": lambda x: fusestep.Scheduler(fusestep.SGD(params()), lr=x),
    "result": lambda x: fusestep.Scheduler(fusestep.SGD(params()), lr=lambda _: x),
    "pair": lambda x: fusestep.Scheduler(fusestep.Adam(params()), betas=lambda _: x),
}


def assert_short(use, value):
    with pytest.raises((TypeError, ValueError), match=r"AdamW|SGD|chedul|no optimizer") as caught:
        use(value)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("value", HUGE)
@pytest.mark.parametrize("use", USES)
def test_a_huge_value(use, value):
    assert_short(USES[use], HUGE[value])


@pytest.mark.parametrize(
    "use",
    [
        lambda x: fusestep.AdamW(params(), **{x: 1}),
        lambda x: fusestep.Scheduler(fusestep.SGD(params()), **{x: abs}),
        lambda x: fusestep.Scheduler(fusestep.SGD(params()), **{x: 1}),
        lambda x: fusestep.create(x, params()),
    ],
)
def test_a_huge_name(use):
    assert_short(use, LONG[:20_000])

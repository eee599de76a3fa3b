import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from fusestep import schedules

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = json.loads((GOLDEN / "djl_trackers.json").read_text())["cases"]
PHASES = {"base": 1, "warmup_steps": 1, "stable_steps": 1, "decay_steps": 1}
every_tracker = pytest.mark.parametrize("case", CASES, ids=lambda case: case["tracker"]["kind"])


def build(kind, **arguments):
    if "main" in arguments:
        arguments["main"] = build(**arguments["main"])
    return getattr(schedules, kind)(**arguments)


@every_tracker
def test_matches_djl_within_the_stated_bounds(case):
    tracker = case["tracker"]
    low, high = tracker.get("min", -math.inf), tracker.get("max", math.inf)
    schedule = build(**tracker)
    values = [schedule(step) for step in range(len(case["values"]))]
    assert values == pytest.approx(np.clip(case["values"], low, high), rel=1e-5)
    assert all(low <= value <= high for value in values)


@every_tracker
def test_is_stateless_and_survives_pickling(case):
    schedule = build(**case["tracker"])
    copy = pickle.loads(pickle.dumps(schedule))
    assert math.isfinite(schedule(10**12))
    backwards = [schedule(step) for step in reversed(range(41))]
    assert backwards[::-1] == [copy(step) for step in range(41)]


def test_every_tracker_has_a_golden_case():
    trackers = set(schedules.__all__) - {"Schedule", "warmup_stable_decay"}
    assert {case["tracker"]["kind"] for case in CASES} == trackers


def test_schedules_pickled_by_the_first_release_run():
    pickled = pickle.loads((GOLDEN / "schedules.pickle").read_bytes())
    for old, case in zip(pickled, CASES, strict=True):
        assert list(map(old, range(41))) == list(map(build(**case["tracker"]), range(41)))


@pytest.mark.parametrize(("base", "final"), [(3e-4, 0), (0.01, 0), (0.1, 0.01)])
def test_an_omitted_final_is_below_the_base(base, final):
    schedule = schedules.cosine(base, 1000)
    assert [schedule(0), schedule(1000), schedule(2000)] == [base, final, final]
    assert schedule(500) == pytest.approx((base + final) / 2)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.multi_factor(1, [2], 0.5), [1, 1, 1, 0.5, 0.5]),
        (schedules.multi_factor(1, [], 0.5), [1, 1, 1, 1, 1]),
        (schedules.cosine(1, 2, final=3), [1, 2, 3, 3, 3]),
        (schedules.cosine(1, 2, final=1), [1, 1, 1, 1, 1]),
        (schedules.linear(0, 1, min=-math.inf, max=math.inf), [0, 1, 2, 3, 4]),
        (schedules.cyclical(0, 1, up=2, down=0), [0, 0.5, 0, 0.5, 0]),
        (schedules.cyclical(0, 1, up=0, down=2), [1, 0.5, 1, 0.5, 1]),
        (schedules.warmup_stable_decay(1, 2, 1, 0), [0, 0.5, 1, 0, 0]),
        (schedules.warmup_stable_decay(1, 0, 0, 2), [1, 0.5, 0, 0, 0]),
        (schedules.warmup_stable_decay(4, 1, 0, 2, begin=1, final=2), [1, 4, 3, 2, 2]),
    ],
)
def test_edges_of_the_ranges(schedule, expected):
    assert list(map(schedule, range(5))) == pytest.approx(expected)


def test_tensors_are_read_once():
    rate = torch.tensor(0.5)
    schedule = schedules.factor(rate, 0.5)
    rate.zero_()
    assert schedule(torch.tensor(1.0)) == 0.25


@pytest.mark.parametrize("mode", ["linear", "cosine", "1-sqrt"])
def test_warmup_stable_decay_follows_transformers(mode):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2)
    [multiplier] = transformers.get_wsd_schedule(
        optimizer, 4, 7, num_stable_steps=5, decay_type=mode, min_lr_ratio=0.1
    ).lr_lambdas
    ours = schedules.warmup_stable_decay(2, 4, 5, 7, begin=0.2, final=0.2, mode=mode)
    values = list(map(pickle.loads(pickle.dumps(ours)), range(20)))
    assert values == pytest.approx([2 * multiplier(step) for step in range(20)])
    assert values[:10] == list(map(schedules.warm_up(schedules.fixed(2), 4, begin=0.2), range(10)))


def test_bounds_hold_beside_max_updates():
    assert schedules.linear(0, 0.3, max=1, max_updates=10)(10) == 1
    assert schedules.linear(0, 0.3, max=1, max_updates=2)(10) == 0.6
    assert schedules.factor(1, 0.5, min=0.2, max_updates=10)(10) == 0.2


def test_halves_round_as_in_java():
    assert schedules.linear(0, 1, max=2.5)(9) == 2.5
    assert schedules.linear(2.5, -1, min=0)(9) == 0.5


def test_a_bound_that_is_never_reached_stops_nothing():
    assert schedules.factor(1, 1, min=0.5)(9) == 1
    assert schedules.factor(1, 0.5, min=0)(3) == 0.125
    assert schedules.linear(1, 1, min=0)(9) == 10


def test_cyclical_takes_a_function_of_the_step():
    schedule = schedules.cyclical(0, 1, up=2, mode=lambda step: 1 / (1 + step))
    assert [schedule(2), schedule(6)] == pytest.approx([1 / 3, 1 / 7])


def test_numpy_arguments_give_python_floats():
    schedule = schedules.multi_factor(np.float32(1), np.array([2, 4]), np.float64(0.5))
    assert schedule(np.int64(5)) == 0.25
    assert type(schedule(np.int64(5))) is float
    assert schedules.cosine(1, 1e3, final=0)(1000) == 0


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        ("fixed", {"value": "1e-3"}, TypeError, "value must be a finite number, got '1e-3'"),
        ("fixed", {"value": True}, TypeError, "value .* got True"),
        ("fixed", {"value": np.True_}, TypeError, "value"),
        ("fixed", {"value": math.nan}, ValueError, "value .* got nan"),
        ("factor", {"base": 1, "factor": 0}, ValueError, "factor must be above 0"),
        ("factor", {"base": 1, "factor": 1.1}, ValueError, "factor .* got 1.1"),
        ("factor", {"base": 1, "factor": 0.5, "min": 2}, ValueError, "min"),
        ("multi_factor", {"base": 1, "steps": 5}, TypeError, "steps must be a list"),
        ("multi_factor", {"base": 1, "steps": [5, 5]}, ValueError, "steps .* increasing"),
        ("multi_factor", {"base": 1, "steps": [0, 5]}, ValueError, r"steps\[0\]"),
        ("cosine", {"base": 1, "max_updates": 9, "final": math.inf}, ValueError, "final"),
        ("cosine", {"base": 1, "max_updates": 2.5}, ValueError, "max_updates must be a whole"),
        ("linear", {"base": 1, "slope": 0}, ValueError, "slope"),
        ("linear", {"base": 1, "slope": 1, "max": 0}, ValueError, "max"),
        ("polynomial", {"base": 1, "end": 0, "decay_steps": 0}, ValueError, "decay_steps"),
        ("cyclical", {"base": 0.1}, ValueError, "max must be at least base"),
        ("cyclical", {"up": 0}, ValueError, "up .* at least 1"),
        ("cyclical", {"up": 0, "down": 0}, ValueError, "up .* at least 1"),
        ("cyclical", {"mode": "exp"}, ValueError, "mode .*'exp_range'"),
        ("cyclical", {"gamma": 0.9}, ValueError, "gamma must be 1 unless"),
        ("warm_up", {"main": 0.1}, TypeError, "main must be a function"),
        ("warm_up", {"main": float, "mode": "cos"}, ValueError, "mode"),
        ("warmup_stable_decay", PHASES | {"mode": "sqrt"}, ValueError, "mode .*'1-sqrt'"),
        ("warmup_stable_decay", PHASES | {"stable_steps": -1}, ValueError, "stable_steps"),
        ("warmup_stable_decay", PHASES | {"warmup_steps": 0.1}, ValueError, "warmup_steps"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, error, message):
    with pytest.raises(error, match=f"schedules.{kind}: {message}"):
        getattr(schedules, kind)(**arguments)


def test_a_negative_step_is_refused():
    with pytest.raises(ValueError, match="step must be a whole number, at least 0, got -1"):
        schedules.fixed(1)(-1)

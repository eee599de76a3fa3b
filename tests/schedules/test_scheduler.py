import io
import math

import numpy as np
import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, SequentialLR

import fusestep
from fusestep.schedules import fixed, linear
from fusestep.schedules.scheduler import Scheduler

pytestmark = pytest.mark.filterwarnings("error")

RISING = linear(0.125, 0.125)


def group(**options):
    return {"params": [torch.nn.Parameter(torch.ones(2))], **options}


def values(optimizer, key="lr"):
    return [float(each[key]) for each in optimizer.param_groups]


def advance(scheduler, steps=1):
    for _ in range(steps):
        scheduler.optimizer.step()
        scheduler.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_starts_at_step_zero_and_drives_several_keys():
    optimizer = SGD([group(), group()])
    scheduler = Scheduler(optimizer, lr=RISING, momentum=[None, lambda step: step / 4])
    assert scheduler.get_last_lr() == [0.125, 0.125]
    advance(scheduler, 2)
    assert scheduler.get_last_lr() == scheduler.get_lr() == values(optimizer) == [0.375, 0.375]
    assert values(optimizer, "momentum") == [0, 0.5]


def test_fills_tensors_in_place_also_inside_tuples():
    lr, betas = torch.tensor(1.0), (torch.tensor(0.9), torch.tensor(0.99))
    optimizer = Adam([group(), group()], lr=lr, betas=betas)
    scheduler = Scheduler(optimizer, lr=RISING, betas=lambda step: (RISING(step), 0.5))
    reported = scheduler.get_last_lr()
    advance(scheduler)
    assert all(each["lr"] is lr and each["betas"][0] is betas[0] for each in optimizer.param_groups)
    assert (lr, *betas) == (0.25, 0.25, 0.5)
    assert reported == [0.125, 0.125]


def test_drives_options_that_start_as_none():
    optimizer = SGD([group(limit=None, bounds=None)])
    advance(Scheduler(optimizer, limit=RISING, bounds=lambda step: (None, RISING(step))))
    assert optimizer.param_groups[0]["limit"] == 0.25
    assert optimizer.param_groups[0]["bounds"] == (None, 0.25)


@pytest.mark.parametrize(
    ("key", "sequence"),
    [
        ("max_grad_norm", [2.0, None, 1.0, None]),
        ("grad_bounds", [(-1, 1), (None, 1), None, (-2, None)]),
    ],
)
@pytest.mark.parametrize("starts_on", [False, True])
def test_switches_an_option_off_and_on(key, sequence, starts_on):
    optimizer = fusestep.SGD([group()], **{key: sequence[0] if starts_on else None})
    scheduler = Scheduler(optimizer, **{key: sequence.__getitem__})
    for expected in sequence[1:]:
        advance(scheduler)
        assert optimizer.param_groups[0][key] == expected


def test_an_optional_limit_may_be_infinite_but_not_nan():
    optimizer = SGD([group(limit=None)])
    Scheduler(optimizer, limit=lambda step: math.inf)
    assert values(optimizer, "limit") == [math.inf]
    with pytest.raises(ValueError, match="a finite number, got nan"):
        Scheduler(SGD([group(limit=None)]), limit=lambda step: math.nan)


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": torch.tensor(1.0)}, {"grad_bounds": (None, torch.tensor(1.0))}]
)
def test_a_tensor_is_not_switched_off(option):
    with pytest.raises(TypeError, match="got None"):
        Scheduler(fusestep.SGD([group()], **option), **dict.fromkeys(option, lambda step: None))


def test_a_tuple_has_a_function_for_each_group_where_the_key_holds_a_number():
    optimizer = SGD([group(), group()])
    Scheduler(optimizer, lr=(fixed(1), fixed(2)))
    assert values(optimizer) == [1, 2]


@pytest.mark.parametrize("second", [fixed(0.5), None])
def test_a_shared_tensor_cannot_take_two_values(second):
    lr = torch.tensor(1.0)
    with pytest.raises(ValueError, match="group 0 and lr of group 1 are one tensor"):
        Scheduler(SGD([group(), group()], lr=lr), lr=[RISING, second])
    assert lr == 1


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_one_function_does_not_flatten_groups(key):
    optimizer = SGD([group(**{key: 0.5}), group()])
    with pytest.raises(ValueError, match=f"groups differ in {key}.*as a list"):
        Scheduler(optimizer, **{key: RISING})
    Scheduler(optimizer, **{key: [RISING, RISING]})
    assert values(optimizer, key) == [0.125, 0.125]


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e300, "0.5", True, None, (0.1, 0.2)])
def test_a_bad_value_changes_nothing(bad):
    optimizer = SGD([group()], momentum=torch.tensor(0.9))
    scheduler = Scheduler(optimizer, lr=RISING, momentum=lambda step: bad if step else 0.5)
    with pytest.raises((TypeError, ValueError), match=r"momentum .*of group 0"):
        advance(scheduler)
    assert (values(optimizer), values(optimizer, "momentum")) == ([0.125], [0.5])
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize(
    ("schedules", "error", "message"),
    [
        ({}, TypeError, "nothing to drive"),
        ({"weight_decy": RISING}, ValueError, "Near names: weight_decay"),
        ({"momentum": RISING}, ValueError, "It has: lr, betas"),
        ({"lr": 0.1}, TypeError, "lr must be a function"),
        ({"lr": [RISING, RISING]}, ValueError, "each of the 1 parameter groups, got 2"),
        ({"betas": (RISING, RISING)}, TypeError, "betas must be a function"),
        ({"betas": RISING}, TypeError, "a tuple of 2 numbers"),
        ({"amsgrad": RISING}, TypeError, "cannot be driven"),
    ],
)
def test_bad_arguments(schedules, error, message):
    with pytest.raises(error, match=message):
        Scheduler(Adam([group()]), **schedules)


def test_an_integer_tensor_is_refused():
    with pytest.raises(TypeError, match="floating-point tensor"):
        Scheduler(SGD([group()], lr=torch.tensor(1)), lr=RISING)


def alone(optimizer):
    return Scheduler(optimizer, lr=lambda step: np.float32(RISING(step)), momentum=[RISING, None])


def before_torchs(optimizer):
    return SequentialLR(optimizer, [alone(optimizer), ExponentialLR(optimizer, 0.5)], [3])


def before_another(optimizer):
    second = Scheduler(optimizer, lr=linear(4, 1), momentum=[fixed(0.75), None])
    return SequentialLR(optimizer, [alone(optimizer), second], [3])


def test_sequential_switches_at_the_milestone():
    optimizer = SGD([group(), group()])
    scheduler = before_another(optimizer)
    seen = []
    for _ in range(5):
        seen.append((scheduler.get_last_lr()[0], values(optimizer, "momentum")[0]))
        advance(scheduler)
    assert seen == [(0.125, 0.125), (0.25, 0.25), (0.375, 0.375), (4, 0.75), (5, 0.75)]


@pytest.mark.parametrize("build", [alone, before_torchs, before_another])
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("saved_at", [0, 2, 5])
@pytest.mark.parametrize("optimizer_loads", ["first", "between", "last"])
def test_resumes_in_any_order(build, rate, saved_at, optimizer_loads):
    original = build(SGD([group(), group()], lr=rate(1.0)))
    advance(original, saved_at)
    optimizer_state, state = through_a_file(
        (original.optimizer.state_dict(), original.state_dict())
    )

    optimizer = SGD([group(), group()], lr=rate(1.0))
    if optimizer_loads == "first":
        optimizer.load_state_dict(optimizer_state)
    resumed = build(optimizer)
    if optimizer_loads == "between":
        optimizer.load_state_dict(optimizer_state)
    resumed.load_state_dict(state)
    if optimizer_loads == "last":
        optimizer.load_state_dict(optimizer_state)

    for _ in range(4):
        assert resumed.get_last_lr() == original.get_last_lr()
        for key in ("lr", "momentum"):
            assert values(optimizer, key) == values(original.optimizer, key)
        advance(original)
        advance(resumed)


def test_a_state_that_does_not_fit_is_refused():
    scheduler = Scheduler(SGD([group()]), lr=RISING)
    with pytest.raises(ValueError, match="saved with 2 parameter groups"):
        scheduler.load_state_dict(alone(SGD([group(), group()])).state_dict())
    with pytest.raises(ValueError, match="not a Scheduler's state"):
        scheduler.load_state_dict(ExponentialLR(SGD([group()]), 0.5).state_dict())


def test_a_new_group_follows_a_single_function():
    optimizer = SGD([group()])
    scheduler = Scheduler(optimizer, lr=RISING)
    optimizer.add_param_group(group())
    advance(scheduler)
    assert scheduler.get_last_lr() == [0.25, 0.25]
    optimizer.add_param_group(group(lr=7))
    with pytest.warns(UserWarning, match="group 2 came with lr=7.*lr_factor"):
        advance(scheduler)
    advance(scheduler)
    assert values(optimizer) == [0.5, 0.5, 0.5]


def test_a_new_group_beyond_a_list_is_left_alone():
    optimizer = SGD([group()])
    scheduler = Scheduler(optimizer, lr=[RISING])
    optimizer.add_param_group(group(lr=7))
    with pytest.warns(UserWarning, match="group 1 is not in the list"):
        advance(scheduler)
    assert scheduler.get_last_lr() == [0.25, 7]

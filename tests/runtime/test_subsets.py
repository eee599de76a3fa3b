"""Gradients that come and go, as with dropped layers: one plan serves, and changes no result."""

import copy
import random

import pytest
import torch
from oracle import RULES, bits, parameter, snapshot

import fusestep


def mixed_run(name, device, steps, replans):
    torch.manual_seed(0)
    chance = random.Random(0)
    params = [
        parameter(5, 7, dtype=dtype, device=device)
        for dtype in (torch.float32, torch.bfloat16, torch.float64) * 2
    ]
    params.append(torch.randn(6, 8, device=device)[:, ::2].requires_grad_())
    groups = [{"params": params[:3]}, {"params": params[3:], "rescale_grad": 2}]
    optimizer, history = RULES[name](groups, max_grad_norm=1), []
    for step in range(steps):
        for param in params:
            param.grad = torch.randn_like(param) if not step or chance.random() < 0.5 else None
        if replans:
            optimizer._engine.planner = None
        optimizer.step()
        norm = None if optimizer.grad_norm is None else optimizer.grad_norm.item()
        history.append((snapshot(optimizer), norm, [param._version for param in params]))
    return history


@pytest.mark.parametrize("name", ["AdamW", "GlobalYellowFin", "RowwiseAdagrad"])
@pytest.mark.slow_interpreted
def test_every_bit_is_that_of_a_fresh_plan(name, device, request):
    steps = 3 if request.node.callspec.params["device"] == "gpu" and device.type == "cpu" else 12
    assert mixed_run(name, device, steps, False) == mixed_run(name, device, steps, True)


def stepped(optimizer, params, active):
    for param, has_gradient in zip(params, active, strict=True):
        param.grad = torch.ones_like(param) if has_gradient else None
    optimizer.step()
    return optimizer._engine.plan


def test_a_plan_grows_to_all_parameters_that_have_had_a_gradient():
    params = [parameter(4) for _ in range(3)]
    optimizer = fusestep.SGD(params, lr=1, momentum=0.5)
    stepped(optimizer, params, [1, 0, 0])
    stepped(optimizer, params, [0, 1, 0])
    assert params[2] not in optimizer.state
    plan = stepped(optimizer, params, [0, 0, 1])
    for active in ([1, 1, 1], [1, 0, 0], [0, 1, 1]):
        assert stepped(optimizer, params, active) is plan
    assert [optimizer.state[param]["step"] for param in params] == [3, 3, 3]


def free_memory(optimizer, param):
    param.untyped_storage().resize_(0)


def drop_state(optimizer, param):
    del optimizer.state[param]


def ask_for_more_state(optimizer, param):
    optimizer.param_groups[1]["amsgrad"] = True


def narrow_state(optimizer, param):
    optimizer.param_groups[1]["state_dtype"] = torch.bfloat16


@pytest.mark.parametrize("event", [free_memory, drop_state, ask_for_more_state, narrow_state])
def test_nothing_is_asked_of_a_parameter_without_a_gradient(event):
    params = busy, idle = parameter(4), parameter(4)
    optimizer = fusestep.Adam([{"params": [busy]}, {"params": [idle]}])
    stepped(optimizer, params, [1, 1])
    stepped(optimizer, params, [1, 0])
    event(optimizer, idle)
    before = {key: bits(x) for key, x in optimizer.state.get(idle, {}).items()}
    for _ in range(2):
        stepped(optimizer, params, [1, 0])
    assert {key: bits(x) for key, x in optimizer.state.get(idle, {}).items()} == before
    assert optimizer.state[busy]["step"] == 4


def test_only_groups_with_gradients_must_agree_on_shared_state():
    params = parameter(4), parameter(4)
    optimizer = fusestep.GlobalYellowFin([{"params": [param]} for param in params])
    stepped(optimizer, params, [1, 1])
    optimizer.param_groups[1]["beta"] = 0.5
    stepped(optimizer, params, [1, 0])
    with pytest.raises(ValueError, match="must agree on beta"):
        stepped(optimizer, params, [1, 1])


def test_a_parameter_without_a_gradient_may_be_anothers_gradient():
    params = moving, idle = parameter(8), parameter(8)
    optimizer = fusestep.SGD(params, lr=1)
    stepped(optimizer, params, [1, 1])
    expected = moving.detach() - idle.detach()
    moving.grad, idle.grad = idle.detach(), None
    optimizer.step()
    assert torch.equal(moving, expected)


def test_a_copy_of_shared_state_never_turns_the_clock_back():
    params = idle, _ = parameter(4), parameter(4)
    optimizer = fusestep.GlobalYellowFin(params)
    stepped(optimizer, params, [1, 1])
    optimizer._engine.planner = None  # so that the idle one is in no plan
    stepped(optimizer, params, [0, 1])
    optimizer.state[idle] = copy.deepcopy(optimizer.state[idle])
    stepped(optimizer, params, [0, 1])
    stepped(optimizer, params, [1, 1])
    assert [optimizer.state[param]["tuner_step"] for param in params] == [4, 4]

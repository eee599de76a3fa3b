"""Rules as operators with explicit state."""

import copy
import weakref

import numpy as np
import pytest
import torch
from oracle import RULES, bits, parameter

import fusestep
from fusestep import functional
from fusestep.backends.cpu import jit


def all_bits(params, states):
    return [bits(x) for x in params], [{key: bits(x) for key, x in s.items()} for s in states]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_operators_equal_the_optimizer_and_share_its_kernels(name, fast_device):
    params = [parameter(4, 5, device=fast_device), parameter(3, device=fast_device)]
    options = {"max_grad_norm": 2}
    optimizer = RULES[name](params, **options)
    values, in_place = ([x.detach().clone() for x in params] for _ in range(2))
    state, state_in_place = (functional.init(name, x, **options) for x in (values, in_place))
    for step in (1, 2, 3):
        grads = [torch.randn_like(param) for param in params]
        params[0].grad, params[1].grad = grads
        optimizer.step()
        compiled, old = jit.kernel.cache_info().misses, (values, state)
        before = all_bits(*old)
        values, state = functional.update(name, values, grads, state, step, **options)
        functional.update_(RULES[name], in_place, grads, state_in_place, **options)
        assert all_bits(*old) == before
        assert jit.kernel.cache_info().misses == compiled
    expected = all_bits(params, [optimizer.state[param] for param in params])
    assert all_bits(values, state) == all_bits(in_place, state_in_place) == expected


def test_every_back_end(device):
    param = torch.ones(3, device=device)
    state = functional.init("Momentum", param)
    new, state = functional.update("Momentum", param, param * 2, state, lr=0.25)
    assert (new.tolist(), state["velocity"].tolist()) == ([0.5] * 3, [2] * 3)


def test_yellowfin_has_caffe2s_eight_outputs():
    param, grad = np.ones(4, np.float32), np.full(4, 3, np.float32)
    options = {"keep_g2_avg": True, "beta": 0.5, "curv_win_width": 3}
    state = functional.init("YellowFin", param, **options)
    param, state = functional.update("YellowFin", param, grad, state, step=1, **options)
    expected = {
        "moment": [0.3] * 4,
        "lr_avg": 0.1,
        "mu_avg": 0,
        "curv_win": [np.log(36), 0, 0],
        "g_avg": [1.5] * 4,
        "g2_avg": [4.5] * 4,
        "scalars_memory": [3, 18, np.log(36) / 2, np.log(36) / 2, 1 / 12],
    }
    np.testing.assert_allclose(param, 0.7)
    assert list(state) == ["step", *expected]
    for key, value in expected.items():
        np.testing.assert_allclose(state[key], value, rtol=1e-6, err_msg=key)


def test_the_step_given_is_the_step_used():
    param, grad = torch.zeros(1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    moments = {"exp_avg": param.clone(), "exp_avg_sq": param.clone()}
    for step in (2, np.int64(2), torch.tensor([2]), np.array(2.0)):
        new, _ = functional.update("Adam", param, grad, moments, step, lr=1, betas=(0.5, 0), eps=0)
        assert new.item() == pytest.approx(-0.5 / 0.75)


@pytest.mark.parametrize("step", [0, -1, 1.5, float("nan"), "1"])
def test_steps_count_from_one(step):
    param = torch.ones(2)
    with pytest.raises(ValueError, match="step counts from 1"):
        functional.update("Adam", param, param, functional.init("Adam", param), step)


def test_numpy_arrays_are_updated_where_they_are():
    table = np.ones((3, 6), np.float32)
    state = functional.init("Momentum", table[:, :2])
    velocity = state["velocity"]
    grad = np.broadcast_to(np.float32(2), (3, 2))  # read-only, which a gradient may be
    functional.update_("Momentum", table[:, :2], grad, state, lr=0.25)
    assert table.tolist() == [[0.5, 0.5, 1, 1, 1, 1]] * 3
    assert state["velocity"] is velocity
    assert velocity.tolist() == [[2, 2]] * 3


def test_state_in_upstreams_dtypes_is_updated_where_it_is():
    param, grad = np.ones(4, np.float32), np.arange(4, dtype=np.float32)
    clean = functional.init("YellowFin", param)
    upstream = {
        key: np.atleast_1d(x).astype(np.float32) for key, x in clean.items() if key != "step"
    }
    arrays = dict(upstream)
    for step in (1, 2):
        for state in (clean, upstream):
            functional.update_("YellowFin", param.copy(), grad, state, step)
    assert upstream.keys() == arrays.keys()
    for key, array in arrays.items():
        np.testing.assert_allclose(array, clean[key], rtol=1e-4, err_msg=key)


@pytest.mark.parametrize("frozen", ["param", "velocity"])
def test_read_only_arrays_are_refused_in_place_and_fine_out_of_place(frozen):
    arrays = {"param": np.ones(3), "velocity": np.zeros(3)}
    arrays[frozen].flags.writeable = False
    before = copy.deepcopy(arrays)
    arguments = ("Momentum", arrays["param"], np.ones(3)[::-1], {"velocity": arrays["velocity"]})
    with pytest.raises(ValueError, match="read-only"):
        functional.update_(*arguments)
    new, _ = functional.update(*arguments, lr=1)
    assert new.tolist() == [0] * 3
    np.testing.assert_equal(arrays, before)


def test_state_that_is_missing_or_misshapen_is_refused():
    param = torch.ones(3)
    state = functional.init("Adam", param)
    with pytest.raises(ValueError, match=r"has no 'max_exp_avg_sq'"):
        functional.update_("Adam", param, torch.ones(3), state, amsgrad=True)
    with pytest.raises(ValueError, match=r"'exp_avg' has shape \(2,\)"):
        functional.update_("Adam", param, torch.ones(3), state | {"exp_avg": torch.ones(2)})
    with pytest.raises(ValueError, match="one entry for each"):
        functional.update_("Adam", [param], [], [state])
    assert param.tolist() == [1] * 3


def test_sparse_gradients_and_storage_formats():
    options = {"state_dtype": torch.int8, "master_bits": 24, "lr": 0.1}
    param = parameter(64, 64, dtype=torch.bfloat16)
    values, optimizer = param.detach().clone(), fusestep.Adam([param], **options)
    state = functional.init("Adam", values, **options)
    for _ in range(2):
        param.grad = torch.randn_like(param).triu(20).to_sparse(1)
        optimizer.step()
        functional.update_("Adam", values, param.grad, state, **options)
    assert all_bits([values], [state]) == all_bits([param], [optimizer.state[param]])


@pytest.mark.parametrize("options", [{"state_dtype": torch.float32}, {"master_bits": 32}])
def test_a_storage_option_left_out_of_a_call_is_refused(options):
    param = torch.ones(3, dtype=torch.bfloat16)
    state = functional.init("Adam", param, **options)
    with pytest.raises(ValueError, match="the same options"):
        functional.update_("Adam", param, torch.ones_like(param), state)


def test_counts_may_be_plain_numbers():
    params = [torch.ones(2), torch.ones(3)]
    states = [state | {"step": 0} for state in functional.init("Adam", params)]
    functional.update_("Adam", params, [torch.ones(2), torch.ones(3)], states)
    assert [state["step"] for state in states] == [1, 1]


def test_the_plan_is_kept_across_new_arrays_and_floats(monkeypatch):
    monkeypatch.setattr(functional, "_kept", {})
    plans = []
    for step in (1, 2, 3):
        param, floats = torch.ones(5), {"lr": np.float64(0.1 / step), "betas": (0.1 * step, 0.5)}
        state = functional.init("Adam", param)
        functional.update_("Adam", param, torch.ones(5), state, step, **floats)
        plans += [engine.plan for engine, _ in functional._kept.values()]
    assert plans[0] is not None
    assert plans == plans[:1] * 3


@pytest.mark.parametrize("sparse", [False, True])
def test_a_kept_plan_holds_no_array(sparse, device):
    param, grad = (torch.ones(4, 3, device=device) for _ in range(2))
    grad, state = grad.to_sparse(1) if sparse else grad, functional.init("Adam", param)
    functional.update_("Adam", param, grad, state)
    arrays = [weakref.ref(x) for x in (param, grad, *state.values())]
    del param, grad, state
    assert [x() for x in arrays] == [None] * 5


def test_a_kept_plan_still_refuses_a_float_that_needs_more_state():
    param = torch.ones(3)
    state = functional.init("SGD", param, momentum=0.0)
    functional.update_("SGD", param, torch.ones(3), state, momentum=0.0)
    with pytest.raises(ValueError, match="has no 'momentum_buffer'"):
        functional.update_("SGD", param, torch.ones(3), state, momentum=0.9)

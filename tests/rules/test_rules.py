"""Every shipped rule against its own math in float64, and against what the math should do."""

import math

import pytest
import torch
from oracle import EVERY_RULE, RULES, Oracle, follow, parameter, snapshot

import fusestep

VARIANTS = [
    ("SGD", {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1}),
    ("RMSpropMX", {"centered": True, "clip_grad": 0.5}),
    ("RMSpropTF", {"centered": True, "momentum": 0.5, "lr_in_momentum": False}),
    ("RMSpropTF", {"weight_decay": 0.1, "decoupled_decay": True, "momentum": 0.5, "caution": True}),
    ("Prodigy", {"d0": 0.1, "slice_p": 11}),
    ("ProximalYogi", {"activation": "tanh", "l1": 0.1, "l2": 0.1}),
    ("OnlineYogi", {"activation": "tanh", "l1": 0.1, "l2": 0.1, "beta2": 0.9}),
    ("FTRL", {"lr_power": -0.3, "beta": 0.5, "l1": 0.1}),
    ("BoundedAdagrad", {"max_var_update": 0.01, "max_accumulator": 1}),
    ("YellowFin", {"nesterov": True, "keep_g2_avg": True, "curv_win_width": 2, "beta": 0.9}),
    ("GlobalYellowFin", {"sparsity_debias": True, "curv_win_width": 2, "start_momentum": 0.5}),
    ("AdEMAMix", {"warmup": 2, "weight_decay": 0.1}),
    ("Adopt", {"caution": True, "weight_decay": 0.1, "decoupled": True}),
    ("Adan", {"caution": True, "weight_decay": 0.1}),
    ("Lamb", {"trust_clip": True}),
    ("Lars", {"nesterov": True, "weight_decay": 0.1}),
]
# At its default, Prodigy's first steps are a few units in the last place of a float32 weight.
CASES = [*((name, {"d0": 0.1} if name == "Prodigy" else {}) for name in RULES), *VARIANTS]


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.sampled(6, interpreted=True)
def test_matches_its_oracle(name, options, device):
    param = parameter(9, 13, device=device)
    optimizer = RULES[name]([param], **options)
    start = param.detach().double().cpu()
    oracle = follow(optimizer, steps=3, tolerance=1e-6)
    moved = oracle[param] - start
    # Many rules move little at their defaults, so the movement has to be right too.
    torch.testing.assert_close(
        param.detach().double().cpu() - start, moved, rtol=0, atol=0.02 * moved.abs().max()
    )
    for key, state in optimizer.state.get(param, {}).items():
        expected = oracle.states[param][key]
        atol = 1e-5 * expected.abs().max()
        torch.testing.assert_close(state.double().cpu(), expected, rtol=0, atol=atol, msg=key)


@pytest.mark.parametrize(("name", "options"), CASES)
@pytest.mark.sampled(3)
def test_matches_its_oracle_closely_in_float64(name, options, fast_device):
    param = parameter(70, 33, dtype=torch.float64, device=fast_device)
    follow(RULES[name]([param], **options), steps=25, tolerance=1e-11)


@pytest.mark.parametrize("name", EVERY_RULE)
def test_docstring_gives_equations_a_source_and_advice(name):
    text = " ".join(EVERY_RULE[name].__doc__.split())
    assert "←" in text
    assert "(19" in text or "(20" in text
    assert "Use it" in text


def test_the_registry_has_every_exported_rule_in_any_case():
    classes = [getattr(fusestep, name) for name in fusestep.__all__]
    exported = {x for x in classes if isinstance(x, type) and issubclass(x, fusestep.Optimizer)}
    assert set(EVERY_RULE.values()) == exported - {fusestep.Optimizer}
    assert type(fusestep.create("proximalYOGI", [parameter(2)])) is fusestep.ProximalYogi


@pytest.mark.slow_interpreted
def test_one_tuner_for_many_tensors_equals_one_tensor(device):
    whole = parameter(60, device=device)
    parts = [part.clone().requires_grad_() for part in whole.detach().split([10, 20, 30])]
    parts[1] = parts[1].detach().double().requires_grad_()
    options = {"start_lr": 0.01, "curv_win_width": 2}
    groups = [{"params": parts[:2]}, {"params": parts[2:], "max_grad_norm": 1e9}]
    one, many = (fusestep.GlobalYellowFin(x, **options) for x in ([whole], groups))
    for _ in range(3):
        whole.grad = torch.randn_like(whole)
        for part, grad in zip(parts, whole.grad.split([10, 20, 30]), strict=True):
            part.grad = grad.to(part.dtype)
        one.step()
        many.step()
    torch.testing.assert_close(torch.cat(parts).float(), whole)
    assert many.state[parts[0]]["tuned_lr"] is many.state[parts[2]]["tuned_lr"]


def test_groups_must_agree_on_what_feeds_the_one_tuner():
    params = [parameter(3), parameter(3)]
    optimizer = fusestep.GlobalYellowFin([{"params": [param]} for param in params])
    follow_on = [torch.ones(3), torch.ones(3)]
    params[0].grad, params[1].grad = follow_on
    optimizer.step()
    optimizer.param_groups[1].update(lr=0.5, weight_decay=0.1)
    optimizer.step()
    optimizer.param_groups[1]["beta"] = 0.5
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="groups 0 and 1 must agree on beta"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("name", ["RMSprop", "RMSpropMX", "RMSpropTF"])
@pytest.mark.parametrize("size", [1, 1e4])
def test_centered_variance_stays_finite_under_constant_gradients(name, size, fast_device):
    param = parameter(200, device=fast_device)
    param.grad = size * (1 + 0.1 * torch.rand_like(param))
    optimizer = RULES[name]([param], centered=True)
    for _ in range(3000):
        optimizer.step()
    assert param.isfinite().all()


GRADIENTS = {
    "zero first": lambda step, noise: noise * (step > 0),
    "zero": lambda step, noise: noise * 0,
    "constant": lambda step, noise: torch.full_like(noise, 1e4),
    "tiny": lambda step, noise: noise * 1e-20,
    "huge": lambda step, noise: noise * 1e15,
    "spike": lambda step, noise: noise * (1e15 if step == 30 else 1e-3),
}


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize(
    ("name", "rate", "momentum"),
    [("YellowFin", "lr_avg", "mu_avg"), ("GlobalYellowFin", "tuned_lr", "tuned_momentum")],
)
def test_tuners_survive_awkward_gradients(name, rate, momentum, kind, fast_device):
    param = parameter(50, device=fast_device)
    optimizer = RULES[name]([param])
    for step in range(80):
        param.grad = GRADIENTS[kind](step, torch.randn_like(param))
        optimizer.step()
        assert 0 <= optimizer.state[param][rate] < math.inf
        assert 0 <= optimizer.state[param][momentum].float() < 1
    assert param.isfinite().all()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_decayed_state_is_never_subnormal(name, fast_device):
    param = parameter(40, device=fast_device)
    optimizer = RULES[name]([param])
    for step in range(1220):
        if step <= 20:
            param.grad = torch.randn_like(param) * (step < 20)
        optimizer.step()
        for key, state in optimizer.state[param].items() if step % 61 == 60 else ():
            assert not ((state != 0) & (state.abs() < torch.finfo(state.dtype).tiny)).any(), key


def one_step(rule, start, grads, device="cpu", **options):
    param = torch.tensor(start, dtype=torch.float64, device=device, requires_grad=True)
    optimizer = rule([param], **options)
    for grad in grads:
        param.grad = torch.tensor(grad, dtype=torch.float64, device=device)
        optimizer.step()
    return param.tolist(), {key: x.tolist() for key, x in optimizer.state[param].items()}


def test_yogi_grows_v_at_a_tie(device):
    options = {"initial_v": 4, "betas": (0, 0.5)}
    _, state = one_step(fusestep.ProximalYogi, [0.0], [[2.0]], device, **options)
    assert state["v"] == [6]


def test_online_yogi_by_hand(device):
    # v' = 1 + 0.75·4 = 4;  Z = 2 − 3·(2 − 1)/0.5 = −4;  p = (4 − 1)/(2/0.5 + 2·1) = 0.5
    options = {"lr": 0.5, "beta2": 0.25, "initial_v": 1, "l1": 1, "l2": 1}
    result = one_step(fusestep.OnlineYogi, [3.0], [[2.0]], device, **options)
    assert result == ([0.5], {"vs": [4], "linears": [-4]})


def test_online_yogi_is_ftrl_while_v_only_grows():
    grads, shared = [[1.0, -2.0], [3.0, 4.0], [-9.0, 8.0]], {"lr": 0.3, "l1": 0.2, "l2": 0.1}
    yogi, _ = one_step(fusestep.OnlineYogi, [1.0, -1.0], grads, beta2=0, **shared)
    assert yogi == pytest.approx(one_step(fusestep.FTRL, [1.0, -1.0], grads, **shared)[0])


@pytest.mark.parametrize(
    ("options", "expected", "accumulator"),
    [
        ({}, -4 / 3, 25),  # 4/√9
        ({"update_accumulator_first": True}, -0.8, 25),  # 4/√25
        ({"update_accumulator_first": True, "max_accumulator": 16}, -1, 16),
        ({"max_var_update": 0.5}, -0.5, 25),
        ({"max_var_update": 0, "max_accumulator": 0}, -4 / 3, 25),
    ],
)
def test_bounded_adagrad_by_hand(options, expected, accumulator, device):
    options = options | {"lr": 1, "initial_accumulator": 9}
    param, state = one_step(fusestep.BoundedAdagrad, [0.0], [[4.0]], device, **options)
    assert (param, state) == ([pytest.approx(expected)], {"accumulators": [accumulator]})


def test_bounded_adagrad_without_bounds_is_adagrad():
    grads = torch.randn(5, 3).tolist()
    bounded, _ = one_step(fusestep.BoundedAdagrad, [0.0] * 3, grads, update_accumulator_first=True)
    plain, _ = one_step(torch.optim.Adagrad, [0.0] * 3, grads, initial_accumulator_value=0.1, eps=0)
    assert bounded == pytest.approx(plain)


def test_rowwise_adagrad_by_hand(device):
    grad = [[1.0, 7.0], [-2.0, 2.0]]
    param, state = one_step(fusestep.RowwiseAdagrad, [[0.0] * 2] * 2, [grad], device, lr=1, eps=0)
    assert (param, state["sum"]) == ([[-0.2, -1.4], [1, -1]], [[25], [4]])


@pytest.mark.parametrize(
    "shape", [(), (5,), (70, 1), (3, 4, 5), (40, 64), (2, 100), (0, 3), (3, 0)]
)
def test_rows_of_any_shape(shape, device):
    follow(fusestep.RowwiseAdagrad([parameter(*shape, device=device)], lr=0.5), steps=2)


@pytest.mark.parametrize("name", ["FTRL", "OnlineYogi"])
@pytest.mark.parametrize("zero", [0, torch.tensor(0.0)])
def test_rules_that_divide_by_the_rate_rest_at_zero(name, zero, device):
    param = parameter(20, device=device)
    optimizer = RULES[name]([param], l1=0.1)
    follow(optimizer, steps=1)
    optimizer.param_groups[0]["lr"] = zero
    before = snapshot(optimizer)
    optimizer.step()
    assert snapshot(optimizer) == before


def test_momentum_that_starts_late_starts_undamped():
    results = []
    for rule in (fusestep.SGD, torch.optim.SGD):
        param = torch.zeros(3, requires_grad=True)
        param.grad = torch.ones(3)
        optimizer = rule([param], lr=0.1, dampening=0.5)
        for momentum in (0, 0, 0.9, 0.9):
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results)


def test_the_oracle_notices_a_wrong_step():
    param = parameter(5)
    optimizer = fusestep.AdamW([param], lr=0.1)
    oracle = Oracle(optimizer)
    param.grad = torch.ones(5)
    oracle.step()
    with pytest.raises(AssertionError):
        oracle.check()

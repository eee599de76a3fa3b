"""int8 state: what its codes keep, and that an outlier leaves its neighbours alone."""

import math

import pytest
import torch
from optim.test_users_classes import Divides, Yogi
from oracle import RULES, snapshot
from torch.testing import assert_close

import fusestep


class Keep(fusestep.Optimizer):
    """Averages the gradient into a state of each coding."""

    weight: float = 1.0

    def update(self, p, g, signed, divisor, square: fusestep.Squares):
        for state, term in ((signed, g), (divisor, g), (square, g.abs())):
            state.copy_(term if self.weight == 1 else state.lerp(term, self.weight))
        p.copy_(1 / divisor)


class Tapers(fusestep.Optimizer):
    """It divides by no state."""

    weight: float = 1.0

    def update(self, p, g, signed):
        signed.copy_(g if self.weight == 1 else signed.lerp(g, self.weight))


both_rules = pytest.mark.parametrize("rule", [Keep, Tapers])


def stepped(*grads, rule=Keep, device="cpu", dtype=torch.float32, **options):
    param = torch.zeros(grads[0].shape, device=device, dtype=dtype)
    optimizer = rule([param], state_dtype="int8", **options)
    for grad in grads:
        param.grad = grad.to(param)
        optimizer.step()
    assert ("signed:tapered_range" in optimizer.state[param]) == (rule is Tapers)
    assert optimizer.state[param]["signed"].dtype == torch.int8
    return optimizer


def decoded(optimizer):
    param = torch.zeros(optimizer.param_groups[0]["params"][0].shape)
    wide = type(optimizer)([param], state_dtype="float32")
    wide.load_state_dict(optimizer.state_dict())
    return {key: x for key, x in wide.state_dict()["state"][0].items() if key != "step"}


def expected(key, values):
    return values.abs() if key == "square" else values


def spread_over(octaves, shape=(128, 32)):
    return (torch.rand(shape) * -octaves).exp2() * torch.randn(shape).sign()


@pytest.mark.parametrize(("octaves", "bits"), [(0.5, 7), (3, 5), (7, 4), (15, 3), (30, 2)])
def test_a_block_keeps_as_many_bits_as_its_range_leaves(octaves, bits, fast_device):
    values = spread_over(octaves) * (torch.rand(128, 1) * 160 - 80).exp2()
    state = decoded(stepped(values, device=fast_device, rounding="nearest"))
    for key in state:
        half_a_step = 2.0 ** -(bits + 1 + (key == "square"))
        assert_close(state[key], expected(key, values), rtol=half_a_step + 2**-8, atol=0)


def test_a_divisor_without_negative_numbers_has_the_levels_of_a_square(fast_device):
    state = decoded(stepped(spread_over(50).abs(), device=fast_device, rounding="nearest"))
    assert torch.equal(state["divisor"], state["square"])


@pytest.mark.parametrize(("octaves", "bits"), [(0.5, 5), (8.9, 5), (14.9, 4), (22.9, 3), (30, 2)])
def test_tapered_levels_favour_large_numbers_and_keep_small_ones(octaves, bits, fast_device):
    values = spread_over(octaves) * (torch.rand(128, 1) * 160 - 80).exp2()
    found = decoded(stepped(values, rule=Tapers, device=fast_device, rounding="nearest"))["signed"]
    assert_close(found, values, rtol=2**-2, atol=0)
    assert ((found - values).abs() <= 2.0 ** -(bits + 1) * values.abs().amax(1, True)).all()


@both_rules
@pytest.mark.parametrize("octaves", [0.1, 3, 28])
def test_rounding_is_unbiased_and_the_states_do_not_share_it(rule, octaves, fast_device):
    block, count = spread_over(octaves, (32,)), 20_000
    state = decoded(stepped(block.repeat(count, 1), rule=rule, device=fast_device))
    errors = torch.stack([state[key].double() / expected(key, block) - 1 for key in state])
    gaps = errors.amax(1) - errors.amin(1)
    assert (errors.mean(1).abs() <= 2.5 * gaps / count**0.5 + 1e-6).all()  # five deviations
    assert (torch.corrcoef(errors.flatten(1)) - torch.eye(len(state))).abs().max() < 0.01


@both_rules
@pytest.mark.parametrize("outlier", [1, 1e3, 1e8])
@pytest.mark.sampled(5)
def test_a_slow_average_rises_and_falls_beside_an_outlier(rule, outlier, fast_device):
    grad = torch.ones(1024, 32)
    grad[:, 0] = outlier
    optimizer = stepped(*[grad] * 1000, rule=rule, device=fast_device, weight=1e-3)
    for mean in (0.632, 0.232):
        for state in decoded(optimizer).values():
            assert state[:, 1:].mean() == pytest.approx(mean, abs=5e-3)
        optimizer.param_groups[0]["params"][0].grad = torch.zeros(1024, 32, device=fast_device)
        for _ in range(1000):
            optimizer.step()


@both_rules
@pytest.mark.parametrize("shape", [(4099,), (100, 41)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow_interpreted
@pytest.mark.sampled(3)
def test_zero_inf_and_nan_survive_and_leave_their_blocks_alone(rule, shape, dtype, device):
    values = spread_over(3, shape).to(dtype).float()
    specials = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0])
    values.view(-1)[[3, 4, 40, 70, 71]] = specials
    values.view(-1)[205:610] = specials.repeat_interleave(81)  # whole blocks of each
    values.view(-1)[-1] = math.inf
    first = decoded(stepped(values, rule=rule, device=device, dtype=dtype))
    # This one has been through the kernels' own decoding.
    second = decoded(stepped(values, values * 0, rule=rule, device=device, dtype=dtype, weight=0.5))
    for key in first:
        exact = expected(key, values)
        assert_close(first[key], exact, rtol=2**-4, atol=0, equal_nan=True)
        assert torch.equal(second[key].isfinite(), exact.isfinite())
        assert torch.equal(second[key] == 0, exact == 0)


@pytest.mark.slow_interpreted
def test_below_its_range_a_divisor_is_raised_and_any_other_state_dropped(device):
    values = torch.tensor([1.0, 1e-25, 0, 1e-39]).repeat(1024)
    state = decoded(stepped(torch.ones(4096), values, device=device))
    assert state["signed"][:4].tolist() == [1, 0, 0, 0]
    tapered = decoded(stepped(values, rule=Tapers, device=device))
    assert tapered["signed"][:4].tolist() == [1, 0, 0, 0]
    for key in ("divisor", "square"):
        assert state[key][:4].tolist() == [1, 2.0**-63, 0, 0]


@both_rules
def test_the_least_and_the_greatest_octave_survive(rule, fast_device):
    tiny = torch.finfo(torch.float32).tiny
    values = torch.tensor([tiny, 1.5 * tiny, 2.0**127, 1.5 * 2.0**127]).repeat(16, 64, 1).mT
    for key, state in decoded(stepped(values.flatten(0, 1), rule=rule, device=fast_device)).items():
        assert torch.equal(state, values.flatten(0, 1)), key


def test_a_value_that_dies_away_leaves_its_block_two_bits(fast_device):
    values = spread_over(2).abs()
    grads = [values.index_fill(1, torch.tensor(0), 2.0**-x) for x in range(0, 120, 4)]
    state = decoded(stepped(*grads, device=fast_device, rounding="nearest"))
    for key in state:
        assert_close(state[key][:, 1:], values[:, 1:], rtol=2**-3 + 2**-8, atol=0)


@both_rules
@pytest.mark.parametrize("shape", [(4100,), (100, 41), (8, 600)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rounding", "weight"), [("stochastic", 0.5), ("nearest", 1.0)])
@pytest.mark.slow_interpreted
@pytest.mark.sampled(11)
def test_every_back_end_finds_the_same_ranges_and_codes(
    rule, shape, dtype, rounding, weight, device
):
    grads = [spread_over(x, shape) * 2.0**y for x, y in ((1, -120), (20, 0), (9, 0), (200, 100))]
    grads[1].abs_()
    if weight == 1:  # an average would make NaNs of them, whose sign is the back end's own
        grads[3].view(-1)[::97] = math.inf
    options = {"rule": rule, "dtype": dtype, "rounding": rounding, "weight": weight}
    for count in (2, 4):
        ours = snapshot(stepped(*grads[:count], device=device, **options))
        with fusestep.backend("cpu" if device.type == "cpu" else "eager"):
            assert ours == snapshot(stepped(*grads[:count], **options))


def neighbours(rule, grads, state_dtype):
    """The other columns' progress from step 100 on, and their largest update."""
    param, largest = torch.full((128, 32), 1e-3), 0
    optimizer = rule([param], state_dtype=state_dtype)
    for step, param.grad in enumerate(grads):
        before = param.clone()
        if step == 100:
            start = before
        optimizer.step()
        largest = max(largest, (param - before)[:, 1:].abs().max().item())
    return (param - start)[:, 1:].mean().item(), largest


def with_outliers(kind):
    grads = 1 + torch.randn(600, 128, 32)
    if kind == "column":
        grads[:, :, 0] *= 1000
    else:
        grads *= 1e-3 if kind == "spike over small gradients" else 1
        grads[100, :, 0] = 1e6
    return grads


VARIANTS = {
    "Prodigy": {"growth_rate": 1.01},  # these gradients never turn, so its rate would overflow
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9},
    "AdafactorHF": {"beta1": 0.9},
    "Adam": {"amsgrad": True},
}


@pytest.mark.parametrize("kind", ["spike", "column", "spike over small gradients"])
@pytest.mark.parametrize("name", ["AdamW", "a user's", "a user's divisor", *RULES])
@pytest.mark.sampled(19)
def test_the_neighbours_of_an_outlier_keep_their_pace(name, kind):
    def rule(params, **options):
        chosen = {"a user's": Yogi, "a user's divisor": Divides, **RULES}[name]
        return chosen(params, **options, **VARIANTS.get(name, {}))

    grads = with_outliers(kind)
    narrow, wide = (neighbours(rule, grads, x) for x in ("int8", None))
    assert narrow[0] == pytest.approx(wide[0], rel=0.25)
    assert narrow[1] <= 2 * wide[1]


@pytest.mark.parametrize("rule", [fusestep.AdamW, Yogi])
def test_so_do_those_of_any_spike_whose_square_is_finite(rule):
    grads = with_outliers("spike")
    grads[100, :, 0] = 1e18
    narrow, wide = (neighbours(rule, grads, x)[0] for x in ("int8", None))
    assert narrow / wide > 0.5


@pytest.mark.parametrize("rule", [fusestep.Prodigy, fusestep.AdamW])
def test_a_long_vector_resumes_in_int8_beside_a_state_in_bfloat16(rule):
    param = torch.ones(4096, dtype=torch.bfloat16, requires_grad=True)
    optimizer = rule([param], state_dtype="int8", ema_decay=0.9)
    param.grad = torch.randn_like(param)
    optimizer.step()
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert snapshot(optimizer) == before
    assert any(x.dtype == torch.int8 for x in optimizer.state[param].values())

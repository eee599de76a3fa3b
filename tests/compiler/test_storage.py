"""Stochastic rounding, narrow state, int8 blocks and split weights."""

import itertools
import math
from typing import Annotated

import pytest
import torch
from expressions import disagree, ulp
from oracle import RULES, Oracle, bits, follow, parameter, snapshot

import fusestep

BF16, F16 = torch.bfloat16, torch.float16
FORMATS = {
    "bfloat16": (BF16, {}),
    "float16": (F16, {}),
    "float32 state": (BF16, {"state_dtype": torch.float32}),
    "bfloat16 state": (torch.float32, {"state_dtype": BF16}),
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "master 32": (BF16, {"master_bits": 32}),
    "int8 master 24": (BF16, {"state_dtype": torch.int8, "master_bits": 24}),
    "float16 master 24": (F16, {"master_bits": 24}),
}


class Keep(fusestep.Optimizer):
    """Copies the gradient into the parameter and two states, which shows how each is stored."""

    def update(
        self, p, g, signed, square: Annotated[torch.Tensor, fusestep.State(nonnegative=True)]
    ):
        p.copy_(g)
        signed.copy_(g)
        square.copy_(g.abs())


def stored(values, dtype, device, **options):
    param = torch.zeros(values.shape, dtype=dtype, device=device, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = values.to(device)
    optimizer = Keep([param], **options)
    optimizer.step()
    return param, optimizer


def widened(optimizer):
    """The first parameter's state, by way of a wide optimizer."""
    param = optimizer.param_groups[0]["params"][0].detach().float().requires_grad_()
    wide = type(optimizer)([param])
    wide.load_state_dict(optimizer.state_dict())
    return {key: state.cpu() for key, state in wide.state_dict()["state"][0].items()}


def ones(size, device, dtype=BF16, grad=0.0):
    param = torch.ones(size, dtype=dtype, device=device, requires_grad=True)
    param.grad = torch.full_like(param, grad)
    return param


def run(optimizer, steps):
    for _ in range(steps):
        optimizer.step()


def assert_same(ours, expected):
    torch.testing.assert_close(ours.detach().cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_small_steps_add_up(dtype, fast_device):
    param = ones(100_000, fast_device, dtype, grad=1)
    run(fusestep.SGD([param], lr=1e-4), 1000)
    assert param.float().mean().item() == pytest.approx(0.9, abs=3e-4)


def test_nearest_rounding_loses_them(fast_device):
    param = ones(100, fast_device, grad=1)
    run(fusestep.SGD([param], lr=1e-4, rounding="nearest"), 10)
    assert (param == 1).all()


def test_tiny_decay_adds_up(fast_device):
    param = ones(10_000, fast_device)
    run(fusestep.AdamW([param], lr=1e-3, weight_decay=1e-2), 10_000)
    assert param.float().mean().item() == pytest.approx(0.905, abs=1e-3)


@pytest.mark.parametrize("state_dtype", [BF16, torch.int8])
def test_slow_averages_rise_and_fall(state_dtype, fast_device):
    param = ones(20_000, fast_device, grad=1)
    optimizer = fusestep.Adam([param], state_dtype=state_dtype)
    for expected in (0.632, 0.232):
        run(optimizer, 1000)
        assert widened(optimizer)["exp_avg_sq"].mean().item() == pytest.approx(expected, abs=3e-3)
        param.grad.zero_()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_exact_value_survives(dtype, fast_device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same(stored(every.float(), dtype, fast_device)[0], every)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("master_bits", [None, 24, 32])
def test_special_values_survive(dtype, master_bits, device):
    loud_nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([math.inf, -math.inf, 0.0, -0.0, 1.5]), loud_nans])
    param, optimizer = stored(values, dtype, device, master_bits=master_bits)
    assert_same(param, values.to(dtype))
    assert_same(optimizer.master_weights()[0], values)
    assert param[3].signbit()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_nearest_rounding_is_pytorchs(dtype, device):
    values = torch.randint(-(2**31), 2**31, (2000,), dtype=torch.int32)
    values = torch.cat([values[:1000], values[1000:] & -0x1000]).view(torch.float32)  # with ties
    assert_same(stored(values, dtype, device, rounding="nearest")[0], values.to(dtype))


@pytest.mark.parametrize("value", [3.3e-8, 1.234e-5, 0.7003, -1234.5])
def test_float16_rounding_is_unbiased_also_below_its_normal_range(value, fast_device):
    param, _ = stored(torch.full((200_000,), value), F16, fast_device)
    low, high = param.double().unique().tolist()
    assert param.double().mean().item() == pytest.approx(value, abs=0.005 * (high - low))


def test_noise_is_uncorrelated_across_tensors_states_steps_seeds_and_neighbours(fast_device):
    draws = []
    for seed in (0, 1, 1 << 32):
        params = [ones(50_000, fast_device) for _ in range(2)]
        for param in params:
            param.grad, param.grad_dtype = None, torch.float32
            param.grad = torch.full((50_000,), 1 + 2**-8, device=fast_device)  # a tie
        optimizer = Keep(params, seed=seed)
        for _ in range(2):
            optimizer.step()
            for param in params:
                state = optimizer.state[param]
                draws += [x.detach().float() for x in (param, state["signed"], state["square"])]
    draws += [draws[i].roll(shift) for i in range(3) for shift in (1, 2, 3, 32, 256, 4096)]
    correlations = torch.corrcoef(torch.stack(draws)) - torch.eye(len(draws), device=fast_device)
    assert correlations.abs().max() < 0.025


@pytest.mark.parametrize("chance", [2**-10, 2**-5, 0.75])
def test_stores_round_up_as_often_and_as_independently_as_coins(chance, fast_device):
    size, steps = 1 << 18, 8
    param = ones(size, fast_device)
    param.grad, param.grad_dtype = None, torch.float32
    param.grad = torch.full((size,), 1 + chance * 2**-7, device=fast_device)
    optimizer, ups = Keep([param]), []
    for _ in range(steps):
        optimizer.step()
        state = optimizer.state[param]
        ups.append(torch.stack([param.detach(), state["signed"], state["square"]]) > 1)
    ups = torch.stack(ups, 1)  # by store, step and element

    def assert_rate(events, rate):
        expected = rate * events.numel()
        assert abs(events.sum().item() - expected) < 5 * expected**0.5 + 1

    for store in ups:
        assert_rate(store, chance)
        assert_rate(store[:, ::768], chance)  # one column of a matrix
        assert_rate(store[1:] & store[:-1], chance**2)
        for lag in (1, 768, 1 << 16):
            assert_rate(store[:, lag:] & store[:, :-lag], chance**2)
    if chance**2 > 2**-16:  # an element's draws are shuffles of the same 16 bits
        for one, other in itertools.combinations(ups, 2):
            assert_rate(one & other, chance**2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(4100,), (100, 41)])
@pytest.mark.sampled(3)
def test_every_back_end_stores_the_same_bits(format, shape, device):
    dtype, options = FORMATS[format]
    values = torch.randn(shape) * torch.randn(shape).exp()
    generator = torch.get_rng_state()
    ours = snapshot(stored(values, dtype, device, **options)[1])
    with fusestep.backend("cpu" if device.type == "cpu" else "eager"):
        assert ours == snapshot(stored(values, dtype, "cpu", **options)[1])
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize("dim", [1, None])
def test_codes_of_a_value_that_is_the_same_for_many_elements(dim, device):
    class Means(fusestep.Optimizer):
        def update(self, p, g, square: fusestep.Squares):
            square.copy_((g * g).mean(dim, keepdim=True))

    param = parameter(64, 64, device=device)
    param.grad = torch.randn_like(param)
    (optimizer := Means([param], state_dtype=torch.int8)).step()
    expected = param.grad.square().mean(dim, keepdim=True).expand(64, 64).cpu()
    torch.testing.assert_close(widened(optimizer)["square"], expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_float16_with_tiny_gradients(name, fast_device):
    param = parameter(64, dtype=F16, device=fast_device)
    tiny = torch.tensor([0, 1e-5], dtype=F16, device=fast_device).repeat(32)
    optimizer, param.grad = RULES[name]([param]), tiny
    oracle, allowed = Oracle(optimizer), 0
    for _ in range(2):
        oracle.step()
        optimizer.step()
        allowed += ulp(oracle[param], F16)  # each step rounds at the size that it has reached
    assert not disagree(param.detach().cpu(), oracle[param], allowed, signed_zeros=False).any()


def largest_update(name, options, dtype, grads, device):
    """In float32 arithmetic, as the rule computes it: the spacing of 16-bit weights is apart."""
    param = torch.randn(128, 64, generator=torch.Generator().manual_seed(1)).mul(1e-3).bfloat16()
    param = param.to(device, dtype).requires_grad_()
    optimizer, largest = RULES[name]([param], **options), 0
    for grad in grads:
        (before,) = optimizer.master_weights()
        param.grad = grad.to(device, dtype)
        optimizer.step()
        (after,) = optimizer.master_weights()
        spacing = 0 if "master_bits" in options else torch.finfo(dtype).eps * after.abs()
        largest = max(largest, ((after - before).abs() - spacing).max().item())
    return largest


CENTERED = [(name, {"centered": True}) for name in ("RMSprop", "RMSpropMX", "RMSpropTF")]


@pytest.mark.parametrize("tails", ["light", "heavy"])
@pytest.mark.parametrize(
    ("name", "fields"), [*((name, {}) for name in RULES), *CENTERED, ("Adam", {"amsgrad": True})]
)
@pytest.mark.sampled(23)
def test_no_format_makes_updates_blow_up(name, fields, tails, fast_device):
    noise = torch.randn(150, 128, 64)
    if tails == "light":
        grads = torch.randn(128, 64) * (1 + 0.1 * noise)
    else:
        grads = 0.01 * noise * torch.randn(150, 128, 64).exp() * torch.randn(128, 64).mul(2).exp()
    grads = grads.clamp(-1e3, 1e3).bfloat16()
    limit = 2 * largest_update(name, fields, torch.float32, grads, fast_device)
    for format in ("bfloat16", "bfloat16 state", "int8", "int8 master 24"):
        dtype, options = FORMATS[format]
        assert largest_update(name, fields | options, dtype, grads, fast_device) <= limit, format


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(6)
def test_32_master_bits_reproduce_float32(name, fast_device):
    narrow = parameter(50, 7, dtype=BF16, device=fast_device)
    wide = narrow.detach().float().requires_grad_()
    split = RULES[name]([narrow], master_bits=32, state_dtype=torch.float32, max_grad_norm=5)
    plain = RULES[name]([wide], max_grad_norm=5)
    for _ in range(10):
        narrow.grad = torch.randn_like(narrow)
        wide.grad = narrow.grad.float()
        split.step()
        plain.step()
    assert bits(split.master_weights()[0]) == bits(wide)
    assert ((narrow.float() - wide).abs() <= (wide.bfloat16().float() - wide).abs()).all()


@pytest.mark.parametrize(
    ("dtype", "master_bits", "error"),
    [(BF16, 32, 0), (BF16, 24, 2**-15), (F16, 32, 0), (F16, 24, 2**-17)],
)
def test_master_weights_go_in_and_come_out(dtype, master_bits, error, device):
    weights = (torch.rand(30, 40) + 0.01) * torch.randn(30, 40).sign()
    param = torch.zeros(40, 30, dtype=dtype, device=device).t().requires_grad_()
    optimizer = fusestep.SGD([param], master_bits=master_bits)
    optimizer.load_master_weights([weights])
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(optimizer.master_weights()[0].cpu(), weights, rtol=error, atol=0)
    torch.testing.assert_close(param.cpu(), weights.to(dtype))
    with pytest.raises(ValueError, match=r"parameter 0.*shape \(3,\)"):
        optimizer.load_master_weights([torch.ones(3)])


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("master_bits", [24, 32])
def test_an_overwritten_weight_is_respected(dtype, master_bits, device):
    param = parameter(400, dtype=dtype, device=device)
    optimizer = fusestep.SGD([param], lr=0.01, master_bits=master_bits)
    follow(optimizer, steps=1, tolerance=1e-2)
    written = torch.tensor([0, -0.0, 1, -2, 0.3, 1e-7, math.inf, -math.inf], dtype=dtype).repeat(50)
    param.data.copy_(written)
    param.grad.zero_()
    optimizer.step()
    assert_same(param, written)


def test_int8_state_starts_at_its_start_value(device):
    param = parameter(64, 64, device=device)
    optimizer = fusestep.ProximalAdagrad([param], state_dtype=torch.int8, initial_accumulator=0.3)
    torch.testing.assert_close(
        widened(optimizer)["accumulators"], torch.full((64, 64), 0.3), rtol=0.01, atol=0
    )


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({}, 8),
        ({"state_dtype": torch.int8, "master_bits": 24}, 7.2),
        ({"state_dtype": torch.int8}, 6.2),
    ],
)
def test_bytes_for_each_parameter(options, limit, fast_device):
    param = parameter(512, 768, dtype=BF16, device=fast_device)
    optimizer = fusestep.AdamW([param], **options)
    predicted = optimizer.state_spec().bytes
    follow(optimizer, steps=1, tolerance=1e-2)
    assert sum(x.nbytes for x in optimizer.state[param].values()) == predicted
    assert round(4 + predicted / param.numel(), 3) <= limit


@pytest.mark.slow_interpreted
def test_formats_apply_to_the_tensors_that_they_fit(device):
    shapes_and_dtypes = [
        ((64, 64), BF16),
        ((64, 64), torch.float32),
        ((64, 64), torch.complex64),
        ((5,), BF16),
        ((2048, 2), BF16),
    ]
    params = [parameter(*shape, dtype=dtype, device=device) for shape, dtype in shapes_and_dtypes]
    optimizer = fusestep.AdamW(params, state_dtype=torch.int8, master_bits=32)
    follow(optimizer, steps=1, tolerance=1e-2)
    kept = [
        (optimizer.state[x]["exp_avg"].dtype, "param:low" in optimizer.state[x]) for x in params
    ]
    small = (BF16, True)
    assert kept == [(torch.int8, True), (torch.int8, False), (torch.complex64, False), small, small]


def test_the_format_may_change_between_steps(fast_device):
    param = parameter(8, 32, 4, 4, device=fast_device)
    param = param.detach().to(memory_format=torch.channels_last).requires_grad_()
    optimizer = fusestep.AdamW([param], lr=0.1)
    oracle = follow(optimizer, steps=1)
    for state_dtype in (torch.int8, BF16, torch.int8, None):
        optimizer.param_groups[0]["state_dtype"] = state_dtype
        oracle.step()
        optimizer.step()
        assert optimizer.state[param]["exp_avg"].dtype == (state_dtype or torch.float32)
    # Four steps of 0.1, from state that is off by 2% at the median: a quarter of 1/12, a level.
    assert (param.cpu() - oracle[param]).abs().median() < 4 * 0.1 * 0.02
    assert sorted(optimizer.state[param]) == ["exp_avg", "exp_avg_sq", "step"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [64, 40])
@pytest.mark.slow_interpreted
def test_sparse_rows_store_what_dense_ones_would(format, width, device):
    dtype, options = FORMATS[format]
    options = options | {"max_grad_norm": 1e9, "grad_bounds": (-2, 2), "skip_nonfinite": True}
    rows, start = (
        torch.tensor([3, 4, 109], device=device),
        parameter(110, width, dtype=dtype, device=device),
    )
    values = torch.randn(3, width).to(device, dtype)
    sparse = torch.sparse_coo_tensor(rows[None], values, start.shape, check_invariants=True)
    results = []
    for grad in (sparse, sparse.to_dense()):
        param = start.detach().clone().requires_grad_()
        param.grad = grad
        optimizer = fusestep.Adam([param], lr=0.1, **options)
        optimizer.step()
        results.append(
            [bits(x[rows]) for x in (param, *optimizer.state[param].values()) if x.dim()]
        )
        assert torch.equal(param[5:109], start[5:109])
    assert results[0] == results[1]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_a_wide_checkpoint_of_any_rule_loads_narrow_and_back(name):
    wide = RULES[name]([parameter(64, 64)])
    follow(wide, steps=2)
    narrow = RULES[name]([parameter(64, 64, dtype=BF16)], state_dtype=torch.int8, master_bits=24)
    narrow.load_state_dict(wide.state_dict())
    returned = widened(narrow)
    for key, state in wide.state_dict()["state"][0].items():
        # Half a step of the coarsest levels: a block's smallest numbers may have two in an octave.
        torch.testing.assert_close(returned[key], state, rtol=1 / 4, atol=0)
        assert (returned[key] - state).norm() <= 0.04 * state.norm()


def test_saving_does_not_narrow_the_state_of_a_sparse_vector():
    param = parameter(4099)
    optimizer = fusestep.Momentum([param], state_dtype=torch.int8)
    param.grad = torch.randn(4099).to_sparse()
    optimizer.step()
    optimizer.zero_grad()
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert snapshot(optimizer) == before


class MakesNaNs(fusestep.Optimizer):
    def update(
        self, p, g, scalar: Annotated[torch.Tensor, fusestep.State(per="tensor")], a, b, c, d
    ):
        p.copy_(g * 2)
        a.copy_(scalar)
        b.copy_(scalar + g.abs().clamp(max=1).where(g == g, 1))
        c.copy_((g - g).where(g == g, 0) / 0)
        d.copy_(g.exp() + g.log() + g.tanh() + g**g)


def test_no_nan_rounds_into_a_number_whatever_its_bits(device):
    param = torch.zeros(4000, dtype=BF16, device=device, requires_grad=True)
    param.grad = (
        torch.tensor([0x7FFF, -1, 0x7F81, 0x7FC0], dtype=torch.int16)
        .view(BF16)
        .repeat(1000)
        .to(device)
    )
    optimizer = MakesNaNs([param])
    optimizer.state[param]["scalar"] = torch.tensor(2**63 - 1, device=device).view(torch.float64)
    optimizer.step()
    assert all(x.isnan().all() for x in (param, *(optimizer.state[param][key] for key in "abcd")))


class Constant(fusestep.Optimizer):
    level: float = 0

    def update(self, p, g, uniform, varied):
        uniform.fill_(self.level)
        varied.copy_(g * self.level)


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_bfloat16_state_keeps_every_normal_number_and_no_subnormal(dtype, rounding, device):
    param = ones(40, device, dtype, grad=1)
    optimizer = Constant([param], state_dtype=BF16, rounding=rounding)
    tiny = torch.finfo(BF16).tiny
    for level, kept in ((tiny, tiny), (-tiny, -tiny), (tiny / 2, 0), (-tiny / 2, 0), (-3, -3)):
        optimizer.param_groups[0]["level"] = level
        optimizer.step()
        for name in ("uniform", "varied"):
            assert optimizer.state[param][name].tolist() == [kept] * 40


class SpreadsRows(fusestep.Optimizer):
    def update(self, p, g, m, rows: Annotated[torch.Tensor, fusestep.State(per="row")]):
        m.copy_(rows)


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_nor_does_the_nan_of_a_row(rounding, device):
    param = parameter(4, 64, dtype=BF16, device=device)
    param.grad = torch.zeros_like(param)
    optimizer = SpreadsRows([param], rounding=rounding)
    loud = torch.full((4, 1), 0x7FFFFFFF, dtype=torch.int32, device=device)
    optimizer.state[param]["rows"] = loud.view(torch.float32)
    optimizer.step()
    assert optimizer.state[param]["m"].isnan().all()


def test_new_master_weights_keep_no_low_bits_of_the_old():
    optimizer = fusestep.AdamW([param := parameter(64, dtype=BF16)], master_bits=32)
    optimizer.load_master_weights([torch.randn(64)])
    optimizer.param_groups[0]["master_bits"] = None
    optimizer.load_master_weights([torch.ones(64)])
    assert optimizer.master_weights()[0].tolist() == param.tolist() == [1] * 64

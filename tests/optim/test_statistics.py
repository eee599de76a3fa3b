"""`statistics`, `fusestep.report`, `skip_spikes` and `step(skip=)`."""

import copy
import math
import pickle
import statistics
from typing import Annotated

import pytest
import torch
from expressions import rule_of
from oracle import EVERY_RULE, MATRIX_RULES, parameter, snapshot
from torch import Tensor, nn
from torch.testing import assert_close

import fusestep
from fusestep import SGD, AdamW, Combined, RuleError, State
from fusestep.compiler.options import RECENT_NORMS

FORMATS = [
    (torch.float32, {"max_grad_norm": 0.5, "rescale_grad": 2.0, "decoupled_decay": 0.1}),
    (torch.float64, {"param_bounds": (-1, 1), "skip_nonfinite": True}),
    (torch.complex64, {}),
    (torch.bfloat16, {"ema_decay": 0.9}),
    (torch.float16, {"rounding": "nearest"}),
    (torch.bfloat16, {"master_bits": 32, "state_dtype": torch.int8, "skip_spikes": 6}),
]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def norms(tensors):
    wide = (x.to_dense().cpu().to(torch.complex128) for x in tensors)
    return torch.stack([x.abs().square().sum().sqrt() for x in wide])


def assert_measures(optimizer, step=None, scale=1, rtol=1e-5):
    before, grads = optimizer.master_weights(), [x.grad for x in params_of(optimizer)]
    (step or optimizer.step)()
    after = optimizer.master_weights()
    changes = (x.to(torch.complex128) - y for x, y in zip(after, before, strict=True))
    expected = {"grad_norm": norms(grads) * scale, "weight_norm": norms(after)}
    expected["update_norm"] = norms(changes)
    found = {name: optimizer.statistics[name].cpu() for name in expected}
    assert_close(found, expected, rtol=rtol, atol=0)


def twins(rule, dtype, device, shapes, **options):
    params = [parameter(*shape, dtype=dtype, device=device) for shape in shapes]
    return rule(params, statistics=True, **options), rule(copy.deepcopy(params), **options)


def check_twins(optimizer, plain, scale=1):
    for _ in range(3):
        for param, twin in zip(params_of(optimizer), params_of(plain), strict=True):
            param.grad = twin.grad = torch.randn_like(param)
        assert_measures(optimizer, scale=scale)
        plain.step()
    assert snapshot(optimizer) == snapshot(plain)
    assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize("name", EVERY_RULE)
@pytest.mark.sampled(4)
def test_every_rule_is_measured_and_keeps_its_bits(name, fast_device):
    shapes = [(33, 70), (4, 3, 2), *[(5,)] * (name not in MATRIX_RULES)]
    check_twins(*twins(EVERY_RULE[name], torch.float32, fast_device, shapes, max_grad_norm=1.0))


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
@pytest.mark.slow_interpreted
def test_every_format(dtype, options, device):
    pair = twins(AdamW, dtype, device, [(64, 70), (5,)], lr=0.01, **options)
    check_twins(*pair, options.get("rescale_grad", 1))


@pytest.mark.parametrize("options", [{}, {"skip_nonfinite": True}, {"max_grad_norm": 1.0}])
@pytest.mark.parametrize("rule", [AdamW, fusestep.Lamb, fusestep.Adafactor, fusestep.Muon])
def test_they_take_no_pass(rule, options):
    texts = (x.explain(code=False) for x in twins(rule, torch.float32, "cpu", [(4, 4)], **options))
    assert len({x.count(": pass") for x in texts}) == 1


def test_some_steps_some_groups_and_some_gradients():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    optimizer = Combined(SGD(model[0].named_parameters(), lr=0.5), AdamW(model[1].parameters()))
    model(torch.randn(4, 3)).sum().backward()
    model[0].bias.grad = None
    optimizer.step()
    assert optimizer.statistics == {}
    optimizer.param_groups[0]["statistics"] = True
    optimizer.step()
    held, norm = optimizer.statistics, model[0].weight.grad.norm().item()
    assert held["grad_norm"].isnan().tolist() == [False, True, True, True]
    assert held.by_name()["update_norm/weight"] == pytest.approx(norm / 2)
    assert len(held.by_name()) == 3
    assert "statistics" not in optimizer.state_dict()["param_groups"][0]
    optimizer.param_groups[0]["statistics"] = False
    optimizer.step()
    assert optimizer.statistics["grad_norm"].isnan().all()
    assert (optimizer.statistics.by_name(), held["grad_norm"][0]) == ({}, pytest.approx(norm))


def test_the_option_outlasts_loading_and_pickling():
    param = parameter(3)
    param.grad = torch.ones(3)
    optimizer = Combined(SGD([param]), statistics=True)
    optimizer.load_state_dict(Combined(SGD([param])).state_dict())
    assert optimizer.statistics["weight_norm"].isnan().all()
    assert_measures(optimizer)
    (param,) = params_of(optimizer := pickle.loads(pickle.dumps(optimizer)))
    param.grad = torch.ones(3)
    assert_measures(optimizer)


def test_inside_backward():
    model = nn.Sequential(nn.Linear(700, 700), nn.Linear(700, 2))
    twin, batch = copy.deepcopy(model), torch.randn(3, 700)
    optimizer, reference = (AdamW(x.parameters(), statistics=True) for x in (model, twin))
    with optimizer.step_in_backward():
        model(batch).sum().backward()
    twin(batch).sum().backward()
    assert_measures(reference)
    assert_close(dict(optimizer.statistics), dict(reference.statistics))
    refusing = AdamW(model.parameters(), skip_spikes=6)
    with pytest.raises(ValueError, match="skip_spikes needs every"), refusing.step_in_backward():
        pass


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_loss_scale_is_divided_out(options):
    param, scaler = parameter(5), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = AdamW([param], statistics=True, **options)
    scaler.scale(param.square().sum()).backward()
    assert_measures(optimizer, lambda: scaler.step(optimizer), 1 / 64 if options else 1)


class Logged(fusestep.SparseAdam):
    def update(self, p, g, largest: Annotated[Tensor, State(per="tensor")], **states):
        super().update(p, g, **states)
        largest.copy_(g.abs().amax())
        fusestep.report("a {name}\n", states["exp_avg"].norm())
        fusestep.report("share", g.norm() / fusestep.total(g.norm()))


def test_a_lazy_table_stays_lazy_and_reports_its_stepped_rows(device):
    param = parameter(6, 4, device=device)
    optimizer = Logged([param], statistics=True, max_grad_norm=100.0)
    for rows in ([0, 2, 2], [1, 2]):
        before = param.detach().clone()
        ids, values = torch.tensor([rows], device=device), torch.randn(len(rows), 4, device=device)
        param.grad = torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)
        optimizer.step()
    assert param[0].equal(before[0])
    expected = norms(
        [param.grad, param[1:3], param - before, optimizer.state[param]["exp_avg"][1:3]]
    )
    assert_close(
        torch.cat(list(optimizer.statistics.values())).cpu(),
        torch.cat([expected.detach(), torch.ones(1)]),
        rtol=1e-5,
        atol=0,
    )
    assert "a {name}\n/0" in optimizer.statistics.by_name()


def test_a_reduction_that_reaches_the_weights_in_a_later_step_makes_a_rule_dense():
    def body(self, p, g, step, norm):
        p -= g + norm if step % 2 else 0
        norm.copy_(norm if step % 2 else p.norm())

    rule = rule_of(body, {"step": State(per="tensor"), "norm": State(per="tensor")})
    with pytest.raises(ValueError, match="reduces over a whole tensor"):
        rule([parameter(3, 2)], lazy=True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("grad_norm", torch.sum, "no other statistic"),
        (1, torch.sum, "string"),
        ("x", abs, "reduce it"),
    ],
)
def test_bad_reports(name, value, message):
    param = parameter(3)
    param.grad = torch.ones(3)
    with pytest.raises(RuleError, match=message):
        rule_of(lambda self, p, g: fusestep.report(name, value(g)), {})([param]).step()


def without_window(optimizer):
    params, states = snapshot(optimizer)
    return params, [[x for x in its if x[0] != RECENT_NORMS] for its in states]


def expected_skips(sizes, deviations, window):
    recent, skips = [], []
    for size in sizes:
        is_active = 2 * len(recent) >= window and len(recent) > 1
        is_far = is_active and size > statistics.mean(recent) + deviations * statistics.stdev(
            recent
        )
        skips.append(is_far or not math.isfinite(size))
        recent = [*recent, size][-window:] if math.isfinite(size) else recent
    return skips


def skips_of(optimizer, sizes):
    skips, params = [], [x for x in params_of(optimizer) if x.requires_grad]
    for size in sizes:
        for param in params:
            param.grad = torch.full_like(param, size / math.sqrt(sum(map(torch.numel, params))))
        before, count = without_window(optimizer), int(optimizer.skipped_steps)
        optimizer.step()
        skips.append(optimizer.skipped_steps.item() > count)
        assert len(skips) == 1 or (without_window(optimizer) == before) == skips[-1]
    return skips


SIZES = [1, 1.2, 50, 0.9, 1.1, 1, math.nan, 1.3, 0.8, 1, 1.1, 1.2, 9, 1, math.inf, 1, 99, 99, 99]


@pytest.mark.slow_interpreted
def test_spikes_are_skipped_as_the_formula_says(device):
    params = [parameter(4, 3, device=device), parameter(2, device=device)]
    optimizer = AdamW(params, skip_spikes=3, spike_window=8, max_grad_norm=0.1, ema_decay=0.5)
    assert skips_of(optimizer, SIZES) == expected_skips(SIZES, 3, 8)
    assert sum(expected_skips(SIZES, 3, 8)) == 4
    assert optimizer.grad_norm.item() == pytest.approx(99)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_part_skips_for_all(is_frozen):
    watching = SGD([parameter(3).requires_grad_(not is_frozen)], skip_spikes=3, spike_window=8)
    optimizer = Combined(fusestep.Muon([parameter(4, 4)]), watching)
    assert skips_of(optimizer, SIZES) == expected_skips(SIZES, 3, 8)


def test_gradients_that_grow_for_good_are_soon_taken():
    optimizer = AdamW([parameter(3)], skip_spikes=6)
    skips = skips_of(optimizer, [1 + i % 3 / 10 for i in range(130)] + [1000] * 20)
    assert 1 <= sum(skips) == sum(skips[130:136]) <= 5


def test_a_resume_keeps_the_window_or_starts_one():
    def resumed(**options):
        skips_of(first := AdamW([parameter(3)], **options), SIZES[:12])
        second = AdamW(copy.deepcopy(params_of(first)), skip_spikes=3, spike_window=8)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        return skips_of(second, SIZES[12:])

    assert resumed(skip_spikes=3, spike_window=8) == expected_skips(SIZES, 3, 8)[12:]
    assert resumed(skip_nonfinite=True) == expected_skips(SIZES[12:], 3, 8)


def test_it_may_be_switched_on_in_a_run():
    skips_of(optimizer := SGD([parameter(3)]), [1, 2])
    optimizer.param_groups[0] |= {"skip_spikes": 3, "spike_window": 8}
    assert skips_of(optimizer, SIZES) == expected_skips(SIZES, 3, 8)


@pytest.mark.parametrize("rule", [AdamW, fusestep.SOAP])
@pytest.mark.slow_interpreted
def test_the_caller_may_skip(rule, device):
    optimizer = rule([param := parameter(3, 3, device=device)], statistics=True, ema_decay=0.9)
    for skip in (None, False, True, torch.tensor([0.0]), param.sum() < math.inf, None):
        param.grad, before = torch.randn_like(param), snapshot(optimizer)
        assert_measures(optimizer, lambda skip=skip: optimizer.step(skip=skip))
        assert (snapshot(optimizer) == before) == bool(skip)
    assert optimizer.skipped_steps == 2
    for wrong in (torch.ones(2), "no", 0.5):
        with pytest.raises(ValueError, match="skip= takes"):
            optimizer.step(skip=wrong)


@pytest.mark.gpu
def test_a_gpu_is_never_waited_for():
    param = parameter(300, 20, device="cuda")
    param.grad, optimizer = torch.randn_like(param), AdamW([param], statistics=True, skip_spikes=6)
    optimizer.step(skip=param.sum().isnan())
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(skip=param.sum().isnan())
        found = optimizer.statistics["grad_norm"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found.cpu(), norms([param.grad]), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "value",
    [lambda g: g.sum(0, keepdim=True).amax(), lambda g: (g @ g.mT).norm(), lambda g: g.std()],
    ids=["columns", "product", "two passes"],
)
def test_a_report_of_any_kind_changes_no_bit(value):
    def body(self, p, g, mean):
        p -= mean.lerp_(g, 0.1) / mean.norm()
        fusestep.report("own", value(g))

    rule, results = rule_of(body, {"mean": State()}), []
    for is_on in (False, True):
        torch.manual_seed(0)
        param = parameter(300, 333, dtype=torch.float64)
        param.grad = torch.randn_like(param)
        (optimizer := rule([param], statistics=is_on)).step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]
    assert_close(optimizer.statistics["own"][0], value(param.grad))


def test_equal_names_are_told_apart():
    layers = nn.Linear(2, 1, bias=False), nn.Linear(2, 1, bias=False)
    optimizer = Combined(*(SGD(x.named_parameters()) for x in layers), statistics=True)
    for size, layer in enumerate(layers, 1):
        layer.weight.grad = torch.tensor([[size, 0.0]])
    optimizer.step()
    found = optimizer.statistics.by_name()
    assert [found[f"grad_norm/weight#{i}"] for i in range(2)] == [1, 2]


def test_a_step_that_backward_has_taken_cannot_be_skipped():
    optimizer = AdamW([param := parameter(3)])
    with optimizer.step_in_backward():
        param.sum().backward()
    with pytest.raises(ValueError, match="too late"):
        optimizer.step(skip=True)


@pytest.mark.parametrize("own", [3.0, property(lambda self: 3.0), lambda self: 3.0])
@pytest.mark.parametrize("name", ["statistics", "skip_spikes"])
def test_a_rule_cannot_read_something_of_its_own_under_an_options_name(name, own):
    updates = {
        "statistics": lambda self, p, g: p.sub_(g * self.statistics),
        "skip_spikes": lambda self, p, g: p.sub_(g * self.skip_spikes),
    }
    with pytest.raises(TypeError, match=f"{name} is an option"):
        type("Mine", (fusestep.Optimizer,), {name: own, "update": updates[name]})

"""The options of every optimizer, loss scaling, schedulers and torch.compile."""

import math

import numpy as np
import pytest
import torch
from oracle import RULES, WITH_A_RATE, Oracle, bits, follow, parameter, snapshot
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusestep
from fusestep.backends.cpu import jit
from fusestep.compiler import settings

OPTIONS = {
    "maximize": True,
    "rescale_grad": 0.25,
    "skip_nonfinite": True,
    "max_grad_norm": 0.5,
    "grad_bounds": (-0.1, None),
    "l1_penalty": 0.05,
    "lr_factor": 3,
    "decoupled_decay": 0.2,
    "param_bounds": (-1, 1.2),
}
PASSES = {"Adafactor": 3, "AdafactorHF": 3, "CAME": 4}
PASSES |= dict.fromkeys(("Lamb", "Lars", "GlobalYellowFin", "RowwiseAdagrad", "Prodigy"), 2)
ALONE = [{key: value} for key, value in OPTIONS.items()]
ALONE += [
    {"max_grad_norm": 0.5, "norm_scope": "tensor"},
    {"decoupled_decay": 0.2, "decay_with_lr": False},
]


@pytest.mark.parametrize("options", [*ALONE, OPTIONS], ids=lambda x: "+".join(x)[:40])
def test_each_option(options, device):
    params = [parameter(7, 5, device=device), parameter(3, device=device)]
    follow(fusestep.Momentum(params, lr=0.1, **options), steps=2, tolerance=1e-6)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(3)
def test_every_rule_with_all_options(name, fast_device):
    param = parameter(7, 5, dtype=torch.float64, device=fast_device)
    follow(RULES[name]([param], **WITH_A_RATE.get(name, {}), **OPTIONS), steps=5, tolerance=1e-11)


@pytest.mark.parametrize("name", RULES)
def test_clipping_and_checking_add_at_most_one_pass(name):
    def passes(**options):
        return RULES[name]([parameter(4, 4)], **options).explain(code=False).count(": pass")

    plain = PASSES.get(name, 1)
    # These reduce only multiples of the gradient, so its norm shares their first pass.
    extra = name not in ("Lars", "GlobalYellowFin", "RowwiseAdagrad")
    assert passes(max_grad_norm=1, skip_nonfinite=True, rescale_grad=2) <= plain + extra
    assert passes() == plain


def test_options_at_their_defaults_cost_nothing():
    text = fusestep.SGD([parameter(4)], rescale_grad=1, lr_factor=1, l1_penalty=0).explain()
    assert (text.count("fmul"), text.count("fsub"), text.count("fadd")) == (1, 1, 0)
    assert "bytes moved per element: 12" in text


def test_one_norm_spans_the_groups_and_dtypes_that_ask_for_it(device):
    dtypes = [torch.float32, torch.float64, torch.complex64, torch.float32]
    params = [parameter(6, dtype=dtype, device=device) for dtype in dtypes]
    groups = [
        {"params": params[:2]},
        {"params": params[2:3], "max_grad_norm": 2, "rescale_grad": 3},
        {"params": params[3:], "max_grad_norm": None},
    ]
    optimizer = fusestep.SGD(groups, lr=1, max_grad_norm=1)
    oracle = follow(optimizer, steps=1, tolerance=1e-6)
    assert optimizer.grad_norm.item() == pytest.approx(oracle.grad_norm)
    assert optimizer.grad_norm.device.type == optimizer.skipped_steps.device.type == device.type


def test_clipping_is_clip_grad_norm(device):
    ours, theirs = (torch.ones(50, device=device, requires_grad=True) for _ in range(2))
    optimizer, norms, expected = fusestep.SGD([ours], lr=1, max_grad_norm=3), [], []
    for size in (1, 0.1):
        ours.grad = torch.randn_like(ours) * size
        theirs.grad = ours.grad.clone()
        expected.append(torch.nn.utils.clip_grad_norm_([theirs], 3).item())
        torch.optim.SGD([theirs], lr=1).step()
        optimizer.step()
        norms.append(optimizer.grad_norm)
    torch.testing.assert_close(ours, theirs)
    assert [norm.item() for norm in norms] == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_squares_that_overflow_are_not_taken_for_infinite(dtype, device):
    param = torch.zeros(100, dtype=dtype, device=device, requires_grad=True)
    param.grad = torch.full_like(param, 1e30)
    optimizer = fusestep.SGD(
        [param], lr=1, max_grad_norm=5, skip_nonfinite=True, rounding="nearest"
    )
    optimizer.step()
    torch.testing.assert_close(param, torch.full_like(param, -0.5))
    assert optimizer.skipped_steps == 0


def test_huge_float64_gradients_are_finite(device):
    param = torch.zeros(3, dtype=torch.float64, device=device, requires_grad=True)
    param.grad = torch.full_like(param, 1e200)
    fusestep.SGD([param], lr=1, skip_nonfinite=True).step()
    assert torch.equal(param, -param.grad)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(6)
def test_a_nonfinite_gradient_anywhere_skips_everything(name, fast_device):
    params = [
        parameter(64, 64, dtype=torch.bfloat16, device=fast_device),
        parameter(5, dtype=torch.float64, device=fast_device),
    ]
    groups = [{"params": params[:1], "skip_nonfinite": True}, {"params": params[1:]}]
    optimizer = RULES[name](groups, state_dtype=torch.int8, master_bits=24)
    for skipped, (victim, bad) in enumerate([(0, math.inf), (1, math.nan)], 1):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
        params[victim].grad.view(-1)[-1] = bad
        before = snapshot(optimizer)
        optimizer.step()
        assert (snapshot(optimizer), optimizer.skipped_steps) == (before, skipped)


def scaled_run(device, scale, losses, unscale=False, **options):
    param = torch.ones(20, device=device, requires_grad=True)
    optimizer = fusestep.SGD([param], lr=0.1, momentum=0.9, dampening=0.5, **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=scale, enabled=scale != 1)
    for factor in losses:
        optimizer.zero_grad()
        scaler.scale((param * torch.arange(20, device=device)).square().sum() * factor).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return param, optimizer


@pytest.mark.parametrize(
    "options", [{}, {"fused": True}, {"skip_nonfinite": True}, {"max_grad_norm": 1}]
)
def test_an_overflow_on_the_first_step_never_happened(options, device):
    expected, _ = scaled_run(device, 1, [1e-3, 1e-3], **options)
    param, optimizer = scaled_run(device, 65536, [math.inf, 1e-3, 1e-3], **options)
    torch.testing.assert_close(param, expected)
    assert optimizer.state[param]["step"] == 2
    assert optimizer.skipped_steps == bool(options)


@pytest.mark.parametrize("unscale", [False, True])
def test_scaled_training_clips_like_unscaled(unscale, device):
    expected, plain = scaled_run(device, 1, [1, 1], max_grad_norm=1)
    param, optimizer = scaled_run(device, 65536, [1, 1], unscale, max_grad_norm=1)
    torch.testing.assert_close((param, optimizer.grad_norm), (expected, plain.grad_norm))


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 5, 1)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.99),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 30),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [5, 50]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.98),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o, 150),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 60),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 30),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 1e-2, 20),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=201),
    "ReduceLROnPlateau": lr_scheduler.ReduceLROnPlateau,
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [10]
    ),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}


def compilations():
    rules = fusestep.optimizers().values()
    traced = sum(len(x) for rule in rules for x in rule._reads.compiled.values())
    return traced, jit.kernel.cache_info().misses


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.sampled(3)
def test_stock_schedulers(schedule, name, options, as_tensor, fast_device):
    grads, results = torch.randn(200, 10, dtype=torch.float64), []
    for library, device in ((torch.optim, "cpu"), (fusestep, fast_device)):
        param = torch.ones(10, dtype=torch.float64, device=device, requires_grad=True)
        lr = torch.tensor(0.01, dtype=torch.float64, device=device) if as_tensor else 0.01
        optimizer = getattr(library, name)([param], lr=lr, **options)
        scheduler, counts = SCHEDULERS[schedule](optimizer), set()
        for grad in grads:
            param.grad = grad.to(device)
            optimizer.step()
            scheduler.step(*[1.0] * (schedule == "ReduceLROnPlateau"))
            counts.add(compilations())
        results.append(param.cpu())
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)
    assert len(counts) == 1


def test_our_scheduler_drives_options_and_tensors(device):
    param, lr = parameter(5, device=device), torch.tensor(1.0, device=device)
    optimizer = fusestep.Nesterov([param], lr=lr)
    ramp = fusestep.schedules.linear(0, 0.25)
    scheduler = fusestep.Scheduler(
        optimizer, lr=fusestep.schedules.factor(0.5, 0.5), momentum=ramp, l1_penalty=ramp
    )
    oracle = Oracle(optimizer)
    for _ in range(3):
        param.grad = torch.randn_like(param)
        oracle.step()
        optimizer.step()
        scheduler.step()
    oracle.check()
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.0625


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_inside_torch_compile(fast_device):
    param = parameter(30, device=fast_device)
    optimizer = fusestep.AdamW([param], lr=0.1, max_grad_norm=1)
    oracle = Oracle(optimizer)

    @torch.compile(backend="aot_eager")
    def train(x):
        optimizer.step()
        return (param * x).sum()

    for _ in range(3):
        param.grad = torch.randn_like(param)
        oracle.step()
        assert train(2).item() == pytest.approx(2 * oracle[param].sum().item(), abs=1e-4)
    assert optimizer.param_groups[0]["capturable"] is False


def test_every_float_may_be_a_tensor_that_the_host_never_reads(device, monkeypatch):
    monkeypatch.setattr(settings, "host_can_read", lambda tensor: False)
    param = parameter(9, device=device)
    lr, beta, decay, limit = (torch.tensor(x, device=device) for x in ([0.1], 0.8, 0.0, 2.0))
    optimizer = fusestep.AdamW([param], lr, (beta, 0.99), weight_decay=decay, max_grad_norm=limit)
    oracle = follow(optimizer, steps=1)
    for tensor, value in ((lr, 0.3), (beta, 0.5), (decay, 0.2)):
        tensor.fill_(value)
    oracle.step()
    optimizer.step()
    oracle.check()
    for skipped, (tensor, bad) in enumerate([(lr, math.nan), (lr, -1), (beta, 1)], 1):
        good, before = tensor.clone(), snapshot(optimizer)
        tensor.fill_(bad)
        optimizer.step()
        assert (snapshot(optimizer), optimizer.skipped_steps) == (before, skipped)
        tensor.copy_(good)
    oracle.step()
    optimizer.step()
    oracle.check()


def test_values_from_a_config_file_equal_the_clean_form():
    def result(**options):
        torch.manual_seed(1)
        optimizer = fusestep.AdamW([parameter(9)], **options)
        follow(optimizer)
        return snapshot(optimizer)

    clean = result(lr=1.0, betas=(0.5, 0.75), eps=0.25, amsgrad=True, seed=3)
    assert clean == result(
        lr=1, betas=[0.5, 0.75], eps=np.float32(0.25), amsgrad=np.True_, seed=3.0
    )
    assert clean == result(
        lr=np.int64(1), betas=np.array([0.5, 0.75]), eps=np.array(0.25), amsgrad=1
    )


def test_a_list_changed_in_place_is_seen():
    param = parameter(9)
    optimizer = fusestep.AdamW([param], lr=0.1)
    optimizer.param_groups[0]["betas"] = betas = [0.9, 0.99]
    oracle = follow(optimizer)
    betas[0] = 0.1
    oracle.step()
    optimizer.step()
    oracle.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": "1e-3"}, "AdamW: lr must be a finite number >= 0, got the string '1e-3'"),
        ({"lr": -1}, "lr must be a finite number >= 0, got -1"),
        ({"lr": True}, "lr must be a finite number"),
        ({"lr": torch.ones(2)}, r"lr must be .* tensor of shape \(2,\)"),
        ({"lr": torch.tensor(math.inf)}, "lr must be a finite number >= 0, got inf"),
        ({"betas": (0.9, 1.5)}, r"betas must be .*>= 0 and < 1.*got \(0.9, 1.5\)"),
        ({"betas": 0.9}, "betas must be"),
        ({"amsgrad": "false"}, "amsgrad must be True or False"),
        ({"weight_deacy": 0.1}, "AdamW has no argument 'weight_deacy'.*did you mean weight_decay"),
        ({"grad_bounds": (1, -1)}, r"grad_bounds must be .*low <= high.*got \(1, -1\)"),
        ({"param_bounds": (torch.tensor(1.0), 0)}, "param_bounds must be .*low <= high"),
        ({"max_grad_norm": -1}, "max_grad_norm must be a number >= 0 or None"),
        ({"norm_scope": "layer"}, "norm_scope must be one of 'global', 'tensor'"),
        ({"master_bits": 16}, "master_bits must be one of 24, 32"),
        ({"state_dtype": torch.float16}, "state_dtype must be one of"),
    ],
)
@pytest.mark.parametrize("in_group", [False, True])
def test_bad_values_are_refused_at_construction(options, message, in_group):
    group = {"params": [parameter(3)]}
    with pytest.raises((ValueError, TypeError), match=message):
        fusestep.AdamW([group | options]) if in_group else fusestep.AdamW([group], **options)


def test_a_parameter_that_cannot_train_is_refused_once_it_has_a_gradient():
    param = torch.ones(3, device="meta", requires_grad=True)
    optimizer = fusestep.AdamW([parameter(2), param])
    optimizer.step()
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"AdamW: parameter 1: params must be .*meta"):
        optimizer.step()


@pytest.mark.parametrize("value", [math.nan, math.inf, -1.0, "0.1", None, torch.tensor(math.nan)])
@pytest.mark.parametrize("key", ["lr", "weight_decay", "decoupled_decay"])
def test_bad_values_set_midway_change_nothing(key, value):
    optimizer = fusestep.AdamW([{"params": [parameter(3)]}, {"params": [parameter(3)]}])
    oracle = follow(optimizer)
    before, optimizer.param_groups[1][key] = snapshot(optimizer), value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"AdamW: {key} must be a finite number >= 0"):
            optimizer.step()
    assert snapshot(optimizer) == before
    optimizer.param_groups[1][key] = 0.1
    oracle.step()
    optimizer.step()
    oracle.check()


def test_closures_and_hooks():
    param, calls = parameter(3), []
    optimizer = fusestep.SGD([param], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: calls.append(bits(param)))
    optimizer.register_step_post_hook(lambda *_: calls.append(bits(param)))
    start = bits(param)

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) > 0
    assert calls == [start, bits(torch.zeros(3))]


def test_a_refused_step_leaves_no_loss_scale_behind():
    param = torch.ones(1, requires_grad=True)
    optimizer = fusestep.SGD([param], lr=0.25, skip_nonfinite=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(param.sum()).backward()
    optimizer.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr must be"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = np.array([0.25])
    scaler.step(optimizer)
    assert param.item() == 0.75


def test_global_hooks_and_the_profiler_see_the_step():
    optimizer, seen = fusestep.SGD([parameter(3)]), []
    with register_optimizer_step_post_hook(lambda stepped, *_: seen.append(stepped)):
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert seen == [optimizer]
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]

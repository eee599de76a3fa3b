"""A fused optimizer stays the user's object, and its step does what the plain one does."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import pytorch_optimizer
import torch
import torch.utils.flop_counter
from bodies import both_ways, fuse, optimizer_with, run
from checkpoints.runs import through_file
from torch import nn
from torch.testing import assert_close

import fusestep
from fusestep.fusing import running

LARGE = (256, 512)


def test_a_large_step_is_one_pass_with_no_temporary_and_no_compile_for_a_new_rate(fast_device):
    params = [nn.Parameter(torch.randn(LARGE, device=fast_device)) for _ in range(2)]
    optimizer = fuse(plain := pytorch_optimizer.Yogi(params))
    assert optimizer is plain is fusestep.fuse(plain)
    for step in range(5):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.param_groups[0]["lr"] *= 0.9
        with (
            pytest.MonkeyPatch.context() as patch,
            torch.profiler.profile(profile_memory=True) as profile,
        ):
            if step > 1:
                patch.setattr(running, "compiled", None)
            optimizer.step()
    assert (
        max(x.self_cpu_memory_usage + x.self_device_memory_usage for x in profile.events()) < 4096
    )
    text = fusestep.explain(optimizer)
    assert "tensors: 2; elements: 262,144; passes: 1; bytes moved per element: 28" in text
    assert "nothing cut the record" in text


def test_small_models_take_the_plain_step():
    optimizer, _ = run(pytorch_optimizer.Yogi, fusestep.fuse)
    assert "too small to gain" in fusestep.explain(optimizer)


def test_explain_has_the_line_that_cut_the_record():
    def body(self, p, g, state):
        p -= torch.sort(g * 2).values

    text = fusestep.explain(both_ways(optimizer_with(body)))
    assert f"sort, 2 times, at {__file__}:{body.__code__.co_firstlineno + 1}" in text
    assert "p -= torch.sort(g * 2).values" in text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_result_is_rounded_as_in_the_plain_step(dtype, device):
    def kahan(self, p, g, state):
        lost = state.setdefault("lost", torch.zeros_like(p))
        lost.add_(g * 2**-12)
        old = p.clone()
        lost.add_(old.sub_(p.add_(lost)))

    both_ways(optimizer_with(kahan), {"rtol": 0, "atol": 0}, dtype=dtype, device=device)


@pytest.mark.parametrize("inner", [torch.optim.AdamW, fusestep.AdamW])
@pytest.mark.parametrize("wrapper", ["Lookahead", "SAM"])
@pytest.mark.parametrize("fuses_inner", [False, True])
def test_wrappers(wrapper, inner, fuses_inner):
    def build(params):
        if wrapper == "SAM":
            return pytorch_optimizer.SAM(params, inner, lr=0.1)
        return pytorch_optimizer.Lookahead(inner(params, lr=0.1), k=2)

    def wrap(optimizer):
        base = getattr(optimizer, "base_optimizer", None) or optimizer.optimizer
        fuse(base) if fuses_inner else None
        return fuse(optimizer)

    assert_close(run(build, wrap)[1], run(build, lambda x: x)[1])


def test_an_exception_leaves_what_the_plain_step_leaves():
    def body(self, p, g, state):
        state["half"] = p.sub_(g) / 2
        raise KeyError

    results = []
    for wrap in (fuse, lambda x: x):
        (param := nn.Parameter(torch.ones(64))).grad = torch.full((64,), 3.0)
        with pytest.raises(KeyError):
            (optimizer := wrap(optimizer_with(body)([param]))).step()
        results.append((param, optimizer.state[param]["half"].add_(torch.arange(64))))
    assert_close(*results)


def under_a_mode(self, p, g, state):
    p.sub_(g)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter, torch.device("cpu"):
        state["gram"] = (p * 2) @ p.T
    return counter.get_total_flops()


def sparse(self, p, g, state):
    rows = (g * 2).to_sparse(1)
    rows._values().mul_(0.5)
    p.mul_(0.9).add_(rows)


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def subclass(self, p, g, state):
    result = (g + 1).as_subclass(Logged) * p.mul_(0.5)
    p.copy_(result)
    return float(type(result) is Logged)


def permuted(self, p, g, state):
    state["m"] = state.get("m", torch.zeros_like(p.T)) * 0.5 + g.T
    p -= state["m"].T
    return list(state["m"].stride())


@pytest.mark.parametrize("body", [under_a_mode, sparse, subclass, permuted])
def test_what_cannot_be_recorded_runs_as_it_did(body):
    both_ways(optimizer_with(body))


def test_autograd_hears_of_writes_but_not_of_those_through_data():
    for write, is_noticed in ((lambda p: p, True), (lambda p: p.data, False)):
        (param := nn.Parameter(torch.ones(64))).grad = torch.ones(64)
        version = param._version
        fuse(optimizer_with(lambda self, p, g, _: write(p).sub_(g * p))([param])).step()  # noqa: B023
        assert (param._version > version, param.sum()) == (is_noticed, 0)


def test_a_record_that_never_repeats_stops_compiling(monkeypatch):
    def body(self, p, g, state):
        state["count"] = state.get("count", 0) + 1
        for _ in range(state["count"]):
            p.mul_(0.99)

    monkeypatch.setattr(running, "MOST_PROGRAMS", 2)
    assert "without a kernel" in fusestep.explain(both_ways(optimizer_with(body), steps=5))


@pytest.mark.parametrize("order", ["before", "after"])
def test_schedulers_hooks_and_a_scaler(order):
    def trained(wrap):
        torch.manual_seed(0)
        model, scaler, seen = nn.Linear(32, 32), torch.amp.GradScaler("cpu"), []
        optimizer = pytorch_optimizer.Yogi(model.parameters())
        optimizer.register_step_post_hook(lambda *_: seen.append(model.weight.detach() + 1))
        optimizer = wrap(optimizer) if order == "before" else optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            wrap(optimizer) if step < 3 else fusestep.unfuse(optimizer)
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(32)).sin().sum() / (step != 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            with warnings.catch_warnings(action="error"):
                scheduler.step()
        return seen

    assert_close(trained(fuse), trained(lambda x: x))


class WithItsDict(torch.optim.Adam):
    def __getstate__(self):
        return vars(self)


@pytest.mark.parametrize("rule", [torch.optim.Adamax, WithItsDict])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_come_back_unfused_and_step_their_own_parameters(rule, clone):
    optimizer, _ = run(rule, fuse)
    twin = clone(optimizer)
    assert (type(twin), "is not fused" in fusestep.explain(twin)) == (rule, True)
    for each in (twin, optimizer):
        for param in each.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        each.step()
    assert_close(*(x.param_groups[0]["params"] for x in (twin, optimizer)))
    assert_close(*(through_file(x.state_dict())["state"] for x in (twin, optimizer)))


def test_unfuse_and_ours_and_what_is_no_optimizer():
    optimizer, _ = run(torch.optim.Adam, fuse)
    assert "step" not in vars(fusestep.unfuse(fusestep.unfuse(optimizer)))
    ours = fusestep.fuse(fusestep.Adam([torch.ones(2)]))
    assert "step" not in vars(ours)
    assert "passes: 1" in fusestep.explain(ours)
    with pytest.raises(TypeError, match="got Linear"):
        fusestep.fuse(nn.Linear(1, 1))


def test_a_step_keeps_no_tensor():
    optimizer = run(pytorch_optimizer.Yogi, fuse)[0]
    gc.disable()
    try:
        storages = [
            weakref.ref(x.grad.untyped_storage()) for x in optimizer.param_groups[0]["params"]
        ]
        optimizer.step()
        optimizer.zero_grad()
        assert [x() for x in storages] == [None, None]
    finally:
        gc.enable()

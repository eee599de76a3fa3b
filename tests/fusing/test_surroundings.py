"""What happens around a recorded step, and code in it that no mode can see."""

import cProfile
import ctypes
import dataclasses
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import pytorch_optimizer
import torch
from bodies import both_ways, fuse, optimizer_with, run
from interrupts import interrupted
from torch import nn
from torch.testing import assert_close

import fusestep
from fusestep.host import modes


def in_a_later_thread(self, p, g, state):
    p.mul_(0.5)
    if self.count == 3:
        (thread := threading.Thread(target=lambda: state.update(copy=p.detach().clone()))).start()
        thread.join()


def in_a_later_pool(self, p, g, state):
    doubled = g * 2
    if self.count == 3:
        with ThreadPoolExecutor() as pool:
            state["sums"] = list(pool.map(torch.sum, [doubled]))


def in_a_thread_without_a_name(self, p, g, state):
    p.mul_(0.5)
    exec("(x := Thread(target=f)).start(); x.join()", vars(threading) | {"f": p.data.sqrt_})


def through_a_kept_array(self, p, g, state):
    if self.count == 2:
        state["array"] = p.data[0].numpy()
    p.mul_(0.5)
    return float(state["array"].sum()) if state else 0


def through_its_own_array(self, p, g, state):
    p.mul_(0.5)
    if self.count == 2:
        torch.from_numpy(array := np.ones(64)).mul_(2)
        return array.sum()
    return 0


def through_an_adopted_array(self, p, g, state):
    torch.as_tensor(array := np.ones(64)).mul_(2)
    return array.sum()


def through_an_address(self, p, g, state):
    first = ctypes.c_float.from_address(p.data_ptr())
    p.mul_(0.5)
    return first.value


def compiled(self, p, g, state):
    if not hasattr(self, "halve"):
        self.halve = torch.compile(lambda x: x / 2, backend="eager", fullgraph=True)
    p.copy_(self.halve(p - g))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (in_a_later_thread, "another thread"),
        (in_a_later_pool, "another thread"),
        (in_a_thread_without_a_name, "another thread"),
        (through_a_kept_array, "a tensor's raw memory"),
        (through_its_own_array, "a tensor's raw memory"),
        (through_an_adopted_array, "a tensor's raw memory"),
        (through_an_address, "a tensor's raw memory"),
        (compiled, "torch.compile"),
    ],
)
def test_a_step_that_reaches_tensors_unseen_stays_plain(body, cause):
    assert f"plain step: it uses {cause}" in fusestep.explain(both_ways(optimizer_with(body)))


def test_an_array_from_before_the_first_step():
    def build(params):
        optimizer = optimizer_with(body)(params)
        optimizer.arrays = {x: x.detach().numpy() for x in params}
        return optimizer

    def body(self, p, g, state):
        p.sub_(g)
        return self.arrays[p].sum()

    both_ways(build)


def test_what_the_step_does_not_name_is_no_obstacle():
    def build(params):
        optimizer = pytorch_optimizer.Yogi(params)
        optimizer.loader = threading.Thread()
        return optimizer

    assert "passes: 1" in fusestep.explain(both_ways(build))


def test_a_hook_may_do_anything_and_may_remove_itself():
    def seen_by_a_hook(wrap):
        def hook(optimizer, *_):
            with ThreadPoolExecutor() as pool:
                seen.extend(pool.map(torch.clone, params))
            handle.remove()

        optimizer, (_, params, *_) = run(pytorch_optimizer.Yogi, wrap)
        seen, handle = [], optimizer.register_step_post_hook(hook)
        optimizer.register_step_pre_hook(kept := lambda *_: None)
        optimizer.step()
        optimizer.step()
        assert [[*x.values()] for x in modes.step_hook_tables(optimizer)[2:]] == [[kept], []]
        return seen, "plain step" in fusestep.explain(optimizer)

    assert_close(seen_by_a_hook(fuse), seen_by_a_hook(lambda x: x))


def test_ours_inside_a_step():
    def build(params):
        inner = fusestep.AdamWScheduleFree(params, lr=0.1)

        def body(self, p, g, state):
            g.mul_(2)
            inner.step()
            p.mul_(0.9)
            inner.eval()
            state["average"] = p * 2
            inner.train()

        return optimizer_with(body)(params)

    both_ways(build)


def test_a_mode_around_the_step_sees_its_operations():
    class WithoutSigns(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0] if function is torch.sign else function(*args, **kwargs or {})

    build = optimizer_with(lambda self, p, g, state: p.sub_(torch.sign(g)))
    with WithoutSigns():
        found, expected = (run(build, x, 1, shape=(512, 512)) for x in (fusestep.fuse, lambda x: x))
    assert_close(found[1], expected[1])
    assert "a mode" in fusestep.explain(found[0])
    with torch.device("cpu"):
        assert "passes: 1" in fusestep.explain(run(build, fusestep.fuse, 1, shape=(512, 512))[0])


@pytest.mark.filterwarnings("ignore:.*Profiler clears")
@pytest.mark.parametrize(
    "profiler", [cProfile.Profile, lambda: torch.profiler.profile(with_stack=True)]
)
def test_a_profiler_goes_on_running(profiler):
    with profiler():
        before = sys.getprofile()
        both_ways(pytorch_optimizer.Yogi)
        assert sys.getprofile() is before


@pytest.mark.parametrize("stride", [397, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_whole_updates_and_no_mode(stride):
    class Own(torch.optim.SGD):
        def step(self, closure):
            self.state[p]["m"] = self.state[p]["m"] + 1
            closure()
            p.add_(1)

    optimizer = fuse(Own([p := torch.zeros(64)]))
    for moment in itertools.count(1, stride):
        optimizer.state[p]["m"] = p.zero_().clone()
        if not interrupted(lambda: optimizer.step(lambda: None), moment):
            break
        m = optimizer.state[p]["m"]
        assert m.untyped_storage().nbytes() == m.nbytes
        assert (float(m.mean()), float(p.mean())) in [(0, 0), (1, 0), (1, 1)]
        assert (modes.is_any_active(), modes.recording.get()) == (False, None)
    assert "passes: 1" in fusestep.explain(optimizer)


def test_running_out_of_memory_leaves_no_stand_in(monkeypatch):
    def body(self, p, g, state):
        state["old"] = p.clone()
        p.sub_(g)

    def refuse(*_):
        raise torch.OutOfMemoryError

    (param := nn.Parameter(torch.ones(64))).grad = torch.ones(64)
    monkeypatch.setattr(torch.UntypedStorage, "resize_", refuse)
    with pytest.raises(torch.OutOfMemoryError):
        (optimizer := fuse(optimizer_with(body)([param]))).step()
    assert (optimizer.state[param]["old"].numel(), param.sum()) == (0, 0)


def test_rebound_weights_and_state_keep_their_memory():
    def body(self, p, g, state):
        state["m"] = state.get("m", g) * 0.9 + g
        p.data = p.data - state["m"]

    def addresses():
        return {x.data_ptr() for p in params for x in (p, optimizer.state[p]["m"])}

    optimizer, (_, params, *_) = run(optimizer_with(body), fuse)
    before = addresses()
    optimizer.step()
    assert addresses() == before


def test_a_step_from_another_thread_meanwhile_is_plain():
    def closure():
        (thread := threading.Thread(target=optimizer.step)).start()
        thread.join()

    (param := nn.Parameter(torch.ones(64))).grad = torch.ones(64)
    (optimizer := fuse(torch.optim.SGD([param], lr=1))).step(closure)
    assert_close(param, -torch.ones(64))


def test_a_class_without_a_hash_and_a_parameter_without_a_shape():
    @dataclasses.dataclass(init=False)
    class Own(torch.optim.SGD):
        pass

    assert fusestep.fuse(Own(nn.LazyLinear(2).parameters())).step() is None


@pytest.mark.slow
def test_inside_torch_compile():
    def compiling(optimizer):
        optimizer.step = torch.compile(fuse(optimizer).step, backend="eager")
        return optimizer

    optimizer, found = run(pytorch_optimizer.Yogi, compiling)
    assert_close(found, run(pytorch_optimizer.Yogi, lambda x: x)[1])
    assert "passes: 1" in fusestep.explain(optimizer)


@pytest.mark.slow
def test_with_accelerate():
    from accelerate import Accelerator

    def trained(inner, outer):
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = nn.Linear(32, 32)
        optimizer = inner(pytorch_optimizer.Yogi(model.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        outer(optimizer)
        for _ in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(32)).sin().sum())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        is_fused = any("passes: 1" in fusestep.explain(x) for x in (optimizer, optimizer.optimizer))
        assert is_fused == (fuse in (inner, outer))
        return model.state_dict()

    def plain(optimizer):
        return optimizer

    for inner, outer in ((fuse, plain), (plain, fuse), (fuse, fuse)):
        assert_close(trained(inner, outer), trained(plain, plain))

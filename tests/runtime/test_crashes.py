"""Ordinary programs that could crash the process, or leave half a step behind."""

import copy
import gc
import signal
import subprocess
import sys
import threading
import weakref

import pytest
import torch
from interrupts import interrupted
from oracle import bits, follow, parameter, snapshot

import fusestep
from fusestep.backends.cpu import jit
from fusestep.runtime import batches, launch

FIRST_STEPS = """
import gc, threading, torch, fusestep
gate, results = threading.Barrier(6), []
def work():
    p = torch.ones(100); p.grad = torch.ones(100)
    optimizer = fusestep.SGD([p], lr=0.25, max_grad_norm=1e9)
    gate.wait()
    for _ in range(4):
        optimizer.step(); gc.collect(0)
    results.append(p.abs().sum().item())
threads = [threading.Thread(target=work) for _ in range(6)]
[x.start() for x in threads]; [x.join() for x in threads]
print(results)
"""


def test_threads_take_the_first_step_of_a_process_together():
    done = subprocess.run([sys.executable, "-c", FIRST_STEPS], capture_output=True, text=True)
    assert done.stdout.strip() == str([0.0] * 6), done.stderr


def test_steps_of_one_optimizer_take_turns(device, request):
    backend, param = request.node.callspec.params["device"], torch.zeros(40, device=device)
    param.grad, optimizer = torch.ones_like(param), fusestep.SGD([param], lr=1)

    def work():
        with fusestep.backend(backend):
            for _ in range(5):
                optimizer.step()
                optimizer.state_dict()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert param.tolist() == [-20] * 40


@pytest.mark.parametrize("first", [False, True])
def test_a_gradient_with_no_memory_behind_it(first, device):
    results = []
    for library in (torch.optim, fusestep):
        param = torch.ones(50, device=device, requires_grad=True)
        optimizer = library.AdamW([param], lr=0.1)
        for has_memory in (not first, first, True):
            optimizer.zero_grad()
            (param if has_memory else param.sgn()).sum().backward()
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results)


def test_sparse_values_that_do_not_go_with_their_ids():
    param = parameter(5, 3)
    param.grad = torch.sparse_coo_tensor(
        [[0, 1, 2]], torch.ones(3, 3), (5, 3), check_invariants=False
    )
    param.grad._values().resize_(1, 3)
    if len(param.grad._values()) == 3:  # where the accessor gives an alias
        param.grad._values().untyped_storage().resize_(12)
    with pytest.raises(ValueError, match="its sparse gradient"):
        fusestep.SGD([param]).step()


def with_freed(name, device, **options):
    param = parameter(64, 64, dtype=torch.bfloat16, device=device)
    optimizer = fusestep.AdamW([("w", param)], master_bits=32, **options)
    follow(optimizer, steps=1, tolerance=1e-2)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.state[param][name].untyped_storage().resize_(0)
    return param, optimizer, saved


@pytest.mark.parametrize("was_captured", [False, True])
@pytest.mark.parametrize("name", ["exp_avg", "step", "param:low"])
def test_a_checkpoint_loads_over_freed_state(name, was_captured, device):
    _, optimizer, saved = with_freed(name, device)
    optimizer._engine.was_captured = was_captured
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


USES = {
    "cast": lambda o: (o.param_groups[0].update(state_dtype=torch.int8, master_bits=24), o.step()),
    "own checkpoint": lambda o: (o.load_state_dict(o.state_dict()), o.step()),
    "another's checkpoint": lambda o: fusestep.AdamW(
        [("w", o.param_groups[0]["params"][0])], master_bits=24
    ).load_state_dict(o.state_dict()),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["exp_avg", "step", "param:low"])
def test_freed_state_is_never_read(name, use, fast_device):
    _, optimizer, _ = with_freed(name, fast_device)
    with pytest.raises(ValueError, match=r"'w'.*its storage has 0 bytes"):
        USES[use](optimizer)


def test_nor_are_freed_low_bits_or_a_freed_rate():
    _, optimizer, _ = with_freed("param:low", "cpu", lr=torch.tensor(0.01))
    for use in (
        optimizer.master_weights,
        lambda: optimizer.load_master_weights([torch.ones(64, 64)]),
    ):
        with pytest.raises(ValueError, match="its storage has 0 bytes"):
            use()
    optimizer.param_groups[0]["lr"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.step()


def several_groups(device="cpu"):
    dtypes = torch.float32, torch.float64, torch.bfloat16
    params = [torch.zeros(8, 40, dtype=x, device=device, requires_grad=True) for x in dtypes]
    params.append(torch.zeros(8, 80, device=device)[:, ::2].requires_grad_())
    for param in params:
        param.grad = torch.ones_like(param)
    return params, fusestep.Lamb([{"params": [x]} for x in params], max_grad_norm=1)


def progress(params, optimizer, backend="cpu"):
    """How many steps each part of each parameter has seen."""
    saved = optimizer.state_dict()["state"].values()
    *direct, copied = (param._version for param in params)  # a copy back counts as a write too
    versions = [*direct, copied / 2] if backend == "cpu" else []  # as each eager operation does
    return {*(int(x["step"]) for x in saved), *versions}


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_interrupt_at_any_line_leaves_all_of_a_step_or_none(steps_before):
    params, optimizer = several_groups()
    for _ in range(steps_before):
        optimizer.step()
    seen = set()
    for moment in range(1, 10**6, 7 if steps_before else 211):
        if not steps_before:
            params, optimizer = several_groups()
        (before,) = progress(params, optimizer)
        was_interrupted = interrupted(optimizer.step, moment)
        (after,) = progress(params, optimizer)
        seen.add(after - before)
        if not was_interrupted:
            break
    assert seen == {0, 1}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


COMPILING = """
import gc, sys, threading
sys.path[:] = sys.argv[1:]
from interrupts import interrupted
from fusestep.backends.cpu import jit
source, target, lost = "define void @work(ptr %job) { ret void }", jit.host(), []
sys.unraisablehook = lost.append
gc.freeze()

def in_a_cycle():
    kernel = jit.Kernel(source, target)
    kernel.itself = kernel

for action in (in_a_cycle, lambda: jit.simplified(source, target)):
    moment = 1
    while interrupted(action, moment):
        gc.collect()
        other = threading.Thread(target=in_a_cycle, daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive()
        moment += 5
gc.collect()
jit.Kernel(source, target)
print(lost, len(jit._engines))
"""


def test_kernels_are_compiled_and_freed_whenever_an_interrupt_or_the_collector_comes():
    command = [sys.executable, "-c", COMPILING, *sys.path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, "[] 1"), done.stderr


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize("backend", ["cpu", "eager"])
def test_a_handler_that_saves_a_checkpoint_sees_whole_steps(backend):
    params, optimizer = several_groups()
    seen = []

    def save(*_):
        seen.append(progress(params, optimizer, backend))
        signal.setitimer(signal.ITIMER_REAL, 3e-4)

    usual = signal.signal(signal.SIGALRM, save)
    try:
        with fusestep.backend(backend):
            optimizer.step()
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            while len(seen) < 30:
                optimizer.step()
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert {len(counts) for counts in seen} == {1}


def test_an_interrupt_waits_under_a_default_device_too():
    """Its mode runs Python inside each of PyTorch's functions."""
    params, optimizer = several_groups()
    optimizer.step()
    with torch.device("cpu"):
        for moment in range(1, 10**6, 7):
            was_interrupted = interrupted(optimizer.step, moment)
            assert len(progress(params, optimizer)) == 1
            if not was_interrupted:
                break


def test_a_step_from_a_handler_in_the_middle_of_a_step_is_refused(monkeypatch):
    _, optimizer = several_groups()
    monkeypatch.setattr(launch.Launch, "load", lambda *_: optimizer.step())
    with pytest.raises(RuntimeError, match="in the middle of another"):
        optimizer.step()


def test_loading_in_inference_mode_and_an_absurd_count(device):
    optimizer = fusestep.AdamW([parameter(5, device=device)], lr=torch.tensor(0.1, device=device))
    oracle = follow(optimizer, steps=1)
    saved = copy.deepcopy(optimizer.state_dict())
    with torch.inference_mode():
        optimizer.load_state_dict(copy.deepcopy(saved))
    optimizer.load_state_dict(saved)
    oracle.step()
    optimizer.step()
    oracle.check()
    before, saved["fusestep"]["skipped_steps"] = snapshot(optimizer), 1e30
    with pytest.raises(ValueError, match="skipped_steps must be a count"):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


def allocated_by(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    usage = ((x.self_cpu_memory_usage, x.self_device_memory_usage) for x in profile.events())
    return sum(max(*its, 0) for its in usage)


def convolutions(memory_format, **options):
    torch.manual_seed(0)
    weights = (torch.randn(32, 16, 3, 3).to(memory_format=memory_format) for _ in range(12))
    optimizer = fusestep.Lamb([x.requires_grad_() for x in weights], max_grad_norm=1, **options)
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.randn(param.shape).to(memory_format=memory_format)
    optimizer.step()
    return optimizer


def test_tensors_that_need_a_copy_go_in_batches_with_the_same_bits(monkeypatch, fast_device):
    monkeypatch.setitem(batches.COPY_BUDGETS, fast_device.type, 40_000)
    with torch.device(fast_device):
        optimizer, twin = (
            convolutions(x, state_dtype=torch.int8)
            for x in (torch.channels_last, torch.contiguous_format)
        )
    assert allocated_by(optimizer.step) < 41_000
    twin.step()
    assert snapshot(optimizer) == snapshot(twin)


@pytest.mark.parametrize("converted_later", [False, True])
def test_loaded_state_takes_the_strides_of_its_parameter(converted_later):
    optimizer = convolutions(torch.contiguous_format if converted_later else torch.channels_last)
    optimizer.load_state_dict(convolutions(torch.contiguous_format).state_dict())
    for param in optimizer.param_groups[0]["params"]:
        param.data, param.grad = (
            x.to(memory_format=torch.channels_last) for x in (param.data, param.grad)
        )
    optimizer.step()
    assert allocated_by(optimizer.step) < 100


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_a_norm_over_very_many_tensors_is_the_same_on_any_number_of_threads(threads):
    params, norms = list(torch.zeros(70_000, 1, dtype=torch.float64)), set()
    for param, grad in zip(params, torch.randn(70_000, 1, dtype=torch.float64).exp(), strict=True):
        param.grad = grad
    optimizer = fusestep.SGD(params, max_grad_norm=1)
    for count in (1, 2):
        threads(count)
        optimizer.step()
        norms.add(optimizer.grad_norm.item())
    assert len(norms) == 1


def test_flushing_denormals_changes_no_bit_and_stays_as_it_was(threads):
    def result(flush):
        param = torch.full((200_000,), 1e-39)
        param.grad = param.clone()
        torch.set_flush_denormal(flush)
        try:
            fusestep.SGD([param], lr=0.5).step()
            return bits(param), bool(torch.tensor(1e-30) * 1e-9 == 0)
        finally:
            torch.set_flush_denormal(False)

    threads(2)
    assert result(True) == (result(False)[0], True)


def test_a_sweep_over_seeds_compiles_once_and_frees_each_optimizer_at_once():
    param, results = parameter(500, dtype=torch.bfloat16), set()
    param.grad, start = torch.randn_like(param), param.detach().clone()
    gc.disable()
    try:
        for seed in range(20):
            param.data.copy_(start)
            optimizer = fusestep.AdamW([param], seed=seed << 28, max_grad_norm=1)
            optimizer.step()
            held = [
                optimizer.state[param]["exp_avg"],
                optimizer._engine,
                optimizer._engine.last_runner,
            ]
            held, optimizer = list(map(weakref.ref, held)), None
            assert [x() for x in held] == [None] * 3
            results.add((bits(param), jit.kernel.cache_info().misses))
    finally:
        gc.enable()
    assert [len(set(column)) for column in zip(*results, strict=True)] == [20, 1]


def test_a_rule_that_reads_the_seed_sees_each():
    class Seeded(fusestep.Optimizer):
        def update(self, p, g):
            p += self.seed % 7

    for seed in (3, 12):
        param = torch.zeros(1)
        param.grad = torch.zeros(1)
        Seeded([param], seed=seed).step()
        assert param.item() == seed % 7

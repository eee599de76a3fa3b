"""The CPU kernels on other processors, on any number of threads, and in awkward processes."""

import gc
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import threading
import tracemalloc

import llvmlite.binding as llvm
import pytest
import torch
from kernel_cases import cases
from oracle import follow, parameter, snapshot

import fusestep
from fusestep.backends.cpu import jit, launcher
from fusestep.host import pool

OTHER_TARGETS = [
    jit.Target("x86_64-unknown-linux-gnu", "haswell", "+f16c,+avx2"),
    jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+f16c"),
    jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
]


def stepped(rule, dtype, layout, options):
    torch.manual_seed(0)
    param = parameter(130, 45, dtype=dtype)
    grad = torch.randn_like(param)
    param.grad = grad.to_sparse(1) if layout == "sparse" else grad
    optimizer = rule([param], **options)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("target", OTHER_TARGETS, ids=lambda target: target.cpu)
@pytest.mark.sampled(2)
def test_kernels_for_other_processors_call_only_the_c_library(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    called = set()
    for _, *case in cases(everything=False):
        program = stepped(*case)._engine.plan.buckets[0].program
        sources = [launcher._source(program, i, None, target) for i in range(len(program.stages))]
        for source in filter(None, sources):
            machine = target.machine()
            module = jit.optimized(source, machine)
            code = re.sub(r'"[^"]*"', "", machine.emit_assembly(module))
            called |= set(
                re.findall(r"(?:movabsq\s+\$|call\w*\s+|\sbl\s+|:got:|:abs_g\w+:)([a-z_]\w+)", code)
            )
    assert (
        {"memcpy", "pow"}
        <= called - {"work"}
        <= {"memcpy", "memset", "exp", "log", "pow", "fmod", "fmodf"}
    )


@pytest.mark.skipif(
    "+avx2" not in jit.host().features or platform.system() != "Linux", reason="runs AVX2 code"
)
@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.sampled(2)
def test_kernels_built_for_avx2_run_and_agree(lanes, monkeypatch):
    def results():
        return [stepped(*case).param_groups[0]["params"][0] for _, *case in cases(everything=False)]

    expected = results()
    monkeypatch.setattr(
        jit,
        "host",
        lambda: jit.Target(*OTHER_TARGETS[0][:2], f"+f16c,+avx2{',+fma' * (lanes > 8)}"),
    )
    monkeypatch.setattr(jit.Target, "lanes", lanes)
    torch.testing.assert_close(results(), expected, equal_nan=True)


class Chains(fusestep.Optimizer):
    """Overwrites a state at once, and needs its old value only after chains of roots."""

    depth: int = 1
    breadth: int = 1

    def update(self, p, g, last):
        before, chains = last.clone(), [g.abs() + i for i in range(self.breadth)]
        last.copy_(g)
        for _ in range(self.depth):
            chains = [(x * 2 + 1).sqrt() for x in chains]
        mean = sum(chains) / self.breadth
        p -= torch.where(g > 0, mean * before, -mean) / (1 + mean.norm())


@pytest.mark.parametrize(("depth", "breadth"), [(1, 1), (3, 2), (20, 1), (2, 100)])
def test_staggered_loops_of_any_length_give_the_rules_result(depth, breadth):
    params = [parameter(size) for size in (0, 1, 15, 16, 17, 48, 127, 128, 129, 1000)]
    follow(Chains(params, depth, breadth))


class Delayed(fusestep.Optimizer):
    """Writes the parameter at once, and needs the gradient only after a root."""

    def update(self, p, g, m):
        p -= m
        m.copy_((m.abs().sqrt() / 3 + g) / (1 + m.abs()).sqrt())


def test_a_gradient_that_is_its_parameter_is_read_before_that_is_written():
    param = parameter(64, 128)
    follow(Delayed([param]), gradient=torch.Tensor.detach)


def large_run(seed=0, steps=2):
    generator = torch.Generator().manual_seed(seed)
    params = [torch.randn(size, generator=generator).bfloat16() for size in (400_001, 7, 90_000)]
    optimizer = fusestep.Lamb(params, max_grad_norm=1)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).bfloat16()
    for _ in range(steps):
        optimizer.step()
    return snapshot(optimizer), optimizer.grad_norm.item()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_same_bits_on_any_number_of_threads(threads, monkeypatch):
    threads(1)
    expected = large_run()
    for count in (2, 5):
        threads(count)
        assert large_run() == expected
        assert torch.get_num_threads() == count
    monkeypatch.setattr(pool, "_address", None)  # as where PyTorch's pool is out of reach
    assert large_run() == expected


def test_two_optimizers_in_two_threads(threads):
    threads(2)
    results = {}
    workers = [
        threading.Thread(target=lambda seed=seed: results.update({seed: large_run(seed, 10)}))
        for seed in (1, 2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == {seed: large_run(seed, 10) for seed in (1, 2)}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_step_in_a_forked_child(threads):
    threads(2)
    param = torch.zeros(500_000)
    param.grad = torch.ones_like(param)
    optimizer = fusestep.SGD([param], lr=1)
    optimizer.step()

    def child():
        optimizer.step()
        sys.exit(7 if (param.numpy() == -2).all() else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == 7


def test_no_compiler_no_home_and_no_triton(tmp_path):
    script = (
        "import sys; sys.modules['triton'] = None\n"
        "import torch, fusestep\n"
        "p = torch.ones(3); p.grad = torch.ones(3)\n"
        "fusestep.SGD([p], lr=0.5).step(); print(p.tolist())"
    )
    home = tmp_path / "home"
    home.mkdir(mode=0o500)
    environment = {"PATH": "", "HOME": str(home)}
    needed = "PYTHONPATH", "SYSTEMROOT", "KMP_AFFINITY"  # the last two under Wine
    environment |= {x: os.environ[x] for x in needed if x in os.environ}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[0.5, 0.5, 0.5]", done.stderr
    assert not list(home.iterdir())


def test_subnormals_still_exist_after_a_step():
    follow(fusestep.AdamW([parameter(100_000)]))
    assert (torch.full((100_000,), 1e-40) * 0.5).min() > 0


def test_a_step_allocates_no_tensor_memory():
    optimizer = fusestep.AdamW([parameter(300, 300)], max_grad_norm=1)
    follow(optimizer)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 100


@pytest.mark.parametrize("steps", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(steps):
    params = [parameter(50), parameter(3, 3)]
    optimizer = fusestep.AdamW(params, max_grad_norm=1)

    def memory_after(count):
        for step in range(count):
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            params[0].grad = torch.randn(50)
            params[1].grad = torch.randn(3, 3) if step % 100 else None
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive, which is no leak
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = memory_after(500)
        assert memory_after(steps) - settled < 16_000
    finally:
        tracemalloc.stop()

"""What was compiled for a rule goes with its class."""

import gc
import linecache
import weakref

import pytest
import torch

import fusestep
from fusestep.backends.cpu import jit
from fusestep.compiler import cache
from fusestep.language import matrices


def stepped_rule(gain, device="cpu"):
    @fusestep.matrix_function
    def scaled(x):
        return x * Rule.GAIN  # so the program refers to its own class

    class Rule(fusestep.Optimizer):
        lr: float = 1.0
        GAIN = gain

        def update(self, p, g, m):
            p -= self.lr * scaled(m.add_(gain * g)) / g.amax(dim=1, keepdim=True)

    param = torch.zeros(2, 2, device=device)
    param.grad = torch.ones_like(param)
    optimizer = Rule([param])
    scheduler = fusestep.Scheduler(optimizer, lr=lambda _: 1.0)
    optimizer.step()
    scheduler.step()
    assert param[0, 0] == -(gain**2)
    return Rule


def programs_of(rule):
    return [x.compiled.program for known in rule._reads.compiled.values() for x in known]


def collect():
    for bounded in (matrices._tried, jit.kernel):
        bounded.cache_clear()
    gc.collect()


@pytest.mark.slow_interpreted
def test_a_dropped_class_takes_its_programs_along(device):
    rule = stepped_rule(3, device)
    watched = [weakref.ref(x) for x in (rule, *programs_of(rule))]
    del rule
    collect()
    assert len(watched) > 1
    assert [x() for x in watched] == [None] * len(watched)


def test_its_kernels_go_too():
    def kernels():
        collect()
        return sum(owner() is not None for owner in jit._engines)

    stepped_rule(2)  # and with it the kernels that all rules share
    before, rule = kernels(), stepped_rule(5)
    assert kernels() > before
    del rule
    assert kernels() == before


def test_a_gpu_kernel_takes_its_source_along():
    launcher = pytest.importorskip("fusestep.backends.gpu.launcher")
    kernel = launcher.jitted.__wrapped__("def kernel(tensors):\n    pass\n")
    name = kernel.fn.__code__.co_filename
    assert name in linecache.cache
    del kernel
    launcher.jitted.__wrapped__("def kernel(tensors):\n    pass\n")  # Triton remembers the last
    gc.collect()
    assert name not in linecache.cache


def test_a_sweep_over_structures_keeps_only_the_latest(monkeypatch):
    class Rule(fusestep.Optimizer):
        gain: int = 1

        def update(self, p, g):
            p -= self.gain * g

    monkeypatch.setattr(cache, "_MOST_KEPT", 4)
    param = torch.zeros(())
    param.grad = torch.ones(())
    with fusestep.backend("eager"):
        for gain in range(10):
            Rule([param], gain=gain).step()
    assert param == -45
    assert len(programs_of(Rule)) == 4

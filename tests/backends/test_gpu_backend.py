"""The Triton kernels as built for an H100, and what only a real GPU can show."""

import contextlib
import copy
import gc
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import weakref
from pathlib import Path
from typing import Annotated

import pytest
import torch
from conftest import needs_triton
from oracle import DENSE_ONLY, RULES, WITH_A_RATE, follow, parameter, snapshot
from torch.utils._python_dispatch import TorchDispatchMode

import fusestep
from fusestep.backends import choice
from fusestep.optim import engine
from fusestep.runtime import inputs

HERE = Path(__file__).parent


def build(cache, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, HERE / "build_for_sm90.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check_instructions(report):
    for case, kernels in report.items():
        instructions = {name for kernel in kernels for name in kernel["instructions"]}
        wide = ("v4.b32", "v4.f32", "v2.b64", "v2.f64")
        assert any(f"ld.global.{x}" in instructions for x in wide), case
        assert any(f"st.global.{x}" in instructions for x in wide), case
        if not case.startswith("operations"):  # whose fmod is the C library's, and exact
            inexact = ("approx", "full", "ftz")
            assert not [x for x in instructions if any(word in x for word in inexact)], case


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cases = "float32", "bfloat16", "float16", "int8", "sparse", "window"
    return build(tmp_path_factory.mktemp("kernels"), *cases)


@needs_triton
def test_a_kernel_that_fails_to_load_does_so_before_any_launch(built):
    assert built["early launches"] == 0


@needs_triton
def test_the_longest_window_is_as_quick_to_compile_as_a_short_one(built):
    """Unrolled, it has 5,000 lines, and Triton takes 3 ms or more for each."""
    assert max(kernel["lines"] for kernel in built["kernels"]["window"]) < 800


@needs_triton
def test_a_norm_takes_little_float64(built):
    """With the squares in float64, a thread has 30 such instructions for its 8 elements."""
    assert 0 < built["kernels"]["bfloat16"][1]["float64"] <= 12


@needs_triton
def test_kernels_build_for_sm90_with_wide_loads_and_exact_arithmetic(built):
    report = built["kernels"]
    assert len(report["float32"]) == 2  # a scalar stage and one pass
    check_instructions(report)
    assert "fma.rn.f32" in report["float32"][-1]["instructions"]  # which AdamW asks for
    assert "fma.rn.f32" not in report["float16"][-1]["instructions"]  # and SGD does not
    # At 80 registers, six programs fit a multiprocessor and keep enough loads in flight.
    assert max(report[case][-1]["registers"] for case in ("float32", "bfloat16")) <= 80


@needs_triton
@pytest.mark.slow
def test_every_rule_builds_for_sm90(tmp_path):
    report = build(tmp_path, "all")["kernels"]
    assert {case.split()[0] for case in report} >= RULES.keys()
    check_instructions(report)


only_triton = pytest.mark.parametrize(
    "device", [pytest.param("gpu", marks=needs_triton)], indirect=True
)


@only_triton
@pytest.mark.parametrize("offset", [0, 1])
def test_whole_tiles_aligned_or_not(device, offset):
    memory = torch.randn(2200, device=device)
    params = [
        memory[offset : offset + 2100].detach().requires_grad_(),
        parameter(1024, device=device),
    ]
    follow(fusestep.Lamb(params, lr=0.1), steps=2)


@only_triton
def test_more_tensors_than_one_scalar_program_holds(device):
    follow(fusestep.Adagrad([parameter(1, device=device) for _ in range(130)], lr=0.1), steps=1)


class Windows(fusestep.Optimizer):
    """Has stores and terms that are alike, with constants that are evenly spaced or not."""

    def update(
        self,
        p,
        g,
        step,
        norms: Annotated[torch.Tensor, fusestep.State(window=11, start=1)],
        others: Annotated[torch.Tensor, fusestep.State(window=9, start=2)],
    ):
        slots = torch.arange(11)
        norms.copy_(torch.where(slots == 3 * step % 11, g.norm(), norms))
        for i, weight in enumerate([0.5, 1, 1.5, -0.0, math.inf, 7, 7, 7, 0.1]):
            others[i] = (norms[5 * i % 11] * weight).clamp(max=9) + others[i].log1p()
        weighted = sum(norm * 0.9**i for i, norm in enumerate(norms))
        p -= g * (weighted + others.mean() - (-norms).amax()) / norms.amax() / others.amin()


def test_windows_as_vectors(device):
    follow(Windows([parameter(5, device=device) for _ in range(2)]))


@pytest.mark.parametrize("size", [2.0**-140, 2.0**-80, 1, 2.0**80, 2.0**125])
def test_a_norm_neither_overflows_nor_vanishes_nor_depends_on_alignment(device, size):
    grad, norms = (torch.randn(1060, dtype=torch.float64) * size).float(), []
    for offset in (0, 1):
        param = parameter(1060, device=device)
        param.grad = torch.empty(1061, device=device)[offset:][:1060].copy_(grad)
        optimizer = fusestep.SGD([param], max_grad_norm=1, skip_nonfinite=True)
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    assert norms[0] == pytest.approx(grad.double().norm().item(), rel=2**-22, abs=0)
    assert norms[0] == pytest.approx(norms[1], rel=1e-14, abs=0)


@needs_triton
@pytest.mark.skipif(sys.platform != "linux", reason="Triton's ports bring their own tools")
@pytest.mark.parametrize("advice", ["install gcc", "install python3-dev"])
def test_without_tritons_tools_the_eager_back_end_runs(monkeypatch, tmp_path, advice):
    if "gcc" in advice:
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setattr(choice, "missing_for_gpu", choice.missing_for_gpu.__wrapped__)
    monkeypatch.setattr(choice, "_warned", set())
    with pytest.warns(UserWarning, match=advice) as warned:
        chosen = [choice.launcher_for(torch.device("cuda")).name for _ in range(2)]
    assert (chosen, len(warned)) == (["eager", "eager"], 1)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="backend must be one of"), fusestep.backend("cuda"):
        pass


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_the_gpu(name):
    torch.manual_seed(0)
    params = [
        parameter(70, 64, dtype=torch.bfloat16, device="cuda"),
        parameter(9, 8, device="cuda"),
    ]
    params[0].grad = torch.randn_like(params[0])
    grad = torch.randn_like(params[1]).triu(3)
    params[1].grad = grad if name in DENSE_ONLY else grad.to_sparse(1)
    lr = torch.tensor(0.01, device="cuda")
    fields = WITH_A_RATE.get(name, {}) | {"lr": lr}
    return lr, RULES[name](params, **fields, max_grad_norm=1, skip_nonfinite=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RULES)
def test_a_step_never_synchronises(name):
    _, optimizer = on_the_gpu(name)
    with no_synchronisation():
        for _ in range(3):
            optimizer.step()
    assert (optimizer.grad_norm.is_cuda, optimizer.skipped_steps.item()) == (True, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW", "GlobalYellowFin", "RowwiseAdagrad"])
def test_replays_of_a_cuda_graph_equal_steps(name):
    results = []
    for captured in (False, True):
        lr, optimizer = on_the_gpu(name)
        optimizer.step()
        saved, step = copy.deepcopy(optimizer.state_dict()), optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            step = graph.replay
        with no_synchronisation():
            for i in range(20):
                lr.fill_(0.01 / (1 + i))
                step()
        optimizer.load_state_dict(saved)
        step()
        optimizer.step()
        step()
        results.append((snapshot(optimizer), optimizer.grad_norm.item()))
    assert results[0] == results[1]


@pytest.mark.gpu
def test_one_norm_spans_devices():
    params = [parameter(50), parameter(50, device="cuda")]
    optimizer = fusestep.SGD(params, lr=1, max_grad_norm=1)
    oracle = follow(optimizer)
    assert optimizer.grad_norm.item() == pytest.approx(oracle.grad_norm)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_under_compute_sanitizer():
    tests = [HERE.parent / f"runtime/test_{name}.py" for name in ("tensors", "sparse")]
    command = [
        "compute-sanitizer",
        "--error-exitcode=1",
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu and not slow",
    ]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    assert subprocess.run([*command, *tests], env=environment).returncode == 0


def test_parameters_on_the_cpu_cannot_be_captured(monkeypatch):
    optimizer = fusestep.AdamW([parameter(3)])
    follow(optimizer)
    for module in (engine, inputs):
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    with pytest.raises(ValueError, match="cannot replay the step of parameters on the CPU"):
        optimizer.step()


def test_a_first_step_cannot_be_captured(monkeypatch):
    old, new = parameter(3), parameter(3)
    optimizer = fusestep.AdamW([old])
    follow(optimizer)
    optimizer.add_param_group({"params": [new]})
    new.grad, before = torch.ones(3), snapshot(optimizer)
    monkeypatch.setattr(engine, "is_capturing", lambda: True)
    with pytest.raises(ValueError, match="parameter 1: a CUDA graph would reset its state"):
        optimizer.step()
    assert snapshot(optimizer) == before


class Operations(TorchDispatchMode):
    """Lists what PyTorch is asked to do, which leaves out Triton's kernels."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen += [] if function.is_view else [function]
        return function(*args, **(kwargs or {}))


@pytest.mark.gpu
@pytest.mark.parametrize("moved", [False, True])
def test_a_replay_is_the_kernels_alone(moved):
    """But for one copy of the table, if the gradients are not where the last step found them."""
    param = parameter(70, 64, device="cuda")
    optimizer = fusestep.AdamW([param])
    oracle = follow(optimizer)
    param.grad = param.grad.clone() if moved else param.grad
    graph, grad = torch.cuda.CUDAGraph(), param.grad
    with torch.cuda.graph(graph), Operations() as operations:
        optimizer.step()
    assert operations.seen.count(torch.ops.aten.copy_.default) == moved
    assert moved or not operations.seen
    param.grad = torch.randn_like(param)  # a step with other tables leaves the graph's alone
    for step in (optimizer.step, graph.replay, graph.replay):
        oracle.step()
        step()
        param.grad = grad
    oracle.check()


class Graph:
    capturing = None

    @classmethod
    def get_currently_capturing_graph(cls):
        return cls.capturing


@pytest.mark.parametrize("graph_is_known", [True, False])
def test_the_tables_of_a_capture_go_with_the_graph(monkeypatch, graph_is_known):
    optimizer = fusestep.AdamW([parameter(3)])
    follow(optimizer)
    run = weakref.ref(optimizer._engine.last_runner)
    monkeypatch.setattr(Graph, "capturing", Graph() if graph_is_known else None)
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "CUDAGraph", Graph)
        capture.setattr(engine, "is_capturing", lambda: True)
        optimizer.step()
    assert optimizer._engine.last_runner is run()
    optimizer.step()
    gc.collect()
    assert run() not in (None, optimizer._engine.last_runner)
    Graph.capturing, optimizer = None, optimizer if graph_is_known else None
    gc.collect()
    assert run() is None

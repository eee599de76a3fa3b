"""The Triton kernels as built for an H100, and what only a real GPU can show."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import needs_triton
from oracle import RULES, follow, parameter, snapshot

import fusestep
from fusestep.runtime import engine, inputs

HERE = Path(__file__).parent


def build(cache, *arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, HERE / "build_for_sm90.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check_instructions(report):
    for case, kernels in report.items():
        instructions = {name for kernel in kernels for name in kernel["instructions"]}
        if "int8" in case:
            instructions.remove("sqrt.approx.ftz.f32")  # only brackets a value between two codes
        wide = ("v4.b32", "v4.f32", "v2.b64", "v2.f64")
        assert any(f"ld.global.{x}" in instructions for x in wide), case
        assert any(f"st.global.{x}" in instructions for x in wide), case
        if not case.startswith("operations"):  # whose fmod is the C library's, and exact
            inexact = ("approx", "full", "ftz")
            assert not [x for x in instructions if any(word in x for word in inexact)], case


@needs_triton
def test_kernels_build_for_sm90_with_wide_loads_and_exact_arithmetic(tmp_path):
    report = build(tmp_path)
    assert len(report["float32"]) == 2  # a scalar stage and one pass
    check_instructions(report)
    assert "fma.rn.f32" in report["float32"][-1]["instructions"]  # which AdamW asks for
    assert "fma.rn.f32" not in report["float16"][-1]["instructions"]  # and SGD does not
    # At 80 registers, six programs fit a multiprocessor and keep enough loads in flight.
    assert max(report[case][-1]["registers"] for case in ("float32", "bfloat16")) <= 80


@needs_triton
@pytest.mark.slow
def test_every_rule_builds_for_sm90(tmp_path):
    report = build(tmp_path, "all")
    assert {case.split()[0] for case in report} >= RULES.keys()
    check_instructions(report)


@needs_triton
@pytest.mark.parametrize("offset", [0, 1])
def test_whole_tiles_aligned_or_not(offset):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    memory = torch.randn(2200, device=device)
    params = [
        memory[offset : offset + 2100].detach().requires_grad_(),
        parameter(1024, device=device),
    ]
    with fusestep.backend("gpu"):
        follow(fusestep.Lamb(params, lr=0.1), steps=2)


@needs_triton
def test_more_tensors_than_one_scalar_program_holds():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with fusestep.backend("gpu"):
        follow(fusestep.Adagrad([parameter(1, device=device) for _ in range(130)], lr=0.1), steps=1)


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
    params[1].grad = torch.randn_like(params[1]).triu(3).to_sparse(1)
    lr = torch.tensor(0.01, device="cuda")
    return lr, RULES[name](params, lr=lr, max_grad_norm=1, skip_nonfinite=True)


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
        "-k",
        "gpu",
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

"""`fusestep check` and the GPU report, which must above all notice what is wrong."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gpu_report
import llvmlite
import pytest
import torch
from test_cli import own_rules, refusal, run  # noqa: F401
from typer.testing import CliRunner

import fusestep
from fusestep.backends.cpu import inspection, launcher
from fusestep.bench import machine
from fusestep.check import families
from fusestep.cli.main import app
from fusestep.host import pool

ROOT = Path(__file__).parents[2]


def check(*words):
    result = CliRunner().invoke(app, ["check", "--device", "cpu", *words], catch_exceptions=False)
    lines = result.stdout.partition("\n\n")[2].splitlines()
    return result.exit_code, {line[:19].strip(): line[19:].split()[0] for line in lines}


@pytest.fixture
def plant(monkeypatch):
    """Replaces an instruction in every CPU kernel that is built from here on."""
    source = launcher._source

    def planted(right, wrong):
        monkeypatch.setattr(launcher, "_stage_kernels", launcher._stage_kernels.__wrapped__)
        monkeypatch.setattr(launcher, "_source", lambda *x: source(*x).replace(right, wrong))

    return planted


def test_every_family_is_right(fast_device):
    versions, lines = run("check", "--device", fast_device.type).split("\n\n")
    assert f"torch {torch.__version__}" in versions
    assert [line[19:].split()[0] for line in lines.splitlines()] == ["ok"] * len(
        families.shipped(fast_device)
    )
    assert ("captured graph" in lines) == (fast_device.type == "cuda")


def test_a_wrong_kernel_is_found_in_every_family(plant):
    plant("fmul <", "fadd <")
    status, verdicts = check()
    assert (status, set(verdicts.values())) == (1, {"wrong"})


def test_one_weight_that_is_slightly_wrong_is_found():
    class Slips(fusestep.AdamW):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data[-1, -1] += 1e-6  # a thousandth of its update

    family = families.of_rule(Slips, {}, torch.device("cpu"))["dense"]
    assert families.examine(family, torch.device("cpu"), may_refuse=True).status == "wrong"


def test_a_kernel_that_cannot_be_built_fails_its_family_alone(plant):
    plant("x half>", "x no_such_type>")
    status, verdicts = check()
    assert (status, verdicts.pop("narrow storage"), set(verdicts.values())) == (1, "failed", {"ok"})


@pytest.mark.usefixtures("own_rules")
def test_a_users_rule(plant):
    words = "--rule", "own_rules:Signum", "--set", "max_grad_norm=1", "--set", "l1_penalty=0.1"
    status, verdicts = check(*words)
    assert (status, set(verdicts.values())) == (0, {"ok"})
    plant("fsub <", "fadd <")
    assert check(*words)[0] == 1


@pytest.mark.usefixtures("own_rules")
def test_a_rule_may_refuse_some_tensors_but_not_all():
    status, verdicts = check("--rule", "adafactor")
    assert (status, verdicts.pop("sparse"), set(verdicts.values())) == (0, "refused", {"ok"})
    status, verdicts = check("--rule", "own_rules:Branching")
    assert (status, set(verdicts.values())) == (1, {"refused"})


@pytest.mark.slow
@pytest.mark.parametrize("name", fusestep.optimizers())
def test_every_shipped_rule_passes_as_a_users_would(name, fast_device):
    run("check", "--device", fast_device.type, "--rule", name)


def test_another_librarys_class_is_compared_with_its_plain_step(plant):
    status, verdicts = check("--rule", "torch.optim:RMSprop", "--set", "momentum=0.5")
    assert (status, set(verdicts.values())) == (0, {"ok"})
    plant("fdiv <", "fmul <")
    assert check("--rule", "torch.optim:Adagrad")[0] == 1


def test_bad_input():
    assert "--set needs --rule" in refusal("check", "--set", "lr=1")
    assert "no device 'cuda:99'" in refusal("check", "--device", "cuda:99")


def test_the_gpu_marker_takes_in_the_device_fixture(request, device):
    is_triton = request.node.callspec.params["device"] == "gpu"
    assert bool(request.node.get_closest_marker("gpu")) == is_triton


@pytest.mark.slow
@pytest.mark.parametrize("target", ["test-gpu", "gpu-report"])
def test_the_gpu_targets_fail_without_a_gpu(target):
    command = ["make", target, f"PYTHON={sys.executable}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode
    assert "needs a GPU" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT to another process")
def test_the_report_keeps_what_came_before_the_time_ran_out(tmp_path):
    report = gpu_report.Report(tmp_path)
    gpu_report.add_check(report, 0, "a card\nversions\n\ndense              ok       all well\n")
    assert report.is_sound
    status, _ = report.run(
        "wait.log", ["timeit", "import time; time.sleep(9)"], time.monotonic() + 0.2
    )
    gpu_report.measure(report, "adamw", "1", time.monotonic())
    assert (status, report.is_sound) == (None, False)
    assert (tmp_path / "report.md").read_text().splitlines()[-2:] == [
        "| check: dense | ok | all well |",
        "| bench adamw | ran out of time | adamw.err |",
    ]
    assert all((ROOT / name).exists() for name in gpu_report.TESTS)


def test_it_says_whether_the_guard_is_compiled_and_the_pool_is_pytorchs(monkeypatch):
    words = "check", "--device", "cpu", "--rule", "SGD"
    size = torch.get_num_threads()
    assert f"guard: compiled\nthreads: PyTorch's own pool of {size}\n" in run(*words)
    monkeypatch.setattr(inspection, "compiled_loops", lambda: None)
    monkeypatch.setattr(pool, "_address", None)
    assert "guard: in Python, so many tensors take longer\nthreads: one," in run(*words)


def test_of_two_versions_on_the_path_it_names_the_one_in_use(tmp_path, monkeypatch):
    def install(place, name, version):
        folder = tmp_path / place / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")

    install("first", "torchao", "2.0")
    install("last", "torchao", "1.0")
    install("first", "llvmlite", "0.1")  # whose module came from elsewhere
    monkeypatch.delitem(sys.modules, "torchao", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "first"), *sys.path, str(tmp_path / "last")])
    found = machine.versions("torchao")
    assert (found["torchao"], found["llvmlite"]) == ("2.0", llvmlite.__version__)

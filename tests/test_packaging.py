"""What a user installs works away from the checkout, and shows its types."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest
import torch

import fusestep
from fusestep.compiler.options import Options

ROOT = Path(__file__).parents[1]

ONE_STEP = """
import torch, fusestep
p = torch.ones(3, requires_grad=True)
p.sum().backward()
fusestep.SGD([p], lr=0.25).step()
print(fusestep.__file__, p.tolist())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path):
    """A copy of the files that a build reads."""
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    return project


def wheel(project):
    run(sys.executable, "-m", "build", "--no-isolation", project)  # from the source archive
    (built,) = (project / "dist").glob("*.whl")
    return built


def git_url(project):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Start"]):
        run(*git, *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.sampled(2)
def test_an_installed_copy_trains(source, project, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)  # under a git hook, they point at the checkout
    site = tmp_path / "site"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source(project))
    shutil.rmtree(project)

    monkeypatch.setenv("PYTHONPATH", str(site))
    printed = run(sys.executable, "-c", ONE_STEP, cwd=tmp_path)
    assert printed == f"{site / 'fusestep' / '__init__.py'} [0.75, 0.75, 0.75]\n"
    assert (site / "fusestep" / "py.typed").exists()
    assert (site / "bin" / "fusestep").exists()


# Each line that mypy must reject ends with the error's code.
USER_CODE = """
import torch
from torch import Tensor

import fusestep


class Signum(fusestep.Optimizer):
    lr: float = 1e-3
    momentum: float = 0.9

    def update(self, p: Tensor, g: Tensor, average: Tensor) -> None:
        average.lerp_(g, 1 - self.momentum)
        p -= self.lr * average.sign()


model = torch.nn.Linear(2, 2)
params = list(model.parameters())
optimizer: torch.optim.Optimizer = fusestep.AdamW(params, 1e-3, (0.9, 0.99), 1e-8, 0.1, True)
fusestep.AdamW(model.named_parameters(), lr=torch.tensor(1e-3), max_grad_norm=1, fused=True)
fusestep.SGD([{"params": params}], 0.1, 0.9, process_group=torch.distributed.group.WORLD)
fusestep.SparseAdam(params, maximize=True)
Signum(params, 0.1, momentum=0.5, state_dtype=torch.int8, process_group=None)

fusestep.AdamW(params, weight_deacy=0.1)  # call-arg
fusestep.AdamW(params, decoupled_weight_decay=False)  # call-arg
fusestep.AdamW(lr=0.1)  # call-arg
fusestep.AdamW(params, (0.9, 0.99))  # arg-type
fusestep.AdamW(params, lr="1e-3")  # arg-type
fusestep.AdamW(params, rounding="up")  # arg-type
fusestep.AdamW(params, process_group="world")  # arg-type
fusestep.AdamX(params)  # attr-defined
Signum(params, momentun=0.5)  # call-arg
Signum(params, 0.1, 0.5, True)  # call-arg
"""


@pytest.fixture(scope="module")
def mypy_says(tmp_path_factory):
    """One run on the code above, and on a `reveal_type` of every rule. It shares mypy's cache."""
    path = tmp_path_factory.mktemp("typing") / "user_code.py"
    reveals = "".join(f"reveal_type(fusestep.{name})\n" for name in fusestep.optimizers())
    path.write_text(USER_CODE + reveals)
    command = [sys.executable, "-m", "mypy", "--no-pretty", path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return "\n".join(line for line in done.stdout.splitlines() if path.name in line)


def test_mypy_rejects_the_wrong_calls_and_no_others(mypy_says):
    lines = enumerate(USER_CODE.splitlines(), start=1)
    expected = {(str(number), line.split("# ")[1]) for number, line in lines if "# " in line}
    assert set(re.findall(r":(\d+): error: .*\[([a-z-]+)\]$", mypy_says, re.MULTILINE)) == expected


@pytest.mark.parametrize("name", fusestep.optimizers())
def test_mypy_and_inspect_see_the_same_arguments(name, mypy_says):
    (revealed,) = re.findall(rf'Revealed type is "def \((.*)\) -> [\w.]+\.{name}"', mypy_says)
    by_position, by_keyword = (re.findall(r"(\w+): ", x) for x in revealed.split(", *, "))
    arguments = inspect.signature(getattr(fusestep, name)).parameters
    assert sorted(by_position + by_keyword) == sorted(arguments)
    positional = [key for key, x in arguments.items() if x.kind != x.KEYWORD_ONLY]
    # Some run with an option by position, as their references do. From there, mypy wants keywords.
    assert by_position == list(takewhile(lambda key: key not in Options._fields, positional))


def test_inspect_shows_the_fields_of_a_rule_of_your_own():
    class Scaled(fusestep.SGD):
        lr: float = 0.5
        scale: float = 2.0

    arguments = inspect.signature(Scaled).parameters
    assert list(arguments)[:7] == [*list(inspect.signature(fusestep.SGD).parameters)[:6], "scale"]
    assert (arguments["lr"].default, arguments["scale"].annotation) == (0.5, float)
    assert arguments["process_group"].kind == inspect.Parameter.KEYWORD_ONLY
    with pytest.raises(TypeError, match=r"Scaled has no argument 'scael'.*did you mean scale\?"):
        Scaled([torch.ones(1, requires_grad=True)], scael=3)

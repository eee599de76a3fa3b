"""Rules written from their papers follow the implementations that people already use."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import pytest
import pytorch_optimizer
import torch
from checkpoints.runs import parameters, params_of, train
from torch.testing import assert_close

import fusestep


@pytest.fixture
def timm(monkeypatch):
    """Imports one of timm's optimizer files without its packages, which need torchvision."""
    spec = importlib.util.find_spec("timm")
    if spec is None:
        pytest.skip("needs timm: pip install --no-deps timm")
    package = ModuleType("timm_optim")
    package.__path__ = [str(Path(spec.origin).parent / "optim")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    return lambda file: importlib.import_module(f"{package.__name__}.{file}")


def model():
    """A matrix, a vector, and a bias that starts at zero, which has no trust ratio."""
    zeros = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    return [*parameters(torch.float64, [(3, 5), (7,)]), zeros]


def assert_same_trajectory(ours, theirs, state_keys, tolerance=1e-11):
    for step in range(30):
        for optimizer in (ours, theirs):
            train(optimizer, [step]).param_groups[0]["lr"] *= 0.95
        assert_close(params_of(ours), params_of(theirs), rtol=tolerance, atol=tolerance)
    for mine, its in zip(params_of(ours), params_of(theirs), strict=True):
        for key in state_keys:
            assert_close(ours.state[mine][key], theirs.state[its][key], rtol=0, atol=tolerance)


def cases(*arguments):
    return pytest.mark.parametrize("arguments", [{}, *arguments], ids=str)


@cases({"lr": 0.02, "betas": (0.7, 0.9), "weight_decay": 0.3}, {"maximize": True})
def test_lion(arguments):
    theirs = pytorch_optimizer.Lion(model(), **arguments)
    assert_same_trajectory(fusestep.Lion(model(), **arguments), theirs, ["exp_avg"])


@pytest.mark.parametrize("decoupled", [True, False])
@cases({"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3})
def test_adabelief(arguments, decoupled):
    ours = fusestep.AdaBelief(model(), decoupled_weight_decay=decoupled, **arguments)
    theirs = pytorch_optimizer.AdaBelief(model(), weight_decouple=decoupled, **arguments)
    assert_same_trajectory(ours, theirs, ["exp_avg", "exp_avg_var"])


@pytest.mark.parametrize("warmup", [None, 10, 1000])
@cases({"lr": 0.02, "betas": (0.7, 0.9, 0.95), "alpha": 2, "eps": 1e-3, "weight_decay": 0.3})
def test_ademamix(arguments, warmup):
    ours = fusestep.AdEMAMix(model(), warmup=warmup, **arguments)
    theirs = pytorch_optimizer.AdEMAMix(
        model(), t_alpha_beta3=warmup, weight_decouple=True, **arguments
    )
    assert_same_trajectory(ours, theirs, ["exp_avg", "exp_avg_sq", "exp_avg_slow"])


@pytest.mark.parametrize("adapt", [True, False])
@cases({"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3}, {"trust_clip": True, "lr": 0.1})
def test_lamb(timm, arguments, adapt):
    arguments = arguments if adapt else arguments | {"weight_decay": 0}
    ours = fusestep.Lamb(model(), adapt=adapt, **arguments)
    theirs = timm("lamb").Lamb(model(), max_grad_norm=None, **arguments)
    assert_same_trajectory(ours, theirs, ["exp_avg", "exp_avg_sq"])


def test_lamb_with_clipping_is_the_default_of_timm(timm):
    ours, theirs = fusestep.Lamb(model(), max_grad_norm=1), timm("lamb").Lamb(model())
    # As clip_grad_norm_, we add 1e-6 to the norm, and timm does not.
    assert_same_trajectory(ours, theirs, ["exp_avg", "exp_avg_sq"], tolerance=1e-6)


@pytest.mark.parametrize("adapt", [True, False])
@cases({"lr": 0.1, "momentum": 0.7, "nesterov": True, "eps": 1e-2}, {"momentum": 0})
def test_lars(timm, arguments, adapt):
    arguments = {"momentum": 0.9, "weight_decay": 0.1 * adapt} | arguments
    ours = fusestep.Lars(model(), trust_coefficient=0.02, adapt=adapt, **arguments)
    theirs = timm("lars").Lars(model(), trust_coeff=0.02, **arguments)
    assert_same_trajectory(ours, theirs, ["momentum_buffer"] if arguments["momentum"] else [])


@pytest.mark.parametrize("nesterov", [False, True])
def test_lars_without_decay_is_that_of_pytorch_optimizer(nesterov):
    def groups(**for_vectors):  # theirs leaves vectors alone
        matrix, *vectors = model()
        return [{"params": [matrix]}, {"params": vectors, **for_vectors}]

    ours = fusestep.Lars(groups(adapt=False), lr=0.1, eps=0, nesterov=nesterov)
    theirs = pytorch_optimizer.LARS(groups(), lr=0.1, nesterov=nesterov)
    assert_same_trajectory(ours, theirs, ["momentum_buffer"])


@pytest.mark.parametrize("centered", [False, True])
@cases(
    {"alpha": 0.7, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.9},
    {"momentum": 0.9, "lr_in_momentum": False},
)
def test_rmsprop_tf(timm, arguments, centered):
    ours = fusestep.RMSpropTF(model(), centered=centered, **arguments)
    theirs = timm("rmsprop_tf").RMSpropTF(model(), centered=centered, **arguments)
    keys = ["square_avg"] + ["grad_avg"] * centered + ["momentum_buffer"] * bool(arguments)
    assert_same_trajectory(ours, theirs, keys)


def test_rmsprop_tf_with_decoupled_decay(timm):
    ours = fusestep.RMSpropTF(model(), decoupled_decay=0.2)
    theirs = timm("rmsprop_tf").RMSpropTF(model(), weight_decay=0.2, decoupled_decay=True)
    assert_same_trajectory(ours, theirs, ["square_avg"])

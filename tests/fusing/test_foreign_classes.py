"""Every class of torch.optim, pytorch-optimizer and timm gives its plain step's result."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fusestep
from fusestep.check.foreign_classes import installed

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = installed() | {
    f"torch.{name}": x
    for name, x in vars(torch.optim).items()
    if inspect.isclass(x) and torch.optim.Optimizer in x.__mro__[1:]
}
SHAPES = [(20, 32), (20,), (4, 2, 4, 4), (20, 32)]
# They orthogonalise in float32 or bfloat16, where a last bit of their input can tip a rounding.
NARROW = ("SCION", "Muon", "AdaGO", "DASH", "Kron", "FlashAdamW")


def switched(rule):
    """Each switch that it has, turned over, and some decay."""
    arguments = inspect.signature(rule).parameters
    flips = [{x: not its.default} for x, its in arguments.items() if isinstance(its.default, bool)]
    flips += [{"foreach": x} for x in (False, True) if "foreach" in arguments]
    numbers = {"weight_decay": 0.1, "momentum": 0.8}
    usual = {x: its for x, its in numbers.items() if x in arguments}
    return [usual | flip for flip in [{}, *flips] if not any("compile" in key for key in flip)]


def trained(rule, options, wrap, shapes=SHAPES):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    params = [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]
    optimizer = wrap(rule(params, **options))
    getattr(optimizer, "train", list)()
    results = []
    for step in range(4):

        def closure():
            optimizer.zero_grad()
            used = params[:-1] if step == 2 else params  # noqa: B023
            with torch.enable_grad():
                (loss := sum((x - 1).sin().square().sum() for x in used)).backward()
            return loss.detach()

        closure()
        results.append(
            optimizer.step(closure) if step % 2 or "LBFGS" in str(rule) else optimizer.step()
        )
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] and group["lr"] * 0.9
    kept = tree_leaves([list(optimizer.state.values()), optimizer.param_groups])
    kept = [x for x in kept if isinstance(x, torch.Tensor | float)]
    return results, [x.grad for x in params], kept, torch.rand(1)


def compare(name, options):
    """False if the plain class cannot be built or stepped so."""
    for shapes in (SHAPES, [x for x in SHAPES if len(x) == 2]):
        try:
            expected = trained(CLASSES[name], options, lambda x: x, shapes)
        except Exception:
            continue
        found = trained(CLASSES[name], options, lambda x: fusestep.fuse(x, always=True), shapes)
        tolerance = 2e-2 if any(x in name for x in NARROW) else 1e-6
        assert_close(
            found,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda x: f"{options}: {x}",
        )
        assert [x.stride() for x in found[2] if hasattr(x, "stride") and 0 in x.stride()] == [
            x.stride() for x in expected[2] if hasattr(x, "stride") and 0 in x.stride()
        ]
        return True
    return False


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.sampled(5)
def test_at_its_defaults(name):
    if not compare(name, {}):
        pytest.skip("needs more than parameters")


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSES)
def test_with_each_switch_turned_over(name):
    if not any([compare(name, options) for options in switched(CLASSES[name])]):  # noqa: C419
        pytest.skip("needs more than parameters")

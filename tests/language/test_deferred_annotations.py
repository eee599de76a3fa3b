"""Annotations that name what is imported only for a type checker."""

import sys
import types

import pytest
import torch
from oracle import follow, parameter

import fusestep

SOURCE = """
import fusestep
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Annotated

    from jaxtyping import Array
    from torch import Tensor

class Rule(fusestep.Optimizer):
    lr: float | Tensor = 0.1

    def update(self, p: Array, g: Array, m: Tensor, v: {marker}) -> Array:
        p -= self.lr * m.lerp_(g, 0.1) / v.add_(g * g).sqrt()

    def to_eval(self, p: Array, m: Tensor) -> None:
        p += m

    def to_train(self, p: Array, m: Tensor) -> None:
        p -= m

class Preset(fusestep.SGD):
    def __init__(self, params: Array) -> None:
        super().__init__(params, lr=0.1)
"""

since_3_14 = pytest.mark.skipif(sys.version_info < (3, 14), reason="evaluates them at once")


@pytest.fixture(params=["from __future__ import annotations", pytest.param("", marks=since_3_14)])
def load(request, monkeypatch):
    def loaded(marker):
        monkeypatch.setitem(sys.modules, "typed_rules", module := types.ModuleType("typed_rules"))
        exec(request.param + SOURCE.format(marker=marker), vars(module))
        return module

    return loaded


def test_such_a_rule_works(load):
    module, param = load("Annotated[Tensor, fusestep.State(start=3)]"), parameter(5)
    optimizer = module.Rule([param], lr=torch.tensor(0.2))
    follow(optimizer)
    expected = param + optimizer.state[param]["m"]
    optimizer.eval()
    torch.testing.assert_close(param, expected)
    assert (optimizer.state[param]["v"] >= 3).all()
    fusestep.Scheduler(module.Preset([param]), max_grad_norm=lambda step: None)


def test_a_name_that_could_hide_a_marker_is_refused(load):
    with pytest.raises(TypeError, match="state 'v': name 'Array' is not defined"):
        load("Array | None")

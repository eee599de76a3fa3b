"""Makes an optimizer of a function for one parameter, and steps it both fused and plain."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fusestep


def fuse(optimizer):
    return fusestep.fuse(optimizer, always=True)


def optimizer_with(body):
    class Own(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})
            self.count = 0

        @torch.no_grad()
        def step(self, closure=None):
            self.count += 1
            params = self.param_groups[0]["params"]
            return [body(self, p, p.grad, self.state[p]) for p in params][-1]

    return Own


def run(build, wrap, steps=3, dtype=torch.float32, shape=(24, 32), device="cpu", layout=None):
    torch.manual_seed(0)
    drawn = [torch.randn(shape).to(device, dtype, memory_format=layout) for _ in range(2)]
    params = list(map(nn.Parameter, drawn))
    optimizer, results = wrap(build(params)), []

    def closure():
        optimizer.zero_grad()
        with torch.enable_grad():
            (loss := sum(x.sin().sum() for x in params).real).backward()
        return loss.detach()

    for _ in range(steps):
        closure()
        results.append(optimizer.step(closure))
    states = list(optimizer.state.values())
    return optimizer, [results, params, [x.grad for x in params], states, torch.rand(1)]


def both_ways(build, tolerances={}, **how):  # noqa: B006
    optimizer, found = run(build, fuse, **how)
    expected = run(build, lambda x: x, **how)[1]
    assert_close(found, expected, equal_nan=True, **tolerances)
    assert _forms(found) == _forms(expected)
    return optimizer


def _forms(outcome):
    tensors = (x for x in tree_leaves(outcome) if isinstance(x, torch.Tensor))
    return [(x.requires_grad, x.is_inference(), x.is_sparse or _steps(x)) for x in tensors]


def _steps(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]

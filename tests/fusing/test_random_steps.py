"""Random `step()` bodies, with views, aliases and reads, give the same results when fused."""

import random

import pytest
import torch
from bodies import fuse
from torch import nn
from torch.testing import assert_close

from fusestep.fusing import running

# `a`, `b` and `c` are tensors of the parameter's shape, `x` is a number, and `new` takes a result.
LINES = """
    a.mul_(x).add_(b, alpha=x)
    a.addcmul_(b, c, value=x).clamp_(-3, 3)
    a.addcdiv_(b, c.abs().add_(1), value=-x)
    a.lerp_(b, x)
    a.data -= x * b.sign()
    a.copy_(b.float())
    a.view(-1).add_(b.reshape(-1).tanh())
    a.t().mul_(b.t().cos())
    a[1:].add_(a[:-1].clone(), alpha=0.1)
    a[:, :16].mul_(x)
    a[3] = b[2]
    a[b > 0.5] = x
    a.masked_fill_((b > c) & ~(c > 0), 0.25)
    a.zero_().add_(x)
    torch.maximum(b, c, out=a)
    torch._foreach_add_([a, small], [b.clone(), small * 0.5], alpha=-x)
    torch._foreach_mul_([a, a], [x, 0.5])
    new = torch._foreach_sqrt([a.abs(), small.abs()])[0]
    new = torch.where(a > b, c, torch.zeros_like(c)) + 1
    new = (1 - a).square().clamp(max=4) ** 1.5
    new = a.clone()
    new = a.detach()
    new = (a * x).view(-1).view_as(a)
    new = a / (b.norm() + 1) * small[0]
    new = a - b.mean(dim=1, keepdim=True)
    new = a * b.square().sum(0).add(1).rsqrt()
    new = torch.outer(a.amax(1), b.mean(0)).tanh() + c
    new = (a > 0).to(a.dtype) * b.double().round().to(a.dtype)
    new = torch.randn_like(a).mul_(x)
    new = (a @ b.t() @ c).tanh()
    new = unseen(a)
    new = nn.Parameter(a + 1, requires_grad=False).data
    a.data = b * x
    a.data = b.data
    a.data, b.data = b + 1, a * x
    a[:] = b
    new = (a + b)[None].squeeze(0)[:]
    new = nn.functional.normalize(a, dim=0) * torch.cosine_similarity(b, c)[:, None]
    new = a * torch.where(b.norm(4) > 3, x, 0.5) * b.norm(dim=1, keepdim=True).tanh()
    p.grad = a * x
    x = 0.5 + 0.4 * float((a - b).mean().sin())
    x = 0.3 if (a > b).any() else 0.6
    x = 0.1 + (a.tolist()[0][5] > 0) / 2
    small.mul_(x).add_(torch.dot(a.flatten(), b.flatten()).tanh())
    seen.append(a.std())
    seen.append(a + b)
""".strip().splitlines()


def unseen(x):
    with torch._C.DisableTorchFunction():  # as in native code
        return x.sin() * 2


class Scripted(torch.optim.Optimizer):
    def __init__(self, params, seed):
        super().__init__(params, {})
        self.seed, self.seen, self.count = seed, [], 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for p in self.param_groups[0]["params"]:
            state, chance = self.state[p], random.Random(self.seed)
            if not state:
                state |= {"m": torch.zeros_like(p), "kept": [p.clone()], "small": p.new_ones(1)}
            pool = [p, p.grad, state["m"], state["kept"][0]]
            scope = {"p": p, "x": 0.9 / self.count, "small": state["small"], "seen": self.seen}
            for line in chance.choices(LINES, k=14):
                names = dict(zip("abc", chance.choices(pool, k=3), strict=True))
                exec(line.strip(), globals(), local := scope | names)
                scope["x"] = local["x"]
                pool[4:] = [*pool[4:][-2:], local["new"]] if "new" in local else pool[4:]
            state["kept"][0] = chance.choice(pool[3:])
        return len(self.seen)


def played(seed, wrap, device, dtype=torch.float64):
    torch.manual_seed(seed)
    flat = torch.randn(2, 18, 32, dtype=dtype).to(device)
    params = [nn.Parameter(flat[0]), nn.Parameter(flat[1]), nn.Parameter(flat[0].clone())]
    optimizer, outcomes = wrap(Scripted(params, seed)), []
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        try:
            outcomes.append(optimizer.step())
        except RuntimeError as error:
            outcomes.append(len(str(error)))
    tensors = [flat, params, [x.grad for x in params], list(optimizer.state.values())]
    return outcomes, tensors, optimizer.seen


@pytest.mark.parametrize("seed", range(400))
@pytest.mark.sampled(50)
def test_a_random_step(seed):
    assert_close(played(seed, fuse, "cpu"), played(seed, lambda x: x, "cpu"))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow_interpreted
def test_on_every_back_end(seed, device):
    assert_close(played(seed, fuse, device), played(seed, lambda x: x, device))


@pytest.mark.parametrize("seed", range(100))
@pytest.mark.sampled(5)
def test_without_any_more_kernels(seed, monkeypatch):
    monkeypatch.setattr(running, "MOST_PROGRAMS", 0)
    assert_close(played(seed, fuse, "cpu"), played(seed, lambda x: x, "cpu"))

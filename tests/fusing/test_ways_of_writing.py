"""The many ways in which people write a step, and each operation at the edges of its dtype."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from bodies import both_ways, fuse, optimizer_with, run
from torch.testing import assert_close

import fusestep
from fusestep.fusing import operations, running

pytestmark = pytest.mark.filterwarnings("ignore:This overload of")

# `m` is a state that starts as ones, and is kept if it is rebound. `r` is returned.
WHOLLY_FUSED = """
    p.data -= 0.1 * g; p.data *= 0.9
    m = 0.9 * m + g; p.data = p.data - 0.1 * m
    m[:] = 0.9 * m + g; p.data[...] -= m[:]
    p.grad *= 0.5; p.grad = p.grad + m; p.sub_(p.grad)
    p.data.addcmul_(-0.1, g, m).add_(-0.1, g)
    p -= (g * 2)[None].squeeze(0).unsqueeze(2)[..., 0]
    p -= (g * 2).view(size=(-1,)).reshape(shape=p.shape)
    p -= F.normalize(m.add_(g), dim=0) + F.normalize(g)
    r = F.cosine_similarity(p.sub_(g), m.add_(g)), torch.cosine_similarity(p, g, dim=0, eps=9.0)
    r = F.cosine_similarity(p.sub_(g).flatten().unsqueeze(0), g.view(1, -1))
    r = (g * 2).norm(4), torch.linalg.vector_norm(m + 1, -2), torch.norm(p + g, p=3, dim=1)
    r = torch.dot(p.sub_(g).view(-1), g.view(-1)), torch._foreach_max([m.add_(g)])
    r = torch._foreach_norm([p.sub_(g), m], math.inf), torch.zeros_like(p).add_(2).sum()
    p.mul_(torch.where(g.mul(2).mean() > 0, m, 0.5))
    p.add_((g * 2).mean(1, keepdim=True) * (g * 3).amax(0))
    torch._foreach_addcdiv_([p], [g], [m], [-0.1]); torch._foreach_addcmul_([p], [g], [m], value=2)
    r = (g > 1).any(), (g < 2).all(), (g > 0).sum(), (g > 0).float().mean(), (g * 2).var(dim=1)
    p.mul_(np.float64(0.9)).add_(g, alpha=np.float32(-0.1)).mul_(torch.tensor(2)).div_(np.int64(2))
    with torch.inference_mode(): m.lerp_(g, 0.1); p.sub_(m / (m * g).norm())
    with torch.autocast(p.device.type): p.sub_(g.exp() / (g * 2).sum())
    with torch.enable_grad(): p.data.sub_(g * m)
"""
OTHERS = """
    p.add_(torch.randn_like(p), alpha=0.1).mul_(torch.rand_like(g * 2))
    p.mul_(torch.bernoulli(torch.full_like(p, 0.5))); m.add_(1).uniform_()
    F.dropout(p.sub_(g), inplace=True); F.relu(m.sub_(g), inplace=True); r = g.where(g > 0, m)
    r = (g * 2).sum(np.int64(1)), (g * 2).sum(dim=()), (g > 0).any(dim=()), (g * 2).mean(axis=0)
    r = torch.full_like(input=g * 2, fill_value=3), torch.add(input=g * 2, other=p.mul_(0.5))
    r = torch.sum(input=g * 2), torch.clone(input=g * 2), torch.zeros_like(input=g * 2)
    r = (g > 0) ** 2.0, (g > 0) ** 2, (g > 0) * 1, (g > 0).long(), (g * 9).int() // 2
    r = torch.func.grad(lambda x: (x * x).sum())(p.sub_(g)), torch.vmap(torch.mul)(g * 2, p)
    with torch.inference_mode(): r = g * 2, (g * 2).sort().values, torch.zeros_like(g)
    with torch.inference_mode(): m = m * 0.5 + g; p.sub_(m)
    with torch.autocast(p.device.type): r = (g[:, :1] * 2) @ g[:1], torch.dot(g[0] * 2, g[1])
    with torch.enable_grad(): r = torch.autograd.grad((p * m.add_(g)).square().sum(), p)
    p -= F.softmax(m.add_(g), dim=1) + (g * 2).softmax(0)
    with torch._C.DisableTorchFunction(): m.add_(p * 2)
    old = p.data; p.data = p.data - g; m = old
    new = p - g; p.data = new; new.mul_(2); m = new.view(-1).view_as(p)
    p.data, m.data = m * 2, p * 3
    p.data = (p - g).double(); p.data = p.data.to(g.dtype)
    r = torch.add(g * 2, 1, out=torch.empty(0, device=g.device)), torch.mul(g[:, :1], g[:1], out=m)
    r = list(g * 2), (g * 2).chunk(2), (g * 2)[1:], (g * 2)[:, None], (g * 2)[::1], (g * 2).t()
    m = g * 2; m.t_(); m.mul_(2); m.t_(); m.unsqueeze_(0); m.add_(1); m.squeeze_(0)
    r = torch.view_as_complex(p.sub_(g).float().view(-1, 2)).conj().mul(2).imag
    p[g > 0] = m[g > 0]; p[g < 0] *= 2; p[0] = 1; p.t()[:] = m.t()
    r = copy.deepcopy(g * 2), pickle.loads(pickle.dumps(p.sub_(g).data)), str(g * 2) == str(g + g)
    for _ in range(400): p.add_(g.double(), alpha=2**-10)
    r = [x.sub_(1) for x in [g * i for i in range(50)]]; p.sub_(sum(r) / 1000)
    r = (g * 2).to_sparse(); p.sub_(r); p.grad = r * 2
"""


def body_of(line):
    def body(self, p, g, state):
        if "m" not in state:
            state["m"] = torch.ones_like(p)
        scope = {"p": p, "g": g, "m": state.pop("m"), "r": 0, "copy": copy, "pickle": pickle}
        scope |= {"torch": torch, "F": F, "np": np, "math": math}
        exec(line.strip(), scope)
        state["m"] = scope["m"]
        return scope["r"]

    return optimizer_with(body)


def lines(text):
    return pytest.mark.parametrize("line", [x.strip() for x in text.strip().splitlines()])


@lines(WHOLLY_FUSED)
@pytest.mark.sampled(4)
def test_these_are_fused_whole(line, fast_device):
    text = fusestep.explain(both_ways(body_of(line), device=fast_device))
    assert "nothing cut the record" in text
    # On a GPU, the norm of a tensor that has no recorded work is left to PyTorch.
    assert "left to PyTorch" not in text or torch.device(fast_device).type == "cuda"


@lines(OTHERS)
@pytest.mark.sampled(4)
def test_these_give_the_plain_result(line, fast_device):
    operations.operation.cache_clear()  # trying one out must not draw a random number either
    both_ways(body_of(line), device=fast_device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {"dtype": torch.float64},
        {"dtype": torch.complex64},
        {"dtype": torch.bfloat16, "tolerances": {"rtol": 0.05, "atol": 0.1}},
        {"dtype": torch.float16, "tolerances": {"rtol": 0.01, "atol": 0.02}},
        {"shape": (16, 16, 2, 2), "layout": torch.channels_last},
        {"shape": (16, 32, 1, 1), "layout": torch.channels_last},
        {"shape": (40, 3)},
        {"shape": (1, 40)},
    ],
    ids=lambda x: str(x.get("dtype") or x["shape"]),
)
@lines(WHOLLY_FUSED + OTHERS.lstrip())
def test_on_other_tensors(line, how):
    try:
        run(body_of(line), lambda x: x, **{k: x for k, x in how.items() if k != "tolerances"})
    except (RuntimeError, IndexError, TypeError) as error:
        with pytest.raises(type(error)):
            run(body_of(line), fuse, **{k: x for k, x in how.items() if k != "tolerances"})
    else:
        both_ways(body_of(line), **how)


EDGES = [0, -0.0, 1, -1, 0.1, 0.5, -2.5, 3, 7e-5, 300, -6e4, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("dtype", sorted(operations.DTYPES, key=str), ids=str)
@pytest.mark.parametrize("name", sorted(operations.NAMES))
@pytest.mark.sampled(41)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_operation_at_the_edges(name, dtype, has_kernels, monkeypatch):
    monkeypatch.setattr(running, "MOST_PROGRAMS", 64 * has_kernels)
    edges = torch.tensor(EDGES).to(dtype)
    a, b = edges.repeat(len(edges)), edges.repeat_interleave(len(edges))
    function = getattr(torch, name, None) or getattr(F, name)
    calls = [(a,), (a, b), (a, 0.1), (a, 3), (0.5, b), (a, b, 0.25), (a, b, a), (a, a > b, 2)]
    calls += [(a, torch.tensor(0.1)), (a, torch.tensor([0.1])), (a > b, a, 0.1), (a, -1, 2)]

    def outcomes(*_):
        found = []
        for arguments in calls:
            try:
                found.append(function(*arguments))
            except (TypeError, RuntimeError) as error:
                found.append(len(str(error)))
        return found

    assert_close(fuse(optimizer_with(outcomes)([a.float()])).step(), outcomes(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_foreach_rounds_its_factor_as_pytorch_does(dtype):
    class Shrinks(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            torch._foreach_mul_(self.param_groups[0]["params"], 0.123456)

    plain, fused = (torch.linspace(1, 2, 500).to(dtype) for _ in range(2))
    Shrinks([plain]).step()
    fusestep.fuse(Shrinks([fused]), always=True).step()
    assert fused.equal(plain)

"""Rules in the styles that people write: each is right, or refused with its line and a remedy."""

from __future__ import annotations

import copy
import inspect
import math
from typing import Annotated

import numpy as np
import pytest
import torch
from expressions import rule_of
from oracle import follow, parameter, snapshot
from torch import Tensor

import fusestep
from fusestep import RuleError, State
from fusestep.compiler.stages import MAX_CHAIN
from fusestep.language.states import MAX_WINDOW
from fusestep.language.trace import MAX_OPERATIONS

OUTSIDE = torch.ones(())


class Ported(fusestep.Optimizer):
    lr: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-3


class CautiousAdam(Ported):
    def update(self, p, g, step, exp_avg, exp_avg_sq):
        beta1, beta2 = self.betas
        exp_avg.mul_(beta1).add_(g, alpha=1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        mask = (exp_avg * g > 0).to(g.dtype)
        mask.div_(mask.mean().clamp_(min=1e-3))
        denom = (exp_avg_sq.sqrt() / (1 - beta2**step) ** 0.5).add_(self.eps)
        p.addcdiv_(exp_avg * mask, denom, value=-self.lr / (1 - beta1**step))


class OldSchoolAMSGrad(Ported):
    @torch.no_grad()
    def update(self, p, grad, v: Annotated[Tensor, State(start="eps")], v_max: "Tensor"):  # noqa: UP037
        with torch.no_grad():
            v.data.mul_(self.betas[1]).add_(grad.data.pow(2), alpha=1 - self.betas[1])
        torch.max(v_max, v, out=v_max)
        p.data.add_(torch.div(grad, v_max.sqrt()), alpha=-self.lr)
        p.data -= self.eps * p.data
        return p


class NumPyFlavoured(Ported):
    def update(self, p, g, m):
        m *= np.float32(0.5)
        m += np.sqrt(2.0) * g * np.int64(2) + (np.float64(0) < g) * np.bool_(True)
        p -= np.sqrt(self.lr) * m * math.pi / np.power(self.betas[0], 2)


class TrustRatio(Ported):
    def update(self, p, g):
        weights, update = p.detach().norm(2.0), torch.norm(g)
        one = torch.tensor(1.0, device=p.device, dtype=p.dtype)
        ratio = torch.where(weights > 0, torch.where(update > 0, weights / update, one), one)
        one *= ratio.clamp(0, 10)
        p.sub_(g.mul(one), alpha=self.lr)


class Lookahead(Ported):
    def update(self, p, g, step, slow):
        slow.copy_(torch.where(step == 1, p, slow))
        p -= self.lr * g
        slow.lerp_(p, 0.5 * (step % 2 == 0))
        p.copy_(slow.where(step % 2 == 0, p))


class Aliases(Ported):
    def update(self, p, g, m):
        same, view, before, copied = m, torch.as_tensor(m.detach()), m.clone(), copy.deepcopy(m)
        rate = self.lr
        rate *= 2  # a float: self.lr stays
        same += g
        view.mul_(0.5)
        m = m / 3  # a new tensor: the state stays
        p -= rate * m + self.lr * (same - before) + copied


class MaskArithmetic(Ported):
    def update(self, p, g, m):
        agree = m.sign() == g.sign()
        agree |= g.abs() > 1
        agree.masked_fill_(p > 1, 0)
        both = (agree + (g > 0)) * ~(p < -1)
        m.add_(g).masked_fill_(~both, 0.0)
        p -= m * both.float() * (p.numel() / (agree.sum() + 1)) * torch.finfo(p.dtype).eps ** 0


@pytest.mark.parametrize("rule", Ported.__subclasses__())
def test_a_ported_rule_is_right(rule, device):
    follow(rule([parameter(3, 7, device=device)]))


def test_postponed_annotations_in_a_function():
    class Local(fusestep.Optimizer):
        rate: Annotated[float, fusestep.Range(gt=0)] | None = 0.5

        def update(self, p: Tensor, g: Tensor, v: Annotated[Tensor, State(start=2)]) -> None:
            p -= self.rate * g / v

    follow(Local([parameter(3)]))

    started = Annotated[Tensor, State(start=2)]
    with pytest.raises(TypeError, match=r"state 'v'.*'started'.*top of the module"):

        class Unseen(fusestep.Optimizer):
            def update(self, p, g, v: started): ...


def test_markers_in_the_wrong_place_are_refused():
    with pytest.raises(TypeError, match=r"'v' cannot have a default: write Annotated"):

        class Defaulted(fusestep.Optimizer):
            def update(self, p, g, v=0.1): ...

    with pytest.raises(TypeError, match="'step' is the tensor's count"):
        rule_of(None, {"step": State(start=5)})
    with pytest.raises(TypeError, match="'nowhere', which is no field"):
        rule_of(None, {"v": State(start="nowhere")})


@pytest.mark.parametrize(
    "marker",
    [{"per": "block"}, {"start": None}, {"window": 0}, {"window": MAX_WINDOW + 1}],
)
def test_a_bad_marker_is_refused(marker):
    with pytest.raises(ValueError, match=f"State: {next(iter(marker))} must be"):
        State(**marker)


STATES = {
    "step": State(per="tensor"),
    "scalar": State(per="tensor"),
    "shared": State(per="all"),
    "window": State(window=3),
}
MISTAKES = [
    (lambda self, p, g, **_: p.sub_(g if g.norm() > 1 else 0), "torch.where"),
    (lambda self, p, g, step, **_: p.sub_(g if step == self.k else 0), "torch.where"),
    (lambda self, p, g, **_: p.sub_(g if self.k > 0 else 0), r"Range\(ge=0\)"),
    (lambda self, p, g, **_: p.sub_(g if self.k * self.k == 0.75 else 0), "torch.where"),
    (lambda self, p, g, **_: p.sub_(g * max(self.k, 0.5)), "torch.maximum"),
    (lambda self, p, g, **_: p.sub_(g * math.sqrt(self.k)), r"\*\* 0.5"),
    (lambda self, p, g, **_: p.sub_(g * round(self.k)), "keep it a tensor"),
    (lambda self, p, g, **_: p.sub_(g / g.norm().item()), "keep it a tensor"),
    (lambda self, p, g, **_: p.sub_(g if p.shape[0] > self.k else 0), "torch.where"),
    (lambda self, p, g, **_: p.sub_(g.view(1, 3, 3)), "must keep the rows and columns"),
    (lambda self, p, g, **_: p.sub_(g.view(-1)), "must keep the rows and columns"),
    (lambda self, p, g, **_: p.sub_(g / g.sum().ndim), "ask p"),
    (lambda self, p, g, **_: p.sub_(g / g.shape[2]), "rank 2 has no dimension 2"),
    (lambda self, p, g, **_: p.sub_(g.var(unbiased=True, correction=1)), "not both"),
    (lambda self, p, g, **_: p.sub_(p.grad), "the argument after p"),
    (lambda self, p, g, **_: p.sub_(g[g > 0]), "torch.where"),
    (lambda self, p, g, **_: p.sub_(g @ g.sum(0, True)), "3 by 3 cannot be multiplied with 1 by 3"),
    (lambda self, p, g, **_: p.sub_(g.sqrtt()), "did you mean sqrt"),
    (lambda self, p, g, **_: p.sub_(torch.erf(g)), "erf is not an operation.*matrix_function"),
    (lambda self, p, g, **_: p.sub_(torch.linalg.svd(g)[0]), "linalg.svd is not.*matrix_function"),
    (lambda self, p, g, **_: p.add_(-0.1, g), r"write add\(x, other, \*, alpha=1\)"),
    (lambda self, p, g, **_: p.sub_(g.sum(axis=1)), r"write sum\(x, dim=None"),
    (lambda self, p, g, **_: p.sub_(g.mean(2, keepdim=True)), "matrix_view"),
    (lambda self, p, g, **_: p.sub_(g.max(dim=1)), "write amax"),
    (lambda self, p, g, **_: p.sub_(g.norm(3)), "p=1, 2 or inf"),
    (lambda self, p, g, **_: p.sub_(torch.randn(3, 3)), "randn_like"),
    (lambda self, p, g, **_: p.sub_(OUTSIDE * g), "a field or a state"),
    (lambda self, p, g, **_: torch.neg(g, out=OUTSIDE), "a field or a state"),
    (lambda self, p, g, **_: p.sub_(g.bfloat16()), "bfloat16 is not an operation"),
    (lambda self, p, g, **_: p.sub_(g.to(torch.float16)), "state_dtype"),
    (lambda self, p, g, **_: p.sub_((g > 0).div_(2)), r"mask.to\(p.dtype\)"),
    (lambda self, p, g, **_: p.sub_(g & p), "comparisons on both sides"),
    (lambda self, p, g, **_: p.sub_(torch.where(g, p, g)), "must be a comparison"),
    (lambda self, p, g, **_: p.sub_(fusestep.total(g)), r"total\(x.sum\(\)\)"),
    (lambda self, p, g, **_: setattr(p, "data", p - g), r"copy_\(new\)"),
    (lambda self, p, g, **_: setattr(self, "k", 1), "param_groups"),
    (lambda self, p, g, **_: self.k.mul_(2), "cannot be changed in place"),
    (lambda self, p, g, scalar, **_: scalar.add_(g), "reduce it first"),
    (lambda self, p, g, shared, **_: shared.add_(g.sum()), "fusestep.total"),
    (lambda self, p, g, window, **_: p.sub_(window), "reduce one of them"),
    (lambda self, p, g, window, step, **_: p.sub_(window[step]), "torch.arange"),
    (lambda self, p, g, window, **_: window.add_(window[1:]), "lengths 3 and 2"),
    (lambda self, p, g, window, **_: window[3:].amax(), "empty"),
]


def refusal(body, match):
    param = parameter(3, 3)
    param.grad = torch.ones(3, 3)
    optimizer = rule_of(body, STATES)([param])
    before = snapshot(optimizer)
    with pytest.raises(RuleError, match=match) as caught:
        optimizer.step()
    assert snapshot(optimizer) == before
    return str(caught.value)


@pytest.mark.parametrize(("body", "remedy"), MISTAKES)
def test_a_mistake_is_shown_with_its_line_and_a_remedy(body, remedy):
    message = refusal(body, remedy)
    (line,), number = inspect.getsourcelines(body)
    assert message.startswith("Expression: ")
    assert f"{__file__}:{number}," in message
    assert line.strip() in message


def test_update_keeps_nothing_and_leaves_the_count_alone():
    refusal(lambda self, p, g, **_: setattr(self, "last", g), "self.last: make that a state")
    refusal(lambda self, p, g, step, **_: step.add_(1), "step is counted for you")

    class Returning(fusestep.Optimizer):
        def update(self, p, g):
            return p - g

    with pytest.raises(RuleError, match="in place"):
        follow(Returning([parameter(3)]))


@pytest.mark.parametrize(
    "grow",
    [
        lambda x, window: x + 1,
        lambda x, window: x * x,
        lambda x, window: x * 1,
        lambda x, window: window.sum(),
        lambda x, window: fusestep.total(1),
    ],
)
def test_a_runaway_loop_is_stopped_as_it_runs(grow):
    rounds = []

    def body(self, p, g, window, **_):
        for i in range(10_000_000):
            rounds.append(i)
            g = grow(g, window)

    refusal(body, f"the limit is {MAX_OPERATIONS}")
    assert len(rounds) <= MAX_OPERATIONS + 1


def test_a_graph_that_doubles_is_shared():
    def body(self, p, g):
        x = self.k
        for _ in range(200):
            x, g = x * x, (g + g) / 2
        p -= g if x else 0

    follow(rule_of(body, {})([parameter(3)], k=1), steps=1)


def test_the_longest_chain_of_reductions():
    def chain(length):
        def body(self, p, g, **_):
            for _ in range(length):
                g = g + 1 / g.norm()
            p -= g

        return body

    follow(rule_of(chain(MAX_CHAIN), {})([parameter(3)]), steps=1)
    refusal(chain(MAX_CHAIN + 1), f"the limit is {MAX_CHAIN}")


def test_the_widest_window():
    class Wide(fusestep.Optimizer):
        width: int = MAX_WINDOW

        def update(self, p, g, norms: Annotated[Tensor, State(window="width")]):
            norms[1:] = norms[:-1].clone()
            norms[0] = g.norm()
            p -= g / norms.amax()

    follow(Wide([parameter(3)]))
    for width in (0, MAX_WINDOW + 1, 10**12):
        with pytest.raises(ValueError, match=f"1 to {MAX_WINDOW}, got {width}"):
            Wide([parameter(3)], width=width).state_dict()

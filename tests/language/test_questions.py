"""Whatever a rule asks of its arguments or of `self` gets PyTorch's answer, or a RuleError."""

import contextlib
import copy
import numbers

import pytest
import torch
from expressions import rule_of
from oracle import parameter, snapshot

import fusestep
from fusestep import RuleError, State

OUTSIDE = torch.zeros(3)


def matches(value):
    match value:
        case torch.Tensor():
            return "tensor"
        case float():
            return "float"


def swallowed(ask):
    with contextlib.suppress(Exception):
        ask()


SCOPE = globals() | {"copy": copy, "numbers": numbers}
ANSWERED = [
    "p.shape == (3, 4), p.shape == g.shape, p.shape in {(3, 4)}, str(p.shape), len(p)",
    "bool(p.numel() > 12), int(p.numel() // 5), max(1.0, float(p.shape[0] / 2))",
    "p.dtype, g.dtype, m.dtype, step.dtype",
    "(g * k).dtype, (g * step).dtype, (g > 0).dtype, g.float().dtype, g.to(step.dtype).dtype",
    "g.sum().dtype, (g > 0).sum().dtype, ((g > 0) * 0.5).dtype, ((g > 0) / 2).dtype",
    "(g.double() + p).dtype, g.norm(dtype=torch.float64).dtype, torch.tensor(k).dtype",
    "(g > 0).to(p.dtype).dtype, torch.where(g > 0, 1.0, g).dtype, torch.zeros_like(g).dtype",
    "g.to(g.dtype) is g, g.float() is g, g.double() is g, g.to(p.device) is g, g is p",
    "torch.finfo(p.dtype).eps, p.dtype == torch.bfloat16, p.dtype.is_floating_point",
    "p.device, str(g.device), p.device == torch.device('cpu')",
    "p.ndim, g.dim(), (g * m).ndimension(), len(p.shape), isinstance(p.shape, tuple)",
    "isinstance(p, torch.Tensor), torch.is_tensor(m), isinstance(step, float), matches(g)",
    "isinstance(k, float), torch.is_tensor(k), isinstance(k * 2, numbers.Real), matches(k)",
    "isinstance(p.numel(), int), isinstance(k > 0, bool), isinstance(k * step, torch.Tensor)",
    "hasattr(p, 'add_'), hasattr(p, 'dtype'), callable(getattr(p, 'sqrt', None))",
    "k in (0.5, 0.75), k in [0.1], k is None, {m: 1, step: 2}[m], copy.copy(m).dtype",
    "hasattr(self, 'param_groups'), getattr(self, 'state', None) is None",
]
REFUSED = [
    "getattr(p, 'tag', None)",
    "getattr(p, '_no_weight_decay', False)",
    "hasattr(g, 'tag')",
    "hasattr(p, 'grad')",
    "hasattr(p, 'zeros_like')",
    "hasattr(k, 'sqrt')",
    "p.requires_grad",
    "vars(p).get('tag')",
    "setattr(p, 'tag', 1)",
    "k in {0.1, 0.75}",
    "{0.75: 1}.get(k)",
    "p in {OUTSIDE}",
    "hash(g)",
    "str(k)",
    "f'{k:.2f}'",
    "'%s' % step",
    "repr([p])",
    "isinstance(p, torch.nn.Parameter)",
    "getattr(self, 'param_groups', [])[0]",
    "bool(getattr(self, 'state', None))",
    "self.defaults.get('k')",
    "swallowed(lambda: float(k))",
    "swallowed(lambda: bool(g.sum() > 0))",
    "swallowed(lambda: g.erf())",
    "swallowed(lambda: torch.erf(g))",
    "swallowed(lambda: step.add_(g))",
]


def asking(question, param, answers, **options):
    ask = eval(f"lambda self, k, p, g, m, step: ({question})", SCOPE)

    def body(self, p, g, m, step):
        answers.append(ask(self, self.k, p, g, m, step))
        p -= m.add_(g)

    param.grad = torch.ones_like(param)
    return ask, rule_of(body, {"m": State(), "step": State(per="tensor")})([param], **options)


@pytest.mark.parametrize("question", ANSWERED)
@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        (torch.float32, (3,), {"state_dtype": torch.bfloat16, "max_grad_norm": 1.0}),
        (torch.bfloat16, (3, 4, 2), {"master_bits": 32}),
        (torch.float64, (3, 4), {}),
    ],
)
def test_the_answer_is_that_of_real_tensors(question, dtype, shape, options):
    param, answers = parameter(*shape, dtype=dtype), []
    ask, optimizer = asking(question, param, answers, **options)
    with fusestep.backend("eager"):
        optimizer.step()
    real = param.detach(), param.grad, torch.zeros_like(param), torch.ones((), dtype=torch.float64)
    assert answers[-1] == ask(optimizer, 0.75, *real)


@pytest.mark.parametrize("question", REFUSED)
def test_a_question_without_one_answer_is_refused(question):
    _, optimizer = asking(question, parameter(3, 4), [])
    before = snapshot(optimizer)
    with pytest.raises(RuleError):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_field_is_a_tensor_where_it_is_given_as_one():
    def body(self, p, g):
        p.fill_(1.0 if torch.is_tensor(self.k * 2) else 2.0)

    param = parameter(3)
    param.grad = torch.ones(3)
    optimizer = rule_of(body, {})([param])
    for k, expected in [(0.5, 2), (torch.tensor(0.5), 1), (0.5, 2)]:
        optimizer.param_groups[0]["k"] = k
        optimizer.step()
        assert param[0] == expected


@pytest.mark.parametrize(
    "update",
    [
        lambda self, p, g: p.sub_(g * (id(p) in {1})),
        lambda self, p, g: p.sub_(g * (type(g) is torch.Tensor)),
        lambda self, p, g: p.sub_(g * (p is OUTSIDE)),
        lambda self, p, g: p.sub_(g * (self.special.weight is not p)),
    ],
)
def test_a_rule_cannot_ask_which_tensor_it_has(update):
    param = parameter(3)
    param.grad = torch.ones(3)
    rule = type("Nosy", (fusestep.Optimizer,), {"update": update, "special": torch.nn.Linear(1, 1)})
    with pytest.raises(RuleError, match="group of their own"):
        rule([param]).step()


def test_a_swallowed_refusal_is_shown_with_its_line():
    def body(self, p, g):
        try:
            rate = float(self.k)
        except TypeError:
            rate = 1.0
        p -= rate * g

    param = parameter(3)
    param.grad = torch.ones(3)
    with pytest.raises(RuleError, match=r"(?s)keep it a tensor.*rate = float\(self.k\)"):
        rule_of(body, {})([param]).step()


def branching():
    def body(self, p, g):
        p.copy_(g.clamp(max=self.k) if self.k else g)

    param = parameter(3)
    param.grad = torch.ones(3)
    return param, rule_of(body, {})([param], k=torch.tensor(0.5))


def test_a_branch_follows_the_value_of_a_field_that_is_a_tensor():
    param, optimizer = branching()
    for k, expected in [(0.5, 0.5), (0, 1), (0.25, 0.25)]:
        optimizer.param_groups[0]["k"].fill_(k)
        optimizer.step()
        assert param[0] == expected


def test_a_branch_on_a_tensor_that_the_host_cannot_read_is_refused(monkeypatch):
    monkeypatch.setattr("fusestep.compiler.settings.host_can_read", lambda _: False)
    with pytest.raises(RuleError, match="tensor on a GPU"):
        branching()[1].step()

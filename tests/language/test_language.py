"""What a rule can say: reductions, totals, windows, state markers and fields."""

import math
from typing import Annotated, Literal

import pytest
import torch
from expressions import Record, disagree, rule_of, ulp
from oracle import bits, follow, parameter
from torch import Tensor

import fusestep
from fusestep import Range, State
from fusestep.language.trace import is_tracing


class Yogi(fusestep.Optimizer):
    lr: float = 1e-2
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-3

    def update(self, p: Tensor, g: Tensor, step: Tensor, m: Tensor, v: Tensor) -> None:
        beta1, beta2 = self.betas
        m.lerp_(g, 1 - beta1)
        v += (1 - beta2) * torch.sign(g * g - v) * g * g
        p -= self.lr * (1 - beta2**step).sqrt() / (1 - beta1**step) * m / (v.sqrt() + self.eps)


def stepped(optimizer):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.randn_like(param) if param.grad is None else param.grad
    optimizer.step()
    return optimizer


def test_a_class_is_an_optimizer(device):
    model = torch.nn.Linear(5, 3).to(device)
    optimizer = Yogi(model.parameters(), lr=3e-3, max_grad_norm=1.0)
    assert isinstance(optimizer, torch.optim.Optimizer)
    follow(optimizer)
    assert list(optimizer.state[model.bias]) == ["step", "m", "v"]
    assert optimizer.state[model.bias]["step"] == 3


def test_helper_methods_and_super(device):
    class Damped(Yogi):
        damping: float = 0.5

        def damped(self, g, last):
            return last.lerp_(g, 1 - self.damping).clone()

        def update(self, p, g, last, **states):
            super().update(p, self.damped(g, last), **states)

    class Wrapped(Damped):
        def update(self, *args, **kwargs):
            super().update(*args, **kwargs)

    follow(Damped([parameter(7, device=device)], damping=0.25))
    follow(Wrapped([parameter(7, device=device)], damping=0.25))


def test_writing_to_g_never_reaches_the_gradient(device):
    def body(self, p, g):
        p -= g.mul_(2).add_(p)
        g.zero_()

    param = parameter(40, device=device)
    param.grad = torch.randn_like(param)
    before, expected = bits(param.grad), param - (param.grad * 2 + param)
    rule_of(body, {})([param]).step()
    assert bits(param.grad) == before
    assert torch.equal(param, expected)


REDUCTIONS = {
    "sum": lambda x, **over: x.sum(**over),
    "mean": lambda x, **over: torch.mean(x, **over),
    "norm": lambda x, **over: x.norm(**over),
    "1-norm": lambda x, **over: torch.norm(x, p=1, **over),
    "inf-norm": lambda x, **over: x.norm(math.inf, **over),
    "vector_norm": lambda x, **over: torch.linalg.vector_norm(x, ord=2, **over),
    "amax": lambda x, **over: x.amax(**over),
    "amin": lambda x, **over: torch.amin(x, **over),
    "var": lambda x, **over: x.var(**over),
    "std": lambda x, **over: torch.std(x, unbiased=False, **over),
    "count": lambda x, **over: (x > 0).sum(**over),
}
ROWS = {"dim": 1, "keepdim": True}
SPANS = {
    "tensor": (State(per="tensor"), lambda reduce, g, window: reduce(g)),
    "row": (State(per="row"), lambda reduce, g, window: reduce(g, **ROWS)),
    "column": (State(per="column"), lambda reduce, g, window: reduce(g, dim=0, keepdim=True)),
    "tensor of rows": (State(per="tensor"), lambda reduce, g, window: reduce(g.amin(**ROWS))),
    "window": (State(per="tensor"), lambda reduce, g, window: reduce(window)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("span", SPANS)
@pytest.mark.sampled(3, interpreted=True)
def test_reductions(span, dtype, device):
    marker, over = SPANS[span]
    records = {Record(f"out{i}", marker): x for i, x in enumerate(REDUCTIONS.values())}

    def body(self, p, g, **states):
        for record, reduce in records.items():
            record.write(states, over(reduce, g, states["window"]))

    markers = {name: x for record in records for name, x in record.states.items()}
    planted = [[], [math.nan], [math.inf], [math.inf, -math.inf], [1e30, 1e30]]
    params = [parameter(3, 37, dtype=dtype, device=device) for _ in planted]
    optimizer = rule_of(body, markers | {"window": State(window=5)})(params)
    for param, values in zip(params, planted, strict=True):
        param.grad = -torch.rand_like(param)  # all negative: padding with zeros would show
        param.grad[1, 37 - len(values) :] = torch.tensor(values)
        optimizer.state[param]["window"] = param.grad[1, -5:].double().clone()
    optimizer.step()
    for param in params:
        g = param.grad.cpu().double()
        for name, (record, reduce) in zip(REDUCTIONS, records.items(), strict=True):
            actual, expected = record.read(optimizer.state[param]), over(reduce, g, g[1, -5:])
            expected = expected.to(actual.dtype)  # a variance may overflow
            allowance = ulp(expected, actual.dtype) + 16 * ulp(expected, torch.float64)
            assert not disagree(actual, expected, allowance).any(), (name, actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_variance_does_not_cancel_beside_a_large_mean(dtype, device):
    def body(self, p, g):
        p.copy_(g.var(1, False, True) + g.std(dim=0, correction=2, keepdim=True) + g.var(False))

    param = parameter(5, 37, dtype=dtype, device=device)
    small = torch.randint(8, param.shape, dtype=torch.float64)
    param.grad = (small + (2**22 if dtype == torch.float32 else 2**32)).to(param)
    rule_of(body, {})([param]).step()
    body(None, expected := torch.empty_like(small), small)
    torch.testing.assert_close(param.detach().cpu(), expected.to(dtype))


def test_a_row_is_all_but_the_first_dimension(device):
    def body(self, p, g, rows):
        rows += g.square().mean(dim=1, keepdim=True)
        p -= (g - g.mean(**ROWS)) / (rows + 1) + rows.numel() / p.numel() + g.max() - torch.min(g)

    params = [parameter(*shape, device=device) for shape in [(), (5,), (3, 40), (2, 3, 4)]]
    follow(rule_of(body, {"rows": State(per="row")})(params), steps=2)


def test_a_reduction_of_a_constant_counts_every_element(device):
    def body(self, p, g):
        p += torch.ones_like(g).sum() + torch.fill(g, 2).sum(**ROWS)

    follow(rule_of(body, {})([parameter(3, 5, device=device)]), steps=1)


def test_total_spans_groups_and_dtypes(device):
    def body(self, p, g, energy, tensors, elements):
        energy += fusestep.total(self.k * g.square().sum())
        tensors.copy_(fusestep.total(1))
        elements.copy_(fusestep.total(p.numel()))
        p.copy_(g / fusestep.total(g.abs().sum() / energy))

    dtypes = [torch.float32, torch.float64, torch.float16, torch.float32]
    *params, idle = (parameter(3 + i, dtype=x, device=device) for i, x in enumerate(dtypes))
    for param in params:
        param.grad = torch.randint_like(param, 1, 5)
    rule = rule_of(body, dict.fromkeys(["energy", "tensors", "elements"], State(per="tensor")))
    groups = [{"params": [params[0], idle]}, {"params": params[1:], "k": 2.0}]
    optimizer = rule(groups, k=0.5, rounding="nearest")
    optimizer.step()
    grads = [param.grad.double() for param in params]
    energy = sum(k * g.square().sum() for k, g in zip([0.5, 2, 2], grads, strict=True))
    for param, g in zip(params, grads, strict=True):
        state = optimizer.state[param]
        assert (state["energy"], state["tensors"], state["elements"]) == (energy, 3, 12)
        expected = g * energy / sum(x.sum() for x in grads)
        torch.testing.assert_close(param.detach(), expected.to(param.dtype))


def test_a_scalar_reaches_a_later_stage_with_all_its_bits(device):
    def body(self, p, g):
        p.copy_(torch.copysign(torch.tensor(self.k), g))

    param = parameter(9, dtype=torch.float64, device=device)
    stepped(rule_of(body, {})([param], k=math.pi))
    assert param.abs().unique().tolist() == [math.pi]


def test_total_is_the_identity_on_real_tensors():
    x = torch.ones(())
    assert fusestep.total(x) is x


def test_windows_shift_and_take_turns(device):
    def body(self, p, g, step, recent, ring):
        recent[1:] = recent[:-1].clone()
        recent[0] = g.norm()
        turn = torch.arange(len(ring)) == step % len(ring)
        ring.copy_(torch.where(turn, g.mean(), ring * self.k))
        p -= g / recent.max() + (ring * recent[:2]).sum() + recent[-1] / recent.numel()

    states = {"step": State(per="tensor"), "recent": State(window=3), "ring": State(window=2)}
    follow(rule_of(body, states)([parameter(9, device=device)]), steps=4)


class Marked(fusestep.Optimizer):
    first: float = 0.5
    width: int = 3
    careful: bool = False

    def update(
        self,
        p,
        g,
        plain,
        number: Annotated[Tensor, State(start=2)],
        field: Annotated[Tensor, State(start="first", nonnegative=True)],
        wide: Annotated[Tensor, State(wide=True)],
        wide_if: Annotated[Tensor, State(wide="careful")],
        row: Annotated[Tensor, State(per="row", start=1)],
        tensor: Annotated[Tensor, State(per="tensor", start="first")],
        shared: Annotated[Tensor, State(per="all")],
        window: Annotated[Tensor, State(window="width", start=-1)],
        shared_window: Annotated[Tensor, State(window=2, per="all")],
        optional: Annotated[Tensor, State(per="row")] | None,
        untouched,
    ):
        for state in (plain, number, field, wide, wide_if, row, tensor, shared, window):
            state += 1
        shared_window += 1
        optional += 1


@pytest.mark.parametrize("careful", [False, True])
def test_markers_give_shape_dtype_and_start(careful, device):
    params = [parameter(4, 5, dtype=torch.bfloat16, device=device) for _ in range(2)]
    optimizer = stepped(Marked(params, first=0.25, careful=careful, rounding="nearest"))
    state = optimizer.state[params[1]]
    narrow, single, double = torch.bfloat16, torch.float32, torch.float64
    assert {name: (x.shape, x.dtype, *x.unique().tolist()) for name, x in state.items()} == {
        "plain": ((4, 5), narrow, 1),
        "number": ((4, 5), narrow, 3),
        "field": ((4, 5), narrow, 1.25),
        "wide": ((4, 5), single, 1),
        "wide_if": ((4, 5), single if careful else narrow, 1),
        "row": ((4, 1), single, 2),
        "tensor": ((), double, 1.25),
        "shared": ((), double, 1),
        "window": ((3,), double, 0),
        "shared_window": ((2,), double, 1),
        "optional": ((4, 1), single, 1),
    }
    assert state["shared"] is optimizer.state[params[0]]["shared"]


def test_a_nonnegative_state_never_rounds_to_zero_in_int8(fast_device):
    def body(self, p, g, signed, nonnegative):
        p.copy_(nonnegative.sign() + 2 * signed.sign())
        signed.copy_(g)
        nonnegative.copy_(g)

    rule = rule_of(body, {"signed": State(), "nonnegative": State(nonnegative=True)})
    param = parameter(4096, device=fast_device)
    param.grad = torch.tensor([1, 1e-20], device=fast_device).repeat(2048)
    stepped(stepped(rule([param], state_dtype=torch.int8, rounding="nearest")))
    assert param[:2].tolist() == [3, 1]


@pytest.fixture
def traced():
    """A rule, and a list that grows whenever it is compiled."""
    traces = []

    class Heavy(fusestep.Optimizer):
        lr: float = 0.1
        momentum: float = 0.0
        mode: Literal["plain", "signed"] = "plain"

        def update(self, p, g, m):
            if is_tracing():
                traces.append(self.mode)
            if self.momentum:
                g = m.mul_(self.momentum).add_(g)
            p -= self.lr * (g.sign() if self.mode == "signed" else g)

    return Heavy, traces


def test_floats_and_shapes_never_compile(traced):
    rule, traces = traced
    optimizer = rule([parameter(3)], momentum=0.5)
    for size, lr in enumerate([0.1, 0.2, 1, 0, torch.tensor(0.3)], 1):
        optimizer.param_groups[0].update(lr=lr, momentum=size / 10)
        optimizer.add_param_group({"params": [parameter(size, 2)]})
        stepped(optimizer)
    assert len(traces) == 1


def test_an_if_compiles_once_for_zero_and_once_for_the_rest(traced):
    rule, traces = traced
    for momentum in (0, 0.5, 0.0, 0.9, torch.tensor(0.0), -0.0):
        param = parameter(3)
        optimizer = rule([param], momentum=momentum)
        follow(optimizer)
        assert ("m" in optimizer.state[param]) == (momentum != 0)
    assert len(traces) == 2
    follow(rule([parameter(3)], mode="signed"))
    assert traces == ["plain", "plain", "signed"]


@pytest.mark.parametrize(
    "test",
    [
        lambda x: x > 0,
        lambda x: x <= 0,
        lambda x: x != 0,
        lambda x: not x,
        lambda x: x == 0.5,
        lambda x: x in (0, 1),
        lambda x: x != None,  # noqa: E711
        lambda x: x * x == 0,
    ],
)
@pytest.mark.parametrize("lr_factor", [1, 2])
def test_a_branch_follows_its_field(test, lr_factor):
    class Branching(fusestep.Optimizer):
        lr: float = 0.1
        knob: Annotated[float, Range(ge=0)] = 0.0

        def update(self, p, g):
            p -= g if test(self.knob) and self.lr > 0 else -g

    for knob in (0, 0.5, 1, 0.25, 0):
        follow(Branching([parameter(3)], knob=knob, lr_factor=lr_factor), steps=1)


def test_fields_live_in_the_groups():
    optimizer = Yogi([parameter(3)])
    with pytest.raises(AttributeError, match=r"param_groups\[i\]\['lr'\]"):
        optimizer.lr  # noqa: B018
    with pytest.raises(AttributeError, match="param_groups"):
        optimizer.lr = 0.1


@pytest.mark.parametrize(
    ("limits", "inside", "outside"),
    [
        (Range(), [-1e308, 1e308], [math.nan, math.inf, -math.inf]),
        (Range(ge=0, lt=1), [0, 0.999], [-1e-300, 1]),
        (Range(gt=0, le=1), [5e-324, 1], [0, 1.001]),
        (Range(ge=0, gt=1), [1.5], [0.5, 1]),
        (Range(ge=-math.inf, le=math.inf), [0], [math.inf, -math.inf]),
    ],
)
def test_ranges(limits, inside, outside):
    class Ranged(Yogi):
        knob: Annotated[float, limits] = inside[0]

    for value in inside:
        assert Ranged([parameter(1)], knob=value).defaults["knob"] == value
    for value in outside:
        with pytest.raises(ValueError, match="Ranged: knob must be a finite number"):
            Ranged([parameter(1)], knob=value)


def test_odd_names_are_harmless(device):
    names = ["größe", "μ", "define", "i64", "ptr", "tl", "table", "v0", "match", "None_", "k", "_"]

    def body(self, p, g, **states):
        for i, name in enumerate(names):
            p -= states[name].add_(g * i) / 100

    for title in ['it\'s "quoted"\n@work; %0 {x}', "lambda", "優化器"]:
        rule = type(title, (rule_of(body, dict.fromkeys(names, State())),), {})
        optimizer = rule([parameter(5, device=device)])
        follow(optimizer, steps=1)
        assert title in optimizer.explain()

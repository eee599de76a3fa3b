"""`if` on the count and on sizes."""

import copy
import math
from unittest import mock

import pytest
import torch
from expressions import rule_of
from oracle import Oracle, follow, parameter, snapshot

import fusestep
from fusestep import RuleError, State
from fusestep.compiler import cache, settings

STATES = {"step": State(per="tensor"), "m": State(), "late": State(), "first": State(weights=True)}


def periodic(self, p, g, step, m, late, first):
    if step == 1 or (step - 1) % 3 == 0:
        m.copy_(g / g.norm())
    elif 5 < step <= 7:
        late += g * first
        p += late
    p -= m * self.k


Periodic = rule_of(periodic, STATES)


@pytest.mark.slow_interpreted
def test_each_tensor_follows_its_own_count(device):
    params = [parameter(*shape, device=device) for shape in [(3,), (2, 2), (3,)]]
    oracle = Oracle(optimizer := Periodic(params))
    for step in range(10):
        for i, param in enumerate(params):
            param.grad = None if i and step % (i + 1) == 0 else torch.randn_like(param)
        oracle.step()
        optimizer.step()
    oracle.check()


def test_a_skipped_step_shifts_nothing(device):
    def gradient(param):
        return torch.randn_like(param) * next(scales)

    scales = iter([math.nan, 1, 1, math.inf, 1, 1])
    optimizer = Periodic([parameter(3, device=device)], skip_nonfinite=True)
    follow(optimizer, steps=6, gradient=gradient)
    assert optimizer.skipped_steps == 2


def test_a_checkpoint_has_the_states_of_every_branch_from_the_start():
    optimizer = Periodic([parameter(3)])
    assert optimizer.state_dict()["state"][0].keys() == STATES.keys()
    far = rule_of(
        lambda self, p, g, step, m, **_: p.sub_(
            m.add_(g) if step > 5e6 and step % 7000 == 3 else g
        ),
        STATES,
    )
    assert [x.name for x in far([parameter(3)]).state_spec()] == ["step", "m"]


def test_nothing_compiles_after_the_first_step_and_a_count_may_be_set():
    optimizer = Periodic([param := parameter(3)])
    oracle = follow(optimizer, steps=1)
    with mock.patch.object(cache, "_traced", side_effect=AssertionError):
        for count in (1, 5, 3, 0, 6, 10**9):
            optimizer.state[param]["step"].fill_(count)
            oracle.states[param]["step"].fill_(count)
            oracle.states[param]["first"].copy_(
                param.detach()[:, None] if not count else oracle.states[param]["first"]
            )
            oracle.step()
            optimizer.step()
    oracle.check()


def test_a_device_is_read_only_where_a_step_may_have_been_skipped():
    def reads(**options):
        optimizer = Periodic([parameter(3), parameter(2)], **options)
        with mock.patch.object(settings, "host_can_read", return_value=False):
            oracle = follow(optimizer, steps=1)
            with mock.patch.object(torch, "stack", wraps=torch.stack) as stack:
                for _ in range(7):
                    oracle.step()
                    optimizer.step()
        oracle.check()
        return stack.call_count

    assert reads() == 0
    assert reads(skip_nonfinite=True) >= 7


def test_inside_backward():
    model = torch.nn.Linear(3, 2)
    twin = copy.deepcopy(model)
    optimizer, reference = Periodic(model.parameters()), Periodic(twin.parameters())
    for batch in torch.randn(8, 4, 3):
        with optimizer.step_in_backward():
            model(batch).square().sum().backward()
        twin(batch).square().sum().backward()
        reference.step()
        reference.zero_grad()
    assert snapshot(optimizer) == snapshot(reference)


def test_sizes():
    def body(self, p, g, m, **_):
        if p.ndim == 2 and min(p.shape) > 2 and p.numel() % 2 == 0:
            g = m.add_(g) * max(1, p.shape[0] / p.shape[1]) * math.sqrt(len(p))
        for _ in range(p.shape[0] // 3):
            g = g * 0.5
        p -= g

    params = [parameter(*shape) for shape in [(4,), (2, 8), (3, 3), (6, 3), (3, 4)]]
    follow(optimizer := rule_of(body, STATES)(params))
    assert [bool(optimizer.state.get(x)) for x in params] == [False, False, False, True, True]


def test_explain_shows_each_branch():
    text = Periodic([parameter(3)]).explain(code=False)
    assert [x for x in range(1, 12) if f"At step {x}," in text] == [1, 2, 4, 6, 8]
    assert text.count("schedule:") == 5


def endless(self, p, g, step, **_):
    count = 0
    while step > count:
        count += 1
    p -= g * count


def late_mistake(self, p, g, step, **_):
    p -= torch.erf(g) if step % 1000 == 0 else g


def shared(self, p, g, step, total, **_):
    if step == 1:
        total += 1
    p -= total


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (endless, "too many branches"),
        (late_mistake, "erf"),
        (shared, "a count of its own"),
        (lambda self, p, g, step, **_: p.sub_(g if step > self.k else 0), "against integers"),
    ],
)
def test_refusals_come_at_the_first_step(body, message):
    param = parameter(3)
    param.grad = torch.ones(3)
    with pytest.raises(RuleError, match=message):
        rule_of(body, STATES | {"total": State(per="all")})([param]).step()


def test_a_total_in_a_late_branch_is_refused_before_backward():
    def body(self, p, g, step, **_):
        p -= g / fusestep.total(g.norm()) if step > 3 else g

    optimizer = rule_of(body, STATES)([parameter(3), parameter(2)])
    with pytest.raises(ValueError, match="inside backward"), optimizer.step_in_backward():
        pass
    follow(optimizer, steps=5)


@pytest.mark.gpu
def test_it_cannot_be_captured():
    optimizer = Periodic([parameter(3, device="cuda")])
    follow(optimizer)
    with (
        pytest.raises(ValueError, match="branches on its step"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


def test_tensors_cannot_write_different_values_to_a_state_that_they_share():
    def by_count(self, p, g, step, shared):
        p -= shared.add_(1 if step == 1 else 100)

    def by_size(self, p, g, step, shared):
        p -= shared.add_(1 if len(p) > 2 else 100)

    for body, per in ((by_count, "group"), (by_size, "group"), (by_size, "all")):
        params = [torch.zeros(3), torch.zeros(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        rule = rule_of(body, {"step": State(per="tensor"), "shared": State(per=per)})
        with pytest.raises(RuleError, match="share cannot follow a branch"):
            rule(params).step()
        assert not any(param.any() for param in params)

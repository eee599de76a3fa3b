"""eval() and train(): a rule's own methods, and the average that ema_decay keeps."""

import copy
from typing import Annotated

import pytest
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, train
from oracle import RULES, bits, parameter, snapshot
from torch.testing import assert_close

import fusestep
from fusestep import State

FORMATS = [
    (torch.float32, {"state_dtype": torch.int8}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"state_dtype": torch.float32, "rounding": "nearest"}),
    (torch.bfloat16, {"master_bits": 24}),
    (torch.bfloat16, {"master_bits": 32}),
    (torch.float16, {}),
    (torch.float16, {"master_bits": 24}),
    (torch.complex64, {}),
]


class Lookahead(fusestep.Optimizer):
    lr: float = 0.5

    def update(self, p, g, slow: Annotated[torch.Tensor, State(weights=True)], unused):
        slow.lerp_(p.sub_(self.lr * g), 0.5)

    def to_eval(self, p, slow):
        p.add_(slow - slow.mean())

    def to_train(self, p, slow):
        p.sub_(slow - slow.mean())


def test_a_rules_methods_run_once_for_each_change_of_mode(device):
    param, idle = parameter(6, 5, device=device), parameter(3, device=device)
    optimizer, param.grad = Lookahead([param, idle]), torch.randn_like(param)
    optimizer.train()
    optimizer.step()
    trained, untouched, slow = param.detach().clone(), bits(idle), optimizer.state[param]["slow"]
    for _ in range(2):
        optimizer.eval()
        assert_close(param, trained + slow - slow.mean())
    assert optimizer.param_groups[0]["train_mode"] is False
    before = snapshot(optimizer)
    for step in (optimizer.step, optimizer.step_in_backward().__enter__):
        with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
            step()
    assert snapshot(optimizer) == before
    optimizer.train()
    assert_close(param, trained)
    assert (bits(idle), optimizer.state[param]["step"]) == (untouched, 1)


def test_without_methods_or_an_average_there_is_no_mode():
    optimizer = train(fusestep.AdamW(parameters()), [0])
    before = snapshot(optimizer)
    optimizer.eval()
    assert (snapshot(optimizer), "train_mode" in optimizer.param_groups[0]) == (before, False)
    train(optimizer, [1])


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (lambda self, p, fast: None, "'fast' is none"),
        (lambda self, p, unused: p.add_(unused), "a state that update"),
        (lambda self, p: p.add_(fusestep.total(p.sum())), "cannot use a total"),
        (lambda self, p: p * 2, "in place"),
    ],
)
def test_a_faulty_method_changes_nothing(method, cause):
    optimizer = train(type("Faulty", (Lookahead,), {"to_eval": method})(parameters()), [0])
    before = snapshot(optimizer)
    with pytest.raises(fusestep.RuleError, match=cause):
        optimizer.eval()
    assert (snapshot(optimizer), optimizer.param_groups[0]["train_mode"]) == (before, True)


@pytest.mark.parametrize("name", [x for x in RULES if "Free" not in x])
@pytest.mark.sampled(3)
def test_the_average_follows_any_rule_in_the_same_passes(name):
    shapes = [(3, 5), (7,)]
    plain = RULES[name](parameters(torch.float64, shapes))
    optimizer = RULES[name](parameters(torch.float64, shapes), ema_decay=0.75)
    average = [x.detach() for x in copies(plain)]
    for step in range(3):
        train(optimizer, [step])
        for mean, param in zip(average, params_of(train(plain, [step])), strict=True):
            mean.lerp_(param.detach(), 0.25)
    assert_close(params_of(optimizer), params_of(plain), rtol=0, atol=0)
    assert len({x.explain(code=False).count(": pass") for x in (plain, optimizer)}) == 1
    optimizer.eval()
    assert_close(params_of(optimizer), average, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_the_swap_is_exact_and_either_mode_resumes(dtype, options, fast_device):
    def build(params, **more):
        return fusestep.AdamW(params, lr=0.05, **options, **more)

    shapes = [(64, 64), (7,)]
    plain = train(build(parameters(dtype, shapes, fast_device)), range(4))
    optimizer = train(build(parameters(dtype, shapes, fast_device), ema_decay=0.9), range(4))
    assert_close(optimizer.master_weights(), plain.master_weights(), rtol=0, atol=0)
    trained, unbroken = optimizer.master_weights(), copy.deepcopy(optimizer)
    optimizer.eval()
    average = optimizer.master_weights()
    successor = build(copies(optimizer))
    successor.load_state_dict(through_file(optimizer.state_dict()))
    for each in (optimizer, successor):
        each.train()
        assert_close(each.master_weights(), trained, rtol=0, atol=0)
        expected = [entry["param:average"] for entry in each.state_dict()["state"].values()]
        assert_close(average, expected, rtol=0, atol=0, check_dtype=False)
    assert len({str(snapshot(train(x, [4]))) for x in (optimizer, successor, unbroken)}) == 1


def test_a_slow_average_of_narrow_weights_still_moves(fast_device):
    param = torch.zeros(20_000, dtype=torch.bfloat16, device=fast_device)
    param.grad = torch.zeros_like(param)
    optimizer = fusestep.SGD([param.add_(1)], ema_decay=0.999, rounding="nearest")
    for _ in range(500):
        optimizer.step()
        param.fill_(2)
    optimizer.eval()
    assert param.float().mean().item() == pytest.approx(2 - 0.999**500, abs=2e-3)


def test_an_average_that_begins_on_resuming_starts_from_the_weights():
    source = train(fusestep.AdamW(parameters()), range(3))
    optimizer = fusestep.AdamW(copies(source), ema_decay=0.5)
    optimizer.load_state_dict(source.state_dict())
    expected = [
        (a + b) / 2 for a, b in zip(copies(source), params_of(train(source, [3])), strict=True)
    ]
    train(optimizer, [3]).eval()
    assert_close(params_of(optimizer), expected)


def test_combined_switches_the_parts_that_have_a_mode():
    first, second, third = params = parameters()
    parts = Lookahead([first]), fusestep.SGD([second], 0.5, ema_decay=0.5), fusestep.SGD([third])
    optimizer = train(fusestep.Combined(*parts), [0])
    before = list(map(bits, params))
    optimizer.eval()
    assert [bits(x) != old for x, old in zip(params, before, strict=True)] == [True, True, False]


def test_what_an_average_cannot_go_with():
    with pytest.raises(ValueError, match="already gives an average"):
        Lookahead(parameters(), ema_decay=0.9)
    with pytest.raises(ValueError, match="pass lazy=False"):
        train(fusestep.Adam(parameters(shapes=[(4, 3)]), ema_decay=0.9), [0], sparse=True)
    train(fusestep.Adam(parameters(shapes=[(4, 3)]), ema_decay=0.9, lazy=False), [0], sparse=True)


def test_a_checkpoint_without_a_mode_ends_eval_mode():
    optimizer = train(fusestep.AdamW(parameters(), ema_decay=0.5), [0])
    optimizer.eval()
    optimizer.load_state_dict(train(torch.optim.AdamW(parameters()), [0]).state_dict())
    train(optimizer, [1])


def test_ema_decay_cannot_be_turned_off_in_eval_mode():
    optimizer = train(fusestep.SGD(parameters(), ema_decay=0.9), range(2))
    optimizer.eval()
    optimizer.param_groups[0]["ema_decay"] = None
    with pytest.raises(ValueError, match="group 0 lost its ema_decay in eval mode"):
        optimizer.train()


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"ema_decay": 0.9}), ("SGDScheduleFree", {})]
)
def test_the_mode_follows_parameters_into_other_groups(name, options):
    named = list(zip("abc", parameters(), strict=True))
    optimizer = train(RULES[name](named, lr=0.1, **options), range(3))
    training_weights = copies(optimizer)
    optimizer.eval()
    regrouped = RULES[name]([{"params": [x]} for x in named], lr=0.1, **options)
    assert regrouped.load_state_dict(optimizer.state_dict(), strict=False) == {}
    regrouped.train()
    assert_close(params_of(regrouped), training_weights)

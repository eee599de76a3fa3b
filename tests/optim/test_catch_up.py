"""`lazy="catch_up"`, beside a run that has the same gradients as dense ones."""

import math

import pytest
import torch
from checkpoints.runs import through_file
from oracle import DENSE_ONLY, RULES, bits, snapshot
from torch.testing import assert_close

import fusestep

F64 = torch.float64


def naming(ids, like):
    ids = torch.as_tensor(ids, dtype=torch.long)
    values = torch.randn(len(ids), *like.shape[1:], dtype=like.dtype)
    return torch.sparse_coo_tensor(ids[None], values, like.shape, check_invariants=True).to(
        like.device
    )


class Runs:
    def __init__(self, rule=fusestep.Adagrad, shape=(12, 5), dtype=F64, device="cpu", **options):
        self.lazy = torch.randn(shape, dtype=dtype).to(device)
        self.dense, self.rule = self.lazy.clone(), rule
        self.options = {"lr": 0.1, "decoupled_decay": 0.5} | options
        self.optimizer = rule([self.lazy], lazy="catch_up", **self.options)
        self.reference = rule([self.dense], lazy=False, **self.options)

    def step(self, ids=None, **values):
        ids = torch.randint(len(self.lazy) - 1, (3,)) if ids is None else ids
        self.lazy.grad = self.dense.grad = naming(ids, self.lazy)
        for optimizer in (self.optimizer, self.reference):
            optimizer.param_groups[0].update(values)
            optimizer.step()

    def check(self, tolerance=1e-13):
        self.optimizer.catch_up()
        assert_close(self.lazy, self.dense, rtol=tolerance, atol=tolerance)


@pytest.mark.slow_interpreted
def test_a_row_catches_up_when_it_is_named_and_not_before(device):
    runs = Runs(dtype=torch.float32, device=device)
    start = runs.lazy.clone()
    for ids, lr in (([0, 1], 0.1), ([0], 0.3), ([0, 2, 2], 0.2)):
        runs.step(ids, lr=lr)
    assert bits(runs.lazy[3:]) == bits(start[3:])
    assert_close(runs.lazy[[0, 2]], runs.dense[[0, 2]])
    assert_close(runs.lazy[1] * 0.85 * 0.9, runs.dense[1])
    runs.check(1e-6)
    before = snapshot(runs.optimizer)
    runs.optimizer.catch_up()
    assert snapshot(runs.optimizer) == before


RATES = {
    "pauses": [0.0, 0.1, 0.0, 0.0, 0.3, 0.0],
    "overshoots": [0.1, -0.1, -0.2, 0.1, 0.2, -0.01],
    "wipes out": [0.1, 2.0, 0.1, 2.0, 2.0, 0.3, 0.1],
    "flips": [4.0, 4.0, 4.0, 0.1, 3.0, 5.0, 0.0, 2.5],
}


@pytest.mark.parametrize("rates", RATES)
def test_any_schedule(rates):
    runs = Runs()
    for lr in RATES[rates] * 2:
        runs.step(lr=lr)
    runs.check(1e-11)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": fusestep.RowwiseAdagrad, "lr_factor": 3, "max_grad_norm": 0.5},
        {"rule": fusestep.SGD, "sum_duplicates": False},
        {"decay_with_lr": False, "lr": torch.tensor(0.1)},
        {"rule": fusestep.BoundedAdagrad, "shape": (12,)},
        {"shape": (12, 2, 3), "dtype": torch.complex128},
    ],
)
@pytest.mark.sampled(3)
def test_beside_other_options(options):
    runs = Runs(**options)
    for decay in (0.5, 0.0, 0.0, 0.2, 0.1, 0.0, 0.3):
        runs.step([*torch.randint(11, (2,))] * 2, decoupled_decay=decay)
    runs.check()


def test_bounds_hold_for_idle_rows():
    runs = Runs(param_bounds=(0.5, 2))
    for weights in (runs.lazy, runs.dense):
        weights.clamp_(0.5, 2)
    for _ in range(12):
        runs.step()
    runs.check()


def test_steps_that_are_skipped_dense_or_masked():
    runs, mask = Runs(skip_nonfinite=True), torch.arange(12) < 4
    runs.step()
    for grad, rows in ((math.nan, None), (1.0, mask), (2.0, None), (3.0, ~mask)):
        runs.lazy.grad = torch.full_like(runs.lazy, grad)
        runs.dense.grad = runs.lazy.grad if rows is None else runs.lazy.grad * rows[:, None]
        runs.optimizer.step(rows=rows)
        runs.reference.step()
    runs.check()


def test_a_resume_is_exact_with_decay_still_owed():
    runs = Runs(dtype=torch.float32)
    for _ in range(4):
        runs.step()
    weights = runs.lazy.clone()
    resumed = fusestep.Adagrad([weights])
    resumed.load_state_dict(through_file(runs.optimizer.state_dict()))
    runs.step()
    weights.grad = runs.lazy.grad
    resumed.step()
    resumed.catch_up()
    runs.check(1e-6)
    assert snapshot(resumed) == snapshot(runs.optimizer)


def test_a_checkpoint_with_a_part_of_its_state_is_refused():
    runs = Runs()
    runs.step()
    saved = runs.optimizer.state_dict()
    del saved["state"][0]["param:row_log_decay"]
    with pytest.raises(ValueError, match="missed decay needs all of"):
        runs.optimizer.load_state_dict(saved)


def test_it_is_switched_on_and_off_within_a_run():
    runs = Runs()
    for lazy in (False, "catch_up", "catch_up", False, "catch_up"):
        runs.optimizer.param_groups[0]["lazy"] = lazy
        runs.optimizer.load_state_dict(through_file(runs.optimizer.state_dict()))
        runs.step()
    runs.optimizer.param_groups[0]["lazy"] = True
    runs.check()


def test_new_rows_have_missed_nothing():
    runs, new = Runs(), torch.ones(2, 5, dtype=F64)
    for _ in range(3):
        runs.step()
    runs.optimizer.select_rows(runs.lazy, [11, 3, 3, 0], new)
    runs.reference.select_rows(runs.dense, [11, 3, 3, 0], new)
    runs.step([1, 4])
    runs.check()


@pytest.mark.parametrize("options", [{}, {"master_bits": 24}])
def test_narrow_weights_decay_by_less_than_their_spacing(options):
    weights = torch.ones(64, 256, dtype=torch.bfloat16)
    optimizer = fusestep.SGD([weights], lr=1e-3, decoupled_decay=0.1, lazy="catch_up", **options)
    for _ in range(100):
        weights.grad = naming([], weights)
        optimizer.step()
        optimizer.catch_up()
    assert optimizer.master_weights()[0].mean() == pytest.approx((1 - 1e-4) ** 100, abs=3e-4)


def test_small_decays_count_after_a_long_run():
    runs = Runs(fusestep.SGD)
    runs.step()
    runs.optimizer.catch_up()
    for name in ("param:log_decay", "param:row_log_decay"):
        runs.optimizer.state[runs.lazy][name].fill_(-1e4)  # where the spacing is 2e-12
    for _ in range(200):
        runs.step([0], lr=1e-12)
    runs.check(1e-11)


@pytest.mark.slow
def test_a_row_that_has_missed_two_million_steps():
    """Dense steps take less time, so the row is put back as it would have stayed."""
    weights = torch.ones(2, 3, dtype=F64)
    optimizer = fusestep.SGD([weights], decoupled_decay=0.5, lazy="catch_up")
    rates = [1e-4 * (1.5 + math.cos(step / 1e4)) for step in range(2_000_000)]
    weights.grad = torch.zeros_like(weights)
    for lr in rates:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    weights[1], optimizer.state[weights]["param:row_log_decay"][1] = 1, 0
    optimizer.catch_up()
    exact = math.exp(math.fsum(math.log1p(-0.5 * lr) for lr in rates))
    assert weights[1].tolist() == pytest.approx([exact] * 3, rel=1e-13, abs=0)
    assert_close(weights[1], weights[0], rtol=1e-11, atol=0)


@pytest.mark.parametrize("name", [x for x in RULES if x not in DENSE_ONLY])
@pytest.mark.sampled(20)
def test_every_lazy_rule_keeps_its_moments_lazy(name):
    rule, weights = RULES[name], torch.randn(6, 4, dtype=F64)
    options = {"decoupled_decay": 0.1, "decay_with_lr": False}
    options |= {"weight_decay": 0} if "weight_decay" in rule._fields else {}
    by_hand = weights.clone()
    try:
        reference = rule([by_hand], lazy=True, **options)
    except ValueError:
        with pytest.raises(ValueError, match="lazy="):
            rule([weights], lazy="catch_up", **options)
        return
    optimizer = rule([weights], lazy="catch_up", **options)
    for ids in ([0, 1], [2], [0, 2], [1]):
        weights.grad = by_hand.grad = naming(ids, weights)
        optimizer.step()
        reference.step()
        by_hand[[x for x in range(6) if x not in ids]] *= 0.9
    optimizer.catch_up()
    assert_close(weights, by_hand, rtol=1e-10, atol=1e-12)


def test_a_rules_own_decay_is_refused_also_later():
    weights = torch.ones(3, 2)
    with pytest.raises(ValueError, match="weight_decay=0, and decoupled_decay"):
        fusestep.AdamW([weights], lazy="catch_up")
    with pytest.raises(ValueError, match="lazy must be one of True, False, 'catch_up' or None"):
        fusestep.Adagrad([weights], lazy="catchup")
    optimizer, weights.grad = fusestep.Adagrad([weights], lazy="catch_up"), naming([1], weights)
    optimizer.catch_up()
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"], before = 0.1, snapshot(optimizer)
    with pytest.raises(ValueError, match="cannot go with weight_decay"):
        optimizer.step()
    assert snapshot(optimizer) == before

"""Random numbers in a rule."""

import math

import pytest
import torch
from expressions import rule_of
from oracle import follow, parameter, snapshot

from fusestep import RuleError, State


def noisy(self, p, g, left):
    left += torch.randn_like(left)
    p += left @ torch.rand_like(g) * 0.1 + torch.randn_like(p) + torch.rand_like(g.sum())


Noisy = rule_of(noisy, {"left": State(shape=("rows", "rows"))})


def drawn(draw, steps=2, size=200_000, **options):
    """For each step, parameter and draw."""

    def body(self, p, g, first, second):
        first.copy_(draw(p))
        second.copy_(draw(p))

    params = [torch.zeros(size), torch.zeros(size)]
    optimizer, found = rule_of(body, {"first": State(), "second": State()})(params, **options), []
    for _ in range(steps):
        for param in params:
            param.grad = torch.zeros(size)
        optimizer.step()
        found += [optimizer.state[x][key].double() for x in params for key in ("first", "second")]
    return torch.stack(found)


@pytest.mark.parametrize(
    ("draw", "cdf"), [(torch.rand_like, lambda x: x), (torch.randn_like, torch.special.ndtr)]
)
def test_draws_have_their_distribution_and_are_independent(draw, cdf):
    samples = torch.cat([drawn(draw), drawn(draw, 1, seed=1), drawn(draw, 1, seed=2**32)])
    limit = 1 / math.sqrt(size := samples.shape[1])
    assert (cdf(samples).sort().values - torch.arange(size) / size).abs().max() < 2.2 * limit
    shifted = torch.cat([samples, *(samples[:1].roll(lag) for lag in (1, 2, 32, 1024))])
    for values in (shifted, shifted.square()):
        assert (values.corrcoef() - torch.eye(len(values))).abs().max() < 4.5 * limit


def test_every_back_end_and_order_of_memory_draws_alike(device):
    params = [parameter(4, 37, device=device), torch.randn(5, 3, device=device).T.requires_grad_()]
    before = torch.get_rng_state()
    follow(Noisy(params, seed=-7), steps=2, gradient=torch.ones_like)
    assert torch.get_rng_state().equal(before)


def test_a_resume_is_exact():
    param = parameter(3, 5)
    follow(optimizer := Noisy([param]), steps=2)
    twin = param.detach().clone()
    twin.grad, resumed = param.grad, Noisy([twin])
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step()
    resumed.step()
    assert snapshot(resumed) == snapshot(optimizer)


def test_the_rows_of_a_lazy_table_draw_as_in_a_dense_one(device):
    rule = rule_of(lambda self, p, g: p.add_(torch.randn_like(p)), {})
    dense, sparse = torch.zeros(2, 6, 5, device=device)
    dense.grad = torch.zeros_like(dense).index_fill(0, torch.tensor([1, 4], device=device), 1)
    sparse.grad = dense.grad.to_sparse(1)
    rule([dense]).step()
    rule([sparse]).step()
    assert sparse.equal(dense * dense.grad)


@pytest.mark.parametrize(
    "draw",
    [lambda g: torch.randn_like(g.sum(1, True)), lambda g: g.normal_(), lambda g: torch.rand(3)],
)
def test_other_draws_are_refused(draw):
    param = parameter(3, 3)
    param.grad = torch.ones(3, 3)
    with pytest.raises(RuleError, match="random numbers"):
        rule_of(lambda self, p, g: p.add_(draw(g)), {})([param]).step()

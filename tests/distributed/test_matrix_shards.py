"""Rows, columns and matrices that are cut across ranks, against one process."""

import copy
from typing import Annotated

import pytest
import torch
from ranks import on_ranks
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from twins import (
    TIGHT,
    assert_same_params,
    assert_same_state,
    fsdp,
    give_gradients,
    interpreted,
    line,
    mlp,
    square,
    train,
    twin_params,
)

import fusestep
from fusestep import State
from fusestep.rules.factored import CAME, Adafactor, AdafactorHF

FACTORED = [(Adafactor, {}), (AdafactorHF, {"beta1": 0.9}), (CAME, {"lr": 1e-3})]


class Flattened(fusestep.Optimizer):
    def update(
        self,
        p,
        g,
        rows: Annotated[Tensor, State(per="row")],
        columns: Annotated[Tensor, State(per="column")],
        first: Annotated[Tensor, State(weights=True)],
    ):
        rows += g.amax(dim=1, keepdim=True)
        columns += g.amax(dim=0, keepdim=True) + g.var(dim=0, correction=0, keepdim=True)
        p -= (first * rows * columns + rows.mean() + columns.norm()) / p.shape[0] / 100


def compare(rule, options, mesh, layouts):
    params, wholes = twin_params(mesh, layouts, torch.float64)
    optimizer, reference = rule(params, **options), rule(wholes, **options)
    for _ in range(2):
        give_gradients(params, wholes)
        optimizer.step()
        reference.step()
    assert_same_params(params, wholes, **TIGHT)
    assert_same_state(optimizer, reference, **TIGHT)


@pytest.mark.parametrize(("rule", "options"), FACTORED)
@on_ranks(3)
def test_three_uneven_ranks_of_fsdp2(rule, options):
    convolution = [nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 4, 3), nn.Flatten()]
    first, *others = mlp()
    twin = nn.Sequential(first, *convolution, *others).double()
    model = copy.deepcopy(twin)
    share = fsdp(model)
    optimizer, reference = (
        rule(x.parameters(), max_grad_norm=0.1, **options) for x in (model, twin)
    )
    train(model, optimizer, range(4), share)
    train(twin, reference, range(4))
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_state(optimizer, reference, **TIGHT)


@pytest.mark.parametrize(
    "backend", ["cpu", "eager", pytest.param("gpu", marks=[interpreted, pytest.mark.slow])]
)
@pytest.mark.parametrize(("rule", "options"), [FACTORED[1], (Flattened, {})])
@pytest.mark.sampled(2)
@on_ranks(3)
def test_shards_of_every_dimension(rule, options, backend):
    layouts = [((2, 4, 5), [Shard(dim)]) for dim in range(3)]
    layouts += [((2, 2), [Shard(1)]), ((2,), [Shard(0)])] * (backend != "gpu")
    layouts += [((4, 1, 1), [Shard(dim)]) for dim in (0, 2) if backend != "gpu"]
    with fusestep.backend(backend):
        compare(rule, options, line(), layouts)


@pytest.mark.parametrize(("rule", "options"), [FACTORED[0], FACTORED[2], (Flattened, {})])
@pytest.mark.sampled(3)
@on_ranks(4)
def test_two_dimensions_of_shards(rule, options):
    pairs = [(Shard(1), Shard(2)), (Shard(0), Shard(1)), (Replicate(), Shard(2)), (Shard(1),) * 2]
    compare(rule, options, square(), [((3, 5, 3), list(pair)) for pair in pairs])

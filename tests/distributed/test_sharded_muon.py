"""Each sharded matrix is orthogonalised once, whole, by one rank."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_on_ranks
from test_resharding import advance, build, load, save
from torch.distributed.tensor import Replicate, Shard
from twins import (
    EXACT,
    TIGHT,
    WRAPPERS,
    assert_same_params,
    assert_same_state,
    collectives,
    give_gradients,
    line,
    mlp,
    square,
    train,
    twin_params,
)

from fusestep.backends import stacks
from fusestep.recipes.muon_adamw import MuonAdamW
from fusestep.rules.muon import Muon, NorMuon


def step_both(rule, params, wholes, **options):
    optimizers = [rule(x, lr=0.1, **options) for x in (params, wholes)]
    for _ in range(2):
        give_gradients(params, wholes)
        for optimizer in optimizers:
            optimizer.step()
    return optimizers


UNEVEN = [
    *(((7, 5), [Shard(dim)]) for dim in (0, 0, 1)),
    ((2, 9), [Shard(0)]),  # an empty shard
    ((0, 4), [Shard(0)]),
    *(((4, 5, 2), [Shard(dim)]) for dim in (0, 1, 2)),
    ((6, 6), [Replicate()]),
    ((3, 8), None),
]


@pytest.mark.parametrize("view", ["flatten", "stack"])
@on_ranks(3)
def test_three_uneven_ranks_equal_one_process(view):
    params, wholes = twin_params(line(), UNEVEN)
    assert_same_state(*step_both(Muon, params, wholes, matrices=view), **EXACT)
    assert_same_params(params, wholes, **EXACT)

    params, wholes = twin_params(line(), UNEVEN, torch.float64)
    with mock.patch.object(stacks, "budget_on", return_value=1):
        optimizers = step_both(NorMuon, params, wholes, matrices=view, max_grad_norm=1.0)
    assert_same_state(*optimizers, **TIGHT)
    assert_same_params(params, wholes, **TIGHT)


@on_ranks(3)
def test_a_batch_takes_one_exchange_each_way_and_ranks_share_its_work():
    for count in (3, 12):
        params, wholes = twin_params(line(), [((7, 5), [Shard(0)])] * count)
        optimizer, _ = step_both(Muon, params, wholes)
        with collectives() as sent, mock.patch.object(stacks, "_apply") as apply:
            optimizer.step()
        assert sent == [16, 0, 16, 0]  # ranks agree before the first write, and after the function
        (call,) = apply.call_args_list
        assert {x.shape for x in call.args[2].values()} == {(count // 3, 7, 5)}


@on_ranks(3)
def test_whole_experts_need_no_exchange():
    params, wholes = twin_params(line(), [((5, 4, 3), [Shard(0)])])
    optimizer, _ = step_both(Muon, params, wholes, matrices="stack")
    with collectives() as sent:
        optimizer.step()
    assert sent == []


@on_ranks(3)
def test_a_rank_without_gradients_joins_a_process_group():
    params, wholes = twin_params(line(), [((4, 3), None)] * 2, torch.float64)
    give_gradients(params, wholes)
    rank, options = dist.get_rank(), {"max_grad_norm": 0.1, "matrices": "stack"}
    optimizer = NorMuon(params, process_group=dist.group.WORLD, **options)
    for index, param in enumerate(params):
        param.grad = param.grad if index == rank else None
    optimizer.step()
    NorMuon(wholes, **options).step()
    assert_same_params(params[rank : rank + 1], wholes[rank : rank + 1], **TIGHT)


@on_ranks(4)
def test_two_mesh_dimensions():
    dims = [(0, 0), (0, 1), (1, 0), (2, 0), (1, 2)]
    layouts = [((5, 3, 7), list(map(Shard, pair))) for pair in dims] * 2
    for view in ("flatten", "stack"):
        params, wholes = twin_params(square(), layouts)
        step_both(Muon, params, wholes, matrices=view)
        assert_same_params(params, wholes, **EXACT)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks(4)
def test_fsdp2_and_tensor_parallelism(wrapper):
    model = mlp()
    twin = copy.deepcopy(model)
    share = WRAPPERS[wrapper](model)
    ours, reference = (MuonAdamW(x, lr=0.1, max_grad_norm=0.1) for x in (model, twin))
    assert ours.choices == reference.choices
    assert ours.choices["2.weight"].rule == "Muon"
    train(model, ours, range(2), share)
    train(twin, reference, range(2))
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)


SHAPES = [(25, 200), (1, 3), (4, 2), (2, 2)]


def resumed(path, options):
    """From the checkpoint if there is one, with the shards cut another way."""
    model = build(
        torch.float32, SHAPES, dim=int(dist.is_initialized() and dist.get_world_size() == 4)
    )
    optimizer = NorMuon(model.parameters(), lr=0.1, **options)
    if path.exists():
        load(model, optimizer, path)
    return model, optimizer


def begin(path, options):
    model, optimizer = resumed(path, options)
    advance(model, optimizer, [1, 2])
    save(model, optimizer, path)


def finish(path, options):
    model, optimizer = resumed(path, options)
    twin = build(torch.float32, SHAPES, sharded=False)
    advance(model, optimizer, [3])
    advance(twin, NorMuon(twin.parameters(), lr=0.1, **options), [1, 2, 3])
    assert_same_params(model, twin)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_distributed_checkpoints_reshard(tmp_path):
    options = {"ns_dtype": torch.float64, "ns_coefficients": [(2, -1.5, 0.5)] * 5}
    arguments = {"path": tmp_path / "checkpoint", "options": options}
    run_on_ranks(3, begin, **arguments)
    run_on_ranks(4, finish, **arguments)
    finish(**arguments)

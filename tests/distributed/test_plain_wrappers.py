"""Wrappers that leave plain tensors: DDP, ZeRO, pipeline stages and FSDP1."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from twins import (
    BACKENDS,
    EXACT,
    TIGHT,
    assert_same_on_all_ranks,
    assert_same_params,
    assert_same_state,
    collectives,
    give_gradients,
    mlp,
    my_share,
    square,
    train,
    twin_params,
)

import fusestep


def tagger(dtype):
    return nn.Sequential(nn.Embedding(40, 128, sparse=True), nn.Linear(128, 40)).to(dtype)


def train_tagger(model, optimizer, share=slice(None)):
    for step in range(4):
        ids = torch.randint(20, (12,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        nn.functional.cross_entropy(model(ids[share]), ids[share]).backward()
        optimizer.step()


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "master_bits": 24}], ids=str)
@on_ranks(2)
def test_ddp_replicas_stay_identical_under_stochastic_rounding(options, bucket_view):
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(tagger(torch.bfloat16), gradient_as_bucket_view=bucket_view)
    start = copy.deepcopy(model.module)
    optimizer = fusestep.AdamW(model.parameters(), max_grad_norm=0.1, **options)
    train_tagger(model, optimizer, my_share())
    assert not torch.equal(model.module[1].weight, start[1].weight)
    states = [x for entry in optimizer.state.values() for x in entry.values()]
    assert_same_on_all_ranks([*model.parameters(), *states])
    with collectives() as sent:
        optimizer.step()
    assert not sent


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("rule", ["AdamW", "RowwiseAdagrad"])
@on_ranks(2)
def test_ddp_with_a_sparse_embedding(rule, bucket_view):
    twin = tagger(torch.float64)
    model = DistributedDataParallel(copy.deepcopy(twin), gradient_as_bucket_view=bucket_view)
    for one, share in ((model, my_share()), (twin, slice(None))):
        train_tagger(one, fusestep.create(rule, one.parameters(), max_grad_norm=0.1), share)
    assert model.module[0].weight.grad.is_sparse
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_on_all_ranks(model.parameters())


def zero(params, rule, **options):
    return ZeroRedundancyOptimizer(params, fusestep.optimizers()[rule], **options)


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("rule", ["AdamW", "Lamb", "GlobalYellowFin"])
@on_ranks(2)
def test_zero_gives_one_process_result(rule, bucket_view):
    twin = mlp()
    model = DistributedDataParallel(copy.deepcopy(twin))
    optimizer = zero(
        model.parameters(), rule, max_grad_norm=0.1, parameters_as_bucket_view=bucket_view
    )
    reference = fusestep.create(rule, twin.parameters(), max_grad_norm=0.1)
    train(model, optimizer, range(3), my_share())
    train(twin, reference, range(3))
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_close(optimizer.optim.grad_norm, reference.grad_norm, **TIGHT)


def plain_twins(*sizes):
    return twin_params(None, [((size,), None) for size in sizes], torch.float64)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("rule", ["AdamW", "GlobalYellowFin"])
@pytest.mark.sampled(3)
@on_ranks(3)
def test_zero_with_a_rank_without_parameters_and_one_without_gradients(rule, backend):
    params, wholes = plain_twins(5, 3)
    optimizer = zero(params, rule, max_grad_norm=0.1)
    reference = fusestep.create(rule, wholes, max_grad_norm=0.1)
    assert len(optimizer.optim.param_groups[0]["params"]) == (dist.get_rank() < 2)
    for used in (slice(1), slice(1), slice(2), slice(1, 2), slice(2)):
        give_gradients(params[used], wholes[used])
        for one in (optimizer, reference):
            with fusestep.backend(backend):
                one.step()
            one.zero_grad()
    assert_same_params(params, wholes, **TIGHT)


@pytest.mark.parametrize("into_fresh", [False, True])
@pytest.mark.parametrize("rule", ["AdamW", "GlobalYellowFin"])
@on_ranks(2)
def test_zero_consolidates_and_loads(rule, into_fresh):
    twin = mlp()
    model = copy.deepcopy(twin)
    optimizer, reference = zero(model.parameters(), rule), fusestep.create(rule, twin.parameters())
    train(model, optimizer, range(2))
    train(twin, reference, range(4))
    optimizer.consolidate_state_dict(to=0)
    saved = [(model.state_dict(), optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    weights, state = copy.deepcopy(saved[0])
    train(model, optimizer, [9])

    optimizer = zero(model.parameters(), rule) if into_fresh else optimizer
    optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    train(model, optimizer, [2, 3])
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)


@on_ranks(2)
def test_zero_loads_narrow_state_bit_for_bit():
    layouts = [((32, 128), None)] * 2
    params, wholes = twin_params(None, layouts, torch.bfloat16)
    storage = {"state_dtype": torch.int8, "master_bits": 24}
    trained, fresh = (zero(params, "AdamW", **storage) for _ in range(2))
    give_gradients(params, wholes)
    trained.step()
    for rank in range(2):
        trained.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            fresh.load_state_dict(trained.state_dict())
    assert_same_state(fresh.optim, trained.optim, **EXACT)


@on_ranks(2)
def test_a_loaded_tuner_replaces_the_one_kept_while_there_were_no_gradients():
    params, wholes = plain_twins(5, 3)
    mine = params[dist.get_rank()]
    optimizer = fusestep.GlobalYellowFin([mine], process_group=dist.group.WORLD)
    untouched = fusestep.GlobalYellowFin([mine]).state_dict()
    optimizer.step()
    optimizer.load_state_dict(untouched)
    give_gradients(params, wholes)
    optimizer.step()
    assert optimizer.state[mine]["tuner_step"] == 1


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(2)
def test_pipeline_stages_clip_and_skip_together(backend):
    params, wholes = plain_twins(5, 3, 4)
    stage = slice(2) if dist.get_rank() == 0 else slice(2, 3)
    options = {"max_grad_norm": 0.1, "skip_nonfinite": True}
    optimizer = fusestep.SGD(params[stage], process_group=dist.group.WORLD, **options)
    reference = fusestep.SGD(wholes, **options)
    plans = []
    for last in (math.inf, 1.0):
        give_gradients(params, wholes)
        params[2].grad[0] = wholes[2].grad[0] = last
        with fusestep.backend(backend), collectives() as sent:
            optimizer.step()
        reference.step()
        assert sent == [16, 8 * 2]  # the ranks first agree
        plans.append(optimizer._engine.plan)
    assert plans[0] is plans[1]
    assert optimizer.skipped_steps == 1
    assert_same_params(params[stage], wholes[stage], **TIGHT)
    assert_close(optimizer.grad_norm, reference.grad_norm, **TIGHT)


@on_ranks(2)
def test_a_named_group_is_silent_without_a_total():
    params, wholes = plain_twins(5)
    give_gradients(params, wholes)
    with collectives() as sent:
        fusestep.Lamb(params, process_group=dist.group.WORLD).step()
    assert not sent


@on_ranks(4)
def test_pipeline_stages_that_are_sharded_too():
    stages, mesh = square()["outer"], square()["inner"]
    params, wholes = twin_params(mesh, [((5, 2), [Shard(0)]), ((1,), [Shard(0)])], torch.float64)
    mine = slice(stages.get_local_rank(), None, 2)
    optimizer = fusestep.GlobalYellowFin(params[mine], process_group=stages.get_group())
    reference = fusestep.GlobalYellowFin(wholes)
    for _ in range(3):
        give_gradients(params, wholes)
        optimizer.step()
        reference.step()
    assert_same_params(params[mine], wholes[mine], **TIGHT)


class DecaysMatrices(fusestep.Optimizer):
    def update(self, p, g):
        p -= 0.1 * (g + p if p.ndim > 1 else g)


class ScalesBySize(fusestep.Optimizer):
    def update(self, p, g):
        p -= g / p.numel()


def fsdp1(model, original):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=original)


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize(
    ("rule", "clip"), [("AdamW", None), ("AdamW", 0.1), ("GlobalYellowFin", 0.1)]
)
@on_ranks(2)
def test_fsdp1_gives_one_process_result(rule, clip, original):
    twin = mlp()
    model = fsdp1(copy.deepcopy(twin), original)
    group = dist.group.WORLD if clip else None
    optimizer = fusestep.create(rule, model.parameters(), max_grad_norm=clip, process_group=group)
    train(model, optimizer, range(3), my_share())
    train(twin, fusestep.create(rule, twin.parameters(), max_grad_norm=clip), range(3))
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same_params(model.parameters(), twin.parameters(), **TIGHT)


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize(
    ("rule", "options", "has_group", "advice"),
    [
        ("AdamW", {"max_grad_norm": 1.0}, False, "pass process_group="),
        ("AdamW", {"skip_nonfinite": True}, False, "pass process_group="),
        ("GlobalYellowFin", {}, False, "pass process_group="),
        ("AdamW", {"max_grad_norm": 1.0, "norm_scope": "tensor"}, True, "use FSDP2"),
        ("Lamb", {}, False, "use FSDP2"),
        ("DecaysMatrices", {}, False, "shape is lost"),
        ("ScalesBySize", {}, False, "shape is lost"),
        ("YellowFin", {}, True, "use FSDP2"),
        ("RowwiseAdagrad", {}, True, "use FSDP2"),
    ],
    ids=str,
)
@on_ranks(2)
def test_fsdp1_refuses_a_reduction_that_would_be_local(rule, options, has_group, advice, original):
    model = fsdp1(mlp(), original)
    group = dist.group.WORLD if has_group else None
    optimizer = fusestep.create(rule, model.parameters(), process_group=group, **options)
    before = [param.detach().clone() for param in model.parameters()]
    with pytest.raises(ValueError, match=advice):
        train(model, optimizer, [0], my_share())
    assert_same_params(model.parameters(), before, **EXACT)

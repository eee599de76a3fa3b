"""Real FSDP2, HSDP and tensor parallel training, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from twins import (
    EXACT,
    RULES,
    TIGHT,
    WRAPPERS,
    assert_same_on_all_ranks,
    assert_same_params,
    assert_same_state,
    fsdp,
    line,
    mlp,
    my_share,
    train,
)

import fusestep
from fusestep.host import torch_private


def compare(wrap, rule, twin=None, close=TIGHT, **options):
    twin = mlp() if twin is None else twin
    model = copy.deepcopy(twin)
    share = wrap(model)
    optimizer, reference = (fusestep.create(rule, x.parameters(), **options) for x in (model, twin))
    train(model, optimizer, [0], share)
    plan = optimizer._engine.plan
    train(model, optimizer, [1, 2], share)
    train(twin, reference, [0, 1, 2])
    assert optimizer._engine.plan is plan, "the plan was rebuilt"
    assert_same_params(model.parameters(), twin.parameters(), **close)
    assert_same_state(optimizer, reference, **close)
    assert_close(optimizer.grad_norm, reference.grad_norm, **close)
    return model, optimizer, reference


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(5)
@on_ranks(2)
def test_every_rule_with_uneven_and_empty_shards(rule):
    compare(fsdp, rule, max_grad_norm=0.1)


@on_ranks(3)
def test_prodigy_estimates_one_distance_on_three_uneven_ranks():
    _, optimizer, reference = compare(fsdp, "Prodigy", d0=1e-3, d_coef=10)
    assert reference.d > 1e-3
    assert_close(optimizer.d, reference.d, **TIGHT)
    assert_same_on_all_ranks([optimizer.d])


@pytest.mark.parametrize("rule", ["Lamb", "YellowFin", "GlobalYellowFin", "RowwiseAdagrad"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sampled(5)
@on_ranks(4)
def test_two_dimensions_of_parallelism(wrapper, rule):
    _, optimizer, _ = compare(WRAPPERS[wrapper], rule, max_grad_norm=0.1)
    assert_same_on_all_ranks([optimizer.grad_norm])


@on_ranks(4)
def test_whole_state_and_weights_are_cut_into_strided_shards():
    model, optimizer, reference = compare(WRAPPERS["fsdp over tp"], "AdamW")
    assert "Strided" in type(model[0].weight.placements[0]).__name__
    fresh = fusestep.AdamW(model.parameters())
    fresh.load_state_dict(reference.state_dict())
    assert_same_state(fresh, reference, **EXACT)
    weights = [torch.randn(x.shape, dtype=x.dtype) for x in model.parameters()]
    optimizer.load_master_weights(weights)
    assert_same_params(model.parameters(), weights, **EXACT)


@on_ranks(2)
def test_mixed_precision_follows_torch():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    models = [mlp(torch.float32)]
    models.append(copy.deepcopy(models[0]))
    for model, rule in zip(models, (fusestep.AdamW, torch.optim.AdamW), strict=True):
        share = fsdp(model, mp_policy=policy)
        train(model, rule(model.parameters()), range(3), share)
    assert_same_params(*(model.parameters() for model in models))


@on_ranks(2)
def test_cpu_offload_policy():
    policy = CPUOffloadPolicy(pin_memory=False)
    compare(lambda model: fsdp(model, offload_policy=policy), "Lamb", max_grad_norm=0.1)


@on_ranks(2)
def test_offloaded_shards_never_visit_the_device_of_their_mesh():
    """Offload leaves CPU shards on a CUDA mesh. Without CUDA, any move there raises."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def offloaded(tensor):
        shard = tensor.detach().chunk(2)[dist.get_rank()].clone()
        return torch_private.as_dtensor(shard, mesh, (Shard(0),), tensor)

    twin = nn.Parameter(torch.randn(5, 3).bfloat16())
    param, twin.grad = nn.Parameter(offloaded(twin)), torch.randn_like(twin)
    param.grad = offloaded(twin.grad)
    optimizer, reference = (fusestep.Lamb([x], master_bits=32) for x in (param, twin))
    weights = [torch.randn(5, 3)]
    for one in (optimizer, reference):
        one.load_master_weights(weights)
        one.step()
    optimizer.load_state_dict(reference.state_dict())
    for one in (optimizer, reference):
        one.step()
    assert optimizer._engine.plan.buckets[0].key.launcher_class.name == "cpu"
    assert optimizer.state[param]["exp_avg"].to_local().is_cpu
    (master,), (expected,) = optimizer.master_weights(), reference.master_weights()
    assert_close(master.to_local(), offloaded(expected).to_local())


@on_ranks(2)
def test_naming_the_group_that_shards_a_dtensor_is_refused():
    model = mlp()
    fsdp(model)
    optimizer = fusestep.AdamW(model.parameters(), max_grad_norm=1, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="count it twice"):
        train(model, optimizer, [0], my_share())


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("rule", ["AdamW", "Lamb", "GlobalYellowFin"])
@on_ranks(1, "nccl")
def test_on_nccl(rule, offload):
    policy = CPUOffloadPolicy() if offload else OffloadPolicy()
    compare(
        lambda model: fsdp(model, line("cuda"), offload_policy=policy),
        rule,
        mlp() if offload else mlp().cuda(),
        max_grad_norm=0.1,
    )

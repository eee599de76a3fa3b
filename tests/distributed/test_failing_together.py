"""No input makes one rank raise or step while the others wait, and a swap reaches every copy."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import bits
from ranks import on_ranks, run_on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close
from twins import assert_same_params, give_gradients, line, square, twin_params

import fusestep
from fusestep.host import torch_private

REDUCING = {"AdamW": {"max_grad_norm": 1}, "Lamb": {}, "Muon": {}}


def lacks_one(params, optimizer):
    params[0].grad = None


def lacks_all(params, optimizer):
    optimizer.zero_grad()


def has_a_bad_rate(params, optimizer):
    optimizer.param_groups[0]["lr"] = torch.nan


def has_freed_memory(params, optimizer):
    params[1].grad.to_local().untyped_storage().resize_(0)


def fail_on_one_rank(rule, fault, steps_before):
    mesh, rows = (
        (line(), [Shard(0)]) if dist.get_world_size() == 2 else (square(), [Shard(0), Shard(1)])
    )
    only_inner = rows if mesh.ndim == 1 else [Replicate(), Shard(0)]
    params, wholes = twin_params(mesh, [((4, 4), only_inner), ((4, 4), rows)])
    optimizer, reference = (
        fusestep.create(rule, x, lr=0.1, **REDUCING[rule]) for x in (params, wholes)
    )
    for step in range(steps_before + 2):
        give_gradients(params, wholes)
        if step == steps_before:
            before = [bits(x.to_local()) for x in params], len(optimizer.state)
            if dist.get_rank() == 1:
                fault(params, optimizer)
            with pytest.raises(ValueError, match=r"different DTensors|lr must be|too few"):
                optimizer.step()
            assert ([bits(x.to_local()) for x in params], len(optimizer.state)) == before
            optimizer.param_groups[0]["lr"] = 0.1
        else:
            optimizer.step()
            reference.step()
    assert_same_params(params, wholes)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("fault", [lacks_one, lacks_all, has_a_bad_rate, has_freed_memory])
@pytest.mark.parametrize("rule", REDUCING)
def test_a_fault_on_one_rank_is_an_error_on_all_and_changes_nothing(rule, fault, steps_before):
    run_on_ranks(2, fail_on_one_rank, rule=rule, fault=fault, steps_before=steps_before)


def test_it_reaches_every_corner_of_a_mesh():
    run_on_ranks(4, fail_on_one_rank, rule="Lamb", fault=lacks_one, steps_before=1)


@on_ranks(2)
def test_gradients_for_equally_many_other_tensors_are_refused():
    params, wholes = twin_params(line(), [((4, 4), [Shard(0)])] * 2)
    give_gradients(params, wholes)
    params[dist.get_rank()].grad = None
    with pytest.raises(ValueError, match="different DTensors"):
        fusestep.Lamb(params).step()
    fusestep.AdamW(params).step()  # which has no collective


@on_ranks(2)
def test_a_fault_in_one_stage_of_a_pipeline_is_an_error_in_all():
    param = nn.Parameter(torch.ones(2))
    optimizer = fusestep.SGD([param], max_grad_norm=1, process_group=dist.group.WORLD)
    param.grad = torch.ones(2).to_sparse() if dist.get_rank() else torch.ones(2)
    with pytest.raises(ValueError, match="its gradient is sparse"):
        optimizer.step(rows=torch.ones(2, dtype=torch.bool))
    assert param.tolist() == [1, 1]


@on_ranks(2)
def test_a_matrix_function_that_raises_on_its_owner_raises_on_every_rank():
    class Whitened(fusestep.Optimizer):
        def update(self, p, g):
            p -= fusestep.matrix_function(torch.linalg.cholesky)(-g.abs())

    params, wholes = twin_params(line(), [((4, 4), [Shard(0)])])
    give_gradients(params, wholes)
    with pytest.raises(torch.linalg.LinAlgError, match="positive-definite"):
        Whitened(params).step()
    assert_same_params(params, wholes, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rule", "options"), [("AdamW", {"ema_decay": 0.8}), ("AdamWScheduleFree", {})]
)
@pytest.mark.parametrize("keeps_all", [False, True])
@on_ranks(2)
def test_a_swap_reaches_the_weights_that_fsdp2_has_gathered(rule, options, keeps_all):
    twin = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    model, inputs, losses = copy.deepcopy(twin), torch.randn(5, 4), []
    fully_shard(model[0], mesh=line(), reshard_after_forward=not keeps_all)
    for each in (fully_shard(model, mesh=line()), twin):
        optimizer, own = fusestep.create(rule, each.parameters(), lr=0.1, **options), []
        for _ in range(3):
            (loss := each(inputs).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            for switch in (list, optimizer.eval, optimizer.train):
                switch()
                with torch.no_grad():
                    own += [loss.detach(), each(inputs).square().mean()]
        losses.append(own)
    assert_close(*losses)


@on_ranks(2)
def test_under_zero_a_swap_is_refused_and_a_plain_optimizer_has_the_average():
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    zero = ZeroRedundancyOptimizer(model.parameters(), fusestep.SGD, lr=0.1, ema_decay=0.5)
    reference = fusestep.SGD(twin.parameters(), lr=0.1, ema_decay=0.5)
    for each, optimizer in ((model, zero), (twin, reference)):
        each(torch.ones(4)).square().sum().backward()
        optimizer.step()
    zero.optim.train()
    with pytest.raises(RuntimeError, match="under ZeRO"):
        zero.optim.eval()
    zero.consolidate_state_dict()
    if dist.get_rank() == 0:
        (plain := fusestep.SGD(model.parameters())).load_state_dict(zero.state_dict())
        plain.eval()
        reference.eval()
        assert_close(model.state_dict(), twin.state_dict())


@on_ranks(2)
def test_inside_backward_an_offloaded_gradient_is_waited_for():
    model = fully_shard(nn.Linear(4, 4), mesh=line())
    optimizer, event = fusestep.SGD(model.parameters()), mock.Mock()
    fsdp_param = torch_private.fsdp2_params()[id(model.weight)]
    assert fsdp_param.grad_offload_event is None
    with optimizer.step_in_backward():
        model(torch.ones(4)).sum().backward()
        fsdp_param.grad_offload_event = event
    event.synchronize.assert_called_once()


@on_ranks(2)
def test_new_master_weights_reach_those_that_fsdp2_has_gathered():
    model = fully_shard(nn.Linear(4, 4, bias=False), mesh=line(), reshard_after_forward=False)
    optimizer = fusestep.AdamW(model.parameters())
    with torch.no_grad():
        model(torch.ones(4))
        optimizer.load_master_weights([torch.eye(4)])
        assert model(torch.arange(4.0)).tolist() == [0, 1, 2, 3]

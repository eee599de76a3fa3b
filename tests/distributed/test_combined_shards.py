"""`Combined` under FSDP2, in distributed checkpoints and over a process group."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_on_ranks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from twins import TIGHT, assert_same_params, assert_same_state, fsdp, mlp, train

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def combined(model):
    rules = (fusestep.GlobalYellowFin, fusestep.Lamb, fusestep.GlobalYellowFin)
    parts = (rule(layer.parameters()) for rule, layer in zip(rules, model[::2], strict=True))
    return fusestep.Combined(*parts, max_grad_norm=0.1, skip_nonfinite=True)


@on_ranks(2)
def test_fsdp2_gives_the_result_of_one_process():
    twin = mlp()
    share = fsdp(model := copy.deepcopy(twin))
    optimizer, reference = combined(model), combined(twin)
    train(model, optimizer, range(3), share)
    train(twin, reference, range(3))
    assert_close(optimizer.grad_norm, reference.grad_norm, **TIGHT)
    if dist.get_rank() == 0:
        model[2].weight.grad.to_local().fill_(torch.inf)
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_state(optimizer, reference, **TIGHT)


def seeded_run():
    torch.manual_seed(0)
    twin = mlp()
    model = copy.deepcopy(twin)
    return twin, model, fsdp(model) if dist.is_initialized() else slice(None)


def begin(path):
    _, model, share = seeded_run()
    train(model, optimizer := combined(model), range(3), share)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def resume(path):
    twin, model, share = seeded_run()
    weights, state = get_state_dict(model, optimizer := combined(model))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, [3, 4], share)
    train(twin, unbroken := combined(twin), range(5))
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_state(optimizer, unbroken, **TIGHT)


def test_saved_on_two_ranks_it_goes_on_on_two_and_on_one(tmp_path):
    run_on_ranks(2, begin, path=tmp_path)
    run_on_ranks(2, resume, path=tmp_path)
    resume(tmp_path)


@on_ranks(2)
def test_parts_need_one_process_group():
    a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
    parts = fusestep.SGD([a], process_group=dist.group.WORLD), fusestep.AdamW([b])
    with pytest.raises(ValueError, match="different process groups"):
        fusestep.Combined(*parts)
    optimizer = fusestep.Combined(*parts, process_group=dist.group.WORLD, max_grad_norm=1)
    (a, b)[dist.get_rank()].grad = torch.tensor([3.0 + dist.get_rank()])
    optimizer.step()
    assert optimizer.grad_norm == 5

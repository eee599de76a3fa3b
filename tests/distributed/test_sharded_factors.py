"""Matrix states, branches and random numbers on shards, against one process."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from expressions import rule_of
from ranks import on_ranks, run_on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard
from twins import (
    WRAPPERS,
    assert_same_params,
    assert_same_state,
    fsdp,
    give_gradients,
    line,
    mlp,
    placed,
    square,
    train,
    twin_params,
    whole,
)

from fusestep import SOAP, GaLoreAdamW, State

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
STATES = {
    "step": State(per="tensor"),
    "left": State(shape=("rows", "rows"), start="identity"),
    "low": State(shape=(3, "columns")),
}


def mixed(self, p, g, step, left, low):
    if step % 2:
        left += (g @ g.mT).tanh() + torch.rand_like(left)
    low += g.amax(dim=-2, keepdim=True) + torch.randn_like(low)
    p -= left @ g / left.norm() * low.mean(dim=-2, keepdim=True) + torch.randn_like(p)


def compare(rule, options, mesh, layouts, steps=4):
    params, wholes = twin_params(mesh, layouts, torch.float64)
    optimizer, reference = rule(params, **options), rule(wholes, **options)
    for _ in range(steps):
        give_gradients(params, wholes)
        optimizer.step()
        reference.step()
    assert_same_params(params, wholes, **CLOSE)
    assert_same_state(optimizer, reference, **CLOSE)


@pytest.mark.parametrize(
    ("rule", "options"),
    [(SOAP, {"precondition_frequency": 2}), (GaLoreAdamW, {"rank": 2, "update_proj_gap": 2})],
)
@on_ranks(3)
def test_uneven_and_empty_shards(rule, options):
    shapes = [(4, 4), (4, 4), (2, 2), (6, 2, 3), (1, 1), (5,)]
    layouts = [(shape, [Shard(0)]) for shape in shapes] + [((5, 5), [Shard(1)]), ((3, 3), None)]
    compare(rule, {"max_grad_norm": 1.0, **options}, line(), layouts)


@pytest.mark.parametrize("view", ["flatten", "stack"])
@pytest.mark.slow
@on_ranks(4)
def test_any_placement(view):
    choices = [Shard(0), Shard(1), Replicate()]
    layouts = [((5, 7), [a, b]) for a in choices for b in choices]
    layouts += [((3, 5, 4), [Shard(0), Shard(i)]) for i in range(3)] * (view == "stack")
    compare(rule_of(mixed, STATES, matrix_view=view), {}, square(), layouts)


@on_ranks(2)
def test_random_numbers_do_not_depend_on_the_sharding():
    compare(rule_of(mixed, STATES), {}, line(), [((5, 3), [Shard(0)]), ((5, 3), [Shard(1)])], 2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
@on_ranks(4)
def test_under_each_wrapper(wrapper):
    def body(self, p, g, **states):
        return mixed(self, p, g, **states) if p.ndim > 1 else p.add_(torch.randn_like(p))

    rule, twin = rule_of(body, STATES), mlp()
    share = WRAPPERS[wrapper](model := copy.deepcopy(twin))
    train(model, rule(model.parameters()), range(3), share)
    train(twin, rule(twin.parameters()), range(3))
    assert_same_params(model.parameters(), twin.parameters(), **CLOSE)


@on_ranks(2)
def test_ranks_with_other_parameters_draw_other_numbers():
    param = torch.zeros(8)
    param.grad = torch.zeros(8)
    rule = rule_of(lambda self, p, g: p.add_(torch.randn_like(p)), {})
    rule([param], process_group=dist.group.WORLD).step()
    dist.all_gather(both := list(torch.empty(2, 8)), param)
    assert (both[0] != both[1]).all()


@on_ranks(2)
def test_nan_reaches_every_rank_as_an_error():
    fsdp(model := mlp())
    for param in model.parameters():
        param.grad = torch.full_like(param, math.nan)
    with pytest.raises((torch.linalg.LinAlgError, RuntimeError), match="NaN"):
        SOAP(model.parameters()).step()


def advanced(folder, steps, is_saving):
    mesh, placements = (line(), [Shard(0)]) if dist.is_initialized() else (None, None)
    shapes = [(5, 5), (1, 1), (3,)]
    model = nn.ParameterList(placed(torch.zeros(x).double(), mesh, placements) for x in shapes)
    optimizer = SOAP(model.parameters(), precondition_frequency=2)
    if steps[0]:
        dcp.load(
            saved := dict(zip("mo", get_state_dict(model, optimizer), strict=True)),
            checkpoint_id=folder,
        )
        set_state_dict(model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    for step in steps:
        torch.manual_seed(step)
        for param in model:
            param.grad = placed(torch.randn(param.shape).double(), mesh, placements)
        optimizer.step()
    if is_saving:
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )
    return [whole(x) for x in model]


def test_checkpoints_reshard(tmp_path):
    run_on_ranks(2, advanced, folder=tmp_path, steps=range(3), is_saving=True)
    run_on_ranks(3, advanced, folder=tmp_path, steps=range(3, 4), is_saving=True)
    resumed, straight = advanced(tmp_path, range(4, 7), False), advanced(None, range(7), False)
    torch.testing.assert_close(resumed, straight, **CLOSE)

"""`fuse` under FSDP2 and DDP, and around a step that calls collectives."""

import copy

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from twins import TIGHT, assert_same_params, fsdp, mlp, my_share, train

import fusestep


@pytest.mark.parametrize("name", ["Yogi", "Lamb"])
@pytest.mark.parametrize("wrapper", ["fsdp2", "ddp"])
@on_ranks(2)
def test_it_gives_the_plain_steps_weights(name, wrapper):
    models = [model := mlp(), copy.deepcopy(model)]
    for each in models:
        fsdp(each) if wrapper == "fsdp2" else None
        wrapped = each if wrapper == "fsdp2" else nn.parallel.DistributedDataParallel(each)
        rule = pytorch_optimizer.Yogi if name == "Yogi" else OwnLamb
        is_old = name == "Yogi" and torch.__version__ < "2.13"  # whose DTensors lack foreach's sign
        optimizer = rule(each.parameters(), **({"foreach": False} if is_old else {}))
        train(
            wrapped,
            fusestep.fuse(optimizer, always=True) if each is model else optimizer,
            range(3),
            my_share(),
        )
        assert ("bytes moved" in fusestep.explain(optimizer)) == (each is model)
    assert_same_params(*(x.parameters() for x in models), **TIGHT)


class OwnLamb(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            update = self.state[p]["m"] = self.state[p].get("m", 0) * 0.5 + p.grad
            p -= 0.01 * update * (p.norm() / update.norm())


@on_ranks(2)
def test_a_collective_sees_the_work_before_it():
    class Averaging(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                dist.all_reduce(scaled := p.grad * 2, async_op=True).wait()
                dist.group.WORLD.allreduce([p.data.sub_(scaled)]).wait()

    (param := nn.Parameter(torch.ones(64))).grad = torch.full((64,), dist.get_rank() + 1.0)
    fusestep.fuse(Averaging([param]), always=True).step()
    assert_close(param, torch.full((64,), -10.0))

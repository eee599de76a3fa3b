"""Stepping inside backward on several ranks."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import EXACT, TIGHT, assert_same_params, fsdp, mlp, train

import fusestep
from fusestep.optim.in_backward import preflight


def train_inside(model, optimizer, steps, share=slice(None), **options):
    dtype = next(model.parameters()).dtype
    for step in steps:
        batch = torch.randn(12, 6, generator=torch.Generator().manual_seed(step))
        with (
            mock.patch.object(preflight, "PIECE_BYTES", 64),
            optimizer.step_in_backward(**options),
        ):
            (model(batch[share].to(dtype)) - 1).square().mean().backward()
            stepped = len(optimizer.state)
    return stepped


@pytest.mark.parametrize(
    "rule", sorted(fusestep.optimizers().keys() - {"GlobalYellowFin", "Prodigy"})
)
@pytest.mark.sampled(13)
@on_ranks(2)
def test_fsdp2_has_the_bits_of_the_separate_step(rule):
    model = mlp(torch.bfloat16)
    twin = copy.deepcopy(model)
    share, _ = map(fsdp, (model, twin))
    ours, reference = (
        fusestep.create(
            rule,
            [x for x in each.parameters() if x.dim() > 1 or "Muon" not in rule],
            max_grad_norm=0.1,
            norm_scope="tensor",
        )
        for each in (model, twin)
    )
    assert train_inside(model, ours, [0], share) > 1  # before the block ended
    train_inside(model, ours, [1], share)
    train(twin, reference, range(2), share)
    assert_same_params(model.parameters(), twin.parameters(), **EXACT)
    torch.testing.assert_close(ours.grad_norm, reference.grad_norm, **TIGHT)


@on_ranks(2)
def test_ddp_is_refused():
    model = nn.parallel.DistributedDataParallel(mlp())
    with pytest.raises(ValueError, match=r"under DDP .* local=True"):
        train_inside(model, fusestep.AdamW(model.parameters()), [0])


@on_ranks(2)
def test_local_parameters_report_one_norm_over_a_process_group():
    model = mlp()[: 5 - 2 * dist.get_rank()]
    twin, options = copy.deepcopy(model), {"max_grad_norm": 0.1, "norm_scope": "tensor"}
    ours, reference = (
        fusestep.AdamW(x.parameters(), process_group=dist.group.WORLD, **options)
        for x in (model, twin)
    )
    train_inside(model, ours, range(2), local=True)
    train(twin, reference, range(2))
    assert_same_params(model.parameters(), twin.parameters(), **EXACT)
    torch.testing.assert_close(ours.grad_norm, reference.grad_norm, **TIGHT)

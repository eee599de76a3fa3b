"""Statistics and skipped steps on several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.testing import assert_close
from twins import TIGHT, assert_same_params, assert_same_state, fsdp, mlp, train

import fusestep


@on_ranks(2)
def test_shards_give_the_values_and_the_skips_of_one_process():
    share = fsdp(model := copy.deepcopy(twin := mlp()))
    options = {"statistics": True, "skip_spikes": 0.5, "spike_window": 4}
    optimizer, reference = (fusestep.AdamW(x.parameters(), **options) for x in (model, twin))
    for step in range(10):
        train(model, optimizer, [step], share)
        train(twin, reference, [step])
        assert_close(dict(optimizer.statistics), dict(reference.statistics), **TIGHT)
    assert 0 < optimizer.skipped_steps == reference.skipped_steps
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)


@on_ranks(2)
def test_one_rank_skips_for_all():
    param = torch.zeros(3)
    param.grad, optimizer = torch.ones(3), fusestep.SGD([param], lr=1.0)
    optimizer.step(skip=dist.get_rank() == 1)
    optimizer.step(skip=torch.tensor(False))
    assert (param.tolist(), optimizer.skipped_steps) == ([-1] * 3, 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True])
def test_distributed_checkpoints_keep_the_window_and_ignore_statistics(is_flat, tmp_path):
    def saved(model, optimizer):
        return dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))

    options, runs = StateDictOptions(flatten_optimizer_state_dict=is_flat), []
    for statistics in (False, True):
        model = mlp()
        runs.append(
            (model, fusestep.AdamW(model.parameters(), skip_spikes=6, statistics=statistics))
        )
    train(*runs[0], range(3))
    dcp.save(saved(*runs[0]), checkpoint_id=tmp_path)
    dcp.load(found := saved(*runs[1]), checkpoint_id=tmp_path)
    set_state_dict(
        *runs[1], model_state_dict=found["m"], optim_state_dict=found["o"], options=options
    )
    for run in runs:
        train(*run, [3])
    assert_same_state(runs[0][1], runs[1][1], rtol=0, atol=0)
    assert runs[1][1].statistics.by_name()

"""Prodigy's `slice_p` picks the same elements however a tensor is sharded."""

import prodigyopt
import pytest
import torch
from ranks import on_ranks, run_on_ranks
from test_resharding import advance, build, save
from twins import assert_same_params

import fusestep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

OPTIONS = {"slice_p": 11, "d0": 0.01}


def of_the_package(steps):
    model = build(torch.float64, sharded=False)
    advance(model, optimizer := prodigyopt.Prodigy(model.parameters(), **OPTIONS), steps)
    return model, optimizer


def go_on(path):
    optimizer = fusestep.Prodigy((model := build(torch.float64)).parameters())
    fusestep.load_distributed(model, optimizer, path)
    advance(model, optimizer, [1, 1, 1])
    twin, source = of_the_package([1] * 6)
    assert_same_params(model, twin, rtol=0, atol=1e-12)
    assert optimizer.param_groups[0]["d_hat"] == pytest.approx(source.param_groups[0]["d_hat"])
    assert optimizer.d > OPTIONS["d0"]


def test_prodigyopts_run_goes_on_in_shards(tmp_path):
    save(*of_the_package([1, 1, 1]), tmp_path)
    run_on_ranks(2, go_on, path=tmp_path)


def begin_sliced(path):
    optimizer = fusestep.Prodigy((model := build(torch.float64)).parameters(), **OPTIONS)
    advance(model, optimizer, [1, 1, 1])
    save(model, optimizer, path)


def test_a_sharded_run_goes_on_unsharded(tmp_path):
    run_on_ranks(2, begin_sliced, path=tmp_path)
    go_on(tmp_path)


@on_ranks(2)
def test_shards_of_columns_are_refused():
    model = build(torch.float32, [(4, 6), (2, 2)], dim=1)
    with pytest.raises(ValueError, match=r"plain Shard\(0\)"):
        advance(model, fusestep.Prodigy(model.parameters(), **OPTIONS), [1])

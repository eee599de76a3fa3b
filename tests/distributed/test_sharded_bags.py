"""`EmbeddingBags` under `shard_table`, beside one process that sees every rank's samples."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close
from twins import TIGHT, assert_same_params, assert_same_state, line, whole

import fusestep
from fusestep.parameters import allocation


def twins():
    torch.manual_seed(0)
    bags = [
        nn.EmbeddingBag(11, 3, sparse=True, padding_idx=1),
        nn.EmbeddingBag(2, 1, sparse=True, mode="sum"),  # a rank of three has no row
        nn.EmbeddingBag(40, 6, mode="max"),
        nn.EmbeddingBag(5, 2, sparse=True).requires_grad_(False),
    ]
    twin = fusestep.EmbeddingBags.from_modules(bags).double()
    return fusestep.shard_table(copy.deepcopy(twin), line()), twin


def bags_of(rank, step):
    """Ragged on the first rank, regular on the second, and no sample on the third."""
    generator, rows = torch.Generator().manual_seed(step), torch.tensor([11, 2, 40, 5])
    ids = (torch.rand(4, (3, 2, 0)[rank], 4, generator=generator) * rows[:, None, None]).long()
    offsets = (torch.arange(4)[:, None] * 12 + torch.tensor([0, 5, 5])).flatten()
    return (ids,) if rank else (ids.flatten(), offsets)


def train(both, optimizers, steps):
    for step in steps:
        outputs = [both[1](*bags_of(rank, step)) for rank in range(3)]
        assert_close(own := both[0](*bags_of(dist.get_rank(), step)), outputs[dist.get_rank()])
        own.sin().sum().backward()
        (torch.cat(outputs).sin().sum() / 3).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("writer", [1, 0], ids=["whole", "sharded"])
@pytest.mark.slow
@on_ranks(3)
def test_three_ranks_equal_one_process_with_state_in_files_and_a_resume(writer, tmp_path):
    def optimizer_of(model, **more):
        options = {"lazy": "catch_up", "decoupled_decay": 0.3, "max_grad_norm": 0.5}
        return fusestep.Adagrad(model.parameters(), lr=0.1, **options, **more)

    with (
        mock.patch.object(allocation, "LARGE", 16),
        mock.patch("fusestep.checkpoint.streaming.LARGE", 16),
    ):
        both = twins()
        optimizers = [optimizer_of(both[0], state_dir=tmp_path), optimizer_of(both[1])]
        train(both, optimizers, range(2))
        weights, state = get_state_dict(both[writer], optimizers[writer])
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path / "saved")
        both = twins()[0], both[1]
        optimizers[0] = optimizer_of(both[0], state_dir=tmp_path)
        fusestep.load_distributed(both[0], optimizers[0], tmp_path / "saved")
        train(both, optimizers, range(2, 4))
    assert allocation._file_of(optimizers[0].state[both[0].weights[0]]["sum"])
    for optimizer in optimizers:
        optimizer.catch_up()
    assert_same_params(*(x.parameters() for x in both), **TIGHT)
    assert_same_state(*optimizers, **TIGHT)


@on_ranks(3)
def test_26_tables_take_the_collectives_of_one():
    counts = []
    for tables in (1, 26):
        shapes = [(7 + i, 1 + i % 3) for i in range(tables)]
        module = fusestep.EmbeddingBags(shapes, device="meta", dtype=torch.bfloat16)
        fusestep.shard_table(module, line()).to_empty(device="cpu").reset_parameters()
        ids, scales = torch.randint(7, (tables, 4, 2)), torch.ones(tables, 4, 2)
        with CommDebugMode() as collectives:
            (output := module(ids, None, scales)).sum().backward()
        counts.append(Counter(collectives.get_comm_counts()))
        pairs = zip(module.weights, ids, strict=True)
        assert_close(output, torch.cat([whole(w).bfloat16()[x].sum(1) for w, x in pairs], 1))
    assert counts[0] == counts[1]
    assert counts[0].total() == 4


@on_ranks(3)
def test_a_fault_on_one_rank_is_an_error_on_all():
    (module, twin), ids = twins(), torch.zeros(4, 1, 1, dtype=torch.long)
    for bad, error, reason in (
        (ids + 2, IndexError, "rank 1 looks up the id 2, out of range for table 1 of 2 rows"),
        (ids[1:], ValueError, "rank 1 looks up ids of shape"),
        (None, TypeError, "rank 1 looks up ids that are not"),
    ):
        with pytest.raises(error, match=reason):
            module(bad if dist.get_rank() == 1 else ids)
    assert_close(module(ids), twin(ids))


@on_ranks(3)
def test_bags_that_are_sharded_already_are_adopted():
    bags = [fusestep.shard_table(nn.EmbeddingBag(9, 2, sparse=True), line()) for _ in range(2)]
    ids = torch.randint(9, (2, 3, 2))
    expected = torch.cat([bag(its) for bag, its in zip(bags, ids, strict=True)], 1)
    assert_close(fusestep.EmbeddingBags.from_modules(bags)(ids), expected)
    with pytest.raises(ValueError, match="or none"):
        fusestep.EmbeddingBags.from_modules([*bags, nn.EmbeddingBag(9, 2)])


@on_ranks(3)
def test_replicated_under_ddp():
    twin = fusestep.EmbeddingBags([(9, 2), (5, 3)])
    model, ids = (
        nn.parallel.DistributedDataParallel(copy.deepcopy(twin)),
        torch.randint(5, (2, 3, 4)),
    )
    model(ids[:, dist.get_rank(), None]).sin().sum().backward()
    (twin(ids).sin().sum() / 3).backward()
    for each in (model, twin):
        fusestep.Adagrad(each.parameters(), initial_accumulator_value=1).step()
    assert_close(list(model.parameters()), list(twin.parameters()))

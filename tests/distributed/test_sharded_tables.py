"""`shard_table`: each rank feeds its own batch, and the result is that of one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from twins import (
    TIGHT,
    assert_same_params,
    assert_same_state,
    give_gradients,
    line,
    twin_params,
    whole,
)

import fusestep


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(
            [
                nn.Embedding(11, 3, sparse=True, padding_idx=5),
                nn.EmbeddingBag(2, 1, sparse=True, mode="sum"),  # a rank of three has no row
                nn.EmbeddingBag(40, 6, sparse=True, mode="mean", padding_idx=0),
                nn.EmbeddingBag(7, 2, mode="max"),
            ]
        )
        self.head = nn.Linear(12, 5)

    def forward(self, ids):
        single, weighted, mean, most = self.tables
        offsets = torch.arange(len(ids)) * 4
        features = [
            single(ids[:, 0] % 11),
            weighted(ids % 2, None, ids.double().cos()),
            mean(ids.flatten(), offsets),
            most(ids % 7),
        ]
        return self.head(torch.cat(features, 1)).sin().sum()


def models(head=None):
    torch.manual_seed(0)
    twin = Model().double()
    model = copy.deepcopy(twin)
    for table in model.tables:
        fusestep.shard_table(table, line())
    if head == "ddp":
        model.head = nn.parallel.DistributedDataParallel(model.head)
    else:
        fully_shard(model.head, mesh=line())
    return model, twin


def optimizer_of(model, rule="RowwiseAdagrad", **options):
    tables = fusestep.create(rule, model.tables.parameters(), lr=0.1)
    optimizer = fusestep.Combined(tables, fusestep.AdamW(model.head.parameters()), **options)
    optimizer.fuse_lookups(model)  # which leaves sharded tables as they are
    return optimizer


def batch(step):
    return (torch.rand(7, 4, generator=torch.Generator().manual_seed(step)) ** 2 * 40).long()


def own_part(ids):
    """Uneven, and empty on the last of three ranks."""
    return ids.tensor_split([5, 7])[dist.get_rank()]


def train(model, optimizer, steps, is_sharded):
    for step in steps:
        ids = batch(step)
        for micro in (ids, ids.flip(1))[: 1 + step % 2]:
            (
                model(own_part(micro)) * dist.get_world_size() if is_sharded else model(micro)
            ).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("rule", "head"), [("ProximalYogi", "ddp"), ("Lamb", "fsdp2")])
@on_ranks(3)
def test_three_uneven_ranks_equal_one_process(rule, head):
    model, twin = models(head)
    optimizer, reference = (optimizer_of(x, rule, max_grad_norm=0.5) for x in (model, twin))
    train(model, optimizer, range(3), True)
    train(twin, reference, range(3), False)
    assert_close(optimizer.grad_norm, reference.grad_norm, **TIGHT)
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_state(optimizer, reference, **TIGHT)


def begin(path):
    model, _ = models()
    train(model, optimizer := optimizer_of(model), range(2), True)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def resume(path):
    model, twin = models()
    weights, state = get_state_dict(model, optimizer := optimizer_of(model))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, [2], True)
    train(twin, unbroken := optimizer_of(twin), range(3), False)
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)
    assert_same_state(optimizer, unbroken, **TIGHT)


def test_saved_on_three_ranks_it_goes_on_on_two(tmp_path):
    run_on_ranks(3, begin, path=tmp_path)
    run_on_ranks(2, resume, path=tmp_path)


@on_ranks(3)
def test_a_bad_id_on_one_rank_is_an_error_on_all():
    table = fusestep.shard_table(nn.Embedding(10, 2, sparse=True), line())
    for bad, error, reason in (
        (10, IndexError, "rank 1 looks up the id 10, out of range"),
        (-1, IndexError, "rank 1 looks up the id -1, out of range"),
        (0.5, TypeError, "rank 1 looks up ids that are not an int32"),
    ):
        with pytest.raises(error, match=reason):
            table(torch.tensor([bad if dist.get_rank() == 1 else 3]))
    assert_close(table(torch.tensor([9, 0])), whole(table.weight)[[9, 0]])


@on_ranks(3)
def test_only_named_rows_move_and_an_overflow_skips_on_every_rank():
    table = fusestep.shard_table(nn.EmbeddingBag(9, 4, sparse=True, dtype=torch.bfloat16), line())
    optimizer, scaler = fusestep.SGD(table.parameters(), lr=3), torch.amp.GradScaler("cpu", 4.0)
    nn.init.zeros_(table.weight)
    for factor in (torch.inf if dist.get_rank() == 0 else 1, 1):
        scaler.scale(table(torch.full((1, 600), dist.get_rank())).float().sum() * factor).backward()
        assert table.weight.grad is None
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.skipped_steps) == (2, 1)
    assert_close(whole(table.weight)[:, 0], torch.tensor([-1] * 3 + [0] * 6).bfloat16())


@on_ranks(3)
def test_inside_backward_it_has_the_bits_of_a_separate_step():
    inside, separate = (models()[0] for _ in range(2))
    train(separate, optimizer_of(separate), [0], True)
    with optimizer_of(inside).step_in_backward():
        (inside(own_part(batch(0))) * dist.get_world_size()).backward()
    assert_same_params(inside.parameters(), separate.parameters(), rtol=0, atol=0)


@on_ranks(3)
def test_another_optimizer_gets_a_dense_gradient():
    table = fusestep.shard_table(nn.Embedding(5, 2, sparse=True), line())
    table(torch.tensor([4, dist.get_rank()])).sum().mul(3).backward()
    assert whole(table.weight.grad)[:, 0].tolist() == [1, 1, 1, 0, 3]


@on_ranks(3)
def test_a_table_built_on_the_meta_device_is_never_whole():
    table = fusestep.shard_table(nn.Embedding(12, 2, padding_idx=7, device="meta"), line())
    table.to_empty(device="cpu").reset_parameters()
    assert table.weight.to_local().untyped_storage().nbytes() == 4 * 2 * 4
    assert len((weight := whole(table.weight)).unique(dim=0)) == 12
    assert not weight[7].any()


@on_ranks(3)
def test_what_cannot_be_sharded_is_refused():
    table = nn.Embedding(5, 2)
    with pytest.raises(TypeError, match="got Linear"):
        fusestep.shard_table(nn.Linear(2, 2), line())
    with pytest.raises(ValueError, match="max_norm"):
        fusestep.shard_table(nn.Embedding(5, 2, max_norm=1), line())
    with pytest.raises(ValueError, match="one-dimensional DeviceMesh"):
        fusestep.shard_table(table, dist.group.WORLD)
    optimizer = fusestep.SGD(table.parameters())
    with pytest.raises(ValueError, match="call it first"):
        fusestep.shard_table(table, line())
    assert table.weight is optimizer.param_groups[0]["params"][0]


@on_ranks(3)
def test_a_mask_spans_all_shards_and_rows_cannot_be_selected():
    params, wholes = twin_params(line(), [((7, 3), [Shard(0)])], torch.float64)
    give_gradients(params, wholes)
    for own in (wholes, params):
        optimizer = fusestep.Adam(own, max_grad_norm=1)
        optimizer.step(rows=torch.arange(7) % 3 == 1)
    assert_same_params(params, wholes, **TIGHT)
    with pytest.raises(ValueError, match="not a DTensor"):
        optimizer.select_rows(params[0], [0])


@on_ranks(2)
def test_under_ddp_fused_lookups_are_plain_ones():
    bag = nn.EmbeddingBag(4, 2, sparse=True)
    optimizer, model = fusestep.SGD(bag.parameters()), nn.parallel.DistributedDataParallel(bag)
    optimizer.fuse_lookups(model)
    model(torch.tensor([[dist.get_rank()]])).sum().backward()
    assert bag.weight.grad.to_dense()[:, 0].tolist() == [0.5, 0.5, 0, 0]


@on_ranks(3)
def test_tied_tables_stay_tied_and_can_be_pickled():
    tables = nn.ModuleList([nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)])
    tables[1].weight, ids = tables[0].weight, torch.tensor([[1, 8]])
    expected = [table(ids) for table in tables]
    for table in tables:
        fusestep.shard_table(table, line())
    for each in (tables, pickle.loads(pickle.dumps(tables))):
        assert each[0].weight is each[1].weight
        assert_close([table(ids) for table in each], [table(ids) for table in tables])
    assert dist.get_rank() or torch.equal(tables[0].weight.to_local()[1], expected[0][0, 0])


@on_ranks(3)
def test_what_would_differ_from_one_process_is_named():
    table, ids = fusestep.shard_table(nn.Embedding(9, 4, sparse=True), line()), torch.tensor([1, 1])
    optimizer = fusestep.Adagrad(table.parameters(), sum_duplicates=False)
    table(ids).sum().backward()
    with pytest.raises(ValueError, match="parameter 0: sum_duplicates=False cannot go with"):
        optimizer.step()
    table.weight.register_hook(lambda grad: None)
    with pytest.warns(UserWarning, match="makes its gradient dense"):
        table(ids).sum().backward()

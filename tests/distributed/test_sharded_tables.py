"""`shard_table`: each rank feeds its own batch, and the result is that of one process."""

import copy
import pickle
import warnings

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
from torch.utils.checkpoint import checkpoint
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
        scaler.step(optimizer)
        scaler.update()
        assert table.weight.grad._value.dense is None
        table.zero_grad()
    assert scaler.get_scale() == 2
    assert_close(whole(table.weight)[:, 0], torch.tensor([-1] * 3 + [0] * 6).bfloat16())


@on_ranks(3)
def test_its_gradient_is_not_taken_for_dense_by_the_warning_about_lazy():
    table = fusestep.shard_table(nn.Embedding(9, 4, sparse=True), line())
    optimizer = fusestep.Adam(table.parameters(), lazy=True)
    table(torch.tensor([1])).sum().backward()
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.step()
    assert not caught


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
    expected = whole(table.weight).detach() - torch.tensor([[1, 1, 1, 0, 3]]).T
    torch.optim.SGD(table.parameters(), lr=1, momentum=0.5, foreach=dist.get_rank() == 0).step()
    assert_close(whole(table.weight), expected)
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
    with pytest.raises(ValueError, match="not sharded yet"):
        fusestep.shard_table(fusestep.shard_table(table, line()), line())


@pytest.mark.parametrize("library", [fusestep, torch.optim], ids=["ours", "torch"])
def test_no_tied_layer_and_no_earlier_optimizer_trains_the_old_weight(library):
    run_on_ranks(2, train_the_old_weight, rule=library.SGD)


def train_the_old_weight(rule):
    table, head = nn.Embedding(5, 2), nn.Linear(2, 5)
    head.weight, optimizer = table.weight, rule(table.parameters(), lr=1)
    fusestep.shard_table(table, line())
    with pytest.raises(ValueError, match="a tied layer"):
        head(table(torch.tensor([0]))).sum().backward()
    with pytest.raises(ValueError, match="call it first"):
        optimizer.step()


@on_ranks(2)
def test_bad_offsets_on_one_rank_are_an_error_on_all():
    table = fusestep.shard_table(nn.EmbeddingBag(10, 2, sparse=True), line())
    with pytest.raises(ValueError, match="rank 1 looks up bags that PyTorch refuses"):
        table(torch.tensor([3, 4]), torch.tensor([dist.get_rank()]))


def unscaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", 8.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(optimizer)


def add_dense(model, _):
    model[0].weight.square().sum().backward()


USES = {
    "dropped": lambda model, _: model.zero_grad(),
    "zeroed": lambda model, _: model.zero_grad(set_to_none=False),
    "norm": lambda model, _: whole(model[0].weight.grad.norm()),
    "halved": lambda model, _: model[0].weight.grad.mul_(0.5).sum().numel(),
    "replaced": lambda model, _: setattr(model[0].weight, "grad", model[0].weight.grad / 3),
    "unscaled": unscaled,
    "dense": add_dense,
}


@pytest.mark.parametrize("use", USES)
@on_ranks(2)
def test_any_use_of_the_gradient_gives_one_processs_lazy_step(use):
    twin = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.LayerNorm(2)).double()
    fusestep.shard_table((model := copy.deepcopy(twin))[0], line())
    results = []
    for each in (twin, model):
        optimizer = fusestep.AdamW(each.parameters(), 0.1, eps=1, weight_decay=1)
        for ids in ([1, 8, 8], [0, 1], [4]):
            each[0](torch.tensor(ids)).sin().sum().backward()
            each[1](torch.arange(2.0).double()).sum().backward()
            if len(ids) == 2:
                each[0].weight.grad = (
                    each[0].weight.grad.coalesce() if each is twin else each[0].weight.grad
                )
                results.append(USES[use](each, optimizer))
        optimizer.step()
    assert_close(*results)
    assert_same_params(model.parameters(), twin.parameters(), **TIGHT)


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


class Negatives(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(6, 2, sparse=True)

    def forward(self, ids, is_checkpointed):
        run = lambda: self.bag(ids).sin()  # noqa: E731
        return checkpoint(run, use_reentrant=False) if is_checkpointed else run()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("finds_unused", [False, True])
@on_ranks(2)
def test_under_ddp_fused_lookups_give_what_plain_ones_give(is_checkpointed, finds_unused):
    models = [plain := Negatives(), copy.deepcopy(plain)]
    for model in models:
        optimizer = fusestep.Adagrad(model.parameters(), 0.1)
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        optimizer.fuse_lookups(nn.Identity() if model is plain else wrapped)
        for step in range(3):
            ids = torch.tensor([[dist.get_rank(), step]])
            (wrapped(ids, is_checkpointed) * model.bag(ids + 3)).sum().backward()
            if step == 1:
                dist.all_reduce(model.bag.weight.grad)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
    assert_close(*(x.bag.weight for x in models))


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
    with pytest.raises(RuntimeError, match="would update every row"):
        table(ids).sum().backward()

"""torch.distributed.checkpoint, and its state-dict helpers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks, run_on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Shard
from twins import (
    EXACT,
    RULES,
    TIGHT,
    WRAPPERS,
    assert_same_params,
    assert_same_state,
    fsdp,
    line,
    mlp,
    placed,
    placed_like,
    train,
)

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

INT8 = {"state_dtype": torch.int8}
# Parameters' dtype, and options.
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "32 master bits": (torch.bfloat16, {"master_bits": 32}),
    "int8 and 24 master bits": (torch.bfloat16, INT8 | {"master_bits": 24}),
}
# The first is large enough for int8 blocks, and the last never has a gradient.
SHAPES = [(25, 200), (1, 3), (5,), (4, 2)]


def build(dtype, shapes=SHAPES, dim=0, sharded=True):
    """In the test's own process, the parameters are always plain."""
    generator = torch.Generator().manual_seed(0)
    mesh, placements = (line(), [Shard(dim)]) if sharded and dist.is_initialized() else (None, None)
    tensors = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return nn.ParameterList(placed(tensor, mesh, placements) for tensor in tensors)


def advance(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in list(model)[:-1]:
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            param.grad = placed_like(grad, param)
        optimizer.step()
        optimizer.zero_grad()


def save(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)


def load(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


def begin(rule, dtype, options, path, **layout):
    model = build(dtype, **layout)
    optimizer = fusestep.create(rule, model.parameters(), **options)
    advance(model, optimizer, [1, 2])
    save(model, optimizer, path)


def resume(rule, dtype, options, path):
    model, twin = build(dtype), build(dtype, sharded=False)
    optimizer, unbroken = (fusestep.create(rule, x.parameters(), **options) for x in (model, twin))
    load(model, optimizer, path)
    advance(model, optimizer, [3, 4])
    advance(twin, unbroken, [1, 2, 3, 4])
    assert_same_params(model, twin, **EXACT)
    assert_same_state(optimizer, unbroken, **TIGHT)


def check_resuming(rule, format, path):
    dtype, options = FORMATS[format]
    arguments = {"rule": rule, "dtype": dtype, "options": options, "path": path}
    run_on_ranks(2, begin, **arguments)
    run_on_ranks(3, resume, **arguments)
    resume(**arguments)


@pytest.mark.parametrize("format", ["float32", "int8 and 24 master bits"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(27)
def test_every_rule_saved_on_two_ranks_goes_on_on_three_and_on_one(rule, format, tmp_path):
    check_resuming(rule, format, tmp_path)


@pytest.mark.parametrize("format", list(FORMATS)[1:-1])
def test_the_other_storage_formats_go_on_too(format, tmp_path):
    check_resuming("AdamW", format, tmp_path)


def test_an_unsharded_run_goes_on_sharded(tmp_path):
    dtype, options = FORMATS["int8 and 24 master bits"]
    begin("AdamW", dtype, options, tmp_path)
    run_on_ranks(3, resume, rule="AdamW", dtype=dtype, options=options, path=tmp_path)


@pytest.mark.parametrize("rule", ["AdamW", "RowwiseAdagrad"])
@on_ranks(4)
def test_from_fsdp_over_tensor_parallel_to_hsdp(rule, tmp_path):
    twin = mlp()
    first, second = copy.deepcopy(twin), mlp()
    shares = WRAPPERS["fsdp over tp"](first), WRAPPERS["hsdp"](second)
    optimizers = [fusestep.create(rule, x.parameters()) for x in (first, second, twin)]
    train(first, optimizers[0], [0, 1], shares[0])
    save(first, optimizers[0], tmp_path)
    load(second, optimizers[1], tmp_path)
    train(second, optimizers[1], [2], shares[1])
    train(twin, optimizers[2], range(3))
    assert_same_params(second.parameters(), twin.parameters(), **TIGHT)


# These have int8 state when they are whole, and wide state when they are sharded.
CUT_BLOCKS = {
    "vector": {"shapes": [(5000,), (2,)]},
    "columns": {"shapes": [(25, 200), (2, 2)], "dim": 1},
}


@pytest.mark.parametrize("to_sharded", [False, True])
@pytest.mark.parametrize("layout", CUT_BLOCKS)
@on_ranks(2)
def test_blocks_that_a_shard_would_cut_are_refused(layout, to_sharded, tmp_path):
    begin("AdamW", torch.float32, INT8, tmp_path, sharded=not to_sharded, **CUT_BLOCKS[layout])
    model = build(torch.float32, sharded=to_sharded, **CUT_BLOCKS[layout])
    with pytest.raises(dcp.CheckpointException, match=r"(Missing key|Size mismatch).*exp_avg"):
        load(model, fusestep.AdamW(model.parameters(), **INT8), tmp_path)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [(INT8, {}), ({}, INT8), ({"master_bits": 24}, {"master_bits": 32})],
    ids=str,
)
@on_ranks(2)
def test_codes_of_another_storage_format_are_refused(saved, loaded, tmp_path):
    begin("AdamW", torch.bfloat16, saved, tmp_path)
    model = build(torch.bfloat16)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key|Size mismatch"):
        load(model, fusestep.AdamW(model.parameters(), **loaded), tmp_path)


@pytest.mark.parametrize("to_sharded", [False, True])
@pytest.mark.parametrize("layout", CUT_BLOCKS)
@on_ranks(2)
def test_a_wide_checkpoint_is_the_way_through(layout, to_sharded, tmp_path):
    def narrow_and_wide(sharded):
        model = build(torch.float32, sharded=sharded, **CUT_BLOCKS[layout])
        dtypes = (torch.int8, torch.float32)
        return model, *(fusestep.AdamW(model.parameters(), state_dtype=x) for x in dtypes)

    first, narrow, wide = narrow_and_wide(not to_sharded)
    advance(first, narrow, [1, 2])
    wide.load_state_dict(narrow.state_dict())
    save(first, wide, tmp_path)

    second, resumed, loaded = narrow_and_wide(to_sharded)
    load(second, loaded, tmp_path)
    resumed.load_state_dict(loaded.state_dict())

    # The same conversion without shards or files.
    _, expected, _ = narrow_and_wide(to_sharded)
    full = get_optimizer_state_dict(first, wide, options=StateDictOptions(full_state_dict=True))
    expected.load_state_dict(full)
    assert_same_state(loaded, wide, **EXACT)
    assert_same_state(resumed, expected, **EXACT)


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "YellowFin", "GlobalYellowFin"])
@on_ranks(2)
def test_asking_for_state_before_training_changes_nothing(rule):
    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    share, _ = map(fsdp, models)
    asked, left_alone = (fusestep.create(rule, x.parameters()) for x in models)
    state = get_optimizer_state_dict(models[0], asked)
    set_optimizer_state_dict(models[0], asked, state)
    for model, optimizer in zip(models, (asked, left_alone), strict=True):
        train(model, optimizer, range(3), share)
    assert_same_params(*(x.parameters() for x in models), **EXACT)
    assert_same_state(asked, left_alone, **EXACT)


HELPER_OPTIONS = {
    "sharded": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    "flat": {"flatten_optimizer_state_dict": True},
}


@pytest.mark.parametrize("helper", HELPER_OPTIONS)
@pytest.mark.parametrize("rule", ["AdamW", "GlobalYellowFin", "RowwiseAdagrad", "Lion"])
@pytest.mark.sampled(3)
@on_ranks(2)
def test_get_and_set_with_every_option(rule, helper):
    dtype, storage = FORMATS["32 master bits" if rule == "Lion" else "int8 and 24 master bits"]
    options, model = StateDictOptions(**HELPER_OPTIONS[helper]), build(dtype)
    trained, fresh = (fusestep.create(rule, model.parameters(), **storage) for _ in range(2))
    trained.param_groups[0]["lr"] = 0.125
    advance(model, trained, [1, 2])
    state = get_optimizer_state_dict(model, trained, options=options)
    set_optimizer_state_dict(model, fresh, state, options=options)
    assert fresh.param_groups[0]["lr"] == 0.125
    assert_same_state(fresh, trained, **EXACT)


@on_ranks(2)
def test_pipeline_stages_share_a_flat_checkpoint(tmp_path):
    options, rank = StateDictOptions(**HELPER_OPTIONS["flat"]), str(dist.get_rank())
    stages = nn.ModuleDict({name: build(torch.float32, sharded=False) for name in "01"})
    mine = nn.ModuleDict({rank: stages[rank]})
    optimizer = fusestep.AdamW(mine.parameters(), max_grad_norm=1, process_group=dist.group.WORLD)
    joined = fusestep.AdamW(stages.parameters(), max_grad_norm=1)
    advance(mine[rank], optimizer, [1, 2])
    save(mine, optimizer, tmp_path, options)
    load(stages, joined, tmp_path, options)
    assert [joined.state[x].get("step", 0) for x in stages.parameters()] == [2, 2, 2, 0] * 2
    for param in list(mine.parameters())[:-1]:
        assert torch.equal(joined.state[param]["exp_avg"], optimizer.state[param]["exp_avg"])


@pytest.mark.parametrize(
    ("rule", "options"), [("AdamW", {}), ("RMSprop", {}), ("SGD", {"momentum": 0.9})], ids=str
)
@on_ranks(2)
def test_a_checkpoint_of_torch_optim_goes_on(rule, options, tmp_path):
    first, second = mlp(), mlp()
    share, _ = map(fsdp, (first, second))
    theirs = getattr(torch.optim, rule)(first.parameters(), **options)
    ours = fusestep.create(rule, second.parameters(), **options)
    train(first, theirs, [0, 1], share)
    save(first, theirs, tmp_path)
    if rule == "SGD":  # torch's keeps no step, and dcp.load insists on every key that it is given
        reader = torch.optim.SGD(second.parameters(), **options)
        load(second, reader, tmp_path)
        ours.load_state_dict(reader.state_dict())
    else:
        load(second, ours, tmp_path)
    train(first, theirs, [2, 3], share)
    train(second, ours, [2, 3], share)
    assert_same_params(second.parameters(), first.parameters(), **TIGHT)

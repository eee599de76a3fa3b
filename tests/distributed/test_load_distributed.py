"""`load_distributed` takes what PyTorch's own calls cannot, and those need no hook."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import others
from checkpoints.runs import RECODING
from oracle import snapshot
from ranks import run_on_ranks
from test_resharding import INT8, advance, build, load, save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from twins import EXACT, assert_same_params

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
SHAPES = [(25, 200), (4200,), (5, 3), (4, 2)]
# The writer's class and options, and the reader's options.
CHANGES = {
    "an added option": (fusestep.AdamW, {}, {"max_grad_norm": 1.0, "ema_decay": 0.5}),
    "a saved option": (fusestep.AdamW, {"caution": True, "ema_decay": 0.5}, {}),
    "to int8": (fusestep.AdamW, {}, INT8),
    "from int8": (fusestep.AdamW, INT8, {}),
    "int8": (fusestep.AdamW, INT8, INT8),
    "rows and columns": (fusestep.Adafactor, {"lr": torch.tensor(0.1)}, {}),
    "shared state": (fusestep.Prodigy, {"d0": 0.01}, {}),
    "torch's": (torch.optim.AdamW, {}, {"max_grad_norm": 1.0}),
    "torch's without a count": (torch.optim.SGD, {"momentum": 0.5}, {}),
}


def written(change):
    rule, options, _ = CHANGES[change]
    model = build(torch.float32, SHAPES, sharded=False)
    advance(model, optimizer := rule(model.parameters(), **options), [1, 2])
    return model, optimizer


def go_on(change, path):
    twin, source = written(change)
    model = build(torch.float32, SHAPES)
    rule = getattr(fusestep, type(source).__name__)
    optimizer, reference = (rule(x.parameters(), **CHANGES[change][2]) for x in (model, twin))
    assert fusestep.load_distributed(model, optimizer, path) is None
    reference.load_state_dict(source.state_dict())
    advance(model, optimizer, [3])
    advance(twin, reference, [3])
    # A sharded vector cannot keep int8 state, and goes on in bfloat16.
    assert_same_params(model, twin, rtol=0, atol=1e-4 if "int8" in change else 1e-6)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(3)
def test_it_loads_what_load_state_dict_would(change, is_flat, tmp_path):
    save(*written(change), tmp_path, FLAT if is_flat else None)
    go_on(change, tmp_path)
    run_on_ranks(2, go_on, change=change, path=tmp_path)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (torch.optim.AdamW, fusestep.AdamW),
        *((x, x) for x in (fusestep.AdamW, fusestep.Prodigy, fusestep.AdamWScheduleFree)),
    ],
)
def test_a_flat_checkpoint_needs_no_hook(writer, reader, tmp_path):
    twin, model = (build(torch.float32) for _ in range(2))
    for each in (twin, model):
        each[-1].requires_grad_(False)
    advance(twin, source := writer(twin.parameters(), lr=0.1), [1, 2])
    save(twin, source, tmp_path, FLAT)
    load(model, optimizer := reader(model.parameters()), tmp_path, FLAT)
    advance(model, optimizer, [3])
    advance(twin, source, [3])
    assert_same_params(model, twin)


def test_other_keys_other_orders_and_other_optimizers_beside_it(tmp_path):
    twin, model = (build(torch.float32, [(3,)] * 4) for _ in range(2))
    sources = fusestep.Adam([twin[0], twin[1]], lr=0.1), fusestep.Lion([twin[2]])
    advance(twin, sources[0], [1])
    weights, state = get_state_dict(twin, sources)
    dcp.save({"app": {"net": weights, "optim": state}}, checkpoint_id=tmp_path)
    optimizer = fusestep.Adam([model[1], model[0]])
    with pytest.raises(ValueError, match=r"nothing under 'model', but has \['app'\]"):
        fusestep.load_distributed(model, optimizer, tmp_path)
    keys = {"model_key": "app.net", "optimizer_key": "app.optim"}
    fusestep.load_distributed(model, optimizer, tmp_path, **keys)
    advance(model, optimizer, [2])
    advance(twin, sources[0], [2])
    assert_same_params(model, twin, **EXACT)


def test_what_does_not_fit_changes_nothing(tmp_path):
    twin = build(torch.float32)
    groups = [{"params": list(twin)[:2], "lr": 0.5}, {"params": list(twin)[2:]}]
    advance(twin, source := fusestep.Adam(groups), [1])
    save(twin, source, tmp_path)
    for rule, shapes, cause in (
        (fusestep.Adam, [(3,)] * 4, "0 has shape"),
        (fusestep.Adam, [x.shape for x in twin], "groups with different values"),
        (lambda x: fusestep.RMSprop([next(x)]), [x.shape for x in twin], "another optimizer"),
    ):
        before = snapshot(optimizer := rule((model := build(torch.float32, shapes)).parameters()))
        with pytest.raises(ValueError, match=cause):
            fusestep.load_distributed(model, optimizer, tmp_path)
        assert snapshot(optimizer) == before


def test_the_average_of_a_frozen_layer_is_loaded_or_missed_aloud(tmp_path):
    twin, model = (build(torch.float32) for _ in range(2))
    source, optimizer = (fusestep.SGD(x.parameters(), 0.1, ema_decay=0.5) for x in (twin, model))
    advance(twin, source, [1])
    for each in (twin, model):
        each[0].requires_grad_(False)
    save(twin, source, tmp_path)
    with pytest.raises(ValueError, match="load_distributed"):
        load(model, optimizer, tmp_path)
    fusestep.load_distributed(model, optimizer, tmp_path)
    optimizer.eval()
    source.eval()
    assert_same_params(model, twin, **EXACT)


def open_older_codes(shard_dim):
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    saved = torch.load(others.FOLDER / "int8-codings.pt", weights_only=True)
    for state_dtype, error in ((torch.float32, 0), (torch.int8, RECODING)):
        wholes = (torch.zeros(x, dtype=torch.bfloat16) for x in ((4100,), (3, 34, 41)))
        model = torch.nn.ParameterList(
            distribute_tensor(x, mesh, [Shard(min(shard_dim, x.dim() - 1))]) for x in wholes
        )
        optimizer = others.Codings(model.parameters(), state_dtype=state_dtype)
        fusestep.load_distributed(model, optimizer, others.FOLDER / "int8-codings")
        wide = others.Codings(model.parameters(), state_dtype=torch.float32)
        wide.load_state_dict(optimizer.state_dict())
        for index, param in enumerate(model):
            for key in ("plain", "divisor", "squares"):
                found, expected = wide.state[param][key].full_tensor(), saved["decoded"][index][key]
                torch.testing.assert_close(found, expected, rtol=error, atol=0, equal_nan=True)


@pytest.mark.parametrize(("ranks", "shard_dim"), [(2, 0), (4, 0), (2, 1), (2, 2)])
@pytest.mark.sampled(4)
def test_it_opens_older_int8_codes_under_any_sharding(ranks, shard_dim):
    run_on_ranks(ranks, open_older_codes, shard_dim=shard_dim)

"""Every release opens an earlier one's pickles, distributed checkpoints and users' rules."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.others import FOLDER, Codings, Unmarked, advance, sharded_run
from checkpoints.record import AFTER
from checkpoints.runs import INT8_SHARE, assert_recoded, in_float32, parameters, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import fusestep

EXACT = {"rtol": 0, "atol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def assert_continues(start, recorded, result, share):
    start, recorded, result = (
        torch.cat([x.detach().flatten() for x in weights]) for weights in (start, recorded, result)
    )
    assert (result - recorded).norm() < share * (recorded - start).norm() + 1e-7 * start.norm()


def through_pytorch(model, optimizer, path, **options):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path, **options)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.parametrize(("name", "share"), [("AdamW", INT8_SHARE), ("GlobalYellowFin", 1e-4)])
def test_a_pickled_optimizer(name, share):
    saved = torch.load(FOLDER / "pickled.pt", weights_only=True)[name]
    optimizer = pickle.loads(saved["optimizer"])
    found, expected = optimizer.state_dict(), saved["state_dict"]
    if name == "AdamW":
        assert_recoded(optimizer, expected)
    else:
        assert_close(found["state"], expected["state"], **EXACT)
    assert found["param_groups"] == expected["param_groups"]
    assert optimizer.skipped_steps == (name == "AdamW")
    assert_close(optimizer.master_weights(), saved["master_weights"], **EXACT)
    result = train(optimizer, AFTER).master_weights()
    assert_continues(saved["master_weights"], saved["result"], result, share)


def test_a_distributed_checkpoint_of_two_ranks():
    saved = torch.load(FOLDER / "distributed.pt", weights_only=True)
    model, optimizer = sharded_run(torch.zeros_like)
    fusestep.load_distributed(model, optimizer, FOLDER / "distributed")
    assert_recoded(optimizer, optimizer.state_dict() | {"state": saved["state"]})
    assert_close(optimizer.master_weights(), saved["master_weights"], **EXACT)
    advance(model, optimizer, AFTER, torch.clone)
    result = optimizer.master_weights()
    assert_continues(saved["master_weights"], saved["result"], result, INT8_SHARE)


def test_pytorchs_own_calls_refuse_older_int8_codes():
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*_range"):
        through_pytorch(*sharded_run(torch.zeros_like), FOLDER / "distributed")
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match=r"codes but no ranges.*load_distributed"):
        through_pytorch(*sharded_run(torch.zeros_like), FOLDER / "distributed", planner=planner)


def test_a_users_rule_with_unmarked_int8_state():
    saved = torch.load(FOLDER / "unmarked-int8.pt", weights_only=True)
    start = [x.detach().clone() for x in saved["params"]]
    optimizer = Unmarked(saved["params"], state_dtype=torch.int8)
    wide = in_float32(optimizer, saved["optimizer"])
    assert_close(wide.state_dict()["state"], saved["decoded"], **EXACT)

    optimizer.load_state_dict(saved["optimizer"])
    assert_recoded(optimizer, saved["optimizer"])
    assert_continues(start, saved["result"], train(optimizer, AFTER).master_weights(), INT8_SHARE)


def test_a_distributed_checkpoint_of_unmarked_int8_state(tmp_path):
    saved = torch.load(FOLDER / "unmarked-int8.pt", weights_only=True)
    entries = {str(key): x for key, x in saved["optimizer"]["state"].items()}
    groups = [saved["optimizer"]["param_groups"][0] | {"params": list(entries)}]
    dcp.save({"optimizer": {"state": entries, "param_groups": groups}}, checkpoint_id=tmp_path)

    model = torch.nn.ParameterList(saved["params"])
    optimizer = Unmarked(model.parameters(), state_dtype=torch.int8)
    fusestep.load_distributed(model, optimizer, tmp_path, model_key=None)
    assert_recoded(optimizer, saved["optimizer"])


def with_every_coding(state_dtype):
    model = torch.nn.ParameterList(parameters(torch.bfloat16, [(4100,), (3, 34, 41)]))
    return model, Codings(model.parameters(), state_dtype=state_dtype)


@pytest.mark.parametrize("way", ["plain", "distributed"])
def test_every_older_coding_decodes_as_it_did(way):
    saved = torch.load(FOLDER / "int8-codings.pt", weights_only=True)
    runs = (_, wide), (_, narrow) = list(map(with_every_coding, (torch.float32, torch.int8)))
    for model, optimizer in runs:
        if way == "plain":
            optimizer.load_state_dict(saved["optimizer"])
        else:
            fusestep.load_distributed(model, optimizer, FOLDER / "int8-codings")
    assert_close(wide.state_dict()["state"], saved["decoded"], **EXACT, equal_nan=True)
    assert_recoded(narrow, saved["optimizer"])
    assert_close(narrow.state_dict()["state"], pickle.loads(saved["pickle"]).state_dict()["state"])


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "'plain:signed_range' must be"), (torch.ones(3, 34, 1), r"has shape \(3, 34, 1\)")],
)
def test_older_codes_without_their_scales_are_refused(scales, message):
    saved = torch.load(FOLDER / "int8-codings.pt", weights_only=True)["optimizer"]
    saved["state"][1]["plain:scale"] = scales
    with pytest.raises(ValueError, match=message):
        with_every_coding(torch.int8)[1].load_state_dict(saved)

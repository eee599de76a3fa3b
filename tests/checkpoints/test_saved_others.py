"""Every release opens an earlier one's pickles, distributed checkpoints and users' rules."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.others import FOLDER, Unmarked, advance, sharded_run
from checkpoints.record import AFTER
from checkpoints.runs import train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

EXACT = {"rtol": 0, "atol": 0}


def assert_continues(start, recorded, result, share):
    start, recorded, result = (
        torch.cat([x.detach().flatten() for x in weights]) for weights in (start, recorded, result)
    )
    assert (result - recorded).norm() < share * (recorded - start).norm() + 1e-7 * start.norm()


@pytest.mark.parametrize(("name", "share"), [("AdamW", 1e-2), ("GlobalYellowFin", 1e-4)])
def test_a_pickled_optimizer(name, share):
    saved = torch.load(FOLDER / "pickled.pt", weights_only=True)[name]
    optimizer = pickle.loads(saved["optimizer"])
    found, expected = optimizer.state_dict(), saved["state_dict"]
    assert_close(found["state"], expected["state"], **EXACT)
    assert found["param_groups"] == expected["param_groups"]
    assert optimizer.skipped_steps == (name == "AdamW")
    assert_close(optimizer.master_weights(), saved["master_weights"], **EXACT)
    result = train(optimizer, AFTER).master_weights()
    assert_continues(saved["master_weights"], saved["result"], result, share)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_two_ranks():
    saved = torch.load(FOLDER / "distributed.pt", weights_only=True)
    model, optimizer = sharded_run(torch.zeros_like)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / "distributed")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert_close(optimizer.state_dict()["state"], saved["state"], **EXACT)
    assert_close(optimizer.master_weights(), saved["master_weights"], **EXACT)
    advance(model, optimizer, AFTER, torch.clone)
    assert_continues(saved["master_weights"], saved["result"], optimizer.master_weights(), 1e-2)


def test_a_users_rule_with_unmarked_int8_state():
    saved = torch.load(FOLDER / "unmarked-int8.pt", weights_only=True)
    start = [x.detach().clone() for x in saved["params"]]
    wide = Unmarked([x.clone().requires_grad_() for x in start])
    wide.load_state_dict(saved["optimizer"])
    assert_close(wide.state_dict()["state"], saved["decoded"], **EXACT)

    optimizer = Unmarked(saved["params"], state_dtype=torch.int8)
    optimizer.load_state_dict(saved["optimizer"])
    assert_continues(start, saved["result"], train(optimizer, AFTER).master_weights(), 1e-2)

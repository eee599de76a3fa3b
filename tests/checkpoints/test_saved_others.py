"""Every release opens an earlier one's pickles, distributed checkpoints and users' rules."""

import pickle
from typing import Annotated

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.others import FOLDER, Unmarked, advance, sharded_run
from checkpoints.record import AFTER
from checkpoints.runs import copies, parameters, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import fusestep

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


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_unmarked_int8_state_is_read_through_the_marker(tmp_path):
    class AsItWas(Unmarked):
        def update(self, p, g, m, v: Annotated[torch.Tensor, fusestep.State(nonnegative=False)]):
            super().update(p, g, m, v)

    def built(rule):
        model = torch.nn.ParameterList(parameters(shapes=[x.shape for x in saved["params"]]))
        return model, rule(model.parameters(), state_dtype=torch.int8)

    def load(model, optimizer):
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    saved = torch.load(FOLDER / "unmarked-int8.pt", weights_only=True)
    entries = {str(key): x for key, x in saved["optimizer"]["state"].items()}
    groups = [saved["optimizer"]["param_groups"][0] | {"params": list(entries)}]
    dcp.save({"optimizer": {"state": entries, "param_groups": groups}}, checkpoint_id=tmp_path)

    model, optimizer = built(Unmarked)
    with pytest.raises(dcp.CheckpointException, match="v:root_scale"):
        load(model, optimizer)
    load(model, reader := AsItWas(model.parameters(), state_dtype=torch.int8))
    optimizer.load_state_dict(reader.state_dict() | {"fusestep": {}})
    direct = Unmarked(copies(optimizer), state_dtype=torch.int8)
    direct.load_state_dict(saved["optimizer"])
    assert_close(optimizer.state_dict()["state"], direct.state_dict()["state"], **EXACT)

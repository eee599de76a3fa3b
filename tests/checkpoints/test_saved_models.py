"""Format 1's averages, options and recipes go on as they did, however they were saved."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.models import FOLDER, RUNS, advance, built
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def plain(case, saved):
    model, optimizer = built(case)
    if case == "own-key":
        del optimizer.param_groups[1]["caution"]
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def pickled(case, saved):
    return pickle.loads(saved["pickle"])


def distributed(case, saved):
    fusestep.load_distributed(*(run := built(case)), FOLDER / case)
    return run


def through_pytorch(case, saved):
    weights, state = get_state_dict(*(run := built(case)))
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / case)
    set_state_dict(*run, model_state_dict=weights, optim_state_dict=state)
    return run


WAYS = [(case, way) for case in RUNS for way in (plain, pickled)]
WAYS += [(case, distributed) for case in RUNS if (FOLDER / case).exists()]
WAYS += [(case, through_pytorch) for case in ("lion", "muon-adamw", "unmarked-int8")]


@pytest.mark.parametrize(("case", "way"), WAYS)
def test_it_continues_to_the_recorded_weights_and_average(case, way):
    saved = torch.load(FOLDER / f"{case}.pt", weights_only=True)
    result = advance(*way(case, saved), range(5, 8))
    assert_close(result, saved["result"], rtol=0, atol=2e-3 if "int8" in case else 2e-5)


def test_a_pickled_scheduler():
    scheduler = pickle.loads(torch.load(FOLDER / "scheduler.pt", weights_only=True)["pickle"])
    scheduler.optimizer.step()
    scheduler.step()
    assert scheduler.optimizer.param_groups[0]["lr"] == 0.1

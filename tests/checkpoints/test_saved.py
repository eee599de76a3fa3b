"""Every release opens the checkpoints of earlier ones."""

import pytest
import torch
from checkpoints.record import AFTER, CASES, FOLDER
from checkpoints.runs import assert_recoded, in_float32, train
from torch.testing import assert_close

import fusestep


def test_every_rule_has_a_saved_checkpoint():
    assert {path.stem for path in FOLDER.glob("*.pt")} == CASES.keys()


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("case", CASES)
def test_it_opens_whole_and_continues_to_the_recorded_result(case, backend):
    name, dtype, _, storage = CASES[case]
    saved = torch.load(FOLDER / f"{case}.pt", weights_only=True)
    checkpoint = saved["optimizer"]
    assert checkpoint["fusestep"]["format"] == 1

    optimizer = fusestep.create(name, saved["params"], **storage)
    optimizer.load_state_dict(checkpoint)
    state = optimizer.state_dict()["state"]
    if case == "AdamW-int8":  # its codes change, so it goes on from the numbers that they stood for
        assert_recoded(optimizer, checkpoint)
        optimizer = in_float32(optimizer, checkpoint)
        checkpoint = optimizer.state_dict()
        state = checkpoint["state"]
    kept = {i: {key: state[i][key] for key in entry} for i, entry in checkpoint["state"].items()}
    # Prodigy now saves two states flat, as prodigyopt does.
    for entry, param in zip(kept.values(), saved["params"], strict=False):
        entry |= {key: entry[key].view_as(param) for key in ("s", "p0") if name == "Prodigy"}
    assert_close(kept, checkpoint["state"], rtol=0, atol=0)
    assert_close(optimizer.master_weights(), saved["master_weights"], rtol=0, atol=0)
    (group,) = checkpoint["param_groups"]
    assert group.items() <= optimizer.state_dict()["param_groups"][0].items()

    with fusestep.backend(backend):
        train(optimizer, AFTER)
    # Another CPU may round a last bit differently, and in narrow storage that can flip a code.
    # So the error is measured against the distance moved, over all elements together.
    start, recorded, result = (
        torch.cat([weight.flatten() for weight in weights])
        for weights in (saved["master_weights"], saved["result"], optimizer.master_weights())
    )
    share = 1e-2 if storage or dtype != torch.float32 else 1e-4
    assert (result - recorded).norm() < share * (recorded - start).norm() + 1e-7 * start.norm()

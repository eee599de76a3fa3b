"""A checkpoint of `MuonAdamW` keeps the choice of rules and matrices that it was saved with."""

import copy
import operator
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import models
from checkpoints.runs import through_file
from networks import ActorCritic, mlp
from oracle import snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.testing import assert_close

import fusestep
from fusestep import Combined, MuonAdamW
from fusestep.parameters.groups import PART

EXACT = {"rtol": 0, "atol": 0}
CHOICES = {
    "usual": {},
    "a head in Muon": {"muon": "actor.4.weight"},
    "swapped": {"muon": "actor.4.weight", "adamw": "actor.2.weight"},
    "no Muon": {"adamw": "*"},
    "split": {"patterns": {"actor.0.weight": {"split": 2}}},
}


def started(choice="usual", model=None, **options):
    torch.manual_seed(0)
    model = copy.deepcopy(model) or ActorCritic()
    return model, MuonAdamW(model, **CHOICES[choice], **options)


def rules(optimizer):
    return {name: x.rule for name, x in optimizer.choices.items()}


def assert_go_on_alike(first, second):
    assert_close(*(models.advance(*x, range(2, 4)) for x in (first, second)), **EXACT)


def by_names(model, optimizer):
    """As a distributed checkpoint has it: no header, and names for keys."""
    return copy.deepcopy(get_optimizer_state_dict(model, optimizer))


@pytest.mark.parametrize("save", [lambda _, x: through_file(x.state_dict()), by_names])
@pytest.mark.parametrize(
    ("saved", "given"),
    [*((x, "usual") for x in list(CHOICES)[1:]), *(("usual", x) for x in list(CHOICES)[1:])],
)
def test_it_resumes_as_it_ran(saved, given, save):
    models.advance(*(run := started(saved, lr=0.05, max_grad_norm=1.0)), range(2))
    model, optimizer = started(given, run[0])
    models.advance(model, optimizer, [7])
    model.load_state_dict(run[0].state_dict())
    assert optimizer.load_state_dict(save(*run)) is None
    assert rules(optimizer) == rules(run[1])
    groups = (x.state_dict()["param_groups"] for x in (optimizer, run[1]))
    assert operator.eq(*([x | {PART: 0} for x in its] for its in groups))
    assert_go_on_alike(run, pickle.loads(pickle.dumps((model, optimizer))))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saved", ["swapped", "no Muon", "split"])
def test_load_distributed_adopts_the_choice(saved, tmp_path):
    models.advance(*(run := started(saved)), range(2))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(*run), strict=True)), checkpoint_id=tmp_path
    )
    fusestep.load_distributed(*(resumed := started()), tmp_path)
    assert rules(resumed[1]) == rules(run[1])
    assert_go_on_alike(run, resumed)


@pytest.mark.parametrize("choice", [{}, {"muon": "2.weight"}, {"adamw": "*"}], ids=str)
def test_format_1(choice):
    saved, model = torch.load(models.FOLDER / "muon-adamw.pt"), models.new_model()
    model.load_state_dict(saved["model"])
    optimizer = MuonAdamW(model, **choice)
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(models.advance(model, optimizer, range(5, 8)), saved["result"])


def test_format_1_pickled():
    saved = torch.load(models.FOLDER / "muon-adamw.pt")
    model, optimizer = pickle.loads(saved["pickle"])
    assert_close(models.advance(model, optimizer, range(5, 8)), saved["result"])
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10, max_momentum=0.5)
    assert optimizer.param_groups[1]["betas"] == (0.5, 0.95)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_format_1_distributed():
    model, optimizer = models.built("muon-adamw")
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=models.FOLDER / "muon-adamw")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    result = torch.load(models.FOLDER / "muon-adamw.pt")["result"]
    assert_close(models.advance(model, optimizer, range(5, 8)), result)


def test_a_flattened_one_of_the_same_choice():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    models.advance(*(run := started(cautious_decay=True)), range(2))
    saved = copy.deepcopy(get_optimizer_state_dict(*run, options=options))
    set_optimizer_state_dict(*(reader := started(model=run[0])), saved, options=options)
    assert reader[1].param_groups[0]["cautious_decay"]
    reader[1].param_groups[1]["cautious_decay"] = True  # an option of AdamW's, which it lacked
    assert_go_on_alike(run, reader)


def checkpointed(model):
    model.actor = checkpoint_wrapper(model.actor)
    return model


@pytest.mark.parametrize("wrap", [checkpointed, nn.Sequential])
def test_the_names_may_have_changed_under_a_wrapper(wrap):
    models.advance(*(run := started("swapped")), range(2))
    optimizer = MuonAdamW(model := wrap(copy.deepcopy(run[0])))
    optimizer.load_state_dict(run[1].state_dict())
    assert_go_on_alike(run, (model, optimizer))


def test_inside_a_combined_with_equal_names():
    def run(**choice):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(5, 3), mlp(3, 4, 4, 2), mlp(3, 4, 4, 2)])
        parts = MuonAdamW(model[1]), MuonAdamW(model[2], **choice)
        return model, Combined(fusestep.Adagrad(model[0].parameters()), *parts)

    models.advance(*(first := run(muon="4.weight")), range(2))
    model, optimizer = run()
    model.load_state_dict(first[0].state_dict())
    optimizer.load_state_dict(first[1].state_dict())
    assert_go_on_alike(first, (model, optimizer))


def test_what_the_checkpoint_lacks_stays_as_given():
    models.advance(*(run := started("no Muon")), range(2))
    _, optimizer = started(lr=(rate := torch.tensor(0.5)), state_dtype=torch.bfloat16)
    for group in optimizer.param_groups:
        group["max_grad_norm"] = 2.0
    saved = started("swapped", lr=0.25)[1].state_dict()
    for each in run[1].state_dict(), saved:
        optimizer.load_state_dict(each)
    for group in optimizer.param_groups:
        assert group["lr"] is rate
        assert (rate, group["max_grad_norm"], group["state_dtype"]) == (0.25, 2, torch.bfloat16)


@pytest.mark.parametrize("choice", ["swapped", "no Muon"])
def test_a_refusal_changes_nothing(choice):
    models.advance(*(writer := started(choice)), range(2))
    saved = writer[1].state_dict()
    saved["state"][0] = {key: torch.ones(7, 7) for key in saved["state"][0]}
    run, twin = started(), started()
    for each in run, twin:
        models.advance(*each, range(2))
    optimizer, groups = run[1], list(run[1].param_groups)
    for bad in saved, {"param_groups": 3}:
        with pytest.raises(ValueError, match="MuonAdamW cannot load this checkpoint"):
            optimizer.load_state_dict(bad)
    assert list(map(id, optimizer.param_groups)) == list(map(id, groups))
    assert (snapshot(optimizer), optimizer.choices) == (snapshot(twin[1]), twin[1].choices)
    assert_go_on_alike(run, twin)


def test_without_strict_the_users_patterns_win():
    models.advance(*(run := started("a head in Muon")), range(2))
    model = copy.deepcopy(run[0])
    model.gain = nn.Parameter(torch.ones(3))
    optimizer = MuonAdamW(model, adamw="critic.0.weight")
    left_out = optimizer.load_state_dict(run[1].state_dict(), strict=False)
    assert left_out.keys() == {"gain", "critic.0.weight"}
    assert optimizer.choices["actor.4.weight"] == ("Muon", "as in the checkpoint")
    assert optimizer.choices["critic.0.weight"].rule == "AdamW"
    assert len(optimizer.param_groups) == 2


def test_a_captured_step_keeps_its_rules():
    _, optimizer = started()
    optimizer._engine.was_captured = True
    with pytest.raises(ValueError, match="Load it before the capture"):
        optimizer.load_state_dict(started("swapped")[1].state_dict())

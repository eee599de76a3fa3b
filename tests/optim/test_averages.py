"""An average sees every step and every edit of the weights, and a checkpoint knows its mode."""

import copy
import math

import pytest
import schedulefree
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, train, wave
from oracle import snapshot
from torch import nn
from torch.testing import assert_close

import fusestep

AVERAGED = {
    "ema": lambda params: fusestep.AdamW(params, 0.1, ema_decay=0.8),
    "schedule-free": lambda params: fusestep.AdamWScheduleFree(params, 0.1),
}


@pytest.mark.parametrize("skips", [False, True])
def test_it_is_that_of_an_averaged_model(skips, device):
    params = parameters(device=device)
    optimizer = fusestep.SGD(params, 0.5, ema_decay=0.8, skip_nonfinite=skips)
    average = [x.detach().clone() for x in params]
    for step in range(6):
        params[1].requires_grad_(step < 2)
        for i, param in enumerate(params):
            has_gradient = param.requires_grad and (i < 2 or step > 2) and step != 4
            param.grad = (
                wave(param.shape, step + i, param.dtype).to(device) if has_gradient else None
            )
        optimizer.param_groups[0]["ema_decay"] = decay = 0.9 - step / 10
        if skips and step == 3:
            params[0].grad[0, 0] = math.inf
            optimizer.step()
            continue
        optimizer.step()
        for mean, param in zip(average, params, strict=True):
            mean.lerp_(param.detach().clamp_(-0.3 - step / 10, 0.3), 1 - decay)
    optimizer.eval()
    assert_close(params, average)


def test_steps_without_ema_decay_are_left_out_of_it():
    optimizer = fusestep.SGD(parameters(), 0.5, ema_decay=0.5)
    average = [x.detach() for x in copies(optimizer)]
    for step, decay in enumerate([0.5, None, None, 0.5]):
        optimizer.param_groups[0]["ema_decay"] = decay
        for mean, param in zip(average, params_of(train(optimizer, [step])), strict=True):
            mean.lerp_(param.detach(), decay or 0)
    optimizer.eval()
    assert_close(params_of(optimizer), average)


def through_data(model, weights):
    for param, weight in zip(model, weights.values(), strict=True):
        param.data.copy_(weight)


@pytest.mark.parametrize("kind", AVERAGED)
@pytest.mark.parametrize(
    ("has_switched", "load"),
    [(True, nn.Module.load_state_dict), (True, through_data), (False, nn.Module.load_state_dict)],
)
def test_weights_that_are_loaded_after_train_are_not_replaced(kind, has_switched, load):
    model = nn.ParameterList(parameters())
    optimizer, best = AVERAGED[kind](model.parameters()), copy.deepcopy(model.state_dict())
    train(optimizer, range(3))
    if has_switched:
        optimizer.eval()
    optimizer.train()
    load(model, best)
    with pytest.raises(RuntimeError, match=r"parameter 0 has changed since train\(\)"):
        optimizer.eval()
    assert_close(model.state_dict(), best, rtol=0, atol=0)
    train(optimizer, [3]).eval()


@pytest.mark.parametrize("kind", AVERAGED)
@pytest.mark.parametrize("begins_in_eval", [False, True])
def test_a_state_dict_that_is_held_follows_the_mode(kind, begins_in_eval):
    model = nn.ParameterList(parameters())
    optimizer = train(AVERAGED[kind](model.parameters()), range(3))
    optimizer.eval() if begins_in_eval else None
    saved = model.state_dict(), optimizer.state_dict()
    optimizer.train() if begins_in_eval else optimizer.eval()
    weights, state = through_file(saved)
    resumed = AVERAGED[kind](list(weights.values()))
    resumed.load_state_dict(state)
    assert resumed.param_groups[0]["train_mode"] is begins_in_eval
    for each in (optimizer, resumed):
        each.train()
        train(each, [3]).eval()
    assert snapshot(resumed) == snapshot(optimizer)


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
@pytest.mark.parametrize("has_own_group", [False, True])
def test_schedule_free_with_a_layer_that_is_unfrozen_late(name, has_own_group):
    results = []
    for library in (fusestep, schedulefree):
        params = late, *others = parameters(torch.float64)
        groups = [{"params": others}, {"params": [late], "lr": 0.2}] if has_own_group else params
        optimizer = getattr(library, name)(groups, lr=0.1, warmup_steps=6, r=0.5)
        optimizer.train()
        for step in range(9):
            late.requires_grad_(step >= 4)
            for param in params:
                param.grad = wave(param.shape, step, param.dtype) if param.requires_grad else None
            optimizer.step()
            if step == 2 and library is fusestep:
                saved, groups = through_file(optimizer.state_dict()), optimizer.param_groups
                optimizer = type(optimizer)([{"params": x["params"]} for x in groups])
                optimizer.load_state_dict(saved)
        optimizer.eval()
        shown = ("k", "weight_sum", "lr_max", "scheduled_lr")
        results.append((params, [[x[key] for key in shown] for x in optimizer.param_groups]))
    assert_close(*results)


@pytest.mark.parametrize("when", [0, 2])
def test_a_value_that_is_written_into_a_group_is_used(when):
    optimizer = train(fusestep.Prodigy([{"params": [x]} for x in parameters()]), range(when))
    optimizer.param_groups[1] |= {"d": 0.25, "d_max": 0.25}
    train(optimizer, [2])
    assert [group["d"] for group in optimizer.param_groups] == [optimizer.d] * 3
    assert optimizer.d >= 0.25
    optimizer.add_param_group({"params": parameters()})
    assert train(optimizer, [3]).param_groups[3]["d"] == optimizer.d >= 0.25
    optimizer.param_groups[0]["d"] = math.nan
    with pytest.raises(ValueError, match="d of group 0 must be a finite number"):
        optimizer.step()


@pytest.mark.parametrize("kind", AVERAGED)
@pytest.mark.parametrize("kept", [slice(None), slice(1, None)])
def test_rows_that_are_added_by_hand_cannot_start_their_average_at_zero(kind, kept):
    optimizer = train(AVERAGED[kind](parameters(shapes=[(4, 3)])), range(2))

    def rebuild(change, pad):
        (old,) = params_of(optimizer)
        new, entry = nn.Parameter(change(old.detach(), torch.clone)), optimizer.state.pop(old)
        optimizer.param_groups[0]["params"][0] = new
        optimizer.state[new] = {k: change(x, pad) if x.dim() else x for k, x in entry.items()}

    rebuild(lambda x, _: x[1:].clone(), None)
    train(optimizer, [2])
    rebuild(lambda x, pad: torch.cat([x[kept], pad(x[:1])]), torch.zeros_like)
    with pytest.raises(ValueError, match="select_rows"):
        train(optimizer, [3])


def without(key):
    return lambda saved: [
        x.pop(key, None) for x in (*saved["state"].values(), *saved["param_groups"])
    ]


def in_entries(key, value):
    return lambda saved: [x.update({key: torch.tensor(value)}) for x in saved["state"].values()]


FAULTS = [
    ("ema", without("param:average")),
    ("ema", without("param:average_decay")),
    ("ema", in_entries("param:average_decay", math.nan)),
    ("schedule-free", without("z")),
    *((kind, without("train_mode")) for kind in AVERAGED),
    *((kind, lambda saved: saved["state"].clear()) for kind in AVERAGED),
    ("ema", lambda saved: saved["param_groups"][0].update(train_mode="no")),
    *(("prodigy", in_entries("d", value)) for value in (math.nan, -1e-9)),
    ("prodigy", lambda saved: saved["param_groups"][0].update(d=-1.0)),
    *(
        ("ema", lambda saved, fields=fields: saved["fusestep"].update(fields))
        for fields in (
            {"optimizer": 3},
            {"parts": 3},
            {"parts": [["AdamW"]]},
            {"format": 1, "added": 3},
            {"format": [0] * 10**6},
            {"skipped_steps": "9" * 10**6},
        )
    ),
]


@pytest.mark.parametrize(("kind", "spoil"), FAULTS)
def test_a_spoilt_checkpoint_is_refused_in_few_words(kind, spoil):
    source, optimizer = (
        train(AVERAGED.get(kind, fusestep.Prodigy)(parameters()), range(count)) for count in (3, 1)
    )
    source.eval()
    spoil(saved := through_file(source.state_dict()))
    before = snapshot(optimizer), repr(optimizer)
    with pytest.raises(ValueError, match=r"^.{,300}$"):
        optimizer.load_state_dict(saved)
    assert (snapshot(optimizer), repr(optimizer)) == before

"""A group holds the rule's fields and the options that are set, and every key takes effect."""

import copy
import pickle

import pytest
import torch
from checkpoints.runs import parameters, params_of, through_file, train
from torch import nn
from torch.testing import assert_close

import fusestep


def halves(**second):
    first, *others = parameters()
    return [{"params": [first]}, {"params": others, **second}]


@pytest.mark.parametrize("make", [parameters, halves])
@pytest.mark.parametrize(
    "then", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_live_and_saved_groups_have_the_same_keys_and_other_options_read_as_defaults(make, then):
    optimizer = then(train(fusestep.AdamW(make(), max_grad_norm=2), range(2)))
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    for group, saved in zip(
        optimizer.param_groups, optimizer.state_dict()["param_groups"], strict=True
    ):
        assert group.keys() == saved.keys()
        assert "rescale_grad" not in group
        assert (group["max_grad_norm"], group["rescale_grad"], group["caution"]) == (2, 1, False)
        assert isinstance(group, dict)
        assert type(saved) is dict
        with pytest.raises(KeyError):
            group["learning_rate"]


def test_a_dict_of_the_users_stays_the_group():
    optimizer = fusestep.SGD(groups := halves(), lr=1)
    groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.0, 0.5
    assert [x["lr"] for x in groups] == [x["lr"] for x in optimizer.param_groups] == [0, 0.5]
    assert_close(params_of(train(optimizer, [0]))[0], parameters()[0], rtol=0, atol=0)


@pytest.mark.parametrize("key", [{"caution": True}, {"cautious_decay": True}, {"ema_decay": 0.5}])
@pytest.mark.parametrize("is_late", [False, True])
def test_an_option_takes_effect_in_one_group_alone(key, is_late):
    optimizer = fusestep.AdamW(halves(**{} if is_late else key), 0.1, weight_decay=1)
    optimizer.param_groups[1] |= key
    results = []
    for each in (
        optimizer,
        *(fusestep.AdamW(parameters(), 0.1, weight_decay=1, **x) for x in ({}, key)),
    ):
        train(each, range(4)).eval()
        results.append(params_of(each))
    found, without, with_it = results
    assert_close(found, without[:1] + with_it[1:], rtol=0, atol=0)
    assert not torch.equal(without[1], with_it[1])


def test_lr_factor_in_a_hand_written_group_is_refused_with_both_readings():
    with pytest.raises(ValueError, match=r"give the constructor lr_factor=.*applied twice"):
        fusestep.SGD([{"params": parameters(), "lr_factor": 0.1}])
    optimizer = fusestep.SGD(parameters())
    with pytest.raises(ValueError, match="applied twice"):
        optimizer.add_param_group({"params": parameters(), "lr_factor": 0.1})
    assert len(optimizer.param_groups) == 1


def test_lr_factor_needs_the_constructor_or_param_groups_or_a_checkpoint():
    model = nn.ParameterList(parameters())
    made = fusestep.SGD(fusestep.param_groups(model, {"[12]": {"lr_factor": 0.5}}), 0.2)
    given = fusestep.SGD(halves(lr_factor=0.5), 0.2, lr_factor=1)
    (loaded := fusestep.SGD(halves())).load_state_dict(given.state_dict())
    expected = params_of(train(torch.optim.SGD(halves(lr=0.1), 0.2), range(2)))
    for optimizer in (made, given, loaded):
        assert_close(params_of(train(optimizer, range(2))), expected)


def test_a_loop_that_multiplies_in_a_key_that_it_has_added_is_refused():
    optimizer = fusestep.SGD(halves())
    for group, factor in zip(optimizer.param_groups, (1, 0.5), strict=True):
        group["lr_factor"], group["lr"] = factor, 0.1 * factor
    with pytest.raises(ValueError, match="applied twice"):
        train(optimizer, [0])


@pytest.mark.parametrize("name", ["ema_decay", "maximize", "eval"])
def test_a_rules_own_field_cannot_take_the_name_of_an_option_or_a_method(name):
    def update(self, p, g):
        p -= self.ema_decay * self.maximize * g

    body = {"__annotations__": {name: float}, name: 0.5, "update": update}
    with pytest.raises(TypeError, match=name):
        type("Own", (fusestep.Optimizer,), body)

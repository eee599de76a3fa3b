"""A name that a later release adds never takes over a user's."""

import copy
import inspect
import warnings

import pytest
import torch
from checkpoints.runs import through_file

import fusestep
from fusestep import registry
from fusestep.base import BaseOptimizer
from fusestep.language.rule import added


class Shipped(fusestep.Optimizer):
    """Stands for a shipped rule that has gained the field `boost`."""

    lr: float = 1.0
    _boost: float = added(default=1.0, alias="boost", kw_only=True)

    def update(self, p, g):
        p -= self.lr * self._boost * g


class WithField(Shipped):
    boost: float = 10.0

    def update(self, p, g):
        super().update(p, g)
        p -= self.boost * g


class WithMethod(Shipped):
    def boost(self):
        return "mine"


def one(**keys):
    return [{"params": [torch.zeros((), requires_grad=True)], **keys}]


def moves(optimizer):
    """How far a gradient of one moves each group's parameter."""
    params = [group["params"][0] for group in optimizer.param_groups]
    for param in params:
        param.data, param.grad = torch.zeros(()), torch.ones(())
    optimizer.step()
    return [-param.item() for param in params]


def test_it_is_an_argument_by_keyword_only():
    assert inspect.signature(Shipped).parameters["boost"].kind == inspect.Parameter.KEYWORD_ONLY
    assert moves(Shipped(one())) == [1]
    assert moves(copy.deepcopy(Shipped(one() + one(boost=3), boost=2))) == [2, 3]
    with pytest.raises(ValueError, match="boost must be"):
        Shipped(one(), boost="2")


def test_a_rules_own_field_method_or_attribute_wins():
    assert moves(WithField(one(), boost=5)) == [6]
    assert (WithMethod(one()).boost(), moves(WithMethod(one(boost=5)))) == ("mine", [1])
    optimizer = Shipped(one())
    optimizer.boost = 5
    assert (optimizer.boost, moves(optimizer)) == (5, [1])


@pytest.mark.parametrize("midway", [False, True])
def test_a_groups_own_key_is_left_alone_with_one_warning(midway):
    optimizer = Shipped(one() if midway else one(boost="mine"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [moves(optimizer) for _ in range(3)] == [[1]] * 3
        optimizer.param_groups[0]["boost"] = "mine"
        assert [moves(optimizer) for _ in range(3)] == [[1]] * 3
    assert ["give the constructor boost=" in str(x.message) for x in caught] == [True]


def test_it_stays_out_of_the_check_for_misspelled_keys():
    assert Shipped(one(boosts=2), boost=3).param_groups[0]["boosts"] == 2


def test_it_is_saved_only_off_its_default():
    for optimizer in (Shipped(one()), Shipped(one(), boost=1)):
        saved = optimizer.state_dict()
        assert "boost" not in saved["param_groups"][0]
        assert "added" not in saved["fusestep"]


@pytest.mark.filterwarnings("ignore:.*a key of your own")
@pytest.mark.parametrize(
    ("keys", "options", "move"), [({}, {"boost": 2}, 2), ({"boost": 2}, {}, 1)]
)
def test_a_checkpoint_tells_the_field_from_a_users_key(keys, options, move):
    successor = Shipped(one())
    successor.load_state_dict(through_file(Shipped(one(**keys), **options).state_dict()))
    assert (moves(successor), successor.param_groups[0]["boost"]) == ([move], 2)
    assert moves(copy.deepcopy(successor)) == [move]


def test_it_can_be_given_on_resuming_and_turned_off_midway():
    optimizer, successor = Shipped(one(), boost=2), Shipped(one(), boost=2)
    optimizer.load_state_dict(Shipped(one()).state_dict())
    assert moves(optimizer) == [2]
    optimizer.param_groups[0]["boost"] = 1.0
    successor.load_state_dict(optimizer.state_dict())
    assert moves(successor) == [1]


@pytest.mark.filterwarnings("ignore:.*a key of your own")
def test_each_part_of_a_combined_keeps_its_own_meaning():
    source = fusestep.Combined(Shipped(one(), boost=2), Shipped(one(boost=3)), WithField(one()))
    successor = fusestep.Combined(Shipped(one()), Shipped(one()), WithField(one()))
    successor.load_state_dict(through_file(source.state_dict()))
    assert moves(source) == moves(successor) == [2, 1, 11]


def test_a_later_method_yields_to_a_field_and_to_a_mixin_on_either_side(monkeypatch):
    monkeypatch.setattr(BaseOptimizer, "polish", lambda _: "shipped", raising=False)

    class Mixin:
        def polish(self):
            return "mine"

    class Polished(fusestep.Optimizer):
        polish: float = 2.0

        def update(self, p, g):
            p -= self.polish * g

    assert moves(Polished(one())) == [2]
    for bases in ((Mixin, fusestep.AdamW), (fusestep.AdamW, Mixin)):
        assert type("Mixed", bases, {})(one()).polish() == "mine"


def test_a_users_class_wins_over_a_later_shipped_one_in_create(monkeypatch):
    mine = type("Newcomer", (Shipped,), {})
    later, shipped = type("Newcomer", (Shipped,), {}), registry.optimizers()
    monkeypatch.setattr(registry, "optimizers", lambda: shipped | {"Newcomer": later})
    assert type(fusestep.create("newcomer", one())) is mine
    first_release = type("Lion", (Shipped,), {})
    assert fusestep.Lion is type(fusestep.create("lion", one())) is not first_release


def test_an_attribute_that_a_rule_only_probes_for_cannot_be_set_unseen():
    class Probing(fusestep.Optimizer):
        def update(self, p, g):
            p -= getattr(self, "gain", 1) * g

    with pytest.raises(AttributeError, match="reads gain from its class"):
        Probing([torch.zeros(1)]).gain = 2

"""`for_trainer` hands the arguments of Hugging Face's Trainer to a rule."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.testing import assert_close

import fusestep
from fusestep.integrations.transformers import for_trainer

pytestmark = pytest.mark.filterwarnings("error:for_trainer")

NAMES = ["learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"]
CHANGED = {"adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-4}


def arguments(**given):
    """With the defaults of the installed Transformers."""
    defaults = {name: getattr(transformers.TrainingArguments, name) for name in NAMES}
    return SimpleNamespace(**defaults | {"learning_rate": 0.5} | given)


class TwoFloors(fusestep.Optimizer):
    lr: float = 0.1
    beta1: float = 0.5
    eps: tuple[float, float] = (1e-30, 1e-3)

    def update(self, p, g):
        p -= self.lr * g


class Forwarding(fusestep.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("rule", "given", "expected"),
    [
        ("AdamW", {}, {"betas": (0.9, 0.999), "eps": 1e-8}),
        ("adamw", CHANGED, {"betas": (0.8, 0.95), "eps": 1e-4}),
        (Forwarding, CHANGED, {"betas": (0.8, 0.95), "eps": 1e-4}),
        (torch.optim.AdamW, CHANGED, {"betas": (0.8, 0.95), "eps": 1e-4}),
        ("Lion", {}, {"betas": (0.9, 0.99)}),
        ("Lion", {"adam_beta1": 0.95}, {"betas": (0.95, 0.99)}),
        ("Lion", {"adam_beta2": 0.98}, {"betas": (0.9, 0.98)}),
        ("Lamb", {"adam_beta1": 0.0}, {"betas": (0.0, 0.999), "eps": 1e-6}),
        ("AdEMAMix", CHANGED, {"betas": (0.8, 0.95, 0.9999), "eps": 1e-4}),
        ("OnlineYogi", {"adam_beta2": 0.95}, {"beta2": 0.95}),
        ("SGD", {}, {}),
        (TwoFloors, {"adam_beta1": 0.8}, {"beta1": 0.8}),
    ],
)
def test_changed_arguments_reach_the_fields_and_others_leave_the_defaults(rule, given, expected):
    assert for_trainer(arguments(**given), rule)[1] == {"lr": 0.5} | expected


def test_every_rule_keeps_its_defaults_when_only_the_rate_is_set():
    params = [torch.zeros(1)]
    for name, rule in fusestep.optimizers().items():
        if hasattr(rule, "to_eval"):
            continue
        found, keywords = for_trainer(arguments(), name)
        assert found is rule
        own = {"relative_step": False, "scale_parameter": False} if name == "AdafactorHF" else {}
        assert rule(params, **keywords).defaults == rule(params, lr=0.5, **own).defaults


@pytest.mark.parametrize(
    ("rule", "unused"),
    [
        ("Lion", "adam_epsilon"),
        ("SGD", "adam_beta1"),
        ("OnlineYogi", "adam_beta1"),
        ("YellowFin", "adam_beta2"),
        (TwoFloors, "adam_epsilon"),
    ],
)
def test_an_argument_without_a_field_gets_a_warning(rule, unused):
    with pytest.warns(UserWarning, match=f"{unused}=0.25 is not used") as caught:
        result = for_trainer(arguments(**{unused: 0.25}), rule)
    assert result == for_trainer(arguments(), rule)
    assert [warning.filename for warning in caught] == [__file__]


def test_options_override_the_arguments():
    options = {"lr": 0.1, "betas": (0.5, 0.6), "amsgrad": True, "weight_decay": 0.1}
    _, keywords = for_trainer(arguments(**CHANGED, weight_decay=0.1), "AdamW", **options)
    assert keywords == options | {"eps": 1e-4}


@pytest.mark.parametrize(
    ("given", "rule", "options", "error", "message"),
    [
        ({}, "AdamV", {}, ValueError, "did you mean Adam"),
        ({}, torch.nn.Linear, {}, TypeError, "an optimizer's name or class"),
        ({}, "AdamW", {"amsgard": True}, TypeError, "did you mean amsgrad"),
        ({}, "AdamW", {"eps": -1}, ValueError, "eps must be"),
        ({"adam_beta2": 1.5}, "AdamW", {}, ValueError, "betas must be"),
        ({}, "AdamW", {"weight_decay": 0.1}, ValueError, "would replace weight_decay=0.1"),
        ({"weight_decay": 0.1}, "FTRL", {}, ValueError, "no weight_decay.*decoupled_decay"),
        ({}, "AdamWScheduleFree", {}, ValueError, r"average.*for_trainer\(trainer, 'AdamWSch"),
        ({}, "Lion", {"ema_decay": 0.9}, ValueError, r"average.*for_trainer\(trainer, 'Lion'"),
        ({}, "muonadamw", {}, ValueError, r"layers.*for_trainer\(trainer, 'MuonAdamW'"),
        ({}, fusestep.MuonAdamW, {}, ValueError, r"for_trainer\(trainer, 'MuonAdamW'"),
        ({"max_grad_norm": 1}, "SGD", {"max_grad_norm": 5}, ValueError, "never at 5"),
    ],
)
def test_mistakes_fail_at_the_call(given, rule, options, error, message):
    with pytest.raises(error, match=message):
        for_trainer(arguments(**given), rule, **options)


def test_something_else_in_the_place_of_the_arguments_is_refused():
    with pytest.raises(TypeError, match="got a dict without learning_rate"):
        for_trainer(vars(arguments()), "AdamW")


@pytest.fixture
def train(tmp_path):
    def train(rule, **given):
        training = transformers.TrainingArguments(
            tmp_path, max_steps=3, save_strategy="no", use_cpu=True, disable_tqdm=True, **given
        )
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=1)
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            training,
            train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(8, (24, 4))],
            optimizer_cls_and_kwargs=rule and for_trainer(training, rule),
        )
        trainer.train()
        return trainer

    yield train
    AcceleratorState._reset_state(reset_partial_state=True)  # a process-wide singleton


def test_trainer_trains_as_with_its_own_optimizer(train):
    given = CHANGED | {"learning_rate": 1e-2, "weight_decay": 0.5}
    ours, theirs = train("AdamW", **given), train(None, **given)
    assert isinstance(ours.optimizer.optimizer, fusestep.AdamW)
    assert_close(ours.model.state_dict(), theirs.model.state_dict())


def test_trainer_runs_a_rule_without_weight_decay(train):
    optimizer = train("OnlineYogi", learning_rate=0.03, adam_beta2=0.9).optimizer.optimizer
    assert [(x["initial_lr"], x["beta2"]) for x in optimizer.param_groups] == [(0.03, 0.9)] * 2
    assert optimizer.state

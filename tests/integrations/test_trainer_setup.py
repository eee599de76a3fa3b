"""`for_trainer(trainer, ...)` sets up the optimizer, the clipping, the log and what is saved."""

import copy

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fusestep
from fusestep import for_trainer

TOKENS = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
EXACT = {"rtol": 0, "atol": 0}
SAVING = {"save_strategy": "steps", "save_steps": 3}
AVERAGED = pytest.mark.parametrize(
    ("name", "options"),
    [("AdamWScheduleFree", {}), ("AdamW", {"ema_decay": 0.5}), ("MuonAdamW", {"ema_decay": 0.5})],
)


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # a process-wide singleton


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.hidden = nn.Embedding(32, 8, sparse=sparse), nn.Linear(8, 8)
        self.gain, self.norm = nn.Parameter(torch.ones(8)), nn.LayerNorm(8)
        self.head = nn.Linear(8, 32)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.norm(self.hidden(self.table(input_ids[:, :-1])) * self.gain))
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), input_ids[:, 1:])}


def new_trainer(folder, model=None, how=None, kind=transformers.Trainer, **given):
    usual = {"max_steps": 6, "save_strategy": "no", "logging_steps": 1, "learning_rate": 0.1}
    usual |= {"lr_scheduler_type": "constant", "prediction_loss_only": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, use_cpu=True, **usual | given
    )
    return kind(model or Model(), arguments, train_dataset=DATA, eval_dataset=DATA, **how or {})


def trained(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return copy.deepcopy(trainer.model.state_dict())


def logged(trainer, key="grad_norm"):
    return torch.tensor([x[key] for x in trainer.state.log_history if "loss" in x])


def saved(folder):
    return load_file(folder / "model.safetensors")


def watched(trainer, **events):
    trainer.add_callback(type("Watcher", (transformers.TrainerCallback,), events))
    return trainer


@pytest.mark.parametrize("limit", [0.1, 0])
@pytest.mark.sampled(2)
def test_it_trains_and_logs_as_with_the_trainers_own_optimizer(limit, tmp_path, monkeypatch):
    given = {"max_grad_norm": limit, "weight_decay": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-4}
    theirs = new_trainer(tmp_path, gradient_accumulation_steps=2, **given)
    expected = trained(theirs)
    ours = new_trainer(tmp_path, gradient_accumulation_steps=2, **given)
    monkeypatch.delattr(type(ours.accelerator), "clip_grad_norm_")  # no pass outside the step
    assert for_trainer(ours, "AdamW") is ours
    assert_close(trained(ours), expected)
    assert_close(logged(ours), logged(theirs))
    assert logged(ours).min() > 0.1


@pytest.mark.slow
def test_a_limit_among_the_options_replaces_that_of_the_arguments(tmp_path):
    ours = for_trainer(new_trainer(tmp_path, max_grad_norm=0.01), "SGD", max_grad_norm=0.2)
    assert_close(trained(ours), trained(new_trainer(tmp_path, optim="sgd", max_grad_norm=0.2)))


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.sampled(2)
def test_embeddings_may_be_sparse(is_given, tmp_path):
    model = Model(sparse=True)
    table, others = [model.table.weight], [x for x in model.parameters() if len(x) != 32]
    others += model.head.parameters()
    if is_given:
        both = fusestep.Combined(*(fusestep.Adagrad(x, lr=0.1) for x in (table, others)))
        sparse = new_trainer(tmp_path, model, {"optimizers": (both, None)}, max_grad_norm=0.1)
        for_trainer(sparse)
    else:
        sparse = for_trainer(new_trainer(tmp_path, model, max_grad_norm=0.1), "Adagrad")
    dense = new_trainer(tmp_path, optim="adagrad", max_grad_norm=0.1)
    assert_close(trained(sparse), trained(dense))
    assert_close(logged(sparse), logged(dense))


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in fusestep.optimizers() if "Muon" not in x])
def test_every_rule_trains_and_resumes_exactly(name, tmp_path):
    unbroken = trained(for_trainer(new_trainer(tmp_path, **SAVING), name))
    resumed = for_trainer(new_trainer(tmp_path / "resumed", **SAVING), name)
    assert_close(trained(resumed, tmp_path / "checkpoint-3"), unbroken, **EXACT)
    assert not torch.equal(unbroken["head.weight"], Model().head.weight)


def test_muon_adamw_takes_the_arguments_and_decays_what_trainer_would(tmp_path):
    trainer = new_trainer(tmp_path, weight_decay=0.3, adam_beta1=0.8, max_steps=1)
    trained(for_trainer(trainer, "MuonAdamW", patterns={"head.*": {"lr_factor": 2}}))
    optimizer = trainer.optimizer.optimizer
    groups = {name: x for x in optimizer.param_groups for name in x["param_names"]}
    decayed = trainer.get_decay_parameter_names(trainer.model)
    assert "gain" in decayed
    assert {x: its["weight_decay"] for x, its in groups.items()} == {
        x: 0.3 * (x in decayed) for x in groups
    }
    assert optimizer.choices["hidden.weight"].rule == "Muon"
    assert (groups["head.bias"]["betas"], groups["head.bias"]["lr_factor"]) == ((0.8, 0.95), 2)
    assert {(x["lr"], x["max_grad_norm"]) for x in groups.values()} == {(0.1, 1.0)}


def test_the_saved_model_is_the_average_of_the_training_weights(tmp_path):
    average, seen = Model().head.weight.detach(), []

    def fold(self, args, state, control, model, **kwargs):
        seen.append(average.lerp_(model.head.weight.detach(), 0.5).clone())

    def check(self, args, state, control, model, **kwargs):
        assert_close(model.head.weight, average)

    trainer = watched(new_trainer(tmp_path, **SAVING), on_optimizer_step=fold, on_train_end=check)
    for_trainer(trainer, "AdamW", ema_decay=0.5).train()
    assert_close(saved(tmp_path / "checkpoint-3")["head.weight"], seen[2])
    trainer.optimizer.train()
    trainer.save_model(tmp_path / "last")
    assert_close(saved(tmp_path / "last")["head.weight"], seen[5])


@AVERAGED
@pytest.mark.sampled(3)
def test_an_averaged_run_resumes_exactly_and_loads_the_best(name, options, tmp_path):
    def trainer(folder, **given):
        return for_trainer(new_trainer(tmp_path / folder, **given), name, **options)

    unbroken, third = trained(trainer("", **SAVING)), saved(tmp_path / "checkpoint-3")
    assert_close(trained(short := trainer("short", max_steps=3)), third, **EXACT)
    short.optimizer.train()
    assert not torch.equal(short.model.head.weight, third["head.weight"])
    resumed = trained(trainer("resumed", **SAVING), tmp_path / "checkpoint-3")
    assert_close(resumed, unbroken, **EXACT)

    def stop(self, args, state, control, **kwargs):  # in train mode, with no last checkpoint
        control.should_training_stop = state.global_step == 4

    choosing = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True}
    best = watched(trainer("best", **SAVING, **choosing), on_step_end=stop)
    assert_close(trained(best), third, **EXACT)
    assert best.evaluate()["eval_loss"] == best.state.best_metric


@pytest.mark.slow
def test_a_model_may_be_saved_between_backward_and_the_step(tmp_path):
    def save(self, *args, **kwargs):  # as Trainer does when it is told to terminate
        ours.save_model(tmp_path)

    ours = watched(new_trainer(tmp_path, max_steps=3), on_pre_optimizer_step=save)
    plain, short = (new_trainer(tmp_path, max_steps=x) for x in (3, 2))
    results = [trained(for_trainer(x, "SGD", ema_decay=0.5)) for x in (ours, plain, short)]
    assert_close(results[0], results[1], **EXACT)
    assert_close(saved(tmp_path), results[2], **EXACT)


@pytest.mark.slow
def test_the_arguments_limit_outlasts_that_of_a_checkpoint(tmp_path):
    def run(folder, set_up):
        trained(set_up(new_trainer(folder, optim="sgd", max_grad_norm=0.01, **SAVING)))
        resumed = set_up(new_trainer(folder, optim="sgd", max_grad_norm=0.2))
        return trained(resumed, folder / "checkpoint-3")

    assert_close(run(tmp_path / "a", lambda x: for_trainer(x, "SGD")), run(tmp_path, lambda x: x))


@pytest.mark.parametrize("name", ["AdamW", "MuonAdamW"])
@pytest.mark.slow
def test_each_trial_of_a_search_gets_its_own_model_and_arguments(name, tmp_path):
    def searching(model, arguments, **how):
        return transformers.Trainer(args=arguments, model_init=lambda: Model(), **how)

    trainer = for_trainer(for_trainer(new_trainer(tmp_path, kind=searching), "Lion"), name)
    trained(trainer)
    trainer.args.learning_rate, trainer.args.max_grad_norm = 0.01, 0.1
    fresh = for_trainer(new_trainer(tmp_path, learning_rate=0.01, max_grad_norm=0.1), name)
    assert_close(trained(trainer), trained(fresh), **EXACT)


@pytest.mark.slow
def test_the_schedule_waits_for_a_step_that_overflows(tmp_path):
    def run(set_up):
        trainer = new_trainer(tmp_path, lr_scheduler_type="linear", optim="sgd")
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2**-100)
        trainer.model.gain.register_hook(lambda grad: grad * 1e4)  # overflows at first
        trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        return trained(set_up(trainer)), logged(trainer, "learning_rate")

    ours, theirs = run(lambda x: for_trainer(x, "SGD")), run(lambda x: x)
    assert_close(ours, theirs)
    assert theirs[1][0] == theirs[1][1] > theirs[1][-1]


def test_mistakes_fail_with_their_cause(tmp_path):
    class BuildsItsOwn(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    trainer = new_trainer(tmp_path)
    optimizer = fusestep.SGD(trainer.model.parameters())
    with pytest.raises(TypeError, match="did you mean amsgrad"):
        for_trainer(trainer, "AdamW", amsgard=True)
    with pytest.raises(ValueError, match=r"would replace weight_decay=0\.1"):
        for_trainer(trainer, "MuonAdamW", weight_decay=0.1)
    with pytest.raises(TypeError, match="not one of fusestep's"):
        for_trainer(trainer, torch.optim.AdamW)
    with pytest.raises(TypeError, match=r"optimizers=\(optimizer, None\)"):
        for_trainer(trainer, optimizer)
    with pytest.raises(TypeError, match="ema_decay needs an optimizer's name"):
        for_trainer(trainer, ema_decay=0.9)
    with pytest.raises(ValueError, match="has an optimizer already"):
        for_trainer(new_trainer(tmp_path, how={"optimizers": (optimizer, None)}), "AdamW")
    with pytest.raises(ValueError, match=r"its own create_optimizer\(\)"):
        for_trainer(new_trainer(tmp_path, kind=BuildsItsOwn), "AdamW").train()


def test_statistics_and_skips_are_logged(tmp_path):
    trainer = new_trainer(tmp_path)
    fusestep.for_trainer(trainer, "AdamW", statistics=True, skip_spikes=6)
    for name, weight in trained(trainer).items():
        torch.testing.assert_close(logged(trainer, f"weight_norm/{name}")[-1], weight.norm())
    assert logged(trainer, "skipped_steps").tolist() == [0] * 6


def test_a_fused_optimizer_trains_and_resumes_as_the_plain_one(tmp_path):
    def run(wrap, resume=None):
        model = Model()
        how = {"optimizers": (wrap(torch.optim.Adamax(model.parameters(), lr=0.1)), None)}
        return trained(
            new_trainer(tmp_path, model, how, save_strategy="steps", save_steps=3), resume
        )

    plain = run(lambda x: x)
    torch.testing.assert_close(
        run(lambda x: fusestep.fuse(x, always=True), tmp_path / "checkpoint-3"), plain
    )


@AVERAGED
@pytest.mark.sampled(2)
def test_a_second_run_starts_from_weights_that_were_loaded_after_the_first(name, options, tmp_path):
    trainer, seen = for_trainer(new_trainer(tmp_path, max_steps=2), name, **options), []
    trained(trainer)
    trainer.model.load_state_dict(loaded := Model().state_dict())
    trainer.evaluate()
    trainer.model.register_forward_pre_hook(lambda x, _: seen.append(copy.deepcopy(x.state_dict())))
    trained(trainer)
    assert_close(seen[0], loaded, **EXACT)


@pytest.mark.parametrize("limit", [0.2, None])
@pytest.mark.sampled(2)
def test_a_limit_among_the_options_outlasts_that_of_a_checkpoint(limit, tmp_path):
    trained(for_trainer(new_trainer(tmp_path, max_grad_norm=0.01, **SAVING), "SGD"))
    ours = for_trainer(new_trainer(tmp_path), "SGD", max_grad_norm=limit)
    expected = for_trainer(new_trainer(tmp_path, max_grad_norm=limit or 0), "SGD")
    assert_close(*(trained(x, tmp_path / "checkpoint-3") for x in (ours, expected)))

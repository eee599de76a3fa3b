"""With `lightning_callback()`, whatever Lightning evaluates or saves is the average."""

import pickle
import subprocess
import sys
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fusestep

DATA = DataLoader(torch.randn(16, 4, generator=torch.Generator().manual_seed(0)), batch_size=4)
EXACT = {"rtol": 0, "atol": 0}
EMA = partial(fusestep.AdamW, ema_decay=0.5)
AVERAGED = pytest.mark.parametrize("rule", [EMA, fusestep.AdamWScheduleFree], ids=["ema", "free"])


class Module:
    def __init__(self, rule):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.rule, self.lr, self.seen = nn.Linear(4, 3), rule, 0.1, None

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def validation_step(self, batch):
        self.seen = self.layer.weight.detach().clone()

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return self.rule(self.parameters(), lr=self.lr)


class Lit(Module, lightning.LightningModule):
    pass


def by_hand(rule, steps):
    module = Lit(rule)
    optimizer = module.configure_optimizers()
    for batch in [*DATA, *DATA][:steps]:
        optimizer.zero_grad()
        module.training_step(batch).backward()
        optimizer.step()
    optimizer.eval()
    return module.layer.weight.detach()


def new_trainer(*callbacks, package=lightning, **given):
    usual = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    usual["enable_checkpointing"] = any(isinstance(x, ModelCheckpoint) for x in callbacks)
    usual |= {"accelerator": "cpu", "max_epochs": 2}
    return package.Trainer(callbacks=[*callbacks, fusestep.lightning_callback()], **usual | given)


def saved(path):
    return torch.load(path)["state_dict"]["layer.weight"]


def saving(folder, **given):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, **given)


@AVERAGED
def test_validation_test_and_predict_see_the_average(rule):
    module, seen = Lit(rule), []
    trainer = new_trainer(LambdaCallback(on_validation_end=lambda *_: seen.append(module.seen)))
    trainer.fit(module, DATA, DATA)
    assert_close(seen, [by_hand(rule, steps) for steps in (0, 4, 8)])
    for stage in (trainer.validate, trainer.test, trainer.predict):
        trainer.optimizers[0].train()
        stage(module, DATA)
        assert_close(module.seen, by_hand(rule, 8))


@AVERAGED
@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.sampled(3)
def test_every_checkpoint_holds_the_average(rule, weights_only, tmp_path):
    trainer = new_trainer(saving(tmp_path, every_n_train_steps=3, save_weights_only=weights_only))
    trainer.fit(module := Lit(rule), DATA)
    assert_close(module.layer.weight, by_hand(rule, 8))
    trainer.optimizers[0].train()
    trainer.save_checkpoint(tmp_path / "step=8.ckpt", weights_only=weights_only)
    for steps in (3, 6, 8):
        assert_close(saved(tmp_path / f"step={steps}.ckpt"), by_hand(rule, steps))
    trainer.optimizers[0].train()
    trainer.test(module, DATA, ckpt_path=tmp_path / "step=3.ckpt")
    assert_close(module.seen, saved(tmp_path / "step=3.ckpt"), **EXACT)


@AVERAGED
@pytest.mark.parametrize("validation", [None, DATA], ids=["alone", "validated"])
@pytest.mark.sampled(3)
def test_a_run_resumes_exactly(rule, validation, tmp_path):
    unbroken, resumed = Lit(rule), Lit(rule)
    new_trainer(saving(tmp_path, save_last=True)).fit(unbroken, DATA, validation)
    new_trainer().fit(resumed, DATA, validation, ckpt_path=tmp_path / "step=4.ckpt")
    assert_close(resumed.state_dict(), unbroken.state_dict(), **EXACT)


def test_a_checkpoint_may_be_saved_within_a_step(tmp_path):
    def save(trainer, *_):
        trainer.save_checkpoint(tmp_path / "within.ckpt")

    new_trainer(LambdaCallback(on_before_optimizer_step=save)).fit(module := Lit(EMA), DATA)
    assert_close(saved(tmp_path / "within.ckpt"), by_hand(EMA, 7))
    assert_close(module.layer.weight, by_hand(EMA, 8))


def test_a_fit_that_fails_leaves_the_average():
    def fail(trainer, *_):
        assert trainer.global_step < 3

    with pytest.raises(AssertionError):
        new_trainer(LambdaCallback(on_after_backward=fail)).fit(module := Lit(EMA), DATA)
    assert_close(module.layer.weight, by_hand(EMA, 3))


@AVERAGED
@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.sampled(2)
def test_the_rate_finder_leaves_no_trace(rule, tmp_path):
    trainer, module = new_trainer(default_root_dir=tmp_path), Lit(rule)
    Tuner(trainer).lr_find(module, DATA, num_training=3, update_attr=False)
    trainer.fit(module, DATA)
    assert_close(module.layer.weight, by_hand(rule, 8))


def test_the_norm_is_logged_and_other_optimizers_are_left_alone(tmp_path):
    for rule in (torch.optim.SGD, partial(fusestep.SGD, max_grad_norm=0.1)):
        trainer = new_trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1)
        trainer.fit(Lit(rule), DATA)
        norm = getattr(trainer.optimizers[0], "grad_norm", None)
        expected = {} if norm is None else {"optimizer/grad_norm": norm.float()}
        assert_close(trainer.logged_metrics, expected)
    assert norm > 0.1


def test_statistics_and_skips_are_logged(tmp_path):
    trainer = new_trainer(logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(module := Lit(partial(fusestep.SGD, statistics=True, skip_spikes=6)), DATA)
    logged = trainer.logged_metrics
    assert_close(logged["optimizer/weight_norm/layer.weight"], module.layer.weight.norm())
    assert logged["optimizer/skipped_steps"] == 0


def test_a_fused_optimizer_trains_as_the_plain_one():
    modules = (
        Lit(torch.optim.Adamax),
        Lit(lambda *x, **y: fusestep.fuse(torch.optim.Adamax(*x, **y), always=True)),
    )
    for module in modules:
        new_trainer(gradient_clip_val=0.5).fit(module, DATA)
    assert_close(*(module.layer.weight for module in modules))


@pytest.mark.slow
def test_it_serves_the_package_under_its_other_name_and_pickles():
    import pytorch_lightning

    module = type("Other", (Module, pytorch_lightning.LightningModule), {})(EMA)
    new_trainer(package=pytorch_lightning).fit(module, DATA)
    assert_close(module.layer.weight, by_hand(EMA, 8))
    callback = pickle.loads(pickle.dumps(fusestep.lightning_callback()))
    assert isinstance(callback, lightning.Callback)
    assert isinstance(callback, pytorch_lightning.Callback)


@pytest.mark.slow
def test_spawned_ranks_save_and_return_the_average(tmp_path):
    ranks = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
    trainer = new_trainer(saving(tmp_path, save_weights_only=True), **ranks)
    trainer.fit(module := Lit(EMA), DATA)
    assert_close(saved(tmp_path / "step=4.ckpt"), by_hand(EMA, 4))
    assert_close(module.layer.weight, by_hand(EMA, 8))


@pytest.mark.slow
def test_importing_fusestep_imports_no_trainer():
    code = "import sys, fusestep; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    others = {"lightning", "pytorch_lightning", "transformers", "deepspeed", "torchtitan"}
    assert others.isdisjoint(imported)


@AVERAGED
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_an_edit_between_epochs_reaches_the_training_weights(rule, hook, tmp_path):
    seen = []
    callback = LambdaCallback(
        on_before_backward=lambda _, module, loss: seen.append(
            module.layer.weight.abs().max().item()
        ),
        **{hook: lambda _, module: nn.init.zeros_(module.layer.weight)},
    )
    trainer = new_trainer(
        callback, ModelCheckpoint(tmp_path), max_epochs=2, enable_checkpointing=True
    )
    trainer.fit(Lit(rule), DATA, DATA)
    assert (seen[3] > 0, seen[4]) == (True, 0)


def test_what_validation_does_to_the_average_does_not_reach_the_training_weights():
    class Clamping(Lit):
        def validation_step(self, batch):
            self.layer.bias.clamp_(max=0)

    module = Clamping(EMA)
    new_trainer(max_epochs=2, num_sanity_val_steps=0).fit(module, DATA, DATA)
    assert_close(module.layer.weight, by_hand(EMA, 8), **EXACT)

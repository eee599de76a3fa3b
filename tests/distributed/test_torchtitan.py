"""The real torchtitan's optimizer container and schedulers, over FSDP2."""

import importlib.util
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from oracle import EVERY_RULE, MATRIX_RULES, WITH_A_RATE
from ranks import on_ranks, ranks_of_its_own  # noqa: F401
from torch import nn
from twins import EXACT, TIGHT, assert_same_params, fsdp, mlp, run_recipe, train

import fusestep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs torchtitan"),
    pytest.mark.filterwarnings("ignore:.*has changed"),
]


def entry(rule, pattern=".*", **options):
    return SimpleNamespace(pattern=pattern, build=partial(rule, **options))


class Run:
    def __init__(self, *entries, dtype=torch.float64, new_model=mlp):
        from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer

        torch.manual_seed(0)
        self.model = new_model(dtype)
        self.share = fsdp(self.model)
        config = OptimizersContainer.Config(optimizers=list(entries))
        self.optimizers = config.build(model_parts=[self.model])
        schedule = LRSchedulersContainer.Config(warmup_steps=2)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=6)
        self.parts = {"model": self.model, "optim": self.optimizers, "lr": self.schedulers}

    def train(self, steps):
        for step in steps:
            train(self.model, self.optimizers, [step], self.share)
            self.schedulers.step()
        return self

    def averaged(self):
        for optimizer in self.optimizers:
            optimizer.eval()
        return self.model.parameters()


def assert_resumes(new, folder):
    """Neither saving nor loading may count as a step, before the first one or later."""
    unbroken, first = new().train(range(5)), new()
    dcp.save(first.parts, checkpoint_id=folder / "0")
    dcp.save(first.train(range(2)).parts, checkpoint_id=folder / "2")
    runs = [first.train(range(2, 5))]
    for step in (0, 2):
        dcp.load((run := new()).parts, checkpoint_id=folder / str(step))
        runs.append(run.train(range(step, 5)))
    for run in runs:
        assert_same_params(run.model.parameters(), unbroken.model.parameters(), **EXACT)
    for run in runs:
        assert_same_params(run.averaged(), unbroken.averaged(), **EXACT)


@on_ranks(2)
def test_adamw_trains_as_torchtitans_own_and_resumes_its_checkpoint(tmp_path):
    from torchtitan.components.optim import AdamW

    options = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}
    theirs = Run(AdamW.Config(pattern=".*", **options))
    dcp.save(theirs.train(range(2)).parts, checkpoint_id=tmp_path)
    theirs.train(range(2, 5))
    ours, resumed = (Run(entry(fusestep.AdamW, **options)) for _ in range(2))
    dcp.load(resumed.parts, checkpoint_id=tmp_path)
    for run in (ours.train(range(5)), resumed.train(range(2, 5))):
        assert_same_params(run.model.parameters(), theirs.model.parameters(), **TIGHT)


def named_as_in_torchtitan(dtype):
    """Wide enough for int8 state."""
    block = nn.Sequential(OrderedDict(w1=nn.Linear(6, 128), w2=nn.Linear(128, 64)))
    return nn.Sequential(OrderedDict(layers=nn.Sequential(block), output=nn.Linear(64, 1))).to(
        dtype
    )


@on_ranks(2)
def test_the_manuals_recipe_resumes(tmp_path):
    from torchtitan.components.optim import Optim

    run_recipe(
        "torchtitan", config=SimpleNamespace(optim=(optim := Optim.Config())), fusestep=fusestep
    )
    assert optim.to_dict()
    new = partial(Run, *optim.optimizer.optimizers, new_model=named_as_in_torchtitan)
    assert [type(x) for x in new().optimizers] == [fusestep.Muon, fusestep.AdamW]
    assert_resumes(new, tmp_path)


@pytest.mark.parametrize("name", EVERY_RULE)
@on_ranks(2)
def test_every_rule_resumes_as_an_unbroken_run(name, tmp_path):
    entries = [entry(EVERY_RULE[name], **WITH_A_RATE.get(name, {}))]
    if name in MATRIX_RULES:
        entries = [entry(EVERY_RULE[name], "weight"), entry(fusestep.AdamW)]
    assert_resumes(partial(Run, *entries), tmp_path)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"ema_decay": 0.5, "max_grad_norm": 0.1, "skip_nonfinite": True}, torch.float32),
        ({"state_dtype": torch.int8, "master_bits": 24}, torch.bfloat16),
        ({"decoupled_decay": 0.1, "decay_with_lr": False}, torch.float32),
    ],
)
@on_ranks(2)
def test_options_resume_as_an_unbroken_run(options, dtype, tmp_path):
    how = {"dtype": dtype, "new_model": named_as_in_torchtitan}
    assert_resumes(partial(Run, entry(fusestep.AdamW, **options), **how), tmp_path)


@on_ranks(2)
def test_a_sliced_prodigy_resumes(tmp_path):
    assert_resumes(partial(Run, entry(fusestep.Prodigy, slice_p=3)), tmp_path)


@on_ranks(2)
def test_a_checkpoint_of_the_average_resumes(tmp_path):
    first, second = (Run(entry(fusestep.AdamWScheduleFree)) for _ in range(2))
    first.train(range(2)).averaged()
    dcp.save(first.parts, checkpoint_id=tmp_path)
    dcp.load(second.parts, checkpoint_id=tmp_path)
    for run in (first, second):
        next(iter(run.optimizers)).train()
        run.train(range(2, 5))
    assert_same_params(second.model.parameters(), first.model.parameters(), **EXACT)

"""The real DeepSpeed, on its CPU accelerator."""

import copy
import importlib.util
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, ranks_of_its_own  # noqa: F401
from torch import nn
from torch.testing import assert_close
from twins import EXACT, RULES, mlp, my_share, run_recipe, train

import fusestep

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZERO = {f"stage {x}": {"stage": x} for x in (1, 2, 3)}
ZERO |= {f"{name}, offload": its | OFFLOAD for name, its in ZERO.items()}
ZERO["stage 3, sub-groups"] = {"stage": 3, "sub_group_size": 10}
CUT = ["Lamb", "Lars", "YellowFin", "Adafactor", "AdafactorHF", "CAME", "GaLoreAdamW"]
TOTALS = ["Prodigy", "GlobalYellowFin"]
ELEMENTWISE = [x for x in RULES if x not in [*CUT, *TOTALS, "RowwiseAdagrad"]]


def configured(zero, **config):
    """For ranks that no launcher has started."""
    os.environ.update(DS_ACCELERATOR="cpu", WORLD_SIZE="2")
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(dist.get_rank())
    from deepspeed import ops

    ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no minutes of compiling
    return {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_clipping": 0.0,
        "zero_optimization": zero | {"reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    } | config


def new_model():
    torch.manual_seed(0)
    model = mlp(torch.float32)
    nn.init.zeros_(model[0].bias)
    return model


def two_groups(model):
    return fusestep.param_groups(model, {"*.bias": {"lr": 0.02}})


def new_engine(rule, zero, groups=two_groups, **config):
    config, model = configured(zero, **config), new_model()
    import deepspeed

    return deepspeed.initialize(model=model, optimizer=rule(groups(model)), config=config)[0]


def run(engine, steps):
    """Returns the model's whole weights."""
    from deepspeed import zero

    dtype = next(engine.parameters()).dtype
    for step in steps:
        batch = torch.randn(12, 6, generator=torch.Generator().manual_seed(step))
        engine.backward((engine(batch[my_share()].to(dtype)) - 1).square().mean())
        engine.step()
    with zero.GatheredParameters(list(engine.parameters())):
        return [x.detach().clone() for x in engine.parameters()]


def alone(rule, groups=two_groups):
    model = new_model()
    train(model, rule(groups(model)), range(4))
    return [x.detach() for x in model.parameters()]


def resumed(new, folder):
    first, second = new(), new()
    run(first, range(2))
    first.save_checkpoint(folder)
    unbroken = run(first, range(2, 4))
    second.load_checkpoint(folder)
    assert_close(run(second, range(2, 4)), unbroken, **EXACT)
    return unbroken


@on_ranks(2)
def test_the_manuals_recipe_trains_as_torch_optim_and_resumes(tmp_path):
    def new(package):
        return run_recipe("DeepSpeed", model=new_model(), fusestep=package)["engine"]

    configured({})
    assert_close(resumed(partial(new, fusestep), tmp_path), run(new(torch.optim), range(4)))


@pytest.mark.parametrize("zero", ZERO)
@pytest.mark.parametrize("bf16", [False, True])
@on_ranks(2)
def test_adamw_trains_as_torch_optim_and_resumes(zero, bf16, tmp_path):
    config = {"gradient_clipping": 0.1, "bf16": {"enabled": bf16}}
    ours, theirs = (
        partial(new_engine, partial(x.AdamW, lr=0.01), ZERO[zero], **config)
        for x in (fusestep, torch.optim)
    )
    assert_close(resumed(ours, tmp_path), run(theirs(), range(4)))


@pytest.mark.parametrize("zero", ["stage 2, offload", "stage 3"])
@pytest.mark.parametrize("name", ELEMENTWISE)
@on_ranks(2)
def test_an_elementwise_rule_gives_one_process_result_and_resumes(name, zero, tmp_path):
    rule = partial(fusestep.create, name, lr=0.01)
    assert_close(resumed(partial(new_engine, rule, ZERO[zero]), tmp_path), alone(rule))


@pytest.mark.parametrize("zero", ["stage 2", "stage 3, sub-groups"])
@on_ranks(2)
def test_options_and_a_combined_resume(zero, tmp_path):
    def combined(groups):
        first, second = fusestep.AdamW(groups[:1]), fusestep.Lion(groups[1:])
        return fusestep.Combined(first, second, ema_decay=0.5, l1_penalty=0.01)

    assert_close(
        resumed(partial(new_engine, combined, ZERO[zero]), tmp_path / "a"), alone(combined)
    )
    narrow = partial(fusestep.AdamW, state_dtype=torch.bfloat16)
    resumed(partial(new_engine, narrow, ZERO[zero]), tmp_path / "b")


@pytest.mark.parametrize("zero", ["stage 1", "stage 2, offload", "stage 3"])
@pytest.mark.parametrize("name", [*CUT, "Muon", "NorMuon", "caution", "norm_scope"])
@on_ranks(2)
def test_what_needs_whole_tensors_is_refused_by_name(name, zero):
    options = {
        "caution": {"caution": True},
        "norm_scope": {"norm_scope": "tensor", "max_grad_norm": 1.0},
    }.get(name, {})
    name = "AdamW" if options else name
    rule = partial(fusestep.create, name, **options)
    engine = new_engine(rule, ZERO[zero], lambda model: [x.weight for x in model[::2]])
    with pytest.raises(ValueError, match=f"{name}: .*DeepSpeed's ZeRO has flattened and cut"):
        run(engine, [0])


@pytest.mark.parametrize("zero", ["stage 2", "stage 3"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("Prodigy", {"d0": 0.1}), ("SGD", {"max_grad_norm": 0.1}), ("SGD", {"skip_nonfinite": True})],
)
@on_ranks(2)
def test_a_total_is_that_of_the_model_or_is_refused(name, options, zero):
    rule = partial(fusestep.create, name, lr=0.1, **options)
    spanning, one_group = partial(rule, process_group=dist.group.WORLD), nn.Module.parameters
    with pytest.raises(ValueError, match=r"would be local: pass process_group="):
        run(new_engine(rule, ZERO[zero], one_group), [0])
    with pytest.raises(ValueError, match="steps the model in 2 pieces"):
        run(new_engine(spanning, ZERO[zero]), [0])
    assert_close(run(new_engine(spanning, ZERO[zero], one_group), range(4)), alone(rule, one_group))


@pytest.mark.parametrize("zero", ["stage 2", "stage 3"])
@on_ranks(2)
def test_an_adagrad_is_refused_where_torch_optims_cannot_replace_it(zero):
    with pytest.raises(ValueError, match=r"RowwiseAdagrad: DeepSpeed's ZeRO .* lose this class"):
        new_engine(fusestep.RowwiseAdagrad, ZERO[zero])
    with pytest.raises(ValueError, match="lose l1_penalty"):
        new_engine(partial(fusestep.Adagrad, l1_penalty=0.1), ZERO[zero])


@on_ranks(2)
def test_a_groups_state_is_refused_where_the_group_is_cut():
    with pytest.raises(ValueError, match='raise "sub_group_size"'):
        run(new_engine(fusestep.AdamWScheduleFree, ZERO["stage 3, sub-groups"]), [0])


@pytest.mark.parametrize(
    ("stage", "config"),
    [
        (2, {}),
        (3, {}),
        (0, {"bf16": {"enabled": True}}),
        (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    ],
)
@on_ranks(2)
def test_eval_is_refused_on_a_copy_of_the_weights(stage, config, tmp_path):
    for rule in (fusestep.AdamWScheduleFree, partial(fusestep.AdamW, ema_decay=0.5)):
        stepped, loaded = (new_engine(rule, {"stage": stage}, **config) for _ in range(2))
        run(stepped, [0])
        stepped.save_checkpoint(tmp_path)
        loaded.load_checkpoint(tmp_path)
        for engine in (stepped, loaded):
            with pytest.raises(RuntimeError, match=r"under DeepSpeed.* eval\(\) cannot"):
                engine.basic_optimizer.eval()


@on_ranks(2)
def test_without_zero_nothing_is_refused():
    rule = partial(fusestep.Lamb, max_grad_norm=0.1, ema_decay=0.5)
    engine = new_engine(rule, {"stage": 0})
    assert_close(weights := run(engine, range(4)), alone(rule))
    engine.basic_optimizer.eval()
    assert not torch.equal(run(engine, [])[0], weights[0])


@on_ranks(2)
def test_a_model_that_is_cut_from_the_start_has_no_matrices():
    config = configured(ZERO["stage 3"])
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=config):
        model = mlp(torch.float32)
    with pytest.raises(ValueError, match="DeepSpeed's ZeRO has flattened"):
        fusestep.Muon([model[0].weight])
    with pytest.raises(ValueError, match="DeepSpeed's ZeRO"):
        fusestep.MuonAdamW(model)
    matrices, _ = fusestep.param_groups(model, {"ndim<2": {"weight_decay": 0}})
    assert matrices["param_names"] == ["0.weight", "2.weight", "4.weight"]


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def forward(self, x):
        return {"loss": (self.layers(x) - 1).square().mean()}


@on_ranks(2)
def test_trainer_leaves_the_clipping_to_deepspeed_and_refuses_an_average(tmp_path):
    config = configured({"stage": 2}, gradient_clipping="auto")
    import transformers
    from accelerate.state import AcceleratorState

    def new_trainer():
        AcceleratorState._reset_state(reset_partial_state=True)
        given = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "max_grad_norm": 0.1}
        given |= {"learning_rate": 0.01, "per_device_train_batch_size": 6, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            tmp_path, deepspeed=copy.deepcopy(config), **given
        )
        rows = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))
        return transformers.Trainer(Regression(), arguments, train_dataset=[{"x": x} for x in rows])

    def result(trainer, **how):
        trainer.train(**how)
        assert trainer.is_deepspeed_enabled
        return trainer.model.state_dict(), trainer.state.log_history[-2]["grad_norm"]

    theirs, ours = result(new_trainer()), result(fusestep.for_trainer(new_trainer(), "AdamW"))
    assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    second = fusestep.for_trainer(new_trainer(), "AdamW")
    assert_close(result(second, resume_from_checkpoint=f"{tmp_path}/checkpoint-2"), ours, **EXACT)
    with pytest.raises(ValueError, match="no saved model could hold the average"):
        fusestep.for_trainer(new_trainer(), "AdamW", ema_decay=0.9).train()

"""A rule that follows a package works with the code around it: arguments, groups, checkpoints."""

import copy
import functools
import inspect

import came_pytorch
import prodigyopt
import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from checkpoints.runs import copies, parameters, params_of, through_file, wave
from test_published_rules import timm  # noqa: F401
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.testing import assert_close

import fusestep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DECAY = {"weight_decay": 0.1}
CORRECTED = DECAY | {"decoupled_decay": True, "corrected_weight_decay": True}
CASES = [
    ("Prodigy", {"d0": 1e-3, "slice_p": 11}),
    ("AdamWScheduleFree", {"warmup_steps": 7}),
    ("Adan", DECAY),
    ("RMSpropTF", CORRECTED | {"momentum": 0.9, "caution": True}),
    ("Prodigy", {"d0": 1e-3, "use_bias_correction": True}),
    ("SGDScheduleFree", {"lr": 0.1}),
    ("CAME", {"lr": 0.01}),
    ("AdafactorHF", {"beta1": 0.9, "warmup_init": True}),
    ("Adopt", DECAY | {"decoupled": True, "corrected_weight_decay": True}),
    ("RMSpropTF", DECAY | {"momentum": 0.5, "lr_in_momentum": False, "caution": True}),
    ("RMSpropTF", DECAY | {"centered": True, "decoupled_decay": True, "caution": True}),
    ("Lion", {"caution": True}),
    ("AdamW", {"caution": True}),
]
FOLLOWERS = sorted({name for name, _ in CASES} - {"Lion", "AdamW"})
ONLY_IN_TIMM = {"corrected_weight_decay", "max_lr_snapshot", "clipping_threshold", "capturable"}
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
close = functools.partial(assert_close, rtol=1e-9, atol=1e-11)


@pytest.fixture
def theirs(timm):  # noqa: F811
    def find(name):
        if name == "AdafactorHF":
            return pytest.importorskip("transformers.optimization").Adafactor
        for package in (prodigyopt, schedulefree, came_pytorch):
            if hasattr(package, name):
                return getattr(package, name)
        file = {"RMSpropTF": "rmsprop_tf"}.get(name, name.lower())
        return getattr(timm(file), "AdamWLegacy" if name == "AdamW" else name)

    torch.set_default_dtype(torch.float64)  # of their counts
    yield find
    torch.set_default_dtype(torch.float32)


def model(dtype=torch.float64):
    """One tensor starts at zero, and the strides of another are not those of its shape."""
    *params, kernel = parameters(dtype, [(30,), (5, 9), (), (2, 3, 2, 2)])
    kernel = kernel.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    return [*params, kernel, torch.zeros(4, dtype=dtype, requires_grad=True)]


def built(kind, params, options):
    return kind([{"params": params[:2]}, {"params": params[2:]}], **options)


def run(optimizer, steps, absent=lambda step, i: i == 1 and step % 3 == 2):
    """By default, one tensor misses some steps."""
    getattr(optimizer, "train", list)()
    for step in steps:
        for i, param in enumerate(params_of(optimizer)):
            grad = wave(param.shape, 0.7 * step * step + i, param.dtype) + param.detach()
            param.grad = None if absent(step, i) else grad
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] and group["lr"] * 0.98
    return optimizer


def continued(source, kind, options):
    optimizer = built(kind, copies(source), options)
    optimizer.load_state_dict(through_file(source.state_dict()))
    return optimizer


def assert_same_run(ours, reference):
    close(params_of(ours), params_of(reference))
    for mine, its in zip(ours.param_groups, reference.param_groups, strict=True):
        for key in its.keys() - (ONLY_IN_TIMM if type(ours).__name__ not in FOLLOWERS else set()):
            expected = pytest.approx(its[key], 1e-9) if type(its[key]) is float else its[key]
            assert key in ("params", "foreach") or mine[key] == expected, key


@pytest.mark.parametrize("name", FOLLOWERS)
def test_it_takes_every_argument_by_position_and_by_keyword(name, theirs):
    its, mine = (inspect.signature(x).parameters for x in (theirs(name), getattr(fusestep, name)))
    defaults = {key: x.default for key, x in list(its.items())[1:]}
    if name == "CAME":  # whose reference fails on its own default
        defaults["lr"] = 2e-4
    assert {key: mine[key].default for key in defaults} == defaults
    positional = [[key for key in x if x[key].kind < x[key].KEYWORD_ONLY] for x in (its, mine)]
    assert positional[0] == positional[1]
    by_position = getattr(fusestep, name)(model(), *map(defaults.get, positional[0][1:]))
    assert by_position.defaults == fusestep.create(name, model(), **defaults).defaults


@every_case
@pytest.mark.sampled(3)
def test_a_run_goes_to_the_package_and_back(name, options, theirs):
    rule = getattr(fusestep, name)
    optimizer = run(built(rule, model(), options), range(4))
    unbroken = run(built(theirs(name), model(), options), range(4))
    assert_same_run(optimizer, unbroken)
    for kind, steps in ((theirs(name), range(4, 8)), (rule, range(8, 12))):
        optimizer = run(continued(optimizer, kind, options), steps)
        assert_same_run(optimizer, run(unbroken, steps))


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize(("name", "options"), [x for x in CASES if x[0] != "Adopt"], ids=str)
@pytest.mark.sampled(13)
def test_a_tensor_may_take_its_first_step_in_the_package(name, options, before, theirs):
    def absent(step, i):
        return i == 1 and step < before and name != "Adan"

    rule = getattr(fusestep, name)
    optimizer = run(built(rule, model(), options), range(before), absent)
    optimizer = run(continued(optimizer, theirs(name), options), range(before, 5), absent)
    optimizer = run(continued(optimizer, rule, options), range(5, 8), absent)
    assert_same_run(optimizer, run(built(theirs(name), model(), options), range(8), absent))


@pytest.mark.parametrize("name", ["Adopt", "Adan"])
def test_timm_begins_a_tensor_whose_entry_is_taken_out(name, theirs):
    def absent(step, i):
        return i == 1 and step < 3

    source = run(built(getattr(fusestep, name), model(), {}), range(3), absent)
    saved = through_file(source.state_dict())
    saved["state"] = {key: x for key, x in saved["state"].items() if x["step"]}
    optimizer = built(theirs(name), copies(source), {})
    optimizer.load_state_dict(saved)
    assert_same_run(run(source, range(3, 6), absent), run(optimizer, range(3, 6), absent))


@pytest.mark.parametrize("is_flat", [False, True])
@every_case
@pytest.mark.sampled(13)
def test_the_packages_distributed_checkpoint_loads(name, options, is_flat, theirs, tmp_path):
    first, second = (torch.nn.ParameterList(model()) for _ in range(2))
    source = run(built(theirs(name), list(first), options), range(4))
    flat = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    weights, state = get_state_dict(first, source, options=flat)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    optimizer = built(getattr(fusestep, name), list(second), {})
    fusestep.load_distributed(second, optimizer, tmp_path)
    assert_same_run(run(optimizer, range(4, 8)), run(source, range(4, 8)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Prodigy", {"d": 0.02, "d_max": 0.03, "d_numerator": 0.0, "k": 1}),
        ("AdamWScheduleFree", {"k": 1, "weight_sum": 0.0, "lr_max": -1.0}),
        ("Adan", {"step": 20}),
    ],
)
@pytest.mark.sampled(2)
def test_values_that_are_written_into_the_groups_are_used(name, values, theirs):
    both = [run(built(x, model(), {}), range(4)) for x in (getattr(fusestep, name), theirs(name))]
    for optimizer in both:
        for group in optimizer.param_groups:
            group.update(values)
    assert_same_run(*(run(x, range(4, 8)) for x in both))


def test_an_estimate_that_is_written_into_a_checkpoint_is_used():
    source = run(fusestep.Prodigy(model()), range(3))
    saved = through_file(source.state_dict())
    saved["param_groups"][0]["d"] = 0.25
    optimizer = fusestep.Prodigy(copies(source))
    optimizer.load_state_dict(saved)
    assert optimizer.d == 0.25


@pytest.mark.parametrize("name", ["Prodigy", "AdamWScheduleFree", "Adan"])
def test_a_state_dict_that_is_held_through_steps_goes_on_from_the_last(name):
    source = run(fusestep.create(name, model()[:3]), range(2))
    held = source.state_dict()
    held["param_groups"][0]["lr"] = run(source, range(2, 5)).param_groups[0]["lr"]
    optimizer = fusestep.create(name, copies(source))
    optimizer.load_state_dict(held)
    assert_same_run(run(optimizer, range(5, 7)), run(source, range(5, 7)))


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1029), (torch.float16, 70000)])
@pytest.mark.sampled(2)
def test_counts_that_the_package_has_rounded_up_are_ignored(dtype, count):
    source = run(fusestep.SGDScheduleFree(model(dtype), 0.01), [0])
    source.param_groups[0]["k"] = count
    package = schedulefree.SGDScheduleFree(copies(source))
    package.load_state_dict(through_file(source.state_dict()))
    source.load_state_dict(through_file(run(package, [1]).state_dict()))
    assert source.param_groups[0]["k"] == count + 1


def test_prodigyopts_checkpoint_from_before_its_first_estimate():
    params = model()
    for param in params:
        param.grad = torch.zeros_like(param)
    (source := prodigyopt.Prodigy(params)).step()
    assert "d_hat" not in source.param_groups[0]
    optimizer = fusestep.Prodigy(copies(source))
    optimizer.load_state_dict(source.state_dict())
    assert_same_run(run(optimizer, range(4)), run(source, range(4)))


def test_distributed_checkpoints_get_prodigys_state_in_the_shape_that_reshards():
    module = torch.nn.ParameterList(model())
    optimizer = run(fusestep.Prodigy(module.parameters()), [0])
    assert optimizer.state_dict()["state"][1]["s"].shape == (45,)
    assert get_state_dict(module, optimizer)[1]["state"]["1"]["s"].shape == (5, 9)


def test_flat_state_may_be_put_in_by_hand_as_zero_does():
    source = run(fusestep.Prodigy(model(), slice_p=11), range(3))
    optimizer, saved = fusestep.Prodigy(copies(source)), through_file(source.state_dict())
    optimizer.load_state_dict(saved)
    optimizer.state.update(zip(params_of(optimizer), saved["state"].values(), strict=True))
    assert_same_run(run(optimizer, range(3, 6)), run(source, range(3, 6)))


def test_a_slice_of_another_length_is_refused():
    saved = run(prodigyopt.Prodigy(model(), slice_p=2), range(2)).state_dict()
    saved["param_groups"][0]["slice_p"] = 3
    with pytest.raises(ValueError, match=r"state 's' has shape \(15,\)"):
        fusestep.Prodigy(model()).load_state_dict(saved)


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "master_bits": 32}])
@pytest.mark.sampled(2)
def test_a_sliced_run_resumes_with_the_same_bits(options):
    params = parameters(torch.bfloat16, [(40, 130), (7,), (3, 4)])
    options = options | {"slice_p": 11, "d0": 0.01}
    source = run(built(fusestep.Prodigy, params, options), range(3))
    optimizer = run(continued(source, fusestep.Prodigy, options), range(3, 6))
    assert_close(params_of(optimizer), params_of(run(source, range(3, 6))), rtol=0, atol=0)


def test_adan_restarts(theirs):
    both = [run(built(x, model(), {}), range(3)) for x in (fusestep.Adan, theirs("Adan"))]
    for optimizer in both:
        optimizer.restart_opt()
    assert_same_run(*(run(x, range(3, 7)) for x in both))


def test_adan_as_an_operator_takes_the_number_of_its_step(theirs):
    source = run(theirs("Adan")(model()), range(1))
    state = fusestep.functional.init("Adan", params := [x.detach() for x in model()])
    for step, number in enumerate([1, 20, 21]):
        if step:
            source.param_groups[0]["step"] = number - 1
            run(source, [step], lambda step, i: False)
        grads = [x.grad for x in params_of(source)]
        fusestep.functional.update_("Adan", params, grads, state, number, lr=1e-3 * 0.98**step)
    close(params, params_of(source))
    assert state[0]["group_step"] == 21


@pytest.mark.parametrize("options", [{}, {"warmup_init": True, "scale_parameter": False}])
@pytest.mark.sampled(2)
def test_transformers_schedule_logs_adafactors_rates(options, theirs):
    from transformers.optimization import AdafactorSchedule

    logs = []
    for kind in (fusestep.AdafactorHF, theirs("AdafactorHF")):
        optimizer, log = built(kind, model(), options), []
        for steps in (range(3), range(3, 6)):
            schedule = AdafactorSchedule(optimizer, 0.1)
            log.append([float(rate) for rate in schedule.get_last_lr()])
            for step in steps:
                run(optimizer, [step])
                schedule.step()
                log.append([float(rate) for rate in schedule.get_last_lr()])
            optimizer = continued(optimizer, kind, options)
        logs.append((log, params_of(optimizer)))
    close(*logs)


def test_a_groups_rate_gives_way_to_relative_steps(theirs):
    kinds = fusestep.AdafactorHF, theirs("AdafactorHF")
    assert_same_run(*(run(x([{"params": model(), "lr": 0.5}]), range(3)) for x in kinds))


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("Lion", {"corrected_weight_decay": True}),
        ("AdamW", {"corrected_weight_decay": True}),
        ("AdamW", {"clipping_threshold": 1.0}),
    ],
)
def test_timms_checkpoint_with_a_switch_that_ours_lacks_is_refused(name, switch, theirs):
    saved = run(theirs(name)(model(), **switch), range(2)).state_dict()
    with pytest.raises(ValueError, match=f"timm wrote it with {min(switch)}="):
        fusestep.create(name, model()).load_state_dict(saved)


def test_an_older_timms_checkpoint_keeps_the_constructors_peak_rate(theirs):
    options = DECAY | {"lr": 0.1, "decoupled": True, "corrected_weight_decay": True}
    source = run(theirs("Adopt")(model(), **options), range(3))
    del (saved := copy.deepcopy(source.state_dict()))["param_groups"][0]["max_lr_snapshot"]
    optimizer = fusestep.Adopt(copies(source), **options)
    optimizer.load_state_dict(saved)
    assert_same_run(run(optimizer, range(3, 6)), run(source, range(3, 6)))

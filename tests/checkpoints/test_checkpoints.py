"""A run that is saved and resumed goes on as if unbroken, and a misfit changes nothing.

Exchange with torch.optim is in test_torch_parity.py, and old files are in checkpoints/.
"""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from checkpoints.record import ALL_STATES, BLOCKED, MATRICES
from checkpoints.runs import RECODING, SHAPES, copies, parameters, params_of, through_file, train
from oracle import MATRIX_RULES, RULES
from torch import nn
from torch.testing import assert_close

import fusestep

every_rule = pytest.mark.parametrize("name", fusestep.optimizers())
FORMATS = [
    (dtype, {"state_dtype": state_dtype, "master_bits": master_bits})
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    for state_dtype in (None, torch.float32, torch.bfloat16, torch.int8)
    for master_bits in ((None,) if dtype == torch.float32 else (None, 24, 32))
]
COMPACT = {"state_dtype": torch.int8, "master_bits": 24}
MIXED_SHAPES = (*BLOCKED, (4100,), (7,))


def build(name, params, **options):
    return fusestep.create(name, params, **ALL_STATES.get(name, {}), **options)


def model_for(name, dtype=torch.float32, device="cpu"):
    return parameters(dtype, MATRICES if name in MATRIX_RULES else SHAPES, device)


def resumed(optimizer, **options):
    successor = type(optimizer)(copies(optimizer), **options)
    successor.load_state_dict(through_file(optimizer.state_dict()))
    return successor


def snapshot(optimizer):
    """Its tensors, and its groups, read without the code under test."""
    params = params_of(optimizer)
    tensors = [params, [optimizer.state.get(x, {}) for x in params], optimizer.skipped_steps]
    return copy.deepcopy((tensors, [group | {"params": None} for group in optimizer.param_groups]))


def assert_identical(optimizer, expected):
    tensors, groups = snapshot(optimizer)
    assert_close(tensors, expected[0], rtol=0, atol=0)
    assert groups == expected[1]


def addresses(optimizer):
    return [{key: x.data_ptr() for key, x in entry.items()} for entry in optimizer.state.values()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_rule
@pytest.mark.sampled(3)
def test_resuming_is_bit_identical(name, dtype, fast_device):
    optimizer = train(build(name, model_for(name, dtype, fast_device), seed=7), range(10))
    successors = [
        resumed(optimizer),
        copy.deepcopy(optimizer),
        pickle.loads(pickle.dumps(optimizer)),
    ]
    unbroken = snapshot(train(optimizer, range(10, 14)))
    for successor in successors:
        assert_identical(train(successor, range(10, 14)), unbroken)


@pytest.mark.parametrize("name", ["AdamW", "GlobalYellowFin"])
@pytest.mark.sampled(2, interpreted=True)
def test_resuming_is_bit_identical_on_every_back_end(name, device):
    optimizer = train(build(name, parameters(torch.bfloat16, device=device)), range(2))
    assert_identical(train(resumed(optimizer), [2]), snapshot(train(optimizer, [2])))


@every_rule
@pytest.mark.sampled(3)
def test_a_default_dtype_of_bfloat16_changes_nothing(name):
    unbroken = snapshot(train(build(name, model_for(name)), range(8)))
    torch.set_default_dtype(torch.bfloat16)
    try:
        successor = train(resumed(train(build(name, model_for(name)), range(4))), range(4, 8))
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(successor, unbroken)


@every_rule
def test_counts_go_on_past_the_integers_of_float32(name):
    optimizer = train(build(name, model_for(name)), range(2))
    saved = through_file(optimizer.state_dict())
    counts = saved["state"][0].keys() & {"step", "tuner_step"}
    for entry in saved["state"].values():
        entry |= {key: torch.tensor(2.0**24) for key in counts}  # float32, as torch.optim's
    optimizer.load_state_dict(saved)
    optimizer = train(resumed(train(optimizer, [2])), [3, 4])
    for param in params_of(optimizer):
        assert param.isfinite().all()
        assert all(optimizer.state[param][key].item() == 2**24 + 3 for key in counts)


@every_rule
def test_a_round_trip_before_the_first_step_changes_nothing(name):
    plain, tripped = build(name, model_for(name)), build(name, model_for(name))
    tripped.load_state_dict(tripped.state_dict())
    for optimizer in (plain, tripped):
        optimizer.param_groups[0]["lr"] /= 2  # as a scheduler made later does
    assert_identical(train(tripped, range(4)), snapshot(train(plain, range(4))))


@every_rule
def test_loading_rewinds_and_after_a_capture_in_place(name):
    optimizer = build(name, model_for(name))
    at_start = through_file(optimizer.state_dict())
    weights = copies(optimizer)
    first_run = snapshot(train(optimizer, range(3)))
    optimizer._engine.was_captured = True
    group, before = optimizer.param_groups[0], addresses(optimizer)
    optimizer.load_state_dict(at_start)
    optimizer.load_master_weights(weights)
    assert addresses(optimizer) == before
    assert optimizer.param_groups[0] is group
    assert_identical(train(optimizer, range(3)), first_run)


@every_rule
def test_loading_shares_no_memory_with_the_checkpoint(name):
    source = train(build(name, model_for(name)), range(2))
    before, successor = snapshot(source), build(name, copies(source))
    successor.load_state_dict(source.state_dict())
    train(successor, [2])
    assert_identical(source, before)


@pytest.mark.parametrize(("dtype", "storage"), FORMATS, ids=str)
@pytest.mark.sampled(3)
def test_every_storage_format_resumes_bit_for_bit(dtype, storage, fast_device):
    params = parameters(dtype, MIXED_SHAPES, fast_device)
    optimizer = train(fusestep.AdamW(params, **storage), range(10))
    successors = [resumed(optimizer, **storage), pickle.loads(pickle.dumps(optimizer))]
    unbroken = snapshot(train(optimizer, range(10, 13)))
    for successor in successors:
        assert_identical(train(successor, range(10, 13)), unbroken)


@every_rule
@pytest.mark.sampled(3)
def test_every_rule_resumes_bit_for_bit_from_compact_storage(name):
    optimizer = train(build(name, parameters(torch.bfloat16, BLOCKED), **COMPACT), range(4))
    assert_identical(train(resumed(optimizer, **COMPACT), [4]), snapshot(train(optimizer, [4])))


@pytest.mark.parametrize(
    ("storage", "bytes_per_element"),
    [
        ({"state_dtype": torch.float32}, 8),
        ({}, 4),
        ({"master_bits": 32}, 6),
        ({"state_dtype": torch.int8}, 2.2),
        (COMPACT, 3.2),
    ],
    ids=str,
)
def test_files_are_as_compact_as_the_state(storage, bytes_per_element, tmp_path):
    optimizer = train(fusestep.AdamW(parameters(torch.bfloat16, [(512, 256)]), **storage), [0])
    torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
    assert (tmp_path / "saved.pt").stat().st_size < bytes_per_element * 512 * 256 + 4096


@pytest.mark.parametrize(("narrow", "error"), [(torch.bfloat16, 2**-8), (torch.int8, RECODING)])
@pytest.mark.parametrize("writer", [fusestep.AdamW, torch.optim.AdamW])
def test_wide_state_loads_into_narrow_and_back(writer, narrow, error):
    wide = train(writer(parameters(shapes=MIXED_SHAPES)), range(5))
    small = fusestep.AdamW(copies(wide), state_dtype=narrow)
    small.load_state_dict(through_file(wide.state_dict()))
    assert small.state_dict()["state"][0]["exp_avg"].dtype == narrow
    widened = resumed(small)
    for param, original in zip(params_of(widened), params_of(wide), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            exact = wide.state[original][key]
            assert_close(widened.state[param][key], exact, rtol=error, atol=0)
    for optimizer in (wide, small, widened):
        train(optimizer, [5])
    for optimizer in (small, widened):  # the step itself is about 1e-3
        assert_close(params_of(optimizer), params_of(wide), rtol=0, atol=1e-3 * error + 1e-7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [None, 24, 32])
@pytest.mark.parametrize("saved_bits", [None, 24, 32])
def test_master_weights_keep_the_bits_that_both_sides_have(saved_bits, bits, dtype):
    source = train(fusestep.AdamW(parameters(dtype), master_bits=saved_bits), range(5))
    successor = resumed(source, master_bits=bits)
    expected = source.master_weights() if bits else [x.float() for x in params_of(source)]
    lost = torch.finfo(dtype).eps / 256 if (saved_bits, bits) == (32, 24) else 0
    assert_close(successor.master_weights(), expected, rtol=lost, atol=0)
    assert ("param:low" in train(successor, [5]).state_dict()["state"][0]) == bool(bits)


def test_hooks_run_in_order_and_may_replace_the_checkpoint():
    optimizer, calls = train(fusestep.Adam(parameters()), [0]), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved.pop("wrapped"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("last"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"), prepend=True)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert calls == ["saving", "loaded", "last"]
    assert list(saved) == ["wrapped"]


def test_tensor_rates_stay_the_same_tensors():
    source = fusestep.Adam(parameters(), lr=0.25, betas=(0.5, torch.tensor(0.75)))
    rate, beta = torch.tensor(1.0), torch.tensor(0.9)
    successor = resumed(train(source, [0]), lr=rate, betas=(beta, 0.999))
    group = successor.param_groups[0]
    assert group["lr"] is rate
    assert group["betas"][0] is beta
    assert (rate, group["betas"]) == (0.25, (0.5, 0.75))
    assert_close(params_of(train(successor, [1])), params_of(train(source, [1])), rtol=0, atol=0)


def test_groups_that_share_a_tensor_rate_can_load_different_ones():
    first, *rest = parameters()
    source = fusestep.SGD([{"params": [first], "lr": 0.5}, {"params": rest, "lr": 0.25}])
    successor = fusestep.SGD([{"params": [first]}, {"params": rest}], lr=torch.tensor(1.0))
    successor.load_state_dict(source.state_dict())
    assert [group["lr"] for group in successor.param_groups] == [0.5, 0.25]


def test_numpy_values_set_midway_load_with_weights_only():
    optimizer = train(fusestep.Adam(parameters()), [0])
    given = {"lr": np.float64(0.5), "betas": np.array([0.5, 0.75]), "amsgrad": np.True_}
    given |= {"initial_lr": np.float32(2), "peaks": [np.int64(3), (np.array(0.5),)]}
    optimizer.param_groups[0] |= given
    plain = {"lr": 0.5, "betas": (0.5, 0.75), "amsgrad": True}
    plain |= {"initial_lr": 2, "peaks": [3, (0.5,)]}
    assert plain.items() <= resumed(optimizer).param_groups[0].items()


@pytest.mark.parametrize("given_to", ["constructor", "group"])
def test_an_option_turned_off_midway_stays_off(given_to):
    def clipping():
        if given_to == "group":
            return fusestep.Adam([{"params": parameters(), "max_grad_norm": 1}])
        return fusestep.Adam(parameters(), max_grad_norm=1)

    optimizer, successor = copy.deepcopy(clipping()), clipping()
    optimizer.param_groups[0]["max_grad_norm"] = None
    successor.load_state_dict(through_file(optimizer.state_dict()))
    assert successor.param_groups[0]["max_grad_norm"] is None


def test_an_option_can_be_added_on_resuming():
    successor = resumed(train(fusestep.Adam(parameters()), [0]), max_grad_norm=1)
    assert successor.param_groups[0]["max_grad_norm"] == 1


def test_skipped_steps_are_kept():
    optimizer = train(fusestep.Adam(parameters(), skip_nonfinite=True), [0])
    params_of(optimizer)[0].grad.fill_(torch.inf)
    optimizer.step()
    assert resumed(optimizer).skipped_steps == copy.deepcopy(optimizer).skipped_steps == 1


def test_frozen_and_late_parameters_keep_their_own_counts():
    frozen, late, busy = params = parameters()
    optimizer = fusestep.Adam(params)
    frozen.requires_grad_(False)
    busy.grad = torch.ones_like(busy)
    optimizer.step()
    assert list(optimizer.state_dict()["state"]) == [1, 2]
    successor = train(resumed(optimizer), [1])
    assert [successor.state[x]["step"] for x in params_of(successor)] == [1, 1, 2]
    assert late.grad is None


def fit(model, optimizer, dtype=torch.float32):
    optimizer.zero_grad()
    model(torch.ones(2, 3, dtype=dtype)).square().sum().backward()
    optimizer.step()


def test_a_lazy_module_saves_before_it_has_shapes_and_resumes_after():
    model, twin = nn.LazyLinear(4), nn.LazyLinear(4)
    optimizer, successor = fusestep.Adam(model.parameters()), fusestep.Adam(twin.parameters())
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    fit(model, optimizer)
    with pytest.raises(ValueError, match=r"parameter 0: .* load the model's weights first"):
        successor.load_state_dict(optimizer.state_dict())
    twin.load_state_dict(model.state_dict())
    successor.load_state_dict(optimizer.state_dict())
    fit(model, optimizer)
    fit(twin, successor)
    assert_identical(successor, snapshot(optimizer))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("saved_first", [False, True])
def test_the_model_can_be_converted_after_the_optimizer_is_built(saved_first, dtype):
    late = nn.Linear(3, 4)
    early = copy.deepcopy(late).to(dtype)
    optimizer, expected = fusestep.Adam(late.parameters()), fusestep.Adam(early.parameters())
    if saved_first:
        optimizer.load_state_dict(optimizer.state_dict())
    fit(late.to(dtype), optimizer, dtype)
    fit(early, expected, dtype)
    assert_identical(optimizer, snapshot(expected))


def assert_refused(optimizer, saved, cause):
    before, where = snapshot(optimizer), addresses(optimizer)
    with pytest.raises(ValueError, match=cause) as refusal:
        optimizer.load_state_dict(saved)
    assert str(refusal.value).startswith(f"{type(optimizer).__name__} cannot load this checkpoint")
    assert_identical(optimizer, before)
    assert addresses(optimizer) == where


def named(params, names=("weight", "bias", "gain")):
    return list(zip(names, params, strict=True))


def saved_by(rule, params):
    decay = {"weight_decay": 0.1} if rule == "Adam" else {}  # without it, Adam is AdamW
    source = build(rule, params, lr_factor=0.125, max_grad_norm=2, **decay)
    return through_file(train(source, [0]).state_dict())


@functools.cache
def of_rule(rule):
    return saved_by(rule, named(parameters()))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.sampled(4)
def test_misfits_are_refused_and_the_run_goes_on(name):
    def saved(params=None):
        return saved_by(name, params or named(parameters()))

    optimizer = train(build(name, named(parameters())), range(3))
    untouched = copy.deepcopy(optimizer)
    for other in sorted(RULES.keys() - {name, "AdamW" * (name == "Adam")}):
        cause = f"another optimizer, {other}, wrote it"
        if isinstance(optimizer, RULES[other]):  # a parent's is judged on content
            cause = "it has decoupled_weight_decay=False|'weight': state 'sum' has shape"
        assert_refused(optimizer, of_rule(other), cause)
    newer = saved()
    newer["fusestep"]["format"] = 3
    assert_refused(optimizer, newer, "format 3 is newer than format 2: upgrade")
    resized = named(parameters(shapes=(SHAPES[0], (8,), ())))
    assert_refused(optimizer, saved(params=resized), r"parameter 'bias': state .* has shape \(8,")
    assert_refused(optimizer, saved(params=parameters()[:2]), r"hold \[2\] .* these hold \[3\]")
    swapped = named(parameters(), ("bias", "weight", "gain"))
    assert_refused(optimizer, saved(params=swapped), "'bias' in the place of 'weight'")
    assert_identical(train(optimizer, [3]), snapshot(train(untouched, [3])))


MISSING = ...  # its name in a test id must be the same in every process


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["state"], MISSING, "has the keys 'state' and 'param_groups'"),
        (["state"], [], "'state' must be a dict"),
        (["state", 1], 3, "parameter 1: its state must be a dict"),
        (["state", 1, "exp_avg"], MISSING, r"parameter 1: .* but not \['exp_avg'\]"),
        (["state", 1, "step"], MISSING, r"parameter 1: .* but not \['step'\]"),
        (["state", 1], {"step": 4}, r"parameter 1: .* but not \['exp_avg', 'exp_avg_sq'\]"),
        (["state", 1, "step"], -1, "parameter 1: its step must be a count, got -1"),
        (["state", 1, "step"], torch.nan, "parameter 1: its step must be a count, got nan"),
        (["state", 1, "exp_avg"], "zeros", "parameter 1: state 'exp_avg' must be a dense tensor"),
        (["state", 1, "exp_avg"], torch.zeros(7, dtype=torch.cfloat), "1: .* is torch.complex64"),
        (
            ["state", 1, "exp_avg"],
            torch.zeros(7, 1, dtype=torch.int8),
            "1: .*avg:signed_range",
        ),
        (["state", 1, "exp_avg"], torch.zeros(7, device="meta"), "1: .* must be a dense tensor"),
        (["param_groups"], None, "'param_groups' must be a list of dicts"),
        (["param_groups", 0, "params"], MISSING, "'param_groups' must be a list of dicts"),
        (["param_groups", 0, "lr"], torch.nan, "lr must be a finite number >= 0, got nan"),
        (["fusestep"], 1, "'fusestep' must be a dict"),
        (["fusestep", "format"], "1", "format must be an integer, got '1'"),
        (["fusestep", "skipped_steps"], torch.zeros(2), "skipped_steps must be a count"),
    ],
    ids=str,
)
def test_a_damaged_checkpoint_is_refused(path, value, cause):
    saved = place = through_file(train(fusestep.Adam(parameters(), lr=0.5), [0]).state_dict())
    for key in path[:-1]:
        place = place[key]
    if value is MISSING:
        del place[path[-1]]
    else:
        place[path[-1]] = value
    assert_refused(train(fusestep.Adam(parameters()), range(2)), saved, cause)
    assert_refused(fusestep.Adam(parameters()), saved, cause)


def test_a_flattened_distributed_checkpoint_that_lost_its_state_is_refused():
    group = fusestep.Adam(parameters()).state_dict()["param_groups"][0] | {"params": list("abc")}
    emptied = {"state": {key: {} for key in "abc"}, "param_groups": [group]}
    cause = "parameter 0: .* call get_optimizer_state_dict first"
    assert_refused(fusestep.Adam(parameters()), emptied, cause)


def test_a_subclass_takes_the_checkpoint_of_its_rule():
    class Tuned(fusestep.Adam):
        lr: float = 0.5

    source = train(fusestep.Adam(parameters()), range(2))
    successor = Tuned(copies(source))
    successor.load_state_dict(source.state_dict())
    assert_identical(train(successor, [2]), snapshot(train(source, [2])))

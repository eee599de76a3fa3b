"""Programs written for torch.optim, each run with a namesake and with its twin."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, train, wave
from oracle import RULES
from safetensors.torch import load as from_safetensors
from safetensors.torch import save as to_safetensors
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import fusestep

EXACT = {"rtol": 0, "atol": 0}
DENSE = [x for x in RULES if hasattr(torch.optim, x) and x != "SparseAdam"]
FIELDS = {"SGD": {"momentum": 0.9}, "Adagrad": {"initial_accumulator_value": 0.5}}
every_namesake = pytest.mark.parametrize("name", DENSE)


def assert_same_with_both(program):
    """The program takes `torch.optim` or `fusestep`, and returns tensors."""
    results = []
    for library in (fusestep, torch.optim):
        torch.manual_seed(0)
        results.append(program(library))
    assert_close(*results, rtol=1e-5, atol=2e-6)


def build(library, name, params=None, **fields):
    params = parameters() if params is None else params
    return getattr(library, name)(params, **FIELDS.get(name, {}) | fields)


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    assert all(Path(x.filename).is_relative_to(Path(__file__).parents[1]) for x in caught)
    return [str(x.message) for x in caught]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_a_linear_one_cycle_runs_to_its_end_and_resumes(name):
    def program(library):
        optimizer = build(library, name)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 10, anneal_strategy="linear")
        for step in range(10):
            train(optimizer, [step])
            scheduler.step()
        assert optimizer.param_groups[0]["lr"] < 0
        successor = build(library, name, copies(optimizer))
        successor.load_state_dict(through_file(train(optimizer, [10]).state_dict()))
        return params_of(optimizer), params_of(train(successor, [11]))

    assert_same_with_both(program)


@pytest.mark.parametrize("key", ["lr", "weight_decay", "momentum"])
def test_a_value_that_rounding_left_below_zero_steps_and_loads(key):
    def program(library):
        optimizer = train(build(library, "SGD"), [0])
        optimizer.param_groups[0][key] = -1e-9
        optimizer.load_state_dict(through_file(train(optimizer, [1]).state_dict()))
        return params_of(train(copy.deepcopy(optimizer), [2]))

    assert_same_with_both(program)


class QuantisedLinear(nn.Module):
    """A frozen integer weight, an offloaded one, and an adapter that trains."""

    def __init__(self, dtype):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(16, (6, 6)).to(dtype), requires_grad=False)
        self.offloaded = nn.Parameter(torch.empty(6, 6, device="meta"), requires_grad=False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)

    def forward(self, x):
        return x @ (self.codes.float() / 16) + self.up(self.down(x))


def fit(model, optimizer, inputs, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float8_e4m3fn], ids=str)
def test_a_frozen_quantised_base_is_ignored(dtype):
    def program(library):
        model, inputs = QuantisedLinear(dtype), torch.randn(4, 6)
        optimizer = library.AdamW(model.named_parameters())
        fit(model, optimizer, inputs)
        saved = through_file(optimizer.state_dict())
        successor = library.AdamW(model.named_parameters())
        successor.load_state_dict(saved)
        fit(model, successor, inputs)
        return model.up.weight, model.down.weight, list(saved["state"])

    assert_same_with_both(program)


def test_a_frozen_base_is_ignored_everywhere_until_it_has_a_gradient():
    model = QuantisedLinear(torch.uint8)
    options = {"state_dtype": torch.int8, "master_bits": 24, "max_grad_norm": 1}
    optimizer = fusestep.Combined(fusestep.AdamW(model.named_parameters()), **options)
    fit(model, optimizer, torch.randn(4, 6))
    optimizer.load_master_weights(copy.deepcopy(optimizer).master_weights())
    assert optimizer.state_spec().bytes == 2 * (8 + 2 * 12 * 2)
    assert "2 tensors" in optimizer.explain(code=False)
    model.offloaded.grad = torch.empty_like(model.offloaded)
    with pytest.raises(ValueError, match=r"'offloaded': .* on meta"):
        optimizer.step()


@every_namesake
def test_a_rate_finder_leaves_nothing_behind(name):
    def program(library):
        optimizer = build(library, name, lr=0.01)
        weights, fresh = copies(optimizer), optimizer.state_dict()
        fresh = copy.deepcopy(fresh) if name == "Adagrad" else fresh  # torch's has begun to alias
        optimizer.param_groups[0]["lr"] = 1e-4
        sweep = lr_scheduler.ExponentialLR(optimizer, 10)
        for step in range(3):
            train(optimizer, [step])
            sweep.step()
        optimizer.load_state_dict(fresh)
        for param, weight in zip(params_of(optimizer), weights, strict=True):
            param.data.copy_(weight)
        lr_scheduler.LambdaLR(optimizer, lambda _: 0.5)
        return params_of(train(optimizer, range(3)))

    assert_same_with_both(program)


@every_namesake
def test_a_stash_outlives_loading_another_checkpoint(name):
    def program(library):
        optimizer = train(build(library, name), range(2))
        stash = optimizer.state_dict()
        optimizer.load_state_dict(train(build(library, name, lr=0.5), range(5, 8)).state_dict())
        train(optimizer, [2]).load_state_dict(stash)
        return params_of(train(optimizer, [3]))

    assert_same_with_both(program)


def test_a_state_dict_aliases_the_state_and_a_stashed_tensor_rate_keeps_its_value():
    optimizer = train(fusestep.Adam(parameters(), lr=torch.tensor(0.25)), [0])
    stash = optimizer.state_dict()
    assert stash["state"][0]["exp_avg"] is optimizer.state[params_of(optimizer)[0]]["exp_avg"]
    optimizer.load_state_dict(fusestep.Adam(parameters(), lr=0.5).state_dict())
    assert (stash["param_groups"][0]["lr"], optimizer.param_groups[0]["lr"]) == (0.25, 0.5)


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "master_bits": 24}], ids=str)
@pytest.mark.parametrize("name", RULES)
def test_saving_before_the_first_step_leaves_no_trace(name, options):
    params = parameters(torch.bfloat16 if options else torch.float32, [(64, 64), (3,)])
    optimizer = fusestep.create(name, params, **options)
    saved = optimizer.state_dict()
    assert len(optimizer.state) == 0
    optimizer.load_state_dict(saved)
    assert len(optimizer.state) == 0
    params[0].data = params[0].data.repeat(2, 1)
    optimizer.load_state_dict(saved)
    assert len(optimizer.state) == 0


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Rprop", "NAdam"])
def test_embeddings_are_resized_after_a_round_trip(name):
    def program(library):
        model = nn.Embedding(4, 3)
        optimizer = build(library, name, model.parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        model.weight.data = torch.randn(6, 3)
        fit(model, optimizer, torch.arange(6))
        return model.weight

    assert_same_with_both(program)


def test_a_warm_start_with_a_count_of_zero_is_kept():
    def program(library):
        saved = through_file(train(library.Adam(parameters()), range(2)).state_dict())
        for entry in saved["state"].values():
            entry["step"].zero_()
        optimizer = library.Adam(parameters())
        optimizer.load_state_dict(saved)
        return params_of(train(optimizer, [2]))

    assert_same_with_both(program)


def mapped(function, value):
    if isinstance(value, dict):
        return {key: mapped(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(function, x) for x in value]
    return function(value)


def through_safetensors(saved):
    tensors = {}

    def set_aside(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors[key := f"tensor {len(tensors)}"] = value.clone()
        return key

    text = json.dumps(mapped(set_aside, saved))
    tensors = from_safetensors(to_safetensors(tensors))
    return mapped(lambda x: tensors.get(x, x), json.loads(text))


def through_numpy(saved):
    def as_array(value):
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy().copy()
        return np.array(value) if isinstance(value, int | float | str) else value

    return mapped(as_array, saved)


def through_json(saved):
    return json.loads(json.dumps(saved, default=torch.Tensor.tolist))


def without_header(saved):
    return through_file({key: saved[key] for key in ("state", "param_groups")})


COMPACT = {"state_dtype": torch.int8, "master_bits": 24}


@pytest.mark.parametrize(
    "carry", [through_safetensors, through_numpy, through_json, without_header]
)
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("AdamW", COMPACT), ("GlobalYellowFin", {})], ids=str
)
def test_a_checkpoint_that_was_taken_apart_resumes_exactly_or_is_refused(name, options, carry):
    params = parameters(torch.bfloat16 if options else torch.float32, [(64, 64), (3,)])
    optimizer = train(fusestep.create(name, params, **options), range(2))
    successor = fusestep.create(name, copies(optimizer), **options)
    saved = carry(optimizer.state_dict())
    if options and carry is through_json:  # which makes numbers of the codes
        with pytest.raises(ValueError, match="has shape"):
            successor.load_state_dict(saved)
        return
    successor.load_state_dict(saved)
    assert_close(*(params_of(train(x, [2, 3])) for x in (successor, optimizer)), **EXACT)


@pytest.mark.parametrize("pattern", ["{0}.{1}", "state.{0}.{1}", "{1}/{0}"])
def test_state_that_was_left_flat_is_no_fresh_start(pattern):
    saved = train(fusestep.Adam(parameters()), [0]).state_dict()
    entries = saved["state"].items()
    saved["state"] = {pattern.format(i, key): x for i, its in entries for key, x in its.items()}
    with pytest.raises(ValueError, match="in no group's 'params'"):
        fusestep.Adam(parameters()).load_state_dict(saved)


def test_the_users_own_keys_in_the_state_come_back_as_they_were():
    optimizer = train(fusestep.Adam(parameters()), [0])
    own = {"steps_seen": [1, 2], "exp_avg_note": ["a"]}
    optimizer.state[params_of(optimizer)[0]] |= own
    optimizer.state["epoch"] = 3
    successor = fusestep.Adam(copies(optimizer))
    successor.load_state_dict(through_file(optimizer.state_dict()))
    assert own.items() <= train(successor, [1]).state[params_of(successor)[0]].items()
    assert successor.state["epoch"] == 3


@pytest.mark.parametrize(
    ("name", "lacks", "extra"),
    [
        ("Adam", ["amsgrad", "maximize", "foreach", "decoupled_weight_decay"], {}),
        ("Adam", [], {"momentum": 0.9}),
        ("AdamW", ["decoupled_weight_decay", "capturable", "fused"], {"name": "body"}),
        ("SGD", ["nesterov", "maximize"], {}),
        ("SGD", [], {"betas": (0.9, 0.99)}),
        ("RMSprop", ["momentum", "centered", "capturable"], {}),
        ("RAdam", ["decoupled_weight_decay", "maximize"], {}),
    ],
    ids=str,
)
def test_checkpoints_of_older_and_patched_pytorch_load(name, lacks, extra):
    def program(library):
        saved = through_file(train(build(torch.optim, name), range(2)).state_dict())
        group = saved["param_groups"][0]
        saved["param_groups"] = [{key: group[key] for key in group.keys() - lacks} | extra]
        for entry in saved["state"].values():
            entry |= {"step": int(entry["step"])} if "step" in entry else {}
        optimizer = build(library, name)
        optimizer.load_state_dict(saved)
        return params_of(train(optimizer, [2]))

    assert_same_with_both(program)


@pytest.mark.parametrize(
    ("writer", "reader"), [("AdamW", "Adam"), ("Adam", "AdamW"), ("Logged", "AdamW")]
)
def test_a_related_class_with_the_same_update_loads(writer, reader):
    def program(library):
        classes = {"Logged": type("Logged", (library.AdamW,), {})} | vars(library)
        saved = train(classes[writer](parameters()), range(2)).state_dict()
        optimizer = classes[reader](parameters())
        optimizer.load_state_dict(saved)
        return params_of(train(optimizer, [2]))

    assert_same_with_both(program)


def test_named_parameters_that_changed_groups_take_their_state_along_or_are_refused():
    a, b = zip("ab", parameters(shapes=[(3,), (3,)]), strict=True)
    before = train(fusestep.Adam([{"params": [a], "lr": 0.5}, {"params": [b]}]), range(2))
    after = fusestep.Adam([{"params": [b]}, {"params": [a]}])
    with pytest.raises(ValueError, match="'a' in the place of 'b'; strict=False loads by name"):
        after.load_state_dict(before.state_dict())
    assert after.load_state_dict(before.state_dict(), strict=False) == {}
    assert_close(*([x.state[a[1]], x.state[b[1]]] for x in (after, before)), **EXACT)
    assert [group["lr"] for group in after.param_groups] == [1e-3, 0.5]


@pytest.mark.parametrize("options", [{}, {"master_bits": 32}], ids=str)
def test_low_bits_beside_float32_weights_are_lost_with_a_warning(options):
    source = train(fusestep.AdamW(parameters(torch.bfloat16), master_bits=32), range(2))
    wide = fusestep.AdamW([x.detach().float().requires_grad_() for x in copies(source)], **options)
    (message,) = warnings_of(lambda: wide.load_state_dict(source.state_dict()))
    assert "low bits" in message


def shared_adam(library, count):
    class SharedAdam(library.Adam):
        def __init__(self, params):
            super().__init__(params, lr=0.1)
            for param in params_of(self):
                state = self.state[param]
                state["step"] = torch.zeros(count).share_memory_()
                state["exp_avg"] = torch.zeros_like(param).share_memory_()
                state["exp_avg_sq"] = torch.zeros_like(param).share_memory_()

    return SharedAdam(parameters())


def shared_adagrad(library, _):
    optimizer = build(library, "Adagrad")
    optimizer.share_memory()
    return optimizer


def held_state(optimizer, keys=("exp_avg", "exp_avg_sq", "sum", "step")):
    entries = [optimizer.state[param] for param in params_of(optimizer)]
    return [entry[key] for entry in entries for key in keys if key in entry]


@pytest.mark.parametrize(
    ("share", "count"), [(shared_adam, ()), (shared_adam, (1,)), (shared_adagrad, None)]
)
def test_state_in_shared_memory_is_the_state_that_is_updated(share, count):
    def program(library):
        optimizer = share(library, count)
        held = held_state(optimizer)
        train(optimizer, range(3))
        return params_of(optimizer), [x.float() for x in held]

    assert_same_with_both(program)


@pytest.mark.parametrize("share", [shared_adam, shared_adagrad])
def test_loading_fills_shared_memory(share):
    optimizer = share(fusestep, (1,))
    held, fresh = held_state(optimizer), through_file(optimizer.state_dict())
    start = copy.deepcopy(held)
    early, values = through_file(train(optimizer, [0]).state_dict()), copy.deepcopy(held)
    for saved, expected in ((early, values), (fresh, start)):
        train(optimizer, [1]).load_state_dict(saved)
        assert all(x.is_shared() for x in held_state(optimizer))
        assert_close(held, expected, **EXACT)


def test_a_subclass_keeps_attributes_with_the_names_of_fields_and_options():
    def program(library):
        class Clipped(library.AdamW):
            model: nn.Module
            history: "list[Undefined]" = ()  # noqa: F821

            def __init__(self, params, lr, max_grad_norm):
                self.lr = lr
                super().__init__(params, lr=2 * lr)
                self.max_grad_norm, self.seed = max_grad_norm, "fixed"

            def step(self):
                nn.utils.clip_grad_norm_(params_of(self), self.max_grad_norm)
                super().step()

        optimizer = train(Clipped(parameters(), 0.1, 0.5), range(3))
        assert isinstance(optimizer, torch.optim.AdamW)
        return params_of(optimizer), optimizer.lr

    assert_same_with_both(program)


def test_a_subclass_keeps_properties_and_methods_with_such_names():
    def program(library):
        class Handy(library.SGD):
            @property
            def lr(self):
                return self.param_groups[0]["lr"]

            @lr.setter
            def lr(self, value):
                self.param_groups[0]["lr"] = value

            def seed(self):
                return 7

        optimizer = type("Child", (Handy,), {})(parameters())
        optimizer.lr *= 100
        return params_of(train(optimizer, range(2))), optimizer.lr, optimizer.seed()

    assert_same_with_both(program)


@every_namesake
def test_a_namesake_is_an_instance_of_its_twin(name):
    assert isinstance(build(fusestep, name), getattr(torch.optim, name))


@pytest.mark.parametrize(
    ("name", "args", "fields"),
    [
        ("Adam", (), {"amsgrad": 1, "maximize": 0, "foreach": 0, "capturable": None}),
        ("Adam", (np.float32(0.1), [0.5, 0.75], 0.01, False, np.True_), {}),
        ("SGD", (1, 0.5, 0, 0, 1), {"fused": 0}),
        ("SGD", (torch.tensor([0.1]),), {"nesterov": None}),
        ("RMSprop", (0.01, 0.9, 1e-3, 0, 0, True, False, False, True), {}),
        ("Adagrad", (0.1, 0, 0, 1, 0, False), {}),
        ("Rprop", (), {"step_sizes": [0, float("inf")]}),
    ],
    ids=str,
)
def test_switches_and_numbers_may_be_spelled_loosely(name, args, fields):
    assert_same_with_both(
        lambda x: params_of(train(getattr(x, name)(parameters(), *args, **fields), range(2)))
    )


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adagrad"])
def test_a_run_switches_to_another_rule_with_the_same_groups(name):
    def program(library):
        first = train(library.Adam([{"params": parameters(), "used": True}]), range(2))
        return params_of(train(build(library, name, first.param_groups), [2, 3]))

    assert_same_with_both(program)


@pytest.mark.parametrize(("steps", "buffer"), [(0, torch.ones_like), (2, lambda _: None)])
def test_momentum_is_seeded_or_cleared_by_hand(steps, buffer):
    def program(library):
        optimizer = train(build(library, "SGD", lr=0.1, dampening=0.5), range(steps))
        for param in params_of(optimizer):
            optimizer.state[param]["momentum_buffer"] = buffer(param)
        return params_of(train(optimizer, [2, 3]))

    assert_same_with_both(program)


def test_a_parameter_is_taken_out_of_a_checkpoint_by_hand():
    def program(library):
        first = train(library.Adam(parameters()), range(2))
        saved, optimizer = first.state_dict(), library.Adam(copies(first)[1:])
        del saved["param_groups"][0]["params"][0]
        optimizer.load_state_dict(saved)
        return params_of(train(optimizer, [2]))

    assert_same_with_both(program)


def test_a_group_may_turn_momentum_off_beside_nesterov():
    def program(library):
        a, b, c = parameters()
        groups = [{"params": [a], "momentum": 0}, {"params": [b], "dampening": 0.5}, {"params": c}]
        return params_of(train(library.SGD(groups, 0.1, 0.9, nesterov=True), range(3)))

    assert_same_with_both(program)
    with pytest.raises(ValueError, match="SGD: nesterov=True needs a momentum"):
        fusestep.SGD(parameters(), nesterov=True)


@pytest.mark.parametrize("limit", [0, float("inf"), torch.tensor(0.0)], ids=str)
def test_a_norm_limit_of_zero_or_infinity_never_clips(limit):
    optimizer = train(fusestep.SGD(parameters(), 0.1, max_grad_norm=limit), range(2))
    assert_close(params_of(optimizer), params_of(train(torch.optim.SGD(parameters(), 0.1), [0, 1])))
    if limit:
        norm = nn.utils.get_total_norm([x.grad for x in params_of(optimizer)])
        assert_close(optimizer.grad_norm.float(), norm)


@pytest.mark.parametrize("text", ["int8", "torch.int8", "bfloat16"])
def test_a_dtype_may_be_a_string(text):
    optimizer = fusestep.AdamW(parameters(shapes=[(64, 64)]), state_dtype=text)
    assert str(optimizer.state_spec()[-1].dtype).endswith(text)


def test_schedules_take_their_shortest_forms():
    assert fusestep.schedules.cosine(3e-4, 1000)(1000) == 0
    assert fusestep.schedules.cosine(0.1, 1000)(1000) == 0.01
    drop = fusestep.schedules.multi_factor(1.0, [5], 0.5)
    assert (drop(1), drop(9)) == (1, 0.5)


@pytest.mark.parametrize("sparse", [False, True])
def test_lazy_beside_dense_gradients_gets_one_warning(sparse):
    optimizer = fusestep.Adam(parameters(shapes=[(4, 2), (4, 3)]), lazy=True)
    messages = warnings_of(lambda: train(optimizer, range(3), sparse))
    assert ["sparse=True" in x for x in messages] == [True] * (not sparse)


@pytest.mark.parametrize("gamma", [1, 0.5])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_schedule_on_ftrl_gets_one_warning(rate, gamma):
    optimizer = fusestep.FTRL(parameters(), lr=rate(0.25))
    scheduler = lr_scheduler.ExponentialLR(optimizer, gamma)

    def loop():
        for step in range(4):
            train(optimizer, [step])
            scheduler.step()

    assert ["Keep it constant" in x for x in warnings_of(loop)] == [True] * (gamma != 1)


def test_a_rate_that_the_host_cannot_read_gets_no_such_warning(monkeypatch):
    monkeypatch.setattr("fusestep.compiler.settings.host_can_read", lambda _: False)
    optimizer = fusestep.FTRL(parameters(), lr=torch.tensor(0.25))
    assert warnings_of(lambda: train(optimizer, range(3))) == []


def test_a_new_head_and_a_resized_table_start_afresh_without_strict():
    body, table, old_head = parameters(shapes=[(3,), (4, 2), (2,)])
    before = fusestep.Adam([("body", body), ("table", table), ("old", old_head)], lr=0.5)
    saved = train(before, range(2)).state_dict()
    grown, head = parameters(shapes=[(6, 2), (2,)])
    after = train(fusestep.Adam([("head", head), ("table", grown), ("body", body)]), [0])
    left_out = after.load_state_dict(saved, strict=False)
    assert left_out == {
        "head": "the checkpoint has no state of this rule for it",
        "table": "state 'exp_avg' has shape (4, 2), not (6, 2)",
        "old": "it is only in the checkpoint",
    }
    assert_close(after.state[body], before.state[body], **EXACT)
    assert [train(after, [2]).state[head]["step"], after.state[grown]["step"]] == [1, 1]
    assert (after.state[body]["step"], after.param_groups[0]["lr"]) == (3, 0.5)


def test_without_names_or_strict_state_follows_the_position_in_its_group():
    a, b, c, d = parameters(shapes=[(3,)] * 4)
    before = train(torch.optim.Adam([{"params": [a]}, {"params": [b]}]), range(2))
    after = fusestep.Adam([{"params": [a, c]}, {"params": [b]}, {"params": [d]}])
    assert list(after.load_state_dict(before.state_dict(), strict=False)) == [1, 3]
    assert_close(
        [after.state[x] for x in (a, b)], [before.state[x] for x in (a, b)], check_dtype=False
    )


def test_a_state_can_be_added_to_a_run_without_strict():
    class Averaged(fusestep.Momentum):
        def update(self, p, g, velocity, average):
            super().update(p, g, velocity)
            average.lerp_(p, 0.5)

    before = train(fusestep.Momentum([wave((3,), 0, torch.float32).requires_grad_()]), range(2))
    after = Averaged(copies(before))
    with pytest.raises(ValueError, match=r"but not \['average'\]"):
        after.load_state_dict(before.state_dict())
    left_out = after.load_state_dict(before.state_dict(), strict=False)
    assert left_out == {0: "the checkpoint has no average for it"}
    assert_close(*(params_of(train(x, [2])) for x in (after, before)), **EXACT)


def test_another_rules_checkpoint_is_refused_without_strict_too():
    with pytest.raises(ValueError, match="another optimizer, Lion, wrote it"):
        fusestep.Adam(parameters()).load_state_dict(
            fusestep.Lion(parameters()).state_dict(), strict=False
        )


def test_a_subclass_may_have_its_own_grad_norm():
    def program(library):
        class Counting(library.AdamW):
            def step(self):
                self.skipped_steps = getattr(self, "skipped_steps", 0) + 1
                self.grad_norm = params_of(self)[0].grad.norm()
                super().step()

        optimizer = train(Counting(parameters()), range(2))
        return [optimizer.grad_norm, torch.as_tensor(optimizer.skipped_steps)]

    assert_same_with_both(program)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_frozen_parameter_may_be_listed_twice():
    def program(library):
        frozen, (trained, *_) = torch.ones(2), parameters()
        optimizer = library.AdamW([frozen, trained, frozen])
        for _ in range(2):
            trained.grad = torch.ones_like(trained)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return [frozen, trained]

    assert_same_with_both(program)


@pytest.mark.parametrize(
    ("writer", "reader"), [("Lamb", "AdamW"), ("AdamW", "Lion"), ("NorMuon", "Muon")]
)
def test_another_rules_checkpoint_is_refused_without_its_header_too(writer, reader):
    """A distributed checkpoint has none."""
    optimizers = (getattr(fusestep, x)(parameters(shapes=[(3, 4)])) for x in (writer, reader))
    saved = train(next(optimizers), range(2)).state_dict()
    del saved["fusestep"]
    with pytest.raises(ValueError, match="another optimizer wrote it"):
        next(optimizers).load_state_dict(saved)


def test_a_checkpoint_of_schedule_free_radam_is_refused():
    theirs = pytest.importorskip("schedulefree").RAdamScheduleFree(parameters())
    with pytest.raises(ValueError, match="RAdamScheduleFree"):
        fusestep.AdamWScheduleFree(parameters()).load_state_dict(theirs.state_dict())


def test_states_that_began_in_another_order_stay_with_their_parameters():
    def program(library):
        optimizer = build(library, "AdamW", params := parameters(shapes=[(3,)] * 4))
        for stepped in ([3, 1], [2], [0, 3], [0, 1, 3], [1, 2], [0, 1, 3]):
            for i, param in enumerate(params):
                param.grad = torch.randn(3) if i in stepped else None
            optimizer.step()
        return params, [optimizer.state[x]["exp_avg"] for x in params]

    assert_same_with_both(program)

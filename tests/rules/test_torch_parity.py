"""A name that torch.optim has means the same arguments, update, state and checkpoints."""

import ast
import inspect
import itertools
import sys
import warnings

import pytest
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, train
from oracle import RULES
from torch.testing import assert_close

import fusestep

NAMESAKES = [name for name in RULES if hasattr(torch.optim, name)]  # test_muon.py has the last
ONLY_IN_TORCH = ["LBFGS"]
ONLY_REAL = {"SparseAdam", "Adafactor"}  # in torch.optim
SWITCHES = {"foreach", "fused", "capturable", "differentiable"}

DECAY = {"weight_decay": [0, 0.1]}
MOMENTS = {"betas": [(0.8, 0.9)], "eps": [1e-3]}
DECOUPLING = {"decoupled_weight_decay": [False, True]}
# Every combination is run. A class's last one turns the most on.
GRIDS = {
    "Adadelta": DECAY | {"rho": [0, 1, 0.7], "eps": [1e-3]},
    "Adafactor": DECAY | {"beta2_decay": [-0.5], "eps": [(1e-6, 1e-2)], "d": [1, 2]},
    "Adagrad": DECAY | {"lr_decay": [0, 0.1], "initial_accumulator_value": [0, 0.5], "eps": [1e-3]},
    "Adam": DECAY | MOMENTS | DECOUPLING | {"amsgrad": [False, True]},
    "Adamax": DECAY | MOMENTS | {"betas": [(0.0, 0.0), (0.8, 0.9)]},
    "AdamW": DECAY | MOMENTS | {"amsgrad": [False, True]},
    "ASGD": DECAY | {"lambd": [0, 0.1], "alpha": [0.5], "t0": [0, 3]},
    "NAdam": DECAY | MOMENTS | DECOUPLING | {"momentum_decay": [0, 0.5]},
    "RAdam": DECAY | MOMENTS | DECOUPLING | {"betas": [(0.8, 0.5), (0.8, 0.9)]},
    "RMSprop": DECAY
    | {"alpha": [0.8], "eps": [1e-3], "momentum": [0, 0.7], "centered": [False, True]},
    "Rprop": {"etas": [(0.1, 3), (0.3, 1.5)], "step_sizes": [(0, 1), (0.01, 0.08)]},
    "SGD": DECAY | {"nesterov": [True, False], "momentum": [0, 0.7], "dampening": [0, 0.4]},
    "SparseAdam": MOMENTS | {"betas": [(0.0, 0.0), (0.8, 0.9)]},
}


def grid(name):
    axes = GRIDS[name] | {"lr": [0.05]}
    rows = (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))
    return [x for x in rows if not x.get("nesterov") or (x["momentum"] and not x["dampening"])]


def arguments_of(optimizer_class):
    return inspect.signature(optimizer_class).parameters


def plain_loop(name, params, **arguments):
    theirs = getattr(torch.optim, name)
    switches = dict.fromkeys({"foreach", "fused"} & arguments_of(theirs).keys(), False)
    return theirs(params, **arguments, **switches)


def run(optimizer, steps):
    return train(optimizer, steps, sparse=type(optimizer).__name__ == "SparseAdam")


def model_for(name, dtype=torch.float64, device="cpu"):
    if name == "SparseAdam":
        return parameters(dtype, [(6, 3), (4, 1)], device)
    return parameters(dtype, device=device)


def assert_same_run(ours, theirs, tolerance=1e-11):
    close = {"rtol": tolerance, "atol": tolerance, "check_device": False}
    for mine, its in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(mine, its, **close)
        for key, value in theirs.state[its].items():
            assert_close(ours.state[mine][key], torch.as_tensor(value), check_dtype=False, **close)


@pytest.fixture(autouse=True)
def _float64_scalars():
    """torch.optim keeps NAdam's product and ASGD's rate in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_every_optimizer_of_torch_is_here_or_refused():
    classes = {name: x for name, x in vars(torch.optim).items() if inspect.isclass(x)}
    theirs = {name for name, x in classes.items() if issubclass(x, torch.optim.Optimizer)}
    assert theirs - {"Optimizer"} == {*NAMESAKES, "Muon", *ONLY_IN_TORCH}


@pytest.mark.parametrize("name", [*NAMESAKES, "Muon"])
def test_arguments_and_defaults(name):
    ours, theirs = arguments_of(getattr(fusestep, name)), arguments_of(getattr(torch.optim, name))
    assert {key: ours[key].default for key in theirs} == {k: x.default for k, x in theirs.items()}


def values_to_try(name, default):
    """Every word in the installed class's file, and numbers on and around the usual bounds."""
    numbers = [-2, -0.5, 0, 1e-30, 0.5, 1, 1.5, 2, 99, 100, 1e30]
    if isinstance(default, tuple):
        return [(*default[:i], x, *default[i + 1 :]) for i in range(len(default)) for x in numbers]
    if type(default) in (int, float):
        return numbers
    tree = ast.parse(inspect.getsource(sys.modules[getattr(torch.optim, name).__module__]))
    texts = {x.value for x in ast.walk(tree) if isinstance(x, ast.Constant)}
    words = sorted(x for x in texts if isinstance(x, str) and x.isidentifier())
    return [True, False] if isinstance(default, bool) else [None, *words]


def is_meaningless(eps=0, ns_steps=0, step_sizes=(0, 0), **others):
    """torch.optim does not check these, in Muon and in Rprop."""
    return eps < 0 or ns_steps < 0 or not 0 <= step_sizes[0] <= step_sizes[1]


def steps_with(module, name, **arguments):
    """Whether it takes them, and then two steps that end in finite weights."""
    try:
        with warnings.catch_warnings(action="ignore"):
            optimizer = getattr(module, name)(parameters(shapes=[(4, 3)]), **arguments)
            return module is fusestep or params_of(run(optimizer, range(2)))[0].isfinite().all()
    except (ValueError, TypeError, RuntimeError, ArithmeticError):
        return False


@pytest.mark.parametrize("name", [*NAMESAKES, "Muon"])
def test_every_value_that_the_installed_pytorch_allows_is_allowed(name):
    refused = []
    for key, argument in arguments_of(getattr(torch.optim, name)).items():
        for value in values_to_try(name, argument.default) * (key not in {"params", *SWITCHES}):
            given = {key: value}
            if not steps_with(fusestep, name, **given) and steps_with(torch.optim, name, **given):
                refused.append(given)
    assert [x for x in refused if not is_meaningless(**x)] == []


@pytest.mark.parametrize("name", [*NAMESAKES, "Muon"])
def test_positional_order_up_to_the_first_switch(name):
    def by_position(module):
        arguments = arguments_of(getattr(module, name)).values()
        names = [x.name for x in arguments if x.kind == x.POSITIONAL_OR_KEYWORD]
        return list(itertools.takewhile(lambda key: key not in SWITCHES, names))

    assert by_position(fusestep) == by_position(torch.optim)


@pytest.mark.parametrize("name", NAMESAKES)
def test_the_grid_varies_every_argument(name):
    left_out = arguments_of(getattr(torch.optim, name)).keys() - grid(name)[0].keys()
    assert left_out <= {"params", "maximize", *SWITCHES}


@pytest.mark.parametrize(
    ("name", "arguments"), [(name, x) for name in NAMESAKES for x in [{}, *grid(name)]], ids=str
)
def test_follows_the_plain_loop(name, arguments):
    ours = fusestep.create(name, model_for(name), **arguments)
    theirs = plain_loop(name, model_for(name), **arguments)
    assert_same_run(run(ours, range(12)), run(theirs, range(12)))


@pytest.mark.parametrize("name", NAMESAKES)
@pytest.mark.slow_interpreted
def test_follows_it_in_float32_on_every_back_end(name, device):
    arguments = grid(name)[-1] | {"maximize": True}
    ours = fusestep.create(name, model_for(name, torch.float32, device), **arguments)
    theirs = plain_loop(name, model_for(name, torch.float32), **arguments)
    assert_same_run(run(ours, range(7)), run(theirs, range(7)), tolerance=1e-5)


@pytest.mark.parametrize("name", [x for x in NAMESAKES if x not in ONLY_REAL])
def test_follows_it_on_complex_parameters(name):
    ours = fusestep.create(name, parameters(torch.complex128), **grid(name)[-1])
    theirs = plain_loop(name, parameters(torch.complex128), **grid(name)[-1])
    assert_same_run(run(ours, range(12)), run(theirs, range(12)))


@pytest.mark.parametrize("name", NAMESAKES)
def test_follows_it_with_named_groups_and_a_changing_rate(name):
    def groups():
        first, *rest = [(f"layer{i}", param) for i, param in enumerate(model_for(name))]
        return [{"params": [first], "lr": 0.01, "maximize": True}, {"params": rest}]

    ours = fusestep.create(name, groups(), **grid(name)[-1])
    theirs = plain_loop(name, groups(), **grid(name)[-1])
    for optimizer in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1)
        for step in range(8):
            run(optimizer, [step])
            scheduler.step()
    assert_same_run(ours, theirs)
    for mine, its in zip(*(x.state_dict()["param_groups"] for x in (ours, theirs)), strict=True):
        assert (mine["params"], mine["param_names"]) == (its["params"], its["param_names"])


@pytest.mark.parametrize("name", NAMESAKES)
def test_groups_have_every_key_of_torch(name):
    ours, theirs = (getattr(x, name)(model_for(name)) for x in (fusestep, torch.optim))
    assert theirs.defaults.items() <= ours.defaults.items()
    wanted = theirs.param_groups[0].keys() - {"params"}
    assert {key: ours.param_groups[0][key] for key in wanted} == {
        key: theirs.param_groups[0][key] for key in wanted
    }


@pytest.mark.parametrize("name", NAMESAKES)
def test_switches_change_no_result(name):
    plain = run(fusestep.create(name, model_for(name)), range(3))
    for switch in SWITCHES - {"differentiable"}:
        switched = fusestep.create(name, model_for(name), differentiable=False, **{switch: True})
        assert_same_run(run(switched, range(3)), plain, tolerance=0)


@pytest.mark.parametrize("name", NAMESAKES)
def test_differentiable_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}: differentiable=True is not supported"):
        fusestep.create(name, model_for(name), differentiable=True)


@pytest.mark.parametrize("name", ONLY_IN_TORCH)
def test_asking_for_the_others_points_to_torch(name):
    advice = f"{name} is not in fusestep: use torch.optim.{name}"
    assert not hasattr(fusestep, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(fusestep, name)
    with pytest.raises(ValueError, match=advice):
        fusestep.create(name.lower(), parameters())
    with pytest.raises(ImportError, match=advice):
        exec(f"from fusestep import {name}")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("tuned", [False, True], ids=["defaults", "tuned"])
@pytest.mark.parametrize("name", NAMESAKES)
def test_a_run_passes_back_and_forth(name, tuned, dtype):
    dtype = dtype.to_real() if name in ONLY_REAL else dtype
    arguments = grid(name)[-1] | {"maximize": True} if tuned else {}
    unbroken = run(plain_loop(name, model_for(name, dtype), **arguments), range(12))
    optimizer = run(plain_loop(name, model_for(name, dtype), **arguments), range(3))
    for start, module in [(3, fusestep), (6, torch.optim), (9, fusestep)]:
        successor = getattr(module, name)(copies(optimizer))
        successor.load_state_dict(through_file(optimizer.state_dict()))
        optimizer = run(successor, range(start, start + 3))
    assert_same_run(optimizer, unbroken)


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("name", [x for x in NAMESAKES if x != "SparseAdam"])  # it has one loop
def test_the_foreach_loop_takes_our_checkpoint(name, start):
    arguments = grid(name)[-1] | {"foreach": True}
    if start == 0:
        arguments.pop("dampening", None)  # the one limit in docs/checkpoints.md
    ours = run(fusestep.create(name, parameters(), **arguments), range(start))
    theirs = getattr(torch.optim, name)(copies(ours))
    theirs.load_state_dict(through_file(ours.state_dict()))
    assert theirs.param_groups[0]["foreach"]
    steps = range(start, start + 4)
    assert_close(params_of(run(ours, steps)), params_of(run(theirs, steps)))


@pytest.mark.parametrize("name", NAMESAKES)
def test_constructor_options_survive_a_checkpoint_of_torch(name):
    options = {"max_grad_norm": 0.5, "param_bounds": (-0.25, 0.25), "state_dtype": torch.float32}
    theirs = run(getattr(torch.optim, name)(model_for(name), lr=0.03), range(2))
    ours = fusestep.create(name, copies(theirs), lr=1, **options)
    ours.load_state_dict(through_file(theirs.state_dict()))
    run(ours, [2])
    assert (options | {"lr": 0.03}).items() <= ours.param_groups[0].items()
    assert ours.grad_norm > 0.5
    assert params_of(ours)[0][1].abs().max() <= 0.25


@pytest.mark.parametrize("name", fusestep.optimizers())
def test_a_checkpoint_of_any_other_class_of_torch_is_refused(name):
    # Adam with decoupled_weight_decay=True, which that checkpoint holds, is AdamW.
    # And without decay, the two are one.
    twins = {"Adam", "AdamW"} if name in ("Adam", "AdamW") else {name}
    others = {*NAMESAKES, "Adafactor"} - twins
    for other in sorted(others):
        theirs = run(getattr(torch.optim, other)(model_for("SparseAdam")), range(1))
        with pytest.raises(ValueError, match=r"another optimizer wrote it|parameter 0: "):
            fusestep.create(name, copies(theirs)).load_state_dict(theirs.state_dict())

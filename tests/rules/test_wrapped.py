"""Other packages' wrappers do around our optimizers what they do around `torch.optim`'s."""

import copy

import pytest
import pytorch_optimizer as packaged
import schedulefree
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, wave
from test_published_rules import timm  # noqa: F401
from torch.testing import assert_close

import fusestep

WRAPPERS = {
    "TRAC": lambda kind, params: packaged.TRAC(kind(params), s_prev=0.01),
    "Lookahead": lambda kind, params: packaged.Lookahead(kind(params), k=2),
    "pullback": lambda kind, params: packaged.Lookahead(kind(params), 2, 0.5, "pullback"),
    "SAM": lambda kind, params: packaged.SAM(params, kind),
    "OrthoGrad": lambda kind, params: packaged.OrthoGrad(kind(params)),
    "ScheduleFreeWrapper": lambda kind, params: packaged.ScheduleFreeWrapper(kind(params)),
    "schedulefree's": lambda kind, params: schedulefree.ScheduleFreeWrapper(kind(params)),
    "timm's Lookahead": None,
}
RULES = {"AdamW": {"lr": 0.05}, "SGD": {"lr": 0.05, "momentum": 0.5}, "Prodigy": {"d0": 0.05}}


@pytest.fixture
def wrapped(wrapper, timm):  # noqa: F811
    def build(package, name, params):
        def kind(params):
            return getattr(package, name)(params, **RULES[name])

        if wrapper == "timm's Lookahead":
            return timm("lookahead").Lookahead(kind(params), k=2)
        return WRAPPERS[wrapper](kind, params)

    return build


def model():
    return parameters(torch.float32, [(3, 5), (7,)])


def run(optimizer, steps):
    getattr(optimizer, "train", list)()
    for step in steps:

        def closure(step=step):
            for i, param in enumerate(params_of(optimizer)):
                param.grad = 0.1 * wave(param.shape, step + i, param.dtype) + param.detach()

        closure()
        optimizer.step(*[closure] * isinstance(optimizer, packaged.SAM))
    return optimizer


@pytest.mark.parametrize("carry", [through_file, copy.deepcopy])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.sampled(13)
def test_it_trains_and_resumes(wrapper, name, carry, wrapped):
    def begun(package):
        optimizer = run(wrapped(package, name, model()), range(3))
        getattr(optimizer, "eval", list)()  # as Schedule-Free asks before saving
        return optimizer

    source = begun(fusestep)
    resumed = wrapped(fusestep, name, copies(source))
    resumed.load_state_dict(carry(source.state_dict()))
    run(source, range(3, 7))
    assert_close(params_of(run(resumed, range(3, 7))), params_of(source), rtol=0, atol=0)
    # This one writes into an entry before torch.optim's Adam has filled it, which then raises.
    if hasattr(torch.optim, name) and (wrapper, name) != ("schedulefree's", "AdamW"):
        assert_close(params_of(source), params_of(run(begun(torch.optim), range(3, 7))))


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_tracs_checkpoint_of_torch_optim_goes_on(momentum):
    source = run(packaged.TRAC(torch.optim.SGD(model(), 0.1, momentum), s_prev=0.01), range(3))
    optimizer = packaged.TRAC(fusestep.SGD(copies(source)), s_prev=0.01)
    optimizer.load_state_dict(through_file(source.state_dict()))
    assert_close(*(params_of(run(x, range(3, 6))) for x in (optimizer, source)))


def test_loading_replaces_a_wrappers_entries_and_keeps_the_parameters_in_them():
    optimizer = fusestep.AdamW(params := model())
    earlier = copy.deepcopy(optimizer.state_dict())
    run(optimizer, [0]).state["wrapper"] = {params[0]: torch.ones(2)}
    optimizer.state[params[1]]["partners"] = {params[0]: 1}
    optimizer.load_state_dict(held := optimizer.state_dict())
    optimizer.state["wrapper"][params[0]].zero_()
    assert held["state"]["wrapper"][params[0]].all()
    assert optimizer.state[params[1]]["partners"][params[0]] == 1
    optimizer.load_state_dict(earlier)
    assert "wrapper" not in optimizer.state


def test_a_new_group_gets_the_defaults_that_a_wrapper_has_added(timm):  # noqa: F811
    results = []
    for package in (fusestep, torch.optim):
        first, second = model()
        optimizer = timm("lookahead").Lookahead(package.AdamW([first]), k=2)
        optimizer._base_optimizer.add_param_group({"params": [second]})
        results.append(params_of(run(optimizer, range(5))))
    assert_close(*results)

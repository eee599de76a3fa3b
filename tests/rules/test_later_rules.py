"""Schedule-Free, Prodigy, ADOPT, Adan and the cautious fields, against their reference packages."""

import functools

import prodigyopt
import pytest
import schedulefree
import torch
from checkpoints.runs import copies, parameters, params_of, through_file, train
from oracle import bits, parameter
from test_published_rules import timm  # noqa: F401
from torch.testing import assert_close

import fusestep

SHAPES = [(7,), (3, 5), (2, 3, 4), (2, 2, 3, 3)]
FREE = {"weight_decay": 0.1, "warmup_steps": 7, "r": 0.5, "weight_lr_power": 1.5}
CASES = [
    ("AdamWScheduleFree", {}),
    ("AdamWScheduleFree", FREE | {"lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3}),
    ("SGDScheduleFree", {}),
    ("SGDScheduleFree", FREE | {"lr": 0.1, "momentum": 0.6}),
    ("Prodigy", {}),
    ("Prodigy", {"weight_decay": 0.1, "use_bias_correction": True, "d0": 1e-3, "d_coef": 2}),
    ("Prodigy", {"weight_decay": 0.1, "decouple": False, "safeguard_warmup": True, "beta3": 0.9}),
    ("Prodigy", {"betas": (0.0, 0.9), "growth_rate": 1.05, "lr": 0.5, "eps": 1e-3}),
    ("Adopt", {}),
    ("Adopt", {"weight_decay": 0.1, "clip_exp": None, "betas": (0.8, 0.9), "eps": 0.1}),
    ("Adopt", {"weight_decay": 0.1, "decoupled": True, "caution": True, "maximize": True}),
    ("Adopt", {"lr": 0.1, "weight_decay": 0.1, "decoupled": True, "corrected_weight_decay": True}),
    ("Adan", {}),
    ("Adan", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.7, 0.9), "eps": 1e-3}),
    ("Adan", {"weight_decay": 0.1, "no_prox": True, "caution": True}),
    ("Lion", {"lr": 0.01, "weight_decay": 0.1, "caution": True}),
    ("AdamW", {"weight_decay": 0.1, "caution": True}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)


def model():
    """The last tensor starts at zero, which Prodigy's reference stores in another form."""
    zeros = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    return [*parameters(torch.float64, SHAPES), zeros]


@pytest.fixture
def reference(timm):  # noqa: F811
    def build(name, params, **options):
        if name == "Prodigy":
            return prodigyopt.Prodigy(params, **options)
        if "Free" not in name:
            kind = getattr(timm(name.lower()), "AdamWLegacy" if name == "AdamW" else name)
            return kind(params, foreach=False, **options)
        optimizer = getattr(schedulefree, name)(params, **options)
        optimizer.train()
        return optimizer

    torch.set_default_dtype(torch.float64)  # of timm's counts
    yield build
    torch.set_default_dtype(torch.float32)


def run(optimizer, steps):
    for step in steps:
        train(optimizer, [step]).param_groups[0]["lr"] *= 0.99
    return optimizer


close = functools.partial(assert_close, rtol=1e-9, atol=1e-11)


@every_case
@pytest.mark.sampled(2)
def test_follows_its_reference(name, options, reference):
    ours = run(fusestep.create(name, model(), **options), range(50))
    theirs = run(reference(name, model(), **options), range(50))
    close(params_of(ours), params_of(theirs))
    for mine, its in zip(params_of(ours), params_of(theirs), strict=True):
        for key, value in theirs.state[its].items():
            found = ours.state[mine][key].flatten()
            close(found, torch.as_tensor(value).double().flatten().expand_as(found))
    if "Free" in name:
        for optimizer in (ours, theirs):
            optimizer.eval()
        close(params_of(ours), params_of(theirs))
    if name == "Prodigy":
        close(ours.d.item(), theirs.param_groups[0]["d"])
        assert ours.d > 2 * ours.defaults["d0"]


@every_case
def test_a_run_of_the_reference_goes_on(name, options, reference):
    theirs = run(reference(name, model(), **options), range(10))
    if "Free" in name:
        theirs.eval()
    ours = fusestep.create(name, copies(theirs))
    ours.load_state_dict(through_file(theirs.state_dict()))
    for optimizer in (ours, theirs):
        getattr(optimizer, "train", list)()
        run(optimizer, range(10, 20))
    close(params_of(ours), params_of(theirs))
    for key in {"k", "d", "d_max", "scheduled_lr", "weight_sum"} & theirs.param_groups[0].keys():
        assert ours.param_groups[0][key] == pytest.approx(theirs.param_groups[0][key], rel=1e-5)


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
@pytest.mark.parametrize("caution", [False, True])
@pytest.mark.slow_interpreted
def test_cautious_decay_spares_the_weights_that_the_step_grows(name, caution, device):
    start, grads = torch.randn(40, device=device), torch.randn(2, 40, device=device)

    def second_step(**options):
        param = start.clone()
        optimizer = fusestep.create(name, [param], lr=0.1, caution=caution, **options)
        param.grad = grads[0]
        optimizer.step()
        param.copy_(start).grad = grads[1]
        optimizer.step()
        return param

    moved = second_step(weight_decay=0) - start
    expected = start + moved - 0.1 * 0.5 * start * (moved * start <= 0)
    assert_close(second_step(weight_decay=0.5, cautious_decay=True), expected)


@pytest.mark.parametrize(
    "name", ["AdamWScheduleFree", "SGDScheduleFree", "Prodigy", "Adopt", "Adan"]
)
@pytest.mark.slow_interpreted
def test_zero_gradients_move_nothing(name, device):
    param = parameter(5, 3, device=device)
    decay = {"weight_decay": 0.1} if name == "Prodigy" else {}
    before, param.grad = bits(param), torch.zeros_like(param)
    optimizer = fusestep.create(name, [param], **decay)
    for _ in range(2):
        optimizer.step()
    assert bits(param) == before
    assert all(x.isfinite().all() for x in optimizer.state[param].values())


def test_a_group_of_prodigy_with_a_rate_of_zero_takes_no_part():
    *params, still = model()
    alone = train(fusestep.Prodigy(model()[:-1], weight_decay=0.1), range(20))
    groups = [{"params": params}, {"params": [still.data.add_(1)], "lr": 0}]
    optimizer = train(fusestep.Prodigy(groups, weight_decay=0.1), range(20))
    close(params_of(optimizer), [*params_of(alone), torch.ones_like(still)])


@pytest.mark.parametrize("master_bits", [None, 32])
def test_prodigys_estimate_grows_beside_bfloat16_weights(master_bits, fast_device):
    param = parameter(4096, dtype=torch.bfloat16, device=fast_device)
    optimizer = fusestep.Prodigy([param], master_bits=master_bits)
    for _ in range(40):
        param.grad = param.detach().clone()
        optimizer.step()
    assert optimizer.d > 1e-3


def test_what_they_refuse():
    with pytest.raises(ValueError, match="slice_p must be an integer >= 1"):
        fusestep.Prodigy(model(), slice_p=0)
    with pytest.raises(ValueError, match="betas must be"):
        fusestep.AdamWScheduleFree(model(), betas=(0, 0.9))

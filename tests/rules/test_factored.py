"""Adafactor, AdafactorHF and CAME against their references, and on awkward gradients."""

import functools
import inspect

import pytest
import torch
from oracle import follow, parameter
from torch.testing import assert_close

from fusestep.language.graph import Extent
from fusestep.rules.factored import CAME, Adafactor, AdafactorHF

SHAPES = [(7,), (5, 9), (2, 4, 3), (3, 2, 3, 4), (4, 3, 1, 1)]
FIXED_RATE = {"lr": 1e-2, "relative_step": False}
CASES = [
    (Adafactor, {}),
    (Adafactor, {"lr": 0.3, "beta2_decay": -0.5, "eps": (0.5, 2.0), "d": 1.1, "weight_decay": 0.1}),
    (Adafactor, {"maximize": True}),
    (AdafactorHF, {}),
    (AdafactorHF, {"warmup_init": True, "beta1": 0.8, "weight_decay": 0.1, "eps": (1e-2, 2.0)}),
    (AdafactorHF, FIXED_RATE | {"scale_parameter": False, "clip_threshold": 0.5, "decay_rate": -1}),
    (CAME, {"lr": 1e-3}),
    (CAME, {"lr": 1e-2, "eps": (1e-2, 1e-3), "betas": (0.5, 0.8, 0.9), "weight_decay": 0.1}),
    (CAME, {"lr": 1e-3, "clip_threshold": 50.0}),
]
EACH = [CASES[0], CASES[3], CASES[6]]


def reference_of(rule):
    if rule is AdafactorHF:
        return pytest.importorskip("transformers.optimization").Adafactor
    return pytest.importorskip("came_pytorch").CAME if rule is CAME else torch.optim.Adafactor


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("rule", "options"), CASES)
@pytest.mark.sampled(2)
def test_follows_its_reference(rule, options, dtype):
    ours = [parameter(*shape, dtype=dtype) for shape in SHAPES]
    theirs, starts = ([x.detach().clone().requires_grad_() for x in ours] for _ in range(2))
    optimizer, reference = rule(ours, **options), reference_of(rule)(theirs, **options)
    for step in range(50):
        for param, twin in zip(ours, theirs, strict=True):
            twin.grad = torch.randn_like(param) * (1 + step % 3) + 0.3 * twin.detach()
            param.grad = twin.grad.clone()
        optimizer.step()
        reference.step()
    close = 1e-10 if dtype == torch.float64 else 2e-5
    for param, twin, start in zip(ours, theirs, starts, strict=True):
        rounding = 16 * torch.finfo(dtype).eps * twin.abs().max().item()
        assert_close(param, twin, rtol=0, atol=close * (twin - start).abs().max().item() + rounding)
        assert optimizer.state[param].keys() == reference.state[twin].keys()
        for key, expected in reference.state[twin].items():
            expected = torch.as_tensor(expected).double()
            atol = close * expected.abs().max()
            assert_close(optimizer.state[param][key].double(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("rule", [Adafactor, AdafactorHF, CAME])
def test_has_the_arguments_of_its_reference(rule):
    def positional(cls):
        arguments = inspect.signature(cls).parameters.values()
        return [(x.name, x.default) for x in arguments if x.kind == x.POSITIONAL_OR_KEYWORD]

    expected = positional(reference_of(rule))
    if rule is CAME:  # whose reference fails on its own default
        expected[1] = ("lr", 2e-4)
    assert positional(rule) == expected


@pytest.mark.parametrize(("rule", "options"), [CASES[1], CASES[4], CASES[7]])
@pytest.mark.slow_interpreted
@pytest.mark.sampled(6, interpreted=True)
def test_matches_its_oracle(rule, options, device):
    params = [parameter(*shape, device=device) for shape in [(), (7,), (2, 4, 3)]]
    optimizer = rule(params, max_grad_norm=2.0, **options)
    oracle = follow(optimizer, steps=2, tolerance=1e-6)
    for key, state in optimizer.state[params[-1]].items():
        assert_close(state.double().cpu(), oracle.states[params[-1]][key], rtol=1e-4, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_adafactor_takes_three_passes_without_roots_or_divisions(options):
    optimizer = Adafactor([parameter(8, 8)], weight_decay=0.1, **options)
    text = optimizer.explain()
    assert "passes: 3 " in text
    assert "bytes moved per element: 24\n" in text
    follow(optimizer, steps=1)
    stages = optimizer._engine.plan.buckets[0].program.stages
    used = {x.op for stage in stages for x in stage.nodes if x.extent == Extent.ELEMENT}
    assert not used & {"div", "sqrt", "pow"}


def moved(rule, options, gradient, steps=3, dtype=torch.float32):
    torch.manual_seed(0)
    params = [parameter(*shape, dtype=dtype) for shape in [(9,), (6, 5), (2, 4, 3)]]
    starts = [x.detach().clone() for x in params]
    optimizer = rule(params, **options)
    for _ in range(steps):
        for param in params:
            param.grad = gradient(torch.randn_like(param))
        optimizer.step()
    return [(x.detach() - start) / start for x, start in zip(params, starts, strict=True)]


@pytest.mark.parametrize(("rule", "options"), EACH)
def test_zero_gradients_leave_only_the_decay(rule, options):
    assert not any(x.any() for x in moved(rule, options, torch.zeros_like))
    for change in moved(rule, options | {"weight_decay": 1.0}, torch.zeros_like):
        assert (change < 0).all()
        assert_close(change, change.mean().expand_as(change))


@pytest.mark.parametrize("scale", [1e10, 1e18])
@pytest.mark.parametrize(("rule", "options"), EACH)
def test_huge_gradients_move_as_far_as_ordinary_ones(rule, options, scale):
    run = functools.partial(moved, rule, options)
    assert_close(run(lambda g: g * scale), run(lambda g: g), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e8, 1e18])
@pytest.mark.parametrize(("rule", "options"), EACH)
def test_a_zero_row_and_column_stay_where_they_are(rule, options, scale):
    def gradient(g):
        g[..., 0] = g[0] = 0
        return g * scale

    for change in moved(rule, options, gradient):
        assert change.isfinite().all()
        assert change.any()
        assert not change[0].any()
        assert not change[..., 0].any()


@pytest.mark.parametrize(("rule", "options"), EACH)
def test_empty_tensors_change_nothing(rule, options):
    params = [parameter(*shape) for shape in [(0,), (0, 3), (3, 0), (3, 4)]]
    twin = params[-1].detach().clone().requires_grad_()
    for each in (params, [twin]):
        for param in each:
            param.grad = param.detach().flip(0)
        rule(each, max_grad_norm=1.0, **options).step()
    assert torch.equal(params[-1], twin)


def test_small_gradients_of_bfloat16_weights_are_not_damped():
    run = functools.partial(moved, Adafactor, {"lr": 0.5, "rounding": "nearest"}, steps=1)
    small, ordinary = (run(lambda g, x=x: g * x, dtype=torch.bfloat16) for x in (2**-9, 1))
    assert_close(small, ordinary)


@pytest.mark.parametrize(
    "options", [{"lr": 0.1}, {"relative_step": False}, FIXED_RATE | {"warmup_init": True}]
)
def test_the_rate_is_either_given_or_relative(options):
    with pytest.raises(ValueError, match="relative_step"):
        AdafactorHF([parameter(3)], **options)


@pytest.mark.parametrize("rule", [Adafactor, AdafactorHF, CAME])
def test_the_docstring_names_what_is_not_reproduced(rule):
    text = " ".join(rule.__doc__.split())
    assert all(part in text for part in ("←", "(20", "Use it", "Not reproduced"))

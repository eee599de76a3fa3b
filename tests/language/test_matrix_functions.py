"""Users' own matrix functions."""

import math
from unittest import mock

import pytest
import torch
from oracle import follow, parameter, snapshot

import fusestep
from fusestep.backends import stacks
from fusestep.bench.memory import peak_extra_bytes
from fusestep.language.matrices import matrix_function

seen = []


@matrix_function
def polar(x):
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    return u @ vh


@matrix_function
def cubed(x, weight=1.0):
    seen.extend([] if x.is_meta else [(tuple(x.shape), weight)])
    return x - weight * x @ x.mT @ x


def rule_of(direction, **attributes):
    class Rule(fusestep.Optimizer):
        lr: float = 0.1
        weight: float = 0.01
        matrix_view = attributes.get("view", "flatten")

        def update(self, p, g, step, m):
            m.lerp_(g, 0.5)
            p -= self.lr * direction(self, m) / step

    return Rule


def with_gradients(*shapes, **options):
    params = [parameter(*shape, **options) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def tiny_budget(size=1):
    return mock.patch.object(stacks, "budget_on", return_value=size)


def chained(self, m):
    first = cubed(m, self.weight)
    return cubed(first / first.norm(), weight=0.5) + cubed(m.sign(), 0.01) * m.mean(-1, True)


@pytest.mark.slow_interpreted
def test_functions_and_reductions_in_a_chain(device):
    params = with_gradients((3, 5), (2, 3, 5), (4, 2), device=device)
    with tiny_budget():
        follow(rule_of(chained, view="stack")(params, max_grad_norm=1.0), steps=2)


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.mT, lambda x: x.mul_(2).half()])
def test_a_function_may_change_or_return_its_argument(function):
    marked = matrix_function(function)
    follow(rule_of(lambda self, m: marked(m) + m)(with_gradients((40, 40))), tolerance=1e-3)


def test_equal_shapes_share_a_call_across_groups_and_fields_compile_nothing():
    a, b, c, d = with_gradients((3, 5), (4, 2), (3, 5), (3, 5))
    groups = [{"params": [a, b]}, {"params": [c], "lr": 0.2}, {"params": [d], "weight": 0.5}]
    optimizer = rule_of(lambda self, m: cubed(m, self.weight))(groups)
    with mock.patch.object(torch, "get_num_threads", return_value=1):
        optimizer.step()
        run, optimizer.param_groups[2]["weight"] = optimizer._engine.last_runner, 0.25
        seen.clear()
        optimizer.step()
    assert seen == [((2, 3, 5), 0.01), ((1, 3, 5), 0.25), ((1, 4, 2), 0.01)]
    assert optimizer._engine.last_runner is run


@pytest.mark.parametrize("transposed", [False, True])
def test_scratch_does_not_grow_with_the_layers(transposed):
    def extra_bytes(layers):
        params = [
            torch.randn(4096, 8).T if transposed else torch.randn(8, 4096) for _ in range(layers)
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = rule_of(lambda self, m: cubed(m))(params)
        with tiny_budget(1 << 19):
            optimizer.step()
            return peak_extra_bytes(optimizer.step, torch.device("cpu"))

    assert extra_bytes(40) < extra_bytes(4) + 40 * 8 * 4096  # a byte for each element


@matrix_function
def whitened(x):
    return torch.linalg.cholesky(x @ x.mT).inverse() @ x


@pytest.mark.parametrize("function", [polar, whitened])
def test_a_step_is_skipped_though_its_function_fails_on_nan_or_zeros(function):
    params = with_gradients((3, 9))
    optimizer = rule_of(lambda self, m: function(m))(params, skip_nonfinite=True)
    optimizer.step()
    params[0].grad[0, 0], before = math.nan, snapshot(optimizer)
    optimizer.step()
    assert snapshot(optimizer) == before
    assert optimizer.skipped_steps == 1


def test_an_error_inside_says_what_was_updated():
    params = with_gradients((5, 5), (4, 3))
    optimizer = rule_of(lambda self, m: polar(m))(list(zip("ab", params, strict=True)))
    with tiny_budget():
        optimizer.step()
    params[1].grad[0, 0], before, version = math.nan, snapshot(optimizer), params[0]._version
    with pytest.raises(torch.linalg.LinAlgError, match=r"polar.* 1 of 2 parameters: parameter 'a'"):
        optimizer.step()
    for old, new in zip(before, snapshot(optimizer), strict=True):
        assert old[0] != new[0]
        assert old[1] == new[1]
    assert params[0]._version > version


def test_autocast_does_not_reach_the_function():
    with torch.autocast("cpu"):
        follow(rule_of(lambda self, m: cubed(m))(with_gradients((5, 7))))


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (lambda self, m: matrix_function(lambda x: x.mT)(m), r"(?s)do not match.* parameter 1, of"),
        (lambda self, m: matrix_function(lambda x: x[0])(m), "for each of its 2 matrices"),
        (lambda self, m: matrix_function(lambda x: x.squeeze())(m), "for each of its 1 matrices"),
        (lambda self, m: matrix_function(lambda x: None)(m), "returned <class 'NoneType'>"),
        (lambda self, m: matrix_function(lambda x: x / x.max().item())(m), "on meta tensors"),
        (lambda self, m: cubed(m, m.norm()), "only constants, fields"),
        (lambda self, m: cubed(m, 2 * self.weight), "only constants, fields"),
        (lambda self, m: cubed(m.sum()), "shaped like p"),
        (lambda self, m: m * fusestep.total(cubed(m).norm()), "a total cannot depend"),
    ],
)
def test_refusals_change_nothing(direction, message):
    before = snapshot(optimizer := rule_of(direction)(with_gradients((4, 4), (3, 5))))
    with tiny_budget(), pytest.raises(fusestep.RuleError, match=message):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_mask_of_rows_is_refused():
    optimizer = rule_of(lambda self, m: cubed(m))(with_gradients((2, 3)))
    with pytest.raises(ValueError, match="every row"):
        optimizer.step(rows=torch.tensor([True, False]))


def test_a_total_of_the_argument_comes_first():
    rule = rule_of(lambda self, m: cubed(m) / fusestep.total(m.square().sum()))
    follow(rule(with_gradients((3, 5))))


@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_vector_is_refused_unless_the_rule_branches(shape):
    params = with_gradients((3, 3), shape)
    optimizer = rule_of(lambda self, m: cubed(m) / m.shape[-2], view="stack")(params)
    with pytest.raises(ValueError, match=r"parameter 1 is .* needs a real matrix"):
        optimizer.step()
    with pytest.raises(ValueError, match="needs a real matrix"), optimizer.step_in_backward():
        pass
    follow(rule_of(lambda self, m: cubed(m) if m.ndim > 1 else m)(params))


def test_explain_shows_the_stage():
    optimizer = rule_of(lambda self, m: cubed(m))(with_gradients((4, 8), (4, 8)))
    flops, scratch = 2 * 2 * (2 * 4 * 4 * 8), 2 * 4 * 8 * 4
    assert f"matrix function cubed; {flops:,} FLOPs" in optimizer.explain()
    assert f"scratch: {scratch} bytes, in 1 batch" in optimizer.explain()


def test_a_function_may_transpose_its_argument_in_place(device):
    transposed = fusestep.matrix_function(lambda x: x.transpose_(1, 2))

    class Transposing(fusestep.Optimizer):
        matrix_view = "stack"

        def update(self, p, g):
            p += transposed(g)

    param = torch.zeros(2 * torch.get_num_threads(), 5, 5, device=device)
    param.grad = torch.randn_like(param)
    Transposing([param]).step()
    assert param.equal(param.grad.mT)


def applying(function):
    marked = fusestep.matrix_function(function)
    return rule_of(lambda self, m: marked(m))([parameter(7, 3), parameter(7, 3)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (x.norm() + 1e-7),
        lambda x: x.div_(x.abs().max()),
        lambda x: x - x.mean(dim=0),
        lambda x: x / torch.linalg.svdvals(x).sum(),
    ],
)
def test_a_function_that_mixes_the_matrices_of_a_stack_is_refused(function):
    with pytest.raises(fusestep.RuleError, match=r"mixes them: reduce with dim=\(-2, -1\)"):
        follow(applying(function))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.norm(dim=(-2, -1), keepdim=True),
        lambda x: torch.stack([m / m.norm() for m in x]),
        lambda x: x / x.new_ones(11).sum(),
        lambda x: (x.norm(), x)[1],
    ],
)
def test_reductions_of_one_matrix_are_fine(function):
    follow(applying(function))

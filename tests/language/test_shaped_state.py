"""States of other shapes, products, transposes and views."""

import math
from typing import Annotated
from unittest import mock

import pytest
import torch
from expressions import rule_of
from oracle import follow, parameter, snapshot
from torch import Tensor

import fusestep
from fusestep import RuleError, State, matrix_function
from fusestep.parameters import room

STATES = {
    "left": State(shape=("rows", "rows"), start="identity"),
    "right": State(shape=("columns", "columns"), start=0.5),
    "low": State(shape=(2, "columns"), start=1),
    "vector": State(shape=("rows",), start=1),
    "rows": State(per="row", start=1),
    "columns": State(per="column", start=1),
    "number": State(per="tensor"),
}


@matrix_function
def spectrum(x, floor):
    values, vectors = torch.linalg.eigh(x)
    return (
        values.clamp(min=floor),
        vectors * values[:, None].abs().sqrt() @ vectors.mT,
        values[:, -1],
    )


@matrix_function
def first_rows(x, weights, count):
    return (x * weights[..., None])[:, :1].expand(-1, count, -1)


def over(dim):
    return {"dim": dim, "keepdim": True}


def products(self, p, g, left, right, **_):
    left.lerp_(g @ g.mT, 0.1)
    right += torch.matmul(g.mT, g) / right.shape[-1]
    p -= 0.01 * left @ g @ right / (1 + right.norm()) + (left - left.mT).abs().amax()


def through_a_transpose(self, p, g, left, **_):
    turned = left.mT
    left += (g @ p.mT).tanh()
    turned.mul_(0.5).add_((p @ g.mT).sin())
    p -= torch.where((left > 0).mT, turned, 0.1) @ g * 0.1


def several_results(self, p, g, left, low, vector, **_):
    left += g @ g.mT
    values, root, largest = spectrum(left, self.k)
    vector.lerp_(values, 0.5)
    low += first_rows(g, vector, 2)
    p -= root @ g / vector[..., None] / largest.amax() + low.mean(**over(-2)) * 0.01


def between_shapes(self, p, g, left, low, rows, columns, number, **_):
    low.mul_(g.square().mT.mean(**over(-1)).mT.sqrt() + 0.5)
    columns += low.norm(**over(-2))
    rows.copy_((left * rows).sum(**over(-1)) + 1)
    left *= rows.mT / rows.amax()
    number += low.sum() / low.numel()
    p -= g / columns / rows + (rows @ columns).cos() * 0.1 + number * 0.01


BODIES = [products, through_a_transpose, several_results, between_shapes]
SHAPES = {
    "flatten": [(5, 3), (4, 4), (2, 6), (6, 1), (1, 4), (1, 1), (6, 2, 3), (5, 3)],
    "stack": [(5, 3), (2, 4, 4), (3, 2, 2, 5), (2, 1, 1)],
}


def assert_follows(optimizer, steps=3, tolerance=1e-9):
    oracle = follow(optimizer, steps, tolerance)
    for param, expected in oracle.states.items():
        for name, state in optimizer.state[param].items():
            actual = state.cpu().double().reshape(expected[name].shape)
            torch.testing.assert_close(actual, expected[name], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("view", SHAPES)
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.slow_interpreted
@pytest.mark.sampled(3)
def test_it_computes_what_pytorch_does(body, view, device):
    params = [parameter(*x, dtype=torch.float64, device=device) for x in SHAPES[view]]
    assert_follows(rule_of(body, STATES, matrix_view=view)(params, max_grad_norm=3.0))


def test_in_float32_on_each_back_end(device):
    assert_follows(rule_of(products, STATES)([parameter(5, 3, device=device)]), 2, 1e-4)


def test_vectors_as_pytorch_has_them():
    def body(self, p, g, left, vector, **_):
        vector += (
            (left @ vector).tanh() + torch.dot(vector, vector).log() + (vector @ left).sum().cos()
        )
        left += (vector[:, None] * vector).sin() + vector.unsqueeze(0) / vector.sum(-1)
        p -= left @ g * 0.01

    assert_follows(
        rule_of(body, STATES)([parameter(*x, dtype=torch.float64) for x in [(4, 3), (3, 3)]])
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda p, g: g.view(p.shape) + g.view_as(p) + g.reshape(*p.shape) + g[...] + g[:],
        lambda p, g: g * torch.dot(g.flatten(), p.view(-1)) / g.reshape(-1).norm(),
        lambda p, g: (g.flatten() * p.flatten()).view_as(p) + g.expand_as(p),
        lambda p, g: (m := g.view(len(g), -1)).div(m.norm(**over(-1)) * m.shape[1]).view(p.shape),
        lambda p, g: (g.sum(**over(1)).view(-1, 1) * g.view(g.size(0), -1)).reshape(p.shape),
        lambda p, g: [x := g.clone(), x.view(-1).mul_(2)][0],
    ],
)
def test_views_that_change_nothing(view):
    rule = rule_of(lambda self, p, g: p.sub_(view(p, g) * 0.1), {})
    params = [parameter(*shape) for shape in [(3, 4), (2, 3, 2), (5,)]]
    follow(optimizer := rule(params), steps=2)
    assert "function" not in optimizer.explain(code=False)


def test_shapes_and_dtypes_of_state():
    def body(self, p, g, **states):
        for state in states.values():
            state += 1

    narrow = {"narrow": State(shape=lambda rule, rows, columns: (rows + columns, 2), wide=False)}
    param = parameter(3, 2, 2, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = rule_of(body, STATES | narrow)([param], state_dtype=torch.int8)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    found = {name: (x.shape, x.dtype) for name, x in optimizer.state[param].items()}
    for name, shape in {"left": (3, 3), "right": (4, 4), "low": (2, 4), "vector": (3,)}.items():
        assert found[name] == (shape, torch.float32)
    assert found["narrow"] == ((7, 2), torch.bfloat16)
    assert optimizer.state[param]["left"].equal(torch.eye(3) + 1)
    assert optimizer.state_spec()[0] == type(optimizer.state_spec()[0])(
        "left", "matrix", torch.float32, "identity", 36
    )


def test_a_checkpoint_from_before_the_first_step_starts_afresh():
    rule, param = rule_of(products, STATES), parameter(3, 2)
    optimizer = rule([param])
    optimizer.load_state_dict(rule([param]).state_dict())
    follow(optimizer)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_matrices(shape):
    def body(self, p, g, left, right, **_):
        left += g @ g.mT + 1
        right += g.mT @ g + 1

    assert_follows(rule_of(body, STATES)([parameter(*shape, dtype=torch.float64)]))


class Limited(fusestep.Optimizer):
    longest: int = 10**7

    def update(self, p, g, left: Annotated[Tensor, State(shape=("rows", "rows"))]):
        if p.shape[0] <= self.longest:
            g = left.add_(g @ g.mT) @ g
        p -= g


def test_a_state_that_would_not_fit_is_refused_and_one_that_is_not_used_is_free():
    param = parameter(2_000_000, 1)
    param.grad, optimizer = torch.ones_like(param), Limited([param])
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(ValueError, match=r"'left' .* 16,000 GB.* lower longest"):
            call()
    optimizer.param_groups[0]["longest"] = 100
    optimizer.step()
    assert not optimizer.state.get(param)


def test_states_that_would_not_fit_together():
    params = [parameter(10, 2) for _ in range(3)]
    with (
        mock.patch.object(room, "free_bytes", return_value=1000),
        pytest.raises(ValueError, match="free"),
    ):
        follow(Limited(params))


def test_a_solver_that_fails_is_tried_in_float64():
    @matrix_function
    def factor(x):
        return torch.linalg.cholesky(x)

    nearly_singular = (torch.tensor([[x, 1.0], [1.0, 1 / x]]) for x in range(3, 999))
    fails = lambda x: torch.linalg.cholesky_ex(x).info  # noqa: E731
    hard = next(x for x in nearly_singular if fails(x) and not fails(x.double()))
    params = [torch.zeros(2, 2), torch.zeros(2, 2)]
    params[0].grad, params[1].grad = hard, torch.tensor([[2.0, 0.3], [0.3, 1.1]])
    rule_of(lambda self, p, g: p.add_(factor(g)), {})(params).step()
    assert params[0].equal(torch.linalg.cholesky(hard.double()).float())
    assert params[1].equal(torch.linalg.cholesky(params[1].grad))


@pytest.mark.parametrize(
    "solver", [torch.linalg.matrix_exp, torch.linalg.pinv, torch.linalg.eigvalsh]
)
def test_nan_never_reaches_an_iteration(solver):
    marked, param = matrix_function(lambda x: solver(x)), parameter(3, 3)
    param.grad = torch.full((3, 3), math.nan)
    before = snapshot(optimizer := rule_of(lambda self, p, g: p.add_(marked(g)), {})([param]))
    with pytest.raises(torch.linalg.LinAlgError, match="skip_nonfinite"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_function_that_overwrites_an_argument_spoils_no_other_use():
    doubled = matrix_function(lambda x, y: (x.mul_(2), y.add_(x)))

    def body(self, p, g, left, **_):
        a, b = doubled(g, g)
        left += g @ fusestep.orthogonalize(g).mT
        p -= left @ (a + b) * 0.01

    assert_follows(rule_of(body, STATES)([parameter(4, 4, dtype=torch.float64)]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda g, left: left + g, r"shapes \(3, 3\) and \(3, 4\) do not match"),
        (lambda g, left: left.copy_(g), r"\(3, 4\) and \(3, 3\) do not match"),
        (lambda g, left: left.sum(1).copy_(left), r"\(3, 3\) does not fit into \(3,\)"),
        (lambda g, left: g.sum(1, True).expand_as(g).mul_(2), "clone"),
        (lambda g, left: g.dot(g), "two vectors"),
        (lambda g, left: g.flatten().mT, "only a matrix"),
        (lambda g, left: g @ left, "3 by 4 cannot be multiplied with 3 by 3"),
        (lambda g, left: g @ 2, "takes matrices"),
        (lambda g, left: left[0], "only a window can be indexed"),
        (lambda g, left: torch.linalg.svd(g), "^.{0,160}matrix_function"),
        (lambda g, left: left.trace(), "matrix_function"),
        (lambda g, left: g.view(4, 3), "must keep the rows and columns"),
    ],
)
def test_refusals(body, message):
    optimizer = rule_of(lambda self, p, g, left, **_: body(g, left), STATES)([parameter(3, 4)])
    with pytest.raises(RuleError, match=message):
        follow_without_oracle(optimizer)


def follow_without_oracle(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()


@pytest.mark.parametrize("shape", [(3,), (2, 3, 4)])
def test_a_transpose_that_pytorch_would_mean_otherwise_is_refused(shape):
    with pytest.raises(RuleError, match=r"write x\.mT"):
        follow_without_oracle(rule_of(lambda self, p, g: g @ g.T, {})([parameter(*shape)]))


@pytest.mark.parametrize(
    "given", [{"shape": ()}, {"shape": (1, 2, 3)}, {"shape": (-1,)}, {"shape": (2,), "per": "row"}]
)
def test_bad_markers(given):
    with pytest.raises(ValueError, match="shape"):
        State(**given)


def test_what_needs_rows_or_real_numbers_is_refused():
    rule, param = rule_of(products, STATES), parameter(3, 2)
    follow(optimizer := rule([param]))
    with pytest.raises(ValueError, match="has a shape"):
        optimizer.select_rows(param, [0])
    param.grad = param.grad.to_sparse(1)
    with pytest.raises(ValueError, match="every row"):
        optimizer.step()
    with pytest.raises(ValueError, match="real matrix"):
        follow_without_oracle(rule([parameter(3, 2, dtype=torch.complex64)]))


def test_a_large_gram_matrix_is_computed_in_bands():
    def body(self, p, g, left):
        left += g @ g.mT

    param = torch.zeros(531, 260)
    param.grad = torch.randn(531, 260)
    optimizer = rule_of(body, {"left": State(shape=("rows", "rows"))})([param])
    optimizer.step()
    exact = param.grad.double() @ param.grad.double().mT
    assert (optimizer.state[param]["left"] - exact).abs().max() < 1e-6 * exact.max()

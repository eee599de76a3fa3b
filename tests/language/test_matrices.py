"""Rows, columns and stacks of matrices, and what a rule may ask about a shape."""

from typing import Annotated, ClassVar

import pytest
import torch
from expressions import rule_of
from oracle import follow, parameter, snapshot
from torch import Tensor

import fusestep
from fusestep import RuleError, State
from fusestep.backends.launcher import Matrix
from fusestep.compiler.passes import ELEMENTS, passes_of

STATES = {"rows": State(per="row"), "columns": State(per="column", start=1)}


def over(dim):
    return {"dim": dim, "keepdim": True}


def flattened(self, p, g, rows, columns):
    columns.lerp_(g.square().mean(**over(0)), 0.5)
    rows += (g / columns).amax(**over(1)) / columns.sum(**over(1))
    p -= (
        (g - g.amax(**over(0))) * rows / columns.sqrt() / rows.numel()
        + rows.norm()
        + columns.amin()
    )


def stacked(self, p, g, rows, columns):
    old = columns.clone()
    columns.lerp_(g.square().mean(**over(-2)), 0.5)
    rows += g.abs().amax(**over(-1)) / columns.sum(**over(-1))
    each = rows.mean(**over(-2)) + g.norm(dim=(-2, -1), keepdim=True)
    p -= torch.where(old > columns, g, old.copysign(p)) * rows / each + each.amax() / p.size(-2)
    p *= 1 + rows.numel() / (columns.numel() + p.shape[-1]) * 1e-3


Flattened = rule_of(flattened, STATES)
Stacked = rule_of(stacked, STATES, matrix_view="stack")


@pytest.mark.parametrize(
    ("rule", "shapes"),
    [(Flattened, [(), (5,), (3, 64), (2, 3, 11)]), (Stacked, [(3, 64), (2, 3, 5), (2, 2, 1, 33)])],
)
@pytest.mark.slow_interpreted
def test_both_views_on_every_rank(rule, shapes, device):
    params = [parameter(*shape, device=device) for shape in shapes]
    follow(rule(params, max_grad_norm=1.0), steps=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_tensors_of_many_tiles(dtype, fast_device):
    shapes = [(700, 300), (3, 9001), (2, 130, 4200), (3000, 3, 5), (40000, 2)]
    follow(Stacked([parameter(*x, dtype=dtype, device=fast_device) for x in shapes]), steps=2)


@pytest.mark.slow_interpreted
def test_several_bands_and_strips(device):
    follow(Stacked([parameter(*x, device=device) for x in [(2, 130, 3), (2, 288), (1, 300)]]), 1)


def test_matrices_of_one_element_are_walked_as_flat_memory(device):
    transposed = torch.randn(7, 5, 1, 1, device=device).transpose(0, 1).requires_grad_()
    optimizer = Stacked([transposed, parameter(1, 1, device=device)], max_grad_norm=1.0)
    oracle = follow(optimizer, steps=2)
    for name, state in optimizer.state[transposed].items():
        torch.testing.assert_close(state.cpu(), oracle.states[transposed][name].float())
    assert "(flat memory)" in optimizer.explain()
    assert [x.extent for x in optimizer.state_spec()] == ["row", "column"]


def test_few_wide_rows(device):
    params = [parameter(*shape, device=device) for shape in [(2, 4160), (3, 2101)]]
    follow(fusestep.RowwiseAdagrad(params, lr=0.5), steps=2)


@pytest.mark.parametrize("rule", [fusestep.RowwiseAdagrad, Flattened])
@pytest.mark.parametrize("shape", [(1, 1 << 24), (4, 1 << 22), (4096, 4096), (1 << 18, 64)])
def test_any_matrix_fills_the_device_and_leaves_few_partial_results(rule, shape, device):
    optimizer = rule([parameter(1, 2, device=device)])
    optimizer.param_groups[0]["params"][0].grad = torch.ones(1, 2, device=device)
    optimizer.step()
    (bucket,) = optimizer._engine.plan.buckets
    backend, scratch = (
        bucket.key.launcher_class,
        torch.zeros(1, 64, dtype=torch.float64, device=device),
    )
    if not backend.takes_addresses:
        pytest.skip("has no chunks")
    program = passes_of(bucket.program, backend.tiled_walks).programs[ELEMENTS]
    tiles = backend(program, device, [Matrix(*shape)], scratch)
    assert tiles.chunks >= (512 if backend.name == "gpu" else min(shape[0], 32))
    # At most two reductions over columns share a pass, each with 1/16 byte for an element.
    assert getattr(tiles, "_memory", torch.empty(0)).nbytes <= 2 * (1 << 24) / 16


def test_empty_tensors_leave_their_neighbours_alone(device):
    def body(self, p, g, rows, columns):
        rows += g.sum(**over(-1))
        columns += g.sum(**over(-2)) + rows.sum(**over(-2))
        p -= g * rows * columns

    params = [parameter(*x, device=device) for x in [(0, 4), (3, 0), (0, 2, 2), (2, 0, 3), (2, 3)]]
    optimizer = rule_of(body, STATES, matrix_view="stack")(params)
    oracle = follow(optimizer, steps=2)
    for param in params:
        for name, state in optimizer.state[param].items():
            torch.testing.assert_close(state.cpu(), oracle.states[param][name].float())


def test_the_bits_do_not_depend_on_the_threads():
    results, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.manual_seed(0)
        optimizer = Stacked([parameter(1500, 300), parameter(3, 20000), parameter(9, 140, 60)])
        torch.set_num_threads(threads)
        try:
            follow(optimizer, steps=2, gradient=lambda x: x.detach().flip(0))
        finally:
            torch.set_num_threads(before)
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


@pytest.mark.slow_interpreted
def test_memory_in_another_order(device):
    param = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    follow(Stacked([param.requires_grad_()]), steps=2)


def test_narrow_storage_beside_columns(fast_device):
    def body(self, p, g, m, rows, columns):
        stacked(self, p, m.lerp_(g, 0.5), rows, columns)

    rule = rule_of(body, {"m": State()} | STATES, matrix_view="stack")
    shapes = [(70, 100), (3, 40, 48), (5, 40, 33), (2, 8200)]
    for dtype in (torch.float32, torch.bfloat16):
        params = [parameter(*x, dtype=dtype, device=fast_device) for x in shapes]
        optimizer = rule(params, state_dtype=torch.int8, master_bits=32)
        oracle = follow(optimizer, steps=1, tolerance=5e-3)
        assert optimizer.state[params[0]]["m"].dtype == torch.int8
        assert optimizer.state[params[0]]["columns"].dtype == torch.float32
        for param in params:
            param.grad = torch.zeros_like(param)
        oracle.step()
        optimizer.step()
        for param in params:
            actual, expected = optimizer.state[param]["rows"], oracle.states[param]["rows"]
            # They come from m, whose levels here are up to an eighth apart.
            torch.testing.assert_close(actual.cpu(), expected.float(), rtol=0.125, atol=0)


def test_a_skipped_step_leaves_rows_and_columns_alone(device):
    optimizer = Stacked([parameter(2, 3, 5, device=device)], skip_nonfinite=True)
    follow(optimizer, steps=1)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["params"][0].grad[0, 0, 0] = torch.nan
    optimizer.step()
    assert snapshot(optimizer) == before


def test_reductions_share_a_pass_and_short_ones_need_none():
    def body(self, p, g):
        rows, columns = g.sum(**over(-1)), g.amax(**over(-2))
        p -= rows.mean(**over(-2)).amax() * columns.norm() * g.norm() * rows * columns

    optimizer = rule_of(body, {}, matrix_view="stack")([parameter(2, 3, 4)])
    assert "passes: 2 " in optimizer.explain()
    assert "per element: 12" in optimizer.explain()


@pytest.mark.parametrize(
    ("view", "shape", "rows", "columns"),
    [
        ("flatten", (4, 3, 2), (4, 1), (1, 3, 2)),
        ("flatten", (4,), (4, 1), (1,)),
        ("stack", (4, 3, 2), (4, 3, 1), (4, 1, 2)),
        ("stack", (4,), (1,), (4,)),
    ],
)
def test_the_shapes_of_state(view, shape, rows, columns):
    def body(self, p, g, **states):
        for state in states.values():
            state += 1

    flat = {f"flat_{x}": State(per=x, keepdim=False) for x in ("row", "column")}
    param = parameter(*shape)
    optimizer = rule_of(body, STATES | flat, matrix_view=view)([param])
    follow(optimizer, steps=1)
    shapes = [x.shape for x in optimizer.state[param].values()]
    assert shapes == [rows, columns, *(tuple(n for n in x if n > 1) for x in (rows, columns))]


def test_a_vector_is_one_row_of_a_stack(device):
    def body(self, p, g):
        p -= g / g.norm(dim=-1, keepdim=True) * p.shape[-1] + g.mean(**over(p.ndim - 1))

    params = [parameter(7, device=device), parameter(2, 3, 4, device=device)]
    follow(rule_of(body, {}, matrix_view="stack")(params), steps=1)


class Shaped(fusestep.Optimizer):
    matrix_view: ClassVar[str] = "stack"

    def update(self, p, g, m: Annotated[Tensor, State(per="tensor")]):
        if p.ndim >= 2:
            rows, columns = p.shape[-2:]
            g = g * m.add_(rows / columns)
        p -= g


def test_ranks_that_take_the_same_branch_share_a_program():
    params = [parameter(*shape) for shape in [(), (3,), (3, 4), (2, 4, 3), (2, 2, 5, 1)]]
    optimizer = Shaped(params)
    follow(optimizer)
    assert ["m" in optimizer.state[x] for x in params] == [False, False, True, True, True]
    assert optimizer.explain().count("back end:") == 2
    assert fusestep.AdamW(params).explain().count("back end:") == 1


def test_the_real_rank_is_told_in_a_flattened_view():
    def body(self, p, g):
        p -= g * p.ndim + (g.shape[-1] if g.dim() in (1, 2) else 0)

    follow(rule_of(body, {})([parameter(*shape) for shape in [(), (3,), (3, 4), (2, 4, 3)]]))


@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 1, 4, 5)])
@pytest.mark.parametrize("dim", [-1, (-1,), (0, -1)])
def test_the_last_dimension_of_a_higher_rank_is_refused_in_a_flattened_view(dim, shape):
    rule = rule_of(lambda self, p, g, m: p.sub_(m.add_(g.norm(**over(dim)))), {"m": State()})
    follow(optimizer := rule([parameter(3, 4)]))
    optimizer.add_param_group({"params": [higher := parameter(*shape)]})
    higher.grad, before = torch.ones(shape), snapshot(optimizer)
    with pytest.raises(RuleError, match=r'dim=1 .*"stack"'):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_the_last_dimension_of_a_matrix_or_vector_is_its_rows():
    rule = rule_of(lambda self, p, g: p.sub_(g.sum(**over(-1))), {})
    follow(rule([parameter(3, 4), parameter(3)]))


@pytest.mark.parametrize(
    ("body", "view", "shape", "message"),
    [
        (lambda g: g.sum(**over(-2)), "stack", (3,), "rank 1 has no dimension -2"),
        (lambda g: g.sum(**over(0)), "stack", (2, 3, 4), "numbers the matrices"),
        (lambda g: g.sum(-1), "stack", (3, 4), "keepdim=True"),
        (lambda g: g.sum(-2), "stack", (3, 3, 3), "line a vector up"),
        (lambda g: g.shape[-1], "flatten", (2, 3, 4), "merged with others"),
        (lambda g: g.shape[0], "stack", (2, 3, 4, 5), "merged with others"),
        (lambda g: g.sum(**over(1)).add_(g.sum(**over(0))), "flatten", (3, 3), "value per column"),
    ],
)
def test_refusals(body, view, shape, message):
    rule = rule_of(lambda self, p, g: p.sub_(body(g)), {}, matrix_view=view)
    param = parameter(*shape)
    param.grad = torch.ones(shape)
    with pytest.raises(RuleError, match=message):
        rule([param]).step()


def test_columns_refuse_a_sparse_gradient():
    param = parameter(4, 3)
    param.grad = torch.ones(4, 3).to_sparse(1)
    optimizer = Flattened([param])
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="make the gradient dense"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_reduction_of_rows_with_a_sparse_gradient(device):
    def body(self, p, g, rows):
        rows += g.square().sum(**over(1))
        p -= g * rows / rows.mean() + rows.amin()

    def gradient(param):
        ids = torch.tensor([[3, 0, 3]], device=device)
        values = torch.randn(3, 4, device=device)
        return torch.sparse_coo_tensor(ids, values, param.shape, check_invariants=True)

    rule = rule_of(body, {"rows": State(per="row", start=1)})
    follow(rule([parameter(5, 4, device=device)]), steps=2, gradient=gradient)

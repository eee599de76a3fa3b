"""Steps on DTensors, placed by hand, against one process."""

import math

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close
from twins import (
    BACKENDS,
    EXACT,
    RULES,
    TIGHT,
    assert_same_on_all_ranks,
    assert_same_params,
    assert_same_state,
    collectives,
    give_gradients,
    interpreted,
    line,
    placed,
    square,
    twin_params,
    whole,
)

import fusestep

ROWS, COLUMNS, COPIES = Shard(0), Shard(1), Replicate()
ON_A_LINE = [
    ((5, 3), [ROWS]),
    ((1, 4), [ROWS]),
    ((1,), [ROWS]),
    ((3, 5), [COLUMNS]),
    ((4, 1), [COLUMNS]),
    ((2, 3, 5), [Shard(2)]),
    ((3, 2), [COPIES]),
    ((), [COPIES]),
    ((2, 3), None),
]
ON_A_SQUARE = [
    ((5, 3), [ROWS, COLUMNS]),
    ((1, 3), [ROWS, COLUMNS]),
    ((3, 4), [COPIES, ROWS]),
    ((3, 5), [COLUMNS, COPIES]),
    ((5, 2), [ROWS, ROWS]),
    ((2, 7), [COLUMNS, COLUMNS]),
    ((3,), [COPIES, COPIES]),
    ((2, 3), None),
]
REDUCING = ["Lamb", "Lars", "YellowFin", "GlobalYellowFin", "RowwiseAdagrad"]


class Extremes(fusestep.Optimizer):
    """The reductions that no shipped rule has."""

    def update(self, p, g):
        row_peak = g.abs().amax(dim=1, keepdim=True)
        p -= g / row_peak * (g.amax() - p.amin()) * row_peak.mean() / fusestep.total(g.numel())


def compare(mesh, layouts, rule, backend="cpu", dtype=torch.float64, close=TIGHT, **options):
    params, wholes = twin_params(mesh, layouts, dtype)
    optimizer, reference = (fusestep.create(rule, x, **options) for x in (params, wholes))
    with fusestep.backend(backend):
        for _ in range(3):
            give_gradients(params, wholes)
            optimizer.step()
            reference.step()
    assert_same_params(params, wholes, **close)
    assert_same_state(optimizer, reference, **close)
    assert_close(optimizer.grad_norm, reference.grad_norm, **TIGHT)
    return optimizer


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(13)
@on_ranks(2)
def test_every_rule_gives_one_process_result(rule, backend):
    compare(line(), ON_A_LINE, rule, backend, max_grad_norm=1.0)


@interpreted
@pytest.mark.parametrize("rule", ["Lamb", "RowwiseAdagrad", "Extremes"])
@pytest.mark.sampled(3)
@on_ranks(2)
def test_gpu_kernels_give_one_process_result(rule):
    compare(line(), ON_A_LINE[:2] + ON_A_LINE[3:5], rule, "gpu")


@pytest.mark.parametrize("backend", ["cpu", "eager"])
@pytest.mark.parametrize("rule", [*REDUCING, "Extremes"])
@pytest.mark.sampled(3)
@on_ranks(4)
def test_sharded_replicated_and_plain_on_a_square(rule, backend):
    optimizer = compare(square(), ON_A_SQUARE, rule, backend, max_grad_norm=1.0)
    assert_same_on_all_ranks([optimizer.grad_norm])


@on_ranks(2)
def test_clipping_each_tensor():
    compare(line(), ON_A_LINE, "SGD", max_grad_norm=0.5, norm_scope="tensor")


@on_ranks(2)
def test_complex_parameters():
    compare(line(), ON_A_LINE[:5], "Adam", dtype=torch.complex128, max_grad_norm=1.0)


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "master_bits": 24}], ids=str)
@on_ranks(2)
def test_row_shards_round_as_one_process_does(options):
    layouts = [((33, 200), [ROWS]), ((1, 4096), [ROWS]), ((101,), [ROWS]), ((9, 7), [COPIES])]
    compare(line(), layouts, "AdamW", dtype=torch.bfloat16, close=EXACT, **options)


@on_ranks(4)
def test_shards_round_apart_and_replicas_alike():
    param = nn.Parameter(placed(torch.ones(8, 256).bfloat16(), square(), [COPIES, COLUMNS]))
    param.grad = torch.ones_like(param)
    fusestep.SGD([param], lr=2**-9).step()
    assert_same_on_all_ranks([whole(param)])
    assert not torch.equal(*whole(param).chunk(2, 1))


@on_ranks(4)
def test_state_is_placed_like_its_parameter():
    params, wholes = twin_params(square(), ON_A_SQUARE[:-1])
    give_gradients(params, wholes)
    adam, rowwise = fusestep.Adam(params), fusestep.RowwiseAdagrad(params)
    adam.step()
    rowwise.step()
    for param in params:
        average, sums = adam.state[param]["exp_avg"], rowwise.state[param]["sum"]
        assert (average.device_mesh, average.placements) == (square(), param.placements)
        assert (average.shape, average.to_local().shape) == (param.shape, param.to_local().shape)
        assert sums.placements == tuple(COPIES if x == COLUMNS else x for x in param.placements)
        assert type(adam.state[param]["step"]) is torch.Tensor


@on_ranks(2)
def test_gradients_that_are_views_at_an_offset():
    params, wholes = twin_params(line(), [((5, 40), [ROWS]), ((1, 3), [ROWS])])
    optimizer, reference = fusestep.AdamW(params), fusestep.AdamW(wholes)
    for offset in (1, 3, 0):
        give_gradients(params, wholes)
        for param in params:
            shard = param.grad.to_local()
            view = torch.cat([torch.full([offset], math.nan), shard.flatten()])[offset:]
            param.grad = DTensor.from_local(
                view.view_as(shard), line(), [ROWS], shape=param.shape, stride=param.stride()
            )
        optimizer.step()
        reference.step()
    assert_same_params(params, wholes, **EXACT)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@on_ranks(2)
def test_a_nonfinite_element_on_one_rank_skips_on_all(bad, backend):
    params, wholes = twin_params(line(), [((1, 4), [ROWS]), ((5,), [ROWS]), ((2,), None)])
    optimizer = fusestep.AdamW(params, skip_nonfinite=True)
    give_gradients(params, wholes)
    params[0].grad.to_local()[:, 2] = bad  # the second rank's shard is empty
    with fusestep.backend(backend):
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert all(optimizer.state[param]["step"] == 0 for param in params)
    assert_same_params(params, wholes, **EXACT)


@pytest.mark.parametrize(
    ("rule", "options", "numbers_per_stage"),
    [
        ("AdamW", {}, []),
        ("AdamW", {"max_grad_norm": 1.0}, [1]),
        ("AdamW", {"max_grad_norm": 1.0, "skip_nonfinite": True}, [1]),
        ("Lars", {}, [2]),
        ("Lamb", {}, [2]),
        ("Lamb", {"max_grad_norm": 1.0}, [2, 1]),
        ("YellowFin", {}, [2]),
        ("GlobalYellowFin", {}, [3]),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
@on_ranks(4)
def test_one_collective_per_mesh_dimension_and_stage(rule, options, numbers_per_stage):
    both = [((5, 3), [ROWS, COLUMNS])] * 2
    singles = twin_params(square(), [*both, ((4,), [COPIES, ROWS]), ((2,), None)])
    halves = twin_params(square(), both, torch.bfloat16)
    optimizer = fusestep.create(rule, [{"params": x[0]} for x in (singles, halves)], **options)
    for _ in range(2):
        give_gradients(*singles)
        give_gradients(*halves)
        with collectives() as sent:
            optimizer.step()
        agreeing = [16] * 3 * bool(numbers_per_stage)
        assert sent == agreeing + [8 * x * split for x in numbers_per_stage for split in (4, 5)]


@on_ranks(2)
def test_only_column_shards_exchange_row_sums():
    for placement, expected in ((ROWS, []), (COPIES, []), (COLUMNS, [16, 8 * 7])):
        params, wholes = twin_params(line(), [((7, 4), [placement])])
        give_gradients(params, wholes)
        with collectives() as sent:
            fusestep.RowwiseAdagrad(params).step()
        assert sent == expected, (placement, sent)


@pytest.mark.parametrize("bits", [24, 32])
@on_ranks(2)
def test_master_weights_in_and_out(bits):
    params, wholes = twin_params(line(), ON_A_LINE, torch.bfloat16)
    optimizer, reference = (fusestep.AdamW(x, master_bits=bits) for x in (params, wholes))
    weights = [torch.randn(param.shape) for param in params]
    for one in (optimizer, reference):
        one.load_master_weights(weights)
    masters = optimizer.master_weights()
    assert_same_params(masters, reference.master_weights(), **EXACT)
    assert [x.placements for x in masters[:-1]] == [x.placements for x in params[:-1]]

    optimizer.load_master_weights([torch.zeros_like(x) for x in masters])
    optimizer.load_master_weights(masters)
    assert_same_params(optimizer.master_weights(), reference.master_weights(), **EXACT)
    assert_same_params(params, wholes, **EXACT)


@pytest.mark.parametrize("placement", [Partial(), COPIES, COLUMNS], ids=str)
@on_ranks(2)
def test_a_gradient_placed_otherwise_is_refused_before_anything_happens(placement):
    params, wholes = twin_params(line(), [((4, 4), [ROWS])] * 2)
    optimizer = fusestep.Lamb(params, max_grad_norm=1.0)
    give_gradients(params, wholes)
    optimizer.step()
    before = [whole(param) for param in params]
    params[1].grad = placed(torch.ones(4, 4), line(), [placement])
    with pytest.raises(ValueError, match=r"parameter 1.*redistribute"):
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1
    assert_same_params(params, before, **EXACT)


@on_ranks(2)
def test_a_plain_gradient_of_a_dtensor_is_refused():
    params, wholes = twin_params(line(), [((4, 4), [COPIES])])
    optimizer = fusestep.AdamW(params)
    give_gradients(params, wholes)
    optimizer.step()
    params[0].grad = wholes[0].grad
    with pytest.raises(ValueError, match="its gradient as None"):
        optimizer.step()


@on_ranks(2)
def test_a_partial_parameter_is_refused():
    params, _ = twin_params(line(), [((4,), [Partial()])])
    with pytest.raises(ValueError, match="not all Shard or Replicate"):
        fusestep.AdamW(params)


@on_ranks(2)
def test_a_parameter_of_another_mesh_is_refused():
    meshes = [DeviceMesh("cpu", [rank]) for rank in range(2)]
    params, _ = twin_params(meshes[1 - dist.get_rank()], [((4,), [ROWS])])
    with pytest.raises(ValueError, match="not in its mesh"):
        fusestep.AdamW(params)

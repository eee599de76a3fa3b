"""Sparse gradients."""

import copy

import pytest
import torch
from oracle import DENSE_ONLY, EVERY_RULE, Oracle, bits, parameter, snapshot
from torch import nn

import fusestep
from fusestep.compiler import settings
from fusestep.runtime.batches import COPY_BUDGETS

COASTING = ("Momentum", "YellowFin", "GlobalYellowFin", "Lamb", "Lars", "Prodigy")
COASTING += ("AdamWScheduleFree", "SGDScheduleFree")

every_rule = pytest.mark.parametrize("name", [x for x in EVERY_RULE if x not in DENSE_ONLY])


def rows(param, ids, values=None):
    ids = torch.as_tensor(ids, dtype=torch.long).to(param.device)
    ids = ids if ids.dim() == 2 else ids[None]
    if values is None:
        values = torch.randn(ids.shape[1], *param.shape[len(ids) :], dtype=param.dtype)
    return torch.sparse_coo_tensor(
        ids, values.to(param.device), param.shape, check_invariants=False
    )


def follow_rows(optimizer, param, batches, lazy, tolerance=2e-5):
    oracle = Oracle(optimizer)
    for ids in batches:
        param.grad = rows(param, ids)
        oracle.step({param: param.grad._indices()[0]} if lazy else None)
        optimizer.step()
    oracle.check(tolerance)
    return oracle


@every_rule
@pytest.mark.sampled(6, interpreted=True)
def test_every_rule_on_rows(name, device):
    param = parameter(9, 5, device=device)
    start = param.detach().clone()
    lazy = name not in COASTING
    visible = {"d0": 0.1} if name == "Prodigy" else {}
    oracle = follow_rows(
        EVERY_RULE[name]([param], **visible), param, [[3, 3, 7, 3], [7, 0]], lazy, 1e-6
    )
    moved = oracle[param] - start.cpu()
    torch.testing.assert_close(
        (param - start).double().cpu(), moved, rtol=0, atol=0.02 * moved.abs().max()
    )
    if lazy:
        assert bits(param[[1, 2, 4, 5, 6, 8]]) == bits(start[[1, 2, 4, 5, 6, 8]])


@every_rule
@pytest.mark.sampled(4)
def test_every_rule_without_laziness_sees_zero_gradients(name, fast_device):
    param = parameter(40, 17, dtype=torch.float64, device=fast_device)
    optimizer = EVERY_RULE[name]([param], lazy=False, decoupled_decay=0.1, max_grad_norm=2)
    follow_rows(optimizer, param, [[3, 3, 39], [], [0, 5, 3]], lazy=False, tolerance=1e-11)


@pytest.mark.parametrize("name", DENSE_ONLY)
def test_the_other_rules_refuse_rows(name):
    param = parameter(9, 5)
    param.grad = rows(param, [3])
    with pytest.raises(ValueError, match="sparse gradient"):
        EVERY_RULE[name]([param]).step()


@pytest.mark.parametrize("width", [1, 3, 64, 1000])
def test_awkward_ids(width, device):
    param = parameter(8, width, device=device)
    batches = [[3, 3, 3, 7], [3, 2, 1, 0], []]
    follow_rows(fusestep.Adam([param], lr=0.1), param, batches, lazy=True)


@pytest.mark.parametrize("shape", [(6,), (6, 2, 3), (6, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_tables_of_other_ranks_and_dtypes(shape, dtype, device):
    param = parameter(*shape, dtype=dtype, device=device)
    follow_rows(fusestep.Adam([param], lr=0.1), param, [[5, 1, 5]], lazy=True)


def test_a_transposed_table(device):
    param = torch.randn(5, 9, device=device).t().requires_grad_()
    follow_rows(fusestep.Adam([param], lr=0.1), param, [[8, 1, 8], [2]], lazy=True)


def test_runs_that_cross_the_levels_of_the_sum(device):
    param = torch.zeros(6, 3, device=device, requires_grad=True)
    counts = torch.tensor([1, 31, 2, 33, 1000, 7])
    ids = torch.arange(6).repeat_interleave(counts)[torch.randperm(counts.sum())]
    param.grad = rows(param, ids, torch.randint(-9, 9, (len(ids), 3)).float())
    fusestep.SGD([param], lr=1).step()
    assert torch.equal(param, -param.grad.to_dense())


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_runs_of_several_tables_that_end_around_a_span(dtype, device):
    runs = [[32, 32, 1, 31, 33], [], [31, 2, 62, 1], [3], [0, 65]]
    params = [torch.zeros(5, x, dtype=dtype, device=device) for x in (32, 2, 70, 32, 1)]
    for param, counts in zip(params, runs, strict=True):
        ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts).long()).flip(0)
        param.grad = rows(param, ids, torch.randint(-3, 4, (len(ids), param.shape[1])).to(dtype))
    params[3].grad = params[3].grad.cpu().coalesce().to(device)
    fusestep.SGD(params, lr=1).step()
    assert all(torch.equal(x, -x.grad.to_dense()) for x in params)


def test_one_id_many_times_is_accurate_and_repeatable_at_any_thread_count(fast_device):
    ids = torch.cat([torch.full((100_000,), 2), torch.randint(50, (5000,))])[
        torch.randperm(105_000)
    ]
    values, results, threads = torch.rand(len(ids), 19), set(), torch.get_num_threads()
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        param = torch.zeros(50, 19, device=fast_device, requires_grad=True)
        param.grad = rows(param, ids, values)
        fusestep.SGD([param], lr=1).step()
        results.add(bits(param))
    exact = torch.zeros(50, 19, dtype=torch.float64).index_add_(0, ids, values.double())
    torch.testing.assert_close(param.double().cpu(), -exact, rtol=1e-6, atol=0)
    assert len(results) == 1


@pytest.mark.parametrize("lazy", [True, False])
def test_many_tables_in_one_launch(lazy, fast_device):
    shapes = [(1, 7), (3, 40), (2048, 1), (2049, 16), (70_000, 2), (9, 130), (0, 4)]
    params = [parameter(*shape, device=fast_device) for shape in shapes]
    optimizer = fusestep.RowwiseAdagrad(params, lr=0.1, weight_decay=0.1, lazy=lazy)
    oracle = Oracle(optimizer)
    for counts in ([40, 1100, 3000, 3000, 500, 600, 0], [0, 1, 33, 0, 2, 32, 0]):
        named = {
            x: (torch.rand(n) ** 3 * len(x)).long() for x, n in zip(params, counts, strict=True)
        }
        for param, ids in named.items():
            param.grad = rows(param, ids)
        oracle.step(named if lazy else None)
        optimizer.step()
    oracle.check()


@pytest.mark.parametrize(
    ("name", "options"), [("RowwiseAdagrad", {"max_grad_norm": 1}), ("Adam", {"lazy": False})]
)
def test_kernels_for_one_width_give_the_same_bits(name, options, monkeypatch):
    results = []
    for least in (0, torch.inf):
        monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", least)
        torch.manual_seed(0)
        params = [parameter(300, width) for width in (3, 40, 3)]
        for param in params:
            param.grad = rows(param, (torch.rand(2000) ** 9 * 300).long())
        (optimizer := EVERY_RULE[name](params, **options)).step()
        results.append(snapshot(optimizer))
    assert results[0] == results[1]


def test_ids_of_three_digits(fast_device):
    param = torch.zeros(2**22 + 3, dtype=torch.bfloat16, device=fast_device, requires_grad=True)
    ids = torch.tensor([2**22 + 2, 0, 2**22, 2**11, 2**22 + 2, 255, 2**16, 0])
    param.grad = rows(param, ids, torch.arange(1, 9).bfloat16())
    fusestep.SGD([param], lr=1).step()
    assert torch.equal(param, -param.grad.to_dense())


def test_tables_that_are_copied_in_batches(monkeypatch):
    monkeypatch.setitem(COPY_BUDGETS, "cpu", 1)
    params = [torch.randn(5, 9).t().requires_grad_() for _ in range(3)]
    oracle = Oracle(optimizer := fusestep.RowwiseAdagrad(params, lr=0.1, weight_decay=0.5))
    for param in params:
        param.grad = rows(param, [8, 1, 8])
    oracle.step(dict.fromkeys(params, torch.tensor([1, 8])))
    optimizer.step()
    oracle.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_temporary_is_as_large_as_the_gradient(dtype):
    param = parameter(1000, 256, dtype=dtype)
    param.grad = rows(param, torch.arange(4000) % 700)
    (optimizer := fusestep.RowwiseAdagrad([param])).step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < param.grad._values().nbytes / 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow_interpreted
def test_narrow_duplicates_are_summed_wide(dtype, device):
    param = torch.zeros(2, 4, dtype=dtype, device=device, requires_grad=True)
    param.grad = rows(param, [1] * 512, torch.ones(512, 4, dtype=dtype))
    fusestep.SGD([param], lr=1).step()
    assert param.tolist() == [[0] * 4, [-512] * 4]


@pytest.mark.parametrize("bag", [False, True])
@pytest.mark.slow_interpreted
def test_embeddings_beside_dense_layers_with_decay_momentum_and_clipping(bag, device):
    kind = nn.EmbeddingBag if bag else nn.Embedding
    model = nn.Sequential(kind(20, 6, sparse=True, padding_idx=0), nn.Linear(6, 2)).to(device)
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "max_grad_norm": 0.5}
    optimizer = fusestep.SGD(model.parameters(), **options)
    oracle = Oracle(optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randint(8, (5, 4), device=device)).square().sum().backward()
        oracle.step()
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(oracle.grad_norm)
    oracle.check()
    assert not model[0].weight[0].any()


def test_every_option_on_lazy_rows(device):
    param = parameter(9, 5, device=device)
    options = {"maximize": True, "rescale_grad": 3, "skip_nonfinite": True, "max_grad_norm": 2}
    options |= {"grad_bounds": (-0.5, 0.5), "l1_penalty": 0.1, "lr_factor": 2}
    options |= {"decoupled_decay": 0.3, "param_bounds": (-1, 1)}
    follow_rows(fusestep.Adagrad([param], lr=0.1, **options), param, [[3, 3, 7], [7, 0]], lazy=True)


def test_accumulated_batches_equal_one_large_batch(device):
    ids, results = torch.randint(10, (4, 6), device=device), []
    for batches in (ids, [ids]):
        torch.manual_seed(1)
        table = nn.Embedding(10, 4, sparse=True).to(device)
        for batch in batches:
            table(batch).square().sum().backward()
        fusestep.Adagrad(table.parameters(), initial_accumulator_value=1, max_grad_norm=1).step()
        results.append(table.weight)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("lazy", [True, False])
def test_entries_one_at_a_time(lazy, device):
    param = torch.ones(4, 1, device=device, requires_grad=True)
    param.grad = rows(param, [2, 0, 2], torch.tensor([[1.0], [2.0], [4.0]]))
    options = {"lr": 1, "decoupled_decay": 0.5, "sum_duplicates": False, "lazy": lazy}
    fusestep.SGD([param], **options).step()
    resting = 1 if lazy else 0.5
    assert param.flatten().tolist() == [0.5 - 2, resting, (0.5 - 1) * 0.5 - 4, resting]


def test_a_table_that_is_dense_on_some_steps(device):
    param = parameter(9, 5, device=device)
    optimizer = fusestep.RowwiseAdagrad([param], lr=0.1)
    oracle = Oracle(optimizer)
    for ids in ([1, 1, 4], None, [8]):
        param.grad = torch.randn_like(param) if ids is None else rows(param, ids)
        oracle.step()
        optimizer.step()
    oracle.check()


@pytest.mark.parametrize("name", ["Adagrad", "RowwiseAdagrad", "Momentum"])
@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3)])
def test_two_sparse_dimensions(name, shape, device):
    param = parameter(*shape, device=device)
    batches = [[[4, 0, 4, 4], [1, 3, 1, 2]], [[2], [0]]]
    follow_rows(EVERY_RULE[name]([param], lr=0.1), param, batches, lazy=False)


def two_tables(device, bad_id):
    params = [parameter(5, 3, device=device) for _ in range(3)]
    optimizer = fusestep.Adam(
        list(zip(["dense", "good", "bad"], params, strict=True)), max_grad_norm=1
    )
    grads = [torch.ones_like(params[0]), rows(params[1], [0]), rows(params[2], [1, bad_id])]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params, optimizer


@pytest.mark.parametrize("bad_id", [5, -1, 2**32 + 1])
def test_an_id_out_of_range_is_an_error_on_the_cpu(bad_id):
    _, optimizer = two_tables("cpu", bad_id)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"Adam: parameter 'bad'.*id {bad_id}, out of range"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("bad_id", [5, -1, 2**32 + 1])
def test_an_id_out_of_range_is_a_counted_skip_where_the_host_cannot_look(
    bad_id, device, monkeypatch
):
    monkeypatch.setattr(settings, "host_can_read", lambda tensor: False)
    params, optimizer = two_tables(device, bad_id)
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    optimizer.step()
    torch.testing.assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert optimizer.skipped_steps == 1
    params[2].grad = rows(params[2], [4])
    optimizer.step()
    assert (optimizer.state[params[0]]["step"], optimizer.skipped_steps) == (1, 1)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_other_sparse_layouts_are_refused_by_name():
    param = parameter(4, 4)
    grad = torch.ones(4, 4).to_sparse_csr()
    with pytest.raises(ValueError, match="sparse_csr"):
        fusestep.functional.update("SGD", param, grad, {})


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Lamb", {"lazy": True}, "reduces over a whole tensor"),
        ("GlobalYellowFin", {"lazy": True}, "reduces over a whole tensor"),
        ("RowwiseAdagrad", {"sum_duplicates": False}, "cannot go with a reduction"),
        ("Adam", {"sum_duplicates": False, "max_grad_norm": 1}, "cannot go with max_grad_norm"),
    ],
)
def test_options_that_cannot_go_together_are_refused_at_construction(name, options, reason):
    with pytest.raises(ValueError, match=reason):
        EVERY_RULE[name]([parameter(4, 4)], **options)


@pytest.mark.slow
def test_work_and_memory_depend_on_the_ids_alone():
    def allocated(table_rows, steps):
        param = torch.zeros(table_rows, 16, requires_grad=True)
        optimizer = fusestep.SGD([param], momentum=0.9, lazy=True)
        param.grad = rows(param, torch.arange(100) % 37)
        for _ in range(steps):
            optimizer.step()
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        assert not optimizer.state[param]["momentum_buffer"].is_sparse
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert 0 < allocated(100, 1) == allocated(100_000, 1) == allocated(100, 10_000)


@pytest.mark.parametrize("part", [torch.Tensor._indices, torch.Tensor._values])
def test_a_sparse_gradient_whose_memory_was_freed_is_refused(part):
    param = parameter(5, 3)
    param.grad = rows(param, [1, 2])
    part(param.grad).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its sparse gradient: its storage has 0 bytes"):
        fusestep.Adam([param]).step()


def test_a_row_first_named_late_starts_at_the_same_rate(device):
    param = torch.zeros(2, 1, device=device, requires_grad=True)
    optimizer = fusestep.Rprop([param], lr=0.5, lr_factor=0.5)
    for row in (0, 1):
        param.grad = rows(param, [row], torch.ones(1, 1))
        optimizer.step()
    assert param.tolist() == [[-0.25], [-0.25]]

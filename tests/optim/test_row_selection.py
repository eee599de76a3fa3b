"""`step(rows=mask)` and `select_rows`."""

import copy

import pytest
import torch
from oracle import RULES, Oracle, bits, parameter, snapshot
from torch import nn
from torch.testing import assert_close

import fusestep
from fusestep.backends.cpu import jit

NEEDS_ALL_ROWS = ("Lamb", "Lars", "YellowFin", "GlobalYellowFin")


def stepped(optimizer, steps=2):
    for _ in range(steps):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return optimizer


@pytest.mark.slow_interpreted
@pytest.mark.parametrize("name", ["RowwiseAdagrad", "Momentum"])
def test_only_masked_rows_are_read_or_written(name, device):
    params = [parameter(40, *x, device=device) for x in ((), (3,), (15, 3), (32,))]
    oracle = Oracle(optimizer := RULES[name](params, lr=0.1, max_grad_norm=5))
    for share in (0.7, 0, 0.1):
        mask = torch.rand(40) < share
        for param in params:
            param.grad = torch.randn_like(param)
            param.grad[~mask] = 0
        oracle.step(dict.fromkeys(params, mask.nonzero()[:, 0]))
        for param in params:
            param.grad[~mask] = torch.nan
        before = [bits(x[~mask]) for x in params]
        optimizer.step(rows=mask.to(device))
        assert [bits(x[~mask]) for x in params] == before
    oracle.check()


@pytest.mark.parametrize(
    ("dtype", "widths", "storage", "is_large"),
    [
        (torch.float32, (1, 3, 15, 45, 64, 65), {}, True),
        (torch.float64, (1, 45), {}, False),
        (torch.float64, (17,), {}, True),
        (torch.complex64, (3,), {"state_dtype": torch.bfloat16}, True),
        (torch.bfloat16, (3, 45), {"state_dtype": torch.int8}, False),
    ],
)
def test_masked_rows_get_the_bits_of_a_dense_step(dtype, widths, storage, is_large, fast_device):
    count = 40_001 if is_large else 3000  # many rows get kernels for their widths
    wholes = [parameter(count, x, dtype=dtype, device=fast_device) for x in widths]
    masked, starts = copy.deepcopy(wholes), copy.deepcopy(wholes)
    for a, b in zip(wholes, masked, strict=True):
        a.grad = b.grad = torch.randn_like(a)
    mask = (torch.rand(count) < torch.linspace(-0.3, 1.3, count)).to(fast_device)
    fusestep.AdamW(wholes, **storage).step()
    fusestep.AdamW(masked, **storage).step(rows=mask)
    for found, whole, start in zip(masked, wholes, starts, strict=True):
        assert bits(found) == bits(torch.where(mask[:, None], whole, start))


@pytest.mark.parametrize("width", [3, 45])
@pytest.mark.parametrize("has_avx512", [False, True])
def test_masks_of_any_length_and_pattern(width, has_avx512, monkeypatch):
    target = jit.host()._replace(features=jit.host().features + ",+sse2" * (1 + has_avx512))
    monkeypatch.setattr(jit, "host", lambda: target)  # a target of its own, for the caches
    monkeypatch.setattr(jit.Target, "has_avx512", has_avx512)
    monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", 0)
    for count in (1, 15, 16, 17, 63, 64, 65, 5003):
        row = torch.arange(count)
        ends = (row == 0) | (row == count - 1)
        for mask in (row < 0, row >= 0, ends, row % 7 > 0, row // 100 % 9 == 1):
            param = torch.zeros(count, width, requires_grad=True)
            param.grad = torch.randn_like(param)
            fusestep.SGD([param], lr=1).step(rows=mask)
            assert torch.equal(param, -param.grad * mask[:, None])


@pytest.mark.parametrize("width", [1, 7, 64])
def test_each_masked_row_is_stepped_once_where_chunks_meet(width):
    param = torch.zeros(70_003, width, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), fusestep.SGD([param], lr=1)
    clusters = (torch.arange(len(param)) // 5000 % 3) ** 3 / 9 + 0.02
    masks = [torch.rand(len(param)) < share for share in (0.3, 0.999, clusters)]
    for mask in masks:
        optimizer.step(rows=mask)
    assert torch.equal(param, -param.grad * sum(masks)[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_beside_masked_ones_keep_any_bits(dtype, monkeypatch):
    monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", 0)
    param = torch.zeros(9001, 3, dtype=dtype, requires_grad=True)
    optimizer, mask = stepped(fusestep.Adam([param]), 1), torch.rand(9001) < 0.5
    tensors = [param.detach(), *(optimizer.state[param][x] for x in ("exp_avg", "exp_avg_sq"))]
    for tensor in tensors:  # subnormals and signalling NaNs among them
        noise = torch.empty_like(tensor).view(torch.uint8).random_()
        tensor.view(torch.uint8)[~mask] = noise[~mask]
    before = [x.view(torch.uint8)[~mask] for x in tensors]
    optimizer.step(rows=mask)
    assert all(map(torch.equal, (x.view(torch.uint8)[~mask] for x in tensors), before))
    assert param[mask].isfinite().all()


@pytest.mark.skipif("+avx2" not in jit.host().features, reason="runs AVX2 code")
@pytest.mark.parametrize("features", ["+f16c,+avx2", "+f16c,-avx2"])
def test_narrow_rows_on_processors_with_fewer_masked_moves(features, monkeypatch):
    target = jit.host()._replace(cpu="x86-64", features=features)
    monkeypatch.setattr(jit, "host", lambda: target)
    monkeypatch.setattr("fusestep.backends.cpu.launcher._WORTH_COMPILING", 0)
    param, mask = torch.zeros(999, 3, requires_grad=True), torch.rand(999) < 0.3
    param.grad = torch.randn_like(param)
    fusestep.SGD([param], lr=1, momentum=0.5, state_dtype=torch.bfloat16).step(rows=mask)
    assert torch.equal(param, -param.grad * mask[:, None])


def test_gradients_without_memory_of_their_own():
    a, b, c = (torch.ones(2, requires_grad=True) for _ in range(3))
    a.grad, b.grad = torch.ones(1).expand(2), a.detach()
    c.sgn().sum().backward()
    fusestep.SGD([a, b, c], lr=0.5).step(rows=torch.tensor([False, True]))
    assert [x.tolist() for x in (a, b, c)] == [[1, 0.5], [1, 0.5], [1, 1]]


def test_a_dict_masks_some_parameters_and_steps_the_others_whole():
    a, b = (torch.zeros(n, requires_grad=True) for n in (3, 2))
    optimizer = fusestep.Combined(fusestep.SGD([a], lr=1), fusestep.SGD([b], lr=1))
    optimizer.register_step_post_hook(lambda *_: None)
    a.grad, b.grad = torch.ones(3), torch.ones(2)
    optimizer.step(rows={a: torch.tensor([True, False, True])})
    optimizer.step()
    b.grad = None
    optimizer.step(rows=torch.tensor([True, True, False]))
    assert (a.tolist(), b.tolist()) == ([-3, -2, -2], [-2, -2])


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (torch.ones(4, dtype=torch.bool), r"parameter 'b': rows= has a mask of shape \(4,\)"),
        (torch.ones(4, 1, dtype=torch.bool), "parameter 'a': rows= has a mask of shape"),
        (torch.arange(4), "parameter 'a': rows= takes a dense boolean mask, got torch.int64"),
        ({torch.ones(4): torch.ones(4, dtype=torch.bool)}, "not one of this optimizer's"),
    ],
)
def test_a_wrong_mask_changes_nothing(rows, reason):
    optimizer = stepped(fusestep.Adam([("a", parameter(4, 2)), ("b", parameter(5, 2))]))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=reason):
        optimizer.step(rows=rows)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize(
    ("name", "options"), [*((x, {}) for x in NEEDS_ALL_ROWS), ("Adam", {"ema_decay": 0.9})]
)
def test_a_mask_is_refused_by_rules_that_need_every_row(name, options):
    optimizer = RULES[name]([param := parameter(4, 2)], **options)
    param.grad = torch.ones(4, 2)
    with pytest.raises(ValueError, match=f"{name}: rows= cannot go with"):
        optimizer.step(rows=torch.ones(4, dtype=torch.bool))


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("Adam", (130, 4, 3), {"ema_decay": 0.9}),
        ("RowwiseAdagrad", (130, 8), {"initial_accumulator_value": 0.5}),
        ("Rprop", (130,), {}),
        ("Adagrad", (130, 40), {"state_dtype": torch.int8, "initial_accumulator_value": 0.5}),
        ("AdamW", (130, 64), {"state_dtype": torch.int8, "master_bits": 24}),
    ],
)
def test_selected_rows_go_on_as_they_would_have_and_new_ones_start(name, shape, options):
    dtype = torch.bfloat16 if "master_bits" in options else torch.float32
    param = parameter(*shape, dtype=dtype)
    optimizer = stepped(RULES[name]([param], rounding="nearest", **options))
    twin = copy.deepcopy(optimizer)
    (old,), index = twin.param_groups[0]["params"], torch.randint(130, (150,))
    new_rows = param.new_zeros(130, *shape[1:])
    optimizer.select_rows(param, index, append=new_rows if "ema_decay" in options else 130)
    assert param.grad is None
    assert param.shape == (280, *shape[1:])
    assert not param[150:].any()
    fresh = RULES[name]([torch.zeros_like(old, requires_grad=True)], **options).state_dict()
    for key, start in fresh["state"][0].items():
        if torch.is_tensor(start) and start.dim():
            assert torch.equal(optimizer.state[param][key][150:], start)
    old.grad = torch.randn_like(old)
    param.grad = torch.cat([old.grad[index], old.grad])
    optimizer.step()
    twin.step()
    assert bits(param[:150]) == bits(old[index])


@pytest.mark.parametrize(("shape", "kept"), [((5000,), 4500), ((5000,), 9), ((130, 64), 9)])
def test_int8_state_whose_blocks_span_rows_or_no_longer_pay(shape, kept):
    param = parameter(*shape)
    optimizer = stepped(fusestep.Adam([param], lr=0.1, state_dtype=torch.int8))
    twin = copy.deepcopy(optimizer)
    (old,), index = twin.param_groups[0]["params"], torch.randperm(len(param))[:kept]
    optimizer.select_rows(param, index)
    old.grad = torch.randn_like(old)
    param.grad = old.grad[index]
    optimizer.step()
    twin.step()
    assert_close(param, old[index], rtol=0, atol=0.02)


def test_a_vocabulary_grows_and_shrinks_while_an_old_graph_lives():
    table = nn.Embedding(4, 3, sparse=True)
    optimizer = fusestep.RowwiseAdagrad(table.parameters(), lr=1)
    optimizer.select_rows(table.weight, range(4), append=1)
    for rows, index, append in ((5, range(5), 3), (8, torch.arange(8) > 5, 0), (2, [], 1)):
        loss = table(torch.tensor([rows - 1])).sum()
        loss.backward()
        optimizer.step()
        optimizer.select_rows(table.weight, index, append)
    table(torch.tensor([0])).sum().backward()
    optimizer.step()
    assert_close(table.weight, -torch.ones(1, 3))
    assert optimizer.state[table.weight]["step"] == 4


@pytest.mark.parametrize(
    ("index", "append", "reason"),
    [
        ([0, 4], 0, "index 4 is out of range for its 4 rows"),
        ([-1], 0, "index -1 is out of range"),
        ([0.5], 0, "vector of integers"),
        ([True, False], 0, "mask of its 4 rows"),
        ([0], -1, "append must be"),
    ],
)
def test_a_wrong_index_changes_nothing(index, append, reason):
    optimizer = stepped(fusestep.Adam([("points", param := parameter(4, 2))]))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"Adam: parameter 'points': .*{reason}"):
        optimizer.select_rows(param, index, append)
    assert snapshot(optimizer) == before
    assert param.grad is not None


@pytest.mark.parametrize(
    ("name", "options"), [("AdamWScheduleFree", {}), ("SGD", {"ema_decay": 0.9}), ("Prodigy", {})]
)
def test_state_that_holds_weights_starts_from_the_appended_rows(name, options):
    optimizer = stepped(RULES[name]([param := parameter(2, 3)], **options))
    with pytest.raises(ValueError, match="give append= the rows themselves"):
        optimizer.select_rows(param, [0, 1], append=1)
    optimizer.select_rows(param, [1, 0], append=torch.full((1, 3), 5.0))
    param.grad = torch.zeros_like(param)
    optimizer.step()
    optimizer.eval()
    assert_close(param[2], torch.full((3,), 5.0))


def test_bytes_are_a_mask_as_in_indexing():
    param = nn.Parameter(torch.arange(4.0))
    fusestep.Adam([param]).select_rows(param, torch.tensor([1, 0, 1, 1], dtype=torch.uint8))
    assert param.tolist() == [0, 2, 3]


def test_a_slice_selects_as_in_indexing():
    param = torch.arange(5.0, requires_grad=True)
    optimizer = stepped(fusestep.Adam([param], lr=0), 1)
    with pytest.raises(ValueError, match="parameter 0: the index must list rows"):
        optimizer.select_rows(param, None)
    optimizer.select_rows(param, slice(1, None, 2))
    assert param.tolist() == [1, 3]


@pytest.mark.parametrize("name", ["Adafactor", "CAME"])
def test_a_tensor_that_was_empty_starts_afresh(name):
    param, new = parameter(5, 3), parameter(2, 3)
    optimizer = stepped(fusestep.create(name, [param]), 1)
    optimizer.select_rows(param, [])
    stepped(optimizer, 1).select_rows(param, [], append=new)
    param.grad = new.grad = torch.randn(2, 3)
    optimizer.step()
    fusestep.create(name, [new]).step()
    assert bits(param) == bits(new)

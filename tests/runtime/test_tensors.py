"""Awkward layouts, sizes and dtypes, and tensors that change between steps."""

import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
from oracle import Oracle, bits, follow, parameter, snapshot
from torch import nn

import fusestep
from fusestep.backends.cpu import inspection

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3}

LAYOUTS = {
    "contiguous": lambda memory: memory[:120].view(2, 3, 4, 5),
    "offset by one": lambda memory: memory[1:121].view(2, 3, 4, 5),
    "transposed": lambda memory: memory[:120].view(5, 4, 3, 2).permute(3, 2, 1, 0),
    "channels last": lambda memory: memory[:120].view(2, 4, 5, 3).permute(0, 3, 1, 2),
    "column slice": lambda memory: memory[:240].view(2, 3, 4, 10)[..., 2:7],
}


def laid_out(layout, device, dtype=torch.float32):
    memory = torch.rand(300, dtype=dtype).to(device)
    return LAYOUTS[layout](memory), memory


@pytest.mark.parametrize("grad_layout", ["contiguous", "transposed", "column slice"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_of_parameter_and_gradient(layout, grad_layout, device):
    view, memory = laid_out(layout, device)
    outside = torch.ones(300, dtype=torch.bool)
    LAYOUTS[layout](outside).fill_(False)
    around = memory.cpu()[outside]
    optimizer = fusestep.AdamW([view.detach().requires_grad_()], lr=0.1)
    follow(optimizer, steps=2, gradient=lambda _: laid_out(grad_layout, device)[0])
    assert torch.equal(memory.cpu()[outside], around)


@pytest.mark.parametrize("rule", [fusestep.RowwiseAdagrad, fusestep.Lamb])
@pytest.mark.parametrize("layout", ["channels last", "column slice"])
def test_rows_and_norms_follow_the_shape_not_the_memory(rule, layout, device):
    follow(rule([laid_out(layout, device)[0].detach().requires_grad_()], lr=0.1), steps=2)


@pytest.mark.parametrize("layout", ["transposed", "column slice"])
def test_state_in_another_layout_is_updated_where_it_is(layout, device):
    param = parameter(2, 3, 4, 5, device=device)
    optimizer = fusestep.AdamW([param], lr=0.1)
    oracle = follow(optimizer, steps=1)
    moved = laid_out(layout, device)[0].copy_(optimizer.state[param]["exp_avg"])
    optimizer.state[param]["exp_avg"] = moved
    oracle.step()
    optimizer.step()
    oracle.check()
    torch.testing.assert_close(
        moved.cpu().view_as(moved), oracle.states[param]["exp_avg"].view(moved.shape).float()
    )


def test_strides_that_differ_only_where_the_size_is_one(device):
    param = parameter(6, 1, 4, device=device)
    follow(
        fusestep.AdamW([param], lr=0.1),
        gradient=lambda _: torch.randn(24, device=device).as_strided((6, 1, 4), (4, 99, 1)),
    )


def test_expanded_and_conjugated_gradients(device):
    real, imaginary = (
        parameter(4, 5, device=device),
        parameter(7, dtype=torch.cfloat, device=device),
    )

    def gradient(param):
        return (
            torch.randn_like(param).conj()
            if param.is_complex()
            else param[0].detach().clone().expand(4, 5)
        )

    follow(fusestep.AdamW([real, imaginary], lr=0.1), gradient=gradient)


@pytest.mark.parametrize("dtype", DTYPES)
def test_body_and_tail_agree_at_every_size(dtype, device, request):
    interpreted = "gpu" in request.node.name and device.type == "cpu"
    sizes = [1, 31, 1025] if interpreted else [*range(1, 131), 4099]
    params = [
        torch.full((size,), 1.5, dtype=dtype, device=device).requires_grad_() for size in sizes
    ]
    optimizer = fusestep.AdamW(params, lr=0.1, rounding="nearest")
    follow(optimizer, 1, TOLERANCES.get(dtype, 1e-6), lambda param: torch.full_like(param, 0.3))
    everything = torch.cat(params)
    assert (everything == everything[0]).all()
    assert everything[0] != 1.5


@pytest.mark.parametrize("rule", [fusestep.AdamW, fusestep.Lamb])
@pytest.mark.parametrize("shapes", [[(1,), (1,), (0,), (1,), (0,)], [(0,), (0, 3)], [()]])
def test_tiny_and_empty_tensors(rule, shapes, device):
    params = [parameter(*shape, device=device) for shape in shapes]
    follow(rule([{"params": params}, {"params": []}], lr=0.1, max_grad_norm=1), steps=2)


def test_only_empty_groups_or_no_gradients(device):
    for groups in ([{"params": []}], [parameter(3, device=device)]):
        optimizer = fusestep.AdamW(groups, max_grad_norm=1)
        optimizer.step()
        assert len(optimizer.state) == 0


def test_ten_thousand_tensors_each_update_once(fast_device):
    params = [torch.zeros(1 + i % 3, device=fast_device, requires_grad=True) for i in range(10_000)]
    for i, param in enumerate(params):
        param.grad = torch.full_like(param, i)
    fusestep.SGD(params, lr=1).step()
    assert all(param.tolist() == [-i] * len(param) for i, param in enumerate(params))


def test_many_chunks_on_many_threads(fast_device):
    params = [parameter(size, device=fast_device) for size in (300_001, 5, 70_000)]
    follow(fusestep.Lamb(params, lr=0.1, max_grad_norm=1))


@pytest.mark.slow_interpreted
def test_mixed_dtypes_in_one_group(device):
    dtypes = [*DTYPES, torch.complex128]
    params = [parameter(3, 11, dtype=dtype, device=device) for dtype in dtypes]
    optimizer = fusestep.AdamW(params, lr=0.1, max_grad_norm=1)
    oracle = follow(optimizer, steps=2, tolerance=3e-2)
    for param in params:
        got = torch.view_as_real(param) if param.is_complex() else param
        tolerance = TOLERANCES.get(param.dtype, 1e-6)
        torch.testing.assert_close(
            got.double().cpu(), oracle[param], rtol=tolerance, atol=tolerance
        )
    states = [optimizer.state[param]["exp_avg"].dtype for param in params]
    assert states == [torch.float32 if dtype == torch.float16 else dtype for dtype in dtypes]


def test_a_wide_gradient_for_a_narrow_parameter(device):
    param = torch.zeros(40, dtype=torch.bfloat16, device=device, requires_grad=True)
    param.grad_dtype = torch.float32
    param.grad = torch.randn(40, device=device)
    optimizer = fusestep.Momentum([param], lr=1, rounding="nearest", state_dtype=torch.float32)
    optimizer.step()
    assert torch.equal(optimizer.state[param]["velocity"], param.grad)
    assert torch.equal(param, -param.grad.bfloat16())


def test_each_tensor_counts_its_own_steps(device):
    always, odd, late, frozen, added = (parameter(5, device=device) for _ in range(5))
    optimizer = fusestep.AdamW([always, odd, late, frozen.requires_grad_(False)], lr=0.1)
    oracle, untouched = Oracle(optimizer), bits(frozen)
    for step in range(1, 7):
        if step == 3:
            optimizer.add_param_group({"params": [added], "lr": 0.3})
        for param, has in ((always, True), (odd, step % 2), (late, step >= 5), (added, True)):
            param.grad = torch.randn_like(param) if has else None
        oracle.step()
        optimizer.step()
    oracle.check()
    assert [optimizer.state[x]["step"] for x in (always, odd, late, added)] == [6, 3, 2, 4]
    assert frozen not in optimizer.state
    assert bits(frozen) == untouched


def stepped(device, steps=2):
    param = parameter(6, 6, device=device)
    optimizer = fusestep.AdamW([("layer.weight", param)], lr=0.1)
    return param, optimizer, follow(optimizer, steps)


def _replace_state(optimizer, param):
    optimizer.state = type(optimizer.state)(
        dict, {param: {k: x.clone() for k, x in optimizer.state[param].items()}}
    )


HARMLESS = {
    "new parameter memory": lambda o, p: setattr(p, "data", p.data.clone()),
    "parameter transposed in place": lambda o, p: setattr(
        p, "data", p.data.copy_(p.data.t().clone()).t()
    ),
    "gradient transposed in place": lambda o, p: p.grad.t_(),
    "new state tensor": lambda o, p: o.state[p].update(exp_avg=o.state[p]["exp_avg"].clone()),
    "new state memory": lambda o, p: o.state[p]["exp_avg"].set_(o.state[p]["exp_avg"].clone()),
    "state in another dtype": lambda o, p: o.state[p].update(
        exp_avg=o.state[p]["exp_avg"].double()
    ),
    "state keys reordered": lambda o, p: o.state[p].update(exp_avg=o.state[p].pop("exp_avg")),
    "step as a number": lambda o, p: o.state[p].update(step=2),
    "new entry": lambda o, p: o.state.update({p: {k: x.clone() for k, x in o.state[p].items()}}),
    "new mapping": _replace_state,
    "new dtype": lambda o, p: (
        setattr(p, "data", p.data.double()),
        setattr(p, "grad", p.grad.double()),
    ),
    "storage grown": lambda o, p: p.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("change", HARMLESS)
@pytest.mark.slow_interpreted
def test_changes_between_steps_are_followed(change, device):
    param, optimizer, oracle = stepped(device)
    HARMLESS[change](optimizer, param)
    oracle.step()
    optimizer.step()
    oracle.check()
    expected = oracle.states[param]["exp_avg"]
    torch.testing.assert_close(optimizer.state[param]["exp_avg"].cpu().float(), expected.float())


@pytest.mark.parametrize("reorder", ["state", "params"])
def test_equal_parameters_keep_their_own_state_in_any_order(reorder, device):
    params = [parameter(9, device=device) for _ in range(3)]
    optimizer = fusestep.AdamW(params, lr=0.1)
    oracle = follow(optimizer)
    if reorder == "state":
        optimizer.state[params[0]] = optimizer.state.pop(params[0])
    else:
        optimizer.param_groups[0]["params"].reverse()
    oracle.step()
    optimizer.step()
    oracle.check()


def test_cleared_state_and_a_swapped_parameter_start_afresh(device):
    param, optimizer, _ = stepped(device)
    optimizer.state[param].clear()
    follow(optimizer, steps=1)
    before = bits(param)
    optimizer.param_groups[0]["params"][0] = parameter(9, device=device)
    follow(optimizer, steps=1)
    assert bits(param) == before


def _resize_both(optimizer, param):
    param.data = param.new_ones(7, 6)
    param.grad = torch.ones_like(param)


HARMFUL = {
    "parameter resized": lambda o, p: setattr(p, "data", p.new_ones(7, 6)),
    "parameter narrowed at its address": lambda o, p: setattr(p, "data", p.data[:3]),
    "parameter and gradient resized": _resize_both,
    "gradient narrowed at its address": lambda o, p: setattr(p.grad, "data", p.grad.data[:3]),
    "state shrunk at its address": lambda o, p: o.state[p]["exp_avg"].resize_(3),
    "state is no tensor": lambda o, p: o.state[p].update(exp_avg="lost"),
    "one tensor for two states": lambda o, p: o.state[p].update(exp_avg=o.state[p]["exp_avg_sq"]),
    "expanded state": lambda o, p: o.state[p].update(exp_avg=p.new_zeros(1).expand(6, 6)),
}


@pytest.mark.parametrize("change", HARMFUL)
def test_changes_that_cannot_work_name_the_parameter(change, device):
    param, optimizer, _ = stepped(device, steps=1)
    HARMFUL[change](optimizer, param)
    before = bits(param), optimizer.state[param]["step"].item()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"AdamW: .*'layer\.weight'"):
            optimizer.step()
    assert (bits(param), optimizer.state[param]["step"].item()) == before


@pytest.mark.parametrize("size", [0, 16])
@pytest.mark.parametrize("which", ["param", "grad", "state"])
def test_a_storage_that_was_freed_or_shrunk_is_refused(which, size, device):
    param, optimizer, _ = stepped(device, steps=1)
    tensors = {"param": param, "grad": param.grad, "state": optimizer.state[param]["exp_avg"]}
    tensors[which].untyped_storage().resize_(size)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'layer\.weight': its storage has"):
            optimizer.step()
    assert optimizer.state[param]["step"] == 1


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_refused():
    param = parameter(3)
    with pytest.raises(ValueError, match="listed twice"):
        fusestep.SGD([param, param])
    optimizer = fusestep.SGD([param])
    optimizer.param_groups[0]["params"].append(param)
    param.grad = torch.ones(3)
    with pytest.raises(ValueError, match="shares memory"):
        optimizer.step()


def test_overlapping_parameters_are_refused_and_interleaved_ones_are_not(device):
    memory = torch.randn(8, 8, device=device)
    follow(fusestep.AdamW([x.detach().requires_grad_() for x in memory.split(4, 1)], lr=0.1))
    params = [x.detach().requires_grad_() for x in (memory[:5], memory[4:])]
    optimizer = fusestep.AdamW(params)
    for param in params:
        param.grad = torch.ones_like(param)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="parameter 1 shares memory with parameter 0"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_gradient_may_be_its_own_parameter_but_not_another(device):
    first, second = parameter(40, device=device), parameter(40, device=device)
    optimizer = fusestep.SGD([first, second], lr=0.5)
    follow(optimizer, steps=2, gradient=torch.Tensor.detach)
    second.grad = first.detach()
    with pytest.raises(ValueError, match="gradient of parameter 1 shares memory with parameter 0"):
        optimizer.step()


def test_autograd_sees_the_write(device):
    param = parameter(4, device=device)
    loss = (param * param).sum()
    param.grad = torch.ones_like(param)
    fusestep.AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_neither_changed_nor_kept(device):
    param = parameter(40, device=device)
    param.grad = torch.randn_like(param)
    before = bits(param.grad), param.grad._version
    optimizer = fusestep.SGD([param], weight_decay=0.1, max_grad_norm=0.1, maximize=True)
    optimizer.step()
    assert (bits(param.grad), param.grad._version) == before
    gradient = weakref.ref(param.grad)
    optimizer.zero_grad()
    gc.collect()
    assert gradient() is None


def test_a_tensor_subclass_takes_the_eager_back_end_with_one_warning():
    class Logged(torch.Tensor):
        pass

    optimizer = fusestep.AdamW([torch.randn(5).as_subclass(Logged).requires_grad_(), parameter(5)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        follow(optimizer)
    assert ["Logged" in str(warning.message) for warning in caught] == [True]
    assert "back end: eager" in optimizer.explain(code=False)
    assert "back end: cpu" in optimizer.explain(code=False)


def test_a_plain_subclass_of_parameter_is_compiled():
    class Tagged(nn.Parameter):
        pass

    assert "back end: cpu" in fusestep.AdamW([Tagged(torch.ones(3))]).explain(code=False)


@pytest.mark.slow
def test_a_tensor_past_two_to_the_31(fast_device):
    size = 2**31 + 5
    param = torch.zeros(size, dtype=torch.bfloat16, device=fast_device, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = fusestep.SGD([param], lr=1, max_grad_norm=1e9)
    optimizer.step()
    assert param[[0, 2**31 - 1, 2**31, size - 1]].tolist() == [-1] * 4
    assert optimizer.grad_norm.square().round() == size


@pytest.mark.parametrize("which", ["grad", "state"])
def test_a_storage_that_shrinks_at_the_same_address_is_refused(which):
    memory, param = torch.zeros(36), parameter(6, 6)
    optimizer = fusestep.Momentum([param])
    param.grad = memory.view(6, 6) if which == "grad" else torch.ones(6, 6)
    optimizer.state[param]["velocity"] = memory.view(6, 6) if which == "state" else torch.ones(6, 6)
    optimizer.step()
    for size in (0, 140):  # an allocator usually hands the freed block straight back
        memory.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="its storage has 140 bytes"):
        optimizer.step()


@pytest.mark.parametrize("offload", [dict.clear, lambda entry: entry.update(exp_avg=None)])
def test_state_that_the_user_takes_away_is_freed(offload, device):
    param, optimizer, _ = stepped(device)
    state = weakref.ref(optimizer.state[param]["exp_avg"])
    offload(optimizer.state[param])
    assert state() is None


def test_inference_mode_leaves_nothing_behind(device):
    param = parameter(5, device=device)
    with torch.inference_mode():
        optimizer = fusestep.AdamW([param], skip_nonfinite=True, max_grad_norm=1)
        oracle = follow(optimizer, steps=1)
    oracle.params, oracle.states = copy_of(oracle.params), {param: copy_of(oracle.states[param])}
    oracle.step()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    oracle.check()


def copy_of(tensors):
    return {key: tensor.clone() for key, tensor in tensors.items()}


def test_an_optimizer_whose_groups_were_all_removed_does_nothing():
    param, optimizer, _ = stepped("cpu")
    before = bits(param)
    optimizer.param_groups.clear()
    optimizer.step()
    assert bits(param) == before


class OnMps(torch.Tensor):
    """As on Apple's GPU, where `data_ptr()` is the address of a small handle, plus the offset."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    device = torch.device("mps")

    def data_ptr(self):
        return 4096 + self.storage_offset() * self.itemsize


def test_tensors_on_mps_are_stepped_by_the_cpus_kernels_and_overlap_only_in_one_storage():
    def stepped(memory):
        params = [x.as_subclass(OnMps) for x in memory]
        for param in params:
            param.grad = torch.ones(50).as_subclass(OnMps)
        optimizer = fusestep.SGD(params, lr=1, max_grad_norm=100)
        with (
            warnings.catch_warnings(action="error"),
            mock.patch.object(inspection, "compiled_loops", return_value=None),
        ):
            optimizer.step()
        return optimizer.explain(code=False)

    memory, shared = [torch.zeros(50) for _ in range(3)], torch.zeros(100)
    assert "back end: cpu" in stepped([*memory, shared[:50], shared[50:]])
    assert torch.cat([*memory, shared]).tolist() == [-1] * 250
    with pytest.raises(ValueError, match="shares memory"):
        stepped([shared[:50], shared[49:99]])


def test_an_empty_tensor_that_needs_a_copy(device):
    param = torch.zeros(3, 0, dtype=torch.complex64, device=device, requires_grad=True)
    param.grad = torch.zeros_like(param).conj()
    optimizer = fusestep.AdamW([param])
    optimizer.step()
    assert optimizer.state[param]["step"] == 1

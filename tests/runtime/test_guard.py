"""The check that a tensor is still what a kernel was told, compiled and in Python."""

import contextlib

import numpy as np
import pytest
import torch
from oracle import follow, parameter

import fusestep
from fusestep.backends.cpu import inspection
from fusestep.parameters.memory import Form
from fusestep.runtime.guard import Expectations


def freed(tensor):
    tensor.untyped_storage().resize_(8)
    return tensor


def guard_of(tensors):
    addresses = np.zeros(len(tensors), np.int64)
    rows = np.arange(len(tensors))
    expected = Expectations([(Form.of(x),) for x in tensors], rows)
    return expected.guard(rows, addresses), addresses


DIFFERENT = {
    "none": None,
    "shape": torch.ones(3, 2),
    "rank": torch.ones(2, 3, 1, 1, 1, 1, 1),
    "strides": torch.ones(3, 2).t(),
    "dtype": torch.ones(2, 3, dtype=torch.int32),
    "device": torch.ones(2, 3, device="meta"),
    "layout": torch.ones(2, 3).to_sparse(),
    "no memory": torch.ones(2, 3, requires_grad=True).sgn().grad_fn(torch.ones(2, 3)),
    "freed": freed(torch.ones(2, 3)),
    "type": torch.ones(2, 3).as_subclass(type("Other", (torch.Tensor,), {})),
}


@pytest.fixture(params=["compiled", "python"], autouse=True)
def _either_way(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(inspection, "compiled_loops", lambda: None)
    else:
        assert inspection.compiled_loops() is not None


@pytest.mark.parametrize("difference", DIFFERENT)
def test_every_difference_is_seen(difference):
    first = torch.ones(5)
    guard, _ = guard_of([first, torch.ones(2, 3)])
    assert guard([first, DIFFERENT[difference]]) is False
    assert guard([first, torch.zeros(2, 3)]) is True


def test_addresses():
    memory = torch.ones(200, dtype=torch.float64)
    tensors = [memory[3:5], memory[8:136].view([2] * 7), memory[0], memory[0]]
    guard, addresses = guard_of(tensors)
    assert guard(tensors)
    assert addresses.tolist() == [memory.data_ptr() + 8 * start for start in (3, 8, 0, 0)]


@pytest.mark.parametrize(
    ("dtype", "lazily"), [(torch.float32, torch.Tensor._neg_view), (torch.cfloat, torch.conj)]
)
def test_a_gradient_that_becomes_a_lazy_view(dtype, lazily):
    views = iter([torch.clone, lazily, torch.clone])
    optimizer = fusestep.SGD([parameter(5, dtype=dtype)], lr=1)
    follow(optimizer, gradient=lambda param: next(views)(torch.randn_like(param)))


def test_the_plan_outlives_new_gradients_and_rates():
    optimizer = fusestep.GlobalYellowFin([parameter(5)])
    follow(optimizer, steps=1)
    plan, optimizer.param_groups[0]["lr"] = optimizer._engine.plan, 0.5
    optimizer.param_groups[0]["params"][0].grad = torch.randn(5)
    optimizer.step()
    assert optimizer._engine.plan is plan


def test_versions_rise_by_one_and_an_inference_tensor_has_none():
    with torch.inference_mode():
        without = torch.ones(2)
    tensors = [torch.ones(3), parameter(2), torch.ones(4)[1:]]
    before = [x._version for x in tensors]
    inspection.version_incrementer(4)([*tensors, without])
    assert [x._version - 1 for x in tensors] == before


def test_versions_of_subclasses_and_of_a_long_list():
    other = type("Other", (torch.Tensor,), {})
    tensors = [torch.ones(1).as_subclass(other if i % 3 else torch.Tensor) for i in range(40)]
    for count in (0, 1, 11, 12, 13, 16, 17, 40):
        before = [x._version for x in tensors]
        inspection.version_incrementer(100 * count)(tensors[:count])
        assert [x._version for x in tensors] == [x + (i < count) for i, x in enumerate(before)]


def test_what_has_no_version_counter_cannot_crash():
    with torch.inference_mode():
        refilled = torch.ones(2)
    refilled.data = torch.ones(2)  # as `Module.to` does, which leaves it without a counter
    counted = torch.ones(2)
    for others in ([refilled], [None], [1.5, "text", object()]):
        before = counted._version
        with contextlib.suppress(RuntimeError):  # PyTorch's own function refuses them
            inspection.version_incrementer(4)([counted, *others])
        assert counted._version == before + 1


@pytest.mark.parametrize("place", [0, 3, 12, 15, 16, 39])
def test_a_difference_at_any_place_of_a_long_list(place):
    tensors = [torch.ones(i + 1) for i in range(40)]
    guard, addresses = guard_of(tensors)
    assert guard(tensors)
    assert addresses.tolist() == [x.data_ptr() for x in tensors]
    for other in (None, 0.5, torch.ones(place + 2)):
        assert not guard([*tensors[:place], other, *tensors[place + 1 :]])
    assert not guard(tensors[:-1])


def test_a_view_that_ends_past_its_storage_and_an_empty_tensor():
    tensors = [torch.ones(8)[4:], torch.ones(0, 3)]
    guard, _ = guard_of(tensors)
    assert guard(tensors)
    tensors[0].untyped_storage().resize_(31)
    assert not guard(tensors)

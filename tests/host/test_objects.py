"""Looking for the words of a tensor's objects finds the right ones or none, and never crashes."""

import pytest
import torch

from fusestep.host import native, objects

look = objects.object_layout.__wrapped__


def test_the_words_hold_for_a_tensor_of_another_kind():
    layout, tensor = objects.object_layout(), torch.nn.Parameter(torch.ones(4, 3)[1:].t())
    assert objects.peek(id(None) + 8 * layout.type) == id(type(None))
    assert objects.peek(layout.handle_of(tensor)) == tensor._cdata
    assert objects.peek(tensor._cdata + 8 * layout.storage) == tensor.untyped_storage()._cdata
    assert objects.peek(tensor._cdata + 8 * layout.counter) > 0
    assert objects.peek(tensor._cdata + 8 * layout.keys) & layout.lazy_keys == 0
    assert native.version_bump()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_mode_changes_nothing(mode):
    with mode():
        assert look() == objects.object_layout()


@pytest.mark.parametrize("address", [0, 8, 77 << 4, 1 << 62, (1 << 64) - 8, 1 << 64])
def test_where_there_is_no_memory_there_is_no_word(address):
    assert objects.peek(address) is None


@pytest.mark.parametrize("shift", [-16, 8])
def test_a_pytorch_whose_objects_are_otherwise(shift, monkeypatch):
    real = torch.Tensor._cdata.__get__
    monkeypatch.setattr(torch.Tensor, "_cdata", property(lambda x: real(x) + shift), raising=False)
    assert look() is None


def test_a_pytorch_that_counts_versions_elsewhere(monkeypatch):
    """Every word is then tried as the counter's address."""
    monkeypatch.setattr(torch.Tensor, "_version", property(lambda x: 0x1234567), raising=False)
    assert look() is None


def test_a_pytorch_whose_handles_are_no_pointers(monkeypatch):
    monkeypatch.setattr(objects, "_capsule_pointer", lambda *_: 3)
    assert look() is None


def test_a_pytorch_without_a_private_name(monkeypatch):
    monkeypatch.delattr(torch._C, "_dispatch_keys")
    assert look() is None

"""What each of PyTorch's functions is to a record: work to write down, a question, or a use."""

from __future__ import annotations

import functools
from enum import IntEnum, auto
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.fusing.compositions import COMPOSITIONS, Composition
from fusestep.fusing.foreach import writer_of_each
from fusestep.fusing.operations import NAMES
from fusestep.fusing.reductions import READERS
from fusestep.fusing.writers import REFLECTED, Writer, writer_for


class Use(IntEnum):
    """What a call needs of the tensors that it is given, when it runs as it always did."""

    NOTHING = auto()  # but their shapes and dtypes
    LAYOUT = auto()  # where they lie, and not what they hold
    READS = auto()
    WRITES = auto()  # or may
    EVERYTHING = auto()  # it may reach other tensors too


class Meaning(NamedTuple):
    name: str
    use: Use
    writer: Writer | None = None
    each: Writer | None = None  # for each tensor of a `_foreach_` call
    composition: Composition | None = None
    is_question: bool = False  # it runs no operation at all
    shares_memory: bool = False  # it hands its tensor's to other code


_QUESTIONS = """
    shape size dim ndim ndimension numel nelement dtype device layout is_sparse is_sparse_csr
    is_cuda is_cpu is_meta is_nested is_quantized is_complex is_floating_point element_size itemsize
    nbytes requires_grad grad grad= grad_fn is_leaf get_device __len__ __hash__ result_type
    promote_types can_cast _set_grad_enabled stride is_contiguous
"""
_MAKING = """
    new_zeros new_ones new_empty empty_like rand_like randn_like zeros_like ones_like
"""
_OF_THE_LAYOUT = """
    t T mT transpose permute movedim expand expand_as narrow split chunk unbind
    view view_as squeeze unsqueeze data detach
"""
_READING = """
    item tolist __bool__ __float__ __int__ __index__ __repr__ __format__ __getitem__ __matmul__
    matmul mm bmm mv addmm baddbmm outer einsum tensordot stack cat to type_as float double half
    bfloat16 bool reshape reshape_as flatten contiguous clone cpu equal allclose topk sort argsort
    median quantile index_select gather std_mean var_mean aminmax softmax as_tensor asarray
"""
_SHARING_MEMORY = """
    numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr const_data_ptr untyped_storage
    storage
"""
_USES = {
    **dict.fromkeys([*_READING.split(), *NAMES, *REFLECTED, *READERS, *COMPOSITIONS], Use.READS),
    **dict.fromkeys(_OF_THE_LAYOUT.split(), Use.LAYOUT),
    **dict.fromkeys((_QUESTIONS + _MAKING).split(), Use.NOTHING),
}
_OPERATORS = {
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__iand__": "bitwise_and_",
    "__ior__": "bitwise_or_",
    "__invert__": "bitwise_not",
    "__eq__": "eq",
    "__ne__": "ne",
    "__pow__": "pow",
    "__ipow__": "pow_",
    "__idiv__": "div_",
    "__rsub__": "rsub",
    "__rdiv__": "rdiv",
    "__rpow__": "rpow",
}
_HOMES = (torch, Tensor, torch.linalg, torch.nn.functional, torch.functional)


@functools.lru_cache(4096)
def meaning_of(function: Any) -> Meaning:
    if (name := _name_of(function)) is None:
        name = getattr(function, "__name__", "")
        is_mark = "_record_function" in name  # the profiler's, around each step
        return Meaning(name, Use.NOTHING if is_mark else Use.EVERYTHING)
    writer = writer_for(name, function)
    # A function that is written in Python may do anything, as backward() does.
    usual = Use.EVERYTHING if isinstance(function, FunctionType) and not writer else Use.WRITES
    use = Use.READS if name.startswith("linalg_") else usual
    return Meaning(
        name,
        _USES.get(name.removeprefix("_foreach_"), use),
        writer,
        writer_of_each(name),
        COMPOSITIONS.get(name),
        name in _QUESTIONS.split(),
        name in _SHARING_MEMORY.split(),
    )


def _name_of(function: Any) -> str | None:
    """None unless it is PyTorch's own. That of a property's setter ends in "="."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        owner = getattr(function.__self__, "fget", function.__self__)
        return getattr(owner, "__name__", "") + "=" * (name == "__set__")
    if name == "_set_grad_enabled":
        return name
    for known in (name, name.removeprefix("linalg_"), *_OPERATORS):
        if any(getattr(home, known, None) is function for home in _HOMES):
            return _OPERATORS.get(known, name)
    return None

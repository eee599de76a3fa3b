"""What each of PyTorch's functions is to a record: work to write down, a question, or a use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from enum import Enum, auto
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.fusing.calls import PLAIN, Calls
from fusestep.fusing.operations import NAMES
from fusestep.fusing.reductions import READERS
from fusestep.parameters.shards import is_sharded, local

Arguments = tuple[Any, ...]
Keywords = Mapping[str, Any]
Writer = Callable[[Calls, Arguments, Keywords], Any]  # None for a call that it cannot write down


class Use(Enum):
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


_QUESTIONS = """
    shape size dim ndim ndimension numel nelement dtype device layout is_sparse is_sparse_csr
    is_cuda is_cpu is_meta is_nested is_quantized is_complex is_floating_point element_size itemsize
    nbytes requires_grad grad grad_fn is_leaf get_device __len__ __hash__ new_zeros new_ones
    new_empty result_type promote_types can_cast _set_grad_enabled stride is_contiguous
    empty_like rand_like randn_like zeros_like ones_like
"""
_SAME_ELEMENTS = "view view_as reshape reshape_as flatten ravel data detach contiguous"
_OF_THE_LAYOUT = """
    t T mT transpose permute movedim expand expand_as narrow split chunk unbind
    view view_as squeeze unsqueeze data detach
"""
_READING = """
    item tolist __bool__ __float__ __int__ __index__ __repr__ __format__ __getitem__ __matmul__
    matmul mm bmm mv addmm baddbmm dot vdot outer einsum tensordot stack cat to type_as float double
    half bfloat16 bool reshape reshape_as flatten contiguous clone cpu equal allclose topk sort
    argsort median quantile index_select gather std_mean var_mean aminmax cosine_similarity
    _foreach_norm
"""
_USES = {
    **dict.fromkeys([*_READING.split(), *NAMES, *READERS], Use.READS),
    **dict.fromkeys(_OF_THE_LAYOUT.split(), Use.LAYOUT),
    **dict.fromkeys(_QUESTIONS.split(), Use.NOTHING),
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
_REFLECTED = {"rsub": "sub", "rdiv": "div", "rpow": "pow"}
_DTYPE_METHODS = ("to", "type_as", "float", "double", "half", "bfloat16", "bool")
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}
_HOMES = (torch, Tensor, torch.linalg, torch.nn.functional, torch.functional)


@functools.lru_cache(4096)
def meaning_of(function: Any) -> Meaning:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):  # of a property
        own = getattr(function.__self__, "__name__", "")
        if name == "__set__":
            return Meaning(f"{own} =", Use.WRITES)
        return Meaning(own, _USES.get(own, Use.WRITES), _writer_for(own, function))
    if "_record_function" in name:  # the profiler's, which marks each step
        return Meaning(name, Use.NOTHING)
    names = [name, name.removeprefix("linalg_"), *_OPERATORS]
    known = next((x for x in names for y in _HOMES if getattr(y, x, None) is function), None)
    name = _OPERATORS.get(known or "", name)
    if known is None and name != "_set_grad_enabled":
        return Meaning(name, Use.EVERYTHING)
    writer = _writer_for(name, function)
    # A function that is written in Python may do anything, as backward() does.
    is_opaque = isinstance(function, FunctionType) and not writer
    is_reading = name in _REFLECTED or name.startswith("linalg_") or name[9:] in NAMES
    usual = Use.READS if is_reading else Use.EVERYTHING if is_opaque else Use.WRITES
    return Meaning(name, _USES.get(name, usual), writer)


def _writer_for(name: str, function: Any) -> Writer | None:
    bare = name.removesuffix("_")
    if name in _SAME_ELEMENTS.split():
        return functools.partial(_same_elements, function)
    if name in _DTYPE_METHODS:
        return functools.partial(_converted, function)
    if name in _FILLS:
        return functools.partial(_filled, _FILLS[name])
    if name in READERS:
        return functools.partial(_reduced, name)
    if name in ("dot", "vdot"):
        return _dot
    if name in ("copy_", "fill_", "zero_"):
        return functools.partial(_assigned, name)
    if name in ("conj", "resolve_conj", "real"):
        return _itself_if_real
    if name == "__setitem__":
        return _masked
    if name in ("matmul", "mm", "outer"):
        return functools.partial(_outer_product, name)
    if name == "clone":
        return _clone
    if name == "where" and function is Tensor.where:
        return lambda calls, x, keywords: _element_wise(
            "where", False, calls, (*x[1:2], x[0], *x[2:]), keywords
        )
    if bare in NAMES or name in _REFLECTED:
        return functools.partial(_element_wise, bare, name != bare)
    return None


def _element_wise(
    name: str, is_in_place: bool, calls: Calls, args: Arguments, keywords: Keywords
) -> Any:
    if not args:
        return None
    target = args[0] if is_in_place else keywords.get("out")
    if keywords:
        keywords = {key: x for key, x in keywords.items() if key != "out" and x is not None}
    if name in _REFLECTED:
        if len(args) != 2 or keywords:
            return None
        name, args = _REFLECTED[name], args[::-1]
    elif len(args) > 2 and type(args[1]) in (int, float) and not keywords and name in _FACTORS:
        keywords, args = {_FACTORS[name]: args[1]}, (args[0], *args[2:])  # as old code writes it
    if target is not None and not is_in_place:  # which would be resized to fit the arguments
        shapes = [x.shape for x in args if isinstance(x, Tensor)]
        if not isinstance(target, Tensor) or (
            target.shape not in shapes and not _fills(shapes, target)
        ):
            return None
    return calls.apply(name, (*args, *keywords.values()), tuple(keywords), target)


_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def _fills(shapes: list[torch.Size], target: Tensor) -> bool:
    return len(shapes) == 2 and {*shapes} == {(*target.shape[:1], 1), (1, *target.shape[1:])}


def _assigned(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    target, *source = (*args, 0) if name == "zero_" else args
    if len(source) != 1 or keywords.keys() - {"non_blocking"} or not isinstance(target, Tensor):
        return None
    is_number = type(source[0]) in (int, float)
    if not (
        is_number or (isinstance(source[0], Tensor) and (name == "copy_" or not source[0].dim()))
    ):
        return None
    return calls.apply("convert", source, target=target, dtype=target.dtype)


def _clone(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    is_usual = len(args) == 1 and all(x is torch.preserve_format for x in keywords.values())
    return calls.apply("convert", args, dtype=args[0].dtype) if is_usual else None


def _itself_if_real(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    return args[0] if args and type(args[0]) in PLAIN and not args[0].is_complex() else None


def _masked(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """`x[mask] = number`. Python drops the result."""
    target, mask, number = args
    is_mask = isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, target.shape)
    is_fill = is_mask and type(number) in (int, float)
    return calls.apply("masked_fill", args, target=target) if is_fill else None


def _outer_product(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if keywords or len(args) != 2 or not PLAIN.issuperset(map(type, args)):
        return None
    a, b = args
    if name == "outer" and a.dim() == b.dim() == 1 and not any(map(calls.record.is_stand_in, args)):
        a, b = a[:, None], b[None]
    elif name == "outer":
        return None
    is_outer = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0] == 1 and a.dtype == b.dtype
    return calls.apply("mul", (a, b)) if is_outer and a.is_floating_point() else None


def _converted(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """An empty tensor shows what the arguments come to."""
    tensor = args[0]
    if not (type(tensor) in PLAIN or is_sharded(tensor)) or local(tensor).numel() < calls.least:
        return None
    if "memory_format" in keywords or any(
        type(x) not in PLAIN and isinstance(x, Tensor) for x in args[1:]
    ):
        return None
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    if (result := function(empty, *args[1:], **keywords)) is empty:
        return tensor
    return (
        calls.apply("convert", [tensor], dtype=result.dtype)
        if result.device == empty.device
        else None
    )


def _filled(number: int | None, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    like, *numbers = [*args] if number is None else [*args, number]
    if len(numbers) != 1 or not isinstance(like, Tensor):
        return None
    usual = {"memory_format": torch.preserve_format, "device": like.device, "requires_grad": False}
    if any(key != "dtype" and usual.get(key, ...) != x for key, x in keywords.items()):
        return None
    return calls.filled(like, numbers[0], keywords.get("dtype") or like.dtype)


def _same_elements(function: Any, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    """Such a view is another name for the elements, and PyTorch makes it without their memory."""
    tensor = args[0] if args else None
    if type(tensor) not in PLAIN or tensor.layout != torch.strided or keywords:  # type: ignore[union-attr]
        return None
    is_alias = function.__name__ in ("__get__", "detach")
    is_view = tensor.is_contiguous() and not isinstance(args[-1], torch.dtype)  # type: ignore[union-attr]
    return function(*args) if is_alias or is_view else None


def _reduced(name: str, calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
        return _element_wise(f"{name}imum", False, calls, args, keywords)
    try:
        asked = READERS[name](*args[1:], **keywords)
    except TypeError:
        return None
    return calls.reduce(args[0], asked) if args else None


def _dot(calls: Calls, args: Arguments, keywords: Keywords) -> Any:
    if keywords or len(args) != 2 or not PLAIN.issuperset(map(type, args)):
        return None
    a, b = args
    is_valid = a.dim() == 1 and (a.shape, a.dtype) == (b.shape, b.dtype) and a.dtype.itemsize >= 4
    if not (is_valid and any(x.is_pending for its in args for x in calls.record.meeting(its))):
        return None
    product = calls.apply("mul", args)
    return None if product is None else calls.reduce(product, READERS["sum"]())


def for_each(
    function: Any, args: Arguments, keywords: Keywords
) -> list[tuple[Any, Arguments, Keywords]] | None:
    """A `_foreach_` call as one call for each tensor."""
    name = function.__name__.removeprefix("_foreach_")
    bare, lists = (
        name.removesuffix("_"),
        [x for x in (*args, *keywords.values()) if isinstance(x, list | tuple)],
    )
    if (
        not lists
        or len({*map(len, lists)}) > 1
        or not lists[0]
        or not (args and args[0] is lists[0])
    ):
        return None
    if any(isinstance(x, Tensor) and x.dim() for x in args):
        return None
    if bare in ("addcmul", "addcdiv") and len(args) == 4:
        args, keywords = args[:3], {"value": args[-1]}
    if bare in ("maximum", "minimum", "clamp_min", "clamp_max"):
        name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    single = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name, None)
    if single is None or not meaning_of(single).writer or keywords.keys() & {"scalars", "scalar"}:
        return None

    def item(x: Any, index: int) -> Any:
        return x[index] if isinstance(x, list | tuple) else x

    return [
        (single, tuple(item(x, i) for x in args), {key: item(x, i) for key, x in keywords.items()})
        for i in range(len(lists[0]))
    ]

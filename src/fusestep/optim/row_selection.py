"""Steps that update some rows only, and parameters that gain and lose rows."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.launcher import Call, SparseEntries
from fusestep.compiler.missed_decay import ROW_SUMS, SUM
from fusestep.compiler.storage import LOW_BITS, Blocks, Coding, state_format
from fusestep.host import torch_private
from fusestep.language.graph import F32, Extent
from fusestep.parameters.allocation import Allocator
from fusestep.parameters.conversion import Converter, transcode
from fusestep.parameters.layout import Layout, layout_of
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form, check_backed, share_elements
from fusestep.parameters.shards import Sharding, is_sharded, local, local_shards
from fusestep.parameters.sparse import Rows, resolved
from fusestep.parameters.state import StateEntry, States, Transaction
from fusestep.runtime.atomic import run_atomically
from fusestep.tables import bags

Masks = Tensor | Mapping[Tensor, Tensor]


def masked(members: Members, grads: Sequence[Any], masks: Masks) -> list[Any]:
    """The gradients, each under its mask if it has one."""
    if isinstance(masks, Mapping):
        own = {id(param): mask for param, mask in masks.items()}
        if own.keys() - set(map(id, members.params)):
            raise ValueError("rows= has a key that is not one of this optimizer's parameters")
    else:
        own = dict.fromkeys(map(id, members.params), masks)
    result, written = list(map(resolved, grads)), _by_storage(members.params)
    for ordinal, param in enumerate(members.params[: members.count]):
        if grads[ordinal] is not None and id(param) in own:
            with members[ordinal].named_in_errors():
                values, mask = _checked(members[ordinal], result[ordinal], own[id(param)])
            # A run looks for overlap only among its operands, and this gradient is none.
            neighbours = written.get(values.untyped_storage().data_ptr(), ())
            values = (
                values.clone() if any(share_elements(values, x) for x in neighbours) else values
            )
            result[ordinal] = Rows.of(param, SparseEntries(mask, values))
    return result


def _by_storage(params: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    found = defaultdict(list)
    for x in local_shards(params):
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided:
            found[x.untyped_storage().data_ptr()].append(x)
    return found


def _checked(member: Member, grad: Any, mask: Any) -> tuple[Tensor, Tensor]:
    """This rank's part of the gradient and of the mask."""
    param, sharding = member.param, Sharding.of(member.param)
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool and not mask.is_sparse):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"rows= takes a dense boolean mask, got {found}")
    if not param.dim() or mask.shape != param.shape[:1] or mask.device != param.device:
        raise ValueError(
            f"rows= has a mask of shape {tuple(mask.shape)} on {mask.device}, but it has the shape "
            f"{tuple(param.shape)} on {param.device}. A dict gives each parameter its own mask"
        )
    if grad.is_sparse:
        raise ValueError(
            "its gradient is sparse, and names its rows itself. Give rows= a dict without it"
        )
    member.check_gradient(grad)
    if sharding and any(dim for _, dim in sharding.splits):
        raise ValueError(f"rows= needs whole rows on each rank, but it is placed as {sharding}")
    values, mask = local(grad).detach(), sharding.shard_of(mask) if sharding else mask
    if not (Form.of(values).is_plain and Form.of(mask).is_plain):
        raise ValueError("rows= cannot read a gradient or mask that is of a tensor subclass")
    check_backed(values, "its gradient")
    check_backed(mask, "its mask")
    return values.clone() if torch_private.is_zero_tensor(values) else values, mask


def select_rows(
    members: Members, states: States, draft: Transaction, param: Tensor, index: Any, append: Any
) -> None:
    """Builds everything first, so that an error changes nothing."""
    member = next((x for x in members if x.param is param), None)
    if member is None:
        raise ValueError("select_rows: the tensor is not one of this optimizer's parameters")
    with member.named_in_errors():
        member.check()
        if is_sharded(param) or not param.dim():
            raise ValueError("select_rows needs a tensor with rows that is not a DTensor")
        check_backed(param, "it")
        rows = _new_rows(append, param)
        select = partial(_selected, index=_checked_index(index, param), append=len(rows))
    given = rows if isinstance(append, Tensor) or not len(rows) else None
    # Without rows there is nothing to keep, and a mean over them is NaN.
    has_state = len(param) and draft.found(member)
    entry = _selected_state(member, draft, select, given) if has_state else {}
    calls: list[Call] = [
        partial(param.set_, select(param, rows)),
        partial(setattr, param, "grad", None),
    ]
    if param in states:
        calls += [partial(states[param].clear), partial(states[param].update, entry)]
    calls += [partial(bags.selections.update, [id(param)])]
    run_atomically(calls)


def _new_rows(append: Any, param: Tensor) -> Tensor:
    if isinstance(append, Tensor) and append.dim() and append.shape[1:] == param.shape[1:]:
        return append.detach().to(param)
    if isinstance(append, numbers.Integral) and int(append) >= 0:
        return param.new_zeros(()).expand(int(append), *param.shape[1:])
    found = f"shape {tuple(append.shape)}" if isinstance(append, Tensor) else f"{append!r:.80}"
    raise ValueError(f"append must be a number of rows, or a tensor of such rows, got {found}")


def _checked_index(index: Any, param: Tensor) -> Tensor:
    if isinstance(index, slice):
        index = range(len(param))[index]
    try:
        given: Tensor = torch.as_tensor(index, device=param.device)
    except (TypeError, RuntimeError):
        raise ValueError(f"the index must list rows or be a mask, got {index!r:.80}") from None
    given = given.bool() if given.dtype == torch.uint8 else given  # as in `param[index]`
    if given.dtype == torch.bool and given.shape == param.shape[:1]:
        return given.nonzero()[:, 0]
    is_whole = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    if given.dim() != 1 or (len(given) and not is_whole):
        raise ValueError(
            f"the index must be a vector of integers or a mask of its {len(param)} rows, got "
            f"{given.dtype} of shape {tuple(given.shape)}"
        )
    given = given.long()
    if len(wrong := given[(given < 0) | (given >= len(param))]):
        raise ValueError(f"the index {int(wrong[0])} is out of range for its {len(param)} rows")
    return given


def _selected(
    tensor: Tensor, start: Any, index: Tensor, append: int, allocator: Allocator | None = None
) -> Tensor:
    shape = len(index) + append, *tensor.shape[1:]
    result = allocator.empty_like(tensor, shape=shape) if allocator else tensor.new_empty(shape)
    torch.index_select(tensor.detach(), 0, index, out=result[: len(index)])
    in_halves = result.is_complex() and not isinstance(start, Tensor)
    (torch.view_as_real(result) if in_halves else result)[len(index) :] = start
    return result


def _selected_state(
    member: Member, draft: Transaction, select: partial[Tensor], rows: Tensor | None
) -> StateEntry:
    """It keeps its formats. The next step converts any that the new size does not allow."""
    layout = layout_of(member.param, member.settings, draft.found(member))
    if any(state.marker.shape for state in layout.compiled.states):
        raise ValueError(f"{member.title}: select_rows cannot follow a state that has a shape")
    draft.conform(member, layout)
    entry, converter = draft.entries[member.param], Converter(member, layout)
    for name, tensor in entry.items():
        if isinstance(tensor, Tensor):
            check_backed(tensor, f"{member.title}: state {name!r}")
    allocator = Allocator(member)
    starts: dict[str, Any] = {LOW_BITS: 0}
    for state in layout.compiled.states:
        format = state.format
        if isinstance(format, Blocks) and member.param.dim() == 1:  # its blocks span rows
            codes = [entry.pop(x.name).contiguous() for x in format.buffers]
            format = state_format(state.name, Extent.ELEMENT, F32, Coding.SIGNED)
            entry[state.name] = allocator.empty_like(codes[0], shape=layout.shape, dtype=F32)
            transcode(state.format, codes, format, [entry[state.name]])
        names = [x.name for x in format.buffers]
        starts |= zip(names, converter.start_in(format, state), strict=True)
        if state.marker.weights and rows is None:
            raise ValueError(
                f"{member.title}: state {state.name!r} has to start as a copy of the new weights, "
                "so give append= the rows themselves"
            )
        starts |= {state.name: rows} if state.marker.weights else {}
    starts[ROW_SUMS] = entry.get(SUM)  # a new row has missed nothing
    with_rows, select = _names_with_rows(layout), partial(select, allocator=allocator)
    return {x: select(its, starts[x]) if x in with_rows else its for x, its in entry.items()}


def _names_with_rows(layout: Layout) -> set[str]:
    doubled = replace(layout, shape=(2 * layout.shape[0] + 1, *layout.shape[1:]))
    return {x.name for x, spec in layout.specs.items() if spec.shape != doubled.specs[x].shape}

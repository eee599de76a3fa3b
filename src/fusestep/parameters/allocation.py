"""Where a state's memory comes from: PyTorch's allocator, or under `state_dir` a mapped file."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.compiler.settings import Settings
from fusestep.host import pages
from fusestep.parameters.members import Member, Members
from fusestep.parameters.memory import Form, dense_strides, is_in_shared_memory
from fusestep.parameters.shards import local

LARGE = 1 << 18  # bytes of one state
_PIECE = 1 << 25  # bytes, of a checkpoint's file, that are in memory at a time


class _File(NamedTuple):
    """What a storage that is mapped from one has as its attribute `state_file`."""

    directory: str
    process: int


_makers: set[int] = set()  # the processes that have made one: a fork inherits them


class Allocator:
    """For one parameter. State that `is_temporary` takes no memory until it is written."""

    def __init__(self, member: Member, is_temporary: bool = False) -> None:
        self._member, self._is_temporary = member, is_temporary
        self._directory: str | None = member.settings["state_dir"]

    def empty(self, form: Form) -> Tensor:
        if self._belongs_in_file(form):
            return _viewed(self._mapped(form.nbytes), form)
        return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=form.device)

    def empty_like(self, tensor: Tensor, **changes: Any) -> Tensor:
        """Contiguous, and with these fields of its `Form` changed."""
        form = Form.of(tensor)._replace(**changes)
        if not form.is_plain:
            return tensor.new_empty(form.shape, dtype=form.dtype, device=form.device)
        return self.empty(form._replace(strides=dense_strides(form.shape)))

    def filled(self, form: Form, value: Any = 0) -> Tensor:
        """Both halves of a complex number get the value."""
        is_number = not (isinstance(value, Tensor) and value.dim())
        is_in_file = self._belongs_in_file(form)
        if self._is_temporary and is_number and _is_large(form) and not is_in_file:
            unit = torch.empty(1, dtype=form.dtype.to_real(), device="cpu").fill_(value)
            memory = pages.repeating(bytes(unit.view(torch.uint8).tolist()), form.nbytes)
            return _viewed(memory, form)
        tensor = self.empty(form)
        if not (is_in_file and is_number and value == 0):
            (torch.view_as_real(tensor) if tensor.is_complex() else tensor)[...] = value
        return tensor

    def would_move(self, state: Any) -> bool:
        """Whether it has yet to go into a file. Memory that others may be using stays."""
        if self._directory is None or not self._belongs_in_file(form := Form.of(local(state))):
            return False
        if not form.is_plain or is_in_shared_memory(local(state)):
            return False
        is_view = local(state).untyped_storage().nbytes() != form.nbytes
        return not is_view and _file_of(state) != (self._directory, os.getpid())

    def _belongs_in_file(self, form: Form) -> bool:
        return self._directory is not None and _is_large(form)

    def _mapped(self, size: int) -> Tensor:
        assert self._directory is not None
        with _named(f"{self._member.title}: state_dir cannot take {size:,} bytes", self._directory):
            memory = pages.in_scratch_file(os.path.expanduser(self._directory), size)
        vars(memory.untyped_storage())["state_file"] = _File(self._directory, os.getpid())
        _makers.add(os.getpid())
        return memory


def check_directory(settings: Settings) -> None:
    if (directory := settings["state_dir"]) is None:
        return
    with _named(f"{settings.rule.__name__}: state_dir cannot be used", directory):
        if not directory:  # which would be taken for the current one
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        tempfile.TemporaryFile(dir=os.path.expanduser(directory)).close()


def refuse_inherited_files(members: Members, ordinals: Sequence[int], states: Any) -> None:
    """A fork copies the weights, but shares the files."""
    if not _makers or _makers == {os.getpid()}:
        return
    for ordinal in ordinals:
        files = map(_file_of, states.get(members.params[ordinal], {}).values())
        if any(file and file.process != os.getpid() for file in files):
            raise RuntimeError(
                f"{members.title(ordinal)}: its files in state_dir belong to the process that this "
                "one was forked from, whose state it would change: build an optimizer here"
            )


def fill(target: Tensor, source: Tensor) -> None:
    """`copy_`, which keeps no more than a piece of a checkpoint's mapped file in memory."""
    is_alike = source.is_contiguous() and target.is_contiguous()
    if not (is_alike and Form.of(source).is_plain and pages.is_read_from_file(source)):
        target.copy_(source)
        return
    pieces = (x.view(-1).split(_PIECE // source.itemsize) for x in (target, source))
    for to, piece in zip(*pieces, strict=True):
        to.copy_(piece)
        pages.page_out(piece)


@contextmanager
def _named(what: str, directory: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"{what}: {error.strerror}", directory) from None


def _file_of(state: Any) -> _File | None:
    shard = local(state) if isinstance(state, Tensor) else None
    if type(shard) is not Tensor or shard.layout != torch.strided or is_in_shared_memory(shard):
        return None
    return getattr(shard.untyped_storage(), "state_file", None)


def _is_large(form: Form) -> bool:
    return form.device.type == "cpu" and form.nbytes >= LARGE


def _viewed(memory: Tensor, form: Form) -> Tensor:
    tensor = torch.empty(0, dtype=form.dtype, device="cpu")
    return tensor.set_(memory.untyped_storage(), 0, form.shape, form.strides)

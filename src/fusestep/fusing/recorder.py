"""Sees every call that a step makes on tensors: records it, or runs it after the work it needs."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep.fusing import foreach
from fusestep.fusing.calls import PLAIN, Calls, sharding_of
from fusestep.fusing.compositions import composed
from fusestep.fusing.functions import Meaning, Use, meaning_of
from fusestep.fusing.record import Component, Record
from fusestep.fusing.report import Cut
from fusestep.fusing.running import Programs
from fusestep.fusing.writers import Arguments, Keywords
from fusestep.host import modes, torch_private
from fusestep.host.signals import signals_deferred
from fusestep.parameters.shards import local

RAW_MEMORY = "a tensor's raw memory"
_MOST_KEPT_BYTES = 64 << 20  # of temporaries that the step has made itself, and the record needs
_OF_TORCH = "_", "overrides", "functional", "nn/functional", "utils", "cuda"
_PLUMBING = (  # files whose lines are not those of a step
    *(str(Path(__file__).parents[1] / x) for x in ("fusing", "host", "optim")),
    *(str(Path(torch.__file__).parent / x) for x in _OF_TORCH),
    contextlib.__file__,
)


class Recorder(TorchFunctionMode):
    """For one step. Outside `recording`, and while it is paused, it lets everything through."""

    def __init__(self, programs: Programs, devices: set[torch.device], least: int) -> None:
        self.record = Record(programs, devices)
        self.calls = Calls(self.record, least)
        self.cuts: Counter[Cut] = Counter()
        self.obstacle: str | None = None  # which has stopped the recording for good
        self.seen, self.is_idle = 0, True
        self._others, self._made_bytes = _OtherOperations(self), 0
        self._modes, self._signals = ExitStack(), ExitStack()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Ctrl-C waits until the work is done, since an exception could leave the record torn."""
        with self._signals:
            self._enter()
            token, self.is_idle = modes.recording.set(self.paused), False
            try:
                yield
            finally:
                self.is_idle, self._others.recorder = True, None
                modes.recording.reset(token)
                self._modes.close()
                self.record.run(list(self.record.components))

    @contextmanager
    def paused(self, cause: str = "another step") -> Iterator[None]:
        """With all work done. Code in it runs at its usual speed, and may be compiled."""
        was_idle, self.is_idle, token = self.is_idle, True, modes.recording.set(None)
        if leaves := modes.are_innermost(self, self._others):
            self._modes.close()
        try:
            self._cut(list(self.record.components), cause)
            if leaves:
                self._signals.close()
            yield
        finally:
            if self._others.recorder:  # an interrupt may put this off until the step has ended
                if leaves and not self.obstacle:
                    self._enter()
                self.is_idle = was_idle
                modes.recording.reset(token)

    def stop(self, cause: str) -> None:
        """For code that may reach tensors unseen, now or later."""
        with self.paused(cause):
            self.obstacle = "it uses {}, at {}:{}".format(cause, *_line_of_step())

    def _enter(self) -> None:
        self._signals.enter_context(signals_deferred(can_hang=True))
        for mode in (self, self._others):
            self._modes.enter_context(mode)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = kwargs or {}
        if self.is_idle or self.obstacle:
            return function(*args, **keywords)
        self.seen += 1
        meaning = meaning_of(function)
        if meaning.is_question:
            return function(*args, **keywords)
        if meaning.composition:
            with self:  # whose own calls are recorded
                result = composed(meaning.composition, self.calls.least, args, keywords)
            if result is not None:
                return result
        innermost, self.is_idle = modes.pop_dispatch_mode(None), True
        try:
            if innermost is self._others and not torch_private.is_transformed():
                return self._call(function, meaning, args, keywords)
            self._cut(list(self.record.components), meaning.name)  # under a mode of the user's
        finally:
            modes.push_dispatch_mode(innermost)
            self.is_idle = False
        return function(*args, **keywords)

    def _call(self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords) -> Any:
        if meaning.writer and (result := meaning.writer(self.calls, args, keywords)) is not None:
            return result
        if meaning.each and foreach.can_split(args, keywords):
            return self._call_each(function, meaning, args, keywords)
        return self._run(function, meaning, args, keywords)

    def _call_each(
        self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords
    ) -> Any:
        """A `_foreach_` call. The small tensors still go together."""
        assert meaning.each

        def run(places: list[int]) -> list[Any]:
            results = self._run(function, meaning, *foreach.some(args, keywords, places))
            return list(results or [None] * len(places))

        results, small = list[Any]([None] * len(args[0])), []
        for i, tensor in enumerate(args[0]):
            if local(tensor).numel() < self.calls.least:
                small.append(i)
            elif (result := meaning.each(self.calls, *foreach.one(args, keywords, i))) is None:
                results[i] = run([i])[0]
            else:
                results[i] = result
        for i, result in zip(small, run(small) if small else (), strict=True):
            results[i] = result
        return args[0] if meaning.name.endswith("_") else tuple(results)

    def _run(self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords) -> Any:
        """As it always did."""
        use, least = meaning.use, self.calls.least
        tensors = _tensors_in((*args, *keywords.values()))
        if keywords.get("out") is not None or keywords.get("inplace"):
            use = max(use, Use.WRITES)
        if args and _shared_bytes(args[0], meaning) >= least:
            self.stop(RAW_MEMORY)
        elif use > Use.NOTHING:
            is_large = use > Use.LAYOUT and any(x.numel() >= least for x in tensors)
            self._cut(self._needed(tensors, use), meaning.name, is_large)
        result = function(*args, **keywords)
        if use is not Use.LAYOUT and not (args and result is args[0]):
            self._count_as_made(result)
        return result

    def _count_as_made(self, result: Any) -> None:
        self._made_bytes += sum(4 * x.numel() for x in _tensors_in([result]))
        if self._made_bytes > _MOST_KEPT_BYTES:
            self._made_bytes = 0
            self.record.run_what_holds_memory()

    def _needed(self, tensors: list[Tensor], use: Use) -> list[Component]:
        """The components that must run before these are so used."""
        needed, everything = list[Any](), self.record.components
        if use is Use.EVERYTHING or not everything:
            return list(everything)
        for x in tensors:
            shard = local(x) if type(x) not in PLAIN and sharding_of(x) else x
            if type(shard) not in PLAIN or shard.layout != torch.strided or shard.is_nested:
                return list(everything)
            for cell in self.record.meeting(shard):
                if use >= Use.WRITES or cell.held is None or (use is Use.READS and cell.is_pending):
                    needed.append(cell.component)
        return needed

    def _cut(self, components: list[Component], cause: str, is_large: bool = False) -> None:
        needs_work = any(cell.is_pending for component in components for cell in component.cells)
        if needs_work or is_large:
            self.cuts[Cut(cause, *_line_of_step(), needs_work)] += 1
        if components:
            self.record.run(components)


def _line_of_step() -> tuple[str, int]:
    frames = traceback.walk_stack(inspect.currentframe())
    lines = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((x for x in lines if not x[0].startswith(_PLUMBING)), ("", 0))


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += _tensors_in(x)
    return found


def _shared_bytes(x: Any, meaning: Meaning) -> int:
    """Those of its first argument that a call may leave with both PyTorch and other code."""
    if meaning.shares_memory and x.layout == torch.strided:
        return int(max(x.numel(), x.untyped_storage().nbytes()))
    return x.nbytes if type(x) is np.ndarray else 0


class _OtherOperations(torch_private.DispatchMode):
    """Those that native code makes, such as TorchScript's, are no calls of Python functions."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder: Recorder | None = recorder

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.recorder is None or self.recorder.is_idle or function.namespace == "profiler":
            return function(*args, **kwargs or {})
        with self.recorder.paused(function.__name__):
            return function(*args, **kwargs or {})

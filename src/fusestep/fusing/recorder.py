"""Sees every call that a step makes on tensors: records it, or runs it after the work it needs."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusestep.fusing.calls import PLAIN, Calls, sharding_of
from fusestep.fusing.functions import Arguments, Keywords, Meaning, Use, for_each, meaning_of
from fusestep.fusing.record import Component, Record
from fusestep.fusing.running import Programs
from fusestep.host import modes, torch_private
from fusestep.parameters.shards import local

_MOST_KEPT_BYTES = 64 << 20  # of temporaries that the step has made itself, and the record needs
_PLUMBING = (  # files whose lines are not those of a step
    str(Path(__file__).parents[1]),
    contextlib.__file__,
    *(str(Path(torch.__file__).parent / x) for x in ("_", "overrides", "functional", "utils")),
)


class Recorder(TorchFunctionMode):
    """For one step. Outside `recording`, and while it is paused, it lets everything through."""

    def __init__(self, programs: Programs, devices: set[torch.device], least: int) -> None:
        self.record = Record(programs)
        self.calls = Calls(self.record, devices, least)
        self.cuts: Counter[tuple[str, int, str]] = Counter()  # a file, a line and the call there
        self.seen, self.is_idle, self.is_stopped = 0, True, False
        self._others, self._made_bytes = _OtherOperations(self), 0
        self._modes = contextlib.ExitStack()

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = modes.recording.set(self.paused)
        try:
            self._enter()
            self.is_idle = False
            yield
        finally:
            self.is_idle = True
            self._modes.close()
            modes.recording.reset(token)
            self._others.recorder = None
            with torch.no_grad():
                self.record.run(list(self.record.components))

    @contextmanager
    def paused(self, cause: str = "another step") -> Iterator[None]:
        """With all work done. Code in it runs at its usual speed, and may be compiled."""
        was_idle, self.is_idle, token = self.is_idle, True, modes.recording.set(None)
        if leaves := modes.are_innermost(self, self._others):
            self._modes.close()
        try:
            self._cut(list(self.record.components), cause)
            yield
        finally:
            if leaves and not self.is_stopped:
                self._enter()
            self.is_idle = was_idle
            modes.recording.reset(token)

    def stop(self, cause: str) -> None:
        with self.paused(cause):
            self.is_stopped = True

    def _enter(self) -> None:
        for mode in (self, self._others):
            self._modes.enter_context(mode)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.is_idle or self.is_stopped:
            return function(*args, **kwargs or {})
        self.seen += 1
        meaning = meaning_of(function)
        if meaning.use is Use.NOTHING and len(args) == 1 and not meaning.name.endswith("_like"):
            return function(*args, **kwargs or {})
        innermost, self.is_idle = modes.pop_dispatch_mode(None), True
        try:
            if innermost is self._others:
                return self._call(function, meaning, args, kwargs or {})
            self._cut(list(self.record.components), meaning.name)  # under a mode of the user's
        finally:
            modes.push_dispatch_mode(innermost)
            self.is_idle = False
        return function(*args, **kwargs or {})

    def _call(self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords) -> Any:
        if meaning.writer and (result := meaning.writer(self.calls, args, keywords)) is not None:
            return result
        if meaning.name.startswith("_foreach_") and (each := for_each(function, args, keywords)):
            return self._call_each(function, meaning, args, keywords, each)
        return self._run(function, meaning, args, keywords)

    def _call_each(
        self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords, each: list[Any]
    ) -> Any:
        """The small tensors still go together."""

        def run(places: list[int]) -> Any:
            def some(x: Any) -> Any:
                return [x[i] for i in places] if isinstance(x, list | tuple) else x

            own = {key: some(x) for key, x in keywords.items()}
            return self._run(function, meaning, tuple(map(some, args)), own)

        results, small = list[Any]([None] * len(each)), []
        for i, (single, its, its_keywords) in enumerate(each):
            if not isinstance(its[0], Tensor) or local(its[0]).numel() < self.calls.least:
                small.append(i)
            elif (result := meaning_of(single).writer(self.calls, its, its_keywords)) is not None:  # type: ignore[misc]
                results[i] = result
            else:
                results[i] = (run([i]) or [None])[0]
        for i, result in zip(small, (run(small) or ()) if small else (), strict=False):
            results[i] = result
        return args[0] if meaning.name.endswith("_") else tuple(results)

    def _run(self, function: Any, meaning: Meaning, args: Arguments, keywords: Keywords) -> Any:
        """As it always did."""
        use, record = meaning.use, self.record
        if use is not Use.EVERYTHING and (keywords.get("out") is not None or "inplace" in keywords):
            use = Use.WRITES
        if record.components and use is not Use.NOTHING:
            needed = self._needed((*args, *keywords.values()), use)
            if needed := list(record.components) if needed is None else needed:
                self._cut(needed, meaning.name)
        result = function(*args, **keywords)
        if (type(result) is Tensor and use is not Use.LAYOUT) or meaning.name.endswith("_like"):
            self._made_bytes += 4 * result.numel()
            if self._made_bytes > _MOST_KEPT_BYTES:
                self._made_bytes = 0
                record.run_what_holds_memory()
        return result

    def _needed(self, values: Iterable[Any], use: Use) -> list[Any] | None:
        """The components that must run before these are so used. None for all."""
        needed: list[Any] = []
        for x in values:
            if isinstance(x, list | tuple):
                if (inner := self._needed(x, use)) is None:
                    return None
                needed += inner
            elif isinstance(x, Tensor):
                shard = local(x) if type(x) not in PLAIN and sharding_of(x) else x
                if type(shard) not in PLAIN or shard.layout != torch.strided or shard.is_nested:
                    return None
                for cell in self.record.meeting(shard):
                    is_read = cell.is_pending and (use is Use.READS or cell.held is None)
                    needed += [cell.component] if is_read or use is Use.WRITES else []
        return None if use is Use.EVERYTHING else needed

    def _cut(self, components: list[Component], cause: str) -> None:
        if any(cell.is_pending for component in components for cell in component.cells):
            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            frame = next(x for x in frames if not x.f_code.co_filename.startswith(_PLUMBING))
            self.cuts[frame.f_code.co_filename, frame.f_lineno, cause] += 1
        self.record.run(components)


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

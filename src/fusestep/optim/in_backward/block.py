"""Takes a step inside backward: each gradient is applied and freed as soon as it is complete."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.choice import backend, requested
from fusestep.backends.launcher import Call
from fusestep.host import torch_private
from fusestep.optim.engine import Engine
from fusestep.optim.in_backward.preflight import Preflight
from fusestep.optim.in_backward.scalers import refusing_loss_scales
from fusestep.optim.in_backward.stand_ins import mark_updated, refuse_second, unmark
from fusestep.optim.peers import Waiting
from fusestep.parameters.members import Members
from fusestep.parameters.shards import local
from fusestep.parameters.sparse import Deferred, resolved
from fusestep.parameters.state import States
from fusestep.runtime.runner import Runner


class StepInBackward:
    """A piece is stepped when all its gradients have come. What is left goes at the end."""

    def __init__(
        self, engine: Engine, members: Members, states: States, preflight: Preflight
    ) -> None:
        self._engine, self.members = engine, members
        self._states, self._preflight = states, preflight
        self._backend = requested.get()  # hooks may run on another thread
        self._taken: set[int] = set()
        self._waiting: dict[int, Tensor] = {}  # taken, and not yet applied
        self._lacking = {piece[0]: len(piece) for piece in preflight.pieces.values()}
        self._updated: list[int] = []
        self._runners: list[Runner] = []
        self._streams: set[torch.cuda.Stream] = set()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(refusing_loss_scales())
            stack.callback(self._put_back)
            for ordinal in self._preflight.stand_ins:
                hook = partial(torch_private.call_untraced, self._arrive, ordinal)
                param = self.members.params[ordinal]
                stack.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield
            self._finish()

    def progress(self) -> str:
        if not self._updated:
            return "The step inside backward had changed nothing."
        return (
            f"The step inside backward had already updated {self.members.describe(self._updated)}"
        )

    def _arrive(self, ordinal: int, param: Tensor) -> None:
        grad, preflight = param.grad, self._preflight
        if grad is None or grad is preflight.stand_ins[ordinal] or isinstance(grad, Deferred):
            return
        with self._engine.lock:
            if ordinal in self._taken:
                refuse_second(self.members.title(ordinal))
            self._taken.add(ordinal)
            self._waiting[ordinal], param.grad = grad, preflight.stand_ins[ordinal]
            if grad.is_cuda:
                self._streams.add(torch.cuda.current_stream(grad.device))
            # Through an alias, backward may still read the weight.
            if ordinal not in preflight.pieces or preflight.has_aliases(ordinal, param):
                return
            self._lacking[(piece := preflight.pieces[ordinal])[0]] -= 1
            if not self._lacking[piece[0]]:
                self._run(partial(self._calls, {i: self._waiting[i] for i in piece}), Waiting.MESH)
                for i in piece:
                    del self._waiting[i]
                    if i not in preflight.in_fsdp2:  # which computes with copies
                        mark_updated(self.members.params[i], partial(self.members.title, i))

    def _put_back(self) -> None:
        unmark(self.members.params)
        for ordinal in self._taken:
            if (param := self.members.params[ordinal]).grad is self._preflight.stand_ins[ordinal]:
                param.grad = self._waiting.get(ordinal)
        self._waiting, self._taken = {}, set()

    def _finish(self) -> None:
        engine, members = self._engine, self.members
        unmark(self.members.params)
        self._run(self._last_calls)
        for param in members.params:
            param.grad = None
        limits = (x["max_grad_norm"] for x in members.settings)
        has_norm = any(isinstance(limit, Tensor) or limit for limit in limits)
        for call in engine.outcome.calls(self._runners, engine.process_group if has_norm else None):
            call()

    def _last_calls(self) -> list[Call]:
        """For what still waits, what has come only before the block, and the shared state."""
        members, left = self.members, dict[int, Any](self._waiting)
        for ordinal, param in enumerate(members.params):
            if ordinal not in self._taken:
                left |= {} if param.grad is None else {ordinal: resolved(param.grad)}
            elif param.grad is not self._preflight.stand_ins[ordinal]:
                raise RuntimeError(
                    f"{members.title(ordinal)}: its gradient was dropped or replaced inside "
                    "step_in_backward(), which had already taken it. Call zero_grad() after the "
                    "block, and test a loss before its backward()"
                )
        stepped = sorted([*self._updated, *left])
        groups = {members[i].group for i in stepped} if members.placeholders else set()
        groups = groups & self._preflight.sharing_groups | set(self._engine.counting_groups)
        left |= {members.count + i: members.placeholders[i] for i in groups}
        averaging = self._engine.average_calls(members, stepped, self._states, [])
        return self._calls(dict(sorted(left.items()))) + averaging

    def _run(self, prepare: Callable[[], list[Call]], waiting: Waiting = Waiting.ALL) -> None:
        with backend(self._backend):
            self._engine.run(self.members.groups, prepare, waiting)

    def _calls(self, by_ordinal: Mapping[int, Any]) -> list[Call]:
        ordinals, grads = tuple(by_ordinal), list(by_ordinal.values())
        self._wait_for(ordinals, grads)
        calls, runner = self._engine.calls(
            "update", self.members, ordinals, grads, self._states, is_piece=True
        )
        self._runners += [runner] if runner else []
        return [*calls, partial(self._updated.extend, ordinals)]

    def _wait_for(self, ordinals: Sequence[int], grads: Sequence[Any]) -> None:
        """FSDP2 reduces on a stream of its own, so a piece may hold gradients from several."""
        for fsdp_param in filter(None, map(self._preflight.in_fsdp2.get, ordinals)):
            torch_private.wait_for_offload(fsdp_param)
        for stream in self._streams:
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)
                for grad in map(local, grads):
                    if grad.device == stream.device and not grad.is_sparse:
                        grad.record_stream(current)

"""Takes a step inside backward: each gradient is applied and freed as soon as it is complete."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep.backends.choice import backend, requested
from fusestep.host import torch_private
from fusestep.parameters.members import Members, is_trained
from fusestep.parameters.shards import local
from fusestep.parameters.sparse import Deferred
from fusestep.parameters.state import States
from fusestep.runtime.engine import Engine, Scaling
from fusestep.runtime.piecewise import Piecewise

WAITING_BYTES = 2 << 20  # of small gradients, which go together to share the cost of a launch


class StepInBackward:
    def __init__(self, engine: Engine, members: Members, states: States) -> None:
        self._engine, self._members, self._states = engine, members, states
        self._backend = requested.get()  # hooks may run on another thread
        self._piecewise = Piecewise()
        self._arrived: set[int] = set()
        self._waiting: dict[int, Tensor] = {}  # out of `.grad`, like those that have been applied
        self._waiting_bytes, self.has_begun = 0, False
        self._streams: set[torch.cuda.Stream] = set()

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_refusing_loss_scales())
            stack.callback(self._put_back)
            for ordinal, param in enumerate(self._members.params):
                if is_trained(param) and param.is_leaf:
                    hook = partial(self._arrive, ordinal)
                    stack.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield

    def _put_back(self) -> None:
        for ordinal, grad in self._waiting.items():
            param = self._members.params[ordinal]
            param.grad = grad if param.grad is None else param.grad + grad
        self._waiting, self._waiting_bytes = {}, 0

    def finish(self) -> None:
        """Steps what still waits, and the parameters whose only gradient came before the block."""
        engine, grads = self._engine, self._members.gradients()[: self._members.count]
        with engine.lock:
            left = {i: grad for i, grad in enumerate(grads) if grad is not None}
            for ordinal in left.keys() & self._piecewise.updated:
                self._refuse_second(ordinal)
            self._apply(left)
            for ordinal in left:
                self._members.params[ordinal].grad = None
            limits = (x["max_grad_norm"] for x in self._members.settings)
            has_norm = any(isinstance(limit, Tensor) or limit for limit in limits)
            self._piecewise.finish(engine.outcome, engine.process_group if has_norm else None)

    def progress(self) -> str:
        if not (updated := self._piecewise.updated):
            return "The step inside backward had changed nothing."
        return f"The step inside backward had already updated {self._members.describe(updated)}"

    def _arrive(self, ordinal: int, param: Tensor) -> None:
        self.has_begun = True
        if (grad := param.grad) is None or isinstance(grad, Deferred):  # left to `finish`
            return
        with self._engine.lock:
            if ordinal in self._arrived:
                self._refuse_second(ordinal)
            self._arrived.add(ordinal)
            self._waiting[ordinal], param.grad = grad, None
            # Of a DTensor this is the whole size, so all ranks make the same batches.
            self._waiting_bytes += (
                torch_private.entries(grad)[1] if grad.is_sparse else grad
            ).nbytes
            if grad.is_cuda:
                self._streams.add(torch.cuda.current_stream(grad.device))
            if self._waiting_bytes >= WAITING_BYTES:
                self._apply(dict(sorted(self._waiting.items())))
                self._waiting, self._waiting_bytes = {}, 0

    def _apply(self, by_ordinal: Mapping[int, Any]) -> None:
        ordinals, grads = tuple(by_ordinal), list(by_ordinal.values())
        self._join_streams(grads)
        if ordinals:
            with backend(self._backend):
                self._engine.update(
                    self._members, ordinals, grads, self._states, Scaling(), self._piecewise
                )

    def _join_streams(self, grads: Sequence[Any]) -> None:
        """FSDP2 reduces on a stream of its own, so a batch may hold gradients from several."""
        for stream in self._streams:
            if (current := torch.cuda.current_stream(stream.device)) != stream:
                current.wait_stream(stream)
                for grad in map(local, grads):
                    if grad.device == stream.device and not grad.is_sparse:
                        grad.record_stream(current)

    def _refuse_second(self, ordinal: int) -> NoReturn:
        raise RuntimeError(
            f"{self._members[ordinal].title} got a second gradient inside step_in_backward(), and "
            "is not updated twice. Call backward() once in the block and accumulate before it, and "
            "checkpoint a shared weight with use_reentrant=False"
        )


@contextmanager
def _refusing_loss_scales() -> Iterator[None]:
    """Nothing tells an optimizer that a loss was scaled, so this asks the scalers themselves."""

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(
            "step_in_backward() cannot go with GradScaler, which needs every gradient before it "
            "lets a step happen: train in bfloat16, or call scaler.step(optimizer) after backward()"
        )

    scalers = [x for x in torch_private.live_scalers() if x.is_enabled() and "scale" not in vars(x)]
    if any(map(torch_private.is_scale_in_a_graph, scalers)):
        refuse()
    try:
        for scaler in scalers:
            vars(scaler)["scale"] = refuse
        yield
    finally:
        for scaler in scalers:
            vars(scaler).pop("scale", None)

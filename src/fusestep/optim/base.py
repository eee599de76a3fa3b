"""What every optimizer here does, whether its groups follow one rule or several."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast, overload

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.launcher import Call
from fusestep.checkpoint import loading
from fusestep.compiler.settings import Part, Settings
from fusestep.host import torch_private, wrappers
from fusestep.language.quoting import quoted
from fusestep.optim import (
    catching_up,
    constructor,
    eval_mode,
    group_checks,
    master_weights,
    refusals,
    reports,
    row_selection,
    shown,
    state_dicts,
)
from fusestep.optim.engine import UNSCALED, Engine, Scaling
from fusestep.optim.in_backward import scalers
from fusestep.optim.in_backward.block import StepInBackward
from fusestep.optim.in_backward.preflight import Preflight, refuse_options
from fusestep.optim.optimizer_state import OptimizerState
from fusestep.optim.pitfalls import Pitfalls
from fusestep.optim.row_selection import Masks
from fusestep.optim.statistics import Statistics
from fusestep.parameters import ranks
from fusestep.parameters.groups import as_group
from fusestep.parameters.members import Members
from fusestep.parameters.shards import local
from fusestep.tables.lookups import FusedLookups

T = TypeVar("T")
Flag = bool | Tensor | None


class _Reading(Generic[T]):
    """A property that gives way to an attribute, which a subclass may have under that name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, optimizer: object, owner: type | None = None) -> T:
        return cast(T, self) if optimizer is None else self._read(optimizer)


class _Phase(Enum):
    BETWEEN_STEPS = auto()
    IN_CLOSURE = auto()
    STEPPED_IN_BACKWARD = auto()  # so a `step()` without gradients is that same step


def _as_flag(skip: Any) -> Tensor:
    flag = local(skip) if isinstance(skip, Tensor) else skip
    if not isinstance(flag, bool | np.bool_ | Tensor) or torch.as_tensor(flag).numel() != 1:
        raise ValueError(f"skip= takes a boolean or a tensor of one element, got {quoted(skip)}")
    return torch.as_tensor(flag, device=getattr(flag, "device", "cpu")).detach().reshape(()) != 0


class BaseOptimizer(torch.optim.Optimizer):
    display_name: ClassVar[str] = "Optimizer"
    _given_keys: constructor.GivenKeys
    _chosen: Sequence[Any] = ()  # the parts among which loading adopts the checkpoint's groups

    def _start(self, parts: Sequence[Part], process_group: Any | None) -> None:
        self._engine, self._pitfalls = Engine(parts, process_group), Pitfalls()
        self._preflight: Preflight | None = None
        self._phase = _Phase.BETWEEN_STEPS
        self._is_in_backward = False
        self._modes, self._shown = eval_mode.Modes(), shown.Shown(parts)
        scalers.watch()

    def _keep_state_in(self, states: Any) -> None:
        self.state = states
        if isinstance(states, OptimizerState):
            states.owner = weakref.ref(self)

    def _members(self) -> Members:
        members = self._engine.members(self.param_groups)
        if self._shown.is_used:
            self._shown.take(members, self.state, self._engine.state_owner)
        return members

    def _add_group(self, given: dict[str, Any], index: int) -> None:
        self._refuse_inside_block("add_param_group()")
        part = self._engine.parts[index]
        values = group_checks.checked(part, given)
        group_checks.check_lr_factor(part, given, self._given_keys.to_part(index))
        first, keys = sum(len(x["params"]) for x in self.param_groups), set(given)
        count, group = len(self.param_groups), as_group(given, part.unset)
        try:
            torch.optim.Optimizer.add_param_group(self, group)
            refusals.check_new(Members([group], [Settings(part, values)]), first)
        except ValueError:
            del self.param_groups[count:]
            raise
        finally:
            for key in (group.keys() - keys) & part.fields.keys():  # which PyTorch filled in
                del group[key]
        group |= values
        self._given_keys.groups.append(keys)
        self._shown.note(count, {key: x for key, x in values.items() if key not in keys})

    @overload
    def step(
        self, closure: None = None, *, rows: Masks | None = None, skip: Flag = None
    ) -> None: ...
    @overload
    def step(
        self, closure: Callable[[], float], *, rows: Masks | None = None, skip: Flag = None
    ) -> float: ...
    def step(
        self,
        closure: Callable[[], float] | None = None,
        *,
        rows: Masks | None = None,
        skip: Flag = None,
    ) -> float | None:
        """Update every parameter that has a gradient. A step that is refused has changed nothing.

        With `rows`, a boolean mask or a dict of one for each parameter, other rows are left alone.
        Where `skip`, a boolean or a tensor of one element, is true on any rank, nothing changes.
        """
        self._refuse_inside_block("step()")
        loss = None if closure is None else self._evaluate(closure)
        try:
            if self._phase is _Phase.BETWEEN_STEPS or not self._is_already_taken():
                flag = None if skip is None else ranks.on_any(_as_flag(skip))
                # The same engine, except under DeepSpeed. `vars` skips a slow `__setattr__`.
                vars(self)["_engine"] = engine = self._engine.for_call(self.param_groups)
                engine.run(self.param_groups, functools.partial(self._step_calls, rows, flag))
            elif skip is not None:
                raise ValueError("skip= comes too late: step_in_backward() has taken this step")
        except BaseException:
            for name in Scaling._fields:  # GradScaler would leave them for the next step
                vars(self).pop(name, None)
            raise
        return loss

    def _step_calls(self, rows: Masks | None, skip: Tensor | None) -> list[Call]:
        if self.param_groups and wrappers.only_wants_state(self.param_groups[0].get("lr")):
            return self._engine.state_calls(self._members(), self.state)  # for torchtitan
        members = self._members_to_step()
        grads = members.gradients()
        grads = grads if rows is None else row_selection.masked(members, grads, rows)
        scaling, own = UNSCALED, vars(self)
        if "found_inf" in own or "grad_scale" in own:
            scaling = Scaling(own.get("grad_scale"), own.get("found_inf"))
        if skip is not None:
            found = scaling.found_inf
            either = skip if found is None else torch.as_tensor(found).reshape(()) + skip
            scaling = scaling._replace(found_inf=either)
        calls = self._engine.step_calls(members, grads, self.state, scaling)
        return [*calls, functools.partial(self._show, members)] if self._shown.is_used else calls

    def _members_to_step(self) -> Members:
        eval_mode.refuse_eval_mode(self._engine.parts, self.param_groups)
        self._modes.left, members = None, self._members()
        self._pitfalls.warn(members, self._engine.planner)
        if len(members.settings) > 1:
            group_checks.refuse_factors_in_rates(members.settings, self._given_keys)
        return members

    def _show(self, members: Members) -> None:
        self._shown.show(members, self.state, self._engine.state_owner)

    def _evaluate(self, closure: Callable[[], float]) -> float:
        self._phase = _Phase.IN_CLOSURE
        try:
            with torch.enable_grad():
                return closure()
        finally:
            if self._phase == _Phase.IN_CLOSURE:
                self._phase = _Phase.BETWEEN_STEPS

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def fuse_lookups(self, model: torch.nn.Module) -> FusedLookups:
        """Lets the model's sparse `nn.EmbeddingBag`s hand their gradients straight to the step.

        Their backward then writes no row for each id. `.grad` is a sparse tensor as ever, whose
        rows are written only if other code uses it. The result has a `remove()`.
        """
        return FusedLookups(model, self._params())

    def select_rows(
        self, param: Tensor, index: Tensor | Sequence[int] | slice, append: Tensor | int = 0
    ) -> None:
        """Makes a parameter and its state `param[index]`, followed by the rows in `append`.

        A number gives that many rows of zeros. Their state is at its start value. The `Parameter`
        stays the same object, and loses its gradient. No index may be negative.
        """
        self._refuse_inside_block("select_rows()")
        with self._engine.on_state():
            draft = self._engine.transaction(members := self._members(), self.state)
            row_selection.select_rows(members, self.state, draft, param, index, append)
            self._engine.planner, self._engine.state_owner.shapes = None, {}

    def catch_up(self) -> None:
        """Gives every row the decay that it has missed under `lazy="catch_up"`.

        Call it before the weights are evaluated, exported or replaced. A resume does not need it.
        """
        self._refuse_inside_block("catch_up()")
        catching_up.catch_up(self._engine, self.param_groups, self.state)

    def _is_already_taken(self) -> bool:
        if self._phase is not _Phase.STEPPED_IN_BACKWARD:
            return False
        self._phase, members = _Phase.BETWEEN_STEPS, self._members()
        return all(grad is None for grad in members.gradients()[: members.count])

    def _refuse_inside_block(self, what: str) -> None:
        if self._is_in_backward:
            raise RuntimeError(f"{what} cannot be called inside step_in_backward(), which steps")

    def step_in_backward(self, *, local: bool = False) -> AbstractContextManager[None]:
        """In place of `step()` and `zero_grad()`: applies and frees each gradient as it arrives.

            with optimizer.step_in_backward():
                loss.backward()

        The result has the bits of a separate step. What needs every gradient first is refused.
        With several ranks, `local=True` says that no rank shares a plain parameter's gradient.
        """
        return torch_private.Untraced(self._stepping_in_backward, local)

    @contextmanager
    def _stepping_in_backward(self, is_local: bool) -> Iterator[None]:
        self._refuse_inside_block("step_in_backward()")
        has_own_hooks = self._phase is not _Phase.IN_CLOSURE  # or the step around it runs them
        step = self._begin_in_backward(is_local)
        if has_own_hooks and (hooks := torch_private.step_hooks(self, "pre")):
            for hook in hooks:
                hook(self, (self,), {})
            step = self._begin_in_backward(is_local)
        try:
            self._is_in_backward, self._phase = True, _Phase.BETWEEN_STEPS
            with step.stepping():
                yield
        except BaseException as error:
            error.add_note(step.progress())
            raise
        finally:
            self._is_in_backward = False
        self._phase = _Phase.STEPPED_IN_BACKWARD
        self._show(step.members)
        torch_private.tell_schedulers(self)
        for hook in torch_private.step_hooks(self, "post") if has_own_hooks else ():
            hook(self, (self,), {})

    def _begin_in_backward(self, is_local: bool) -> StepInBackward:
        if inspect.unwrap(type(self).step) is not inspect.unwrap(BaseOptimizer.step):
            raise ValueError(
                f"{type(self).__name__} has a step() of its own, which step_in_backward() would "
                "leave out: call step() after backward()"
            )
        engine, found = self._engine, []

        def check() -> list[Call]:
            refuse_options(members := self._members_to_step())
            if not (self._preflight and self._preflight.holds(engine, members, self.state)):
                self._preflight = Preflight(engine, members, self.state)
            self._preflight.check_surroundings(members, is_local)
            found.append(StepInBackward(engine, members, self.state, self._preflight))
            return []

        engine.run(self.param_groups, check)
        return found[0]

    def eval(self) -> None:
        """Puts the weights to evaluate and save in place: the rule's own average, or the EMA.

        It does nothing for a rule without `to_eval`, unless `ema_decay` is set.
        """
        self._switch(train=False)

    def train(self) -> None:
        """Undoes `eval()`. A new optimizer is in train mode."""
        self._switch(train=True)

    @torch_private.hidden_from_dynamo
    def _switch(self, train: bool) -> None:
        if not train:
            self._refuse_inside_block("eval()")
        with self._engine.lock, torch.inference_mode(False):
            self._modes.switch(self._engine, self.param_groups, self.state, train)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper takes a tenth of a small step, so it runs only when it has work."""
        observed = torch_private.hidden_from_dynamo(torch.optim.Optimizer.profile_hook_step(func))

        @functools.wraps(func)
        def step(self: BaseOptimizer, *args: Any, **kwargs: Any) -> Any:
            if not (torch_private.is_dynamo_watching() or torch_private.is_step_observed(self)):
                return func(self, *args, **kwargs)
            is_bare = not any([*args, kwargs.get("closure")]) and kwargs.get("skip") is None
            if is_bare and self._is_already_taken():
                return None
            return observed(self, *args, **kwargs)

        return step

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Not always: with it, Lightning refuses its own clipping and Accelerate misses skips.
        wanted = ("max_grad_norm", "skip_nonfinite", "fused")
        values = (group.get(key) for group in self.param_groups for key in wanted)
        return any(isinstance(value, Tensor) or value for value in values)

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        """A subclass written for `torch.optim` may set it; here it follows from the groups."""

    @_Reading
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device.

        None unless `max_grad_norm`, `skip_nonfinite` or `skip_spikes` made the step measure it.
        """
        outcome = self._engine.outcome
        return outcome.norm.clone() if outcome.has_norm else None

    @_Reading
    def statistics(self) -> Statistics:
        """What the last step has measured for each parameter, under `statistics=True`."""
        with self._engine.lock, torch.inference_mode(False):
            return self._engine.outcome.statistics(self._members())

    @_Reading
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped, on the device."""
        return self._engine.outcome.skipped_steps.clone()

    @torch_private.hidden_from_dynamo
    def state_dict(self) -> dict[str, Any]:
        return state_dicts.save(self)

    @overload
    def load_state_dict(self, state_dict: dict[str, Any], strict: Literal[True] = True) -> None: ...
    @overload
    def load_state_dict(
        self, state_dict: dict[str, Any], strict: Literal[False]
    ) -> loading.LeftOut: ...
    @torch_private.hidden_from_dynamo
    def load_state_dict(
        self, state_dict: dict[str, Any], strict: bool = True
    ) -> loading.LeftOut | None:
        """Load a checkpoint of this rule or of its `torch.optim` namesake, or change nothing.

        With `strict=False`, state that does not fit starts afresh. The result then says, for each
        parameter's name or number, what was left out.
        """
        self._refuse_inside_block("load_state_dict()")
        left_out = state_dicts.load(self, state_dict, strict)
        return None if strict else left_out

    def __getstate__(self) -> dict[str, Any]:
        return state_dicts.pickled(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state_dicts.unpickle(self, state)

    @torch.no_grad()
    def master_weights(self) -> list[Tensor]:
        """A copy of every parameter, in order, with all the bits that `master_bits` keeps."""
        with self._engine.lock:
            return [master_weights.read(member, self.state) for member in self._members()]

    def load_master_weights(self, weights: Iterable[Tensor]) -> None:
        """Set every parameter, in order, keeping as many bits as `master_bits` allows."""
        self._refuse_inside_block("load_master_weights()")
        with self._engine.on_state():
            members = self._members()
            transaction = self._engine.transaction(members, self.state)
            master_weights.write(members, list(weights), transaction)

    def state_spec(self) -> reports.StateSpec:
        """Each state in order, with its extent, dtype, start value and bytes. Allocates nothing."""
        with self._engine.lock:
            return reports.state_spec(self.display_name, self._members(), self.state)

    def explain(self, code: bool = True, *, sparse: bool = False) -> str:
        """The back end, the passes, the bytes moved per element and the generated code.

        They are those of dense gradients, or with `sparse=True` of sparse ones.
        """
        with self._engine.lock:
            return reports.explain(self.display_name, self._members(), self.state, code, sparse)

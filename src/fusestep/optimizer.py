"""The base class of every rule: a `torch.optim.Optimizer` whose step is compiled."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import constructor, master_weights, reports, torch_private
from fusestep.backends.choice import launcher_for
from fusestep.checkpoint import loading, saving
from fusestep.compiler.compilation import CacheKey, compile_rule
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Settings
from fusestep.runtime.engine import Engine
from fusestep.runtime.members import Member, members_of
from fusestep.runtime.memory import subclass_among
from fusestep.runtime.plan import Scaling
from fusestep.runtime.shards import local


class _States(defaultdict[Tensor, Any]):
    def __bool__(self) -> bool:
        """Distributed checkpoints take a fake step on an optimizer whose state is falsy."""
        return True


class Optimizer(Options, torch.optim.Optimizer):
    """Subclass this to write a rule: fields are hyper-parameters, and `update` is the math.

        class Signum(fusestep.Optimizer):
            lr: float = 1e-3
            momentum: float = 0.9

            def update(self, p: Tensor, g: Tensor, average: Tensor) -> None:
                average.lerp_(g, 1 - self.momentum)
                p -= self.lr * average.sign()

    The arguments after `p` and `g` are the state. Every optimizer also takes the options in
    docs/options.md by keyword. `process_group` names the ranks that hold the model's other
    parameters, where a wrapper hides them (docs/distributed.md).
    """

    display_name: ClassVar[str] = "Optimizer"

    if TYPE_CHECKING:  # arguments of every constructor that are not hyper-parameters
        params: ParamsT
        process_group: torch.distributed.ProcessGroup | None = field(default=None, kw_only=True)
        update: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if taken := [
            x for x in cls._fields if x in vars(Optimizer).keys() - Options._fields.keys()
        ]:
            raise TypeError(f"{cls.__name__}: a field cannot be called {taken[0]!r}")
        cls.display_name = vars(cls).get("display_name", cls.__name__)
        if inspect.unwrap(cls.__init__) is Optimizer.__init__ and "__init__" not in vars(cls):

            def __init__(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
                Optimizer.__init__(self, *args, **kwargs)

            vars(__init__).update(
                __wrapped__=Optimizer.__init__, __signature__=constructor.signature(cls)
            )
            cls.__init__ = __init__  # type: ignore[assignment, method-assign]

    def __init__(self, params: ParamsT, *args: Any, process_group: Any = None, **kwargs: Any):
        defaults = constructor.bind(type(self), args, kwargs)
        if process_group is None:
            process_group = torch_private.enclosing_zero_group()
        self._engine = Engine(type(self), process_group)
        self._options_given: set[str] = set()
        torch.optim.Optimizer.__init__(self, params, defaults)
        self.state = _States(dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule = self._engine.rule
        if not isinstance(param_group, dict):
            raise TypeError(f"{rule.__name__}: a group must be a dict, got {type(param_group)}")
        constructor.check_group_keys(rule, param_group)
        settings = Settings(rule, self.defaults | param_group)
        settings.check(rule.check)
        if settings["lazy"] or not settings["sum_duplicates"]:
            compile_rule(settings, CacheKey(sparse=True))  # refuses these beside a reduction
        super().add_param_group(param_group)
        try:
            self._check_new_members(settings)
        except ValueError:
            self.param_groups.pop()
            raise
        param_group.update(settings.values)
        self._options_given |= saving.options_set_in(rule, param_group)

    def _check_new_members(self, settings: Settings) -> None:
        seen: dict[int, Member] = {}
        for member in members_of(self.param_groups, start=len(self.param_groups) - 1):
            with member.named_in_errors(settings):
                if not torch.nn.parameter.is_lazy(member.param):
                    member.check()
                if seen.setdefault(id(member.param), member) is not member:
                    raise ValueError(f"it is listed twice, also as {seen[id(member.param)].label}")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. A step that raises has changed nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaling = Scaling(*map(vars(self).get, Scaling._fields))
        try:
            self._engine.step(self.param_groups, self.state, scaling)
        except BaseException:
            for name in Scaling._fields:  # GradScaler would leave them for the next step
                vars(self).pop(name, None)
            raise
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch's wrapper takes a tenth of a small step, so it runs only when it has work."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            chosen = observed if torch_private.is_step_observed(self) else func
            return chosen(self, *args, **kwargs)

        return torch_private.hidden_from_dynamo(step)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Not always: with it, Lightning refuses its own clipping and Accelerate misses skips.
        wanted = ("max_grad_norm", "skip_nonfinite", "fused")
        return any(
            group[key] is not None and group[key] is not False
            for group in self.param_groups
            for key in wanted
        )

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device.

        None unless `max_grad_norm` or `skip_nonfinite` made the step measure it.
        """
        return None if self._engine.grad_norm is None else self._engine.grad_norm.clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps were skipped, on the device."""
        return self._engine.skipped_steps.clone()

    @torch_private.hidden_from_dynamo
    def state_dict(self) -> dict[str, Any]:
        for hook in torch_private.hooks(self, "state_dict_pre"):
            hook(self)
        with torch.no_grad():
            saved = saving.save(self._engine, self.param_groups, self.state, self._options_given)
        return self._through_hooks("state_dict_post", saved)

    @torch_private.hidden_from_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this rule or of its `torch.optim` namesake, or change nothing."""
        saved = self._through_hooks("load_state_dict_pre", state_dict.copy())
        with torch.no_grad():
            loading.load(self._engine, self.param_groups, self.state, saved)
        for hook in torch_private.hooks(self, "load_state_dict_post"):
            hook(self)

    def _through_hooks(self, kind: str, saved: dict[str, Any]) -> dict[str, Any]:
        for hook in torch_private.hooks(self, kind):
            result = hook(self, saved)
            saved = saved if result is None else result
        return saved

    def __getstate__(self) -> dict[str, Any]:
        kept = (self._engine.process_group, self._engine.skipped_steps)
        return super().__getstate__() | {"_kept": kept, "_options_given": self._options_given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_kept" in state:
            process_group, skipped_steps = vars(self).pop("_kept")
            self._engine = Engine(type(self), process_group)
            self._engine.skipped_steps = skipped_steps

    @torch.no_grad()
    def master_weights(self) -> list[Tensor]:
        """A copy of every parameter, in order, with all the bits that `master_bits` keeps."""
        return [master_weights.read(x, self.state) for x in members_of(self.param_groups)]

    @torch.no_grad()
    def load_master_weights(self, weights: Iterable[Tensor]) -> None:
        """Set every parameter, in order, keeping as many bits as `master_bits` allows."""
        members, settings = members_of(self.param_groups), self._engine.settings(self.param_groups)
        master_weights.write(members, list(weights), settings, self.state)

    def state_spec(self) -> reports.StateSpec:
        """Each state in order, with its extent, dtype, start value and bytes. Allocates nothing."""
        settings = self._engine.settings(self.param_groups)
        return reports.state_spec(self.display_name, self._trainable(), settings)

    def explain(self, code: bool = True) -> str:
        """The back end, the passes, the bytes moved per element and the generated code."""
        settings, uses = self._engine.settings(self.param_groups), []
        checks_finite = any(one["skip_nonfinite"] for one in settings)
        for member in self._trainable():
            variant = member.variant(
                settings[member.group], member.param.grad, checks_finite=checks_finite
            )
            param = local(member.param)
            uses.append((variant, launcher_for(param.device, subclass_among([param])), member))
        return reports.explain(self.display_name, uses, code)

    def _trainable(self) -> list[Member]:
        members = [
            x for x in members_of(self.param_groups) if not torch.nn.parameter.is_lazy(x.param)
        ]
        trainable = [x for x in members if x.param.requires_grad or x.param.grad is not None]
        return trainable or members

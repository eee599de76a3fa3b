"""The base class of every rule: a `torch.optim.Optimizer` whose step is compiled."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fusestep import constructor, torch_private
from fusestep.base import BaseOptimizer
from fusestep.checkpoint import references
from fusestep.compiler.options import Options
from fusestep.constructor import GivenKeys
from fusestep.optimizer_state import OptimizerState
from fusestep.runtime.engine import PART

_States = OptimizerState  # the name that the first release's pickles have for it

# Only what the first release had is reserved. A user's own name wins over any later one.
_RESERVED = """
    add_param_group display_name explain grad_norm load_master_weights load_state_dict
    master_weights profile_hook_step skipped_steps state_dict state_spec step
""".split()  # noqa: SIM905


class Optimizer(Options, BaseOptimizer):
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

    # What a shipped rule's reference keeps in its groups, and the state that each key becomes.
    _group_state: ClassVar[Mapping[str, str | None]] = {}

    if TYPE_CHECKING:  # arguments of every constructor that are not hyper-parameters
        params: ParamsT
        process_group: torch.distributed.ProcessGroup | None = field(default=None, kw_only=True)
        update: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if taken := [name for name in cls._fields if name in _RESERVED]:
            raise TypeError(f"{cls.__name__}: a field cannot be called {taken[0]!r}")
        cls.display_name = vars(cls).get("display_name", cls.__name__)
        _yield_to_mixins(cls)
        is_generated = inspect.unwrap(cls.__init__) is Optimizer.__init__
        has_own_step = inspect.unwrap(cls.step) is not BaseOptimizer.step
        cls._has_own_attributes = has_own_step or not is_generated
        if is_generated and "__init__" not in vars(cls):

            def __init__(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
                Optimizer.__init__(self, *args, **kwargs)

            vars(__init__).update(
                __wrapped__=Optimizer.__init__, __signature__=constructor.signature(cls)
            )
            cls.__init__ = __init__  # type: ignore[assignment, method-assign]

    def __init__(self, params: ParamsT, *args: Any, process_group: Any = None, **kwargs: Any):
        given = constructor.named_arguments(type(self), args, kwargs)
        part = constructor.part_of(type(self), given)
        if process_group is None:
            process_group = torch_private.enclosing_zero_group()
        self._start([part], process_group)
        GivenKeys.of(self).parts.append(set(given))
        torch.optim.Optimizer.__init__(self, params, part.defaults)
        self._keep_state_in(OptimizerState(dict))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(
                f"{type(self).__name__}: a group must be a dict, got {type(param_group)}"
            )
        if PART in param_group:  # a `Combined`'s, which goes on needing that key
            param_group = {key: x for key, x in param_group.items() if key != PART}
        keys = set(param_group)
        self._add_group(param_group, 0)
        GivenKeys.of(self).groups.append(keys)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_given_keys": GivenKeys.of(self)}

    def _translated(self, saved: dict[str, Any]) -> dict[str, Any]:
        groups = self.param_groups
        return references.translated(saved, groups, self._group_state, self._translated_entry)

    def _translated_entry(self, entry: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
        return entry


def _yield_to_mixins(rule: type[Optimizer]) -> None:
    """A mixin that comes after this class keeps a name that a later release gave to a method."""
    later = [x for x in vars(BaseOptimizer) if x[0] != "_" and x not in _RESERVED]
    later = [x for x in later if not hasattr(torch.optim.Optimizer, x)]
    for mixin in rule.__mro__[rule.__mro__.index(BaseOptimizer) + 1 :]:
        for name in later:
            if name in vars(mixin) and getattr(rule, name) is getattr(BaseOptimizer, name):
                setattr(rule, name, vars(mixin)[name])

"""The base class of every rule: a `torch.optim.Optimizer` whose step is compiled."""

import inspect
from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fusestep.compiler.options import STATISTICS, STORAGE_OPTIONS, SWITCHES, Options
from fusestep.host import wrappers
from fusestep.optim import constructor
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.constructor import GivenKeys
from fusestep.optim.optimizer_state import OptimizerState
from fusestep.optim.rebuilt import AdagradDefaults
from fusestep.parameters.groups import PART, Group

_METHODS = {x for x in [*vars(BaseOptimizer), "add_param_group"] if x[0] != "_"} - {STATISTICS}
# These change a step before or after the rule's `update`.
_APPLIED = Options._fields.keys() - {"seed", "lazy", "rounding", *STORAGE_OPTIONS, *SWITCHES}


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

    if TYPE_CHECKING:  # arguments of every constructor that are not hyper-parameters
        params: ParamsT
        process_group: torch.distributed.ProcessGroup | None = field(default=None, kw_only=True)
        statistics: Any = field(default=False, kw_only=True)  # given as a bool, read as a mapping
        update: ClassVar[Callable[..., None]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        defined = set(vars(cls)) if "update" in vars(cls) else set()
        super().__init_subclass__(**kwargs)
        _check_names(cls, defined)
        cls.display_name = vars(cls).get("display_name", cls.__name__)
        if torch.optim.Adagrad in cls.__bases__:
            cls.defaults = AdagradDefaults()  # type: ignore[assignment]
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
        zero_group = wrappers.enclosing_zero_group()
        process_group = zero_group if process_group is None else process_group
        self._start([part], process_group)
        self._engine.wrapper = None if zero_group is None else wrappers.TORCH_ZERO
        self._given_keys = GivenKeys([set(given)])
        torch.optim.Optimizer.__init__(self, _in_groups(params), part.defaults)
        self._keep_state_in(OptimizerState(dict))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(
                f"{type(self).__name__}: a group must be a dict, got {type(param_group)}"
            )
        if PART in param_group:  # a `Combined`'s, which goes on needing that key
            param_group = Group({key: x for key, x in param_group.items() if key != PART})
        self._add_group(param_group, 0)


def _in_groups(params: Any) -> Any:
    """What is wrong with them is left for PyTorch to say."""
    listed = params if isinstance(params, torch.Tensor) else list(params)
    is_bare = isinstance(listed, list) and listed and not isinstance(listed[0], dict)
    return [Group(params=listed)] if is_bare else listed


def _check_names(rule: type[Optimizer], defined: set[str]) -> None:
    """`defined` has the names in its body. Inside `update`, an option would hide such a name."""
    if taken := _METHODS & rule._fields.keys():
        raise TypeError(f"{rule.__name__}: a field cannot be called {min(taken)!r}")
    declared = {name for name, x in rule._own_fields.items() if not x.parts[0].takes_true}
    declared |= defined - rule._own_fields.keys()
    if twice := _APPLIED & declared & rule._reads.attributes:
        raise TypeError(
            f"{rule.__name__}: {min(twice)} is an option that fusestep applies around update(), "
            "which would apply it again. Leave it to fusestep, or give yours another name"
        )

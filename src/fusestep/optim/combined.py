"""Several rules in one optimizer."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep.compiler.options import UNSAVED, Options
from fusestep.compiler.settings import Part
from fusestep.host import torch_private
from fusestep.optim import constructor
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.constructor import GivenKeys
from fusestep.optim.group_checks import checked
from fusestep.optim.optimizer_state import OptimizerState
from fusestep.optim.regrouping import Chosen, regrouped
from fusestep.parameters.groups import PART, GroupView, as_group

_NO_GROUP: dict[str, Any] = {}  # for PyTorch's constructor, which insists on one
_Keywords = type("Combined", (Options,), {})  # named for its error messages


class Combined(BaseOptimizer):
    """One optimizer over several rules: one norm, one decision to skip, one checkpoint.

        Combined(RowwiseAdagrad(tables), AdamW(layers), max_grad_norm=1.0)

    Its groups are those of the parts, in order. Keywords are the options of docs/options.md, and
    go to every group that has not set its own. It takes the parts over, with their state, so they
    can no longer be stepped alone. A rule's `total` and shared state span its own part.
    """

    display_name = "Combined"
    _optimizers: Sequence[BaseOptimizer | None] = ()  # each part as the user built it
    _chosen: Sequence[Chosen] = ()

    def __init__(self, *parts: BaseOptimizer, process_group: Any = None, **options: Any) -> None:
        _check_parts(parts)
        constructor.part_of(_Keywords, constructor.named_arguments(_Keywords, (), options))
        self._given_keys = GivenKeys()
        rules: list[Part] = []
        changes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # a group, and its new values
        for optimizer in parts:
            given, own_rules = optimizer._given_keys, optimizer._engine.parts
            if isinstance(optimizer, Combined):
                self._chosen = [*self._chosen, *(x.after(len(rules)) for x in optimizer._chosen)]
            for index, group in enumerate(optimizer.param_groups):
                part = group.get(PART, 0)
                keys = given.to_part(part) | given.to_group(index)
                new = _options_for(own_rules[part], group, keys, options)
                new = {
                    key: x for key, x in new.items() if x is not group[key] and key not in UNSAVED
                }
                changes.append((group, new | {PART: len(rules) + part}))
                self._given_keys.groups.append(keys)
            for part, rule in enumerate(own_rules):
                rules.append(_with_options(rule, given.to_part(part), options))
                self._given_keys.parts.append(given.to_part(part) | options.keys())
        self._start(rules, _common_group(parts, process_group))
        torch.optim.Optimizer.__init__(self, [_NO_GROUP], _common_defaults(rules))
        changes = [(x, new | checked(rules[new[PART]], {**x, **new})) for x, new in changes]
        self._take_over(parts, changes)

    def _take_over(
        self,
        parts: Sequence[BaseOptimizer],
        changes: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    ) -> None:
        """Comes after every check, so that a refusal leaves the parts as they were."""
        for group, values in changes:
            group |= values
            self.param_groups.append(as_group(group, self._engine.parts[group[PART]].unset))
        self._share_momentum()
        self._keep_state_in(OptimizerState(dict, [x for part in parts for x in part.state.items()]))
        self._engine.outcome.skipped_steps += sum(
            int(x._engine.outcome.skipped_steps) for x in parts
        )
        self._optimizers = [x for part in parts for x in _optimizers_in(part)]
        for part in parts:
            part.state, part._engine = self.state, _TakenOver(part)  # type: ignore[assignment]

    def add_param_group(
        self, param_group: dict[str, Any], part: BaseOptimizer | int | None = None
    ) -> None:
        """`part` is the optimizer whose rule the group follows, or its position among the parts."""
        if param_group is _NO_GROUP:
            return
        if not isinstance(param_group, dict):
            raise TypeError(f"Combined: a group must be a dict, got {type(param_group)}")
        index = self._position(param_group.get(PART) if part is None else part)
        self._add_group(param_group, index)
        param_group[PART] = index
        self._share_momentum()

    def _share_momentum(self) -> None:
        """A scheduler cycles one key in all groups. Where the parts differ, it is `momentum`."""
        parts = self._engine.parts
        momenta = [x.defaults["momentum"] for x in parts if "momentum" in x.defaults]
        if not momenta or not all(x.defaults.keys() & {"betas", "momentum"} for x in parts):
            return
        self.defaults.setdefault("momentum", momenta[0])
        for index, group in enumerate(self.param_groups):
            part = parts[group.get(PART, 0)]
            if "momentum" not in part.defaults and not isinstance(group, _BetasGroup):
                self.param_groups[index] = as_group(_BetasGroup(group), part.unset)

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> Any:
        """As a rule's. Where `MuonAdamW` chose a parameter's rule, the checkpoint's choice wins."""
        # As the last hook, it sees what the user's hooks have made of the checkpoint.
        with self._engine.lock, ExitStack() as undo:
            with self.register_load_state_dict_pre_hook(partial(_regroup, undo, strict)):
                left_out = super().load_state_dict(state_dict, strict)  # type: ignore[call-overload]
            undo.pop_all()
        self._note_rules()
        return left_out

    def _arrange(
        self, groups: Sequence[dict[str, Any]], keys: list[set[str]], states: Mapping[Any, Any]
    ) -> None:
        self.param_groups[:], self._given_keys.groups = groups, keys
        self.state.clear()
        self.state.update(states)
        self._share_momentum()
        self._engine.forget()

    def _note_rules(self) -> None:
        """Called when a checkpoint may have moved parameters to other parts."""

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_chosen": self._chosen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_momentum()

    def _position(self, part: BaseOptimizer | int | None) -> int:
        count = len(self._engine.parts)
        if isinstance(part, BaseOptimizer) and part in self._optimizers:
            return self._optimizers.index(part)
        if part is None and len(used := {x.get(PART, 0) for x in self.param_groups}) == 1:
            return int(used.pop())
        if isinstance(part, int) and -count <= part < count:
            return part % count
        raise ValueError(
            f"Combined: add_param_group needs part=, one of its parts or a position below {count}"
        )


class _BetasGroup(GroupView):
    """Takes a cycled `momentum` as the first of its `betas`.

    The schedulers mark their groups with `max_momentum`. A loop of the user's that sets `momentum`
    in every group means only the rules that have one.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "momentum" and "max_momentum" in self.data:
            self.data.pop(key, None)  # their first write comes before the mark
            key, value = "betas", (value, *self.data["betas"][1:])
        self.data[key] = value


def _regroup(undo: ExitStack, strict: bool, optimizer: Any, saved: dict[str, Any]) -> None:
    groups, engine, given = optimizer.param_groups, optimizer._engine, optimizer._given_keys
    if not (result := regrouped(groups, engine.parts, optimizer._chosen, saved, strict)):
        return
    if engine.was_captured:
        raise ValueError(
            f"{type(optimizer).__name__} cannot load this checkpoint: it gives parameters to other "
            "rules than a CUDA graph has captured. Load it before the capture"
        )
    undo.callback(optimizer._arrange, list(groups), given.groups, dict(optimizer.state))
    new_groups, sources, moved = result
    states = {key: x for key, x in optimizer.state.items() if key not in moved}
    optimizer._arrange(new_groups, list(map(given.to_group, sources)), states)


class _TakenOver:
    """Stands for the engine of a part, so that whatever would use it raises."""

    def __init__(self, part: BaseOptimizer) -> None:
        self._name = type(part).__name__

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"this {self._name} is part of a Combined: use that optimizer instead")


def _optimizers_in(part: BaseOptimizer) -> Sequence[BaseOptimizer | None]:
    """A copy of a `Combined` has its rules, but not the optimizers that they came from."""
    if isinstance(part, Combined):
        return part._optimizers or [None] * len(part._engine.parts)
    return [part]


def _options_for(
    part: Part, values: Mapping[str, Any], given: set[str], options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options that these values, a group or a part's defaults, have not set for themselves."""
    return {x: options[x] for x in options.keys() - given - part.options_set_in(values)}


def _with_options(part: Part, given: set[str], options: Mapping[str, Any]) -> Part:
    new = _options_for(part, part.defaults, given, options)
    return Part(part.rule, part.defaults | constructor.cleaned(part.rule, new))


def _common_defaults(parts: Sequence[Part]) -> dict[str, Any]:
    """Schedulers cycle `betas` or `momentum` in every group if they find that key here."""
    first = parts[0].defaults
    return {key: first[key] for key in first if all(key in part.defaults for part in parts)}


def _check_parts(parts: Sequence[Any]) -> None:
    if not parts:
        raise TypeError("Combined needs at least one optimizer")
    owners: dict[Tensor, str] = {}
    for index, part in enumerate(parts):
        title = f"part {index} ({type(part).__name__})"
        if not isinstance(part, BaseOptimizer):
            raise TypeError(f"Combined: {title} is not one of fusestep's optimizers")
        if reason := next(_reasons_to_refuse(part), None):
            raise ValueError(f"Combined: {title} {reason}")
        for member in part._members():
            place = f"{member.label} of {title}"
            if (other := owners.setdefault(member.param, place)) is not place:
                raise ValueError(f"Combined: {place} is also {other}; give it to one part only")


def _reasons_to_refuse(part: BaseOptimizer) -> Iterator[str]:
    if isinstance(part._engine, _TakenOver):
        yield "already belongs to a Combined"
    if "step" in vars(part):
        yield "has a scheduler attached: attach one to the Combined instead"
    parent = Combined if isinstance(part, Combined) else BaseOptimizer
    for name in ("step", "state_dict", "load_state_dict"):
        own, usual = (inspect.unwrap(getattr(x, name)) for x in (type(part), parent))
        if own is not usual:
            yield f"has a {name}() of its own, which would no longer run"
    if torch_private.has_hooks(part):
        yield "has hooks, which would no longer run: register them on the Combined"


def _common_group(parts: Sequence[BaseOptimizer], given: Any | None) -> Any | None:
    groups = {part._engine.process_group for part in parts}
    if given is not None:
        groups = groups - {None} | {given}
    if len(groups) > 1:
        raise ValueError(
            "Combined: its parts have different process groups, and one norm needs one"
        )
    return groups.pop()

"""Several rules in one optimizer."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.host import torch_private
from fusestep.optim import constructor
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.constructor import GivenKeys
from fusestep.optim.optimizer_state import OptimizerState
from fusestep.parameters.groups import PART, as_group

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

    def __init__(self, *parts: BaseOptimizer, process_group: Any = None, **options: Any) -> None:
        _check_parts(parts)
        constructor.part_of(_Keywords, constructor.named_arguments(_Keywords, (), options))
        self._given_keys = GivenKeys()
        rules: list[Part] = []
        changes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # a group, and its new values
        for optimizer in parts:
            given, own_rules = optimizer._given_keys, optimizer._engine.parts
            for index, group in enumerate(optimizer.param_groups):
                part = group.get(PART, 0)
                keys = given.to_part(part) | given.to_group(index)
                new = _options_for(own_rules[part], group, keys, options)
                new = {key: x for key, x in new.items() if x is not group[key]}
                changes.append((group, new | {PART: len(rules) + part}))
                self._given_keys.groups.append(keys)
            for part, rule in enumerate(own_rules):
                rules.append(_with_options(rule, given.to_part(part), options))
                self._given_keys.parts.append(given.to_part(part) | options.keys())
        self._start(rules, _common_group(parts, process_group))
        torch.optim.Optimizer.__init__(self, [_NO_GROUP], _common_defaults(rules))
        checked = [(x, new | self._checked({**x, **new}, new[PART])) for x, new in changes]
        self._take_over(parts, checked)

    def _take_over(
        self,
        parts: Sequence[BaseOptimizer],
        changes: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    ) -> None:
        """Comes after every check, so that a refusal leaves the parts as they were."""
        for group, values in changes:
            group |= values
            self.param_groups.append(as_group(group, self._engine.parts[group[PART]].unset))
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

    def _position(self, part: BaseOptimizer | int | None) -> int:
        count = len(self._engine.parts)
        if isinstance(part, BaseOptimizer) and part in self._optimizers:
            return self._optimizers.index(part)
        if part is None and count == 1:
            return 0
        if isinstance(part, int) and -count <= part < count:
            return part % count
        raise ValueError(
            f"Combined: add_param_group needs part=, one of its parts or a position below {count}"
        )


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
    for name in ("step", "state_dict", "load_state_dict"):
        own, usual = (inspect.unwrap(getattr(x, name)) for x in (type(part), BaseOptimizer))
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

"""Several rules in one optimizer."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep import constructor, torch_private
from fusestep.base import BaseOptimizer, States
from fusestep.checkpoint.saving import options_set_in
from fusestep.compiler.options import Options
from fusestep.compiler.settings import Part
from fusestep.runtime.engine import PART


class Combined(BaseOptimizer):
    """One optimizer over several rules: one norm, one decision to skip, one checkpoint.

        Combined(RowwiseAdagrad(tables), AdamW(layers), max_grad_norm=1.0)

    Its groups are those of the parts, in order. Keywords are the options of docs/options.md, and
    go to every group that has not set its own. It takes the parts over, with their state, so they
    can no longer be stepped alone. A rule's `total` and shared state span its own part.
    """

    display_name = "Combined"

    def __init__(self, *parts: BaseOptimizer, process_group: Any = None, **options: Any) -> None:
        _check_parts(parts)
        given = constructor.named_arguments(_CombinedOptions, (), options)
        rules: list[Part] = []
        groups: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each with its new values
        for optimizer in parts:
            first, keys_given = len(rules), vars(optimizer).get("_keys_given", [set()])
            rules += [_with_options(x, given, keys_given[0]) for x in optimizer._engine.parts]
            for i, group in enumerate(optimizer.param_groups, 1):
                index = group.get(PART, 0)
                own = keys_given[0].union(*keys_given[i : i + 1])
                own |= options_set_in(optimizer._engine.parts[index], group)
                defaults = rules[first + index].defaults
                new = {x: given[x] for x in given.keys() & defaults.keys() - own}
                groups.append((group, new | {PART: first + index}))

        self._start(rules, _common_group(parts, process_group))
        common = {
            x: its for x, its in rules[0].defaults.items() if all(x in r.defaults for r in rules)
        }
        torch.optim.Optimizer.__init__(self, [{}], common)
        self._origins = [x._engine.parts[0] for x in parts for _ in x._engine.parts]
        checked = [self._checked(group | new, new[PART]) for group, new in groups]
        for (group, new), values in zip(groups, checked, strict=True):
            group |= new | values
            rules[new[PART]].options_given |= options_set_in(rules[new[PART]], group)
            self.param_groups.append(group)
        self._keep_state_in(States(dict, [x for part in parts for x in part.state.items()]))
        self._engine.outcome.skipped_steps += sum(int(part.skipped_steps) for part in parts)
        for part in parts:
            part.state, part._engine = self.state, _TakenOver(part)  # type: ignore[assignment]

    def add_param_group(
        self, param_group: dict[str, Any], part: BaseOptimizer | int | None = None
    ) -> None:
        """`part` is the optimizer whose rule the group follows, or its position among the parts."""
        if "_origins" not in vars(self) and not param_group:  # the base class insists on a group
            return
        count = len(self._engine.parts)
        if isinstance(part, BaseOptimizer):
            origins = vars(self).get("_origins", ())
            found = [i for i, x in enumerate(origins) if x is part._engine.parts[0]]
            part = found[0] if len(found) == 1 else None
        index = 0 if part is None and count == 1 else part
        if not (isinstance(index, int) and -count <= index < count):
            raise ValueError(
                f"Combined: add_param_group needs part=, a part or a position below {count}"
            )
        if not isinstance(param_group, dict):
            raise TypeError(f"Combined: a group must be a dict, got {type(param_group)}")
        self._add_group(param_group, index % count)
        param_group[PART] = index % count


_CombinedOptions = type("Combined", (Options,), {})  # named for its error messages


class _TakenOver:
    """Stands for the engine of a part."""

    def __init__(self, part: BaseOptimizer) -> None:
        self.parts, self._name = part._engine.parts, type(part).__name__

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(f"this {self._name} is part of a Combined: use that optimizer instead")


def _with_options(part: Part, options: Mapping[str, Any], own: set[str]) -> Part:
    known = options.keys() & (part.rule._fields | part.rule._added_fields).keys()
    # A rule's own field that has the name of a later option is not that option.
    known -= Options._added_fields.keys() & part.rule._fields.keys()
    new = {x: options[x] for x in known - own - options_set_in(part, part.defaults)}
    part = replace(
        part,
        added=part.added | known & part.rule._added_fields.keys(),
        options_given=set(part.options_given),
    )
    return replace(part, defaults=part.defaults | constructor.cleaned(part, new))


def _check_parts(parts: tuple[Any, ...]) -> None:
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
    if inspect.unwrap(type(part).step) is not inspect.unwrap(BaseOptimizer.step):
        yield "has a step() of its own, which would no longer run"
    if torch_private.has_hooks(part):
        yield "has hooks, which would no longer run: register them on the Combined"


def _common_group(parts: tuple[BaseOptimizer, ...], given: Any | None) -> Any | None:
    groups = {part._engine.process_group for part in parts}
    if given is not None:
        groups = groups - {None} | {given}
    if len(groups) > 1:
        raise ValueError(
            "Combined: its parts have different process groups, and one norm needs one"
        )
    return groups.pop()

"""Muon for a model's hidden matrices, and AdamW for its other parameters."""

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusestep.host import wrappers
from fusestep.language.fields import Float
from fusestep.optim.combined import Combined
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.registry import find
from fusestep.optim.regrouping import Chosen
from fusestep.parameters.groups import PART, Group
from fusestep.recipes.groups import param_groups
from fusestep.recipes.layers import DOUBTED, EXPERTS, HIDDEN, Layers
from fusestep.rules.adam import AdamW
from fusestep.rules.muon import Muon

_SHAPE = ("matrices", "split", "transposed")
# PyTorch's distributed calls load only the keys that the reader's groups hold.
_ALWAYS_SAVED = (*_SHAPE, "ns_dtype", "cautious_decay", "maximize")


class Choice(NamedTuple):
    rule: str
    reason: str


class MuonAdamW(Combined):
    """Muon for the hidden matrices of a model, and AdamW for the others, at one rate.

        MuonAdamW(model, lr=1e-3, max_grad_norm=1.0)

    AdamW gets embeddings, the output head, tied weights and vectors. Muon's step is scaled to the
    size of AdamW's, so a rate and a decay that suit AdamW are the place to start. `choices` has
    each parameter's rule and the reason, and printing the optimizer shows them. Where the output
    layers are in doubt, it raises and lists the candidates. A checkpoint brings its own choice.

    Args:
        muon: Patterns of matrices that go to Muon anyway, as `param_groups` reads patterns.
        adamw: Patterns of parameters that go to AdamW anyway. These win.
        patterns: Options for some parameters, as in `{"*.qkv.weight": {"split": 3}}`.
        rule: `Muon` or a subclass, such as `NorMuon`, or its name.
        **options: Each goes to the rules that take it, but `eps` to AdamW alone.
    """

    display_name = "MuonAdamW"

    def __init__(
        self,
        model: nn.Module,
        lr: Float = 1e-3,
        weight_decay: Float = 0.1,
        *,
        betas: tuple[Float, Float] = (0.9, 0.95),
        eps: Float = 1e-8,
        adjust_lr_fn: str | None = "match_rms_adamw",
        muon: str | Iterable[str] | None = None,
        adamw: str | Iterable[str] | None = None,
        patterns: Mapping[str, Mapping[str, Any]] | None = None,
        rule: type[Muon] | str = Muon,
        **options: Any,
    ) -> None:
        _check_model(model)
        rule = _muon_rule(rule)
        layers, for_muon, for_adamw = Layers(model), _matches(model, muon), _matches(model, adamw)
        _refuse_doubt(model, layers, for_muon, for_adamw)
        self.choices: dict[str, Choice] = {}
        groups: dict[Any, dict[Any, Group]] = {rule: {}, AdamW: {}}
        by_user = for_muon | for_adamw
        for index, given in enumerate(param_groups(model, patterns or {})):
            by_user.update(() if given.keys().isdisjoint(_SHAPE) else given["params"])
            for name, param in zip(given.pop("param_names"), given.pop("params"), strict=True):
                reason = layers.role(param)
                reason = HIDDEN if reason == DOUBTED and param.requires_grad else reason
                is_muon = reason in (HIDDEN, EXPERTS)
                if param in for_adamw or (param in for_muon and param.dim() > 1):
                    is_muon, reason = param not in for_adamw, "named by a pattern"
                its_rule, shape = (rule, layers.weights.shape(param)) if is_muon else (AdamW, {})
                self.choices[name] = Choice(its_rule.__name__, reason)
                group = Group(params=[], param_names=[], **shape | _for(its_rule, rule, given))
                group = groups[its_rule].setdefault((index, *shape.items()), group)
                group["params"].append(param)
                group["param_names"].append(name)
        options |= {"lr": lr, "weight_decay": weight_decay, "betas": betas}
        own: dict[Any, Any] = {rule: {"adjust_lr_fn": adjust_lr_fn}, AdamW: {"eps": eps}}
        # A rule without parameters comes last, and waits for a checkpoint that gives it some.
        rules = sorted(groups, key=lambda x: not groups[x])
        super().__init__(*(_part(x, groups[x], own[x] | _for(x, rule, options)) for x in rules))
        self._chosen = [Chosen((0, 1), _SHAPE, by_user)]

    def _note_rules(self) -> None:
        for group in self.param_groups:
            rule = self._engine.parts[group.get(PART, 0)].rule.__name__
            for name in self.choices.keys() & set(group.get("param_names", ())):
                if self.choices[name].rule != rule:
                    self.choices[name] = Choice(rule, "as in the checkpoint")

    def __repr__(self) -> str:
        """Layers that differ only in their number share a line."""
        lines: dict[Choice, dict[str, None]] = {}
        for name, choice in self.choices.items():
            lines.setdefault(choice, {})[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)] = None
        text = (f"  {x.rule}, {x.reason}: {', '.join(lines[x])}\n" for x in sorted(lines))
        return f"{type(self).__name__} (\n{''.join(text)})"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"choices": self.choices}


def _signature() -> inspect.Signature:
    """With the keywords that it hands on, so that a parser of configurations takes them."""
    *own, rest = inspect.signature(MuonAdamW.__init__).parameters.values()
    theirs = {**inspect.signature(AdamW).parameters, **inspect.signature(Muon).parameters}
    taken = {"params", *(x.name for x in own)}
    handed_on = [x.replace(kind=x.KEYWORD_ONLY) for x in theirs.values() if x.name not in taken]
    return inspect.Signature([*own, *handed_on, rest])


vars(MuonAdamW.__init__)["__signature__"] = _signature()


def _muon_rule(rule: type[Muon] | str) -> type[Muon]:
    found = find(rule.removeprefix("fusestep.")) if isinstance(rule, str) else rule
    if not (isinstance(found, type) and issubclass(found, Muon)):
        raise ValueError(f"MuonAdamW: rule must be Muon, NorMuon or another subclass, got {rule!r}")
    return found


def _part(rule: type[Optimizer], groups: Mapping[Any, Group], options: dict[str, Any]) -> Optimizer:
    part = rule(list(groups.values()) or [{"params": []}], **options)
    del part.param_groups[len(groups) :]
    for group in part.param_groups if issubclass(rule, Muon) else ():
        group |= {key: group[key] for key in _ALWAYS_SAVED}
    return part


def _refuse_doubt(model: nn.Module, layers: Layers, muon: set[Tensor], adamw: set[Tensor]) -> None:
    """Whoever names one of the candidates as an output has said that the others are none."""
    trained = (x for x in model.named_parameters() if x[1].requires_grad and x[1] not in muon)
    candidates = {param: name for name, param in trained if layers.role(param) == DOUBTED}
    if candidates and adamw.isdisjoint(candidates):
        raise ValueError(
            f"MuonAdamW cannot tell which of these are output layers: {list(candidates.values())}. "
            "List those that are in adamw=[...], or if none is, list them all in muon=[...]"
        )


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"MuonAdamW takes the model itself, to look at its layers, got {type(model).__name__}"
        )
    is_wrapped = any(type(x).__name__ == "FullyShardedDataParallel" for x in model.modules())
    flatteners = [wrappers.FSDP1] if is_wrapped else map(wrappers.flattener, model.parameters())
    if wrapper := next(filter(None, flatteners), None):
        raise ValueError(
            f"MuonAdamW: {wrapper.name} flattens the matrices: use FSDP2 (fully_shard)"
        )
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"MuonAdamW: {name} is lazy and has no shape yet; run the model once")


def _matches(model: nn.Module, patterns: str | Iterable[str] | None) -> set[Tensor]:
    listed = [patterns] if isinstance(patterns, str) else patterns or ()
    groups = param_groups(model, {pattern: {"matches": True} for pattern in listed})
    return {param for group in groups if "matches" in group for param in group["params"]}


def _for(rule: type, muon: type[Muon], options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what only the other rule takes. What neither does stays, and so gets its error."""
    own, other = (inspect.signature(x).parameters for x in (rule, muon if rule is AdamW else AdamW))
    return {key: value for key, value in options.items() if key in own or key not in other}

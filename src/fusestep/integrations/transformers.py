"""Gives Hugging Face's `Trainer` an optimizer that follows the training arguments."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from torch.optim import Optimizer

from fusestep.integrations import trainer_hooks
from fusestep.integrations.driving import is_averaged
from fusestep.optim.base import BaseOptimizer
from fusestep.optim.registry import find
from fusestep.recipes.muon_adamw import MuonAdamW

__all__ = ["for_trainer"]

_ABSOLUTE_RATE = {"relative_step": False, "scale_parameter": False}
_ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}

# The fields that take those arguments, with one argument for each leading member of a tuple.
_ARGUMENTS_OF = {
    "betas": ("adam_beta1", "adam_beta2"),
    "beta1": ("adam_beta1",),
    "beta2": ("adam_beta2",),
    "eps": ("adam_epsilon",),
}


class TrainingArguments(Protocol):
    """What is read of `transformers.TrainingArguments`."""

    learning_rate: float
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float


class Trainer(Protocol):
    """What tells a `transformers.Trainer` from its arguments."""

    @property
    def args(self) -> Any: ...
    def create_optimizer(self) -> Any: ...


T = TypeVar("T", bound=Trainer)
_Pair: TypeAlias = tuple[type[Optimizer], dict[str, Any]]


@overload
def for_trainer(
    training_arguments: T, name_or_class: str | type[Optimizer] | None = None, **options: Any
) -> T: ...
@overload
def for_trainer(
    training_arguments: TrainingArguments, name_or_class: str | type[Optimizer], **options: Any
) -> _Pair: ...
def for_trainer(training_arguments: Any, name_or_class: Any = None, **options: Any) -> Any:
    """Sets a `Trainer` up with a rule or `MuonAdamW`, and returns it.

        for_trainer(Trainer(model, arguments), "AdamW", ema_decay=0.999).train()

    The step then clips and gives the log its norm, embeddings may be sparse, and every saved model
    holds the averaged weights. Without a name, it keeps the optimizer that the trainer was given.

    `learning_rate` becomes `lr`. An `adam_*` argument that differs from Adam's default goes to the
    rule's `betas`, `beta1`, `beta2` or `eps`, with a warning if the rule has no place for it. One
    that does not differ leaves the rule its own default. `options` override both.

    Given the training arguments alone, it returns `Trainer`'s `optimizer_cls_and_kwargs`.
    """
    if not hasattr(training_arguments, "create_optimizer"):
        rule = _rule(name_or_class)
        _check_arguments(training_arguments, rule)
        keywords, unused = _keywords(training_arguments, rule, options, build := _builder(rule))
        _check_pair(training_arguments, build(**keywords))
        result: Any = rule, keywords
    else:
        result, unused = training_arguments, _set_up(training_arguments, name_or_class, options)
    for message in unused:
        warnings.warn(message, stacklevel=2)
    return result


def _rule(name_or_class: object) -> type[Optimizer]:
    rule = name_or_class
    if isinstance(rule, str):
        rule = MuonAdamW if rule.lower() == "muonadamw" else find(rule)
    if isinstance(rule, type) and issubclass(rule, Optimizer):
        return rule
    advice = ". Give it to Trainer as optimizers=(optimizer, None), and call for_trainer(trainer)"
    given = f"a {type(rule).__name__}{advice}" if isinstance(rule, Optimizer) else repr(rule)
    raise TypeError(f"for_trainer: expected an optimizer's name or class, got {given}")


def _check_arguments(arguments: object, rule: type[Optimizer]) -> None:
    if missing := [x for x in TrainingArguments.__annotations__ if not hasattr(arguments, x)]:
        raise TypeError(
            f"for_trainer: expected a Trainer or TrainingArguments first, got a "
            f"{type(arguments).__name__} without {', '.join(missing)}"
        )
    if issubclass(rule, MuonAdamW):
        raise _needs_the_trainer(rule, "it looks at the model's layers")


def _check_pair(arguments: Any, optimizer: Optimizer) -> None:
    """Refuses what `Trainer` would get wrong with only a class and its keywords."""
    if not isinstance(optimizer, BaseOptimizer):
        return
    if is_averaged(optimizer):
        reason = "Trainer would save the training weights, and not their average"
        raise _needs_the_trainer(type(optimizer), reason)
    group, first = optimizer.param_groups[0], getattr(arguments, "max_grad_norm", None)
    own = group["max_grad_norm"] if group["norm_scope"] == "global" else None
    if own and first and 0 < first < own:
        reason = f"Trainer would clip at its own max_grad_norm={first} first, and never at {own}"
        raise _needs_the_trainer(type(optimizer), reason)


def _needs_the_trainer(rule: type[Optimizer], reason: str) -> ValueError:
    return ValueError(
        f"for_trainer: this {rule.__name__} needs the trainer, since {reason}. Build the Trainer "
        f"first, and call for_trainer(trainer, {rule.__name__!r}, ...)"
    )


def _set_up(trainer: Any, name_or_class: object, options: dict[str, Any]) -> list[str]:
    """Returns the warnings. Mistakes fail now, and the arguments are read again in `train()`."""
    if name_or_class is None:
        if options:
            raise TypeError(f"for_trainer: {', '.join(options)} needs an optimizer's name or class")
        trainer_hooks.attach(trainer, lambda: None, has_own_limit=False)
        return []
    if not issubclass(rule := _rule(name_or_class), BaseOptimizer):
        raise TypeError(
            f"for_trainer: {rule.__module__}.{rule.__name__} is not one of fusestep's optimizers: "
            "give for_trainer the training arguments, and Trainer the pair that it returns"
        )
    if trainer.optimizer is not None:
        raise ValueError(
            "for_trainer: this Trainer has an optimizer already. for_trainer(trainer) keeps it; "
            "for another, build the Trainer anew, without optimizers="
        )
    _, unused = _keywords(trainer.args, rule, options, _builder(rule, trainer))
    prepare = functools.partial(_prepare, trainer, rule, options)
    trainer_hooks.attach(trainer, prepare, has_own_limit="max_grad_norm" in options)
    return unused


def _prepare(trainer: Any, rule: type[Optimizer], options: dict[str, Any]) -> None:
    keywords, _ = _keywords(trainer.args, rule, options, build := _builder(rule, trainer))
    if issubclass(rule, MuonAdamW):
        trainer.optimizer = build(**keywords)
    else:
        trainer.optimizer_cls_and_kwargs = rule, keywords


def _builder(rule: type[Optimizer], trainer: Any = None) -> Callable[..., Optimizer]:
    """A rule is built without parameters, only to be looked at: `Trainer` makes its groups."""
    if issubclass(rule, MuonAdamW):
        return functools.partial(_on_model, trainer, rule)
    return lambda **keywords: rule([{"params": []}], **keywords)


def _on_model(
    trainer: Any, recipe: type[MuonAdamW], /, patterns: Any = None, **keywords: Any
) -> MuonAdamW:
    """Decays what `Trainer` would: mostly the matrices, so only exceptions need their own group."""
    model, decay = trainer.model, trainer.args.weight_decay
    decayed = set(trainer.get_decay_parameter_names(model))
    merged = {"ndim<2": {"weight_decay": 0.0}} | {
        name: {"weight_decay": decay * (name in decayed)}
        for name, param in model.named_parameters()
        if (name in decayed) != (param.dim() > 1)
    }
    for pattern, its in (patterns or {}).items():
        merged[pattern] = merged.pop(pattern, {}) | dict(its)
    return recipe(model, patterns=merged, **{"weight_decay": decay} | keywords)


def _keywords(
    arguments: TrainingArguments,
    rule: type[Optimizer],
    options: dict[str, Any],
    build: Callable[..., Optimizer],
) -> tuple[dict[str, Any], list[str]]:
    """With a warning for each argument that has no place among them."""
    parameters = inspect.signature(rule).parameters
    # Trainer sets up its own Adafactor in this way, since the rule would otherwise choose the rate.
    absolute = _ABSOLUTE_RATE if parameters.keys() >= _ABSOLUTE_RATE.keys() else {}
    keywords = {"lr": arguments.learning_rate} | absolute | options
    built = build(**keywords)  # so that a typo fails now, and not in `train()`
    defaults = built.defaults
    if isinstance(built, MuonAdamW):
        defaults = next(x.defaults for x in built._engine.parts if "betas" in x.defaults)
    _check_weight_decay(rule, defaults, options, arguments.weight_decay)

    changed = {
        argument: value
        for argument, default in _ADAM_DEFAULTS.items()
        if (value := getattr(arguments, argument)) != default
    }
    fields = [name for name in _ARGUMENTS_OF if name in defaults and _fits(name, defaults[name])]
    keywords = {name: _with_arguments(name, defaults[name], changed) for name in fields} | keywords
    build(**keywords)
    return keywords, [
        f"for_trainer: {rule.__name__} has no field that means {argument}, so "
        f"{argument}={value} is not used. Give its own fields by keyword."
        for argument, value in changed.items()
        if not any(argument in _ARGUMENTS_OF[name] for name in fields)
    ]


def _check_weight_decay(
    rule: type[Optimizer], defaults: Mapping[str, Any], options: Mapping[str, Any], decay: float
) -> None:
    """`Trainer` puts its own `weight_decay` into each group, whatever the rule and its keywords."""
    if decay and "weight_decay" not in defaults:
        advice = " and pass decoupled_decay here" * ("decoupled_decay" in defaults)
        raise ValueError(
            f"for_trainer: {rule.__name__} has no weight_decay, but the training arguments have "
            f"weight_decay={decay}. Set it to 0{advice}."
        )
    if options.get("weight_decay", decay) != decay:
        raise ValueError(
            f"for_trainer: Trainer would replace weight_decay={options['weight_decay']} with its "
            f"own {decay}. Set it in the training arguments."
        )


def _fits(name: str, default: object) -> bool:
    """Whether a field has the shape of Adam's. Adafactor's pair of `eps` means something else."""
    members = len(default) if isinstance(default, tuple | list) else 1
    return members >= 2 if name == "betas" else members == 1


def _with_arguments(name: str, default: Any, changed: Mapping[str, float]) -> Any:
    arguments = _ARGUMENTS_OF[name]
    if len(arguments) == 1:
        return changed.get(arguments[0], default)
    return (*map(changed.get, arguments, default), *default[len(arguments) :])

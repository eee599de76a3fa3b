"""The optimizer's class and keywords for Hugging Face's `Trainer`, from its own arguments."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from torch.optim import Optimizer

from fusestep.optim.registry import find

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


def for_trainer(
    training_arguments: TrainingArguments, name_or_class: str | type[Optimizer], **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """`Trainer`'s `optimizer_cls_and_kwargs`, with the rate, betas and eps of its arguments.

        Trainer(model, arguments, optimizer_cls_and_kwargs=for_trainer(arguments, "AdamW"))

    `learning_rate` becomes `lr`. An `adam_*` argument that differs from Adam's default goes to the
    rule's `betas`, `beta1`, `beta2` or `eps`, with a warning if the rule has no place for it. One
    that does not differ leaves the rule its own default. `options` override both.
    """
    rule = find(name_or_class) if isinstance(name_or_class, str) else name_or_class
    if not (isinstance(rule, type) and issubclass(rule, Optimizer)):
        raise TypeError(f"for_trainer: expected an optimizer's name or class, got {rule!r:.80}")
    if missing := [
        x for x in TrainingArguments.__annotations__ if not hasattr(training_arguments, x)
    ]:
        raise TypeError(
            f"for_trainer: expected TrainingArguments first, got a "
            f"{type(training_arguments).__name__} without {', '.join(missing)}"
        )

    # Trainer sets up its own Adafactor in this way, since the rule would otherwise choose the rate.
    arguments = inspect.signature(rule).parameters
    absolute = _ABSOLUTE_RATE if arguments.keys() >= _ABSOLUTE_RATE.keys() else {}
    keywords = {"lr": training_arguments.learning_rate} | absolute | options
    defaults = _checked_defaults(rule, keywords)
    _check_weight_decay(rule, defaults, options, training_arguments.weight_decay)

    changed = {
        argument: value
        for argument, default in _ADAM_DEFAULTS.items()
        if (value := getattr(training_arguments, argument)) != default
    }
    fields = [name for name in _ARGUMENTS_OF if name in defaults and _fits(name, defaults[name])]
    keywords = {name: _with_arguments(name, defaults[name], changed) for name in fields} | keywords
    _checked_defaults(rule, keywords)

    for argument in changed:
        if not any(argument in _ARGUMENTS_OF[name] for name in fields):
            warnings.warn(
                f"for_trainer: {rule.__name__} has no field that means {argument}, so "
                f"{argument}={changed[argument]} is not used. Give its own fields by keyword.",
                stacklevel=2,
            )
    return rule, keywords


def _checked_defaults(rule: type[Optimizer], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Build the optimizer without parameters, so that a typo fails now and not in `train()`."""
    return rule([{"params": []}], **keywords).defaults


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

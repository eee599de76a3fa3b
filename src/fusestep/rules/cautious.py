"""Two masks that any rule can put on its step."""

from typing import Annotated

from torch import Tensor

from fusestep.language.fields import OPTION, Float

Switch = Annotated[bool, OPTION]


def with_caution(direction: Tensor, g: Tensor) -> Tensor:
    """Keeps only the elements that agree with the gradient, scaled up to make good the others.

    Liang et al., "Cautious optimizers: improving training with one line of code" (2024).
    """
    agrees = (direction * g > 0).to(direction.dtype)
    return direction * agrees * (1 / agrees.mean().clamp(min=1e-3))


def decay_cautiously(p: Tensor, direction: Tensor, amount: Float) -> None:
    """Shrinks only the weights that a step along `-direction` does not push away from zero.

    Chen et al., "Cautious weight decay" (2025).
    """
    p -= amount * p * (direction * p >= 0)

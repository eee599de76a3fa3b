"""The kinds of state that many rules have."""

from typing import Annotated

from torch import Tensor

from fusestep.language.states import State

Squares = Annotated[Tensor, State(nonnegative=True)]
Wide = Annotated[Tensor, State(wide=True)]
# A centered variance is a difference of two averages, and narrow storage would leave only noise.
CenteredSquares = Annotated[Tensor, State(nonnegative=True, wide="centered")]
Weights = Annotated[Tensor, State(weights=True)]

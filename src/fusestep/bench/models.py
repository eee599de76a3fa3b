"""The parameter sets that are stepped: their shapes, and tensors with realistic values."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]

_WEIGHT_SIZE, _GRADIENT_SIZE = 0.02, 1e-3


@dataclass(frozen=True)
class Model:
    name: str
    shapes: tuple[Shape, ...]
    ids: int = 0  # the entries of a sparse gradient; 0 for dense ones
    skew: int = 1  # ids are uniform numbers to this power

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


_GPTS = {  # layers, width, vocabulary, context
    "small": (4, 128, 256, 256),
    "distilgpt2": (6, 768, 50257, 1024),
    "gpt2": (12, 768, 50257, 1024),
    "gpt2-xl": (48, 1600, 50257, 1024),
}


def scaled(count: int, scale: float) -> int:
    return max(round(count * scale), 1)


def gpt(name: str, scale: float) -> Model:
    layers, *sizes = _GPTS[name]
    width, vocabulary, context = (scaled(size, math.sqrt(scale)) for size in sizes)
    norm: list[Shape] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    block = norm + linear(1, 3) + linear(1, 1) + norm + linear(1, 4) + linear(4, 1)
    return Model(name, ((vocabulary, width), (context, width), *block * layers, *norm))


def alike(tensors: int, elements: int, name: str = "") -> Model:
    return Model(name or f"{tensors:,} tensors of {elements:,}", ((elements,),) * tensors)


def table(rows: int, ids: int, skewed: bool) -> Model:
    """Skewed, one id of a million takes 3% of the entries."""
    name = f"table of {rows:,} rows, {ids:,} {'skewed' if skewed else 'uniform'} ids"
    return Model(name, ((rows, 64),), ids, skew=4 if skewed else 1)


class Tensors:
    """A model's weights and gradients, which all contenders share."""

    def __init__(self, model: Model, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.device = model, device
        self._generator = torch.Generator(device).manual_seed(0)
        empty = functools.partial(torch.empty, dtype=dtype, device=device)
        self.weights = [empty(shape) for shape in model.shapes]
        self._values = [empty((model.ids, *x[1:]) if model.ids else x) for x in model.shapes]
        # Repeated as often as needed, since drawing each number takes longer than many steps.
        noise = torch.randn(min(model.elements, 1 << 20), generator=self._generator, device=device)
        self._weight_pattern = (noise * _WEIGHT_SIZE).to(dtype)
        self._gradient_pattern = (noise.flip(0) * _GRADIENT_SIZE).to(dtype)
        self.reset_gradients()

    def reset_weights(self) -> None:
        _repeat(self._weight_pattern, self.weights)

    def reset_gradients(self) -> None:
        _repeat(self._gradient_pattern, self._values)

    def gradients(self) -> list[Tensor]:
        """Dense ones are always the same memory. Sparse ones name new rows each time."""
        if not self.model.ids:
            return self._values
        return [
            sparse_gradient(values, shape, self.model.skew, self._generator)
            for values, shape in zip(self._values, self.model.shapes, strict=True)
        ]

    def are_finite(self) -> bool:
        return all(weight.sum().isfinite() for weight in self.weights)


def sparse_gradient(values: Tensor, shape: Shape, skew: int, generator: torch.Generator) -> Tensor:
    """Unsorted and with duplicates, as an embedding's backward pass leaves it."""
    uniform = torch.rand(
        1, len(values), dtype=torch.float64, generator=generator, device=values.device
    )
    ids = (uniform**skew * shape[0]).long()
    return torch.sparse_coo_tensor(ids, values, shape, check_invariants=False)


def _repeat(pattern: Tensor, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        for piece in tensor.view(-1).split(len(pattern)):
            piece.copy_(pattern[: len(piece)])


def hidden_matrices(layers: int, width: int, scale: float) -> Model:
    """A transformer's, without its embeddings and vectors."""
    w = scaled(width, math.sqrt(scale))
    shapes = ((3 * w, w), (w, w), (4 * w, w), (w, 4 * w)) * layers
    return Model(f"{len(shapes)} matrices of width {w}", shapes)


TINY = Model("tiny", ((48, 32), (48,), (48, 48), (48,), (22, 48), (22,)))  # an MLP of 5,000 values

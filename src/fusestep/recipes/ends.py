"""Finds the weights whose results feed no other layer."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusestep.recipes.flows import UNKNOWN, Flow, Origin, either, flow_of
from fusestep.recipes.reading import Reader
from fusestep.recipes.weights import CONVOLUTIONS, TABLES, Weights, is_a

# These end in an output even where a critic or a discriminator reads it.
_JUDGED = re.compile(r"(\b|_)(actor|generator)$")
_OUTPUT = re.compile(
    r"(\b|_)(actor|critic|policy|value|pi|vf|generator|discriminator|heads?|logits|out|output)"
    r"(_(net|network|mean|layer|proj|projection))?\d*$"
)
_NEVER_LAST = {"MultiheadAttention", "RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"}


@dataclass(eq=False)
class _Result(Origin):
    weight: Tensor


@dataclass(eq=False)
class _Stream(Origin):
    """Results that other layers have read, as in the residual stream of a transformer."""

    width: int


class _Piece(NamedTuple):
    """A module or a weight whose place in the model no source shows."""

    name: str
    first: Tensor
    ends: list[Tensor]


class Ends:
    """Follows `forward`, then other methods, and goes by order and widths where those say nothing.

    `found` has the ends, and `doubted` those among them that may be hidden layers after all.
    """

    def __init__(self, model: nn.Module, weights: Weights, matrices: Iterable[Tensor]) -> None:
        self._weights, self._reader = weights, Reader(self)
        self._widths = {x: weights.widths(x) for x in matrices}
        self._own: dict[nn.Module, list[Tensor]] = {}
        for weight in self._widths:
            for holder in weights.holders[weight]:
                self._own.setdefault(holder, []).append(weight)
        self._inside = {
            module: [x for inner in module.modules() for x in self._own.get(inner, ())]
            for module in weights.modules.values()
        }
        self._judged = {x for path, x in weights.modules.items() if _JUDGED.search(path)}
        self._result, self._stream = cache(_Result), cache(_Stream)  # one of each
        self._applied: list[Tensor] = []
        self._known: dict[nn.Module, tuple[list[Tensor], Any]] = {}  # what it applies, and gives
        self._reached: set[Tensor] = set()
        self._hidden: set[Tensor] = set()
        self._settled: set[Tensor] = set()  # ends, whatever reads them later
        self.doubted: set[Tensor] = set()

        self._follow(model, [UNKNOWN], {})
        self._settled |= self._reached - self._hidden - self.doubted
        for module in self._inside:
            self._complete(module)
        self.found = self._settled | (self._reached - self._hidden)
        self.doubted &= self.found - self._settled

    def call(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A list of layers, or a slice of one, runs in order."""
        if isinstance(module, nn.ModuleList) or module not in self._inside:
            return self._chain(module, flow_of(args, kwargs).data)
        return self._follow(module, args, kwargs)

    def call_any(self, modules: list[nn.Module], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Layers that are picked in an unknown way may also be picked one after the other."""
        result, pieces = None, []
        for module in modules:
            start = len(self._applied)
            result = either(result, self.call(module, args, kwargs))
            pieces += self._since(start)
        for piece, following in pairwise(pieces):
            if piece.first is not following.first and self._fits(piece, following):
                self.doubted.update(piece.ends)
        return result

    def product(self, operands: Flow) -> Flow:
        tensors = [x for x in operands.members if isinstance(x, Tensor) and x.dim() > 1]
        weights = [x for x in tensors if x in self._widths]
        return self._apply(weights, operands) if tensors else operands

    def sum(self, terms: Flow) -> Flow:
        """A layer that adds to what other layers have read is hidden, though it be the last."""
        results, hidden = _results(terms), self._hidden
        read = {self._widths[x][1] for x in results if x in hidden}
        read |= {x.width for x in terms.members if isinstance(x, _Stream)}
        if any(self._widths[x][1] in read for x in results if x not in hidden):
            hidden.update(results)
        rest = (x for x in terms.members if not (isinstance(x, _Result) and x.weight in hidden))
        return Flow([*rest, *map(self._stream, sorted(read))])

    def _follow(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        given, start = flow_of(args, kwargs).data, len(self._applied)
        own, inside = self._own.get(module, []), self._inside[module]
        if not inside:
            return args[0] if len(args) == 1 and not kwargs else given
        if is_a(module, TABLES | _NEVER_LAST):
            self._hidden.update(inside)
            return self._apply(inside, UNKNOWN if is_a(module, TABLES) else given)
        if len(own) == len(inside) == 1:
            return self._apply(own, given)
        if module in self._known:
            self._apply(self._known[module][0], given)
            return self._known[module][1]
        forward = inspect.getattr_static(type(module), "forward")
        result = self._reader.read(forward, [module, *args], kwargs)
        if len(self._applied) == start:
            self._hidden.update(_results(given))
            is_chain = is_a(module, {"Sequential"}) and not own
            result = self._chain(module, given) if is_chain else self._complete(module)
        if module in self._judged:
            self._settled |= set(_results(flow_of(result))) & set(inside) - self._hidden
        if self._reached.issuperset(inside):
            self._known[module] = list(dict.fromkeys(self._applied[start:])), result
        return result

    def _apply(self, weights: list[Tensor], given: Flow) -> Flow:
        self._hidden |= set(_results(given)) - set(weights)
        self._applied += weights
        self._reached.update(weights)
        return Flow(map(self._result, weights))

    def _chain(self, modules: nn.Module, flow: Flow) -> Flow:
        for module in modules.children():
            flow = flow_of(self.call(module, [flow], {}))
        return flow

    def _is_unreached(self, module: nn.Module) -> bool:
        return bool(self._inside[module]) and self._reached.isdisjoint(self._inside[module])

    def _complete(self, module: nn.Module) -> Flow:
        """Follows what its `forward` has not reached, and gives the results of that."""
        begin, is_whole = len(self._applied), self._is_unreached(module)
        if names := {name for name, x in module.named_children() if self._is_unreached(x)}:
            for method in _methods(module):
                if not names.isdisjoint(method.__code__.co_names):
                    self._reader.read(method, [module], {})
        is_whole &= len(self._applied) == begin
        pieces: list[_Piece] = []
        for name, child in module.named_children():
            if self._is_unreached(child):
                start = len(self._applied)
                self._follow(child, [UNKNOWN], {})
                pieces += self._since(start, name)
        for weight in self._own.get(module, []) * is_whole:
            self._apply([weight], UNKNOWN)
            name = self._weights.names[weight].removesuffix("/kernel")
            pieces.append(_Piece(re.split("[./]", name)[-1], weight, [weight]))
        self._link(pieces, is_whole)
        return Flow(self._result(x) for x in self._applied[begin:] if x not in self._hidden)

    def _since(self, start: int, name: str = "") -> list[_Piece]:
        """The piece that has been followed since then, if any."""
        applied = self._applied[start:]
        return [_Piece(name, x, [x for x in applied if x not in self._hidden]) for x in applied[:1]]

    def _link(self, pieces: list[_Piece], is_whole: bool) -> None:
        """Pieces are taken to follow each other where their order and widths allow nothing else."""
        for index, piece in enumerate(pieces):
            if _OUTPUT.search(piece.name):
                continue
            earlier, later = pieces[:index], pieces[index + 1 :]
            if any(self._fits(piece, x) and not self._is_beside(piece, x, earlier) for x in later):
                self._hidden.update(piece.ends)
                continue
            is_only_end = is_whole and all(self._hidden.issuperset(x.ends) for x in earlier)
            if later or not (is_only_end or self._fits_nothing(piece)):
                self.doubted.update(piece.ends)

    def _fits(self, first: _Piece, second: _Piece) -> bool:
        """Between a convolution and a linear layer, the positions may be flattened."""
        inputs, is_flat = self._widths[second.first][0], not self._is_convolution(second.first)
        return any(
            inputs == outputs or (is_flat and self._is_convolution(end) and not inputs % outputs)
            for end in first.ends
            if (outputs := self._widths[end][1])
        )

    def _fits_nothing(self, piece: _Piece) -> bool:
        """Outside a layer of its own, either side of a weight may be the outputs."""
        is_bare = len(self._own[self._weights.owner(piece.first)]) > 1
        outputs = {x for end in piece.ends for x in self._widths[end][not is_bare :]}
        return outputs.isdisjoint(inputs for inputs, _ in self._widths.values())

    def _is_convolution(self, weight: Tensor) -> bool:
        return is_a(self._weights.owner(weight), CONVOLUTIONS)

    def _is_beside(self, piece: _Piece, other: _Piece, earlier: list[_Piece]) -> bool:
        """Whether both could read one earlier piece. Those that are numbered in a row do not."""
        stems = {re.sub(r"_?\d+$", "", x.name) for x in (piece, other)}
        is_alike = self._widths[piece.first][0] == self._widths[other.first][0]
        return is_alike and len(stems) > 1 and any(self._fits(x, other) for x in earlier)


def _results(flow: Flow) -> list[Tensor]:
    return [x.weight for x in flow.members if isinstance(x, _Result)]


def _methods(module: nn.Module) -> list[FunctionType]:
    found = {name: x for kind in type(module).__mro__[::-1] for name, x in vars(kind).items()}
    return [x for name, x in found.items() if isinstance(x, FunctionType) and name != "__init__"]

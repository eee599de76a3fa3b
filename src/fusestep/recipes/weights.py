"""Where each of a model's parameters lies, and how its dimensions are to be read."""

import math
import re
from typing import Any

from torch import Tensor, nn

TABLES = {"Embedding", "EmbeddingBag", "EmbeddingBags"}
_TRANSPOSED_CONVOLUTIONS = {f"ConvTranspose{dims}d" for dims in (1, 2, 3)}
CONVOLUTIONS = {f"Conv{dims}d" for dims in (1, 2, 3)} | _TRANSPOSED_CONVOLUTIONS
LISTS = {"ParameterList", "ParameterDict", "ParametrizationList"}

KERAS_KERNEL = re.compile(r"/\w*kernel$")
_EXPERT_COUNT = re.compile(r"(^|_)(n|num)_(\w+_)?experts$")


class Weights:
    """Goes by the modules' own names, since a wrapper may give the parameters others."""

    def __init__(self, model: nn.Module) -> None:
        for module in list(model.modules()):
            module.named_parameters()  # which is when a layer of Keras registers its own
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        places: dict[Tensor, list[tuple[str, str]]] = {}  # the path of a layer, and a name
        for path, module in self.modules.items():
            for name, param in nn.Module.named_parameters(module, path, recurse=False):
                places.setdefault(param, []).append((self._layer_at(path), name))
        self.names: dict[Tensor, str] = {}
        self.holders: dict[Tensor, list[nn.Module]] = {}  # several, if it is tied
        for weight, found in places.items():
            paths, names = zip(*_innermost(found), strict=True)
            self.names[weight] = names[0]
            self.holders[weight] = list(dict.fromkeys(self.modules[x] for x in paths))

    def owner(self, param: Tensor) -> nn.Module:
        return self.holders[param][0]

    def _layer_at(self, path: str) -> str:
        """A list of parameters holds them for the module around it."""
        if not is_a(self.modules[path], LISTS):
            return path
        return re.sub(r"\.?(parametrizations\.)?[^.]+$", "", path, count=1)

    def shape(self, param: Tensor) -> dict[str, Any]:
        """The fields that tell Muon how to read it."""
        owner = self.owner(param)
        if param.dim() == 3 and not is_a(owner, CONVOLUTIONS):
            fields: dict[str, Any] = {"matrices": "stack"}
        else:
            fields = {"split": count} if (count := _experts_in(param, owner)) > 1 else {}
        is_transposed = _has_inputs_first(owner) or KERAS_KERNEL.search(self.names[param])
        return fields | ({"transposed": True} if is_transposed else {})

    def widths(self, param: Tensor) -> tuple[int, int]:
        """The numbers of its layer's inputs and outputs."""
        owner = self.owner(param)
        if is_a(owner, CONVOLUTIONS):
            sides = param.shape[1] * getattr(owner, "groups", 1), param.shape[0]
        else:
            sides = param.shape[-1], math.prod(param.shape[-2:-1])
        return sides[::-1] if is_a(owner, TABLES) or "transposed" in self.shape(param) else sides


def kinds(module: nn.Module) -> list[str]:
    """The names of its classes. A scripted or traced module keeps only the first."""
    scripted = getattr(module, "original_name", None)
    return [scripted] if isinstance(scripted, str) else [x.__name__ for x in type(module).__mro__]


def is_a(module: nn.Module, names: set[str]) -> bool:
    return not names.isdisjoint(kinds(module))


def _innermost(places: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A module that lists another's weights again does not share them."""
    direct = [(path, x) for path, x in places if path == x.rpartition(".")[0]] or places
    outer = {a for a, _ in direct for b, _ in direct if b.startswith(f"{a}.") or (b and not a)}
    return [x for x in direct if x[0] not in outer]


def _experts_in(param: Tensor, owner: nn.Module) -> int:
    """DBRX's lie one below the other, in several tensors of one shape. A router has just one."""
    counts = [x for key, x in vars(owner).items() if _EXPERT_COUNT.search(key) and type(x) is int]
    if not counts or param.dim() != 2:
        return 1
    alike = sum(x.shape == param.shape for x in owner.parameters(recurse=False))
    return next((x for x in counts if alike > 1 and 0 < x < len(param) and not len(param) % x), 1)


def _has_inputs_first(module: nn.Module) -> bool:
    """So do GPT-2's `Conv1D`, which is a linear layer, and the experts of GPT-OSS and Llama 4."""
    stacks = {name: x.shape for name, x in module.named_parameters(recurse=False) if x.dim() == 3}
    if stacks.keys() >= {"gate_up_proj", "down_proj"}:
        return stacks["gate_up_proj"][2] == 2 * stacks["down_proj"][1]
    is_gpt2_layer = kinds(module)[0] == "Conv1D" and hasattr(module, "nf")
    return is_gpt2_layer or is_a(module, _TRANSPOSED_CONVOLUTIONS)

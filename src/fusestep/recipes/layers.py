"""Tells from a model's modules and names what each parameter is. In doubt, it is no matrix."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

HIDDEN, EXPERTS = "hidden matrix", "stack of matrices"

_TRANSPOSED_CONVOLUTIONS = {f"ConvTranspose{dims}d" for dims in (1, 2, 3)}
_CONVOLUTIONS = {f"Conv{dims}d" for dims in (1, 2, 3)} | _TRANSPOSED_CONVOLUTIONS
_LINEAR = {"Linear", *_CONVOLUTIONS}

# Each is searched for in a dotted name.
_HEAD = re.compile(
    r"(\b|_)(head|classifier|classifier_distill)$"
    r"|\b(score|qa_outputs|seq_relationship|bbox_predictor|(text|visual|audio)_projection)$"
)
_ATTENTION = re.compile(r"(\b|_)(multi|single|sa|attn|attention)_head$")
_EMBEDDING = re.compile(r"(\b|_)emb", re.IGNORECASE)
_ELEMENTWISE = re.compile(r"bias\w*$")
_WEIGHT = re.compile(r"(weight|proj|kernel|lora)\w*$|\bw\d$|expert|lora_|parametrizations\.weight")


class Layers:
    """Goes by the modules' own names, since a wrapper may give the parameters others."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._names: dict[Tensor, str] = {}
        self._holders: dict[Tensor, set[nn.Module]] = {}
        self._contents: dict[nn.Module, list[str]] = {}
        for path, module in self._modules.items():
            self._contents[module] = [name for name, _ in module.named_parameters()]
            for name, param in nn.Module.named_parameters(module, path, recurse=False):
                self._names.setdefault(param, name)
                self._holders.setdefault(param, set()).add(module)
        self._of_heads = {param for head in self._heads() for param in head.parameters()}

    def role(self, param: Tensor) -> str:
        name, owner = self._names[param], self._owner(param)
        is_norm = _kinds(owner)[0].endswith("Norm")
        if param.dim() < 2 or is_norm or _ELEMENTWISE.search(name) or param.is_complex():
            return "complex" if param.is_complex() else "vector"
        if len(self._holders[param]) > 1:
            return "tied"
        if param in self._of_heads:
            return "output head"
        if _is_a(owner, {"Embedding", "EmbeddingBag"}) or self._is_named_embedding(name):
            return "embedding"
        is_grouped = _is_a(owner, _CONVOLUTIONS) and getattr(owner, "groups", 1) != 1
        if is_grouped and param.shape[1] == 1:
            return "depthwise filters"
        is_stack = "matrices" in self.shape(param)
        if 1 in (param.shape[-2:] if is_stack else (len(param), math.prod(param.shape[1:]))):
            return "vector"
        if not _WEIGHT.search(name):
            return "no layer's weight"
        return EXPERTS if is_stack else HIDDEN

    def shape(self, param: Tensor) -> dict[str, Any]:
        """The fields that tell Muon how to read it."""
        owner = self._owner(param)
        is_stack = param.dim() == 3 and not _is_a(owner, _CONVOLUTIONS)
        fields: dict[str, Any] = {"matrices": "stack"} if is_stack else {}
        return fields | ({"transposed": True} if _has_inputs_first(owner) else {})

    def _owner(self, param: Tensor) -> nn.Module:
        name = self._names[param]
        return self._modules[re.sub(r"\.?(parametrizations\.\w+\.)?[^.]+$", "", name, count=1)]

    def _heads(self) -> list[nn.Module]:
        """Those that the model declares or names so, or else its last layer."""
        named = (x for x in self._modules if _HEAD.search(x) and not any(self._blocks_around(x)))
        heads = [self._modules[x] for x in named if not _is_attention(x, self._modules[x])]
        for module in self._modules.values():
            declared = getattr(module, "get_output_embeddings", lambda: None)()
            heads += [declared] if isinstance(declared, nn.Module) else []
        heads = [x for x in heads if any(param.dim() > 1 for param in x.parameters())]
        last = [name for name, x in self._modules.items() if _is_a(x, _LINEAR)][-1:]
        return heads or [self._modules[x] for x in last if not any(self._blocks_around(x))]

    def _is_named_embedding(self, name: str) -> bool:
        """The whole name is asked first, since finding the blocks is slow among many experts."""
        return bool(_EMBEDDING.search(name) and _EMBEDDING.search(self._near_name(name)))

    def _near_name(self, name: str) -> str:
        """From its list of blocks on, since a whole transformer may be called an embedder."""
        for block in self._blocks_around(name):
            has_layers = any("." in x for x in self._contents[self._modules[block]])
            if has_layers and block.rpartition(".")[2].isdigit():
                return name[len(block.rpartition(".")[0].rpartition(".")[0]) :]
        return name

    def _blocks_around(self, name: str) -> Iterator[str]:
        """The modules that hold it, and have a sibling with the same parameters' names."""
        while name := name.rpartition(".")[0]:
            block, parent = self._modules[name], self._modules[name.rpartition(".")[0]]
            if sum(self._contents[x] == self._contents[block] for x in parent.children()) > 1:
                yield name


def _kinds(module: nn.Module) -> list[str]:
    """The names of its classes. A scripted or traced module keeps only the first."""
    scripted = getattr(module, "original_name", None)
    return [scripted] if isinstance(scripted, str) else [x.__name__ for x in type(module).__mro__]


def _is_a(module: nn.Module, kinds: set[str]) -> bool:
    return not kinds.isdisjoint(_kinds(module))


def _is_attention(name: str, module: nn.Module) -> bool:
    return "Attention" in _kinds(module)[0] or bool(_ATTENTION.search(name))


def _has_inputs_first(module: nn.Module) -> bool:
    """So do GPT-2's `Conv1D`, which is a linear layer, and the experts of GPT-OSS and Llama 4."""
    stacks = {name: x.shape for name, x in module.named_parameters(recurse=False) if x.dim() == 3}
    if stacks.keys() >= {"gate_up_proj", "down_proj"}:
        return stacks["gate_up_proj"][2] == 2 * stacks["down_proj"][1]
    is_gpt2_layer = _kinds(module)[0] == "Conv1D" and hasattr(module, "nf")
    return is_gpt2_layer or _is_a(module, _TRANSPOSED_CONVOLUTIONS)

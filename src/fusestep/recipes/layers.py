"""Tells from a model's structure and names what each parameter is."""

import functools
import math
import re
from collections.abc import Iterator

from torch import Tensor, nn

from fusestep.recipes.ends import Ends
from fusestep.recipes.weights import CONVOLUTIONS, KERAS_KERNEL, TABLES, Weights, is_a, kinds

HIDDEN, EXPERTS = "hidden matrix", "stack of matrices"
HEAD, DOUBTED = "output head", "perhaps an output head"

_DECLARES = ("get_output_embeddings", "get_classifier")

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
    def __init__(self, model: nn.Module) -> None:
        self.weights = weights = Weights(model)
        self._modules, self._names = weights.modules, weights.names
        self._contents = {
            module: [name for name, _ in module.named_parameters()]
            for module in self._modules.values()
        }
        self._twins = functools.cache(self._find_twins)
        self._of_heads = {param for head in self._heads() for param in head.parameters()}
        self._ends = Ends(model, weights, [x for x in self._names if self._is_layer(x)])
        # The models of Transformers and timm say what their heads are, so nobody is asked again.
        known = (x for x in self._modules.values() if any(hasattr(type(x), y) for y in _DECLARES))
        self._declared = {param for x in known for param in x.parameters()}

    def role(self, param: Tensor) -> str:
        name, owner = self._names[param], self.weights.owner(param)
        if self._is_elementwise(param) or param.is_complex():
            return "complex" if param.is_complex() else "vector"
        if len(self.weights.holders[param]) > 1:
            return "tied"
        if param in self._of_heads:
            return HEAD
        if is_a(owner, TABLES) or self._is_named_embedding(name):
            return "embedding"
        is_grouped = is_a(owner, CONVOLUTIONS) and getattr(owner, "groups", 1) != 1
        if is_grouped and param.shape[1] == 1:
            return "depthwise filters"
        if self._has_outputs_last(param):
            return "kernel with its outputs last"
        is_stack = "matrices" in (shape := self.weights.shape(param))
        if 1 in (param.shape[-2:] if is_stack else (len(param), math.prod(param.shape[1:]))):
            return "vector"
        if not (_WEIGHT.search(name) or "split" in shape):
            return "no layer's weight"
        if param in self._ends.found and not self._is_in_last_block(param):
            if param not in self._ends.doubted:
                return HEAD
            if param not in self._declared:
                return DOUBTED
            if not any(self._blocks_around(name)):
                return HEAD
        return EXPERTS if is_stack or "split" in shape else HIDDEN

    def _is_elementwise(self, param: Tensor) -> bool:
        is_norm = kinds(self.weights.owner(param))[0].endswith("Norm")
        return param.dim() < 2 or is_norm or bool(_ELEMENTWISE.search(self._names[param]))

    def _is_layer(self, param: Tensor) -> bool:
        name = self._names[param]
        is_weight = _WEIGHT.search(name) and not name.endswith(("weight_g", "original0"))
        return bool(is_weight) and not (
            self._is_elementwise(param) or self._has_outputs_last(param)
        )

    def _has_outputs_last(self, param: Tensor) -> bool:
        """Muon cannot read such a tensor as one matrix."""
        return param.dim() > 2 and bool(KERAS_KERNEL.search(self._names[param]))

    def _heads(self) -> list[nn.Module]:
        """Those that the model declares or names so."""
        named = (x for x in self._modules if _HEAD.search(x) and not any(self._blocks_around(x)))
        heads = [self._modules[x] for x in named if not _is_attention(x, self._modules[x])]
        for module in self._modules.values():
            declared = getattr(module, "get_output_embeddings", lambda: None)()
            heads += [declared] if isinstance(declared, nn.Module) else []
        return heads

    def _is_in_last_block(self, param: Tensor) -> bool:
        """Of a backbone, where the same weight of an earlier block is hidden."""
        name = self._names[param]
        for path in self._blocks_around(name):
            block = self._modules[path]
            place = next(i for i, x in enumerate(block.parameters()) if x is param)
            is_plain = type(block) is nn.Sequential and self.weights.owner(param) in block
            if not is_plain and sum(map(self._is_layer, block.parameters())) > 1:
                others = (list(x.parameters())[place] for x in self._twins(path))
                if any(x.shape == param.shape and x not in self._ends.found for x in others):
                    return True
        return False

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
        """The modules that hold it, and have a twin."""
        while name := name.rpartition(".")[0]:
            if len(self._twins(name)) > 1:
                yield name

    def _find_twins(self, path: str) -> list[nn.Module]:
        """The module, and its siblings with the same parameters' names."""
        contents, parent = self._contents[self._modules[path]], path.rpartition(".")[0]
        return [x for x in self._modules[parent].children() if self._contents[x] == contents]


def _is_attention(name: str, module: nn.Module) -> bool:
    return "Attention" in kinds(module)[0] or bool(_ATTENTION.search(name))

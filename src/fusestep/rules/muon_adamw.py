"""Muon for a model's hidden matrices, and AdamW for its other parameters."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusestep.combined import Combined
from fusestep.groups import param_groups
from fusestep.language.fields import Float
from fusestep.rules.adam import AdamW
from fusestep.rules.muon import Muon

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Each is searched for in a whole dotted name.
_HEAD = re.compile(r"(\b|_)head$|\b(classifier|score|qa_outputs)$")
_ATTENTION = re.compile(r"(\b|_)(multi|single|sa|attn|attention)_head$")
_EMBEDDING = re.compile(r"(\b|_)emb", re.IGNORECASE)
_ELEMENTWISE = re.compile(r"bias\w*$")
_WEIGHT = re.compile(r"(weight|proj|kernel|lora)\w*$|\bw\d$|expert|lora_|parametrizations\.weight")

_HIDDEN, _EXPERTS = "hidden matrix", "stack of matrices"


class Choice(NamedTuple):
    rule: str
    reason: str


class MuonAdamW(Combined):
    """Muon for the hidden matrices of a model, and AdamW for the others, at one rate.

        MuonAdamW(model, lr=1e-3, max_grad_norm=1.0)

    AdamW gets embeddings, the output head, tied weights and vectors. Muon's step is scaled to the
    size of AdamW's, so a rate and a decay that suit AdamW are the place to start. `choices` has
    each parameter's rule and the reason, and printing the optimizer shows them.

    Args:
        muon: Patterns of matrices that go to Muon anyway, as `param_groups` reads patterns.
        adamw: Patterns of parameters that go to AdamW anyway. These win.
        patterns: Options for some parameters, as in `{"*.qkv.weight": {"split": 3}}`.
        rule: `Muon` or a subclass, such as `NorMuon`.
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
        muon: str | Iterable[str] = (),
        adamw: str | Iterable[str] = (),
        patterns: Mapping[str, Mapping[str, Any]] | None = None,
        rule: type[Muon] = Muon,
        **options: Any,
    ) -> None:
        _check_model(model)
        layers, for_muon, for_adamw = _Layers(model), _matches(model, muon), _matches(model, adamw)
        self.choices: dict[str, Choice] = {}
        groups: dict[Any, dict[Any, dict[str, Any]]] = {rule: {}, AdamW: {}}
        for index, given in enumerate(param_groups(model, patterns or {})):
            for name, param in zip(given.pop("param_names"), given.pop("params"), strict=True):
                reason = layers.role(name, param)
                is_muon = reason in (_HIDDEN, _EXPERTS)
                if param in for_adamw or (param in for_muon and param.dim() > 1):
                    is_muon, reason = param not in for_adamw, "named by a pattern"
                its_rule, shape = (rule, layers.shape(name, param)) if is_muon else (AdamW, {})
                self.choices[name] = Choice(its_rule.__name__, reason)
                group = {"params": [], "param_names": [], **shape, **_for(its_rule, rule, given)}
                group = groups[its_rule].setdefault((index, *shape), group)
                group["params"].append(param)
                group["param_names"].append(name)
        options |= {"lr": lr, "weight_decay": weight_decay, "betas": betas}
        own: dict[Any, Any] = {rule: {"adjust_lr_fn": adjust_lr_fn}, AdamW: {"eps": eps}}
        used = [(x, list(its.values())) for x, its in groups.items() if its]
        super().__init__(*(x(its, **own[x], **_for(x, rule, options)) for x, its in used))

    def __repr__(self) -> str:
        """Layers that differ only in their number share a line."""
        lines: dict[Choice, dict[str, None]] = {}
        for name, choice in self.choices.items():
            lines.setdefault(choice, {})[re.sub(r"(?<=\.)\d+(?=\.)", "*", name)] = None
        text = (f"  {x.rule}, {x.reason}: {', '.join(lines[x])}\n" for x in sorted(lines))
        return f"{type(self).__name__} (\n{''.join(text)})"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"choices": self.choices}


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"MuonAdamW takes the model itself, to look at its layers, got {type(model).__name__}"
        )
    if any(type(x).__name__ == "FullyShardedDataParallel" for x in model.modules()):
        raise ValueError("MuonAdamW: FSDP1 flattens the matrices: use FSDP2 (fully_shard)")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"MuonAdamW: {name} is lazy and has no shape yet; run the model once")


def _matches(model: nn.Module, patterns: str | Iterable[str]) -> set[Tensor]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    groups = param_groups(model, {pattern: {"matches": True} for pattern in listed})
    return {param for group in groups if "matches" in group for param in group["params"]}


def _for(rule: type, muon: type[Muon], options: Mapping[str, Any]) -> dict[str, Any]:
    """Without what only the other rule takes. What neither does stays, and so gets its error."""
    own, other = (inspect.signature(x).parameters for x in (rule, muon if rule is AdamW else AdamW))
    return {key: value for key, value in options.items() if key in own or key not in other}


class _Layers:
    """Tells from a model's modules and names what each parameter is. In doubt, it is no matrix."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self._owners: dict[Tensor, set[nn.Module]] = {}
        for module in model.modules():
            for param in module.parameters(recurse=False):
                self._owners.setdefault(param, set()).add(module)
        self._of_heads = {param for head in self._heads() for param in head.parameters()}

    def role(self, name: str, param: Tensor) -> str:
        owner = self._owner(name)
        is_convolution = isinstance(owner, _CONVOLUTIONS)
        is_elementwise = _ELEMENTWISE.search(name) or type(owner).__name__.endswith("Norm")
        if param.dim() < 2 or is_elementwise or param.is_complex():
            return "complex" if param.is_complex() else "vector"
        if len(self._owners[param]) > 1:
            return "tied"
        if param in self._of_heads:
            return "output head"
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _EMBEDDING.search(name):
            return "embedding"
        if is_convolution and owner.groups != 1 and param.shape[1] == 1:
            return "depthwise filters"
        is_stack = "matrices" in self.shape(name, param)
        if 1 in (param.shape[-2:] if is_stack else (len(param), math.prod(param.shape[1:]))):
            return "vector"
        if not _WEIGHT.search(name):
            return "no layer's weight"
        return _EXPERTS if is_stack else _HIDDEN

    def shape(self, name: str, param: Tensor) -> dict[str, Any]:
        """The fields that tell Muon how to read it."""
        owner = self._owner(name)
        if param.dim() == 3 and not isinstance(owner, _CONVOLUTIONS):
            return {"matrices": "stack"}
        return {"transposed": True} if _is_gpt2_layer(owner) else {}

    def _owner(self, name: str) -> nn.Module:
        return self._modules[re.sub(r"\.?(parametrizations\.\w+\.)?[^.]+$", "", name, count=1)]

    def _heads(self) -> list[nn.Module]:
        """Those that the model declares or names so, or else its last layer."""
        named = (x for x in self._modules if _HEAD.search(x) and not self._is_in_a_block(x))
        heads = [self._modules[x] for x in named if not _is_attention(x, self._modules[x])]
        for module in self._modules.values():
            declared = getattr(module, "get_output_embeddings", lambda: None)()
            heads += [declared] if isinstance(declared, nn.Module) else []
        kinds = (nn.Linear, *_CONVOLUTIONS)
        last = [name for name, x in self._modules.items() if isinstance(x, kinds)][-1:]
        return heads or [self._modules[name] for name in last if not self._is_in_a_block(name)]

    def _is_in_a_block(self, name: str) -> bool:
        """Whether it lies within one of several modules that have the same parameters' names."""

        def names(module: nn.Module) -> list[str]:
            return [x for x, _ in module.named_parameters()]

        while name := name.rpartition(".")[0]:
            block, parent = self._modules[name], self._modules[name.rpartition(".")[0]]
            if sum(names(x) == names(block) for x in parent.children()) > 1:
                return True
        return False


def _is_attention(name: str, module: nn.Module) -> bool:
    return "Attention" in type(module).__name__ or bool(_ATTENTION.search(name))


def _is_gpt2_layer(module: nn.Module) -> bool:
    """The `Conv1D` of transformers is a linear layer whose weight is stored as (in, out)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")

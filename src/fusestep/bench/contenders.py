"""The work to be timed, and the optimizers that can do it."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.bench.models import Model
from fusestep.bench.results import OURS
from fusestep.check.foreign_classes import imported
from fusestep.optim.optimizer import Optimizer


@dataclass(frozen=True)
class Work:
    rule: type[Optimizer]
    model: Model
    dtype: torch.dtype = torch.float32
    arguments: Mapping[str, Any] = field(default_factory=dict)  # that every contender takes
    storage: Mapping[str, Any] = field(default_factory=dict)  # that only fusestep takes
    max_grad_norm: float | None = None
    churn: bool = False  # new gradient tensors and a new rate at every step
    missing: float = 0.0  # with churn: the chance that a tensor has no gradient at a step
    sharded: bool = False

    @property
    def options(self) -> dict[str, Any]:
        clipping = {"max_grad_norm": self.max_grad_norm} if self.max_grad_norm else {}
        return {**self.arguments, **self.storage, **clipping}


class Stepper(NamedTuple):
    optimizer: torch.optim.Optimizer
    step: Callable[[], object]


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Work, list[Tensor]], Stepper]
    package: str = "torch"
    needs_cuda: bool = False
    needs_cpu: bool = False
    eight_bit: bool = False  # its state, whatever the work asks for
    compiles: bool = False  # with torch.compile

    def obstacle(self, device: torch.device) -> str | None:
        if not importlib.util.find_spec(self.package):
            return "not installed"
        if self.needs_cpu and device.type != "cpu":
            return "runs only on the CPU"
        return "needs a GPU" if self.needs_cuda and device.type != "cuda" else None


def _ours(work: Work, params: list[Tensor]) -> Stepper:
    optimizer = work.rule(params, **work.options)
    return Stepper(optimizer, optimizer.step)


def with_clipping(work: Work, params: list[Tensor], optimizer: torch.optim.Optimizer) -> Stepper:
    limit = work.max_grad_norm
    if limit is None:
        return Stepper(optimizer, optimizer.step)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, limit)
        optimizer.step()

    return Stepper(optimizer, step)


def _torch(**mode: bool) -> Callable[[Work, list[Tensor]], Stepper]:
    def build(work: Work, params: list[Tensor]) -> Stepper:
        namesake = getattr(torch.optim, work.rule.__name__)
        return with_clipping(work, params, namesake(params, **work.arguments, **mode))

    return build


def _with_norms(work: Work, params: list[Tensor]) -> Stepper:
    optimizer, before = FUSED.build(work, params)[0], [torch.empty_like(x) for x in params]

    @torch.no_grad()
    def step() -> object:
        for copy, param in zip(before, params, strict=True):
            copy.copy_(param)
        optimizer.step()
        pairs = zip(before, params, strict=True)
        return [(p.grad.norm(), p.norm(), old.sub_(p).norm()) for old, p in pairs]  # type: ignore[union-attr]

    return Stepper(optimizer, step)


def _compiled(work: Work, params: list[Tensor]) -> Stepper:
    optimizer, step = _torch()(work, params)
    return Stepper(optimizer, torch.compile(step))


def _adamw(name: str, path: str, **traits: bool) -> Contender:
    """A library's AdamW, given our defaults in place of its own."""
    module, _, class_name = path.rpartition(".")

    def build(work: Work, params: list[Tensor]) -> Stepper:
        keys = ("lr", "betas", "eps", "weight_decay")
        arguments = {key: getattr(work.rule, key) for key in keys} | dict(work.arguments)
        peer = getattr(importlib.import_module(module), class_name)
        return with_clipping(work, params, peer(params, **arguments))

    return Contender(name, build, module.partition(".")[0], **traits)


def reference(package: str, path: str) -> Contender:
    module, _, class_name = path.rpartition(".")

    def build(work: Work, params: list[Tensor]) -> Stepper:
        arguments = {"lr": getattr(work.rule, "lr", None), **work.arguments}
        optimizer = getattr(imported(module), class_name)(params, **arguments)
        if hasattr(optimizer, "train"):
            optimizer.train()
        return with_clipping(work, params, optimizer)

    return Contender(package, build, module.partition(".")[0])


FUSESTEP = Contender(OURS, _ours)
DEFAULT = Contender("torch.optim default", _torch())
FOREACH = Contender("torch.optim foreach", _torch(foreach=True))
FUSED = Contender("torch.optim fused", _torch(fused=True))
WITH_NORMS = Contender("torch.optim fused, and norms by hand", _with_norms)
COMPILED = Contender("torch.compile", _compiled, compiles=True)
HEAVYBALL = _adamw("HeavyBall", "heavyball.AdamW", compiles=True)
OPTIMI = _adamw("optimi", "optimi.AdamW")
FLASHOPTIM = _adamw("FlashOptim", "flashoptim.FlashAdamW", needs_cuda=True, eight_bit=True)
TORCHAO = _adamw("torchao 8-bit", "torchao.optim.AdamW8bit", eight_bit=True, compiles=True)
DEEPSPEED = _adamw("DeepSpeedCPUAdam", "deepspeed.ops.adam.DeepSpeedCPUAdam", needs_cpu=True)
# It has no class of that name, but its AdamC is AdamW while the rate is constant.
PYTORCH_OPTIMIZER = _adamw("pytorch-optimizer", "pytorch_optimizer.AdamC")

REFERENCES = {
    "Adafactor": DEFAULT,
    "AdafactorHF": reference("Transformers", "transformers.optimization.Adafactor"),
    "CAME": reference("came-pytorch", "came_pytorch.CAME"),
    "AdamWScheduleFree": reference("schedulefree", "schedulefree.AdamWScheduleFree"),
    "SGDScheduleFree": reference("schedulefree", "schedulefree.SGDScheduleFree"),
    "Prodigy": reference("prodigyopt", "prodigyopt.Prodigy"),
    "Adopt": reference("timm", "timm.optim.adopt.Adopt"),
    "Adan": reference("timm", "timm.optim.adan.Adan"),
}
BY_NAME = {x.name: x for x in list(globals().values()) if isinstance(x, Contender)}

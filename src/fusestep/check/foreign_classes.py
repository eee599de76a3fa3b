"""Finds the optimizer classes of other packages."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

Class = type[torch.optim.Optimizer]


def installed() -> dict[str, Class]:
    """Those of pytorch-optimizer and timm, under names such as "timm.Adan"."""
    found = {}
    for package, modules in (("pytorch_optimizer", _pytorch_optimizer()), ("timm", _timm())):
        for module in modules:
            for name, x in vars(module).items():
                is_class = inspect.isclass(x) and issubclass(x, torch.optim.Optimizer)
                if is_class and x.__module__.startswith(module.__name__) and name[0] != "_":
                    found[f"{package}.{name}"] = x
    return {name: x for name, x in sorted(found.items()) if not inspect.isabstract(x)}


def _pytorch_optimizer() -> Iterator[ModuleType]:
    if importlib.util.find_spec("pytorch_optimizer"):
        yield importlib.import_module("pytorch_optimizer.optimizer")


def _timm() -> Iterator[ModuleType]:
    folder = _folder_of_timm()
    for path in sorted(folder.glob("[a-z]*.py")) if folder else ():
        with contextlib.suppress(ImportError):
            yield imported(f"timm.optim.{path.stem}")


def _folder_of_timm() -> Path | None:
    spec = importlib.util.find_spec("timm")
    return Path(spec.origin).parent / "optim" if spec and spec.origin else None


def imported(module: str) -> ModuleType:
    """timm's optimizers are taken without the packages around them, which import torchvision."""
    if module.startswith("timm.optim.") and (folder := _folder_of_timm()):
        sys.modules.setdefault("timm_optim", ModuleType("timm_optim")).__path__ = [str(folder)]
        module = module.replace("timm.optim", "timm_optim")
    return importlib.import_module(module)

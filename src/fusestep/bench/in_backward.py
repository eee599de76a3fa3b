"""Whole training steps of a stack of linear layers: forward, backward and the update."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fusestep.bench import goals, memory, models, sharding, timing
from fusestep.bench.check import WrongResult
from fusestep.bench.contenders import FUSED, FUSESTEP, Work
from fusestep.bench.entrant import Candidate, failure_noted_in
from fusestep.bench.results import OURS, Row
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup
from fusestep.bench.trials import Trial
from fusestep.optim.base import BaseOptimizer
from fusestep.rules.adam import AdamW

INSIDE = FUSESTEP
SEPARATE = replace(FUSESTEP, name=f"{OURS}, separate step")
HOOKS = replace(FUSED, name="torch.optim fused, in hooks")


def suite(setup: Setup) -> Iterator[Trial]:
    """a whole training step with AdamW inside backward: time, growth and peak memory"""
    width = models.scaled(768, math.sqrt(setup.session.scale))
    layers = models.Model("24 linear layers", ((4 * width, width), (width, 4 * width)) * 12)
    for tokens in (32, 128, 256, 1024):
        rivals = (SEPARATE, FUSED, HOOKS) if tokens < 1024 else (FUSED,)
        entries = {x.name: Candidate(x, Work(AdamW, layers)) for x in (INSIDE, *rivals)}
        has_target = tokens in (128, 256) and not setup.session.on_gpu
        targets = [goals.speedup(FUSED.name, at_least=1.2 if has_target else None)]
        if HOOKS in rivals:
            targets.append(goals.speedup(HOOKS.name, at_least=1 if has_target else None))
        yield WholeStep(f"AdamW inside backward, {tokens:,} tokens", entries, targets, tokens)

    counts = setup.scaled(400), setup.scaled(4000)
    works = [Work(AdamW, models.Model(f"{x:,} layers", ((16, 16),) * x)) for x in counts]
    entries = {work.model.name: Candidate(INSIDE, work) for work in works}
    before, after = entries
    growth = goals.ratio("growth in time", after, before, at_most=12)
    yield WholeStep("AdamW inside backward at ten times the tensors", entries, [growth], 1)

    narrow = Work(AdamW, layers, torch.bfloat16, storage={"state_dtype": torch.int8})
    with_master = replace(narrow, storage={**narrow.storage, "master_bits": 24})
    formats = {"int8": (narrow, 4.2), "int8, master_bits=24": (with_master, 5.2)}
    yield Peak(
        "AdamW inside backward, beside a backward pass that keeps no gradient",
        {label: Candidate(INSIDE, work) for label, (work, _) in formats.items()},
        [
            goals.figure(
                f"{label}: peak bytes a parameter", "bytes_per_parameter", label, at_most=x
            )
            for label, (_, x) in formats.items()
        ],
        32,
    )


@dataclass
class WholeStep(Trial):
    tokens: int = 1

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        timed = {}
        for label, entry in self.entries.items():
            if entry.admit(rows[label], session.device):
                with failure_noted_in(rows[label]):
                    _check(entry, session.device)
                    tensors = session.tensors(entry.work)
                    tensors.reset_weights()
                    training = _Training(entry, tensors.weights, self.tokens)
                    for _ in range(2):
                        training.step()
                    self._note(training, rows[label], session.device)
                    timed[label] = timing.Timed(training.step)
        self._time(timed, rows, session)

    def _note(self, training: "_Training", row: Row, device: torch.device) -> None:
        """Figures other than the time."""

    def _time(self, timed: dict[str, timing.Timed], rows: dict[str, Row], session: Session) -> None:
        for label, times in timing.take_turns(timed, session.repeats, session.device).items():
            rows[label].update({"seconds": times.median, "quartiles": [times.low, times.high]})


class Peak(WholeStep):
    def _note(self, training: "_Training", row: Row, device: torch.device) -> None:
        held = memory.held_bytes([training.params, [x.state for x in training.optimizers]])
        row["extra_bytes"] = memory.peak_extra_bytes(training.step, device)
        allowed = memory.peak_extra_bytes(training.backward_alone, device)
        row["bytes_per_parameter"] = (held + row["extra_bytes"] - allowed) / row["elements"]

    def _time(self, timed: dict[str, timing.Timed], rows: dict[str, Row], session: Session) -> None:
        """Most processors have no bfloat16 products, so the time would say nothing."""


class _Training:
    def __init__(self, entry: Candidate, weights: Sequence[Tensor], tokens: int) -> None:
        self._contender = entry.contender
        build = functools.partial(entry.contender.build, entry.work)
        # Copies, since a weight that has an alias waits for the end of the block.
        self.params: list[Tensor] = [torch.nn.Parameter(x.clone()) for x in weights]
        first = weights[0]
        self._input = torch.linspace(-1, 1, tokens * first.shape[1]).view(tokens, -1).to(first)
        lists = [[x] for x in self.params] if entry.contender is HOOKS else [self.params]
        self.optimizers = [build(params).optimizer for params in lists]
        if entry.contender is HOOKS:
            for param, optimizer in zip(self.params, self.optimizers, strict=True):
                param.register_post_accumulate_grad_hook(functools.partial(_update, optimizer))

    def loss(self) -> Tensor:
        x = self._input
        for weight in self.params:  # tanh with a gain keeps values from fading into subnormals
            x = torch.tanh(x @ weight.T * (50 / weight.shape[1] ** 0.5))
        return x.square().mean()

    def backward_alone(self) -> None:
        """Drops each gradient: the peak is the largest, its product's workspace and activations."""
        with ExitStack() as stack:
            for param in self.params:
                hook = param.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", None))
                stack.callback(hook.remove)
            self.loss().backward()

    def step(self) -> None:
        optimizer = self.optimizers[0]
        if self._contender is INSIDE and isinstance(optimizer, BaseOptimizer):
            with optimizer.step_in_backward():
                self.loss().backward()
            return
        self.loss().backward()
        if self._contender is not HOOKS:
            _update(optimizer)


def _update(optimizer: torch.optim.Optimizer, *_: object) -> None:
    optimizer.step()
    optimizer.zero_grad()


def _check(entry: Candidate, device: torch.device) -> None:
    """Wherever the update happens, it must be that of the same optimizer's separate step."""
    plain = SEPARATE if entry.contender is INSIDE else FUSED if entry.contender is HOOKS else None
    results = []
    for contender in (entry.contender, plain) if plain else ():
        weight = torch.linspace(-0.02, 0.02, 64 * 64).view(64, 64).to(device, entry.work.dtype)
        training = _Training(Candidate(contender, entry.work), [weight, weight.T.clone()], 4)
        training.step()
        results.append(torch.cat(training.params))
    if results and not torch.equal(*results):
        raise WrongResult("its weights are not those of the separate step")

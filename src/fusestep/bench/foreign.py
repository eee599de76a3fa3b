"""Other libraries' optimizers after `fuse`, against their plain step."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusestep.bench import goals, memory, models, sharding, timing
from fusestep.bench.check import WrongResult
from fusestep.bench.contenders import Work
from fusestep.bench.entrant import failure_noted_in
from fusestep.bench.results import Row
from fusestep.bench.session import Session
from fusestep.bench.setup import Setup
from fusestep.bench.trials import Trial
from fusestep.check.foreign import ForeignComparison, built
from fusestep.check.foreign_classes import Class, installed
from fusestep.fusing.fusion import fuse
from fusestep.rules.adam import AdamW

FUSED, PLAIN = "after fuse", "plain"
_SHAPES = ((64, 128), (33, 70), (257,))
_WARM_STEPS = 3
_MOST_BYTES = 1000  # for each element. Without opt_einsum, an einsum may build an outer product


def suite(setup: Setup) -> Iterator[Trial]:
    """each class of pytorch-optimizer and timm after `fuse`, against its plain step"""
    classes = setup.foreign or installed()
    for model in (setup.large, setup.gpt("small")):
        gains, is_large = list[float](), model == setup.large
        for name, rule in classes.items():
            goal = goals.ratio("speed-up over the plain step", PLAIN, FUSED, at_least=0.9)
            skips_products = is_large and not setup.foreign
            yield _Pair(f"{name}, {model.name}", {}, [goal], rule, model, gains, skips_products)
        if len(classes) > 1:
            bounds = (
                (setup.by_device(5, 2), setup.by_device(85, None)) if is_large else (None, None)
            )
            yield _Summary(f"all classes after fuse, {model.name}", {}, _over(gains, *bounds))


def _over(gains: list[float], median: float | None, twice: int | None) -> list[goals.Goal]:
    def found() -> list[float]:
        if not gains:
            raise KeyError
        return gains

    return [
        goals.Goal("classes", lambda _: len(gains)),
        goals.Goal("median speed-up", lambda _: statistics.median(found()), median),
        goals.Goal("classes twice as fast", lambda _: sum(x >= 2 for x in gains), twice),
        goals.Goal("least speed-up", lambda _: min(found()), 0.9),
    ]


class _Summary(Trial):
    def _measure(self, rows: dict[str, Row], places: Any, session: Session) -> None:
        """Its goals read what the trials before it have found."""


@dataclass
class _Pair(Trial):
    rule: Class = torch.optim.SGD
    model: models.Model = models.Model("", ())  # noqa: RUF009
    gains: list[float] | None = None
    skips_products: bool = False  # whose factors for a large vocabulary would take gigabytes

    def _rows(self) -> dict[str, Row]:
        size = {"tensors": len(self.model.shapes), "elements": self.model.elements}
        rows = {x: Row(label=x, contender=x, status="ok", **size) for x in (FUSED, PLAIN)}  # type: ignore[typeddict-item]
        if obstacle := self._obstacle():
            for row in rows.values():
                row["status"], row["note"] = "skipped", obstacle
        return rows

    def _obstacle(self) -> str | None:
        from torch.utils.flop_counter import FlopCounterMode  # which imports Triton

        params = [torch.nn.Parameter(torch.randn(x)) for x in _SHAPES]
        try:
            optimizer = built(self.rule, params, {})
            with FlopCounterMode(display=False) as counter:
                for _ in range(2):
                    for param in params:
                        param.grad = torch.randn_like(param)
                    optimizer.step()
        except Exception:
            return "it needs more than parameters and gradients"
        elements = sum(x.numel() for x in params)
        if memory.peak_extra_bytes(optimizer.step, params[0].device) > _MOST_BYTES * elements:
            return "its temporaries would not fit in memory"
        has_products = counter.get_total_flops() > 20 * elements
        return "it multiplies matrices" if has_products and self.skips_products else None

    def _measure(
        self, rows: dict[str, Row], places: Mapping[str, sharding.Placer], session: Session
    ) -> None:
        if rows[FUSED]["status"] != "ok":
            return
        with failure_noted_in(rows[FUSED]):
            if not (error := ForeignComparison(self.rule, {}, _SHAPES).error(session.device)) <= 1:
                raise WrongResult(f"it is {error:.3g} times as far from the plain step as is fair")
            timed = {label: self._timed(label, rows[label], session) for label in rows}
            for label, times in timing.take_turns(timed, session.repeats, session.device).items():
                rows[label].update({"seconds": times.median, "quartiles": [times.low, times.high]})
            if self.gains is not None:
                self.gains.append(rows[PLAIN]["seconds"] / rows[FUSED]["seconds"])

    def _timed(self, label: str, row: Row, session: Session) -> timing.Timed:
        """Both step the same weights, with a rate that changes at every step."""
        tensors = session.tensors(Work(AdamW, self.model))
        params = [torch.nn.Parameter(x) for x in tensors.weights]
        tensors.reset_weights()
        optimizer = built(self.rule, params, {})

        def afterwards() -> None:
            tensors.reset_gradients()
            for param, gradient in zip(params, tensors.gradients(), strict=True):
                param.grad = gradient
            for group in (x for x in optimizer.param_groups if isinstance(x.get("lr"), float)):
                group["lr"] *= 0.999

        afterwards()
        timed = timing.Timed((fuse(optimizer) if label == FUSED else optimizer).step, afterwards)
        row["first_step_seconds"], *_ = [
            timing.seconds(timed, session.device) for _ in range(_WARM_STEPS)
        ]
        return timed

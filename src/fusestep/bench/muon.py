"""Muon's whole step on a transformer's matrices."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fusestep.backends.stacks import budget_on
from fusestep.bench import goals, models
from fusestep.bench.check import Habits, WrongResult
from fusestep.bench.contenders import DEFAULT, FUSESTEP, Contender, Stepper, Work
from fusestep.bench.entrant import Candidate, failure_noted_in
from fusestep.bench.results import Row
from fusestep.bench.setup import Setup
from fusestep.bench.sharding import Placer, unsharded
from fusestep.bench.trials import Race, Trial
from fusestep.rules.muon import Muon
from fusestep.rules.newton_schulz import fastest_dtype

_CHECKED_SHAPES = ((96, 32), (32, 32), (33, 70))
_FOR_A_THREAD = 6 << 20  # bytes that `orthogonalize` takes beside the scratch, on small matrices


def _plain_loop(work: Work, params: list[Tensor]) -> Stepper:
    """The formulas, one matrix at a time, in the parameters' dtype."""
    holder = torch.optim.Muon(params)  # of the defaults and the state
    group = holder.defaults
    (a, b, c), lr, momentum = group["ns_coefficients"], group["lr"], group["momentum"]
    holder.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in params})

    @torch.no_grad()
    def step() -> None:
        for p in params:
            assert p.grad is not None
            average = holder.state[p]["momentum_buffer"].lerp_(p.grad, 1 - momentum)
            x, (rows, columns) = p.grad.lerp(average, momentum), p.shape
            x = (x.T if rows > columns else x) / x.norm().clamp(min=group["eps"])
            for _ in range(group["ns_steps"]):
                gram = x @ x.T
                x = a * x + (b * gram + c * (gram @ gram)) @ x
            p.mul_(1 - lr * group["weight_decay"])
            p.add_(x.T if rows > columns else x, alpha=-lr * math.sqrt(max(1, rows / columns)))

    return Stepper(holder, step)


LOOP = Contender("plain float32 loop", _plain_loop)
TORCH = replace(DEFAULT, name="torch.optim.Muon")


class _OnMatrices(Candidate):
    """Checked against the plain loop in float64, since the namesake computes in bfloat16."""

    def admit(self, row: Row, device: torch.device, place: Placer = unsharded) -> Habits | None:
        is_narrow = self.contender is TORCH or (
            self.contender is FUSESTEP and fastest_dtype(device) == torch.bfloat16
        )
        with failure_noted_in(row):
            expected = _moved(LOOP, self.work, torch.device("cpu"), torch.float64)
            found = _moved(self.contender, self.work, device, self.work.dtype)
            error = max((x - y).norm() / y.norm() for x, y in zip(found, expected, strict=True))
            if not error <= (allowed := 0.05 if is_narrow else 1e-3):
                raise WrongResult(
                    f"its update is {error:.2%} off the float64 one; {allowed:.2%} is fair"
                )
            return Habits(spoils_gradients=False)
        return None


def _moved(
    contender: Contender, work: Work, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Where three steps take some small matrices from zero."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.zeros(shape, dtype=dtype, device=device) for shape in _CHECKED_SHAPES]
    step = contender.build(work, params).step
    for _ in range(3):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device, dtype)
        step()
    return [x.to("cpu", torch.float64) for x in params]


def _work(setup: Setup, layers: int, width: int) -> Work:
    return Work(Muon, models.hidden_matrices(layers, width, setup.session.scale))


def _race(work: Work, bounds: dict[Contender, float | None]) -> Race:
    entries = {x.name: _OnMatrices(x, work) for x in (FUSESTEP, *bounds)}
    targets = [goals.speedup(rival.name, at_least=bound) for rival, bound in bounds.items()]
    return Race(f"Muon, {work.model.name}", entries, targets, with_roof=False)


def suite(setup: Setup) -> Iterator[Trial]:
    """Muon against a plain loop and torch.optim.Muon, and its scratch at ten times the layers"""
    if setup.session.on_gpu:
        yield _race(_work(setup, 12, 768), {TORCH: 2, LOOP: None})
    else:
        is_narrow = fastest_dtype(setup.session.device) == torch.bfloat16
        # Without bfloat16 hardware, torch.optim.Muon would take minutes on the wider ones.
        yield _race(_work(setup, 4, 128), {TORCH: 2} if is_narrow else {LOOP: 1.8, TORCH: 20})
        for width in (512, 768):
            rivals = {TORCH: 1.15} if is_narrow else {LOOP: 1.6}
            yield _race(_work(setup, 1, width), {**rivals})

    layers, width = setup.by_device((96, 64), (12, 768))  # which already fill a batch
    works = [_work(setup, setup.scaled(layers) * times, width) for times in (1, 10)]
    entries = {work.model.name: _OnMatrices(FUSESTEP, work) for work in works}
    (before, after), budget = entries, budget_on(setup.session.device)
    most = setup.by_device(budget + _FOR_A_THREAD * torch.get_num_threads(), 4 * budget)
    targets = [
        goals.figure("bytes of scratch and temporaries", "extra_bytes", after, at_most=most),
        goals.ratio("growth in those", after, before, "extra_bytes"),
    ]
    yield Race("Muon at ten times the layers", entries, targets, with_roof=False)

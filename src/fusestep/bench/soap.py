"""SOAP against pytorch-optimizer's, over ten steps, of which one refreshes the bases."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fusestep.bench import contenders, goals, models
from fusestep.bench.check import Habits, WrongResult
from fusestep.bench.contenders import FUSESTEP, Contender, Stepper, Work
from fusestep.bench.entrant import Candidate, failure_noted_in
from fusestep.bench.results import Row
from fusestep.bench.setup import Setup
from fusestep.bench.sharding import Placer, unsharded
from fusestep.bench.trials import Race, Trial
from fusestep.check.oracle import Oracle, wide
from fusestep.rules.projected import SOAP

_STEPS = 10
_FAIR = 0.01  # of the distance moved


def _over_ten_steps(contender: Contender) -> Contender:
    def build(work: Work, params: list[Tensor]) -> Stepper:
        optimizer, step = contender.build(work, params)
        return Stepper(optimizer, lambda: [step() for _ in range(_STEPS)])

    return replace(contender, build=build)


class _OnFullRank(Candidate):
    """Checked on a square matrix, since eigenvectors of equal eigenvalues are arbitrary."""

    def admit(self, row: Row, device: torch.device, place: Placer = unsharded) -> Habits | None:
        if obstacle := self.contender.obstacle(device):
            row["status"], row["note"] = "skipped", obstacle
            return None
        with failure_noted_in(row):
            param, generator = torch.zeros(8, 8, device=device), torch.Generator().manual_seed(0)
            optimizer, oracle = self.contender.build(self.work, [param])[0], Oracle(SOAP([param]))
            for _ in range(_STEPS + 3):
                param.grad = torch.randn(8, 8, generator=generator).to(device)
                oracle.step()
                optimizer.step()
            if not (error := (wide(param) - oracle[param]).norm() / oracle[param].norm()) <= _FAIR:
                raise WrongResult(f"its update is {error:.2%} off the float64 one")
            return Habits(spoils_gradients=False)
        return None


def suite(setup: Setup) -> Iterator[Trial]:
    """ten steps of SOAP, with one refresh, against pytorch-optimizer's"""
    rival = contenders.reference("pytorch-optimizer", "pytorch_optimizer.SOAP")
    side = models.scaled(64, math.sqrt(setup.session.scale))
    for model, bound in (
        (models.Model(f"6 matrices of {side} x {side}", ((side, side),) * 6), 3),
        (models.hidden_matrices(4, 128, setup.session.scale), 1.6),
        (models.hidden_matrices(1, 384, setup.session.scale), 1.3),
    ):
        entries = {
            x.name: _OnFullRank(_over_ten_steps(x), Work(SOAP, model)) for x in (FUSESTEP, rival)
        }
        goal = goals.speedup(rival.name, at_least=setup.by_device(bound, None))
        yield Race(f"ten steps of SOAP, {model.name}", entries, [goal], with_roof=False)

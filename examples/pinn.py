"""A physics-informed network, trained by SOAP and by Adam for the same time, each at its best rate.

It solves u'' = f on [0, 1] with u = 0 at both ends, where the solution is a sum of three sines.
"""

import math
import time
from pathlib import Path
from typing import Annotated, NamedTuple

import plots
import torch
import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import fusestep

FREQUENCIES = (1, 3, 7)
RATES = (3e-3, 1e-2, 3e-2, 1e-1)
OPTIMIZERS = {"Adam": fusestep.Adam, "SOAP": fusestep.SOAP}


class Run(NamedTuple):
    lr: float
    steps: int
    seconds: list[float]
    errors: list[float]


def exact(x: Tensor, derivative: int = 0) -> Tensor:
    """The solution, or for 2 its second derivative."""
    sign = -1 if derivative else 1
    return sum(
        sign * (f * math.pi) ** derivative * (f * math.pi * x).sin() / f for f in FREQUENCIES
    )


class Solution(nn.Sequential):
    def __init__(self, width: int = 64) -> None:
        hidden = [x for _ in range(2) for x in (nn.Linear(width, width), nn.Tanh())]
        super().__init__(nn.Linear(1, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 - x) * super().forward(2 * x - 1)  # which is zero at both ends

    def residual(self, x: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (bend - exact(x.detach(), 2)).square().mean()

    @torch.no_grad()
    def error(self) -> float:
        grid = torch.linspace(0, 1, 1000)[:, None]
        return float((self(grid) - exact(grid)).norm() / exact(grid).norm())


def trained(name: str, lr: float, seconds: float) -> Run:
    """The rate follows a cosine over the time, so that both optimizers finish their schedules."""
    torch.manual_seed(0)
    model = Solution()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=lr, weight_decay=0)
    steps, spent, times, errors = 0, 0.0, [], []
    while spent < seconds:
        start = time.perf_counter()
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * spent / seconds)) / 2
        optimizer.zero_grad()
        model.residual(torch.rand(128, 1, requires_grad=True)).backward()
        optimizer.step()
        steps += 1
        spent += (time.perf_counter() - start) * (steps > 11)  # the first ones compile
        if steps % 20 == 0 or spent >= seconds:
            times.append(spent)
            errors.append(model.error())
    return Run(lr, steps, times, errors)


def main(
    seconds: Annotated[float, typer.Option(help="For each optimizer and rate.")] = 7.0,
    plot: Annotated[Path, typer.Option(help="Where the picture goes.")] = Path("out/pinn.png"),
) -> None:
    table = Table("optimizer", "steps", *(f"{lr:g}" for lr in RATES), caption="Error at each rate.")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in OPTIMIZERS:
        runs = [trained(name, lr, seconds) for lr in RATES]
        best = min(runs, key=lambda run: (math.isnan(run.errors[-1]), run.errors[-1]))
        table.add_row(name, str(best.steps), *(f"{run.errors[-1]:.1e}" for run in runs))
        axes.semilogy(best.seconds, best.errors, label=f"{name} at {best.lr:g}")
    axes.set(xlabel="seconds", ylabel="relative error of the solution")
    axes.grid(alpha=0.3)
    axes.legend()
    Console().print(table)
    plots.save(figure, plot, Console())


if __name__ == "__main__":
    typer.run(main)

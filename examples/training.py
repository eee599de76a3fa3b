"""The training loop of the examples, with a clock on the optimizer."""

import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from torch import Tensor

import fusestep

Model = Callable[[Tensor], Tensor]  # from a batch to its loss


def available_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise typer.BadParameter(str(error)) from error


DeviceOption = Annotated[
    torch.device, typer.Option(parser=available_device, metavar="NAME", help="cpu, cuda, cuda:1...")
]
StepsOption = Annotated[int, typer.Option(min=1, help="Training steps of each run.")]


@dataclass
class Run:
    """The loss and the times of each step. The optimizer's time includes clipping."""

    name: str
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    optimizer_seconds: list[float] = field(default_factory=list)


def clock(device: torch.device) -> float:
    """The time at which the device has done all that was asked of it."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def evaluate(model: Model, batches: Iterable[Tensor]) -> float:
    return fmean(model(batch).item() for batch in batches)


def step(
    run: Run, model: Model, optimizer: torch.optim.Optimizer, batch: Tensor, in_backward: bool
) -> None:
    start = clock(batch.device)
    optimizer.zero_grad()
    loss = model(batch)
    with optimizer.step_in_backward() if in_backward else nullcontext():
        loss.backward()
    before_update = clock(batch.device)
    optimizer.step()  # after a step inside backward, this does nothing
    end = clock(batch.device)

    run.losses.append(loss.item())
    run.step_seconds.append(end - start)
    run.optimizer_seconds.append(end - before_update)


def train(
    name: str,
    model: Model,
    scheduler: fusestep.Scheduler,
    batches: Iterable[Tensor],
    steps: int,
    console: Console,
    in_backward: bool = False,
) -> Run:
    run, optimizer = Run(name), scheduler.optimizer
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(name, total=steps)
        for _, batch in zip(range(steps), batches, strict=False):
            step(run, model, optimizer, batch, in_backward)
            scheduler.step()
            progress.update(task, advance=1, description=f"{name}, loss {run.losses[-1]:.3f}")
    return run


def comparison(results: Iterable[tuple[Run, float, float]]) -> Table:
    """A row for each run, given with its held-out loss before and after."""
    table = Table("optimizer", caption="Held-out loss. Median times, clipping included.")
    for column in ("loss\nbefore", "loss\nafter", "optimizer\nms/step", "whole\nms/step", "share"):
        table.add_column(column, justify="right")
    for run, before, after in results:
        update, step = 1e3 * median(run.optimizer_seconds), 1e3 * median(run.step_seconds)
        times = f"{update:.2f}", f"{step:.1f}", f"{update / step:.1%}"
        table.add_row(run.name, f"{before:.3f}", f"{after:.3f}", *times)
    return table

"""Runs the chosen trials behind a progress bar."""

import gc
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fusestep.bench import machine
from fusestep.bench.results import FORMAT, Report, Result
from fusestep.bench.session import Session
from fusestep.bench.trials import Trial


def run(trials: Sequence[tuple[str, Trial]], session: Session, console: Console) -> Report:
    if session.on_gpu:
        torch.cuda.set_device(session.device)
    report = Report(
        format=FORMAT,
        machine=machine.describe(session),
        scale=session.scale,
        repeats=session.repeats,
        interrupted=False,
        results=[],
    )
    title = TextColumn("{task.description}", markup=False)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), title
    # Drawn only between trials: a thread that animates it would take time from the steps.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(trials))
        for done, (suite, trial) in enumerate(trials):
            progress.update(task, description=trial.title, completed=done, refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(trials)} {trial.title}")
            try:
                rows = trial.run(session)
            except KeyboardInterrupt:
                report["interrupted"] = True
                break
            targets = [goal.judge(rows) for goal in trial.goals]
            report["results"].append(
                Result(suite=suite, title=trial.title, rows=rows, targets=targets)
            )
            gc.collect()  # an optimizer's cycles would keep its state through the next trial
            gc.freeze()  # so that the next collection need not walk through all of PyTorch again
    gc.unfreeze()
    return report

"""Fine-tunes a wide GPT on short batches, where the optimizer is a large part of each step."""

import argparse
import copy
import inspect
from collections import deque
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Annotated

import gpt
import plots
import pytorch_optimizer
import torch
import training
import typer
from corpus import Corpus
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track

import fusestep

LAYERS, SEQUENCES, LR = 4, 2, 1e-4
PRETRAINING_STEPS, HELD_OUT_BATCHES = 30, 16
SMALL_GAIN = 1.15

# In pairs: what people run today, and the same with fusestep.
OPTIMIZERS = {
    "pytorch_optimizer.Yogi": lambda x: pytorch_optimizer.Yogi(x, LR),
    "the same, after fusestep.fuse": lambda x: fusestep.fuse(pytorch_optimizer.Yogi(x, LR)),
    "torch.optim.AdamW, fused": lambda x: torch.optim.AdamW(x, LR, fused=True),
    "fusestep.AdamW": lambda x: fusestep.AdamW(x, LR),
}


def pretrained(width: int, steps: int, device: torch.device, console: Console) -> gpt.GPT:
    model, corpus = gpt.GPT(0, width, LAYERS).to(device), gpt.byte_corpus(None, device)
    optimizer, batches = fusestep.AdamW(model.parameters(), 3e-4), corpus.training_batches(seed=0)
    for batch in track(islice(batches, steps), "Pretraining on prose", steps, console=console):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def verdict(before: training.Run, after: training.Run) -> str:
    own = median(before.optimizer_seconds) / median(after.optimizer_seconds)
    whole = median(before.step_seconds) / median(after.step_seconds)
    remark = " That is a small gain." * (whole < SMALL_GAIN)
    return f"Against {before.name}: the optimizer {own:.1f}x, the whole step {whole:.2f}x.{remark}"


def main(
    steps: training.StepsOption = 80,
    width: Annotated[int, typer.Option(min=gpt.HEADS, help="A multiple of 4.")] = 512,
    device: training.DeviceOption = "cpu",
    plot: Annotated[Path, typer.Option(dir_okay=False)] = Path("out/demo.png"),
) -> None:
    """Pretrain a GPT on Python's documentation, and fine-tune it on code with four optimizers."""
    if width % gpt.HEADS:
        raise typer.BadParameter(f"it must be a multiple of {gpt.HEADS}", param_hint="--width")
    console = Console()
    start = pretrained(width, min(steps, PRETRAINING_STEPS), device, console)
    code = Corpus(list(inspect.getsource(argparse).encode()), gpt.CONTEXT, SEQUENCES, device)
    held_out, models = code.held_out_batches(HELD_OUT_BATCHES), {}
    turns = deque()
    for name, build in OPTIMIZERS.items():
        model = models[name] = copy.deepcopy(start)
        turns.append((training.Run(name), model, build(model.parameters())))
    runs, size = [run for run, *_ in turns], sum(x.numel() for x in start.parameters())

    title = f"Fine-tuning {size:,} parameters on code"
    for batch in track(islice(code.training_batches(seed=0), steps), title, steps, console=console):
        for turn in turns:
            training.step(*turn, batch, in_backward=False)
        turns.rotate()  # whoever follows one that has freed memory pays for page faults

    before = training.evaluate(start, held_out)
    after = (training.evaluate(models[run.name], held_out) for run in runs)
    console.print(training.comparison((run, before, x) for run, x in zip(runs, after, strict=True)))
    for pair in (runs[:2], runs[2:]):
        console.print(verdict(*pair))
    console.print(
        "A rule that PyTorch already fuses has little left to gain. Larger batches gain less too, "
        "since the optimizer's time does not grow with them."
    )
    figure = Figure(layout="constrained")
    plots.draw_losses(figure.subplots(), {run.name: run.losses for run in runs})
    figure.axes[0].legend()
    plots.save(figure, plot, console)


if __name__ == "__main__":
    typer.run(main)

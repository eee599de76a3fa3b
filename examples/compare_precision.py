"""Trains the small GPT in each storage format, and compares the loss with float32's.

Weights and gradients are stored as the format says, but the forward and backward passes compute in
float32. So the optimizer's storage is all that differs, and no bfloat16 hardware is needed.
"""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import gpt
import numpy as np
import plots
import recipes
import torch
import training
import typer
from corpus import Corpus, TextOption
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from torch import Tensor, bfloat16, float32, int8

REFERENCE = "float32"

# The dtype of the weights, and the optimizer's options.
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    REFERENCE: (float32, {}),
    "bfloat16, nearest": (bfloat16, {"rounding": "nearest"}),
    "bfloat16, stochastic": (bfloat16, {}),
    "bfloat16, float32 state": (bfloat16, {"state_dtype": float32}),
    "float32, bfloat16 state": (float32, {"state_dtype": bfloat16}),
    "master_bits=32": (bfloat16, {"master_bits": 32}),
    "master_bits=24": (bfloat16, {"master_bits": 24}),
    "bfloat16, int8 state": (bfloat16, {"state_dtype": int8}),
    "master_bits=24, int8 state": (bfloat16, {"master_bits": 24, "state_dtype": int8}),
}


@dataclass
class Trial:
    losses: list[float]
    held_out_loss: float
    bytes_per_parameter: float  # of the weight, its gradient and its state


def run_trial(
    rule: str, name: str, seed: int, corpus: Corpus, steps: int, lr: float, console: Console
) -> Trial:
    dtype, options = FORMATS[name]
    model = gpt.GPT(seed).to(corpus.device, dtype)
    settings = recipes.SETTINGS[rule] | options | {"lr": lr, "seed": seed}
    optimizer = recipes.for_model(rule, model, **settings)

    def in_float32(batch: Tensor) -> Tensor:
        weights = {key: weight.float() for key, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, batch)

    scheduler, batches = recipes.schedule(optimizer, steps), corpus.training_batches(seed)
    run = training.train(f"{name}, seed {seed}", in_float32, scheduler, batches, steps, console)
    optimizer.eval()  # the averaged weights, if the rule has any
    loss = training.evaluate(in_float32, corpus.held_out_batches(gpt.HELD_OUT_BATCHES))
    state_bytes = optimizer.state_spec().bytes / sum(p.numel() for p in model.parameters())
    return Trial(run.losses, loss, 2 * dtype.itemsize + state_bytes)


def gaps(trials: list[Trial], references: list[Trial]) -> list[float]:
    """Each seed's loss over float32's with the same seed, in percent."""
    pairs = zip(trials, references, strict=True)
    return [100 * (one.held_out_loss / other.held_out_loss - 1) for one, other in pairs]


def tabulate(results: dict[str, list[Trial]]) -> Table:
    table = Table("format", caption="Held-out loss. The spread is the highest less the lowest.")
    for column in ("bytes per\nparameter", "mean\nloss", "spread", "gap to\nfloat32", "worst\ngap"):
        table.add_column(column, justify="right")
    for name, trials in results.items():
        losses, gap = [x.held_out_loss for x in trials], gaps(trials, results[REFERENCE])
        table.add_row(
            name,
            f"{trials[0].bytes_per_parameter:.1f}",
            f"{fmean(losses):.4f}",
            f"{max(losses) - min(losses):.4f}",
            f"{fmean(gap):+.2f}%",
            f"{max(gap):+.2f}%",
        )
    return table


def draw(results: dict[str, list[Trial]], title: str) -> Figure:
    figure = Figure(figsize=(10, 3.8), dpi=90, layout="constrained")
    figure.suptitle(title)
    left, right = figure.subplots(1, 2)
    curves = {name: np.mean([x.losses for x in trials], axis=0) for name, trials in results.items()}
    plots.draw_losses(left, {name: curve - curves[REFERENCE] for name, curve in curves.items()})
    left.set(ylabel="training loss above float32's (nats per byte)")
    for name, trials in results.items():
        right.plot(gaps(trials, results[REFERENCE]), [name] * len(trials), "o", alpha=0.7)
    right.axvline(0, color="gray", linewidth=0.8)
    right.set(xlabel="held-out loss above float32's (%), by seed")
    right.invert_yaxis()
    right.grid(alpha=0.3)
    return figure


def main(
    text: TextOption = None,
    steps: training.StepsOption = gpt.STEPS,
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each format.")] = 3,
    lr: Annotated[
        float | None, typer.Option(min=1e-9, max=1, help="The peak of the schedule.")
    ] = None,
    optimizer: recipes.RuleOption = "AdamW",
    device: training.DeviceOption = "cpu",
    plot: Annotated[Path, typer.Option(dir_okay=False)] = Path("out/precision.png"),
) -> None:
    """Compare the loss that each storage format reaches with float32's."""
    console, corpus = Console(), gpt.byte_corpus(text, device)
    lr = lr or recipes.SETTINGS[optimizer]["lr"]
    results = {
        name: [
            run_trial(optimizer, name, seed, corpus, steps, lr, console) for seed in range(seeds)
        ]
        for name in FORMATS
    }
    console.print(tabulate(results))
    plots.save(draw(results, f"{optimizer} on a small GPT, peak rate {lr:g}"), plot, console)


if __name__ == "__main__":
    typer.run(main)

"""A rule beside AdamW on the small GPT, at equal steps and at equal time, each at its best rate."""

import time
from typing import NamedTuple

import gpt
import recipes
import torch
import training
from corpus import Corpus
from rich.table import Table

RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)


class Result(NamedTuple):
    name: str
    steps: int
    lr: float
    seconds: float
    loss: float


def clock(device: torch.device) -> float:
    """With one thread, its CPU time, which other programs disturb less."""
    is_alone = device.type == "cpu" and torch.get_num_threads() == 1
    return time.thread_time() if is_alone else training.clock(device)


def trained(name: str, steps: int, lr: float, corpus: Corpus) -> Result:
    model = gpt.GPT(seed=0).to(corpus.device)
    optimizer = recipes.for_model(name, model, **recipes.SETTINGS[name] | {"lr": lr})
    scheduler, batches = recipes.schedule(optimizer, steps), corpus.training_batches(seed=0)
    start = clock(corpus.device)
    for _, batch in zip(range(steps), batches, strict=False):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        scheduler.step()
    seconds = clock(corpus.device) - start
    loss = training.evaluate(model, corpus.held_out_batches(gpt.HELD_OUT_BATCHES))
    return Result(name, steps, lr, seconds, loss)


def beside_adamw(rule: str, steps: int, corpus: Corpus) -> Table:
    for name in (rule, "AdamW"):
        trained(name, 1, RATES[0], corpus)  # compiles, off the clock
    pairs = [[trained(name, steps, lr, corpus) for name in (rule, "AdamW")] for lr in RATES]
    ours, adamw = zip(*pairs, strict=True)
    in_equal_time = round(steps * sum(x.seconds for x in ours) / sum(x.seconds for x in adamw))
    longer = [trained("AdamW", max(in_equal_time, 1), lr, corpus) for lr in RATES]

    table = Table("optimizer", "steps", "seconds", caption="Held-out loss at each peak rate.")
    for column in (*(f"{lr:g}" for lr in RATES), "best"):
        table.add_column(column, justify="right")
    for note, runs in (("", ours), (", equal steps", adamw), (", equal time", longer)):
        losses, seconds = [x.loss for x in runs], sum(x.seconds for x in runs) / len(runs)
        figures = (f"{loss:.3f}" for loss in (*losses, min(losses)))
        table.add_row(runs[0].name + note, str(runs[0].steps), f"{seconds:.1f}", *figures)
    return table

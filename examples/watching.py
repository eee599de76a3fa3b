"""Each layer's ratio of update to weight, and a planted bad batch with and without skip_spikes."""

from itertools import islice

import gpt
import recipes
import torch
from corpus import Corpus
from matplotlib.figure import Figure
from torch import Tensor

BAD_BATCHES = 3


def watched(
    rule: str, steps: int, corpus: Corpus, **options: object
) -> tuple[list[float], Tensor, list[str], int]:
    """The losses, the ratios for each step and matrix, the matrices' names, and the skips."""
    model = gpt.GPT(seed=0).to(corpus.device)
    settings = recipes.SETTINGS[rule] | {"statistics": True, "max_grad_norm": None, **options}
    optimizer = recipes.for_model(rule, model, **settings)
    scheduler, losses, ratios = recipes.schedule(optimizer, steps), [], []
    for step, batch in enumerate(islice(corpus.training_batches(seed=0), steps)):
        is_bad = step - steps * 2 // 3 in range(BAD_BATCHES)
        optimizer.zero_grad()
        loss = model(torch.full_like(batch, 255) if is_bad else batch)  # one rare byte, repeated
        loss.backward()
        optimizer.step()
        scheduler.step()
        measured = optimizer.statistics
        ratios.append(measured["update_norm"] / measured["weight_norm"])
        losses.append(torch.nan if is_bad else loss.item())
    params = [param for group in optimizer.param_groups for param in group["params"]]
    names = {param: name for name, param in model.named_parameters() if param.dim() > 1}
    matrices = [i for i, param in enumerate(params) if param in names]
    labels = [names[params[i]] for i in matrices]
    return losses, torch.stack(ratios)[:, matrices].cpu(), labels, int(optimizer.skipped_steps)


def draw(rule: str, steps: int, corpus: Corpus) -> Figure:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for options in ({}, {"skip_spikes": 6, "spike_window": 64}):
        losses, ratios, names, skipped = watched(rule, steps, corpus, **options)
        right.plot(
            losses, linewidth=0.8, label=f"skip_spikes=6: {skipped} skipped" if options else "plain"
        )
    left.semilogy(ratios.where(ratios > 0, torch.nan), linewidth=0.7, label=names)
    left.set(xlabel="step", ylabel="update norm / weight norm")
    left.legend(fontsize=5, ncols=2)
    right.axvline(steps * 2 // 3, color="grey", linestyle=":", label=f"{BAD_BATCHES} bad batches")
    right.set(xlabel="step", ylabel="training loss")
    right.legend()
    return figure

"""Each layer's ratio of update to weight, and a planted bad batch with and without skip_spikes."""

from itertools import islice

import gpt
import recipes
import torch
from corpus import Corpus
from matplotlib.figure import Figure
from torch import Tensor


def watched(
    rule: str, steps: int, corpus: Corpus, **options: object
) -> tuple[list[float], Tensor, list[str], int]:
    """The losses, the ratios for each step and matrix, the matrices' names, and the skips."""
    model = gpt.GPT(seed=0).to(corpus.device)
    settings = recipes.SETTINGS[rule] | {"statistics": True, "max_grad_norm": None, **options}
    optimizer = recipes.for_model(rule, model, **settings)
    scheduler, losses, ratios = recipes.schedule(optimizer, steps), [], []
    for step, batch in enumerate(islice(corpus.training_batches(seed=0), steps)):
        is_bad = step == steps * 2 // 3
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
    plain, ratios, names, _ = watched(rule, steps, corpus)
    guarded, _, _, skipped = watched(rule, steps, corpus, skip_spikes=6)
    left.semilogy(ratios[1:], linewidth=0.7, label=names)  # the first step's rate is zero
    left.set(xlabel="step", ylabel="update norm / weight norm, without skip_spikes")
    left.legend(fontsize=6, ncols=2)
    late = range(steps * 3 // 5, steps)
    for losses, label in ((plain, "plain"), (guarded, f"skip_spikes=6: {skipped} skipped")):
        right.plot(late, losses[late.start :], linewidth=0.9, label=label)
    right.axvline(steps * 2 // 3, color="grey", linestyle=":", label="a bad batch")
    right.set(xlabel="step", ylabel="training loss")
    right.legend()
    return figure

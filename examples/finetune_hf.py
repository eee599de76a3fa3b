"""Fine-tunes a Hugging Face language model with fusestep's AdamW and with `torch.optim`'s."""

from functools import partial
from statistics import median
from typing import Annotated, NamedTuple

import recipes
import torch
import training
import typer
from corpus import Corpus, TextOption, read_text
from peak_memory import peak_bytes
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

SETTINGS = {"lr": 1e-4, "weight_decay": 0.01}
HELD_OUT_BATCHES = 4


class Result(NamedTuple):
    run: training.Run
    loss_before: float
    loss_after: float
    peak_bytes: int


def finetune(
    build: recipes.Builder,
    model_name: str,
    corpus: Corpus,
    steps: int,
    console: Console,
    in_backward: bool = False,
) -> Result:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(corpus.device)
    optimizer = build("AdamW", model.parameters(), **SETTINGS)
    held_out = corpus.held_out_batches(HELD_OUT_BATCHES)

    def loss(batch: Tensor) -> Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    before = training.evaluate(loss, held_out)
    torch.manual_seed(0)  # the same dropout in both runs
    model.train()
    scheduler, batches = recipes.schedule(optimizer, steps), corpus.training_batches(seed=0)
    name = recipes.label(optimizer) + " in backward" * in_backward
    run = training.train(name, loss, scheduler, batches, steps, console, in_backward)
    model.eval()
    after = training.evaluate(loss, held_out)

    model.train()
    one_more = partial(
        training.step, training.Run(name), loss, optimizer, next(batches), in_backward
    )
    return Result(run, before, after, peak_bytes(one_more, optimizer))


def both_ways(model: str, corpus: Corpus, steps: int, console: Console) -> Table:
    """A global norm is known only after backward, so both runs clip each tensor by itself."""
    build = partial(recipes.fusestep_optimizer, norm_scope="tensor")
    table = Table("optimizer", caption="Held-out loss. Median times. Peak memory of all tensors.")
    for column in ("loss\nbefore", "loss\nafter", "whole\nms/step", "peak\nMB"):
        table.add_column(column, justify="right")
    for in_backward in (False, True):
        run, before, after, peak = finetune(build, model, corpus, steps, console, in_backward)
        figures = f"{1e3 * median(run.step_seconds):.1f}", f"{peak / 1e6:.1f}"
        table.add_row(run.name, f"{before:.3f}", f"{after:.3f}", *figures)
    return table


def main(
    model: Annotated[
        str, typer.Option(help="A causal language model: its name on the Hub, or a folder.")
    ] = "distilbert/distilgpt2",
    text: TextOption = None,
    steps: training.StepsOption = 20,
    batch_size: Annotated[int, typer.Option(min=1)] = 2,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each sequence.")] = 64,
    device: training.DeviceOption = "cpu",
    in_backward: Annotated[
        bool, typer.Option("--in-backward", help="Compare step() with stepping inside backward.")
    ] = False,
) -> None:
    """Fine-tune a language model, and report the optimizer's share of the step."""
    words = read_text(text)
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="--model") from error
    if context > tokenizer.model_max_length:
        message = f"the model reads at most {tokenizer.model_max_length} tokens"
        raise typer.BadParameter(message, param_hint="--context")

    console = Console()
    corpus = Corpus(tokenizer.encode(words, verbose=False), context, batch_size, device)
    if in_backward:
        console.print(both_ways(model, corpus, steps, console))
        return
    builders = recipes.fusestep_optimizer, recipes.torch_optimizer
    results = [finetune(build, model, corpus, steps, console)[:3] for build in builders]
    console.print(training.comparison(results))


if __name__ == "__main__":
    typer.run(main)

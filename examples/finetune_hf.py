"""Fine-tunes a Hugging Face language model with fusestep's AdamW and with `torch.optim`'s."""

from typing import Annotated

import recipes
import torch
import training
import typer
from corpus import Corpus, TextOption, read_text
from rich.console import Console
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

SETTINGS = {"lr": 1e-4, "weight_decay": 0.01}
HELD_OUT_BATCHES = 4


def finetune(
    build: recipes.Builder, model_name: str, corpus: Corpus, steps: int, console: Console
) -> tuple[training.Run, float, float]:
    """The run, and the held-out loss before and after it."""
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
    run = training.train(recipes.label(optimizer), loss, scheduler, batches, steps, console)
    model.eval()
    return run, before, training.evaluate(loss, held_out)


def main(
    model: Annotated[
        str, typer.Option(help="A causal language model: its name on the Hub, or a folder.")
    ] = "distilbert/distilgpt2",
    text: TextOption = None,
    steps: training.StepsOption = 20,
    batch_size: Annotated[int, typer.Option(min=1)] = 2,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each sequence.")] = 64,
    device: training.DeviceOption = "cpu",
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
    builders = recipes.fusestep_optimizer, recipes.torch_optimizer
    results = [finetune(build, model, corpus, steps, console) for build in builders]
    console.print(training.comparison(results))


if __name__ == "__main__":
    typer.run(main)

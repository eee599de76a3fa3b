"""Learns word vectors by skip-gram with negative sampling, on sparse gradients.

Each step updates only the rows that its batch names, and `l1` makes weights exactly zero.
"""

import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median
from typing import Annotated

import torch
import training
import typer
from corpus import TextOption, read_text, require_length
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn import functional

import fusestep
from fusestep import schedules

WIDTH, WINDOW, NEGATIVES, BATCH_SIZE = 64, 5, 5, 1024
MIN_COUNT, NEIGHBOURS = 5, 5
RATE = 0.03
COMMON = 3e-4  # words with a larger share of the text are thinned out
PYTHON_WORDS = ["integer", "tuple", "exception", "loop", "class", "left", "debugger", "lowercase"]


class SkipGram(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, WIDTH, sparse=True)
        self.contexts = nn.Embedding(vocabulary_size, WIDTH, sparse=True)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of telling each word's real context from the drawn ones."""
        scores = (self.words(batch[:, :1]) * self.contexts(batch[:, 1:])).sum(-1)
        real, drawn = scores[:, 0], scores[:, 1:]
        return (functional.softplus(-real) + functional.softplus(drawn).sum(-1)).mean()


def index_words(text: str) -> tuple[list[str], Tensor]:
    """The words that occur often enough, commonest first, and the text as their indices."""
    words = re.findall(r"[^\W\d_]{2,}", text.lower())
    vocabulary = [word for word, count in Counter(words).most_common() if count >= MIN_COUNT]
    require_length(len(vocabulary), NEIGHBOURS + 1, f"words that occur {MIN_COUNT} times")
    index = {word: i for i, word in enumerate(vocabulary)}
    return vocabulary, torch.tensor([index[word] for word in words if word in index])


def batches(ids: Tensor) -> Iterator[Tensor]:
    """Each row is a word, a word that stood near it, and some drawn at random."""
    counts = ids.bincount()
    chance_to_stay, noise = (COMMON * len(ids) / counts[ids]).sqrt(), counts**0.75
    while True:
        kept = ids[torch.rand(len(ids)) < chance_to_stay]
        for _ in range(0, len(kept), BATCH_SIZE):
            places = torch.randint(len(kept), (BATCH_SIZE,))
            sides = 2 * torch.randint_like(places, 2) - 1
            near = (places + sides * torch.randint_like(places, 1, WINDOW + 1)) % len(kept)
            drawn = noise.multinomial(BATCH_SIZE * NEGATIVES, replacement=True)
            yield torch.column_stack([kept[places], kept[near], drawn.view(-1, NEGATIVES)])


def neighbours(words: list[str], vocabulary: list[str], vectors: Tensor) -> Table:
    directions = functional.normalize(vectors)
    table = Table("word", "nearest by cosine")
    for word in words:
        row = vocabulary.index(word)
        likeness = directions @ directions[row]
        likeness[row] = -torch.inf
        nearest = ", ".join(vocabulary[i] for i in likeness.topk(NEIGHBOURS).indices)
        table.add_row(word, nearest if vectors[row].any() else "(none: its vector is zero)")
    return table


def words_to_show(asked: list[str] | None, vocabulary: list[str]) -> list[str]:
    if not asked:
        # The commonest words are articles and the like, and the rarest are hardly trained.
        return vocabulary[len(vocabulary) // 20 :][:8]
    words = [word.lower() for word in asked]
    if missing := [word for word in words if word not in vocabulary]:
        message = f"{missing[0]!r} occurs fewer than {MIN_COUNT} times in the text"
        raise typer.BadParameter(message, param_hint="--word")
    return words


def main(
    text: TextOption = None,
    word: Annotated[list[str] | None, typer.Option(help="Show its neighbours. Repeatable.")] = None,
    steps: training.StepsOption = 1500,
    l1: Annotated[float, typer.Option(min=0, help="More gives more zeros.")] = 2e-5,
    device: training.DeviceOption = "cpu",
) -> None:
    """Learn word vectors with ProximalYogi on sparse gradients."""
    console, (vocabulary, ids) = Console(), index_words(read_text(text))
    shown = words_to_show(word or (None if text else PYTHON_WORDS), vocabulary)
    console.print(f"{len(ids):,} words, {len(vocabulary):,} of them different")

    torch.manual_seed(0)
    model = SkipGram(len(vocabulary)).to(device)
    optimizer = fusestep.ProximalYogi(model.parameters(), eps=1e-5, initial_v=1e-8, l1=l1)
    scheduler = fusestep.Scheduler(optimizer, lr=schedules.cosine(RATE, steps, final=RATE / 10))
    on_device = (batch.to(device) for batch in batches(ids))
    run = training.train("ProximalYogi", model, scheduler, on_device, steps, console)

    vectors = model.words.weight.detach().cpu()
    console.print(neighbours(shown, vocabulary, vectors))
    console.print(f"Loss: {run.losses[0]:.3f} to {fmean(run.losses[-10:]):.3f}")
    console.print(f"Exact zeros in the word vectors: {(vectors == 0).float().mean():.1%}")
    update, step = 1e3 * median(run.optimizer_seconds), 1e3 * median(run.step_seconds)
    console.print(f"Median step: {step:.2f} ms, of which the optimizer takes {update:.2f} ms")


if __name__ == "__main__":
    typer.run(main)

"""The text that the examples learn from, and batches of its tokens."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
import typer
from torch import Tensor

TextOption = Annotated[
    Path | None,
    typer.Option(
        exists=True, dir_okay=False, show_default="Python's documentation", help="A UTF-8 file."
    ),
]


def read_text(path: Path | None) -> str:
    if path is None:
        # Topics quote each other, which would leak training text into the held-out part.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise typer.BadParameter(f"not UTF-8: {error}", param_hint="--text") from error


def require_length(length: int, least: int, unit: str) -> None:
    if length < least:
        message = f"too short: it has {length:,} {unit} and needs {least:,}"
        raise typer.BadParameter(message, param_hint="--text")


class Corpus:
    """Batches of `context + 1` tokens in a row. The last tenth of the text is held out."""

    def __init__(self, tokens: list[int], context: int, batch_size: int, device: torch.device):
        require_length(len(tokens), 10 * (context + 1), "tokens")
        parts = torch.tensor(tokens, device=device).tensor_split([-(len(tokens) // 10)])
        self._training, self._held_out = (part.unfold(0, context + 1, 1) for part in parts)
        self.batch_size, self.device = batch_size, device

    def training_batches(self, seed: int) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        while True:
            starts = torch.randint(len(self._training), (self.batch_size,), generator=generator)
            yield self._training[starts]

    def held_out_batches(self, count: int) -> tuple[Tensor, ...]:
        starts = torch.linspace(0, len(self._held_out) - 1, count * self.batch_size, dtype=float)
        return self._held_out[starts.long()].split(self.batch_size)

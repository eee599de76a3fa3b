"""A small GPT that reads bytes."""

from pathlib import Path

import torch
from corpus import Corpus, read_text
from torch import Tensor, nn
from torch.nn import functional

BYTES, CONTEXT, WIDTH, HEADS, LAYERS = 256, 32, 128, 4, 2
BATCH_SIZE, HELD_OUT_BATCHES, STEPS = 16, 32, 700


def byte_corpus(path: Path | None, device: torch.device) -> Corpus:
    return Corpus(list(read_text(path).encode()), CONTEXT, BATCH_SIZE, device)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.attention_in(x).unflatten(-1, (3, HEADS, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, seed: int, width: int | None = None, layers: int | None = None) -> None:
        super().__init__()
        width, layers = width or WIDTH, layers or LAYERS
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.empty(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTES)
        for table in (self.tokens.weight, self.positions):
            nn.init.normal_(table, std=0.1)

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x = self.tokens(batch[:, :-1]) + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

"""The runs behind format-1-others/: what users hold beside a shipped rule's `state_dict`."""

from pathlib import Path

import torch
from checkpoints.runs import parameters, wave

import fusestep

FOLDER = Path(__file__).parent / "format-1-others"


class Unmarked(fusestep.Optimizer):
    """Its `v` is never negative and stands under a root, and no marker says so."""

    lr: float = 1e-2

    def update(self, p, g, m, v):
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.01)
        p -= self.lr * m / (v.sqrt() + 1e-3)


class Codings(fusestep.Optimizer):
    """A state for each of format 1's codings. Its gradients had zeros, infs and NaNs."""

    matrix_view = "stack"

    def update(self, p, g, plain, divisor, squares: fusestep.Squares):
        plain.lerp_(g, 0.1)
        divisor.lerp_(g, 0.2)
        squares += g * g
        p -= plain / (divisor.abs() + squares.sqrt() + 1)


def sharded_run(place):
    weights = parameters(torch.bfloat16, [(33, 130), (7,), (1, 3)])
    model = torch.nn.ParameterList(place(x.detach()) for x in weights)
    options = {"lr": 0.02, "state_dtype": torch.int8, "master_bits": 24, "max_grad_norm": 1e3}
    return model, fusestep.AdamW(model.parameters(), **options)


def advance(model, optimizer, steps, place):
    for step in steps:
        for i, param in enumerate(model):
            param.grad = place(wave(param.shape, 0.7 * step * step + i, param.dtype))
        optimizer.step()
    optimizer.zero_grad()

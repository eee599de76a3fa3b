"""The runs behind format-1-models/: one model under options, averages and several rules.

Each was saved three ways: as a `state_dict`, as a pickle and as a distributed checkpoint.
"""

from pathlib import Path

import torch
from checkpoints.others import Unmarked
from checkpoints.runs import wave
from torch import nn

import fusestep

FOLDER = Path(__file__).parent / "format-1-models"


def new_model(width=8):
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, width), nn.Linear(width, 3))
    with torch.no_grad():
        for i, param in enumerate(model.parameters()):
            param.copy_(wave(param.shape, i + 1, param.dtype))
    return model


def halves(model, **second):
    params = list(model.parameters())
    return [{"params": params[:2]}, {"params": params[2:], **second}]


RUNS = {
    "average": lambda x: fusestep.AdamW(halves(x, lr=0.02), 0.01, ema_decay=0.8, caution=True),
    "average-in-eval": lambda x: fusestep.Lion(x.parameters(), 0.01, ema_decay=0.8),
    "schedule-free": lambda x: fusestep.AdamWScheduleFree(halves(x, lr=0.02), warmup_steps=7),
    "schedule-free-in-eval": lambda x: fusestep.SGDScheduleFree(x.parameters(), 0.1),
    "prodigy": lambda x: fusestep.Prodigy(x.parameters(), d0=1e-3),
    "muon-adamw": lambda x: fusestep.MuonAdamW(x, 0.01, max_grad_norm=1.0),
    "unmarked-int8": lambda x: Unmarked(x.parameters(), state_dtype=torch.int8),
    "lion": lambda x: fusestep.Lion(x.parameters(), 0.01),
    # Format 1 took this key for the user's own, since the constructor lacked it.
    "own-key": lambda x: fusestep.AdamW(halves(x, caution=True), 0.01),
}


def built(case):
    model = new_model(1024 if case == "unmarked-int8" else 8)
    return model, RUNS[case](model)


def advance(model, optimizer, steps):
    """Returns the weights to train, and then those to evaluate."""
    optimizer.train()
    for step in steps:
        for i, param in enumerate(model.parameters()):
            param.grad = wave(param.shape, 0.7 * step * step + i, param.dtype) + param.detach() / 4
        optimizer.step()
    optimizer.zero_grad()
    trained = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer.eval()
    return torch.stack([trained, nn.utils.parameters_to_vector(model.parameters()).detach()])

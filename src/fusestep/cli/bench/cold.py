"""The program of a cold start's process: builds one optimizer, and times its first step."""

import sys
from pathlib import Path

import torch

from fusestep.cli import arguments
from fusestep.cli.bench import contenders, models, timing
from fusestep.cli.bench.check import Habits
from fusestep.cli.bench.entrant import Entrant, Entry


def main(contender: str, rule: str, device_name: str, scale: str, answer: str) -> None:
    device = torch.device(device_name)
    work = contenders.Work(arguments.rule(rule), models.gpt("small", float(scale)))
    tensors = models.Tensors(work.model, work.dtype, device)
    tensors.reset_weights()
    entry = Entry(contenders.BY_NAME[contender], work)
    entrant = Entrant(entry, tensors, Habits(spoils_gradients=False))
    Path(answer).write_text(repr(timing.seconds(entrant.timed, device)))


if __name__ == "__main__":
    main(*sys.argv[1:])

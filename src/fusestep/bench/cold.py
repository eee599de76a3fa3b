"""The program of a cold start's process: builds one optimizer, and times its first step."""

import sys
from pathlib import Path
from typing import Any, cast

import torch

from fusestep.bench import contenders, models, timing
from fusestep.bench.check import Habits
from fusestep.bench.entrant import Candidate, Entrant
from fusestep.optim.registry import find_or_import


def main(contender: str, rule: str, device_name: str, scale: str, answer: str) -> None:
    device = torch.device(device_name)
    work = contenders.Work(cast(Any, find_or_import(rule)), models.gpt("small", float(scale)))
    tensors = models.Tensors(work.model, work.dtype, device)
    tensors.reset_weights()
    entry = Candidate(contenders.BY_NAME[contender], work)
    entrant = Entrant(entry, tensors, Habits(spoils_gradients=False))
    Path(answer).write_text(repr(timing.seconds(entrant.timed, device)))


if __name__ == "__main__":
    main(*sys.argv[1:])

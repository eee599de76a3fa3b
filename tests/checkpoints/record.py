"""Saves a checkpoint for each case that has none: `cd tests && python -m checkpoints.record`.

A file that exists is never written again, since it stands for those that users hold.
"""

from pathlib import Path

import torch
from checkpoints.runs import SHAPES, copies, parameters, through_file, train

import fusestep

FOLDER = Path(__file__).parent / "format-1"
BEFORE, AFTER = range(5), range(5, 8)
MATRICES = ((3, 5), (6, 2, 2))
BLOCKED = ((32, 130),)  # large enough for int8 state, with a short block in each row

# Arguments that bring out every state of a rule.
ALL_STATES = {
    "AdafactorHF": {"beta1": 0.5, "relative_step": False, "lr": 0.01},
    "Adam": {"amsgrad": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "RMSpropMX": {"centered": True},
    "RMSpropTF": {"centered": True, "momentum": 0.5},
    "SGD": {"momentum": 0.9, "dampening": 0.1},
    "YellowFin": {"keep_g2_avg": True},
}

RULES = [x for x in fusestep.optimizers() if x not in ("SOAP", "GaLoreAdamW")]  # of format 1

# File name: the rule, the parameters' dtype and shapes, and the storage options.
CASES = {name: (name, torch.float32, SHAPES, {}) for name in RULES} | {
    **{name: (name, torch.float32, MATRICES, {}) for name in ("Muon", "NorMuon")},
    "AdamW-int8": ("AdamW", torch.float32, BLOCKED, {"state_dtype": torch.int8}),
    "AdamW-bfloat16": ("AdamW", torch.bfloat16, SHAPES, {}),
    "AdamW-bfloat16-master24": ("AdamW", torch.bfloat16, SHAPES, {"master_bits": 24}),
    "AdamW-bfloat16-master32": ("AdamW", torch.bfloat16, SHAPES, {"master_bits": 32}),
    "AdamW-float16-master24": ("AdamW", torch.float16, SHAPES, {"master_bits": 24}),
    "AdamW-float16-master32": ("AdamW", torch.float16, SHAPES, {"master_bits": 32}),
}


def record(path, name, dtype, shapes, storage):
    arguments = ALL_STATES.get(name, {}) | storage
    optimizer = fusestep.create(name, parameters(dtype, shapes), **arguments)
    optimizer.param_groups[0]["lr"] *= 20 if storage or dtype != torch.float32 else 2
    train(optimizer, BEFORE)
    saved = {"params": copies(optimizer), "master_weights": optimizer.master_weights()}
    saved["optimizer"] = through_file(optimizer.state_dict())
    saved["result"] = train(optimizer, AFTER).master_weights()
    torch.save(saved, path)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case, recipe in CASES.items():
        if not (path := FOLDER / f"{case}.pt").exists():
            record(path, *recipe)

"""Rules, dtypes, layouts and options that between them need every kind of kernel."""

import torch
from oracle import DENSE_ONLY

import fusestep
from fusestep import MAX_WINDOW


class EveryOperation(fusestep.Optimizer):
    lr: float = 0.1

    def update(self, p, g):
        curved = g.exp() + g.abs().log() + g.tanh() + g.abs() ** p + g % 3 + p.copysign(g)
        spread = g.amax() - g.amin(1, keepdim=True) + fusestep.total(g.sum()).tanh()
        p -= self.lr * torch.where((g > 0) | ~(p < 1), curved, spread)


def cases(everything):
    bf16 = torch.bfloat16
    yield "float32", fusestep.AdamW, torch.float32, "dense", {}
    yield "bfloat16", fusestep.AdamW, bf16, "dense", {"max_grad_norm": 1, "skip_nonfinite": True}
    yield "int8", fusestep.AdamW, bf16, "dense", {"state_dtype": torch.int8, "master_bits": 24}
    yield "tapered int8", fusestep.Momentum, bf16, "dense", {"state_dtype": torch.int8}
    yield "statistics", fusestep.AdamW, bf16, "dense", {"statistics": True, "skip_spikes": 6}
    yield "float16", fusestep.SGD, torch.float16, "dense", {"master_bits": 32}
    yield "sparse", fusestep.Adam, torch.float32, "sparse", {}
    yield "sparse int8", fusestep.Adagrad, bf16, "sparse", {"state_dtype": torch.int8}
    yield "entries", fusestep.Adadelta, torch.float32, "sparse", {"sum_duplicates": False}
    yield "rows", fusestep.RowwiseAdagrad, torch.float32, "sparse", {}
    yield "catch_up", fusestep.Adagrad, bf16, "sparse", {"lazy": "catch_up", "decoupled_decay": 0.1}
    yield "window", fusestep.GlobalYellowFin, torch.float32, "dense", {"curv_win_width": MAX_WINDOW}
    for dtype in (torch.float32, torch.float64):
        yield f"operations {dtype}", EveryOperation, dtype, "dense", {}
    for name, rule in fusestep.optimizers().items() if everything else ():
        for layout in ("dense",) if name in DENSE_ONLY else ("dense", "sparse"):
            yield f"{name} {layout}", rule, bf16, layout, {"max_grad_norm": 1}

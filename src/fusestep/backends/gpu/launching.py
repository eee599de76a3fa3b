"""Starts one Triton kernel, on a device or in the interpreter."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fusestep.backends.gpu import library

# Without flushing, or fusing more than the graph asks for, a rule rounds alike under any options.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}
if torch.version.hip is None:
    OPTIONS["enable_reflect_ftz"] = False


def launch(
    kernel: Any, device: torch.device, programs: int, *args: Any, load_only: bool = False
) -> None:
    if library.INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[(programs,)](*args)
        return
    with torch.cuda.device(device):
        compiled = kernel.run(*args, grid=(programs,), warmup=load_only, **OPTIONS)
        if load_only:
            compiled[programs, 1, 1]  # loads it, which a warm-up leaves to the first launch

"""Takes steps on the gpu back end with a driver that compiles for an H100 and launches nothing.

Run as a script, since Triton cannot both interpret and compile in one process. It prints, for each
case and kernel, the memory and arithmetic instructions in the PTX, and the registers of a thread.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep.backends.gpu import launcher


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
    yield "float16", fusestep.SGD, torch.float16, "dense", {"master_bits": 32}
    yield "sparse", fusestep.Adam, torch.float32, "sparse", {}
    yield "sparse int8", fusestep.Adagrad, bf16, "sparse", {"state_dtype": torch.int8}
    yield "entries", fusestep.Adadelta, torch.float32, "sparse", {"sum_duplicates": False}
    yield "rows", fusestep.RowwiseAdagrad, torch.float32, "sparse", {}
    yield "window", fusestep.GlobalYellowFin, torch.float32, "dense", {"curv_win_width": 3}
    for dtype in (torch.float32, torch.float64):
        yield f"operations {dtype}", EveryOperation, dtype, "dense", {}
    for name, rule in fusestep.optimizers().items() if everything else ():
        for layout in ("dense", "sparse"):
            yield f"{name} {layout}", rule, bf16, layout, {"max_grad_norm": 1}


class CompileOnlyDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def summary(kernel):
    pattern = r"\b(?:ld\.global|st\.global|ld\.local|div|sqrt|fma)\.[\w.]+"
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "instructions": sorted(set(re.findall(pattern, kernel.asm["ptx"]))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
    }


def main():
    built = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        built[kernel.hash] = kernel

    triton.runtime.driver.set_active(CompileOnlyDriver())
    triton.JITFunction.run = compile_only
    launcher.check_device = lambda device: None
    torch.cuda.device = contextlib.nullcontext
    report = {}
    for name, rule, dtype, layout, options in cases(everything="all" in sys.argv):
        param = torch.ones(128, 64, dtype=dtype, requires_grad=True)
        param.grad = (
            torch.ones_like(param).to_sparse(1) if layout == "sparse" else param.detach() * 2
        )
        built.clear()
        with fusestep.backend("gpu"):
            rule([param], **options).step()
        report[name] = list(map(summary, built.values()))
    print(json.dumps(report))


if __name__ == "__main__":
    main()

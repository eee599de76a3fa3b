"""Takes steps on the gpu back end with a driver that compiles for an H100 and launches nothing.

Run as a script, since Triton cannot both interpret and compile in one process. Its arguments name
cases, or are `all`. It prints, for each case and kernel, the memory and arithmetic instructions in
the PTX, and the registers of a thread.
"""

import contextlib
import json
import math
import re
import subprocess
import sys
import tempfile

import pytest
import torch
import triton
from kernel_cases import cases
from triton.backends.compiler import GPUTarget

import fusestep
from fusestep.backends import stacks
from fusestep.backends.gpu import launcher


class CompileOnlyDriver:
    """Stands in for Triton's driver, for its utilities and for its launchers."""

    def __init__(self):
        self.utils, self.launches, self.room = self, 0, math.inf  # for so many more kernels

    def launcher_cls(self, source, metadata):
        return self.launch

    def launch(self, *arguments):
        self.launches += 1

    def load_binary(self, name, binary, shared, device):
        if self.room == 0:
            raise RuntimeError("out of memory")
        self.room -= 1
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def get_device_properties(self, device):
        return {"max_shared_mem": 1 << 17}

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def summary(kernel):
    pattern = r"\b(?:ld\.global|st\.global|ld\.local|div|sqrt|fma)\.[\w.]+"
    arithmetic = r"\b(?:add|sub|mul|fma|cvt|setp)[\w.]*\.f64"
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "instructions": sorted(set(re.findall(pattern, kernel.asm["ptx"]))),
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "lines": len(kernel.src.fn.src.splitlines()),
        # In the longest stretch without a branch, which in a pass is a whole tile.
        "float64": max(len(re.findall(arithmetic, x)) for x in kernel.asm["ptx"].split("$L__BB")),
    }


def step(rule, dtype, layout, options):
    param = torch.ones(128, 64, dtype=dtype, requires_grad=True)
    param.grad = torch.ones_like(param).to_sparse(1) if layout == "sparse" else param.detach() * 2
    with fusestep.backend("gpu"):
        rule([param], **options).step()


def launches_before_a_failure_to_load(driver):
    driver.room = 1  # for the scalar stage, which counts the step, but not for the pass
    with pytest.raises(RuntimeError, match="out of memory"):
        step(fusestep.AdamW, torch.float32, "dense", {})
    driver.room = math.inf
    return driver.launches


def main():
    built, driver = {}, CompileOnlyDriver()
    run = triton.JITFunction.run

    def recorded(*args, **options):
        kernel = run(*args, **options)
        built[kernel.hash] = kernel
        return kernel

    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = recorded
    stacks.apply = lambda *_: None  # no kernel has written their arguments
    launcher.check_device = lambda device: None
    torch.cuda.device = contextlib.nullcontext
    report = {"early launches": launches_before_a_failure_to_load(driver), "kernels": {}}
    for name, *arguments in cases(everything=True):
        if name in sys.argv or "all" in sys.argv:
            built.clear()
            step(*arguments)
            report["kernels"][name] = list(map(summary, built.values()))
    print(json.dumps(report))


if __name__ == "__main__":
    main()

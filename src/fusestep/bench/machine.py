"""The hardware and versions behind a run's figures."""

import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

from fusestep.bench import models, timing
from fusestep.bench.results import Machine
from fusestep.bench.session import Session

_PEERS = ("heavyball", "torch-optimi", "flashoptim", "torchao", "pytorch-optimizer", "deepspeed")
_CPU_INFO = Path("/proc/cpuinfo")


def describe(session: Session) -> Machine:
    return Machine(
        device=session.device.type,
        processor=processor(session.device),
        threads=torch.get_num_threads(),
        system=system(),
        versions=versions(*_PEERS),
        torch_add_gb_per_s=_add_bandwidth(session),
    )


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    text = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    found = re.search(r"model name\s*: (.+)", text)
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def versions(*others: str) -> dict[str, str]:
    names = ("fusestep", "torch", "llvmlite", "triton", *others)
    found = {name: version for name in names if (version := _version(name))}
    return {"python": platform.python_version(), **found}


def _version(name: str) -> str | None:
    """Of the module in use, which also knows its build (+cu130), or of the first on the path."""
    installed = next((x.version for x in metadata.distributions(name=name)), None)
    return str(getattr(sys.modules.get(name), "__version__", "")) or installed


def _add_bandwidth(session: Session) -> float | None:
    """Of PyTorch's own `a += b`: a check on the roof that shares no code with it."""
    elements = models.scaled(1 << (28 if session.on_gpu else 26), min(session.scale, 1))
    try:
        a, b = torch.ones(2, elements, device=session.device)
    except RuntimeError:  # out of memory, where the smaller trials may still fit
        return None
    add = {"add": timing.Timed(lambda: a.add_(b))}
    median = timing.take_turns(add, session.repeats, session.device)["add"].median
    return 3 * elements * torch.float32.itemsize / median / 1e9

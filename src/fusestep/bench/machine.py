"""The hardware and versions behind a run's figures."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from fusestep.bench import models, timing
from fusestep.bench.results import Machine
from fusestep.bench.session import Session

_PEERS = ("heavyball", "torch-optimi", "flashoptim", "torchao", "pytorch-optimizer")
_CPU_INFO = Path("/proc/cpuinfo")


def describe(session: Session) -> Machine:
    return Machine(
        device=session.device.type,
        processor=torch.cuda.get_device_name(session.device) if session.on_gpu else _cpu_name(),
        threads=torch.get_num_threads(),
        system=f"{platform.system()} {platform.machine()}",
        versions={"python": platform.python_version(), **_versions()},
        torch_add_gb_per_s=_add_bandwidth(session),
    )


def _cpu_name() -> str:
    text = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    found = re.search(r"model name\s*: (.+)", text)
    name = found[1] if found else platform.processor() or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _versions() -> dict[str, str]:
    names = ("fusestep", "torch", "llvmlite", "triton", *_PEERS)
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _add_bandwidth(session: Session) -> float:
    """Of PyTorch's own `a += b`: a check on the roof that shares no code with it."""
    elements = models.scaled(1 << (28 if session.on_gpu else 26), min(session.scale, 1))
    a, b = torch.ones(2, elements, device=session.device)
    add = {"add": timing.Timed(lambda: a.add_(b))}
    median = timing.take_turns(add, session.repeats, session.device)["add"].median
    return 3 * elements * torch.float32.itemsize / median / 1e9

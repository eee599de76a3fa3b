"""DTensors in a group of one rank: all of their dispatch cost, and no communication."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

Placer = Callable[[Tensor], Tensor]


def unsharded(tensor: Tensor) -> Tensor:
    return tensor


@contextmanager
def one_rank(device: torch.device) -> Iterator[Placer]:
    """Gives the function that makes a DTensor of a tensor's memory."""
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.tensor import DTensor, Shard

    # Even a lone rank listens on a socket, which need not be seen from outside.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        mesh = init_device_mesh(device.type, (1,))
        yield lambda tensor: DTensor.from_local(tensor, mesh, [Shard(0)])
    finally:
        dist.destroy_process_group()

"""Parameters spread over ranks, beside whole copies that give one process's result."""

import functools
import importlib.util
from contextlib import contextmanager
from pathlib import Path

import oracle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

RULES = list(oracle.RULES)  # test_sharded_muon.py has the others

interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton's interpreter",
)
BACKENDS = ["cpu", "eager", pytest.param("gpu", marks=interpreted)]


@functools.cache
def line(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def whole(tensor):
    tensor = tensor.int() if tensor.dtype == torch.int16 else tensor  # which gloo cannot gather
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def placed(tensor, mesh, placements):
    if placements is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def placed_like(tensor, param):
    if not isinstance(param, DTensor):
        return tensor.clone()
    return placed(tensor, param.device_mesh, param.placements)


def twin_params(mesh, layouts, dtype=torch.float32):
    """From pairs of a shape and placements, where None stands for a plain tensor."""
    wholes = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape, _ in layouts]
    pairs = zip(wholes, layouts, strict=True)
    return [nn.Parameter(placed(x.detach(), mesh, how)) for x, (_, how) in pairs], wholes


def give_gradients(params, wholes):
    for param, twin in zip(params, wholes, strict=True):
        twin.grad = torch.randn_like(twin)
        param.grad = placed_like(twin.grad, param)


def assert_same_params(params, wholes, **tolerances):
    assert_close([whole(x) for x in params], [whole(x) for x in wholes], **tolerances)


def assert_same_state(optimizer, reference, **tolerances):
    def gathered(one):
        entries = one.state_dict()["state"].values()
        wholes = [{key: whole(value) for key, value in entry.items()} for entry in entries]
        # Prodigy saves these flat, except in shards.
        return [x | {key: x[key].flatten() for key in ("s", "p0") if "p0" in x} for x in wholes]

    assert_close(gathered(optimizer), gathered(reference), **tolerances)


def assert_same_on_all_ranks(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [tensor.detach() for tensor in tensors])
    for theirs in everyones:
        assert_close(theirs, everyones[0], **EXACT)


EXACT = {"rtol": 0, "atol": 0}
# For float64 runs, which differ in the order of their sums alone.
TIGHT = {"rtol": 1e-9, "atol": 1e-12}


@contextmanager
def collectives():
    """Yields a list of the bytes that this rank puts into each collective, of whatever kind."""
    sent = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "c10d" in operation.namespace:
                inputs = args[1] if operation is torch.ops.c10d.allgather_.default else []
                sent.append(sum(tensor.nbytes for tensor in inputs))
            return operation(*args, **(kwargs or {}))

    with Recorder():
        yield sent


def run_recipe(heading, **names):
    """Runs the code under a heading of the manual, which needs a package that may be missing."""
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    exec(page.partition(f"## {heading}\n")[2].partition("```py\n")[2].partition("```")[0], names)
    return names


def mlp(dtype=torch.float64):
    """Over two ranks, first dimensions of 5 and 1 make uneven and empty shards."""
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1)]
    return nn.Sequential(*layers).to(dtype)


def train(model, optimizer, steps, share=slice(None)):
    """Each step's batch depends on its number alone. `share` picks this rank's examples."""
    first = next(model.parameters())
    for step in steps:
        batch = torch.randn(12, 6, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(batch[share].to(first.device, first.dtype)) - 1).square().mean().backward()
        optimizer.step()


def my_share(mesh=None):
    mesh = line() if mesh is None else mesh
    return slice(mesh.get_local_rank(), None, mesh.size())


# Each wrapper changes the model in place, and returns this rank's share of a batch.


def fsdp(model, mesh=None, **options):
    mesh = line() if mesh is None else mesh
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return slice(dist.get_rank(), None, mesh.size())


def tensor_parallel(model):
    parallelize_module(model, square()["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return slice(None)


def fsdp_over_tensor_parallel(model):
    tensor_parallel(model)
    fsdp(model, square()["outer"])
    return my_share(square()["outer"])


WRAPPERS = {  # for four ranks
    "hsdp": lambda model: fsdp(model, square()),
    "tp": tensor_parallel,
    "fsdp over tp": fsdp_over_tensor_parallel,
}

"""Every use of PyTorch's private names, so that an upgrade has one file to look at."""

from __future__ import annotations

import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=Tensor)

FIRST_SCALE = "_lazy_init_scale_growth_tracker"  # which every kind of GradScaler calls
LOCAL_SHARD = "_local_tensor"  # the attribute of a DTensor
SPEC = "_spec"  # and its description, from which `placement` reads
placement: Callable[[Any], object] = operator.attrgetter("mesh", "placements", "tensor_meta.shape")
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
negated: Callable[[Tensor], Tensor] = Tensor._neg_view
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclasses = torch._C._DisableTorchDispatch
DispatchMode = TorchDispatchMode
without_torch_function = torch._C.DisableTorchFunctionSubclass
map_only: Callable[[type, Callable[[Any], Any], Any], Any] = tree_map_only
unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default  # GradScaler's
# Gives a tensor's storage another shape, strides and offset, whether or not they fit into it.
unbacked: Callable[..., Tensor] = vars(torch._C._dynamo.guards)["_reinterpret_tensor"]
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
# The public function wraps this one in Python.
increment_versions: Callable[[Iterable[Tensor]], None] = torch._C._increment_version


def arrived(shard: Tensor) -> Tensor:
    """Waits for a shard that is the result of a collective still on its way."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def as_dtensor(shard: Tensor, mesh: Any, placements: tuple[Any, ...], whole: Tensor) -> Tensor:
    """`DTensor.from_local` would move the shard to the mesh's device, undoing CPU offload."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    layout = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), shard.dtype))
    return DTensor(shard, layout, requires_grad=False)


def split(tensor: Tensor, placement: Any, ranks: int) -> list[Tensor]:
    """Every rank's part, where the tensor is. `distribute_tensor` would move it first."""
    parts: list[Tensor] = placement._split_tensor(
        tensor, ranks, with_padding=False, contiguous=False
    )[0]
    return parts


def version(tensor: Tensor) -> int:
    """Rises with every write in place."""
    return int(tensor._version)


def stored_tensor(file: Any, offset: int, length: int) -> tuple[Tensor, int]:
    """One that `torch.save` has written there, on the meta device, and where its bytes start."""
    from torch.distributed.checkpoint.utils import _create_file_view

    view: Any = _create_file_view(file, offset, length)
    tensor = torch.load(view, map_location="meta", weights_only=True)
    start = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
    return tensor, offset + start


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A COO tensor's indices and values. The public accessors need it coalesced, which syncs."""
    return sparse._indices(), sparse._values()


def hidden_from_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without the second that importing the compiler takes."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has made it."""
    own = vars(function) if isinstance(function, FunctionType) else {}
    return "get_compiler_config" in own and not own.get("_torchdynamo_disable")


def call_untraced(function: Callable[..., Any], *args: Any) -> Any:
    """For what may be reached from a function that was given to `torch.compile`."""
    return (_call_hidden if is_dynamo_watching() else operator.call)(function, *args)


@hidden_from_dynamo
def _call_hidden(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


class Untraced:
    """The context manager that a function makes, out of `torch.compile`'s sight."""

    def __init__(self, make: Callable[..., AbstractContextManager[None]], *args: Any) -> None:
        self._manager = call_untraced(make, *args)

    def __enter__(self) -> None:
        call_untraced(self._manager.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return call_untraced(self._manager.__exit__, *error)


def is_dynamo_watching() -> bool:
    """Whether this frame is traced, or would be, having been reached through a graph break."""
    return torch.compiler.is_dynamo_compiling() or _frame_callback() is not None


def hooks(optimizer: torch.optim.Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    registered: dict[int, Callable[..., Any]] = getattr(optimizer, f"_optimizer_{kind}_hooks")
    return registered.values()


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    kinds = ("step", "state_dict", "load_state_dict")
    return any(hooks(optimizer, f"{kind}_{when}") for kind in kinds for when in ("pre", "post"))


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler would notice the wrapper that PyTorch puts around `step`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    )


def step_hooks(optimizer: torch.optim.Optimizer, when: str) -> list[Callable[..., Any]]:
    """Those that run "pre" or "post", in PyTorch's order."""
    own = list(hooks(optimizer, f"step_{when}"))
    if when == "pre":
        return [*_global_optimizer_pre_hooks.values(), *own]
    return [*own, *_global_optimizer_post_hooks.values()]


def tell_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """That a step was taken, or they warn of being called first."""
    vars(optimizer)["_opt_called"] = True


def is_scale_in_a_graph(scaler: Any) -> bool:
    """Whether a loss that it has scaled still waits for its backward pass."""
    return scaler._scale is not None and scaler._scale._use_count() > 1


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors have it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # its Python object is one more


def fsdp2_groups() -> list[Any]:
    """Every set of parameters that `fully_shard` gathers together."""
    module = sys.modules.get("torch.distributed._composable_state")
    found = [x() for x in module._module_state_mapping.values()] if module else []
    states = (x for x in dict.fromkeys(found) if hasattr(x, "_comm_ctx"))
    each = (getattr(x, "_fsdp_param_groups", None) or [x._fsdp_param_group] for x in states)
    return [group for groups in each for group in groups if group]


def fsdp2_params() -> dict[int, Any]:
    """What FSDP2 knows of each sharded parameter, by that one's `id`."""
    return {id(x.sharded_param): x for group in fsdp2_groups() for x in group.fsdp_params}


def drop_gathered_weights(params: Iterable[Tensor]) -> None:
    """FSDP2 keeps them after a forward without a backward. The next forward then gathers anew."""
    ids = set(map(id, params))
    for group in fsdp2_groups():
        if any(id(x.sharded_param) in ids for x in group.fsdp_params):
            group.wait_for_unshard()  # those that are on their way
            group._to_sharded()


def wait_for_offload(fsdp_param: Any) -> None:
    """Before 2.13, FSDP2 calls a parameter's hooks while its gradient is on its way to the CPU."""
    if fsdp_param.grad_offload_event is not None:
        fsdp_param.grad_offload_event.synchronize()


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return [0 if x.is_inference() else x._version for x in tensors]


def will_accumulate(node: Any) -> bool:
    """In a function's backward: whether the gradient for this next node is bound for `.grad`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `torch.autograd.grad` is going to return it
        return False


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Those that get the gradient before it reaches `.grad`."""
    return bool(tensor._backward_hooks)


def has_module_hooks(module: torch.nn.Module) -> bool:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return any(getattr(module, f"_{kind}_hooks") for kind in kinds)


def listed_parameters(listed: torch.nn.ParameterList) -> list[Any]:
    """As `list`, which takes some microseconds for each."""
    own = listed._parameters
    return list(own.values()) if list(own) == list(map(str, range(len(listed)))) else list(listed)


def as_subclass(tensor: Tensor, kind: type[T]) -> T:
    """The public method takes no sparse tensor."""
    return Tensor._make_subclass(kind, tensor)


def without_memory(like: Tensor, kind: type[T]) -> T:
    """A tensor whose every operation goes to the class's `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, or is traced by `torch.jit`."""
    return torch._C._are_functorch_transforms_active() or bool(torch._C._get_tracing_state())


def is_in_distributed_checkpoint() -> bool:
    """Whether that package is calling. It reshards only state in its parameter's shape."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    return any(name.startswith("torch.distributed.checkpoint") for name in modules)


def is_ddp_asking_for_sparsity() -> bool:
    """Whether the caller's caller is DDP, finding out which gradients a module gives."""
    return sys._getframe(2).f_code.co_name == "produces_sparse_gradient"


def is_unflattening() -> bool:
    """Whether the caller's caller is the reader of a flat distributed checkpoint.

    It takes the names of the states from `optimizer.state`, and would bring none to a new one.
    """
    return sys._getframe(2).f_code.co_name == "_unflatten_optim_state_dict"


@functools.cache
def foreach_rounds_factors() -> bool:
    """Unlike `mul_`, a CPU's `_foreach_mul_` may round its number to a 16-bit tensor's dtype."""
    x = torch.linspace(1, 2, 64, dtype=torch.bfloat16, device="cpu")
    exact = x * 0.9
    torch._foreach_mul_([x], 0.9)
    return not x.equal(exact)

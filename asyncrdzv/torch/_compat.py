"""Every private name of torch that asyncrdzv uses. Each is here for want of a public one."""

# ruff: noqa: SLF001

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

#: The key under which a module's `get_extra_state` is saved.
EXTRA_STATE = "_extra_state"
#: The modules that wait in collectives: DDP in `backward`, and compiled code in operators.
COLLECTIVE_MODULES = re.compile(r"torch\.(distributed|nn\.parallel|autograd|futures|_ops)\b")
#: In `distributed_c10d`: the function and the class that wrap a group at the debug level DETAIL.
DEBUG_FACTORY, DEBUG_WRAPPER = "_create_process_group_wrapper", "_ProcessGroupWrapper"
#: The placement with which FSDP2 cuts a dimension that tensor parallelism has cut.
STRIDED_SHARD = "_StridedShard"
#: The methods of torchrun's agent that the backend wraps.
AGENT_ASSIGN, AGENT_MONITOR, AGENT_STOP = "_assign_worker_ranks", "_monitor_workers", "_shutdown"
#: What the `.metadata` of a distributed checkpoint names, besides public classes.
METADATA_GLOBALS = {
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}


def all_groups() -> dict[dist.ProcessGroup, str]:
    """This process's groups, with the names of their backends."""
    return dict(dist.distributed_c10d._world.pg_backend_config)


def cuda_backend(group: Any) -> Any:
    """A group's backend for CUDA, without the wrapper of torch's debug settings."""
    backend = group._get_backend(torch.device("cuda"))
    return getattr(backend, "wrapped_pg", backend)


def collectives_begun() -> dict[str, int]:
    """How many collectives this rank has begun, by the name of their group."""
    counts: dict[str, int] = {}
    group: Any
    for group in all_groups():
        with contextlib.suppress(RuntimeError):  # Not every backend counts.
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def nccl_progress() -> dict[str, tuple[str, str]]:
    """For each NCCL group ever used, the last collective enqueued and the last that has ended."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
    groups = json.loads(dump(includeCollectives=False)).get("pg_status", {}) if dump else {}
    return {
        key: (each["last_enqueued_collective"], each["last_completed_collective"])
        for key, each in groups.items()
    }


@contextlib.contextmanager
def default_timeout(timeout: timedelta) -> Iterator[None]:
    """The block in which new groups get this timeout, unless they are given one."""
    c10d = vars(dist.distributed_c10d)
    before = {name: c10d[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    c10d.update(dict.fromkeys(before, timeout))
    try:
        yield
    finally:
        c10d.update(before)


def turn_off_static_launcher() -> None:
    """For an Inductor that has read its variables already."""
    if config := sys.modules.get("torch._inductor.config"):
        config.use_static_cuda_launcher = False  # type: ignore[attr-defined]


def gloo_group(
    store: dist.Store, rank: int, size: int, timeout: timedelta, interface: str | None
) -> Any:
    """Connect a gloo group. The public way to name its interface is a process-wide variable."""
    gloo: Any = dist.ProcessGroupGloo
    if interface is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(interface=interface)], timeout
    return gloo(store, rank, size, options)


def set_backend_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def write_count(tensor: torch.Tensor) -> int:
    """How often a tensor has been changed in place, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def module_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """A module's own children, parameters and buffers. The public lists skip repeats and `None`."""
    return [module._modules, module._parameters, module._buffers]


def loading_code(value: Any) -> list[Any]:
    """The methods and hooks that save and load an object, without those of its children."""
    methods = ["state_dict", "load_state_dict"]
    hooks: list[Any] = []
    if isinstance(value, torch.nn.Module):
        methods += "_save_to_state_dict", "get_extra_state"
        methods += "_load_from_state_dict", "set_extra_state"
        hooks += value._state_dict_pre_hooks, value._state_dict_hooks
        hooks += value._load_state_dict_pre_hooks, value._load_state_dict_post_hooks
    elif isinstance(value, torch.optim.Optimizer):
        methods.append("__setstate__")
        # A wrapper, such as Accelerate's, has no hooks of its own.
        tables = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
        hooks += (getattr(value, name, {}) for name in tables)
    return [getattr(value, name) for name in methods] + [h for each in hooks for h in each.values()]


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def clear_dtensor_caches() -> None:
    """Empty DTensor's caches, which know a mesh by its ranks and so would name dead groups."""
    if tensor := sys.modules.get("torch.distributed.tensor"):
        debug = importlib.import_module("torch.distributed.tensor.debug")
        if hasattr(debug, "_clear_sharding_prop_cache"):
            debug._clear_sharding_prop_cache()
        else:  # torch 2.9
            propagator = tensor.DTensor._op_dispatcher.sharding_propagator
            propagator.propagate_op_sharding.cache.cache_clear()


def hide_worker() -> int:
    """In a `DataLoader`'s worker: have `get_worker_info` give `None`, and return its number."""
    module: Any = torch.utils.data._utils.worker
    number: int = module._worker_info.id
    module._worker_info = None
    return number


def place_in_file(file: str, start: int, length: int) -> Any:
    """Where a chunk is, as the `.metadata` of a distributed checkpoint has it."""
    module = importlib.import_module("torch.distributed.checkpoint.filesystem")
    return module._StorageInfo(file, start, length)


def import_dynamo() -> None:
    """Make the slow import that DDP and the first optimizer would."""
    importlib.import_module("torch._dynamo")


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors in which a wrapper subclass keeps its values, by attribute."""
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: each for name, each in vars(tensor).items() if isinstance(each, torch.Tensor)}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor of a subclass has no memory of its own, as torch's pickling decides it."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return dispatches and not tensor.data_ptr()


def make_wrapper(
    kind: Any, shape: Any, stride: Any, dtype: torch.dtype, device: Any, requires_grad: bool
) -> torch.Tensor:
    wrapper: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides=stride, dtype=dtype, device=device, requires_grad=requires_grad
    )
    return wrapper

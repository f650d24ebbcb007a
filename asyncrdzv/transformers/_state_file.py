"""The file that completes a checkpoint of `Trainer`, so that a restart gives back every value.

`Trainer` saves weights under converted names, which it does not convert back, and with PEFT it
saves only the adapter. So each live tensor is looked up in its files by checksum. The file has:

- `version`: 1
- `checksums`: of all that the trainer keeps
- `places`: for a module's tensor that is in one of `Trainer`'s files, that file and its key
- `values`: the modules' other values, unless the script builds them the same in every process
- the entries of `modes.describe`: which parameters are frozen, and the optimizer's groups
- `extra`: the states of the objects that `Trainer` does not know
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from asyncrdzv import ConfigError
from asyncrdzv._adapters.checksums import Checksums, checksum
from asyncrdzv._adapters.ranks import gather
from asyncrdzv._adapters.trees import plain_name, shard_like, unshard

NAME = "elastic_state.pt"
_VERSION = 1

Modules = Mapping[str, nn.Module]


def initial_checksums(modules: Modules) -> Checksums:
    """Of the tensors that no optimizer steps, as the script has built them."""
    model = modules["model"].named_parameters(remove_duplicate=False)
    trained = {f"model.{plain_name(name)}" for name, each in model if each.requires_grad}
    return {
        path: checksum(value)
        for path, value in _values(modules)
        if isinstance(value, torch.Tensor) and path not in trained
    }


def changed_paths(modules: Modules, initial: Checksums, live: Checksums, sharded: bool) -> set[str]:
    """The values that a new process would not have. This is a collective.

    A frozen tensor that each rank has drawn at random is among them, since DDP has replaced it
    with rank 0's. Under FSDP2 the other ranks may have begun with empty tensors, and do not count.
    """
    paths = [path for path, _ in _values(modules)]
    own = [int(path not in initial or initial[path] != live[path]) for path in paths]
    ranks = gather(own)[: 1 if sharded else None]
    return {path for path, *changed in zip(paths, *ranks, strict=True) if any(changed)}


def find_places(folder: Path, modules: Modules, live: Checksums) -> dict[str, tuple[str, str]]:
    """Read the weights that `Trainer` has just written, and find the live tensors among them."""
    found = {}
    for path in folder.rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                found[checksum(file.get_tensor(key))] = str(path.relative_to(folder)), key
    return {path: found[live[path]] for path, _ in _values(modules) if live.get(path) in found}


def write(folder: Path | None, modules: Modules, paths: set[str], **entries: Any) -> None:
    """Save the values at `paths`. This is a collective, in which only some ranks have a folder."""
    values = {}
    for path, value in _values(modules):
        if path in paths:
            whole = unshard(value)
            values[path] = whole if folder else None
    if folder:
        torch.save({"version": _VERSION, "values": values, **entries}, folder / NAME)


def read(folder: Path) -> dict[str, Any] | None:
    """The file's entries, or `None` for a checkpoint of plain `Trainer` or an earlier release."""
    if not (folder / NAME).exists():
        return None
    saved: dict[str, Any] = torch.load(folder / NAME, "cpu", weights_only=True, mmap=True)
    if saved["version"] > _VERSION:
        raise ConfigError(f"{folder} was written by a later release of asyncrdzv; upgrade it")
    return saved


def load_modules(folder: Path, saved: Mapping[str, Any], modules: Modules) -> None:
    """Load what fits. The checksums then tell of the rest."""
    opened: Callable[[str], Any] = functools.cache(lambda name: safe_open(folder / name, "pt"))
    for name, module in modules.items():
        live, values = module.state_dict(), {}
        for key in live:
            path = f"{name}.{plain_name(key)}"
            if path in saved["values"]:
                values[key] = saved["values"][path]
            elif path in saved["places"]:
                file, stored_key = saved["places"][path]
                if (folder / file).exists() and stored_key in opened(file).keys():  # noqa: SIM118
                    values[key] = opened(file).get_tensor(stored_key)
        module.load_state_dict(shard_like(fitting(values, live), live), strict=False)


def fitting(values: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the live state dict has a key for, with the same shape."""
    return {
        key: value
        for key, value in values.items()
        if key in live and getattr(value, "shape", None) == getattr(live[key], "shape", None)
    }


def _values(modules: Modules) -> Iterator[tuple[str, Any]]:
    for name, module in modules.items():
        for key, value in module.state_dict().items():
            yield f"{name}.{plain_name(key)}", value

"""The files of one checkpoint, as docs/checkpoints.md describes them.

Importing `torch.distributed.checkpoint` takes about a second, so this module is loaded on demand.
"""

import json
import os
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._state.contents import HEADER
from asyncrdzv.torch._state.packing import Layout, Packed
from asyncrdzv.torch._state.tree import leaves

FORMAT = 1
MANIFEST, _LAYOUT, _RANDOM = "asyncrdzv.json", "layout.pt", "random.json"
_METADATA = ".metadata"
_PIECE_BYTES = 2**22


def write(folder: Path, packed: Packed, streams: Sequence[Any], facts: dict[str, Any]) -> None:
    """Fill the empty `folder`, and flush each file to the disk."""
    tree, _ = _for_torch(packed)
    # These are the steps of `dcp.save`, which would warn at each call that it has no group.
    planner, writer = (
        dcp.DefaultSavePlanner(),
        dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
    )
    planner.set_up_planner(tree, writer.storage_meta(), is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans, metadata = planner.create_global_plan(
        [writer.prepare_local_plan(planner.create_local_plan())]
    )
    (plan,) = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(planner.finish_plan(plan), planner).wait()])

    _write_file(folder / _LAYOUT, packed.layout.dump())
    _write_file(folder / _RANDOM, json.dumps(streams).encode())
    files = {path.name: _fingerprint(path) for path in sorted(folder.iterdir())}
    manifest = {"format": FORMAT, **facts, "files": files}
    _write_file(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > FORMAT:
        raise ConfigError(
            f"the checkpoint {folder} has format {manifest['format']}, and this asyncrdzv reads "
            f"format {FORMAT}; upgrade asyncrdzv"
        )
    return manifest


def read(folder: Path) -> tuple[Packed, list[Any]]:
    """The state in new memory, and each rank's random numbers. Damage raises any kind of error."""
    files = read_manifest(folder)["files"]
    for name in {_LAYOUT, _RANDOM, _METADATA, *files}:
        if _fingerprint(folder / Path(name).name) != files[name]:
            raise ValueError(f"{name} is not as it was written")
    layout = Layout.load((folder / _LAYOUT).read_bytes())
    packed = Packed(layout, [torch.empty(n, dtype=torch.uint8, device="cpu") for n in layout.sizes])
    _, tensors = _for_torch(packed)
    planner, reader = dcp.DefaultLoadPlanner(flatten_state_dict=False), dcp.FileSystemReader(folder)
    with (folder / _METADATA).open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    # An expanded tensor cannot be written to, so it is read aside.
    targets = {
        name: torch.empty(each.shape, dtype=each.dtype, device="cpu")
        if 0 in each.stride()
        else each
        for name, each in tensors.items()
    }
    planner.set_up_planner(targets, metadata, is_coordinator=True)
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(planner.create_local_plan(), planner).wait()
    for name, tensor in tensors.items():
        if targets[name] is not tensor:
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[once] = targets[name][once]
    return packed, json.loads((folder / _RANDOM).read_bytes())


def is_own_file(name: str) -> bool:
    """Whether `write` makes a file of this name, if only for a moment."""
    fixed = MANIFEST, _LAYOUT, _RANDOM, _METADATA, f"{_METADATA}.tmp"
    return name in fixed or (name.startswith("__") and name.endswith(".distcp"))


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads `.metadata` with plain pickle, which would run whatever the file names."""

    _ALLOWED = frozenset(
        {
            ("torch", "Size"),
            ("torch.serialization", "_get_layout"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("pathlib", "PosixPath"),
            ("pathlib._local", "PosixPath"),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._ALLOWED:
            return super().find_class(module.removesuffix("._local"), name)
        found = vars(torch).get(name) if module == "torch" else None
        if isinstance(found, torch.dtype):
            return found
        found = vars(dcp.metadata).get(name)
        if isinstance(found, type) and module == found.__module__ == dcp.metadata.__name__:
            return found
        raise pickle.UnpicklingError(f"{_METADATA} names {module}.{name}")


def _for_torch(packed: Packed) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The state as torch's tools expect it, and its tensors under the names that they get there.

    torch joins the keys on the way to a leaf with dots. Where two leaves would get one name, the
    later gets a `~`.
    """
    layout = packed.layout
    names: set[str] = set()
    tensors: dict[str, torch.Tensor] = {}

    def convert(branch: Any, name: str) -> Any:
        if view := layout.view_at(branch):
            tensors[name] = view.of(packed.blocks[view.block])
            return tensors[name]
        if isinstance(branch, dict):
            return dict(entry(str(key), value, name) for key, value in branch.items())
        if type(branch) not in (list, tuple, set) or not needs_entries(branch):
            # Sparse and empty tensors, and the like, are only in the layout.
            return None if isinstance(branch, torch.Tensor) else branch
        entries = dict(entry(str(index), item, name) for index, item in enumerate(branch))
        in_order = list(entries) == [str(index) for index in range(len(branch))]
        return list(entries.values()) if in_order else entries

    def entry(key: str, value: Any, parent: str) -> tuple[str, Any]:
        while (name := f"{parent}.{key}" if parent else key) in names:
            key += "~"
        names.add(name)
        return key, convert(value, name)

    def needs_entries(items: Any) -> bool:
        return any(
            isinstance(item, dict) or layout.view_at(leaf)
            for item in items
            for _, leaf in leaves(item)
        )

    header = {key: value for key, value in layout.outline[HEADER].items() if key != "details"}
    return convert(layout.outline | {HEADER: header}, ""), tensors


def _write_file(path: Path, data: bytes | bytearray) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _fingerprint(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return {"bytes": size, "crc32": crc}

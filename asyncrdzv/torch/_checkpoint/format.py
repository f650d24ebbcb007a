"""The files of one checkpoint, as docs/checkpoints.md describes them.

Importing `torch.distributed.checkpoint` takes about a second, so this module is loaded on demand.
"""

import dataclasses
import json
import math
import os
import pickle
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._compat import METADATA_GLOBALS
from asyncrdzv.torch._snapshot.shards import Part
from asyncrdzv.torch._state.registry import HEADER
from asyncrdzv.torch._state.sharded import Stub, Targets, box_of
from asyncrdzv.torch._state.windows import is_finite
from asyncrdzv.torch._tensors.packing import Layout, Packed
from asyncrdzv.torch._tensors.tree import leaves

FORMAT = 1
MANIFEST, _LAYOUT, _RANDOM = "asyncrdzv.json", "layout.pt", "random.json"
_METADATA, _DATA, _SHARE = ".metadata", "__0_0.distcp", "share.json"
_PUBLIC = ("version", "commits", "objects")
_PIECE_BYTES = 2**22


def write(
    folder: Path,
    packed: Packed,
    streams: Sequence[Any],
    facts: dict[str, Any],
    shares: Sequence[Path] = (),
) -> None:
    """Fill the empty `folder`, and flush each file. It takes the files of the ranks' `shares`."""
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
    results = writer.write_data(planner.finish_plan(plan), planner).wait()
    files = _take_shares(folder, packed.layout, shares, metadata, results)
    writer.finish(metadata, [results])

    _write_file(folder / _LAYOUT, packed.layout.dump())
    _write_file(folder / _RANDOM, json.dumps(streams).encode())
    files |= {each.name: _size_and_crc(each) for each in folder.iterdir() if each.name not in files}
    finite = _has_finite_weights(packed) and all(_note_in(share)["finite"] for share in shares)
    manifest = {"format": FORMAT, **facts, "finite": finite, "files": files}
    _write_file(folder / MANIFEST, json.dumps(manifest, indent=1).encode())


def write_share(folder: Path, parts: Mapping[int, Part]) -> None:
    """Write one rank's shards. `parts_in` shows them once they are all on the disk."""
    pieces = {
        MetadataIndex(key, box.offsets): part.shard(key)
        for part in parts.values()
        for key, (box, _) in part.index.items()
        if box.volume
    }
    items = [
        WriteItem(
            index,
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                ChunkStorageMetadata(index.offset or torch.Size(), piece.shape),
                TensorProperties(piece.dtype),
                piece.shape,
            ),
        )
        for index, piece in pieces.items()
    ]
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    (plan,) = writer.prepare_global_plan([dcp.SavePlan(items)])
    results = writer.write_data(plan, _Pieces(pieces)).wait()
    writer.finish(
        dcp.Metadata({}, {index: each.shape for index, each in pieces.items()}), [results]
    )
    finite = all(map(is_finite, pieces.values()))
    note = {"parts": [*parts], "file": _size_and_crc(folder / _DATA), "finite": finite}
    _write_file(folder / f"{_SHARE}.tmp", json.dumps(note).encode())
    (folder / f"{_SHARE}.tmp").rename(folder / _SHARE)


def parts_in(share: Path) -> set[int]:
    try:
        return set(_note_in(share)["parts"])
    except FileNotFoundError:
        return set()


def read_tensors(folder: Path, targets: Targets) -> None:
    """Fill regions of tensors, such as this rank's shards, from a checkpoint that is whole."""
    metadata, items = _read_metadata(folder), []
    for key, (box, _) in targets.items():
        if box.volume:
            chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
            items += create_read_items_for_chunk_list(
                key, metadata.state_dict_metadata[key], [chunk]
            )
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(dcp.LoadPlan(items), _Regions(targets)).wait()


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
        if _size_and_crc(folder / Path(name).name) != files[name]:
            raise ValueError(f"{name} is not as it was written")
    layout = Layout.load((folder / _LAYOUT).read_bytes())
    packed = Packed(layout, [torch.empty(n, dtype=torch.uint8, device="cpu") for n in layout.sizes])
    _, tensors = _for_torch(packed)
    # An expanded tensor cannot be written to, so it is read aside.
    targets = {
        name: torch.empty(each.shape, dtype=each.dtype, device="cpu")
        if 0 in each.stride()
        else each
        for name, each in tensors.items()
    }
    read_tensors(folder, {name: (box_of(each), each) for name, each in targets.items()})
    for name, tensor in tensors.items():
        if targets[name] is not tensor:
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[once] = targets[name][once]
    return packed, json.loads((folder / _RANDOM).read_bytes())


def is_own_file(name: str) -> bool:
    """Whether `write` makes a file of this name, if only for a moment."""
    fixed = MANIFEST, _LAYOUT, _RANDOM, _METADATA, _SHARE
    return name.removesuffix(".tmp") in fixed or (
        name.startswith("__") and name.endswith(".distcp")
    )


class _Pieces(dcp.DefaultSavePlanner):
    """Hands torch's writer the shards that it asks for."""

    def __init__(self, pieces: Mapping[MetadataIndex, torch.Tensor]) -> None:
        super().__init__()
        self._pieces = pieces

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index]


class _Regions(dcp.DefaultLoadPlanner):
    """Shows torch's reader where in the targets each piece goes."""

    def __init__(self, targets: Targets) -> None:
        super().__init__()
        self._targets = targets

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._targets[index.fqn][1]


def _take_shares(
    folder: Path, layout: Layout, shares: Sequence[Path], metadata: Any, results: list[WriteResult]
) -> dict[str, Any]:
    """Move the ranks' files here, and add their shards to torch's records. Gives their CRCs."""
    stubs = [stub for _, leaf in leaves(layout.outline) if (stub := Stub.at(leaf))]
    for stub in stubs:
        whole = TensorStorageMetadata(TensorProperties(stub.dtype), torch.Size(stub.shape), [])
        metadata.state_dict_metadata[stub.key], metadata.planner_data[stub.key] = whole, stub.path
    files = {}
    seen: set[MetadataIndex] = set()
    for number, share in enumerate(shares, 1):
        theirs, name = _read_metadata(share), f"__{number}_0.distcp"
        files[name] = _note_in(share)["file"]
        (share / _DATA).rename(folder / name)
        for index in theirs.storage_data.keys() - seen:
            place = dataclasses.replace(theirs.storage_data[index], relative_path=name)
            results.append(WriteResult(index, place.length, place))
            chunk = ChunkStorageMetadata(index.offset, theirs.planner_data[index])
            metadata.state_dict_metadata[index.fqn].chunks.append(chunk)
            seen.add(index)
    for stub in stubs:
        chunks = metadata.state_dict_metadata[stub.key].chunks
        if sum(chunk.sizes.numel() for chunk in chunks) != math.prod(stub.shape):
            raise ValueError(f"the ranks' shards of state.{stub.key} do not add up to it")
    return files


def _note_in(share: Path) -> Any:
    return json.loads((share / _SHARE).read_bytes())


def _has_finite_weights(packed: Packed) -> bool:
    """Parameters must be finite. The other tensors of objects may be infinite, as masks are."""
    header = packed.layout.outline[HEADER]
    attached = header.get("attached", {"names": [], "details": {}})
    objects = {*header["objects"], *attached["names"]}
    parameters = {
        *header["details"]["requires_grad"],
        *attached["details"].get("requires_grad", ()),
    }
    for path, view in packed.layout.views_by_path().items():
        tensor, is_parameter = (
            view.of(packed.blocks[view.block]),
            ".".join(map(str, path)) in parameters,
        )
        counts = is_parameter or path[0] in objects
        if counts and not is_finite(tensor) and (is_parameter or tensor.isnan().any()):
            return False
    return True


def _read_metadata(folder: Path) -> Any:
    with (folder / _METADATA).open("rb") as file:
        return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads `.metadata` with plain pickle, which would run whatever the file names."""

    _PATHS = ("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")
    _ALLOWED = frozenset({("torch", "Size"), *_PATHS, *METADATA_GLOBALS})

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
            rest = {key: value for key, value in branch.items() if not Stub.at(value)}
            return dict(entry(str(key), value, name) for key, value in rest.items())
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

    header = {key: value for key, value in layout.outline[HEADER].items() if key in _PUBLIC}
    return convert(layout.outline | {HEADER: header}, ""), tensors


def _write_file(path: Path, data: bytes | bytearray) -> None:
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _size_and_crc(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return {"bytes": size, "crc32": crc}

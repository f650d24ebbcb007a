"""The files of one checkpoint, as docs/checkpoints.md describes them.

Importing `torch.distributed.checkpoint` takes about a second, so this module is loaded on demand.
"""

import io
import json
import math
import pickle
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._checkpoint import chunks
from asyncrdzv.torch._checkpoint.chunks import Chunk
from asyncrdzv.torch._checkpoint.storage import Directory, open_storage
from asyncrdzv.torch._compat import METADATA_GLOBALS, place_in_file
from asyncrdzv.torch._snapshot.shards import Part
from asyncrdzv.torch._state.registry import HEADER
from asyncrdzv.torch._state.sharded import Stub, Targets, box_of
from asyncrdzv.torch._state.windows import is_finite
from asyncrdzv.torch._tensors.packing import Layout, Packed
from asyncrdzv.torch._tensors.tree import leaves

FORMAT = 1
MANIFEST, _LAYOUT, _RANDOM = "asyncrdzv.json", "layout.pt", "random.json"
_METADATA, _DATA, _CHECKSUMS = ".metadata", "__0_0.distcp", "checksums.json"
#: A share's data, the note that describes it, and an empty file that says that both are there.
_SHARE_FILES = ".distcp", ".json", ".done"
#: Earlier releases have left `share.json` and `.tmp` files behind.
_OWN_FILE = re.compile(
    r"(asyncrdzv|random|checksums|share)\.json(\.tmp)?|layout\.pt|\.metadata(\.tmp)?"
    r"|__\w+\.(distcp|json|done)|\.writer-\w+"
)
_PUBLIC = ("version", "commits", "objects")


class DataFile(NamedTuple):
    """A file of chunks that has been written."""

    name: str
    #: Its entry in the manifest.
    entry: dict[str, int]
    chunks: list[Chunk]
    finite: bool


def write(
    folder: Directory | Path,
    packed: Packed,
    streams: Sequence[Any],
    facts: dict[str, Any],
    shares: Sequence[DataFile] = (),
    check: Callable[[Collection[str]], None] = lambda files: None,
) -> None:
    """Add all other files to the `shares` in `folder`. The manifest comes last, after `check`."""
    folder, planner = _opened(folder), dcp.DefaultSavePlanner()
    planner.set_up_planner(_for_torch(packed)[0], None, is_coordinator=True)  # This flattens it.
    items = [
        (key, (0,) * value.dim() if isinstance(value, torch.Tensor) else None, value)
        for key, value in planner.state_dict.items()
    ]
    own = DataFile(_DATA, *chunks.write(folder, _DATA, items), _has_finite_weights(packed))
    data = [own, *shares]
    small: dict[str, bytes | bytearray] = {
        _METADATA: pickle.dumps(_metadata(planner, packed.layout, data)),
        _LAYOUT: packed.layout.dump(),
        _RANDOM: _json(streams),
        _CHECKSUMS: _json({each.name: {c.start: c.crc32 for c in each.chunks} for each in data}),
    }
    files = {name: folder.write(name, [content]) for name, content in small.items()}
    files |= {each.name: each.entry for each in data}
    check(files)
    finite = all(each.finite for each in data)
    manifest = {"format": FORMAT, **facts, "finite": finite, "files": files}
    folder.write(MANIFEST, [json.dumps(manifest, indent=1).encode()])


def write_share(folder: Directory, stem: str, part: Part, check: Callable[[], None]) -> None:
    """Write one part of the shards. `whole_shares` shows it, unless `check` then raises."""
    items = [(k, box.offsets, part.shard(k)) for k, (box, _) in part.index.items() if box.volume]
    data, note, mark = (stem + suffix for suffix in _SHARE_FILES)
    finite = all(is_finite(shard) for _, _, shard in items)
    folder.write(note, [_json([*chunks.write(folder, data, items), finite])])
    check()
    folder.write(mark, [])


def whole_shares(names: Iterable[str]) -> list[str]:
    """The stems of the shares among a folder's files. No share is opened before it is whole."""
    names = set(names)
    stems = {name.rpartition(".")[0] for name in names}
    return sorted(stem for stem in stems if all(stem + end in names for end in _SHARE_FILES))


def read_share(folder: Directory, stem: str) -> DataFile:
    entry, rows, finite = json.loads(folder.read(stem + _SHARE_FILES[1]))
    return DataFile(stem + _SHARE_FILES[0], entry, [Chunk(*row) for row in rows], finite)


def read_manifest(folder: Directory) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(folder.read(MANIFEST))
    if manifest["format"] > FORMAT:
        raise ConfigError(
            f"the checkpoint {folder} has format {manifest['format']}, and this asyncrdzv reads "
            f"format {FORMAT}; upgrade asyncrdzv"
        )
    return manifest


def read(folder: Directory | Path) -> tuple[Packed, list[Any]]:
    """All but the shards, in new memory, and each rank's random numbers. Damage raises."""
    reader = _Reader(_opened(folder))
    layout = Layout.load(reader.checked(_LAYOUT))
    packed = Packed(layout, [torch.empty(n, dtype=torch.uint8, device="cpu") for n in layout.sizes])
    _, tensors = _for_torch(packed)
    # An expanded tensor cannot be written to, so it is read aside.
    targets = {
        name: torch.empty(each.shape, dtype=each.dtype, device="cpu")
        if 0 in each.stride()
        else each
        for name, each in tensors.items()
    }
    reader.fill({name: (box_of(each), each) for name, each in targets.items()}, all_of=_DATA)
    for name, tensor in tensors.items():
        if targets[name] is not tensor:
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[once] = targets[name][once]
    return packed, json.loads(reader.checked(_RANDOM))


def read_tensors(folder: Directory | Path, targets: Targets) -> None:
    """Fill regions of tensors, such as this rank's shards. Only what is read is checked."""
    _Reader(_opened(folder)).fill(targets)


def is_own_file(name: str) -> bool:
    """Whether a writer makes a file of this name, if only for a moment."""
    return bool(_OWN_FILE.fullmatch(name))


class _Reader:
    """Reads parts of one checkpoint, and raises if any differs from what was written."""

    def __init__(self, folder: Directory) -> None:
        self._folder, self._files = folder, read_manifest(folder)["files"]

    def checked(self, name: str) -> bytes:
        return b"".join(self._pieces(name))

    def fill(self, targets: Targets, all_of: str = "") -> None:
        """The file `all_of` is also checked where it has no tensors, for torch's own tools."""
        metadata = _MetadataUnpickler(io.BytesIO(self.checked(_METADATA))).load()
        crcs = json.loads(self.checked(_CHECKSUMS)) if _CHECKSUMS in self._files else None
        files = chunks.plan_reads(metadata, targets)
        for place in metadata.storage_data.values():
            if place.relative_path == all_of:
                files[all_of].setdefault((place.offset, place.length), [])
        for name, reads in files.items():
            if crcs is None:  # An earlier release has checksums only of whole files.
                sum(1 for _ in self._pieces(name))
            chunks.read(self._folder, name, reads, crcs and crcs[name], targets)

    def _pieces(self, name: str) -> Iterable[bytes]:
        entry, size, crc = self._files[name], 0, 0
        for piece in self._folder.pieces(name, 0, entry["bytes"]):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
            yield piece
        if (size, crc) != (entry["bytes"], entry["crc32"]):
            raise ValueError(f"{name} is not as it was written")


def _opened(folder: Directory | Path) -> Directory:
    return folder if isinstance(folder, Directory) else Directory(open_storage(folder, math.inf))


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _metadata(planner: Any, layout: Layout, files: Sequence[DataFile]) -> Any:
    """torch's record of each value, and of where its chunks are."""
    stubs = [stub for _, leaf in leaves(layout.outline) if (stub := Stub.at(leaf))]
    forms: Mapping[str, Any] = planner.state_dict | {stub.key: stub for stub in stubs}
    values: dict[str, Any] = {
        key: TensorStorageMetadata(TensorProperties(each.dtype), torch.Size(each.shape), [])
        if isinstance(each, torch.Tensor | Stub)
        else BytesStorageMetadata()
        for key, each in forms.items()
    }
    places = {}
    for file in files:
        for key, offsets, sizes, start, length, _ in file.chunks:
            if (index := MetadataIndex(key, offsets)) not in places:
                places[index] = place_in_file(file.name, start, length)
                if offsets is not None:
                    region = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                    values[key].chunks.append(region)
    for stub in stubs:
        if sum(chunk.sizes.numel() for chunk in values[stub.key].chunks) != math.prod(stub.shape):
            raise ValueError(f"the ranks' shards of state.{stub.key} do not add up to it")
    paths = planner.mappings | {stub.key: stub.path for stub in stubs}
    return dcp.Metadata(values, paths, places, StorageMeta(), "1.0.0")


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

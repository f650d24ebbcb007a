"""The data files of `torch.distributed.checkpoint`: chunks, each as `torch.save` writes it.

torch's own writer copies every view, and keeps the copies until its file ends. This one copies one
small chunk at a time, and gives each a checksum, so that a reader can check just what it needs.
"""

import io
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from asyncrdzv.torch._checkpoint.storage import Directory
from asyncrdzv.torch._state.sharded import Targets

MOST_BYTES = 2**24

#: A key, the offsets of a tensor in the whole one or `None` for any other value, and the value.
Item = tuple[str, Sequence[int] | None, Any]
#: By a chunk's start and length in its file: what to copy from it.
Reads = dict[tuple[int, int], list[ReadItem]]


class Chunk(NamedTuple):
    """A value or a region of a tensor, and its place in a file."""

    key: str
    offsets: Sequence[int] | None
    sizes: Sequence[int]
    start: int
    length: int
    crc32: int


def write(
    folder: Directory, file: str, items: Sequence[Item]
) -> tuple[dict[str, int], list[Chunk]]:
    """Return the file's entry for the manifest, and its chunks."""
    chunks: list[Chunk] = []

    def blocks() -> Iterator[memoryview]:
        start = 0
        for key, offsets, value in itertools.chain.from_iterable(map(_split, items)):
            sizes = () if offsets is None else tuple(value.shape)
            if offsets is not None:  # `torch.save` would write all of a view's storage.
                value = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            torch.save(value, buffer := io.BytesIO())
            data = buffer.getbuffer()
            chunks.append(Chunk(key, offsets, sizes, start, len(data), zlib.crc32(data)))
            start += len(data)
            yield data

    return folder.write(file, blocks(), size_of(value for _, _, value in items)), chunks


def size_of(values: Iterable[Any]) -> int:
    return sum(each.nbytes for each in values if isinstance(each, torch.Tensor))


def plan_reads(metadata: Any, targets: Targets) -> defaultdict[str, Reads]:
    """The chunks that have the targets' regions, by file."""
    files: defaultdict[str, Reads] = defaultdict(dict)
    for key, (box, _) in targets.items():
        region = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
        whole = metadata.state_dict_metadata[key] if box.volume else None
        items = create_read_items_for_chunk_list(key, whole, [region]) if whole else []
        if sum(math.prod(item.lengths) for item in items) != box.volume:
            raise ValueError(f"it does not have all of state.{key}")
        for item in items:
            place = metadata.storage_data[item.storage_index]
            files[place.relative_path].setdefault((place.offset, place.length), []).append(item)
    return files


def read(
    folder: Directory, file: str, reads: Reads, crcs: Mapping[str, int] | None, targets: Targets
) -> None:
    """Fill the targets from one file. `crcs` are its chunks' checksums, by their starts."""
    for (start, length), data in _contents(folder, file, sorted(reads)):
        if len(data) != length or (crcs is not None and zlib.crc32(data) != crcs[str(start)]):
            raise ValueError(f"{file} is not as it was written")
        for item in reads[start, length]:
            source = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            target = targets[item.dest_index.fqn][1].detach()
            _region(target, item.dest_offsets, item.lengths).copy_(
                _region(source, item.storage_offsets, item.lengths)
            )


def _split(item: Item) -> Iterator[Item]:
    key, offsets, value = item
    if offsets is None or value.nbytes <= MOST_BYTES:
        yield item
        return
    dim = next(dim for dim, size in enumerate(value.shape) if size > 1)
    rows = max(1, MOST_BYTES * value.shape[dim] // value.nbytes)
    for number, part in enumerate(value.split(rows, dim)):
        moved = [at + number * rows * (each == dim) for each, at in enumerate(offsets)]
        yield from _split((key, moved, part))


def _contents(
    folder: Directory, file: str, places: Sequence[tuple[int, int]]
) -> Iterator[tuple[tuple[int, int], bytes]]:
    """Neighbours are read together, since each request to a bucket takes its time."""
    runs: list[list[tuple[int, int]]] = []
    for place in places:
        if not runs or sum(runs[-1][-1]) != place[0]:
            runs.append([])
        runs[-1].append(place)
    for run in runs:
        pieces, buffer = folder.pieces(file, run[0][0], sum(run[-1])), bytearray()
        for start, length in run:
            while len(buffer) < length and (piece := next(pieces, b"")):
                buffer += piece
            data = bytes(memoryview(buffer)[:length])
            del buffer[:length]
            yield (start, length), data


def _region(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        tensor = tensor.narrow(dim, offset, size)
    return tensor

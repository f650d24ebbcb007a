"""The part of a state's tensors that one commit looks at, and its fingerprint."""

import bisect
import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import xxhash

from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._tensors.packing import has_plain_memory, is_dense
from asyncrdzv.torch._tensors.tree import is_tensor

#: A window has up to this many bytes, unless there would be more than so many windows.
_WINDOW_BYTES, _MOST_WINDOWS = 2**20, 100
#: A device mixes so much at once, and needs three times that as scratch memory.
_BATCH_BYTES = 2**24
#: Odd numbers with well-spread bits, which fit in an int64.
_SPREAD, _MIX = 0x2545F4914F6CDD1D, 0x61C8864680B583EB


def window(sizes: Sequence[int], commit: int, least: int = 1) -> Iterator[tuple[int, int, int]]:
    """For some of the tensors of these sizes: its index, and a start and an end among its bytes.

    The windows of 100 commits in a row cover all bytes. There are at least `least` windows.
    """
    ends = list(itertools.accumulate(sizes))
    total = ends[-1] if ends else 0
    count = min(_MOST_WINDOWS, max(least, 1, -(-total // _WINDOW_BYTES)))
    start, end = (total * (commit % count + step) // count for step in (0, 1))
    for index in range(bisect.bisect_right(ends, start), len(ends)):
        if (offset := ends[index] - sizes[index]) >= end:
            break
        yield index, max(start - offset, 0), min(end - offset, sizes[index])


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in one dimension: in their own memory, unless that has gaps."""
    dense = tensor.detach() if is_dense(tensor) else tensor.detach().contiguous()
    return dense.as_strided([dense.numel()], [1])


def fingerprint(leaves: Sequence[Any], commit: int) -> int:
    """60 bits for that commit's window of the tensors, and for all other leaves."""
    tensors: list[torch.Tensor] = []
    parts: list[Any] = []
    for leaf in leaves:
        (tensors if is_tensor(leaf) and has_plain_memory(leaf) else parts).append(leaf)
    digest, by_device = xxhash.xxh3_64(), dict[torch.device, list[torch.Tensor]]()
    for index, start, end in window([each.nbytes for each in tensors], commit):
        tensor = tensors[index] if tensors[index].is_contiguous() else flat(tensors[index])
        if tensor.is_cpu:
            digest.update((ctypes.c_char * (end - start)).from_address(tensor.data_ptr() + start))
        else:
            by_device.setdefault(tensor.device, []).append(
                flat(tensor).view(torch.uint8)[start:end]
            )
    return as_number([parts, digest.intdigest(), *map(mixed_sum, by_device.values())])


def as_number(tree: Any) -> int:
    return int(checksum(tree), 16) >> 4


def mixed_sum(pieces: Sequence[torch.Tensor]) -> int:
    """A checksum of bytes from torch's own operators, so that only the result leaves the device."""
    parts = [part for piece in pieces for part in piece.split(_BATCH_BYTES)]
    starts = itertools.accumulate(map(len, parts), initial=0)
    total = torch.zeros((), dtype=torch.int64, device=parts[0].device)
    for _, group in itertools.groupby(
        zip(starts, parts, strict=False), lambda p: p[0] // _BATCH_BYTES
    ):
        batch = [part for _, part in group]
        padding = batch[0].new_zeros(-sum(map(len, batch)) % 8)
        words = torch.cat([*batch, padding]).view(torch.int64)
        words += torch.arange(len(words), device=words.device).mul_(_SPREAD)
        for shift in 31, 29:
            words.bitwise_xor_(words >> shift).mul_(_MIX)
        total = total * _SPREAD + words.sum()
    return int(total)


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass and no scratch memory, since the least and the greatest carry any NaN along."""
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return True
    return all(map(math.isfinite, torch.stack(torch.aminmax(tensor)).tolist()))

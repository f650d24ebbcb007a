"""The part of a state's tensors that one commit looks at, and its fingerprint."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from asyncrdzv.torch._checksum import block_checksum, checksum
from asyncrdzv.torch._tensors.packing import has_plain_memory, is_dense
from asyncrdzv.torch._tensors.tree import is_tensor

#: A window has up to this many bytes, unless there would be more than so many windows.
_WINDOW_BYTES, _MOST_WINDOWS = 2**20, 100
#: A device mixes so much at once, and needs three times that as scratch memory.
_BATCH_BYTES = 2**24
#: Odd numbers with well-spread bits, which fit in an int64.
_SPREAD, _MIX = 0x2545F4914F6CDD1D, 0x61C8864680B583EB


def window(tensors: Sequence[torch.Tensor], commit: int) -> Iterator[torch.Tensor]:
    """Flat pieces of `tensors`. Those of 100 commits in a row cover all of them."""
    total = sum(tensor.nbytes for tensor in tensors)
    count = min(_MOST_WINDOWS, -(-total // _WINDOW_BYTES)) or 1
    start, end = (total * (commit % count + step) // count for step in (0, 1))
    for tensor in tensors:
        first, last = (min(max(at, 0), tensor.nbytes) // tensor.itemsize for at in (start, end))
        if first < last:
            dense = tensor.detach() if is_dense(tensor) else tensor.detach().contiguous()
            yield dense.as_strided([dense.numel()], [1])[first:last]
        start, end = start - tensor.nbytes, end - tensor.nbytes


def fingerprint(leaves: Sequence[Any], commit: int) -> int:
    """60 bits for that commit's window of the tensors, and for all other leaves."""
    tensors: list[torch.Tensor] = []
    parts: list[Any] = []
    for leaf in leaves:
        (tensors if is_tensor(leaf) and has_plain_memory(leaf) else parts).append(leaf)
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for piece in window(tensors, commit):
        by_device.setdefault(piece.device, []).append(piece.view(torch.uint8))
    for device, pieces in by_device.items():
        parts.append([*map(block_checksum, pieces)] if device.type == "cpu" else mixed_sum(pieces))
    return as_number(parts)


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
    return bool(torch.stack(torch.aminmax(tensor)).isfinite().all())

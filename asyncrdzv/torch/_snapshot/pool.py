"""Host memory that is used again, since fresh memory takes longer to touch than to copy into."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from asyncrdzv.torch._tensors.packing import Layout

_LEAST_BYTES = 2**16
_MOST_SIZES = 32
_ALIGNMENT = 512

#: A block's size, and whether it is pinned.
Kind = tuple[int, bool]


class BufferPool:
    """Free blocks of host memory, by kind."""

    def __init__(self) -> None:
        self._free: defaultdict[Kind, list[torch.Tensor]] = defaultdict(list)
        self._prefetched: Future[list[torch.Tensor]] | None = None

    def take(self, kinds: Iterable[Kind], first: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """A block of each kind: one of `first` if it fits, else a free one, else a new one."""
        preferred = defaultdict(list)
        for block in reversed(first):
            preferred[kind_of(block)].append(block)
        found = [(kind, _pop(preferred[kind] or self._free[kind])) for kind in kinds]
        new = iter(_new([kind for kind, block in found if block is None]))
        return [next(new) if block is None else block for _, block in found]

    def give(self, blocks: Iterable[torch.Tensor]) -> None:
        for block in blocks:
            self._free[kind_of(block)].append(block)

    def clear(self) -> None:
        self._free.clear()

    def prefetch(self, kinds: Sequence[Kind]) -> bool:
        """Allocate and touch blocks in a thread, for `collect`. True once they are ready."""
        if not self._prefetched:
            threads = ThreadPoolExecutor(1, "asyncrdzv-allocate")
            self._prefetched = threads.submit(lambda: [block.zero_() for block in _new(kinds)])
            threads.shutdown(wait=False)
        return self._prefetched.done()

    def collect(self) -> None:
        """Wait for the prefetched blocks, if there are any, and add them to the free ones."""
        prefetched, self._prefetched = self._prefetched, None
        with contextlib.suppress(MemoryError, RuntimeError):  # `take` will try again, and raise.
            self.give(prefetched.result() if prefetched else ())


def kind_of(block: torch.Tensor) -> Kind:
    """That of a block in host memory, or of the copy of one that is on a GPU."""
    return block.nbytes, block.is_cuda or (torch.cuda.is_initialized() and block.is_pinned())


def large_blocks(layout: Layout) -> dict[int, int]:
    """How many blocks of host memory a state has of each size, for the sizes that matter most."""
    blocks = zip(layout.sizes, layout.devices, strict=True)
    counts = Counter(size for size, device in blocks if device == "cpu" and size >= _LEAST_BYTES)
    return dict(sorted(counts.items(), key=lambda each: -each[0] * each[1])[:_MOST_SIZES])


def plan_slabs(sizes: Sequence[int]) -> list[tuple[int, dict[int, int]]]:
    """Pack blocks into slabs of a power of two: each slab's size, and its blocks' offsets by index.

    torch rounds each pinned allocation up to such a size, so one for each block wastes up to half.
    """
    rest = {i: -(-sizes[i] // _ALIGNMENT) * _ALIGNMENT for i in range(len(sizes))}
    rest, slabs = dict(sorted(rest.items(), key=lambda each: -each[1])), []

    def fill(size: int) -> tuple[float, int, dict[int, int]]:
        offsets, used = {}, 0
        for index, needed in rest.items():
            if used + needed <= size:
                offsets[index], used = used, used + needed
        return used / size, size, offsets

    while rest:
        for_all = 1 << max(sum(rest.values()) - 1, 1).bit_length()
        _, size, offsets = max(fill(for_all), fill(for_all // 2), key=lambda each: each[:2])
        slabs.append((size, offsets))
        rest = {index: needed for index, needed in rest.items() if index not in offsets}
    return slabs


def _new(kinds: Sequence[Kind]) -> list[torch.Tensor]:
    pinned = [size for size, is_pinned in kinds if is_pinned and size]
    carved = {}
    for size, offsets in plan_slabs(pinned):
        slab = _allocate(size, pinned=True).untyped_storage()
        for index, start in offsets.items():
            # A storage of its own, or torch's writer of checkpoints would clone the block.
            carved[index] = _allocate(0).set_(slab[start : start + pinned[index]])
    in_order = (carved[index] for index in range(len(pinned)))
    return [next(in_order) if is_pinned and size else _allocate(size) for size, is_pinned in kinds]


def _allocate(size: int, *, pinned: bool = False) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def _pop(blocks: list[torch.Tensor]) -> torch.Tensor | None:
    return blocks.pop() if blocks else None

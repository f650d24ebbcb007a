"""Host memory that is used again, since fresh memory takes longer to touch than to copy into."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from asyncrdzv.torch._tensors.packing import Layout

_LEAST_BYTES = 2**16
_MOST_SIZES = 32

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
        return [(preferred[kind] or self._free[kind] or [_new(kind)]).pop() for kind in kinds]

    def give(self, blocks: Iterable[torch.Tensor]) -> None:
        for block in blocks:
            self._free[kind_of(block)].append(block)

    def clear(self) -> None:
        self._free.clear()

    def prefetch(self, kinds: Sequence[Kind]) -> bool:
        """Allocate and touch blocks in a thread, for `collect`. True once they are ready."""
        if not self._prefetched:
            threads = ThreadPoolExecutor(1, "asyncrdzv-allocate")
            self._prefetched = threads.submit(lambda: [_new(kind).zero_() for kind in kinds])
            threads.shutdown(wait=False)
        return self._prefetched.done()

    def collect(self) -> None:
        """Wait for the prefetched blocks, if there are any, and add them to the free ones."""
        prefetched, self._prefetched = self._prefetched, None
        with contextlib.suppress(MemoryError, RuntimeError):  # `take` will try again, and raise.
            self.give(prefetched.result() if prefetched else ())


def kind_of(block: torch.Tensor) -> Kind:
    """That of a block in host memory, or of the copy of one that is on a GPU."""
    return block.numel(), block.is_cuda or (torch.cuda.is_initialized() and block.is_pinned())


def large_blocks(layout: Layout) -> dict[int, int]:
    """How many blocks of host memory a state has of each size, for the sizes that matter most."""
    blocks = zip(layout.sizes, layout.devices, strict=True)
    counts = Counter(size for size, device in blocks if device == "cpu" and size >= _LEAST_BYTES)
    return dict(sorted(counts.items(), key=lambda each: -each[0] * each[1])[:_MOST_SIZES])


def _new(kind: Kind) -> torch.Tensor:
    return torch.empty(kind[0], dtype=torch.uint8, device="cpu", pin_memory=kind[1])

"""Host memory that a newcomer gets ready for the state, before the others stop for it.

Fresh memory takes several times longer to touch than to copy into. What a newcomer lacks is mostly
its optimizer's state, which torch makes only in the first step.
"""

import contextlib
from collections import Counter
from collections.abc import Mapping

import torch

from asyncrdzv.torch._tensors.packing import Layout

_LEAST_BYTES = 2**16
_MOST_SIZES = 32


def large_blocks(layout: Layout) -> dict[int, int]:
    """How many blocks of host memory a state has of each size, for the sizes that matter most."""
    blocks = zip(layout.sizes, layout.devices, strict=True)
    counts = Counter(size for size, device in blocks if device == "cpu" and size >= _LEAST_BYTES)
    return dict(sorted(counts.items(), key=lambda each: -each[0] * each[1])[:_MOST_SIZES])


class Reserve:
    """Blocks whose pages have been touched."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[torch.Tensor]] = {}

    def fill(self, wanted: Mapping[int, int], own: Mapping[int, int], times: int) -> None:
        """For so many copies of what `wanted` has beyond `own`. Both are from `large_blocks`.

        Sizes that this node has none of are left out, since they may be another model's.
        """
        with contextlib.suppress(MemoryError, RuntimeError):  # The transfer will try, and raise.
            for size in wanted.keys() & own.keys():
                self._blocks[size] = [
                    torch.zeros(size, dtype=torch.uint8, device="cpu")
                    for _ in range(times * (wanted[size] - own[size]))
                ]

    def block_for(self, layout: Layout, index: int) -> torch.Tensor:
        """One from the reserve, or else a new one."""
        fitting = layout.devices[index] == "cpu" and self._blocks.get(layout.sizes[index])
        return fitting.pop() if fitting else layout.new_block(index)

    def take_all(self) -> list[torch.Tensor]:
        by_size, self._blocks = self._blocks, {}
        return [block for blocks in by_size.values() for block in blocks]

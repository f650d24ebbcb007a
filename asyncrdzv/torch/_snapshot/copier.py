"""Copies the live tensors of a commit, shards or not, into host memory."""

import threading
from collections.abc import Iterable, Sequence

import torch

from asyncrdzv.torch._checksum import span_of
from asyncrdzv.torch._snapshot.frozen import FrozenTensors
from asyncrdzv.torch._snapshot.live_weights import LiveWeights
from asyncrdzv.torch._snapshot.offload import Offload
from asyncrdzv.torch._snapshot.pool import BufferPool, kind_of
from asyncrdzv.torch._state.registry import StateRegistry


class Copier:
    """Chooses the memory for each copy, and leaves out the tensors that need none."""

    def __init__(self, registry: StateRegistry, weights: LiveWeights) -> None:
        self._registry, self._weights = registry, weights
        self.pool, self.offload, self.frozen = BufferPool(), Offload(), FrozenTensors()
        #: The addresses that each checkpoint's writer reads, until its event is set.
        self._pins: list[tuple[threading.Event, set[int]]] = []
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def pin(self, blocks: Iterable[torch.Tensor], released: threading.Event) -> None:
        self._pins.append((released, {block.data_ptr() for block in blocks}))

    def writable(self, blocks: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Those of these blocks that are neither live, nor a frozen tensor's, nor being saved.

        Each comes once, though tied shards have had one block for as long as they were frozen.
        """
        self._pins = [pin for pin in self._pins if not pin[0].is_set()]
        taken = {copy.data_ptr() for copy in self.frozen.copies.values()}
        taken.update(*(addresses for _, addresses in self._pins))
        unique = {block.data_ptr(): block for block in blocks}
        return [b for at, b in unique.items() if at not in taken and not self._weights.has(b)]

    def allocate(
        self, sources: Sequence[torch.Tensor], spare: Iterable[torch.Tensor], *, thorough: bool
    ) -> list[torch.Tensor]:
        """A block for each tensor, which `copy` will fill. It prefers the `spare` ones.

        With `thorough`, a frozen tensor keeps its block only if every byte is still equal.
        """
        self.offload.wait()
        shared, spare = self._weights.choose(), self.writable(spare)
        spans = [*map(span_of, sources)]
        copied = {
            span
            for span, s in zip(spans, sources, strict=True)
            if s.is_contiguous() and span[0] not in shared
        }
        right = self.frozen.check(self._registry.everything, copied, thorough=thorough)
        blocks = [
            s if at[0] in shared else right.get(at) for at, s in zip(spans, sources, strict=True)
        ]
        lacking = [index for index, block in enumerate(blocks) if block is None]
        taken = self.pool.take([kind_of(sources[index]) for index in lacking], spare)
        self._pairs = [(new, sources[index]) for index, new in zip(lacking, taken, strict=True)]
        rest = iter(taken)
        return [next(rest) if block is None else block for block in blocks]

    def copy(self, sources: Sequence[torch.Tensor], blocks: Sequence[torch.Tensor]) -> None:
        """Begin to fill the blocks that `allocate` has just given."""
        pairs, self._pairs = self._pairs, []
        self.offload.copy(
            [(_like(source, block), source) for block, source in pairs if len(block)],
            self._registry.everything,
        )
        self.frozen.note(dict(zip(map(span_of, sources), blocks, strict=True)))
        self.pool.clear()


def _like(tensor: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    is_block = tensor.dtype is torch.uint8 and tensor.dim() == 1
    return block if is_block else block.view(tensor.dtype).view(tensor.shape)

"""Finding out whether tensors have been written to, without a copy of them."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from asyncrdzv.torch._checksum import block_checksum
from asyncrdzv.torch._compat import write_count
from asyncrdzv.torch._tensors.packing import has_plain_memory, memory_of, span
from asyncrdzv.torch._tensors.subclasses import flatten
from asyncrdzv.torch._tensors.tree import is_dtensor, is_tensor, leaves, local_of

_SAMPLED_BYTES = 64


class MutationGuard:
    """Shows which of some tensors have been written to.

    torch counts the writes to a tensor, but not those through `.data`. So a few bytes from all over
    each are kept too. A thorough guard has each parameter's checksum, which also forgives a write
    that changes nothing, such as DDP's first broadcast.

    Of the `counted` tensors, only the writes are counted. An `earlier` guard of much the same
    memory saves most of the work of making this one.
    """

    @torch.no_grad()
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        *,
        thorough: bool = False,
        counted: Mapping[str, torch.Tensor] = {},
        earlier: "MutationGuard | None" = None,
    ) -> None:
        self.counts_writes = True
        self._writes = [(name, each, write_count(each)) for name, each in counted.items()]
        self._checksums: dict[str, tuple[torch.Tensor, int]] = {}
        self._picks: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
        self._sizes: list[tuple[torch.Tensor, int]] = []
        known = earlier._picks_by_memory() if earlier else {}  # noqa: SLF001
        for name, tensor in tensors.items():
            self._writes.append((name, tensor, write_count(tensor)))
            for part in plain_parts(tensor):
                if part is not tensor:  # A write to a shard does not count for its DTensor.
                    self._writes.append((name, part, write_count(part)))
                if (pick := known.get((part.data_ptr(), size := span(part)))) is None:
                    # An odd step meets the low bytes of numbers as well as the high ones.
                    pick = memory_of(part)[:: size // _SAMPLED_BYTES | 1]
                self._picks.setdefault(pick.device, []).append((name, pick))
                self._sizes.append((pick, size))
                if thorough and type(tensor) is nn.Parameter:
                    self._checksums[name] = (block := memory_of(part)), block_checksum(block)
        self._samples = self._sample()
        self._changed: str | None = None

    def changed(self) -> str | None:
        """The name of a tensor that has changed. Once there is one, it stays."""
        if name := self._changed or next(self.all_changed(), None):
            self._changed = name
        return name

    def all_changed(self) -> Iterator[str]:
        for name, tensor, count in self._writes:
            if name in self._checksums:
                block, before = self._checksums[name]
                if block_checksum(block) != before:
                    yield name
            elif self.counts_writes and write_count(tensor) != count:
                yield name
        for device, now in self._sample().items():
            if not torch.equal(now, self._samples[device]):
                names, picks = zip(*self._picks[device], strict=True)
                differences = (now != self._samples[device]).cpu().split([*map(len, picks)])
                yield from (n for n, each in zip(names, differences, strict=True) if each.any())

    def _picks_by_memory(self) -> dict[tuple[int, int], torch.Tensor]:
        return {(pick.data_ptr(), size): pick for pick, size in self._sizes}

    def _sample(self) -> dict[torch.device, torch.Tensor]:
        return {on: torch.cat([pick for _, pick in picks]) for on, picks in self._picks.items()}


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The plain tensors with its values on this rank: itself, its shard, or a subclass's own."""
    if is_tensor(tensor):
        if has_plain_memory(tensor):
            yield tensor
    elif is_dtensor(tensor):
        yield from plain_parts(local_of(tensor))
    else:
        for _, leaf in leaves(flatten(tensor)):
            if isinstance(leaf, torch.Tensor):
                yield from plain_parts(leaf)

"""The checksums that a rollback needs, worked out while the ranks of a new round connect."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.optim import Optimizer

from asyncrdzv.torch._checksum import Known, block_checksum, span_of
from asyncrdzv.torch._snapshot.capture import Snapshot
from asyncrdzv.torch._snapshot.store import SnapshotStore
from asyncrdzv.torch._state.details import Values, named_parameters, parts_of
from asyncrdzv.torch._tensors.packing import has_plain_memory, is_dense
from asyncrdzv.torch._tensors.tree import is_tensor, leaves

#: Smaller tensors are mostly Python's work, which would keep the GIL from the rendezvous.
_LEAST_BYTES = 2**18


class EarlySums:
    """Hashes the large tensors in host memory in a thread: the last commit's, and the live ones.

    Most rounds end before a step has changed the weights, which then need not be copied back.
    """

    def __init__(self, store: SnapshotStore, values: Values) -> None:
        self._store = store
        self._work: tuple[Snapshot, Future[tuple[Known, Known]]] | None = None
        if (snapshot := store.snapshot) and store.token:
            states = [[*each.state.values()] for _, each in parts_of(values, Optimizer)]
            live = [*named_parameters(values).values(), *(leaf for _, leaf in leaves(states))]
            threads = ThreadPoolExecutor(1, "asyncrdzv-checksums")
            sums = threads.submit(_checksums, _large(snapshot.packed.blocks), _large(live))
            self._work = snapshot, sums
            threads.shutdown(wait=False)

    def take(self) -> tuple[Known, Known]:
        """Wait for both. There are none if a checkpoint has taken the snapshot's place since."""
        work, self._work = self._work, None
        return work[1].result() if work and work[0] is self._store.snapshot else ({}, {})


def _large(found: Iterable[Any]) -> list[torch.Tensor]:
    plain = (each for each in found if is_tensor(each) and each.is_cpu and has_plain_memory(each))
    return [each for each in plain if each.nbytes >= _LEAST_BYTES and is_dense(each)]


def _checksums(kept: list[torch.Tensor], live: list[torch.Tensor]) -> tuple[Known, Known]:
    of_kept = {span_of(block): block_checksum(block) for block in kept}
    return of_kept, {at: block_checksum(t) for t in live if (at := span_of(t)) not in of_kept}

"""How a rank keeps its last commit, and gets back to it or on to a better one."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from asyncrdzv.torch._state.contents import Contents
from asyncrdzv.torch._state.details import Skeleton
from asyncrdzv.torch._state.packing import Packed, pack
from asyncrdzv.torch._state.transfer import StateTransfer

#: Less memory than this is found at once.
_SLOW_BYTES = 2**24


class Loan:
    """One commit, whose memory does not change until `give_back` is called, from any thread."""

    def __init__(self, packed: Packed, commits: int) -> None:
        self.packed, self.commits = packed, commits
        self.returned = threading.Event()

    def give_back(self) -> None:
        self.returned.set()


class Recovery(Protocol):
    """All that the loop of rounds knows about where a commit is kept."""

    @property
    def commits(self) -> int:
        """The count of the commit that this rank holds, or -1 if it holds none."""

    @property
    def on_gpu(self) -> bool:
        """Whether the state has CUDA tensors."""

    def keep(self) -> None:
        """Make the live state the commit that this rank holds."""

    def roll_back(self) -> None:
        """Make the live state the commit that this rank holds again."""

    def take(self, transfer: StateTransfer, *, same_commit: bool, compare: bool) -> bool:
        """Make the live state the source's commit. True if it is not the one that this rank holds.

        Args:
            transfer: Which every rank passes at the same time.
            same_commit: This rank has trained up to the source's commit.
            compare: So has some rank other than the source.
        """

    def load(self, saved: Packed) -> None:
        """Make the live state the one in `saved`, whose memory it may keep."""

    def load_tree(self, tree: Mapping[str, Any]) -> None:
        """Likewise, for a state that a node of the first release has sent, or will."""

    def prepare_loan(self) -> bool:
        """Get ready to lend a commit while training goes on. True once that is done."""

    def lend(self) -> Loan | None:
        """The commit that this rank holds, if any, for a checkpoint."""


class CopyRecovery:
    """Keeps a copy of the whole state, which only the next `keep` changes.

    A peer's state goes straight into the live objects. So a transfer that is cut short spoils
    nothing that counts, and there is never a third copy, except while a checkpoint is written.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        #: `None` while it is being overwritten.
        self._copy: Packed | None = None
        self._commits = -1
        self._skeleton = Skeleton({})
        self._loans: list[Loan] = []
        #: Memory for the next commit, for when the copy is on loan.
        self._spare: Future[list[torch.Tensor]] | None = None
        self.keep()

    @property
    def commits(self) -> int:
        return self._commits if self._copy else -1

    @property
    def on_gpu(self) -> bool:
        return self._copy is not None and "cuda" in self._copy.layout.devices

    def keep(self) -> None:
        live, skeleton = pack(self._contents.capture_checked()), Skeleton(self._contents.values)
        spare = self._copy.blocks if self._copy else []
        if not all(loan.returned.is_set() for loan in self._loans):
            spare = self._spare.result() if self._spare else []
        if self._loans:
            self._loans, self._spare = [], None
        self._copy = None
        self._skeleton, self._commits = skeleton, self._contents.ledger.commits
        self._copy = live.copy(spare)

    def roll_back(self) -> None:
        if self._copy:
            self._contents.restore_structure(self._skeleton)
            self._copy_in(self._copy, own=True)

    def take(self, transfer: StateTransfer, *, same_commit: bool, compare: bool) -> bool:
        own = self._copy if same_commit or transfer.is_source else None
        layout = transfer.layout(own)
        lacking = transfer.lacking(layout, own, compare=compare)
        if own and transfer.is_source:
            transfer.move(own.blocks, lacking)
            self.roll_back()
            return False
        if own:
            self._contents.restore_structure(self._skeleton)
        blocks = self._contents.destinations(layout)
        transfer.move(blocks, lacking)
        for index in set(range(len(blocks))) - lacking[transfer.rank]:
            assert own
            blocks[index].copy_(own.blocks[index])
        self._contents.adopt(Packed(layout, blocks), own=own is not None)
        return True

    def load(self, saved: Packed) -> None:
        self._copy_in(saved, own=False)

    def load_tree(self, tree: Mapping[str, Any]) -> None:
        self._contents.load(tree)
        self._contents.drop_the_rest(tree)

    def prepare_loan(self) -> bool:
        if self._copy is None or sum(self._copy.layout.sizes) < _SLOW_BYTES:
            return True
        if not self._spare:
            # Fresh memory takes longer to touch than to copy into, so do that beside the steps.
            blocks = self._copy.blocks
            self._spare = _aside(lambda: [torch.zeros_like(block) for block in blocks])
        return self._spare.done()

    def lend(self) -> Loan | None:
        if self._copy is None:
            return None
        self._loans.append(Loan(self._copy, self._commits))
        return self._loans[-1]

    def _copy_in(self, saved: Packed, *, own: bool) -> None:
        blocks = self._contents.destinations(saved.layout)
        for block, source in zip(blocks, saved.blocks, strict=True):
            block.copy_(source)
        self._contents.adopt(Packed(saved.layout, blocks), own=own)


def _aside(allocate: Callable[[], list[torch.Tensor]]) -> Future[list[torch.Tensor]]:
    blocks: Future[list[torch.Tensor]] = Future()

    def run() -> None:
        try:
            blocks.set_result(allocate())
        except (MemoryError, RuntimeError):
            blocks.set_result([])  # The commit will try for itself, and raise.

    threading.Thread(target=run, name="asyncrdzv-allocate").start()
    return blocks

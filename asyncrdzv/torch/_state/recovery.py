"""How a rank keeps its last commit, and gets back to it or on to a better one."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from asyncrdzv._runtime import log
from asyncrdzv.torch._checksum import block_checksum, checksum
from asyncrdzv.torch._state.contents import HEADER, Contents
from asyncrdzv.torch._state.details import Skeleton
from asyncrdzv.torch._state.offload import Offload
from asyncrdzv.torch._state.reserve import Reserve, large_blocks
from asyncrdzv.torch._state.transfer import StateTransfer
from asyncrdzv.torch._tensors.packing import Packed, pack

#: Less memory than this is found at once.
_SLOW_BYTES = 2**24
_SMALL_BYTES = 2**14


class Loan:
    """One commit, whose memory does not change until `give_back` is called, from any thread."""

    def __init__(self, packed: Packed, commits: int) -> None:
        self.packed, self.commits = packed, commits
        self.returned = threading.Event()
        #: False if the user's loop has written to the memory all the same.
        self.is_unchanged: Callable[[], bool] = lambda: True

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

    @property
    def agrees_before_a_step(self) -> bool:
        """Whether the ranks must agree before an optimizer steps, since that cannot be undone."""

    @property
    def has_stepped(self) -> bool:
        """Whether there is no way back, so that the next commit must not wait for its vote."""

    @property
    def header(self) -> Mapping[str, Any]:
        """That of the commit that this rank holds, or else empty."""

    def training(self, agree: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """The block in which `train` runs. `agree` raises unless all ranks are about to step."""

    def hint(self) -> str:
        """A cheap checksum of the commit's small tensors, in which ranks most often differ."""

    def large_blocks(self) -> dict[int, int]:
        """What a newcomer would pass to `make_room`. Any thread may ask."""

    def make_room(self, blocks: Mapping[int, int]) -> None:
        """Get the memory ready for a state with these blocks, until the next `keep`."""

    def forget(self) -> None:
        """Hold no commit."""

    def keep(self) -> None:
        """Make the live state the commit that this rank holds."""

    def roll_back(self) -> None:
        """Make the live state the commit that this rank holds again."""

    def give(self, transfer: StateTransfer) -> None:
        """In place of `take`, for a rank that is known to have the source's state already."""

    def take(self, transfer: StateTransfer, *, same_commit: bool) -> bool:
        """Make the live state the source's commit. True if it is not the one that this rank holds.

        Args:
            transfer: Which every rank passes at the same time.
            same_commit: This rank has trained up to the source's commit.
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
    """Keeps a copy of the whole state in host memory, which only the next `keep` changes.

    A peer's state goes straight into the live objects. So a transfer that is cut short spoils
    nothing that counts, and there is never a third copy, except while a checkpoint is written.
    """

    agrees_before_a_step = False

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        #: `None` while it is being overwritten.
        self._copy: Packed | None = None
        self._commits = -1
        self._skeleton = Skeleton({})
        self._loans: list[Loan] = []
        #: Memory for the next commit, for when the copy is on loan.
        self._spare: Future[list[torch.Tensor]] | None = None
        self._reserve = Reserve()
        self._offload = Offload()
        #: Only while `train` runs may the copy still be on its way from a GPU.
        self._trains = False
        self.keep()

    @property
    def commits(self) -> int:
        return self._commits if self._copy else -1

    @property
    def on_gpu(self) -> bool:
        return self._copy is not None and "cuda" in self._copy.layout.devices

    @property
    def has_stepped(self) -> bool:
        return False

    @property
    def header(self) -> Mapping[str, Any]:
        return self._copy.layout.outline[HEADER] if self._copy else {}

    @contextlib.contextmanager
    def training(self, agree: Callable[[], None]) -> Iterator[None]:
        self._trains = True
        try:
            yield
        finally:
            self._trains, copy, self._copy = False, self._copy, None
            if self._offload.wait():
                self._copy = copy
            else:
                log.warning(
                    "an optimizer's state was changed outside its step while commit %d was being "
                    "copied from the GPU, so this rank holds no commit",
                    self._commits,
                )

    def hint(self) -> str:
        blocks = self._copy.blocks if self._copy else []
        return checksum([block_checksum(each) for each in blocks if each.numel() <= _SMALL_BYTES])

    def large_blocks(self) -> dict[int, int]:
        return large_blocks(self._last_layout)

    def make_room(self, blocks: Mapping[int, int]) -> None:
        self._reserve.fill(blocks, self.large_blocks(), 1 if self.agrees_before_a_step else 2)

    def forget(self) -> None:
        self._copy = None

    def keep(self) -> None:
        self._offload.wait()
        live, skeleton = pack(self._contents.capture_checked()), Skeleton(self._contents.values)
        spare = self._copy.blocks if self._copy else []
        if not all(loan.returned.is_set() for loan in self._loans):
            spare = self._spare.result() if self._spare else []
        if self._loans:
            self._loans, self._spare = [], None
        self._copy = None
        self._skeleton, self._commits = skeleton, self._contents.ledger.commits
        self._last_layout = live.layout
        self._copy = self._copy_of(live, [*spare, *self._reserve.take_all()])
        if not self._trains:
            self._offload.wait()

    def roll_back(self) -> None:
        if self._copy:
            self._contents.restore_structure(self._skeleton)
            blocks = self._contents.destinations(self._copy.layout)
            _copy_blocks(blocks, self._copy.blocks)
            self._contents.adopt(Packed(self._copy.layout, blocks), own=True)

    def give(self, transfer: StateTransfer) -> None:
        assert self._copy
        lacking = transfer.lacking(transfer.layout(self._copy), self._copy)
        transfer.move(self._copy.blocks, lacking)

    def take(self, transfer: StateTransfer, *, same_commit: bool) -> bool:
        if transfer.is_source:
            self.give(transfer)
            self.roll_back()
            return False
        own = self._copy if same_commit else None
        layout = transfer.layout(own)
        lacking = transfer.lacking(layout, own)
        if own:
            self._contents.restore_structure(self._skeleton)
        blocks = self._contents.destinations(layout, new_block=self._reserve.block_for)
        self._before_overwriting([blocks[index] for index in lacking[transfer.rank]])
        if own:
            same = set(range(len(blocks))) - lacking[transfer.rank]
            _copy_blocks([blocks[index] for index in same], [own.blocks[index] for index in same])
        transfer.move(blocks, lacking)
        self._contents.adopt(Packed(layout, blocks), own=own is not None)
        return True

    def load(self, saved: Packed) -> None:
        blocks = self._contents.destinations(saved.layout, saved.blocks)
        self._before_overwriting(blocks)
        _copy_blocks(blocks, saved.blocks)
        self._contents.adopt(Packed(saved.layout, blocks), own=False)

    def load_tree(self, tree: Mapping[str, Any]) -> None:
        self._contents.load(tree)
        self._contents.drop_the_rest(tree)

    def prepare_loan(self) -> bool:
        if self._copy is None or sum(self._copy.layout.sizes) < _SLOW_BYTES:
            return True
        if not self._spare:
            # Fresh memory takes longer to touch than to copy into, so do that beside the steps.
            blocks = self._copy.blocks
            self._spare = _aside(
                lambda: [torch.zeros_like(each, pin_memory=each.is_pinned()) for each in blocks]
            )
        return self._spare.done()

    def lend(self) -> Loan | None:
        if self._copy is None or not self._offload.wait():
            return None
        self._loans.append(Loan(self._copy, self._commits))
        return self._loans[-1]

    def _copy_of(self, live: Packed, spare: Sequence[torch.Tensor]) -> Packed:
        return self._offload.copy(live, spare, self._contents.values)

    def _before_overwriting(self, blocks: Sequence[torch.Tensor]) -> None:
        """These blocks of the live state are about to get another commit's bytes."""


def _copy_blocks(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)


def _aside(allocate: Callable[[], list[torch.Tensor]]) -> Future[list[torch.Tensor]]:
    blocks: Future[list[torch.Tensor]] = Future()

    def run() -> None:
        try:
            blocks.set_result(allocate())
        except (MemoryError, RuntimeError):
            blocks.set_result([])  # The commit will try for itself, and raise.

    threading.Thread(target=run, name="asyncrdzv-allocate").start()
    return blocks

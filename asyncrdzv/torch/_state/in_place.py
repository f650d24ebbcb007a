"""A commit without a copy of the weights, for `copy_weights=False`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from attrs import evolve
from torch import nn
from torch.optim import Optimizer

from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._checksum import block_checksum
from asyncrdzv.torch._compat import collectives_begun, write_count
from asyncrdzv.torch._state.contents import Contents
from asyncrdzv.torch._state.details import Values, named_parameters
from asyncrdzv.torch._state.recovery import CopyRecovery, Loan
from asyncrdzv.torch._tensors.packing import Packed, has_plain_memory, memory_of
from asyncrdzv.torch._tensors.tree import is_tensor, leaves

_RULE = (
    "With copy_weights=False, follow each optimizer.step() with state.commit(), make no collective "
    "between the two, and change parameters and optimizer state only there. Or leave copy_weights "
    "True."
)
#: Up to this commit, every byte of the parameters is checked in each step.
_THOROUGH_COMMITS = 2
_SAMPLED_BYTES = 64


class InPlaceRecovery(CopyRecovery):
    """Keeps the live parameters and optimizer state as the commit's own, and copies the rest.

    They change only from an `optimizer.step()` to the commit after it. The ranks agree to begin
    that stretch, and nothing in it depends on a peer, so a rank that begins it gets through. If
    one does not after all, or has its weights half overwritten by a transfer, it holds no commit.
    """

    agrees_before_a_step = True

    def __init__(self, contents: Contents) -> None:
        #: The addresses of the blocks that are live memory.
        self._borrowed: set[int] = set()
        self._lent: list[Loan] = []
        #: While `train` runs.
        self._seal: Seal | None = None
        self._hooks = contextlib.ExitStack()
        self._agree: Callable[[], None] = lambda: None
        #: The optimizers that have stepped since the commit, and the collectives begun by then.
        self._stepped: list[Optimizer] = []
        self._collectives: dict[str, int] = {}
        self._watched: list[Optimizer] = []
        super().__init__(contents)

    @property
    def has_stepped(self) -> bool:
        return bool(self._stepped)

    @contextlib.contextmanager
    def training(self, agree: Callable[[], None]) -> Iterator[None]:
        self._agree, self._watched = agree, []
        self._seal_weights(thorough=True)
        try:
            yield
            if self._stepped:
                raise ConfigError(f"train returned after a step that it had not committed. {_RULE}")
        finally:
            self._hooks.close()
            assert self._seal
            if self._copy and (self._stepped or self._seal.broken_at()):
                log.warning("this rank's weights have changed since its commit, so it holds none")
                self._copy = None
            self._seal, self._stepped, self._agree = None, [], lambda: None

    def keep(self) -> None:
        if self._stepped and collectives_begun() != self._collectives:
            raise ConfigError(
                "there was a collective between optimizer.step() and state.commit(), whose failure "
                f"would lose the state. {_RULE}"
            )
        if self._seal and not self._stepped:
            self._check_seal()
        super().keep()
        self._stepped = []
        if self._seal:
            self._seal_weights(thorough=self.commits <= _THOROUGH_COMMITS)

    def load_tree(self, tree: Mapping[str, Any]) -> None:
        self._wait_for_loans()
        super().load_tree(tree)

    def prepare_loan(self) -> bool:
        return True

    def lend(self) -> Loan | None:
        if loan := super().lend():
            self._lent = [*(each for each in self._lent if not each.returned.is_set()), loan]
            if seal := self._seal:  # A later rollback counts as a write, but changes nothing.
                loan.is_unchanged = lambda: not seal.broken_at(count_writes=self._seal is seal)
        return loan

    def _copy_of(self, live: Packed, spare: Sequence[torch.Tensor]) -> Packed:
        spare = [block for block in spare if block.data_ptr() not in self._borrowed]
        weights = {each.data_ptr() for each in _weights(self._contents.values).values()}
        self._borrowed = weights.intersection(block.data_ptr() for block in live.blocks)
        rest = [block for block in live.blocks if block.data_ptr() not in weights]
        copies = iter(evolve(live, blocks=rest).copy(spare).blocks)
        blocks = [each if each.data_ptr() in weights else next(copies) for each in live.blocks]
        return evolve(live, blocks=blocks)

    def _before_overwriting(self, blocks: Sequence[torch.Tensor]) -> None:
        if any(block.data_ptr() in self._borrowed for block in blocks):
            self._wait_for_loans()
            self._copy = None

    def _seal_weights(self, *, thorough: bool) -> None:
        values = self._contents.values
        self._seal = Seal(_weights(values), thorough=thorough)
        for optimizer in values.values():
            if isinstance(optimizer, Optimizer) and optimizer not in self._watched:
                self._watched.append(optimizer)
                self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not self._stepped:
            self._wait_for_loans()
            self._check_seal()
            self._agree()
            self._collectives = collectives_begun()
        self._stepped.append(optimizer)
        # A subclass that calls its parent's `step` comes here twice, which is no second step.
        if self._stepped.count(optimizer) > len(type(optimizer).__mro__) - 2:
            raise ConfigError(f"an optimizer stepped again without a commit. {_RULE}")

    def _check_seal(self) -> None:
        assert self._seal
        if name := self._seal.broken_at():
            self._copy = None
            raise ConfigError(
                f"state.{name} has changed since the commit, and not by an optimizer of the state. "
                f"{_RULE}"
            )

    def _wait_for_loans(self) -> None:
        while self._lent:
            self._lent[-1].returned.wait()
            self._lent.pop()


class Seal:
    """Shows whether any of some tensors has been written to, without a copy of them.

    torch counts the writes to a tensor, but not those through `.data`. So a few bytes from all over
    each are kept too. A thorough seal has each parameter's checksum, which also forgives a write
    that changes nothing, such as DDP's first broadcast.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], *, thorough: bool) -> None:
        self._tensors = tensors
        self._memory = {name: memory_of(tensor) for name, tensor in tensors.items()}
        self._writes = {name: write_count(tensor) for name, tensor in tensors.items()}
        self._samples = self._sample()
        self._checksums = {
            name: block_checksum(self._memory[name])
            for name, tensor in tensors.items()
            if thorough and isinstance(tensor, nn.Parameter)
        }
        self._broken_at: str | None = None

    def broken_at(self, *, count_writes: bool = True) -> str | None:
        """The name of a tensor that has changed. Once there is one, it stays."""
        if name := self._broken_at or self._look(count_writes):
            self._broken_at = name
        return name

    def _look(self, count_writes: bool) -> str | None:
        for name, tensor in self._tensors.items():
            if name in self._checksums:
                if block_checksum(self._memory[name]) != self._checksums[name]:
                    return name
            elif count_writes and write_count(tensor) != self._writes[name]:
                return name
        for device, now in self._sample().items():
            if not torch.equal(now, self._samples[device]):
                first = int((now != self._samples[device]).nonzero()[0])
                for name, sample in self._picks(device).items():
                    if (first := first - sample.numel()) < 0:
                        return name
        return None

    def _sample(self) -> dict[torch.device, torch.Tensor]:
        devices = {block.device for block in self._memory.values()}
        return {device: torch.cat([*self._picks(device).values()]) for device in devices}

    def _picks(self, device: torch.device) -> dict[str, torch.Tensor]:
        # An odd step meets the low bytes of numbers as well as the high ones.
        return {
            name: block[:: block.numel() // _SAMPLED_BYTES | 1]
            for name, block in self._memory.items()
            if block.device == device
        }


def _weights(values: Values) -> dict[str, torch.Tensor]:
    """Parameters and optimizer state, except what a forward pass is meant to change."""
    found = named_parameters(values)
    renormed = set()
    for name, value in values.items():
        if isinstance(value, Optimizer):
            for path, leaf in leaves(value.state_dict().get("state"), (name, "state")):
                found[".".join(map(str, path))] = leaf
        elif isinstance(value, nn.Module):
            for module in value.modules():
                if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm:
                    renormed.add(id(module.weight))
    return {
        name: each
        for name, each in found.items()
        if is_tensor(each) and has_plain_memory(each) and id(each) not in renormed
    }

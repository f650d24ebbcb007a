"""Frozen parameters, whose one copy serves all commits for as long as they are seen to be equal."""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from asyncrdzv.torch._checksum import block_checksum
from asyncrdzv.torch._snapshot.guard import MutationGuard, plain_parts
from asyncrdzv.torch._state.details import Values, named_parameters, parts_of
from asyncrdzv.torch._tensors.packing import is_dense, memory_of

#: To copy less than this costs no more than to check it.
_LEAST_BYTES = 2**16
#: Each commit compares so many bytes more, and the next one goes on from there.
_WINDOW_BYTES = 2**21
#: So many commits at the start of a round compare everything.
_THOROUGH_COMMITS = 2

#: The address and the size of some memory.
Span = tuple[int, int]


class Frozen(NamedTuple):
    """A frozen parameter, and one of the plain tensors that have its values."""

    parameter: torch.Tensor
    tensor: torch.Tensor


class FrozenTensors:
    """The host copies of frozen parameters, by name. Call `check` and `note` around each copy.

    Being frozen does not keep a parameter from changing: a teacher's do, through `.data`. One that
    is seen to change is from then on left to be copied like any other tensor.
    """

    def __init__(self) -> None:
        self.copies: dict[str, torch.Tensor] = {}
        self._changing: set[str] = set()
        #: The live memory of each copy, as of the last commit, and what `check` has found since.
        self._watched: dict[str, torch.Tensor] = {}
        self._found: dict[str, Frozen] = {}
        self._guard = MutationGuard({})
        self._checks, self._is_level = 0, True

    @property
    def spans(self) -> set[Span]:
        return set(map(span_of, self._watched.values()))

    def check(
        self, objects: Values, leave_out: Collection[int], *, thorough: bool
    ) -> dict[Span, torch.Tensor]:
        """The copies that are still right, by the live memory. `leave_out` has addresses."""
        found = {
            name: each
            for name, each in find_frozen(objects).items()
            if name not in self._changing and each.tensor.data_ptr() not in leave_out
        }
        self._checks += 1
        self._is_level = thorough or self._checks <= _THOROUGH_COMMITS
        suspects = set(found if self._is_level else self._suspects())
        right = {}
        for name in found.keys() & self.copies.keys():
            tensor, watched = found[name].tensor, self._watched.get(name)
            is_known = watched is not None and span_of(watched) == span_of(tensor)
            if (is_known and name not in suspects) or _equal(memory_of(tensor), self.copies[name]):
                right[span_of(tensor)] = self.copies[name]
            elif watched is not None:
                self._changing.add(name)
                del found[name]
        self._found, self.copies = found, {}  # The stale ones can be freed now.
        return right

    def note(self, copy_of: Callable[[Span], torch.Tensor | None]) -> None:
        """Remember the copies of what `check` has found. A commit need not have all of that."""
        copies = {name: copy_of(span_of(each.tensor)) for name, each in self._found.items()}
        self.copies = {name: copy for name, copy in copies.items() if copy is not None}
        found, self._found = {name: self._found[name] for name in self.copies}, {}
        is_same = found.keys() == self._watched.keys() and all(
            span_of(each.tensor) == span_of(self._watched[name]) for name, each in found.items()
        )
        if not is_same or self._guard.changed():
            self._watched = {name: memory_of(each.tensor) for name, each in found.items()}
            self._guard = MutationGuard({name: each.parameter for name, each in found.items()})

    def mend(self) -> list[str]:
        """Compare all, unless the last commit has. Returns the names of the copies that were stale.

        What samples do not show has most likely been missed by earlier commits as well, so it is
        written into the copy. What they show has happened after the last commit.
        """
        later, stale = set(self._guard.all_changed()), []
        for name in () if self._is_level else self._watched.keys() & self.copies.keys():
            if not _equal(self._watched[name], self.copies[name]):
                self._changing.add(name)
                if name not in later:
                    self.copies[name].copy_(self._watched[name])
                    stale.append(name)
        self._is_level = True
        return sorted(stale)

    def let_go(self) -> None:
        """Keep only the copies, so that the live tensors can be loaded or freed."""
        self._watched, self._guard = {}, MutationGuard({})
        self._checks, self._is_level = 0, True

    def _suspects(self) -> Iterator[str]:
        yield from self._guard.all_changed()
        windows = -(-sum(map(len, self._watched.values())) // _WINDOW_BYTES)
        start = self._checks % max(windows, 1) * _WINDOW_BYTES
        for name, live in self._watched.items():
            window = slice(max(start, 0), max(start + _WINDOW_BYTES, 0))
            if window.start < min(window.stop, len(live)) and name in self.copies:
                yield from () if _equal(live[window], self.copies[name][window]) else [name]
            start -= len(live)


def find_frozen(objects: Values) -> dict[str, Frozen]:
    """The large tensors of the parameters that no optimizer is going to step."""
    frozen = {
        id(each): (name, each)
        for name, each in reversed(named_parameters(objects).items())
        if not each.requires_grad and each.grad is None
    }
    for _, optimizer in parts_of(objects, Optimizer) if frozen else ():
        for stepped in optimizer.state:  # As in a GAN, whose halves are frozen in turn.
            frozen.pop(id(stepped), None)
    return {
        f"{name}[{number}]" if number else name: Frozen(parameter, tensor)
        for name, parameter in frozen.values()
        for number, tensor in enumerate(plain_parts(parameter))
        if tensor.nbytes >= _LEAST_BYTES and is_dense(tensor)
    }


def span_of(tensor: torch.Tensor) -> Span:
    return tensor.data_ptr(), tensor.nbytes


def _equal(live: torch.Tensor, copy: torch.Tensor) -> bool:
    """By checksums, which take no memory on the device."""
    return len(live) == len(copy) and block_checksum(live) == block_checksum(copy)

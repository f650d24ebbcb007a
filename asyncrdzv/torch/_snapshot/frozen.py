"""Frozen parameters, whose one copy serves all commits for as long as they are seen to be equal."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.torch._checksum import block_checksum, span_of
from asyncrdzv.torch._snapshot.guard import MutationGuard, plain_parts
from asyncrdzv.torch._state.details import Values, named_parameters, parts_of
from asyncrdzv.torch._state.registry import StateRegistry
from asyncrdzv.torch._tensors.packing import Layout, is_dense, memory_of, pack

#: To copy less than this costs no more than to check it.
_LEAST_BYTES = 2**16
#: Each commit compares so many bytes more, and the next one goes on from there.
_WINDOW_BYTES = 2**20
#: So many commits at the start of a round compare everything.
_THOROUGH_COMMITS = 2
#: One commit in so many looks for parameters that have been frozen since.
_SEARCH_COMMITS = 100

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
        #: As of the last commit: the live memory of each copy, and the copies by that memory.
        self._watched: dict[str, torch.Tensor] = {}
        self.by_span: dict[Span, torch.Tensor] = {}
        self._parameters: dict[str, torch.Tensor] = {}
        self._guard = MutationGuard({})
        #: What `check` has found, unless that is as before.
        self._found: dict[str, Frozen] | None = None
        self._checks, self._is_level = 0, True
        #: How often `mend` has written into a copy, which a checkpoint may have been reading.
        self.mends = 0

    @property
    def live_blocks(self) -> Iterable[torch.Tensor]:
        return self._watched.values()

    def check(
        self, objects: Values, spans: Set[Span], *, thorough: bool
    ) -> dict[Span, torch.Tensor]:
        """Of the live memory that is to be copied, that whose copy is still right."""
        self._checks += 1
        self._is_level = thorough or self._checks <= _THOROUGH_COMMITS
        suspects = set(self.copies if self._is_level else self._suspects())
        searches = self._is_level or not self._checks % _SEARCH_COMMITS
        if not (suspects or searches) and self.by_span.keys() <= spans:
            return self.by_span
        found, right = {}, {}
        for name, each in find_frozen(objects).items():
            if name in self._changing or (span := span_of(each.tensor)) not in spans:
                continue
            copy, found[name] = self.copies.get(name), each
            is_known = copy is self.by_span.get(span) and name not in suspects
            if copy is not None and (is_known or _equal(memory_of(each.tensor), copy)):
                right[span] = copy
            elif name in self._watched:
                self._changing.add(name)
                del found[name]
        self._found, self.copies, self.by_span = found, {}, {}  # The stale ones can be freed now.
        return right

    def note(self, blocks: Mapping[Span, torch.Tensor]) -> None:
        """Remember the copies of what `check` has found, given all copies by their live memory."""
        if self._found is not None:
            self._watch(self._found, blocks)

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
                    self.mends += 1
                    self.copies[name].copy_(self._watched[name])
                    stale.append(name)
        self._is_level = True
        return sorted(stale)

    def let_go(self) -> None:
        """Keep only the copies, so that the live tensors can be loaded or freed."""
        copies = self.copies
        self._watch({}, {})
        self.copies, self._checks, self._is_level = copies, 0, True

    def _watch(self, found: Mapping[str, Frozen], blocks: Mapping[Span, torch.Tensor]) -> None:
        self._watched = {name: memory_of(each.tensor) for name, each in found.items()}
        self.by_span = {span: blocks[span] for span in map(span_of, self._watched.values())}
        self.copies = {name: blocks[span_of(live)] for name, live in self._watched.items()}
        self._parameters = {name: each.parameter for name, each in found.items()}
        self._guard, self._found = MutationGuard(self._parameters), None

    def _suspects(self) -> Iterator[str]:
        yield from self._changing & self.copies.keys()
        yield from (name for name, each in self._parameters.items() if each.requires_grad)
        yield from self._guard.all_changed()
        windows = -(-sum(size for _, size in self.by_span) // _WINDOW_BYTES)
        start = self._checks % max(windows, 1) * _WINDOW_BYTES
        for name, live in self._watched.items():
            if -_WINDOW_BYTES < start < live.nbytes and name in self.copies:
                window = slice(max(start, 0), start + _WINDOW_BYTES)
                if not _equal(live[window], self.copies[name][window]):
                    yield name
            start -= live.nbytes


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


def frozen_blocks(
    layout: Layout, registry: StateRegistry, copies: Iterable[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """By the blocks of `layout`: the frozen tensors, live or among `copies`, of the same paths."""
    objects = registry.announced | registry.values
    modules = {name: each for name, each in objects.items() if isinstance(each, Module)}
    found = find_frozen(modules).values()
    spans = {*map(span_of, copies), *(span_of(each.tensor) for each in found)}
    if not spans:
        return {}
    frozen = {id(each.parameter) for each in found}
    live = {
        name: {key: each for key, each in module.named_parameters() if id(each) in frozen}
        for name, module in modules.items()
    }
    wanted, blocks = layout.views_by_path(), {}
    for own in filter(None, (registry.pending, pack(live))):
        for path, view in own.layout.views_by_path().items():
            block, theirs = own.blocks[view.block], wanted.get(path)
            if theirs and span_of(block) in spans and len(block) == layout.sizes[theirs.block]:
                blocks[theirs.block] = block
    return blocks


def _equal(live: torch.Tensor, copy: torch.Tensor) -> bool:
    """By checksums, which take no memory on the device."""
    return len(live) == len(copy) and block_checksum(live) == block_checksum(copy)

"""Which entries of a state must be the same on all ranks."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.torch._compat import EXTRA_STATE
from asyncrdzv.torch._state.comparison import Container, entries
from asyncrdzv.torch._state.details import Values, is_loader, parts_of, renormed_weights
from asyncrdzv.torch._state.sharded import Stub
from asyncrdzv.torch._tensors.packing import Packed, has_plain_memory
from asyncrdzv.torch._tensors.tree import Path, is_tensor

Role = Literal["trained", "other"]


class Roles:
    """The role of each entry, which holds for as long as the state keeps its form.

    What a forward pass changes may differ, as a loader's place may, and has no role. Tensors are
    known by their memory, so that those inside a wrapper of the user's count too.
    """

    def __init__(self, objects: Values, tree: Mapping[str, Any], packed: Packed) -> None:
        """`tree` is what the live `objects` have just given, and `packed` has its memory."""
        self._loaders = {name for name, each in objects.items() if is_loader(each)}
        self._optimizers = {name for name, each in objects.items() if isinstance(each, Optimizer)}
        self._large = self._optimizers | {n for n, v in objects.items() if isinstance(v, Module)}
        self._by_path: dict[Path, Role | None] = {}
        #: The block of each tensor that fills one, by its path; and where the other entries are.
        self._blocks: dict[Path, int] = {}
        self._rest: set[Path] = set()
        by_address = _roles_by_address(objects)
        numbers = {(block.data_ptr(), block.numel()): n for n, block in enumerate(packed.blocks)}
        for path, leaf in (e for name in tree for e in entries(tree[name], (name,))):
            address = leaf.data_ptr() if is_tensor(leaf) and has_plain_memory(leaf) else None
            if address in by_address:
                self._by_path[path] = by_address[address]
            if address and (address, leaf.nbytes) in numbers:
                self._blocks[path] = numbers[address, leaf.nbytes]
            elif isinstance(leaf, Container) or Stub.at(leaf):  # They are part of the form.
                continue
            elif path[0] in self._large and self.of(path):
                self._rest.add(path[:2])
        in_order = ((path, self.of(path)) for path in sorted(self._blocks, key=str))
        self._compared = [(p[0], role, self._blocks[p]) for p, role in in_order if role]

    def of(self, path: Path) -> Role | None:
        if path[0] in self._loaders or any(str(key).endswith(EXTRA_STATE) for key in path[1:]):
            return None
        is_state = path[0] in self._optimizers and path[1:2] == ("state",)
        return self._by_path.get(path, "trained" if is_state else "other")

    def parts(self, tree: Mapping[str, Any], packed: Packed) -> Iterator[tuple[str, Role, Any]]:
        """All that has a role in a state of this form, each with the name of its value.

        It does not go through the tensors of modules and optimizers, which may be thousands.
        """
        for name, role, number in self._compared:
            yield name, role, packed.blocks[number]
        roots = [(path, tree[path[0]].get(path[1])) for path in self._rest]
        roots += (((name,), tree[name]) for name in tree.keys() - self._large)
        rest = (
            e for path, value in roots for e in entries(value, path) if e[0] not in self._blocks
        )
        for path, leaf in sorted(rest, key=lambda entry: str(entry[0])):
            if found := self.of(path):
                yield path[0], found, leaf


def _roles_by_address(objects: Values) -> dict[int | None, Role | None]:
    optimizers = [each for _, each in parts_of(objects, Optimizer)]
    groups = [group["params"] for each in optimizers for group in each.param_groups]
    trained = [groups, [[*each.state.values()] for each in optimizers]]
    free = [[*each.buffers(), *renormed_weights(each)] for _, each in parts_of(objects, Module)]
    kinds: list[tuple[Any, Role | None]] = [(trained, "trained"), (free, None)]
    return {
        leaf.data_ptr(): role
        for tensors, role in kinds
        for _, leaf in entries(tensors)
        if is_tensor(leaf) and has_plain_memory(leaf)
    }

"""Reading and restoring what an `ElasticState` holds."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from attrs import define, field
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._state import details, placement
from asyncrdzv.torch._state.details import Skeleton, has_state
from asyncrdzv.torch._state.packing import Layout, Packed
from asyncrdzv.torch._state.tree import Path, check_loadable, leaves, map_leaves, map_tensors

VERSION = 1
HEADER = "_elastic"


@define
class Ledger:
    """What an `ElasticState` keeps about itself. It never refers to the state."""

    commits: int = 0
    #: The plain tensors that the state was made with, which others may hold too.
    given: dict[Path, torch.Tensor] = field(factory=dict)
    #: What `commit()` does while `train` runs.
    commit_in_round: Callable[[], None] | None = None


class Contents:
    """The inside of an `ElasticState`, whose own names all belong to the user.

    It holds nothing itself, so any number of them can look into one state.
    """

    def __init__(self, state: object) -> None:
        self._attributes = vars(state)
        self.ledger: Ledger = self._attributes["_ledger"]

    @property
    def values(self) -> dict[str, Any]:
        return {name: value for name, value in self._attributes.items() if not name.startswith("_")}

    def capture(self) -> dict[str, Any]:
        """The present state by name, with a header. Tensors are not copied."""
        values = self.values
        objects = _objects(values)
        header = {
            "version": VERSION,
            "commits": self.ledger.commits,
            "objects": objects,
            "details": details.describe(values),
        }
        tree = values | {name: values[name].state_dict() for name in objects} | {HEADER: header}
        plain: dict[str, Any] = map_leaves(tree, lambda leaf: leaf)
        return plain

    def capture_checked(self) -> dict[str, Any]:
        tree = self.capture()
        for name, value in tree.items():
            if name != HEADER:
                check_loadable(value, f"state.{name}")
        return tree

    def note_commit(self) -> None:
        details.note_commit(self.values)

    def load(self, tree: Mapping[str, Any]) -> None:
        """As torch loads: the live tensors take the values, and keep their dtype and strides."""
        self._check(tree)
        self._load(tree, self._given(), exact=False)

    def destinations(self, layout: Layout) -> list[torch.Tensor]:
        """The memory to fill with a saved state's blocks, before `adopt`. Most is the live one."""
        self._check(layout.outline)
        values = self.values
        return placement.destinations(values, placement.find_slots(values, self._given()), layout)

    def adopt(self, packed: Packed, *, own: bool) -> None:
        """Become exactly the state in `packed`, and keep its memory.

        `own` says that it is this process's commit, whose structure is in place already.
        """
        tree, values, given = packed.tree(), self.values, self._given()
        saved = tree[HEADER]["details"]
        for name, module in values.items():
            if isinstance(module, Module):
                parameters = {key.removeprefix(f"{name}.") for key in saved["requires_grad"]}
                placement.add_buffers(module, tree[name], parameters)
        slots = placement.find_slots(values, given)
        for path in placement.rebind(slots, packed.layout, tree, saved["ties"], resize=own):
            del given[path]
        self._load(tree, given, exact=True)
        self.drop_the_rest(tree)

    def drop_the_rest(self, tree: Mapping[str, Any]) -> None:
        """Forget the names that `tree` lacks, and the step that was under way."""
        for name in self.values.keys() - tree.keys():
            del self._attributes[name]
        details.drop_half_step(self.values)

    def restore_structure(self, skeleton: Skeleton) -> None:
        for name in _objects(self.values):
            del self._attributes[name]
        self._attributes.update(skeleton.objects)
        skeleton.restore()

    def _given(self) -> dict[Path, torch.Tensor]:
        """Those of the given tensors that are still where they were."""
        given, values = self.ledger.given, self.values
        names = {path[0] for path in given} & values.keys()
        present = leaves({name: value for name, value in values.items() if name in names})
        return {path: leaf for path, leaf in present if path in given and given[path] is leaf}

    def _check(self, tree: Mapping[str, Any]) -> None:
        if HEADER not in tree:
            raise ConfigError(f"not an ElasticState's state_dict: it has no {HEADER!r} entry")
        header = tree[HEADER]
        if header["version"] != VERSION:
            raise ConfigError(
                f"the state has version {header['version']!r}, and this asyncrdzv reads "
                f"{VERSION}; upgrade asyncrdzv"
            )
        if (objects := _objects(self.values)) != header["objects"]:
            raise ConfigError(
                f"the state to load has the objects {header['objects']}, but this ElasticState "
                f"has {objects}; make it with the same arguments everywhere"
            )

    def _load(
        self, tree: Mapping[str, Any], given: Mapping[Path, torch.Tensor], *, exact: bool
    ) -> None:
        header, values = tree[HEADER], self.values
        saved = header.get("details")  # The first release saved none.
        # Optimizers come after the parameters that they hold.
        for name in header["objects"]:
            if isinstance(values[name], Module):
                self._load_object(name, tree[name], saved)
        self._load_plain(tree, given, saved["ties"] if saved else {})
        for name in tree:
            if name in header["objects"] and not isinstance(values[name], Module):
                self._load_object(name, tree[name], saved)
                if isinstance(values[name], Optimizer):
                    details.mend_optimizer(values[name], tree[name], exact=exact)
        if saved:
            details.restore_modes(self.values, saved)
            details.restore_epochs(self.values, saved)
        self.ledger.commits = header["commits"]

    def _load_object(self, name: str, tree: Any, saved: Mapping[str, Any] | None) -> None:
        value = self._attributes[name]
        if not isinstance(value, Module | Optimizer):
            value.load_state_dict(tree)
            return
        try:
            if isinstance(value, Optimizer) and saved:
                details.restore_groups(self.values, name, saved)
            value.load_state_dict(tree)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            raise MismatchError(
                f"state.{name} cannot take the saved state: {error}\nMake it in the same way "
                "everywhere. If it grows or is replaced during training, make all of it before "
                "run_elastic and freeze what is not needed yet, or let it grow in a hook of "
                "register_load_state_dict_pre_hook."
            ) from error

    def _load_plain(
        self, tree: Mapping[str, Any], given: Mapping[Path, torch.Tensor], ties: Mapping[str, str]
    ) -> None:
        objects = [HEADER, *tree[HEADER]["objects"]]
        plain = {name: value for name, value in tree.items() if name not in objects}
        parameters = details.named_parameters(self.values)
        live: dict[int, torch.Tensor] = {}
        for path, leaf in leaves(plain):
            name = ".".join(map(str, path))
            if path in given and _fits(leaf, given[path]):
                with torch.no_grad():  # In place, since an optimizer may hold this tensor.
                    live[id(leaf)] = given[path].copy_(leaf)
            elif name in ties and ties[name] in parameters:
                live[id(leaf)] = parameters[ties[name]]
            if isinstance(leaf, torch.Tensor):
                parameters[name] = live.get(id(leaf), leaf)
        self._attributes.update(map_tensors(plain, lambda tensor: live.get(id(tensor), tensor)))


class MismatchError(ConfigError, RuntimeError):
    """A saved state is for another model. It is a RuntimeError too, as torch's own is."""


def _objects(values: Mapping[str, Any]) -> list[str]:
    return sorted(name for name, value in values.items() if has_state(value))


def _fits(source: object, target: torch.Tensor) -> bool:
    return (
        isinstance(source, torch.Tensor)
        and source.layout == target.layout == torch.strided
        and (source.shape, source.dtype) == (target.shape, target.dtype)
    )

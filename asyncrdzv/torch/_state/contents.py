"""Reading and restoring what an `ElasticState` holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from attrs import define, field
from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._state import details, placement
from asyncrdzv.torch._state.details import Skeleton, has_state
from asyncrdzv.torch._state.shard_keeper import ShardKeeper
from asyncrdzv.torch._state.shards import take_out_shards
from asyncrdzv.torch._tensors.packing import Layout, Packed
from asyncrdzv.torch._tensors.tree import Path, check_loadable, leaves, map_tensors

VERSION = 1
HEADER = "_elastic"
_NOTHING_ATTACHED: dict[str, Any] = {"names": [], "details": {}, "shards": None}


@define
class Ledger:
    """What an `ElasticState` keeps about itself. It never refers to the state."""

    commits: int = 0
    #: The plain tensors that the state was made with, which others may hold too.
    given: dict[Path, torch.Tensor] = field(factory=dict)
    #: What `commit()` does while `train` runs.
    commit_in_round: Callable[[], None] | None = None
    attach_in_round: Callable[[Mapping[str, Any]], None] | None = None
    #: The objects that have been attached in this round.
    attached: dict[str, Any] = field(factory=dict)
    #: The saved state of those that are yet to be, with stubs for its sharded tensors.
    parked: dict[str, Any] = field(factory=dict)
    parked_details: dict[str, Any] = field(factory=dict)
    #: Which shards belong to this state, if any, and those of them that this process holds.
    shard_commit: list[int] | None = None
    shards: ShardKeeper = field(factory=ShardKeeper)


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

    @property
    def everything(self) -> dict[str, Any]:
        return self.values | self.ledger.attached

    def capture(self) -> dict[str, Any]:
        """The present state by name, with a header. Tensors are not copied."""
        values, ledger = self.values, self.ledger
        objects = _objects(values)
        header: dict[str, Any] = {
            "version": VERSION,
            "commits": self.ledger.commits,
            "objects": objects,
            "details": details.describe(values, self.everything),
        }
        tree = values | {name: values[name].state_dict() for name in objects} | {HEADER: header}
        if ledger.attached or ledger.parked:
            live = {
                name: take_out_shards(name, each.state_dict())[0]
                for name, each in ledger.attached.items()
            }
            tree |= ledger.parked | live
            header["attached"] = {
                "names": sorted(ledger.parked | live),
                "details": details.describe(ledger.attached, self.everything)
                if live
                else ledger.parked_details,
                "shards": ledger.shard_commit,
            }
        return tree

    def capture_checked(self) -> dict[str, Any]:
        tree = self.capture()
        for name, value in tree.items():
            if name != HEADER:
                check_loadable(value, f"state.{name}")
        return tree

    def note_commit(self) -> None:
        details.note_commit(self.everything)

    def load(self, tree: Mapping[str, Any]) -> None:
        """As torch loads: the live tensors take the values, and keep their dtype and strides."""
        self._check(tree)
        self._load(tree, self._given(), exact=False)

    def destinations(
        self,
        layout: Layout,
        spare: Sequence[torch.Tensor] = (),
        new_block: Callable[[Layout, int], torch.Tensor] = Layout.new_block,
    ) -> list[torch.Tensor]:
        """The memory to fill with a saved state's blocks, before `adopt`. Most is the live one."""
        self._check(layout.outline)
        values = self.values
        return placement.destinations(
            values, placement.find_slots(values, self._given()), layout, spare, new_block
        )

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

    def park(self, tree: Mapping[str, Any]) -> None:
        """Set aside what `tree` has of attached objects, for when they are attached again."""
        ledger, attached = self.ledger, tree[HEADER].get("attached", _NOTHING_ATTACHED)
        ledger.parked = {name: tree[name] for name in attached["names"]}
        ledger.parked_details, ledger.shard_commit = attached["details"], attached["shards"]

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
                load_object(self.values, name, tree[name], saved)
        self._load_plain(tree, given, saved["ties"] if saved else {})
        for name in tree:
            if name in header["objects"] and not isinstance(values[name], Module):
                load_object(self.values, name, tree[name], saved)
                if isinstance(values[name], Optimizer):
                    details.mend_optimizer(values[name], tree[name], exact=exact)
        if saved:
            details.restore_modes(self.values, saved)
            details.restore_epochs(self.values, saved)
        self.park(tree)
        self.ledger.commits = header["commits"]

    def _load_plain(
        self, tree: Mapping[str, Any], given: Mapping[Path, torch.Tensor], ties: Mapping[str, str]
    ) -> None:
        objects = [HEADER, *tree[HEADER]["objects"]]
        objects += tree[HEADER].get("attached", _NOTHING_ATTACHED)["names"]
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


def load_object(
    values: Mapping[str, Any], name: str, tree: Any, saved: Mapping[str, Any] | None
) -> None:
    value = values[name]
    if not isinstance(value, Module | Optimizer):
        value.load_state_dict(tree)
        return
    try:
        if isinstance(value, Optimizer) and saved:
            details.restore_groups(values, name, saved)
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


def _objects(values: Mapping[str, Any]) -> list[str]:
    return sorted(name for name, value in values.items() if has_state(value))


def _fits(source: object, target: torch.Tensor) -> bool:
    return (
        isinstance(source, torch.Tensor)
        and source.layout == target.layout == torch.strided
        and (source.shape, source.dtype) == (target.shape, target.dtype)
    )

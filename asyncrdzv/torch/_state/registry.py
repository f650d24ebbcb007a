"""The objects and plain values of an `ElasticState`, and the tree in which they are saved."""

import json
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from attrs import define, field
from torch.optim import Optimizer

from asyncrdzv._training.inventory import CommitId
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._data.epoch_end import owners
from asyncrdzv.torch._data.sampler import ElasticSampler
from asyncrdzv.torch._state import details, loader, placement
from asyncrdzv.torch._state.details import has_state
from asyncrdzv.torch._state.sharded import check_optimizer, shallow_state, take_out_shards
from asyncrdzv.torch._state.structure import Structure
from asyncrdzv.torch._tensors.packing import Layout, Packed, pack
from asyncrdzv.torch._tensors.tree import Path, check_loadable, leaves

VERSION = 1
HEADER = "_elastic"


class Structures(NamedTuple):
    """That of a state's own values, and that of its attached objects."""

    own: Structure
    attached: Structure


@define(eq=False)
class StateRegistry:
    """The inside of an `ElasticState`, whose own names all belong to the user."""

    #: The state's `__dict__`.
    attributes: dict[str, Any]
    commits: int = 0
    #: The commit of each recent `Job.assign` that this state has had, by the request's id.
    assigned: dict[str, int] = field(factory=dict)
    #: The plain tensors that the state was made with, which others may hold too.
    given: dict[Path, torch.Tensor] = field(factory=dict)
    #: The objects that have been attached in this round.
    attached: dict[str, Any] = field(factory=dict)
    #: The names under which a trainer attaches its model and its optimizer in every round, each
    #: with the object if that lasts from before the first.
    announced: dict[str, Any] = field(factory=dict)
    #: The saved state of objects yet to be attached, with its header. It is in host memory, and
    #: has stubs for its sharded tensors.
    pending: Packed | None = None
    #: The last commit that was kept, if the live values are those of one that was passed over.
    behind: Packed | None = None

    @property
    def values(self) -> dict[str, Any]:
        return {name: value for name, value in self.attributes.items() if not name.startswith("_")}

    @property
    def everything(self) -> dict[str, Any]:
        return self.values | self.attached

    @property
    def pending_names(self) -> list[str]:
        return (
            [name for name in self.pending.layout.outline if name != HEADER] if self.pending else []
        )

    def structures(self, earlier: Structures | None = None) -> Structures:
        if not earlier:
            return Structures(Structure(self.values), Structure(self.attached))
        return Structures(earlier.own.updated(self.values), earlier.attached.updated(self.attached))

    def capture(
        self, commit: CommitId | None = None, structures: Structures | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The present state by name, with a header, and its sharded tensors by their stubs' keys.

        Tensors are not copied. With `commit`, the header is that of the commit being made.
        """
        values, (own, attached) = self.values, structures or self.structures()
        objects = _objects(values)
        header: dict[str, Any] = {
            "version": VERSION,
            "commits": commit.number if commit else self.commits,
            "objects": objects,
            "details": own.describe(self.everything),
        }
        if self.assigned:
            header["details"]["assigned"] = json.dumps(self.assigned)
        tree = values | {name: values[name].state_dict() for name in objects}
        live, sharded = self.capture_attached(attached)
        if self.pending:
            waiting = self.pending.tree()
            header["attached"] = waiting.pop(HEADER)["attached"]
            tree |= waiting
        if self.attached:
            shards = list(commit) if commit and sharded else None
            header["attached"] = live[HEADER]["attached"] | {"shards": shards}
            tree |= live
        if "attached" in header:
            header["attached"]["names"] = sorted({*self.pending_names, *self.attached})
        return tree | {HEADER: header}, sharded

    def capture_attached(self, structure: Structure) -> tuple[dict[str, Any], dict[str, Any]]:
        """As `capture`, for the attached objects. The header has only their details."""
        header = {"attached": {"details": structure.describe(self.everything)}}
        tree: dict[str, Any] = {HEADER: header}
        sharded: dict[str, Any] = {}
        for name, each in self.attached.items():
            state = shallow_state(each) if name in structure.plain_modules else each.state_dict()
            tree[name], tensors = take_out_shards(name, state)
            sharded |= tensors
        return tree, sharded

    def capture_checked(
        self, commit: CommitId | None = None, structures: Structures | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """As `capture`, but it refuses whatever could not be loaded again."""
        if commit and self.attached and self.pending:
            raise ConfigError(
                f"the state also has {', '.join(self.pending_names)}; attach the same objects in "
                "every round, before its first commit"
            )
        tree, sharded = self.capture(commit, structures)
        for name, value in tree.items():
            if name != HEADER:
                check_loadable(value, f"state.{name}")
            if sharded and isinstance(self.attached.get(name), Optimizer):
                check_optimizer(name, self.attached[name])
        return tree, sharded

    def pack(self, tree: Mapping[str, Any], ready: Iterable[torch.Tensor] = ()) -> Packed:
        return pack(tree, self.pending, ready)

    def note_commit(self) -> None:
        self.commits += 1
        details.note_commit(self.everything)

    def fingerprint(self) -> str:
        return details.fingerprint(self.everything)

    def own_samplers(self) -> None:
        """Let the samplers see, at the end of their loops, whether the state has changed since."""
        for _, sampler in details.parts_of(self.everything, ElasticSampler):
            owners[sampler] = weakref.ref(self)

    def load(self, tree: Mapping[str, Any]) -> None:
        """Load as torch does: the live tensors take the values, and keep dtype and strides."""
        self._check(tree)
        self._load(tree, None, resize=False)
        self.set_pending(pack({name: tree[name] for name in [HEADER, *_attached_names(tree)]}))

    def destinations(self, layout: Layout) -> tuple[dict[int, torch.Tensor], set[int]]:
        """The live memory for a saved state's blocks, and the blocks of its attached objects."""
        self._check(layout.outline)
        names, views = _attached_names(layout.outline), layout.views_by_path().items()
        others = {view.block for path, view in views if path[0] not in names}
        live = placement.destinations(self.values, self._given(), layout)
        return live, set(range(len(layout.sizes))) - others

    def adopt(self, packed: Packed, *, own: bool) -> None:
        """Become exactly the state in `packed`, keep its memory, and forget a half-done step."""
        self._load(tree := packed.tree(), packed.layout, resize=own)
        self.set_pending(packed)
        for name in self.values.keys() - tree.keys():
            del self.attributes[name]
        details.drop_half_step(self.values)

    def set_pending(self, packed: Packed) -> None:
        """Refer to what `packed` has of attached objects, for when they are attached again."""
        self.pending = None
        if names := _attached_names(packed.layout.outline):
            self.pending = packed.select([HEADER, *names])

    def take_pending(self, names: Collection[str]) -> Packed:
        """The saved state of objects that are being attached, which is then no longer pending."""
        assert self.pending
        taken, rest = self.pending, [name for name in self.pending_names if name not in names]
        self.pending = taken.select([HEADER, *rest]) if rest else None
        return taken.select([HEADER, *names])

    def restore_structure(self, structure: Structure) -> None:
        for name in _objects(self.values):
            del self.attributes[name]
        self.attributes.update(structure.objects)
        structure.restore()

    def _load(self, tree: Mapping[str, Any], layout: Layout | None, *, resize: bool) -> None:
        header, skipped = tree[HEADER], {HEADER, *_attached_names(tree)}
        tree = {name: value for name, value in tree.items() if name not in skipped}
        saved, given = header.get("details"), self._given()
        self.attributes.update(loader.load(self.values, tree, saved, given, layout, resize=resize))
        self.commits, self.behind = header["commits"], None
        self.assigned = json.loads((saved or {}).get("assigned", "{}"))

    def _given(self) -> dict[Path, torch.Tensor]:
        """Those of the given tensors that are still where they were."""
        given, values = self.given, self.values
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


def _objects(values: Mapping[str, Any]) -> list[str]:
    return sorted(name for name, value in values.items() if has_state(value))


def _attached_names(tree: Mapping[str, Any]) -> list[str]:
    return tree[HEADER].get("attached", {}).get("names", [])  # type: ignore[no-any-return]

"""Keeping each rank's shards on two ranks, and cutting them anew for another world."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from asyncrdzv.errors import StateLostError
from asyncrdzv.torch._state.collectives import Collectives, bytes_of, tensor_of
from asyncrdzv.torch._state.shards import Box, Bundle, Generation

#: By key: the part of a tensor that this rank wants, and the memory for it.
Targets = Mapping[str, tuple[Box, torch.Tensor]]


class ShardKeeper:
    """The shards that one rank holds, from round to round.

    A generation is dropped only after a vote that followed the copying of the next. So whichever
    commit the ranks go on from, every rank that made or was given a part of it still has that part.
    """

    def __init__(self) -> None:
        #: The last is the newest.
        self.generations: list[Generation] = []
        #: A commit whose shards are still in a checkpoint, and the name of that.
        self.on_disk: tuple[list[int], str] | None = None
        #: The cut of the round's first commit that the ranks hold all of.
        self._cut = 0
        #: The memory of the last generation that was dropped. Fresh memory is slow to touch.
        self._spare: list[torch.Tensor] = []

    def room(self, size: int) -> torch.Tensor:
        """Memory for a bundle."""
        for index, block in enumerate(self._spare):
            if block.numel() == size:
                return self._spare.pop(index)
        self._spare.clear()
        return _room(size)

    def note_loan(self) -> None:
        for generation in self.generations:
            generation.lent = True

    def held(self, commit: list[int] | None) -> Generation | None:
        return next((each for each in self.generations if each.commit == commit), None)

    def report(self) -> Any:
        rows = [[each.commit, each.cut, each.parts, [*each.bundles]] for each in self.generations]
        return {"memory": rows, "disk": self.on_disk}

    def choose(self, commit: list[int], reports: Sequence[Any]) -> bool:
        """Find all the shards of `commit` among the ranks. False if some have gone."""
        missing: dict[int, set[int]] = {}
        for of, cut, parts, held in (row for report in reports for row in report["memory"]):
            if of == commit:
                missing.setdefault(cut, set(parts)).difference_update(held)
        self._cut = max((cut for cut, parts in missing.items() if not parts), default=0)
        saved = [each["disk"] for each in reports if each["disk"] and each["disk"][0] == commit]
        self.on_disk = (commit, saved[0][1]) if saved and not self._cut else None
        return bool(self._cut or saved)

    def load_later(self, commit: list[int], checkpoint: str) -> None:
        """The state comes from a checkpoint, from which each rank will read its own shards."""
        self._cut, self.on_disk = 0, (commit, checkpoint)

    def keep_only(self, commit: list[int] | None) -> None:
        """Once all ranks have agreed to go on from `commit`."""
        wanted = commit, self._cut
        self.generations = [each for each in self.generations if (each.commit, each.cut) == wanted]

    def stage(self, generation: Generation, collectives: Collectives, keepers: list[int]) -> None:
        """Add a generation that has this rank's own part, and exchange copies of that."""
        self.generations.append(generation)
        self.copy(collectives, dict(enumerate(keepers)))

    def copy(self, collectives: Collectives, keepers: Mapping[int, int]) -> None:
        """Have each rank in `keepers` give its own part of the newest generation to its keeper."""
        bundles, me = self.generations[-1].bundles, collectives.rank
        to = [(keepers[me], next(iter(bundles)))] if keepers.get(me, me) != me else []
        sources = [rank for rank, keeper in keepers.items() if keeper == me != rank]
        self._pass_on(bundles, to, sources, collectives)

    def replace_copies(
        self, commit: list[int], collectives: Collectives, hosts: Sequence[str]
    ) -> None:
        """Give a second holder to each part of `commit` that a regroup has left without one."""
        generation, me = self.held(commit), collectives.rank
        holders: dict[int, list[int]] = {}
        for rank, parts in enumerate(
            collectives.gather([*generation.bundles] if generation else [])
        ):
            for part in parts:
                holders.setdefault(part, []).append(rank)
        keepers = choose_keepers(hosts)
        places = hosts if len(set(hosts)) > 1 else range(len(hosts))
        moves = [
            (part, ranks[0], keepers[ranks[0]])
            for part, ranks in holders.items()
            if len({places[rank] for rank in ranks}) == 1 and keepers[ranks[0]] not in ranks
        ]
        sources = [source for _, source, keeper in moves if keeper == me]
        if sources and not generation:
            generation = Generation(commit, self._cut, sorted(holders), {}, None)
            self.generations.append(generation)
        if generation:
            to = [(keeper, part) for part, source, keeper in moves if source == me]
            self._pass_on(generation.bundles, to, sources, collectives)

    def _pass_on(
        self,
        bundles: dict[int, Bundle],
        to: Sequence[tuple[int, int]],
        sources: Sequence[int],
        collectives: Collectives,
    ) -> None:
        """Send each part in `to` to the rank before it, and take one from each of `sources`."""
        announced, outgoing = [], []
        for rank, part in to:
            index, data = tensor_of(bundles[part].dump_index()), bundles[part].data
            announced.append((rank, torch.tensor([part, len(index), len(data)], device="cpu")))
            outgoing += [(rank, index), (rank, data)]
        headers = [(rank, torch.empty(3, dtype=torch.int64, device="cpu")) for rank in sources]
        collectives.exchange(announced, headers)
        coming = [
            (rank, int(header[0]), _room(int(header[1])), self.room(int(header[2])))
            for rank, header in headers
        ]
        collectives.exchange(
            outgoing, [(rank, block) for rank, _, *blocks in coming for block in blocks]
        )
        for _, part, index, data in coming:
            bundles.setdefault(part, Bundle.load(bytes_of(index), data))

    def confirm(self) -> None:
        """A vote has shown that every rank has staged the newest generation."""
        *dropped, newest = self.generations
        reusable = [each for each in dropped if each.cut == newest.cut and not each.lent]
        self._spare = [bundle.data for each in reusable for bundle in each.bundles.values()]
        self.generations, self._cut, self.on_disk = [newest], newest.cut, None

    def fill(self, targets: Targets, commit: list[int], collectives: Collectives) -> None:
        """Give each rank the parts that it wants, each straight from a rank that holds it."""
        generation, me = self.held(commit), collectives.rank
        bundles = generation.bundles if generation else {}
        offers = {
            part: {key: bundle.index[key][0] for key in targets if key in bundle.index}
            for part, bundle in bundles.items()
        }
        wants = {key: box for key, (box, _) in targets.items()}
        plan = _Plan(collectives.gather({"wants": wants, "offers": offers}))

        def cut_out(key: str, box: Box, part: int) -> torch.Tensor:
            return bundles[part].piece(key)[box.within(bundles[part].index[key][0])]

        outgoing = [
            (rank, _as_bytes(cut_out(*move).contiguous()))
            for rank in set(range(collectives.world_size)) - {me}
            for move in plan.moves(rank, bundles).get(me, ())
        ]
        moves = plan.moves(me, plan.holders)
        plan.check_complete(me, moves)
        incoming, copies = [], []
        for source, its in moves.items():
            for key, box, part in its:
                whole, tensor = targets[key]
                piece = place = tensor[box.within(whole)]
                if source == me:
                    piece = cut_out(key, box, part)
                else:
                    if not (place.is_cpu and place.is_contiguous()):
                        piece = torch.empty(box.sizes, dtype=place.dtype, device="cpu")
                    incoming.append((source, _as_bytes(piece)))
                if piece is not place:
                    copies.append((place, piece))
        collectives.exchange(outgoing, incoming)
        for place, piece in copies:
            place.copy_(piece)


class _Plan:
    """Who sends what to whom. Every rank works out the same from the same messages."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._wants = [message["wants"] for message in messages]
        self.holders: dict[int, list[int]] = {}
        #: By key: the distinct boxes of that tensor, each with a part that has it.
        self._boxes: dict[str, dict[Box, int]] = {}
        for rank, message in enumerate(messages):
            for part, boxes in message["offers"].items():
                self.holders.setdefault(int(part), []).append(rank)
                for key, box in boxes.items():
                    self._boxes.setdefault(key, {}).setdefault(Box.load(box), int(part))

    def moves(self, rank: int, parts: Mapping[int, Any]) -> dict[int, list[tuple[str, Box, int]]]:
        """What `rank` gets out of `parts`, by the rank that it gets it from."""
        moves: dict[int, list[tuple[str, Box, int]]] = {}
        for key, wanted in self._wants[rank].items():
            for box, part in self._boxes.get(key, {}).items():
                if part in parts and (common := box.overlap(Box.load(wanted))).volume:
                    holders = self.holders[part]
                    source = rank if rank in holders else holders[rank % len(holders)]
                    moves.setdefault(source, []).append((key, common, part))
        return moves

    def check_complete(self, rank: int, moves: Mapping[int, list[tuple[str, Box, int]]]) -> None:
        filled: Counter[str] = Counter()
        for key, box, _ in itertools.chain.from_iterable(moves.values()):
            filled[key] += box.volume
        for key, wanted in self._wants[rank].items():
            if filled[key] != Box.load(wanted).volume:
                raise StateLostError(
                    f"the ranks' shards of state.{key} do not add up to it; shard every tensor "
                    "over a mesh that has all ranks"
                )


def has_part_of(commit: list[int], report: Any) -> bool:
    """Whether the `ShardKeeper` that has made `report` holds any shard of that commit."""
    return any(of == commit for of, *_ in report["memory"])


def choose_keepers(hosts: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps a copy of its shards: on another host, if there is one."""
    order = sorted(range(len(hosts)), key=hosts.__getitem__)
    ((largest, size),) = Counter(hosts).most_common(1)
    step = size if size < len(hosts) else 1
    keepers = {rank: order[(place + step) % len(order)] for place, rank in enumerate(order)}
    # A host with more than half of the ranks meets itself again.
    elsewhere = itertools.cycle([rank for rank in order if hosts[rank] != largest])
    for rank in order:
        if size < len(hosts) and hosts[keepers[rank]] == hosts[rank]:
            keepers[rank] = next(elsewhere)
    return [keepers[rank] for rank in range(len(hosts))]


def _room(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's own memory. One of a single element may have any stride."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)

"""The start of a round: all ranks come to hold the best state that any of them can get."""

from enum import Enum, auto
from typing import Any

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError, StateLostError
from asyncrdzv.torch._checksum import checksum
from asyncrdzv.torch._elastic.absentees import Absentees, News
from asyncrdzv.torch._elastic.holding import Holding
from asyncrdzv.torch._elastic.run_record import RunRecord
from asyncrdzv.torch._elastic.setbacks import Setbacks
from asyncrdzv.torch._state.collectives import Collectives
from asyncrdzv.torch._state.contents import HEADER
from asyncrdzv.torch._state.randomness import RandomState, reseed
from asyncrdzv.torch._state.shard_keeper import has_part_of
from asyncrdzv.torch._state.transfer import StateTransfer, receive_whole, send_whole
from asyncrdzv.torch._tensors.tree import map_leaves, map_tensors

#: The first collective is the first release's: each rank's commits and token, of which the
#: highest wins. A later node shows itself by a token that no such node has: this much is added,
#: and -1 stands for 0.
_MARK = 2**62
_WITH_ATTACHMENTS = "1 with attached objects"


class Outcome(Enum):
    TRAIN = auto()
    #: Some rank is leaving, or has found a better state. Join again.
    REGROUP = auto()
    #: This node lacks the state of a run that has trained. Leave the place to those who have it.
    STAND_ASIDE = auto()


class Refusal(Exception):
    """This rank must not train, and all ranks know. Its cause is the error to raise."""


class Handover:
    """The steps that every rank takes together before `train`. Making it is the first of them.

    What a rank holds changes only at the very end, once its live state has proved to be the
    source's. So a handover that fails at any point can simply be made again.
    """

    def __init__(
        self,
        round: RoundHandle,
        collectives: Collectives,
        holding: Holding,
        record: RunRecord,
        setbacks: Setbacks,
        absentees: Absentees,
    ) -> None:
        self._round, self._collectives, self._holding = round, collectives, holding
        self._record, self._setbacks, self._absentees = record, setbacks, absentees
        self._folder = holding.writer.folder if holding.writer else None
        #: As of before this round, whose scribe may write the record while others still hand over.
        self._last_trained = record.last
        table = collectives.table(holding.commits, holding.token + _MARK if holding.token else -1)
        self._source = table.index(max(table))
        self._commits = table[self._source][0]
        self._counts = [commits for commits, _ in table]
        self._tokens = [max(token, 0) % _MARK for _, token in table]
        later = [rank for rank, (_, token) in enumerate(table) if not 0 <= token < _MARK]
        #: Whether the round has a node of the first release, which knows no other collectives.
        self.mixed = len(later) < len(table)
        #: The rank that writes the checkpoints and the run's record.
        self.scribe = later[0]
        self.all_agree_before_a_step = False
        self._is_source = round.rank == self._source
        #: Each rank's random numbers, if the state comes from a checkpoint.
        self._saved_streams: list[Any] | None = None
        #: The checksums of the live state, by name, once this rank has rolled back.
        self._sums: dict[str, str] = {}

    def run(self) -> Outcome:
        outcome = self._with_the_first_release() if self.mixed else self._among_equals()
        if outcome is Outcome.TRAIN:
            self._holding.begin_round(self._round.token, self._round.rank)
            log.info(
                "training from commit %d, with the state of rank %d", self._commits, self._source
            )
        return outcome

    def _among_equals(self) -> Outcome:
        folder, recovery = self._folder, self._holding.recovery
        reports = self._collectives.gather(
            {
                "setbacks": self._setbacks.dump(),
                "barred": self._record.bars_a_fresh_start(),
                "folder": folder and str(folder.path),
                "newest": self._newest_checkpoint() if self._is_source else 0,
                "damaged": sorted(folder.damaged) if folder else [],
                "hint": recovery.hint(),
                "agrees": recovery.agrees_before_a_step,
                "shard_commit": self._holding.shard_commit,
                "shards": self._holding.shards.report(),
            }
        )
        self.all_agree_before_a_step = all(report["agrees"] for report in reports)
        paths = [report["folder"] for report in reports]
        checked_before = all(paths) and all(self._tokens)
        if any(paths) and not checked_before and not self._folders_agree(paths):
            return Outcome.REGROUP
        lost = 0
        if not self._find_shards(reports):
            if outcome := self._wait_for_shards(reports):
                return outcome
            lost = self._give_up_the_commit()
        if folder:
            folder.damaged.update(name for report in reports for name in report["damaged"])
            newest = reports[self._source]["newest"]
            if newest > self._commits or self._commits <= 0:
                self._load_checkpoint_at_the_source()
        if self._commits < 0:
            cause = (
                f"a shard of commit {lost} has gone together with its copy"
                if lost
                else "every rank was cut short in a step or while it took another's state"
            )
            raise Refusal from StateLostError(
                f"{cause}, and there is no checkpoint; set checkpoint_dir to survive this"
            )
        if lost > self._commits:
            log.warning(
                "a shard of commit %d has gone together with its copy, so all of the state goes "
                "back to the checkpoint of commit %d",
                lost,
                self._commits,
            )
        if self._commits == 0 and any(report["barred"] for report in reports):
            return self._without_state()
        self._setbacks.pool(self._commits, [report["setbacks"] for report in reports])

        there = [
            bool(token) and commits == self._commits and self._saved_streams is None
            for commits, token in zip(self._counts, self._tokens, strict=True)
        ]
        hints = {report["hint"] for report, has in zip(reports, there, strict=True) if has}
        alike = len(hints) == 1 and self._roll_back_to_one_state(there)
        if not (alike and all(there)) and not self._transfer(there, alike=alike):
            return Outcome.REGROUP
        self._settle_random_numbers()
        self._warn_of_going_back()
        return Outcome.TRAIN

    def _roll_back_to_one_state(self, there: list[bool]) -> bool:
        """The usual case, in which those who are `there` need nothing, and keep nothing anew."""
        if here := there[self._round.rank]:
            self._holding.recovery.roll_back()
        if self._collectives.world_size == 1:
            return True
        self._sums = self._live_checksums() if here else {}
        answers = self._collectives.gather(checksum(self._sums))
        return len({answer for answer, has in zip(answers, there, strict=True) if has}) == 1

    def _transfer(self, there: list[bool], *, alike: bool) -> bool:
        """`there` says which ranks have the source's commit. False if one has to leave."""
        recovery, here = self._holding.recovery, there[self._round.rank]
        transfer = StateTransfer(self._collectives, self._source, there, alike=alike)
        if alike and here:
            recovery.give(transfer)
            return self._states_agree(self._sums)
        changed = recovery.take(transfer, same_commit=here)
        agree = self._collectives.world_size == 1 or self._states_agree(self._live_checksums())
        if agree and changed:
            recovery.keep()
        return agree

    def _live_checksums(self) -> dict[str, str]:
        tree = map_leaves(self._holding.contents.capture(), lambda leaf: leaf)
        return {name: checksum(value) for name, value in tree.items()}

    def _with_the_first_release(self) -> Outcome:
        """Its nodes take the steps that they know, and see no others. So nothing is compared."""
        holding, recovery = self._holding, self._holding.recovery
        if self._round.rank == self.scribe and self._load_checkpoint():
            return Outcome.REGROUP  # To be the source of the next round.
        if self._commits <= 0 and self._record.bars_a_fresh_start():
            return self._without_state()
        if not self._is_source:
            tree = receive_whole(self._collectives, self._source)
        elif "attached" in recovery.header:
            # A version that they do not know makes them leave, and say that they need an upgrade.
            send_whole(self._collectives, tree := {HEADER: {"version": _WITH_ATTACHMENTS}})
        else:
            recovery.roll_back()
            tree = map_tensors(holding.contents.capture(), lambda tensor: tensor.detach())
            tree[HEADER]["details"]["ended"] = []  # Its nodes go through an epoch's end again.
            send_whole(self._collectives, tree)
        if tree[HEADER]["version"] == _WITH_ATTACHMENTS:
            self._collectives.count(True)  # It fails once they have left.
            return Outcome.REGROUP
        recovery.load_tree(tree)
        recovery.keep()
        self._saved_streams = None
        self._settle_random_numbers()
        self._warn_of_going_back()
        return Outcome.TRAIN

    def _find_shards(self, reports: list[Any]) -> bool:
        """False if the best commit lacks some."""
        commit = reports[self._source]["shard_commit"]
        return not commit or self._holding.shards.choose(commit, [r["shards"] for r in reports])

    def _wait_for_shards(self, reports: list[Any]) -> Outcome | None:
        """The rest of a host that has lost a node may have them. `None` if they will not come."""
        source, size = reports[self._source], self._round.settings.nodes_per_host
        if not size or source["newest"] >= self._commits:
            return None
        commit = source["shard_commit"]
        needed = {self._source // size} | {
            rank // size for rank, each in enumerate(reports) if has_part_of(commit, each["shards"])
        }
        news = self._absentees.wait(commit[1], can_make_room=len(needed) * size < len(reports))
        if news is News.NO_ROOM and self._round.rank // size not in needed:
            return Outcome.STAND_ASIDE
        return None if news is News.NO_HOPE else Outcome.REGROUP

    def _give_up_the_commit(self) -> int:
        """On every rank, and all of it. Gives its count."""
        count = self._commits
        self._holding.recovery.forget()
        self._commits, self._counts = -1, [-1] * len(self._counts)
        return count

    def _without_state(self) -> Outcome:
        self._record.note_empty(self._round)
        return Outcome.STAND_ASIDE if self._record.bars_a_fresh_start() else Outcome.REGROUP

    def _folders_agree(self, paths: list[str | None]) -> bool:
        """Look for a mark that the source makes, since equal paths prove nothing."""
        folder, source = self._folder, self._source
        if self._is_source and folder:
            with folder.probe() as probe:
                self._collectives.gather(probe)
                seen = self._collectives.gather(True)
        else:
            probe = self._collectives.gather(None)[source]
            same = bool(folder) == bool(paths[source])
            seen = self._collectives.gather(
                same and not (folder and probe and not folder.has(probe))
            )
        if all(seen):
            return True
        # Before anybody has trained there is no telling who is right.
        if seen[self._round.rank] and any(self._tokens):
            return False
        odd = seen.index(False) if seen[self._round.rank] else self._round.rank
        raise Refusal from ConfigError(
            f"checkpoint_dir is not the same folder on all ranks: {self._name(source)} has "
            f"{paths[source]}, and {self._name(odd)} has {paths[odd]}, which does not show the "
            "same files; give every node one folder on a shared file system"
        )

    def _newest_checkpoint(self) -> int:
        try:
            return self._folder.newest() if self._folder else 0
        except OSError as error:
            log.warning("cannot look for checkpoints: %s", error)
            return 0

    def _load_checkpoint_at_the_source(self) -> None:
        assert self._folder
        failure, news = None, None
        if self._is_source:
            try:
                self._load_checkpoint()
            except (ConfigError, StateLostError) as error:
                failure = error
            news = {
                "commits": self._holding.commits,
                "streams": self._saved_streams,
                "shard_commit": self._holding.shard_commit,
                "name": self._folder.last_loaded,
                "damaged": sorted(self._folder.damaged),
                "lost": isinstance(failure, StateLostError),
                "error": failure and str(failure),
            }
        news = self._collectives.announce(news, self._source)
        if news["error"]:
            kind = StateLostError if news["lost"] else ConfigError
            raise Refusal from failure or kind(news["error"])
        self._commits, self._saved_streams = news["commits"], news["streams"]
        self._folder.damaged.update(news["damaged"])
        if self._saved_streams is not None and news["shard_commit"]:
            self._holding.shards.load_later(news["shard_commit"], news["name"])

    def _load_checkpoint(self) -> bool:
        """Make the newest checkpoint this rank's commit, if it is newer than every rank's."""
        newest = self._newest_checkpoint()
        if not self._folder or (self._commits > 0 and newest <= self._commits):
            return False
        if loaded := self._folder.load(above=max(self._commits, 0)):
            packed, self._saved_streams = loaded
            self._holding.recovery.load(packed)
            del loaded, packed
            self._holding.recovery.keep()
        commits = max(self._holding.commits, self._commits)
        if commits < newest:
            log.warning(
                "going back from commit %d, whose checkpoint is damaged, to commit %d",
                newest,
                commits,
            )
        return self._saved_streams is not None

    def _states_agree(self, own: dict[str, str]) -> bool:
        """Compare the live states, which also shows a `load_state_dict` that loses something."""
        mine = {name: each for name, each in own.items() if name != HEADER}
        sums = self._collectives.gather(mine)
        right = sums[self._source]
        if differing := [name for name in mine | right if mine.get(name) != right.get(name)]:
            raise Refusal from ConfigError(
                f"{', '.join(f'state.{name}' for name in differing)} differs from that of "
                f"{self._name(self._source)} after the transfer, by its checksum, so this node "
                "does not train; check that load_state_dict restores all that state_dict gives, "
                "and that all nodes run the same code"
            )
        for rank in (rank for rank, theirs in enumerate(sums) if theirs != right):
            log.warning("%s has diverged: its checksum differs, so it leaves", self._name(rank))
        return all(theirs == right for theirs in sums)

    def _settle_random_numbers(self) -> None:
        holding, token, rank = self._holding, self._round.token, self._round.rank
        if (streams := self._saved_streams) is not None:
            if rank < len(streams) and streams[rank]:
                RandomState.load(streams[rank]).restore()
            else:
                reseed(self._commits, token, rank)
        elif any(self._tokens) or self._counts[rank] < self._commits:
            holding.resume_random_numbers(self._commits, token, rank)
        # Otherwise this is the start of the run, and the seeds are the user's.

    def _warn_of_going_back(self) -> None:
        last, job = self._last_trained, self._round.job
        if not last or last.token in self._tokens:
            return
        if last.commits > self._commits:
            log.warning(
                "%s had reached at least commit %d, and no node or checkpoint has that state; "
                "going back to commit %d",
                job,
                last.commits,
                self._commits,
            )
        elif last.commits < self._commits and self._saved_streams is not None:
            # A commit tells etcd nothing, so the record is behind even the checkpoint.
            log.warning(
                "the nodes that trained %s have gone, and with them any commit after the "
                "checkpoint; going back to its commit %d",
                job,
                self._commits,
            )

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self._round.roster[rank].node_id!r})"

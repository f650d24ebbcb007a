"""One round: a process group, the recovery, and one call of `train`."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from asyncrdzv._protocol.steering import LastCheckpoint
from asyncrdzv._rendezvous import BlockingMembership, handle_of
from asyncrdzv._rendezvous.linger import wait_for_the_others
from asyncrdzv._rendezvous.progress import turn_away
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.commit import Vote, after_vote, plan_keeping
from asyncrdzv._training.inventory import PROTOCOL, foreign_ranks
from asyncrdzv._training.lifecycle import RoundEnd
from asyncrdzv.errors import ConfigError, RendezvousError
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._c10d.abort import abort_collectives
from asyncrdzv.torch._c10d.collectives import Collectives
from asyncrdzv.torch._c10d.failures import classify
from asyncrdzv.torch._c10d.group import find_route, hold_until_the_next_group, open_group
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._data import pooling
from asyncrdzv.torch._loop.attach import Attachments, detach_all
from asyncrdzv.torch._loop.context import RunContext
from asyncrdzv.torch._loop.loading import DamagedShards, together
from asyncrdzv.torch._loop.pitfalls import WeightWatch
from asyncrdzv.torch._loop.preemption import Preempted
from asyncrdzv.torch._loop.restore import NotRestored, Recovery
from asyncrdzv.torch._snapshot.background import BackgroundGroup
from asyncrdzv.torch._snapshot.early_sums import EarlySums
from asyncrdzv.torch._state.details import named_parameters

_BUG_SECONDS = 1.0
_PULSE_SECONDS = 0.1
#: How long a preempted rank waits for the others to get out of their last collective.
_HURRY_SECONDS = 2.0
_UPGRADE = (
    "run one release on all nodes. To upgrade a job, stop it with SIGTERM so that it saves a "
    "checkpoint, upgrade asyncrdzv everywhere, and start it again"
)


class RoundResult(NamedTuple):
    """How a round has ended on this rank."""

    end: RoundEnd
    error: BaseException | None = None
    #: Whether `train` was called, whether it returned, and what.
    trained: bool = False
    returned: bool = False
    value: Any = None


class _Unwind(BaseException):
    """Ends `train` at a commit, past its `except Exception`. Its argument is the round's end."""


class TrainingRound:
    """This rank's part in one round."""

    def __init__(self, membership: BlockingMembership, context: RunContext) -> None:
        self._membership, self._round, self._context = membership, handle_of(membership), context
        size = self._round.settings.nodes_per_host or 1
        #: By registration: the number of each node's host.
        self.hosts = {each.registration: r // size for r, each in enumerate(self._round.roster)}
        #: Passes once there has been no commit for as long as a collective may wait.
        self.next_commit = Deadline()
        self._result = RoundResult(RoundEnd.NOT_STARTED)
        self._background = BackgroundGroup(membership, context.config.timeout)
        #: The commits not to pass over: the round's first, and the last that this rank has made.
        #: The step after that one may be what kills ranks, and only deaths at one commit add up.
        self._urgent = {context.registry.commits}

    def run(self, train: Callable[[], Any], grace: Callable[[], float]) -> RoundResult:
        """`grace` gives the seconds for which the start of the group may go on after SIGTERM."""
        detach_all(self._context)
        self._context.retries.begin_round(self.hosts)
        _compat.clear_dtensor_caches()
        error: BaseException | None
        try:
            with contextlib.ExitStack() as stack:
                end, error = self._in_a_group(train, grace, stack)
        except Preempted as preempted:
            end, error = RoundEnd.INTERRUPTED, preempted
        except (Exception, SystemExit) as raised:
            own = RoundEnd.ERROR if self._result.trained else RoundEnd.INTERRUPTED
            end, error = RoundEnd.FAILED if classify(raised) else own, raised
        if failure := self._context.replicas.failure:
            end, error = RoundEnd.INTERRUPTED, failure
        self._weights = WeightWatch({})  # An error's traceback may keep this round alive.
        if error or end is RoundEnd.FAILED:
            self._round.abandon()
        return self._result._replace(end=end, error=error)

    @hang_detector.scope("own work")
    def attach(self, objects: Mapping[str, Any]) -> None:
        try:
            self._attachments.attach(objects)
        except DamagedShards:
            raise _Unwind(RoundEnd.REGROUP) from None

    @hang_detector.scope("own work")
    def commit(self) -> None:
        context, group = self._context, self._group
        store, writer, leaving = context.store, context.writer, context.preemption.requested
        due = bool(writer and group.rank == 0 and writer.due and store.ready_to_pin())
        steering, changed = context.steering, self._membership.state != "current"
        own = Vote(changed, leaving, due, news=steering.begin_commit())
        with pooling.in_a_commit(group):
            live = store.prepare()
        if live.has_new_form:
            self._weights = WeightWatch(context.registry.everything)
            context.pitfalls.check_optimizers(context.registry.everything, live)
        digests = context.replicas.fingerprints(live, group.rank)
        draws = context.pitfalls.draws(store.newest_random)
        own = own._replace(
            to_send=store.bytes_to_send(),
            connected=self._background.is_connected,
            behind=store.is_behind,
            urgent=context.registry.commits + 1 in self._urgent,
            writing=bool(writer and writer.busy),
        )
        votes = group.vote(own._replace(draws=draws, **digests._asdict()))
        if writer and group.rank == 0:
            writer.note_vote(bool(own.writing), any(vote.writing for vote in votes[1:]))
        if (keeping := plan_keeping(votes)).connect:
            self._background.connect()
        store.publish(keeping, self._background)
        news = steering.exchange(group) if any(vote.news for vote in votes) else None
        plan = after_vote(votes, steering.settings)
        self._note_commit(record=store.commits == 1 or plan.stop)
        context.pitfalls.note_draws(same=plan.same_draws)
        context.pitfalls.check_weights(self._weights, context.registry.commits)
        saves = plan.save or bool(news and (news.save or news.call_hook))
        if (plan.compare or saves) and self._finds_a_diverged_rank(expected=plan.compare):
            raise _Unwind(RoundEnd.REGROUP)
        if plan.hand_on_to and (shards := store.inventory().shard_commit):
            store.shards.hand_on(shards, plan.hand_on_to, group)
            if group.rank not in plan.hand_on_to:
                context.holders.note_handed_on()
        if plan.save or (news and news.save):
            self._save_together()
        if news:
            steering.end_commit(news)
        if plan.stop:
            if context.config.on_stop:
                context.config.on_stop()
            context.stopped_at = store.commits
        if plan.regroup:
            raise _Unwind(plan.end(leaving))

    @hang_detector.scope("own work")
    def keep_step(self, flag: str) -> None:
        self._context.store.keep_step(flag)

    def report(self, values: Mapping[str, Any]) -> None:
        self._context.steering.report(values)

    def note_own_checkpoint(self, *, saved: bool) -> None:
        progress = self._context.progress
        last = LastCheckpoint(time.time() if saved else progress.checkpoint().time, not saved)
        progress.checkpoint = lambda: last

    def _in_a_group(
        self, train: Callable[[], Any], grace: Callable[[], float], stack: contextlib.ExitStack
    ) -> tuple[RoundEnd, Exception | None]:
        context, round, config = self._context, self._round, self._context.config
        context.holders.offer(round)
        sums = EarlySums(context.store, context.registry.values)
        with context.preemption.interruptible(grace):
            route = find_route(
                round, config.backend, config.timeout, (PROTOCOL, context.store.token)
            )
            if route.protocols:
                return self._refuse(route.protocols)
            group = open_group(
                self._membership,
                config.backend,
                config.timeout,
                route,
                abort_on_rejoin=True,
                save_if_stuck=self._save_while_stuck,
            )
            self._group = Collectives(stack.enter_context(group), config.timeout)
        stack.enter_context(pooling.only_in_commits())
        parameters = named_parameters(context.registry.values).values()
        nccl.choose_gpu(config.backend, (each.device for each in parameters))
        hang_detector.enter("starting")
        hang_detector.leave_out_after(config.hang_timeout or math.inf)
        with hang_detector.scope("own work"):
            restored = Recovery(round, self._group, context, sums).run()
        if isinstance(restored, NotRestored):
            self._leave_together()
            return restored
        if context.writer:
            context.writer.begin_round(round.run_lease)
        self._attachments = Attachments(self._membership, self._group, context)
        self._urgent.add(context.store.commits + 1)
        stack.callback(self._background.close)
        stack.callback(context.store.end_round)
        stack.enter_context(context.progress.training(round, context.store.commits))
        stack.enter_context(context.steering.training(round))
        return self._train(train, all_vote=restored)

    def _train(
        self, train: Callable[[], Any], *, all_vote: bool
    ) -> tuple[RoundEnd, Exception | None]:
        context = self._context
        try:
            with context.store.training(self._group, self._round.token, all_vote=all_vote):
                self._save_before_another_try()
                context.pitfalls.draws(context.store.newest_random)
                self._note_commit(record=True, is_new=False)
                self._result = self._result._replace(trained=True)
                value = train()
                self._group.check_sound()
        except _Unwind as unwind:
            if self._leave_together() and not context.preemption.requested:
                hold_until_the_next_group()
            if context.preemption.requested:
                context.steering.flush_reports()
            return unwind.args[0], None
        except Exception as error:
            if classify(error) or not (end := self._on_own_error(error)):
                raise
            abort_collectives()
            context.steering.flush_reports()
            return end, None if end is RoundEnd.FAILED else error
        self._result = self._result._replace(returned=True, value=value)
        hang_detector.enter("returned")
        context.steering.flush_reports()
        if not self._finish_together():
            self._leave_together()
            return RoundEnd.REGROUP, None
        context.steering.finish()
        return RoundEnd.DONE, None

    def _refuse(self, protocols: Sequence[tuple[int, int]]) -> tuple[RoundEnd, Exception | None]:
        """Leave if this rank's protocol is not the job's, or else go on without those ranks."""
        round, foreign = self._round, foreign_ranks(protocols)
        if round.rank in foreign:
            theirs = next(each for r, (each, _) in enumerate(protocols) if r not in foreign)
            return RoundEnd.INTERRUPTED, ConfigError(
                f"{round.job} trains with {'an older' if theirs < PROTOCOL else 'a newer'} "
                f"asyncrdzv (training protocol {theirs}, and this node has {PROTOCOL}); {_UPGRADE}"
            )
        names = ", ".join(repr(round.roster[rank].node_id) for rank in foreign)
        log.warning("%s refuses %s, of another training protocol; %s", round.job, names, _UPGRADE)
        turn_away(round, [r for r in foreign if not protocols[r][0]])
        return RoundEnd.NOT_STARTED, None

    def _note_commit(self, *, record: bool, is_new: bool = True) -> None:
        store = self._context.store
        self.next_commit = Deadline(self._context.config.timeout.total_seconds())
        self._context.holders.note_commit(has_shards=bool(store.shards.sets))
        blocks = store.large_blocks() if self._group.rank == 0 else {}
        commits = self._context.registry.commits
        self._context.progress.note_commit(commits, store.commits, blocks, record=record)
        hang_detector.note_commit() if is_new else hang_detector.note_level()
        # Before a round's first commit, a shard may have no copy.
        if self._context.config.hang_timeout is None and (is_new or not store.shards.sets):
            hang_detector.leave_out_if_idle(commits, self.next_commit.seconds)

    def _finds_a_diverged_rank(self, *, expected: bool = False) -> bool:
        """Compare all of the last commit."""
        replicas, group = self._context.replicas, self._group
        if not (replicas.is_on and group.world_size > 1):
            return False
        return replicas.compare(self._round, group, self._context.store.sums(), expected=expected)

    def _save_together(self) -> None:
        context = self._context
        if context.writer:
            context.writer.start(context.store.pin(self._group))
            context.saved_at = context.store.commits

    def _save_before_another_try(self) -> None:
        """Save a commit whose next step may be what kills the ranks, while some are left."""
        context, commits = self._context, self._context.store.commits
        if context.retries.must_save and commits > 0:
            log.warning(
                "%d nodes have died or hung at commit %d, whose next step may kill whichever rank "
                "takes it; %s",
                context.retries.counts.deaths,
                commits,
                "saving that commit first" if context.writer else "no checkpoint_dir would save it",
            )
            if context.writer:
                self._save_together()
                with together(self._group, context) as pulse:
                    while context.writer.busy:
                        context.writer.wait(_PULSE_SECONDS)
                        pulse()

    def _save_while_stuck(self) -> bool:
        """On another thread, before the launcher kills this process. True if the commit is safe."""
        context, record = self._context, self._context.progress.last
        if record and record.token > self._round.token:  # The job has gone on without this rank.
            return True
        if not context.writer:
            return False
        context.store.keep_if_arrived()  # As the other ranks do, whose shards must match.
        context.writer.start(pin := context.store.pin())
        context.writer.wait()
        with contextlib.suppress(OSError):  # A rank's own shards are not yet a checkpoint.
            return bool(pin and context.writer.folder.holding(pin.commit.number))
        return False

    def _on_own_error(self, error: Exception) -> RoundEnd | None:
        """How an error out of `train` ends the round. `None` if a broken round may be its cause."""
        if self._context.preemption.requested:  # That may have ended a process that `train` needs.
            log.warning("train raised after SIGTERM, so this step is lost", exc_info=error)
            return RoundEnd.FAILED
        # Let the others reach the same bug, or they would take this exit for a crash and wait for
        # a replacement. If one has died instead, this is the time in which the round breaks.
        with contextlib.suppress(RendezvousError):
            self._membership.barrier("asyncrdzv/bug", timeout=_BUG_SECONDS)
            return RoundEnd.SHARED_ERROR
        return None

    def _leave_together(self) -> bool:
        """Wait until all ranks are out of the last collective, which the first to rejoin aborts."""
        timeout = self._context.config.timeout
        with contextlib.suppress(RendezvousError, RuntimeError):
            if self._can_meet_without_etcd():
                self._group.meet(timeout)
            else:
                with self._context.preemption.interruptible(lambda: _HURRY_SECONDS):
                    self._membership.barrier("asyncrdzv/regroup", timeout=timeout)
            return True
        return False

    def _finish_together(self) -> bool:
        """Keep, compare and save the last commit. False if a rank has to be repaired first."""
        writer = self._context.writer
        can_talk = self._meet_at_the_end() and dist.is_initialized()
        self._context.store.finish(self._background)
        if can_talk and self._finds_a_diverged_rank():
            return False
        if writer:
            self._save_together() if can_talk else writer.start(self._context.store.pin())
            writer.wait()
        have_met = (writer or can_talk) and self._meet_at_the_end()
        if writer and have_met and self._group.rank == 0:
            writer.settle()
            writer.wait()
        return True

    def _meet_at_the_end(self) -> bool:
        """Wait for every rank, however long it takes. False if that needs etcd, which is down."""
        if not self._can_meet_without_etcd():
            return wait_for_the_others(self._round)
        self._group.meet(None)
        return True

    def _can_meet_without_etcd(self) -> bool:
        # `train` may have destroyed the group, as scripts for torchrun do at their end.
        return self._group.has_gloo and dist.is_initialized()

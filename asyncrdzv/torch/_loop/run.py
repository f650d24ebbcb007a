"""Training that regroups inside the running process."""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

from asyncrdzv._rendezvous import BlockingMembership, BlockingRendezvous, handle_of
from asyncrdzv._rendezvous.linger import end_own_linger, finish_run, forget_run, remember_run
from asyncrdzv._rendezvous.progress import JobProgress
from asyncrdzv._rendezvous.shard_holders import ShardHolders
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, Duration, seconds, timeout_seconds
from asyncrdzv._training.lifecycle import AFTER, ExitFacts, ExitPlan, RoundEnd, RunState, plan_exit
from asyncrdzv._training.retries import FailureKind
from asyncrdzv.errors import (
    ConfigError,
    JobFinishedError,
    JoinTimeoutError,
    StateLostError,
    StateMismatchError,
)
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d.failures import classify
from asyncrdzv.torch._c10d.group import clean_backend, group_timeout
from asyncrdzv.torch._checkpoint.writer import CheckpointWriter
from asyncrdzv.torch._loop.context import RunConfig, RunContext
from asyncrdzv.torch._loop.preemption import Preempted
from asyncrdzv.torch._loop.replicas import ReplicaChecker
from asyncrdzv.torch._loop.round import RoundResult, TrainingRound
from asyncrdzv.torch._loop.state import ElasticState
from asyncrdzv.torch._loop.steering import Steering
from asyncrdzv.torch._randomness import RandomState
from asyncrdzv.torch._snapshot.store import SnapshotStore

T = TypeVar("T")

_LEAST_HANG_TIMEOUT = 0.5
_ETCD_PAUSE = 1.0
#: How long a preempted rank waits for one more round, if only a commit can save its state.
_LAST_ROUND_SECONDS = 10.0
#: How long a preempted rank otherwise waits for a process group.
_HURRY_SECONDS = 2.0
#: How long a node waits for the storage to answer, if it can do without.
_STORAGE_SECONDS = 5.0


def run_elastic(
    rendezvous: BlockingRendezvous,
    train: Callable[[BlockingMembership, ElasticState], T],
    state: ElasticState,
    *,
    timeout: Duration | None = 300,
    backend: str | None = None,
    linger: Duration = 30,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_interval: Duration | None = 600,
    copy_weights: bool = True,
    hang_timeout: Duration | None = None,
    on_stop: Callable[[], object] | None = None,
    on_checkpoint: Callable[[], object] | None = None,
    assignable: Collection[str] | None = None,
    check_replicas: bool = True,
) -> T | None:
    """Call `train(membership, state)` in a process group, and again after each change.

    Before each call, all ranks take the newest complete commit, from one of them or from a
    checkpoint. When `train` has returned on every rank, the run is finished. However this ends,
    the node has left.

    Args:
        rendezvous: This process's place in the job.
        train: Goes on from `state`, and calls `state.commit()` at safe points.
        state: All that must outlast a round.
        timeout: For each collective, and so the longest that a hung peer can hold this rank.
        backend: By default gloo, with NCCL beside it if `state` has CUDA tensors.
        linger: For this long after the end, a node that arrives does not start training again.
        checkpoint_dir: A folder that all nodes share, or a URL of fsspec such as
            `"s3://bucket/run"`. The state outlasts the nodes there.
        checkpoint_interval: The time between checkpoints. With `None`, one is written only when
            training ends or stops.
        copy_weights: With `False`, parameters and optimizer state are never copied. Then each
            `optimizer.step()` must be followed by `commit()` with no collective in between, and
            nothing else may change them.
        hang_timeout: A rank that has kept the others waiting in a collective for this long is
            left out. `state.busy()` and the time before a round's first commit are exempt.
            With `None`, a rank other than 0 that holds up the others and shows no sign of work is
            left out after 20 to 35 s, if `min_nodes` remain. With `math.inf`, they wait `timeout`.
        on_stop: For checkpoints of your own. Every rank calls it in the commit after which a
            SIGTERM leaves fewer than `min_nodes`. With it, nodes that have no state do not wait
            for one that has, so `train` must load your checkpoint if `state.commits` is 0.
        on_checkpoint: For checkpoints of your own. Every rank calls it in the commit after a
            `Job.checkpoint`, which gives the path that it returns on rank 0.
        assignable: The names that `Job.assign` may set. By default, all that hold plain values.
        check_replicas: Compare a part of the ranks' states at each commit. A rank whose weights
            differ from the majority's gets theirs; any other difference gets a warning.

    Returns:
        What `train` returned, or `None` if the run ended without this node.

    Raises:
        StateLostError: The run has trained, and neither a node nor a checkpoint has that state.
        StateMismatchError: A load has not given back what was saved, or this rank keeps diverging.
        SystemExit: With code 143, at the first commit after a SIGTERM or a drain.
    """
    if not isinstance(rendezvous, BlockingRendezvous):
        raise ConfigError(
            f"run_elastic takes a BlockingRendezvous, not a {type(rendezvous).__name__}"
        )
    if not callable(train) or not isinstance(state, ElasticState):
        raise ConfigError("run_elastic takes a rendezvous, a function and an ElasticState, in turn")
    for name, hook in ("on_stop", on_stop), ("on_checkpoint", on_checkpoint):
        if hook is not None and not callable(hook):
            raise ConfigError(f"{name} must be a function, not a {type(hook).__name__}")
    if assignable is not None and (
        isinstance(assignable, str) or not isinstance(assignable, Collection)
    ):
        raise ConfigError(f"assignable must be a list of names, not {assignable!r}")
    for name, flag in ("copy_weights", copy_weights), ("check_replicas", check_replicas):
        if not isinstance(flag, bool):
            raise ConfigError(f"{name} must be True or False, not {flag!r}")
    hang_seconds = None if hang_timeout is None else timeout_seconds("hang_timeout", hang_timeout)
    if hang_seconds is not None and hang_seconds < _LEAST_HANG_TIMEOUT:
        raise ConfigError(
            f"hang_timeout must be at least {_LEAST_HANG_TIMEOUT} s, or None, not {hang_seconds:g}"
        )
    linger, limit = seconds("linger", linger), group_timeout(timeout)
    interval = timeout_seconds("checkpoint_interval", checkpoint_interval)
    node, registry = handle_of(rendezvous), handle_of(state).registry
    registry.attached.clear()  # They were an earlier call's.
    store = SnapshotStore(registry, handle_of(state).shard_sets, copy_weights=copy_weights)
    assert store.snapshot
    backend = clean_backend(backend, on_gpu="cuda" in store.snapshot.packed.layout.devices)
    writer = None
    if checkpoint_dir is not None:
        from asyncrdzv.torch._checkpoint.folder import CheckpointFolder  # A slow import.

        folder = CheckpointFolder(checkpoint_dir, rendezvous.run_id, limit.total_seconds() / 2)
        writer = CheckpointWriter(folder, interval)
    config = RunConfig(backend, limit, hang_seconds, node.config.join_timeout, linger, on_stop)
    progress = JobProgress(node.job, train_can_resume=on_stop is not None)
    if writer:
        progress.checkpoint = writer.last
    steering = Steering(node, registry, writer, on_checkpoint, assignable, limit.total_seconds())
    replicas = ReplicaChecker(node, registry, store, enabled=check_replicas)
    holders = ShardHolders(node, progress)
    context = RunContext(config, registry, store, writer, progress, holders, steering, replicas)
    return cast(T | None, Run(rendezvous, train, state, context).to_the_end())


class Run:
    """One call of `run_elastic`: round after round, and then the way out."""

    def __init__(
        self,
        rendezvous: BlockingRendezvous,
        train: Callable[[BlockingMembership, ElasticState], Any],
        state: ElasticState,
        context: RunContext,
    ) -> None:
        self._rendezvous, self._node = rendezvous, handle_of(rendezvous)
        self._train, self._state, self._context = train, state, context
        self._end: RoundEnd | None = None
        #: The last round in which `train` was called.
        self._trained: RoundResult | None = None
        self._last_round: Deadline | None = None
        #: While this node keeps out of the way: when to give up, and the record's answers by then.
        self._aside: tuple[Deadline, int] | None = None

    def to_the_end(self) -> Any:
        context = self._context
        with (
            context.preemption.listening(self._node.exit_intent),
            contextlib.ExitStack() as after_leaving,
            self._rendezvous,
            context.steering.listening(),
        ):
            try:
                with context.progress.following(), contextlib.closing(context.holders):
                    self._get_ready()
                    self._go_through_rounds()
            except Preempted:
                log.info("leaving at commit %d, because of SIGTERM", context.store.commits)
            except (Exception, SystemExit):
                self._leave(after_leaving)
                raise
            self._leave(after_leaving)
        return self._trained.value if self._trained else None

    def _get_ready(self) -> None:
        """Do a newcomer's slow work while the others still train, and not while they wait."""
        record, writer = self._context.progress.last, self._context.writer
        if writer:
            with self._context.preemption.interruptible():
                writer.folder.check(bear_outage_after=_STORAGE_SECONDS if record else None)
        if record:
            _compat.import_dynamo()
            _compat.clear_dtensor_caches()  # The first calls of these two make imports as well.
            RandomState.capture()
            self._context.store.reserve(record.blocks)

    def _go_through_rounds(self) -> None:
        state = RunState.JOINING
        while state is not RunState.LEAVING and (membership := self._join()):
            state = AFTER[self._take_part(membership)]
            if state is RunState.STANDING_ASIDE:
                self._stand_aside()
            elif state is RunState.FINISHING:
                return finish_run(self._node, membership.fencing_token, self._context.config.linger)
        if state is RunState.LEAVING:
            raise Preempted
        return None

    def _take_part(self, membership: BlockingMembership) -> RoundEnd:
        """Go through one round, and raise its error unless that is a reason to join again."""
        round, handle = TrainingRound(membership, self._context), handle_of(self._state)

        def train() -> Any:
            handle.round = round
            try:
                return self._train(membership, self._state)
            finally:
                handle.round = None

        result = round.run(train, lambda: max(_HURRY_SECONDS, self._grace()))
        self._end, self._trained = result.end, result if result.trained else self._trained
        if result.error:
            if result.end is not RoundEnd.FAILED or self._is_one_too_many(result, round):
                raise result.error
            _release_frames(result.error)
        return result.end

    def _is_one_too_many(self, result: RoundResult, round: TrainingRound) -> bool:
        assert result.error
        retries, commits, text = (
            self._context.retries,
            self._context.store.commits,
            str(result.error),
        )
        failure = classify(result.error) or FailureKind.PEER
        overdue = round.next_commit.passed
        if why := retries.note(
            failure, commits, round.hosts, in_train=result.trained, overdue=overdue
        ):
            result.error.add_note(why)
        elif failure is FailureKind.ETCD:
            log.warning("joining again after commit %d, because of etcd: %s", commits, text)
            time.sleep(_ETCD_PAUSE)
        else:  # The rendezvous reports a death, but knows nothing of a collective's timeout.
            unreported = retries.repeats > 1 or failure is FailureKind.TIMEOUT
            (log.warning if unreported else log.info)(
                "regrouping after commit %d: %s", commits, text
            )
        return bool(why)

    def _join(self) -> BlockingMembership | None:
        job, context, trained = self._node.job, self._context, self._trained
        while True:
            try:
                with context.holders.joining(), context.preemption.interruptible(self._grace):
                    membership = self._rendezvous.join()
            except JobFinishedError:
                if not trained and end_own_linger(job, Deadline(context.config.join_timeout)):
                    self._rendezvous.leave()
                    continue
                if trained and trained.returned:
                    remember_run(job, context.store.token, context.config.linger)
                else:
                    log.warning(
                        "nothing left to train: other nodes or an operator finished the run; to "
                        "train on, use another run_id, or wait for its linger (30 s by default)"
                    )
                return None
            except JoinTimeoutError as error:
                stood_by = context.store.commits <= 0 and context.progress.saw_training()
                if stood_by and not self._has_checkpoint() and not context.progress.has_a_holder():
                    raise self._lost() from error
                raise
            forget_run(job)
            return membership

    def _grace(self) -> float:
        """How much longer to wait for a round, now that SIGTERM has come."""
        if not (self._plan_exit().commit_again and self._context.holders.can_form_a_round()):
            return 0
        self._last_round = self._last_round or Deadline(_LAST_ROUND_SECONDS)
        return self._last_round.remaining

    def _stand_aside(self) -> None:
        """Wait outside the job, since a node that is in it may be given a place."""
        progress, preemption = self._context.progress, self._context.preemption
        if self._aside is None or self._aside[1] != progress.answers:
            self._aside = Deadline(self._context.config.join_timeout), progress.answers
            log.warning(
                "%s has trained, and this node has none of its state; waiting for a node that has",
                self._node.job,
            )
        self._rendezvous.leave()
        with preemption.interruptible():
            if not progress.wait_for_a_holder(
                self._aside[0], lambda: preemption.requested or self._has_checkpoint()
            ):
                raise self._lost()

    def _plan_exit(self) -> ExitPlan:
        context = self._context
        store, record = context.store, context.progress.last
        is_latest = store.token >= (record.token if record else 1)
        return plan_exit(
            ExitFacts(
                self._end,
                holds_latest=store.commits > 0 and is_latest,
                returned=bool(self._trained and self._trained.returned),
                sharded=bool(store.inventory().shard_commit),
                has_on_stop=context.config.on_stop is not None,
                repairing=context.replicas.repairing,
                saved_together=context.saved_at == store.commits,
                stopped=context.stopped_at == store.commits,
            )
        )

    def _leave(self, after_leaving: contextlib.ExitStack) -> None:
        """Save the last commit unless others have it, and leave the live state at that commit."""
        plan, store, writer = self._plan_exit(), self._context.store, self._context.writer
        if writer:
            writer.start(store.pin() if plan.save else None)
            after_leaving.callback(writer.wait)
            if plan.keep_place:
                writer.wait()
        elif plan.on_stop_missed:
            log.warning(
                "this node leaves with commit %d, for which on_stop was not called; unless other "
                "nodes go on from it, that commit is lost",
                store.commits,
            )
        if store.snapshot:  # A later `run_elastic` attaches objects to it.
            self._context.registry.set_pending(store.snapshot.packed)
        if plan.roll_back:
            after_leaving.callback(_roll_back, store)

    def _has_checkpoint(self) -> bool:
        with contextlib.suppress(OSError):
            if writer := self._context.writer:
                listed = writer.folder.look(_STORAGE_SECONDS)
                return any(each.name not in writer.folder.damaged for each in listed)
        return False

    def _lost(self) -> StateLostError:
        last = self._context.progress.last
        return StateLostError(
            f"{self._node.job} had reached at least commit {last.commits if last else 1}, and no "
            "node with that state came back within join_timeout "
            f"({self._context.config.join_timeout:g} s); start the nodes again to train from the "
            "beginning, with checkpoint_dir to survive this"
        )


def _roll_back(store: SnapshotStore) -> None:
    """On the way out, where an error would hide the reason for leaving."""
    try:
        store.roll_back()
    except StateMismatchError as error:
        log.warning("the state is not that of its last commit: %s", error)


def _release_frames(error: BaseException | None) -> None:
    """Free the failed call's DDP object and loader now. Their hooks must not see the next round."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

"""Training that regroups inside the running process."""

import contextlib
import os
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncrdzv._rendezvous import BlockingMembership, BlockingRendezvous, handle_of
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline, Duration, seconds, timeout_seconds
from asyncrdzv.errors import ConfigError, JobFinishedError, JoinTimeoutError, StateLostError
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d.group import clean_backend, group_timeout
from asyncrdzv.torch._elastic import ending
from asyncrdzv.torch._elastic.holding import Holding
from asyncrdzv.torch._elastic.oversight import Oversight
from asyncrdzv.torch._elastic.preemption import Notice, Preempted
from asyncrdzv.torch._elastic.round import End, Parts, Round
from asyncrdzv.torch._elastic.run_record import RunRecord, Trained
from asyncrdzv.torch._elastic.setbacks import Setbacks, is_setback
from asyncrdzv.torch._state.checkpoint_writer import CheckpointWriter
from asyncrdzv.torch._state.contents import Contents
from asyncrdzv.torch._state.in_place import InPlaceRecovery
from asyncrdzv.torch._state.randomness import RandomState
from asyncrdzv.torch._state.recovery import CopyRecovery
from asyncrdzv.torch._state.state import ElasticState

T = TypeVar("T")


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
) -> T | None:
    """Call `train(membership, state)` in a process group, and again after each change.

    Before each call, all ranks take the state of the one with the most commits, or that of a newer
    checkpoint. When `train` has returned on every rank, the run is finished. However this ends,
    the node has left.

    Args:
        rendezvous: This process's place in the job.
        train: Goes on from `state`, and calls `state.commit()` at safe points.
        state: All that must outlast a round.
        timeout: For each collective, and so the longest that a hung peer can hold this rank.
        backend: By default gloo, with NCCL beside it if `state` has CUDA tensors.
        linger: For this long after the end, a node that arrives does not start training again.
        checkpoint_dir: A folder that all nodes share, in which the state outlasts them.
        checkpoint_interval: The time between checkpoints. With `None`, one is written only when
            training ends or stops.
        copy_weights: With `False`, parameters and optimizer state are never copied. Then each
            `optimizer.step()` must be followed by `commit()` with no collective in between, and
            nothing else may change them.
        hang_timeout: A rank that has kept the others waiting in a collective for this long is
            left out. `state.busy()` and the time before a round's first commit are exempt.
        on_stop: For checkpoints of your own. Every rank calls it in the commit after which a
            SIGTERM leaves fewer than `min_nodes`. With it, nodes that have no state do not wait
            for one that has, so `train` must load your checkpoint if `state.commits` is 0.

    Returns:
        What `train` returned, or `None` if the run ended without this node.

    Raises:
        StateLostError: The run has trained, and neither a node nor a checkpoint has that state.
        SystemExit: With code 143, at the first commit after a SIGTERM or a drain.
    """
    if not isinstance(rendezvous, BlockingRendezvous):
        raise ConfigError(
            f"run_elastic takes a BlockingRendezvous, not a {type(rendezvous).__name__}"
        )
    if not callable(train) or not isinstance(state, ElasticState):
        raise ConfigError("run_elastic takes a rendezvous, a function and an ElasticState, in turn")
    if on_stop is not None and not callable(on_stop):
        raise ConfigError(f"on_stop must be a function, not a {type(on_stop).__name__}")
    linger, oversight = seconds("linger", linger), Oversight(hang_timeout)
    interval = timeout_seconds("checkpoint_interval", checkpoint_interval)
    node, contents, collective_timeout = (
        handle_of(rendezvous),
        Contents(state),
        group_timeout(timeout),
    )
    if not isinstance(copy_weights, bool):
        raise ConfigError(f"copy_weights must be True or False, not {copy_weights!r}")
    contents.ledger.attached.clear()  # They were an earlier call's.
    recovery = CopyRecovery(contents) if copy_weights else InPlaceRecovery(contents)
    backend = clean_backend(backend, on_gpu=recovery.on_gpu)
    writer = None
    if checkpoint_dir is not None:
        from asyncrdzv.torch._state.checkpoint_folder import CheckpointFolder  # A slow import.

        writer = CheckpointWriter(CheckpointFolder(checkpoint_dir, rendezvous.run_id), interval)
    holding = Holding(contents, recovery, writer)
    parts = Parts(
        holding,
        RunRecord(node.job, holding, train_can_resume=on_stop is not None),
        Setbacks(),
        Notice(),
        oversight,
        backend,
        collective_timeout,
        node.config.settings.min_nodes,
        on_stop,
        node.config.join_timeout,
    )
    return Run(rendezvous, lambda membership: train(membership, state), parts, linger).to_the_end()


class Run(Generic[T]):
    """One call of `run_elastic`: round after round, and then the way out."""

    def __init__(
        self,
        rendezvous: BlockingRendezvous,
        train: Callable[[BlockingMembership], T],
        parts: Parts,
        linger: float,
    ) -> None:
        self._rendezvous, self._node = rendezvous, handle_of(rendezvous)
        self._train, self._parts, self._linger = train, parts, linger
        self._holding = parts.holding
        #: The last round in which `train` was called.
        self._round: Round[T] | None = None
        #: A round has failed, and the live state may be in the middle of a step or a transfer.
        self._dirty = False
        #: While this node keeps out of the way: when to give up, and the record's answers by then.
        self._aside: tuple[Deadline, int] | None = None

    def to_the_end(self) -> T | None:
        notice, record = self._parts.notice, self._parts.record
        with (
            notice.listening(self._node.exit_intent),
            contextlib.ExitStack() as after_leaving,
            self._rendezvous,
        ):
            try:
                with record.following():
                    if record.last:
                        self._get_ready(record.last)
                    self._play_rounds()
            except Preempted:
                log.info("leaving at commit %d, because of SIGTERM", self._holding.commits)
            except (Exception, SystemExit):
                self._wind_up(after_leaving)
                raise
            self._wind_up(after_leaving)
        return self._round.result if self._round else None

    def _get_ready(self, run: Trained) -> None:
        """Do now, while the others still train, what they would have to wait for in the round."""
        _compat.import_dynamo()
        _compat.clear_dtensor_caches()  # The first calls of these two make imports as well.
        RandomState.capture()
        self._holding.recovery.make_room(run.blocks)

    def _play_rounds(self) -> None:
        while membership := self._join():
            round = Round[T](membership, self._parts)
            try:
                end = self._play(round, membership)
            except Exception as error:
                if not is_setback(error) or self._is_one_too_many(error, round):
                    raise
                _release_frames(error)
                continue
            if end is End.DONE:
                return ending.finish(self._node, round.handle.token, self._linger)
            if end is End.STAND_ASIDE:
                self._stand_aside()
        return None

    def _play(self, round: Round[T], membership: BlockingMembership) -> End:
        def train() -> T:
            self._round, self._dirty = round, False
            return self._train(membership)

        self._dirty = True
        self._holding.contents.ledger.attached.clear()
        _compat.clear_dtensor_caches()
        try:
            return round.play(train)
        except BaseException as error:
            # After an error of the user's own, the state stays as it is for them to look at.
            self._dirty |= is_setback(error) or isinstance(error, Preempted)
            raise

    def _is_one_too_many(self, error: Exception, round: Round[T]) -> bool:
        # An entry names a registration, so a node's replacement counts as another node.
        return self._parts.setbacks.note(
            error,
            self._holding.commits,
            frozenset(round.handle.roster),
            trained=round.trained,
            overdue=round.patience.passed,
        )

    def _join(self) -> BlockingMembership | None:
        job, record = self._node.job, self._parts.record
        while True:
            try:
                with self._parts.notice.idle():
                    membership = self._rendezvous.join()
            except JobFinishedError:
                if not self._round and ending.end_own_linger(job, self._join_deadline()):
                    self._rendezvous.leave()
                    continue
                if self._round and self._round.returned:
                    ending.remember(job, self._round.handle.token, self._linger)
                else:
                    log.warning(
                        "nothing left to train: other nodes or an operator finished the run; to "
                        "train on, use another run_id, or wait for its linger (30 s by default)"
                    )
                return None
            except JoinTimeoutError as error:
                stood_by = self._holding.commits <= 0 and record.bars_a_fresh_start()
                if stood_by and not self._has_checkpoint() and not record.a_holder_is_there():
                    raise self._lost() from error
                raise
            ending.forget(job)
            return membership

    def _stand_aside(self) -> None:
        """Wait outside the job, since a node that is in it may be given a place."""
        record = self._parts.record
        if self._aside is None or self._aside[1] != record.answers:
            self._aside = self._join_deadline(), record.answers
            log.warning(
                "%s has trained, and this node has none of its state; waiting for a node that has",
                self._node.job,
            )
        self._rendezvous.leave()
        with self._parts.notice.idle():
            if not record.wait_for_a_holder(self._aside[0], self._has_checkpoint):
                raise self._lost()

    def _wind_up(self, after_leaving: contextlib.ExitStack) -> None:
        """Save the last commit unless others have it, and leave the live state at that commit."""
        holding, round = self._holding, self._round
        if not (round and round.others_go_on and not self._dirty):
            holding.save_alone(others_may_have_died=self._dirty)
        holding.park()
        if round and round.all_leave:  # Spares must not take over before it is there.
            holding.wait_until_saved()
        after_leaving.callback(holding.wait_until_saved)
        if self._dirty and not (round and round.returned):
            after_leaving.callback(holding.recovery.roll_back)

    def _has_checkpoint(self) -> bool:
        with contextlib.suppress(OSError):
            return self._holding.writer is not None and self._holding.writer.folder.newest() > 0
        return False

    def _join_deadline(self) -> Deadline:
        return Deadline(self._node.config.join_timeout)

    def _lost(self) -> StateLostError:
        last = self._parts.record.last
        assert last
        return StateLostError(
            f"{self._node.job} had reached at least commit {last.commits}, and no node with that "
            f"state came back within join_timeout ({self._node.config.join_timeout:g} s); start "
            "the nodes again to train from the beginning, with checkpoint_dir to survive this"
        )


def _release_frames(error: BaseException | None) -> None:
    """Free the failed call's DDP object and loader now. Their hooks must not see the next round."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

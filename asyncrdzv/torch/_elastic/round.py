"""One round: a process group, the handover, and one call of `train`."""

import contextlib
from collections.abc import Callable, Mapping
from datetime import timedelta
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import torch.distributed as dist
from attrs import frozen

from asyncrdzv._rendezvous import BlockingMembership, handle_of
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import (
    ConfigError,
    EtcdConnectionError,
    OutcomeUnknownError,
    RendezvousError,
    StoreTimeoutError,
)
from asyncrdzv.torch._c10d.abort import is_transport_error
from asyncrdzv.torch._c10d.group import hold_until_the_next_group, open_group
from asyncrdzv.torch._elastic.absentees import Absentees
from asyncrdzv.torch._elastic.attachments import Attachments
from asyncrdzv.torch._elastic.handover import Handover, Outcome, Refusal
from asyncrdzv.torch._elastic.holding import Holding
from asyncrdzv.torch._elastic.oversight import Oversight
from asyncrdzv.torch._elastic.preemption import Notice, Preempted
from asyncrdzv.torch._elastic.run_record import RunRecord
from asyncrdzv.torch._elastic.setbacks import Setbacks, is_setback
from asyncrdzv.torch._state.collectives import Collectives

T = TypeVar("T")

_BUG_SECONDS = 1.0
#: How long a preempted rank waits for what depends on etcd.
_HURRY_SECONDS = 2.0
#: How long etcd may be silent at the end of training, when it is the only way to meet.
_SILENCE_SECONDS = 10.0


class End(Enum):
    DONE = auto()
    REGROUP = auto()
    STAND_ASIDE = auto()


@frozen
class Parts:
    """What all the rounds of one `run_elastic` share."""

    holding: Holding
    record: RunRecord
    setbacks: Setbacks
    notice: Notice
    oversight: Oversight
    backend: str
    timeout: timedelta
    min_nodes: int
    on_stop: Callable[[], object] | None
    join_timeout: float


class _Regroup(BaseException):
    """Unwinds `train` from a commit, past its `except Exception`."""


class _Certain(BaseException):
    """Carries an error that is no fault of the round's past `open_group`, which might think so."""


class Round(Generic[T]):
    """This rank's part in one round. Its attributes say how far that came, however it ended."""

    def __init__(self, membership: BlockingMembership, parts: Parts) -> None:
        self._membership, self._parts, self._holding = membership, parts, parts.holding
        self.handle = handle_of(membership)
        self.trained = self.returned = False
        self.result: T | None = None
        #: Passes once there has been no commit for as long as a collective may wait.
        self.patience = Deadline()
        #: This rank leaves, and the vote has shown that enough stay to go on.
        self.others_go_on = False
        #: All ranks are known to leave, so that no state stays behind.
        self.all_leave = False

    def play(self, train: Callable[[], T]) -> End:
        parts = self._parts
        try:
            with contextlib.ExitStack() as stack:
                with parts.notice.idle(_HURRY_SECONDS):
                    aborted = stack.enter_context(
                        open_group(
                            self._membership, parts.backend, parts.timeout, abort_on_rejoin=True
                        )
                    )
                self._collectives = Collectives(aborted, parts.timeout)
                parts.oversight.group_has_started(self._can_spare)
                if (outcome := self._hand_over()) is not Outcome.TRAIN:
                    return End.STAND_ASIDE if outcome is Outcome.STAND_ASIDE else End.REGROUP
                if self._is_scribe:
                    stack.enter_context(parts.record.keeping(self.handle))
                parts.oversight.training_begins(
                    self.handle, self._holding.commits, is_scribe=self._is_scribe
                )
                return self._train(train)
        except _Certain as carrier:
            (error,) = carrier.args
        raise error

    def _hand_over(self) -> Outcome:
        parts = self._parts
        absentees = Absentees(self.handle, self._collectives, parts.notice, parts.join_timeout)
        handover = Handover(
            self.handle, self._collectives, self._holding, parts.record, parts.setbacks, absentees
        )
        self._mixed, self._is_scribe = handover.mixed, handover.scribe == self.handle.rank
        self._handover = handover
        try:
            outcome = handover.run()
        except Refusal as refusal:
            self._part()
            raise _Certain(refusal.__cause__) from None
        if outcome is not Outcome.TRAIN and not self._mixed:
            self._part()
        return outcome

    def _train(self, train: Callable[[], T]) -> End:
        ledger = self._holding.contents.ledger
        self.trained, self.patience = True, Deadline(self._parts.timeout.total_seconds())
        self._attachments = Attachments(self._membership, self._collectives, self._holding)
        ledger.commit_in_round, ledger.attach_in_round = self._commit, self._attach
        try:
            with self._holding.recovery.training(self._agree_to_step):
                self.result = train()
        except _Regroup:
            if self._part() and not self._parts.notice.given:
                hold_until_the_next_group()
            return End.REGROUP
        except Exception as error:
            if not is_setback(error) and not is_transport_error(error):
                self._on_own_error(error)
            raise
        finally:
            ledger.commit_in_round = ledger.attach_in_round = None
        self.returned = True
        self._parts.oversight.train_has_returned()
        self._finish_together()
        return End.DONE

    def _attach(self, objects: Mapping[str, Any]) -> None:
        if self._mixed:
            raise ConfigError("attach needs a later asyncrdzv than some rank has; upgrade it")
        self._attachments.attach(objects)

    def _agree_to_step(self) -> None:
        if self._handover.all_agree_before_a_step:
            self._vote(stepping=True)
        else:  # The others would not come. A step that only this rank takes is still a sound one.
            self._collectives.check_sound()

    def _vote(
        self,
        changed: bool = False,
        leaving: bool = False,
        due: bool = False,
        stepping: bool = False,
    ) -> tuple[bool, int, bool]:
        """Whether to regroup, how many ranks leave, and whether to write a checkpoint."""
        if self._mixed:
            return bool(self._collectives.count(changed)[0]), 0, due
        changes, leavers, dues, steps = self._collectives.count(changed, leaving, due, stepping)
        if 0 < steps < self._collectives.world_size:
            raise ConfigError(
                "some ranks have called optimizer.step() and others have not; with "
                "copy_weights=False all must step together"
            )
        return bool(changes), leavers, bool(dues)

    def _commit(self) -> None:
        holding, writer, size = self._holding, self._holding.writer, self._collectives.world_size
        preempted = self._parts.notice.given
        changed = preempted or self._membership.state != "current"
        due = self._is_scribe and holding.checkpoint_is_due()
        holding.begin_commit()
        self._attachments.stage()
        if early := holding.recovery.has_stepped:
            holding.commit()
        regroup, leaving, due = self._vote(changed, preempted, due)
        if not early:
            self._attachments.confirm()
            holding.commit()
        if leaving:
            self._attachments.hand_on(preempted)
        self.patience = Deadline(self.patience.seconds)
        self._parts.oversight.committed(holding.commits)
        too_few = size - leaving < self._parts.min_nodes
        self.others_go_on, self.all_leave = (
            preempted and not (too_few or self._mixed),
            leaving == size,
        )
        if self._is_scribe and (holding.commits == 1 or too_few):
            self._parts.record.update()
        if writer and (due or too_few):
            writer.restart_interval()
            self._share_random_numbers()
            holding.save_with_the_others(is_scribe=self._is_scribe or too_few)
        if too_few and self._parts.on_stop:
            self._parts.on_stop()
        if regroup:
            raise _Regroup

    def _can_spare(self, ranks: set[int]) -> bool:
        """Asked only after a commit, from which on every rank holds all that is not sharded."""
        return self._attachments.outlast(ranks)

    def _share_random_numbers(self) -> None:
        if not self._mixed:
            own = self._holding.own_random_numbers()
            self._holding.note_random_numbers(self._collectives.gather(own))

    def _on_own_error(self, error: Exception) -> None:
        if self._parts.notice.given:  # The signal may have ended a process that `train` needs.
            log.warning("train raised after SIGTERM, so this step is lost", exc_info=error)
            raise Preempted from None
        # Let the others reach the same bug, or they would take this exit for a crash and wait for
        # a replacement. If one has died instead, this is the time in which the round breaks.
        with contextlib.suppress(RendezvousError):
            self._membership.barrier("asyncrdzv/bug", timeout=_BUG_SECONDS)
            self.all_leave = True
            raise _Certain(error)

    def _part(self) -> bool:
        """The first to join again breaks the round, so let all get out of the last collective.

        True if they have.
        """
        timeout = self._parts.timeout
        with contextlib.suppress(RendezvousError, RuntimeError):
            if self._can_meet_without_etcd():
                self._collectives.meet(timeout)
            else:
                with self._parts.notice.idle(_HURRY_SECONDS):
                    self._membership.barrier("asyncrdzv/regroup", timeout=timeout)
            return True
        return False

    def _finish_together(self) -> None:
        """No timeout: a rank may still be saving the model. If it dies, another must."""
        holding = self._holding
        if holding.writer and self._can_meet_without_etcd():
            self._collectives.meet(None)
            self._share_random_numbers()
        holding.save_with_the_others(is_scribe=self._is_scribe)
        holding.wait_until_saved()
        if self._can_meet_without_etcd():
            self._collectives.meet(None)
            return
        while True:
            try:
                self._membership.barrier("asyncrdzv/returned", timeout=_SILENCE_SECONDS)
            except StoreTimeoutError:
                continue
            except (EtcdConnectionError, OutcomeUnknownError) as error:
                log.warning("not waiting for the other ranks to return: %s", error)
            return

    def _can_meet_without_etcd(self) -> bool:
        # `train` may have destroyed the group, as scripts for torchrun do at their end.
        return not self._mixed and self._collectives.has_gloo and dist.is_initialized()

"""Training that regroups inside the running process."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

from asyncrdzv._rendezvous import BlockingMembership, BlockingRendezvous, handle_of
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Duration, seconds
from asyncrdzv.errors import (
    ConfigError,
    EtcdConnectionError,
    JobFinishedError,
    OutcomeUnknownError,
    RendezvousError,
    StaleRoundError,
    StoreTimeoutError,
)
from asyncrdzv.torch._c10d.abort import is_transport_error
from asyncrdzv.torch._c10d.group import clean_backend, group_timeout, open_group
from asyncrdzv.torch._elastic.preemption import Notice, Preempted
from asyncrdzv.torch._state.state import ElasticState
from asyncrdzv.torch._state.transfer import Peers

T = TypeVar("T")

_ROUND_ERRORS = (StaleRoundError, StoreTimeoutError, EtcdConnectionError, OutcomeUnknownError)
_ATTEMPTS = 3
_BUG_SECONDS = 1.0


class _Regroup(BaseException):
    """Unwinds `train` from a commit, past its `except Exception`."""


def run_elastic(
    rendezvous: BlockingRendezvous,
    train: Callable[[BlockingMembership, ElasticState], T],
    state: ElasticState,
    *,
    timeout: Duration | None = 300,
    backend: str | None = None,
    linger: Duration = 30,
) -> T | None:
    """Call `train(membership, state)` in a process group, and again after each change.

    Before each call, all ranks take the state of the one with the most commits. When `train` has
    returned on every rank, the run is finished. However this ends, the node has left.

    Args:
        rendezvous: This process's place in the job.
        train: Goes on from `state`, and calls `state.commit()` at safe points.
        state: All that must outlast a round.
        timeout: For each collective, and so the longest that a hung peer can hold this rank.
        backend: By default gloo, with NCCL beside it if `state` has CUDA tensors.
        linger: For this long after the end, a node that arrives does not start training again.

    Returns:
        What `train` returned, or `None` if the run ended without this node.

    Raises:
        SystemExit: With code 143, at the first commit after a SIGTERM.
    """
    if not isinstance(rendezvous, BlockingRendezvous):
        raise ConfigError(
            f"run_elastic takes a BlockingRendezvous, not a {type(rendezvous).__name__}"
        )
    if not callable(train) or not isinstance(state, ElasticState):
        raise ConfigError("run_elastic takes a rendezvous, a function and an ElasticState, in turn")
    linger = seconds("linger", linger)
    run = _Run(rendezvous, train, state, backend, timeout)
    with run.notice.listening(), rendezvous:
        try:
            run.until_done(linger)
        except Preempted:
            log.info("leaving at commit %d, because of SIGTERM", state.commits)
    return run.result


class _Run(Generic[T]):
    def __init__(
        self,
        rendezvous: BlockingRendezvous,
        train: Callable[[BlockingMembership, ElasticState], T],
        state: ElasticState,
        backend: str | None,
        timeout: Duration | None,
    ) -> None:
        self.notice = Notice()
        self.result: T | None = None
        self._returned = False
        self._rendezvous, self._train, self._state = rendezvous, train, state
        self._timeout = group_timeout(timeout)
        self._token = 0  # That of the last round that this state was trained in.
        state._save()
        on_gpu = any(tensor.is_cuda for tensor in state._buffers)
        self._backend = clean_backend(backend, on_gpu=on_gpu)

    def until_done(self, linger: float) -> None:
        failures, failed_at = 0, None
        while membership := self._join():
            try:
                if self._round(membership):
                    return self._finish(linger)
            except _ROUND_ERRORS as error:
                # A seat names a registration, so a node's replacement counts as another node.
                place = (set(handle_of(membership).roster), self._state.commits)
                failures = failures + 1 if place == failed_at else 1
                failed_at = place
                if failures == _ATTEMPTS:
                    error.add_note(
                        f"The same nodes failed {_ATTEMPTS} times at commit {place[1]}. Check that "
                        "all ranks make the same collectives and commits, that they can reach one "
                        "another, and that `timeout` is long enough."
                    )
                    raise
                # The rendezvous reports a death, but knows nothing of a collective's timeout.
                unreported = failures > 1 or "timed out" in str(error).lower()
                (log.warning if unreported else log.info)(
                    "regrouping after commit %d: %s", place[1], str(error)
                )
                _release_frames(error)
        return None

    def _join(self) -> BlockingMembership | None:
        try:
            with self.notice.idle():
                return self._rendezvous.join()
        except JobFinishedError:
            if not self._returned:
                log.warning("nothing left to train: other nodes or an operator finished the run")
            return None

    def _round(self, membership: BlockingMembership) -> bool:
        """Train for one round. True if every rank has come to the end."""
        with open_group(membership, self._backend, self._timeout, abort_on_rejoin=True) as aborted:
            peers = Peers(aborted)
            self.result, self._returned = None, False
            self._take_best_state(membership, peers)

            def commit() -> None:
                regroup = peers.any(self.notice.given or membership.state != "current")
                self._state._advance()
                if regroup:
                    raise _Regroup

            self._state._in_round = commit
            try:
                self.result = self._train(membership, self._state)
            except _Regroup:
                # The first to join again breaks the round, so let all get out of the vote.
                membership.barrier("asyncrdzv/regroup", timeout=self._timeout)
                return False
            except Exception as error:
                if not isinstance(error, _ROUND_ERRORS) and not is_transport_error(error):
                    # Let the others reach the same bug, or they would take this exit for a crash
                    # and wait for a replacement.
                    with contextlib.suppress(RendezvousError):
                        membership.barrier("asyncrdzv/bug", timeout=_BUG_SECONDS)
                raise
            finally:
                self._state._in_round = None
            self._returned = True
            # No timeout: a rank may still be saving the model. If it dies, another must.
            membership.barrier("asyncrdzv/returned", timeout=None)
            return True

    def _take_best_state(self, membership: BlockingMembership, peers: Peers) -> None:
        state = self._state
        source = peers.best(state._saved_commits, self._token)
        if source == membership.rank:
            peers.send(state._snapshot)
            state._restore(None)
        else:
            state._restore(peers.receive(source))
        self._token = membership.fencing_token
        log.info("training from commit %d, with the state of rank %d", state.commits, source)

    def _finish(self, linger: float) -> None:
        try:
            self._rendezvous.finish(linger)
        except (EtcdConnectionError, OutcomeUnknownError) as error:
            log.warning("training is done, but spares may not hear of it: %s", error)


def _release_frames(error: BaseException | None) -> None:
    """Free the failed call's DDP object and loader now. Their hooks must not see the next round."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

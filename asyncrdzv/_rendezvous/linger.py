"""Finishing a run, and letting the process that finished it start the next one at once."""

from concurrent import futures

from asyncrdzv._etcd import ops
from asyncrdzv._rendezvous.handles import NodeHandle, RoundHandle
from asyncrdzv._rendezvous.job_handle import JobHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv.errors import (
    EtcdConnectionError,
    OutcomeUnknownError,
    RendezvousError,
    StoreTimeoutError,
)

#: Long enough to outlast an election in etcd.
_FINISH_SECONDS = 5.0
#: etcd rounds a lease up, and ends it a little late.
_LINGER_SLACK = 3.0
#: How long etcd may be silent at the end of training, when it is the only way to meet.
_SILENCE_SECONDS = 10.0

#: The runs that this process has finished: the last round's token, and the end of the linger.
_finished: dict[tuple[str, str], tuple[int, Deadline]] = {}


def wait_for_the_others(round: RoundHandle) -> bool:
    """Meet the other ranks at the end of training. False if etcd is down."""
    while True:
        try:
            bridge.block(round.barrier("asyncrdzv/returned", Deadline(_SILENCE_SECONDS)))
        except StoreTimeoutError:
            continue
        except (EtcdConnectionError, OutcomeUnknownError) as error:
            log.warning("not waiting for the other ranks to return: %s", error)
            return False
        return True


def finish_run(node: NodeHandle, token: int, linger: float) -> None:
    """Tell etcd that the run is done. Training has succeeded whether or not it listens."""
    task = bridge.submit(node.finish(linger))
    try:
        if not futures.wait([task], _FINISH_SECONDS).done:
            raise RendezvousError("etcd does not answer")
        task.result()
    except RendezvousError as error:
        log.warning("training is done, but spares may not hear of it: %s", error)
    finally:
        task.cancel()
    remember_run(node.job, token, linger)


def remember_run(job: JobHandle, token: int, linger: float) -> None:
    _finished[_name(job)] = token, Deadline(linger + _LINGER_SLACK)


def end_own_linger(job: JobHandle, deadline: Deadline) -> bool:
    """If the run that turns nodes away is one that this process finished, make it stop."""
    token, lingering = _finished.get(_name(job), (0, Deadline(0)))
    if lingering.passed:
        return False
    keys = job.keys
    reads = map(ops.get, (keys.run, keys.finished, keys.linger))
    listed = bridge.block(job.connection.read(*reads, deadline=deadline)).by_key()
    if keys.run in listed and listed[keys.run].create_revision > token:
        return keys.finished not in listed  # Another process of that run has been quicker.
    unchanged = [job.same(keys.linger, listed)]
    bridge.block(job.connection.txn(unchanged, [ops.delete(keys.linger)], deadline=deadline))
    return True


def forget_run(job: JobHandle) -> None:
    """Drop what `remember_run` has noted, since this process is in a later run."""
    _finished.pop(_name(job), None)


def _name(job: JobHandle) -> tuple[str, str]:
    return str(job.url), job.run_id

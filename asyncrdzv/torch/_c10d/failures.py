"""Which errors end only a round."""

import dis
import re
from collections.abc import Iterator

import torch.distributed as dist

from asyncrdzv._etcd import FullError
from asyncrdzv._training.retries import FailureKind
from asyncrdzv.errors import (
    EtcdConnectionError,
    OutcomeUnknownError,
    StaleRoundError,
    StoreTimeoutError,
)
from asyncrdzv.torch._compat import COLLECTIVE_MODULES

# gloo raises plain RuntimeErrors, and torch passes on only the text of some of NCCL's.
_TRANSPORT = re.compile(
    "gloo/transport/|pair closure|connectFullMesh|failed to pass monitoredBarrier"
    "|NCCL communicator was abort"
)


def classify(error: BaseException) -> FailureKind | None:
    """The kind of a failure after which to join again. `None` for any other error."""
    # The store that torch uses raises errors of torch's types in place of ours.
    is_full = any(isinstance(each, FullError) for each in _chain_of(error))
    if is_full or isinstance(error, EtcdConnectionError | OutcomeUnknownError):
        return FailureKind.ETCD
    if not (isinstance(error, StaleRoundError | StoreTimeoutError) or is_transport_error(error)):
        return None
    timed_out = isinstance(error, StoreTimeoutError) or "timed out" in str(error).lower()
    return FailureKind.TIMEOUT if timed_out else FailureKind.PEER


def is_transport_error(error: BaseException) -> bool:
    """Whether a collective failed for want of a peer, and not for a mistake in its arguments."""
    return isinstance(error, dist.DistBackendError | dist.DistNetworkError) or (
        isinstance(error, RuntimeError) and _TRANSPORT.search(str(error)) is not None
    )


def may_be_a_collectives(error: BaseException) -> bool:
    """Whether `error` has come out of a collective, as far as the place that raised it shows."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, RuntimeError):
        return False
    code = last.tb_frame.f_code
    if COLLECTIVE_MODULES.match(last.tb_frame.f_globals.get("__name__", "")):
        return True
    # `work.wait()` has no frame of its own.
    return "wait" in code.co_names and dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

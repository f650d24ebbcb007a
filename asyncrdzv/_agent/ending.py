"""How an agent leaves, and when that finishes the run."""

import asyncio
import contextlib

from asyncrdzv._agent.conf import Conf
from asyncrdzv._rendezvous import Membership, NodeHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv.errors import RendezvousError, StaleRoundError

EXIT_BARRIER = "torchelastic/agent/terminal_state"
#: The last agent to reach torch's exit barrier sets this key.
EXIT_BARRIER_KEY = f"{EXIT_BARRIER}/last_member"
#: How long a signalled agent tries to reach etcd.
_SIGNALLED_SECONDS = 2.0


async def leave(
    node: NodeHandle, membership: Membership | None, conf: Conf, *, succeeded: bool, signalled: bool
) -> bool | None:
    """Leave, and finish the run if every agent has reached the exit barrier of `membership`.

    Workers that have `succeeded` are missed by nobody, even if that barrier has timed out. Returns
    whether the run is finished, or `None` if etcd could not be told.
    """
    patience = min(conf.close_timeout, _SIGNALLED_SECONDS) if signalled else conf.close_timeout
    finished = False
    try:
        async with asyncio.timeout(patience):
            # torchrun's agent hides the barrier's errors, so ask the store whether it completed.
            with contextlib.suppress(StaleRoundError):
                if membership and await membership.store.check([EXIT_BARRIER_KEY]):
                    await bridge.call(node.finish(conf.linger))
                    finished = True
            await bridge.call(node.leave(in_good_order=succeeded or finished, patience=patience))
    except (RendezvousError, TimeoutError):
        log.warning("could not tell etcd that this node has left; its lease will run out")
        await bridge.call(node.leave_hastily(in_good_order=False))
        return None
    return finished

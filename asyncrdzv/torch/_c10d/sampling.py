"""Where the training thread is, as another thread sees it."""

import re
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import Literal

from asyncrdzv._protocol.stalls import WaitKind
from asyncrdzv._rendezvous.stalls import ThreadSample
from asyncrdzv.torch._c10d import nccl
from asyncrdzv.torch._compat import COLLECTIVE_MODULES

_C10D = "torch.distributed.distributed_c10d"
#: Its frames are the same for every rank, and would crowd out the user's.
_OUR_PACKAGE = "asyncrdzv.torch."
_MESSAGES = re.compile("send|recv|monitored_barrier")

#: Where the training thread is: in one of our own collectives, or in our own work, which is exempt.
Scope = Literal["collective", "own work"] | None


class ThreadSampler:
    """Samples one thread. It runs on the background loop, and so calls no code of the user's."""

    def __init__(self, thread: threading.Thread, backlog: nccl.Backlog) -> None:
        self._thread, self._backlog = thread, backlog
        self._last: ThreadSample | None = None

    def sample(self, counts: Mapping[str, int], scope: Scope) -> ThreadSample:
        last, sample = self._last, self._by_the_stack(counts, scope)
        self._last = sample
        # NCCL returns at once, and the wait comes wherever a result is needed, even in our own
        # work. The recorder is not safe to read while this thread may be making a group.
        if sample != last or not nccl.in_use():
            return sample
        if unfinished := self._backlog.any_unfinished():
            place: WaitKind = "message" if sample.place == "message" else "collective"
            return sample._replace(place=place, exempt=False)
        may_wait = unfinished is None and sample.place == "elsewhere"
        return sample._replace(place="perhaps") if may_wait else sample

    def _by_the_stack(self, counts: Mapping[str, int], scope: Scope) -> ThreadSample:
        top = sys._current_frames().get(self._thread.ident or 0)  # noqa: SLF001
        frames = list(traceback.walk_stack(top)) if top else []
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
        names = [frame.f_code.co_name for frame, _ in frames]
        in_c10d = [name for name, module in zip(names, modules, strict=True) if module == _C10D]
        operation = in_c10d[-1] if in_c10d else ""
        place: WaitKind = "elsewhere"
        if scope == "collective":
            place, operation = "collective", "asyncrdzv"
        elif operation:
            place = "message" if _MESSAGES.search(operation) else "collective"
        elif top and (COLLECTIVE_MODULES.match(modules[0]) or "wait" in top.f_code.co_names):
            place = "perhaps"
        return ThreadSample(
            place,
            operation,
            counts,
            [
                (frame.f_code.co_filename, line, frame.f_code.co_name)
                for (frame, line), module in zip(frames, modules, strict=True)
                if not module.startswith(_OUR_PACKAGE)
            ],
            top and top.f_lasti,
            exempt=scope == "own work",
        )

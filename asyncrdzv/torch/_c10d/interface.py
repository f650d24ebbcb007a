"""gloo's network interface. Left alone, gloo takes loopback if the host's name is unknown."""

import os

from asyncrdzv._rendezvous import RoundHandle
from asyncrdzv._rendezvous.reach import Route
from asyncrdzv._runtime import bridge
from asyncrdzv._runtime.time import Deadline

_VARIABLE = "GLOO_SOCKET_IFNAME"


class _GlooInterface:
    """The process's `GLOO_SOCKET_IFNAME`. A value that we have not set is never changed."""

    def __init__(self) -> None:
        self._ours: str | None = None

    def choose(self, round: RoundHandle, barrier: str, deadline: Deadline) -> Route:
        """Meet the other ranks at `barrier`, and set the variable to what reaches them."""
        self.forget()
        users = os.environ.get(_VARIABLE, "").partition(",")[0].strip()
        route = bridge.block(round.connect(barrier, users or None, deadline))
        if route.interface and not users:
            os.environ[_VARIABLE] = self._ours = route.interface
        return route

    def forget(self) -> None:
        if self._ours and os.environ.get(_VARIABLE) == self._ours:
            del os.environ[_VARIABLE]
        self._ours = None


gloo_interface = _GlooInterface()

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

    @property
    def users(self) -> str | None:
        """The interface that the user has chosen, if any."""
        first = os.environ.get(_VARIABLE, "").partition(",")[0].strip()
        return first if first and first != self._ours else None

    def choose(self, round: RoundHandle, barrier: str, deadline: Deadline) -> Route:
        """Meet the other ranks at `barrier`, and set the variable to what reaches them."""
        self.use(route := bridge.block(round.connect(barrier, self.users, deadline)))
        return route

    def use(self, route: Route) -> None:
        self.forget()
        if route.interface and not self.users:
            os.environ[_VARIABLE] = self._ours = route.interface

    def forget(self) -> None:
        if self._ours and os.environ.get(_VARIABLE) == self._ours:
            del os.environ[_VARIABLE]
        self._ours = None


gloo_interface = _GlooInterface()

"""What a node knows of why it will go, and how an operator's request to go reaches it."""

from collections.abc import Callable

from asyncrdzv._protocol.history import LastWords
from asyncrdzv._runtime import log


class Farewell:
    """Shared by a node's registrations and its adapter. Any thread may use it."""

    def __init__(self) -> None:
        self._words: LastWords | None = None
        #: An operator has asked the node to go.
        self.drained = False
        #: What makes the program leave as on a preemption. An adapter sets it before `join`.
        self.on_drain: Callable[[], object] | None = None

    def say(self, reason: str, detail: str = "") -> None:
        """Give the history the reason for the node's next leave or rejoin. The first one stands."""
        self._words = self._words or LastWords.of(reason, detail)

    def take(self, *, leaving: bool) -> LastWords | None:
        """The words for a leave or a rejoin. A node that is to go may have to rejoin first."""
        if not leaving and self._words and self._words.reason in ("drained", "preempted"):
            return None
        words, self._words = self._words, None
        return words

    def drain(self, node: object) -> None:
        if self.on_drain:
            log.warning("%s leaves, because an operator drains it", node)
            self.drained = True
            self.say("drained")
            self.on_drain()

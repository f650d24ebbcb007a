"""`LocalMember`: the ways to make one etcd server fail."""

from asyncrdzv._local.process import EtcdProcess
from asyncrdzv._runtime import Facade


class LocalMember(Facade[EtcdProcess]):
    """One server of a `LocalEtcd`. Kill, pause or restart it to rehearse a failure."""

    def __repr__(self) -> str:
        return f"<LocalMember {self.url}>"

    @property
    def url(self) -> str:
        """The URL of this member alone."""
        return self._handle.url

    @property
    def pid(self) -> int:
        """The id of its latest process."""
        return self._handle.pid

    def kill(self) -> None:
        """End it with SIGKILL. It keeps its data and its port for `restart()`."""
        self._handle.kill()

    def pause(self) -> None:
        """Freeze it with SIGSTOP: its connections stay open, and nothing answers."""
        self._handle.pause()

    def resume(self) -> None:
        """Undo `pause()`."""
        self._handle.resume()

    def restart(self) -> None:
        """Start it again with the same data and port, after killing it if it still runs.

        Returns when it serves clients or, if too few members run for that, when its port is open.
        """
        self._handle.restart()

"""A network with etcd on it, and torch processes on its hosts."""

import contextlib
import os

from asyncrdzv._local import custom_etcd
from tests.hosts.namespace import enter
from tests.hosts.network import Network
from tests.torch.nodes import starter


class Site(Network):
    """`url` is etcd's, which only processes on the hosts can reach.

    Restart a member of `etcd` with `site.etcd_host.call(member.restart)`.
    """

    def __init__(self, etcd_options=None, **layout):
        super().__init__(**layout)
        self._etcd_options = etcd_options or {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(super().__exit__)
            super().__enter__()
            self.etcd = custom_etcd(host=self.etcd_host.address, **self._etcd_options)
            stack.callback(self.etcd.stop)
            self.url = self.etcd_host.call(self.etcd.start).url
            self._start = stack.enter_context(starter())
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def start(self, host, main, *args, **kwargs):
        """A `tests.torch.nodes.Node` that runs `main(pipe, *args, **kwargs)` on `host`."""
        return self._start(_on_host, host.pid, main, args, kwargs)


def _on_host(pipe, pid, main, args, kwargs):
    enter(pid)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # It names an interface of the real machine.
    return main(pipe, *args, **kwargs)

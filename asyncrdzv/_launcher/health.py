"""`--health-check`: the user's command, whose failure keeps this host out."""

import os
import subprocess
import tempfile

import anyio

from asyncrdzv._launcher.children import Children, how_it_ended
from asyncrdzv._launcher.options import Options

#: How much of the end of its output is kept.
_MOST_OUTPUT = 800


class HealthCheck:
    """Runs one at a time, since two would compete for the devices that they test."""

    def __init__(self, options: Options, children: Children) -> None:
        self._command = options.health_check
        self._timeout = options.health_check_timeout
        self._children = children
        self._lock = anyio.Lock()

    async def complaint(self) -> str | None:
        """What is wrong with this host, or `None` if it has passed or there is no check."""
        if self._command is None:
            return None
        async with self._lock:
            with tempfile.TemporaryFile() as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                child = self._children.start(
                    ["/bin/sh", "-c", self._command], os.environ, **streams
                )
                try:
                    with anyio.move_on_after(self._timeout):
                        await child.ended.wait()
                    status = child.poll()
                finally:
                    await child.kill()
                output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
                said = output.read().decode(errors="replace").strip()
        if status == 0:
            return None
        how = how_it_ended(status) if status else f"did not end within {self._timeout:g} s"
        return f"the health check {how}" + (f":\n{said}" if said else "")

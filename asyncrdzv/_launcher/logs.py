"""Where the workers' output and error files go, laid out as torchrun does."""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from string import Template
from typing import BinaryIO
from urllib.parse import quote

import anyio
from attrs import frozen

from asyncrdzv._launcher.options import Options, Streams
from asyncrdzv._runtime import log
from asyncrdzv.errors import ConfigError

_TEE_SECONDS = 0.05
_LONGEST_LINE = 1 << 16


@frozen
class WorkerLogs:
    """One worker's files. The streams are by file descriptor."""

    error_file: Path
    #: Those that are not here go to the launcher's own.
    streams: dict[int, Path]
    #: Those that are also shown, each line after `prefix`.
    teed: dict[int, Path]
    prefix: bytes
    #: A teed line with one of these texts is also added to that file.
    filtered: dict[int, tuple[Path, list[bytes]]]

    async def tee(self, ended: anyio.Event) -> None:
        """Show the lines as they come, up to the last one."""
        with contextlib.ExitStack() as stack:
            files = {n: stack.enter_context(path.open("rb")) for n, path in self.teed.items()}
            while files:
                last = ended.is_set()
                for number, file in files.items():
                    if os.fstat(file.fileno()).st_size > file.tell():  # A console can block.
                        await anyio.to_thread.run_sync(self._show, file, number, last)
                if last:
                    return
                with anyio.move_on_after(_TEE_SECONDS):
                    await ended.wait()

    def _show(self, file: BinaryIO, number: int, last: bool) -> None:
        console = sys.stdout if number == 1 else sys.stderr
        while line := file.readline(_LONGEST_LINE):
            if not (line.endswith(b"\n") or last or len(line) == _LONGEST_LINE):
                file.seek(-len(line), os.SEEK_CUR)
                return
            path, texts = self.filtered.get(number, (None, []))
            matches = any(text in line for text in texts)
            line = self.prefix + line.removesuffix(b"\n") + b"\n"
            if path and matches:
                with contextlib.suppress(OSError), path.open("ab") as copy:
                    copy.write(line)
            with contextlib.suppress(OSError, ValueError):  # It is broken, or closed.
                if hasattr(console, "buffer"):
                    console.buffer.write(line)
                else:  # A notebook's takes only text.
                    console.write(line.decode(errors="replace"))
                console.flush()


class Logs:
    """`<log dir>/<run id>_<random>/attempt_<n>/<local rank>/`. No attempt overwrites another."""

    def __init__(self, options: Options, run_id: str, scratch: Path) -> None:
        self._options = options
        self._root = scratch
        to_files = any(options.redirects.values()) or any(options.tee.values())
        if options.log_dir != Path(os.devnull) and (options.log_dir or to_files):
            parent = (options.log_dir or Path(tempfile.gettempdir())).absolute()
            try:
                parent.mkdir(parents=True, exist_ok=True)
                name = quote(run_id, safe="")[:100]
                self._root = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=parent))
            except OSError as error:
                raise ConfigError(
                    f"--log-dir {str(parent)!r} must be a folder to write in: {error.strerror}"
                ) from None
            if not options.log_dir:
                log.warning("the workers' output goes to %s", self._root)

    def of_worker(self, attempt: int, local_rank: int, rank: str) -> WorkerLogs:
        options = self._options
        folder = self._root / f"attempt_{attempt}" / str(local_rank)
        folder.mkdir(parents=True, exist_ok=True)
        redirected, tee = (
            each.get(local_rank, each.get(None, Streams.NONE))
            for each in (options.redirects, options.tee)
        )
        shown = not options.shown or local_rank in options.shown
        streams: dict[int, Path] = {}
        teed: dict[int, Path] = {}
        for stream, name in ((Streams.OUT, "stdout.log"), (Streams.ERR, "stderr.log")):
            if stream in redirected | tee:
                streams[int(stream)] = path = folder / name
                path.touch()
                teed |= {int(stream): path} if stream in tee and shown else {}
            elif not shown:
                streams[int(stream)] = Path(os.devnull)
        template = options.line_prefix or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        prefix = Template(template or "[${role_name}${local_rank}]:").safe_substitute(
            role_name=options.role, rank=rank, local_rank=local_rank, hostname=socket.gethostname()
        )
        filtered = {
            n: (folder.with_name(f"filtered_{path.name}"), [*map(os.fsencode, texts)])
            for n, path in teed.items()
            if (texts := options.filters.get(Streams(n)))
        }
        return WorkerLogs(folder / "error.json", streams, teed, os.fsencode(prefix), filtered)

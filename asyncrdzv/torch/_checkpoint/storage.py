"""The files under `checkpoint_dir`, on a disk or behind a driver of fsspec."""

import abc
import contextlib
import errno
import os
import re
import secrets
import shutil
import socket
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from attrs import frozen
from fsspec.core import url_to_fs

from asyncrdzv.torch._checkpoint.calls import Calls, OutageError, Tick
from asyncrdzv.torch._checkpoint.location import Location

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

FULL = errno.ENOSPC, errno.EDQUOT
_OUTAGES = {
    getattr(errno, name, errno.ETIMEDOUT)
    for name in (
        *("ECONNREFUSED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "ENETUNREACH", "ENOTCONN"),
        *("ESTALE", "EBUSY", "EREMOTEIO"),  # s3fs gives the last two for a server's own faults.
    )
}
#: Storage that moves so many bytes in a second counts as making progress.
_SLOWEST = 2**18
_LARGEST_PIECE = 2**25
#: S3 takes an object in up to 10,000 parts of at least 5 MiB.
_MOST_PARTS, _LEAST_PART_MIB = 9000, 5


class Storage(abc.ABC):
    """Names are relative to the root. No method hangs, and each raises only `OSError`."""

    #: Whether a folder can be renamed in one step. `prepare` finds that out.
    renames = False

    def __init__(self, location: Location, patience: float) -> None:
        self.location, self.calls = location, Calls(patience)
        self.patience = self.calls.patience
        #: The bytes that are moved between two signs of progress.
        self.piece = min(max(1, int(self.patience)) * _SLOWEST, _LARGEST_PIECE)
        self._is_prepared = False

    def prepare(self, *, again: bool = False) -> None:
        """Connect, and try all that checkpoints need, unless that has been done."""
        if again or not self._is_prepared:
            self._prepare(f".probe-{secrets.token_hex(8)}")
            self._is_prepared = True

    def list(self, folder: str = "") -> dict[str, int]:
        """The sizes of a folder's entries by their names. A missing folder has none."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._run(lambda _: self._list(folder))
        return {}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._run(lambda _: self._read(name, start, end))

    def write(self, name: str, data: Iterable[Bytes] = (), size: int = 0) -> None:
        """Write a new file of about `size` bytes to lasting storage, or leave none."""
        source = [iter(data)]

        def pieces(tick: Tick) -> Iterator[memoryview]:
            tick()
            while (block := next(source[0], None)) is not None:
                for start in range(0, len(block), self.piece):
                    yield memoryview(block)[start : start + self.piece]
                    tick()

        try:
            self._run(lambda tick: self._write(name, pieces(tick), size, tick))
        finally:
            source.clear()  # A thread that is stuck must not keep the state's memory.

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run(lambda _: self._remove(name))

    @abc.abstractmethod
    def exists(self, name: str) -> bool:
        """NFS remembers a failed lookup for up to a minute, so ask only for what should exist."""

    @abc.abstractmethod
    def make_folder(self, name: str) -> bool:
        """False if it is known to have been there."""

    @abc.abstractmethod
    def remove_folder(self, name: str) -> None:
        """Remove an empty folder, if that can be done."""

    def is_link(self, name: str) -> bool:
        return False

    def may_pass(self, error: OSError) -> bool:
        """Whether a failed read is the storage's fault, and not the file's."""
        return isinstance(error, OutageError)

    @abc.abstractmethod
    def _prepare(self, probe: str) -> None: ...

    @abc.abstractmethod
    def _list(self, folder: str) -> dict[str, int]: ...

    @abc.abstractmethod
    def _read(self, name: str, start: int, end: int | None) -> bytes: ...

    @abc.abstractmethod
    def _write(self, name: str, pieces: Iterator[memoryview], size: int, tick: Tick) -> None: ...

    @abc.abstractmethod
    def _remove(self, name: str) -> None: ...

    def _run(self, work: Callable[[Tick], T]) -> T:
        return self.calls.run(work, self._explain)

    def _explain(self, error: Exception) -> OSError:
        """A new error with no secrets, and none of the frames of the call."""
        text = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        text = self.location.without_secrets(text)
        if isinstance(error, FileNotFoundError):
            return OSError(errno.ENOENT, text)
        cause: BaseException | None = error
        while cause:
            is_network = isinstance(cause, TimeoutError | ConnectionError | socket.gaierror)
            if is_network or getattr(cause, "errno", None) in _OUTAGES:
                return OutageError(errno.ETIMEDOUT, text)
            cause = cause.__cause__ or cause.__context__
        return OSError(getattr(error, "errno", None) or errno.EIO, text)


class Disk(Storage):
    """A local path, which may be a mount of NFS or of a bucket."""

    renames = True

    def exists(self, name: str) -> bool:
        # `os.path.exists` would take a mount that fails for one that lacks the file.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._run(lambda _: os.stat(self._path(name)))
            return True
        return False

    def make_folder(self, name: str) -> bool:
        with contextlib.suppress(FileExistsError):
            self._run(lambda _: self._make_folder(name))
            return True
        return False

    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._run(lambda _: os.rmdir(self._path(name)))

    def rename(self, old: str, new: str) -> None:
        self._run(lambda _: os.rename(self._path(old), self._path(new)))

    def is_link(self, name: str) -> bool:
        return self._run(lambda _: os.path.islink(self._path(name)))

    def flush(self, folder: str) -> None:
        def flush(_: Tick) -> None:
            descriptor = os.open(self._path(folder), os.O_RDONLY)
            try:
                with contextlib.suppress(OSError):  # Not every file system can flush a folder.
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)

        self._run(flush)

    def _prepare(self, probe: str) -> None:
        def try_all(tick: Tick) -> None:
            """In one call, which clears up after itself even if it has been given up."""
            self._make_folder(name := probe)
            try:  # Some mounted buckets rename only an empty folder.
                self._write(f"{name}/file", iter(()), 0, tick)
                try:
                    os.rename(self._path(name), self._path(f"{probe}-renamed"))
                    name = f"{probe}-renamed"
                except OSError as error:
                    if isinstance(self._explain(error), OutageError) or error.errno in FULL:
                        raise
                    self.renames = False
                self._remove(f"{name}/file")
            finally:
                shutil.rmtree(self._path(name), ignore_errors=True)

        self._run(try_all)

    def _make_folder(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.makedirs(self.location.text)
        os.mkdir(self._path(name))

    def _list(self, folder: str) -> dict[str, int]:
        sizes = dict.fromkeys(os.listdir(self._path(folder)), 0)
        for name in sizes if folder else ():
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = os.lstat(self._path(f"{folder}/{name}")).st_size
        return sizes

    def _read(self, name: str, start: int, end: int | None) -> bytes:
        with open(self._path(name), "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def _write(self, name: str, pieces: Iterator[memoryview], size: int, tick: Tick) -> None:
        file, unflushed = open(self._path(name), "xb"), 0  # noqa: SIM115
        try:
            with file:
                for piece in pieces:
                    # One flush at the end could take minutes, with no sign of progress. But a
                    # mounted bucket may end its upload at the first.
                    unflushed += file.write(piece)
                    if unflushed >= self.piece and self.renames:
                        tick()
                        os.fsync(file.fileno())
                        unflushed = 0
                file.flush()
                os.fsync(file.fileno())
            tick()
        except Exception:
            with contextlib.suppress(OSError):
                self._remove(name)
            raise

    def _remove(self, name: str) -> None:
        os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return os.path.join(self.location.text, name) if name else self.location.text


class Remote(Storage):
    """A URL of fsspec. Its driver finds the credentials, as it does for any program."""

    _driver: Any = None
    _root = ""
    #: In a bucket a folder is only a prefix, and a driver that is asked for one may make a bucket.
    _has_folders = False
    #: The folders of probes that have failed, which the next one removes.
    _probes: frozenset[str] = frozenset()

    def exists(self, name: str) -> bool:
        return self._run(lambda _: bool(self._files.exists(self._path(name))))

    def make_folder(self, name: str) -> bool:
        def make(_: Tick) -> None:
            with contextlib.suppress(FileExistsError):
                if not self._files.exists(self._path(name)):
                    self._files.mkdir(self._path(name), create_parents=True)

        if self._has_folders:
            self._run(make)
        return True

    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(OSError):
            if not self.list(name):
                self._run(lambda _: self._files.rmdir(self._path(name)))

    def may_pass(self, error: OSError) -> bool:
        return error.errno not in (errno.ENOENT, errno.EINVAL)  # A range past the end is invalid.

    @property
    def _files(self) -> Any:
        """The driver, without what it remembers of folders that other nodes write to."""
        if self._driver is None:
            driver, root = url_to_fs(self.location.text, skip_instance_cache=True)
            if any(f":{each}@" in root or f"?{each}" in root for each in self.location.secrets):
                raise OSError(errno.EACCES, "its driver takes no password and no query in a URL")
            # A bucket would take two slashes, as in f"{base}/run", for a folder with no name.
            self._root, self._driver = re.sub("(?<=[^:/])/+", "/", root).rstrip("/"), driver
        self._driver.invalidate_cache()
        return self._driver

    def _prepare(self, probe: str) -> None:
        def has_top(_: Tick) -> bool:
            files, top = self._files, self._root.lstrip("/").partition("/")[0]
            return bool(files.exists("/" * self._root.startswith("/") + top))

        try:
            self.make_folder(probe)
            self.write(f"{probe}/file", [b"probe"])
        except OSError as error:
            has_tried, self._has_folders = self._has_folders, False
            self._probes |= {probe} if has_tried else set()
            if isinstance(error, OutageError) or has_tried or not self._run(has_top):
                raise
            self._has_folders = True
            return self._prepare(probe)
        try:
            if "file" not in self.list(probe) or self.read(f"{probe}/file") != b"probe":
                raise OSError(errno.EIO, "it does not show a file that was written to it")
        finally:
            self.remove(f"{probe}/file")
            for each in self._probes | {probe}:
                self.remove_folder(each)
            self._probes = frozenset()
        return None

    def _list(self, folder: str) -> dict[str, int]:
        files, path = self._files, self._path(folder)
        sizes = {each["name"].rstrip("/"): each["size"] for each in files.ls(path, detail=True)}
        return {name.rpartition("/")[2]: size or 0 for name, size in sizes.items() if name != path}

    def _read(self, name: str, start: int, end: int | None) -> bytes:
        span = {} if end is None else {"start": start, "end": end}
        return bytes(self._files.cat_file(self._path(name), **span))

    def _write(self, name: str, pieces: Iterator[memoryview], size: int, tick: Tick) -> None:
        part = max(_LEAST_PART_MIB, self.piece >> 20, (size // _MOST_PARTS >> 20) + 1) << 20
        file = self._files.open(self._path(name), "wb", block_size=part)
        try:
            for piece in pieces:
                file.write(bytes(piece))
            file.close()
            tick()
        except Exception:
            for undo in lambda: file.discard(), file.close, lambda: self._remove(name):
                with contextlib.suppress(Exception):
                    undo()
            raise

    def _remove(self, name: str) -> None:
        self._files.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root


def open_storage(given: object, patience: float) -> Storage:
    """Check the spelling of a path or a URL. Nothing is touched yet."""
    location = Location.parse(given)
    return (Remote if location.is_url else Disk)(location, patience)


@frozen
class Directory:
    """One folder of a storage. A long read calls `pulse` after each piece."""

    storage: Storage
    name: str = ""
    pulse: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return f"{self.storage.location}/{self.name}"

    def path(self, file: str) -> str:
        """A name from a checkpoint's own records cannot lead out of its folder."""
        return f"{self.name}/{os.path.basename(file)}".lstrip("/")

    def read(self, file: str) -> bytes:
        """All of a small file."""
        self.pulse()
        return self.storage.read(self.path(file))

    def pieces(self, file: str, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, self.storage.piece):
            self.pulse()
            yield self.storage.read(self.path(file), at, min(end, at + self.storage.piece))

    def write(self, file: str, data: Iterable[Bytes], size: int = 0) -> dict[str, int]:
        """Return the file's entry for the manifest."""
        entry = {"bytes": 0, "crc32": 0}

        def counted() -> Iterator[Bytes]:
            for block in data:
                entry["bytes"] += len(block)
                entry["crc32"] = zlib.crc32(block, entry["crc32"])
                yield block

        self.storage.write(self.path(file), counted(), size)
        return entry

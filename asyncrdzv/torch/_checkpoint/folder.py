"""A folder of checkpoints, which any number of nodes may write to and be killed in."""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrdzv._runtime import log
from asyncrdzv._training.inventory import Checkpoint
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._snapshot.shards import ShardSet
from asyncrdzv.torch._snapshot.store import Pin
from asyncrdzv.torch._state.sharded import Targets
from asyncrdzv.torch._tensors.packing import Packed

_WHOLE = re.compile(r"commit-(\d{10,})(?:\.(\d+))?")
#: A writer whose files have not grown for this long is taken for dead.
_STALLED_SECONDS = 3.0
_LOOK_SECONDS = 0.05


class CheckpointFolder:
    """One job's use of `checkpoint_dir`.

    A checkpoint gets its name in one rename, once all of it is on the disk, and loses it in one
    rename before it is deleted. Nothing is overwritten, and a writer deletes only what is older
    than its own checkpoint. So no writer, however late, can spoil a newer one.
    """

    def __init__(self, path: str | os.PathLike[str], run_id: str) -> None:
        text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
        if not isinstance(text, str) or not text or "://" in text:
            raise ConfigError(
                f"checkpoint_dir must be the path of a folder that all nodes share, not "
                f"{'a URL' if text else repr(path)}"
            )
        self.path = Path(text).expanduser().absolute()
        #: The names of the checkpoints that some rank has failed to read.
        self.damaged: set[str] = set()
        self._run_id = run_id
        self._scratch = f".partial-{hashlib.sha256(run_id.encode()).hexdigest()[:8]}-"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / self._new_probe()).rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise ConfigError(
                    f"checkpoint_dir {self.path} cannot be written: {error.strerror}; choose a "
                    "folder that all nodes share and may write to"
                ) from None
            log.warning("checkpoint_dir %s is on a full disk", self.path)

    @contextlib.contextmanager
    def probe(self) -> Iterator[str | None]:
        """A new name in the folder, which other ranks can look for. `None` if none can be made."""
        name = None
        with contextlib.suppress(OSError):
            name = self._new_probe()
        try:
            yield name
        finally:
            if name:
                with contextlib.suppress(OSError):
                    (self.path / name).rmdir()

    def has(self, probe: str) -> bool:
        return os.path.isdir(self.path / probe)

    def checkpoints(self) -> list[Checkpoint]:
        """All that have a checkpoint's name, damaged or not, from old to new."""
        try:
            matches = map(_WHOLE.fullmatch, os.listdir(self.path))
        except FileNotFoundError:
            return []
        return sorted(Checkpoint(int(m[1]), int(m[2] or 0), m[0]) for m in matches if m)

    def sound(self) -> list[Checkpoint]:
        return [entry for entry in self.checkpoints() if entry.name not in self.damaged]

    def read(self, name: str) -> tuple[Packed, list[Any]] | None:
        """A checkpoint and its random numbers. `None` if it is damaged, or has been replaced."""
        try:
            loaded = checkpoint_format.read(self.path / name)
        except (ConfigError, MemoryError):
            raise
        except Exception as error:
            if os.path.lexists(self.path / name):
                log.warning("skipping the damaged checkpoint %s: %r", self.path / name, error)
                self.damaged.add(name)
            return None
        log.info("loading the checkpoint %s", self.path / name)
        return loaded

    def read_shards(self, name: str, targets: Targets) -> None:
        checkpoint_format.read_tensors(self.path / Path(name).name, targets)

    def save(self, pin: Pin) -> None:
        """Write a checkpoint, unless the folder has or gets one that is at least as new.

        Of a sharded one, each rank writes its share, and the last to be done writes the rest.
        """
        commits, token = pin.commit
        shares = self._add_share(commits, pin.shards) if pin.shards else []
        if pin.shards and not shares:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        if (partial := self._claim(commits)) is None:
            return
        try:
            facts = {"run_id": self._run_id, "commits": commits, "fencing_token": token}
            checkpoint_format.write(partial, pin.packed, pin.streams, facts, shares)
            if pin.guard.changed():
                raise ValueError("the weights changed while they were being written")
            _flush(partial)
            if self._covers(commits):
                return
            stem = f"commit-{commits:010}"
            names = (f"{stem}.{repeat}" if repeat else stem for repeat in itertools.count())
            name = next(name for name in names if not os.path.lexists(self.path / name))
            partial.rename(self.path / name)
        except Exception:
            if self._covers(commits):  # Its writer has cleared this one away.
                return
            raise
        finally:
            _remove(partial)
        _flush(self.path)
        log.info("wrote the checkpoint %s", self.path / name)
        with contextlib.suppress(OSError):
            self._prune(commits)

    def _add_share(self, commits: int, shards: ShardSet) -> list[Path]:
        """Write this rank's shards. If that makes them complete, gives all ranks' shares."""
        if self._covers(commits):
            return []
        stem = f"{self._scratch}{commits}-cut{shards.commit.token}_"
        (own := self.path / f"{stem}{secrets.token_hex(4)}").mkdir(parents=True)
        try:
            checkpoint_format.write_share(own, shards.held)
        except Exception:
            _remove(own)
            if self._covers(commits):
                return []
            raise
        missing = set(shards.parts)
        shares: list[Path] = []
        for share in (self.path / name for name in os.listdir(self.path) if name.startswith(stem)):
            if missing & (parts := checkpoint_format.parts_in(share)):
                missing, shares = missing - parts, [*shares, share]
        if self._covers(commits):
            _remove(own)
        return [] if missing else shares

    def _claim(self, commits: int) -> Path | None:
        """An empty folder to write in. Of nodes that leave together, only one gets it."""
        for attempt in itertools.count():
            if self._covers(commits):
                break
            partial = self.path / f"{self._scratch}{commits}-{attempt}"
            try:
                partial.mkdir()
            except FileExistsError:
                _wait_for_writer(partial)
            else:
                return partial
        return None

    def _prune(self, commits: int) -> None:
        """Keep this checkpoint, the one before it, and the last whose weights are finite."""
        manifests = {each: _manifest(self.path / each.name) for each in self.sound()}
        finite = [each for each, facts in manifests.items() if facts and facts.get("finite", True)]
        for entry in [entry for entry in manifests if entry.commits < commits][:-1]:
            folder, manifest = self.path / entry.name, manifests[entry]
            own = manifest.get("run_id") == self._run_id and not folder.is_symlink()
            own &= entry not in finite[-1:]
            if own and {*os.listdir(folder)} <= {*manifest["files"], checkpoint_format.MANIFEST}:
                folder.rename(self.path / f"{self._scratch}{entry.commits}-{secrets.token_hex(4)}")
        for name in os.listdir(self.path):
            left = re.fullmatch(rf"{re.escape(self._scratch)}(\d+)-\w+", name)
            if left and int(left[1]) <= commits:
                _remove(self.path / name)

    def _covers(self, commits: int) -> bool:
        newer = (entry for entry in self.sound() if entry.commits >= commits)
        return any(_manifest(self.path / entry.name) for entry in newer)

    def _new_probe(self) -> str:
        name = f".probe-{secrets.token_hex(8)}"
        (self.path / name).mkdir()
        return name


def _manifest(folder: Path) -> dict[str, Any]:
    """Empty if it cannot be read."""
    try:
        manifest = checkpoint_format.read_manifest(folder)
        return manifest if isinstance(manifest["files"], dict) else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _wait_for_writer(partial: Path) -> None:
    size, grew = -1, time.monotonic()
    while partial.exists() and time.monotonic() - grew < _STALLED_SECONDS:
        with contextlib.suppress(OSError):
            if (now := sum(path.stat().st_size for path in partial.iterdir())) != size:
                size, grew = now, time.monotonic()
        time.sleep(_LOOK_SECONDS)


def _remove(partial: Path) -> None:
    with contextlib.suppress(OSError):
        for path in partial.iterdir():
            if checkpoint_format.is_own_file(path.name):
                path.unlink(missing_ok=True)
        partial.rmdir()


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system can flush a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""A folder of checkpoints, which any number of nodes may write to and be killed in."""

import contextlib
import hashlib
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any, TypeVar

from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.inventory import Checkpoint
from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._c10d.failures import classify
from asyncrdzv.torch._checkpoint import format as checkpoint_format
from asyncrdzv.torch._checkpoint.calls import OutageError, in_background
from asyncrdzv.torch._checkpoint.chunks import size_of
from asyncrdzv.torch._checkpoint.drafts import Drafts, DraftsInPlace, RenamedDrafts
from asyncrdzv.torch._checkpoint.storage import FULL, Directory, open_storage
from asyncrdzv.torch._snapshot.shards import ShardSet
from asyncrdzv.torch._snapshot.store import Pin
from asyncrdzv.torch._state.sharded import Targets
from asyncrdzv.torch._tensors.packing import Packed

T = TypeVar("T")

#: How long a listing that has come too late for one caller still serves the next.
_FRESH_SECONDS = 2.0


class CheckpointFolder:
    """One job's use of `checkpoint_dir`. A call that makes no progress for `patience` raises.

    Nothing is overwritten, and a writer deletes only what is older than its own checkpoint. So no
    writer, however late, can spoil a newer one.
    """

    def __init__(self, path: object, run_id: str, patience: float = math.inf) -> None:
        self._storage, self._run_id = open_storage(path, patience), run_id
        self._owner = _short(run_id)
        #: Fit for a log.
        self.path, self.patience = str(self._storage.location), self._storage.patience
        #: The names of the checkpoints that some rank has failed to read.
        self.damaged: set[str] = set()
        #: The last checkpoint that this node has seen: its commit, and its time if it has one.
        self.newest: tuple[int, float | None] | None = None
        #: Tells this run's shares from those of an earlier one that had the same fencing tokens.
        self.run = 0
        self._listing: futures.Future[tuple[list[Checkpoint], Deadline]] | None = None

    def check(self, bear_outage_after: float | None = None) -> None:
        """Refuse storage that cannot serve. A job that trains already can do without it."""
        try:
            in_background(self._storage.prepare).result(bear_outage_after)
        except OSError as error:
            if error.errno in FULL:
                log.warning("checkpoint_dir %s is on a full disk", self.path)
            elif bear_outage_after and isinstance(error, OutageError | TimeoutError):
                log.warning("checkpoint_dir %s does not answer; joining all the same", self.path)
            else:
                remedy = (
                    "check the URL, its driver, the bucket, and that this node may write, list, "
                    "read and delete there"
                    if self._storage.location.is_url
                    else "choose a folder that all nodes share and may write to"
                )
                raise ConfigError(
                    f"checkpoint_dir {self.path} cannot be written: {error.strerror}; {remedy}"
                ) from None

    @contextlib.contextmanager
    def probe(self, seconds: float) -> Iterator[str | None]:
        """A new name in the folder, for other ranks to look for. `None` if none is made in time."""
        name, made, done = f".probe-{secrets.token_hex(8)}", threading.Event(), threading.Event()

        def hold() -> None:
            self._storage.write(name)
            made.set()
            done.wait()
            self._storage.remove(name)

        holding, deadline = in_background(hold), Deadline(seconds)
        try:
            while not (made.wait(0.01) or holding.done() or deadline.passed):
                pass
            yield name if made.is_set() else None
        finally:
            done.set()
            futures.wait([holding], seconds if made.is_set() else 0)

    def lacks(self, probe: str, seconds: float) -> bool:
        """False if that cannot be found out in time."""
        with contextlib.suppress(OSError):
            return not in_background(lambda: self._storage.exists(probe)).result(seconds)
        return False

    def look(self, seconds: float) -> list[Checkpoint]:
        """`checkpoints`, or an `OSError` after `seconds`. The next call then waits on for it."""

        def listed() -> tuple[list[Checkpoint], Deadline]:
            found = self.checkpoints()
            with contextlib.suppress(ConfigError):
                self._note_newest(found)
            return found, Deadline(_FRESH_SECONDS)

        while True:
            listing = self._listing = self._listing or in_background(listed)
            if not futures.wait([listing], seconds).done:
                raise OutageError(0, "the storage has not answered yet")
            self._listing = None
            found, stale = listing.result()
            if not stale.passed:
                return found

    def checkpoints(self, since: int = 0) -> list[Checkpoint]:
        """All published ones from a commit on, damaged or not, from old to new."""
        return self._drafts().checkpoints(since)

    def holding(self, commits: int) -> str:
        """The path of the oldest sound checkpoint that includes this commit, or nothing."""
        names = [each.name for each in self._sound(self.checkpoints(commits))]
        return f"{self.path}/{names[0]}" if names else ""

    def has_draft(self, commits: int) -> bool:
        """Whether a node of this job has begun to save this commit, and none has finished."""
        return any(number == commits for number, _ in self._drafts().unfinished())

    def read(
        self, name: str, pulse: Callable[[], None] = lambda: None
    ) -> tuple[Packed, list[Any]] | None:
        """All of a checkpoint but its shards, and its random numbers. `None` if it is damaged.

        It calls `pulse` as it goes, and raises an `OSError` only if the storage is at fault.
        """
        log.info("loading the checkpoint %s/%s", self.path, name)
        return self._unless_damaged(name, pulse, checkpoint_format.read)

    def read_shards(self, name: str, targets: Targets, pulse: Callable[[], None]) -> None:
        """Like `read`. If the shards are damaged, the checkpoint joins `damaged`."""
        self._unless_damaged(name, pulse, lambda at: checkpoint_format.read_tensors(at, targets))

    def save(self, pin: Pin) -> None:
        """Write a checkpoint, unless the folder has or gets one that is at least as new.

        Of a sharded one, each rank writes its share, and the last to be done writes the rest.
        """
        commits, drafts = pin.commit.number, self._drafts()
        if self._covers(commits):
            return
        # Slower ranks may still be writing the newest of these, so that goes only for want of room.
        earlier = {number for number, _ in drafts.unfinished() if number < commits}
        if earlier:
            self._sweep(max(earlier) - 1)
        try:
            self._write(pin, drafts)
        except OSError as error:
            if not (earlier and error.errno in FULL):
                raise
            self._sweep(commits - 1)
            self._write(pin, drafts)

    def settle(self, commits: int) -> bool:
        """Once no rank writes a commit any more: whether it is saved. If not, its shares go."""
        if not (is_saved := self._covers(commits)):
            self._sweep(commits)
        return is_saved

    def _drafts(self) -> Drafts:
        try:
            self._storage.prepare()
        except OSError as error:  # What cannot be written to may still be read, or cleared.
            if isinstance(error, OutageError):
                raise
        kind = RenamedDrafts if self._storage.renames else DraftsInPlace
        return kind(self._storage, self._owner)

    def _write(self, pin: Pin, drafts: Drafts) -> None:
        commits, size = pin.commit.number, size_of(pin.packed.blocks)
        shares = draft = None
        stems: list[str] = []

        def covered() -> bool:
            return self._covers(commits)

        try:
            if pin.shards and (shares := drafts.for_shares(commits, size, covered)):
                stems = self._add_shares(Directory(self._storage, shares), pin.shards, pin.check)
            if stems or not pin.shards:
                draft = drafts.claim(commits, size, covered, shares)
            if draft:
                files = [
                    checkpoint_format.read_share(Directory(self._storage, shares or ""), stem)
                    for stem in stems
                ]
                files = [
                    each._replace(name=drafts.take(shares or "", each.name, draft, number))
                    for number, each in enumerate(files, 1)
                ]
                self._finish(pin, drafts, draft, files)
        except Exception as error:
            if isinstance(error, OutageError):
                raise
            # A newer checkpoint's writer may have cleared this one away.
            if not covered():
                if draft:
                    with contextlib.suppress(OSError):
                        drafts.remove(draft)
                raise
        if (draft or shares) and covered():
            with contextlib.suppress(OSError):
                self._sweep(commits)
                self._drop_spare_files(commits)
                if draft:
                    self._prune(commits)

    def _add_shares(
        self, folder: Directory, shards: ShardSet, check: Callable[[], None]
    ) -> list[str]:
        """Write the parts that nobody has yet. If all are there then, give a share of each."""
        tag = self._owner + _short([self.run, *shards.commit, len(shards.parts)])

        def written() -> dict[int, str]:
            stems = checkpoint_format.whole_shares(self._storage.list(folder.name))
            return {int(stem.split("_")[2]) - 1: stem for stem in stems if f"_{tag}_" in stem}

        for number, part in shards.held.items():
            if number not in written():
                stem = f"__{number + 1}_{tag}_{secrets.token_hex(4)}"
                checkpoint_format.write_share(folder, stem, part, check)
        # NFS shows other hosts' files at the latest once this one has added a file beside them.
        stems = written()
        return [stems[part] for part in shards.parts] if stems.keys() >= {*shards.parts} else []

    def _finish(
        self, pin: Pin, drafts: Drafts, draft: str, shares: list[checkpoint_format.DataFile]
    ) -> None:
        commits, token = pin.commit

        def check(files: Collection[str]) -> None:
            pin.check()
            if self._covers(commits) or not self._storage.list(draft).keys() >= {*files}:
                raise ValueError("a later checkpoint has taken its place")

        facts = {"run_id": self._run_id, "commits": commits, "fencing_token": token}
        checkpoint_format.write(
            Directory(self._storage, draft),
            *(pin.packed, pin.streams, facts | {"time": time.time()}, shares, check),
        )
        log.info("wrote the checkpoint %s/%s", self.path, drafts.publish(draft, commits))

    def _sweep(self, commits: int) -> None:
        """Remove this job's drafts up to a commit."""
        drafts = self._drafts()
        for number, name in drafts.unfinished():
            if number <= commits:
                with contextlib.suppress(FileNotFoundError):  # Another rank has been quicker.
                    drafts.remove(name)

    def _drop_spare_files(self, commits: int) -> None:
        """Shares that were written in place leave their notes, and may be there twice."""
        for entry in self.checkpoints(commits):
            if entry.commits == commits and (manifest := self._manifest(entry)):
                for file in self._storage.list(entry.name).keys() - manifest["files"].keys():
                    if file.startswith("__") and self._owner in file:
                        self._storage.remove(f"{entry.name}/{file}")

    def _prune(self, commits: int) -> None:
        """Keep this checkpoint, the one before it, and the last whose weights are finite."""
        manifests = {each: self._manifest(each) for each in self._sound(self.checkpoints())}
        finite = [each for each, facts in manifests.items() if facts and facts.get("finite", True)]
        for entry in [entry for entry in manifests if entry.commits < commits][:-1]:
            own = manifests[entry].get("run_id") == self._run_id and entry not in finite[-1:]
            own = own and not self._storage.is_link(entry.name)
            if own and all(map(checkpoint_format.is_own_file, self._storage.list(entry.name))):
                self._drafts().remove(entry.name)

    def _covers(self, commits: int) -> bool:
        return self._note_newest(self.checkpoints(commits))

    def _note_newest(self, listed: list[Checkpoint]) -> bool:
        """False if none of these is sound."""
        for entry in reversed(self._sound(listed)):
            if manifest := self._manifest(entry):
                when = manifest.get("time")
                self.newest = entry.commits, when if isinstance(when, float) else None
                return True
        return False

    def _sound(self, listed: list[Checkpoint]) -> list[Checkpoint]:
        return [entry for entry in listed if entry.name not in self.damaged]

    def _manifest(self, entry: Checkpoint) -> dict[str, Any]:
        """Empty if it is damaged."""
        try:
            manifest = checkpoint_format.read_manifest(Directory(self._storage, entry.name))
            return manifest if isinstance(manifest["files"], dict) else {}
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            if isinstance(error, OSError) and self._storage.may_pass(error):
                raise
            return {}

    def _unless_damaged(
        self, name: str, pulse: Callable[[], None], read: Callable[[Directory], T]
    ) -> T | None:
        try:
            return read(Directory(self._storage, name.rpartition("/")[2], pulse))
        except (ConfigError, MemoryError):
            raise
        except Exception as error:
            if classify(error) or (isinstance(error, OSError) and self._storage.may_pass(error)):
                raise
            log.warning("skipping the damaged checkpoint %s/%s: %r", self.path, name, error)
            self.damaged.add(name)
            return None


def _short(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:8]

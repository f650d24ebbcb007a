"""How a checkpoint is absent until it is whole: by a rename, or by writing its manifest last.

A draft is a folder that is being written, or that a writer has left unfinished. Any number of
nodes may write the same commit at once, and any of them may be killed or wake up late. None ever
overwrites a file.
"""

import abc
import contextlib
import itertools
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator

from asyncrdzv._runtime.time import Deadline
from asyncrdzv._training.inventory import Checkpoint
from asyncrdzv.torch._checkpoint.calls import OutageError
from asyncrdzv.torch._checkpoint.format import MANIFEST, is_own_file
from asyncrdzv.torch._checkpoint.storage import Disk, Storage

_NAME = re.compile(r"commit-(\d{10,})(?:\.(\d+))?")
#: Another writer whose files have not grown for this long is taken for dead.
_STALLED_SECONDS = 3.0
#: An upload shows no progress to others, so it is also given the time that it needs at this rate.
_UPLOAD_RATE = 20e6
_CLAIM = ".writer-"

#: Says whether a checkpoint has come that makes this one needless.
Covered = Callable[[], bool]


class Drafts(abc.ABC):
    """`owner` stands for the job. Only drafts that bear it are ever removed."""

    def __init__(self, storage: Storage, owner: str) -> None:
        self._storage, self._owner = storage, owner

    @abc.abstractmethod
    def checkpoints(self, since: int = 0) -> list[Checkpoint]:
        """All published ones from a commit on, damaged or not, from old to new."""

    @abc.abstractmethod
    def unfinished(self) -> list[tuple[int, str]]:
        """This job's drafts, each with its commit."""

    @abc.abstractmethod
    def for_shares(self, commits: int, size: int, covered: Covered) -> str | None:
        """The draft in which all ranks put their shares. `None` if it is `covered`."""

    @abc.abstractmethod
    def claim(self, commits: int, size: int, covered: Covered, shares: str | None) -> str | None:
        """A draft for this writer alone to finish. Of nodes that leave together, one gets it."""

    @abc.abstractmethod
    def take(self, shares: str, file: str, draft: str, number: int) -> str:
        """Make a share's file part of a claimed draft, and return its name there."""

    @abc.abstractmethod
    def publish(self, draft: str, commits: int) -> str:
        """Return the checkpoint's name. The draft has its manifest."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a draft or a checkpoint, which is absent from the first step on."""

    def _named(self, since: int = 0) -> list[Checkpoint]:
        matches = map(_NAME.fullmatch, self._storage.list())
        found = (Checkpoint(int(m[1]), int(m[2] or 0), m[0]) for m in matches if m)
        return sorted(each for each in found if each.commits >= since)

    def _empty(self, name: str, files: Collection[str]) -> None:
        for file in filter(is_own_file, files):
            self._storage.remove(f"{name}/{file}")


class RenamedDrafts(Drafts):
    """A checkpoint gets its name in one rename, once all of it is on the disk, and loses it so."""

    _storage: Disk

    def checkpoints(self, since: int = 0) -> list[Checkpoint]:
        return self._named(since)

    def unfinished(self) -> list[tuple[int, str]]:
        pattern = re.compile(rf"\.partial-{self._owner}-(\d+)-\w+")
        return [(int(m[1]), m[0]) for m in map(pattern.fullmatch, self._storage.list()) if m]

    def for_shares(self, commits: int, size: int, covered: Covered) -> str | None:
        self._storage.make_folder(name := self._name(commits, "shares"))
        return name

    def claim(self, commits: int, size: int, covered: Covered, shares: str | None) -> str | None:
        for attempt in itertools.count():
            if covered():
                break
            if self._storage.make_folder(name := self._name(commits, attempt)):
                return name
            self._wait_for_writer(name)
        return None

    def take(self, shares: str, file: str, draft: str, number: int) -> str:
        self._storage.rename(f"{shares}/{file}", f"{draft}/__{number}_0.distcp")
        return f"__{number}_0.distcp"

    def publish(self, draft: str, commits: int) -> str:
        self._storage.flush(draft)
        taken = self._storage.list()
        name = next(name for name in _names(commits) if name not in taken)
        self._storage.rename(draft, name)
        self._storage.flush("")
        return name

    def remove(self, name: str) -> None:
        try:  # After this, no writer can publish a draft that has begun to lose its files.
            self._storage.rename(name, doomed := self._name(0, secrets.token_hex(4)))
        except OSError as error:
            if isinstance(error, OutageError | FileNotFoundError) or _NAME.fullmatch(name):
                raise
            doomed = name  # A full disk may have no room for the new name.
        self._empty(doomed, self._storage.list(doomed))
        self._storage.remove_folder(doomed)

    def _name(self, commits: int, suffix: object) -> str:
        return f".partial-{self._owner}-{commits}-{suffix}"

    def _wait_for_writer(self, name: str) -> None:
        seen, stalled = None, Deadline()
        while name in self._storage.list() and not stalled.passed:
            if (files := self._storage.list(name)) != seen:
                seen, stalled = files, Deadline(_STALLED_SECONDS)
            time.sleep(0.05)


class DraftsInPlace(Drafts):
    """A folder has its name from the start, and is a checkpoint while it has a manifest.

    Not every store has a conditional write. So a writer claims a folder by putting a file of its
    own there, and has it if a listing then shows no other. That file stays for as long as the
    folder. A folder whose writer has died is passed over, for the next name.
    """

    def checkpoints(self, since: int = 0) -> list[Checkpoint]:
        return [each for each in self._named(since) if MANIFEST in self._storage.list(each.name)]

    def unfinished(self) -> list[tuple[int, str]]:
        listed = ((each, self._storage.list(each.name)) for each in self._named())
        return [
            (each.commits, each.name)
            for each, files in listed
            if MANIFEST not in files and any(self._owner in file for file in files)
        ]

    def for_shares(self, commits: int, size: int, covered: Covered) -> str | None:
        for name in _names(commits):
            if self._is_free(name, size):
                self._storage.make_folder(name)
                return name
            if covered():
                break
        return None

    def claim(self, commits: int, size: int, covered: Covered, shares: str | None) -> str | None:
        for name in [shares] if shares else _names(commits):
            if covered():
                break
            if self._is_free(name, size) and not covered() and self._win(name, size):
                return name
        return None

    def take(self, shares: str, file: str, draft: str, number: int) -> str:
        return file

    def publish(self, draft: str, commits: int) -> str:
        return draft

    def remove(self, name: str) -> None:
        # The files that bear the owner go last, so that a later writer can go on with this.
        files = sorted(self._storage.list(name), key=lambda file: self._owner in file)
        self._empty(name, [MANIFEST, *files, MANIFEST])  # A late writer may have added that.
        self._storage.remove_folder(name)

    def _is_free(self, name: str, size: int) -> bool:
        """If another writer has the folder, this waits to see whether it finishes."""
        return any(not claims for claims in self._watch_claims(name, size))

    def _win(self, name: str, size: int) -> bool:
        """Of writers that come at once, all but the one with the lowest name withdraw."""
        own = f"{_CLAIM}{self._owner}_{secrets.token_hex(8)}"
        self._storage.make_folder(name)
        self._storage.write(f"{name}/{own}", [b"\n"])
        for claims in self._watch_claims(name, size):
            if claims == {own}:
                return True
            if own != min(claims, default=None):
                break
        with contextlib.suppress(OSError):
            self._storage.remove(f"{name}/{own}")
        self._is_free(name, size)
        return False

    def _watch_claims(self, name: str, size: int) -> Iterator[set[str]]:
        """The claims to a folder, again and again until it is published or stops changing."""
        seconds = _STALLED_SECONDS + min(size / _UPLOAD_RATE, self._storage.patience)
        seen, stalled = None, Deadline()
        while MANIFEST not in (files := self._storage.list(name)) and not stalled.passed:
            yield {file for file in files if file.startswith(_CLAIM)}
            if files != seen:
                seen, stalled = files, Deadline(seconds)
            time.sleep(0.2)


def _names(commits: int) -> Iterator[str]:
    return (f"commit-{commits:010}" + f".{repeat}" * bool(repeat) for repeat in itertools.count())

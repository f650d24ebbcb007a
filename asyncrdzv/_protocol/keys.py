"""The names of keys in etcd."""

import re
import zlib
from urllib.parse import unquote

from asyncrdzv.errors import ConfigError

MAX_ID_BYTES = 1024

_CONTROL = r"\x00-\x1f\x7f"
_IN_ID = re.compile(rf"[%/{_CONTROL}]")
_IN_STORE_KEY = re.compile(rf"[%#{_CONTROL}]")


def checked_id(name: str, text: str) -> str:
    """Check a name that a user gave. Ids are compared exactly, so none is tidied up."""
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{name} must be a string that is not empty or blank, not {text!r}")
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise ConfigError(f"{name} must be valid Unicode, and {text[:50]!r} is not") from None
    if size > MAX_ID_BYTES:
        raise ConfigError(f"{name} may have {MAX_ID_BYTES:,} bytes, and this has {size:,}")
    return text


def _percent(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02X}"


def escape_id(text: str) -> bytes:
    """Text as one segment of a path. It stays readable, and no id is under another's prefix."""
    return _IN_ID.sub(_percent, text).encode()


def escape_store_key(text: str) -> bytes:
    """A store's key, which keeps its slashes and ends at a '#'."""
    return _IN_STORE_KEY.sub(_percent, text).encode(errors="surrogateescape")


def unescape(segment: bytes) -> str:
    return unquote(segment.decode(errors="surrogateescape"))


def jobs_root(prefix: str) -> bytes:
    return f"{prefix}/v1/jobs/".encode()


def store_root(prefix: str, name: str) -> bytes:
    return f"{prefix}/v1/stores/".encode() + escape_id(name) + b"/"


class JobKeys:
    """One job's keys.

    `evicted/`, `last_words/`, `left/`, `linger` and `members/` sort next to each other, so one
    watch shows the coordinator a departure and its reason in order. `control/` comes just before.
    """

    def __init__(self, prefix: str, run_id: str) -> None:
        self.root = root = jobs_root(prefix) + escape_id(run_id) + b"/"
        self.control = root + b"control/"
        self.run = self.control + b"run"
        self.coordinator = self.control + b"coordinator"
        self.round = self.control + b"round"
        self.change = self.control + b"change"
        self.finished = self.control + b"finished"
        self.ousted = self.control + b"ousted"
        self.diverged = self.control + b"diverged"
        self.patience = self.control + b"patience"
        self.stall = self.control + b"stall/"
        self.stall_question = self.stall + b"question"
        self.stall_finding = self.stall + b"finding"
        #: It sorts among the keys that observers watch, and outside those that nodes do.
        self.reports = root + b"data/reports"
        self.evictions = root + b"evicted/"
        self.exit_reasons = root + b"last_words/"
        self.leavers = root + b"left/"
        self.linger = root + b"linger"
        self.members = root + b"members/"
        self.after_members = root + b"members0"
        self.rounds = root + b"rounds/"
        self.training_record = root + b"training/record"
        self.training_question = root + b"training/asked"
        self.training_holders = root + b"training/holders/"
        self.requests = root + b"training/requests/"

    def member(self, node_id: str) -> bytes:
        return self.members + escape_id(node_id)

    def challenge(self, registration: int) -> bytes:
        return self.control + b"challenge/%x" % registration

    def drain(self, registration: int) -> bytes:
        return self.control + b"drain/%x" % registration

    def exit_reason(self, registration: int) -> bytes:
        return self.exit_reasons + b"%x" % registration

    def evicted(self, registration: int) -> bytes:
        return self.evictions + b"%x" % registration

    def left(self, registration: int) -> bytes:
        return self.leavers + b"%x" % registration

    def round_root(self, number: int) -> bytes:
        return self.rounds + b"%d/" % number


class HistoryKeys:
    """One job's history: a ring of slots, one for each round. It is outside `jobs/`."""

    SLOTS = 500
    #: In a slot: the round as it began, its training, when and why it ended, and its run's end.
    PARTS = ("round", "training", "first", "end", "last")

    def __init__(self, prefix: str, run_id: str) -> None:
        self.root = f"{prefix}/history/v1/".encode() + escape_id(run_id) + b"/"
        #: Written with each round, so its version counts them.
        self.count = self.root + b"count"
        self.failed_checks = self.root + b"checks/"

    def failed_check(self, host: str) -> bytes:
        """Hosts share `SLOTS` keys, so that there is a bound however many come and go."""
        return self.failed_checks + b"%03d" % (zlib.crc32(host.encode()) % self.SLOTS)

    def part(self, slot: int, part: str) -> bytes:
        return self.root + b"%03d/%s" % (slot, part.encode())

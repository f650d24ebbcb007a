"""The records of a job's history. Times are from `time.time()` on whichever node wrote them.

A reason is free text here, so that a later release can add more.
"""

from typing import Any, Self

from attrs import asdict, frozen

MOST_DETAIL = 1000
MOST_ENDINGS = 16


class _Flat:
    """A record whose fields are its JSON's."""

    def dump(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[arg-type]


@frozen
class ExitReason(_Flat):
    """`last_words/<registration>`: why a node goes or rejoins, in its own or a peer's words."""

    reason: str
    detail: str = ""

    @classmethod
    def of(cls, reason: str, detail: str) -> Self:
        """With a detail that is short, and can be stored whatever it holds."""
        return cls(reason, detail[:MOST_DETAIL].encode(errors="replace").decode())

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls.of(str(fields["reason"]), str(fields["detail"]))


@frozen
class Ending:
    """One reason why a round ended.

    Attributes:
        reason: What happened to the node: `"died"`, `"hung"`, `"unreachable"`, `"preempted"`,
            `"drained"`, `"evicted"`, `"arrived"`, `"error"` (it raised one), `"unhealthy"` (it
            failed a health check), `"diverged"` (its state differed from the majority's), `"left"`,
            or `"rejoined"` (it asked for a new round, as after a collective's timeout). Or
            `"finished"` or `"resized"`, for the whole run. Later releases may add more.
        node_id: The node's name, or empty.
        host: Its host's name, or empty.
        detail: The error, where it hung, whom it could not reach, or which value differed.
    """

    reason: str
    node_id: str = ""
    host: str = ""
    detail: str = ""

    def __str__(self) -> str:
        if self.reason in ("finished", "resized"):
            return "the run finished" if self.reason == "finished" else "the job was resized"
        verbs = {"error": "raised an error", "unhealthy": "failed its health check"}
        passive = self.reason in ("unreachable", "preempted", "drained", "evicted")
        host = self.host if self.host.isprintable() else repr(self.host)
        what = verbs.get(self.reason, f"was {self.reason}" if passive else self.reason)
        return f"{self.node_id!r}{host and f' on {host}'} {what}"


@frozen
class FailedCheck(_Flat):
    """A host that has failed its launcher's health check, and so has stayed out.

    Attributes:
        at: When, as from `time.time()`.
        host: The host's name.
        detail: How the check ended, and the end of its output.
    """

    at: float
    host: str
    detail: str


def load_failed_check(fields: Any) -> FailedCheck:
    return FailedCheck(float(fields["at"]), str(fields["host"]), str(fields["detail"]))


def load_ending(fields: Any) -> Ending:
    return Ending(*(str(fields[name]) for name in ("reason", "node_id", "host", "detail")))


@frozen
class Origin(_Flat):
    """In `control/round`: where its history is kept, when it began, and after what."""

    slot: int
    began: float
    after: Ending | None

    @classmethod
    def load(cls, fields: Any) -> Self:
        after = fields["after"] and load_ending(fields["after"])
        return cls(int(fields["slot"]), float(fields["began"]), after)


@frozen
class Beginning(_Flat):
    """`<slot>/round`. The key's revision is the round's fencing token."""

    #: The create revision of `control/run`.
    run: int
    number: int
    began: float
    size: int

    @classmethod
    def load(cls, fields: Any) -> Self:
        run, number, size = (int(fields[name]) for name in ("run", "number", "size"))
        return cls(run, number, float(fields["began"]), size)


@frozen
class Training(_Flat):
    """`<slot>/training`: written by one rank when `train` is about to be called."""

    commit: int
    #: The token of the last round in which that rank had trained, or 0.
    after: int = 0
    #: From its last commit then until now, by its own clock.
    seconds_lost: float = 0
    commits_lost: int = 0

    @classmethod
    def load(cls, fields: Any) -> Self:
        commit, after, commits = (int(fields[name]) for name in ("commit", "after", "commits_lost"))
        return cls(commit, after, float(fields["seconds_lost"]), commits)


@frozen
class EndRecord(_Flat):
    """`<slot>/first` and `end`, from coordinators, and `last`, from the last node of a run."""

    at: float
    endings: tuple[Ending, ...]

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(float(fields["at"]), tuple(map(load_ending, fields["endings"])))

"""The records by which training reports its numbers, and operators ask things of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from attrs import asdict, field, frozen

from asyncrdzv._protocol.records import encode
from asyncrdzv.errors import ConfigError

MAX_REPORT_BYTES = 4096
MAX_ASSIGN_BYTES = 64 << 10
_MAX_BATCH_BYTES = 64 << 10
_MAX_DEPTH = 32


@frozen
class Report:
    """One call of `state.report` on rank 0.

    Attributes:
        commit: `state.commits` at that moment. After a crash it may go back.
        values: The numbers, by name.
    """

    commit: int
    values: Mapping[str, float] = field(hash=False)

    def __str__(self) -> str:
        def shown(number: float) -> str:
            return f"{number:,}" if isinstance(number, int) else f"{number:.6g}"

        pairs = (
            f"{name if name.isprintable() else repr(name)} {shown(number)}"
            for name, number in self.values.items()
        )
        return f"{', '.join(pairs)} at commit {self.commit:,}"


@frozen
class ReportBatch:
    """`data/reports`: the reports since the write before. A write may repeat some of them."""

    #: Tells apart the nodes that have been rank 0.
    writer: str
    #: How many reports that writer has made, up to the last of these.
    count: int
    reports: tuple[Report, ...]

    @classmethod
    def of(cls, writer: str, count: int, reports: Sequence[Report]) -> Self:
        """The newest of `reports` that fit in one write."""
        size = kept = 0
        for report in reversed(reports):
            size += len(encode([report.commit, report.values])) + 1
            if size > _MAX_BATCH_BYTES:
                break
            kept += 1
        return cls(writer, count, tuple(reports[-kept:]))

    def after(self, earlier: "ReportBatch | None") -> tuple[Report, ...]:
        """The reports that a reader of `earlier` has not seen."""
        if earlier is None or earlier.writer != self.writer:
            return self.reports
        return self.reports[max(0, len(self.reports) - (self.count - earlier.count)) :]

    def dump(self) -> dict[str, Any]:
        reports = [[each.commit, each.values] for each in self.reports]
        return {"writer": self.writer, "count": self.count, "reports": reports}

    @classmethod
    def load(cls, fields: Any) -> Self:
        reports = tuple(Report(int(commit), values) for commit, values, *_ in fields["reports"])
        kinds = {type(number) for each in reports for number in each.values.values()}
        if not reports or not kinds <= {int, float}:
            raise ValueError(fields)
        return cls(str(fields["writer"]), int(fields["count"]), reports)


@frozen
class LastCheckpoint:
    """In `training/record`: when the last checkpoint was written, and whether the next is late."""

    #: By `time.time()` on its writer. `None` if there is none, or if it does not say.
    time: float | None = None
    overdue: bool = False

    def dump(self) -> dict[str, Any]:
        return {"checkpoint": asdict(self)} if self.time or self.overdue else {}

    @classmethod
    def load(cls, record: Any) -> Self:
        fields = record.get("checkpoint", {})
        return cls(float(fields.get("time") or 0) or None, bool(fields.get("overdue")))


@frozen
class Request:
    """`training/requests/<id>`, as first written. The answer overwrites it."""

    #: `"assign"` or `"checkpoint"`, or one of a later release.
    kind: str
    values: Mapping[str, Any] = field(factory=dict, hash=False)

    def dump(self) -> dict[str, Any]:
        return {"kind": self.kind, "values": self.values}

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(str(fields["kind"]), dict(fields["values"]))


Outcome = Literal["done", "invalid", "failed", "finished", "withdrawn"]


@frozen
class Answer:
    """`training/requests/<id>`, as written the second time."""

    outcome: Outcome
    #: The checkpoint's path, or what went wrong.
    text: str = ""
    commit: int = 0

    def dump(self) -> dict[str, Any]:
        return asdict(self) | {"text": self.text.encode(errors="replace").decode()}

    @classmethod
    def load(cls, fields: Any) -> Self:
        return cls(fields["outcome"], str(fields["text"]), int(fields["commit"]))


def assignment(values: Mapping[str, Any]) -> Request:
    """Check what a user wants to assign, and copy it."""
    if not values:
        raise ConfigError("assign needs at least one value, as in assign(lr=1e-4)")
    request = Request("assign", {name: _json(name, value) for name, value in values.items()})
    check_size("the values of one assign", request.values, MAX_ASSIGN_BYTES)
    return request


def check_size(what: str, values: Mapping[str, Any], limit: int) -> None:
    try:
        size = len(encode(values))
    except ValueError as error:  # A lone surrogate, or an integer of thousands of digits.
        raise ConfigError(f"{what} cannot be written as JSON: {error}") from None
    if size > limit:
        raise ConfigError(f"{what} may have {limit:,} bytes as JSON, and these have {size:,}")


def _json(name: str, value: Any, depth: int = 0) -> Any:
    """A copy of `value`, if it would come back from JSON as it is."""
    if depth > _MAX_DEPTH:
        raise ConfigError(f"the value for {name!r} is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_json(name, each, depth + 1) for each in value]
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: _json(name, each, depth + 1) for key, each in value.items()}
    if isinstance(value, float) and abs(value) < float("inf"):
        return float(value)
    if value is None or type(value) in (bool, int, str):
        return value
    raise ConfigError(
        f"cannot assign this {type(value).__name__} to {name!r}; assign takes JSON values: None, "
        "booleans, finite numbers, text, lists, and dicts whose keys are text"
    )

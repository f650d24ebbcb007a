"""A job's past rounds, as read from etcd, and what they add up to."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from attrs import evolve, field, frozen

from asyncrdzv._etcd import Span, ops
from asyncrdzv._protocol.history import (
    Beginning,
    Ending,
    EndRecord,
    FailedCheck,
    Training,
    load_failed_check,
)
from asyncrdzv._protocol.keys import HistoryKeys
from asyncrdzv._protocol.records import DamagedError, decode
from asyncrdzv._rendezvous.job_handle import JobHandle, Listed
from asyncrdzv._rendezvous.reports import html_table, html_text
from asyncrdzv._runtime import log
from asyncrdzv._runtime.text import printable
from asyncrdzv._runtime.time import Deadline

T = TypeVar("T")

_FAILURES = ("died", "hung", "unreachable", "error", "unhealthy")
COLUMNS = ("round", "began", "lasted", "size", "commit", "lost", "why it ended")


@frozen(kw_only=True)
class PastRound:
    """One round in a job's history. Times are as from `time.time()`.

    Attributes:
        round: Its number, from 1 in each run.
        fencing_token: Its token.
        world_size: Its size.
        began: When it formed.
        ended: When it was known to end. `None` if it still runs, or if all its nodes died at once.
        running: Whether it is the job's present round, and has not begun to end.
        commit: The commit from which `run_elastic` trained in it, if it did.
        endings: Why it ended, at most 16.
        seconds_lost: What the regroup after it cost, once there has been one. Under `run_elastic`
            that is from its last commit until `train` was called again, and otherwise from `ended`
            until the next round.
        commits_lost: How many commits training went back by then, under `run_elastic`.
    """

    round: int
    fencing_token: int
    world_size: int
    began: float
    ended: float | None
    running: bool
    commit: int | None
    endings: tuple[Ending, ...]
    seconds_lost: float | None
    commits_lost: int | None


@frozen(kw_only=True)
class History:
    """A job's last 500 rounds, through all its runs.

    Attributes:
        run_id: The job's name.
        rounds: Oldest first.
        training_share: The part of those rounds' time that was not lost, from 0 to 1.
        failing_hosts: For each host, most first, the rounds that ended because a node there died,
            hung, was unreachable, raised an error or failed its health check.
        failed_checks: Each host's latest failed health check, oldest first.
    """

    run_id: str
    rounds: tuple[PastRound, ...]
    training_share: float | None
    failing_hosts: Mapping[str, int] = field(hash=False)
    failed_checks: tuple[FailedCheck, ...] = ()

    def _repr_html_(self) -> str:
        table = html_table(f"Job {self.run_id}: history", COLUMNS, map(cells, self.rounds))
        return table + html_text("\n".join([*summary(self), *details(self)]))


def cells(past: PastRound) -> tuple[str, ...]:
    """A round's row, under `COLUMNS`."""
    lost = [] if past.seconds_lost is None else [duration(past.seconds_lost)]
    if commits := past.commits_lost:
        lost.append(f"{commits:,} commit{'s' * (commits != 1)}")
    unknown = "still running" if past.running else "all its nodes went at once"
    return (
        str(past.round),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(past.began)),
        "-" if past.ended is None else duration(past.ended - past.began),
        str(past.world_size),
        "-" if past.commit is None else f"{past.commit:,}",
        ", ".join(lost) or "-",
        printable("; ".join(map(str, past.endings))) or unknown,
    )


def summary(history: History) -> Iterator[str]:
    if history.training_share is not None:
        lost = sum(each.seconds_lost or 0 for each in history.rounds)
        share = f"{history.training_share:.1%}"
        yield f"{share} of the time went to training, and {duration(lost)} to regroups"
        if all(each.commit is None for each in history.rounds):
            yield "that counts the start of new workers, and any steps they repeat, as training"
    if worst := list(itertools.islice(history.failing_hosts.items(), 5)):
        hosts = ", ".join(f"{printable(host)} ({count})" for host, count in worst)
        yield f"the hosts that failed most: {hosts}"


def details(history: History) -> Iterator[str]:
    """The errors, stacks and addresses that do not fit in a row."""
    for past in history.rounds:
        for ending in (each for each in past.endings if each.detail):
            yield from ("", f"round {past.round}: {printable(str(ending))}:")
            yield from (f"  {printable(line)}" for line in ending.detail.splitlines())
    for check in history.failed_checks:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(check.at))
        yield from ("", f"{when}: {printable(check.host)} failed its health check, and stayed out:")
        yield from (f"  {printable(line)}" for line in check.detail.splitlines())


def duration(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class _StoredRound(NamedTuple):
    """All that is stored of one round."""

    token: int
    beginning: Beginning
    training: Training | None
    ends: list[EndRecord]


async def read_history(job: JobHandle, deadline: Deadline) -> History:
    gets = ops.get(Span.under(job.history_keys.root)), ops.get(job.keys.round, keys_only=True)
    reply = await job.connection.read(*gets, ops.get(job.members, limit=1), deadline=deadline)
    listed = reply.by_key()
    present = listed.get(job.keys.round)
    live_token = present.mod_revision if present and reply.found[2].kvs else 0
    slots = sorted(_slots(job.history_keys, listed), key=lambda slot: slot.token)
    found = list(_rounds(slots, live_token))
    rounds = tuple(map(_explained, found, [*found[1:], None]))
    hosts = Counter(host for past in found for host in _failed_hosts(past))
    return History(
        run_id=job.run_id,
        rounds=rounds,
        training_share=_share(rounds, slots, live_token),
        failing_hosts=dict(hosts.most_common()),
        failed_checks=tuple(sorted(_failed_checks(job.history_keys, listed), key=lambda c: c.at)),
    )


def _failed_checks(keys: HistoryKeys, listed: Listed) -> Iterator[FailedCheck]:
    for kv in (kv for key, kv in listed.items() if key.startswith(keys.failed_checks)):
        try:
            yield decode(load_failed_check, kv.key, kv.value)
        except DamagedError as error:
            log.warning("skipping a key: %s", error)


def _slots(keys: HistoryKeys, listed: Listed) -> Iterator[_StoredRound]:
    def read(slot: int, part: str, load: Callable[[Any], T]) -> T | None:
        try:
            kv = listed.get(keys.part(slot, part))
            return decode(load, kv.key, kv.value) if kv else None
        except DamagedError as error:
            log.warning("skipping a key: %s", error)
            return None

    for slot in range(HistoryKeys.SLOTS):
        if beginning := read(slot, "round", Beginning.load):
            parts = "first", "end", "last"
            ends = [end for part in parts if (end := read(slot, part, EndRecord.load))]
            token = listed[keys.part(slot, "round")].mod_revision
            yield _StoredRound(token, beginning, read(slot, "training", Training.load), ends)


def _rounds(slots: list[_StoredRound], live_token: int) -> Iterator[PastRound]:
    # One note covers all the rounds from the last that trained until the one that has the note.
    resumed = {slot.training.after: slot for slot in slots if slot.training and slot.training.after}
    covered_until = 0
    for slot, following in itertools.pairwise([*slots, None]):
        assert slot
        ended = min((end.at for end in slot.ends), default=None)
        seconds: float | None = None
        commits: int | None = None
        if (resumption := resumed.get(slot.token)) and resumption.training:
            seconds, commits = resumption.training.seconds_lost, resumption.training.commits_lost
            covered_until = resumption.token
        elif slot.token < covered_until:
            seconds, commits = 0, 0
        elif ended is not None and following and following.beginning.run == slot.beginning.run:
            seconds = max(0, following.beginning.began - ended)
        yield PastRound(
            round=slot.beginning.number,
            fencing_token=slot.token,
            world_size=slot.beginning.size,
            began=slot.beginning.began,
            ended=ended,
            running=slot.token == live_token and ended is None,
            commit=slot.training.commit if slot.training else None,
            endings=_merged(each for end in slot.ends for each in end.endings),
            seconds_lost=seconds,
            commits_lost=commits,
        )


def _explained(past: PastRound, following: PastRound | None) -> PastRound:
    """A cut link shows first as a timeout, and is found as the next round tests its connections."""
    if following and following.commit is None and _reasons(past) == {"rejoined"}:
        found = tuple(each for each in following.endings if each.reason == "unreachable")
        return evolve(past, endings=found or past.endings)
    return past


def _reasons(past: PastRound) -> set[str]:
    return {each.reason for each in past.endings}


def _failed_hosts(past: PastRound) -> set[str]:
    return {each.host for each in past.endings if each.reason in _FAILURES and each.host}


def _merged(endings: Iterable[Ending]) -> tuple[Ending, ...]:
    """The last node to leave may know what the coordinator did not: that the run had finished."""
    unique = list(dict.fromkeys(endings))
    if Ending("finished") in unique:
        return tuple(each for each in unique if each.reason not in ("left", "rejoined"))
    return tuple([each for each in unique if each.reason != "rejoined"] or unique)


def _share(
    rounds: tuple[PastRound, ...], slots: list[_StoredRound], live_token: int
) -> float | None:
    """The time between runs does not count, nor a round whose end is not known."""
    total = 0.0
    for past, slot, following in zip(rounds, slots, [*slots[1:], None], strict=False):
        if following and following.beginning.run == slot.beginning.run:
            total += following.beginning.began - past.began
        elif slot.token == live_token:
            total += time.time() - past.began
        else:
            total += max((end.at for end in slot.ends), default=past.began) - past.began
    lost = sum(each.seconds_lost or 0 for each in rounds)
    return max(0.0, 1 - lost / total) if total > 0 else None

"""The frozen records that observers get."""

import time
from typing import Literal

from attrs import frozen

from asyncrdzv._job.history import duration
from asyncrdzv._protocol.history import Ending
from asyncrdzv._protocol.steering import Report
from asyncrdzv._rendezvous.reports import Change, Node, Stall, html_table, html_text


@frozen(kw_only=True)
class Status:
    """A job at one moment.

    Attributes:
        run_id: The job's name.
        state: `"absent"` (etcd has no such job), `"forming"` (no round yet), `"current"`,
            `"outdated"` or `"broken"` (the state of its round), `"finished"`, or `"abandoned"`
            (all nodes died, and the keys have yet to expire).
        round: The present round, or 0.
        fencing_token: That round's token, or 0.
        world_size: That round's size, or 0.
        min_nodes: The run's setting, or 0 without a run.
        max_nodes: Likewise.
        node_unit: Likewise.
        nodes_per_host: The run's setting, or `None`.
        nodes: The round's members that are still there, by rank.
        gone: Those that are not.
        spares: The nodes that wait in `join()` without a rank.
        waiting_for: The members that must rejoin or go before the next round can form.
        incomplete: With `nodes_per_host`, the nodes whose host is not whole.
        left_out: The nodes that the run goes on without, as `"unreachable"`, `"hung"` or
            `"unhealthy"`, until they or a successor on their host are back. Only `Job.status`
            asks for this.
        coordinator: The id of the node that plans the rounds.
        change: What first disturbed the round.
        stall: The ranks that keep the others waiting in a collective, if any.
        diverged: The last node in this run whose state differed from the majority's, if any.
        commits: How far `run_elastic` has come. Only `Job.status` asks for this.
        checkpoint_time: When its last checkpoint was written, as from `time.time()`. Likewise.
        checkpoint_overdue: Whether the next one should have come by now. Likewise.
        round_began: When the round formed, as from `time.time()`.
        last_change: Why the round before it ended.
        report: The latest numbers from `state.report`.
    """

    run_id: str
    state: Literal["absent", "forming", "current", "outdated", "broken", "finished", "abandoned"]
    round: int = 0
    fencing_token: int = 0
    world_size: int = 0
    min_nodes: int = 0
    max_nodes: int = 0
    node_unit: int = 0
    nodes_per_host: int | None = None
    nodes: tuple[Node, ...] = ()
    gone: tuple[Node, ...] = ()
    spares: tuple[Node, ...] = ()
    waiting_for: tuple[Node, ...] = ()
    incomplete: tuple[Node, ...] = ()
    left_out: tuple[Ending, ...] = ()
    coordinator: str | None = None
    change: Change | None = None
    stall: Stall | None = None
    diverged: Ending | None = None
    commits: int | None = None
    checkpoint_time: float | None = None
    checkpoint_overdue: bool = False
    round_began: float | None = None
    last_change: Ending | None = None
    report: Report | None = None

    def _repr_html_(self) -> str:
        notes = {
            **dict.fromkeys(self.nodes, "rejoined" if self.waiting_for else "member"),
            **dict.fromkeys(self.waiting_for, "yet to rejoin"),
            **(dict.fromkeys(self.stall.nodes, self.stall.reason) if self.stall else {}),
            **dict.fromkeys(self.gone, "gone"),
            **dict.fromkeys(self.spares, "waiting"),
            **dict.fromkeys(set(self.incomplete) - set(self.waiting_for), "host incomplete"),
        }
        rows = [
            (node.rank, node.node_id, node.host, note, ", ".join(map("=".join, node.meta.items())))
            for node, note in sorted(notes.items(), key=lambda n: (n[0].rank is None, n[0].rank))
        ]
        rows += ((None, n.node_id, n.host, f"left out: {n.reason}", "") for n in self.left_out)
        caption = f"Job {self.run_id}: {self.state}" + f", round {self.round}" * bool(self.round)
        caption += "" if self.commits is None else f", at commit {self.commits:,}"
        table = html_table(caption, ("rank", "node", "host", "state", "meta"), rows)
        notices = self.report, self.stall, divergence(self)
        if age := checkpoint_age(self):
            table += html_text(f"Last checkpoint: {age}")
        return table + "".join(html_text(str(each)) for each in notices if each)


def divergence(status: Status) -> str:
    return f"{status.diverged}: {status.diverged.detail}" if status.diverged else ""


def checkpoint_age(status: Status) -> str:
    when = status.checkpoint_time
    age = f"{duration(max(0, time.time() - when))} ago" if when else ""
    return f"{age or 'none yet'}; the next is overdue" if status.checkpoint_overdue else age


EventKind = Literal[
    "snapshot",
    "started",
    "arrived",
    "rejoined",
    "left",
    "died",
    "evicted",
    "changed",
    "stalled",
    "round",
    "resized",
    "finished",
    "ended",
]


@frozen(kw_only=True)
class Event:
    """One step in a job's history.

    Attributes:
        kind: `"snapshot"`; `"started"` and `"ended"` for a run; `"arrived"`, `"rejoined"`,
            `"left"`, `"died"` and `"evicted"` for a node; `"round"` for a new round; `"changed"`
            when the round's state advances; `"stalled"` when ranks are found to hold it up, and
            when they no longer do; `"resized"` for a new range; `"finished"`.
        node: The node concerned, if any.
        status: The job just after the event.
        revision: etcd's revision, which orders events.
        time: When this process received the event, as from `time.time()`.
    """

    kind: EventKind
    node: Node | None
    status: Status
    revision: int
    time: float

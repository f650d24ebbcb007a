"""The frozen records that users get, and how they read as text and as tables."""

import html
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

from attrs import field, frozen

from asyncrdzv._protocol.records import Cause, Member, Reason


@frozen
class Node:
    """One node of a job.

    Attributes:
        node_id: Its name in the job.
        rank: Its rank in the round, or `None` if it has none.
        host: Its host's name.
        meta: What it passed as `meta`.
    """

    node_id: str
    rank: int | None
    host: str
    meta: Mapping[str, str] = field(hash=False)


@frozen
class Change:
    """What first disturbed a round.

    Attributes:
        reason: `"died"` (also for leaving on an exception), `"left"`, `"arrived"`, `"rejoined"`,
            `"evicted"` (also when this node has lost its lease) or `"finished"`.
        nodes: The first nodes known to cause it, at most 8.
    """

    reason: Reason
    nodes: tuple[Node, ...]

    def __str__(self) -> str:
        if self.reason == "finished":
            return "the run has finished"
        who = ", ".join(
            repr(node.node_id) + ("" if node.rank is None else f" (rank {node.rank})")
            for node in self.nodes
        )
        return f"{who} {'lost its place' if self.reason == 'evicted' else self.reason}"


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
        nodes: The round's members that are still there, by rank.
        gone: Those that are not.
        spares: The nodes that wait in `join()` without a rank.
        waiting_for: The members that must rejoin or go before the next round can form.
        coordinator: The id of the node that plans the rounds.
        change: What first disturbed the round.
    """

    run_id: str
    state: Literal["absent", "forming", "current", "outdated", "broken", "finished", "abandoned"]
    round: int = 0
    fencing_token: int = 0
    world_size: int = 0
    min_nodes: int = 0
    max_nodes: int = 0
    node_unit: int = 0
    nodes: tuple[Node, ...] = ()
    gone: tuple[Node, ...] = ()
    spares: tuple[Node, ...] = ()
    waiting_for: tuple[Node, ...] = ()
    coordinator: str | None = None
    change: Change | None = None

    def _repr_html_(self) -> str:
        notes = {
            **dict.fromkeys(self.nodes, "rejoined" if self.waiting_for else "member"),
            **dict.fromkeys(self.waiting_for, "yet to rejoin"),
            **dict.fromkeys(self.gone, "gone"),
            **dict.fromkeys(self.spares, "waiting"),
        }
        rows = [
            (node.rank, node.node_id, node.host, note, ", ".join(map("=".join, node.meta.items())))
            for node, note in sorted(notes.items(), key=lambda n: (n[0].rank is None, n[0].rank))
        ]
        caption = f"Job {self.run_id}: {self.state}" + f", round {self.round}" * bool(self.round)
        return html_table(caption, ("rank", "node", "host", "state", "meta"), rows)


EventKind = Literal[
    "snapshot",
    "started",
    "arrived",
    "rejoined",
    "left",
    "died",
    "evicted",
    "changed",
    "round",
    "finished",
    "ended",
]


@frozen(kw_only=True)
class Event:
    """One step in a job's history.

    Attributes:
        kind: `"snapshot"`; `"started"` and `"ended"` for a run; `"arrived"`, `"rejoined"`,
            `"left"`, `"died"` and `"evicted"` for a node; `"round"` for a new round; `"changed"`
            when the round's state advances; `"finished"`.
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


def node_of(member: Member, rank: int | None) -> Node:
    return Node(member.node_id, rank, member.host, dict(member.meta))


def change_of(cause: Cause) -> Change:
    return Change(cause.reason, tuple(node_of(*pair) for pair in cause.nodes))


def some(names: Collection[str], most: int = 10) -> str:
    """A list for a message, which keeps control characters out of terminals."""
    shown = (name if name.isprintable() else repr(name) for name in itertools.islice(names, most))
    return ", ".join(shown) + f" and {len(names) - most} more" * (len(names) > most)


def html_table(caption: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        texts = (html.escape("" if cell is None else str(cell)) for cell in cells)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts)
            + "</tr>"
        )

    # The classes keep Jupyter from typesetting a user's dollar signs.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        '<caption style="caption-side:top;text-align:left;white-space:nowrap;font-weight:bold">'
        f"{html.escape(caption)}</caption><thead>{row('th', head)}</thead>"
        f"<tbody>{''.join(row('td', cells) for cells in rows)}</tbody></table>"
    )

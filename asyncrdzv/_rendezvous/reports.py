"""The frozen records that members get, and how names read as text and as tables."""

import html
import itertools
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from attrs import field, frozen

from asyncrdzv._protocol.records import Cause, Member, Reason, Round
from asyncrdzv._protocol.stalls import Finding
from asyncrdzv._runtime.text import printable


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
            `"evicted"` (also when this node has lost its lease), `"finished"`, or `"resized"`
            (these nodes are beyond a new `max_nodes`).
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
        if self.reason == "resized":
            return f"the job was resized, and has no room for {who}"
        return f"{who} {'lost its place' if self.reason == 'evicted' else self.reason}"


@frozen(kw_only=True)
class Stall:
    """Ranks that hold up a round, while the others wait for them in a collective.

    Attributes:
        reason: `"hung"`: these ranks have not come. `"mismatch"`: all have, but to different
            collectives, and these are one from each.
        nodes: The first of them, at most 32.
        seconds: How long the others have waited.
        stacks: The Python stack of each, by `node_id`, with the innermost line last. A node that
            does not answer has none.
    """

    reason: str
    nodes: tuple[Node, ...]
    seconds: float = field(eq=False)
    stacks: Mapping[str, str] = field(hash=False)

    def __str__(self) -> str:
        """A headline, and then each node's stack."""
        if self.reason == "mismatch":
            what = "have waited in different collectives"
        else:
            what = f"{'have' if len(self.nodes) > 1 else 'has'} kept the others waiting"
        lines = [f"{self._names(self.nodes)} {what} for {self.seconds:.0f} s"]
        for node in self.nodes:
            stack = self.stacks.get(node.node_id, "").splitlines()
            lines.append(f"{self._names([node])} {'is at:' if stack else 'does not answer'}")
            lines += (f"  {printable(line)}" for line in stack)
        return "\n".join(lines)

    @staticmethod
    def _names(nodes: Sequence[Node]) -> str:
        return some([f"{n.node_id!r} (rank {n.rank}) on {printable(n.host)}" for n in nodes], 4)


def stall_of(finding: Finding, round: Round, members: Mapping[int, Member] | None = None) -> Stall:
    """`members`, by registration, add what the finding lacks."""
    nodes = []
    stacks: dict[str, str] = {}
    for rank, host, stack in finding.ranks:
        if 0 <= rank < len(round.roster):
            node_id, registration, *_ = round.roster[rank]
            member = (members or {}).get(registration) or Member(node_id, registration, host)
            nodes.append(node_of(member, rank))
            stacks |= {node_id: stack} if stack else {}
    seconds = max(0.0, time.time() - finding.since)
    return Stall(reason=finding.reason, nodes=tuple(nodes), seconds=seconds, stacks=stacks)


def node_of(member: Member, rank: int | None) -> Node:
    return Node(member.node_id, rank, member.host, dict(member.meta))


def change_of(cause: Cause) -> Change:
    return Change(cause.reason, tuple(node_of(*pair) for pair in cause.nodes))


def some(names: Collection[str], most: int = 10, *, total: int = 0) -> str:
    """A list for a message, which keeps control characters out of terminals.

    `total` is how many there are, if `names` has only the first ones.
    """
    shown = [printable(name) for name in itertools.islice(names, most)]
    rest = max(total, len(names)) - len(shown)
    return ", ".join(shown) + f" and {rest} more" * (rest > 0)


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


def html_text(text: str) -> str:
    return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</pre>'

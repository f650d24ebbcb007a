"""The frozen records that members get, and how names read as text and as tables."""

import html
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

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


def node_of(member: Member, rank: int | None) -> Node:
    return Node(member.node_id, rank, member.host, dict(member.meta))


def change_of(cause: Cause) -> Change:
    return Change(cause.reason, tuple(node_of(*pair) for pair in cause.nodes))


def some(names: Collection[str], most: int = 10, *, total: int = 0) -> str:
    """A list for a message, which keeps control characters out of terminals.

    `total` is how many there are, if `names` has only the first ones.
    """
    shown = [name if name.isprintable() else repr(name) for name in itertools.islice(names, most)]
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

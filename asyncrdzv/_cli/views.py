"""Statuses and events for a terminal. Users' text goes in as `Text`, never as markup."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from asyncrdzv._job import Event, History, Status
from asyncrdzv._job import history as past
from asyncrdzv._job.status import checkpoint_age, divergence
from asyncrdzv._rendezvous import Node
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.text import printable

_STYLES = {
    **dict.fromkeys(("current", "round"), "green"),
    **dict.fromkeys(("forming", "outdated", "awaited"), "yellow"),
    **dict.fromkeys(
        ("broken", "abandoned", "gone", "died", "evicted", "hung", "mismatch", "stalled"), "red"
    ),
}


def jobs(statuses: Iterable[Status]) -> Table:
    return _table(
        ("JOB", "STATE", "ROUND", "NODES", "SIZE", "SPARES", "WAITING FOR"),
        (
            (
                printable(status.run_id),
                _colored(status.state),
                str(status.round or "-"),
                str(len(status.nodes) if status.round else len(status.spares)),
                _size(status),
                str(len(status.spares) if status.round else 0),
                _awaited(status),
            )
            for status in statuses
        ),
    )


def job(status: Status) -> RenderableType:
    """A few facts, then a row for each node."""
    facts = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in {
        "job": printable(status.run_id),
        "state": _colored(status.state) + _headline(status),
        "round": status.round and f"{status.round}, with a world size of {status.world_size}",
        "progress": status.commits is not None and f"commit {status.commits:,}",
        "checkpoint": Text(checkpoint_age(status), "red" * status.checkpoint_overdue),
        "report": status.report,
        "last change": _last_change(status),
        "replicas": printable(divergence(status)),
        "size": status.min_nodes and _size(status),
        "waiting for": _awaited(status),
    }.items():
        if value:
            facts.add_row(name, value if isinstance(value, Text) else Text(str(value)))
    roles = {
        **dict.fromkeys(status.nodes, "rejoined" if status.waiting_for else "member"),
        **dict.fromkeys(status.waiting_for, "awaited"),
        **(dict.fromkeys(status.stall.nodes, status.stall.reason) if status.stall else {}),
        **dict.fromkeys(status.gone, "gone"),
        **dict.fromkeys(status.spares, "spare" if status.round else "waiting"),
        **dict.fromkeys(set(status.incomplete) - set(status.waiting_for), "host incomplete"),
    }
    rows = [
        (
            "-" if node.rank is None else str(node.rank),
            printable(node.node_id),
            printable(node.host),
            _colored(roles[node]),
            " ".join(f"{printable(name)}={printable(text)}" for name, text in node.meta.items()),
        )
        for node in sorted(roles, key=lambda node: (node.rank is None, node.rank))
    ]
    rows += (
        ("-", printable(n.node_id or "-"), printable(n.host), _left_out(n.reason), "")
        for n in status.left_out
    )
    if not rows:
        return facts
    stacks = [Text(), Text(str(status.stall).partition("\n")[2])] if status.stall else []
    return Group(facts, "", _table(("RANK", "NODE", "HOST", "STATE", "META"), rows), *stacks)


def history(history: History) -> RenderableType:
    table = _table([name.upper() for name in past.COLUMNS], map(past.cells, history.rounds))
    above: list[RenderableType] = [table, ""] if history.rounds else []
    return Group(*above, *map(Text, [*past.summary(history), *past.details(history)]))


def _left_out(reason: str) -> Text:
    return Text(f"left out: {reason}", "red")


def _headline(status: Status) -> str:
    """After a collective's timeout, the first to rejoin is not the one that has hung."""
    if status.stall:
        return ": " + str(status.stall).partition("\n")[0]
    return f": {status.change}" if status.change else ""


def _last_change(status: Status) -> str:
    if not (status.last_change and status.round_began):
        return ""
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(status.round_began))
    ago = past.duration(time.time() - status.round_began)
    return f"{when} ({ago} ago): {printable(str(status.last_change))}"


def event(event: Event) -> Text:
    clock = time.strftime("%H:%M:%S", time.localtime(event.time))
    return Text.assemble(
        (f"{clock}.{int(event.time % 1 * 1000):03}  ", "dim"),
        (f"{event.kind:<10}", _STYLES.get(event.kind, "")),
        _node(event.node) if event.node else _happening(event),
    )


def _happening(event: Event) -> str:
    status = event.status
    name, ranks = f"job {status.run_id!r}", some([node.node_id for node in status.nodes])
    match event.kind:
        case "snapshot" if status.state == "absent":
            return f"there is no {name} yet"
        case "snapshot":
            round = f" in round {status.round}: {ranks}" if status.nodes else ""
            awaited = _awaited(status)
            return f"{name} is {status.state}{round}" + (awaited and f"; waiting for {awaited}")
        case "started":
            return f"a run of size {_size(status)}"
        case "resized":
            return f"to a size of {_size(status)}"
        case "round":
            return f"{status.round}, with a world size of {status.world_size}: {ranks}"
        case "stalled":
            return str(status.stall or "no longer")
        case "changed":
            return f"round {status.round} is {status.state}"
        case _:
            return f"the run of {name}"


def _node(node: Node) -> str:
    rank = "" if node.rank is None else f" (rank {node.rank})"
    return printable(node.node_id) + rank + (node.host and f" on {printable(node.host)}")


def _size(status: Status) -> str:
    hosts = f", {status.nodes_per_host} to a host" if status.nodes_per_host else ""
    if status.min_nodes == status.max_nodes:
        return f"{status.min_nodes or '-'}{hosts}"
    steps = f" in steps of {status.node_unit}" if status.node_unit > 1 else ""
    return f"{status.min_nodes} to {status.max_nodes}{steps}{hosts}"


def _awaited(status: Status) -> str:
    """What holds up the next round."""
    if status.state in ("absent", "finished", "abandoned"):
        return ""
    parts = []
    if status.stall and not status.waiting_for:
        parts.append(f"{some([node.node_id for node in status.stall.nodes])} in a collective")
    if status.waiting_for:
        parts.append(f"{some([node.node_id for node in status.waiting_for])} to rejoin")
    lacking = status.min_nodes - len(status.nodes + status.spares) + len(status.incomplete)
    if lacking > 0 and status.nodes_per_host:
        count = -(-lacking // status.nodes_per_host)
        names = some(dict.fromkeys(node.host for node in status.incomplete))
        parts.append(
            f"{count} more whole host{'s' * (count > 1)}" + (names and f" (incomplete: {names})")
        )
    elif lacking > 0:
        parts.append(f"{lacking} more node{'s' * (lacking > 1)}")
    elif status.state == "forming":
        parts.append("the last call")
    return ", and ".join(parts)


def _table(head: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    table = Table(*(Column(name, overflow="fold") for name in head), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return table


def _colored(word: str) -> Text:
    return Text.assemble((word, _STYLES.get(word, "")))

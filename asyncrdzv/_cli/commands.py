"""The commands that talk to etcd. Each is named as on the command line."""

import asyncio
import json
from argparse import Namespace
from contextlib import aclosing

import attrs
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from asyncrdzv._cli import views
from asyncrdzv._etcd import parse_url
from asyncrdzv._job import Job, Status, list_jobs
from asyncrdzv._rendezvous.reports import some
from asyncrdzv._runtime.text import printable, redacted
from asyncrdzv.errors import ConfigError, RendezvousError


async def status(args: Namespace) -> None:
    if args.run_id is None:
        await _status_of_all(args)
        return
    found = await _job(args).status()
    if found.state == "absent":
        raise RendezvousError(
            f"there is no job {args.run_id!r} at {parse_url(args.url)}; "
            "`asyncrdzv status` lists the jobs, and `asyncrdzv history` shows one that has ended"
        )
    _report(args, attrs.asdict(found), views.job(found))


async def _status_of_all(args: Namespace) -> None:
    jobs = await list_jobs(args.url, timeout=args.timeout)
    # One damaged job must not hide the rest.
    results = await asyncio.gather(*(job.status() for job in jobs), return_exceptions=True)
    found = [each for each in results if isinstance(each, Status) and each.state != "absent"]
    errors = [each for each in results if isinstance(each, BaseException)]
    if found or not errors:
        shown = views.jobs(found) if found else f"no jobs at {parse_url(args.url)}"
        _report(args, [attrs.asdict(each) for each in found], shown)
    if errors:
        raise errors[0]


async def watch(args: Namespace) -> None:
    console = _console()
    table = console.is_terminal and not args.json
    latest: Status | None = None

    def below() -> RenderableType:
        return Group("", views.job(latest)) if latest and latest.nodes + latest.spares else ""

    # On a terminal, the job's table stays below the lines that scroll.
    live = Live(console=console, get_renderable=below, redirect_stdout=False)
    try:
        if table:
            live.start()
        async with aclosing(_job(args).events()) as events:
            async for event in events:
                latest = event.status
                if args.json:
                    print(_json(attrs.asdict(event)), flush=True)
                else:
                    console.print(views.event(event), soft_wrap=True)
    finally:
        live.stop()


async def history(args: Namespace) -> None:
    found = await _job(args).history()
    if not (found.rounds or found.failed_checks):
        raise RendezvousError(
            f"there is no history of a job {args.run_id!r} at {parse_url(args.url)}; it begins "
            "with the first round, and is kept for a week after the last"
        )
    _report(args, attrs.asdict(found), views.history(found))


async def drain(args: Namespace) -> None:
    job, node_ids = _job(args), [args.node_id]
    if args.host is not None:
        node_ids = _on_host(await job.status(), args.host)
    # All at once, so that they go in one regroup, and none takes another's place.
    results = await asyncio.gather(*map(job.drain, node_ids), return_exceptions=True)
    if errors := [each for each in results if each]:
        raise errors[0]
    done = {"run_id": args.run_id, "draining": node_ids}
    _report(args, done, f"asked {some(list(map(repr, node_ids)))} to leave job {args.run_id!r}")


def _on_host(status: Status, host: str) -> list[str]:
    nodes = status.spares + status.nodes
    if found := [each.node_id for each in nodes if each.host.lower() == host.strip().lower()]:
        return found
    hosts = some(sorted({each.host for each in nodes}))
    raise RendezvousError(
        f"job {status.run_id!r} has no node on host {host!r}; "
        + (f"its hosts are {hosts}" if nodes else "it has no nodes")
    )


async def resize(args: Namespace) -> None:
    if args.min_nodes is None and args.max_nodes is None:
        raise ConfigError("resize needs --min-nodes, --max-nodes or both")
    await _job(args).resize(min_nodes=args.min_nodes, max_nodes=args.max_nodes)
    now = await _job(args).status()
    done = {"run_id": args.run_id, "min_nodes": now.min_nodes, "max_nodes": now.max_nodes}
    _report(args, done, f"job {args.run_id!r} now takes {now.min_nodes} to {now.max_nodes} nodes")


async def checkpoint(args: Namespace) -> None:
    path = await _job(args).checkpoint()
    _report(args, {"run_id": args.run_id, "checkpoint": path}, printable(path))


async def evict(args: Namespace) -> None:
    await _job(args).evict(args.node_id)
    done = {"run_id": args.run_id, "evicted": args.node_id}
    _report(args, done, f"evicted {args.node_id!r} from job {args.run_id!r}")


async def finish(args: Namespace) -> None:
    await _job(args).finish(args.linger)
    _report(args, {"run_id": args.run_id, "finished": True}, f"finished job {args.run_id!r}")


async def reset(args: Namespace) -> None:
    job = _job(args)
    # Asked of the list, since the status of a damaged job is an error.
    known = any(
        job.run_id == each.run_id for each in await list_jobs(args.url, timeout=args.timeout)
    ) or bool((await job.history()).rounds)
    try:
        await job.reset(force=args.force)
    except RendezvousError as error:
        if type(error) is RendezvousError and not args.force:
            raise RendezvousError(f"{error} (--force)") from None
        raise
    name = redacted(repr(args.run_id))
    said = f"deleted job {name}" if known else f"there is no job {name}, so nothing was deleted"
    _report(args, {"run_id": args.run_id, "deleted": known}, said)


def _job(args: Namespace) -> Job:
    return Job(args.url, args.run_id, timeout=args.timeout)


def _report(args: Namespace, data: object, shown: RenderableType) -> None:
    if args.json:
        print(_json(data, indent=2), flush=True)
    else:
        _console().print(Text(shown) if isinstance(shown, str) else shown)


def _json(data: object, indent: int | None = None) -> str:
    """A reported loss may be NaN, for which JSON has no number. It becomes the text "NaN"."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=str), indent=indent)


class _Console(Console):
    """A console that leaves a closed pipe to `main`."""

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a refusal.


def _console() -> Console:
    console = _Console()
    if not console.is_terminal:
        console.width = 10_000  # A line for each row, for grep.
    return console

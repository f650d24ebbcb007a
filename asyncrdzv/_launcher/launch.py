"""Sets the launcher up, runs one of its modes, and turns the outcome into an exit code."""

import contextlib
import logging
import os
import signal
import sys
import uuid
from collections.abc import AsyncIterator

import anyio

from asyncrdzv._agent.conf import check_private_etcd, read_conf, warn_of_no_id
from asyncrdzv._etcd import parse_url
from asyncrdzv._launcher.context import StopRequest, run_in_context
from asyncrdzv._launcher.devices import count_workers
from asyncrdzv._launcher.failure import HostFailedError
from asyncrdzv._launcher.in_process import InProcess
from asyncrdzv._launcher.options import Options
from asyncrdzv._launcher.restarting import Restarting
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._local import LocalEtcd
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.text import redacted
from asyncrdzv.errors import ConfigError, RendezvousError

FAILED, BAD_INPUT = 1, 2


def launch(options: Options) -> int:
    _log_to_stderr()
    status, complaint = 0, None
    try:
        status = anyio.run(_run, options)
    except* (HostFailedError, RendezvousError) as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        status = BAD_INPUT if isinstance(error, ConfigError) else FAILED
        complaint = redacted(str(error)) if isinstance(error, RendezvousError) else str(error)
    bridge.stop()  # So that nothing is logged after the final message.
    if complaint:
        print(f"asyncrdzv: {complaint}", file=sys.stderr)
    return status


async def _run(options: Options) -> int:
    stop = StopRequest()

    async def listen(signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            log.warning("got %s; stopping the workers, and leaving", number.name)
            stop.make(number)

    with anyio.open_signal_receiver(*options.signals) as signals:
        await first_of(lambda: _run_mode(options, stop), lambda: listen(signals))
    return 128 + stop.signal if stop.signal else 0


async def _run_mode(options: Options, stop: StopRequest) -> None:
    conf = read_conf(options.endpoint, {"timeout": 900, **options.conf})  # torchrun's default.
    if not conf.url:
        check_private_etcd(options.nnodes[1])
    run_id = options.run_id or ("none" if conf.url else str(uuid.uuid4()))
    size = await first_of(lambda: count_workers(options.nproc_per_node), stop.wait)
    if size is None:
        return
    if options.shown and min(options.shown) >= size:
        log.warning("--local-ranks-filter names none of the %d workers, so none is shown", size)
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        log.warning("each worker gets OMP_NUM_THREADS=1; set that variable to give them more")
        os.environ["OMP_NUM_THREADS"] = "1"

    async with contextlib.AsyncExitStack() as stack:
        url = conf.url or (await stack.enter_async_context(LocalEtcd())).url
        job = JobHandle(parse_url(url), run_id)
        if conf.url and run_id == "none":
            warn_of_no_id(job.url)
        mode = InProcess if options.in_process else Restarting
        await run_in_context(
            lambda context: mode(context).run(),
            options=options,
            conf=conf,
            url=url,
            job=job,
            size=size,
            stop=stop,
        )


def _log_to_stderr() -> None:
    level = os.environ.get("LOGLEVEL", "").strip().upper() or "WARNING"
    if level not in logging.getLevelNamesMapping():
        raise ConfigError(f"LOGLEVEL must be DEBUG, INFO, WARNING or ERROR, not {level!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    log.addHandler(handler)
    log.setLevel(level)

"""Sets the launcher up, runs one of its modes, and turns the outcome into an exit code."""

import functools
import logging
import os
import signal
import sys
import uuid
from collections.abc import AsyncIterator

import anyio
import attrs

from asyncrdzv._agent.conf import Conf, check_private_etcd, read_conf, warn_of_no_id
from asyncrdzv._etcd import parse_url
from asyncrdzv._launcher.context import StopRequest, run_in_context
from asyncrdzv._launcher.devices import bind_cpus, count_workers
from asyncrdzv._launcher.failure import HostFailedError, first_error
from asyncrdzv._launcher.in_process import InProcess
from asyncrdzv._launcher.options import Options
from asyncrdzv._launcher.own_etcd import SharedEtcdUser, with_private_etcd
from asyncrdzv._launcher.restarting import Restarting
from asyncrdzv._launcher.waiting import first_of
from asyncrdzv._rendezvous import JobHandle
from asyncrdzv._runtime import bridge, log
from asyncrdzv._runtime.text import redacted
from asyncrdzv.errors import ConfigError, RendezvousError

FAILED, BAD_INPUT = 1, 2
#: Kubeflow sets these for the host, and they would mislead a worker that has no rank yet.
_OTHERS_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def launch(options: Options) -> int:
    _log_to_stderr()
    status, complaint = 0, None
    try:
        status = anyio.run(_run, options)
    except* (HostFailedError, RendezvousError) as errors:
        error = first_error(errors)
        status = BAD_INPUT if isinstance(error, ConfigError) else FAILED
        complaint = redacted(str(error)) if isinstance(error, RendezvousError) else str(error)
    bridge.stop()  # So that nothing is logged after the final message.
    if complaint:
        print(f"asyncrdzv: {complaint}", file=sys.stderr)
    return status


async def _run(options: Options) -> int:
    stop = StopRequest()

    async def listen(signals: AsyncIterator[signal.Signals]) -> None:
        heard = False
        async for number in signals:
            log.warning("got %s; stopping the workers, and leaving", number.name)
            stop.make(number)
            if heard:
                stop.repeated.set()
            heard = True

    with anyio.open_signal_receiver(*options.signals) as signals:
        await first_of(lambda: _run_mode(options, stop), lambda: listen(signals))
    return 128 + stop.signal if stop.signal else 0


async def _run_mode(options: Options, stop: StopRequest) -> None:
    conf = read_conf(options.endpoint, {"timeout": 900, **options.conf})  # torchrun's default.
    if not conf.url:
        check_private_etcd(options.nnodes[1])
    # Two jobs of one host each that name the same port must not take each other for spares.
    is_alone = not conf.url or (options.shared_etcd and options.nnodes[1] == 1)
    run_id = options.run_id or (str(uuid.uuid4()) if is_alone else "none")
    for name in _OTHERS_VARIABLES:
        os.environ.pop(name, None)
    work = functools.partial(_work, options, conf, run_id, stop)
    if not conf.url:
        await with_private_etcd(work)
    elif options.shared_etcd:
        await SharedEtcdUser(options, conf, run_id, stop).run(functools.partial(work, conf.url))
    else:
        if run_id == "none":
            warn_of_no_id(parse_url(conf.url))
        await work(conf.url)


async def _work(options: Options, conf: Conf, run_id: str, stop: StopRequest, url: str) -> None:
    job = JobHandle(parse_url(url), run_id)
    size = await first_of(lambda: count_workers(options.nproc_per_node), stop.wait)
    if size is None:
        return
    if options.numa_binding:
        options = attrs.evolve(options, cpus=await bind_cpus(options.numa_binding, size))
    if options.shown and min(options.shown) >= size:
        log.warning("--local-ranks-filter names none of the %d workers, so none is shown", size)
    if size > 1 and "OMP_NUM_THREADS" not in os.environ:
        log.warning("each worker gets OMP_NUM_THREADS=1; set that variable to give them more")
        os.environ["OMP_NUM_THREADS"] = "1"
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

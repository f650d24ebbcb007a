"""`asyncrdzv metrics`: the jobs under a prefix, for Prometheus."""

import asyncio
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from asyncrdzv._cli.serve import resolve, until_told_to_end
from asyncrdzv._etcd import parse_url
from asyncrdzv._job import History, Job, Status, list_jobs
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import timeout_seconds
from asyncrdzv.errors import ConfigError, RendezvousError


def serve_metrics(url: str, host: str, port: int, timeout: float) -> None:
    address, registry = resolve(host), CollectorRegistry()
    registry.register(JobsCollector(url, timeout))
    with until_told_to_end():
        try:
            server, thread = start_http_server(port, str(address), registry)
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}, port {port}: {error}") from None
        print(f"asyncrdzv: serving the jobs at {parse_url(url)} until Ctrl-C", file=sys.stderr)
        shown = f"[{address}]" if address.version == 6 else address
        print(f"http://{shown}:{server.server_port}/metrics", flush=True)
        thread.join()


class _Totals:
    """One job's counters. They only grow, though the history forgets its oldest rounds."""

    def __init__(self) -> None:
        self.regroups: Counter[str] = Counter()
        self.seconds_lost = 0.0
        #: What has been counted as lost for each round that has been followed by another.
        self._counted: dict[int, float] = {}

    def update(self, history: History) -> None:
        counted = {}
        for past in history.rounds:
            if past.seconds_lost is None:
                continue
            if past.fencing_token not in self._counted:
                self.regroups[past.endings[0].reason if past.endings else "died"] += 1
            before = self._counted.get(past.fencing_token, 0)
            counted[past.fencing_token] = max(before, past.seconds_lost)
            self.seconds_lost += counted[past.fencing_token] - before
        self._counted = counted


class JobsCollector(Collector):
    """Reads etcd at each scrape. An etcd that does not answer is a figure, and not an error."""

    def __init__(self, url: str, timeout: float) -> None:
        parse_url(url)
        self._url, self._timeout = url, timeout_seconds("timeout", timeout)
        self._scraping = threading.Lock()
        self._totals: defaultdict[str, _Totals] = defaultdict(_Totals)

    def collect(self) -> Iterator[Metric]:
        with self._scraping:
            try:
                statuses, up = asyncio.run(self._read()), 1
            except RendezvousError as error:
                log.warning("%s", error)
                statuses, up = [], 0
            yield GaugeMetricFamily("asyncrdzv_up", "Whether etcd has answered.", value=up)
            yield from self._families(statuses)

    async def _read(self) -> list[Status]:
        jobs = await list_jobs(self._url, timeout=self._timeout)
        for gone in self._totals.keys() - {job.run_id for job in jobs}:
            del self._totals[gone]
        return [status for status in await asyncio.gather(*map(self._read_job, jobs)) if status]

    async def _read_job(self, job: Job) -> Status | None:
        try:
            status, history = await job.status(), await job.history()
        except RendezvousError as error:  # One damaged job must not hide the rest.
            log.warning("%s", error)
            return None
        self._totals[job.run_id].update(history)
        return status

    def _families(self, statuses: list[Status]) -> Iterator[Metric]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"asyncrdzv_{name}", text, labels=["run_id"])

        size = gauge("world_size", "The ranks of the present round that are still there.")
        spares = gauge("spares", "The nodes that wait without a rank.")
        stall = gauge("stall_seconds", "How long ranks have waited for a hung one, or 0.")
        commits = gauge("commits", "How far run_elastic has come.")
        age = gauge("checkpoint_age_seconds", "How long ago the last checkpoint was written.")
        overdue = gauge("checkpoint_overdue", "Whether the next should have come by now.")
        reported = GaugeMetricFamily(
            "asyncrdzv_report", "The latest numbers from state.report.", labels=["run_id", "name"]
        )
        lost = CounterMetricFamily(
            "asyncrdzv_lost_seconds", "The time that regroups have cost.", labels=["run_id"]
        )
        regroups = CounterMetricFamily(
            "asyncrdzv_regroups", "Regroups, by their first cause.", labels=["run_id", "cause"]
        )
        for status in statuses:
            job, totals = [status.run_id], self._totals[status.run_id]
            size.add_metric(job, len(status.nodes))
            spares.add_metric(job, len(status.spares))
            stall.add_metric(job, status.stall.seconds if status.stall else 0)
            if status.commits is not None:
                commits.add_metric(job, status.commits)
                overdue.add_metric(job, int(status.checkpoint_overdue))
            if status.checkpoint_time:
                age.add_metric(job, max(0, time.time() - status.checkpoint_time))
            for name, number in status.report.values.items() if status.report else ():
                reported.add_metric([*job, name], number)
            lost.add_metric(job, totals.seconds_lost)
            for cause, count in sorted(totals.regroups.items()):
                regroups.add_metric([*job, cause], count)
        yield from (size, spares, stall, commits, age, overdue, reported, lost, regroups)

"""A node's copy of `control/`, kept by its one watch, and whether the node's own key is there."""

import asyncio

from asyncrdzv._etcd import FullError, KeyValue, Reply, Watch, ops
from asyncrdzv._protocol.records import Member, Ousted, decode
from asyncrdzv._rendezvous.admission import check_not_evicted, evicted_error
from asyncrdzv._rendezvous.site import Site
from asyncrdzv._runtime import log
from asyncrdzv._runtime.time import NEVER, Deadline, Signal


class Control:
    """`advance` and `take` raise `EvictedError` once the node has been evicted."""

    def __init__(self, site: Site, me: Member, pause: float) -> None:
        """`pause` is the time between reads that a full etcd refuses."""
        self._site = site
        self._me = me
        self._pause = pause
        self._member = site.keys.member(me.node_id)
        self._in_doubt = False
        self._news = Signal()
        self._watch = Watch(site.connection, site.control, self._news.notify)
        self.keys: dict[bytes, KeyValue] = {}
        #: Whether the node had its key at the last list.
        self.registered = False

    def close(self) -> None:
        self._watch.close()

    async def watching(self, deadline: Deadline) -> None:
        """Wait for the watch to stand, so that the next reply can serve as the first list."""
        await self._news.until(lambda: self._watch.news, deadline)
        if not self._watch.failed:  # etcd gives a request a more exact reason than a watch.
            self._watch.take()

    def doubt(self) -> None:
        """Something suggests that the node's key has gone. A list will decide."""
        self._in_doubt = True
        self._news.notify()

    async def advance(self) -> None:
        """Wait for news, and take it in."""
        await self._news.until(lambda: self._watch.news or self._in_doubt)
        updates = self._watch.take()
        for kv, deleted in updates or ():
            if deleted:
                self.keys.pop(kv.key, None)
            elif kv.key == self._site.keys.ousted:
                self._hear(decode(Ousted.load, kv.key, kv.value))
            else:
                self.keys[kv.key] = kv
        if updates is None or self._in_doubt:
            self._in_doubt = False
            self.take(await self._list())

    def take(self, reply: Reply) -> None:
        """Start over from a list of `control/` and the node's key."""
        self._watch.listed(reply.revision)
        self.keys = listed = reply.by_key()
        check_not_evicted(self._site, listed, self._me.node_id, self._me.registration)
        holder = listed.get(self._member)
        self.registered = holder is not None and holder.lease == self._me.registration

    async def _list(self) -> Reply:
        site = self._site
        eviction = site.keys.evicted(self._me.registration)
        reads = [ops.get(each) for each in (site.control, self._member, eviction)]
        while True:
            try:
                return await site.connection.read(*reads, deadline=NEVER)
            except FullError as error:  # Older etcds refuse even reads. That must end no round.
                log.error("%s: %s", site, error)
                await asyncio.sleep(self._pause)

    def _hear(self, notice: Ousted) -> None:
        if notice.how == "reset" or self._me.registration in notice.registrations:
            if notice.how != "straggled":
                raise evicted_error(self._site, self._me.node_id, notice.how)
            self._in_doubt = True

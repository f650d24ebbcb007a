"""Reads a rank's share of each step from its lanes, in this process or in workers."""

import contextlib
import copyreg
import io
import itertools
import pickle
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from asyncrdzv._runtime import log
from asyncrdzv.torch import _compat
from asyncrdzv.torch._c10d.hangs import hang_detector
from asyncrdzv.torch._data import workers
from asyncrdzv.torch._data.lane import LaneReader, Lanes, Place
from asyncrdzv.torch._data.sample_bytes import sample_bytes
from asyncrdzv.torch._data.shares import Share
from asyncrdzv.torch._randomness import RandomState
from asyncrdzv.torch._tensors.packing import has_plain_memory

_SLOW_SECONDS = 3.0


class Piece(NamedTuple):
    """What one lane gives to a share, and the lane's place behind that."""

    lane: int
    samples: list[Any]
    place: Place


class ShareReader:
    """The steps from `step` on. A lane is opened when the share first draws from it.

    The workers divide the lanes among them. Each sends as many steps at once as there are workers,
    which makes one message for each step, as in a `DataLoader`.
    """

    def __init__(
        self, lanes: Lanes, share: Share, places: Mapping[int, Place], step: int, num_workers: int
    ) -> None:
        self.share, self.step, self._places = share, step, places
        self._unopened, self._has_warned = set(share.own_lanes), False
        self._workers = min(num_workers, len(share.own_lanes))
        self._ready: list[list[Piece]] = []
        steps = _Steps(lanes, share, places, step, self._workers)
        if self._workers:
            # With a generator of its own, it draws none of the training's random numbers.
            loader = DataLoader(
                steps,
                None,
                num_workers=self._workers,
                collate_fn=list,
                generator=torch.Generator(),
            )
            self._messages = workers.start(loader)
            # In a cycle of garbage its queues would close first, and each worker take 5 s to end.
            weakref.finalize(self, id, self._messages)
        else:
            self._steps = steps.read(share.own_lanes)

    def read(self) -> list[Piece]:
        if not self._ready:
            with self._opening() if self._unopened else contextlib.nullcontext():
                self._ready = self._receive() if self._workers else [next(self._steps)]
        self.step += 1
        return self._ready.pop(0)

    def _receive(self) -> list[list[Piece]]:
        messages = itertools.islice(self._messages, self._workers)
        steps = zip(*messages, strict=True)
        return [[piece for data in step for piece in pickle.loads(data)] for step in steps]

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        """The time in which lanes are opened is no hang. If a replay takes long, say so."""
        steps = range(self.step, self.step + max(self._workers, 1))
        parts = (part for step in reversed(steps) for part in self.share.parts(step))
        starts = {part.lane: part.start for part in parts if part.lane in self._unopened}
        self._unopened -= starts.keys()
        count = sum(at - _place_before(self._places, lane, at).start for lane, at in starts.items())
        with contextlib.ExitStack() as stack:
            if starts:
                stack.enter_context(hang_detector.busy())
            if count and not self._has_warned:
                timer = threading.Timer(_SLOW_SECONDS, self._warn, [count, sorted(starts)])
                timer.start()
                stack.callback(timer.cancel)
            yield

    def _warn(self, count: int, lanes: list[int]) -> None:
        self._has_warned = True
        log.warning(
            "ElasticStream is replaying %d samples of the lanes %s to resume at step %d, which "
            "takes long. A lane with state_dict and load_state_dict resumes near its place, and "
            "any other from the start of its epoch",
            *(count, lanes, self.step),
        )


class _Steps(IterableDataset[list[bytes]]):
    """The steps of some lanes. A loop over it is a worker's."""

    def __init__(
        self, lanes: Lanes, share: Share, places: Mapping[int, Place], first: int, workers: int
    ) -> None:
        self._lanes, self._share, self._places = lanes, share, places
        self._first, self._workers = first, workers

    def read(self, own: Sequence[int]) -> Iterator[list[Piece]]:
        readers: dict[int, LaneReader] = {}
        generators = RandomState.capture()
        for step in itertools.count(self._first):
            pieces = []
            for lane, start, stop in self._share.parts(step):
                if lane in own:
                    if lane not in readers:
                        place = _place_before(self._places, lane, start)
                        readers[lane] = LaneReader(self._lanes, lane, place)
                    pieces.append(Piece(lane, *readers[lane].read(start, stop)))
            for piece in pieces:
                readers[piece.lane].check_unchanged()
            if step == self._first and RandomState.capture().drawn_since(generators):
                log.warning(
                    "ElasticStream's source uses a global random generator. If its samples depend "
                    "on that, the first regroup or restart raises StateMismatchError. Give each "
                    "lane its own, such as numpy.random.default_rng([lane, epoch])"
                )
            yield pieces

    def __iter__(self) -> Iterator[list[bytes]]:
        # A dataset that saw itself in a worker would split the lane, and give only a part of it.
        worker, lanes, count = _compat.hide_worker(), self._share.own_lanes, self._workers
        steps = self.read(lanes[len(lanes) * worker // count : len(lanes) * (worker + 1) // count])
        while True:
            yield [_dump(step) for step in itertools.islice(steps, count)]


def _place_before(places: Mapping[int, Place], lane: int, position: int) -> Place:
    place = places.get(lane, Place())
    return place if place.position <= position else Place()


def _dump(message: Any) -> bytes:
    """Tensors go by value. torch would make a file of shared memory for each one of each sample."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(message)
    return file.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not has_plain_memory(tensor):
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return _make_tensor, (bytearray(sample_bytes(tensor)), tensor.dtype, tuple(tensor.shape))


def _make_tensor(memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.frombuffer(memory, dtype=dtype)
    return tensor if len(shape) == 1 else tensor.view(shape)

"""Reads one lane of a stream through its epochs, from any place in it."""

import base64
import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cloudpickle
import torch
from attrs import frozen
from xxhash import xxh3_64_intdigest, xxh32_intdigest

from asyncrdzv.errors import ConfigError, StateMismatchError
from asyncrdzv.torch._data import hugging_face
from asyncrdzv.torch._data.sample_bytes import sample_bytes
from asyncrdzv.torch._tensors.tree import check_loadable, dumps, loads, map_leaves

#: A lane is asked for its state after about so many samples, but only between two buffers.
_STATE_INTERVAL = 500


class Place(NamedTuple):
    """A way back to `position` in a lane: open it at `start`, and read what lies between again.

    Both count the lane's samples through all epochs. Any earlier place leads to the same samples,
    only more slowly.
    """

    epoch: int = 0
    start: int = 0
    position: int = 0
    #: Of the samples from `start` to `position`
    checksum: int = 0
    #: The lane's own state at `start`, or nothing if that is where the epoch begins
    state: str = ""


@frozen
class Lanes:
    """All that decides which samples the lanes have."""

    source: Any
    count: int
    shuffle_buffer: int
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        """For workers that are not forked. A source is often a lambda, which pickle refuses."""
        return _unpickle, (
            cloudpickle.dumps(self.source),
            self.count,
            self.shuffle_buffer,
            self.seed,
        )

    def open(self, lane: int, epoch: int) -> Any:
        if hugging_face.is_dataset(self.source):
            return hugging_face.shard(self.source, lane, self.count, epoch)
        opened = self.source(lane, self.count, epoch)
        if hugging_face.is_dataset(opened):
            return hugging_face.shard(opened, 0, 1, opened.epoch)
        return opened


class LaneReader:
    """One open lane. Making it reads up to `place`, and checks that the samples are the same."""

    def __init__(self, lanes: Lanes, lane: int, place: Place) -> None:
        self._samples, self._position = _samples(lanes, lane, place), place.start
        if place.position > place.start:
            _, found = self.read(place.position - 1, place.position)
            if found.checksum != place.checksum:
                raise StateMismatchError(
                    f"lane {lane} has other samples in epoch {place.epoch} than it had before. "
                    "Use the same data on all nodes and in all runs, draw the source's random "
                    "numbers from a seed made of the lane and the epoch, and have a lane's "
                    "state_dict count a sample before that is yielded"
                )

    def read(self, start: int, stop: int) -> tuple[list[Any], Place]:
        """Some samples, which lie after all that were read before, and the place behind them."""
        rows = list(itertools.islice(self._samples, start - self._position, stop - self._position))
        self._position = stop
        _, (epoch, first, state), checksum = rows[-1]
        return [row[0] for row in rows], Place(epoch, first, stop, checksum, state)


def _unpickle(source: bytes, *numbers: int) -> Lanes:
    return Lanes(cloudpickle.loads(source), *numbers)


def _samples(
    lanes: Lanes, lane: int, place: Place
) -> Iterator[tuple[Any, tuple[int, int, str], int]]:
    """Each sample, with the `epoch`, `start`, `state` and `checksum` of the place behind it."""
    position, state, checksum = place.start, place.state, 0
    mark = place.epoch, position, state
    buffer = max(lanes.shuffle_buffer, 1)
    for epoch in itertools.count(place.epoch):
        first, states = position, deque([(position, state)])
        samples = _open(lanes, lane, epoch, state)
        if hasattr(samples, "state_dict") and hasattr(samples, "load_state_dict"):
            interval = max(_STATE_INTERVAL // buffer, 1) * buffer
            samples = _noting_states(samples, first, interval, states)
        if buffer > 1:
            samples = _shuffled(iter(samples), buffer, f"{lanes.seed}/{lane}", first)
        for sample in samples:
            if states and states[0][0] == position:
                _, newest = states.popleft()
                if position >= place.position:  # Up to there, the saved checksum is made again.
                    mark, checksum = (epoch, position, newest), 0
            position += 1
            checksum = xxh3_64_intdigest(sample_bytes(sample), checksum) >> 1
            yield sample, mark, checksum
        if position == first and not state:
            raise (StateMismatchError if position < place.position else ConfigError)(
                f"lane {lane} of {lanes.count} is empty in epoch {epoch}; the source must give a "
                "new iterable with at least one sample for each lane and epoch, so use fewer lanes"
            )
        state = ""


def _open(lanes: Lanes, lane: int, epoch: int, state: str) -> Any:
    opened = lanes.open(lane, epoch)
    if state and not hasattr(opened, "load_state_dict"):
        raise StateMismatchError(
            f"lane {lane} was saved with a state, and now has no load_state_dict; use the same "
            "source as in the run that saved it"
        )
    if state:
        opened.load_state_dict(loads(zlib.decompress(base64.b64decode(state))))
    return opened


def _noting_states(
    lane: Any, first: int, interval: int, states: deque[tuple[int, str]]
) -> Iterator[Any]:
    """The lane's samples. Every `interval`, its position and its state are added to `states`."""
    for count, sample in enumerate(lane, 1):
        if count == 1 and not first:
            _state_of(lane)  # One that no resume could load is refused before the first step.
        yield sample
        if count % interval == 0:
            states.append((first + count, _state_of(lane)))


def _state_of(lane: Any) -> str:
    """As text, which a commit need not walk through, and the lane cannot change any more."""
    state = lane.state_dict()
    check_loadable(state, f"the state_dict of a lane, a {type(lane).__name__},")
    data = dumps(map_leaves(state, lambda leaf: leaf))
    return base64.b64encode(zlib.compress(data, 1)).decode()


def _shuffled(samples: Iterator[Any], size: int, seed: str, first: int) -> Iterator[Any]:
    """Shuffle each `size` samples. One buffer fills as the last empties, so reading is steady."""
    full: list[Any] = []
    for start in itertools.count(first, size):
        filling = []
        for sample in itertools.islice(samples, size):
            filling.append(sample)
            if full:
                yield full.pop()
        yield from reversed(full)
        generator = torch.Generator().manual_seed(xxh32_intdigest(f"{seed}/{start}".encode()))
        order = torch.randperm(len(filling), generator=generator, device="cpu")
        full = [filling[index] for index in order.tolist()]
        if len(full) < size:
            break
    yield from reversed(full)

"""Reads one lane of a stream through its epochs, from any place in it."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch
from attrs import frozen
from xxhash import xxh32_intdigest, xxh64_intdigest

from asyncrdzv.errors import ConfigError, StateMismatchError
from asyncrdzv.torch._data import hugging_face, lane_state
from asyncrdzv.torch._data.sample_bytes import sample_bytes

#: A lane is asked for its state after about so many samples, but only between two buffers.
_STATE_INTERVAL = 500
#: A checksum is a polynomial of the samples' hashes. Saved states have it, so these never change.
_FACTOR, _MASK = 0x100000001B3, 2**63 - 1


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
        if isinstance(opened, str | Mapping | None):
            raise ConfigError(
                f"the source must return an iterable of samples, not a {type(opened).__name__}"
            )
        return opened


class LaneReader:
    """One open lane. Making it reads up to `place`, and checks that the samples are the same."""

    def __init__(self, lanes: Lanes, lane: int, place: Place) -> None:
        self._lane = lane
        # A lane that counts a sample after its `yield` repeats that one. The checksum tells.
        for repeated in (0, 1) if place.state else (0,):
            self._samples, self._position = _samples(lanes, lane, place, repeated), place.start
            if place.position == place.start:
                return
            _, found = self.read(place.position - 1, place.position)
            if found.checksum == place.checksum:
                return
        raise StateMismatchError(
            f"lane {lane} has other samples in epoch {place.epoch} than it had before. Use the "
            "same data on all nodes and in all runs, give each lane a random generator of its own "
            "that is seeded from the lane and the epoch, and have a lane's state_dict keep all "
            "that its next samples depend on"
        )

    def read(self, start: int, stop: int) -> tuple[list[Any], Place]:
        """Some samples, which lie after all that were read before, and the place behind them."""
        rows = list(itertools.islice(self._samples, start - self._position, stop - self._position))
        self._position, self._first_read = stop, rows[0][:2]
        _, _, (epoch, first, state), checksum = rows[-1]
        return [row[0] for row in rows], Place(epoch, first, stop, checksum, state)

    def check_unchanged(self) -> None:
        """Refuse a source that has overwritten the first sample of the last `read`."""
        sample, digest = self._first_read
        if _hash(sample) != digest:
            raise ConfigError(
                f"a sample of lane {self._lane} changed after it was yielded, so the source reuses "
                "its array, tensor, list or dict; yield a copy"
            )


def _hash(sample: Any) -> int:
    """Not XXH3: on a Xeon with AVX-512, the source ran a quarter slower between calls of that."""
    return xxh64_intdigest(sample_bytes(sample))


def _unpickle(source: bytes, *numbers: int) -> Lanes:
    return Lanes(cloudpickle.loads(source), *numbers)


def _samples(
    lanes: Lanes, lane: int, place: Place, repeated: int
) -> Iterator[tuple[Any, int, tuple[int, int, str], int]]:
    """Each sample and its hash, with the `epoch`, `start`, `state` and `checksum` behind it.

    The first `repeated` samples after loading the place's state are left out.
    """
    position, state, checksum = place.start, place.state, 0
    mark = place.epoch, position, state
    buffer = max(lanes.shuffle_buffer, 1)
    for epoch in itertools.count(place.epoch):
        first, states = position, deque([(position, state)])
        opened = _open(lanes, lane, epoch, state)
        samples: Iterator[Any] = itertools.islice(opened, repeated if state else 0, None)
        if hasattr(opened, "state_dict") and hasattr(opened, "load_state_dict"):
            interval = max(_STATE_INTERVAL // buffer, 1) * buffer
            samples = _noting_states(opened, samples, first, interval, states)
        samples = ((sample, _hash(sample)) for sample in samples)
        if buffer > 1:
            samples = _shuffled(samples, buffer, f"{lanes.seed}/{lane}", first)
        for sample, digest in samples:
            if states and states[0][0] == position:
                _, newest = states.popleft()
                if position >= place.position:  # Up to there, the saved checksum is made again.
                    mark, checksum = (epoch, position, newest), 0
            position += 1
            checksum = (checksum * _FACTOR + digest) & _MASK
            yield sample, digest, mark, checksum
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
        lane_state.load(opened, state)
    return opened


def _noting_states(
    lane: Any, samples: Iterator[Any], first: int, interval: int, states: deque[tuple[int, str]]
) -> Iterator[Any]:
    """The lane's samples. Every `interval`, its position and its state are added to `states`."""
    for count, sample in enumerate(samples, 1):
        if count == 1 and not first:
            lane_state.dump(lane)  # One that no resume could load is refused before the first step.
        yield sample
        if count % interval == 0:
            states.append((first + count, lane_state.dump(lane)))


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

"""Which samples of which lanes are in a step, and in each rank's share of it. Pure arithmetic.

Picture a line of `batch_size * lanes` points, on which each lane has `batch_size` in a row. A step
draws every `lanes`-th point, and so draws evenly from the lanes. The next step draws the points
that are one lane further on, wrapping around. The ranks cut the line into equal stretches, so each
keeps to the same few lanes in all steps.

Saved states rest on which samples a step has, so that must never change.
"""

from typing import NamedTuple

from attrs import frozen


class Part(NamedTuple):
    """The samples `start` to `stop` of a lane, counted through all of its epochs."""

    lane: int
    start: int
    stop: int


@frozen
class Share:
    """One rank's share of every step."""

    batch_size: int
    lanes: int
    rank: int = 0
    ranks: int = 1

    @property
    def own_lanes(self) -> range:
        """The lanes that it may draw from."""
        first = self.rank * self.lanes // self.ranks
        return range(first, _ceil((self.rank + 1) * self.lanes, self.ranks))

    def drawn(self, lane: int, steps: int) -> int:
        """How many samples all ranks together draw from a lane in the first `steps` steps."""
        size, lanes = self.batch_size, self.lanes
        return _ceil((lane + 1) * size, lanes) - _ceil((lane + 1 - steps) * size, lanes)

    def parts(self, step: int) -> list[Part]:
        """The share of a step, by lane. One rank's after another, they are the global batch."""
        size, lanes, ranks = self.batch_size, self.lanes, self.ranks
        shift = step * size % lanes  # The global batch has the points `index * lanes + shift`.
        index = _ceil(self.rank * size * lanes - shift * ranks, lanes * ranks)
        end = _ceil((self.rank + 1) * size * lanes - shift * ranks, lanes * ranks)
        parts = []
        while index < end:
            lane = (index * lanes + shift) // size
            lane_end = _ceil((lane + 1) * size - shift, lanes)
            offset, stop = self.drawn(lane, step + 1) - lane_end, min(end, lane_end)
            parts.append(Part(lane, offset + index, offset + stop))
            index = stop
        return parts


def _ceil(number: int, divisor: int) -> int:
    return -(-number // divisor)

"""An endless stream of global batches that do not depend on the world size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import default_collate

from asyncrdzv.errors import ConfigError
from asyncrdzv.torch._data import hugging_face
from asyncrdzv.torch._data.lane import Lanes, Place
from asyncrdzv.torch._data.place import data_place
from asyncrdzv.torch._data.pooling import pool
from asyncrdzv.torch._data.sampler import samplers, whole
from asyncrdzv.torch._data.share_reader import ShareReader
from asyncrdzv.torch._data.shares import Share

_VERSION = 1
_FIELDS = ("lanes", "batch_size", "shuffle_buffer", "seed", "step")


class ElasticStream:
    """Draws each global batch evenly from some lanes, and gives this rank its share.

    A loop over it never ends, since a lane that ends begins its next epoch. Each step has the same
    samples at any world size. A batch counts when the loop gets it, and the next loop goes on from
    there.

    Args:
        source: A function `(lane, lanes, epoch)` that returns a new iterable, always with the same
            samples; or a `datasets.IterableDataset`, whose shards the lanes divide. If the
            iterable has `state_dict` and `load_state_dict`, a resume need not replay its epoch.
        batch_size: The samples in one step of all ranks together. At least the world size.
        lanes: How many there are. It stays the same for the whole training.
        shuffle_buffer: Shuffle each so many samples of a lane.
        seed: Fixes that shuffling.
        collate_fn: Makes a batch of a list of samples, in this process. By default, torch's.
        num_workers: The processes that read this rank's lanes ahead; at most one for each lane.
        num_replicas: The world size. By default that of the process group at the time, or 1.
        rank: This process's rank; give it together with `num_replicas`.

    Attributes:
        step: How many global batches have been taken.
        weight: For the last batch: this rank's share, over an even share. Multiply a mean loss by
            it, and DDP's average is the mean over the global batch.
    """

    def __init__(
        self,
        source: Callable[[int, int, int], Iterable[Any]] | Iterable[Any],
        batch_size: int,
        *,
        lanes: int,
        shuffle_buffer: int = 0,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.batch_size = whole("batch_size", batch_size, least=1)
        self.lanes = whole("lanes", lanes, least=1)
        self.shuffle_buffer = whole("shuffle_buffer", shuffle_buffer)
        self.seed, self.num_workers = whole("seed", seed), whole("num_workers", num_workers)
        if hugging_face.is_dataset(source):
            hugging_face.check_source(source, lanes)
        elif not callable(source):
            raise ConfigError(
                "source must be a function of (lane, lanes, epoch) or a datasets.IterableDataset, "
                f"not a {type(source).__name__}"
            )
        if collate_fn is not None and not callable(collate_fn):
            raise ConfigError(f"collate_fn must be a function, not a {type(collate_fn).__name__}")
        self.source, self.collate_fn = source, collate_fn
        self.num_replicas, self.rank = num_replicas, rank
        self._share()
        samplers.add(self)
        self.step, self.weight = 0, 1.0
        #: By lane: the places that all ranks know, and those that this rank has reached since.
        self._places: dict[int, Place] = {}
        self._reached: dict[int, Place] = {}
        self._reader: ShareReader | None = None

    def __iter__(self) -> Iterator[Any]:
        share = self._share(binding=True)
        if self.batch_size < share.ranks:
            raise ConfigError(
                f"a global batch of {self.batch_size} leaves some of the {share.ranks} ranks "
                "without a sample; batch_size must be at least the world size"
            )
        while True:
            yield (self.collate_fn or default_collate)(self._take(share))

    def state_dict(self) -> dict[str, Any]:
        """The settings and the place, as numbers and text. All ranks get the same.

        In a process group this is a collective, except under `run_elastic`, where the commits are.

        Raises:
            ConfigError: No other rank has called it for 30 seconds, or the ranks are at
                different steps.
        """
        fields = {name: getattr(self, name) for name in _FIELDS}
        news = [[lane, *self._abridged(lane, place)] for lane, place in self._reached.items()]
        if messages := pool([fields, news], is_split=self.num_replicas != 1):
            for rank, (theirs, _) in enumerate(messages):
                if theirs != messages[0][0]:
                    raise ConfigError(
                        f"the stream has {messages[0][0]} on rank 0, and {theirs} on rank {rank}; "
                        "make and load it alike on every rank, and take as many batches on each"
                    )
            self._adopt([row for _, rows in messages for row in rows])
        places = [[lane, *place] for lane, place in sorted(self._places.items())]
        return {"version": _VERSION, **fields, "places": places}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the place, `shuffle_buffer` and `seed` from `state_dict`, at any world size."""
        if (version := state_dict.get("version", _VERSION)) != _VERSION:
            raise ConfigError(
                f"the stream's state has version {version!r}, and this asyncrdzv reads "
                f"{_VERSION}; upgrade asyncrdzv"
            )
        if missing := [name for name in ("version", *_FIELDS, "places") if name not in state_dict]:
            raise ConfigError(f"not an ElasticStream's state: it lacks {', '.join(missing)}")
        lanes, batch_size, buffer, seed, step = (whole(name, state_dict[name]) for name in _FIELDS)
        if (lanes, batch_size) != (self.lanes, self.batch_size):
            raise ConfigError(
                f"the stream's state has lanes={lanes} and batch_size={batch_size}, and this "
                f"stream has lanes={self.lanes} and batch_size={self.batch_size}; its steps would "
                "have other samples, so keep both as they were"
            )
        self._places = {row[0]: Place(*row[1:6]) for row in state_dict["places"]}
        self.shuffle_buffer, self.seed, self.step = buffer, seed, step
        self._reached, self._reader = {}, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is at the same place, and opens the lanes for itself."""
        return vars(self) | {"_reached": dict(self._reached), "_reader": None}

    def _share(self, *, binding: bool = False) -> Share:
        if self.num_replicas is None and self.rank is None:
            place = data_place(binding=binding)
        else:
            place = whole("rank", self.rank), whole("num_replicas", self.num_replicas, least=1)
        if place[0] >= place[1]:
            raise ConfigError(f"rank must be below num_replicas ({place[1]}), not {place[0]}")
        return Share(self.batch_size, self.lanes, *place)

    def _take(self, share: Share) -> list[Any]:
        """This rank's samples of the next step. After an error, the lanes are opened anew."""
        reader, self._reader = self._reader, None
        if not (reader and reader.step == self.step and reader.share == share):
            lanes = Lanes(self.source, self.lanes, self.shuffle_buffer, self.seed)
            places = self._places | self._reached
            reader = ShareReader(lanes, share, places, self.step, self.num_workers)
        batch = []
        for lane, samples, place in reader.read():
            batch += samples
            self._reached[lane] = place
        self._reader, self.step = reader, reader.step
        self.weight = len(batch) * share.ranks / self.batch_size
        return batch

    def _abridged(self, lane: int, place: Place) -> tuple[Any, ...]:
        """With `None` for a lane's state that the others have, since it may be large."""
        is_known = lane in self._places and self._places[lane].state == place.state
        return (*place[:-1], None) if is_known else place

    def _adopt(self, rows: list[list[Any]]) -> None:
        """Of the ranks that share a lane, the one that has read furthest counts."""
        reached: dict[int, Place] = {}
        for lane, *numbers, state in rows:
            place = Place._make([*numbers, self._places[lane].state if state is None else state])
            if lane not in reached or place.position > reached[lane].position:
                reached[lane] = place
        self._places, self._reached = self._places | reached, {}

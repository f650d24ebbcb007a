"""Plans for a new layout, against a plain list of the elements that each rank has."""

import itertools
import math
import random

import pytest

from asyncrdzv import StateLostError
from asyncrdzv._training.resharding import Sharding, plan_reshard


def elements(shape, cuts, cell):
    spans = [range(size) for size in shape]
    for (dim, count), index in zip(cuts, cell, strict=True):
        step = math.ceil(len(spans[dim]) / count)
        spans[dim] = spans[dim][index * step : (index + 1) * step]
    return list(itertools.product(*spans))


def inside(box):
    return list(itertools.product(*map(range, box.offsets, box.ends)))


def on_a_mesh(rng, keys):
    """Tensors that are whole, sharded, or also cut by rows or columns; and each rank's cells."""
    data, tensor = rng.randint(1, 4), rng.randint(1, 3)
    cuts = [(), ((0, data),), ((0, tensor), (0, data)), ((0, data), (1, tensor))]
    cells = [[(), (d,), (t, d), (d, t)] for d in range(data) for t in range(tensor)]
    return Sharding({key: rng.randrange(4) for key in keys}, cuts), cells


@pytest.mark.parametrize("seed", range(20))
def test_both_ends_of_each_route_agree_and_every_element_arrives_once(seed):
    rng = random.Random(seed)
    shapes = {key: (rng.randint(0, 11), rng.randint(1, 4)) for key in "abcdef"}
    (old, parts), (new, wants) = on_a_mesh(rng, shapes), on_a_mesh(rng, shapes)
    ranks, offers = range(len(wants)), [{} for _ in wants]
    for part, cells in enumerate(parts):
        for rank in rng.choices(ranks, k=2):
            offers[rank][part] = cells
    plans = [plan_reshard(rank, shapes, old, offers, new, wants) for rank in ranks]

    for route in itertools.permutations(ranks, 2):
        sent, got = ([p for p in plans[end] if (p.source, p.target) == route] for end in route)
        assert sent == got
    for rank, (key, shape) in itertools.product(ranks, shapes.items()):
        was, now = old.kinds[key], new.kinds[key]
        own = {e for c in offers[rank].values() for e in elements(shape, old.cuts[was], c[was])}
        arrived = []
        for piece in (p for p in plans[rank] if (p.key, p.target) == (key, rank)):
            has = elements(shape, old.cuts[was], offers[piece.source][piece.part][was])
            assert set(inside(piece.box)) <= set(has)
            assert piece.source == rank or own.isdisjoint(inside(piece.box))
            arrived += inside(piece.box)
        assert sorted(arrived) == elements(shape, new.cuts[now], wants[rank][now])


def test_a_region_that_no_part_has_is_named():
    halves, whole = Sharding({"w": 0}, [((0, 2),)]), Sharding({"w": 0}, [()])
    with pytest.raises(StateLostError, match=r"state\.w do not add up"):
        plan_reshard(0, {"w": (4,)}, halves, [{0: [(0,)], 1: [None]}], whole, [[()]])

"""The arithmetic of lanes and shares."""

import collections
import random

from asyncrdzv.torch._data.shares import Share


def samples(parts):
    return [(lane, index) for lane, start, stop in parts for index in range(start, stop)]


def test_any_world_draws_each_sample_once_evenly_and_from_few_lanes():
    draw = random.Random(0)
    for _ in range(150):
        size, lanes = draw.randint(1, 40), draw.randint(1, 40)
        ranks, first = draw.randint(1, size), draw.choice([0, draw.randrange(10**12)])
        whole, shares = Share(size, lanes), [Share(size, lanes, r, ranks) for r in range(ranks)]
        drawn = [whole.drawn(lane, first) for lane in range(lanes)]
        assert sum(drawn) == first * size
        for step in range(first, first + 12):
            own = [samples(share.parts(step)) for share in shares]
            batch = [sample for each in own for sample in each]
            assert batch == samples(whole.parts(step))
            assert len(batch) == size
            assert {len(each) for each in own} <= {size // ranks, -(-size // ranks)}
            counts = collections.Counter(lane for lane, _ in batch)
            assert {counts[lane] for lane in range(lanes)} <= {size // lanes, -(-size // lanes)}
            for lane, index in batch:
                assert index == drawn[lane]
                drawn[lane] += 1
            assert all(abs(each * lanes - (step + 1) * size) < lanes for each in drawn)
            for share, each in zip(shares, own, strict=True):
                assert {lane for lane, _ in each} <= set(share.own_lanes)
        opened = sum(len(share.own_lanes) for share in shares)
        assert opened == lanes if lanes % ranks == 0 else opened < lanes + ranks

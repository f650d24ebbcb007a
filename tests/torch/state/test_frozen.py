"""Frozen tensors are copied once, and memory is used again."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from asyncrdzv._training.commit import KeepPlan
from asyncrdzv.torch import ElasticState
from asyncrdzv.torch._snapshot import frozen, pool
from asyncrdzv.torch._snapshot.offload import Offload
from tests.torch.state.stores import ALONE, commit, kept, store_of

SIZE = 2**16


@pytest.fixture
def job(monkeypatch):
    """A store in a round, three commits on. `copied()` gives how many bases have been since."""
    monkeypatch.setattr(frozen, "_WINDOW_BYTES", SIZE // 4)
    model = nn.ParameterDict({"base": nn.Parameter(torch.ones(SIZE), False), "head": torch.ones(4)})
    state, sizes, real = ElasticState(model=model), [], Offload.copy

    def copy(offload, pairs, values):
        sizes.extend(source.nbytes for _, source in pairs)
        real(offload, pairs, values)

    def copied():
        count, sizes[:] = sizes.count(4 * SIZE), []
        return count

    monkeypatch.setattr(Offload, "copy", copy)
    store = store_of(state)
    (training := store.training(ALONE, 1, all_vote=False)).__enter__()
    for _ in range(3):
        commit(store)
    assert copied() == 1
    return SimpleNamespace(
        store=store,
        model=model,
        copied=copied,
        is_kept=lambda: torch.equal(kept(store)["model"]["base"], model["base"]),
        end=lambda: training.__exit__(None, None, None),
    )


CHANGES = {
    "through data": lambda model: model["base"].data.mul_(0.999),
    "one element": lambda model: model["base"][5:6].add_(1),
    "other memory": lambda model: setattr(model["base"], "data", torch.zeros(SIZE)),
    "thawed": lambda model: model["base"].requires_grad_().data[5].add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_that_is_seen_to_change_is_copied_in_every_commit(job, change):
    CHANGES[change](job.model)
    commit(job.store)
    assert job.is_kept()
    commit(job.store)
    assert job.copied() == 2


def test_a_rollback_and_a_write_that_changes_nothing_cost_no_copy(job):
    job.model["base"].mul_(1)
    commit(job.store)
    job.end()
    job.store.roll_back()
    with job.store.training(ALONE, 2, all_vote=False):
        for _ in range(4):
            commit(job.store)
    assert job.copied() == 0


def hide_a_change(job):
    """Where neither the samples nor the next commit's window look."""
    job.model["base"].data[SIZE - 5] = 2


def test_a_checkpoint_or_a_regroup_finds_what_samples_miss(job):
    hide_a_change(job)
    commit(job.store)
    assert not job.is_kept()
    job.store.prepare()
    job.store.publish(KeepPlan(thorough=True))
    assert job.is_kept()


def test_so_do_the_windows_in_turn(job):
    hide_a_change(job)
    for _ in range(16):
        commit(job.store)
    assert job.is_kept()


def test_so_does_a_crash(job, caplog):
    hide_a_change(job)
    commit(job.store)
    job.end()
    job.store.roll_back()
    assert job.model["base"][SIZE - 5] == 2
    assert "state.model.base is frozen, and has changed" in caplog.text


def test_a_checkpoint_that_was_reading_the_stale_copy_is_then_given_up(job):
    pin = job.store.pin()
    hide_a_change(job)
    commit(job.store)
    pin.check()
    job.end()
    with pytest.raises(ValueError, match="changed while they were being written"):
        pin.check()
    job.store.pin().check()


def test_a_change_in_the_step_that_was_cut_short_is_rolled_back(job):
    CHANGES["through data"](job.model)
    job.end()
    job.store.roll_back()
    assert job.model["base"].unique().tolist() == [1]


def test_memory_is_used_again_unless_a_checkpoint_may_read_it(job):
    def head():
        job.model["head"].data.add_(1)
        commit(job.store)
        return kept(job.store)["model"]["head"].data_ptr()

    first, pin = head(), job.store.pin()
    CHANGES["through data"](job.model)
    assert first != head() == head()
    saved = pin.packed.tree()["model"]
    assert (saved["head"].tolist(), saved["base"].unique().tolist()) == ([2] * 4, [1])


#: The tensors of a layer of Llama 2 7B, in bfloat16.
LAYER = [2 * 4096 * 4096] * 4 + [2 * 4096 * 11008] * 3 + [2 * 4096] * 2


@pytest.mark.parametrize("seed", range(5))
def test_pinned_blocks_waste_little(seed):
    rng = random.Random(seed)
    sizes = [rng.randrange(1, 10**8) for _ in range(200)] if seed else LAYER * 32
    slabs = pool.plan_slabs(sizes)
    assert sorted(index for _, offsets in slabs for index in offsets) == [*range(len(sizes))]
    for size, offsets in slabs:
        ends = [edge for i in offsets for edge in (offsets[i], offsets[i] + sizes[i])]
        assert size.bit_count() == 1
        assert [*ends, size] == sorted([*ends, size])
    assert sum(size for size, _ in slabs) < 1.02 * sum(sizes)


def test_blocks_of_one_slab_have_storages_of_their_own(monkeypatch):
    real = pool._allocate
    monkeypatch.setattr(pool, "_allocate", lambda size, pinned=False: real(size))
    kinds = [(1000, True), (7, False), (0, True), (900, True)]
    blocks = pool.BufferPool().take(kinds)
    assert [block.untyped_storage().nbytes() for block in blocks] == [1000, 7, 0, 900]
    assert blocks[3].data_ptr() - blocks[0].data_ptr() == 1024

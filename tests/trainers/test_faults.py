"""Both frameworks, in both ways, against the framework's own Trainer with the same batches."""

import csv
import functools
import itertools
import signal
from pathlib import Path

import pytest
import torch

from tests.torch.zygote import eventually
from tests.trainers import settings

IN_PROCESS = "run --in-process"
SCRIPTS = pytest.mark.parametrize("script", ["hugging_face", "with_lightning"])
WAYS = pytest.mark.parametrize(
    "way", [pytest.param("torchrun", marks=pytest.mark.slow), "run", IN_PROCESS]
)
BATCHES = [batch for epoch in range(settings.EPOCHS) for batch in settings.global_batches(epoch)]


@pytest.fixture(scope="session")
def own_results():
    return {}


@pytest.fixture
def own(new_job, script, own_results):
    """The result of the framework's own Trainer in one process, with its learning rates."""
    if script not in own_results:
        job = new_job(script, "own")
        result = job.alone(own=True)
        own_results[script] = result | {"rates": [entry["rate"] for entry in job.diary()]}
    return own_results[script]


def assert_same(result, own):
    torch.testing.assert_close(result["weights"], own["weights"], atol=1e-5, rtol=0)
    assert result["losses"] == pytest.approx(own["losses"], abs=1e-4)
    assert result["evaluations"] == own["evaluations"] == [5, 10, 15]
    assert result["counts"] == own["counts"]


def assert_each_sample_once(job, own):
    """In the last attempt at each step. Returns the world sizes that attempted each."""
    steps = job.steps()
    kept = [list(step.values())[-1] for step in steps]
    seen = [sorted(index for entry in step for index in entry["samples"]) for step in kept]
    assert seen == [sorted(batch) for batch in BATCHES]
    assert [{entry["rate"] for entry in step} for step in kept] == [{r} for r in own["rates"]]
    return [list(step) for step in steps]


def let_arrive(job, step, start, way):
    """While the ranks are held in `step`."""
    start()
    if way == IN_PROCESS:
        eventually(lambda: job.status().state == "outdated", job.outputs)
    else:
        eventually(lambda: len(list(job.folder.glob(f"signalled-{step}-*"))) == 2, job.outputs)
    job.release(step)


@pytest.mark.slow_except("run --in-process-with_lightning")
@SCRIPTS
@WAYS
def test_from_three_ranks_to_two_by_a_kill_and_back(new_job, script, way, own):
    job = new_job(script)
    start = functools.partial(job.launch, way)
    job.order("c-dies-7", "hold-10")
    for name in "abc":
        start(name)
    job.wait_for_step(10, world_size=2)
    let_arrive(job, 10, lambda: start("d"), way)

    results = job.results(*"abd")
    for result in results:
        assert_same(result, own)
        if way == IN_PROCESS:  # Each process has evaluated by itself, after the last round.
            assert result["score"] == pytest.approx(own["score"], abs=1e-4)
    sizes = assert_each_sample_once(job, own)
    # The kill costs the steps since the checkpoint of step 6, or one. The arrival costs none.
    assert sizes[:8] == [[3]] * 6 + [[3] if way == IN_PROCESS else [3, 2], [3, 2]]
    assert [size for size, _ in itertools.groupby(sizes[8:])] == [[2], [3]]
    assert max(len(entry["samples"]) for entry in job.diary()) == 2
    assert len(list(job.folder.glob("saved-by-*"))) == 1
    assert sum(result["is_first"] for result in results) == 1


@pytest.mark.slow_except("run --in-process-hugging_face")
@SCRIPTS
@WAYS
def test_preemptions_lose_no_step_even_if_they_take_every_node(new_job, script, way, own):
    job = new_job(script)
    # With micro-batches of one, some ranks have fewer than others.
    options = {"least": 1, "most": 2, "per_device_train_batch_size": 1, "workers": 1}
    job.order("hold-3", "hold-9")
    first, second = (job.launch(way, name, **options) for name in "ab")
    for process, name, step, size in (first, "a", 3, 2), (second, "b", 9, 1):
        job.wait_for_step(step, world_size=size)
        process.send_signal(signal.SIGTERM)
        eventually((job.folder / f"signalled-{step}-{name}").exists, job.outputs)
        job.release(step)
        assert process.wait() == (1 if way == "torchrun" else 143), job.outputs(name)
    job.launch(way, "c", **options, last_call=0)

    assert_same(*job.results("c"), own)
    assert assert_each_sample_once(job, own) == [[2]] * 4 + [[1]] * 11
    assert "asyncrdzv.errors" not in job.outputs()


@pytest.mark.slow
@SCRIPTS
def test_the_loss_of_rank_0_in_an_evaluation_repeats_it_once(new_job, script, own):
    job = new_job(script)
    job.order("hold-0")
    job.in_process("a", 1, 2)  # With no launcher, and as the second worker of one.
    job.in_process("b", 1, 2, env={"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"})
    job.wait_for_step(0, world_size=2)
    names = {entry["rank"]: entry["name"] for entry in job.diary()}
    job.order(f"{names[0]}-dies-evaluating-10")
    job.release(0)

    (result,) = job.results(names[1])
    assert_same(result, own)
    assert assert_each_sample_once(job, own) == [[2]] * 9 + [[2, 1]] + [[1]] * 5
    assert result["is_first"]
    if script == "with_lightning":
        logs = job.folder.glob("output/lightning_logs/version_0/metrics*.csv")
        rows = [row for log in logs for row in csv.DictReader(log.read_text().splitlines())]
        assert {int(row["step"]) for row in rows if row.get("loss_step")} >= {
            *range(5),
            *range(9, 15),
        }


@pytest.mark.slow
@SCRIPTS
def test_a_rank_that_hangs_is_left_out_and_its_step_is_made_again(new_job, script, own):
    job = new_job(script)
    job.order("hold-7-b")
    for name in "ab":
        job.in_process(name, 1, 2, hang_timeout=10)

    assert_same(*job.results("a"), own)
    assert assert_each_sample_once(job, own)[7:] == [[2, 1]] + [[1]] * 7
    assert "kept the others waiting for hang_timeout" in job.outputs("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "newest", "repeated"),
    [
        ("hugging_face", "checkpoint-15/optimizer.pt", 3),
        ("with_lightning", "elastic/step-15.ckpt", 3),
    ],
)
def test_it_goes_on_from_the_last_whole_checkpoint(new_job, script, own, newest, repeated):
    job = new_job(script)
    assert_same(job.alone("first"), own)
    before = len(job.diary())
    result = job.alone("after_the_end")
    torch.testing.assert_close(result["weights"], own["weights"], atol=1e-5, rtol=0)
    assert len(job.diary()) == before

    path = Path(job.folder, "output", newest)
    path.write_bytes(path.read_bytes()[:1000])
    assert_same(job.alone("after_damage"), own)
    assert {entry["step"] for entry in job.diary()[before:]} == set(range(15 - repeated, 15))
    assert "is not whole" in job.outputs("after_damage")

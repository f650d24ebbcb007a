"""Storage that is full or hangs costs a trainer a checkpoint, and not its run."""

import pytest

QUICK = [("hugging_face", "full", True), ("lightning_fsdp", "hung_in_a_shard", False)]
CASES = [
    *QUICK,
    ("lightning", "full", True),
    *((name, "hung", True) for name in ("hugging_face", "lightning")),
    *((name, "hung_in_a_write", False) for name in ("hugging_face", "lightning")),
    *(
        (name, fault, False)
        for name in ("hugging_face_fsdp", "lightning_fsdp")
        for fault in ("full", "hung", "hung_in_a_write", "hung_at_the_end")
    ),
    ("hugging_face", "hung_at_the_end", False),
    ("hugging_face_shards", "full_on_one", False),
    ("hugging_face_shards", "hung_in_a_shard", False),
    ("lightning_fsdp", "hung_in_a_look", False),
    ("lightning_whole", "hung_in_a_write", False),
]


@pytest.mark.parametrize(
    ("name", "fault", "in_process"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES],
)
def test_training_goes_on_and_checkpoints_come_again(new_job, name, fault, in_process):
    job = new_job(None)
    arguments = name, fault, str(job.folder), job.url if in_process else None
    job.check(f"from tests.trainers import storage; storage.check(*{arguments})")


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_an_upload_is_given_up_only_if_the_store_hangs(new_job, breaks):
    job = new_job(None)
    call = f"an_upload_is_given_up_only_if_the_store_hangs('{job.folder}/output', {breaks})"
    job.check(f"from tests.trainers import storage; storage.{call}")


def test_no_url_becomes_a_folder(new_job):
    job = new_job(None)
    job.check(
        f"from tests.trainers import storage; storage.no_url_becomes_a_folder('{job.folder}')"
    )

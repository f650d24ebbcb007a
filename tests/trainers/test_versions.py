"""The adapters against the frameworks' versions, and against their own last release."""


def test_each_private_name_is_listed_and_exists_and_versions_are_checked(new_job):
    new_job(None).check(
        "from tests.trainers.private_names import *; check_lists(); check_versions()"
    )


def test_the_checkpoints_of_the_latest_release_load(new_job, latest_release):
    job = new_job(None)
    arguments = str(job.folder), str(latest_release.root)
    job.check(f"from tests.trainers.released import main; main(*{arguments})")

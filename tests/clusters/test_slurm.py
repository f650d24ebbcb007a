"""The manual's Slurm recipes, word for word, on nine nodes of a real Slurm."""

import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from tests.clusters.slurm_lab import SlurmLab
from tests.clusters.waiting import Notes, wait_until
from tests.support import ROOT

HERE = Path(__file__).parent
SCRIPTS = re.findall(r"(?ms)^```bash\n(#!.*?)^```", (ROOT / "docs" / "clusters.md").read_text())
RECIPES = dict(zip(["site", "no-etcd", "requeue"], SCRIPTS, strict=True))
BATCH_NODE = "node1"


class Job(Notes):
    def __init__(self, lab, folder, recipe, flags, seconds_to_save):
        super().__init__(folder)
        self.lab, self.folder = lab, folder
        shutil.copy(HERE / "train.py", folder)
        (folder / "seconds_to_save").write_text(str(seconds_to_save))
        (folder / "job.sh").write_text(RECIPES[recipe])
        env = {"PYTHONPATH": str(HERE / "stand_in")}
        self.id = lab.run("sbatch", "--parsable", *flags, "job.sh", cwd=folder, env=env)

    def show(self, field):
        return re.search(rf"\b{field}=(\S*)", self.lab.run("scontrol", "show", "job", self.id))[1]

    def log(self, suffix=""):
        return (self.folder / f"slurm-{self.id}{suffix}.out").read_text()

    def logs(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("slurm-*.out")))

    def end(self, seconds=120):
        """Its last state, once it has let go of its nodes."""
        busy = "RUNNING", "COMPLETING", "PENDING"
        wait_until(lambda: self.show("JobState") not in busy, seconds, "the job to end")
        return self.show("JobState")

    def finish(self):
        since = time.time()
        (self.folder / "stop").touch()
        self.wait_for("done", since)
        return self.end()

    def runs_again(self, *flags):
        """Wait for its requeue, and skip the two minutes for which Slurm then holds it back."""
        wait_until(lambda: self.show("JobState") == "PENDING", 240, "a requeue")
        since = time.time()
        self.lab.run("scontrol", "update", f"JobId={self.id}", "StartTime=now", *flags)
        return self.wait_for("start", since, seconds=240)

    def has_stopped_cleanly(self):
        return not re.search(r"died|replaced|restart \d|Traceback|asyncrdzv: a worker", self.logs())


@pytest.fixture
def submit(tmp_path):
    # A Unix socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, SlurmLab(Path(folder)) as lab:
        jobs = []

        def submit(recipe, *flags, seconds_to_save=2):
            jobs.append(Job(lab, tmp_path, recipe, flags, seconds_to_save))
            return jobs[-1]

        yield submit
        print(*(job.logs() for job in jobs))  # pytest shows it after a failure.


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_spare_replaces_a_killed_launcher_and_a_requeue_goes_on_from_the_save(submit, recipe):
    job = submit(recipe)
    victim = next(note for note in job.wait_for("start") if note.node != BATCH_NODE)

    since = time.time()
    os.kill(victim.launcher, signal.SIGKILL)
    assert victim.node not in {note.node for note in job.wait_for("start", since)}

    since = time.time()
    job.lab.run("scontrol", "requeue", job.id)
    saved = {note.step for note in job.wait_for("saved", since)}
    [step] = {note.step for note in job.runs_again()}
    assert step in saved
    assert job.finish() == "COMPLETED"


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_typo_ends_the_job_and_is_shown(submit, recipe, tmp_path):
    (tmp_path / "typo").touch()
    job = submit(recipe)

    assert job.end() == "FAILED"
    print(f"ended {time.time() - job.read('start')[0].at:.0f} s after its first worker started")
    assert "the first failure: rank" in job.log()
    assert "NameError: name 'stpe' is not defined" in job.log()
    assert job.logs().count("ends on all hosts") >= 9
    assert job.show("Restarts") == "0"


def test_with_the_sites_etcd_it_outlasts_its_batch_node_and_then_ends(submit):
    job = submit("site")
    members = {note.node for note in job.wait_for("start")}

    since = time.time()
    job.lab.power_off(BATCH_NODE)
    if BATCH_NODE in members:
        job.wait_for("start", since)
        assert f"'{BATCH_NODE}-" in job.log(f"-{max(members)}")
    wait_until(lambda: job.show("NodeList") == "node[2-9]", 180, "Slurm to notice")

    assert job.show("JobState") == "RUNNING"
    assert job.finish() == "CANCELLED"


def test_with_no_etcd_it_outlasts_another_node_and_is_requeued_without_its_batch_node(submit):
    job = submit("no-etcd")
    victim = max(note.node for note in job.wait_for("start"))
    with pytest.raises(AssertionError, match="wants a login"):
        job.lab.run("asyncrdzv", "status", f"--url={BATCH_NODE}:29400")

    since = time.time()
    job.lab.power_off(victim)
    job.wait_for("start", since)
    job.lab.power_off(BATCH_NODE)

    wait_until(lambda: job.show("Restarts") == "1", 240, "a requeue")


def test_at_the_time_limit_it_saves_and_requeues_itself(submit):
    job = submit("requeue", "--time=4")
    job.wait_for("start")

    saved = {note.step for note in job.wait_for("saved")}
    [step] = {note.step for note in job.runs_again("TimeLimit=60")}

    assert step in saved
    assert step > 0
    assert job.finish() == "COMPLETED"
    assert job.has_stopped_cleanly()


def test_at_the_time_limit_the_first_recipe_saves_and_ends(submit):
    job = submit("site", "--time=3")
    job.wait_for("saved")

    assert (job.end(), job.show("ExitCode")) == ("FAILED", "143:0")
    assert job.has_stopped_cleanly()


def test_the_manuals_way_to_stop_a_job_leaves_time_for_a_slow_save(submit):
    job = submit("no-etcd", seconds_to_save=40)  # A plain scancel kills after 30 s.
    job.wait_for("start")

    job.lab.run("scancel", "--signal=TERM", job.id)

    job.wait_for("saved")
    assert (job.end(), job.show("ExitCode")) == ("FAILED", "143:0")
    assert job.has_stopped_cleanly()

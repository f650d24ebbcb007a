"""The manifests in examples/kubernetes, against a real API server and its controllers."""

import base64
import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.clusters.kubernetes_lab import KubernetesLab
from tests.clusters.waiting import Notes, wait_until
from tests.support import ROOT

HERE = Path(__file__).parent
MANIFESTS = ROOT / "examples" / "kubernetes"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KubernetesLab(tmp_path_factory.mktemp("kubernetes")) as cluster:
        yield cluster


@pytest.fixture
def trainers(cluster):
    """Applies the manifests, with a new Job, and gives a function that lists its live pods."""
    cluster.kubectl("delete", "job", "gpt", "--ignore-not-found")
    cluster.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", MANIFESTS)
    [job] = cluster.get("jobs")
    label = f"--selector=batch.kubernetes.io/controller-uid={job['metadata']['uid']}"

    def pods():
        return cluster.get("pods", label, "--field-selector=status.phase=Pending")

    wait_until(lambda: len(pods()) == 8, 60, "the Job's pods")
    return pods


def job_is(cluster, state):
    [job] = cluster.get("jobs")
    return any(each["type"] == state for each in job["status"].get("conditions", ()))


def start(cluster, pod, host, folder):
    """Run a pod's command on a host, with the variables that a kubelet would give it."""
    [container], metadata = pod["spec"]["containers"], pod["metadata"]
    fields = {"spec.nodeName": host.hostname, "status.podIP": host.address}
    fields |= {f"metadata.{name}": value for name, value in metadata.items()}
    for group in ("labels", "annotations"):
        fields |= {f"metadata.{group}['{k}']": v for k, v in metadata.get(group, {}).items()}
    secrets = {each["metadata"]["name"]: each["data"] for each in cluster.get("secrets")}
    env = {}
    for variable in container["env"]:
        if secret := variable["valueFrom"].get("secretKeyRef"):
            value = base64.b64decode(secrets[secret["name"]][secret["key"]]).decode()
        else:
            value = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        env[variable["name"]] = value
    words = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], w) for w in container["command"]]
    for mount in container["volumeMounts"]:
        words = [word.replace(mount["mountPath"], str(folder / mount["name"])) for word in words]
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env |= {"PYTHONPATH": str(HERE / "stand_in")}
    host.run("mount", "--bind", str(folder / "hosts"), "/etc/hosts")
    with (folder / f"{metadata['name']}.log").open("wb") as log:
        options = {"cwd": folder, "env": os.environ | env, "stdout": log, "stderr": log}
        return subprocess.Popen(host.command(*words), **options)


def test_the_pods_commands_train_to_the_end(cluster, trainers, tmp_path):
    [etcd] = wait_until(lambda: cluster.get("pods", "--selector=app=training-etcd"), 60, "etcd")
    [service] = cluster.get("services", "--field-selector=metadata.name=training-etcd")
    assert service["spec"]["selector"].items() <= etcd["metadata"]["labels"].items()
    claims = {each["metadata"]["name"] for each in cluster.get("persistentvolumeclaims")}
    pods = trainers()
    for pod in (etcd, *pods):
        volumes = (each.get("persistentVolumeClaim") for each in pod["spec"]["volumes"])
        assert {each["claimName"] for each in volumes if each} & claims

    shutil.copy(HERE / "train.py", tmp_path)
    hosts = cluster.network.hosts(f"pod{number}" for number in range(9))
    (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{hosts[0].address} training-etcd\n")
    with contextlib.ExitStack() as stack:
        processes = []
        for pod, host in zip([etcd, *pods], hosts, strict=True):
            processes.append(stack.enter_context(start(cluster, pod, host, tmp_path)))
            stack.callback(processes[-1].kill)
        Notes(tmp_path).wait_for("start")
        (tmp_path / "stop").touch()
        assert [process.wait(60) for process in processes[1:]] == [0] * 8
    assert "need the same ASYNCRDZV_PASSWORD" in (tmp_path / "training-etcd-0.log").read_text()

    for pod in pods:
        cluster.end_pod(pod, 0)
    wait_until(lambda: job_is(cluster, "Complete"), 60, "the Job to complete")


def test_replacements_do_not_wait_longer_each_time(cluster, trainers):
    waits = []
    for pod in trainers()[:4]:
        cluster.end_pod(pod, 137, "DisruptionTarget")
        began = time.monotonic()
        wait_until(lambda: len(trainers()) == 8, 120, "a replacement")
        waits.append(time.monotonic() - began)

    print("seconds to each replacement:", *(f"{wait:.0f}" for wait in waits))
    assert waits[-1] < 2 * waits[0]  # A plain Job's would be eight times the first.
    assert not cluster.get("jobs")[0]["status"].get("failed")


def test_a_wrong_flag_fails_the_job(cluster, trainers):
    cluster.end_pod(trainers()[0], 2)
    wait_until(lambda: job_is(cluster, "FailureTarget"), 60, "the Job to fail")

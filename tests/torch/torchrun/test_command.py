"""The installed `torchrun` command, in fresh interpreters."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.torch.zygote import PATIENCE, eventually

TORCHRUN = Path(sys.executable).with_name("torchrun")
SCRIPT = Path(__file__).with_name("unchanged_training.py")

OTHER_BACKEND = """
import json, os, sys, threading
before = dict(os.environ)
from torch.distributed.run import main
main(["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--no-python", "true"])
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry
print(json.dumps({
    "backends": list(rendezvous_handler_registry._registry),
    "modules": [name for name in sys.modules if name.startswith(("asyncrdzv", "aetcd", "grpc"))],
    "changed": [name for name in os.environ if os.environ[name] != before.get(name)],
    "threads": [thread.name for thread in threading.enumerate()],
}))
"""


def kill_node(agent):
    if agent.poll() is None:
        for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    agent.wait()


@pytest.mark.slow
def test_an_unchanged_script_trains_on_gloo_through_the_loss_of_a_node(url, tmp_path):
    logs = [tmp_path / "survivor.log", tmp_path / "victim.log"]
    with contextlib.ExitStack() as stack:
        nodes = []
        for log, workers in zip(logs, (2, 1), strict=True):
            command = [
                *(TORCHRUN, "--rdzv-backend", "asyncrdzv", "--rdzv-endpoint", url),
                *("--rdzv-id", "gloo", "--rdzv-conf", "last_call_timeout=60", "--nnodes", "1:2"),
                *("--nproc-per-node", str(workers), "--log-dir", tmp_path, SCRIPT),
            ]
            node = subprocess.Popen(
                command,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo"},
            )
            stack.callback(kill_node, node)
            nodes.append(node)

        def output():
            return "".join(log.read_text() for log in logs)

        eventually(lambda: output().count("world=3 restarts=0 weight=1.00") == 3, output)
        kill_node(nodes[1])

        assert nodes[0].wait(PATIENCE) == 0, output()
        assert output().count("world=2 restarts=0 weight=1.00") == 2


@pytest.mark.slow
def test_a_torchrun_with_another_backend_is_left_alone():
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    result = subprocess.run(
        [sys.executable, "-c", OTHER_BACKEND], env=env, capture_output=True, text=True, check=True
    )

    seen = json.loads(result.stdout)
    assert "asyncrdzv" in seen["backends"]
    assert sorted(seen["modules"]) == ["asyncrdzv", "asyncrdzv._torchrun", "asyncrdzv.errors"]
    assert [name for name in seen["changed"] if not name.startswith("TORCH")] == []
    assert "asyncrdzv" not in seen["threads"]
    assert "asyncrdzv" not in result.stderr

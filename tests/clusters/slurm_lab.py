"""A real Slurm whose controller and nodes are hosts of a `Network`."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path

from asyncrdzv._local import custom_etcd
from tests.clusters.waiting import wait_until
from tests.hosts.network import Network

NODES = [f"node{number}" for number in range(1, 10)]
#: The names by which the manual's first recipe knows the site's etcd.
ETCD_NAMES = "etcd0 etcd1 etcd2"
GPUS = 8


class SlurmLab:
    """Nine nodes that claim 64 cores and eight GPUs each, and a login host with an etcd.

    All share `folder`. As on Debian, a node's own name is a loopback address to itself.
    """

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        self.env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": path}

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._network = self._stack.enter_context(Network())
            self.login = self._network.etcd_host
            self.nodes = {name: self._network.host(name) for name in NODES}
            self._name_hosts()
            self._configure()
            etcd = self.login.call(custom_etcd(host=self.login.address, port=2379).start)
            self._stack.callback(etcd.stop)
            self._start_daemons()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, *words, cwd=None, env=None):
        """Run a command on the login host, and return its output."""
        command = self.login.command(*map(str, words))
        options = {"cwd": cwd or self.folder, "env": self.env | (env or {})}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not done.returncode, f"{words} failed: {done.stderr}"
        return done.stdout.strip()

    def power_off(self, name):
        self._network.unplug(self.nodes[name])
        self.nodes[name].close()

    def _name_hosts(self):
        for name, host in {"login": self.login, **self.nodes}.items():
            lines = ["127.0.0.1 localhost", f"{self.login.address} login {ETCD_NAMES}"]
            for other, node in self.nodes.items():
                lines.append(f"{'127.0.1.1' if node is host else node.address} {other}")
            (path := self.folder / f"{name}.hosts").write_text("\n".join(lines) + "\n")
            host.run("mount", "--bind", str(path), "/etc/hosts")
            host.run("hostname", name)

    def _configure(self):
        folder = self.folder
        for name in ("controller", *NODES):
            (folder / name).mkdir()
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").touch()
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Or slurmd looks for one.
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(64))
        settings = {
            "ClusterName": "asyncrdzv",
            "SlurmctldHost": f"login({self.login.address})",
            "AuthInfo": f"socket={folder}/munge.socket",
            "StateSaveLocation": folder / "controller",
            "SlurmctldPidFile": folder / "controller/pid",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmdPidFile": folder / "%n/pid",
            "SlurmdLogFile": folder / "%n/log",
            "MailProg": "/bin/true",
            # There are no cgroups here, and the nodes have less than they claim.
            "ProctrackType": "proctrack/linuxproc",
            "SlurmdParameters": "config_overrides",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "GresTypes": "gpu",
            # Only these differ from what a site would have, to save minutes.
            "SlurmdTimeout": 40,
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=2",
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        lines += (
            f"NodeName={name} NodeAddr={node.address} CPUs=64 RealMemory=2048 Gres=gpu:{GPUS}"
            for name, node in self.nodes.items()
        )
        lines.append("PartitionName=all Nodes=ALL Default=YES")
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")

    def _start_daemons(self):
        munge = [f"--{name}-file={self.folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge.append(f"--socket={self.folder}/munge.socket")
        self._daemon("munged", self.login, "munged", "--foreground", "--force", *munge)
        wait_until((self.folder / "munge.socket").exists, 30, "munged")
        self._daemon("slurmctld", self.login, "slurmctld", "-D")
        for name, node in self.nodes.items():
            self._daemon(name, node, "slurmd", "-D", "-N", name)

        def are_idle():
            return self.run("sinfo", "--noheader", "--states=idle", "--format=%D") == str(
                len(NODES)
            )

        wait_until(are_idle, 90, "the nodes to register")

    def _daemon(self, name, host, *words):
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(host.command(*words), stdout=log, stderr=log, env=self.env)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

"""Kubernetes' real API server and controllers, on a host of a `Network`. There is no kubelet.

As a script, this installs them from conda-forge.
"""

import asyncio
import contextlib
import json
import secrets
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import rattler
import trustme

from asyncrdzv._local import custom_etcd
from tests.clusters.waiting import wait_until
from tests.hosts.network import Network

VERSION = "1.34"
PREFIX = Path(sys.prefix) / "kubernetes"
#: The host has its ports to itself.
_PORT = 6443


async def install():
    specs = [f"kubernetes-{part} {VERSION}.*" for part in ("server", "client")]
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    await rattler.install(records, PREFIX, show_progress=False)


class KubernetesLab:
    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.network = self._stack.enter_context(Network())
            self._host = self.network.host("control")
            etcd = self._host.call(custom_etcd().start)
            self._stack.callback(etcd.stop)
            self._write_credentials()
            self._daemon(
                "kube-apiserver",
                f"--etcd-servers={etcd.url.replace('etcd', 'http', 1)}",
                "--bind-address=127.0.0.1",
                f"--secure-port={_PORT}",
                f"--advertise-address={self._host.address}",
                "--tls-cert-file=server.pem",
                "--tls-private-key-file=server.key",
                "--token-auth-file=tokens.csv",
                "--service-account-issuer=https://localhost",
                "--service-account-key-file=server.key",
                "--service-account-signing-key-file=server.key",
                "--service-cluster-ip-range=198.19.0.0/24",
            )
            wait_until(lambda: self.kubectl("get", "--raw=/readyz", check=False), 180, "the API")
            self._daemon(
                "kube-controller-manager",
                "--kubeconfig=kubeconfig",
                "--controllers=job,statefulset,serviceaccount",
                "--leader-elect=false",
                "--secure-port=0",
            )
            wait_until(lambda: self.get("serviceaccounts"), 120, "the controllers")
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def kubectl(self, *words, check=True):
        command = self._command("kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", *words)
        done = subprocess.run(command, capture_output=True, text=True)
        assert not (check and done.returncode), f"kubectl {words} failed: {done.stderr}"
        return "" if done.returncode else done.stdout

    def get(self, kind, *flags):
        return json.loads(self.kubectl("get", kind, "--output=json", *flags))["items"]

    def end_pod(self, pod, exit_code, *conditions):
        """Report what a kubelet would."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        container = pod["spec"]["containers"][0]
        ended = {"terminated": {"exitCode": exit_code, "finishedAt": now}}
        status = {
            "phase": "Failed" if exit_code else "Succeeded",
            "conditions": [{"type": each, "status": "True"} for each in conditions],
            "containerStatuses": [
                {"name": container["name"], "image": container["image"], "state": ended}
            ],
        }
        patch = f"--patch={json.dumps({'status': status})}"
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", patch)

    def _write_credentials(self):
        ca, token, folder = trustme.CA(), secrets.token_hex(), self.folder
        server = ca.issue_cert("127.0.0.1")
        ca.cert_pem.write_to_path(folder / "ca.pem")
        server.cert_chain_pems[0].write_to_path(folder / "server.pem")
        server.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{_PORT}", "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def _command(self, program, *words):
        # Go cannot name a working directory that was entered in another mount namespace.
        within = "env", f"--chdir={self.folder}"
        return self._host.command(*within, str(PREFIX / "bin" / program), *map(str, words))

    def _daemon(self, program, *flags):
        with (self.folder / f"{program}.log").open("wb") as log:
            command = self._command(program, *flags)
            process = subprocess.Popen(command, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)


if __name__ == "__main__":
    asyncio.run(install())

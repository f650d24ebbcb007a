"""What makes a separate machine here: network, host name and mount namespaces of its own.

They have no entry in /run/netns. A shell keeps them alive for as long as its maker lives, and then
ends the processes that were started in them, so even SIGKILL leaves nothing behind.
"""

import ctypes
import functools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

_CLONE_FS = 0x200
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_libc = ctypes.CDLL(None, use_errno=True)

# Names are looked up in /etc/hosts alone, which does not have ours: that fails at once.
_KEEPER = """\
set -e
trap '' HUP INT QUIT TERM
echo "$1" > /proc/sys/kernel/hostname
mount -t sysfs sysfs /sys
if [ -e /etc/nsswitch.conf ] && ! grep -qx 'hosts: files' /etc/nsswitch.conf; then
    switch=$(mktemp)
    { grep -v '^hosts:' /etc/nsswitch.conf || true; echo 'hosts: files'; } > "$switch"
    mount --bind "$switch" /etc/nsswitch.conf
    rm "$switch"
fi
[ ! -d /proc/sys/net/ipv6 ] || echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up
echo ready
set +e
read -r _
for _ in 1 2; do
    for process in /proc/[0-9]*; do
        case "${process#/proc/}" in
            $$ | $PPID) ;;
            *) [ "$process/ns/net" -ef /proc/$$/ns/net ] && kill -s KILL "${process#/proc/}" ;;
        esac
    done
done
"""


class Namespace:
    def __init__(self, hostname):
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", _KEEPER, "keeper", hostname],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env={"PATH": _PATH},
            process_group=0,
        )
        #: What `enter()` needs, in any process.
        self.pid = self._keeper.pid
        if (said := self._keeper.stdout.readline()) != b"ready\n":
            raise OSError((said + self._keeper.communicate()[0]).decode().strip())

    def close(self):
        if self._keeper.returncode is None:
            self._keeper.communicate(b"\n")

    def call(self, function, *args, **kwargs):
        """Call it in a thread inside. The sockets and processes that it makes stay there."""
        with ThreadPoolExecutor(1, initializer=enter, initargs=[self.pid]) as inside:
            return inside.submit(function, *args, **kwargs).result()

    def command(self, *words):
        """The command line that runs `words` inside, with no process in between."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=.", *words]

    def run(self, *words, input=None):
        done = subprocess.run(
            self.command(*words), input=input, capture_output=True, text=True, env={"PATH": _PATH}
        )
        assert not done.returncode, f"{words} failed on {input!r}: {done.stderr}"
        return done.stdout


def enter(pid):
    """Move the calling thread, and what it starts from now on, to the `Namespace` with this pid."""
    folder = os.getcwd()
    _checked(_libc.unshare(_CLONE_FS))  # Threads that share a root cannot change their mounts.
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as handle:
            _checked(_libc.setns(handle.fileno(), 0))
    os.chdir(folder)


@functools.cache
def obstacle():
    """Why there can be no separate hosts here, or None."""
    for program in ("unshare", "nsenter", "ip", "nft"):
        if not shutil.which(program, path=_PATH):
            return f"separate hosts need `{program}`: on Linux, install iproute2 and nftables"
    try:
        Namespace("probe").close()
    except OSError as error:
        return f"separate hosts need the right to make namespaces, which root has ({error})"
    return None


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

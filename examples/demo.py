"""Train a character model under three launchers; kill a worker, and then a whole host."""

import argparse
import asyncio
import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from asyncrdzv import Job, LocalEtcd, RendezvousError

WORKER = Path(__file__).with_name("train_chars.py")
LEAST, MOST = 1_000, 2_000_000  # Characters.
STEPS = 200  # At least so many in the first act and in the last.


class DemoError(Exception):
    pass


class Hosts:
    """Starts a launcher for each host, and prints what they say as one timeline."""

    def __init__(self, url, file):
        self.command = [sys.executable, "-m", "asyncrdzv._cli", "run", "--in-process"]
        self.command += f"--url={url}", "--rdzv-id=chars", "--nnodes=2:3", "--nproc-per-node=1"
        # The hosts share this machine's cores, which their standbys would take from training.
        self.command += "--max-restarts=3", "--no-standby"
        self.script = [WORKER, file]
        self.processes = {}
        self.readers = []
        self.lines = asyncio.Queue()
        self.ending = set()
        self.began = time.monotonic()

    def say(self, who, what):
        print(f"{time.monotonic() - self.began:7.2f} s  {who:4}  {what}", flush=True)

    async def start(self, name):
        self.processes[name] = await asyncio.create_subprocess_exec(
            *self.command,
            f"--rdzv-conf=node_id={name},last_call=20",
            *self.script,
            env=os.environ | {"PYTHONUTF8": "1"},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self.readers.append(asyncio.create_task(self.read(name)))

    async def read(self, name):
        async for raw in self.processes[name].stdout:
            line = raw.decode(errors="replace").rstrip()
            if not line.startswith("[Gloo]"):  # Some releases of torch announce each connection.
                self.say(name, re.sub(r"^\S+ \S+ WARNING ", "", line))
                self.lines.put_nowait((name, line))
        self.lines.put_nowait((name, None))

    async def hear(self, pattern):
        """Wait for a line like `pattern`; return who said it, and its group as a number."""
        while True:
            name, line = await self.lines.get()
            if line is None and name not in self.ending:
                raise DemoError(f"host {name} ended early; its last words are above")
            if match := re.match(pattern, line or ""):
                return name, float(match[1])

    def worker_of(self, name):
        children = psutil.Process(self.processes[name].pid).children()
        return next(child for child in children if str(WORKER) in child.cmdline())

    async def train_until(self, step):
        while (await self.hear(r"step +(\d+)"))[1] < step:
            pass

    async def stop(self):
        for reader in self.readers:
            reader.cancel()
        for process in self.processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def play(url, hosts):
    hosts.say("demo", "starting `asyncrdzv run` for hosts a, b and c; torch takes a few seconds")
    for name in "abc":
        await hosts.start(name)
    leader, step = await hosts.hear(r"round \d+: rank 0 of 3, from step (\d+)")
    await hosts.train_until(step + STEPS)

    hosts.say("demo", f"*** killing the worker of {leader}, which is rank 0, with SIGKILL")
    hosts.worker_of(leader).kill()
    _, step = await hosts.hear(r"round \d+: rank 2 of 3, from step (\d+)")
    hosts.say("demo", f"*** its launcher has replaced it, and a peer gave it step {step:.0f}")
    await hosts.train_until(step + STEPS // 2)

    hosts.say("demo", f"*** killing the launcher of {leader}, and so its whole host")
    hosts.ending.add(leader)
    hosts.processes[leader].kill()
    killed = time.monotonic()
    _, step = await hosts.hear(r"round \d+: rank 0 of 2, from step (\d+)")
    pause = time.monotonic() - killed
    hosts.say("demo", f"*** the survivors regrouped in {pause * 1000:.0f} ms, with no restart")
    await hosts.train_until(step + STEPS)

    hosts.say("demo", "*** finishing the job")
    await Job(url, "chars").finish()
    await asyncio.gather(*hosts.readers)
    for name, process in hosts.processes.items():
        if await process.wait() and name != leader:
            raise DemoError(f"host {name} ended with code {process.returncode}")
    hosts.say("demo", "done: one model, trained through a crash, a replacement and a lost host")


def read_text(file):
    if file is None:
        return "\n".join(topics.values())
    try:
        with file.expanduser().open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(MOST)
    except OSError as error:
        raise DemoError(f"cannot read {str(file)!r}: {error.strerror}; name a text file") from None
    if len(text) < LEAST:
        size = f"has only {len(text)} characters" if text else "is empty"
        raise DemoError(f"{str(file)!r} {size}; name a text of at least {LEAST:,} characters")
    if "\0" in text:
        raise DemoError(f"{str(file)!r} is not UTF-8 text; name a plain text file")
    return text


async def main(file):
    text = read_text(file)
    source = repr(str(file)) if file else "the Python manual"
    print(f"Training on {'the first ' * (len(text) == MOST)}{len(text):,} characters of {source}.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "text")
        copy.write_text(text, encoding="utf-8")
        async with LocalEtcd() as etcd:
            hosts = Hosts(etcd.url, copy)
            try:
                await play(etcd.url, hosts)
            finally:
                await hosts.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default, the Python manual")
    try:
        asyncio.run(main(parser.parse_args().file))
    except (DemoError, RendezvousError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

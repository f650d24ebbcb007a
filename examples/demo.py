"""Train a character model on three processes, kill one, and let a new one in."""

import argparse
import asyncio
import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from asyncrdzv import Job, LocalEtcd, RendezvousError

WORKER = Path(__file__).with_name("train_chars.py")
LEAST, MOST = 1_000, 2_000_000  # Characters.
STEPS = 200  # At least so many in each of the three acts.


class DemoError(Exception):
    pass


class Workers:
    """Starts the workers, and prints what they say as one timeline."""

    def __init__(self, url, file):
        self.command = [sys.executable, "-X", "utf8", WORKER, url, file]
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
            f"--node-id={name}",
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self.readers.append(asyncio.create_task(self.read(name)))

    async def read(self, name):
        async for raw in self.processes[name].stdout:
            line = raw.decode(errors="replace").rstrip()
            if not line.startswith("[Gloo]"):  # Some releases of torch announce each connection.
                self.say(name, line)
                self.lines.put_nowait((name, line))
        self.lines.put_nowait((name, None))

    async def hear(self, pattern):
        """Wait for a line like `pattern`; return who said it, and its group as a number."""
        while True:
            name, line = await self.lines.get()
            if line is None and name not in self.ending:
                raise DemoError(f"worker {name} ended early; its last words are above")
            if match := re.match(pattern, line or ""):
                return name, float(match[1])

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


async def play(url, workers):
    workers.say("demo", "starting workers a, b and c; importing torch takes a few seconds")
    for name in "abc":
        await workers.start(name)
    leader, step = await workers.hear(r"round \d+: rank 0 of 3, from step (\d+)")
    await workers.train_until(step + STEPS)

    workers.say("demo", f"*** killing {leader}, which is rank 0, with SIGKILL")
    workers.ending.add(leader)
    workers.processes[leader].kill()
    killed = time.monotonic()
    _, step = await workers.hear(r"round \d+: rank 0 of 2, from step (\d+)")
    pause = time.monotonic() - killed
    workers.say("demo", f"*** the survivors regrouped in {pause * 1000:.0f} ms, with no restart")
    await workers.train_until(step + STEPS // 2)

    workers.say("demo", "*** starting worker d, which knows nothing of the model")
    await workers.start("d")
    _, step = await workers.hear(r"round \d+: rank 2 of 3, from step (\d+)")
    workers.say("demo", f"*** d has joined, and got the state of step {step:.0f} from a peer")
    await workers.train_until(step + STEPS)

    workers.say("demo", "*** finishing the job")
    await Job(url, "chars").finish()
    await asyncio.gather(*workers.readers)
    for name, process in workers.processes.items():
        if await process.wait() and name != leader:
            raise DemoError(f"worker {name} ended with code {process.returncode}")
    workers.say("demo", "done: one model, trained through a crash and an arrival")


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
            workers = Workers(etcd.url, copy)
            try:
                await play(etcd.url, workers)
            finally:
                await workers.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="by default, the Python manual")
    try:
        asyncio.run(main(parser.parse_args().file))
    except (DemoError, RendezvousError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

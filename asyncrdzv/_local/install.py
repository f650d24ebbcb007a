"""A script: `install.py CHANNEL TARGET` puts a conda channel's etcd program at TARGET."""

import asyncio
import fcntl
import shutil
import sys
from pathlib import Path

import rattler


async def download(channel: str, scratch: Path) -> Path:
    records = await rattler.solve(
        [channel],
        ["etcd >=3.4"],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        [record for record in records if record.name.normalized == "etcd"],
        scratch / "prefix",
        cache_dir=scratch / "packages",
        execute_link_scripts=False,
        show_progress=False,
    )
    return scratch / "prefix" / "bin" / "etcd"


def install(channel: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        scratch = target.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)  # What a killed installer left.
        try:
            # The program is self-contained, and a rename shows it whole or not at all.
            asyncio.run(download(channel, scratch)).replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    try:
        install(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(str(error))

"""Where the etcd program comes from."""

import logging
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from asyncrdzv.errors import ConfigError, RendezvousError

log = logging.getLogger("asyncrdzv")

CHANNEL = "conda-forge"

_REMEDY = (
    "Install one with `apt install etcd-server`, `brew install etcd` or "
    "`conda install -c conda-forge etcd`, or set ASYNCRDZV_ETCD to its path"
)


def find_etcd() -> str:
    """`ASYNCRDZV_ETCD`, else `etcd` on PATH, else conda-forge's build in the user's cache."""
    if named := os.environ.get("ASYNCRDZV_ETCD", "").strip():
        if found := shutil.which(os.path.expanduser(named)):
            return os.path.abspath(found)
        raise ConfigError(
            f"ASYNCRDZV_ETCD is {named!r}, which is not an executable file; "
            "set it to the etcd program itself, or unset it"
        )
    if found := shutil.which("etcd"):
        return os.path.abspath(found)
    _check_extra("there is no etcd on PATH")
    import platformdirs

    target = platformdirs.user_cache_path("asyncrdzv").absolute() / "etcd"
    if not target.exists():
        log.warning("there is no etcd on PATH; installing %s's build as %s", CHANNEL, target)
        _download(target)
    return str(target)


def fetch_etcd(folder: Path | None) -> str:
    """The program in `folder`, which is downloaded if need be. Without a folder, `find_etcd`."""
    if folder is None:
        return find_etcd()
    target = folder.expanduser().absolute() / "etcd"
    if not target.exists():
        _check_extra("etcd cannot be downloaded")
        _download(target)
    if not shutil.which(target):
        raise ConfigError(f"{target} is there already, and is no program; choose another folder")
    return str(target)


def _check_extra(problem: str) -> None:
    if not (find_spec("rattler") and find_spec("platformdirs")):
        raise ConfigError(
            f"{problem}. {_REMEDY}. With asyncrdzv's extra [local] "
            "(`pip install py-rattler platformdirs`), it is downloaded for you"
        )


def _download(target: Path) -> None:
    # In a process of its own, since rattler needs an event loop and leaves threads behind.
    script = Path(__file__).with_name("install.py")
    done = subprocess.run(
        [sys.executable, "-P", script, CHANNEL, target],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if not target.exists():
        raise RendezvousError(
            f"could not install etcd from {CHANNEL}: {done.stderr.strip()}\n{_REMEDY}. For a "
            "machine with no network, run `asyncrdzv fetch FOLDER` on one that has"
        )

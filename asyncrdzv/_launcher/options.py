"""What the user has asked of the launcher. The command line loads this, so it imports little."""

from enum import IntFlag
from pathlib import Path
from signal import Signals

from attrs import field, frozen


class Streams(IntFlag):
    """As in torchrun's `--redirects` and `--tee`."""

    NONE = 0
    OUT = 1
    ERR = 2


@frozen(kw_only=True)
class Options:
    """The flags of `asyncrdzv run`, each checked by itself.

    `asyncrdzv.launch` relies on the defaults here. Those of the flags are in `_cli/run.py`.
    """

    script: str
    arguments: tuple[str, ...]
    module: bool
    no_python: bool = False
    #: Where the workers run, if not in the launcher's working directory.
    cwd: Path | None = None
    in_process: bool
    #: The least and the most hosts.
    nnodes: tuple[int, int] = (1, 1)
    #: A number, or the kind of device to count.
    nproc_per_node: int | str
    #: Empty for a private etcd.
    endpoint: str = field(default="", repr=False)
    run_id: str | None = None
    conf: dict[str, str] = field(factory=dict, repr=False)
    local_addr: str | None = None
    max_restarts: int
    role: str
    standby: bool = True
    preload: tuple[str, ...]
    health_check: str | None = None
    health_check_timeout: float = 0
    log_dir: Path | None
    #: By local rank. The key `None` stands for all.
    redirects: dict[int | None, Streams] = field(factory=dict)
    tee: dict[int | None, Streams]
    #: The local ranks whose output reaches the console, or empty for all.
    shown: frozenset[int] = frozenset()
    signals: tuple[Signals, ...] = ()
    shutdown_timeout: float

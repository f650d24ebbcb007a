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
    """The flags of `asyncrdzv run`, each checked by itself."""

    script: str
    arguments: tuple[str, ...]
    module: bool
    no_python: bool
    in_process: bool
    #: The least and the most hosts.
    nnodes: tuple[int, int]
    #: A number, or the kind of device to count.
    nproc_per_node: int | str
    #: Empty for a private etcd.
    endpoint: str = field(repr=False)
    run_id: str | None
    conf: dict[str, str] = field(repr=False)
    local_addr: str | None
    max_restarts: int
    role: str
    standby: bool
    preload: tuple[str, ...]
    health_check: str | None
    health_check_timeout: float
    log_dir: Path | None
    #: By local rank. The key `None` stands for all.
    redirects: dict[int | None, Streams]
    tee: dict[int | None, Streams]
    #: The local ranks whose output reaches the console, or empty for all.
    shown: frozenset[int]
    signals: tuple[Signals, ...]
    shutdown_timeout: float

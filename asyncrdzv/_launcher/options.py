"""What the user has asked of the launcher. The command line loads this, so it imports little."""

from enum import IntFlag
from pathlib import Path
from signal import Signals

from attrs import field, frozen

NUMA_BINDINGS = "node", "socket", "exclusive", "core-complex"


class Streams(IntFlag):
    """As in torchrun's `--redirects` and `--tee`."""

    NONE = 0
    OUT = 1
    ERR = 2


@frozen(kw_only=True)
class SharedEtcd:
    """The etcd that one launcher of the job serves to the others, as torchrun does its store."""

    host: str
    port: int
    #: Whether this launcher serves it. `None` leaves that to the one that has the address.
    is_mine: bool | None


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
    #: Set if a launcher serves the etcd at `endpoint`.
    shared_etcd: SharedEtcd | None = None
    #: This host's place in a job of fixed size, if the user has chosen it.
    node_rank: int | None = None
    #: The command is one for torchrun's static backend, in which no two hosts share a node rank.
    static: bool = False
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
    #: The template of what comes before each line that is teed, if not the default.
    line_prefix: str = ""
    #: By stream: teed lines with one of these texts also go to a file of all local ranks.
    filters: dict[Streams, tuple[str, ...]] = field(factory=dict)
    #: Each worker sees only its own GPU, and has `LOCAL_RANK=0`.
    virtual_local_rank: bool = False
    #: One of torchrun's modes, if workers are to run on the CPUs near their GPUs.
    numa_binding: str | None = None
    #: Those CPUs by local rank, once the launcher has found them.
    cpus: tuple[set[int], ...] = ()
    signals: tuple[Signals, ...] = ()
    shutdown_timeout: float

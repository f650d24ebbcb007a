"""The command line of `asyncrdzv run`."""

import re
import shlex
import signal

import pytest

from asyncrdzv._agent.conf import read_conf
from asyncrdzv._cli import run
from asyncrdzv._cli.arguments import parse
from asyncrdzv.errors import ConfigError
from tests.support import ROOT, nobody_listening


@pytest.fixture(autouse=True)
def no_url(monkeypatch):
    monkeypatch.delenv("ASYNCRDZV_URL", raising=False)


def options(*words):
    return run._options(parse(["run", *words]))


def test_the_scripts_own_arguments_are_left_alone():
    theirs = "--nnodes", "9", "--url", "x", "-m", "--", "--help", "--version"
    parsed = options("--nnodes", " 2 : 4 ", "--nproc_per_node=GPU", __file__, *theirs)

    assert (parsed.nnodes, parsed.nproc_per_node, parsed.arguments) == ((2, 4), "gpu", theirs)


@pytest.mark.parametrize(
    ("page", "count"),
    [
        ("README.md", 2),
        ("docs/tutorial.md", 2),
        ("docs/launcher.md", 3),
        ("docs/clusters.md", 3),
        ("examples/kubernetes/job.yaml", 1),
    ],
)
def test_the_manuals_commands_are_understood(page, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^(?:srun .*)?asyncrdzv run (.*)", text)
    commands += (each.replace("- ", "") for each in re.findall(r"(?s)- run\n(.*?)env:", text))
    for script in ("train.py", "loop.py"):
        (tmp_path / script).touch()

    assert len(commands) == count
    for command in commands:
        parsed = options(*shlex.split(command.replace("$SLURMD_NODENAME", "node1")))
        assert parsed.script in ("train.py", "loop.py")
        read_conf(parsed.endpoint, parsed.conf)


def test_variables_give_defaults_as_under_torchrun(monkeypatch):
    for name, value in ("NNODES", "3"), ("MAX_RESTARTS", "4"), ("NO_PYTHON", "1"), ("TEE", "3"):
        monkeypatch.setenv(f"PET_{name}", value)
    monkeypatch.setenv("ASYNCRDZV_URL", "etcd://from-env")
    parsed = options("--max_restarts", "5", "true")

    assert (parsed.nnodes, parsed.max_restarts, parsed.no_python) == ((3, 3), 5, True)
    assert (parsed.tee, parsed.signals[0]) == ({None: 3}, signal.SIGTERM)
    assert parsed.endpoint == "etcd://from-env"
    assert options("--rdzv_endpoint=head:2379", "true").endpoint == "head:2379"
    assert options("--standalone", "--nnodes=1", "true").endpoint == ""


def test_flags_may_be_abbreviated_but_not_those_of_the_script():
    flags = "--nnode=1", "--nproc", "2", "--max_r", "3", "--role", "a_b", "--run", "-m"
    parsed = options(*flags, __file__, "--n", "--log_d", "x")

    assert (parsed.nproc_per_node, parsed.max_restarts, parsed.role) == (2, 3, "a_b")
    assert (parsed.module, parsed.arguments) == (False, ("--n", "--log_d", "x"))


KUBEFLOW = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=head PET_MASTER_PORT=7"
ELASTIC_KUBEFLOW = "PET_NNODES=1:2 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=head:7"


@pytest.mark.parametrize(
    ("command", "endpoint", "server", "node_rank"),
    [
        ("--nnodes=2 --node_rank=0 --master_addr=Head --master_port=7", "head:7", "me", 0),
        ("--nnodes=2 --node_rank=1 --master_addr=[::1]", "[::1]:29500", "another", 1),
        ("--nnodes=2 --node_rank=1 --master_addr=::1", "[::1]:29500", "another", 1),
        ("--nnodes=2 --node_rank=1", "127.0.0.1:29500", "another", 1),
        ("--nnodes=2 --master_addr=head", "head:29500", "by address", None),
        ("--nnodes=1:2 --node_rank=0 --master_addr=head", "head:29500", "me", None),
        ("--nnodes=2 --node_rank=0 --rdzv_backend=static --rdzv_endpoint=a:7", "a:7", "me", 0),
        ("--master_addr=head --master_port=7", "127.0.0.1:7", "me", None),
        ("--master_port=0", "", None, None),
        ("--nnodes=2 --rdzv_backend=C10D --rdzv_endpoint=head/", "head:29400", "by address", None),
        ("--nnodes=2 --rdzv_backend=c10d", "localhost:29400", "by address", None),
        ("--rdzv_backend=c10d --rdzv_endpoint=a:7 --rdzv_conf=is_host=0", "a:7", "another", None),
        ("--rdzv_backend=c10d --rdzv_endpoint=localhost:0", "", None, None),
        ("--rdzv_backend=c10d --rdzv_endpoint=etcd://a", "etcd://a", None, None),
        ("--rdzv_backend=etcd-v2 --rdzv_endpoint=a:2379", "a:2379", None, None),
        ("--rdzv_endpoint=a:2379 --master_addr=head", "a:2379", None, None),
        ("PET_MASTER_ADDR=head PET_STANDALONE=false PET_TEE=", "", None, None),
        (KUBEFLOW, "head:7", "another", 1),
        (f"{KUBEFLOW} --rdzv-endpoint=a", "a", None, 1),
        (f"{KUBEFLOW} ASYNCRDZV_URL=a", "a", None, 1),
        (f"{KUBEFLOW} ASYNCRDZV_URL=a PET_NODE_RANK=2", "a", None, None),
        (f"{KUBEFLOW} ASYNCRDZV_URL=a --master-addr=b", "b:7", "another", 1),
        (ELASTIC_KUBEFLOW, "head:7", "by address", None),
        (f"{ELASTIC_KUBEFLOW} --url=a", "a", None, None),
        (f"{ELASTIC_KUBEFLOW} --rdzv-backend=asyncrdzv --rdzv-endpoint=a", "a", None, None),
    ],
)
def test_where_etcd_is_and_who_serves_it(command, endpoint, server, node_rank, monkeypatch):
    flags = [word for word in command.split() if word.startswith("-")]
    for word in (each for each in command.split() if each not in flags):
        monkeypatch.setenv(*word.split("="))
    parsed = options(*flags, __file__)

    servers = {True: "me", False: "another", None: "by address"}
    found = parsed.shared_etcd and servers[parsed.shared_etcd.is_mine]
    assert (parsed.endpoint, found, parsed.node_rank) == (endpoint, server, node_rank)


def test_every_flag_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    for action in get_args_parser()._actions[1:]:
        values = [] if action.nargs == 0 else [next(iter(action.choices or ["1"]))]
        for name in action.option_strings:
            given = ["a=1"] if action.dest == "rdzv_conf" else values
            given = ["TERM"] if action.dest == "signals_to_handle" else given
            assert parse(["run", name, *given, __file__]).script == __file__


def test_one_message_names_all_that_is_refused_and_its_variable(monkeypatch, capsys):
    monkeypatch.setenv("PET_RDZV_BACKEND", "zookeeper")
    flags = "--logs_specs=mine", "--event-log-handler=null", "--virtual-local-rank", "--in-process"
    with pytest.raises(ConfigError) as refusal:
        options(*flags, __file__)

    assert [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]] == [
        "--rdzv-backend 'zookeeper' (from the variable PET_RDZV_BACKEND)",
        "--logs-specs 'mine'",
        "--virtual-local-rank",
    ]
    monkeypatch.setenv("PET_MAX_RESTARTS", "many")
    with pytest.raises(SystemExit):
        options(__file__)
    assert "not 'many' (from the variable PET_MAX_RESTARTS)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--master_port 70000", "--master-port must be from 0 to 65535"),
        ("--master-addr=http://a", "--master-addr must be one host's name"),
        ("--rdzv-backend=c10d --rdzv-endpoint=a,b", "must be one host's name"),
        ("--nnodes=2 --master-addr=a --node-rank=2", "--node-rank 2 needs more hosts"),
        ("--node-rank=-1", "--node-rank must be from 0"),
        ("--master=a", "--master could be --master-addr or --master-port"),
        ("--numa-binding=gpu", "must be one of node, socket"),
        ("--nnodes=4:2", "--nnodes must be N or MIN:MAX"),
        ("--nproc-per-node=0", "--nproc-per-node: must be a number from 1 to 1024"),
        ("--max-restarts=-1", "must be a whole number, 0 or more"),
        ("--rdzv-conf=last_call", "'last_call' has no value"),
        ("--tee=4", "must be 0, 1, 2 or 3"),
        ("--preload=a/b.py", "must be names of modules"),
        ("--signals-to-handle=KILL", "signals that can be caught"),
        ("--shutdown-timeout=nan", "0 or more seconds"),
        ("-m --no-python", "-m and --no-python do not go together"),
        ("--preload=a --no-standby", "--preload is for standbys"),
        ("--standalone --nnodes=2", "--standalone is for one host"),
        ("--url=etcd://a --rdzv-endpoint=b", "both --url and --rdzv-endpoint"),
        ("absent.py", "there is no script 'absent.py'"),
    ],
)
def test_a_bad_flag_is_named(flags, message, capsys):
    with pytest.raises((SystemExit, ConfigError)) as refusal:
        options(*flags.split(), __file__)

    assert message in capsys.readouterr().err + str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--rdzv-conf=last_cal=1"], 2, "the nearest is 'last_call'"),
        (["--in-process", "--nproc-per-node=1", "--rdzv-conf=lease_ttl=1"], 2, "lease_ttl must be"),
        (["--nproc-per-node=gpu"], 2, "cannot count this host's GPUs"),
        (["--no-python", "./absent"], 2, "cannot run './absent': No such file"),
        (["--rdzv-endpoint=etcd://me:secret@{}", "--rdzv-conf=join_timeout=0.2"], 1, "etcd"),
    ],
    ids=["conf", "in-process", "gpu", "program", "etcd"],
)
def test_what_goes_wrong_later_gets_one_line_too(launchers, flags, status, message):
    with nobody_listening() as address:
        launcher = launchers.start(1, *(flag.format(address) for flag in flags))
        assert launcher.status() == status

    assert message in launcher.output.splitlines()[-1]
    assert "Traceback" not in launcher.output
    assert "secret" not in launcher.output


def test_a_mistyped_flag_gets_the_nearest_one(capsys):
    with pytest.raises(SystemExit):
        options("--max-retsarts", "2", __file__)

    said = capsys.readouterr().err
    assert said.startswith("usage: asyncrdzv run")
    assert said.endswith("--max-retsarts; the nearest flag is --max-restarts\n")


def test_the_word_python_is_not_taken_for_a_module():
    with pytest.raises(ConfigError, match="no script 'python3'; leave that word out"):
        options("python3", __file__)

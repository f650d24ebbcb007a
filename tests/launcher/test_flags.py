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


@pytest.mark.parametrize("page", ["launcher.md", "clusters.md"])
def test_the_manuals_commands_are_understood(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    text = (ROOT / "docs" / page).read_text().replace("\\\n", "")
    commands = re.findall(r"(?m)^(?:srun .*)?asyncrdzv run (.*)", text)
    commands += (each.replace("- ", "") for each in re.findall(r"(?s)- run\n(.*?)env:", text))

    assert len(commands) == 3
    for command in commands:
        parsed = options(*shlex.split(command))
        assert parsed.script == "train.py"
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--master_port 29501", "torchrun's --master_port is not supported"),
        ("--run-path", "torchrun's --run-path is not supported"),
        ("--nnode=2", "unrecognized arguments: --nnode=2"),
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
        ("--rdzv-backend=c10d --rdzv-endpoint=head:29400", "--rdzv-backend c10d is not supported"),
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
